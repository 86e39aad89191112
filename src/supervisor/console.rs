//! Standing in for the user of a sandbox that `start` made: keeping its output, and letting others attach.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::net::{RecvFlags, SocketFlags};
use rustix::termios::{Winsize, tcgetwinsize, tcsetwinsize};

use super::job_control::{FORWARDED, Front};
use crate::error::{Cannot, Kind, Result};
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::console::{MAX_CLIENTS, News, Request};
use crate::protocol::messages::{Event, Order, Target};
use crate::store::console::Writer;
use crate::sys::poll;
use crate::sys::received::Sender;
use crate::sys::signal;
use crate::sys::terminal::{Modes, Spec, open_device};

/// Of keys that the command has not read. Past this, those who type have to wait.
const MAX_INPUT: usize = 64 * 1024;

/// What makes a run one that lasts in the background.
pub struct Detached {
    /// Gets the run's name once its command has started. `start` answers with a byte when it has printed that.
    pub ready: Option<UnixStream>,
    pub idle: Option<Duration>,
    /// There once the run has its name.
    pub console: Option<Writer>,
}

/// A terminal as the kernel makes it, for a command that nobody is attached to yet.
pub fn new_terminal() -> Result<Spec> {
    let modes = open_device("/dev/ptmx", OFlags::RDWR)
        .and_then(Modes::of)
        .cannot_at(Kind::Terminal, "open a terminal for the command")?;
    Ok(Spec {
        modes: Modes { input: modes.input | libc::IUTF8, ..modes },
        size: [24, 80, 0, 0],
        numbers: vec![0, 1, 2],
    })
}

pub struct Console<'a> {
    init: &'a Channel,
    name: &'a str,
    detached: &'a mut Detached,
    signals: signal::Queue,
    /// `start`, until it has answered.
    starter: Option<UnixStream>,
    listener: OwnedFd,
    clients: Vec<Channel>,
    /// The leader and the follower. While we hold the follower, the leader never reports a hang-up.
    terminal: Option<[OwnedFd; 2]>,
    input: Vec<u8>,
    has_failed: bool,
}

impl<'a> Console<'a> {
    pub fn new(
        init: &'a Channel,
        name: &'a str,
        detached: &'a mut Detached,
        listener: OwnedFd,
    ) -> Result<Self> {
        let signals = signal::Queue::new(FORWARDED).cannot("receive signals")?;
        Ok(Self {
            init,
            name,
            detached,
            signals,
            starter: None,
            listener,
            clients: Vec::new(),
            terminal: None,
            input: Vec::new(),
            has_failed: false,
        })
    }

    fn order(&self, order: &Order) {
        let _ = self.init.send(order, &[]);
    }

    /// Returns whether there was any.
    fn keep_output(&mut self) -> bool {
        let mut chunk = [0; 16 * 1024];
        let Some(Ok(count @ 1..)) =
            self.terminal.as_ref().map(|[leader, _]| rustix::io::read(leader, &mut chunk))
        else {
            return false;
        };
        if let Some(Err(cause)) =
            self.detached.console.as_mut().map(|console| console.append(&chunk[..count]))
            && !std::mem::replace(&mut self.has_failed, true)
        {
            tracing::warn!("cannot keep the command's output: {cause}");
        }
        self.clients.iter().for_each(|client| drop(client.send(&News { has_terminal: true }, &[])));
        true
    }

