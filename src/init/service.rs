//! What init does while the command runs: one loop, in which nothing waits for anyone.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, WaitOptions};

use super::bounds::Bounds;
use super::children::Children;
use super::grants::Grants;
use super::guards::Guards;
use super::inputs::Input;
use super::listeners::Listeners;
use super::{Config, tree};
use crate::confine::landlock::Ruleset;
use crate::error::Error;
use crate::mounts::view::View;
use crate::protocol::call::Description;
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::job::Launch;
use crate::protocol::log::Logs;
use crate::protocol::messages::{Ending, Event, GRACE, Order};
use crate::protocol::outbox::Outbox;
use crate::sys::{poll, signal};

const RESPAWN: Duration = Duration::from_millis(100);

/// A sandbox whose command has started.
pub struct Sandbox {
    pub config: Config,
    pub bounds: Bounds,
    pub launch: Launch,
    /// A blob that we hand on and never read.
    pub policy: OwnedFd,
    /// None with Landlock alone.
    pub view: Option<View>,
    pub guards: Guards,
    pub grants: Grants,
    pub children: Children,
    pub listeners: Listeners,
    /// Our parent's init, if we are a sub-agent.
    pub parent: Option<Channel>,
    pub proxy: Option<Channel>,
    pub signals: signal::Queue,
    pub ruleset: Ruleset,
    /// None once the tree has been asked to end.
    pub spawner: Option<Channel>,
    /// None if the sandbox only waits for `exec`.
    pub command: Option<Pid>,
    pub terminal: Option<OwnedFd>,
    pub inputs: Vec<Input>,
    pub description: Description,
}

pub struct Service<'a> {
    pub sandbox: Sandbox,
    pub supervisor: &'a mut Outbox<Event>,
    pub logs: &'a mut Logs,
    /// The timeout, and once the tree has been asked to end, the end of its grace.
    deadline: Option<Instant>,
    /// For a spawner that was killed: when to start the next, and its end of the channel.
    respawn: Option<(Instant, Channel)>,
    timed_out: bool,
    /// Why the sandbox cannot go on.
    pub failure: Option<Error>,
    pub stoppers: usize,
}

/// Returns when the command has ended, or must.
pub fn serve(sandbox: Sandbox, supervisor: &mut Outbox<Event>, logs: &mut Logs) -> Ending {
    let deadline = sandbox.launch.plan.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let (respawn, timed_out, failure, stoppers) = Default::default();
    let mut service = Service { sandbox, supervisor, logs, deadline, respawn, timed_out, failure, stoppers };
    let ending = std::iter::repeat_with(|| service.turn()).flatten().next().unwrap_or(Ending::Abandoned);
    tree::kill_all();
    service.sandbox.inputs.iter().for_each(Input::hand_back);
    // Closing what callers have left in its connections could make us wait.
    std::mem::forget(service);
    ending
}

