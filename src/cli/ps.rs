//! `sandbox-run ps`.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{print, print_json, table};
use crate::client::usage::Processes;
use crate::client::{Found, Running};
use crate::error::Result;
use crate::policy::places::Places;
use crate::text::quote;

/// A public interface. Add fields; never rename one.
#[derive(Serialize, Deserialize)]
pub struct Row {
    /// Names the sandbox in `stop` and `grant`.
    pub id: String,
    name: String,
    parent: Option<String>,
    pid: Option<u32>,
    pub profiles: Vec<String>,
    pub directory: String,
    pub age_seconds: u64,
    pub command: Vec<String>,
    /// `running`, or `waiting` for a slot.
    pub state: String,
    /// These two are for the sandbox and its sub-agents together.
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
}

impl Row {
    fn new(found: &Found, processes: &Processes) -> Self {
        let (run, usage) = (&found.description, found.init.and_then(|init| processes.below(init)));
        let (name, above) = run.route.split_last().map_or(("", &[][..]), |(name, above)| (name, above));
        Self {
            id: run.route.join("/"),
            name: name.to_owned(),
            parent: (!above.is_empty()).then(|| above.join("/")),
            pid: run.pid,
            profiles: run.profiles.clone(),
            directory: run.directory.to_string(),
            age_seconds: run.started.elapsed().unwrap_or_default().as_secs(),
            command: run.command.clone(),
            state: if found.is_waiting { "waiting" } else { "running" }.to_owned(),
            cpu_seconds: usage.map(|usage| (usage.cpu_seconds * 100.0).round() / 100.0),
            memory_bytes: usage.map(|usage| usage.memory_bytes),
        }
    }

    pub fn command_line(&self) -> String {
        self.command.iter().map(quote).collect::<Vec<_>>().join(" ")
    }
}

pub fn rows(running: &[Found]) -> Vec<Row> {
    let processes = if running.is_empty() { Processes::default() } else { Processes::read() };
    running.iter().map(|found| Row::new(found, &processes)).collect()
}

/// Each row's name, after the branches that lead to it.
pub fn tree_names<'a>(rows: impl Iterator<Item = &'a Row> + Clone) -> Vec<String> {
    let last_child: HashMap<_, _> =
        rows.clone().enumerate().filter_map(|(index, row)| Some((row.parent.as_deref()?, index))).collect();
    let name = |(index, row): (usize, &Row)| {
        let branch = |(end, _)| {
            let above = &row.id[..end];
            let has_later_child = last_child.get(above).is_some_and(|&last| last > index);
            match (row.parent.as_deref() == Some(above), has_later_child) {
                (true, true) => "├─ ",
                (true, false) => "└─ ",
                (false, true) => "│  ",
                (false, false) => "   ",
            }
        };
        row.id.match_indices('/').map(branch).collect::<String>() + &row.name
    };
    rows.enumerate().map(name).collect()
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{}M", bytes.div_ceil(1 << 20))
}

pub fn run(json: bool) -> Result<u8> {
    let Running { sandboxes: running, silent, .. } = Running::find(&Places::find())?;
    silent.iter().for_each(|(name, why)| tracing::warn!("run {name} does not answer: {why}"));
    let all = rows(&running);
    if json {
        return print_json(&all);
    }
    let mut rows =
        vec![["NAME", "PROFILE", "DIRECTORY", "AGE", "CPU", "MEMORY", "COMMAND"].map(str::to_owned)];
    for (name, row) in tree_names(all.iter()).into_iter().zip(all) {
        let age = humantime::format_duration(Duration::from_secs(row.age_seconds))
            .to_string()
            .split(' ')
            .take(2)
            .collect();
        let command = row.command_line();
        let cpu = row.cpu_seconds.map_or(row.state, |seconds| format!("{seconds:.1}s"));
        let memory = row.memory_bytes.map(mebibytes).unwrap_or_default();
        rows.push([name, row.profiles.join(","), row.directory, age, cpu, memory, command]);
    }
    print(table("", &rows))
}
