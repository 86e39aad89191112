//! Settling a sub-agent's policy.
//!
//! Resolving may walk the whole project, so its result is kept in the sub-agent's `policy` file, and used
//! for as long as the options, the profiles and the settings stay the same.

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, FromArgMatches};
use serde::{Deserialize, Serialize};

use super::state::{self, Agent, Claude};
use super::{Hook, directories, settings_dirs, transcript};
use crate::adapters::claude::user_directory;
use crate::cli::options::Options;
use crate::error::{Cannot, Error, Result, error};
use crate::paths::RealPath;
use crate::policy::Policy;
use crate::policy::excess::excess;
use crate::protocol::channel;
use crate::supervisor::parent;
use crate::text::{digest, show};

pub const FILE: &str = "policy";

/// More than Claude Code nests. It ends a chain of parents that leads in a circle.
const MAX_ANCESTORS: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct Settled {
    /// A digest of all that it was resolved from.
    pub inputs: String,
    pub profile: String,
    pub directories: Vec<RealPath>,
    pub options: Vec<OsString>,
    pub policy: Policy,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Claude Code writes the sub-agent's files only once we have answered.
    Now,
    CanWait,
    /// As `Now`, and with the guards expanded again.
    Fresh,
}

impl Settled {
    /// None also if another version of this program wrote it.
    pub fn read(file: &RealPath) -> Result<Option<Self>> {
        Ok(state::read_if_there(file)?.and_then(|bytes| channel::decode(&bytes).ok()))
    }

    pub fn write(&self, file: &RealPath) -> Result<()> {
        state::replace(file, &channel::encode(self).cannot("encode the policy")?)
    }
}

pub fn policy(hook: &Hook, claude: &Claude, agent: &mut Agent, urgency: Urgency) -> Result<Settled> {
    // Without what was approved for one sub-agent, which is nothing to the others.
    let parent = parent::find(&hook.places)?.map(|held| held.policy.inheritable().into_owned());
    let directories = directories::of(hook, claude, agent, parent.as_ref(), urgency)?;
    let ancestors = ancestors(hook, claude, agent, urgency)?;
    let mut profiles = Vec::new();
    for kind in [&agent.record.kind].into_iter().chain(ancestors.iter().map(|(_, kind)| kind)) {
        let profile = profile_of(hook, kind);
        profiles.extend((!profiles.contains(&profile)).then_some(profile));
    }

    let options = |profile| options(hook, &agent.name(), profile, &directories);
    let mut inputs = channel::encode(&parent).cannot("encode the parent's policy")?;
    for options in profiles.iter().copied().map(options) {
        let (_, layers, _) = parse::<Options>(&options)?.layers(&hook.places, &[], parent.as_ref())?;
        inputs.extend(format!("{options:?} {layers:?}").bytes());
    }
    let (inputs, file) = (digest(&inputs), agent.path.join(FILE));
    let known = Settled::read(&file)?.filter(|known| known.inputs == inputs && urgency != Urgency::Fresh);
    if let Some(known) = known {
        return Ok(known);
    }

    let resolve = |profile| {
        let options = options(profile);
        let mut policy = parse::<Options>(&options)?.sandbox(&hook.places, &[])?.0.policy;
        // They may hold a login, which is not to be written down.
        policy.authority.substitutes.values_mut().for_each(|(content, _)| content.clear());
        let (inputs, directories) = (inputs.clone(), directories.clone());
        Ok(Settled { inputs, profile: str::to_owned(profile), directories, options, policy })
    };
    let settled = narrowest(profiles.into_iter().map(resolve).collect::<Result<_>>()?)?;
    settled.write(&file).map(|()| settled)
}

/// A sub-agent never holds more than those above it. The first of `candidates` is that of its own type.
fn narrowest(mut candidates: Vec<Settled>) -> Result<Settled> {
    // Variables can be taken away singly, and `review` passes on one that `dev` does not.
    let surplus_variables = |(index, one): (usize, &Settled)| {
        let others = candidates.iter().filter(|other| other.profile != one.profile);
        let surplus: Vec<_> = others.flat_map(|other| surplus(&one.policy, &other.policy)).collect();
        let is_variable =
            |name: &String| one.policy.authority.variables.inherit.iter().any(|entry| entry.value == *name);
        surplus.iter().all(is_variable).then_some((index, surplus))
    };
    let Some((index, variables)) = candidates.iter().enumerate().find_map(surplus_variables) else {
        let names =
            candidates.iter().map(|one| show(&one.profile).to_string()).collect::<Vec<_>>().join(", ");
        let error = error!("this sub-agent and those above it have the profiles {names}");
        return Err(error.remedy("none is within the others, so the main agent must start it"));
    };
    let mut chosen = candidates.swap_remove(index);
    chosen.options.extend(variables.iter().map(|name| format!("--withhold={name}").into()));
    chosen.policy.authority.variables.withheld.extend(variables);
    Ok(chosen)
}

