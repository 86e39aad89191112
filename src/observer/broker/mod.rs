//! Making those calls of an inner sandbox that the kernel cannot be left to judge.
//!
//! A call is let through only on what its caller cannot change while it waits: its registers and its
//! namespaces. For anything that depends on a path, we read the path once and make the call ourselves.

mod caller;
mod id_map;
mod mount;
mod remove;

use std::os::fd::{AsRawFd, OwnedFd};

use libc::seccomp_notif;
use nix::sched::CloneFlags;
use rustix::fs::RenameFlags;
use rustix::io::{Errno, Result};
use rustix::process::{WaitOptions, waitpid};

use self::caller::{Caller, identity_of};
use crate::confine::observed::RENAMEAT;
use crate::sys::notifications::{Answer, Listener};

pub struct Broker<'a> {
    root: &'a OwnedFd,
    /// The mount namespace in which the kernel keeps every guard. A sub-agent's lacks some of its parent's.
    guarded: Option<(u64, u64)>,
    writable_proc: Option<&'a OwnedFd>,
}

impl<'a> Broker<'a> {
    pub fn new(root: &'a OwnedFd, is_top_level: bool, proc: Option<&'a OwnedFd>) -> Result<Self> {
        let guarded = is_top_level.then(|| identity_of(rustix::fs::CWD, "/proc/self/ns/mnt")).transpose()?;
        Ok(Self { root, guarded, writable_proc: proc })
    }

    pub fn answer(&self, listener: &Listener, call: &seccomp_notif) -> Answer {
        use libc::*;
        let caller = || Caller::new(self.root, listener, call);
        let [a, b, c, d, e, _] = call.data.args;
        let here = AT_FDCWD as u64;
        let removing = |make: &dyn Fn(&Caller<'_>) -> Result<()>| {
            let caller = caller()?;
            if Some(identity_of(&caller.proc, "ns/mnt")?) == self.guarded {
                return Ok(Answer::Continue);
            }
            Ok(Answer::Done(make(&caller)))
        };
        let unlink = |path, flags: i32| removing(&|caller| remove::unlink(caller, path, flags));
        let rename = |from, to, flags: u64| {
            removing(&|caller| remove::rename(caller, from, to, RenameFlags::from_bits_retain(flags as u32)))
        };
        // Otherwise the kernel opens it, which is safe whatever the path is.
        let open = |path, flags: u64| {
            let opened = self.writable_proc.and_then(|proc| id_map::open(&caller().ok()?, proc, path, flags));
            Ok(opened.map_or(Answer::Continue, Answer::Opened))
        };
        #[allow(non_upper_case_globals)]
        let answer = match c_long::from(call.data.nr) {
            SYS_unlinkat => unlink((a, b), c as i32),
            RENAMEAT => rename((a, b), (c, d), 0),
            SYS_renameat2 => rename((a, b), (c, d), e),
            SYS_openat => open((a, b), c),
            SYS_mount if mount::makes_no_file_system(d) => Ok(Answer::Continue),
            SYS_mount => caller().map(|caller| Answer::Done(mount::make(&caller, a, (here, b), c, d, e))),
            #[cfg(target_arch = "x86_64")]
            SYS_unlink => unlink((here, a), 0),
            #[cfg(target_arch = "x86_64")]
            SYS_rmdir => unlink((here, a), AT_REMOVEDIR),
            #[cfg(target_arch = "x86_64")]
            SYS_rename => rename((here, a), (here, b), 0),
            #[cfg(target_arch = "x86_64")]
            SYS_open => open((here, a), b),
            _ => Ok(Answer::Continue),
        };
        answer.unwrap_or_else(|errno| Answer::Done(Err(errno)))
    }
}

/// For work in the caller's namespaces, which we could never leave again.
fn in_child(kept: &[&OwnedFd], work: impl FnOnce() -> Result<()>) -> Result<()> {
    let kept: Vec<_> = kept.iter().map(|fd| fd.as_raw_fd()).collect();
    let child = || work().map_or_else(|errno| errno.raw_os_error() as u8, |()| 0);
    let pid = crate::sys::process::fork(CloneFlags::empty(), &kept, child).map_err(|_| Errno::AGAIN)?;
    match waitpid(Some(pid), WaitOptions::empty())?.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        errno => Err(errno.map_or(Errno::INTR, Errno::from_raw_os_error)),
    }
}
