//! PID 1 of a sandbox. When it ends, for whatever reason, the kernel ends everything else.
//!
//! Init has capabilities and no Landlock, so it is kept small. It carries out plans and makes none, it
//! trusts nothing that comes from inside, and once the command runs it waits for nobody.

mod bounds;
mod calls;
mod children;
pub mod command;
mod grants;
mod guards;
mod inputs;
mod listeners;
mod namespaces;
mod overlays;
mod service;
mod setup;
pub mod tree;

use std::os::fd::OwnedFd;

use nix::sched::CloneFlags;

pub use self::bounds::Bounds;
use crate::error::Result;
use crate::protocol::channel::Channel;
use crate::protocol::log::Logs;
use crate::protocol::messages::{Ending, Event};
use crate::sys::process::BeforeExec;

/// A top-level init is forked into these. It makes the others itself, while its supervisor goes on.
pub const FIRST_NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWUSER.union(CloneFlags::CLONE_NEWPID);

/// A sub-agent's init is forked into all of these, so that its parent's mounts are copied while nothing
/// changes them. Every init makes the network namespace itself, if the plan has one.
const NAMESPACES: CloneFlags = FIRST_NAMESPACES.union(CloneFlags::from_bits_retain(
    libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP,
));

/// What is the same for every init of a tree.
#[derive(Clone, Copy)]
pub struct Config {
    pub landlock_abi: u32,
    pub uid: u32,
    pub gid: u32,
    /// The top-level supervisor's process id.
    pub runner: u32,
    /// False for `--isolation landlock`.
    pub has_namespaces: bool,
    // The code of the processes that init forks. It runs only after init's rights are given up, which
    // is why it is handed in and not imported.
    /// Installs the filters, forks the spawner and becomes the command, or returns why it did not.
    pub command: fn(&BeforeExec, &command::Confined<'_>) -> Result<Ending>,
    /// Gets its channel, the policy's blob, the bounds, and for root's broker a writable `/proc`.
    pub observer: fn(&Channel, &OwnedFd, &Bounds, Option<&OwnedFd>) -> Option<()>,
    /// Gets its channel, the supervisor's, the plan, and a writable `/proc`. See `network`.
    pub network: fn(&Channel, &Channel, &crate::protocol::plan::Plan, &OwnedFd) -> Option<()>,
}

/// What a sub-agent's init takes over from its parent's.
struct Parent<'a> {
    init: &'a Channel,
    /// The sub-agent's.
    name: &'a str,
    /// A writable `/proc`, for the id maps of all below us. Root's own is read-only.
    proc: &'a OwnedFd,
    limiter: Option<&'a Channel>,
    inbox: Option<&'a Channel>,
    bounds: &'a Bounds,
    logs: &'a Logs,
}

/// For a process that is new, in [`FIRST_NAMESPACES`] if it is to have any. `own_network`: it is
/// known already that the plan will not have the host's.
pub fn main(config: Config, supervisor: Channel, own_network: bool) -> u8 {
    run(config, supervisor, own_network, None)
}

fn run(config: Config, supervisor: Channel, own_network: bool, parent: Option<Parent<'_>>) -> ! {
    let mut logs = Logs::default();
    let mut supervisor = crate::protocol::outbox::Outbox::new(supervisor, Event::Dropped);
    let prepared = namespaces::prepare(&config, own_network, parent.as_ref());
    let ending = match setup::launch(config, &supervisor.channel, prepared, parent, &mut logs) {
        Ok(Ok(sandbox)) => Ok(service::serve(sandbox, &mut supervisor, &mut logs)),
        Ok(Err(ending)) => Ok(ending),
        Err(error) => Err(error),
    };
    // Gone before we say so: the supervisor is about to look at what they left behind.
    tree::kill_all();
    // With nothing left to guard, we can wait for slow readers. Their end, or our parent's, ends that.
    logs.write(crate::protocol::log::Entry::Exit(ending.clone()));
    supervisor.push(&Event::Used(crate::protocol::messages::Usage::of_children()));
    supervisor.push(&Event::Ended(ending));
    supervisor.drain(None);
    logs.drain(None);
    // The kernel closes what we hold when we exit, and then no descriptor can make us wait.
    crate::sys::process::exit(0)
}
