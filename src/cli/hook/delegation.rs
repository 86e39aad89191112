//! Judging the tools by which a sub-agent has something else act for it.
//!
//! A sub-agent that it starts needs no judging: `settle` gives that one no more than its parent has.

use std::path::{Component, Path};

use super::settle::{self, Settled};
use super::state::{Agent, Claude};
use super::{Answer, Hook, tools};
use crate::adapters::claude::{has_our_hook, user_directory};
use crate::error::Result;
use crate::paths::RealPath;
use crate::policy::Policy;
use crate::text::show;

pub const JUDGED: [&str; 7] =
    ["Agent", "Task", "Workflow", "Skill", "SendMessage", "CronCreate", "RemoteTrigger"];

const MAX_SKILL_BYTES: u64 = 4 << 20;

/// `policy` is that of `settled`, with what has been approved.
pub fn judge(
    hook: &Hook,
    claude: &Claude,
    agent: &mut Agent,
    settled: &Settled,
    policy: &Policy,
    tool: &str,
) -> Result<Answer> {
    let objection = match (tool, hook.text("isolation")?) {
        ("CronCreate" | "RemoteTrigger", _) => Some("That would run outside your sandbox.".to_owned()),
        ("SendMessage", _) => to_message(hook, claude, agent, settled)?,
        ("Skill", _) => to_skill(hook, settled)?,
        // Claude Code makes the worktree itself.
        (_, Some("worktree")) => tools::objection_to_writing(policy, &policy.authority.working_dir.value),
        (_, Some("remote")) => Some("A remote agent would run outside your sandbox.".to_owned()),
        _ => None,
    };
    // A skill can start a sub-agent too.
    agent.record.has_delegated |= objection.is_none() && tool != "SendMessage";
    Ok(objection.map_or_else(Answer::default, Answer::deny))
}

/// A message starts a sub-agent that has stopped again, with the policy that it had.
fn to_message(hook: &Hook, claude: &Claude, agent: &Agent, settled: &Settled) -> Result<Option<String>> {
    let to = hook.text("to")?;
    let is_ancestor = agent.record.ancestors.iter().flatten().any(|(id, _)| Some(id.as_str()) == to);
    for other in claude.agents()?.iter().filter(|other| Some(other.record.id.as_str()) == to) {
        let held = Settled::read(&other.path.join(settle::FILE))?;
        let is_within = |held: Settled| {
            held.profile == settled.profile || settle::surplus(&held.policy, &settled.policy).count() == 0
        };
        if other.record.is_stopped
            && !(is_ancestor && other.record.is_awaited)
            && !held.is_some_and(is_within)
        {
            return Ok(Some(
                "That agent has stopped, and holds more than you do, so you cannot start it again."
                    .to_owned(),
            ));
        }
    }
    Ok(None)
}

fn to_skill(hook: &Hook, settled: &Settled) -> Result<Option<String>> {
    let name = hook.required("skill")?.trim().trim_start_matches('/');
    let texts = definitions(hook, settled, name);
    if texts.iter().any(|text| has_hooks(text)) {
        return Ok(Some(format!(
            "The skill {} has hooks, which would run outside your sandbox.",
            show(name)
        )));
    }
    let has_lines = |text: &String| text.contains("!`") || text.contains("```!");
    let may_have_lines = texts.is_empty() || texts.iter().any(has_lines);
    Ok((may_have_lines && !has_our_hook("PreSkillShellCommand", &hook.places, &hook.project)?).then(|| {
        format!(
            "The skill {} may have shell lines, which would run outside your sandbox. \
             The user can have them confined with: sandbox-run setup claude",
            show(name)
        )
    }))
}

/// The text of each skill and command of this name, apart from those of plugins and of Claude Code itself.
fn definitions(hook: &Hook, settled: &Settled, name: &str) -> Vec<String> {
    let working =
        [&hook.project, &settled.policy.authority.working_dir.value].into_iter().chain(&settled.directories);
    let mut places: Vec<(RealPath, &str)> = vec![(user_directory(&hook.places, &hook.project), name)];
    for directory in working {
        places.push((directory.join(".claude"), name));
        // `apps/web:deploy` is a skill of that subdirectory's.
        places
            .extend(name.rsplit_once(':').map(|(below, name)| (directory.join(below).join(".claude"), name)));
    }
    let is_plain =
        Path::new(&name.replace(':', "/")).components().all(|part| matches!(part, Component::Normal(_)));
    let files = places.into_iter().filter(|_| is_plain).flat_map(|(top, name)| {
        [format!("skills/{name}/SKILL.md"), format!("commands/{}.md", name.replace(':', "/"))]
            .map(|file| top.join(file))
    });
    let read = |file: RealPath| {
        crate::file::read_regular(rustix::fs::CWD, &file.canonicalize().ok()?, MAX_SKILL_BYTES).ok()
    };
    files.filter_map(read).map(|(bytes, _)| String::from_utf8_lossy(&bytes).into_owned()).collect()
}

fn has_hooks(text: &str) -> bool {
    let front_matter = text.trim_start_matches('\u{feff}').trim_start().strip_prefix("---");
    let front_matter = front_matter.and_then(|rest| rest.split("\n---").next()).unwrap_or_default();
    let mut keys = front_matter.split(['\n', '{', ',']).filter_map(|line| Some(line.split_once(':')?.0));
    keys.any(|key| key.trim().trim_matches(['"', '\'']) == "hooks")
}
