//! A sub-agent's sandbox, from its first command to its stop.
//!
//! In the sub-agent's directory, `running` is a copy of the `policy` that the sandbox has. `start` is
//! locked while that changes, and each command holds a shared lock on `busy`.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::process::{Signal, WaitOptions};

use super::settle::{self, Settled};
use super::state::{self, Agent, Claude};
use super::view::View;
use super::{claims, private_writes, settings_dirs, staging};
use crate::cli::options::Options;
use crate::cli::{FAILURE, grant, start};
use crate::client::enter::Entered;
use crate::client::{Running, live_policy};
use crate::error::{Cannot, Kind, Result, error};
use crate::paths::{RealPath, Tree};
use crate::policy::addition;
use crate::policy::guards::Guards;
use crate::policy::limits::Timeout;
use crate::policy::mask::Mask;
use crate::policy::places::Places;
use crate::policy::{Access, Authority, Policy, Role, Source};
use crate::supervisor::parent;
use crate::sys;

pub const RUNNING: &str = "running";

/// An interrupted sub-agent may never report its stop. A later command starts the sandbox again.
const MAX_IDLE: Timeout = Timeout(Duration::from_secs(3600));
/// Within the hook's own limit.
const PUTTING_AWAY: Duration = Duration::from_secs(12);
/// Claude Code takes a sub-agent up again when its background command ends, unless it has killed that.
const RESUMING: Duration = Duration::from_secs(3);

/// A stop leaves the sandbox up for as long as the file is open.
pub fn keep_up(agent: &Agent) -> Result<File> {
    let busy = state::open_lock(&agent.path.join("busy")).and_then(|busy| busy.lock_shared().map(|()| busy));
    busy.cannot(format_args!("lock {}", agent.path))
}

pub fn is_busy(agent: &Agent) -> bool {
    state::open_lock(&agent.path.join("busy")).is_ok_and(|busy| busy.try_lock().is_err())
}

/// `--timeout` among the hook's options is for each command.
pub fn timeout_of_commands(policy: &Policy) -> Option<Timeout> {
    policy.authority.limits.timeout.as_ref().filter(|limit| limit.source.is_flag()).map(|limit| limit.value)
}

/// Starts the sandbox if it is not running, and brings it up to `settled` if that has changed.
pub fn enter(places: &Places, claude: &Claude, agent: &Agent, settled: &Settled) -> Result<Entered> {
    let (name, running) = (agent.name(), agent.path.join(RUNNING));
    let starting = state::open_lock(&agent.path.join("start")).and_then(|lock| lock.lock().map(|()| lock));
    let _starting = starting.cannot(format_args!("lock {}", agent.path))?;
    let found = match (Entered::if_running(places, &claude.store, &name)?, Settled::read(&running)?) {
        (Some(entered), Some(old)) if old.inputs == settled.inputs => return Ok(entered),
        found => found,
    };
    let agents = claude.agents()?.into_iter().filter(|other| other.key != agent.key || found.0.is_some());
    let in_force = agents.filter_map(|other| Settled::read(&other.path.join(RUNNING)).transpose());
    let in_force = in_force.map(|other| Ok(other?.policy)).collect::<Result<Vec<_>>>()?;
    settings_dirs::make_missing(&claude.path, &settled.policy, &in_force)?;
    let entered = match found {
        (Some(entered), Some(old)) if widen(places, claude, &name, &old, settled) => entered,
        (outdated, _) => {
            state::remove_if_there(&running)?;
            if outdated.is_some() {
                drop(outdated);
                tracing::warn!(
                    "your sandbox restarts with a new policy: files stay, background processes end"
                );
                stop(places, claude, agent)?;
            }
            relay_messages(claude, agent)?;
            launch(places, claude, agent, settled)?
        }
    };
    settled.write(&running).map(|()| entered)
}

fn launch(places: &Places, claude: &Claude, agent: &Agent, settled: &Settled) -> Result<Entered> {
    let (name, mut options) = (agent.name(), settle::parse::<Options>(&settled.options)?);
    (options.name, options.timeout) = (Some(name.clone()), None);
    claude.own_session(&name)?;
    state::remove_if_there(&agent.path.join("relayed"))?;
    // From a child, so that the runner is not below us when Claude Code kills a command with all its
    // descendants.
    let has_started =
        in_child(|| start::run(start::Args::without_command(options, claude.pid(), Some(MAX_IDLE))));
    let entered = Entered::if_running(places, &claude.store, &name)?.filter(|_| has_started);
    let entered = entered.ok_or_else(|| error!("the sub-agent's sandbox did not start"))?;
    private_writes::pass_over_present(agent, &View::new(&claude.store, &name, &settled.policy))?;
    Ok(entered)
}

