//! Cleaning a run's private directories: temporary files are removed, and work is left.
//!
//! The command chose everything in there, so each step is relative to a descriptor and follows no
//! link. Whatever cannot be inspected or removed counts as work.

use std::cell::LazyCell;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, statat, unlinkat};
use rustix::io::{Errno, Result};

use super::{DeferredFree, denials, placeholders, watched};
use crate::policy::glob::matches;

/// Each level of the walk keeps a descriptor open, so its depth is bounded.
const MAX_DEPTH: usize = 200;
/// A sandbox can write its sub-agents' records, and could list enough patterns to stall a sweep.
const MAX_PATTERNS: usize = 1000;
const MAX_RECORD_BYTES: u64 = 64 << 20;

/// Where a command can write.
pub const PRIVATE: [&str; 3] = ["home", "tmp", "sub"];
/// What was held back of git's settings and hooks.
pub const HELD: &str = "held";
/// The files that describe a run, and are removed with it.
const RECORDS: [&str; 3] = [RECORD, "ledger", super::sessions::IN_USE];
pub const RECORD: &str = "record.json";
/// The directories of a run with `--cow`.
const OVERLAY: [&str; 4] = ["upper", "work", "repository", "base"];
/// How many entries of one directory of an overlay are left for the kernel to free.
const MAX_DEFERRED: usize = 16;
/// The files that only some runs have, and only while they are live.
const NOTES: [&str; 6] = [
    watched::FILE,
    watched::NEW_FILE,
    placeholders::LIST,
    placeholders::REMOVED,
    denials::FILE,
    super::HAS_INBOX,
];

/// What decides about the entries of one run's private directories.
struct Rules<'a> {
    /// Besides dot entries, the names at the top that are not work. Most runs leave none to ask about.
    scratch: &'a dyn Fn(&OsStr) -> bool,
    deferred: &'a DeferredFree,
    /// These are work whatever their names.
    unsaved: Vec<PathBuf>,
}

pub fn open_directory(parent: impl AsFd, name: impl rustix::path::Arg) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

pub fn names_in(directory: &OwnedFd) -> Result<Vec<OsString>> {
    let names = Dir::read_from(directory)?
        .map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
    names.filter(|name| !matches!(name, Ok(name) if name == "." || name == "..")).collect()
}

/// Removes what is not work from a run's directory, and returns the work that is left.
pub fn clean(run: &OwnedFd, deferred: &DeferredFree) -> Vec<PathBuf> {
    let mut work = Vec::new();
    defer_overlay(run, deferred);
    clean_run(run, Path::new(""), 0, deferred, &mut work);
    work.sort();
    work
}

/// The scratch patterns that the run itself was started with. If its record cannot be read there are none,
/// so more is kept.
fn recorded_scratch(run: &OwnedFd) -> Vec<String> {
    #[derive(Default, serde::Deserialize)]
    struct Record {
        scratch: Vec<String>,
    }
    let record = crate::file::read_regular(run, RECORD.as_ref(), MAX_RECORD_BYTES)
        .ok()
        .and_then(|(bytes, _)| serde_json::from_slice(&bytes).ok());
    let Record { mut scratch } = record.unwrap_or_default();
    scratch.truncate(MAX_PATTERNS);
    scratch
}

