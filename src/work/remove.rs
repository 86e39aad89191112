//! Removing a run, however deep or locked its directories are.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use indicatif::ProgressBar;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::tree::Tree;
use crate::store::{names_in, open_directory};
use crate::sys::descriptor::path_of;

/// How the names start of runs that are on their way out.
pub const DOOMED: &str = ".removing-";

/// Removes the directory at `place` in `kept`. It is renamed first: half of an overlay would read
/// as different changes.
pub fn remove(kept: &Tree, place: &Path, progress: &ProgressBar) -> io::Result<()> {
    let (parent, name) = kept.locate(place)?;
    let doomed = format!("{DOOMED}{}", unlock(&parent, name)?);
    fs::renameat(&parent, name, &kept.root, &doomed)?;
    match destroy(&kept.root, doomed.as_ref(), progress) {
        // Another process took it for abandoned.
        Err(Errno::NOENT) => Ok(()),
        other => Ok(other?),
    }
}

/// Finishes the removals that were interrupted.
pub fn resume(kept: &Tree) {
    for name in kept.names(Path::new("")).unwrap_or_default() {
        if name.as_encoded_bytes().starts_with(DOOMED.as_bytes())
            && let Ok(directory) = open_directory(&kept.root, &name)
            && fs::flock(&directory, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            let _ = destroy(&kept.root, &name, &ProgressBar::hidden());
        }
    }
}

/// Moves each subdirectory up to the top before it is emptied, so that depth costs neither stack
/// nor descriptors.
fn destroy(parent: &OwnedFd, name: &OsStr, progress: &ProgressBar) -> Result<(), Errno> {
    let top = open_directory(parent, name)?;
    let mut pending = names_in(&top)?;
    while let Some(next) = pending.pop() {
        if unlink(&top, &next, progress)? {
            continue;
        }
        unlock(&top, &next)?;
        let directory = open_directory(&top, &next)?;
        for entry in names_in(&directory)? {
            if !unlink(&directory, &entry, progress)? {
                let lifted = format!("{DOOMED}{}", unlock(&directory, &entry)?);
                fs::renameat(&directory, &entry, &top, &lifted)?;
                pending.push(lifted.into());
            }
        }
        fs::unlinkat(&top, &next, AtFlags::REMOVEDIR)?;
    }
    fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
}

/// False for a directory that is not empty.
fn unlink(parent: &OwnedFd, name: &OsStr, progress: &ProgressBar) -> Result<bool, Errno> {
    progress.inc(1);
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR).is_ok()),
        other => other.map(|()| true),
    }
}

/// Opens a directory to its owner, and returns its inode number.
fn unlock(parent: &OwnedFd, name: &OsStr) -> Result<u64, Errno> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = fs::openat(parent, name, flags, Mode::empty())?;
    let stat = fs::fstat(&directory)?;
    if stat.st_mode & 0o700 != 0o700 {
        fs::chmod(path_of(&directory), Mode::RWXU)?;
    }
    Ok(stat.st_ino)
}
