//! Reaching every process of a sandbox.

use rustix::process::{Pid, WaitOptions};

use super::unshared;
use crate::sys::signal;

pub fn signal_all(number: i32) {
    // Only to PID 1 of our namespace does "everyone" mean the sandbox.
    if rustix::process::getpid().is_init() {
        let _ = signal::send(-1, number);
        return;
    }
    for child in unshared::children() {
        let leads_a_group = rustix::process::getpgid(Some(child)) == Ok(child);
        let _ = signal::send(
            if leads_a_group { -Pid::as_raw(Some(child)) } else { Pid::as_raw(Some(child)) },
            number,
        );
    }
}

/// Returns when no process is left. Without a PID namespace, each death may leave us orphans.
pub fn kill_all() {
    signal_all(libc::SIGKILL);
    while rustix::process::wait(WaitOptions::empty()).is_ok() {
        signal_all(libc::SIGKILL);
    }
}
