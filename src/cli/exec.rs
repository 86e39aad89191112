//! `sandbox-run exec`.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Instant;

use clap::ValueHint::{DirPath, FilePath};
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::client::enter::Entered;
use crate::client::exec::{self, Command};
use crate::client::own_path;
use crate::error::{Result, error, reason};
use crate::logger::lines::{Exit, words};
use crate::paths::RealPath;
use crate::policy::limits::Timeout;
use crate::policy::places::Places;
use crate::protocol::messages::{Ending, Usage};
use crate::supervisor::report::{Report, Summary};
use crate::supervisor::stderr;
use crate::text::show;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The sandbox's name, as `ps` shows it
    run: String,
    /// Run the command in this directory of the sandbox [default: its working directory]
    #[arg(long, value_name = "DIR", value_hint = DirPath)]
    cwd: Option<PathBuf>,
    /// Set an environment variable for this command
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = OsStringValueParser::new().try_map(assignment))]
    env: Vec<(OsString, OsString)>,
    /// Read more variables from /dev/fd/N, so that other users cannot see them in the process list. Each is
    /// NAME=VALUE followed by a NUL byte
    #[arg(long, value_name = "STREAM")]
    env_from: Option<String>,
    /// Stop this command and everything it started after this long, as in 90s. The sandbox keeps running
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Timeout>,
    /// Write a JSON summary to this file when the command ends
    #[arg(long, value_name = "FILE", value_hint = FilePath)]
    report: Option<PathBuf>,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn assignment(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let bytes = text.as_bytes();
    let equals =
        bytes.iter().position(|&byte| byte == b'=').filter(|&at| at > 0).ok_or("it must be NAME=VALUE")?;
    Ok((OsStr::from_bytes(&bytes[..equals]).into(), OsStr::from_bytes(&bytes[equals + 1..]).into()))
}

fn assignments_in(stream: &str) -> Result<Vec<(OsString, OsString)>, String> {
    let bytes = super::inline_policy::read_descriptor(stream)?;
    let entries = bytes.split(|&byte| byte == 0).filter(|entry| !entry.is_empty());
    entries.map(|entry| Ok(assignment(OsStr::from_bytes(entry).into())?)).collect()
}

pub fn run(Args { run, cwd, mut env, env_from, timeout, report, command }: Args) -> Result<u8> {
    if let Some(stream) = env_from {
        env.extend(assignments_in(&stream).map_err(|why| error!("--env-from {}: {why}", show(&stream)))?);
    }
    stderr::defer();
    let places = Places::find();
    let open = |path: PathBuf| match RealPath::new(&path) {
        stream if path.is_absolute() && stream.is_own_stream() => Report::open(&stream),
        _ => Report::open_unfollowed(&own_path::resolve(&places, &path)?),
    };
    let (report, began, mut usage) = (report.map(open).transpose()?, Instant::now(), Usage::default());
    let (directory, limit) = (cwd.unwrap_or_default(), timeout.map(|timeout| timeout.0));
    let job = Command { argv: command.clone(), env, directory, timeout: limit };
    let sandbox = Entered::new(&places, &run);
    let name = sandbox.as_ref().map_or(run, |sandbox| sandbox.name.clone());
    let ending = sandbox.and_then(|sandbox| exec::run(&sandbox, job, &mut usage));

    let exit = Exit::of(ending.as_ref());
    report
        .into_iter()
        .for_each(|report| report.write(&Summary::new(&exit, &name, words(&command), began, usage)));
    complain(&ending?, &command[0], &name, timeout);
    Ok(super::run::end_as(&exit))
}

/// Says what the exit status does not of how `program` has ended in the sandbox `name`.
pub fn complain(ending: &Ending, program: &OsStr, name: &str, timeout: Option<Timeout>) {
    match ending {
        Ending::TimedOut => timeout.iter().for_each(|timeout| tracing::error!("timed out after {timeout}")),
        Ending::CannotExec(libc::ENOENT) => {
            tracing::error!("cannot run `{}`: not found in {name}", show(program))
        }
        Ending::CannotExec(errno) => {
            tracing::error!(
                "cannot run `{}`: {}",
                show(program),
                reason(io::Error::from_raw_os_error(*errno))
            );
        }
        Ending::Broken(error) => tracing::error!("the command was killed: {error}"),
        _ => {}
    }
}
