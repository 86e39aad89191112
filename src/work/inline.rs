//! Files that an agent returned in its answer, as `<file path="docs/plan.md">body</file>`.
//!
//! A model chose the paths, so none may leave the directory, or be one that makes the host run code.

#[cfg(test)]
mod fuzz;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode};
use rustix::io::Errno;

use crate::error::{Cannot, Result, error};
use crate::paths::RealPath;
use crate::policy::catalog;
use crate::policy::places::Places;
use crate::policy::profile::Origin;
use crate::store::open_directory;
use crate::text::show;

pub const MAX_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 10_000;
const CLOSE: &str = "</file>";

/// The attributes of the opening tag that `text` starts with, and the tag's length.
fn opening(text: &str) -> Option<(&str, usize)> {
    let rest = text
        .strip_prefix("<file")
        .filter(|rest| rest.starts_with(|c: char| c == '>' || c.is_whitespace()))?;
    // A tag ends before the next, which keeps the whole search linear.
    let end = rest.find(['>', '<']).filter(|end| rest[*end..].starts_with('>'))?;
    Some((rest[..end].trim(), "<file".len() + end + 1))
}

fn path_in(mut attributes: &str) -> Option<&str> {
    loop {
        let (name, rest) = attributes.split_once('=')?;
        let mark = rest.trim_start().chars().next().filter(|mark| ['"', '\''].contains(mark))?;
        let (value, rest) = rest.trim_start()[1..].split_once(mark)?;
        if name.trim() == "path" {
            return Some(value);
        }
        attributes = rest;
    }
}

/// Each path with its body. Nothing is escaped, so tags in a body must pair up, and a closing tag
/// that is left over means that the one before it was part of the body.
fn parse(text: &str) -> Result<Vec<(&str, &str)>> {
    let (mut files, mut depth, mut in_prose) = (Vec::<(&str, usize, usize)>::new(), 0usize, 0usize);
    for (at, _) in text.match_indices('<') {
        match opening(&text[at..]) {
            // In a usage line, a bare <file> has no closing tag.
            Some((attributes, _)) if depth > 0 => {
                depth += usize::from(attributes.contains('=') && !attributes.ends_with('/'))
            }
            Some((attributes, _)) if !attributes.contains('=') => in_prose += 1,
            Some((attributes, length)) => {
                let path = path_in(attributes)
                    .ok_or_else(|| error!("<file {}> has no path=\"...\"", show(attributes)))?;
                files.push((path, at + length, at + length));
                (depth, in_prose) = (usize::from(!attributes.ends_with('/')), 0);
            }
            None if !text[at..].starts_with(CLOSE) => {}
            None if in_prose > 0 => in_prose -= 1,
            None => {
                files.last_mut().into_iter().for_each(|(.., end)| *end = at);
                depth = depth.saturating_sub(1);
            }
        }
    }
    if let Some((path, ..)) = files.last().filter(|_| depth > 0) {
        return Err(error!("<file path=\"{}\"> has no closing {CLOSE}", show(path)));
    }
    // The rest of the tag's line is layout, if it is blank.
    fn body(text: &str) -> &str {
        text.trim_start_matches([' ', '\t', '\r']).strip_prefix('\n').unwrap_or(text)
    }
    Ok(files.into_iter().map(|(path, start, end)| (path, body(&text[start..end]))).collect())
}

/// Writes all of the files in `text` below `directory`, or none if one is unfit. Returns each path,
/// and whether it replaced a file that was different.
pub fn persist(
    text: &str,
    project: &RealPath,
    directory: &Path,
    places: &Places,
    is_guarded: &dyn Fn(&RealPath) -> bool,
) -> Result<Vec<(PathBuf, bool)>> {
    let trace = places.tracer.trace(project, directory);
    let directory = trace.real;
    let is_planted = |link: &&RealPath| {
        link.starts_with(project) && !directory.starts_with(project) && !places.home.real.starts_with(project)
    };
    if let Some(link) = trace.links.iter().map(|(link, _)| link).find(is_planted) {
        return Err(error!("the link {link}, which a sandbox can write, leads to {directory}")
            .remedy("if you mean it, name that path"));
    }
    let base = catalog::load(&Origin::BuiltIn("base"))?.paths;
    let guarded: Vec<&Path> = base
        .protect
        .iter()
        .chain(&base.alert)
        .map(|entry| entry.0.as_ref())
        .chain([Path::new(".git")])
        .collect();
    // The last version of a file is the one that was meant.
    let mut files = BTreeMap::new();
    // An agent may repeat its instructions.
    for (written, body) in parse(text)?.into_iter().filter(|file| *file != ("relative/path", "content")) {
        let refuse = |why: &dyn std::fmt::Display| {
            error!("cannot write \"{}\": {why}", show(written)).remedy("no file was written")
        };
        let path = judge(written, &directory, &guarded, places).map_err(|why| refuse(&why))?;
        if is_guarded(&directory.join(&path)) {
            return Err(refuse(&"the sub-agent's policy guards it"));
        }
        let old = existing(&directory, &path).map_err(|cause| refuse(&crate::error::reason(cause)))?;
        files.insert(path, (body, old));
    }
    if files.len() > MAX_FILES {
        return Err(error!("there are more than {MAX_FILES} files"));
    }
    if let Some(path) =
        files.keys().find(|path| path.ancestors().skip(1).any(|above| files.contains_key(above)))
    {
        return Err(error!(
            "cannot write {}: another of the files is where its directory would be",
            show(path)
        )
        .remedy("no file was written"));
    }
    let write = |(path, (body, old)): (PathBuf, (&str, Option<Mode>))| {
        let is_changed =
            write(&directory, &path, body, old).cannot(format_args!("write {}", directory.join(&path)))?;
        Ok((path, is_changed && old.is_some()))
    };
    files.into_iter().map(write).collect()
}

