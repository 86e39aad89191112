//! Runs on disk.
//!
//! `runs/ID` holds a run's private `home` and `tmp`, and is locked for as long as its supervisor
//! lives. When the run ends it is removed, or moved to `kept/ID` if it holds work.

mod leftovers;

use std::fs::DirBuilder;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, flock, mkdirat};
use rustix::io::Errno;

use self::leftovers::{names_in, open_directory};
use crate::error::{Cannot, Result, error};
use crate::policy::path::RealPath;
use crate::policy::places::Places;
use crate::text::show;

pub struct Store {
    pub path: RealPath,
    runs: OwnedFd,
}

impl Store {
    /// Opens the user's store, and makes it if there is none.
    pub fn open(places: &Places) -> Result<Self> {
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
        let existing = path.ancestors().find_map(|above| rustix::fs::stat(above).ok());
        // After `sudo` the home may be somebody else's, who must not be left with root's directories.
        if existing.is_some_and(|stat| stat.st_uid != uid && stat.st_mode & 0o002 == 0) {
            return Err(error!("cannot keep state in {}: it belongs to another user", show(path)));
        }
        let runs = path.join("runs");
        if !runs.is_dir() {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&runs)
                .cannot(format_args!("create {}", show(&runs)))?;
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

    pub fn begin(&self) -> Result<Run> {
        loop {
            match self.try_begin() {
                // The id is taken, or a sweep took the directory for a stale one before we locked it.
                Err(Errno::EXIST | Errno::NOENT) if self.path.join("runs").exists() => {}
                other => return other.cannot(format_args!("create a directory in {}/runs", self.path)),
            }
        }
    }

    fn try_begin(&self) -> Result<Run, Errno> {
        let mut random = [0u8; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let id = format!("{:08x}", u32::from_ne_bytes(random));
        mkdirat(&self.runs, &id, Mode::RWXU)?;
        let directory = open_directory(&self.runs, &id)?;
        flock(&directory, FlockOperation::LockExclusive)?;
        for name in ["home", "tmp"] {
            mkdirat(&directory, name, Mode::RWXU)?;
        }
        Ok(Run { path: self.path.join("runs").join(&id), id, directory })
    }

    /// Removes the directory of a run that has ended, and keeps what was work.
    pub fn finish(&self, run: Run) -> Result<Option<Kept>> {
        let work = leftovers::sift(&run.directory);
        if work.is_empty()
            && rustix::fs::unlinkat(&self.runs, &run.id, rustix::fs::AtFlags::REMOVEDIR).is_ok()
        {
            return Ok(None);
        }
        let place = self.path.join("kept").join(&run.id);
        let keep = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(self.path.join("kept"))?;
            std::fs::rename(&run.path, &place)
        };
        keep().cannot(format_args!("move the work in {} to {place}", run.path))?;
        Ok(Some(Kept { place, work }))
    }

    /// Finishes the runs whose supervisor was killed.
    pub fn sweep(&self) -> Vec<Kept> {
        let abandoned = |name: std::ffi::OsString| {
            let id = name.into_string().ok()?;
            let directory = open_directory(&self.runs, &id).ok()?;
            flock(&directory, FlockOperation::NonBlockingLockExclusive).ok()?;
            // Its supervisor may have finished it between our listing and our lock.
            let path = self.path.join("runs").join(&id);
            path.exists().then_some(Run { path, id, directory })
        };
        let runs = names_in(&self.runs).unwrap_or_default().into_iter().filter_map(abandoned);
        runs.filter_map(|run| self.finish(run).ok()?).collect()
    }
}

pub struct Run {
    pub id: String,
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
