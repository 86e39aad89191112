//! What can be asked of a running init, from inside its sandbox or from the host.

use std::ffi::{OsStr, OsString};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::log::{Applied, Denial};
use super::plan::Access;
use crate::error::Error;
use crate::paths::RealPath;
use crate::text::show;

/// The names of nested sandboxes, outermost first.
pub type Route = Vec<String>;

/// The one message that a caller sends. From inside, none comes with a descriptor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// From inside. The answer is [`Reply::Policy`].
    Policy,
    /// From inside: a place in the queue for a sub-agent.
    Start(Request),
    /// Each sandbox of the tree answers. The route is that of the one asked.
    Describe(Route),
    /// The route leads from the one asked to the one to stop. The connection closes when it has ended.
    Stop(Route),
    /// From the host, with a blob that describes the change, and a path's tree unless the first sandbox
    /// has that in its view. The route leads from the one asked to that first one. Each that takes it
    /// answers, and passes it on.
    Grant(Route, Subject),
    /// From inside, for the log: a sub-agent that its own supervisor has refused.
    Refused(Denial),
    /// The route leads from the one asked to the one to enter. The answer is [`Reply::Entered`].
    Exec(Route),
    /// From inside, for the log: the work of this sub-agent has been applied, or that was undone.
    Applied(Applied),
    /// The route leads from the one asked to the one whose [`Reply::Policy`] is wanted.
    PolicyOf(Route),
    /// For the inbox, which gets the connection too. Init does not read it.
    Inbox(Vec<u8>),
}

/// What a live grant is about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subject {
    Path(RealPath, Access),
    /// A rule, and whether it is allowed or denied.
    Host(String, bool),
}

/// Where a call has come from.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Side {
    Inside,
    /// The host, or for a sub-agent its parent's init.
    Above,
}

/// What init must know of a sub-agent before there is a plan.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub name: String,
    /// A network namespace is slow to make, so that starts while the caller plans.
    pub own_network: bool,
    /// `Order::Overlays` will come before its plan.
    pub has_overlay: bool,
    /// For `ps`, while it waits.
    pub description: Description,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// With the policy's blob.
    Policy,
    /// A sub-agent has to wait for a slot. For `Describe`, with a blob of the descriptions of those that wait.
    Queued,
    /// It has one. With a channel to its init, and the parent's policy as it is now.
    Admitted,
    /// With how many children it has, running or waiting, and for a caller above it a pidfd of its init.
    Sandbox(Description, usize),
    /// The sandbox has done as asked. For a grant, with its route below the top, and its access to a path.
    Done(Route, Option<Access>),
    Failed(Route, Error),
    /// With a channel to a monitor. See `exec`.
    Entered {
        has_terminals: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub route: Route,
    /// The runner's process id on the host. A sub-agent's runner has no id there that we know.
    pub pid: Option<u32>,
    pub profiles: Vec<String>,
    pub directory: RealPath,
    pub started: SystemTime,
    /// Cut short if it is long.
    pub command: Vec<String>,
}

impl Description {
    /// For a sandbox that starts now.
    pub fn new(profiles: &[String], directory: &RealPath, argv: &[OsString]) -> Self {
        let clip = |text: &OsStr| show(text).to_string().chars().take(120).collect();
        let profiles = profiles.iter().take(8).map(|name| clip(name.as_ref())).collect();
        let command = argv.iter().take(24).map(|word| clip(word)).collect();
        let (directory, started) = (directory.clone(), SystemTime::now());
        Self { route: Route::new(), pid: None, profiles, directory, started, command }
    }
}

pub fn is_run_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    name.len() <= 64 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_plain)
}
