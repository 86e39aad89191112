//! PID 1 of the sandbox. When it ends, for whatever reason, the kernel ends everything else.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, OFlags};
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions};

use super::channel::{Channel, Event, Incoming, Order, Target};
use super::command::Command;
use super::ruleset::Ruleset;
use super::terminal::Pty;
use super::view::{self, View};
use super::watch::Watch;
use super::{Descriptors, Job, diagnose, wait_for};
use crate::error::{Cannot, Result};
use crate::plan::{Host, Plan};
use crate::policy::Policy;
use crate::policy::path::PathMap;
use crate::sys::{self, signal};

/// Between asking the tree to end and ending it.
const GRACE: Duration = Duration::from_secs(2);

pub struct Launch<'a> {
    pub policy: &'a Policy,
    pub host: &'a Host,
    pub plan: &'a Plan,
    pub job: &'a Job,
    pub descriptors: Descriptors,
    pub disowned: PathMap<OwnedFd>,
}

pub fn main(supervisor: Channel, launch: Launch<'_>) -> u8 {
    let last_word = Init::start(&supervisor, launch).map_or_else(Some, Init::serve);
    // Gone before we say so: the supervisor is about to look at what they left behind.
    let _ = signal::send(-1, libc::SIGKILL);
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    if let Some(event) = last_word {
        let _ = supervisor.send(&event, &[]);
    }
    0
}

struct Init<'a> {
    supervisor: &'a Channel,
    signals: signal::Queue,
    view: View,
    watch: Watch,
    command: Pid,
    terminal: Option<OwnedFd>,
    deadline: Option<Instant>,
    /// The tree has been asked to end, and `deadline` is the end of its grace.
    ending: bool,
}

impl From<crate::error::Error> for Event {
    fn from(error: crate::error::Error) -> Self {
        Self::Failed(error)
    }
}

impl<'a> Init<'a> {
    fn start(supervisor: &'a Channel, launch: Launch<'_>) -> Result<Self, Event> {
        let Launch { policy, host, plan, job, mut descriptors, disowned } = launch;
        // If the supervisor died before this line, its closed channel tells us later.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .cannot("follow the supervisor")?;
        signal::block_only(signal::Set::ALL);
        let signals = signal::Queue::new(signal::Set::ALL).cannot("receive signals")?;
        keep_ids(host).map_err(diagnose::id_maps)?;
        // We have capabilities and a copy of the caller's memory, so nothing may trace or read us.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("become untraceable")?;
        sys::environment::wipe();
        let _ = rustix::thread::set_name(c"sandbox-init");
        // In the caller's session the command could reach its terminal and its process group.
        rustix::process::setsid().cannot("start a session")?;
        if plan.own_network {
            nix::sched::unshare(CloneFlags::CLONE_NEWNET)
                .map_err(|errno| diagnose::namespaces(errno.into()))?;
            sys::kernel::raise_loopback().cannot("bring up the loopback interface")?;
        }

        let mut ruleset = Ruleset::new(plan.landlock_abi)?;
        let view = View::enter(&plan.steps, disowned, &mut ruleset)?;
        for (_, fd) in &mut descriptors {
            own_device(fd).cannot("reopen a device")?;
            ruleset.allow_reopening(fd.as_fd());
        }
        let pty = job
            .terminal
            .as_ref()
            .map(|spec| Pty::open(spec, &mut descriptors))
            .transpose()
            .cannot("open a terminal")?;

        let command = Command {
            job,
            working_dir: &policy.working_dir.value,
            descriptors: &descriptors,
            terminal: pty.as_ref().map(|pty| &pty.follower),
            ruleset: &ruleset,
            filter: plan.filter,
        }
        .spawn()?;
        let ends: Vec<_> = pty.iter().flat_map(|pty| [pty.leader.as_fd(), pty.follower.as_fd()]).collect();
        supervisor.send(&Event::Started, &ends).cannot("reach the supervisor")?;
        Ok(Self {
            supervisor,
            signals,
            view,
            watch: Watch::new(plan),
            command,
            terminal: pty.map(|pty| pty.follower),
            deadline: policy.timeout.as_ref().and_then(|timeout| Instant::now().checked_add(timeout.value)),
            ending: false,
        })
    }

