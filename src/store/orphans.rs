//! Waiting for the sandbox of a runner that was killed.
//!
//! The runner's lock is free at once, but its init ends the command only when it next gets a processor. A
//! sweep before that would take the placeholders from under the command, and miss what it writes afterwards.

use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::sys::poll;

/// After this, the run is left for a later sweep.
const PATIENCE: Duration = Duration::from_secs(2);

/// An init that is killed closes its socket first, and only then does the kernel kill its PID namespace.
/// Nothing on the host tells of that without a process id, which could have gone stale.
pub(super) fn wait_for_last_processes() {
    std::thread::sleep(Duration::from_millis(20));
}

/// Whether no init listens at `socket`, or the one that does hangs up soon.
pub(super) fn has_init_gone(socket: &Path) -> bool {
    let connect = || {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let init = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        net::connect(&init, &SocketAddrUnix::new(socket)?).map(|()| init)
    };
    let hangs_up = |init| !poll::ready(init, PollFlags::empty(), Some(Instant::now() + PATIENCE)).is_empty();
    connect().ok().is_none_or(hangs_up)
}