/// The paths, hosts, variables and settings that `policy` holds beyond `bound` on this host.
pub fn surplus(policy: &Policy, bound: &Policy) -> impl Iterator<Item = String> + use<> {
    let found = excess(policy, bound, rustix::process::geteuid().is_root());
    found.into_iter().filter(|excess| excess.is_certain).map(|excess| excess.subject)
}

/// Without Claude Code's word on who started it, each sub-agent that has started any counts as its parent.
fn ancestors(
    hook: &Hook,
    claude: &Claude,
    agent: &mut Agent,
    urgency: Urgency,
) -> Result<Vec<(String, String)>> {
    if let Some(known) = &agent.record.ancestors {
        return Ok(known.clone());
    }
    let mut suspects = Vec::new();
    for other in
        claude.agents()?.into_iter().filter(|other| other.record.has_delegated && other.key != agent.key)
    {
        suspects.push((other.record.id, other.record.kind));
        suspects.extend(other.record.ancestors.into_iter().flatten());
    }
    let read = || {
        let (mut chain, mut next) = (Vec::new(), transcript::origin(hook, &agent.record.id)?.parent_agent_id);
        while let Some(id) = next.filter(|_| chain.len() < MAX_ANCESTORS) {
            let origin = transcript::origin(hook, &id)?;
            chain.push((id, origin.agent_type));
            next = origin.parent_agent_id;
        }
        Some(chain)
    };
    let can_wait = urgency == Urgency::CanWait;
    let recorded = if can_wait && !suspects.is_empty() { transcript::wait_for(hook, read) } else { read() };
    let is_final = recorded.is_some() || can_wait || suspects.is_empty();
    let ancestors = recorded.unwrap_or(suspects);
    agent.record.ancestors = is_final.then(|| ancestors.clone());
    Ok(ancestors)
}

fn profile_of<'a>(hook: &'a Hook, kind: &str) -> &'a str {
    let assigned = |kind: &str| hook.args.agent.iter().rfind(|(listed, _)| listed == kind);
    assigned(kind).or(assigned("*")).map_or("dev", |(_, profile)| profile)
}

/// The project, even from a directory below it or an added one, unless that is a worktree of its own.
fn working_dir<'a>(hook: &'a Hook, added: &[RealPath]) -> &'a Path {
    let mut above = hook.cwd.ancestors().take_while(|above| above.starts_with(&hook.project));
    let is_added = added.iter().any(|directory| hook.cwd.starts_with(directory));
    let elsewhere = if is_added { &hook.project } else { &hook.cwd };
    above.find(|above| *above == &*hook.project || above.join(".git").exists()).unwrap_or(elsewhere)
}

fn options(hook: &Hook, session: &str, profile: &str, added: &[RealPath]) -> Vec<OsString> {
    let working_dir = working_dir(hook, added);
    let mut own: Vec<(&str, OsString)> = vec![
        ("--project", hook.project.clone().into()),
        ("-p", profile.into()),
        ("--cwd", working_dir.into()),
        ("--session", session.into()),
    ];
    own.extend(added.iter().map(|directory| ("--claude-dir", directory.clone().into())));
    // Claude Code loads hooks, skills and agents from these. One stays writable if the sub-agent's worktree
    // is in it.
    let settings =
        [&hook.project].into_iter().chain(added).map(|directory| directory.join(settings_dirs::NAME));
    // The user's has the hook's scripts, and the transcripts that it goes by.
    let users = hook.places.tracer.trace(&hook.project, user_directory(&hook.places, &hook.project)).real;
    let settings =
        settings.chain(added.iter().any(|directory| users.starts_with(directory)).then_some(users));
    own.extend(settings.filter(|path| !working_dir.starts_with(path)).map(|path| ("--protect", path.into())));
    let own = own.into_iter().flat_map(|(flag, value)| [flag.into(), value]);
    own.chain(["--warned".into()]).chain(hook.args.options.iter().cloned()).collect()
}

pub fn parse<T: Args + FromArgMatches>(words: &[impl Into<OsString> + Clone]) -> Result<T> {
    let command = T::augment_args(clap::Command::new("hook")).no_binary_name(true).args_override_self(true);
    let parsed =
        command.try_get_matches_from(words.iter().cloned()).and_then(|found| T::from_arg_matches(&found));
    parsed.map_err(|usage| {
        let text = usage.to_string();
        Error::new(show(text.lines().next().unwrap_or_default().trim_start_matches("error: ")).to_string())
    })
}
