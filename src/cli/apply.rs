//! `sandbox-run apply`.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::print_json;
use super::progress::{BYTES, INCOMPLETE, count, names, progress, refusals};
use crate::error::Result;
use crate::text::{quote, show};
use crate::work::apply::{Options, Outcome, alert, apply};
use crate::work::{OnConflict, Shelf, then_allow_signals};

#[derive(clap::Args)]
pub struct Args {
    /// The run's name, as `runs` shows it
    run: String,
    /// Apply only these files and directories. A protected path is skipped unless you name it here
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only list the conflicts, and change nothing
    #[arg(long)]
    check: bool,
    /// Apply the changes that have no conflict, and keep the others for later
    #[arg(long)]
    partial: bool,
    /// Write conflict markers where both sides changed the same lines
    #[arg(long, conflicts_with = "theirs")]
    markers: bool,
    /// Resolve each conflict with the run's version
    #[arg(long)]
    theirs: bool,
    /// Put the changes on a new git branch, and leave your files and index as they are
    #[arg(long, value_name = "NAME", conflicts_with_all = ["partial", "markers", "theirs"])]
    branch: Option<String>,
    /// The project's new directory, if you have moved it since the run
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<u8> {
    let Args { run, paths, check, partial, markers, theirs, branch, into, json } = args;
    let on_conflict = match (markers, theirs) {
        (true, _) => OnConflict::Markers,
        (_, true) => OnConflict::Theirs,
        _ => OnConflict::Refuse,
    };
    let options = Options { paths, check, partial, on_conflict, branch, into };
    let shelf = Shelf::open()?;
    let logs = shelf.logs_of(&run);
    let outcome = then_allow_signals(|| -> Result<_> {
        let outcome = apply(&shelf, &run, &options, &progress(BYTES))?;
        if outcome.was_written {
            super::audit::record(&run, false, &outcome.applied, logs);
        }
        report(&quote(&run), &options, &outcome);
        Ok(outcome)
    })?;
    if json {
        print_json(&as_json(&run, &outcome))?;
    }
    Ok(if outcome.is_clean() { 0 } else { INCOMPLETE })
}

fn report(id: &str, options: &Options, outcome: &Outcome) {
    outcome.conflicts.iter().for_each(|(path, why)| tracing::error!("refused {path}: {why}"));
    if !outcome.conflicts.is_empty() && !options.partial {
        return tracing::error!(
            "{}, so nothing was applied\n  go on with --markers, --theirs, --partial or --branch NAME",
            count(outcome.conflicts.len(), "conflict")
        );
    }
    for path in &outcome.protected {
        tracing::error!(
            "left out {path}: it is protected\n  apply it with: sandbox-run apply {id} {}",
            quote(&**path)
        );
    }
    outcome.left_out.iter().for_each(|(path, why)| tracing::error!("left out {path}: {why}"));
    let would = if options.check { "it would be that " } else { "" };
    let marked = outcome.marked.iter().map(|path| format!("{path} has conflict markers"));
    for warning in outcome.alerts.iter().map(alert).chain(outcome.warnings.iter().cloned()).chain(marked) {
        tracing::warn!("{would}{warning}");
    }
    outcome.notes.iter().for_each(|note| tracing::info!("{note}"));

    let mut what = count(outcome.applied.len(), "file");
    match &options.branch {
        Some(name) => what += &format!(" as the branch {}", show(name)),
        None if !outcome.refs.is_empty() => what += &format!(" and {}", count(outcome.refs.len(), "ref")),
        None => {}
    }
    if options.check {
        tracing::info!("would apply {what}");
    } else if outcome.is_done {
        tracing::info!(
            "applied {what}; {id} is done and removed\n  take it back with: sandbox-run undo {id}"
        );
    } else {
        tracing::info!(
            "applied {what}; the rest stays held back\n  see `sandbox-run diff {id}`, or drop it with `sandbox-run discard {id}`"
        );
    }
}

/// A public interface. Add fields; never rename one.
fn as_json(run: &str, outcome: &Outcome) -> Value {
    let protected = outcome.protected.iter().map(|path| (path.clone(), "it is protected".to_owned()));
    let left_out = protected.chain(outcome.left_out.clone()).collect();
    let refs = outcome.refs.iter().map(|(name, value)| json!({"name": name, "value": value}));
    let renamed = outcome.renamed.iter().map(|(name, kept_as)| json!({"name": name, "kept_as": kept_as}));
    json!({
        "run": run,
        "written": outcome.was_written,
        "done": outcome.was_written && outcome.is_done,
        "applied": names(&outcome.applied),
        "merged": names(&outcome.merged),
        "marked": names(&outcome.marked),
        "alerts": names(&outcome.alerts),
        "refs": refs.collect::<Value>(),
        "renamed_refs": renamed.collect::<Value>(),
        "conflicts": refusals(&outcome.conflicts),
        "left_out": refusals(&left_out),
        "warnings": outcome.warnings,
    })
}
