//! Starting commands. All of this runs confined already: it has no capabilities, and is under the
//! sandbox's Landlock rules and filter.
//!
//! Landlock keeps signals and abstract sockets within one domain, so the commands of a sandbox must all
//! descend from the one process that entered it. The spawner is forked from that process just before it
//! becomes the first command, and forks a monitor for each `exec` and `cp`.

mod command;
mod filters;
pub mod inheritance;
mod monitor;
pub mod program;
pub mod relaunch;
mod sockets;

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Instant;

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Signal, WaitOptions};

use crate::error::{Cannot, Result, error};
use crate::init::command::Confined;
use crate::protocol::call::{Reply, Route};
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::exec::MAX_AT_ONCE;
use crate::protocol::messages::Ending;
use crate::protocol::plan::Action;
use crate::sys::process::{self, BeforeExec};
use crate::sys::{poll, signal, wake};

/// Installs the filters, forks the spawner, and becomes the first command.
/// With none to become, it returns `Ending::Exited`.
pub fn start(process: &BeforeExec, sandbox: &Confined<'_>) -> Result<Ending> {
    filters::install(sandbox)?;
    let kept: Vec<_> =
        sandbox.logs.channels().chain([sandbox.calls]).chain(sandbox.proxy).map(AsRawFd::as_raw_fd).collect();
    // As init's child, and not the command's, which would take it for one of its own.
    let forked = process::fork(CloneFlags::CLONE_PARENT, &kept, || u8::from(serve(sandbox).is_err()));
    forked.cannot("start the spawner")?;
    let job = &sandbox.launch.job;
    match sandbox.descriptors.filter(|_| !job.argv.is_empty()) {
        Some(descriptors) => {
            if let Some((spec, terminal)) = job.terminal.as_ref().zip(sandbox.terminal) {
                spec.apply(terminal).cannot("set the terminal up")?;
            }
            command::replace(
                process,
                sandbox.bounds,
                job,
                &sandbox.launch.plan.working_dir,
                descriptors,
                sandbox.terminal,
            )
        }
        None => Ok(Ending::Exited(0)),
    }
}

/// Returns when init hangs up. Like init, we cannot be traced, and have every signal blocked.
fn serve(sandbox: &Confined<'_>) -> io::Result<()> {
    let _ = rustix::thread::set_name(c"sandbox-spawner");
    let signals = signal::Queue::new(signal::Set::of(&[libc::SIGCHLD]))?;
    // A command can stop us, as it can any process of its sandbox.
    let mut proxy = sandbox.proxy;
    proxy
        .into_iter()
        .chain([sandbox.calls])
        .try_for_each(|from| wake::continue_on_input(from.as_fd(), true))?;
    // A monitor holds the other end of its lease until its command has ended.
    let mut leases: Vec<PipeReader> = Vec::new();
    let mut idle_since = Some(Instant::now());
    loop {
        let due = idle_since.zip(sandbox.launch.idle).and_then(|(since, idle)| since.checked_add(idle));
        let mut fds = vec![PollFd::new(sandbox.calls, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        fds.extend(leases.iter().map(|lease| PollFd::new(lease, PollFlags::empty())));
        fds.extend(proxy.map(|proxy| PollFd::new(proxy, PollFlags::IN)));
        poll::wait(&mut fds, due);
        proxy = proxy.filter(|proxy| sockets::answer(proxy));
        let mut is_held =
            fds[2..].iter().map(|lease| lease.revents().is_empty()).collect::<Vec<_>>().into_iter();
        leases.retain(|_| is_held.next() == Some(true));
        signals.discard();
        reap();
        match sandbox.calls.receive() {
            Incoming::Message((), mut fds) => {
                leases.extend(fds.pop().and_then(|caller| admit(sandbox, &Channel(caller), leases.len())));
            }
            Incoming::Nothing if due.is_some_and(|due| due <= Instant::now()) => {
                sandbox.calls.send_waiting(&(), &[])?;
                sandbox.calls.wait::<()>(None);
                return Ok(());
            }
            Incoming::Nothing => {}
            Incoming::Closed | Incoming::OtherVersion(_) => return Ok(()),
        }
        idle_since = leases.is_empty().then(|| idle_since.unwrap_or_else(Instant::now));
    }
}

fn reap() {
    while let Ok(Some((monitor, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
    {
        // Or a command could escape its timeout by stopping its monitor.
        if status.stopped() {
            let _ = rustix::process::kill_process(monitor, Signal::CONT);
        }
    }
}

/// Forks a monitor for the caller, and returns its lease.
fn admit(sandbox: &Confined<'_>, caller: &Channel, running: usize) -> Option<PipeReader> {
    let fork = || {
        if running >= MAX_AT_ONCE {
            return Err(error!("it is running {MAX_AT_ONCE} commands already, which is the most")
                .remedy("run fewer at once"));
        }
        let (lease, held) = io::pipe().cannot("create a pipe")?;
        // A caller from inside can send nothing more on its own connection.
        let (client, theirs) = Channel::pair()?;
        let kept = sandbox.logs.channels().chain([&client]).map(AsRawFd::as_raw_fd).chain([held.as_raw_fd()]);
        let kept: Vec<_> = kept.collect();
        process::fork(CloneFlags::empty(), &kept, || monitor::main(sandbox, client, held))
            .cannot("start a process in it")?;
        Ok((lease, theirs))
    };
    let (lease, client) =
        fork().map_err(|error| caller.send(&Reply::Failed(Route::new(), error), &[])).ok()?;
    // With Landlock alone, no rule lets us open a new terminal.
    let has_terminals = !sandbox.launch.plan.steps.iter().any(|step| step.action == Action::Allow);
    let _ = caller.send(&Reply::Entered { has_terminals }, &[client.0.as_fd()]);
    Some(lease)
}
