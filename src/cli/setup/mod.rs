//! `sandbox-run setup`: a file for each tool, which says what its config needs.

mod claude;
mod config_file;
mod edit;
mod openclaw;

use self::config_file::ConfigFile;
use self::edit::Edit;
use crate::error::{Cannot, Result, error};
use crate::policy::places::Places;
use crate::text::show;

#[derive(clap::Args)]
pub struct Args {
    /// The tool whose config to edit. Its other settings are kept
    tool: Tool,
    /// Print the config that would be written, and change nothing
    #[arg(long)]
    print: bool,
    /// Remove what `setup` added
    #[arg(long)]
    remove: bool,
    /// For claude only: arguments to pass to `hook claude` [default: the same as at the last setup]
    #[arg(last = true, value_name = "ARGUMENT", conflicts_with = "remove")]
    hook: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Tool {
    Claude,
    Openclaw,
}

pub fn run(args: Args) -> Result<u8> {
    let places = Places::find();
    if !args.print && (places.inside || places.landlock_run.is_some()) {
        return Err(error!("`setup` cannot change the host's config from inside a sandbox")
            .remedy("run it on the host"));
    }
    match args.tool {
        Tool::Claude => claude::run(&args, &places),
        Tool::Openclaw if !args.hook.is_empty() => Err(error!("only `setup claude` takes arguments")),
        Tool::Openclaw => openclaw::run(&args, &places),
    }
    .map(|()| 0)
}

impl Args {
    /// Adds, removes or prints, as the flags ask. Returns whether the file changed.
    fn carry_out(&self, file: &ConfigFile, edits: &[Edit]) -> Result<bool> {
        if self.print {
            let text = if self.remove { file.without(edits)?.unwrap_or_default() } else { file.with(edits)? };
            return super::print(text).map(|_| false);
        }
        let (has_changed, path) =
            (if self.remove { file.remove(edits) } else { file.add(edits) }?, show(&file.path));
        match (self.remove, has_changed) {
            (false, true) => tracing::info!("added sandbox-run to {path}"),
            (false, false) => tracing::info!("{path} has sandbox-run already"),
            (true, true) => tracing::info!("removed sandbox-run from {path}"),
            (true, false) => tracing::info!("{path} has nothing to remove"),
        }
        Ok(has_changed)
    }
}

/// This program's path, for a config to name: the tool may run with another `PATH`.
fn own_path() -> Result<String> {
    text_of(std::env::current_exe().cannot("find sandbox-run's own path")?)
}

fn text_of(path: std::path::PathBuf) -> Result<String> {
    path.into_os_string()
        .into_string()
        .map_err(|path| error!("cannot write {} in JSON: it is not UTF-8", show(&path)))
}
