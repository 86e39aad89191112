//! What a supervisor and its init say to each other.

use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::call::Subject;
use crate::error::{Error, Result};
use crate::paths::RealPath;
use crate::sys::signal;

/// Between asking a tree to end and ending it.
pub const GRACE: Duration = Duration::from_secs(2);

/// From a supervisor to its init. After `Launch`, none comes with a descriptor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Before `Launch`, a sub-agent's supervisor takes the slot that it was offered. After it, the
    /// command may start.
    Ready,
    /// See `job::Launch`.
    Launch,
    Signal(i32, Target),
    /// The blobs that came with `Event::PlanGrant` are filled. False: the sandbox does not inherit.
    GrantPlanned(Result<bool>),
    /// A sub-agent's, before its plan: each path with its upper and its work directory.
    Overlays(Vec<[RealPath; 3]>),
    Stop,
    /// As `Call::Inbox` from inside, with nobody to answer.
    Inbox(Vec<u8>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Target {
    Command,
    /// The command's process group.
    Job,
    /// The terminal's foreground group, which differs from the job in an interactive shell.
    Foreground,
}

impl Target {
    pub fn send(self, number: i32, command: Pid, terminal: Option<&std::os::fd::OwnedFd>) {
        let group = match self {
            Self::Command => None,
            Self::Job => rustix::process::getpgid(Some(command)).ok(),
            Self::Foreground => terminal.and_then(|fd| rustix::termios::tcgetpgrp(fd).ok()).or(Some(command)),
        };
        // Group 1 is init's, and to `kill` it would mean everyone.
        let group = group.filter(|group| !group.is_init()).map(|group| -group.as_raw_pid());
        let _ = signal::send(group.unwrap_or(command.as_raw_pid()), number);
    }
}

/// From an init to its supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Carries the proxy's listeners inside, and last a channel on which it can ask for sockets.
    Listening,
    /// Carries a connection to each logger above a sub-agent.
    Logging,
    /// Carries a sub-agent's connection to the limiter.
    Limited,
    /// Carries a channel to the observer.
    Observing,
    /// Carries both ends of the command's terminal, if it has one. With how long the mounts took.
    Started(Duration),
    Stopped(i32),
    Continued,
    /// The tree has been asked to end, and has been continued for that.
    Stopping,
    /// Carries three blobs to fill: the `GrantPlan`, the new policy, and the description for sub-agents.
    /// Then the blob that describes the live grant, and at the top level its tree.
    PlanGrant(Subject),
    /// Whether the last plan for a live grant has been carried out.
    Granted(bool),
    /// A guarded path that did not exist does now.
    Appeared(RealPath),
    /// A guarded path was replaced from outside, and is guarded again.
    Regained(RealPath),
    /// A link has taken the place of a directory on the way to a guarded path.
    Diverted(RealPath),
    /// This many events could not be sent.
    Dropped(u64),
    /// Just before the end.
    Used(Usage),
    /// No process is left. An error means that the command never started.
    Ended(Result<Ending>),
    /// Why init looks at the guards only from time to time. It says so once.
    Polling(Error),
    /// The command may be running from now on. `Started` comes only after it is, and init may die in between.
    Starting,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_time: Duration,
    /// That of the largest process.
    pub peak_memory_bytes: u64,
}

impl Usage {
    /// Of the children that this process has reaped, and of theirs.
    pub fn of_children() -> Self {
        getrusage(UsageWho::RUSAGE_CHILDREN).map_or(Self::default(), |used| Self {
            cpu_time: Duration::from_micros((used.user_time() + used.system_time()).num_microseconds() as u64),
            peak_memory_bytes: used.max_rss() as u64 * 1024,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Signalled(i32),
    TimedOut,
    OutOfMemory,
    /// With the error number.
    CannotExec(i32),
    /// The sandbox could not go on, and the command was killed.
    Broken(Error),
    /// The supervisor or the parent is gone, and the command was killed.
    Abandoned,
}

impl Ending {
    pub fn of(status: rustix::process::WaitStatus) -> Self {
        let exited = || Self::Exited(status.exit_status().unwrap_or_default() as u8);
        status.terminating_signal().map_or_else(exited, Self::Signalled)
    }
}
