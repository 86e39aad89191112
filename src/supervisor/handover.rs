//! Handing a run to its init. It takes two steps, so that init mounts while we do what only the command
//! waits for.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::Init;
use crate::error::{Cannot, Result};
use crate::policy::Held;
use crate::protocol::blob;
use crate::protocol::job::Launch;
use crate::protocol::messages::Order;
use crate::protocol::plan::{Action, Plan};

/// A sub-agent's overlays are mounted before its init is forked. If that fails, we hear of it later.
pub fn send_overlays(init: &Init, plan: &mut Plan) {
    let mut overlays = Vec::new();
    plan.steps.retain(|step| {
        let Action::Overlay { upper, work } = &step.action else { return true };
        overlays.push([&step.path, upper, work].map(Clone::clone));
        false
    });
    let _ = init.channel.send_waiting(&Order::Overlays(overlays), &[]);
}

/// Calls `meanwhile` as soon as init has the plan.
pub fn send_plan(
    init: &Init,
    launch: &Launch,
    held: &Held,
    attached: Vec<OwnedFd>,
    meanwhile: impl FnOnce(),
) -> Result<()> {
    // A sub-agent's init logs the policy at once. Any other has no use for it before its command starts.
    let is_needed_first = held.policy.authority.depth > 0;
    let pack_and_send = || {
        let blobs = [blob::pack(launch)?, if is_needed_first { blob::pack(held)? } else { blob::empty()? }];
        send(init, &Order::Launch, &blobs.iter().chain(&attached).map(AsFd::as_fd).collect::<Vec<_>>())?;
        meanwhile();
        if is_needed_first { Ok(()) } else { blob::pack_into(&blobs[1], held) }
    };
    pack_and_send().cannot("hand the run to its init")
}

pub fn start_command(init: &Init) -> Result<()> {
    send(init, &Order::Ready, &[]).cannot("start the command")
}

fn send(init: &Init, order: &Order, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    match init.channel.send_waiting(order, fds) {
        // Init has gone, and what it said before that tells why.
        Err(cause) if matches!(cause.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(()),
        sent => sent,
    }
}
