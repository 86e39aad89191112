//! `sandbox-run [OPTIONS] -- COMMAND`.

use std::ffi::OsString;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::options::Options;
use crate::error::Result;
use crate::launch::{Ending, Needs, Outcome, diagnose};
use crate::policy::places::Places;
use crate::sys::signal;

const UNSAVED: u8 = 123;
const TIMED_OUT: u8 = 124;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// `afterwards` is called once the command has ended, before we end as it did.
pub fn run(
    options: Options,
    argv: Vec<OsString>,
    afterwards: impl FnOnce(&Places, &Needs) -> Result<()>,
) -> Result<u8> {
    let places = Places::find();
    let name = options.name.clone();
    let (mut sandbox, descriptors) = options.sandbox(&places, &argv)?;
    let directory = &sandbox.policy.working_dir;
    if directory.source.is_flag()
        && let Some(cut) = sandbox.policy.skipped.iter().find(|cut| cut.entry == directory.value.to_string())
    {
        tracing::info!("the working directory {} is read-only ({})", cut.entry, cut.reason);
    }
    let Outcome { ending, unsaved, needs } =
        sandbox.run(&places, name.as_deref(), argv.clone(), descriptors)?;
    afterwards(&places, &needs)?;
    Ok(match ending {
        Ending::Exited(0) if unsaved => UNSAVED,
        // A script's `#!/usr/bin/env` starts, and only then finds its interpreter missing.
        Ending::Exited(NOT_FOUND) => {
            diagnose::missing_program(&argv[0], &sandbox.policy, &places)
                .iter()
                .for_each(|error| tracing::error!("{error}"));
            NOT_FOUND
        }
        Ending::Exited(status) => status,
        Ending::Signalled(number) => die_by(number),
        Ending::TimedOut => {
            let limit = sandbox.policy.timeout.map(|timeout| timeout.value).unwrap_or_default();
            tracing::error!("timed out after {}", humantime::format_duration(limit));
            TIMED_OUT
        }
        Ending::CannotExec(errno) => {
            tracing::error!("{}", diagnose::exec(&argv[0], errno, &sandbox.policy, &places));
            if errno == libc::ENOENT { NOT_FOUND } else { NOT_EXECUTABLE }
        }
        Ending::Broken(error) => {
            tracing::error!("the command was killed: {error}");
            die_by(libc::SIGKILL)
        }
    })
}

/// Ends as the command did. The status is for PID 1, which cannot kill itself.
fn die_by(number: i32) -> u8 {
    // A core file would be ours, with the caller's whole environment in it.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    signal::set_ignored(number, false);
    signal::block_only(signal::Set::ALL.without(&[number]));
    let _ = signal::send(std::process::id().cast_signed(), number);
    128 + number as u8
}
