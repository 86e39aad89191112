//! Making and removing the [placeholders](crate::policy::placeholders) on the host.
//!
//! Runs share a placeholder, and a mount falls off one that is removed. So each run holds a lock for it,
//! and the last to leave removes it. The lock is on a byte of the directory, because a link cannot be
//! locked. A directory takes only shared locks, so there is a second byte: a run announces itself on one
//! and then tests the other, and of one that comes and one that leaves, at least one sees the other.
//!
//! A placeholder is known by its own marks. What the host has written to, or put in its place, stays.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, renameat_with, statat, unlinkat};
use rustix::io::Errno;

use super::watched::Record;
use super::{Run, make_private, names_in, open_directory};
use crate::error::{Cannot, Result, reason};
use crate::file::read_regular;
use crate::paths::RealPath;
use crate::paths::inside::OWN_TIME;
use crate::policy::placeholders::{Shape, TARGETS, link_target, needed};
use crate::policy::{Access, Policy};
use crate::text::{quote, random_name, show};

/// In a run's directory, the list by which a sweep removes those of a killed run.
pub(super) const LIST: &str = "placeholders";
/// In a run's directory, a placeholder that is about to be removed.
pub(super) const REMOVED: &str = "placeholder";
/// In the store, the files that links led to and that have no place on the host any more.
const SET_ASIDE: &str = "set-aside";
const MAX_BYTES: u64 = 16 << 20;
/// A command can fill and nest its sub-agents' directories at will.
const MAX_LEVELS: usize = 64;
const MAX_LISTED: usize = 1 << 16;
/// The file in a [`Shape::Targets`] directory that keeps it from `git status` and `git clean`.
const IGNORE: &str = ".gitignore";
/// Removing one takes a few calls. Whoever takes this long is stopped, or is no run of ours.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Lock {
    InUse,
    Removing,
}

/// The placeholders that a run holds.
#[derive(Default)]
pub struct Placeholders(Vec<Place>);

type List = Vec<(RealPath, Shape)>;

struct Place {
    path: RealPath,
    shape: Shape,
    parent: Rc<OwnedFd>,
}

