//! An init's sub-agents: the queue for a slot, and the processes that hold one.
//!
//! Init never reads a plan of theirs. It forks, and the new init reads it, so that none can cost the
//! parent memory or time.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Pid;

use super::bounds::Bounds;
use super::listeners::descriptor_share;
use super::{Config, NAMESPACES, Parent, overlays};
use crate::error::{Cannot, Kind, Result, error};
use crate::mounts::calls::new_proc;
use crate::protocol::blob;
use crate::protocol::call::{Call, Description, Reply, Request, Route, is_run_name};
use crate::protocol::channel::Channel;
use crate::protocol::log::Logs;
use crate::protocol::messages::{Event, Order};
use crate::protocol::plan::Access;
use crate::sys;

/// How long a slot is held for a caller, who may have been stopped while it waited. It can call again.
const OFFER: Duration = Duration::from_secs(1);

/// A new init, our channel to it, and its supervisor's.
type Forked = (Pid, Channel, Channel);

pub struct Children {
    waiting: VecDeque<(Request, Channel)>,
    /// Each one's name, its init, and our channel to that.
    running: Vec<(String, Pid, Channel)>,
    /// See [`Parent::proc`].
    pub proc: Option<OwnedFd>,
    limiter: Option<Channel>,
    pub inbox: Option<Channel>,
}

impl Children {
    pub fn new(proc: Option<OwnedFd>, limiter: Option<Channel>, inbox: Option<Channel>) -> Self {
        Self { waiting: VecDeque::new(), running: Vec::new(), proc, limiter, inbox }
    }

