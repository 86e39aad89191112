//! `sandbox-run undo`.

use std::path::PathBuf;

use super::print_json;
use super::progress::{BYTES, INCOMPLETE, count, names, progress, refusals};
use crate::error::Result;
use crate::text::quote;
use crate::work::undo::{Outcome, undo};
use crate::work::{Shelf, then_allow_signals};

#[derive(clap::Args)]
pub struct Args {
    /// Undo the last apply of this run [default: the last apply of any run]
    run: Option<String>,
    /// The project's new directory, if you have moved it since the run
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<u8> {
    let shelf = Shelf::open()?;
    let outcome = then_allow_signals(|| -> Result<_> {
        let outcome = undo(&shelf, args.run.as_deref(), args.into.as_deref(), &progress(BYTES))?;
        report(&shelf, &outcome);
        Ok(outcome)
    })?;
    let is_undone = outcome.conflicts.is_empty();
    if args.json {
        // A public interface. Add fields; never rename one.
        print_json(&serde_json::json!({
            "run": outcome.run,
            "written": is_undone,
            "restored": names(&outcome.restored),
            "conflicts": refusals(&outcome.conflicts),
        }))?;
    }
    Ok(if is_undone { 0 } else { INCOMPLETE })
}

fn report(shelf: &Shelf, outcome: &Outcome) {
    let id = quote(&outcome.run);
    outcome.conflicts.iter().for_each(|(path, why)| tracing::error!("refused {path}: {why}"));
    if !outcome.conflicts.is_empty() {
        return tracing::error!("nothing was undone of the apply of {id}");
    }
    super::audit::record(&outcome.run, true, &outcome.restored, shelf.logs_of(&outcome.run));
    tracing::info!("restored {}; the work of {id} is held back again", count(outcome.restored.len(), "file"));
}
