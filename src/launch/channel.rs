//! Typed messages between processes, and those between a supervisor and its init.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Cannot, Error, Result};
use crate::policy::path::RealPath;

/// Room for a path and words about it.
const MAX_BYTES: usize = 24 * 1024;
/// The kernel's limit for one message.
const MAX_DESCRIPTORS: usize = 253;

/// More than the largest command line that the kernel takes, with a large policy.
const MAX_PARCEL: u64 = 16 << 20;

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
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// A sub-agent has to wait for a slot.
    Queued,
    /// It is near the head of the queue, and may send its request.
    Invited,
    /// It has a slot.
    Admitted,
    /// Carries both ends of the command's terminal, if it has one.
    Started,
    /// The sandbox could not be set up.
    Failed(Error),
    /// The sandbox was set up, and `exec` gave this error number.
    CannotExec(i32),
    Stopped(i32),
    Continued,
    TimedOut,
    /// `sandbox-run stop` has asked the tree to end.
    Stopping,
    /// A live grant has brought a guarded path that does not exist.
    Absent(RealPath),
    /// A live grant has brought a path whose change is to be reported.
    Alert(RealPath),
    Attempted(super::observer::Attempt),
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

    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = socket(SocketFlags::empty())?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(Self(socket))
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
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        self.read(
            RecvAncillaryBuffer::new(&mut space),
            RecvFlags::CMSG_CLOEXEC,
            ReturnFlags::TRUNC | ReturnFlags::CTRUNC,
        )
    }

    /// Leaves the message queued, and takes none of its descriptors.
    pub fn peek<T: DeserializeOwned>(&self) -> Incoming<T> {
        self.read(RecvAncillaryBuffer::default(), RecvFlags::PEEK, ReturnFlags::TRUNC)
    }

    /// Takes the next message if it comes without descriptors.
    pub fn receive_plain<T: DeserializeOwned>(&self) -> Option<T> {
        let read = |flags| match self.read(
            RecvAncillaryBuffer::default(),
            flags,
            ReturnFlags::TRUNC | ReturnFlags::CTRUNC,
        ) {
            Incoming::Message(message, _) => Some(message),
            _ => None,
        };
        read(RecvFlags::PEEK).and_then(|_: T| read(RecvFlags::empty()))
    }

    fn read<T: DeserializeOwned>(
        &self,
        mut control: RecvAncillaryBuffer<'_>,
        flags: RecvFlags,
        faults: ReturnFlags,
    ) -> Incoming<T> {
        let mut bytes = [0; MAX_BYTES];
        let flags = flags | RecvFlags::DONTWAIT;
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
        let whole = !received.flags.intersects(faults);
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

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags | SocketFlags::CLOEXEC,
        None,
    )?)
}

pub fn listen(path: &Path) -> io::Result<OwnedFd> {
    let socket = socket(SocketFlags::NONBLOCK)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket)
}

/// A value that is too large for a message, as a file in memory to send with one.
pub fn pack(value: &impl Serialize) -> io::Result<OwnedFd> {
    let mut parcel = File::from(rustix::fs::memfd_create("parcel", rustix::fs::MemfdFlags::CLOEXEC)?);
    parcel.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)?;
    Ok(parcel.into())
}

pub fn unpack<T: DeserializeOwned>(parcel: &OwnedFd) -> io::Result<T> {
    // Only a file in memory has seals, and only such a one is sure not to make us wait.
    rustix::fs::fcntl_get_seals(parcel)?;
    let parcel = File::from(parcel.try_clone()?);
    let length = parcel.metadata()?.len();
    if length > MAX_PARCEL {
        return Err(io::Error::other("it is larger than 16 MiB"));
    }
    let mut bytes = vec![0; length as usize];
    parcel.read_exact_at(&mut bytes, 0)?;
    postcard::from_bytes(&bytes).map_err(|_| io::Error::other("it is malformed"))
}
