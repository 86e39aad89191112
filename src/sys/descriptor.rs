//! Descriptors: those that a new process keeps, and the calls on one that no crate of ours has.

use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};

use super::check;

pub(super) fn flags(number: RawFd) -> io::Result<i32> {
    // SAFETY: F_GETFD touches no memory and changes nothing, whatever the number is.
    check(unsafe { libc::fcntl(number, libc::F_GETFD) })
}

/// A descriptor that holds a number and leads nowhere.
pub(super) fn stand_in() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// Occupies whichever of 0, 1 and 2 are closed, so that no file of ours is taken for one of them.
pub fn reserve_closed_stdio() {
    for _ in (0..=2).filter(|&number| flags(number).is_err()) {
        let _ = stand_in().map(IntoRawFd::into_raw_fd);
    }
}

pub(super) fn close_range(first: u32, last: u32, flags: u32) -> io::Result<()> {
    // SAFETY: the call touches no memory. Callers close only what no live value will use again.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

/// Closes every descriptor but `kept`, and occupies 0, 1 and 2.
///
/// Only for a new process that never returns to the frames that own the others.
pub(super) fn close_all_but(kept: &[RawFd]) -> io::Result<()> {
    let mut kept: Vec<u32> = kept.iter().map(|fd| fd.cast_unsigned()).collect();
    kept.sort_unstable();
    let mut first = 0;
    for number in kept {
        if first < number {
            close_range(first, number - 1, 0)?;
        }
        first = number + 1;
    }
    close_range(first, u32::MAX, 0)?;
    reserve_closed_stdio();
    Ok(())
}

/// We get SIGIO whenever an entry of `directory` is made, removed, renamed or has its attributes changed,
/// until the returned descriptor is closed.
pub fn watch(directory: &OwnedFd) -> io::Result<OwnedFd> {
    // DN_CREATE, DN_DELETE, DN_ATTRIB and DN_MULTISHOT. The first two include renames.
    let (watch, changes) = (std::fs::File::open(path_of(directory))?, 0x4 | 0x8 | 0x20 | 0x8000_0000_u64);
    // SAFETY: F_NOTIFY takes an integer and touches no memory.
    check(unsafe { libc::fcntl(watch.as_raw_fd(), libc::F_NOTIFY, changes) }).map(|_| watch.into())
}

/// A name that leads to the very file behind `fd`, for calls that take no descriptor.
pub fn path_of(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}
