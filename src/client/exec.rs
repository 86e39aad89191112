//! Running a command in a live sandbox, and standing in for it as a supervisor does.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::enter::Entered;
use super::streams::{Loss, Streams};
use crate::error::{Cannot, Kind, Result, error};
use crate::protocol::channel::Incoming;
use crate::protocol::exec::{Exec, Visit};
use crate::protocol::messages::{Ending, Event, GRACE, Order, Usage};
use crate::supervisor::descriptors;
use crate::supervisor::job_control::{FORWARDED, Front, JobControl};
use crate::supervisor::patience::Patience;
use crate::supervisor::terminal::Terminal;
use crate::sys::{inherited, poll, signal};

/// The command has succeeded, and its input or output was cut off by an error.
const INCOMPLETE: u8 = 123;

/// How long after the command must have ended we go on waiting for its monitor to say so.
const SLACK: Duration = Duration::from_secs(2);

pub struct Command {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub directory: PathBuf,
    pub timeout: Option<Duration>,
}

/// An error means that the command never started.
pub fn run(
    sandbox: &Entered,
    Command { argv, mut env, directory, timeout }: Command,
    usage: &mut Usage,
) -> Result<Ending> {
    let mut descriptors = descriptors::inherited(&[])?;
    let terminal = if sandbox.has_terminals { Terminal::find(&mut descriptors)? } else { None };
    // The sandbox may have been started from another kind of terminal, or from none.
    env.splice(
        ..0,
        std::env::var_os("TERM").filter(|_| terminal.is_some()).map(|kind| ("TERM".into(), kind)),
    );
    let (mut streams, given) = Streams::new(descriptors)?;
    let (numbers, fds) = given.into_iter().unzip();
    let (ignored, blocked) = (inherited::ignored_signals(), signal::block_only(FORWARDED));
    let spec = terminal.as_ref().map(|terminal| terminal.spec.clone());
    let directory = directory.into();
    let exec = Exec { argv, env, directory, timeout, blocked, ignored, terminal: spec, numbers };
    sandbox.ask_for(&Visit::Command(exec), fds)?;
    // So that a pipe ends when the command closes its end.
    let _ = inherited::release([0, 1]);

    let (monitor, patience) = (&sandbox.monitor, Patience::of(timeout));
    crate::supervisor::stderr::share(patience);
    let (mut job, mut has_started) = (JobControl::new(monitor, terminal, patience)?, false);
    let mut overdue = None;
    let ending = loop {
        let mut interests = streams.interests();
        interests.extend(overdue.as_ref().map(|timer| PollFd::new(timer, PollFlags::IN)));
        job.wait(interests);
        streams.pump();
        match monitor.receive() {
            Incoming::Message(Event::Ended(ending), _) => break ending?,
            Incoming::Message(Event::Used(used), _) => *usage = used,
            Incoming::Message(event, fds) => {
                if !std::mem::replace(&mut has_started, true) {
                    overdue = timeout.map(|limit| timer(limit + GRACE + SLACK)).transpose()?;
                }
                job.hear(&event, fds)?;
            }
            // The monitor has been stopped. Our leaving continues it, and it then ends the command.
            Incoming::Nothing if overdue.as_ref().is_some_and(has_expired) => break Ending::TimedOut,
            Incoming::Nothing => job.follow_stop(None),
            _ if has_started => {
                break Ending::Broken(error!(
                    "{} has ended, or the command's monitor was killed",
                    sandbox.name
                ));
            }
            _ => return Err(error!("cannot enter {}: it has ended", sandbox.name).of_kind(Kind::NotRunning)),
        }
    };
    let interrupts = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
    let interrupts = signal::Set::of(&interrupts).without(&ignored.iter().collect::<Vec<_>>());
    let (mut left, loss) = streams.finish(patience, interrupts);
    left.extend(job.finish());
    let _ = monitor.send(&Order::Stop, &left.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    // A command that wrote to our streams itself would have met the same end.
    Ok(match (ending, loss) {
        (Ending::Exited(_), Some(Loss::Signal(number))) => Ending::Signalled(number),
        (Ending::Exited(_), Some(Loss::TimedOut)) => Ending::TimedOut,
        (Ending::Exited(0), Some(Loss::Error)) => Ending::Exited(INCOMPLETE),
        (ending, _) => ending,
    })
}

/// It becomes readable after that long.
fn timer(after: Duration) -> Result<OwnedFd> {
    let timer =
        time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).cannot("set a timer")?;
    let it_value = Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos().into() };
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).cannot("set a timer").map(|_| timer)
}

fn has_expired(timer: &OwnedFd) -> bool {
    !poll::ready(timer, PollFlags::IN, Some(Instant::now())).is_empty()
}
