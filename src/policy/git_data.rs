//! Where a repository keeps data outside its git directory: borrowed objects, and the store of Git LFS.
//!
//! A command can write the files that say so, and must not choose what the next one is granted. The check
//! at the end of a run holds such a change back. So a file counts once every run that began before its last
//! change has been checked.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::FileType;

use super::git::{self, parse_config, with_home};
use super::places::Places;
use super::trace::Tracer;
use crate::paths::RealPath;
use crate::paths::inside::INSIDE_STATE;

pub const ALTERNATES: &str = "objects/info/alternates";
/// A comment to git. In a file that has it, no entry counts.
const MARK: &[u8] = b"# written in a sandbox\n";
/// As deep as git follows them.
const MAX_DEPTH: usize = 6;
const MAX_DIRECTORIES: usize = 64;

pub struct Elsewhere {
    pub path: RealPath,
    /// Otherwise it holds borrowed objects, which git only reads.
    pub is_lfs_store: bool,
    /// Why it is not granted unasked.
    pub doubt: Option<&'static str>,
}

/// What the repository at `common_dir` needs that lies outside it and its work tree.
pub fn find(places: &Places, work_tree: &RealPath, common_dir: &RealPath) -> Vec<Elsewhere> {
    let (tracer, mut found) = (&places.tracer, Vec::<Elsewhere>::new());
    let judge = |file: &RealPath, start: &RealPath, named: &Path, is_lfs_store: bool| {
        let trace = tracer.trace(start, named);
        let path = trace.real;
        let is_inside = path.starts_with(work_tree) || path.starts_with(common_dir);
        let doubt = if named.is_relative() || named.iter().any(|name| name == "..") || !trace.links.is_empty()
        {
            Some("a relative path or a link leads to it")
        } else if !if is_lfs_store { is_lfs_store_at(tracer, &path) } else { is_objects_at(tracer, &path) } {
            Some("it does not look like git's")
        } else {
            may_be_unchecked(places, work_tree, file).then_some("a run that is still live may have named it")
        };
        (!is_inside && matches!(trace.found, Ok(FileType::Directory))).then_some(Elsewhere {
            path,
            is_lfs_store,
            doubt,
        })
    };

    let mut pending = vec![(common_dir.clone(), 0)];
    while let Some((git_dir, depth)) = pending.pop() {
        let (file, objects) = (git_dir.join(ALTERNATES), git_dir.join("objects"));
        let Some(text) = git::read(tracer, &file) else { continue };
        let is_plain = tracer.trace(&git_dir, ALTERNATES).links.is_empty();
        for named in alternates(&text).take(MAX_DIRECTORIES) {
            let Some(mut data) = judge(&file, &objects, named, false) else { continue };
            if found.len() < MAX_DIRECTORIES && found.iter().all(|known| known.path != data.path) {
                data.doubt = data.doubt.or((!is_plain).then_some("a link leads to the file that names it"));
                data.doubt = data.doubt.or(text.starts_with(MARK).then_some("a run has named it"));
                pending.extend(
                    (data.doubt.is_none() && depth < MAX_DEPTH).then(|| (data.path.join(".."), depth + 1)),
                );
                found.push(data);
            }
        }
    }

    let config = common_dir.join("config");
    let storage = git::read(tracer, &config).and_then(|text| lfs_storage(&text));
    found.extend(storage.and_then(|named| judge(&config, common_dir, &named, true)));
    found
}

/// The directories in a file of alternates.
pub fn alternates(text: &[u8]) -> impl Iterator<Item = &Path> {
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty() && !line.starts_with(b"#"));
    lines.map(|line| Path::new(OsStr::from_bytes(line)))
}

/// A file of alternates that a run has written, as it is to stay. None if it is so already.
pub fn marked(text: &[u8]) -> Option<Vec<u8>> {
    (!text.starts_with(MARK) && alternates(text).next().is_some()).then(|| [MARK, text].concat())
}

fn lfs_storage(config: &[u8]) -> Option<PathBuf> {
    // Every launch gets here, and few need the file parsed.
    config.windows(7).any(|word| word.eq_ignore_ascii_case(b"storage")).then_some(())?;
    Some(with_home(&parse_config(config)?.string("lfs.storage")?))
}

fn is_objects_at(tracer: &Tracer, path: &RealPath) -> bool {
    path.ends_with("objects")
        && ["../HEAD", "../refs"].iter().all(|part| tracer.file_type(&path.join(part)).is_ok())
}

fn is_lfs_store_at(tracer: &Tracer, path: &RealPath) -> bool {
    const PARTS: [&str; 7] = ["objects", "tmp", "incomplete", "logs", "cache", "bad", "lockcache.db"];
    tracer.file_type(&path.join("objects")).is_ok()
        && tracer
            .children(path)
            .is_ok_and(|all| all.iter().all(|(name, _)| PARTS.iter().any(|part| name == part)))
}

/// Whether a run that has not been checked yet is older than the last change of `file`.
fn may_be_unchecked(places: &Places, work_tree: &RealPath, file: &RealPath) -> bool {
    let changed = |path: &Path| {
        let found = path.symlink_metadata().ok()?;
        Some(
            SystemTime::UNIX_EPOCH + Duration::new(found.ctime().try_into().ok()?, found.ctime_nsec() as u32),
        )
    };
    // Renaming a directory into place changes only that.
    let info = file.parent().filter(|directory| directory.ends_with("info"));
    let Some(written) = changed(file).max(info.and_then(changed)) else { return true };
    // Any commit may change `objects`, so that counts only for the runs in this checkout.
    let moved = info.and_then(Path::parent).and_then(changed).unwrap_or(written);
    let is_here = |run: &Path| {
        let record = crate::file::read(&run.join("record.json"), 16 << 20).ok();
        let record = record.and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
        record.is_none_or(|record| {
            record["working_dir"].as_str().is_none_or(|there| work_tree.starts_with(there))
        })
    };
    let stores = if places.inside { vec![INSIDE_STATE.into()] } else { places.state_directories() };
    let runs = stores.iter().filter_map(|store| store.join("runs").read_dir().ok()).flatten().flatten();
    runs.map(|run| run.path()).any(|run| match run.metadata().and_then(|found| found.created()) {
        Ok(began) => began <= written || began <= moved && is_here(&run),
        Err(cause) => cause.kind() != std::io::ErrorKind::NotFound,
    })
}
