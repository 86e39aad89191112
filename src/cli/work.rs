//! `sandbox-run runs`, `diff`, `apply` and `discard`.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::{print, print_json, table};
use crate::error::{Cannot, Result, reason};
use crate::text::{quote, show};
use crate::work::patch::{GREEN, Patch, RED, Size, Style};
use crate::work::{Change, KeptRun, Layer, Obstacle, Outcome, Shelf, git_directory};

/// Some path was refused, or could not be shown.
const INCOMPLETE: u8 = 1;

/// A public interface. Add fields; never rename one.
#[derive(Default, Serialize)]
struct Row {
    /// Names the run in `diff`, `apply` and `discard`.
    id: String,
    parent: Option<String>,
    copy_on_write: bool,
    /// Files and links that differ from the host's.
    changed: usize,
    rescued: usize,
    profiles: Vec<String>,
    directory: Option<String>,
    started: Option<String>,
    age_seconds: Option<u64>,
    command: Vec<String>,
    /// Its directory in the store.
    path: String,
    /// Why it cannot be read.
    error: Option<String>,
    #[serde(skip)]
    command_line: String,
}

fn rows_of(mut run: KeptRun) -> Vec<Row> {
    let mut rows = Vec::new();
    for part in &run.parts {
        let mut row = Row {
            id: part.id.clone(),
            parent: part.id.rsplit_once('/').map(|(parent, _)| parent.to_owned()),
            path: run.path.join(&part.place).to_string(),
            ..Row::default()
        };
        if let Some(record) = &part.record {
            // A sub-agent's record can claim any time, and RFC 3339 ends with the year 9999.
            let seconds = record.started.seconds.clamp(0, 253_402_300_799).cast_unsigned();
            let started = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            row.started = Some(humantime::format_rfc3339_seconds(started).to_string());
            row.age_seconds = Some(started.elapsed().unwrap_or_default().as_secs());
            row.copy_on_write = record.copy_on_write;
            row.profiles = record.profiles.iter().map(|name| show(name).to_string()).collect();
            row.directory = Some(record.working_dir.path().to_string());
            row.command = record.command.iter().map(|word| show(word).to_string()).collect();
            row.command_line = record.command.iter().map(quote).collect::<Vec<_>>().join(" ");
        }
        rows.push(row);
    }
    let mut index = 0;
    let places: Vec<_> = run.parts.iter().map(|part| part.place.clone()).collect();
    let counted = run.each_layer(|part, _, _, layer, changes| {
        index += places[index..].iter().take_while(|place| **place != part.place).count();
        let count = if layer.is_overlay() { &mut rows[index].changed } else { &mut rows[index].rescued };
        *count += changes.iter().filter(|change| !change.is_directory()).count();
        Ok(())
    });
    rows[0].error = counted.err().map(|error| error.to_string());
    rows
}

pub fn runs(json: bool) -> Result<u8> {
    let shelf = Shelf::open()?;
    let describe = |name: String| {
        shelf.read(&name).map(rows_of).unwrap_or_else(|error| {
            let (id, path) = (show(&name).to_string(), shelf.path.join(&name).to_string());
            vec![Row { id, path, error: Some(error.to_string()), ..Row::default() }]
        })
    };
    let mut families: Vec<_> = shelf.names()?.into_iter().map(describe).collect();
    families.sort_by(|a, b| a[0].started.cmp(&b[0].started));
    let runs: Vec<_> = families.into_iter().flatten().collect();
    if json {
        return print_json(&runs);
    }
    let mut rows = vec![["NAME", "WORK", "PROFILE", "DIRECTORY", "AGE", "COMMAND"].map(str::to_owned)];
    for run in runs {
        run.error.iter().for_each(|error| tracing::warn!("{}: {error}", run.id));
        let work = match (run.changed, run.rescued) {
            _ if run.error.is_some() => "unknown".to_owned(),
            (0, 0) => "no files".to_owned(),
            (changed, 0) => format!("{changed} changed"),
            (0, rescued) => format!("{rescued} rescued"),
            (changed, rescued) => format!("{changed} changed, {rescued} rescued"),
        };
        let age = run.age_seconds.map(|age| humantime::format_duration(Duration::from_secs(age)).to_string());
        let age = age.unwrap_or_default().split(' ').take(2).collect();
        let command = match run.command_line.char_indices().nth(60) {
            Some((end, _)) => format!("{}...", &run.command_line[..end]),
            None => run.command_line,
        };
        rows.push([run.id, work, run.profiles.join(","), run.directory.unwrap_or_default(), age, command]);
    }
    print(table("", &rows))
}

