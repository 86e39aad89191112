//! `sandbox-run diff`.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde::Serialize;

use super::progress::{INCOMPLETE, count, progress};
use super::{print, print_json, table};
use crate::error::{Cannot, Result, reason};
use crate::text::{quote, show};
use crate::work::patch::{GREEN, Patch, RED, Size, Style};
use crate::work::{Base, Change, Layer, Loaded, Repository, Scope, Shelf, Version, Work, conflicts};

#[derive(clap::Args)]
pub struct Args {
    /// The run's name, as `runs` shows it
    run: String,
    /// Show only these files and directories
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Show one line for each changed file, instead of a patch
    #[arg(long)]
    stat: bool,
    /// The project's new directory, if you have moved it since the run
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Print the list of changed files as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<u8> {
    let shelf = Shelf::open()?;
    shelf.warn_if_interrupted();
    let mut run = shelf.read(&args.run)?;
    args.into.map_or(Ok(()), |directory| run.relocate(&directory))?;
    let loaded = run.load(false)?;
    let scope = run.scope(&loaded, &args.paths)?;
    let escapes = io::stdout().is_terminal();
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    let lists = args.stat || args.json;
    let mut diff = Diff {
        scope: &scope,
        style: Style { escapes, colours: escapes && !is_plain },
        progress: if escapes && !lists { ProgressBar::hidden() } else { progress("{pos}/{len} {wide_msg}") },
        output: BufWriter::with_capacity(1 << 16, io::stdout()),
        rows: lists.then(Vec::new),
        warnings: BTreeSet::new(),
        notes: Vec::new(),
        in_git: 0,
        wordless: 0,
        status: 0,
    };
    for part in &loaded {
        for (layer, work) in &part.layers {
            diff.warnings.extend((!layer.has_host()).then(|| run.moved(&layer.site).to_string()));
            diff.layer(part, layer, work)?;
        }
        let id = quote(&part.id);
        let unasked = format!("not shown: the changes of its sub-agent; see `sandbox-run diff {id}`");
        diff.notes.extend(part.has_unasked_overlay.then_some(unasked));
    }
    diff.output.flush().cannot("write to standard output")?;
    diff.progress.finish_and_clear();
    match &diff.rows {
        Some(rows) if args.json => print_json(rows)?,
        Some(rows) => print(summary(rows, diff.style))?,
        None => 0,
    };
    for stray in run.strays() {
        tracing::warn!("{stray} is not shown: nothing says where it belongs");
        diff.status = INCOMPLETE;
    }
    diff.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    diff.notes.iter().for_each(|note| tracing::info!("{note}"));
    if diff.in_git > 0 {
        tracing::info!("not shown: {} in .git; name that directory to see them", count(diff.in_git, "file"));
    }
    if diff.wordless > 0 {
        tracing::info!(
            "not shown: {} that a patch cannot express; see --stat",
            count(diff.wordless, "change")
        );
    }
    Ok(diff.status)
}

struct Diff<'a> {
    scope: &'a Scope,
    style: Style,
    progress: ProgressBar,
    output: BufWriter<io::Stdout>,
    /// In place of the patch.
    rows: Option<Vec<Row>>,
    warnings: BTreeSet<String>,
    notes: Vec<String>,
    in_git: usize,
    wordless: usize,
    status: u8,
}

/// A public interface. Add fields; never rename one.
#[derive(Default, Serialize)]
struct Row {
    /// As in the patch.
    path: String,
    directory: bool,
    /// In octal, with the type. Null where there is no file.
    old_mode: Option<String>,
    new_mode: Option<String>,
    old_bytes: u64,
    new_bytes: u64,
    binary: bool,
    insertions: usize,
    deletions: usize,
    /// Why `apply` would refuse it.
    conflict: Option<String>,
    /// Why there is no patch for it.
    error: Option<String>,
}