    /// Returns the last event, unless the supervisor is gone.
    fn serve(mut self) -> Option<Event> {
        loop {
            let sources =
                [self.signals.as_fd(), self.supervisor.as_fd()].into_iter().chain(self.watch.source());
            let mut fds: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let wake = self.deadline.into_iter().chain(self.watch.due()).min();
            wait_for(&mut fds, wake.map(|wake| wake.saturating_duration_since(Instant::now())));

            // One at a time, so that a flood of any kind cannot starve the others.
            self.signals.take();
            if let Some(status) = self.reap() {
                return Some(Event::Exited(status));
            }
            match self.supervisor.receive() {
                Incoming::Message(Order::Signal(number, target), _) => self.signal(number, target),
                Incoming::Nothing => {}
                Incoming::Closed => return None,
            }
            match self.watch.attend(&self.view) {
                Ok(events) => events.iter().for_each(|event| self.tell(event)),
                Err(error) => return Some(Event::Lost(error)),
            }
            if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                self.end_tree();
            }
        }
    }

    fn tell(&self, event: &Event) {
        let _ = self.supervisor.send(event, &[]);
    }

    /// Collects every process that has ended. Returns the command's status if it is among them.
    fn reap(&mut self) -> Option<i32> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Ok(Some((pid, status))) = rustix::process::wait(options) {
            if pid != self.command {
                continue;
            }
            match status.stopping_signal() {
                Some(number) => self.tell(&Event::Stopped(number)),
                None if status.continued() => self.tell(&Event::Continued),
                None => return Some(status.as_raw()),
            }
        }
        None
    }

    fn signal(&self, number: i32, target: Target) {
        let foreground = || rustix::termios::tcgetpgrp(self.terminal.as_ref()?).ok();
        let group = match target {
            Target::Command => None,
            Target::Job => rustix::process::getpgid(Some(self.command)).ok(),
            Target::Foreground => foreground().or(Some(self.command)),
        };
        // Group 1 is our own, and to `kill` it would mean everyone.
        let group = group.filter(|group| !group.is_init()).map(|group| -group.as_raw_nonzero().get());
        let _ = signal::send(group.unwrap_or(self.command.as_raw_nonzero().get()), number);
    }

    /// Politely the first time, and firmly the second.
    fn end_tree(&mut self) {
        if self.ending {
            self.deadline = None;
            let _ = signal::send(-1, libc::SIGKILL);
            return;
        }
        self.tell(&Event::TimedOut);
        (self.ending, self.deadline) = (true, Some(Instant::now() + GRACE));
        let _ = signal::send(-1, libc::SIGTERM);
        let _ = signal::send(-1, libc::SIGCONT);
    }
}

/// Maps the caller's user and group to themselves, and no others.
fn keep_ids(host: &Host) -> io::Result<()> {
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", host.uid))?;
    std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", host.gid))
}

/// Swaps the host's `/dev/null` and its kin for the view's, whose mode root cannot change.
fn own_device(fd: &mut OwnedFd) -> io::Result<()> {
    let stat = rustix::fs::fstat(&fd)?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::CharacterDevice
        || rustix::fs::major(stat.st_rdev) != 1
    {
        return Ok(());
    }
    let path = match rustix::fs::minor(stat.st_rdev) {
        3 => "/dev/null",
        5 => "/dev/zero",
        7 => "/dev/full",
        8 => "/dev/random",
        9 => "/dev/urandom",
        _ => return Ok(()),
    };
    *fd = view::open_device(
        path,
        rustix::fs::fcntl_getfl(&fd)? & (OFlags::RWMODE | OFlags::APPEND | OFlags::NONBLOCK),
    )?;
    Ok(())
}
