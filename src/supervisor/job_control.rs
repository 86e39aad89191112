//! Standing in for a command: what happens to us happens to it, and the other way round.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use rustix::event::{PollFd, PollFlags};

use super::patience::Patience;
use super::relay::Relay;
use super::terminal::Terminal;
use crate::error::{Cannot, Result};
use crate::protocol::channel::Channel;
use crate::protocol::messages::{Event, Order, Target};
use crate::sys::poll;
use crate::sys::received::{Received, Sender};
use crate::sys::signal::{self, Set};
use crate::sys::wake::continue_on_input;

/// All but the two that stop a background job when it touches its terminal: there we touch it.
pub const FORWARDED: Set = Set::ALL.without(&[SIGTTIN, SIGTTOU]);

/// What a command has in place of its user.
pub trait Front {
    /// Waits for news from the command's parent or any of `others`, and passes on signals, keys and
    /// output meanwhile.
    fn wait(&mut self, others: Vec<PollFd<'_>>);

    fn hear(&mut self, event: &Event, fds: Vec<OwnedFd>) -> Result<()>;

    /// For when the parent has no more news: only then is it certain that the command is still stopped.
    /// News from `other` continues us too.
    fn follow_stop(&mut self, other: Option<&Channel>);

    /// Whether a full-screen program can wipe what we say.
    fn has_screen(&self) -> bool;
}

/// For a process that has blocked [`FORWARDED`]. Dropping it shows the rest of the terminal's output.
pub struct JobControl<'a> {
    /// To the command's parent.
    peer: &'a Channel,
    signals: signal::Queue,
    /// Until the command has started and its own terminal is there to relay.
    terminal: Option<Terminal>,
    relay: Option<Relay>,
    /// The signal that has stopped the command.
    stopped: Option<i32>,
    patience: Patience,
}

impl<'a> JobControl<'a> {
    pub fn new(peer: &'a Channel, terminal: Option<Terminal>, patience: Patience) -> Result<Self> {
        let signals = signal::Queue::new(FORWARDED).cannot("receive signals")?;
        Ok(Self { peer, signals, terminal, relay: None, stopped: None, patience })
    }

    /// Shows the rest of the terminal's output. Returns its leader, for others may still write to it.
    pub fn finish(self) -> Option<OwnedFd> {
        self.relay?.finish()
    }

    fn forward(&mut self, number: i32, target: Target) {
        let _ = self.peer.send(&Order::Signal(number, target), &[]);
        if number == SIGCONT {
            self.stopped = None;
        }
    }

    /// Returns whether SIGCONT was among them.
    fn forward_signals(&mut self) -> bool {
        let mut continued = false;
        while let Some(Received { signal: number, sender }) = self.signals.take() {
            continued |= number == SIGCONT;
            let resized = number == SIGWINCH && self.relay.as_mut().is_some_and(Relay::copy_size);
            match (number, sender) {
                (SIGCHLD, _) | (_, Sender::Input) => {}
                // Our own doing, such as SIGPIPE from a warning.
                (_, Sender::Process(pid)) if pid == std::process::id() => {}
                (SIGWINCH, _) if resized => {}
                (SIGINT | SIGQUIT | SIGTSTP, Sender::Kernel) => self.forward(number, Target::Foreground),
                // We cannot tell whether a signal was for us or for our group. These are meant for jobs.
                (SIGINT | SIGQUIT | SIGTSTP | SIGCONT, _) => self.forward(number, Target::Job),
                (SIGHUP, _) if self.relay.as_ref().is_some_and(Relay::is_hung_up) => {
                    self.forward(number, Target::Job)
                }
                _ => self.forward(number, Target::Command),
            }
        }
        if let Some(relay) = self.relay.as_mut().filter(|_| continued) {
            relay.resume();
        }
        continued
    }

    /// Stops as the command has, until someone continues us or the peer has news.
    fn suspend(&mut self, number: i32, other: Option<&Channel>) {
        // In raw mode Ctrl-Z reached only the command, so the rest of our job has yet to hear of it.
        let was_raw = self.relay.as_mut().is_some_and(Relay::suspend);
        let target = if was_raw && number == SIGTSTP { 0 } else { std::process::id().cast_signed() };
        // Else a command could escape its timeout, or leave us stopped for good, by stopping itself.
        let sources = || [self.peer].into_iter().chain(other);
        sources().for_each(|from| drop(continue_on_input(from.as_fd(), true)));
        let has_news =
            sources().any(|from| !poll::ready(from, PollFlags::IN, Some(Instant::now())).is_empty());
        if !has_news {
            let _ = signal::send(target, number);
            signal::block_only(FORWARDED.without(&[number]));
            signal::block_only(FORWARDED);
        }
        sources().for_each(|from| drop(continue_on_input(from.as_fd(), false)));
        // In an orphaned group the kernel discards the stop, as it would have for the bare command.
        if !self.forward_signals() && !has_news {
            self.forward(SIGCONT, Target::Job);
        }
    }
}

impl Front for JobControl<'_> {
    fn has_screen(&self) -> bool {
        self.relay.is_some()
    }

    fn wait(&mut self, others: Vec<PollFd<'_>>) {
        let mut fds = vec![PollFd::new(self.peer, PollFlags::IN), PollFd::new(&self.signals, PollFlags::IN)];
        others.into_iter().for_each(|other| fds.push(other));
        let due = self.relay.as_ref().and_then(|relay| relay.interests(&mut fds));
        poll::wait(&mut fds, self.stopped.map_or(due, |_| Some(Instant::now())));
        self.forward_signals();
        self.relay.iter_mut().for_each(Relay::pump);
    }

    fn hear(&mut self, event: &Event, fds: Vec<OwnedFd>) -> Result<()> {
        match event {
            Event::Started(_) => {
                if let (Some(terminal), Ok([leader, follower])) =
                    (self.terminal.take(), <[_; 2]>::try_from(fds))
                {
                    let relay = Relay::new(terminal, leader, follower, self.patience);
                    self.relay = Some(relay.cannot("relay the terminal")?);
                }
            }
            Event::Stopped(number) => self.stopped = Some(*number),
            Event::Continued | Event::Stopping => self.stopped = None,
            _ => {}
        }
        Ok(())
    }

    fn follow_stop(&mut self, other: Option<&Channel>) {
        self.stopped.into_iter().for_each(|number| self.suspend(number, other));
    }
}
