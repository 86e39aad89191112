//! The command line: arguments, one file for each subcommand, and printing.

mod answer;
mod apply;
mod args;
mod ask;
mod audit;
mod check;
mod connect;
mod console;
mod cp;
mod diff;
mod discard;
mod doctor;
mod exec;
mod explain;
mod foreign;
mod grant;
mod grants;
mod help;
mod hook;
mod inline_policy;
mod inner_sandbox;
mod learn;
mod log;
mod options;
mod persist;
mod profile;
mod progress;
mod ps;
mod requests;
mod run;
mod runs;
mod save;
mod setup;
mod start;
mod stop;
mod top;
mod undo;

use std::io::Write;

use clap::CommandFactory;

use self::args::{Cli, Subcommand};
use crate::error::{Cannot, Error, Result};

/// Our own failure, usage included. The command never started.
const FAILURE: u8 = crate::logger::lines::Exit::FAILURE;

pub fn main() -> u8 {
    let cli = match Cli::read() {
        Ok(cli) => cli,
        Err(usage) => return show_usage(&usage),
    };
    log::install(cli.reporting.verbose, cli.reporting.quiet);
    log::JSON_ERRORS.set(cli.reporting.json_errors);
    let status = match cli.subcommand {
        None => run::run(cli.run.options, cli.run.command, |_, _| Ok(())),
        Some(Subcommand::Learn(args)) => learn::run(*args),
        Some(Subcommand::Explain(args)) => explain::run(*args),
        Some(Subcommand::Doctor { json }) => doctor::run(json),
        Some(Subcommand::Start(args)) => start::run(*args),
        Some(Subcommand::Exec(args)) => exec::run(*args),
        Some(Subcommand::Cp(args)) => cp::run(args),
        Some(Subcommand::Attach { run, detach_key }) => console::attach(&run, detach_key),
        Some(Subcommand::Logs { run, follow }) => console::logs(&run, follow),
        Some(Subcommand::Wait { run, json }) => console::wait(&run, json),
        Some(Subcommand::Ps { json }) => ps::run(json),
        Some(Subcommand::Top { json }) => top::run(json),
        Some(Subcommand::Stop { run }) => stop::run(&run),
        Some(Subcommand::Grant(args)) => grant::run(args),
        Some(Subcommand::Ask(args)) => ask::run(args),
        Some(Subcommand::Requests(args)) => requests::run(args),
        Some(Subcommand::Approve(args)) => answer::approve(args),
        Some(Subcommand::Refuse(args)) => answer::refuse(args),
        Some(Subcommand::Runs { json }) => runs::run(json),
        Some(Subcommand::Diff(args)) => diff::run(args),
        Some(Subcommand::Apply(args)) => apply::run(args),
        Some(Subcommand::Undo(args)) => undo::run(args),
        Some(Subcommand::Discard { run }) => discard::run(&run),
        Some(Subcommand::Check(args)) => check::run(*args),
        Some(Subcommand::Probe) => check::probe(),
        Some(Subcommand::Hook(command)) => hook::run(command),
        Some(Subcommand::Setup(args)) => setup::run(args),
        Some(Subcommand::Persist { into, file }) => persist::run(&into, file.as_deref()),
        Some(Subcommand::Copier { umask, working_dir }) => {
            crate::transfer::become_copier(&working_dir, umask)
        }
        Some(Subcommand::Middleware { path }) => crate::adapters::become_middleware(&path),
        Some(Subcommand::Connect { host, port }) => connect::run(&host, port),
        Some(Subcommand::Manual { into: Some(directory) }) => {
            clap_mangen::generate_to(help::for_man_page(), directory).cannot("write the manual").map(|()| 0)
        }
        Some(Subcommand::Manual { into: None }) => {
            let mut page = Vec::new();
            clap_mangen::Man::new(help::for_man_page())
                .render(&mut page)
                .cannot("write the manual")
                .and_then(|()| print(page))
        }
        Some(Subcommand::Profile(command)) => profile::run(command),
        Some(Subcommand::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandbox-run", &mut script);
            print(script)
        }
    };
    let status = status.inspect_err(log::fatal).unwrap_or(FAILURE);
    crate::supervisor::stderr::flush();
    status
}

fn show_usage(usage: &clap::Error) -> u8 {
    let text = usage.render().to_string();
    if let Some(complaint) = text.strip_prefix("error: ") {
        log::install(false, false);
        // It quotes the user's own words, which may hold anything.
        let lines: Vec<_> = complaint.lines().map(|line| crate::text::show(line).to_string()).collect();
        if std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json-errors") {
            let message = lines.split(String::is_empty).next().unwrap_or_default().join("\n");
            let mut error = Error::new(message).to_json();
            error["kind"] = "usage".into();
            log::write_json(&error);
        } else {
            tracing::error!("{}", lines.join("\n"));
        }
    } else {
        let _ = usage.print().and_then(|()| std::io::stdout().flush());
    }
    match usage.use_stderr() {
        true if std::env::args_os()
            .skip(1)
            .find(|word| !word.as_encoded_bytes().starts_with(b"-"))
            .is_some_and(|word| word == "hook") =>
        {
            hook::BLOCK
        }
        true => FAILURE,
        false => 0,
    }
}

/// Writes a subcommand's output, and returns the status of success.
fn print(output: impl AsRef<[u8]>) -> Result<u8> {
    let mut stdout = std::io::stdout();
    stdout.write_all(output.as_ref()).and_then(|()| stdout.flush()).cannot("write to standard output")?;
    Ok(0)
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value).cannot("write JSON")? + "\n")
}

fn print_json(value: &impl serde::Serialize) -> Result<u8> {
    print(json(value)?)
}

/// Rows in aligned columns. One very wide cell does not push the others aside.
fn table<const N: usize>(indent: &str, rows: &[[String; N]]) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).filter(|&width| width <= 60).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{indent}{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
