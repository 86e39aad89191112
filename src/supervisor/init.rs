//! Getting an init: forking our own, or being given one by our parent's.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};

use nix::sched::CloneFlags;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::parent;
use super::patience::Patience;
use crate::cgroup::Cgroup;
use crate::error::{Cannot, Kind, Result, error};
use crate::init::{self, Config, FIRST_NAMESPACES};
use crate::policy::plan::Host;
use crate::policy::{Held, Isolation};
use crate::protocol::blob;
use crate::protocol::call::{Call, Reply, Request};
use crate::protocol::channel::Channel;
use crate::protocol::messages::Order;
use crate::sys;

/// Dropping it ends the sandbox.
pub struct Init {
    /// None for a sub-agent's, and once it has been reaped.
    pub(super) pid: Option<Pid>,
    pub channel: Channel,
}

impl Init {
    /// An init for the usual run, which is fully isolated and has no cgroup. It makes its namespaces
    /// while we resolve the policy. A failure is left for the launch to meet again.
    pub fn early(host: &Host, own_network: bool) -> Option<Self> {
        let init = Self::fork(host, Isolation::Full, own_network, None).ok()?;
        let _ = init.pid.map(move_to_another_processor);
        Some(init)
    }

    pub(super) fn fork(
        host: &Host,
        isolation: Isolation,
        own_network: bool,
        cgroup: Option<&Cgroup>,
    ) -> Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        let config = Config {
            landlock_abi: host.landlock_abi,
            uid: host.uid,
            gid: host.gid,
            runner: std::process::id(),
            has_namespaces: isolation == Isolation::Full,
            command: crate::spawner::start,
            observer: crate::observer::main,
            network: crate::network::main,
        };
        let (kept, child) = ([theirs.as_raw_fd()], || init::main(config, theirs, own_network));
        let namespaces = if config.has_namespaces { FIRST_NAMESPACES } else { CloneFlags::empty() };
        let pid = match cgroup {
            Some(cgroup) => cgroup
                .open_main()
                .and_then(|main| sys::cgroup::fork_into(main.as_fd(), namespaces, &kept, child))
                .cannot("start the sandbox in its cgroup"),
            None => {
                sys::process::fork(namespaces, &kept, child).cannot_at(Kind::Namespaces, "create namespaces")
            }
        }?;
        tracing::debug!("started init");
        Ok(Self { pid: Some(pid), channel })
    }

    /// Waits for one of our parent's slots. Also returns what the parent holds by then.
    pub(super) fn of_sub_agent(request: Request) -> Result<(Self, Held)> {
        let call = Call::Start(request);
        let queue = || parent::call(&call);
        let mut parent = queue()?;
        loop {
            let (channel, held) =
                match parent.next(None)?.map(|(reply, fds)| (reply, <[_; 2]>::try_from(fds))) {
                    Some((Reply::Admitted, Ok([channel, held]))) => (Channel(channel), held),
                    Some((Reply::Queued, _)) => {
                        tracing::debug!("waiting for a slot");
                        continue;
                    }
                    Some((Reply::Failed(_, error), _)) => return Err(error),
                    _ => return Err(error!("this sandbox's init gave no answer")),
                };
            match channel.send(&Order::Ready, &[]) {
                // We were stopped for so long that the slot has gone to another.
                Err(cause) if cause.kind() == ErrorKind::BrokenPipe => parent = queue()?,
                sent => {
                    sent.cannot("reach the new init")?;
                    tracing::debug!("got a slot");
                    return Ok((
                        Self { pid: None, channel },
                        blob::unpack(&held).cannot("read this sandbox's policy")?,
                    ));
                }
            }
        }
    }

    /// Ends the sandbox, and waits for that if init is our child.
    pub(super) fn end(&mut self, patience: Patience) {
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both);
        let Some(pid) = self.pid.take() else { return };
        // With nothing left to guard, init waits for the logger to read.
        if rustix::process::pidfd_open(pid, PidfdFlags::empty()).is_ok_and(|ended| !patience.wait_for(&ended))
        {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
    }
}

/// The scheduler may queue a new process behind us although another processor is idle. Without this, a
/// launch took 1.13 to 1.17 times as long. The child stays free to run wherever we may.
fn move_to_another_processor(child: Pid) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let (mut others, mut any) = (CpuSet::new(), CpuSet::new());
    let ours = sched_getcpu();
    for processor in 0..CpuSet::MAX_CPU {
        any.set(processor);
        if processor != ours && allowed.is_set(processor) {
            others.set(processor);
        }
    }
    sched_setaffinity(Some(child), &others)?;
    // The kernel remembers what was asked for. Asking for all lets the child follow a cpuset that grows.
    sched_setaffinity(Some(child), &any)?;
    if sched_getaffinity(Some(child))? == allowed { Ok(()) } else { sched_setaffinity(Some(child), &allowed) }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.end(Patience::default());
    }
}
