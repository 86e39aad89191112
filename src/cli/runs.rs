//! `sandbox-run runs`.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::{print, print_json, table};
use crate::error::Result;
use crate::text::{quote, show};
use crate::work::{KeptRun, Shelf};

/// A public interface. Add fields; never rename one.
#[derive(Default, Serialize)]
struct Row {
    /// Names the run in `diff`, `apply` and `discard`.
    id: String,
    parent: Option<String>,
    copy_on_write: bool,
    /// Files, links, refs, stashes and indexes that the run changed.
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

fn rows_of(run: KeptRun) -> Vec<Row> {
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
    match run.load(true) {
        Err(error) => rows[0].error = Some(error.to_string()),
        Ok(loaded) => {
            for (row, (layer, work)) in loaded
                .iter()
                .enumerate()
                .flat_map(|(row, it)| it.layers.iter().map(move |layer| (row, layer)))
            {
                let count = if layer.is_overlay() { &mut rows[row].changed } else { &mut rows[row].rescued };
                *count += work.changes.iter().filter(|change| !change.is_directory()).count();
                *count += work
                    .repositories
                    .iter()
                    .map(|it| it.changes.as_ref().map_or(1, |it| it.count()))
                    .sum::<usize>();
            }
        }
    }
    rows
}

pub fn run(json: bool) -> Result<u8> {
    let shelf = Shelf::open()?;
    shelf.warn_if_interrupted();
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
