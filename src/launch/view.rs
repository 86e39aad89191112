//! Carrying out a plan's steps: the file system that the command sees.
//!
//! Every path is opened once, without following any link, and mounted by descriptor. A link that is
//! swapped in after the policy was resolved fails the launch and cannot redirect a mount.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, Timespec, Timestamps, fstat};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use super::diagnose;
use super::ruleset::Ruleset;
use crate::error::{Cannot, Result};
use crate::plan::{Action, EMPTY_DIRECTORY, EMPTY_FILE, Rights, Step};
use crate::policy::Access;
use crate::policy::path::{PathMap, RealPath};
use crate::sys::mount::{restrict_tree, seal};

const NO_SUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
const NO_EXEC: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOEXEC;
const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const PLAIN: MountAttrFlags = NO_SUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);

pub fn open_root() -> io::Result<OwnedFd> {
    Ok(rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// Opens `path` below `root`. If it ends in a link, that is the link itself.
pub fn open(root: &OwnedFd, path: &RealPath) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_SYMLINKS;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(root, path.relative(), flags, Mode::empty(), resolve)?)
}

pub fn inspect(root: &OwnedFd, path: &RealPath) -> io::Result<Stat> {
    Ok(fstat(open(root, path)?)?)
}

pub fn clone_tree(source: &OwnedFd) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(source, "", flags | OpenTreeFlags::AT_EMPTY_PATH)?)
}

fn restricted_clone(source: &OwnedFd, flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let tree = clone_tree(source)?;
    restrict_tree(tree.as_fd(), flags, None)?;
    Ok(tree)
}

fn attach(tree: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", target, "", flags)?)
}

fn new_file_system(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", kind)?;
    for (key, value) in options {
        mount::fsconfig_set_string(&context, *key, *value)?;
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

fn file_type(fd: &OwnedFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode))
}

/// A view that has been entered.
pub struct View {
    pub root: OwnedFd,
}

impl View {
    /// Builds the view, adds its rules to `ruleset`, and makes it our root.
    pub fn enter(steps: &[Step], disowned: PathMap<OwnedFd>, ruleset: &mut Ruleset) -> Result<Self> {
        let outside = open_root().cannot("open /")?;
        // Mounted over `/`, it is in our namespace and yet in the way of no path below `outside`.
        let root = new_file_system("tmpfs", &[("mode", "755")], PLAIN)
            .and_then(|root| attach(&root, &outside).map(|()| root))
            .map_err(diagnose::first_mount)?;
        ruleset.allow(root.as_fd(), Rights::List)?;
        let mut builder = Builder { view: Self { root }, outside, disowned, to_seal: Vec::new() };
        for step in steps {
            let made = builder.take(step).map_err(|cause| diagnose::step(step, cause))?;
            if let Some(rights) = step.rule {
                let made = made.map_or_else(|| open(&builder.view.root, &step.path), Ok);
                ruleset.allow(made.cannot(format_args!("open {}", step.path))?.as_fd(), rights)?;
            }
        }
        let Builder { view, to_seal, .. } = builder;
        let switch = || -> io::Result<()> {
            rustix::fs::chmodat(
                &view.root,
                RealPath::new(EMPTY_DIRECTORY).relative(),
                Mode::empty(),
                AtFlags::empty(),
            )?;
            to_seal.iter().chain([&view.root]).try_for_each(|mount| seal(mount.as_fd()))?;
            rustix::process::fchdir(&view.root)?;
            rustix::process::pivot_root(".", ".")?;
            Ok(mount::unmount(".", UnmountFlags::DETACH)?)
        };
        switch().cannot("switch to the sandbox's root")?;
        Ok(view)
    }

    /// Carries out a step that needs nothing from outside the view.
    pub fn guard(&self, action: &Action, target: &OwnedFd) -> io::Result<()> {
        let tree = match action {
            Action::Pin => clone_tree(target)?,
            Action::Protect => restricted_clone(target, READ_ONLY)?,
            _ => {
                let cover = if file_type(target)?.is_dir() { EMPTY_DIRECTORY } else { EMPTY_FILE };
                restricted_clone(&open(&self.root, &RealPath::new(cover))?, READ_ONLY)?
            }
        };
        attach(&tree, target)
    }
}

struct Builder {
    view: View,
    outside: OwnedFd,
    disowned: PathMap<OwnedFd>,
    /// Mounts that become read-only once their mount points are made.
    to_seal: Vec<OwnedFd>,
}

impl Builder {
    /// Returns the mount that the step made, if a rule can go on it.
    fn take(&mut self, step: &Step) -> io::Result<Option<OwnedFd>> {
        let path = &step.path;
        let tree = match &step.action {
            Action::Directory { .. } | Action::Placeholder | Action::Link(_) => {
                return self.create(step).map(|()| None);
            }
            Action::Pin | Action::Protect | Action::Hide => {
                return self.view.guard(&step.action, &open(&self.view.root, path)?).map(|()| None);
            }
            Action::Bind { from, access, directory } => {
                let source = open(&self.outside, from)?;
                if file_type(&source)? != if *directory { FileType::Directory } else { FileType::RegularFile }
                {
                    return Err(io::Error::other("it was replaced by another kind of file"));
                }
                restricted_clone(&source, if *access == Access::Write { PLAIN } else { PLAIN | READ_ONLY })?
            }
            Action::BindDisowned => self.disowned.remove(path).ok_or(io::ErrorKind::NotFound)?,
            // Read-only keeps the node's mode and owner. It does not stop writes to the device.
            Action::Device => restricted_clone(&open(&self.outside, path)?, NO_SUID | NO_EXEC | READ_ONLY)?,
            Action::HideAllBut => {
                let cover = new_file_system("tmpfs", &[("mode", "111")], PLAIN)?;
                self.to_seal.push(cover.try_clone()?);
                cover
            }
            Action::Scratch => new_file_system("tmpfs", &[("mode", "1777")], PLAIN)?,
            Action::Proc(access) => {
                let read_only = if *access == Access::Read { READ_ONLY } else { MountAttrFlags::empty() };
                new_file_system("proc", &[], PLAIN | NO_EXEC | read_only)?
            }
            Action::Terminals => {
                new_file_system("devpts", &[("mode", "620"), ("ptmxmode", "666")], NO_SUID | NO_EXEC)?
            }
        };
        attach(&tree, &open(&self.view.root, path)?)?;
        Ok(Some(tree))
    }

    fn create(&self, step: &Step) -> io::Result<()> {
        let parent = open(&self.view.root, &step.path.join(".."))?;
        let name = step.path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
        // The modes and the date tell these from the command's own files, even after a crash.
        match &step.action {
            Action::Directory { beside_work } => {
                rustix::fs::mkdirat(
                    &parent,
                    name,
                    Mode::from_raw_mode(if *beside_work { 0o1755 } else { 0o755 }),
                )?;
            }
            Action::Link(target) => {
                rustix::fs::symlinkat(target, &parent, name)?;
                let epoch = Timespec { tv_sec: 0, tv_nsec: 0 };
                let times = Timestamps { last_access: epoch, last_modification: epoch };
                rustix::fs::utimensat(&parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            _ => rustix::fs::mknodat(&parent, name, FileType::RegularFile, Mode::empty(), 0)?,
        }
        Ok(())
    }
}

/// Opens a device of the view's own `/dev`.
pub fn open_device(path: &str, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(CWD, path, flags | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?)
}
