//! The process behind one `exec` or `cp`. To its command it is what init is to the first: the session's
//! leader, the keeper of the timeout, and the parent of every orphan, so that it can end them all.

use std::collections::BTreeMap;
use std::io::PipeWriter;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};

use super::command;
use crate::error::{Cannot, Kind, Result, error};
use crate::init::command::Confined;
use crate::init::tree;
use crate::protocol::blob;
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::exec::{Exec, Visit};
use crate::protocol::job::{Descriptors, Inheritance, Job};
use crate::protocol::log::{self, Entry, Logs};
use crate::protocol::messages::{Ending, Event, GRACE, Order, Usage};
use crate::protocol::outbox::Outbox;
use crate::sys::terminal::Pty;
use crate::sys::{poll, process, signal, wake};
use crate::transfer;

/// How long a client may take to say what it wants.
const GREETING: Duration = Duration::from_secs(30);

pub fn main(sandbox: &Confined<'_>, client: Channel, lease: PipeWriter) -> u8 {
    let _ = rustix::thread::set_name(c"sandbox-exec");
    let Some(((), fds)) = client.wait(Some(Instant::now() + GREETING)) else { return 1 };
    let (mut client, mut logs, mut fds) =
        (Outbox::new(client, Event::Dropped), Logs::default(), fds.into_iter());
    let mut has_run = false;
    let ending = fds.next().ok_or_else(|| error!("the request is empty")).and_then(|request| {
        let visit = blob::unpack(&request).cannot("read the request")?;
        let timeout = if let Visit::Command(exec) = &visit { exec.timeout } else { None };
        let deadline = log::deadline(timeout);
        logs = sandbox.logs.branch(&Entry::Visit, &[request.as_fd()], deadline)?;
        logs.confirm(deadline)?;
        has_run = matches!(visit, Visit::Command(_));
        match visit {
            Visit::Command(exec) => run(sandbox, exec, fds.collect(), &mut client),
            Visit::Copy { .. } => {
                client.channel.send(&Event::Started(Duration::ZERO), &[]).cannot("reach the client")?;
                let serve = if sandbox.bounds.brokered.is_some() {
                    transfer::serve_in_new_program
                } else {
                    transfer::serve
                };
                serve(&client.channel, &sandbox.launch.plan.working_dir, sandbox.launch.job.inheritance.umask)
            }
        }
    });
    logs.write(Entry::Exit(ending.clone()));
    drop((logs, lease));
    client.push(&Event::Used(Usage::of_children()));
    client.push(&Event::Ended(ending));
    client.drain(None);
    let mut orders = std::iter::from_fn(|| client.channel.wait(None));
    let streams = orders.find(|(order, _)| matches!(order, Order::Stop)).map(|(_, streams)| streams);
    drop(client);
    // A client that is killed closes the command's pipes too, so the command may have died of that first.
    if streams.is_none() && has_run {
        tree::kill_all();
    }
    discard(streams.unwrap_or_default());
    0
}

