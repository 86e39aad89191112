//! Making Ctrl-C wait while a transaction has files of its own, or git's locks, in the user's project.

use std::io;
use std::time::Instant;

use rustix::event::PollFlags;

use crate::sys::signal::{self, Queue, Set};
use crate::sys::{inherited, poll};

const ENDING: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// Dropping it leaves the signals blocked. So a command that has made its change goes on to report it.
pub struct Interruption {
    pending: Queue,
    blocked_before: Set,
}

impl Interruption {
    pub fn defer() -> io::Result<Self> {
        // An ignored signal is queued too while it is blocked, and under `nohup` SIGHUP must stop nothing.
        let (blocked_before, ignored) = (inherited::blocked_signals(), inherited::ignored_signals());
        let mut ending = ENDING.to_vec();
        ending.retain(|&number| !ignored.contains(number) && !blocked_before.contains(number));
        let pending = Queue::new(Set::of(&ending))?;
        ending.extend(blocked_before.iter());
        signal::block_only(Set::of(&ending));
        Ok(Self { pending, blocked_before })
    }

    /// Fails if a signal waits.
    pub fn check(&self) -> io::Result<()> {
        match poll::ready(&self.pending, PollFlags::IN, Some(Instant::now())).is_empty() {
            true => Ok(()),
            false => Err(io::ErrorKind::Interrupted.into()),
        }
    }

    /// A signal that waits ends this process now.
    pub fn allow(self) {
        signal::block_only(self.blocked_before);
    }
}

/// Runs `change`, which makes a transaction and reports it. A signal that waits afterwards has come too late.
/// The next one ends this process, which may be about to write to a pipe that nobody reads.
pub fn then_allow_signals<T>(change: impl FnOnce() -> T) -> T {
    let blocked_before = inherited::blocked_signals();
    let outcome = change();
    if let Ok(pending) = Queue::new(Set::of(&ENDING)) {
        while pending.discard() {}
    }
    signal::block_only(blocked_before);
    outcome
}