impl Placeholders {
    /// Whatever the outcome, [`Self::release`] must follow.
    pub fn make(&mut self, policy: &Policy, run: &Run) -> Result<()> {
        let needed = needed(policy);
        if needed.is_empty() {
            return Ok(());
        }
        let list = postcard::to_stdvec(&needed).map_err(io::Error::other);
        list.and_then(|list| std::fs::write(run.path.join(LIST), list))
            .cannot(format_args!("write in {}", run.path))?;
        for (path, shape) in needed {
            match self.add(&path, shape).and_then(|place| place.take(run)) {
                Err(cause) if is_closed_to_command(&cause, &path) => {}
                made => {
                    made.cannot(format_args!("guard {path}, which needs a placeholder")).map_err(|error| {
                        error.remedy(format!(
                            "create it, or do without the guard: --unprotect {}",
                            quote(&*path)
                        ))
                    })?
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &RealPath, shape: Shape) -> io::Result<&Place> {
        let parent = match self.0.iter().rfind(|other| other.path.parent() == path.parent()) {
            Some(sibling) => sibling.parent.clone(),
            None => Rc::new(match self.0.iter().rfind(|other| Some(&*other.path) == path.parent()) {
                Some(above) => open_directory(&*above.parent, above.name())?,
                None => open_directory(crate::file::open_directory_unfollowed(&path.join(".."))?, ".")?,
            }),
        };
        self.0.push(Place { path: path.clone(), shape, parent });
        Ok(&self.0[self.0.len() - 1])
    }

    /// Call it when no process of the run is left.
    pub fn release(self, run: &Run, policy: &Policy) {
        let mut theirs = List::new();
        read_lists_of_sub_agents(&run.directory, 0, &mut theirs);
        let is_writable = |path: &RealPath| {
            policy.verdict(&path.join("..")).access() == Some(Access::Write) && !policy.holds_back(path)
        };
        Self::listed(theirs, is_writable).remove(run);
        if !self.0.is_empty() {
            self.remove(run);
            let _ = unlinkat(&run.directory, LIST, AtFlags::empty());
        }
    }

    fn listed(list: List, is_allowed: impl Fn(&RealPath) -> bool) -> Self {
        let mut held = Self::default();
        for (path, shape) in list.into_iter().filter(|(path, _)| is_allowed(path)) {
            let _ = held.add(&path, shape);
        }
        held
    }

    fn remove(self, run: &Run) {
        for (index, place) in self.0.iter().enumerate().rev() {
            // Each change of a lock walks those of all runs, so a directory's go in one call.
            let is_last = !self.0[index + 1..].iter().any(|later| Rc::ptr_eq(&later.parent, &place.parent));
            let unlocked = if is_last { place.unlock_directory() } else { Ok(()) };
            if let Err(cause) = unlocked.and_then(|()| place.remove_if_unused(run)) {
                tracing::warn!("cannot remove the placeholder {}: {}", place.path, reason(cause));
            }
        }
    }
}

/// Removes the placeholders of a run whose supervisor was killed.
pub(super) fn release_after_kill(run: &Run) {
    let (own, mut theirs) = (read_list(&run.directory), List::new());
    read_lists_of_sub_agents(&run.directory, 0, &mut theirs);
    if own.is_empty() && theirs.is_empty() {
        return;
    }
    let writable = Record::of(run).and_then(|record| record.writable_working_dir());
    let is_writable = |path: &RealPath| writable.as_ref().is_some_and(|top| path.is_below(top));
    Placeholders::listed(theirs, is_writable).remove(run);
    Placeholders::listed(own, |_| true).remove(run);
}

/// The list is written before any is made, so one that is cut short names nothing that exists.
fn read_list(run: &OwnedFd) -> List {
    let bytes = read_regular(run, LIST.as_ref(), MAX_BYTES).map(|(bytes, _)| bytes);
    postcard::from_bytes(&bytes.unwrap_or_default()).unwrap_or_default()
}

/// A sub-agent that ends with its parent cannot remove its placeholders. The parent's command could write
/// these lists, so they count only where that command could write.
fn read_lists_of_sub_agents(run: &OwnedFd, level: usize, all: &mut List) {
    let Ok(runs) = open_directory(run, "sub").and_then(|sub| open_directory(sub, "runs")) else { return };
    for name in names_in(&runs).unwrap_or_default().into_iter().filter(|_| level < MAX_LEVELS) {
        let Ok(child) = open_directory(&runs, &name) else { continue };
        // Those in a git directory look the same, and other runs hold them by another lock.
        let is_outside_git = |(path, _): &(RealPath, Shape)| path.iter().all(|name| name != ".git");
        all.extend(read_list(&child).into_iter().filter(is_outside_git).take(MAX_LISTED - all.len()));
        read_lists_of_sub_agents(&child, level + 1, all);
    }
}

/// Whether `path` is some run's placeholder for a file, and so stands for nothing.
pub fn is_placeholder(path: &Path) -> bool {
    let is = |shape| has_marks(CWD, path, shape).unwrap_or(false);
    is(Shape::EmptyFile) || is(Shape::EmptyObject) || is(Shape::Link) && !path.exists()
}

/// Whether what kept us from making `path` keeps the command from it too. A file in the place of a
/// directory does not, but then the path can only appear, and that is reported.
fn is_closed_to_command(cause: &io::Error, path: &RealPath) -> bool {
    let is_ours = |stat: rustix::fs::Stat| stat.st_uid == rustix::process::geteuid().as_raw();
    match Errno::from_io_error(cause) {
        Some(Errno::ROFS | Errno::NOTDIR | Errno::NOENT) => true,
        Some(Errno::ACCESS) => {
            !path.ancestors().skip(1).find_map(|it| rustix::fs::lstat(it).ok()).is_some_and(is_ours)
        }
        _ => false,
    }
}

fn has_marks(parent: impl AsFd, name: &Path, shape: Shape) -> io::Result<bool> {
    let stat = match statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => return Ok(false),
        stat => stat?,
    };
    Ok(match (shape, FileType::from_raw_mode(stat.st_mode)) {
        (Shape::Directory, FileType::Directory) => Mode::from_raw_mode(stat.st_mode).contains(Mode::SVTX),
        (Shape::Targets, FileType::Directory) => name == TARGETS,
        (Shape::EmptyFile | Shape::EmptyObject | Shape::IgnoreFile, FileType::RegularFile) => {
            stat.st_mtime == OWN_TIME
                && stat.st_size.unsigned_abs() == shape.text().len() as u64
                && read_regular(&parent, name, 16)?.0 == shape.text()
        }
        (Shape::Link, FileType::Symlink) => {
            let target = rustix::fs::readlinkat(&parent, name, Vec::new())?;
            Path::new(OsStr::from_bytes(target.as_bytes())).parent() == link_target(name).parent()
        }
        _ => false,
    })
}

fn has_any_marks(parent: &OwnedFd, name: &Path) -> bool {
    let shapes = [
        Shape::Directory,
        Shape::EmptyFile,
        Shape::EmptyObject,
        Shape::Link,
        Shape::Targets,
        Shape::IgnoreFile,
    ];
    shapes.into_iter().any(|shape| has_marks(parent, name, shape).unwrap_or(false))
}

impl Place {
    fn name(&self) -> &Path {
        self.path.file_name().unwrap_or_default().as_ref()
    }

    fn byte(&self, lock: Lock, kind: i32) -> libc::flock {
        // FNV-1a, because other builds of this program must choose the same byte.
        let bytes = self.name().as_os_str().as_bytes().iter();
        let hash =
            bytes.fold(0x811c_9dc5_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        let l_start = 2 * i64::from(hash) + lock as i64;
        libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len: 1, l_pid: 0 }
    }

    fn set(&self, lock: Lock, is_held: bool) -> io::Result<()> {
        let byte = self.byte(lock, if is_held { libc::F_RDLCK } else { libc::F_UNLCK });
        Ok(fcntl(&*self.parent, FcntlArg::F_OFD_SETLK(&byte)).map(drop)?)
    }

    fn is_held_by_another(&self, lock: Lock) -> io::Result<bool> {
        let mut byte = self.byte(lock, libc::F_WRLCK);
        fcntl(&*self.parent, FcntlArg::F_OFD_GETLK(&mut byte))?;
        Ok(i32::from(byte.l_type) != libc::F_UNLCK)
    }

    fn take(&self, run: &Run) -> io::Result<()> {
        self.set(Lock::InUse, true)?;
        let began = Instant::now();
        while self.is_held_by_another(Lock::Removing)? {
            if began.elapsed() > PATIENCE {
                return Err(io::Error::other("another process keeps its directory locked"));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        let (parent, name) = (&*self.parent, self.name());
        match self.shape {
            Shape::Directory => if_absent(rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o1777))),
            Shape::EmptyFile | Shape::EmptyObject | Shape::IgnoreFile => {
                create(parent, name, self.shape.text())
            }
            Shape::Link => {
                // The link would bring back a file that the host has removed, or arm one that a command left.
                if exists(parent, &link_target(name)) && !exists(parent, name) {
                    let targets = open_directory(parent, TARGETS)?;
                    set_aside(&targets, &self.path, run)?;
                }
                if_absent(rustix::fs::symlinkat(link_target(name), parent, name))
            }
            Shape::Targets => {
                if_absent(rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o777)))?;
                // Through a link in its place, the command could write what the placeholders lead to.
                let targets =
                    open_directory(parent, name).map_err(|_| io::Error::other("it is in the way"))?;
                create(&targets, IGNORE.as_ref(), self.shape.text())
            }
        }
    }

