//! The process that seccomp shows the command's calls to before they run.
//!
//! For `--watch` and `learn` it predicts from the view which calls will be denied, since it never sees a
//! result. That enforces nothing. For an inner sandbox it is also the [`broker`], which does.
//!
//! It is in the sandbox's namespaces and under a filter. Of init's capabilities it keeps those that it takes
//! to read a path out of another process and to look that path up. If it ends, the calls fail.

mod broker;
mod memory;
mod predict;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use caps::Capability::{CAP_DAC_READ_SEARCH, CAP_SYS_PTRACE};
use rustix::event::{PollFd, PollFlags};

use self::broker::Broker;
pub use self::predict::{Attempt, Operation};
use crate::confine::filter::{Filter, Mounts};
use crate::confine::observed::OBSERVED;
use crate::confine::{capabilities, seccomp};
use crate::init::Bounds;
use crate::mounts::calls::open_root;
use crate::policy::{Held, Watching};
use crate::protocol::blob;
use crate::protocol::channel::{Channel, Incoming};
use crate::sys::notifications::{Answer, Listener};
use crate::sys::poll;

/// Of each kind of [`Attempt`], so that a program which probes many paths cannot crowd out real denials.
const MAX_PATHS: usize = 5000;

/// The first message on the channel has the listener, and each later one a new policy. It sends each
/// [`Attempt`] once.
pub fn main(supervisor: &Channel, policy: &OwnedFd, bounds: &Bounds, proc: Option<&OwnedFd>) -> Option<()> {
    let _ = rustix::thread::set_name(c"sandbox-watch");
    let is_broker = bounds.brokered.is_some();
    if !is_broker {
        capabilities::keep_only(&[CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH]).ok()?;
    }
    let mounts = if is_broker { Mounts::Any } else { Mounts::None };
    seccomp::install(&Filter { mounts, ..Filter::default() }.compile().ok()?).ok()?;
    let (root, mut held) = (open_root().ok()?, blob::unpack::<Held>(policy).ok()?);
    let broker = is_broker.then(|| Broker::new(&root, bounds.route.is_empty(), proc)).transpose().ok()?;
    let listener = Listener::new(supervisor.wait::<()>(None)?.1.pop()?);
    // The certain denials, and the others.
    let mut seen: [BTreeSet<Attempt>; 2] = Default::default();
    // The supervisor turns to a new observer when there is a new spawner. Our processes still need answers.
    let mut is_heard = true;
    loop {
        let mut fds = [PollFd::new(&listener, PollFlags::IN), PollFd::new(supervisor, PollFlags::IN)];
        poll::wait(&mut fds[..1 + usize::from(is_heard)], None);
        if !fds[1].revents().is_empty() {
            match supervisor.receive() {
                Incoming::Message((), mut fds) => held = blob::unpack(&fds.pop()?).ok()?,
                _ => is_heard = false,
            }
            continue;
        }
        // Otherwise no process is left that could make a call.
        fds[0].revents().contains(PollFlags::IN).then_some(())?;
        let Ok(call) = listener.next() else { continue };
        let is_watching = is_heard && held.policy.authority.watching.value != Watching::Nothing;
        for path in OBSERVED.iter().filter(|path| is_watching && path.0 == libc::c_long::from(call.data.nr)) {
            let Some(attempt) = predict::predict(&root, &held.policy, call.pid, path, &call.data.args) else {
                continue;
            };
            let seen = &mut seen[usize::from(attempt.lacks.is_some())];
            // While the call still waits, so that it is sent before the command can end.
            if seen.len() < MAX_PATHS && seen.insert(attempt.clone()) {
                let _ = supervisor.send_waiting(&attempt, &[]);
            }
        }
        let answer = broker.as_ref().map_or(Answer::Continue, |broker| broker.answer(&listener, &call));
        let _ = listener.answer(&call, answer);
    }
}
