//! The caller's terminal, and the one that the command gets in its place.
//!
//! The command never holds the caller's terminal. If it did, it could go on reading it in the
//! background, and take what the user types to other programs.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use nix::sys::termios::{self, InputFlags, LocalFlags, OutputFlags, SetArg};
use rustix::fs::OFlags;
use rustix::termios::{Winsize, isatty, tcgetsid, tcgetwinsize, tcsetwinsize};
use serde::{Deserialize, Serialize};

use super::Descriptors;
use super::view::open_device;
use crate::error::{Cannot, Result};
use crate::sys::descriptor::path_of;

/// The part of `termios` that means something on a pseudo-terminal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Modes {
    pub input: libc::tcflag_t,
    pub output: libc::tcflag_t,
    pub local: libc::tcflag_t,
    pub characters: [libc::cc_t; libc::NCCS],
}

impl Modes {
    pub fn of(terminal: impl AsFd) -> io::Result<Self> {
        let raw = libc::termios::from(termios::tcgetattr(terminal)?);
        Ok(Self { input: raw.c_iflag, output: raw.c_oflag, local: raw.c_lflag, characters: raw.c_cc })
    }

    pub fn apply(&self, terminal: impl AsFd) -> io::Result<()> {
        let mut modes = termios::tcgetattr(&terminal)?;
        modes.input_flags = InputFlags::from_bits_retain(self.input);
        modes.output_flags = OutputFlags::from_bits_retain(self.output);
        modes.local_flags = LocalFlags::from_bits_retain(self.local);
        modes.control_chars = self.characters;
        Ok(termios::tcsetattr(terminal, SetArg::TCSANOW, &modes)?)
    }

    /// Whether a written newline goes out as CR LF.
    pub fn adds_returns(&self) -> bool {
        self.output & (libc::OPOST | libc::ONLCR) == libc::OPOST | libc::ONLCR
    }
}

/// What init needs to make a terminal like the caller's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub modes: Modes,
    size: [u16; 4],
    /// The command's descriptors that are this terminal.
    pub numbers: Vec<RawFd>,
}

/// The caller's terminal.
pub struct Terminal {
    pub fd: OwnedFd,
    pub spec: Spec,
}

impl Terminal {
    /// The first terminal among `descriptors`, else the controlling one. Takes it out of them.
    pub fn find(descriptors: &mut Descriptors) -> Result<Option<Self>> {
        const FLAGS: OFlags = OFlags::RDWR.union(OFlags::NONBLOCK);
        const CONTROLLING: Identity = Identity::Controlling;
        let identities: Vec<_> = descriptors.iter().map(|(_, fd)| Identity::of(fd)).collect();
        let first =
            descriptors.iter().zip(&identities).find_map(|((_, fd), identity)| Some((fd, (*identity)?)));
        // Opened anew, so that it can be non-blocking without the caller's shell noticing.
        let (fd, identity) = match first {
            Some((fd, identity)) => {
                let path = if identity == CONTROLLING { "/dev/tty".to_owned() } else { path_of(fd) };
                (open_device(&path, FLAGS).or_else(|_| fd.try_clone()).cannot("open the terminal")?, identity)
            }
            None => match open_device("/dev/tty", FLAGS) {
                Ok(fd) => (fd, CONTROLLING),
                Err(_) => return Ok(None),
            },
        };
        let mut is_it = identities.iter().map(|other| *other == Some(identity));
        let numbers =
            descriptors.extract_if(.., |_| is_it.next() == Some(true)).map(|(number, _)| number).collect();
        let size = tcgetwinsize(&fd).cannot("read the terminal's size")?;
        let size = [size.ws_row, size.ws_col, size.ws_xpixel, size.ws_ypixel];
        let modes = Modes::of(&fd).cannot("read the terminal's modes")?;
        Ok(Some(Self { fd, spec: Spec { modes, size, numbers } }))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Identity {
    Controlling,
    Other { file_system: u64, device: u64 },
}

impl Identity {
    /// None for what is no terminal, and for a pseudo-terminal's leader, which is just a channel.
    fn of(fd: &OwnedFd) -> Option<Self> {
        let stat = isatty(fd).then(|| rustix::fs::fstat(fd).ok())??;
        if stat.st_rdev == rustix::fs::makedev(5, 2) {
            return None;
        }
        Some(if tcgetsid(fd).is_ok() {
            Self::Controlling
        } else {
            Self::Other { file_system: stat.st_dev, device: stat.st_rdev }
        })
    }
}

/// The command's terminal, from the sandbox's own `/dev/pts`. Both ends are non-blocking.
pub struct Pty {
    pub leader: OwnedFd,
    pub follower: OwnedFd,
}

impl Pty {
    /// Makes it our controlling terminal, and adds it to `descriptors`.
    pub fn open(spec: &Spec, descriptors: &mut Descriptors) -> io::Result<Self> {
        use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
        let leader = open_device("/dev/ptmx", OFlags::RDWR | OFlags::NONBLOCK)?;
        unlockpt(&leader)?;
        let open_follower =
            || ioctl_tiocgptpeer(&leader, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
        let (follower, commands) = (open_follower()?, open_follower()?);
        rustix::io::ioctl_fionbio(&follower, true)?;
        spec.modes.apply(&follower)?;
        let [ws_row, ws_col, ws_xpixel, ws_ypixel] = spec.size;
        tcsetwinsize(&follower, Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel })?;
        rustix::process::ioctl_tiocsctty(&follower)?;
        for &number in &spec.numbers {
            descriptors.push((number, commands.try_clone()?));
        }
        Ok(Self { leader, follower })
    }
}