fn clean_run(run: &OwnedFd, path: &Path, depth: usize, deferred: &DeferredFree, work: &mut Vec<PathBuf>) {
    let _ = unlinkat(run, "socket", AtFlags::empty());
    // Without its lists, any file in the home may be a changed copy, so all of the home is work.
    let unsaved = super::unsaved::changed_copies(run).unwrap_or_else(|_| vec!["home".into()]);
    let unsaved = unsaved.iter().map(|place| path.join(place)).collect();
    let patterns = LazyCell::new(|| recorded_scratch(run));
    let scratch = &|name: &OsStr| patterns.iter().any(|pattern| matches(pattern.as_ref(), name));
    let rules = Rules { scratch, deferred, unsaved };
    PRIVATE.iter().for_each(|name| deferred.hold(run, name.as_ref()));
    for name in ["home", "tmp"] {
        let top = path.join(name);
        if rules.unsaved.contains(&top) {
            work.push(top);
        } else {
            clean_top(run, &top, depth, true, &rules, work);
        }
    }
    work.extend(statat(run, HELD, AtFlags::SYMLINK_NOFOLLOW).is_ok().then(|| path.join(HELD)));
    // An apply inside the sandbox can be undone only for as long as that lives.
    if let Ok(store) = open_directory(run, "sub") {
        let _ = remove(&store, "applied".as_ref(), depth);
        let _ = remove(&store, super::CLAUDE.as_ref(), depth);
    }
    // Its sub-agents' runs, at sub/runs/NAME and sub/kept/NAME.
    each_child(run, &path.join("sub"), depth, work, &|store, path, work| {
        each_child(store, path, depth, work, &|group, path, work| {
            let name = path.file_name().unwrap_or_default();
            if path.parent().is_some_and(|group| group.ends_with(super::console::CONSOLES)) {
                return super::console::remove(group, name);
            }
            if let Ok(run) = open_directory(group, name) {
                clean_run(&run, path, depth + 3, deferred, work);
                if has_overlay_files(&run) {
                    work.push(path.to_owned());
                } else if !work.last().is_some_and(|last| last.starts_with(path)) {
                    remove_overlay(&run);
                }
            }
            if !work.last().is_some_and(|last| last.starts_with(path)) && !remove_run(group, name) {
                work.push(path.to_owned());
            }
        });
    });
}

/// Removes the directory of a run that holds no work. Returns whether that was all there was.
pub fn remove_run(parent: &OwnedFd, name: &OsStr) -> bool {
    if let Ok(run) = open_directory(parent, name) {
        RECORDS.iter().for_each(|record| unlinkat(&run, *record, AtFlags::empty()).unwrap_or(()));
    }
    let remove = || unlinkat(parent, name, AtFlags::REMOVEDIR).is_ok();
    remove() || open_directory(parent, name).map(|run| remove_notes(&run)).is_ok() && remove()
}

pub fn remove_notes(run: &OwnedFd) {
    NOTES.iter().for_each(|note| unlinkat(run, *note, AtFlags::empty()).unwrap_or(()));
}

pub fn remove_overlay(run: &OwnedFd) {
    OVERLAY.iter().for_each(|name| remove(run, name.as_ref(), 0).unwrap_or(()));
}

/// Unmounting an overlay writes its whole file system to the disk, so each of the run's files has blocks to free.
fn defer_overlay(run: &OwnedFd, deferred: &DeferredFree) {
    let hold_entries = |directory: &OwnedFd| {
        let names = names_in(directory).unwrap_or_default();
        names.iter().take(MAX_DEFERRED).for_each(|name| deferred.hold(directory, name));
    };
    if let Ok(work) = open_directory(run, "work") {
        [run, &work].into_iter().chain(&open_directory(run, "base")).for_each(hold_entries);
    }
}

/// A doubt counts as yes.
fn has_overlay_files(run: &OwnedFd) -> bool {
    let repository = open_directory(run, "repository").and_then(|it| open_directory(it, "upper"));
    [open_directory(run, "upper"), repository].into_iter().any(|upper| {
        match upper.and_then(|it| names_in(&it)) {
            Ok(names) => !names.is_empty(),
            Err(cause) => cause != Errno::NOENT,
        }
    })
}

