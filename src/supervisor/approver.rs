//! The process that runs `--approver` for each request. It has a session of its own, so the program
//! cannot reach the command's terminal, and goes on while the supervisor is stopped.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, WaitOptions};

use crate::error::{Cannot, Result, reason};
use crate::inbox::{Request, Response};
use crate::logger::lines::inert;
use crate::paths::RealPath;
use crate::protocol::blob;
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::messages::GRACE;
use crate::sys::{self, poll, signal};
use crate::text::show;

/// Further requests wait until one of these has ended.
const MAX_AT_ONCE: usize = 16;

/// Dropping it ends the process, and all that it has started.
pub struct Approver {
    pid: Pid,
    /// Each failure comes on it, as text. When it closes, the process ends.
    channel: Option<Channel>,
    reported: BTreeSet<String>,
}

impl Approver {
    /// `requests` follows the inbox. Only those of the run `name` and its sub-agents count.
    pub fn start(program: &RealPath, name: &str, requests: Channel) -> Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        let work = || {
            if rustix::process::setsid().is_ok() {
                serve(program, name, &requests, &theirs);
                let _ = signal::send(0, libc::SIGKILL);
            }
            1
        };
        let pid = sys::process::fork(CloneFlags::empty(), &[requests.as_raw_fd(), theirs.as_raw_fd()], work);
        Ok(Self { pid: pid.cannot("start the approver")?, channel: Some(channel), reported: BTreeSet::new() })
    }

    pub fn source(&self) -> Option<&Channel> {
        self.channel.as_ref()
    }

    /// Those that are new.
    pub fn failures(&mut self) -> Vec<String> {
        let mut failures = Vec::new();
        loop {
            match self.source().map(Channel::receive::<String>) {
                Some(Incoming::Message(text, _)) if self.reported.insert(text.clone()) => failures.push(text),
                Some(Incoming::Message(..)) => {}
                Some(Incoming::Nothing) | None => return failures,
                Some(_) => self.channel = None,
            }
        }
    }

    /// Gives the programs that still run a moment to end. Returns the last failures.
    pub fn finish(mut self) -> Vec<String> {
        if let Some(channel) = self.source() {
            let _ = rustix::net::shutdown(channel, rustix::net::Shutdown::Write);
            poll::ready(channel, PollFlags::empty(), Some(Instant::now() + 2 * GRACE));
        }
        self.failures()
    }
}

impl Drop for Approver {
    fn drop(&mut self) {
        let pid = self.pid.as_raw_pid();
        let _ = signal::send(pid, libc::SIGKILL).and(signal::send(-pid, libc::SIGKILL));
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

struct Program {
    child: Child,
    ended: OwnedFd,
    errors: File,
}

/// Returns when the supervisor has hung up, and the last programs have ended or had their time.
fn serve(program: &RealPath, name: &str, requests: &Channel, supervisor: &Channel) {
    let _ = rustix::thread::set_name(c"sandbox-approve");
    // The programs inherit this.
    signal::block_only(signal::Set::default());
    let (mut requests, mut running, mut deadline) = (Some(requests), Vec::<Program>::new(), None);
    let report = |how: String| drop(supervisor.send(&format!("the approver {program} {how}"), &[]));
    loop {
        running.retain_mut(|it| it.outcome().map(|failure| failure.map(report)).is_none());
        while let Some(from) = requests.filter(|_| running.len() < MAX_AT_ONCE) {
            match from.receive::<Result<Response>>() {
                Incoming::Message(Ok(Response::Filed(request)), _)
                    if request.run.split('/').next() == Some(name) =>
                {
                    match Program::start(program, &request) {
                        Ok(started) => running.push(started),
                        Err(cause) => report(format!("could not be started: {}", reason(cause))),
                    }
                }
                Incoming::Message(Err(error), _) => report(format!("gets no requests: {error}")),
                Incoming::Message(..) => {}
                Incoming::Nothing => break,
                _ => requests = None,
            }
        }
        if deadline.is_some_and(|deadline| running.is_empty() || deadline <= Instant::now()) {
            return;
        }
        let sources = requests.filter(|_| running.len() < MAX_AT_ONCE).into_iter();
        let sources = sources.chain(deadline.is_none().then_some(supervisor)).map(AsFd::as_fd);
        let sources = sources.chain(running.iter().map(|it| it.ended.as_fd()));
        poll::wait(
            &mut sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect::<Vec<_>>(),
            deadline,
        );
        if deadline.is_none() && !matches!(supervisor.receive::<()>(), Incoming::Nothing) {
            deadline = Some(Instant::now() + GRACE);
        }
    }
}

impl Program {
    fn start(program: &RealPath, request: &Request) -> io::Result<Self> {
        let (mut input, errors) = (File::from(blob::empty()?), File::from(blob::empty()?));
        writeln!(input, "{}", inert(&request.json().to_string()))?;
        input.rewind()?;
        let mut command = Command::new(&**program);
        // Not in the project, where an interpreter could find modules that the command has written.
        command.current_dir("/").stdin(input).stdout(Stdio::null()).stderr(errors.try_clone()?);
        let child = command.spawn()?;
        let ended = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        Ok(Self { child, ended, errors })
    }

    /// None while it runs. Then how it has failed, if it has.
    fn outcome(&mut self) -> Option<Option<String>> {
        let status = self.child.try_wait().ok()??;
        let mut tail = [0; 1024];
        let start = self.errors.metadata().map_or(0, |file| file.len().saturating_sub(tail.len() as u64));
        let length = rustix::io::pread(&self.errors, &mut tail, start).unwrap_or(0);
        let said = String::from_utf8_lossy(&tail[..length]);
        let said = Some(said.trim()).filter(|said| !said.is_empty()).map(|said| format!(": {}", show(said)));
        Some((!status.success()).then(|| format!("failed ({status}){}", said.unwrap_or_default())))
    }
}
