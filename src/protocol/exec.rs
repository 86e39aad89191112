//! What a client says to the monitor that `Call::Exec` has given it.
//!
//! For a command it then sends each `Order::Signal`, and gets each `Event`, as a supervisor does with its
//! init. After `Event::Ended` it sends `Order::Stop`, with the streams that others may still write to.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sys::{signal, terminal};

/// How many commands and copies a sandbox serves at once.
pub const MAX_AT_ONCE: usize = 256;

/// The first message carries this as a blob, and then a descriptor for each of [`Exec::numbers`].
#[derive(Serialize, Deserialize)]
pub enum Visit {
    Command(Exec),
    /// A copy to or from this path. Each `files::Operation` follows.
    Copy {
        path: OsString,
        is_inward: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Exec {
    pub argv: Vec<OsString>,
    /// On top of the sandbox's variables.
    pub env: Vec<(OsString, OsString)>,
    /// If it is relative, it starts at the sandbox's working directory.
    pub directory: OsString,
    pub timeout: Option<Duration>,
    pub blocked: signal::Set,
    pub ignored: signal::Set,
    pub terminal: Option<terminal::Spec>,
    pub numbers: Vec<RawFd>,
}
