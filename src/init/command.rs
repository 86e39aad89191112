//! Starting a process that has given up all of init's rights. It forks the spawner, so that every later
//! command shares its Landlock domain, and then becomes the first command.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use caps::Capability::{self, CAP_DAC_READ_SEARCH, CAP_SYS_PTRACE};
use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::service::Sandbox;
use crate::confine::{capabilities, seccomp};
use crate::error::{Cannot, Result};
use crate::protocol::channel::Channel;
use crate::protocol::job::{Descriptors, Launch};
use crate::protocol::log::Logs;
use crate::protocol::messages::{Ending, Event};
use crate::sys::process::{self, BeforeExec};

/// What the confined process gets.
pub struct Confined<'a> {
    pub launch: &'a Launch,
    pub logs: &'a Logs,
    /// For the spawner. Each message carries a caller's connection, and one back says that it is idle.
    pub calls: &'a Channel,
    /// Where the proxy asks for sockets.
    pub proxy: Option<&'a Channel>,
    /// Waits for the descriptor on which calls are announced.
    pub observer: Option<&'a Channel>,
    /// None if only a new spawner is wanted.
    pub descriptors: Option<&'a Descriptors>,
    pub terminal: Option<&'a OwnedFd>,
}

impl Sandbox {
    /// Returns when the command has been exec'd, or with how the process has ended without that.
    pub fn spawn(
        &self,
        supervisor: &Channel,
        logs: &Logs,
        calls: &Channel,
        descriptors: Option<&Descriptors>,
    ) -> Result<Result<Pid, Ending>> {
        // It stays out of Landlock, which would keep it from reading the paths in the command's memory.
        let observe = |ours: &Channel| (self.config.observer)(ours, &self.policy);
        let observer =
            || fork_with(&[CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH], &[self.policy.as_raw_fd()], observe);
        let observer = self.launch.plan.observed.as_ref().map(|_| observer()).transpose()?.map(|it| it.1);
        let (launch, proxy, terminal) = (&self.launch, self.proxy.as_ref(), self.terminal.as_ref());
        let start =
            Confined { launch, logs, calls, proxy, observer: observer.as_ref(), descriptors, terminal };
        let child =
            |process: BeforeExec| self.confine().and_then(|()| (self.config.command)(&process, &start));
        let spawned = process::spawn(child).cannot("start the command")?;
        observer
            .iter()
            .try_for_each(|observer| super::setup::tell(supervisor, &Event::Observing, &[observer]))?;
        spawned.map_or_else(|failure| failure.map(Err), |pid| Ok(Ok(pid)))
    }

    fn confine(&self) -> Result<()> {
        capabilities::keep_only(&[])?;
        self.ruleset.enforce()?;
        // The outermost first, and all after Landlock: a filter can make a later call only seem to succeed.
        self.bounds.filters.iter().try_for_each(seccomp::install)
    }
}

/// Runs `work` in a process that has only these `capabilities`, the descriptors in `kept`, and a channel to us.
pub fn fork_with(
    capabilities: &[Capability],
    kept: &[RawFd],
    work: impl FnOnce(&Channel) -> Option<()>,
) -> Result<(Pid, Channel)> {
    let (ours, theirs) = Channel::pair()?;
    let child = || u8::from(capabilities::keep_only(capabilities).is_err() || work(&theirs).is_none());
    let forked = process::fork(CloneFlags::empty(), &[&[theirs.as_raw_fd()], kept].concat(), child);
    forked.cannot("start a process in the sandbox").map(|pid| (pid, ours))
}
