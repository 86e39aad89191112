//! `sandbox-run hook claude`: a sandbox for each of Claude Code's sub-agents.
//!
//! Two kinds of process share the files that `state` describes. The hook decides: it settles a sub-agent's
//! policy, judges its file tools, and marks or wraps its shell commands. What Claude Code then runs for
//! such a command (`shell`, `command`) starts the sandbox if need be, and enters it.

mod approved;
mod bash;
mod bash_rules;
mod briefing;
mod claims;
mod command;
mod delegation;
mod directories;
mod events;
mod lasting;
mod marker;
mod outputs;
mod private_writes;
mod settings_dirs;
mod settle;
mod shell;
mod staging;
mod state;
mod tools;
mod transcript;
mod view;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::event::PollFlags;
use rustix::process::{PidfdFlags, Signal, WaitOptions};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::shell::PREFIX_NAME;
use crate::error::{Cannot, Result, error};
use crate::paths::RealPath;
use crate::policy::places::Places;
use crate::policy::resolve::launch_dir;
use crate::text::show;
use crate::work::inline;

/// The exit status that blocks a tool. After any other failure, Claude Code lets the tool run.
pub const BLOCK: u8 = 2;

/// Shorter than Claude Code's timeout for a hook, after which it would let the tool run.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Answer a hook of Claude Code. `setup claude` installs this
    Claude(Args),
    /// Claude Code's CLAUDE_CODE_SHELL_PREFIX
    #[command(hide = true)]
    ClaudeShell {
        #[arg(last = true, required = true)]
        script: OsString,
    },
    /// What the hook wraps a command in, where there is no prefix
    #[command(hide = true)]
    ClaudeExec { claude: String, agent: String, directory: PathBuf, command: OsString },
}

#[derive(clap::Args)]
pub struct Args {
    /// Use this profile for this type of sub-agent. The type `*` stands for all others [default: *=dev]
    #[arg(long, value_name = "TYPE=PROFILE", value_parser = assignment)]
    agent: Vec<(String, String)>,
    /// When a sub-agent stops, save the files in its answer to this directory
    #[arg(long, value_name = "DIR")]
    persist: Option<PathBuf>,
    /// Options of sandbox-run, for every sub-agent's sandbox
    #[arg(last = true, value_name = "OPTION")]
    options: Vec<OsString>,
}

impl Args {
    /// Fails unless `words` are arguments that the hook takes.
    pub fn check(words: &[String]) -> Result<()> {
        settle::parse::<Self>(words)
            .and_then(|args| settle::parse::<super::options::Options>(&args.options))
            .map(drop)
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(kind, profile)| !kind.is_empty() && !profile.is_empty());
    parts.map(|(kind, profile)| (kind.to_owned(), profile.to_owned())).ok_or("write TYPE=PROFILE")
}

#[derive(Deserialize)]
struct Input {
    hook_event_name: String,
    #[serde(default)]
    session_id: String,
    transcript_path: Option<PathBuf>,
    cwd: Option<PathBuf>,
    /// Present only when a sub-agent calls the tool.
    agent_id: Option<String>,
    agent_type: Option<String>,
    permission_mode: Option<String>,
    tool_name: Option<String>,
    tool_use_id: Option<String>,
    #[serde(default)]
    tool_input: Value,
    last_assistant_message: Option<String>,
    stop_hook_active: Option<bool>,
    #[serde(default)]
    background_tasks: Value,
    /// For SessionEnd.
    reason: Option<Value>,
    /// For DirectoryAdded.
    directory: Option<PathBuf>,
    /// For FileChanged.
    file_path: Option<PathBuf>,
}

struct Hook {
    args: Args,
    input: Input,
    places: Places,
    project: RealPath,
    /// Where the tool runs.
    cwd: RealPath,
}

pub fn run(command: Command) -> Result<u8> {
    match command {
        Command::Claude(args) => Ok(respond_in_child(args)),
        Command::ClaudeShell { script } => shell::run(&script),
        Command::ClaudeExec { claude, agent, directory, command } => {
            let places = Places::find();
            let claude = state::Claude::named(&places, &claude)?;
            command::run(&places, &claude, &claude.agent(&agent)?, directory, &command)
        }
    }
}

