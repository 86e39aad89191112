//! What the files that make the host run code were at launch, to tell which of them a run has changed.
//!
//! That is saved in the run's directory, so that a sweep can tell it for a run that was killed.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Run;
use super::checked_logins::CheckedLogins;
use super::placeholders::is_placeholder;
use crate::file::read_regular;
use crate::paths::{PathMap, RealPath, Tree};
use crate::policy::trace::is_locked_by_caller;

pub(super) const FILE: &str = "watched";
pub(super) const NEW_FILE: &str = "watched.new";
const MAX_FILE_BYTES: u64 = 64 << 20;
/// Past these, a file or directory is judged by its change time.
const MAX_BYTES: u64 = 1 << 20;
const MAX_READ_DEPTH: usize = 1;
const MAX_ENTRIES: usize = 10_000;
/// The changes below one path that are named.
const NAMED: usize = 5;

type Fingerprints = PathMap<[u8; 32]>;

#[derive(Default, Serialize, Deserialize)]
pub struct Watched {
    paths: BTreeSet<RealPath>,
    /// Of each file at or below those paths.
    before: Fingerprints,
    /// Guarded paths that did not exist at launch, and have not been reported.
    pub absent: BTreeSet<RealPath>,
    pub logins: Vec<CheckedLogins>,
}

impl Watched {
    pub fn add(&mut self, paths: impl IntoIterator<Item = RealPath>) {
        let mut new: BTreeSet<_> = paths.into_iter().filter(|path| !self.paths.contains(path)).collect();
        for (path, fingerprint) in survey(&new) {
            self.before.entry(path).or_insert(fingerprint);
        }
        self.paths.append(&mut new);
    }

    /// As [`Self::add`], for paths that are known not to exist.
    pub fn add_missing(&mut self, paths: impl IntoIterator<Item = RealPath>) {
        self.paths.extend(paths);
    }

    /// Whether a sweep would arrive at the same from a record with these `alerts`, so that most launches
    /// need not write the file. What is absent in a git directory is not ours to report then.
    pub fn follows_from_record<T>(&self, alerts: &PathMap<T>) -> bool {
        let is_known = |path: &RealPath| alerts.contains_key(path) || path.iter().any(|name| name == ".git");
        self.before.is_empty()
            && self.logins.is_empty()
            && self.paths.iter().chain(&self.absent).all(is_known)
            && alerts.keys().all(|path| self.paths.contains(path) || self.absent.contains(path))
    }

    pub fn save(&self, run_dir: &Path) -> io::Result<()> {
        fs::write(run_dir.join(NEW_FILE), postcard::to_stdvec(self).map_err(io::Error::other)?)?;
        fs::rename(run_dir.join(NEW_FILE), run_dir.join(FILE))
    }

    /// Holds new logins back, and returns a warning for each change since the launch. `when` it was made.
    pub fn finish(&self, when: &str) -> Vec<String> {
        let mut warnings: Vec<_> = self.logins.iter().filter_map(CheckedLogins::hold_back).collect();
        let after = survey(&self.paths);
        for path in self.absent.iter().filter(|path| !self.paths.contains(*path)) {
            let found = path.symlink_metadata();
            warnings.extend(found.as_ref().err().and_then(|cause| closed(path, cause)));
            warnings.extend((found.is_ok() && !is_placeholder(path)).then(|| appeared(path)));
        }
        for top in self.paths.iter().filter(|_| after != self.before) {
            let files: BTreeSet<_> =
                self.before.within(top).chain(after.within(top)).map(|it| it.0).collect();
            let changes =
                files.into_iter().filter_map(|file| match (self.before.get(file), after.get(file)) {
                    (before, after) if before == after => None,
                    (_, Some(&CLOSED)) => Some((file, "put behind a closed directory")),
                    (None, _) => Some((file, "created")),
                    (_, None) => Some((file, "removed")),
                    _ => Some((file, "changed")),
                });
            let changes: Vec<_> = changes.collect();
            warnings.extend(changes.iter().take(NAMED).map(|(file, what)| {
                format!(
                    "{file} was {what} {when}; it can make the host run code, so check it before you trust it"
                )
            }));
            let more = changes.len().saturating_sub(NAMED);
            warnings.extend((more > 0).then(|| format!("so were {more} more in {top}")));
        }
        warnings
    }
}

/// What a sweep needs of a run's record.
#[derive(Deserialize)]
pub(super) struct Record {
    /// In format 1, no file of watched paths did not mean that they were all absent.
    format: u32,
    alerts: Vec<Name>,
    working_dir: Name,
    is_writable: bool,
    copy_on_write: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Name {
    Text(String),
    Raw(Vec<u8>),
}

impl Name {
    fn path(&self) -> RealPath {
        match self {
            Self::Text(text) => RealPath::new(text),
            Self::Raw(bytes) => RealPath::new(std::ffi::OsStr::from_bytes(bytes)),
        }
    }
}

impl Record {
    pub(super) fn of(run: &Run) -> Option<Self> {
        serde_json::from_slice::<Self>(&read(run, super::leftovers::RECORD)?).ok().filter(|it| it.format > 1)
    }

