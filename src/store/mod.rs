//! Runs on disk.
//!
//! `runs/NAME` holds a run's private `home` and `tmp`, the `socket` of its init, and in `sub` the
//! store of its sub-agents. Its supervisor holds a lock on it, and a name is in use for as long as
//! that lock is held. When the run ends the directory is removed, or moved to `kept/` if it holds work.
//! A sweep does that for the runs whose supervisor was killed.

pub mod checked_logins;
pub mod console;
mod deferred_free;
pub mod denials;
#[cfg(test)]
pub mod fuzz;
mod home_copies;
mod lazy_caches;
mod leftovers;
mod locations;
mod merge;
mod orphans;
mod own_directories;
mod placeholders;
mod sessions;
mod settings;
mod slots;
mod unsaved;
pub mod watched;
mod written;

use std::fs::DirBuilder;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, RenameFlags, flock, mkdirat};
use rustix::io::Errno;

pub use self::deferred_free::DeferredFree;
pub use self::home_copies::HomeCopies;
pub use self::lazy_caches::keep_lazy_caches;
pub use self::leftovers::{names_in, open_directory, remove};
pub use self::locations::Locations;
pub use self::own_directories::claim_own_directories;
pub use self::placeholders::{Placeholders, is_placeholder};
pub use self::written::note_writable_grants;
use crate::error::{Cannot, Result, error};
use crate::paths::RealPath;
use crate::paths::inside::INSIDE_STATE;
use crate::policy::places::{Places, is_ours_to_make};
use crate::protocol::call::is_run_name;
pub use crate::text::random_name;
use crate::text::show;

/// In a run's directory, a link to its cgroup.
const CGROUP: &str = "cgroup";

/// In a run's directory, an empty file that is there once it has an inbox.
pub const HAS_INBOX: &str = "has-inbox";

/// In the store, what the hook for Claude Code remembers.
pub const CLAUDE: &str = "claude";

/// How many runs, and how many sessions, a launch looks at, so that its time does not grow with their number.
/// One that it passes over counts as live until a later sweep, or until its name is asked for.
const SWEPT_BY_A_LAUNCH: usize = 32;

pub struct Store {
    pub path: RealPath,
    runs: OwnedFd,
    callbacks: Callbacks,
    /// Where projects' copies of home files are kept. A sweep saves a killed run's nowhere else.
    cache_directories: Vec<PathBuf>,
}

/// The steps of ending a run that the layer above takes.
pub struct Callbacks {
    /// Tells whether the overlay in a run's directory holds a change.
    pub holds_changes: fn(&Path) -> bool,
    /// For a run whose supervisor was killed, before its directory is cleaned.
    pub after_kill: fn(&Run),
}

impl Store {
    /// Opens the user's store, and makes it if there is none.
    pub fn open(places: &Places, callbacks: Callbacks) -> Result<Self> {
        let path = Self::locate(places)?;
        let runs = open_directory(CWD, &*path.join("runs")).cannot(format_args!("open {path}/runs"))?;
        Ok(Self { path, runs, callbacks, cache_directories: places.cache_directories() })
    }

    fn locate(places: &Places) -> Result<RealPath> {
        if places.inside {
            return Self::make_at(places, INSIDE_STATE.as_ref());
        }
        if let Some(run_dir) = &places.landlock_run {
            return Self::make_at(places, &run_dir.join("sub"));
        }
        let directories = places.state_directories();
        let (fallback, preferred) = directories.split_last().expect("there is always a fallback");
        // Making the store would otherwise create a home directory that does not exist.
        let has_place = places.home.found.is_ok() || !preferred[0].starts_with(&places.home.real);
        let first = has_place.then(|| Self::make_at(places, &preferred[0]));
        match first {
            Some(Ok(path)) => Ok(path),
            Some(Err(error)) => Self::make_at(places, fallback).map_err(|_| error),
            None => Self::make_at(places, fallback),
        }
        .map_err(|error| error.remedy("set XDG_STATE_HOME to a directory of your own"))
    }

    fn make_at(places: &Places, path: &Path) -> Result<RealPath> {
        let uid = rustix::process::geteuid().as_raw();
        let runs = path.join("runs");
        if !runs.is_dir() {
            if !is_ours_to_make(path) {
                return Err(error!("cannot keep state in {}: it is not this user's to write", show(path)));
            }
            make_private(&runs).cannot(format_args!("create {}", show(&runs)))?;
        }
        let is_ours = |stat: rustix::fs::Stat| stat.st_uid == uid;
        let real = places.tracer.trace(&RealPath::new("/"), path).real;
        let stat = rustix::fs::lstat(&*real).cannot(format_args!("inspect {real}"))?;
        let link = rustix::fs::lstat(path).cannot(format_args!("inspect {}", show(path)))?;
        if !is_ours(link) || !is_ours(stat) {
            return Err(error!("cannot keep state in {}: it belongs to another user", show(path)));
        }
        if stat.st_mode & 0o077 != 0 {
            rustix::fs::chmod(&*real, Mode::RWXU).cannot(format_args!("make {real} private"))?;
        }
        Ok(real)
    }

