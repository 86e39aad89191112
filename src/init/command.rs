//! Starting a process that has given up all of init's rights. It forks the spawner, so that every later
//! command shares its Landlock domain, and then becomes the first command.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use caps::Capability::{self, CAP_DAC_READ_SEARCH, CAP_SETFCAP, CAP_SYS_CHROOT, CAP_SYS_PTRACE};
use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::service::Sandbox;
use crate::confine::capabilities;
use crate::error::{Cannot, Result};
use crate::protocol::channel::Channel;
use crate::protocol::job::{Descriptors, Launch};
use crate::protocol::log::Logs;
use crate::protocol::messages::{Ending, Event};
use crate::sys::process::{self, BeforeExec};

/// What the confined process gets.
pub struct Confined<'a> {
    pub config: &'a super::Config,
    pub bounds: &'a super::Bounds,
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
        let Self { config, bounds, launch, policy, .. } = self;
        // It stays out of Landlock, which would keep it from reading the paths in the command's memory.
        let proc = self.children.proc.as_ref().filter(|_| bounds.brokered.is_some() && config.uid == 0);
        let kept: Vec<_> = proc.into_iter().chain([policy]).map(AsRawFd::as_raw_fd).collect();
        let rights = [CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH, CAP_SYS_CHROOT, CAP_SETFCAP];
        let observer = |_| fork_with(&rights, &kept, |ours| (config.observer)(ours, policy, bounds, proc));
        let observer =
            bounds.brokered.as_ref().or(launch.plan.observed.as_ref()).map(observer).transpose()?;
        let (proxy, terminal) = (self.proxy.as_ref(), self.terminal.as_ref());
        let observer = observer.as_ref().map(|(_, channel)| channel);
        let start = Confined { config, bounds, launch, logs, calls, proxy, observer, descriptors, terminal };
        let child = |process: BeforeExec| {
            capabilities::keep_only(&[])?;
            bounds.brokered.is_none().then(|| self.ruleset.enforce()).transpose()?;
            (config.command)(&process, &start)
        };
        let spawned = process::spawn(child).cannot("start the command")?;
        observer.map(|it| super::setup::tell(supervisor, &Event::Observing, &[it])).transpose()?;
        spawned.map_or_else(|failure| failure.map(Err), |pid| Ok(Ok(pid)))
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
