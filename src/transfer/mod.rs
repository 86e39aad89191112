//! The two sides of `cp`. The client walks the source and builds the target, each through a [`Cursor`]:
//! its own for its side, and for the sandbox's side one that a monitor holds, confined as the command is.
//! File contents pass by descriptor, and only from inside to outside.

mod cursor;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::cursor::Cursor;
use crate::error::{Error, Result, reason};
use crate::protocol::channel::Channel;
use crate::protocol::messages::Ending;

/// Each name is that of one entry in the directory where the cursor stands.
#[derive(Serialize, Deserialize)]
pub enum Operation {
    /// Goes to this directory, or to the one that holds this file. The answer has the file's name.
    Locate(OsString),
    Inspect(OsString),
    /// With a mode, the directory is made if it is missing.
    Enter(OsString, Option<u32>),
    Leave,
    /// The answer comes with the names, as a blob.
    List,
    /// The answer comes with the file, open for reading.
    Open(OsString),
    /// The answer comes with a new file that has no name until [`Self::Commit`].
    Create(u32),
    Commit(OsString),
    Link(OsString, OsString),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Located(Option<OsString>),
    Absent,
    File {
        mode: u32,
    },
    /// With its device and inode.
    Directory {
        mode: u32,
        identity: (u64, u64),
    },
    Link(OsString),
    /// A socket, a pipe or a device.
    Special,
}

/// The reason alone, with its number.
pub fn failure(cause: std::io::Error) -> Error {
    let errno =
        cause.raw_os_error().or((cause.kind() == std::io::ErrorKind::NotFound).then_some(libc::ENOENT));
    Error::new(reason(cause)).with_errno(errno)
}

/// Answers each [`Operation`] with a `Result<Answer>`, until the client hangs up.
pub fn serve(client: &Channel, working_dir: &Path, umask: u32) -> Result<Ending> {
    let mut cursor = Cursor::new(working_dir, umask);
    while let Some((operation, _)) = client.wait(None) {
        let (answer, fd) = cursor
            .carry_out(operation)
            .map_or_else(|error| (Err(error), None), |(answer, fd)| (Ok(answer), fd));
        if client.send_waiting(&answer, fd.as_ref().map(AsFd::as_fd).as_slice()).is_err() {
            break;
        }
    }
    Ok(Ending::Exited(0))
}
