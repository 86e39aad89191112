//! `sandbox-run start`.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Signal, WaitOptions};

use super::options::Options;
use super::{FAILURE, print, print_json};
use crate::error::{Cannot, Kind, Result, error};
use crate::logger::lines::Exit;
use crate::paths::RealPath;
use crate::policy::limits::Timeout;
use crate::supervisor::console::Detached;
use crate::sys::{self, poll};
use crate::text::show;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Stop the sandbox when no `exec` or `cp` has run for this long, as in 30m
    #[arg(long, value_name = "DURATION")]
    idle: Option<Timeout>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// A command to run. The sandbox ends when the command does. Without one, it lasts until `stop`
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

impl Args {
    pub fn without_command(mut options: Options, owner: Option<i32>, idle: Option<Timeout>) -> Self {
        options.owner = owner;
        Self { idle, json: false, command: Vec::new(), options }
    }
}

pub fn run(Args { idle, json, command, options }: Args) -> Result<u8> {
    for (flag, path) in [("--events", &options.events), ("--report", &options.report)] {
        if let Some(path) = path.as_ref().filter(|path| is_closed_in_runner(path.as_ref(), &options.keep_fd))
        {
            return Err(error!(
                "{flag} {}: a sandbox that `start` makes keeps none of its streams",
                show(path)
            )
            .remedy("name a file, or a FIFO that has a reader"));
        }
    }
    let ((mut name, ready), (messages, stderr)) =
        (UnixStream::pair().cannot("create a socket pair")?, io::pipe().cannot("create a pipe")?);
    // Standard input may hold another tool's request. Our other streams would keep our caller waiting.
    let kept = [0, ready.as_raw_fd(), stderr.as_raw_fd()].into_iter();
    let (kept, starter): (Vec<_>, _) =
        (kept.chain(options.keep_fd.iter().copied()).collect(), rustix::process::getpid());
    let detached = Detached { ready: Some(ready), idle: idle.map(|idle| idle.0), console: None };
    let background = move || {
        // Until it is ready, Ctrl-C on us must end it.
        let leave = rustix::process::setsid()
            .and(rustix::process::set_parent_process_death_signal(Some(Signal::TERM)));
        let has_left = leave.and_then(|()| rustix::stdio::dup2_stderr(&stderr)).is_ok();
        drop(stderr);
        if has_left && rustix::process::getppid() == Some(starter) {
            supervise(options, command, detached)
        } else {
            FAILURE
        }
    };
    let runner = sys::process::fork(CloneFlags::empty(), &kept, background).cannot("start the runner")?;

    relay_until(&name, messages);
    let mut text = String::new();
    name.read_to_string(&mut text).cannot("hear from the runner")?;
    if text.is_empty() {
        let status =
            rustix::process::waitpid(Some(runner), WaitOptions::empty()).cannot("wait for the runner")?;
        if let Some(number) = status.and_then(|(_, status)| status.terminating_signal()) {
            let killed = error!("the runner was killed by signal {number} before the sandbox was ready");
            return Err(killed.of_kind(Kind::System));
        }
        return Ok(status
            .and_then(|(_, status)| status.exit_status())
            .filter(|&code| code != 0)
            .map_or(FAILURE, |code| code as u8));
    }
    sys::signal::set_ignored(libc::SIGPIPE, true);
    let printed = if json {
        print_json(&serde_json::json!({ "id": text, "name": text, "pid": runner.as_raw_pid() }))
    } else {
        print(text + "\n")
    };
    // The runner ends the sandbox unless it gets this. It may have ended already, with its command.
    let _ = printed.is_ok().then(|| io::Write::write_all(&mut name, &[1]));
    // Our caller will take it that there is no sandbox to stop.
    printed.inspect_err(|_| {
        let _ = rustix::process::kill_process(runner, Signal::TERM);
        let _ = rustix::process::waitpid(Some(runner), WaitOptions::empty());
    })
}

fn is_closed_in_runner(path: &Path, kept: &[RawFd]) -> bool {
    let is_kept = |name: &OsStr| name == "null" || kept.iter().any(|fd| *fd > 2 && *name == *fd.to_string());
    path.is_absolute() && RealPath::new(path).is_own_stream() && !path.file_name().is_some_and(is_kept)
}

fn supervise(options: Options, command: Vec<OsString>, mut detached: Detached) -> u8 {
    let exit =
        super::run::supervise(options, command, Some(&mut detached), |_, _| Ok(())).unwrap_or_else(|error| {
            // Once `start` has returned, it is `logs` and `stop` that show this, to people.
            if detached.ready.is_some() {
                super::log::fatal(&error)
            } else {
                tracing::error!("{error}")
            }
            Exit::of(Err(&error))
        });
    if let Some(console) = detached.console.take() {
        let written = console.finish(serde_json::json!(exit).to_string().as_bytes());
        written.cannot("record the exit status").unwrap_or_else(|error| tracing::error!("{error}"));
    }
    exit.code()
}

/// Shows the runner's messages until it is ready, or has ended.
fn relay_until(ready: &UnixStream, mut messages: PipeReader) {
    let mut buffer = [0; 4096];
    loop {
        let mut fds = [PollFd::new(&messages, PollFlags::IN), PollFd::new(ready, PollFlags::IN)];
        poll::wait(&mut fds, None);
        if !fds[0].revents().contains(PollFlags::IN) {
            return;
        }
        let count = messages.read(&mut buffer).unwrap_or(0);
        let _ = io::Write::write_all(&mut io::stderr(), &buffer[..count]);
    }
}
