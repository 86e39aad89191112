//! Running one of a sub-agent's commands in its sandbox.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::settle::{self, Settled};
use super::state::{Agent, Claude};
use super::view::View;
use super::{approved, lasting, outputs, private_writes, shell, staging};
use crate::cli::{exec, run};
use crate::client::exec::Command;
use crate::error::{Result, error};
use crate::logger::lines::Exit;
use crate::policy::places::Places;
use crate::protocol::messages::Usage;
use crate::supervisor::stderr;

pub fn run(
    places: &Places,
    claude: &Claude,
    agent: &Agent,
    directory: PathBuf,
    command: &OsStr,
) -> Result<u8> {
    let _busy = lasting::keep_up(agent)?;
    let settled = Settled::read(&agent.path.join(settle::FILE))?;
    let settled = settled.ok_or_else(|| {
        error!("sandbox-run has been replaced since the hook ran").remedy("run the command again")
    })?;
    let argv: Vec<OsString> = vec![shell::tool_shell(places, ""), "-c".into(), "--".into(), command.into()];
    let (view, text) = (View::new(&claude.store, &agent.name(), &settled.policy), command.to_string_lossy());
    staging::flush(agent, &view)?;
    outputs::note_stream(agent)?;
    let sandbox = lasting::enter(places, claude, agent, &settled)?;
    outputs::bring_in(places, agent, &view, &text)?;

    stderr::defer();
    let timeout = lasting::timeout_of_commands(&settled.policy);
    let (program, limit) = (argv[0].clone(), timeout.map(|timeout| timeout.0));
    let job = Command { argv, env: Vec::new(), directory, timeout: limit };
    let ending = crate::client::exec::run(&sandbox, job, &mut Usage::default())?;
    exec::complain(&ending, &program, &sandbox.name, timeout);
    stderr::flush();
    // The command has run, so its status stands whatever comes of these.
    let tell = || {
        // The mount point of what was approved meanwhile is in the private home, and is no work.
        let policy = approved::added_to(places, claude, agent, &settled.policy)?;
        private_writes::tell(agent, &View::new(&claude.store, &view.name, &policy), &text)
    };
    let told = lasting::relay_messages(claude, agent).and(tell());
    told.unwrap_or_else(|error| tracing::warn!("{error}"));
    Ok(run::end_as(&Exit::of(Ok(&ending))))
}