    fn unlock_directory(&self) -> io::Result<()> {
        let all = libc::flock { l_start: 0, l_len: 0, ..self.byte(Lock::InUse, libc::F_UNLCK) };
        Ok(fcntl(&*self.parent, FcntlArg::F_OFD_SETLK(&all)).map(drop)?)
    }

    /// Call it without our own lock. Then of two runs that leave together, at least one sees no other.
    fn remove_if_unused(&self, run: &Run) -> io::Result<()> {
        if self.is_held_by_another(Lock::InUse)? || !has_marks(&self.parent, self.name(), self.shape)? {
            return Ok(());
        }
        self.set(Lock::Removing, true)?;
        match if self.is_held_by_another(Lock::InUse)? { Ok(()) } else { self.remove(run) } {
            // Another run that leaves has removed it.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            removed => removed?,
        }
        self.set(Lock::Removing, false)
    }

    fn remove(&self, run: &Run) -> io::Result<()> {
        let (parent, name) = (&*self.parent, self.name());
        match self.shape {
            Shape::Directory => match unlinkat(parent, name, AtFlags::REMOVEDIR) {
                Err(Errno::NOTEMPTY | Errno::EXIST) => {
                    let directory = open_directory(parent, name)?;
                    // Those of a killed run. Its sweep removes the directory too, if that is still marked.
                    if names_in(&directory)?.iter().all(|name| has_any_marks(&directory, name.as_ref())) {
                        return Ok(());
                    }
                    // It has come into use, and is an ordinary directory from now on.
                    let mode = Mode::from_raw_mode(rustix::fs::fstat(&directory)?.st_mode);
                    Ok(rustix::fs::fchmod(&directory, mode - Mode::SVTX)?)
                }
                removed => Ok(removed?),
            },
            Shape::Targets => {
                let targets = open_directory(parent, name)?;
                for left in names_in(&targets)?.into_iter().filter(|name| name != IGNORE) {
                    // The link is a killed run's, and its sweep puts the file in place.
                    if has_marks(parent, left.as_ref(), Shape::Link)? {
                        return Ok(());
                    }
                    set_aside(&targets, &self.path.join("..").join(left), run)?;
                }
                let _ = unlinkat(&targets, IGNORE, AtFlags::empty());
                Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
            }
            Shape::Link => {
                // What the host has written through it takes its place.
                let targets = open_directory(parent, TARGETS);
                match targets.and_then(|targets| rustix::fs::renameat(targets, name, parent, name)) {
                    Err(Errno::NOENT | Errno::NOTDIR) => self.unlink(run),
                    moved => Ok(moved?),
                }
            }
            Shape::EmptyFile | Shape::EmptyObject | Shape::IgnoreFile => self.unlink(run),
        }
    }