    /// Wakes us when a caller gives up.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.waiting.iter().map(|(_, caller)| PollFd::new(caller, PollFlags::empty()))
    }

    pub fn enqueue(&mut self, request: Request, caller: Channel, bounds: &Bounds) {
        let (room, depth, max_depth) = (descriptor_share(4096), bounds.route.len() as u32, bounds.max_depth);
        let refusal = if !is_run_name(&request.name) {
            error!("the request for a sub-agent is malformed")
        } else if depth >= max_depth {
            error!("cannot start a sub-agent at depth {}: max_depth is {max_depth}", depth + 1)
        } else if self.waiting.len() >= room {
            error!("{room} sub-agents are waiting for a slot already").remedy("start fewer at once")
        } else {
            if self.count() >= bounds.max_concurrent as usize {
                let _ = caller.send(&Reply::Queued, &[]);
            }
            return self.waiting.push_back((request, caller));
        };
        let _ = caller.send(&Reply::Failed(Route::new(), refusal), &[]);
    }

    pub fn count(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    pub fn is_running(&self, pid: Pid) -> bool {
        self.running.iter().any(|(_, child, _)| *child == pid)
    }

    pub fn ended(&mut self, pid: Pid) {
        self.running.retain(|(_, child, _)| *child != pid);
    }

    pub fn can_admit(&self, bounds: &Bounds) -> bool {
        !self.waiting.is_empty() && self.running.len() < bounds.max_concurrent as usize
    }

    /// Gives each free slot to the caller who has waited longest.
    pub fn admit(&mut self, config: &Config, bounds: &Bounds, policy: &OwnedFd, logs: &Logs) {
        let mut fds: Vec<_> = self.interests().collect();
        sys::poll::wait(&mut fds, Some(Instant::now()));
        let mut is_there = fds.iter().map(|fd| fd.revents().is_empty()).collect::<Vec<_>>().into_iter();
        self.waiting.retain(|_| is_there.next() == Some(true));
        while self.can_admit(bounds)
            && let Some((request, caller)) = self.waiting.pop_front()
        {
            match self.fork(&request, config, bounds, logs) {
                Ok((pid, init, supervisor)) => {
                    let _ = caller.send(&Reply::Admitted, &[supervisor.as_fd(), policy.as_fd()]);
                    self.running.push((request.name, pid, init));
                }
                Err(error) => drop(caller.send(&Reply::Failed(Route::new(), error), &[])),
            }
        }
        // Or we would keep the memory of the longest queue for as long as the sandbox lasts.
        let was_long = self.waiting.is_empty() && std::mem::take(&mut self.waiting).capacity() > 16;
        was_long.then(sys::process::trim_heap);
    }

    fn fork(&mut self, request: &Request, config: &Config, bounds: &Bounds, logs: &Logs) -> Result<Forked> {
        let proc = match &self.proc {
            Some(proc) => proc,
            None => self.proc.insert(new_proc(Access::Write).cannot("mount a /proc for sub-agents")?),
        };
        let ((ours, init), (theirs, supervisor)) = (Channel::pair()?, Channel::pair()?);
        let (limiter, inbox) = (self.limiter.as_ref(), self.inbox.as_ref());
        let parent = Parent { init: &init, name: &request.name, proc, limiter, inbox, bounds, logs };
        let kept = [&init, &supervisor].into_iter().chain(logs.channels()).chain(limiter).chain(inbox);
        let kept: Vec<_> = kept.map(AsRawFd::as_raw_fd).chain([proc.as_raw_fd()]).collect();
        // `supervisor` is never closed but by exiting, which waits for no descriptor that is queued in it.
        let child = || {
            let Some((Order::Ready, _)) = supervisor.wait(Some(Instant::now() + OFFER)) else { return 0 };
            let become_init = |own| super::run(*config, own, request.own_network, Some(parent));
            let run = || supervisor.try_clone().map_or(1, become_init);
            if !request.has_overlay {
                return run();
            }
            let failure = overlays::run_over(&supervisor, &kept, run).err();
            failure.map_or(0, |error| supervisor.send(&Event::Ended(Err(error)), &[]).is_ok().into())
        };
        let namespaces = if request.has_overlay { CloneFlags::CLONE_NEWNS } else { NAMESPACES };
        let pid =
            sys::process::fork(namespaces, &kept, child).cannot_at(Kind::Namespaces, "create namespaces")?;
        Ok((pid, ours, theirs))
    }

    pub fn dismiss(&mut self, route: &Route) {
        let refusal = Reply::Failed(Route::new(), error!("it was stopped while it waited for a slot"));
        self.waiting
            .retain(|(request, caller)| *route != [&*request.name] || caller.send(&refusal, &[]).is_err());
    }

    /// Those that run answer for themselves.
    pub fn describe(&self, route: &Route, caller: &Channel) {
        let to = |name: &str| [&route[..], &[name.to_owned()]].concat();
        let _ = self.pass_on(caller, |name| Ok(Some((Call::Describe(to(name)), Vec::new()))));
        let row = |it: &Request| Description { route: to(&it.name), pid: None, ..it.description.clone() };
        let waiting: Vec<_> = self.waiting.iter().map(|(request, _)| row(request)).collect();
        // In one message, because the connection has room for only a few hundred.
        if !waiting.is_empty() {
            let _ = blob::pack(&waiting).and_then(|all| caller.send(&Reply::Queued, &[all.as_fd()]));
        }
    }

    /// Hands the caller's connection to the child that `route` starts with.
    pub fn pass_down(&self, route: &Route, call: impl Fn(Route) -> Call, caller: &Channel, fds: &[OwnedFd]) {
        let lent = || fds.iter().filter_map(|fd| fd.try_clone().ok()).collect();
        let _ =
            self.pass_on(caller, |name| Ok((name == route[0]).then(|| (call(route[1..].to_vec()), lent()))));
    }

    /// Hands the caller's connection to each child for whose name `call` makes one, with its descriptors.
    pub fn pass_on(
        &self,
        caller: &Channel,
        call: impl Fn(&str) -> io::Result<Option<(Call, Vec<OwnedFd>)>>,
    ) -> io::Result<()> {
        let pass = |(name, _, child): &(String, Pid, Channel)| {
            let Some((call, fds)) = call(name)? else { return Ok(()) };
            let fds: Vec<_> = [caller.as_fd()].into_iter().chain(fds.iter().map(AsFd::as_fd)).collect();
            match child.send(&call, &fds) {
                // It has just ended.
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => Ok(()),
                sent => sent,
            }
        };
        self.running.iter().map(pass).fold(Ok(()), io::Result::and)
    }
}
