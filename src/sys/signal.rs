//! Signals by number. The C library's sets leave out some real-time signals, and a command that
//! dies of one must be mirrored like any other.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::check;

/// Signals 1 to 64, as the kernel lays them out.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Set(u64);

impl Set {
    pub const ALL: Self = Self(u64::MAX);

    pub const fn of(signals: &[i32]) -> Self {
        match signals {
            [] => Self(0),
            [signal @ 1..=64, rest @ ..] => Self(Self::of(rest).0 | 1 << (*signal - 1)),
            [_, rest @ ..] => Self::of(rest),
        }
    }

    pub const fn without(self, signals: &[i32]) -> Self {
        Self(self.0 & !Self::of(signals).0)
    }

    pub fn iter(self) -> impl Iterator<Item = i32> {
        (1..=64).filter(move |&signal| self.contains(signal))
    }

    pub fn contains(self, signal: i32) -> bool {
        self.0 & Self::of(&[signal]).0 != 0
    }
}

/// Replaces the set of blocked signals, and returns the old one.
pub fn block_only(set: Set) -> Set {
    let mut old = 0u64;
    // SAFETY: the kernel reads and writes one 8-byte set each; with valid pointers it cannot fail.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &set.0, &mut old, 8usize) };
    Set(old)
}

/// Optionally sets whether `signal` is ignored, and returns whether it was.
pub(super) fn disposition(signal: i32, ignore: Option<bool>) -> bool {
    // The kernel's `struct sigaction`: the handler, then three words that we leave zero.
    let new = ignore.map(|ignore| [if ignore { libc::SIG_IGN } else { libc::SIG_DFL }, 0, 0, 0]);
    let new = new.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    let mut old = [0usize; 4];
    // SAFETY: both buffers have the size that the kernel expects, and no handler is installed.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &mut old, 8usize) };
    old[0] == libc::SIG_IGN
}

pub fn set_ignored(signal: i32, ignore: bool) {
    disposition(signal, Some(ignore));
}

/// `kill(2)`: a negative `target` is a process group, and -1 is everyone.
pub fn send(target: i32, signal: i32) -> io::Result<()> {
    // SAFETY: `kill` touches no memory.
    check(unsafe { libc::kill(target, signal) }).map(drop)
}

/// Blocked signals, read as data.
pub struct Queue(OwnedFd);

impl Queue {
    pub fn new(set: Set) -> io::Result<Self> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the kernel reads one 8-byte set.
        let fd = check(unsafe { libc::syscall(libc::SYS_signalfd4, -1, &set.0, 8usize, flags) })?;
        // SAFETY: the kernel has just made `fd`, so it has no other owner.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    /// Drops one signal, for a caller that only wanted to be woken. Returns whether there was one.
    pub fn discard(&self) -> bool {
        rustix::io::read(self, &mut [0u8; size_of::<libc::signalfd_siginfo>()]).is_ok()
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