    /// None if the command could not write the host's.
    pub(super) fn writable_working_dir(&self) -> Option<RealPath> {
        (self.is_writable && !self.copy_on_write).then(|| self.working_dir.path())
    }
}

fn read(run: &Run, name: &str) -> Option<Vec<u8>> {
    read_regular(&run.directory, name.as_ref(), MAX_FILE_BYTES).ok().map(|(bytes, _)| bytes)
}

/// Reports the changes of a run whose supervisor was killed.
pub(super) fn report_after_kill(run: &Run) {
    let from_record = || {
        let record = Record::of(run).filter(|record| record.writable_working_dir().is_some())?;
        Some(Watched { paths: record.alerts.iter().map(Name::path).collect(), ..Watched::default() })
    };
    let watched = read(run, FILE).map_or_else(from_record, |bytes| postcard::from_bytes(&bytes).ok());
    let when = format!("during or after the run {}, which was killed", run.name);
    watched.iter().flat_map(|watched| watched.finish(&when)).for_each(|warning| tracing::warn!("{warning}"));
}

pub fn appeared(path: &RealPath) -> String {
    format!(
        "{path} is a guarded path, but it appeared during the run and so was not guarded; check it before you trust it"
    )
}

fn is_closed(path: &Path, cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::PermissionDenied && is_locked_by_caller(path)
}

fn closed(path: &RealPath, cause: &io::Error) -> Option<String> {
    is_closed(path, cause).then(|| {
        format!("{path} can make the host run code, and is behind a closed directory; check it before you trust it")
    })
}

/// In place of the fingerprint of what the caller cannot look at without opening a directory of their own.
const CLOSED: [u8; 32] = [0; 32];

fn survey(paths: &BTreeSet<RealPath>) -> Fingerprints {
    let mut found = Fingerprints::new();
    let mut missing: Option<&Path> = None;
    let mut paths = paths.iter().peekable();
    let mut present = None;
    while let Some(path) = paths.next() {
        if missing.is_some_and(|missing| path.starts_with(missing)) {
            continue;
        }
        // Several paths in one missing directory cost one look.
        let parent = path.parent();
        if parent != present && paths.peek().is_some_and(|next| next.parent() == parent) {
            match parent.map(Path::symlink_metadata) {
                Some(Err(cause)) if cause.kind() == io::ErrorKind::NotFound => {
                    missing = parent;
                    continue;
                }
                _ => present = parent,
            }
        }
        survey_below(path, &mut found);
    }
    found
}

fn survey_below(top: &RealPath, found: &mut Fingerprints) {
    let (mut pending, mut room) = (vec![(top.clone(), 0)], MAX_ENTRIES);
    while let Some((path, depth)) = pending.pop() {
        let metadata = match path.symlink_metadata() {
            Ok(metadata) => metadata,
            Err(cause) => {
                found.extend(is_closed(&path, &cause).then_some((path, CLOSED)));
                continue;
            }
        };
        match metadata.is_dir().then(|| entries(&path, room)).flatten() {
            Some(names) => {
                room -= names.len();
                pending.extend(names.into_iter().map(|name| (path.join(name), depth + 1)));
            }
            None if may_be_placeholder(&metadata) && is_placeholder(&path) => {}
            None => drop(found.insert(path.clone(), fingerprint(&path, &metadata, depth))),
        }
    }
}

fn may_be_placeholder(metadata: &Metadata) -> bool {
    metadata.is_symlink() || metadata.mtime() == crate::paths::inside::OWN_TIME
}

fn fingerprint(path: &Path, metadata: &Metadata, depth: usize) -> [u8; 32] {
    let mut hasher = Sha256::new_with_prefix(metadata.mode().to_le_bytes());
    let stamp = |of: &Metadata| {
        [of.ino(), of.len(), of.ctime().cast_unsigned(), of.ctime_nsec().cast_unsigned()]
            .map(u64::to_le_bytes)
    };
    if metadata.is_symlink() {
        hasher.update(fs::read_link(path).unwrap_or_default().as_os_str().as_bytes());
        // The target of a listed path is on the list itself, and that of a link below one is not.
        let target = path.metadata().ok().filter(|_| depth > 0);
        target.iter().for_each(|target| hasher.update(stamp(target).as_flattened()));
    } else if metadata.is_file()
        && depth <= MAX_READ_DEPTH
        && let Ok((bytes, _)) = read_regular(rustix::fs::CWD, path, MAX_BYTES)
    {
        hasher.update(bytes);
    } else {
        hasher.update(stamp(metadata).as_flattened());
    }
    hasher.finalize().into()
}

/// None if there are more than `room`, or they cannot be listed.
fn entries(directory: &Path, room: usize) -> Option<BTreeSet<std::ffi::OsString>> {
    let names = fs::read_dir(directory).ok()?.take(room + 1).map(|entry| Some(entry.ok()?.file_name()));
    names.collect::<Option<BTreeSet<_>>>().filter(|names| names.len() <= room)
}
