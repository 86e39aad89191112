//! The process between a parent's init and that of a sub-agent with `--cow`.
//!
//! In the sub-agent's user namespace the parent's guards are locked, and the kernel mounts no overlay on
//! a directory that has locked mounts in it. So the overlay is mounted here, in a copy of the parent's
//! mounts, and the sub-agent's init is forked from that.

use std::os::fd::RawFd;

use rustix::process::{Signal, WaitOptions, kill_process, waitpid};

use super::NAMESPACES;
use crate::error::{Cannot, Kind, Result, error};
use crate::mounts::calls::open_root;
use crate::mounts::overlay;
use crate::paths::inside::INSIDE_STATE;
use crate::protocol::channel::Channel;
use crate::protocol::messages::Order;
use crate::sys;

/// Returns when `init`, which gets the descriptors in `kept`, has ended.
pub fn run_over(supervisor: &Channel, kept: &[RawFd], init: impl FnOnce() -> u8) -> Result<()> {
    let malformed = || error!("the request for a sub-agent is malformed");
    let Some((Order::Overlays(overlays), _)) = supervisor.wait(None) else { return Err(malformed()) };
    for [path, upper, work] in &overlays {
        // An overlay would show what is under the guards in these two as well. The store has none.
        let is_in_store = upper.starts_with(INSIDE_STATE) && work.starts_with(INSIDE_STATE);
        is_in_store.then_some(()).ok_or_else(malformed)?;
        let mounted = open_root().and_then(|root| overlay::mount(&root, path, upper, work));
        mounted.cannot_at(Kind::OverlayMount, format_args!("mount an overlay on {path}"))?;
    }
    let pid = sys::process::fork(NAMESPACES, kept, init).cannot_at(Kind::Namespaces, "create namespaces")?;
    while matches!(waitpid(Some(pid), WaitOptions::UNTRACED), Ok(Some((_, status))) if status.stopped()) {
        let _ = kill_process(pid, Signal::CONT);
    }
    Ok(())
}
