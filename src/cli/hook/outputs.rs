//! A sub-agent's own long output.
//!
//! Claude Code keeps a command's output in `tasks/ID.output`, and a long result in `tool-results/ID.txt`, and
//! tells the model to look there. Those directories hold every agent's, so no sandbox is granted them.
//! `outputs/ID` in the sub-agent's directory says that these are its own, and holds the path of the first.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use nix::sched::CloneFlags;
use rustix::process::Signal;

use super::state::{self, Agent};
use super::view::View;
use super::{Hook, private_writes, transcript};
use crate::cli::cp;
use crate::client::copy;
use crate::error::{Cannot, Result};
use crate::paths::RealPath;
use crate::paths::inside::OWN_TIME;
use crate::policy::Verdict;
use crate::policy::places::Places;
use crate::protocol::call::is_run_name;

const TASKS: &str = "tasks";
const RESULTS: &str = "tool-results";
/// How far a copy may lag behind an output that is still growing.
const LAG: Duration = Duration::from_millis(50);

pub fn locate_results(hook: &Hook, agent: &mut Agent) {
    agent.record.results = transcript::session_directory(hook).map(|session| session.join(RESULTS));
}

/// For a tool that runs no command. Its result is named after the call.
pub fn note_call(hook: &Hook, agent: &Agent) -> Result<()> {
    let id = hook.input.tool_use_id.as_ref().filter(|id| is_run_name(id));
    id.map_or(Ok(()), |id| state::append(&agent.path.join("outputs").join(id), b""))
}

/// For a command. Its output is our own standard output.
pub fn note_stream(agent: &Agent) -> Result<()> {
    let file = std::fs::read_link("/proc/self/fd/1").ok();
    let file = file.filter(|file| file.parent().is_some_and(|parent| parent.ends_with(TASKS)));
    match file.as_ref().and_then(|file| Some((file, file.file_stem()?))) {
        Some((file, id)) => state::append(&agent.path.join("outputs").join(id), file.as_os_str().as_bytes()),
        None => Ok(()),
    }
}

/// The files that may hold the output with this id. None, unless it is the sub-agent's own.
fn files(agent: &Agent, id: &str) -> Result<Vec<RealPath>> {
    let noted = is_run_name(id).then(|| state::read_if_there(&agent.path.join("outputs").join(id)));
    let Some(stream) = noted.transpose()?.flatten() else { return Ok(Vec::new()) };
    let results = agent
        .record
        .results
        .iter()
        .flat_map(|results| ["txt", "json"].map(|kind| results.join(format!("{id}.{kind}"))));
    Ok(results.map(RealPath::new).chain(RealPath::from_normal(&stream)).collect())
}

/// `path` has no links left in it.
pub fn is_own(places: &Places, agent: &Agent, path: &RealPath) -> Result<bool> {
    let id = path.file_stem().and_then(|id| id.to_str()).unwrap_or_default();
    let is_it = |file: &RealPath| {
        places.tracer.trace(file, file.join("..")).real.join(file.file_name().unwrap_or_default()) == *path
    };
    Ok(files(agent, id)?.iter().any(is_it))
}

/// Copies those that `command` names to the same path in the sandbox, and keeps the copies up while we live.
pub fn bring_in(places: &Places, agent: &Agent, view: &View<'_>, command: &str) -> Result<()> {
    if !command.contains(TASKS) && !command.contains(RESULTS) {
        return Ok(());
    }
    let mut ids: Vec<_> = command.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).collect();
    ids.sort_unstable();
    ids.dedup();
    let mut copies = Vec::new();
    for file in ids.into_iter().map(|id| files(agent, id)).collect::<Result<Vec<_>>>()?.concat() {
        let Ok(original) = File::open(&file) else { continue };
        match view.policy.verdict(&file) {
            Verdict::Private(top) => {
                private_writes::pass_over(agent, view, &file)?;
                let below = file.strip_prefix(top).unwrap_or(&file);
                let pair = (original, copy::create(cp::open(places, &view.name, top, true)?, below)?);
                catch_up(&pair).cannot(format_args!("copy {file}"))?;
                copies.push(pair);
            }
            verdict if verdict.access().is_none() => tracing::warn!("only the Read tool can reach {file}"),
            _ => {}
        }
    }
    let kept: Vec<_> =
        copies.iter().flat_map(|(original, copy)| [original.as_raw_fd(), copy.as_raw_fd()]).collect();
    let parent = rustix::process::getpid();
    let follow = || {
        let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
        while rustix::process::getppid() == Some(parent) && copies.iter().try_for_each(catch_up).is_ok() {
            std::thread::sleep(LAG);
        }
        0
    };
    let follower =
        (!copies.is_empty()).then(|| crate::sys::process::fork(CloneFlags::empty(), &kept, follow));
    follower.transpose().map(drop).cannot("follow the output")
}

fn catch_up((original, copy): &(File, File)) -> io::Result<()> {
    io::copy(&mut &*original, &mut &*copy)?;
    // With this mode and time it is not rescued as work.
    copy.set_permissions(Permissions::from_mode(0o444))?;
    copy.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(OWN_TIME.unsigned_abs()))
}