impl Diff<'_> {
    fn layer(&mut self, part: &Loaded, layer: &Layer, work: &Work) -> Result<()> {
        let scope = self.scope;
        let refused = layer.has_host().then(|| conflicts(layer, work, &part.ledger, scope)).transpose();
        let refused =
            refused.cannot(format_args!("compare the work with {}", layer.site.target))?.unwrap_or_default();
        self.warnings.extend(refused.iter().map(|(path, why)| format!("`apply` will refuse {path}: {why}")));
        self.progress.inc_length(work.changes.len() as u64);
        for (index, change) in work.changes.iter().enumerate().filter(|(_, change)| scope.takes(change)) {
            self.progress.inc(1);
            if let Some(guard) = scope.guard(layer, &part.ledger, change) {
                self.warnings
                    .insert(format!("{guard} is protected: `apply` leaves it out unless it is named"));
            }
            // `git apply` rejects a whole patch that has such a path.
            if layer
                .git_dir(&change.path)
                .is_some_and(|top| !scope.names_within(&change.target, &layer.site.target.join(top)))
            {
                self.in_git += usize::from(!change.is_directory());
                continue;
            }
            let (old, patch) = match self.old_side(layer, change) {
                Ok(old) => (old.clone(), Patch::between(old.as_ref(), change.new.as_ref()).map_err(reason)),
                Err(why) => (None, Err(why)),
            };
            let is_implied = change.is_directory()
                && (old.is_none() || change.new.is_none())
                && work.changes.get(index + 1).is_some_and(|next| next.path.starts_with(&change.path));
            if !(is_implied && matches!(patch, Ok(None))) {
                let conflict = refused.get(&change.target).cloned();
                let row = Row {
                    conflict,
                    directory: change.is_directory(),
                    ..Row::new(old.as_ref(), change.new.as_ref())
                };
                self.show(name_of(layer, &change.path).as_ref(), row, patch)?;
            }
        }
        work.repositories
            .iter()
            .filter(|it| scope.covers(&it.target))
            .try_for_each(|it| self.repository(layer, it))
    }

    /// A patch against the host's present file would take the host's own changes back. So it is shown only
    /// for a rescued file, which has no base, and for a path that was named.
    fn old_side(&mut self, layer: &Layer, change: &Change) -> Result<Option<Version>, String> {
        let target = &change.target;
        match &change.base {
            _ if change.obstacle.is_some() && change.new.is_none() => {
                Err(change.obstacle.clone().unwrap_or_default())
            }
            Base::Absent if !layer.is_overlay() => layer.on_host(&change.path).map_err(reason),
            Base::Unknown if change.leaves_directory() => Ok(None),
            Base::Unknown if self.scope.names_within(target, target) => {
                self.warnings.insert(format!(
                    "{target} has no known base, and is compared with the host's present file"
                ));
                layer.on_host(&change.path).map_err(reason)
            }
            Base::Unknown => {
                let now = layer.on_host(&change.path).map_err(reason)?;
                match crate::work::are_same(now.as_ref(), change.new.as_ref()) {
                    Ok(true) => Ok(now),
                    _ => {
                        Err("it has no known base; name it to compare it with the host's present file".into())
                    }
                }
            }
            base => {
                // No copy is kept of much that was deleted. The host's file serves for as long as it is the same.
                let now = || layer.on_host(&change.path).ok().flatten();
                let same = base
                    .version()
                    .filter(|it| !it.has_content())
                    .and_then(|base| now().filter(|it| it.is_same(base).unwrap_or(false)));
                Ok(same.or_else(|| base.version().cloned()))
            }
        }
    }

    /// A ref is shown as the file that git would keep it in, if the repository was named.
    fn repository(&mut self, layer: &Layer, repository: &Repository) -> Result<()> {
        let target = &repository.target;
        let changes = match &repository.changes {
            Ok(changes) => changes,
            Err(why) => {
                self.warnings.insert(format!("{target} cannot be read: {why}"));
                self.status = INCOMPLETE;
                return Ok(());
            }
        };
        self.notes.extend(changes.describe().iter().map(|line| format!("in {target} the run {line}")));
        for (name, change) in changes.refs.iter().filter(|_| self.scope.names_within(target, target)) {
            let file = |value: &String| Version::new(0o100644, format!("{value}\n").into_bytes());
            let (old, new) = (change.seen.as_ref().map(file), change.new.as_ref().map(file));
            let patch = Patch::between(old.as_ref(), new.as_ref()).map_err(reason);
            self.show(
                &name_of(layer, &repository.path.join(name)),
                Row::new(old.as_ref(), new.as_ref()),
                patch,
            )?;
        }
        Ok(())
    }

    fn show(&mut self, name: &Path, mut row: Row, patch: Result<Option<Patch>, String>) -> Result<()> {
        match (&mut self.rows, patch) {
            (Some(rows), patch) => {
                match patch.map(|patch| patch.map(|patch| patch.size())) {
                    Ok(Some(Size::Lines { added, removed })) => {
                        (row.insertions, row.deletions) = (added, removed)
                    }
                    Ok(size) => row.binary = size.is_some(),
                    Err(why) => row.error = Some(why),
                }
                rows.push(Row { path: show(name).to_string(), ..row });
            }
            (None, Ok(None)) => self.wordless += usize::from(row.old_mode != row.new_mode),
            (None, Ok(Some(patch))) => {
                let text = patch.render(name, self.style).cannot("make a patch")?;
                self.output.write_all(&text).cannot("write to standard output")?;
            }
            (None, Err(why)) => {
                self.warnings.insert(format!("{} is not in the patch: {why}", show(name)));
                self.status = INCOMPLETE;
            }
        }
        Ok(())
    }
}