/// Visits what is in a directory, and removes the directory if that empties it.
fn each_child(
    parent: &OwnedFd,
    path: &Path,
    depth: usize,
    work: &mut Vec<PathBuf>,
    visit: &dyn Fn(&OwnedFd, &Path, &mut Vec<PathBuf>),
) {
    let name = path.file_name().unwrap_or_default();
    if matches!(unlinkat(parent, name, AtFlags::REMOVEDIR), Ok(()) | Err(Errno::NOENT)) {
        return;
    }
    match open_directory(parent, name).and_then(|directory| Ok((names_in(&directory)?, directory))) {
        Ok((names, directory)) if depth < MAX_DEPTH => {
            names.iter().for_each(|name| visit(&directory, &path.join(name), work))
        }
        _ => work.push(path.to_owned()),
    }
    let _ = unlinkat(parent, name, AtFlags::REMOVEDIR);
}

/// Cleans a private directory, or one that was made in it on the way to a grant.
fn clean_top(
    parent: &OwnedFd,
    path: &Path,
    depth: usize,
    is_at_top: bool,
    rules: &Rules<'_>,
    work: &mut Vec<PathBuf>,
) {
    each_child(parent, path, depth, work, &|directory, path, work| {
        let name = path.file_name().unwrap_or_default();
        rules.deferred.hold(directory, name);
        // Most are mount points, and an empty directory is never work.
        if unlinkat(directory, name, AtFlags::REMOVEDIR).is_ok() {
            return;
        }
        let stat = match statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => stat,
            Err(Errno::NOENT) => return,
            Err(_) => return work.push(path.to_owned()),
        };
        let is_scratch = is_at_top && (name.as_bytes().starts_with(b".") || (rules.scratch)(name));
        // The view marks the directories that lead to a writable grant with the sticky bit.
        let is_marked = FileType::from_raw_mode(stat.st_mode).is_dir()
            && [0o1700, 0o1755].contains(&(stat.st_mode & 0o7777));
        if rules.unsaved.iter().any(|file| file == path) {
            work.push(path.to_owned());
        } else if is_marked || rules.unsaved.iter().any(|file| file.starts_with(path)) {
            clean_top(directory, path, depth + 1, false, rules, work);
        } else if !is_scratch && holds_work(directory, name, depth) || remove(directory, name, depth).is_err()
        {
            work.push(path.to_owned());
        }
    });
}

fn holds_work(parent: &OwnedFd, name: &OsStr, depth: usize) -> bool {
    let inspect = || -> Result<bool> {
        let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory if depth >= MAX_DEPTH => true,
            FileType::Directory => {
                let directory = open_directory(parent, name)?;
                names_in(&directory)?.iter().any(|name| holds_work(&directory, name, depth + 1))
            }
            // The files that we made have `OWN_TIME` and mode 444, or are empty with mode 000.
            FileType::RegularFile
                if stat.st_mtime == crate::paths::inside::OWN_TIME && stat.st_mode & 0o7777 == 0o444 =>
            {
                false
            }
            FileType::RegularFile => stat.st_size > 0 || stat.st_mode & 0o7777 != 0,
            FileType::Symlink => stat.st_mtime != crate::paths::inside::OWN_TIME,
            _ => false,
        })
    };
    inspect().unwrap_or(true)
}

pub fn remove(parent: &OwnedFd, name: &OsStr, depth: usize) -> Result<()> {
    match unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Err(Errno::NOTDIR) => return unlinkat(parent, name, AtFlags::empty()),
        Err(Errno::NOTEMPTY | Errno::EXIST) if depth < MAX_DEPTH => {}
        other => return other,
    }
    // A read-only directory, as in Go's module cache, cannot be emptied. Its mode is changed through a
    // descriptor, so that no link is followed.
    if statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode & 0o700 != 0o700 {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::openat(parent, name, flags, Mode::empty())?;
        rustix::fs::chmod(crate::sys::descriptor::path_of(&directory), Mode::RWXU)?;
    }
    let directory = open_directory(parent, name)?;
    names_in(&directory)?.iter().try_for_each(|name| remove(&directory, name, depth + 1))?;
    unlinkat(parent, name, AtFlags::REMOVEDIR)
}