    /// Makes and locks a run's directory. Without a name it gets a random one.
    /// With an `overlay` on that directory, it resumes the one that was kept under its name.
    ///
    /// It sweeps first, so that this run's home files start from what a killed run had changed.
    pub fn begin(&self, name: Option<&str>, overlay: Option<&RealPath>) -> Result<Run> {
        self.sweep(SWEPT_BY_A_LAUNCH);
        let action = format_args!("create a directory in {}/runs", self.path);
        // Another process's sweep may hold the lock of a dead run, so a taken name gets a few tries.
        for _ in 0..50 {
            let name = name.map_or_else(random_name, str::to_owned);
            let resumed = if overlay.is_some() { self.resume(&name) } else { Ok(None) };
            match resumed.transpose().unwrap_or_else(|| self.create(&name)) {
                Err(Errno::EXIST) => match self.lock_abandoned(&name).cannot(action)? {
                    Some(abandoned) => {
                        orphans::wait_for_last_processes();
                        self.finish_abandoned(abandoned)?
                    }
                    None => std::thread::sleep(Duration::from_millis(5)),
                },
                made => {
                    let run = made.cannot(action)?;
                    self.forget_console(&run.name);
                    self.set_aside(&run.name).cannot(format_args!("rename the work of an earlier {name}"))?;
                    overlay.map_or(Ok(()), |lower| run.make_overlay_directories(lower)).cannot(action)?;
                    return Ok(run);
                }
            }
        }
        Err(match name {
            Some(name) => error!("a sandbox called {name} is running already")
                .remedy(format!("choose another --name, or: sandbox-run stop {name}")),
            None => error!("cannot {action}"),
        })
    }

    /// Makes a run's directory and locks it. To a sweep, that is one step: see [`Self::lock_abandoned`].
    fn create(&self, name: &str) -> Result<Run, Errno> {
        let _no_sweep = self.lock_runs(FlockOperation::LockShared)?;
        mkdirat(&self.runs, name, Mode::RWXU)?;
        let directory = open_directory(&self.runs, name)?;
        // This waits at most for a sweep that is testing the lock.
        flock(&directory, FlockOperation::LockExclusive)?;
        Ok(self.run_in(directory, name))
    }

    /// Gives the work that an earlier run of this name left a name of its own, so that it cannot pass for
    /// the new run's.
    fn set_aside(&self, name: &str) -> Result<(), Errno> {
        let (kept, other) = (self.path.join("kept"), format!("{name}-{}", random_name()));
        let rename = || {
            // This waits for an `apply` to end.
            let directory = open_directory(CWD, &*kept.join(name))?;
            flock(&directory, FlockOperation::LockExclusive)?;
            rustix::fs::renameat_with(
                CWD,
                &*kept.join(name),
                CWD,
                &*kept.join(&other),
                RenameFlags::NOREPLACE,
            )
        };
        match rename() {
            Err(Errno::NOENT) => Ok(()),
            renamed => {
                renamed.map(|()| tracing::warn!("the work that an earlier {name} left is now called {other}"))
            }
        }
    }

    /// Moves a kept run back to `runs`, also one that left only private files. None if none has this name.
    fn resume(&self, name: &str) -> Result<Option<Run>, Errno> {
        let kept = self.path.join("kept").join(name);
        let take = || {
            let directory = open_directory(CWD, &*kept)?;
            // This waits for an `apply` to end. The lock stays on the directory when that is renamed.
            flock(&directory, FlockOperation::LockExclusive)?;
            rustix::fs::renameat_with(CWD, &*kept, &self.runs, name, RenameFlags::NOREPLACE)?;
            Ok(self.run_in(directory, name))
        };
        match take() {
            Err(Errno::NOENT) => Ok(None),
            taken => taken.map(Some),
        }
    }

    /// Locks the directory of a run that has no supervisor. None if it has one, has an init, or is gone.
    fn lock_abandoned(&self, name: &str) -> Result<Option<Run>, Errno> {
        let lock = || {
            let directory = open_directory(&self.runs, name)?;
            flock(&directory, FlockOperation::NonBlockingLockExclusive)?;
            // It may also be unlocked because `create` has only just made it. So let go, wait until no
            // `create` is under way, and test again.
            flock(&directory, FlockOperation::Unlock)?;
            let _no_create = self.lock_runs(FlockOperation::LockExclusive)?;
            flock(&directory, FlockOperation::NonBlockingLockExclusive)?;
            Ok(is_still_at(&directory, &self.runs, name)?.then(|| self.run_in(directory, name)))
        };
        match lock() {
            Err(Errno::WOULDBLOCK | Errno::NOENT) => Ok(None),
            locked => Ok(locked?.filter(|_| orphans::has_init_gone(&self.socket(name)))),
        }
    }

