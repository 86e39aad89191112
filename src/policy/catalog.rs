//! Finding profiles by name, and unfolding `extends` into an ordered list of layers.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::profile::{Layer, Origin, Profile};
use crate::error::{Cannot, Error, Result, error};
use crate::text::{nearest, show};

const MAX_BYTES: u64 = 1 << 20;
const MAX_DEPTH: usize = 32;
const MAX_LAYERS: usize = 256;

/// A file of `profiles/`.
struct BuiltIn {
    name: &'static str,
    toml: &'static str,
    /// The same, as `build.rs` has converted it.
    json: &'static str,
}

const BUILT_IN: &[BuiltIn] = include!(concat!(env!("OUT_DIR"), "/profiles.rs"));

fn built_in(origin: &Origin) -> Option<&'static BuiltIn> {
    BUILT_IN.iter().find(|known| *origin == Origin::BuiltIn(known.name))
}

/// The places where profiles are looked for, best first.
pub struct Catalog {
    pub directories: Vec<PathBuf>,
}

impl Catalog {
    /// Every profile called `name`, best first.
    fn candidates(&self, name: &OsStr) -> Result<Vec<Origin>> {
        let mut file_name = name.to_owned();
        file_name.push(".toml");
        let mut found = Vec::new();
        for path in self.directories.iter().map(|directory| directory.join(&file_name)) {
            // A profile that is there but unreadable must not give way to a wider one.
            match path.symlink_metadata() {
                Ok(_) => found.push(Origin::File(path)),
                Err(cause) if is_out_of_reach(&cause, &path) => {}
                Err(cause) => return Err(cause).cannot(format_args!("read {}", show(&path))),
            }
        }
        found.extend(
            BUILT_IN.iter().filter(|known| name == known.name).map(|known| Origin::BuiltIn(known.name)),
        );
        Ok(found)
    }

    /// Finds a name, or a file if `name` holds a `/`. `asker` is the profile that extends it.
    pub fn find(&self, name: &OsStr, asker: Option<&Origin>) -> Result<Origin> {
        if name.as_bytes().contains(&b'/') {
            let path = match asker {
                Some(Origin::File(asker)) => asker.with_file_name("").join(name),
                _ => PathBuf::from(name),
            };
            let describe = format_args!("read the profile {}", show(&path));
            // A pipe such as /dev/fd/63 has no canonical name.
            let real = path.canonicalize().or_else(|_| path.metadata().map(|_| path.clone()));
            return real.map(Origin::File).cannot(describe);
        }
        let candidates = self.candidates(name)?;
        // A profile that extends its own name means the one that it stands in front of.
        let behind = candidates.iter().skip_while(|origin| Some(*origin) != asker).nth(1);
        behind.or(candidates.first()).cloned().ok_or_else(|| self.unknown(name, asker))
    }

    fn unknown(&self, name: &OsStr, asker: Option<&Origin>) -> Error {
        let context = asker.map(|asker| format!("{} extends it, but ", describe(asker))).unwrap_or_default();
        let error = error!("{context}there is no profile called `{}`", show(name));
        if Path::new(name).is_file() {
            return error.remedy(format!("for the file, write ./{}", show(name)));
        }
        let names = self.names();
        let guess = nearest(&name.to_string_lossy(), names.iter().map(String::as_str)).unwrap_or("dev");
        error.remedy(format!("did you mean `{}`? `sandbox-run profile list` shows them all", show(guess)))
    }

