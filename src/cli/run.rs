//! `sandbox-run [OPTIONS] -- COMMAND`.

use std::ffi::OsString;

use rustix::process::{DumpableBehavior, Pid, set_dumpable_behavior};

use super::options::Options;
use crate::error::{Result, error};
use crate::logger::lines::{Exit, words};
use crate::logger::tell_ceiling;
use crate::policy::places::Places;
use crate::protocol::log::{Denial, Denied};
use crate::protocol::messages::Ending;
use crate::supervisor::console::Detached;
use crate::supervisor::{Needs, Outcome, capacity, diagnose, owner, parent, stderr};
use crate::sys::signal;

const UNSAVED: u8 = 123;

/// `afterwards` is called once the command has ended, before we end as it did.
pub fn run(
    options: Options,
    argv: Vec<OsString>,
    afterwards: impl FnOnce(&Places, &Needs) -> Result<()>,
) -> Result<u8> {
    stderr::defer();
    supervise(options, argv, None, afterwards).map(|exit| end_as(&exit))
}

/// Returns when the run has ended, and all has been said.
pub fn supervise(
    mut options: Options,
    argv: Vec<OsString>,
    detached: Option<&mut Detached>,
    afterwards: impl FnOnce(&Places, &Needs) -> Result<()>,
) -> Result<Exit> {
    let places = Places::find();
    let name = options.name.clone();

    let owner = options.owner.and_then(Pid::from_raw).map(owner::follow).transpose()?;

    options.is_launch = true;
    let fitted = options.sandbox(&places, &argv);
    let (mut sandbox, descriptors) = fitted.inspect_err(|error| {
        let denial = |kind| Denial::of(kind, words(&argv).join(" "), error);
        if places.inside {
            parent::note_refusal(denial(Denied::Subagent))
        } else {
            tell_ceiling(denial(Denied::Launch))
        }
    })?;

    sandbox.owner = owner;

    let directory = &sandbox.policy.authority.working_dir;
    if directory.source.is_flag()
        && let Some(cut) =
            sandbox.policy.options.skipped.iter().find(|cut| cut.entry == directory.value.to_string())
    {
        tracing::info!("the working directory {} is read-only ({})", cut.entry, cut.reason);
    }
    let Outcome { ending, unsaved, needs, hint, deferred } =
        sandbox.run(&places, name.as_deref(), argv.clone(), descriptors, detached)?;
    stderr::flush();
    afterwards(&places, &needs)?;
    let (policy, limits) = (&sandbox.policy, &sandbox.policy.authority.limits);
    let complaint = match &ending {
        Ending::Exited(0) if unsaved => return Ok(Exit { status: Some(UNSAVED), ..Exit::of(Ok(&ending)) }),
        // A script's `#!/usr/bin/env` starts, and only then finds its interpreter missing.
        Ending::Exited(Exit::NOT_FOUND) => diagnose::missing_program(&argv[0], policy, &places),
        Ending::TimedOut => limits.timeout.as_ref().map(|limit| error!("timed out after {}", limit.value)),
        Ending::OutOfMemory => Some(match &limits.memory {
            Some(limit) => {
                error!("out of memory: the run was killed at its limit of {} ({})", limit.value, limit.source)
            }
            None => error!("out of memory: the kernel killed a process of the run"),
        }),
        Ending::CannotExec(errno) => Some(diagnose::exec(&argv[0], *errno, policy, &places)),
        Ending::Broken(error) => {
            Some(error!("the command was killed: {}", capacity::name_limit(error.clone())))
        }
        Ending::Exited(_) | Ending::Signalled(_) | Ending::Abandoned => None,
    };
    match (complaint, hint) {
        (Some(complaint), _) => tracing::error!("{complaint}"),
        (None, Some(hint)) => tracing::info!("{hint}"),
        (None, None) => {}
    }
    stderr::flush();
    deferred.leave_to_kernel();
    // We are about to exit, and freeing the policy piece by piece would only delay that.
    std::mem::forget(sandbox);
    Ok(Exit::of(Ok(&ending)))
}

/// Returns the status to exit with, unless we are to die by a signal.
pub fn end_as(exit: &Exit) -> u8 {
    stderr::flush();
    exit.signal.map_or(exit.code(), die_by)
}

/// Ends as the command did. The status is for PID 1, which cannot kill itself.
pub(super) fn die_by(number: i32) -> u8 {
    // A core file would be ours, with the caller's whole environment in it.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    signal::set_ignored(number, false);
    signal::block_only(signal::Set::ALL.without(&[number]));
    let _ = signal::send(std::process::id().cast_signed(), number);
    128 + number as u8
}
