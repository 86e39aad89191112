//! Opening paths without following links, and making mounts by descriptor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags as Flags, MoveMountFlags, OpenTreeFlags,
};

use crate::paths::RealPath;
use crate::protocol::plan::Access;
use crate::sys::mount::restrict_tree;

pub const PLAIN: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: Flags = PLAIN.union(Flags::MOUNT_ATTR_RDONLY);
pub const DEVICES: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_NOEXEC);
const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE
    .union(OpenTreeFlags::OPEN_TREE_CLOEXEC)
    .union(OpenTreeFlags::AT_EMPTY_PATH);

/// For the file systems that only init writes in. A plan's files are smaller than this.
const OWN_TMPFS_BYTES: u64 = 64 << 20;

pub fn flags_for(access: Access) -> Flags {
    if access == Access::Write { PLAIN } else { READ_ONLY }
}

pub fn open_root() -> io::Result<OwnedFd> {
    Ok(fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// Opens `path` below `root`. If it ends in a link, that is the link itself.
pub fn open(root: &OwnedFd, path: &RealPath) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_SYMLINKS;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat2(root, path.relative(), flags, Mode::empty(), resolve)?)
}

pub fn file_type(fd: &OwnedFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fs::fstat(fd)?.st_mode))
}

/// The device and the inode.
pub fn identity(fd: &OwnedFd) -> io::Result<(u64, u64)> {
    identity_at(fd, "")
}

/// Unlike [`open`], it would follow a link on the way to the last name.
pub fn identity_at(fd: &OwnedFd, name: impl rustix::path::Arg) -> io::Result<(u64, u64)> {
    Ok(fs::statat(fd, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW).map(|s| (s.st_dev, s.st_ino))?)
}

pub fn is_read_only(fd: &OwnedFd) -> io::Result<bool> {
    Ok(fs::fstatvfs(fd)?.f_flag.contains(fs::StatVfsMountFlags::RDONLY))
}

/// The id of the mount that `fd` is in, and whether it is the root of that mount.
pub fn mount_of(fd: &OwnedFd) -> io::Result<(u64, bool)> {
    let stat = fs::statx(fd, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
    Ok((stat.stx_mnt_id, stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)))
}

/// The id of the mount whose root `fd` is, if it is one.
pub fn mount_at(fd: &OwnedFd) -> Option<u64> {
    mount_of(fd).ok().and_then(|(id, is_root)| is_root.then_some(id))
}

pub fn clone_tree(source: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(mount::open_tree(source, "", CLONE | OpenTreeFlags::AT_RECURSIVE)?)
}

/// Without the mounts below it.
pub fn clone_mount(source: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(mount::open_tree(source, "", CLONE)?)
}

/// Fits a tree of the host's to be a grant.
pub fn restrict(tree: &OwnedFd, access: Access) -> io::Result<()> {
    restrict_tree(tree.as_fd(), flags_for(access), None)
}

pub fn restricted_clone(source: &OwnedFd, flags: Flags) -> io::Result<OwnedFd> {
    let tree = clone_tree(source)?;
    restrict_tree(tree.as_fd(), flags, None).map(|()| tree)
}

pub fn attach(tree: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", target, "", flags)?)
}

pub fn new_file_system(kind: &str, options: &[(&str, &str)], flags: Flags) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(key, value) in [("source", kind)].iter().chain(options) {
        match value {
            "" => mount::fsconfig_set_flag(&context, key)?,
            value => mount::fsconfig_set_string(&context, key, value)?,
        }
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

pub fn new_tmpfs(mode: &str, bytes: Option<u64>) -> io::Result<OwnedFd> {
    // To tmpfs, a size of 0 is no limit.
    let size = bytes.unwrap_or(OWN_TMPFS_BYTES).max(1).to_string();
    new_file_system("tmpfs", &[("mode", mode), ("size", &size)], PLAIN)
}

pub fn new_proc(access: Access) -> io::Result<OwnedFd> {
    new_file_system("proc", &[], flags_for(access) | Flags::MOUNT_ATTR_NOEXEC)
}