    pub fn names(&self) -> BTreeSet<String> {
        let files = self.directories.iter().flat_map(|directory| files_in(directory));
        let own = files.filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned()));
        own.chain(BUILT_IN.iter().map(|known| known.name.to_owned())).collect()
    }

    /// `base`, then each of `names` after all that it extends.
    pub fn layers(&self, names: &[OsString]) -> Result<Vec<Layer>> {
        let mut layers = Vec::new();
        for origin in self.candidates("base".as_ref())?.into_iter().rev() {
            self.unfold(origin, &mut Vec::new(), &mut layers)?;
        }
        self.extend(&mut layers, names)?;
        Ok(layers)
    }

    /// Adds each of `names` to `layers`.
    pub fn extend(&self, layers: &mut Vec<Layer>, names: &[OsString]) -> Result<()> {
        names.iter().try_for_each(|name| self.unfold(self.find(name, None)?, &mut Vec::new(), layers))
    }

    fn unfold(&self, origin: Origin, chain: &mut Vec<Origin>, layers: &mut Vec<Layer>) -> Result<()> {
        if let Some(start) = chain.iter().position(|link| *link == origin) {
            let cycle: Vec<_> = chain[start..].iter().chain([&origin]).map(describe).collect();
            return Err(error!("`extends` forms a cycle: {}", cycle.join(" -> ")));
        }
        // What two profiles both extend applies once, so that it cannot undo the first of them.
        if !chain.is_empty() && layers.iter().any(|layer| layer.origin == origin) {
            return Ok(());
        }
        if chain.len() > MAX_DEPTH {
            return Err(error!(
                "{}: `extends` is nested more than {MAX_DEPTH} levels deep",
                describe(&origin)
            ));
        }
        if layers.len() >= MAX_LAYERS {
            return Err(error!("{}: a policy may hold at most {MAX_LAYERS} profiles", describe(&origin)));
        }
        let profile = load(&origin)?;
        chain.push(origin.clone());
        for parent in &profile.extends {
            self.unfold(self.find(&parent.0, Some(&origin))?, chain, layers)?;
        }
        chain.pop();
        layers.push(Layer { profile, origin });
        Ok(())
    }
}

/// Whether `path` is missing, or lies in a home that is somebody else's, as after `su`.
fn is_out_of_reach(cause: &io::Error, path: &Path) -> bool {
    match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => true,
        io::ErrorKind::PermissionDenied => {
            path.ancestors().nth(2).is_some_and(|ours| ours.metadata().is_err())
        }
        _ => false,
    }
}

/// The profile files of one directory.
pub fn files_in(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "toml"))
}

pub fn describe(origin: &Origin) -> String {
    match origin {
        Origin::BuiltIn(name) => format!("built-in {name}"),
        Origin::File(path) | Origin::Foreign { path, .. } => show(path).to_string(),
        Origin::Flags => "the command line".to_owned(),
    }
}

pub fn load(origin: &Origin) -> Result<Profile> {
    match built_in(origin) {
        Some(known) => {
            serde_json::from_str(known.json).map_err(|cause| error!("{}: {cause}", describe(origin)))
        }
        None => super::profile::parse(&text(origin)?, &describe(origin)),
    }
}

pub fn text(origin: &Origin) -> Result<String> {
    let Origin::File(path) = origin else {
        return Ok(built_in(origin).map_or("", |known| known.toml).to_owned());
    };
    let text =
        crate::file::read_text(path, MAX_BYTES).cannot(format_args!("read the profile {}", show(path)))?;
    Ok(text.replace("\r\n", "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_built_in_profile_is_what_its_text_says() {
        for known in BUILT_IN {
            let from_text: Profile = crate::policy::profile::parse(known.toml, known.name).unwrap();
            assert_eq!(
                format!("{:?}", load(&Origin::BuiltIn(known.name)).unwrap()),
                format!("{from_text:?}")
            );
        }
    }

    #[test]
    fn every_file_in_profiles_is_built_in_and_unfolds() {
        let catalog = Catalog { directories: Vec::new() };
        let on_disk = Catalog { directories: vec![concat!(env!("CARGO_MANIFEST_DIR"), "/profiles").into()] };
        assert_eq!(catalog.names(), on_disk.names());
        for name in catalog.names() {
            let layers = catalog.layers(&[name.into()]).unwrap();
            assert!(layers[0].is_base());
            assert!(layers.iter().all(|layer| layer.profile.description.is_some()));
        }
    }
}
