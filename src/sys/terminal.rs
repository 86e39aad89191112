//! A terminal's modes, and making a pseudo-terminal like a given one.

use std::io;
use std::os::fd::{OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use serde::{Deserialize, Serialize};

/// The part of `termios` that means something on a pseudo-terminal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Modes {
    pub input: libc::tcflag_t,
    pub output: libc::tcflag_t,
    pub local: libc::tcflag_t,
    pub characters: [libc::cc_t; libc::NCCS],
}

/// What it takes to make a terminal like the caller's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub modes: Modes,
    pub size: [u16; 4],
    /// The command's descriptors that are this terminal.
    pub numbers: Vec<RawFd>,
}

pub fn open_device(path: &str, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, flags | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?)
}

/// The command's terminal. Both ends are non-blocking.
pub struct Pty {
    pub leader: OwnedFd,
    pub follower: OwnedFd,
}

impl Pty {
    /// Makes it our controlling terminal, and adds it to the command's `descriptors`. [`Spec::apply`] is
    /// left to a confined process.
    pub fn open(spec: &Spec, descriptors: &mut Vec<(RawFd, OwnedFd)>) -> io::Result<Self> {
        let leader = open_device("/dev/ptmx", OFlags::RDWR | OFlags::NONBLOCK)?;
        unlockpt(&leader)?;
        let open =
            || ioctl_tiocgptpeer(&leader, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
        let (follower, commands) = (open()?, open()?);
        rustix::io::ioctl_fionbio(&follower, true)?;
        rustix::process::ioctl_tiocsctty(&follower)?;
        for &number in &spec.numbers {
            descriptors.push((number, commands.try_clone()?));
        }
        Ok(Self { leader, follower })
    }
}