/// From the working directory, or for what is outside that from the root.
fn name_of(layer: &Layer, path: &Path) -> PathBuf {
    if layer.is_project() { path.to_owned() } else { layer.site.target.join(path).relative().to_owned() }
}

impl Row {
    fn new(old: Option<&Version>, new: Option<&Version>) -> Self {
        let [old_mode, new_mode] = [old, new].map(|side| side.map(|it| format!("{:o}", it.node.mode)));
        let [old_bytes, new_bytes] = [old, new].map(|side| side.map_or(0, |it| it.node.size));
        Self { old_mode, new_mode, old_bytes, new_bytes, ..Self::default() }
    }

    fn text(&self, style: Style) -> String {
        const BAR: usize = 40;
        let (sizes, lines) =
            (format!("Bin {} -> {} bytes", self.old_bytes, self.new_bytes), self.insertions + self.deletions);
        let bar = |part: usize, colour, mark: &str| {
            style.paint(colour, &mark.repeat((part * BAR).div_ceil(BAR.max(lines))))
        };
        let text = match (&self.error, &self.old_mode, &self.new_mode) {
            (Some(why), Some(_), _) | (Some(why), _, Some(_)) => format!("{sizes} ({why})"),
            (Some(why), ..) => why.clone(),
            _ if self.binary => sizes,
            _ if lines > 0 => {
                format!("{lines} {}{}", bar(self.insertions, GREEN, "+"), bar(self.deletions, RED, "-"))
            }
            (_, None, _) => "new".to_owned(),
            (_, _, None) => "deleted".to_owned(),
            _ => "0".to_owned(),
        };
        match self.old_mode.as_ref().zip(self.new_mode.as_ref()).filter(|(old, new)| old != new) {
            Some((old, new)) => format!("{text} (mode {old} -> {new})"),
            None => text,
        }
    }
}

/// What `--stat` prints.
fn summary(rows: &[Row], style: Style) -> String {
    let cells = |row: &Row| {
        [format!("{}{}", row.path, if row.directory { "/" } else { "" }), format!("| {}", row.text(style))]
    };
    let [added, removed] =
        [|row: &Row| row.insertions, |row: &Row| row.deletions].map(|part| rows.iter().map(part).sum());
    let (files, added, removed) =
        (count(rows.len(), "file"), count(added, "insertion"), count(removed, "deletion"));
    format!(
        "{} {files} changed, {added}(+), {removed}(-)\n",
        table(" ", &rows.iter().map(cells).collect::<Vec<_>>())
    )
}