fn judge(
    written: &str,
    directory: &RealPath,
    guarded: &[&Path],
    places: &Places,
) -> Result<PathBuf, &'static str> {
    let path: PathBuf = Path::new(written).components().filter(|part| *part != Component::CurDir).collect();
    // A file system may ignore case.
    let whole = PathBuf::from(directory.join(&path).as_os_str().to_ascii_lowercase());

    let home = &places.home.real;
    let in_home = directory
        .join(&path)
        .strip_prefix(home)
        .is_ok_and(|rest| rest.as_os_str().as_encoded_bytes().starts_with(b"."));
    if written.chars().any(char::is_control)
        || path.iter().any(|name| name.len() > 255)
        || path.iter().count() > 64
    {
        Err("it is not a sound name")
    } else if written.starts_with('~') || path.components().any(|part| !matches!(part, Component::Normal(_)))
    {
        Err("it leads out of the directory")
    } else if path.file_name().is_none() || written.ends_with('/') {
        Err("it names no file")
    } else if whole.ancestors().any(|place| guarded.iter().any(|entry| place.ends_with(entry)))
        || in_home && home.starts_with(directory)
    {
        Err("such a file can make the host run code")
    } else {
        Ok(path)
    }
}

/// The directory that `path` is in, reached without following a link.
fn parent(directory: &Path, path: &Path, makes: bool) -> Result<OwnedFd, Errno> {
    path.parent().into_iter().flatten().try_fold(
        open_directory(rustix::fs::CWD, directory)?,
        |parent, name| {
            if makes {
                let _ = rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777));
            }
            open_directory(&parent, name)
        },
    )
}

/// The mode of the file that is there.
fn existing(directory: &Path, path: &Path) -> io::Result<Option<Mode>> {
    let name = path.file_name().unwrap_or_default();
    match parent(directory, path, false)
        .and_then(|parent| rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW))
    {
        Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_file() => {
            Ok(Some(Mode::from_raw_mode(stat.st_mode & 0o777)))
        }
        Ok(_) => Err(io::Error::other("a link, a directory or a special file is there")),
        Err(Errno::NOENT) => Ok(None),
        Err(Errno::LOOP | Errno::NOTDIR) => Err(io::Error::other("a link or a file is on the way to it")),
        Err(cause) => Err(cause.into()),
    }
}

/// By rename, so that no reader sees half of it and no hard link is written through. Returns
/// whether anything changed.
fn write(directory: &Path, path: &Path, body: &str, old: Option<Mode>) -> io::Result<bool> {
    std::fs::create_dir_all(directory)?;
    let (parent, name) = (parent(directory, path, true)?, Path::new(path.file_name().unwrap_or_default()));
    if crate::file::read_regular(&parent, name, MAX_BYTES).is_ok_and(|(bytes, _)| bytes == body.as_bytes()) {
        return Ok(false);
    }
    let place = PathBuf::from(crate::sys::descriptor::path_of(&parent));
    let mut new = tempfile::Builder::new()
        .prefix(".sandbox-run-")
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(&place)?;
    old.iter().try_for_each(|mode| rustix::fs::fchmod(&new, *mode))?;
    new.write_all(body.as_bytes()).and_then(|()| new.as_file().sync_data())?;
    new.persist(place.join(name)).map(|_| true).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn tags_in_a_body_stay_in_it() {
        let text = "see <file path='a'>\nx <file path=\"b\">y</file></file> and <file  path = \"c\" lang=\"md\">1</file>2</file>.";
        assert_eq!(parse(text).unwrap(), [("a", "x <file path=\"b\">y</file>"), ("c", "1</file>2")]);
        assert!(parse("<file path=\"a\">cut short").is_err());
    }

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn any_answer_is_refused_or_gives_paths_below_the_directory(
            text in r#"(<file path="|<file|">|</file>|\.\.|\.git|[/.aé"'<>\n\r\x00~ ]){0,30}"#,
        ) {
            let (places, directory) = (Places::without_variables(), RealPath::new("/top"));
            for (written, body) in parse(&text).unwrap_or_default() {
                prop_assert!(text.contains(body));
                if let Ok(path) = judge(written, &directory, &[Path::new(".git")], &places) {
                    prop_assert!(directory.join_or_replace(&path).is_below(&directory) && path.iter().all(|name| name != ".git"));
                }
            }
        }
    }
}
