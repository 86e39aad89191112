//! The shape of the command line.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, CommandFactory, FromArgMatches, Parser};

use super::help;
use super::options::Options;

/// Run a command in a sandbox, where it can use only what you allow.
#[derive(Parser)]
#[command(
    name = "sandbox-run",
    version,
    override_usage = "sandbox-run [OPTIONS] -- COMMAND [ARG]...\n       sandbox-run SUBCOMMAND",
    subcommand_help_heading = "Subcommands",
    subcommand_negates_reqs = true,
    arg_required_else_help = true,
    args_override_self = true
)]
pub struct Cli {
    #[command(subcommand)]
    pub subcommand: Option<Subcommand>,
    #[command(flatten)]
    pub reporting: Reporting,
    #[command(flatten)]
    pub run: Run,
}

#[derive(clap::Args)]
pub struct Reporting {
    /// Show each step, for debugging
    #[arg(short, long, global = true)]
    pub verbose: bool,
    /// Show only warnings and errors
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// If sandbox-run itself fails, print the error as one line of JSON
    #[arg(long, global = true)]
    pub json_errors: bool,
}

#[derive(clap::Args, Default)]
pub struct Run {
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub options: Options,
}

// The two halves of `Cli`. Most of what clap costs is building the arguments that are not used.
#[derive(Parser)]
#[command(name = "sandbox-run", args_override_self = true)]
struct OnlyRun {
    #[command(flatten)]
    reporting: Reporting,
    #[command(flatten)]
    run: Run,
}

#[derive(Parser)]
#[command(name = "sandbox-run", args_override_self = true)]
struct OnlySubcommand {
    #[command(flatten)]
    reporting: Reporting,
    #[command(subcommand)]
    subcommand: Subcommand,
}

impl Cli {
    pub fn read() -> Result<Self, clap::Error> {
        let is_reporting = |word: &OsString| ["-q", "-v", "--json-errors"].iter().any(|flag| word == flag);
        let first = std::env::args_os().skip(1).find(|word| !is_reporting(word)).unwrap_or_default();
        let parsed = if first.as_encoded_bytes().starts_with(b"-") {
            OnlyRun::try_parse().map(|OnlyRun { reporting, run }| Self { subcommand: None, reporting, run })
        } else {
            OnlySubcommand::try_parse().map(|OnlySubcommand { reporting, subcommand }| Self {
                subcommand: Some(subcommand),
                reporting,
                run: Run::default(),
            })
        };
        // Help and most complaints need the whole grammar. A bad value may have come from a stream, which
        // cannot be read again.
        parsed.or_else(|error| {
            if error.kind() == ErrorKind::ValueValidation { Err(error) } else { Self::read_whole() }
        })
    }

    /// Only `-q`, `-v` and `--json-errors` may come before a subcommand. It would ignore a run's flag there, and so
    /// explain or check another policy than was meant.
    fn read_whole() -> Result<Self, clap::Error> {
        let mut command = Self::command();
        let mut matches = command.try_get_matches_from_mut(std::env::args_os()).map_err(help::improve)?;
        let is_of_a_run = |arg: &&Arg| {
            !arg.is_global_set()
                && matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let flag = command.get_arguments().find(is_of_a_run).map(Arg::to_string);
        if let (Some(name), Some(flag)) = (matches.subcommand_name(), flag) {
            let complaint = format!(
                "'{flag}' cannot come before the subcommand '{name}'\n  \
                 move it after '{name}', or to run a program of that name, write: -- {name}"
            );
            return Err(command.error(ErrorKind::ArgumentConflict, complaint));
        }
        Self::from_arg_matches_mut(&mut matches).map_err(|error| error.format(&mut command))
    }
}

// With `defer`, clap builds the arguments of a subcommand only if that one is used. A doc comment on
// a subcommand's `Args`, or on a struct that is flattened into it, would then replace the one below.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Subcommand {
    /// Show what a sandbox would allow, and why
    Explain(Box<super::explain::Args>),
    /// Check that sandboxes work on this machine
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Test that a policy allows and denies what you expect
    Check(Box<super::check::Args>),
    /// Start a sandbox in the background, and print its name
    Start(Box<super::start::Args>),
    /// Run a command in a running sandbox
    Exec(Box<super::exec::Args>),
    /// Copy files into or out of a running sandbox
    Cp(super::cp::Args),
    /// Connect your terminal to a background sandbox's command
    Attach {
        /// The sandbox's name, as `start` printed it
        run: String,
        /// The key that disconnects you and leaves the command running
        #[arg(long, value_name = "KEY", default_value = "ctrl-]", value_parser = super::console::control_key)]
        detach_key: u8,
    },
    /// Show a background sandbox's output so far
    Logs {
        /// The sandbox's name, as `start` printed it
        run: String,
        /// Keep printing new output until the sandbox ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Wait for a background sandbox, and exit with its status
    Wait {
        /// The sandbox's name, as `start` printed it
        run: String,
        /// Print how it ended, as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the running sandboxes and their sub-agents
    Ps {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Watch sandboxes live, and answer their requests
    Top {
        /// Print one snapshot, as JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop a sandbox, or end a session
    Stop {
        /// The sandbox's name, as `ps` shows it, or the session's
        run: String,
    },
    /// Give a running sandbox a directory, or change its hosts
    Grant(super::grant::Args),
    /// From inside a sandbox, ask for a path or a host
    Ask(super::ask::Args),
    /// List the requests that are waiting for an answer
    Requests(super::requests::Args),
    /// Give a sandbox what it asked for
    Approve(super::answer::Approve),
    /// Turn a request down
    Refuse(super::answer::Refuse),
    /// List the runs that left changes to review
    Runs {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a run's changes as a patch
    Diff(super::diff::Args),
    /// Merge a run's changes into your files
    Apply(super::apply::Args),
    /// Reverse an apply, and keep the changes for later
    Undo(super::undo::Args),
    /// Delete a run's changes
    Discard {
        /// The run's name, as `runs` shows it
        run: String,
    },
    /// Save the files that an agent wrote out in its answer
    Persist {
        /// The directory to save them in
        #[arg(long, value_name = "DIR")]
        into: std::path::PathBuf,
        /// The agent's answer, with each file as <file path="...">...</file> [default: standard input]
        file: Option<std::path::PathBuf>,
    },
    /// Make Claude Code or OpenClaw sandbox its sub-agents
    Setup(super::setup::Args),
    /// Answer another tool's hook (`setup` installs this)
    #[command(subcommand)]
    Hook(super::hook::Command),
    /// Run a command, and print the profile lines that it lacks
    Learn(Box<super::learn::Args>),
    /// From inside a sandbox, open a tunnel to an allowed host
    Connect {
        /// The host's name or address
        host: String,
        /// Its TCP port
        port: u16,
    },
    /// List and show profiles
    #[command(subcommand)]
    Profile(super::profile::Command),
    /// Print a tab-completion script for your shell
    Completions {
        /// Your shell
        shell: clap_complete::Shell,
    },
    /// Print the man page
    #[command(hide = true)]
    Manual {
        /// Write it to this directory instead, with a page for each subcommand
        #[arg(long, value_name = "DIR")]
        into: Option<std::path::PathBuf>,
    },
    /// The part of `check` that runs inside
    #[command(hide = true)]
    Probe,
    /// The part of `cp` that runs in an inner sandbox
    #[command(hide = true)]
    Copier { umask: u32, working_dir: std::path::PathBuf },
    /// The helper process of --middleware
    #[command(hide = true)]
    Middleware { path: std::path::PathBuf },
}