    fn hear_from_clients(&mut self) {
        if let Ok(client) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC).map(Channel)
            && self.clients.len() < MAX_CLIENTS
        {
            let _ = client.send(&News { has_terminal: self.terminal.is_some() }, &[]);
            self.clients.push(client);
        }
        let Self { clients, input, terminal, init, .. } = self;
        clients.retain(|client| {
            match (input.len() < MAX_INPUT).then(|| client.receive()) {
                Some(Incoming::Message(Request::Keys(keys), _)) => input.extend(keys),
                Some(Incoming::Message(Request::Resize([ws_row, ws_col, ws_xpixel, ws_ypixel]), _)) => {
                    let size = Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel };
                    // With the same size the kernel would say nothing, and the program would not redraw.
                    match terminal.as_ref().filter(|[_, follower]| tcgetwinsize(follower) != Ok(size)) {
                        Some([_, follower]) => drop(tcsetwinsize(follower, size)),
                        None => drop(init.send(&Order::Signal(libc::SIGWINCH, Target::Foreground), &[])),
                    }
                }
                Some(Incoming::Nothing) => {}
                Some(Incoming::Closed | Incoming::OtherVersion(_)) => return false,
                None => return !poll::is_hung_up(client),
            }
            true
        });
        match terminal {
            Some([leader, _]) if !input.is_empty() => {
                drop(input.drain(..rustix::io::write(leader, input).unwrap_or(0)))
            }
            _ => input.clear(),
        }
    }

    /// If `start` is killed before it has printed the name, its caller knows of no sandbox to stop.
    fn hear_from_starter(&mut self) {
        let Some(starter) = &self.starter else { return };
        match rustix::net::recv(starter, &mut [0], RecvFlags::DONTWAIT) {
            Err(rustix::io::Errno::AGAIN) => return,
            Ok((1, _)) => {}
            _ => self.order(&Order::Stop),
        }
        self.starter = None;
    }

    /// Once `start` has answered this, nothing of ours depends on whoever ran it.
    fn announce(&mut self) -> io::Result<()> {
        rustix::process::set_parent_process_death_signal(None)?;
        if let Some(console) = &self.detached.console {
            rustix::stdio::dup2_stderr(&console.output)?;
            super::stderr::keep_warnings_in(console.warnings.try_clone()?);
        }
        self.starter = self.detached.ready.take();
        let Some(mut starter) = self.starter.as_ref() else { return Ok(()) };
        starter.write_all(self.name.as_bytes()).and_then(|()| starter.shutdown(std::net::Shutdown::Write))
    }
}

impl Front for Console<'_> {
    fn wait(&mut self, others: Vec<PollFd<'_>>) {
        let when = |wanted: bool, flag| if wanted { flag } else { PollFlags::empty() };
        let is_ready = self.detached.ready.is_none();
        let sources = [self.init.as_fd(), self.signals.as_fd()]
            .into_iter()
            .chain(self.starter.as_ref().map(AsFd::as_fd))
            .chain(is_ready.then(|| self.listener.as_fd()));
        let mut fds: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        fds.extend(
            self.clients
                .iter()
                .map(|client| PollFd::new(client, when(self.input.len() < MAX_INPUT, PollFlags::IN))),
        );
        let traffic = PollFlags::IN | when(!self.input.is_empty(), PollFlags::OUT);
        fds.extend(self.terminal.as_ref().map(|[leader, _]| PollFd::new(leader, traffic)));
        others.into_iter().for_each(|other| fds.push(other));
        poll::wait(&mut fds, None);

        while let Some(received) = self.signals.take() {
            match (received.signal, received.sender) {
                (libc::SIGTERM | libc::SIGINT | libc::SIGQUIT, _) => self.order(&Order::Stop),
                (libc::SIGCHLD | libc::SIGPIPE, _) | (_, Sender::Input) => {}
                (number, _) => self.order(&Order::Signal(number, Target::Command)),
            }
        }
        self.hear_from_starter();
        self.keep_output();
        if is_ready {
            self.hear_from_clients();
        }
    }

    fn hear(&mut self, event: &Event, fds: Vec<OwnedFd>) -> Result<()> {
        match event {
            Event::Started(_) => {
                self.terminal = fds.try_into().ok();
                self.announce().cannot("tell `start` that the sandbox is ready")?;
                // What planning took would otherwise stay ours for as long as the sandbox lasts.
                crate::sys::process::trim_heap();
            }
            // There is no shell to bring it back from Ctrl-Z.
            Event::Stopped(libc::SIGTSTP) => self.order(&Order::Signal(libc::SIGCONT, Target::Job)),
            _ => {}
        }
        Ok(())
    }

    fn follow_stop(&mut self, _: Option<&Channel>) {}

    fn has_screen(&self) -> bool {
        false
    }
}

impl Drop for Console<'_> {
    fn drop(&mut self) {
        // More than a terminal holds.
        let _ = (0..64).all(|_| self.keep_output());
    }
}
