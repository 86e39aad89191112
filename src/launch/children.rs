//! An init's sub-agents: the queue for a slot, and the processes that hold one.
//!
//! Init never reads a request. It forks, and the new init reads it, so that no request can cost the
//! parent memory or time.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use super::call::{Call, Request};
use super::channel::{self, Channel, Event, Incoming};
use super::init::{self, Above, Launch};
use super::{NAMESPACES, diagnose, door, view, wait_for};
use crate::error::{Cannot, Result, error};
use crate::plan::{Host, Plan};
use crate::policy::path::{PathMap, RealPath};
use crate::policy::places::INSIDE_STATE;
use crate::policy::{Gap, Policy, narrow};
use crate::store::is_run_name;
use crate::sys;

/// The descriptors that init needs besides those of its children.
const RESERVE: u64 = 512;
const MAX_WAITING: u64 = 4096;

/// What a child takes from its parent.
pub struct Ancestry<'a> {
    pub policy: &'a Policy,
    pub host: &'a Host,
    pub gaps: &'a [Gap],
}

#[derive(Default)]
pub struct Children {
    waiting: VecDeque<Channel>,
    /// Each one's init, and our channel to it.
    running: Vec<(Pid, Channel)>,
    /// A writable `/proc`, for the id maps of all below us. Root's own is read-only.
    proc: Option<OwnedFd>,
}

impl Children {
    pub fn new(proc: Option<OwnedFd>) -> Self {
        Self { proc, ..Self::default() }
    }

    /// The callers who wait, so that we hear of one who gives up.
    pub fn waiting(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.waiting.iter().map(AsFd::as_fd)
    }

    pub fn enqueue(&mut self, caller: Channel, slots: u32) {
        let limit = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
        let room = limit.map_or(MAX_WAITING, |limit| limit.saturating_sub(RESERVE).clamp(64, MAX_WAITING));
        if self.waiting.len() as u64 >= room {
            return refuse(
                caller,
                error!("{room} sub-agents are waiting for a slot already").remedy("start fewer at once"),
            );
        }
        if self.running.len() + self.waiting.len() >= slots as usize {
            let _ = caller.send(&Event::Queued, &[]);
        }
        self.waiting.push_back(caller);
    }

    pub fn is_running(&self, pid: Pid) -> bool {
        self.running.iter().any(|(child, _)| *child == pid)
    }

    pub fn ended(&mut self, pid: Pid) {
        self.running.retain(|(child, _)| *child != pid);
    }

    /// Gives each free slot to the caller who has waited longest.
    pub fn admit(&mut self, ancestry: &Ancestry<'_>) {
        let mut fds: Vec<_> =
            self.waiting.iter().map(|caller| PollFd::new(caller, PollFlags::empty())).collect();
        if !fds.is_empty() {
            wait_for(&mut fds, Some(Default::default()));
        }
        let gone: Vec<_> = (0..fds.len()).filter(|&index| !fds[index].revents().is_empty()).collect();
        gone.into_iter().rev().filter_map(|index| self.waiting.remove(index)).for_each(door::dismiss);

        while self.running.len() < ancestry.policy.max_concurrent.value as usize
            && let Some(caller) = self.waiting.pop_front()
        {
            match self.fork(&caller, ancestry) {
                Ok((pid, child)) => {
                    // The child waits for this, so that it and not we are the last to close the connection.
                    drop(caller);
                    let _ = child.send(&Call::Start, &[]);
                    self.running.push((pid, child));
                }
                Err(error) => refuse(caller, error),
            }
        }
    }

    fn fork(&mut self, caller: &Channel, ancestry: &Ancestry<'_>) -> Result<(Pid, Channel)> {
        let proc = match &self.proc {
            Some(proc) => proc,
            None => self.proc.insert(view::writable_proc().cannot("mount a /proc for sub-agents")?),
        };
        let (ours, theirs) = Channel::pair()?;
        let kept = [caller.as_fd(), theirs.as_fd(), proc.as_fd()].map(|fd| fd.as_raw_fd());
        let child = || {
            wait_for(&mut [PollFd::new(&theirs, PollFlags::IN)], None);
            theirs.receive::<Call>();
            let _ = caller.send(&Event::Admitted, &[]);
            become_init(caller, theirs, proc, ancestry).unwrap_or_else(|error| {
                let _ = caller.send(&Event::Failed(error), &[]);
                1
            })
        };
        Ok((sys::process::fork(NAMESPACES, &kept, child).map_err(diagnose::namespaces)?, ours))
    }

    /// Sends each running child the same call. `fds` makes what goes with it.
    pub fn pass_on(
        &self,
        call: &Call,
        caller: &Channel,
        fds: impl Fn() -> io::Result<Vec<OwnedFd>>,
    ) -> io::Result<()> {
        let pass = |child: &Channel| {
            let fds = fds()?;
            match child.send(
                call,
                &[caller.as_fd()].into_iter().chain(fds.iter().map(AsFd::as_fd)).collect::<Vec<_>>(),
            ) {
                Err(cause)
                    if cause.kind() == io::ErrorKind::BrokenPipe
                        || cause.kind() == io::ErrorKind::ConnectionReset =>
                {
                    Ok(())
                }
                sent => sent,
            }
        };
        self.running.iter().map(|(_, child)| pass(child)).fold(Ok(()), io::Result::and)
    }
}

fn refuse(caller: Channel, error: crate::error::Error) {
    let _ = caller.send(&Event::Failed(error), &[]);
    door::dismiss(caller);
}

/// In the new namespaces: reads the request, trusts none of it, and becomes the child's init.
fn become_init(caller: &Channel, parent: Channel, proc: &OwnedFd, ancestry: &Ancestry<'_>) -> Result<u8> {
    init::keep_ids(proc, ancestry.host)?;
    let Incoming::Message(Call::Start, mut fds) = caller.receive() else {
        return Err(error!("the request for a sub-agent is malformed"));
    };
    let parcel = (!fds.is_empty())
        .then(|| fds.remove(0))
        .ok_or_else(|| error!("the request for a sub-agent is empty"))?;
    let Request { policy, job, numbers } =
        channel::unpack(&parcel).cannot("read the request for a sub-agent")?;
    drop(parcel);
    if numbers.len() != fds.len() || !is_run_name(&job.name) {
        return Err(error!("the request for a sub-agent is malformed"));
    }
    let policy = narrow::child_of(ancestry.policy, policy)?;
    let host = ancestry.host.inside();
    let plan = {
        let root = view::open_root().cannot("open /")?;
        let run_dir = RealPath::new(Path::new(INSIDE_STATE).join("runs").join(&job.name));
        Plan::new(&policy, &host, &run_dir, &|path| view::inspect(&root, path))?
    };
    let above = Above::Parent { init: parent, proc: proc.try_clone().cannot("keep /proc")? };
    let descriptors = numbers.into_iter().zip(fds).collect();
    let launch = Launch {
        policy,
        host: &host,
        gaps: ancestry.gaps,
        plan: &plan,
        job: &job,
        descriptors,
        disowned: PathMap::new(),
        above,
    };
    Ok(init::main(caller, launch))
}
