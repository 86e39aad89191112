//! `approve --save`: adding one entry to a user's profile, and keeping the rest as it was written.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{FlockOperation, OFlags};
use toml_edit::{Array, DocumentMut, Item, Value};

use crate::client::requests::Want;
use crate::error::{Cannot, Result, error};
use crate::file;
use crate::policy::Access;
use crate::policy::places::Places;
use crate::store::make_private;
use crate::text::show;

const MAX_BYTES: u64 = 1 << 20;
const BOM: &str = "\u{feff}";

pub struct SavedProfile {
    path: PathBuf,
    /// What it starts with, if there is no file yet.
    start: Option<String>,
}

impl SavedProfile {
    /// Checks all that can be checked before there is something to add.
    pub fn open(places: &Places, name: &OsStr) -> Result<Self> {
        if places.inside {
            return Err(error!("a sandbox cannot change your profiles").remedy("approve it without --save"));
        }
        let is_file = name.as_bytes().contains(&b'/');
        let path = match name.to_str() {
            _ if is_file => places.argument(name.as_ref()),
            Some(name) if crate::protocol::call::is_run_name(name) => {
                places.user_profiles().join(format!("{name}.toml"))
            }
            _ => return Err(error!("\"{}\" is neither a profile's name nor its path", show(name))),
        };
        let catalog = places.catalog();
        if path.symlink_metadata().is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound) {
            // Under the name of one that exists, it stands in front of that one and adds to it.
            let known = catalog.names().into_iter().find(|known| name == known.as_str());
            let start = known.map(|name| format!("extends = [{}]\n", Value::from(name))).unwrap_or_default();
            return Ok(Self { path, start: Some(start) });
        }
        catalog.layers(&[path.clone().into()])?;
        File::options().write(true).open(&path).cannot(format_args!("write {}", show(&path)))?;
        Ok(Self { path, start: None })
    }

    pub fn add(&self, places: &Places, want: &Want) -> Result<()> {
        let (table, key, entry) = match want {
            Want::Host(rule) => ("network", "allow", rule.to_string()),
            Want::Path(path, access) => {
                let in_home =
                    path.strip_prefix(&places.home.real).ok().map(|rest| PathBuf::from("~").join(rest));
                let text = in_home.as_deref().unwrap_or(path).to_str().map(|text| text.replace("${", "$${"));
                let text = text.ok_or_else(|| error!("a profile cannot name {path}, which is not UTF-8"))?;
                ("paths", if *access == Access::Write { "write" } else { "read" }, text)
            }
        };
        let name = show(&self.path);
        self.edit(|text| with_entry(text, table, key, &entry)).cannot(format_args!("write {name}"))?;
        let made = if self.start.is_some() { ", which is new" } else { "" };
        tracing::info!("{} is in {table}.{key} of {name}{made}", show(&entry));
        Ok(())
    }

    /// In place: a rename would lose the mounts by which running sandboxes guard the file.
    fn edit(&self, change: impl FnOnce(&str) -> io::Result<String>) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), make_private)?;
        let file = file::open_private(&self.path, OFlags::empty())?;
        rustix::fs::flock(&file, FlockOperation::LockExclusive)?;
        let old = String::from_utf8(file::read(&self.path, MAX_BYTES)?).map_err(io::Error::other)?;
        let new = change(self.start.as_ref().filter(|_| old.is_empty()).unwrap_or(&old))?;
        let fill = |text: &str| {
            file.write_all_at(text.as_bytes(), 0)?;
            file.set_len(text.len() as u64)?;
            file.sync_all()
        };
        // On a full disk the old text still fits.
        fill(&new).inspect_err(|_| drop(fill(&old)))
    }
}

fn with_entry(text: &str, table: &str, key: &str, entry: &str) -> io::Result<String> {
    let body = text.strip_prefix(BOM).unwrap_or(text);
    let mut document: DocumentMut = body.parse().map_err(io::Error::other)?;
    let unfit = || io::Error::other(format!("its {table}.{key} is not a list"));
    let table =
        document.entry(table).or_insert_with(toml_edit::table).as_table_like_mut().ok_or_else(unfit)?;
    let list =
        table.entry(key).or_insert(Item::Value(Array::new().into())).as_array_mut().ok_or_else(unfit)?;
    if list.iter().any(|known| known.as_str() == Some(entry)) {
        return Ok(text.to_owned());
    }
    append(list, entry);
    let mut new = document.to_string();
    if body.contains("\r\n") {
        new = new.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Ok(text[..text.len() - body.len()].to_owned() + &new)
}

/// In a list of several lines the entry gets its own, below any comment on the last one.
fn append(list: &mut Array, entry: &str) {
    let raw = |text: Option<&toml_edit::RawString>| {
        text.and_then(|text| text.as_str()).unwrap_or_default().to_owned()
    };
    let (mut before, mut after) = Default::default();
    if let Some(last) = list.iter_mut().last() {
        (before, after) = (raw(last.decor().prefix()), raw(last.decor().suffix()));
        last.decor_mut().set_suffix("");
    }
    let after: String = after + &raw(Some(list.trailing()));
    let indent = before.rsplit_once('\n').map_or("    ", |(_, indent)| indent);
    let (prefix, trailing) = match after.rsplit_once('\n') {
        Some((comments, closing)) => (format!("{comments}\n{indent}"), format!("\n{closing}")),
        None => (if list.is_empty() { "" } else { " " }.to_owned(), after),
    };
    list.push_formatted(Value::from(entry).decorated(prefix, ""));
    list.set_trailing(trailing);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entry_is_added_and_the_rest_stays_as_it_was() {
        for (before, after) in [
            ("", "[paths]\nread = [\"b\"]\n"),
            ("# top\npaths.read = ['a'] # why\n", "# top\npaths.read = ['a', \"b\"] # why\n"),
            ("paths = { read = [] }\n", "paths = { read = [\"b\"] }\n"),
            ("[paths]\nread = [\n  'a', # why\n]\n", "[paths]\nread = [\n  'a', # why\n  \"b\",\n]\n"),
            ("[paths]\nread = [\n  'a' # why\n]\n", "[paths]\nread = [\n  'a', # why\n  \"b\"\n]\n"),
            (
                "\u{feff}# top\r\n[paths]\r\nread = ['a']",
                "\u{feff}# top\r\n[paths]\r\nread = ['a', \"b\"]\r\n",
            ),
            ("[paths]\nread = ['b']", "[paths]\nread = ['b']"),
        ] {
            assert_eq!(with_entry(before, "paths", "read", "b").unwrap(), after);
        }
    }
}
