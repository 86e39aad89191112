//! Reading and answering the calls that a filter announces.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::{seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp};

use super::check;

pub struct Listener(OwnedFd);

pub enum Answer {
    /// The kernel makes the call, and reads its arguments anew.
    Continue,
    /// The kernel does not make the call.
    Done(rustix::io::Result<()>),
    /// The call returns a copy of this descriptor, which is closed on exec.
    Opened(OwnedFd),
}

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        // Hands the processor straight to us and back. Kernels before 6.6 refuse, and are only slower.
        const SYNC_WAKE_UP: u64 = 1;
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self(fd)
    }

    /// It waits, so poll first.
    pub fn next(&self) -> io::Result<seccomp_notif> {
        // SAFETY: the struct is integers only, and the kernel requires it to be zero.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one `seccomp_notif`, whose size is part of the request.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) })?;
        Ok(call)
    }

    /// If so, its process id has not gone to another process.
    pub fn is_waiting(&self, call: &seccomp_notif) -> bool {
        // SAFETY: the kernel reads one `u64`, whose size is part of the request.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) == 0 }
    }

    pub fn answer(&self, call: &seccomp_notif, answer: Answer) -> io::Result<()> {
        let (error, flags) = match answer {
            Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Done(outcome) => (outcome.err().map_or(0, |errno| -errno.raw_os_error()), 0),
            Answer::Opened(fd) => match self.hand_over(call, &fd) {
                Ok(()) => return Ok(()),
                Err(cause) => (-cause.raw_os_error().unwrap_or(libc::EIO), 0),
            },
        };
        let answer = seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the kernel reads one `seccomp_notif_resp`, whose size is part of the request.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) }).map(drop)
    }

    fn hand_over(&self, call: &seccomp_notif, fd: &OwnedFd) -> io::Result<()> {
        let gift = seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: fd.as_raw_fd().cast_unsigned(),
            newfd: 0,
            newfd_flags: libc::O_CLOEXEC as u32,
        };
        // SAFETY: the kernel reads one `seccomp_notif_addfd`, whose size is part of the request.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &gift) }).map(drop)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
