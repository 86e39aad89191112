//! The process that writes `--events` and the audit log, so that a slow reader holds up nobody else.
//!
//! It hears from each sandbox of the tree on two connections: its init's, which is trusted, and its
//! supervisor's, which for a sub-agent is not. It reads what sub-agents send, so it confines itself.

pub mod lines;
pub mod sinks;
mod tree;

use std::os::fd::AsFd;
use std::time::SystemTime;

use self::lines::Line;
use self::sinks::Sinks;
use self::tree::Tree;
use crate::confine::filter::Filter;
use crate::confine::landlock::Ruleset;
use crate::confine::{capabilities, seccomp};
use crate::error::{Cannot, Result};
use crate::policy::ceiling::Ceiling;
use crate::policy::{Held, Sink};
use crate::protocol::channel::Channel;
use crate::protocol::job::Launch;
use crate::protocol::log::{Denial, Entry};
use crate::protocol::plan::Rights;
use crate::sys::signal;

/// Tells `init` whether the start is written, and `supervisor` of each later failure, as a `Result<()>`.
/// Returns when the run's exit is written.
pub fn main(
    sinks: Sinks,
    launch: &Launch,
    held: &Held,
    abi: u32,
    [supervisor, init]: [Channel; 2],
) -> Option<()> {
    let Held { policy, route, runner, .. } = held;
    let (now, depth) = (SystemTime::now(), policy.authority.depth);
    let start = Line::new(now, route, *runner, lines::start(launch, policy, depth));
    let started = confine(abi).and_then(|()| sinks.write(&start.text()));
    let _ = init.send(&started, &[]);
    started.ok()?;

    // We were forked with the supervisor's free pages, and may last for days.
    crate::sys::process::trim_heap();
    let failures = supervisor.try_clone().ok()?;
    Tree::new(sinks, launch, held, [supervisor, init]).follow(&failures);
    Some(())
}

/// For what is refused before there is a run whose log it could go to.
pub fn tell_ceiling(denial: Denial) {
    let _ = write_outside_run(&[], Entry::Denied(denial), Vec::new());
}

/// Writes one line to the ceiling's logs, and to those of an ended run's `earlier` ones that are still there.
pub fn write_outside_run(route: &[String], entry: Entry, mut earlier: Vec<Sink>) -> Result<()> {
    let ceilings = Ceiling::load()?.map(|ceiling| ceiling.logs()).transpose()?.unwrap_or_default();
    earlier.retain(|sink| ceilings.iter().all(|held| held.value != *sink));
    let sinks = Sinks::open(&ceilings)?.with_earlier(earlier)?;
    let line = |event| Line::new(SystemTime::now(), route, std::process::id(), event).text();
    lines::of(entry).map_or(Ok(()), |event| sinks.write(&line(event)))
}

fn confine(landlock_abi: u32) -> Result<()> {
    let _ = rustix::thread::set_name(c"sandbox-log");
    signal::block_only(signal::Set::ALL);
    // Nobody waits for the processes that `untrusted::close` starts.
    signal::set_ignored(libc::SIGCHLD, true);
    let mut ruleset = Ruleset::new(landlock_abi)?;
    let own = std::fs::File::open("/proc/self/fdinfo").cannot("open /proc/self/fdinfo")?;
    ruleset.allow(own.as_fd(), Rights::Read)?;
    capabilities::keep_only(&[])?;
    ruleset.enforce()?;
    let filter =
        Filter { forbid_network: true, forbid_unix_sockets: true, forbid_ipc: true, ..Filter::default() };
    seccomp::install(&filter.compile()?)
}
