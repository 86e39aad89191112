//! The layout of `-h` and `--help`, and tips for usage errors. None of it runs for a valid command line.

use std::fmt::Write;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Args, Command, CommandFactory};

use super::args::Cli;
use super::options::Options;

const WIDTH: usize = 110;

/// Each task, with its subcommands.
const TASKS: [(&str, &[&str]); 7] = [
    ("Review changes", &["runs", "diff", "apply", "undo", "discard"]),
    ("Work in the background", &["start", "exec", "cp", "attach", "logs", "wait"]),
    ("Manage what is running", &["ps", "top", "stop", "grant"]),
    ("Ask for access, and answer", &["ask", "requests", "approve", "refuse"]),
    ("Write and test a policy", &["explain", "learn", "check", "profile"]),
    ("Work with other tools", &["setup", "hook", "persist", "connect"]),
    ("Get set up", &["doctor", "completions", "help"]),
];

/// The options of a run that `-h` shows, each with a shorter text than `--help` has.
const COMMON: [(&str, &str); 9] = [
    ("profile", "Start from dev (the default), ci or another"),
    ("grant", "Let the command read and write this path"),
    ("grant-ro", "Let the command read this path"),
    ("hide", "Make a path or glob unreadable"),
    ("cow", "Hold back its changes for you to review"),
    ("allow_host", "Allow this host, and block unlisted ones"),
    ("env", "Pass in or set an environment variable"),
    ("timeout", "Stop it after this long, as in 10m"),
    ("name", "Name the sandbox, for the subcommands"),
];

const EXAMPLES: &str = "\
Examples:
  sandbox-run -- claude                     an agent, without your other keys
  sandbox-run -p ci -- make test            no network
  sandbox-run --cow --name try -- claude    then: sandbox-run diff try";

const MORE_EXAMPLES: &str = "
  sandbox-run -p fleet -- git push          with your logins from ~/.netrc
  sandbox-run --hide '**/.env' -- bash      without the project's secrets
  sandbox-run start --name box              then: sandbox-run exec box -- make
  sandbox-run explain -p review ~/.ssh      can it read this path, and why?

Exit status is the command's own, or:
  123  the command succeeded, but its work could not be saved
  124  it timed out
  125  sandbox-run itself failed, and the command never started
  126  the command is not executable
  127  the command was not found";

const SEE_MORE: &str = "Use --help to see every option.";

/// What a subcommand's help ends with.
fn notes(subcommand: &str) -> Option<&'static str> {
    Some(match subcommand {
        "runs" => {
            "A run leaves changes if it had --cow, or if it left files in its private home or /tmp. They are \
             kept until you apply or discard them."
        }
        "diff" => {
            "The patch compares with what the run started from, so it leaves out your own later edits. \
             `git apply` accepts it."
        }
        "apply" => {
            "Edits that you made in the meantime are merged with the run's. If there is a conflict, nothing \
             is changed and the exit status is 1. `undo` reverses an apply."
        }
        "start" => {
            "Example:\n  sandbox-run start --name box -p ci --idle 30m\n  sandbox-run exec box -- make\n  \
             sandbox-run stop box"
        }
        "exec" => "Example:\n  sandbox-run exec box --timeout 10m -- make test",
        "cp" => "Example:\n  sandbox-run cp box:/tmp/build.log .",
        "stop" => "Its processes get SIGTERM, and SIGKILL 2 seconds later.",
        "grant" => {
            "Sub-agents that inherit from the sandbox get the same.\n\n\
             Example:\n  sandbox-run grant box ../lib --ro"
        }
        "ask" => {
            "Exit status is 0 if it is granted, 1 if it is refused, and 2 if nobody has answered yet.\n\n\
             Example:\n  sandbox-run ask --grant-ro ../lib --why 'it has the schema' --wait 5m"
        }
        "explain" => "Examples:\n  sandbox-run explain -p ci\n  sandbox-run explain -p ci ~/.netrc",
        "learn" => "Example:\n  sandbox-run learn -p ci -- make",
        "check" => {
            "Each expectation is tried in a real sandbox. Exit status is 0 if all pass, and 1 if not.\n\n\
             Example:\n  sandbox-run check -p ci --can-write . --cannot-read ~/.ssh"
        }
        "connect" => "The tunnel uses standard input and output, so it works as ssh's ProxyCommand.",
        "doctor" => {
            "It starts trial sandboxes, and says what stands in the way or cannot be enforced. Exit status is \
             1 if no sandbox can start."
        }
        _ => return None,
    })
}