    /// Locks `runs` itself, until the returned descriptor is closed.
    fn lock_runs(&self, how: FlockOperation) -> Result<OwnedFd, Errno> {
        let runs = open_directory(&self.runs, ".")?;
        flock(&runs, how).map(|()| runs)
    }

    fn run_in(&self, directory: OwnedFd, name: &str) -> Run {
        Run { name: name.to_owned(), path: self.path.join("runs").join(name), directory }
    }

    /// Where a run's init listens. A socket's path may have 107 bytes, so it starts at a descriptor.
    pub fn socket(&self, name: &str) -> PathBuf {
        format!("{}/{name}/socket", crate::sys::descriptor::path_of(&self.runs)).into()
    }

    /// The runs that have a directory, live or not.
    pub fn names(&self) -> Result<Vec<String>> {
        run_names_in(&self.runs).cannot(format_args!("list {}/runs", self.path))
    }

    /// As [`Self::finish`], for the run that we supervised, when we are about to exit.
    pub fn finish_last(&self, run: Run) -> (Result<Option<Kept>>, DeferredFree) {
        let deferred = DeferredFree::new();
        (self.finish_into(run, &deferred), deferred)
    }

    /// Removes the directory of a run that has ended, and keeps what was work.
    fn finish(&self, run: Run) -> Result<Option<Kept>> {
        self.finish_into(run, &DeferredFree::default())
    }

    fn finish_into(&self, run: Run, deferred: &DeferredFree) -> Result<Option<Kept>> {
        if let Ok(cgroup) = rustix::fs::readlinkat(&run.directory, CGROUP, Vec::new()) {
            crate::cgroup::remove(Path::new(std::ffi::OsStr::from_bytes(cgroup.as_bytes())));
            let _ = rustix::fs::unlinkat(&run.directory, CGROUP, AtFlags::empty());
        }
        deferred.hold(&self.runs, run.name.as_ref());
        let work = leftovers::clean(&run.directory, deferred);
        let has_changes = (self.callbacks.holds_changes)(&run.path);
        if !has_changes {
            leftovers::remove_overlay(&run.directory);
        }
        if work.is_empty() && !has_changes && leftovers::remove_run(&self.runs, run.name.as_ref()) {
            return Ok(None);
        }
        leftovers::remove_notes(&run.directory);
        let kept = self.path.join("kept");
        let keep = || -> io::Result<RealPath> {
            make_private(&kept)?;
            let place = match kept.join(&run.name).symlink_metadata() {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => kept.join(&run.name),
                taken => taken.map(|_| kept.join(format!("{}-{}", run.name, random_name())))?,
            };
            // Renaming a directory never replaces one that holds anything.
            std::fs::rename(&run.path, &place).map(|()| place)
        };
        Ok(Some(Kept {
            place: keep().cannot(format_args!("move the work in {} to {kept}", run.path))?,
            work,
            has_changes,
        }))
    }

    /// Finishes the runs whose supervisor was killed, and the sessions that are over.
    pub fn sweep_and_report(&self) {
        self.sweep(usize::MAX);
    }

    /// The same, among at most this many of each.
    fn sweep(&self, most: usize) {
        self.sweep_sessions(most);
        // They are found first and locked again later, so that any number of them cost one wait.
        let mut names = some_of(self.names(), most);
        names.retain(|name| !matches!(self.lock_abandoned(name), Ok(None) | Err(Errno::NOTDIR)));
        if !names.is_empty() {
            orphans::wait_for_last_processes();
        }
        for name in names {
            let finished = match self.lock_abandoned(&name) {
                Ok(Some(run)) => self.finish_abandoned(run),
                // What is not a directory is not a run.
                Ok(None) | Err(Errno::NOTDIR) => Ok(()),
                Err(cause) => Err(cause).cannot(format_args!("lock {}/runs/{name}", self.path)),
            };
            finished.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }

    fn finish_abandoned(&self, run: Run) -> Result<()> {
        (self.callbacks.after_kill)(&run);
        // Before its sub-agents' directories go, which list theirs.
        placeholders::release_after_kill(&run);
        watched::report_after_kill(&run);
        home_copies::save_after_kill(&run, &self.cache_directories);
        if let Some(kept) = self.finish(run)? {
            tracing::warn!("a run that was killed left {kept}");
        }
        Ok(())
    }
}

/// Whether `name` still leads to the open `directory`. Between our opening and locking it, the last
/// holder of the lock may have removed it, and another process may have made a new one.
fn is_still_at(directory: impl AsFd, parent: impl AsFd, name: impl rustix::path::Arg) -> Result<bool, Errno> {
    match rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(false),
        found => Ok(found?.st_ino == rustix::fs::fstat(directory)?.st_ino),
    }
}

