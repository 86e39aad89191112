//! `sandbox-run cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::FAILURE;
use crate::client::copy::{self, Side};
use crate::client::enter::Entered;
use crate::error::{Kind, Result, error};
use crate::policy::places::Places;
use crate::protocol::call::is_run_name;
use crate::protocol::exec::Visit;
use crate::protocol::messages::Event;

#[derive(clap::Args)]
pub struct Args {
    /// What to copy: RUN:PATH in a sandbox, a path of yours, or - for standard input
    source: OsString,
    /// Where to put it: RUN:PATH in a sandbox, a path of yours, or - for standard output
    target: OsString,
    /// When SOURCE is -, create TARGET's parent directories
    #[arg(long)]
    parents: bool,
    /// When SOURCE is -, refuse to replace a read-only file
    #[arg(long)]
    if_writable: bool,
}

pub fn run(Args { source, target, parents, if_writable }: Args) -> Result<u8> {
    if (parents || if_writable) && source != "-" {
        return Err(error!("--parents and --if-writable need - as SOURCE"));
    }
    let ((run, path), is_inward, ours) = match (in_sandbox(&source), in_sandbox(&target)) {
        (Some(inside), None) => (inside, false, &target),
        (None, Some(inside)) => (inside, true, &source),
        _ => {
            return Err(error!("one side of `cp`, and only one, must be RUN:PATH")
                .remedy("a path of ours that holds a colon can start with ./"));
        }
    };
    let places = Places::find();
    let ours = (ours != "-").then(|| Side::ours(&places, ours.as_ref())).transpose()?;
    let inside = open(&places, run, path, is_inward)?;
    let is_whole = match (ours, is_inward) {
        (None, true) => copy::from_stream(inside, parents, if_writable).map(|()| true),
        (None, false) => copy::to_stream(inside).map(|()| true),
        (Some(ours), true) => copy::tree(ours, inside),
        (Some(ours), false) => copy::tree(inside, ours),
    }?;
    Ok(if is_whole { 0 } else { FAILURE })
}

/// The side of a copy that is in the sandbox `run`.
pub fn open(places: &Places, run: &str, path: &Path, is_inward: bool) -> Result<Side> {
    let sandbox = Entered::new(places, run)?;
    sandbox.ask_for(&Visit::Copy { path: path.into(), is_inward }, Vec::new())?;
    loop {
        match sandbox.monitor.wait(None) {
            Some((Event::Started(_), _)) => return Ok(Side::inside(sandbox.monitor, path)),
            Some((Event::Ended(Err(error)), _)) => return Err(error),
            Some(_) => {}
            None => {
                return Err(error!("cannot enter {}: it has ended", sandbox.name).of_kind(Kind::NotRunning));
            }
        }
    }
}

fn in_sandbox(side: &OsStr) -> Option<(&str, &Path)> {
    let colon = side.as_bytes().iter().position(|&byte| byte == b':')?;
    let run = str::from_utf8(&side.as_bytes()[..colon]).ok().filter(|run| run.split('/').all(is_run_name))?;
    let path = Some(&side.as_bytes()[colon + 1..]).filter(|path| !path.is_empty()).unwrap_or(b".");
    Some((run, Path::new(OsStr::from_bytes(path))))
}
