//! The store's `applied` directory: a record of each `apply` and `undo`, with what it overwrote.
//!
//! A record serves to recover from a crash, to undo, and as the base of runs that were live at the time.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;
use rustix::fs::{FlockOperation, RenameFlags};
use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::git::Update;
use super::layer::Layer;
use super::ledger::{decode, encode};
use super::remove;
use super::transaction::Step;
use super::tree::{Time, Tree, is_absent};
use super::version::{Blobs, Version};
use crate::paths::{PathMap, RealPath};

pub const DIRECTORY: &str = "applied";
pub const MAX_DAYS: i64 = 7;
pub const MAX_BYTES: u64 = 1 << 30;
const MAX_RECORDS: usize = 200;

/// How the names start of git's scratch directories, which are in here too.
pub const SCRATCH: &str = "scratch-";
/// By then, the process that made one was killed.
const SCRATCH_AGE: Duration = Duration::from_secs(6 * 3600);

const SUMMARY: &str = "summary";
const JOURNAL: &str = "journal";
pub const BLOBS: &str = "blobs";

/// A record has one file with its state's name, which is renamed as it moves on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// New files are being written under temporary names. This state has no file.
    Staging,
    /// They are being put in place. The file has their inode numbers.
    Swapping,
    /// All are in place, and only clearing up is left.
    Committed,
    Done,
    Undone,
}

impl State {
    pub fn file(self) -> &'static Path {
        Path::new(match self {
            Self::Staging => "staging",
            Self::Swapping => "swapping",
            Self::Committed => "committed",
            Self::Done => "done",
            Self::Undone => "undone",
        })
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    /// `NAME` or `PARENT/NAME`.
    pub run: String,
    /// The record that this one takes back, if it is an `undo`.
    pub undoes: Option<String>,
    /// The directories of the runs that it takes from, in that of the top run.
    pub parts: Vec<OsString>,
    /// Those of them that are finished by it, and are moved into the record.
    pub finished: Vec<OsString>,
    pub project: Option<OsString>,
    /// What it holds on to, roughly.
    pub bytes: u64,
    /// False if what it overwrote was too large to keep.
    pub has_copies: bool,
}

impl Summary {
    /// The subcommand that made it.
    pub fn verb(&self) -> &'static str {
        if self.undoes.is_some() { "undo" } else { "apply" }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Journal {
    pub steps: Vec<Step>,
    /// Git's lock files, which it holds while it swaps.
    pub locks: Vec<OsString>,
    pub repositories: Vec<Update>,
    /// What the user must hear, also if the process that did it was killed.
    pub warnings: Vec<String>,
}

pub struct Entry {
    /// The time in nanoseconds, so that names sort by age.
    pub id: String,
    pub tree: Tree,
    pub summary: Summary,
    pub state: State,
}

impl Entry {
    fn open(history: &Tree, id: &str) -> io::Result<Option<Self>> {
        let tree = history.below(id.as_ref())?;
        let Some(summary) = decode(&tree, SUMMARY.as_ref())? else { return Ok(None) };
        let names = tree.names(Path::new(""))?;
        let mut states = [State::Swapping, State::Committed, State::Done, State::Undone].into_iter();
        let state =
            states.find(|state| names.iter().any(|name| name == state.file())).unwrap_or(State::Staging);
        Ok(Some(Self { id: id.to_owned(), tree, summary, state }))
    }

    /// The summary comes last: a directory without one is no record.
    pub fn write(&self, journal: &Journal) -> io::Result<()> {
        self.tree.write(JOURNAL.as_ref(), &encode(journal)?)?.sync_data()?;
        self.tree.replace(SUMMARY.as_ref(), &encode(&self.summary)?)
    }

    pub fn journal(&self) -> io::Result<Journal> {
        decode(&self.tree, JOURNAL.as_ref())?.ok_or_else(|| io::Error::other("its journal is missing"))
    }

    pub fn blobs(&self) -> io::Result<Option<Blobs>> {
        match self.tree.file(BLOBS.as_ref()) {
            Err(cause) if is_absent(&cause) => Ok(None),
            file => Blobs::new(file?).map(Some),
        }
    }

    pub fn advance(&mut self, state: State) -> io::Result<()> {
        self.tree.rename(self.state.file(), state.file(), RenameFlags::empty())?;
        self.state = state;
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Done | State::Undone)
    }

    pub fn is_undoable(&self) -> bool {
        self.state == State::Done && self.summary.undoes.is_none()
    }

    /// Whether it is about `run`, or a sub-agent of that.
    pub fn is_about(&self, run: &str) -> bool {
        Path::new(&self.summary.run).starts_with(run)
    }

    /// In the store.
    pub fn place(&self) -> PathBuf {
        Path::new(DIRECTORY).join(&self.id)
    }
}

/// Whoever has this holds the lock that lets one `apply`, `undo` or `discard` work on a store at a time.
pub struct History {
    tree: Tree,
}