/// In a child process, so that a crash or a hang also blocks the tool.
fn respond_in_child(args: Args) -> u8 {
    let answer = || -> std::io::Result<Option<i32>> {
        let child = crate::sys::process::fork(CloneFlags::empty(), &[0, 1, 2], || respond(args))?;
        let ended = rustix::process::pidfd_open(child, PidfdFlags::empty())?;
        crate::sys::poll::ready(&ended, PollFlags::IN, Some(std::time::Instant::now() + TIMEOUT));
        rustix::process::kill_process(child, Signal::KILL)?;
        Ok(rustix::process::waitpid(Some(child), WaitOptions::empty())?
            .and_then(|(_, status)| status.exit_status()))
    };
    match answer() {
        Ok(Some(status @ 0..=2)) => status as u8,
        _ => {
            tracing::error!("the hook crashed, or gave no answer within {} seconds", TIMEOUT.as_secs());
            BLOCK
        }
    }
}

fn respond(args: Args) -> u8 {
    let mut failure = BLOCK;
    let answer = Hook::read(args).and_then(|hook| {
        // Blocking a stop makes the sub-agent continue. Blocking it again could loop for ever.
        if hook.input.stop_hook_active == Some(true) {
            failure = 1;
        }
        Ok(events::answer(&hook)?.into_json(&hook.input.hook_event_name))
    });
    answer
        .and_then(|answer| answer.map_or(Ok(0), |answer| super::print(format!("{answer}\n"))))
        .unwrap_or_else(|error| {
            tracing::error!("{error}");
            failure
        })
}

impl Hook {
    fn read(args: Args) -> Result<Self> {
        let text = crate::file::read_from(std::io::stdin(), 0, inline::MAX_BYTES).and_then(crate::file::text);
        let input: Input =
            serde_json::from_str(&text.cannot("read the hook's input")?).cannot("read the hook's input")?;

        input
            .cwd
            .iter()
            .try_for_each(|cwd| std::env::set_current_dir(cwd).cannot(format_args!("enter {}", show(cwd))))?;
        let (places, cwd) = (Places::find(), launch_dir()?);
        let project = places
            .variable("CLAUDE_PROJECT_DIR")
            .map_or(cwd.clone(), |project| places.tracer.trace(&cwd, project).real);
        Ok(Self { args, input, places, project, cwd })
    }

    fn text(&self, field: &str) -> Result<Option<&str>> {
        match self.input.tool_input.get(field) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) if !text.contains('\0') => Ok(Some(text)),
            Some(_) => Err(error!("tool_input.{field} must be a string without a NUL")),
        }
    }

    fn required(&self, field: &str) -> Result<&str> {
        self.text(field)?.ok_or_else(|| error!("the hook's input has no tool_input.{field}"))
    }

    /// Lets the call go on with another value for `field`.
    fn replace(&self, field: &str, value: &str) -> Answer {
        let mut input = self.input.tool_input.clone();
        input[field] = value.into();
        Answer { input: Some(input), ..Answer::default() }
    }
}

/// The default leaves the call to Claude Code's own rules.
#[derive(Default)]
struct Answer {
    /// `allow`, `ask` or `deny`, with the reason.
    decision: Option<(&'static str, String)>,
    input: Option<Value>,
    for_agent: Vec<String>,
    for_user: Vec<String>,
    /// For SessionStart: a file whose changes we want to hear of.
    watched: Option<String>,
}

impl Answer {
    fn deny(reason: impl Into<String>) -> Self {
        Self { decision: Some(("deny", reason.into())), ..Self::default() }
    }

    fn into_json(self, event: &str) -> Option<Value> {
        let lines = |lines: Vec<String>| (!lines.is_empty()).then(|| Value::from(lines.join("\n")));
        let object = |fields: &[(&str, Option<Value>)]| {
            let present = fields.iter().filter_map(|(key, value)| Some((*key, value.clone()?)));
            Some(present.collect::<Value>()).filter(|object| *object != json!({}))
        };
        let (decision, reason) = self.decision.unzip();
        let mut output = object(&[
            ("permissionDecision", decision.map(Value::from)),
            ("permissionDecisionReason", reason.map(Value::from)),
            ("updatedInput", self.input),
            ("additionalContext", lines(self.for_agent)),
            ("watchPaths", self.watched.map(|file| json!([file]))),
        ]);
        output.iter_mut().for_each(|output| output["hookEventName"] = event.into());
        object(&[("hookSpecificOutput", output), ("systemMessage", lines(self.for_user))])
    }
}
