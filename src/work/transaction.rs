//! Changing many files as one step.
//!
//! The journal is written first. Then each new file is written under a temporary name, and only then are
//! they exchanged with the old ones. Those stay under the temporary names until all is in place, so going
//! back takes nothing but renames, which a full disk does not prevent.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::edits::Edits;
use super::history::{self, Entry, History, Journal, State};
use super::interruption::Interruption;
use super::layer::TEMPORARY;
use super::ledger::{decode, encode};
use super::tree::{Node, Tree, is_absent};
use super::version::{Blobs, Digest, Saved, Version, changed_meanwhile, has_changed_meanwhile};
use crate::error::reason;
use crate::paths::RealPath;

/// Up to this many files are flushed one by one. That does not wait for other programs' writes, as
/// flushing the whole file system does.
const FEW_FILES: usize = 64;
/// How long a git command may hold a lock that we need.
const GIT_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Step {
    target: OsString,
    /// The directory that has its temporary files. The transaction leaves that as it is.
    staging: OsString,
    pub old: Option<Saved>,
    pub new: Option<Node>,
    pub digest: Option<Digest>,
    /// Whether `undo` goes by the repository's [`Update`](super::git::Update) instead.
    pub is_derived: bool,
}

impl Step {
    pub fn target(&self) -> RealPath {
        RealPath::new(&self.target)
    }

    fn path(&self) -> &Path {
        relative(&self.target)
    }

    fn old_node(&self, is_dir: bool) -> Option<Node> {
        self.old.map(|old| old.node).filter(|old| old.is_dir() == is_dir)
    }

    fn new_node(&self, is_dir: bool) -> Option<Node> {
        self.new.filter(|new| new.is_dir() == is_dir)
    }
}

fn relative(path: &OsStr) -> &Path {
    Path::new(path).strip_prefix("/").unwrap_or(Path::new(path))
}

/// The failure of one call, with the path that it was for.
pub struct Failure {
    pub path: RealPath,
    pub cause: io::Error,
}

impl Failure {
    /// Whether planning again may succeed.
    pub fn is_race(&self) -> bool {
        has_changed_meanwhile(&self.cause)
    }
}

pub trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Failure> {
        self.map_err(|cause| Failure { path: RealPath::new(path), cause: cause.into() })
    }
}

pub struct Transaction<'a> {
    root: &'a Tree,
    pub entry: &'a mut Entry,
    pub journal: &'a Journal,
    /// The record's directory, for messages.
    record: RealPath,
}

/// Copies what `edits` overwrite into the record, and returns their steps.
pub fn steps(edits: &Edits, entry: &mut Entry, record: &RealPath) -> Result<Vec<Step>, Failure> {
    let restorable = edits.all().values().filter(|edit| !edit.is_derived);
    let size = restorable.flat_map(|edit| &edit.old).fold(0u64, |sum, old| sum.saturating_add(old.node.size));
    entry.summary.has_copies = size <= history::MAX_BYTES;
    entry.summary.bytes = entry.summary.bytes.saturating_add(if entry.summary.has_copies { size } else { 0 });
    let mut blobs = entry.tree.write(history::BLOBS.as_ref(), &[]).and_then(Blobs::new).at(record)?;
    let (mut steps, mut staging) = (Vec::new(), BTreeMap::new());
    for (target, edit) in edits.all() {
        let old = match &edit.old {
            Some(old) if entry.summary.has_copies && !edit.is_derived && old.node.size > 0 => {
                let copied = blobs.save(old);
                let is_stores = copied.as_ref().is_err_and(super::tree::is_disk_full);
                Some(copied.at(if is_stores { record } else { target })?)
            }
            old => old.as_ref().map(Saved::without_content),
        };
        let parent = target.join("..");
        let staging = staging.entry(parent).or_insert_with_key(|parent| edits.staging_directory(parent));
        steps.push(Step {
            target: target.clone().into(),
            staging: staging.clone().into(),
            old,
            new: edit.new.as_ref().map(|new| new.node),
            digest: edit.new.as_ref().map(Version::digest).transpose().at(target)?.flatten(),
            is_derived: edit.is_derived,
        });
    }
    blobs.flush().at(record).map(|()| steps)
}

impl<'a> Transaction<'a> {
    pub fn new(root: &'a Tree, entry: &'a mut Entry, journal: &'a Journal, store: &RealPath) -> Self {
        Self { root, record: store.join(entry.place()), entry, journal }
    }

