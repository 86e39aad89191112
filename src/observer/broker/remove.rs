//! Removing and renaming.
//!
//! The kernel refuses to remove or rename a mount point only if the mount is in the caller's own
//! namespace. A process that keeps a directory open and enters a namespace without our guards could
//! thus rename a hidden or read-only file away from its guard. To us the guards are still in the way.

use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, RenameFlags, StatxAttributes, StatxFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, PathArgument};

pub fn unlink(caller: &Caller<'_>, path: PathArgument, flags: i32) -> Result<()> {
    let (directory, name) = movable(caller, path)?;
    fs::unlinkat(directory, name, AtFlags::from_bits_retain(flags.cast_unsigned()))
}

pub fn rename(caller: &Caller<'_>, from: PathArgument, to: PathArgument, flags: RenameFlags) -> Result<()> {
    let (from, to) = (movable(caller, from)?, movable(caller, to)?);
    fs::renameat_with(from.0, from.1, to.0, to.1, flags)
}

/// Refuses a mount point of any namespace that the path leads through: the inner sandbox's own, and
/// those of the sandboxes above ours.
fn movable(caller: &Caller<'_>, path: PathArgument) -> Result<(OwnedFd, Vec<u8>)> {
    let (directory, name) = caller.entry(path)?;
    // With a final slash the look would follow a link.
    let bare = name.split(|&byte| byte == b'/').next().unwrap_or_default();
    match fs::statx(&directory, bare, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, StatxFlags::empty())
    {
        Ok(found) if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => Err(Errno::BUSY),
        Ok(_) | Err(Errno::NOENT) => Ok((directory, name)),
        Err(errno) => Err(errno),
    }
}
