//! Typed messages between a supervisor and its init.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Cannot, Error, Result};
use crate::policy::path::RealPath;

/// Room for a path and words about it.
const MAX_BYTES: usize = 24 * 1024;
/// The kernel's limit for one message.
const MAX_DESCRIPTORS: usize = 253;

/// From a supervisor to its init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Signal(i32, Target),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Target {
    Command,
    /// The command's process group.
    Job,
    /// The terminal's foreground group, which differs from the job in an interactive shell.
    Foreground,
}

/// From an init to its supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Carries both ends of the command's terminal, if it has one.
    Started,
    /// The sandbox could not be set up.
    Failed(Error),
    /// The sandbox was set up, and `exec` gave this error number.
    CannotExec(i32),
    Stopped(i32),
    Continued,
    TimedOut,
    /// A guarded path that did not exist does now.
    Appeared(RealPath),
    /// A guarded path was replaced from outside, and is guarded again.
    Regained(RealPath),
    /// The same, and it could not be guarded again, so the run is being ended.
    Lost(Error),
    /// The command's wait status. No other process is left.
    Exited(i32),
}

pub enum Incoming<T> {
    Message(T, Vec<OwnedFd>),
    Nothing,
    /// The other end is gone, or sent something that is not a message.
    Closed,
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let pair =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
        pair.map(|(a, b)| (Self(a), Self(b))).cannot("create a socket pair")
    }

    /// Never waits: a peer that has stopped reading must not stop us.
    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Errno::MFILE.into());
        }
        rustix::net::sendmsg(
            &self.0,
            &[IoSlice::new(&bytes)],
            &mut control,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    /// Never waits.
    pub fn receive<T: DeserializeOwned>(&self) -> Incoming<T> {
        let mut bytes = [0; MAX_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = loop {
            match rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                Ok(received) => break received,
                Err(Errno::AGAIN | Errno::INTR) => return Incoming::Nothing,
                // The peer closed with something of ours unread. What it sent before still follows.
                Err(Errno::CONNRESET) => {}
                Err(_) => return Incoming::Closed,
            }
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        let whole = !received.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC);
        match postcard::from_bytes(&bytes[..received.bytes]) {
            Ok(message) if whole => Incoming::Message(message, fds),
            _ => Incoming::Closed,
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