fn run(sandbox: &Confined<'_>, exec: Exec, fds: Vec<OwnedFd>, client: &mut Outbox<Event>) -> Result<Ending> {
    rustix::process::setsid().cannot("start a session")?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).cannot("adopt orphans")?;
    let signals = signal::Queue::new(signal::Set::of(&[libc::SIGCHLD])).cannot("receive signals")?;
    // The command can stop us together with the spawner. The client's signals, and its end, must get through.
    wake::continue_on_input(client.channel.as_fd(), true).cannot("follow the client")?;
    let mut descriptors: Descriptors = exec.numbers.iter().copied().zip(fds).collect();
    let pty = exec
        .terminal
        .as_ref()
        .map(|spec| Pty::open(spec, &mut descriptors).and_then(|pty| spec.apply(&pty.follower).map(|()| pty)))
        .transpose()
        .cannot_at(Kind::Terminal, "open a terminal")?;

    let (first, directory) =
        (&sandbox.launch.job, sandbox.launch.plan.working_dir.join_or_replace(&exec.directory));
    let mut env: BTreeMap<_, _> = first.env.iter().cloned().collect();
    env.entry("PWD".into()).and_modify(|pwd| *pwd = directory.clone().into());
    env.extend(exec.env);
    let inheritance =
        Inheritance { blocked: exec.blocked, ignored: exec.ignored, ..first.inheritance.clone() };
    let job = Job { argv: exec.argv, env: env.into_iter().collect(), inheritance, terminal: None };
    let terminal = pty.as_ref().map(|pty| &pty.follower);
    // Beforehand, because the command may kill us at once.
    let ends: Vec<_> = pty.iter().flat_map(|pty| [pty.leader.as_fd(), pty.follower.as_fd()]).collect();
    let _ = client.channel.send(&Event::Started(Duration::ZERO), &ends);
    let spawned = process::spawn(|process| {
        command::replace(&process, sandbox.bounds, &job, &directory, &descriptors, terminal)
    });
    let command = match spawned.cannot("start the command")? {
        Ok(command) => command,
        Err(failure) => return failure,
    };
    drop(descriptors);
    let terminal = pty.map(|pty| pty.follower);
    let deadline = exec.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut monitor = Monitor { client, signals, command, terminal, deadline, cut_short: None };
    let ending = std::iter::repeat_with(|| monitor.turn()).flatten().next().unwrap_or(Ending::Abandoned);
    if monitor.cut_short.is_some() {
        tree::kill_all();
    }
    // When a session's leader exits, the foreground group gets SIGHUP, and the command's group may hold
    // what it has left in the background.
    let _ = monitor.terminal.map(|terminal| rustix::termios::tcsetpgrp(terminal, rustix::process::getpid()));
    Ok(ending)
}

struct Monitor<'a> {
    client: &'a mut Outbox<Event>,
    signals: signal::Queue,
    command: Pid,
    terminal: Option<OwnedFd>,
    deadline: Option<Instant>,
    /// Why the command's processes are being ended. `deadline` is then the end of their grace.
    cut_short: Option<Ending>,
}

impl Monitor<'_> {
    fn turn(&mut self) -> Option<Ending> {
        self.client.flush();
        let mut fds =
            vec![PollFd::new(&self.signals, PollFlags::IN), PollFd::new(&self.client.channel, PollFlags::IN)];
        fds.extend(self.client.interest());
        poll::wait(&mut fds, self.deadline);
        self.signals.discard();
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Ok(Some((pid, status))) = rustix::process::wait(options) {
            match (pid == self.command, status.stopping_signal(), status.continued()) {
                (true, Some(number), _) => self.client.push(&Event::Stopped(number)),
                (true, None, true) => self.client.push(&Event::Continued),
                (true, None, false) => return Some(self.cut_short.clone().unwrap_or(Ending::of(status))),
                (false, ..) => {}
            }
        }
        match self.client.channel.receive() {
            Incoming::Message(Order::Signal(number, target), _) => {
                target.send(number, self.command, self.terminal.as_ref())
            }
            Incoming::Nothing => {}
            // As with a run whose runner is killed, there is no grace.
            _ => return Some(self.cut_short.get_or_insert(Ending::Abandoned).clone()),
        }
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            if let Some(ending) = self.cut_short.replace(Ending::TimedOut) {
                return Some(ending);
            }
            self.deadline = Some(Instant::now() + GRACE);
            self.client.push(&Event::Stopping);
            tree::signal_all(libc::SIGTERM);
            tree::signal_all(libc::SIGCONT);
        }
        None
    }
}

/// Reads what the command has left in the background writes to its streams, so that it does not die of
/// SIGPIPE or wait on a full terminal. Returns when nobody has them open.
fn discard(mut streams: Vec<OwnedFd>) {
    let mut buffer = vec![0; 64 * 1024];
    let signals = signal::Queue::new(signal::Set::of(&[libc::SIGCHLD])).ok();
    while !streams.is_empty() {
        let sources = streams.iter().map(AsFd::as_fd).chain(signals.as_ref().map(AsFd::as_fd));
        let mut fds: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll::wait(&mut fds, None);
        let mut is_ready = fds.iter().map(|fd| !fd.revents().is_empty()).collect::<Vec<_>>().into_iter();
        streams.retain(|stream| {
            is_ready.next() != Some(true)
                || matches!(rustix::io::read(stream, &mut buffer), Ok(1..) | Err(Errno::AGAIN))
        });
        signals.as_ref().map(signal::Queue::discard);
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    }
}
