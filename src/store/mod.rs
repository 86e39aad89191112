//! Runs on disk.
//!
//! `runs/NAME` holds a run's private `home` and `tmp`, the `socket` of its init, and in `sub` the
//! store of its sub-agents. It is locked for as long as its supervisor lives, which is all that
//! makes a name taken. When the run ends it is removed, or moved to `kept/` if it holds work.

mod carry;
mod leftovers;

use std::fs::DirBuilder;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FlockOperation, Mode, flock, mkdirat};
use rustix::io::Errno;

pub use self::carry::Carried;
use self::leftovers::{names_in, open_directory};
use crate::error::{Cannot, Result, error};
use crate::policy::path::RealPath;
use crate::policy::places::{INSIDE_STATE, Places, is_ours_to_make};
use crate::text::show;

pub struct Store {
    pub path: RealPath,
    runs: OwnedFd,
}

impl Store {
    /// Opens the user's store, and makes it if there is none.
    pub fn open(places: &Places) -> Result<Self> {
        if places.inside {
            return Self::open_at(places, INSIDE_STATE.as_ref());
        }
        if let Some(run_dir) = &places.landlock_run {
            return Self::open_at(places, &run_dir.join("sub"));
        }
        let directories = places.state_directories();
        let (fallback, preferred) = directories.split_last().expect("there is always a fallback");
        // A home that does not exist is not ours to make.
        let has_place = places.home.found.is_ok() || !preferred[0].starts_with(&places.home.real);
        let first = has_place.then(|| Self::open_at(places, &preferred[0]));
        match first {
            Some(Ok(store)) => Ok(store),
            Some(Err(error)) => Self::open_at(places, fallback).map_err(|_| error),
            None => Self::open_at(places, fallback),
        }
        .map_err(|error| error.remedy("set XDG_STATE_HOME to a directory of your own"))
    }

    fn open_at(places: &Places, path: &Path) -> Result<Self> {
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
        if !rustix::fs::lstat(path).is_ok_and(is_ours) || !is_ours(stat) {
            return Err(error!("cannot keep state in {}: it belongs to another user", show(path)));
        }
        if stat.st_mode & 0o077 != 0 {
            rustix::fs::chmod(&*real, Mode::RWXU).cannot(format_args!("make {real} private"))?;
        }
        Self::at(real)
    }

    fn at(path: RealPath) -> Result<Self> {
        let runs =
            open_directory(rustix::fs::CWD, &*path.join("runs")).cannot(format_args!("open {path}/runs"))?;
        Ok(Self { path, runs })
    }

    /// Makes a run's directory. Without a name it gets a random one.
    pub fn begin(&self, name: Option<&str>) -> Result<Run> {
        // A sweep holds the lock of a dead run for a moment, so a taken name gets a few tries.
        for _ in 0..50 {
            let name = name.map_or_else(random_name, str::to_owned);
            match self.try_begin(&name) {
                Err(Errno::EXIST) => match self.lock(&name) {
                    Ok(stale) => self.finish(stale)?.iter().for_each(Kept::report_killed),
                    Err(_) => std::thread::sleep(std::time::Duration::from_millis(5)),
                },
                // A sweep took the directory for a stale one before we locked it.
                Err(Errno::NOENT) => {}
                other => return other.cannot(format_args!("create a directory in {}/runs", self.path)),
            }
        }
        Err(match name {
            Some(name) => error!("a sandbox called {name} is running already")
                .remedy(format!("choose another --name, or: sandbox-run stop {name}")),
            None => error!("cannot create a directory in {}/runs", self.path),
        })
    }

    fn try_begin(&self, name: &str) -> Result<Run, Errno> {
        mkdirat(&self.runs, name, Mode::RWXU)?;
        let run = self.lock(name).map_err(|_| Errno::NOENT)?;
        ["home", "tmp", "sub"].into_iter().try_for_each(|part| mkdirat(&run.directory, part, Mode::RWXU))?;
        Ok(run)
    }

    fn lock(&self, name: &str) -> Result<Run, Errno> {
        let directory = open_directory(&self.runs, name)?;
        flock(&directory, FlockOperation::NonBlockingLockExclusive)?;
        // Its last holder may have removed it, and another run taken the name, since we opened it.
        if rustix::fs::fstat(&directory)?.st_ino
            != rustix::fs::statat(&self.runs, name, AtFlags::SYMLINK_NOFOLLOW)?.st_ino
        {
            return Err(Errno::NOENT);
        }
        Ok(Run { name: name.to_owned(), path: self.path.join("runs").join(name), directory })
    }

    /// Where a run's init listens. A socket's path may have 107 bytes, so it starts at a descriptor.
    pub fn socket(&self, name: &str) -> PathBuf {
        format!("{}/{name}/socket", crate::sys::descriptor::path_of(&self.runs)).into()
    }

    /// The runs that have a directory, live or not.
    pub fn names(&self) -> Vec<String> {
        let names = names_in(&self.runs).unwrap_or_default().into_iter();
        names.filter_map(|name| name.into_string().ok()).filter(|name| is_run_name(name)).collect()
    }

    /// Removes the directory of a run that has ended, and keeps what was work.
    pub fn finish(&self, run: Run) -> Result<Option<Kept>> {
        let work = leftovers::sift(&run.directory);
        if work.is_empty() && rustix::fs::unlinkat(&self.runs, &run.name, AtFlags::REMOVEDIR).is_ok() {
            return Ok(None);
        }
        let kept = self.path.join("kept");
        let keep = || -> io::Result<RealPath> {
            make_private(&kept)?;
            let place = Some(kept.join(&run.name)).filter(|place| place.symlink_metadata().is_err());
            let place = place.unwrap_or_else(|| kept.join(format!("{}-{}", run.name, random_name())));
            // Renaming a directory never replaces one that holds anything.
            std::fs::rename(&run.path, &place).map(|()| place)
        };
        Ok(Some(Kept {
            place: keep().cannot(format_args!("move the work in {} to {kept}", run.path))?,
            work,
        }))
    }

    /// Finishes the runs whose supervisor was killed.
    pub fn sweep_and_report(&self) {
        for run in self.names().iter().filter_map(|name| self.lock(name).ok()) {
            match self.finish(run) {
                Ok(kept) => kept.iter().for_each(Kept::report_killed),
                Err(error) => tracing::warn!("{error}"),
            }
        }
    }
}

/// Makes a directory and those above it, for the user alone.
pub fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn is_run_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    name.len() <= 64 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_plain)
}

fn random_name() -> String {
    use std::hash::BuildHasher;
    format!("{:08x}", std::hash::RandomState::new().hash_one(()) as u32)
}

pub struct Run {
    pub name: String,
    pub path: RealPath,
    /// Holds the lock.
    directory: OwnedFd,
}

/// Work that a run left in its private directories.
pub struct Kept {
    place: RealPath,
    /// Relative to `place`.
    work: Vec<PathBuf>,
}

impl Kept {
    fn report_killed(&self) {
        tracing::warn!("a run that was killed left work: {self}");
    }
}

impl std::fmt::Display for Kept {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const NAMED: usize = 3;
        let names: Vec<_> = self.work.iter().take(NAMED).map(|path| show(path).to_string()).collect();
        f.write_str(&names.join(", "))?;
        if self.work.len() > NAMED {
            write!(f, " and {} more", self.work.len() - NAMED)?;
        }
        write!(f, " in {}", self.place)
    }
}
