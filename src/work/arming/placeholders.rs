//! Inert files in a git directory, so that a guard has something to be mounted on while runs are live.
//!
//! Each run holds a shared lock on the repository's `objects`. The last one to end removes them. The lock on
//! the git directory itself is `apply`'s.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, Timespec, Timestamps, flock, statat, unlinkat};
use rustix::io::Errno;

use super::files::Host;
use super::note::Note;
use crate::paths::inside::OWN_TIME;
use crate::paths::{PathMap, RealPath};
use crate::policy::git::parse_config;
use crate::policy::git_guards::git_dirs;
use crate::policy::{Isolation, Policy, Verdict};
use crate::sys::descriptor::path_of;

/// Leads git back to the directory that it is in. To libgit2 a path is relative only if it starts with `./`.
pub const COMMONDIR: &[u8] = b"./.\n";
/// Tells a directory of ours from one that git made.
const STICKY: u32 = 0o1000;

#[derive(Default)]
pub struct Placeholders {
    locks: PathMap<OwnedFd>,
}

impl Placeholders {
    /// Where one cannot be made, the check at the end of the run covers the path.
    pub fn make(policy: &Policy, host: &Host) -> Self {
        let mut made = Self::default();
        // A sub-agent inherits its parent's.
        if policy.authority.depth == 0 && policy.authority.isolation.value == Isolation::Full {
            let mut all = git_dirs(policy);
            all.retain(|git_dir| super::note::reaches_host(policy, git_dir));
            for git_dir in &all {
                let tried = made.make_in(policy, host, git_dir, &all);
                tried.unwrap_or_else(|cause| tracing::debug!("no placeholders in {git_dir}: {cause}"));
            }
        }
        made
    }

    fn make_in(
        &mut self,
        policy: &Policy,
        host: &Host,
        git_dir: &RealPath,
        all: &BTreeSet<RealPath>,
    ) -> io::Result<()> {
        let config = host.read(&git_dir.join("config"))?.filter(|it| it.is_file());
        let Some(config) = config.and_then(|it| parse_config(&it.bytes)) else { return Ok(()) };
        let is_on = |key| config.boolean(key).is_ok_and(|value| value == Some(true));
        let (directory, lock) = (&host.tree.directory(git_dir.relative())?, open_lock(host, git_dir)?);
        lock_shared(&lock)?;
        self.locks.insert(git_dir.clone(), lock);
        let is_guarded = |name| matches!(policy.verdict(&git_dir.join(name)), Verdict::Protected(..));
        // With a `commondir`, git ignores `core.worktree` and `core.bare`.
        let is_plain =
            git_dir.ends_with(".git") && config.string("core.worktree").is_none() && !is_on("core.bare");
        // With one, git opens a reftable twice, and fails on its own lock in each commit.
        let has_ref_files = config.string("extensions.refStorage").is_none_or(|format| format == "files");
        if is_plain && has_ref_files && is_guarded("commondir") {
            make_file(directory, "commondir", COMMONDIR)?;
        }
        // Without the extension git does not read the file.
        let is_split = is_on("extensions.worktreeConfig");
        if is_split && is_guarded("config.worktree") {
            make_file(directory, "config.worktree", b"")?;
        }
        if is_guarded("hooks") {
            let _ = rustix::fs::mkdirat(directory, "hooks", Mode::from_raw_mode(0o777 | STICKY));
        }
        for linked in worktrees(all, git_dir).filter(|_| is_split) {
            if matches!(policy.verdict(&linked.join("config.worktree")), Verdict::Protected(..)) {
                make_file(&host.tree.directory(linked.relative())?, "config.worktree", b"")?;
            }
        }
        Ok(())
    }

    /// Whether no other run is live in `git_dir`.
    pub fn is_alone(&self, git_dir: &RealPath) -> bool {
        self.locks.get(git_dir).is_none_or(|directory| {
            let is_alone = flock(directory, FlockOperation::NonBlockingLockExclusive).is_ok();
            let _ = lock_shared(directory);
            is_alone
        })
    }

    /// Also for a run that was killed, and so holds no lock.
    pub fn remove(mut self, host: &Host, note: &Note) {
        for git_dir in note.git_dirs.iter().filter(|_| !note.is_sub_agent) {
            let lock = self.locks.remove(git_dir).or_else(|| open_lock(host, git_dir).ok());
            if lock.as_ref().is_some_and(|lock| flock(lock, FlockOperation::NonBlockingLockExclusive).is_ok())
            {
                let directories = worktrees(&note.git_dirs, git_dir).chain([git_dir]);
                directories.flat_map(|it| host.tree.directory(it.relative())).for_each(|it| remove_from(&it));
            }
        }
    }
}

/// The git directories of the linked worktrees of `git_dir`. Its lock stands for them too.
fn worktrees<'a>(all: &'a BTreeSet<RealPath>, git_dir: &RealPath) -> impl Iterator<Item = &'a RealPath> {
    let group = git_dir.join("worktrees");
    all.iter().filter(move |linked| linked.parent() == Some(&*group))
}

fn open_lock(host: &Host, git_dir: &RealPath) -> io::Result<OwnedFd> {
    host.tree.directory(git_dir.join("objects").relative())
}

/// Another run has it exclusively for a few calls. A command could keep it, and must not hold up a launch.
fn lock_shared(directory: &OwnedFd) -> io::Result<()> {
    for _ in 0..1000 {
        match flock(directory, FlockOperation::NonBlockingLockShared) {
            Err(Errno::WOULDBLOCK) => std::thread::sleep(Duration::from_millis(1)),
            locked => return Ok(locked?),
        }
    }
    Err(Errno::WOULDBLOCK.into())
}

/// It gets its name last, because the host's git fails on a `commondir` that is still empty.
fn make_file(directory: &OwnedFd, name: &str, text: &[u8]) -> io::Result<()> {
    // Even a file without a name would wake every run that watches the directory.
    if statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).is_ok() {
        return Ok(());
    }
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::openat(directory, ".", flags, Mode::from_raw_mode(0o644))?);
    file.write_all(text)?;
    // Whoever else uses the repository must be able to read it, whatever our umask.
    rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))?;
    let date = Timespec { tv_sec: OWN_TIME, tv_nsec: 0 };
    rustix::fs::futimens(&file, &Timestamps { last_access: date, last_modification: date })?;
    match rustix::fs::linkat(CWD, path_of(&file), directory, name, AtFlags::SYMLINK_FOLLOW) {
        Err(Errno::EXIST) => Ok(()),
        linked => Ok(linked?),
    }
}

fn remove_from(directory: &OwnedFd) {
    let stat = |name| statat(directory, name, AtFlags::SYMLINK_NOFOLLOW);
    // In a copy of the repository it has another date, and is known by its text.
    let is_copied = |name: &str| {
        name == "commondir"
            && crate::file::read_regular(directory, name.as_ref(), 64)
                .is_ok_and(|(text, _)| text == COMMONDIR)
    };
    for (name, length) in [("commondir", COMMONDIR.len()), ("config.worktree", 0)] {
        // A file that the host has written since has another date.
        if stat(name).is_ok_and(|found| {
            found.st_size == length as i64 && (found.st_mtime == OWN_TIME || is_copied(name))
        }) {
            let _ = unlinkat(directory, name, AtFlags::empty());
        }
    }
    if stat("hooks").is_ok_and(|found| found.st_mode & STICKY != 0) {
        let _ = unlinkat(directory, "hooks", AtFlags::REMOVEDIR);
    }
}
