//! Sessions: a private home and `/tmp` that separate runs share.
//!
//! `sessions/NAME` has the `home` and `tmp` of every run with that `--session`. Each such run holds a
//! shared lock on the directory, and makes the file `in-use` in it. The first sweep that finds the
//! directory unlocked removes that file, which sets the directory's modification time. So a session's
//! idle time starts after its last run has ended, however long that run was and however it ended.
//!
//! `stop` sets the modification time to [`STOPPED`]. A session that is over is moved to `runs`, and
//! finished as a run is.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, RenameFlags, flock};
use rustix::io::Errno;

use super::{Store, is_still_at, make_private, open_directory, run_names_in, some_of};
use crate::error::{Cannot, Result};
use crate::paths::RealPath;

/// A session that nobody stopped is over when it has been unused for this long.
const MAX_IDLE: Duration = Duration::from_secs(24 * 3600);
const STOPPED: SystemTime = SystemTime::UNIX_EPOCH;
pub(super) const IN_USE: &str = "in-use";

/// Holds the shared lock.
pub struct Session {
    name: String,
    directory: File,
}

impl Store {
    /// `describe` writes the record of a new session.
    pub fn join_session(&self, name: &str, describe: impl FnOnce(&Path) -> Result<()>) -> Result<Session> {
        let path = self.session_path(name);
        let join = || -> io::Result<(File, bool)> {
            let directory = loop {
                make_private(&path)?;
                // The session may end between these two steps.
                if let Some(directory) = lock(&path, FlockOperation::LockShared)? {
                    break directory;
                }
            };
            let make = |part| match rustix::fs::mkdirat(&directory, part, Mode::RWXU) {
                Err(Errno::EXIST) => Ok(false),
                made => made.map(|()| true),
            };
            let is_first = make("home")?;
            make("tmp")?;
            let flags = OFlags::RDONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            rustix::fs::openat(&directory, IN_USE, flags, Mode::RUSR)?;
            // A run that starts after `stop` continues the session.
            directory.set_modified(SystemTime::now())?;
            Ok((directory, is_first))
        };
        let (directory, is_first) = join().cannot(format_args!("create {path}"))?;
        if is_first {
            describe(&path)?;
        }
        Ok(Session { name: name.to_owned(), directory })
    }

    pub fn leave_session(&self, Session { name, directory }: Session) {
        drop(directory);
        self.end_if_over(name).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Ends the sessions whose names `is_meant`, each as soon as no run uses it. Returns whether there was one.
    pub fn end_sessions(&self, is_meant: impl Fn(&str) -> bool) -> Result<bool> {
        let mut found = false;
        for name in self.session_names()?.iter().filter(|name| is_meant(name)) {
            let path = self.session_path(name);
            // Without the lock, a sweep that is removing `in-use` could overwrite the time.
            let stopped = lock(&path, FlockOperation::LockShared)
                .and_then(|directory| directory.map(|directory| directory.set_modified(STOPPED)).transpose());
            found |= stopped.cannot(format_args!("end the session in {path}"))?.is_some();
        }
        self.sweep_sessions(usize::MAX);
        Ok(found)
    }

    pub(super) fn sweep_sessions(&self, most: usize) {
        for name in some_of(self.session_names(), most) {
            self.end_if_over(name).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }

    fn end_if_over(&self, name: String) -> Result<()> {
        let path = self.session_path(&name);
        let claim = || -> io::Result<Option<File>> {
            let Some(directory) = lock(&path, FlockOperation::NonBlockingLockExclusive)? else {
                return Ok(None);
            };
            if !is_over(&directory)? {
                return Ok(None);
            }
            match rustix::fs::renameat_with(CWD, &*path, &self.runs, &name, RenameFlags::NOREPLACE) {
                // A run has the same name. A sweep after its end tries again.
                Err(Errno::EXIST) => Ok(None),
                moved => Ok(moved.map(|()| Some(directory))?),
            }
        };
        if let Some(directory) = claim().cannot(format_args!("end the session in {path}"))?
            && let Some(kept) = self.finish(self.run_in(directory.into(), &name))?
        {
            tracing::warn!("a session left {kept}");
        }
        Ok(())
    }

    fn session_path(&self, name: &str) -> RealPath {
        self.path.join("sessions").join(name)
    }

    fn session_names(&self) -> Result<Vec<String>> {
        let path = self.path.join("sessions");
        match open_directory(CWD, &*path) {
            Err(Errno::NOENT) => Ok(Vec::new()),
            opened => opened.and_then(|all| run_names_in(&all)).cannot(format_args!("list {path}")),
        }
    }
}

/// Opens and locks a session. None if it has ended, or if `how` does not wait and the lock is taken.
fn lock(path: &Path, how: FlockOperation) -> io::Result<Option<File>> {
    let locked = open_directory(CWD, path).and_then(|directory| {
        flock(&directory, how)?;
        Ok(is_still_at(&directory, CWD, path)?.then(|| directory.into()))
    });
    match locked {
        Err(Errno::NOENT | Errno::WOULDBLOCK) => Ok(None),
        other => Ok(other?),
    }
}

/// For a session that no run uses. Starts its idle time, if that has not started yet.
fn is_over(session: &File) -> io::Result<bool> {
    let modified = session.metadata()?.modified()?;
    if modified == STOPPED {
        return Ok(true);
    }
    match rustix::fs::unlinkat(session, IN_USE, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(modified.elapsed().is_ok_and(|idle| idle > MAX_IDLE)),
        removed => Ok(removed.map(|()| false)?),
    }
}
