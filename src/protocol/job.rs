//! A command, and all that it takes over from its caller.

use std::ffi::OsString;
use std::os::fd::{OwnedFd, RawFd};

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::paths::RealPath;
use crate::sys::{signal, terminal};

/// The descriptors that a command gets, each with its number.
pub type Descriptors = Vec<(RawFd, OwnedFd)>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    /// Empty for a sandbox that only waits for `exec`.
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub inheritance: Inheritance,
    pub terminal: Option<terminal::Spec>,
}

/// What a process passes to the programs that it starts, besides arguments and variables.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inheritance {
    pub blocked: signal::Set,
    pub ignored: signal::Set,
    pub umask: u32,
    pub niceness: Option<i32>,
    pub processors: Vec<usize>,
    /// The soft and the hard limit of each of `spawner::inheritance::RESOURCES`.
    pub limits: Vec<(Option<u64>, Option<u64>)>,
}

/// The blob that comes with `Order::Launch`. The policy's blob follows it, which init only hands on,
/// and then a descriptor for each of `attached`.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub plan: Plan,
    pub job: Job,
    /// For `ps`.
    pub profiles: Vec<String>,
    /// The sandbox ends when no `exec` or `cp` has run for this long.
    pub idle: Option<std::time::Duration>,
    pub attached: Vec<Attached>,
}

#[derive(Serialize, Deserialize)]
pub enum Attached {
    /// For the command. With a path, it is a file that the command is not to write.
    Descriptor(RawFd, Option<RealPath>),
    /// A connection to the run's own logger.
    Log,
    /// The socket on which the host calls.
    Listener,
    /// Where the inits of the tree ask for limits.
    Limiter,
    /// Where they pass on what is for the inbox.
    Inbox,
    /// For `Action::BindIdMapped`.
    Tree(RealPath),
}