pub fn diff(id: &str, paths: &[PathBuf], stat: bool) -> Result<u8> {
    let shelf = Shelf::open()?;
    let mut run = shelf.read(id)?;
    let scope = run.scope(paths)?;
    let escapes = std::io::stdout().is_terminal();
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    let style = Style { escapes, colours: escapes && !is_plain };
    let progress = if escapes && !stat { ProgressBar::hidden() } else { progress("{pos}/{len} {wide_msg}") };

    let (mut summary, mut warnings) = (Summary::default(), BTreeSet::new());
    let (mut status, mut in_git, mut wordless) = (0, 0, 0);
    run.each_layer(|_, _, ledger, layer, changes| {
        progress.inc_length(changes.len() as u64);
        for (index, change) in changes.iter().enumerate() {
            progress.inc(1);
            let next = changes.get(index + 1);
            let is_implied = change.is_directory()
                && (change.old.is_none() || change.new.is_none())
                && next.is_some_and(|next| next.path.starts_with(&change.path));
            if !scope.takes(change) {
                continue;
            }
            if let Some(guard) = scope.guard(layer, ledger, change) {
                warnings.insert(format!("{guard} is protected: `apply` leaves it out unless it is named"));
            }
            let patch = match &change.obstacle {
                Some(Obstacle::Unreadable(why)) => Err(why.clone()),
                obstacle => {
                    warnings.extend(
                        obstacle.iter().map(|why| format!("`apply` will refuse {}: {why}", change.target)),
                    );
                    // `git apply` rejects a whole patch that has such a path.
                    if git_directory(&change.path)
                        .is_some_and(|top| !scope.names_within(change, &layer.target.join(top)))
                    {
                        in_git += usize::from(!change.is_directory());
                        continue;
                    }
                    Patch::read(layer, change).map_err(reason)
                }
            };
            let name = name_of(layer, change);
            match patch {
                Ok(None) if is_implied => {}
                patch if stat => summary.add(name, change, patch, style),
                Ok(None) => wordless += 1,
                Ok(Some(patch)) => _ = print(patch.render(name, style).cannot("make a patch")?)?,
                Err(why) => {
                    warnings.insert(format!("{} is not in the patch: {why}", change.target));
                    status = INCOMPLETE;
                }
            }
        }
        Ok(())
    })?;
    progress.finish_and_clear();
    if stat {
        print(summary.render())?;
    }
    for stray in run.strays() {
        tracing::warn!("{stray} is not shown: nothing says where it belongs");
        status = INCOMPLETE;
    }
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if in_git > 0 {
        tracing::info!("not shown: {} in .git; name that directory to see them", count(in_git, "file"));
    }
    if wordless > 0 {
        tracing::info!("not shown: {} that a patch cannot express; see --stat", count(wordless, "change"));
    }
    Ok(status)
}

/// From the working directory, or for rescued work from the root.
fn name_of<'a>(layer: &Layer, change: &'a Change) -> &'a Path {
    if layer.is_overlay() { &change.path } else { change.target.relative() }
}

/// What `diff --stat` prints.
#[derive(Default)]
struct Summary {
    rows: Vec<[String; 2]>,
    added: usize,
    removed: usize,
}

impl Summary {
    fn add(&mut self, name: &Path, change: &Change, patch: Result<Option<Patch>, String>, style: Style) {
        const BAR: usize = 40;
        let (old, new) = (change.old, change.new);
        let sizes = || {
            let [old, new] =
                [old, new].map(|node| node.filter(|node| !node.is_dir()).map_or(0, |node| node.size));
            format!("Bin {old} -> {new} bytes")
        };
        let mut text = match patch.map(|patch| patch.map(|patch| patch.size())) {
            Ok(Some(Size::Lines { added, removed })) => {
                (self.added, self.removed) = (self.added + added, self.removed + removed);
                let bar = |lines: usize, colour, mark: &str| {
                    style.paint(colour, &mark.repeat((lines * BAR).div_ceil(BAR.max(added + removed))))
                };
                format!("{} {}{}", added + removed, bar(added, GREEN, "+"), bar(removed, RED, "-"))
            }
            Ok(Some(Size::Binary)) => sizes(),
            Ok(None) if old.is_none() => "new".to_owned(),
            Ok(None) if new.is_none() => "deleted".to_owned(),
            Ok(None) => "0".to_owned(),
            Err(why) if old.or(new).is_some() => format!("{} ({why})", sizes()),
            Err(why) => why,
        };
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| old.mode != new.mode) {
            text = format!("{} (mode {:o} -> {:o})", text.trim_end(), old.mode, new.mode);
        }
        let slash = if change.is_directory() { "/" } else { "" };
        self.rows.push([format!("{}{slash}", show(name)), format!("| {text}")]);
    }

    fn render(&self) -> String {
        let totals = [(self.rows.len(), "file"), (self.added, "insertion"), (self.removed, "deletion")];
        let [files, added, removed] = totals.map(|(number, noun)| count(number, noun));
        format!("{} {files} changed, {added}(+), {removed}(-)\n", table(" ", &self.rows))
    }
}

pub fn apply(id: &str, paths: &[PathBuf]) -> Result<u8> {
    let shelf = Shelf::open()?;
    let run = shelf.lock(id)?;
    let (kept_at, id) = (run.path.join(&run.parts[0].place), quote(id));
    let mut outcome = Outcome::default();
    let is_done = run.apply(paths, &progress("{bar:20} {bytes}/{total_bytes} {wide_msg}"), &mut outcome);
    for path in &outcome.alerts {
        tracing::warn!("{path} was changed, and can make this host run code");
    }
    for (path, why) in &outcome.refused {
        tracing::error!("refused {path}: {why}");
    }
    for path in &outcome.protected {
        tracing::error!(
            "left out {path}: it is protected\n  apply it with: sandbox-run apply {id} {}",
            quote(&**path)
        );
    }
    let applied = count(outcome.applied, "file");
    if is_done? {
        tracing::info!("applied {applied}; {id} is done and removed");
    } else {
        tracing::info!(
            "applied {applied}; the rest stays in {kept_at}\n  see `sandbox-run diff {id}`, or drop it with `sandbox-run discard {id}`"
        );
    }
    Ok(if outcome.refused.is_empty() && outcome.protected.is_empty() { 0 } else { INCOMPLETE })
}

pub fn discard(id: &str) -> Result<u8> {
    Shelf::open()?.lock(id)?.discard(&progress("removed {human_pos} files")).map(|()| 0)
}

/// Drawn on standard error if that is a terminal, and cleared when it is dropped.
fn progress(template: &str) -> ProgressBar {
    if !tracing::enabled!(tracing::Level::INFO) {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear)
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