impl Service<'_> {
    /// One of each kind at a time, so that a flood of one cannot starve the others.
    fn turn(&mut self) -> Option<Ending> {
        self.wait();
        self.sandbox.signals.discard();
        if let Some(ending) = self.reap().or_else(|| self.keep_deadline()) {
            return Some(if self.timed_out { Ending::TimedOut } else { ending });
        }
        match self.supervisor.channel.receive_plain() {
            Incoming::Message(Order::Signal(number, target), _) => {
                let Sandbox { command, terminal, .. } = &self.sandbox;
                command.iter().for_each(|&pid| target.send(number, pid, terminal.as_ref()));
            }
            Incoming::Message(Order::Stop, _) => self.ask_tree_to_end(),
            Incoming::Message(Order::GrantPlanned(planned), _) => self.finish_grant(planned),
            Incoming::Message(Order::Inbox(query), _) => self.tell_inbox(query, None),
            Incoming::Nothing => {}
            _ => return Some(Ending::Abandoned),
        }
        match self.sandbox.view.as_ref().map(|view| self.sandbox.guards.check(view)) {
            Some(Ok(events)) => events.iter().for_each(|event| self.supervisor.push(event)),
            Some(Err(error)) => self.failure = Some(error),
            None => {}
        }
        self.keep_spawner();
        self.answer_calls();
        let Sandbox { children, config, bounds, policy, guards, view, .. } = &mut self.sandbox;
        if let Some(view) = view.as_ref().filter(|_| children.can_admit(bounds)) {
            bounds.guards = guards.for_child(view);
        }
        children.admit(config, bounds, policy, self.logs);
        self.failure.take().map(Ending::Broken)
    }

    fn wait(&mut self) {
        self.supervisor.flush();
        self.logs.flush();
        let Sandbox { signals, guards, listeners, children, parent, spawner, .. } = &self.sandbox;
        let channels = [&self.supervisor.channel].into_iter().chain(parent).chain(spawner).map(AsFd::as_fd);
        let queues = [signals].into_iter().chain(&guards.changes).map(AsFd::as_fd);
        let sources = channels.chain(queues).chain(listeners.sources());
        let mut fds: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        fds.extend(children.interests().chain(self.supervisor.interest()).chain(self.logs.interests()));
        let times = [self.deadline, guards.due, self.respawn.as_ref().map(|next| next.0)];
        poll::wait(&mut fds, times.into_iter().flatten().min());
    }

    /// Collects every process that has ended. Returns the command's ending if it is among them.
    fn reap(&mut self) -> Option<Ending> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        // With no command to wait for, the sandbox has ended when it was asked to and nobody is left.
        let is_over = self.sandbox.command.is_none() && self.sandbox.spawner.is_none();
        while let Some((pid, status)) = match rustix::process::wait(options) {
            Err(_) if is_over => return Some(Ending::Exited(0)),
            news => news.ok().flatten(),
        } {
            match (Some(pid) == self.sandbox.command, status.stopping_signal(), status.continued()) {
                (true, Some(number), _) => self.supervisor.push(&Event::Stopped(number)),
                (true, None, true) => self.supervisor.push(&Event::Continued),
                (true, None, false) => return Some(Ending::of(status)),
                (false, None, false) => self.sandbox.children.ended(pid),
                // Before Landlock had scopes, a command can stop a child's init, and the child's
                // timeout and guards with it.
                (false, Some(_), _) if self.sandbox.children.is_running(pid) => {
                    drop(signal::send(pid.as_raw_pid(), libc::SIGCONT))
                }
                _ => {}
            }
        }
        None
    }

    fn keep_deadline(&mut self) -> Option<Ending> {
        self.deadline.take_if(|deadline| *deadline <= Instant::now())?;
        if self.sandbox.spawner.is_none() {
            let killed = self.sandbox.command.map(|_| Ending::Signalled(libc::SIGKILL));
            return killed.or(Some(Ending::Exited(0)));
        }
        self.timed_out = true;
        self.ask_tree_to_end();
        None
    }

    /// A command can kill the spawner. Its successor's commands are in a Landlock domain of their own.
    fn keep_spawner(&mut self) {
        match self.sandbox.spawner.as_ref().map(Channel::receive) {
            Some(Incoming::Message((), _)) => self.ask_tree_to_end(),
            Some(Incoming::Closed) if let Ok((ours, theirs)) = Channel::pair() => {
                // Not at once, or one that cannot start would keep us busy. Calls wait in the channel.
                (self.sandbox.spawner, self.respawn) = (Some(ours), Some((Instant::now() + RESPAWN, theirs)));
            }
            _ => {}
        }
        if let Some((_, calls)) = self.respawn.take_if(|(due, _)| *due <= Instant::now()) {
            // In a copy of us, because a command could stop the process that `spawn` waits for.
            let spawn =
                || self.sandbox.spawn(&self.supervisor.channel, self.logs, &calls, None).is_err().into();
            let _ = crate::sys::process::fork_keeping_all(spawn);
        }
    }

    pub(super) fn ask_tree_to_end(&mut self) {
        if self.sandbox.spawner.take().is_some() {
            self.deadline = Some(Instant::now() + GRACE);
            self.supervisor.push(&Event::Stopping);
            tree::signal_all(libc::SIGTERM);
            tree::signal_all(libc::SIGCONT);
        }
    }
}