impl History {
    pub fn lock(store: &Tree) -> io::Result<Self> {
        store.make_directory(DIRECTORY.as_ref(), 0o700)?;
        let tree = store.below(DIRECTORY.as_ref())?;
        if rustix::fs::flock(&tree.root, FlockOperation::NonBlockingLockExclusive).is_err() {
            tracing::debug!("waiting for another apply");
            rustix::fs::flock(&tree.root, FlockOperation::LockExclusive)?;
        }
        remove::resume(&tree);
        Ok(Self { tree })
    }

    /// The record whose process was killed, if there is one. Each `apply` and `undo` first ends any such
    /// record, so only the newest can be one. This waits for nobody and changes nothing.
    pub fn interrupted(store: &Tree) -> Option<Summary> {
        let tree = store.below(DIRECTORY.as_ref()).ok()?;
        rustix::fs::flock(&tree.root, FlockOperation::NonBlockingLockShared).ok()?;
        let newest = Entry::open(&tree, ids(&tree).ok()?.last()?).ok()??;
        (!newest.has_ended()).then_some(newest.summary)
    }

    /// Newest first. A directory that never got its summary is removed.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for id in ids(&self.tree)?.iter().rev() {
            let context = |cause| io::Error::other(format!("{id}: {}", crate::error::reason(cause)));
            match Entry::open(&self.tree, id).map_err(context)? {
                Some(entry) => entries.push(entry),
                None => self.remove(id)?,
            }
        }
        Ok(entries)
    }

    /// Makes the directory of a new record.
    pub fn begin(&self, summary: Summary) -> io::Result<Entry> {
        // The clock may have been set back.
        let last = ids(&self.tree)?.last().map_or(0, |id| nanoseconds(id));
        let id = format!("{:020}", number(Time::now(ClockId::Realtime)).max(last + 1));
        self.tree.make_directory(id.as_ref(), 0o700)?;
        Ok(Entry { tree: self.tree.below(id.as_ref())?, id, summary, state: State::Staging })
    }

    pub fn flush(&self) -> io::Result<()> {
        Ok(rustix::fs::fsync(&self.tree.root)?)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        remove::remove(&self.tree, name.as_ref(), &ProgressBar::hidden())
    }

    /// Removes the records that are past the limits. The newest may be of any size.
    pub fn prune(&self) -> io::Result<()> {
        let now = Time::now(ClockId::Realtime);
        let oldest = number(Time { seconds: now.seconds - MAX_DAYS * 24 * 3600, ..now });
        let mut bytes = 0u64;
        for (index, entry) in self.entries()?.iter().enumerate() {
            bytes = bytes.saturating_add(entry.summary.bytes);
            let is_past =
                nanoseconds(&entry.id) < oldest || index >= MAX_RECORDS || index > 0 && bytes > MAX_BYTES;
            if is_past && entry.has_ended() {
                self.remove(&entry.id)?;
            }
        }
        let stale =
            (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(SCRATCH_AGE)).as_secs();
        for name in self.tree.names(Path::new(""))?.iter().filter_map(|name| name.to_str()) {
            let is_stale = |node: super::tree::Node| node.modified.seconds < stale.cast_signed();
            if name.starts_with(SCRATCH) && self.tree.node(name.as_ref())?.is_some_and(is_stale) {
                self.remove(name)?;
            }
        }
        Ok(())
    }
}

fn ids(history: &Tree) -> io::Result<Vec<String>> {
    let names = history.names(Path::new(""))?.into_iter().filter_map(|name| name.into_string().ok());
    Ok(names.filter(|name| name.len() == 20 && name.bytes().all(|byte| byte.is_ascii_digit())).collect())
}

fn nanoseconds(id: &str) -> i128 {
    id.parse().unwrap_or_default()
}

fn number(time: Time) -> i128 {
    i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanoseconds)
}

/// What was at a path before an `apply` or `undo` wrote there.
pub type Overwritten = Option<Version>;

/// All that was overwritten in a layer's target since its run was launched, oldest first. It takes no lock,
/// since a record is complete before anything is overwritten. One that cannot be read yields no base.
pub fn overwritten(store: &RealPath, layer: &Layer) -> PathMap<Vec<Overwritten>> {
    let mut found = PathMap::<Vec<Overwritten>>::new();
    let Ok(history) = Tree::open(&store.join(DIRECTORY)) else { return found };
    for id in ids(&history).unwrap_or_default() {
        let mut read = || -> io::Result<()> {
            let Some(entry) = Entry::open(&history, &id)?.filter(|it| it.state != State::Staging) else {
                return Ok(());
            };
            let blobs = entry.blobs()?;
            for step in entry.journal()?.steps.iter().filter(|it| it.target().starts_with(&layer.site.target))
            {
                let old = step.old.map(|old| Blobs::load(blobs.as_ref(), &old));
                found.entry(step.target()).or_default().push(old);
            }
            Ok(())
        };
        if nanoseconds(&id) > number(layer.site.launched) {
            read().unwrap_or_else(|cause| tracing::debug!("cannot read the record {id}: {cause}"));
        }
    }
    found
}
