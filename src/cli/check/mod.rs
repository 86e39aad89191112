//! `sandbox-run check`: tries each expectation in the real sandbox, and outside it as a control.

mod attempt;
mod canaries;
mod expectations;
mod judge;
mod report;
mod within;

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;

pub use self::attempt::probe;
use self::attempt::{Attempt, Outcome};
use self::canaries::Canaries;
use self::expectations::{Expectation, Expectations, Kind};
use self::judge::Trial;
use self::report::{Grade, Report, Row};
use super::options::Options;
use crate::error::{Cannot, Result, error};
use crate::logger::lines::Exit;
use crate::policy::places::Places;
use crate::protocol::blob;
use crate::protocol::job::Descriptors;
use crate::protocol::messages::Ending;
use crate::supervisor::Sandbox;
use crate::text::show;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write the results to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Fail if the policy allows anything that this profile does not
    #[arg(long, value_name = "PROFILE")]
    within: Vec<OsString>,
    /// The command that you would run. It is not started, but an agent's name adds that agent's profile
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    expectations: Expectations,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<u8> {
    let (places, name, cwd) = (Places::find(), args.options.name.clone(), args.options.cwd.clone());
    let expectations = args.expectations.read(&places)?;
    let (mut sandbox, descriptors) = args.options.sandbox(&places, &args.command)?;
    if let Some(file) = &args.junit {
        sandbox
            .policy
            .follow_trusted_links(&places.tracer, &std::path::absolute(file).cannot("resolve --junit")?)?;
    }
    // A launch closes our standard output, so keep a copy for the report.
    let mut stdout =
        File::from(std::io::stdout().as_fd().try_clone_to_owned().cannot("keep standard output")?);

    let mut checks = Vec::new();
    for profile in &args.within {
        checks.extend(within::compare(&sandbox.policy, profile, cwd.clone(), &args.command, &places)?);
    }
    if args.within.is_empty() || !expectations.is_empty() {
        checks.extend(try_each(expectations, &mut sandbox, &places, name.as_deref(), descriptors)?);
    }

    let report = Report { ok: checks.iter().all(|row| row.result == Grade::Pass), checks };
    args.junit.iter().try_for_each(|file| {
        std::fs::write(file, report.junit()).cannot(format_args!("write {}", show(file)))
    })?;
    let text = if args.json { super::json(&report)? } else { report.table() };
    stdout.write_all(text.as_bytes()).cannot("write to standard output")?;
    Ok(u8::from(!report.ok))
}

/// With no expectations, tries the built-in set.
fn try_each(
    mut expectations: Vec<Expectation>,
    sandbox: &mut Sandbox,
    places: &Places,
    name: Option<&str>,
    descriptors: Descriptors,
) -> Result<Vec<Row>> {
    let mut canaries = Canaries::default();
    canaries.make_for_now(&sandbox.policy.authority.to_make)?;
    if expectations.is_empty() {
        expectations = canaries.raise(sandbox, places)?;
    }
    let trials: Vec<_> = expectations
        .into_iter()
        .map(|expected| Trial::new(expected, &sandbox.policy, places))
        .collect::<Result<_>>()?;
    let attempts: Vec<_> = trials.iter().flat_map(|trial| trial.attempts.clone()).collect();

    let outside: Vec<_> = attempts.iter().map(Attempt::make).collect();
    let inside = attempt_inside(sandbox, places, name, descriptors, &attempts)?;
    drop(canaries);

    let mut outcomes = inside.into_iter().zip(outside);
    let judge = |trial: &Trial| {
        trial.judge(&outcomes.by_ref().take(trial.attempts.len()).collect::<Vec<_>>(), &sandbox.policy)
    };
    Ok(trials.iter().map(judge).collect())
}

fn attempt_inside(
    sandbox: &mut Sandbox,
    places: &Places,
    name: Option<&str>,
    mut descriptors: Descriptors,
    attempts: &[Attempt],
) -> Result<Vec<Outcome>> {
    let (question, answer) =
        (blob::pack(&attempts).cannot("write the attempts")?, blob::empty().cannot("write the attempts")?);
    descriptors.retain(|(number, _)| *number > 1);
    descriptors.extend([(0, question), (1, answer.try_clone().cannot("write the attempts")?)]);
    let outcome = sandbox.run(places, name, vec!["sandbox-run".into(), "probe".into()], descriptors, None);
    match outcome?.ending {
        Ending::Exited(0) => blob::fill(&answer, &[])
            .and_then(|()| blob::unpack::<Vec<_>>(&answer))
            .ok()
            .filter(|outcomes| outcomes.len() == attempts.len())
            .ok_or_else(|| error!("the probe's answer is malformed")),
        ending => Err(error!("the probe in the sandbox did not finish: {}", Exit::of(Ok(&ending)).ending)),
    }
}