    /// The host may have saved its own file here since we looked. So it is moved away, and looked at again.
    fn unlink(&self, run: &Run) -> io::Result<()> {
        let (parent, name) = (&*self.parent, self.name());
        match rustix::fs::renameat(parent, name, &run.directory, REMOVED) {
            Err(Errno::XDEV) => Ok(unlinkat(parent, name, AtFlags::empty())?),
            Err(cause) => Err(cause.into()),
            Ok(()) if has_marks(&run.directory, REMOVED.as_ref(), self.shape)? => {
                Ok(unlinkat(&run.directory, REMOVED, AtFlags::empty())?)
            }
            Ok(()) => if_absent(renameat_with(&run.directory, REMOVED, parent, name, RenameFlags::NOREPLACE)),
        }
    }
}

/// Moves what the link at `link` led to out of `targets`. It may be the only copy, or hold secrets, so it
/// goes to the store, which no command can read.
fn set_aside(targets: &OwnedFd, link: &RealPath, run: &Run) -> io::Result<()> {
    let name = Path::new(link.file_name().unwrap_or_default());
    let directory = run.path.join("../..").join(SET_ASIDE);
    let mut own_name = std::ffi::OsString::from(random_name() + "-");
    own_name.push(name);
    let place = directory.join(own_name);
    make_private(&directory)?;
    match rustix::fs::renameat(targets, name, CWD, &*place) {
        // Another run was quicker.
        Err(Errno::NOENT) => return Ok(()),
        Err(Errno::XDEV) => {
            let (bytes, _) = read_regular(targets, name, MAX_BYTES).map_err(|cause| {
                io::Error::other(format!("{TARGETS}/{} is in the way: {}", show(name), reason(cause)))
            })?;
            let mut copy = crate::file::open_private(&place, OFlags::EXCL)?;
            copy.write_all(&bytes).and_then(|()| copy.sync_data())?;
            unlinkat(targets, name, AtFlags::empty())?;
        }
        moved => moved?,
    }
    tracing::warn!(
        "{link} was moved, replaced or removed while it was a placeholder link; what that led to is in {place}"
    );
    Ok(())
}

fn exists(parent: &OwnedFd, name: &Path) -> bool {
    statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

fn if_absent(made: Result<(), Errno>) -> io::Result<()> {
    Ok(made.or_else(|cause| if cause == Errno::EXIST { Ok(()) } else { Err(cause) })?)
}

/// Makes a file that no tool sees half written, where the file system can do that.
fn create(parent: &OwnedFd, name: &Path, text: &[u8]) -> io::Result<()> {
    if exists(parent, name) {
        return Ok(());
    }
    // The host may write a secret into it.
    let open = |name: &Path, how| {
        rustix::fs::openat(parent, name, how | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)
    };
    let fill = |file: OwnedFd| -> io::Result<File> {
        let mut file = File::from(file);
        file.write_all(text)?;
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(OWN_TIME.unsigned_abs()))
            .map(|()| file)
    };
    if let Ok(file) = open(".".as_ref(), OFlags::TMPFILE) {
        let file = fill(file)?;
        let from = crate::sys::descriptor::path_of(&file);
        if rustix::fs::linkat(CWD, from, parent, name, AtFlags::SYMLINK_FOLLOW).is_ok() {
            return Ok(());
        }
    }
    match open(name, OFlags::CREATE | OFlags::EXCL) {
        Ok(file) => fill(file).map(drop),
        failed => if_absent(failed.map(drop)),
    }
}