/// At most `most` of `names`, from a different start each time.
fn some_of(names: Result<Vec<String>>, most: usize) -> Vec<String> {
    let mut names = names.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default();
    if names.len() > most {
        let start = UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() as usize % names.len();
        names.rotate_left(start);
        names.truncate(most);
    }
    names
}

fn run_names_in(directory: &OwnedFd) -> Result<Vec<String>, Errno> {
    let names = names_in(directory)?.into_iter().filter_map(|name| name.into_string().ok());
    Ok(names.filter(|name| is_run_name(name)).collect())
}

/// Makes a directory and those above it, for the user alone.
pub fn make_private(path: &Path) -> io::Result<()> {
    // From the top down: a parent's `--watch` would report a `mkdir` that fails with ENOENT as a denial.
    let missing: Vec<_> = path.ancestors().take_while(|above| !above.is_dir()).collect();
    missing
        .into_iter()
        .rev()
        .try_for_each(|directory| DirBuilder::new().recursive(true).mode(0o700).create(directory))
}

pub struct Run {
    pub name: String,
    pub path: RealPath,
    /// Holds the lock.
    pub directory: OwnedFd,
}

impl Run {
    /// Makes the directories that the command writes in.
    pub fn make_private_directories(&self) -> Result<()> {
        let made = leftovers::PRIVATE.iter().try_for_each(|part| self.make(part).map(drop));
        made.cannot(format_args!("create a directory in {}", self.path))
    }

    fn make_overlay_directories(&self, lower: &Path) -> Result<(), Errno> {
        self.make("work")?;
        // The overlay marks a directory as emptied with such an attribute.
        let probe = rustix::fs::fgetxattr(&self.directory, "user.overlay.opaque", &mut [0u8; 0]);
        if probe == Err(Errno::NOTSUP) {
            tracing::warn!(
                "the store's file system has no extended attributes, so under --cow the command cannot remove \
                 a directory that the host has\n  to allow that, set XDG_STATE_HOME to a directory on disk"
            );
        }
        if self.make("upper")? {
            // The root of an overlay has the mode of its upper directory.
            let mode = Mode::from_raw_mode(rustix::fs::stat(lower)?.st_mode);
            rustix::fs::chmodat(&self.directory, "upper", mode, AtFlags::empty())?;
        }
        Ok(())
    }

    /// Returns whether it was missing.
    fn make(&self, part: &str) -> Result<bool, Errno> {
        match mkdirat(&self.directory, part, Mode::RWXU) {
            Err(Errno::EXIST) => Ok(false),
            made => made.map(|()| true),
        }
    }

    /// Records the run's cgroup, so that a sweep can remove it if we are killed.
    pub fn note_cgroup(&self, cgroup: &Path) -> Result<()> {
        rustix::fs::symlinkat(cgroup, &self.directory, CGROUP).cannot(format_args!("write in {}", self.path))
    }
}

/// Work that a run left in its private directories.
pub struct Kept {
    place: RealPath,
    /// Relative to `place`.
    work: Vec<PathBuf>,
    has_changes: bool,
}

impl Kept {
    /// What was left outside the overlay, by the names that it had inside the sandbox.
    pub fn files(&self) -> impl Iterator<Item = String> {
        self.work.iter().map(|path| match path.strip_prefix("home") {
            Ok(rest) => format!("~/{}", show(rest)),
            Err(_) if path.starts_with("tmp") => format!("/{}", show(path)),
            Err(_) if path == Path::new(leftovers::HELD) => "changes to git's files".to_owned(),
            Err(_) if path.ends_with(leftovers::HELD) => "a sub-agent's changes to git's files".to_owned(),
            Err(_) => format!("a sub-agent's {}", show(path.file_name().unwrap_or_default())),
        })
    }

    pub fn name(&self) -> String {
        show(self.place.file_name().unwrap_or_default()).to_string()
    }
}

impl std::fmt::Display for Kept {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const NAMED: usize = 3;
        let changes = self.has_changes.then(|| "changes to the working directory".to_owned());
        let more = (self.work.len() > NAMED).then(|| format!("{} more", self.work.len() - NAMED));
        let parts: Vec<_> = changes.into_iter().chain(self.files().take(NAMED)).chain(more).collect();
        let name = self.name();
        write!(f, "work in {} ({}); get it with: sandbox-run apply {name}", self.place, parts.join(", "))
    }
}