/// Runs a subcommand with no stream but standard error. Returns whether it succeeded.
fn in_child(subcommand: impl FnOnce() -> Result<u8>) -> bool {
    let child = sys::process::fork(CloneFlags::empty(), &[0, 1, 2], || {
        let prepared = rustix::process::set_parent_process_death_signal(Some(Signal::TERM));
        let prepared =
            prepared.map_err(Into::into).and_then(|()| close_streams(false)).cannot("open /dev/null");
        prepared
            .and_then(|()| subcommand())
            .inspect_err(|error| tracing::error!("{error}"))
            .unwrap_or(FAILURE)
    });
    let status = child.and_then(|child| Ok(rustix::process::waitpid(Some(child), WaitOptions::empty())?));
    status.is_ok_and(|status| status.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

fn close_streams(with_stderr: bool) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null))?;
    Ok(if with_stderr { rustix::stdio::dup2_stderr(&null) } else { Ok(()) }?)
}

/// If `new` is `old` with more directories, adds them to the running sandbox. Returns whether it now has
/// `new`.
fn widen(places: &Places, claude: &Claude, name: &str, old: &Settled, new: &Settled) -> bool {
    let (had, Authority { hidden, protected, alerts, grants, .. }) =
        (&old.policy.authority, &new.policy.authority);
    let is_new = |path: &RealPath| {
        !had.grants.contains_key(path) || new.directories.contains(path) && !old.directories.contains(path)
    };
    let added = grants.iter().filter(|(path, grant)| grant.role == Role::Work && is_new(path));
    let paths: Vec<_> = added.clone().map(|(path, _)| path).collect();
    if apart_from(had, &paths) != apart_from(&new.policy.authority, &paths) {
        return false;
    }
    if places.inside {
        return has_inherited(places, &new.policy, &paths);
    }
    // It also has what was approved since it started.
    let Some(live) = live_policy(&claude.store, false, name) else { return false };
    added.clone().all(|(path, grant)| {
        let guards = Guards {
            hidden: hidden.clone().around(path),
            protected: protected.clone().around(path),
            alerts: alerts.within(path).map(|(path, source)| (path.clone(), source.clone())).collect(),
        };
        // A live grant takes no access away.
        let left = addition::sparing(guards.clone(), &live);
        old.policy.verdict(path).access() <= Some(grant.access)
            && (&left.hidden, &left.protected) == (&guards.hidden, &guards.protected)
            && in_child(|| grant::with_guards(name, path.to_path_buf(), grant.access == Access::Read, guards))
    })
}

/// Nothing can be granted from inside a sandbox. What the host has granted to ours has reached the
/// sub-agent's too, but without the guards that only the hook asks for.
fn has_inherited(places: &Places, policy: &Policy, added: &[&RealPath]) -> bool {
    let (Ok(Some(parent)), authority) = (parent::find(places), &policy.authority) else { return false };
    added.iter().all(|&path| {
        let mut marks = authority.hidden.marks().within(path).chain(authority.protected.marks().within(path));
        parent.policy.authority.grants.get(path).is_some_and(|grant| grant.role == Role::Work)
            && policy.options.inherit_grants.value.access().min(parent.policy.reach(path))
                == policy.reach(path)
            && !marks.any(|(path, mark)| (mark.source.is_foreign() || mark.source.is_flag()) && path.exists())
    })
}

/// What must stay the same for a sandbox to go on: all but the `added` directories, who asked for each grant,
/// and what was found on disk.
fn apart_from(authority: &Authority, added: &[&RealPath]) -> Authority {
    let is_added = |path: &Path| added.iter().any(|directory| path.starts_with(directory));
    let mut authority = authority.clone();
    authority.grants.retain(|path, _| !added.contains(&path));
    authority.grants.values_mut().for_each(|grant| grant.source = Source::parent());
    let entries = &mut authority.guard_entries;
    entries.retain(|entry| {
        entry.anchor.as_ref().is_none_or(|anchor| !is_added(&Path::join(anchor, &entry.pattern)))
    });
    entries.iter_mut().for_each(|entry| entry.layer = 0);
    (authority.hidden, authority.protected) = (Mask::default(), Mask::default());
    (authority.alerts, authority.links, authority.substitutes, authority.to_make) = Default::default();
    authority
}

