//! The flags that read other tools' files.

use std::ffi::OsStr;
use std::path::PathBuf;

use clap::ValueHint::FilePath;
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::adapters::{claude, noolog, openclaw};
use crate::error::Result;
use crate::paths::RealPath;
use crate::policy::Policy;
use crate::policy::ceiling::Ceiling;
use crate::policy::places::Places;
use crate::policy::profile::Layer;
use crate::policy::resolve::working_dir_of;

/// clap's own refuses the empty path, which here stands for the bare flag.
fn any_path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(PathBuf::from)
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Use another tool's settings")]
pub struct Foreign {
    /// Apply Claude Code's settings. A project's own settings can add access only if you name their file as
    /// FILE
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true, default_missing_value = "", value_parser = any_path(), value_hint = FilePath)]
    claude_settings: Vec<PathBuf>,
    /// Apply OpenClaw's configuration
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true, default_missing_value = "", value_parser = any_path(), value_hint = FilePath)]
    openclaw: Vec<PathBuf>,
    /// Run as this OpenClaw agent, in its workspace
    #[arg(long, value_name = "ID")]
    openclaw_agent: Option<String>,
    /// For OpenClaw's plugin: the kind of session that the sandbox is for
    #[arg(long, hide = true, requires = "openclaw_agent")]
    openclaw_session: Option<openclaw::Session>,
    /// Take the working directory from a Noolog task. Give `-` to read the task from standard input, which is
    /// then passed on to the command
    #[arg(long, value_name = "FILE", value_hint = FilePath)]
    noolog_task: Option<PathBuf>,
    /// Let a Noolog middleware (a library or an executable) choose the working directory or block the run
    #[arg(long, value_name = "PATH", value_hint = FilePath)]
    middleware: Vec<PathBuf>,
    /// The hook has given the warnings for these files and flags, and each command need not repeat them
    #[arg(long, hide = true)]
    warned: bool,
    /// For the hook: the project, where relative options start and Claude Code's settings are
    #[arg(long, hide = true)]
    pub project: Option<PathBuf>,
    /// For the hook: a directory that Claude Code has been given besides the project
    #[arg(long, hide = true)]
    claude_dir: Vec<PathBuf>,
}

impl Foreign {
    /// Puts the files' layers into `layers`, before the one at `flags`. Returns what was taken from
    /// standard input.
    pub fn insert(
        mut self,
        layers: &mut Vec<Layer>,
        flags: usize,
        places: &Places,
        parent: Option<&Policy>,
        program: Option<&OsStr>,
    ) -> Result<Vec<u8>> {
        let (mut own, mut input) = (Vec::new(), Vec::new());
        let lists = [&mut self.claude_settings, &mut self.openclaw, &mut self.middleware];
        for path in lists.into_iter().flatten().chain(&mut self.noolog_task) {
            *path = places.argument(path);
        }
        if self.openclaw.is_empty() && self.openclaw_agent.is_some() {
            self.openclaw.push(PathBuf::new());
        }
        if !self.openclaw.is_empty() {
            own = openclaw::layers(
                &self.openclaw,
                self.openclaw_agent.as_deref(),
                self.openclaw_session,
                places,
            )?;
        }
        if self.noolog_task.is_some() || !self.middleware.is_empty() {
            if !places.inside
                && let Some(ceiling) = Ceiling::load()?
            {
                self.middleware.iter().try_for_each(|program| ceiling.check_middleware(program))?;
            }
            let (task, taken) = noolog::layers(self.noolog_task.as_deref(), &self.middleware)?;
            (own, input) = ([own, task].concat(), taken);
        }
        if !self.claude_settings.is_empty() || !self.claude_dir.is_empty() {
            let project = match &self.project {
                Some(project) => RealPath::new(project),
                None => working_dir_of([&layers[..flags], &own, &layers[flags..]].concat(), places, parent)?,
            };
            let launch = claude::Launch {
                project: &project,
                added: &self.claude_dir,
                profiles: &layers[..flags],
                program,
            };
            own.extend(claude::layers(&self.claude_settings, places, &launch)?);
        }
        layers.splice(flags..flags, own);
        layers[flags..].iter_mut().for_each(|layer| layer.profile.extra.is_warned = self.warned);
        Ok(input)
    }
}
