//! The shape of the command line.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, CommandFactory, FromArgMatches, Parser};

use super::options::Options;

const EXAMPLES: &str = "\
Examples:
  sandbox-run -- bash                           a shell that can write only this directory
  sandbox-run -p ci -- make test                the same, without a network
  sandbox-run -p fleet -- git push              with ~/.netrc and your git identity
  sandbox-run --grant ../lib -e API_KEY -- agent
  sandbox-run --hide '**/.env' --timeout 10m -- agent
  sandbox-run start --name box                  a sandbox that lasts; then: exec box -- make
  sandbox-run explain -p review ~/.ssh          what is a path's access, and why?

Exit status is the command's, or: 123 its work could not be saved, 124 timeout,
125 the sandbox could not start, 126 not executable, 127 not found.";

/// Runs a command in a sandbox where it sees and changes only what its policy lists.
#[derive(Parser)]
#[command(
    name = "sandbox-run",
    version,
    after_help = EXAMPLES,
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
    pub run: Run,
}

#[derive(clap::Args)]
pub struct Run {
    /// Show diagnostics
    #[arg(short, long, global = true)]
    pub verbose: bool,
    /// Show only warnings and errors
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// Print the error that ends us as a line of JSON
    #[arg(long, global = true)]
    pub json_errors: bool,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub options: Options,
}

impl Cli {
    /// Only `-q`, `-v` and `--json-errors` may come before a subcommand. It would ignore a run's flag there, and so
    /// explain or check another policy than was meant.
    pub fn read() -> Result<Self, clap::Error> {
        let mut command = Self::command();
        let mut matches = command.try_get_matches_from_mut(std::env::args_os())?;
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
    /// Show the policy that these options give, or one path's access
    Explain(Box<super::explain::Args>),
    /// Try what this host can enforce, and name each obstacle
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Test isolation: try each expectation in the real sandbox
    Check(Box<super::check::Args>),
    /// Start a sandbox that lasts in the background, and print its name
    Start(Box<super::start::Args>),
    /// Run a command in a running sandbox
    Exec(Box<super::exec::Args>),
    /// Copy files into or out of a running sandbox
    Cp(super::cp::Args),
    /// Join the terminal of the command that `start` was given
    Attach {
        run: String,
        /// The key that detaches
        #[arg(long, value_name = "KEY", default_value = "ctrl-]", value_parser = super::console::control_key)]
        detach_key: u8,
    },
    /// Show the output so far of a sandbox that `start` made
    Logs {
        run: String,
        /// Go on until it ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Wait for a sandbox that `start` made to end, and exit with its status
    Wait {
        run: String,
        /// Print how it ended, as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the tree of running sandboxes
    Ps {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Watch the running sandboxes, and answer their requests by a key
    Top {
        /// Print one snapshot, as JSON
        #[arg(long)]
        json: bool,
    },
    /// End a sandbox (SIGTERM, and SIGKILL after 2 seconds) or a session
    Stop { run: String },
    /// Add a directory to a running sandbox and its sub-agents, or change its hosts
    Grant(super::grant::Args),
    /// Inside a sandbox, ask for a path or a host; status 0 granted, 1 refused, 2 still waiting
    Ask(super::ask::Args),
    /// List what sandboxes have asked for
    Requests(super::requests::Args),
    /// Grant a request
    Approve(super::answer::Approve),
    /// Turn a request down
    Refuse(super::answer::Refuse),
    /// List the runs that left work: rescued, or held back by --cow
    Runs {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a run's own changes as a patch for `git apply`
    Diff(super::diff::Args),
    /// Merge a run's work into the host's files: all of it, or on a conflict none
    Apply(super::apply::Args),
    /// Take an apply back, and hold its work again
    Undo(super::undo::Args),
    /// Delete a run's work
    Discard { run: String },
    /// Write the files that an agent returned inline, as <file path="...">...</file>
    Persist {
        /// The directory that the paths start at
        #[arg(long, value_name = "DIR")]
        into: std::path::PathBuf,
        /// The agent's answer [default: standard input]
        file: Option<std::path::PathBuf>,
    },
    /// Write a tool's integration into its config, and keep the rest
    Setup(super::setup::Args),
    /// Answer another tool's hook
    #[command(subcommand)]
    Hook(super::hook::Command),
    /// Run a command, then print the profile lines that its denials call for
    Learn(Box<super::learn::Args>),
    /// Inside a sandbox, join standard input and output to an allowed host, as ssh's ProxyCommand
    Connect { host: String, port: u16 },
    /// List and show profiles
    #[command(subcommand)]
    Profile(super::profile::Command),
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    #[command(hide = true)]
    Manual,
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
