//! The two sides of `cp`. The client walks the source and builds the target, each through a [`Cursor`]:
//! its own for its side, and for the sandbox's side one that a monitor holds, confined as the command is.
//! File contents pass by descriptor, and only from inside to outside.

mod cursor;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use serde::{Deserialize, Serialize};

pub use self::cursor::Cursor;
use crate::error::{Cannot, Error, Result, error, reason};
use crate::paths::inside::INSIDE_BIN;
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

/// As [`serve`], in a program that is started afresh. The broker of an inner sandbox has to read the paths
/// of each rename, and cannot look into a process that was only forked from init.
pub fn serve_in_new_program(client: &Channel, working_dir: &Path, umask: u32) -> Result<Ending> {
    let mut copier = Command::new(Path::new(INSIDE_BIN).join("sandbox-run"));
    copier.arg("copier").arg(umask.to_string()).arg(working_dir).env_clear();
    copier.stdin(client.try_clone()?.0).stdout(Stdio::null()).stderr(Stdio::null());
    let status = copier.status().cannot("start the copier")?;
    status.success().then_some(Ending::Exited(0)).ok_or_else(|| error!("the copier ended with {status}"))
}

/// That program. Its standard input is the client's channel.
pub fn become_copier(working_dir: &Path, umask: u32) -> Result<u8> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("become untraceable")?;
    let client = std::io::stdin().as_fd().try_clone_to_owned().cannot("reach the client")?;
    serve(&Channel(client), working_dir, umask).map(|_| 0)
}
