//! The thread that waits for an answer, and what its paths lead to.

use std::os::fd::{AsFd, OwnedFd};

use libc::seccomp_notif;
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, chroot, fchdir, pidfd_getfd, pidfd_open};

use crate::observer::memory;
use crate::sys::notifications::Listener;

const PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A call's two arguments for a path: the directory that it starts at, and the address of its text.
pub type PathArgument = (u64, u64);

pub struct Caller<'a> {
    our_root: &'a OwnedFd,
    listener: &'a Listener,
    call: &'a seccomp_notif,
    /// Its directory in `/proc`.
    pub proc: OwnedFd,
}

impl<'a> Caller<'a> {
    pub fn new(our_root: &'a OwnedFd, listener: &'a Listener, call: &'a seccomp_notif) -> Result<Self> {
        let proc = fs::open(format!("/proc/{}", call.pid), PATH, Mode::empty())?;
        Ok(Self { our_root, listener, call, proc })
    }

    pub fn pid(&self) -> Result<Pid> {
        Pid::from_raw(self.call.pid.cast_signed()).ok_or(Errno::SRCH)
    }

    pub fn text(&self, address: u64) -> Result<Vec<u8>> {
        let text = memory::read_text(self.call.pid, address)?;
        self.listener.is_waiting(self.call).then_some(text).ok_or(Errno::SRCH)
    }

    /// Opens the directory at `path` as the caller would find it, so through its own mounts.
    pub fn directory(&self, start: u64, path: &[u8]) -> Result<OwnedFd> {
        // To us, /proc/self is another process.
        let (start, path) = through_descriptor(path).unwrap_or((start as i32, path));
        let own = |name: &str| fs::openat(&self.proc, name, PATH, Mode::empty());
        let start = match start {
            _ if path.starts_with(b"/") => own("root")?,
            libc::AT_FDCWD => own("cwd")?,
            number => own(&format!("fd/{number}")).or_else(|_| self.copy_of(number))?,
        };
        let path = if path.is_empty() { b"." } else { path };
        // Only its root gives `..` and absolute links their meaning.
        enter(&own("root")?)?;
        let flags = PATH | OFlags::DIRECTORY;
        let found = fs::openat2(&start, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
        // In the caller's root, the caller would choose what our next look at /proc finds.
        enter(self.our_root).unwrap_or_else(|_| crate::sys::process::exit(1));
        found
    }

    /// For an untraceable caller, whose list of descriptors is root's.
    fn copy_of(&self, number: i32) -> Result<OwnedFd> {
        // Before Linux 6.9 only a process's first thread has a pidfd.
        let (pid, of_thread) = (self.pid()?, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD));
        let thread = pidfd_open(pid, of_thread).or_else(|_| pidfd_open(pid, PidfdFlags::empty()))?;
        pidfd_getfd(thread, number, PidfdGetfdFlags::empty())
    }

    /// The directory that holds the last name of `path`, and that name with any slashes after it.
    pub fn entry(&self, (start, address): PathArgument) -> Result<(OwnedFd, Vec<u8>)> {
        let mut path = self.text(address)?;
        if path.is_empty() {
            return Err(Errno::NOENT);
        }
        let end = path.iter().rposition(|&byte| byte != b'/').ok_or(Errno::BUSY)?;
        let name = path.split_off(path[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1));
        Ok((self.directory(start, &path)?, name))
    }
}

fn enter(root: &OwnedFd) -> Result<()> {
    fchdir(root).and_then(|()| chroot("."))
}

/// The descriptor and the rest of a path such as `/proc/self/fd/3/name`.
fn through_descriptor(path: &[u8]) -> Option<(i32, &[u8])> {
    let after = |start: &str| path.strip_prefix(start.as_bytes());
    let own = after("/proc/self/").or_else(|| after("/proc/thread-self/"));
    if let Some(rest) = own.and_then(|own| own.strip_prefix(b"cwd/")).filter(|rest| !rest.starts_with(b"/")) {
        return Some((libc::AT_FDCWD, rest));
    }
    let numbered = own.and_then(|own| own.strip_prefix(b"fd/")).or_else(|| after("/dev/fd/"))?;
    let mut parts = numbered.splitn(2, |&byte| byte == b'/');
    let number = str::from_utf8(parts.next()?).ok()?.parse::<u32>().ok()?;
    let rest = parts.next().unwrap_or_default();
    (!rest.starts_with(b"/")).then_some((i32::try_from(number).ok()?, rest))
}

/// What tells one namespace from another.
pub fn identity_of(directory: impl AsFd, link: &str) -> Result<(u64, u64)> {
    fs::statat(directory, link, AtFlags::empty()).map(|stat| (stat.st_dev, stat.st_ino))
}
