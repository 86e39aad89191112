//! User namespaces: one that serves only for its id map, and the one above another.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::process::{Pid, WaitOptions, waitpid};

use super::process::clone_sharing_memory;

/// Calls `visit` with the id of an idle process in a new user namespace.
pub fn with_new<T>(visit: impl FnOnce(Pid) -> T) -> io::Result<T> {
    let mut stack = Vec::with_capacity(1024);
    // The child ends at once. Until it is reaped, its entry in /proc still leads to its namespace.
    let mut idle = || {};
    let flags = libc::CLONE_NEWUSER | libc::CLONE_FILES | libc::CLONE_VFORK;
    // SAFETY: CLONE_VFORK suspends our only thread until the child has exited.
    let pid = unsafe { clone_sharing_memory(flags, &mut stack, &mut (&mut idle as _)) }?;
    let visited = visit(pid);
    waitpid(Some(pid), WaitOptions::empty())?;
    Ok(visited)
}

/// The user namespace in which `namespace` was made.
pub fn parent_of(namespace: &OwnedFd) -> io::Result<OwnedFd> {
    // SAFETY: this request takes no argument.
    let fd = super::check(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) })?;
    // SAFETY: the kernel has just made `fd`, so it has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