/// Passes on what the runner has said since the last time, such as that a host was refused.
pub fn relay_messages(claude: &Claude, agent: &Agent) -> Result<()> {
    let Some(mut console) = claude.store.read_console(&[agent.name()])? else { return Ok(()) };
    let (file, mut text) = (agent.path.join("relayed"), Vec::new());
    let offset =
        state::read_if_there(&file)?.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes);
    let read =
        console.output.seek(SeekFrom::Start(offset)).and_then(|_| console.output.read_to_end(&mut text));
    if read.cannot("read the runner's messages")? > 0 {
        state::replace(&file, &(offset + text.len() as u64).to_le_bytes())?;
        io::stderr().write_all(&text).cannot("write to standard error")?;
    }
    Ok(())
}

/// Returns when its work has been put away.
fn stop(places: &Places, claude: &Claude, agent: &Agent) -> Result<()> {
    let route = vec![agent.name()];
    let Some(console) = claude.store.read_console(&route)? else { return Ok(()) };
    if console.connect().is_some() {
        match Running::without_search(places)?.stop(&route) {
            Err(error) if error.kind != Kind::NotRunning => return Err(error),
            _ => {}
        }
    }
    console.wait_until(Instant::now() + PUTTING_AWAY)
}

/// For SubagentStop. A command in the background keeps the sandbox up until it ends or is killed.
pub fn end_when_idle(places: &Places, claude: &Claude, agent: &mut Agent) -> Result<()> {
    let is_final = !agent.record.is_awaited;
    let busy = state::open_lock(&agent.path.join("busy")).cannot(format_args!("lock {}", agent.path))?;
    if busy.try_lock().is_ok() {
        return end(places, claude, agent, is_final);
    }
    agent.save()?;
    let (name, record) = (&claude.name, &agent.record);
    let later = || -> Result<()> {
        let claude = Claude::named(places, name)?;
        loop {
            let busy = state::open_lock(&agent.path.join("busy")).cannot("lock")?;
            busy.lock().and_then(|()| busy.unlock()).cannot("lock")?;
            std::thread::sleep(RESUMING);
            // This fails if Claude Code has gone meanwhile, and the sandbox with it.
            claude.agent(&agent.key)?;
            let (agent, _lock) = claude.lock_agent(&record.id, &record.kind)?;
            match (agent.record.is_stopped, busy.try_lock()) {
                (false, _) => return Ok(()),
                (true, Ok(())) => return end(places, &claude, &agent, !agent.record.is_awaited),
                (true, Err(_)) => {}
            }
        }
    };
    let detach = || rustix::process::setsid().is_ok() && close_streams(true).is_ok();
    let waiter =
        sys::process::fork(CloneFlags::empty(), &[0, 1, 2], || u8::from(!detach() || later().is_err()));
    waiter.map(drop).cannot("wait for the sub-agent's commands")
}

/// Stops the sandbox, and if `is_final` rescues its home and `/tmp`. What there is to say is news for the
/// user.
pub fn end(places: &Places, claude: &Claude, agent: &Agent, is_final: bool) -> Result<()> {
    let mut said = tempfile::tempfile_in(&agent.path).cannot(format_args!("write in {}", agent.path))?;
    let stderr = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 3).cannot("keep standard error")?;
    rustix::stdio::dup2_stderr(&said).cannot("divert standard error")?;
    let ended = put_away(places, claude, agent, is_final);
    rustix::stdio::dup2_stderr(stderr).cannot("restore standard error")?;
    let mut news = Vec::new();
    said.rewind().and_then(|()| said.read_to_end(&mut news)).cannot("read our own messages")?;
    let _ = io::stderr().write_all(&news);
    claude.add_news(&news).and(ended)
}

fn put_away(places: &Places, claude: &Claude, agent: &Agent, is_final: bool) -> Result<()> {
    stop(places, claude, agent)?;
    state::remove_if_there(&agent.path.join(RUNNING))?;
    relay_messages(claude, agent)?;
    if is_final {
        staging::flush_for_good(claude, agent);
        claude.store.end_sessions(|session| session == agent.name())?;
        private_writes::forget(agent)?;
    }
    let is_down = |other: &Agent| {
        state::open_lock(&other.path.join("start")).is_ok_and(|lock| lock.try_lock().is_ok())
            && !other.path.join(RUNNING).exists()
    };
    if claude.agents()?.iter().all(is_down) {
        settings_dirs::remove_made(&claude.path)?;
    }
    claims::withdraw_all(claude, &agent.key)
}