/// Takes what clap would print in place of running anything: help, or a complaint.
pub fn improve(outcome: clap::Error) -> clap::Error {
    match outcome.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => lay_out(outcome),
        ErrorKind::UnknownArgument => suggest_dashes(outcome),
        _ => outcome,
    }
}

/// A newcomer's first mistake is `sandbox-run claude`.
fn suggest_dashes(mut complaint: clap::Error) -> clap::Error {
    let part = |kind| complaint.get(kind).map(ToString::to_string).unwrap_or_default();
    let word = part(ContextKind::InvalidArg);
    if !word.starts_with('-') && part(ContextKind::Usage).contains("COMMAND") {
        let tip = format!("to run it as a command, put -- before it: -- {word}");
        let is_first = std::env::args_os().nth(1).is_some_and(|first| first == *word);
        let mut names = TASKS.iter().flat_map(|(_, names)| *names).filter(|_| is_first);
        let meant = names.find(|name| strsim::damerau_levenshtein(name, &word) == 1);
        let tips =
            meant.map(|name| format!("did you mean the subcommand '{name}'?")).into_iter().chain([tip]);
        complaint.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips.map(Into::into).collect()));
    }
    complaint
}

fn lay_out(help: clap::Error) -> clap::Error {
    let mut words = std::env::args_os().skip(1).take_while(|word| word != "--");
    let is_full = words.any(|word| word == "--help" || word == "help");
    laid_out(is_full).try_get_matches().err().filter(|again| again.kind() == help.kind()).unwrap_or(help)
}

pub fn for_man_page() -> Command {
    Cli::command().after_help(format!("{EXAMPLES}{MORE_EXAMPLES}"))
}

fn laid_out(is_full: bool) -> Command {
    let mut command = Cli::command().max_term_width(WIDTH);
    // This adds `help`, and the arguments of the subcommands.
    command.build();
    let (list, end) = match is_full {
        true => (described_subcommands(&command), format!("{EXAMPLES}{MORE_EXAMPLES}")),
        false => (named_subcommands(&command), format!("{EXAMPLES}\n\n{SEE_MORE}")),
    };
    let command = if is_full { command } else { command.mut_args(shorten) };
    command
        .help_template(format!(
            "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{{all-args}}\n\n{list}{{after-help}}"
        ))
        .after_help(end)
        // clap can list subcommands only under one heading, so it must leave them to `list`.
        .mut_subcommands(|subcommand| lay_out_subcommand(subcommand, is_full).hide(true))
}

fn lay_out_subcommand(command: Command, is_full: bool) -> Command {
    let is_cut = !is_full && command.get_arguments().any(is_of_a_run);
    let end: Vec<_> = notes(command.get_name()).into_iter().chain(is_cut.then_some(SEE_MORE)).collect();
    let command = if is_cut { command.mut_args(shorten) } else { command };
    if end.is_empty() { command } else { command.after_help(end.join("\n\n")) }
}

/// By its heading, because `exec` and `ask` have options of their own with the same names.
fn is_of_a_run(arg: &Arg) -> bool {
    let options = Options::augment_args(Command::new(""));
    let mut headings = options.get_arguments().filter_map(Arg::get_help_heading);
    headings.any(|heading| arg.get_help_heading() == Some(heading))
}

fn shorten(arg: Arg) -> Arg {
    match COMMON.iter().find(|(id, _)| arg.get_id() == id) {
        Some((_, text)) => arg.help(text).help_heading("Common options"),
        None if is_of_a_run(&arg) || arg.is_global_set() => arg.hide(true),
        None => arg,
    }
}

fn named_subcommands(command: &Command) -> String {
    let heading = command.get_styles().get_header();
    let rows = TASKS.map(|(task, names)| [task.to_owned(), names.join(", ")]);
    format!("{heading}Subcommands:{heading:#}\n{}", super::table("  ", &rows).trim_end())
}

fn described_subcommands(command: &Command) -> String {
    let (heading, literal) = (command.get_styles().get_header(), command.get_styles().get_literal());
    let section = |(task, names): (&str, &[&str])| {
        let mut text = format!("{heading}Subcommands to {}:{heading:#}", task.to_lowercase());
        for name in names {
            let about = command.find_subcommand(name).and_then(Command::get_about).cloned();
            let _ = write!(text, "\n  {literal}{name:11}{literal:#}  {}", about.unwrap_or_default());
        }
        text
    };
    TASKS.map(section).join("\n\n")
}