    fn steps(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Step)> + use<'a> {
        self.journal.steps.iter().enumerate()
    }

    /// Where a step's new file is written, and where its old file goes if the two cannot be exchanged.
    fn temporaries(&self, index: usize, step: &Step) -> [PathBuf; 2] {
        let id = &self.entry.id;
        ["new", "old"].map(|side| relative(&step.staging).join(format!("{TEMPORARY}{id}-{index}.{side}")))
    }

    /// Makes the change, up to the state [`State::Committed`]. After a failure, call [`Self::roll_back`].
    pub fn commit(
        &mut self,
        history: &History,
        edits: &Edits,
        progress: &ProgressBar,
        interruption: &Interruption,
    ) -> Result<(), Failure> {
        self.entry.write(self.journal).and_then(|()| history.flush()).at(&self.record)?;
        let files = || edits.all().values().flat_map(|edit| &edit.new);
        progress.set_length(files().fold(0, |sum: u64, new| sum.saturating_add(new.node.size)));
        let mut inodes = Vec::new();
        for ((index, step), edit) in self.steps().zip(edits.all().values()) {
            interruption.check().at(&step.target)?;
            progress.set_message(step.target().to_string());
            let new = edit.new.as_ref().filter(|new| !new.is_dir());
            let staged = new.map(|new| self.stage(index, step, new, progress)).transpose();
            inodes.push(staged.at(&step.target)?.unwrap_or_default());
        }
        self.flush()?;
        self.entry
            .tree
            .replace(State::Swapping.file(), &encode(&inodes).at(&self.record)?)
            .at(&self.record)?;
        self.entry.state = State::Swapping;
        fs::fsync(&self.entry.tree.root).at(&self.record)?;

        self.journal.locks.iter().try_for_each(|lock| self.take_lock(relative(lock)).at(lock))?;
        edits.watched().try_for_each(|(path, node)| self.confirm(path.relative(), *node).at(path))?;
        interruption.check().at(&self.record)?;
        self.swap()?;
        self.flush()?;
        self.entry.advance(State::Committed).at(&self.record)
    }

    /// Returns the new file's inode number.
    fn stage(&self, index: usize, step: &Step, new: &Version, progress: &ProgressBar) -> io::Result<u64> {
        let [path, _] = self.temporaries(index, step);
        let (parent, name) = self.root.locate(&path)?;
        let mode = Mode::from_raw_mode(new.node.permissions());
        let time = Timespec { tv_sec: new.node.modified.seconds, tv_nsec: new.node.modified.nanoseconds };
        let times = Timestamps { last_access: time, last_modification: time };
        match new.node.kind() {
            FileType::Symlink => fs::symlinkat(OsStr::from_bytes(&new.bytes()?), &parent, name)?,
            FileType::Fifo => fs::mknodat(&parent, name, FileType::Fifo, mode, 0)?,
            FileType::RegularFile => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(fs::openat(&parent, name, flags, Mode::RUSR | Mode::WUSR)?);
                new.copy_to(&file, 0, &|bytes| progress.inc(bytes))?;
                if let Some(Node { owner: (user, group), .. }) = step.old_node(false) {
                    // Only root can give a file away, and only root needs to.
                    let _ = std::os::unix::fs::fchown(&file, Some(user), Some(group));
                }
                fs::fchmod(&file, mode)?;
                fs::futimens(&file, &times)?;
                if self.journal.steps.len() <= FEW_FILES {
                    file.sync_all()?;
                }
                return Ok(fs::fstat(&file)?.st_ino);
            }
            _ => return Err(io::Error::other("a socket or a device cannot be written")),
        }
        fs::utimensat(&parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_ino)
    }

    fn flush(&self) -> Result<(), Failure> {
        let parents = self.steps().filter_map(|(_, step)| step.path().parent());
        let directories: BTreeSet<_> =
            parents.chain(self.steps().map(|(_, step)| relative(&step.staging))).collect();
        let mut devices = BTreeSet::new();
        for path in directories {
            // It is yet to be made, or has been removed or closed.
            let Ok(directory) = self.root.directory(path) else { continue };
            if self.journal.steps.len() <= FEW_FILES {
                fs::fsync(&directory).at(path)?;
            } else if devices.insert(fs::fstat(&directory).at(path)?.st_dev) {
                fs::syncfs(&directory).at(path)?;
            }
        }
        Ok(())
    }

    fn lock_mark(&self) -> String {
        format!("sandbox-run {}\n", self.entry.id)
    }

    fn lock_draft(&self, lock: &Path) -> PathBuf {
        lock.with_file_name(format!("{TEMPORARY}{}.lock", self.entry.id))
    }

    /// The file appears with our mark already in it, so that recovery never removes a lock of git's.
    fn take_lock(&self, lock: &Path) -> io::Result<()> {
        let (draft, start) = (self.lock_draft(lock), Instant::now());
        self.root.write(&draft, self.lock_mark().as_bytes())?;
        loop {
            match self.root.rename(&draft, lock, RenameFlags::NOREPLACE) {
                Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
                Err(_) if start.elapsed() < GIT_PATIENCE => std::thread::sleep(Duration::from_millis(20)),
                Err(_) => {
                    return Err(io::Error::other("git holds this lock; if no git is running, remove it"));
                }
                Ok(()) => return Ok(()),
            }
        }
    }

    fn release_locks(&self) -> Result<(), Failure> {
        self.journal.locks.iter().try_for_each(|lock| {
            let path = relative(lock);
            if self.root.read(path, 4096).is_ok_and(|text| text == Some(self.lock_mark().into_bytes())) {
                self.root.unlink(path).at(lock)?;
            }
            self.discard(&self.lock_draft(path)).at(lock)
        })
    }

    /// Looks again at the last moment, since planning and copying take time.
    fn confirm(&self, path: &Path, expected: Option<Node>) -> io::Result<()> {
        let is_untouched = match (self.root.node(path)?, expected) {
            // Adding or replacing one name of a file sets the ctime of its others.
            (Some(now), Some(then)) if now.links.max(then.links) > 1 => {
                now.inode == then.inode && now.looks_like(&then)
            }
            (now, then) => now == then,
        };
        if is_untouched { Ok(()) } else { Err(changed_meanwhile()) }
    }

    fn swap(&self) -> Result<(), Failure> {
        let raced = |cause: io::Error| match cause.kind() {
            ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound => {
                changed_meanwhile()
            }
            _ => cause,
        };
        for (_, step) in self.steps() {
            let closed = step.old_node(true).filter(|old| old.mode & 0o700 != 0o700);
            closed
                .map_or(Ok(()), |old| self.root.set_mode(step.path(), old.permissions() | 0o700))
                .at(&step.target)?;
        }
        for (index, step) in self.steps().rev() {
            self.remove_old(index, step).map_err(raced).at(&step.target)?;
        }
        for (index, step) in self.steps() {
            self.place_new(index, step).map_err(raced).at(&step.target)?;
        }
        // Last, because a mode may shut us out.
        for (_, step) in self.steps().rev() {
            step.new_node(true)
                .map_or(Ok(()), |new| self.root.set_mode(step.path(), new.permissions()))
                .at(&step.target)?;
        }
        Ok(())
    }

    /// Moves away what no exchange will.
    fn remove_old(&self, index: usize, step: &Step) -> io::Result<()> {
        if step.old_node(true).is_some() && step.new_node(true).is_none() {
            self.root.remove_directory(step.path())?;
        } else if let Some(removed) = step.old_node(false).filter(|_| step.new_node(false).is_none()) {
            let [_, old] = self.temporaries(index, step);
            self.confirm(step.path(), Some(removed))?;
            self.root.rename(step.path(), &old, RenameFlags::empty())?;
            self.confirm_moved(&old, &removed)?;
        }
        Ok(())
    }

    /// An editor may have saved between our last look at a file and its move to `temporary`.
    fn confirm_moved(&self, temporary: &Path, expected: &Node) -> io::Result<()> {
        let is_same = self.root.node(temporary)?.is_some_and(|it| it.has_time_and_size_of(expected));
        if is_same { Ok(()) } else { Err(changed_meanwhile()) }
    }

    fn place_new(&self, index: usize, step: &Step) -> io::Result<()> {
        let ([new, old], path) = (self.temporaries(index, step), step.path());
        if let Some(directory) = step.new_node(true).filter(|_| step.old_node(true).is_none()) {
            let (parent, name) = self.root.locate(path)?;
            return Ok(fs::mkdirat(parent, name, Mode::from_raw_mode(directory.permissions() | 0o700))?);
        }
        if step.new_node(false).is_none() {
            return Ok(());
        }
        if let Some(replaced) = step.old_node(false) {
            self.confirm(path, Some(replaced))?;
            match self.root.rename(&new, path, RenameFlags::EXCHANGE) {
                // NFS, for one, cannot exchange.
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::INVAL) => {
                    self.root.rename(path, &old, RenameFlags::empty())?;
                    self.confirm_moved(&old, &replaced)?;
                }
                exchanged => return exchanged.and_then(|()| self.confirm_moved(&new, &replaced)),
            }
        }
        self.root.rename(&new, path, RenameFlags::NOREPLACE)
    }

    /// Removes the old files and the locks of a transaction that is committed.
    pub fn clear_up(&self) -> Result<(), Failure> {
        self.release_locks()?;
        self.steps().filter(|(_, step)| step.old_node(false).is_some()).try_for_each(|(index, step)| {
            self.temporaries(index, step).iter().try_for_each(|path| self.discard(path).at(path))
        })
    }

    /// Unlinking fails on a read-only mount even if nothing is there.
    fn discard(&self, path: &Path) -> io::Result<()> {
        self.root.node(path)?.map_or(Ok(()), |_| self.root.unlink(path))
    }

    /// Takes back all that was done, however far that got. It can be interrupted and called again.
    pub fn roll_back(&self) -> Result<(), Failure> {
        let inodes: Option<Vec<u64>> = decode(&self.entry.tree, State::Swapping.file()).at(&self.record)?;
        let Some(inodes) = inodes else {
            return self.steps().try_for_each(|(index, step)| {
                self.discard(&self.temporaries(index, step)[0]).at(&step.target)
            });
        };
        let directory =
            |step: &Step| self.root.node(step.path()).map(|node| node.filter(Node::is_dir)).at(&step.target);
        for (_, step) in
            self.steps().filter(|(_, step)| step.new_node(true).or(step.old_node(true)).is_some())
        {
            if let Some(closed) = directory(step)?.filter(|now| now.mode & 0o700 != 0o700) {
                // If this fails, so did the swap: nothing in there is to be taken back.
                let _ = self.root.set_mode(step.path(), closed.permissions() | 0o700);
            }
        }
        for ((index, step), inode) in self.steps().rev().zip(inodes.into_iter().rev()) {
            self.withdraw_new(index, step, inode).at(&step.target)?;
        }
        for (index, step) in self.steps() {
            self.restore_old(index, step).at(&step.target)?;
        }
        for (_, step) in self.steps().rev() {
            if let Some(old) = step.old_node(true)
                && directory(step)?.is_some_and(|now| now.mode != old.mode)
            {
                self.root.set_mode(step.path(), old.permissions()).at(&step.target)?;
            }
        }
        self.release_locks()?;
        self.flush()
    }

    fn withdraw_new(&self, index: usize, step: &Step, inode: u64) -> io::Result<()> {
        let ([new, _], path) = (self.temporaries(index, step), step.path());
        if step.new_node(true).is_some() && step.old_node(true).is_none() && self.root.has_directory(path)? {
            return match self.root.remove_directory(path) {
                // The user has put something in it since.
                Err(cause) if cause.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
                other => other,
            };
        }
        let Some(staged) = step.new_node(false) else { return Ok(()) };
        // A file system with coarse times has rounded the one that we gave it.
        let has_time = |it: &Node| match it.modified.nanoseconds {
            0 => it.modified.seconds.abs_diff(staged.modified.seconds) <= 2,
            _ => it.modified == staged.modified,
        };
        let is_ours = |it: Node| it.inode == inode && it.size == staged.size && has_time(&it);
        match (self.root.node(&new)?, self.root.node(path)?.is_some_and(is_ours)) {
            (Some(_), true) => self.root.rename(&new, path, RenameFlags::empty()),
            (None, true) => self.root.unlink(path),
            (Some(unused), false) if unused.inode == inode => self.root.unlink(&new),
            (_, false) => Ok(()),
        }
    }

    fn restore_old(&self, index: usize, step: &Step) -> io::Result<()> {
        if let Some(old) = step.old_node(true).filter(|_| step.new_node(true).is_none()) {
            return match self.root.make_directory(step.path(), old.permissions() | 0o700) {
                Err(cause) if is_absent(&cause) => Ok(()),
                other => other,
            };
        }
        for kept in self.temporaries(index, step).iter().filter(|_| step.old_node(false).is_some()) {
            if self.root.node(kept)?.is_some()
                && let Err(cause) = self.root.rename(kept, step.path(), RenameFlags::NOREPLACE)
            {
                let why = match cause.kind() {
                    ErrorKind::AlreadyExists => "it was changed since".to_owned(),
                    _ if is_absent(&cause) => reason(cause),
                    _ => return Err(cause),
                };
                tracing::warn!(
                    "{} is not taken back: {why}; its earlier version is {}",
                    step.target(),
                    RealPath::new(kept)
                );
            }
        }
        Ok(())
    }
}
