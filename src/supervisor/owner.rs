//! `--owner`: ending a sandbox with a process of the caller's.

use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags};

use super::job_control::Front;
use crate::error::{Cannot, Result};
use crate::protocol::channel::Channel;
use crate::protocol::messages::{Event, Order};
use crate::sys::poll;

/// It becomes readable when that process has ended.
pub fn follow(pid: Pid) -> Result<OwnedFd> {
    rustix::process::pidfd_open(pid, PidfdFlags::empty()).cannot(format_args!("follow the owner {pid}"))
}

pub struct Owned<'a> {
    pub front: Box<dyn Front + 'a>,
    pub init: &'a Channel,
    /// Until it has ended.
    pub owner: Option<OwnedFd>,
}

impl Front for Owned<'_> {
    fn wait(&mut self, others: Vec<PollFd<'_>>) {
        let mut fds: Vec<_> = self.owner.iter().map(|owner| PollFd::new(owner, PollFlags::IN)).collect();
        others.into_iter().for_each(|other| fds.push(other));
        self.front.wait(fds);
        let has_ended =
            |owner: &mut OwnedFd| !poll::ready(owner, PollFlags::IN, Some(Instant::now())).is_empty();
        if self.owner.take_if(has_ended).is_some() {
            tracing::info!("its owner has ended");
            let _ = self.init.send(&Order::Stop, &[]);
        }
    }

    fn hear(&mut self, event: &Event, fds: Vec<OwnedFd>) -> Result<()> {
        self.front.hear(event, fds)
    }

    fn follow_stop(&mut self, other: Option<&Channel>) {
        self.front.follow_stop(other);
    }

    fn has_screen(&self) -> bool {
        self.front.has_screen()
    }
}
