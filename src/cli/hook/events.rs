//! What the hook does for each of Claude Code's events.

use std::path::PathBuf;

use super::settle::{self, Urgency};
use super::state::{Agent, Claude};
use super::{
    Answer, Hook, approved, bash, briefing, claims, delegation, directories, lasting, outputs, tools,
    transcript,
};
use crate::error::{Result, error};
use crate::paths::RealPath;
use crate::work::inline;

pub fn answer(hook: &Hook) -> Result<Answer> {
    let claude = || Claude::find(&hook.places, &hook.input.session_id);
    let (event, input) = (hook.input.hook_event_name.as_str(), &hook.input);
    // Only the main agent's hooks speak on the user's screen.
    let with_news =
        |answer| Answer { for_user: claude().map(|it| it.take_news()).unwrap_or_default(), ..answer };
    let call = match (event, &input.agent_id) {
        ("SessionStart", _) => return directories::greet(hook),
        ("FileChanged", _) => return directories::explain_failed_command(hook),
        ("DirectoryAdded", _) => return directories::add(hook, &claude()?),
        ("SessionEnd", _) => return end_session(hook, &claude()?),
        ("PreToolUse" | "PreSkillShellCommand", None) => return bash::of_main_agent(hook).map(with_news),
        ("Stop", None) => {
            // A failure here would keep the main agent from stopping.
            let _ = claude().and_then(|claude| claims::forget_main_agents(&claude));
            return Ok(with_news(Answer::default()));
        }
        ("SubagentStart", Some(_)) => start,
        ("SubagentStop", Some(_)) => stop,
        ("PreToolUse", Some(_)) => use_tool,
        ("PreSkillShellCommand", Some(_)) => run_skill_line,
        _ => return Ok(Answer::default()),
    };
    let claude = claude()?;
    let [id, kind] = [&input.agent_id, &input.agent_type].map(|text| text.as_deref().unwrap_or_default());
    let (mut agent, _lock) = claude.lock_agent(id, kind)?;
    (agent.record.is_stopped, agent.record.session_id) = (false, input.session_id.clone());
    outputs::locate_results(hook, &mut agent);
    // Before a claim can name it.
    agent.save()?;
    let answer = call(hook, &claude, &mut agent);
    agent.save().and(answer)
}

fn start(hook: &Hook, claude: &Claude, agent: &mut Agent) -> Result<Answer> {
    agent.record.has_started = true;
    let settled = settle::policy(hook, claude, agent, Urgency::Now)?;
    // Until its parent is known, the policy is narrower than it may turn out to be.
    let told = agent.record.ancestors.is_some().then(|| briefing::if_new(hook, agent, &settled.policy));
    Ok(Answer { for_agent: told.into_iter().flatten().collect(), ..Answer::default() })
}

fn run_skill_line(hook: &Hook, claude: &Claude, agent: &mut Agent) -> Result<Answer> {
    settle::policy(hook, claude, agent, Urgency::Now)?;
    bash::claim_skill_line(hook, claude, agent)
}

fn use_tool(hook: &Hook, claude: &Claude, agent: &mut Agent) -> Result<Answer> {
    let tool = hook.input.tool_name.as_deref().ok_or_else(|| error!("the hook's input has no tool_name"))?;
    let is_shell = bash::is_shell(hook)?;
    if !is_shell {
        outputs::note_call(hook, agent)?;
    }
    if !is_shell && !tools::JUDGED.contains(&tool) && !delegation::JUDGED.contains(&tool) {
        return Ok(Answer::default());
    }
    let settled = settle::policy(hook, claude, agent, Urgency::CanWait)?;
    let policy = approved::added_to(&hook.places, claude, agent, &settled.policy)?;
    let mut answer = match tool {
        _ if is_shell => bash::route(hook, claude, agent, &policy)?,
        _ if delegation::JUDGED.contains(&tool) => {
            delegation::judge(hook, claude, agent, &settled, &policy, tool)?
        }
        _ => tools::judge(hook, claude, agent, &policy, tool)?,
    };
    // Its policy has changed, or could not be told at its start.
    if agent.record.has_started {
        answer.for_agent.extend(briefing::if_new(hook, agent, &policy));
    }
    Ok(answer)
}

fn stop(hook: &Hook, claude: &Claude, agent: &mut Agent) -> Result<Answer> {
    let answer = hook.input.last_assistant_message.as_deref().unwrap_or_default();
    let persist = |directory: &PathBuf| {
        let authority = settle::policy(hook, claude, agent, Urgency::Fresh)?.policy.authority;
        let is_guarded =
            |path: &RealPath| authority.hidden.holds(path).or(authority.protected.holds(path)).is_some();
        inline::persist(answer, &hook.project, directory, &hook.places, &is_guarded).map(drop)
    };
    let persisted = hook.args.persist.iter().filter(|_| answer.contains("<file")).try_for_each(persist);
    // A sub-agent whose stop is blocked goes on working, and still needs its sandbox.
    if persisted.is_ok() || hook.input.stop_hook_active == Some(true) {
        agent.record.is_stopped = true;
        agent.record.is_awaited = has_running_child(hook, &agent.record.id);
        lasting::end_when_idle(&hook.places, claude, agent)?;
    }
    persisted.map(|()| Answer::default())
}

/// Claude Code takes a sub-agent up again when one that it has started in the background is done.
fn has_running_child(hook: &Hook, id: &str) -> bool {
    let tasks = hook.input.background_tasks.as_array().into_iter().flatten();
    let running = tasks.filter(|task| task["type"] == "subagent" && task["status"] == "running");
    let mut origins = running.filter_map(|task| transcript::origin(hook, task["id"].as_str()?));
    origins.any(|origin| origin.parent_agent_id.as_deref() == Some(id))
}

fn end_session(hook: &Hook, claude: &Claude) -> Result<Answer> {
    let ours = claude.agents()?.into_iter().filter(|agent| agent.record.session_id == hook.input.session_id);
    // `/clear` leaves the sub-agents in the background running.
    let is_cleared = hook.input.reason.as_ref().is_some_and(|reason| reason == "clear");
    let ours = ours.filter(|agent| !(is_cleared && lasting::is_busy(agent)));
    let ended: Vec<_> = ours.map(|agent| lasting::end(&hook.places, claude, &agent, true)).collect();
    claude.leave_session(&hook.input.session_id)?;
    ended.into_iter().collect::<Result<()>>().map(|()| Answer::default())
}
