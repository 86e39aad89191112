//! The table of sandboxes, and more about the one that is selected.

use std::collections::HashMap;
use std::time::Instant;

use unicode_width::UnicodeWidthStr;

use super::keys::Key;
use super::line::{Line, Style, age, count, pad};
use super::snapshot::Sandbox;
use crate::cli::ps;
use crate::policy::name_of;
use crate::store::denials::Recent;

/// What the columns of numbers take.
const NUMBERS: usize = 24;
const MIN_NAME: usize = 12;
/// The table gives up rows for the details only beyond this many.
const MIN_ROWS: usize = 6;
/// A rule, the command, the directory, and the denials.
const MAX_DETAILS: usize = 8;

#[derive(Default)]
pub struct Tree {
    rows: Vec<Row>,
    read_at: Option<Instant>,
    selected: usize,
    /// The first row on the screen, and how many there is room for.
    first: usize,
    page: usize,
}

struct Row {
    sandbox: Sandbox,
    /// With the branches that lead to it.
    name: String,
    /// Of one processor, since the last refresh.
    percent: Option<f64>,
}

impl Tree {
    pub fn update(&mut self, sandboxes: Vec<Sandbox>) {
        let elapsed = self.read_at.replace(Instant::now()).map(|before| before.elapsed().as_secs_f64());
        let old = std::mem::take(&mut self.rows);
        let used: HashMap<_, _> =
            old.iter().map(|row| (&row.sandbox.row.id, row.sandbox.row.cpu_seconds)).collect();
        let names = ps::tree_names(sandboxes.iter().map(|sandbox| &sandbox.row));
        for (sandbox, name) in sandboxes.into_iter().zip(names) {
            let percent =
                || Some((sandbox.row.cpu_seconds? - (*used.get(&sandbox.row.id)?)?) * 100.0 / elapsed?);
            self.rows.push(Row { percent: percent().map(|it| it.max(0.0)), sandbox, name });
        }
        // The selection stays with its sandbox. Two that wait for a slot can have one name.
        let is_it =
            |row: &Row| old.get(self.selected).is_some_and(|it| it.sandbox.row.id == row.sandbox.row.id);
        if !self.rows.get(self.selected).is_some_and(is_it) {
            let last = self.rows.len().saturating_sub(1);
            self.selected = self.rows.iter().position(is_it).unwrap_or(self.selected.min(last));
        }
    }

    pub fn press(&mut self, key: Key) {
        let wanted = match key {
            Key::Up => self.selected.saturating_sub(1),
            Key::Down => self.selected + 1,
            Key::PageUp => self.selected.saturating_sub(self.page),
            Key::PageDown => self.selected + self.page,
            Key::Home => 0,
            Key::End => usize::MAX,
            _ => return,
        };
        self.selected = wanted.min(self.rows.len().saturating_sub(1));
    }

    /// For the top line.
    pub fn summary(&self) -> String {
        let Some(read_at) = self.read_at else { return "looking for sandboxes".to_owned() };
        let stale = Some(read_at.elapsed().as_secs()).filter(|&seconds| seconds >= 5);
        count(self.rows.len(), "sandbox", "sandboxes")
            + &stale.map(|seconds| format!(" as of {} ago", age(seconds))).unwrap_or_default()
    }

    /// Exactly `height` lines.
    pub fn lines(&mut self, columns: usize, height: usize) -> Vec<Line> {
        let spare = height.saturating_sub(1 + MIN_ROWS.min(self.rows.len()));
        let details =
            spare.min(MAX_DETAILS).min((height / 2).max(height.saturating_sub(1 + self.rows.len())));
        let details = if details >= 3 && !self.rows.is_empty() { details } else { 0 };
        let mut lines = self.table(columns, height - details);
        lines.resize(height - details, Line::plain(""));
        lines.extend(self.details(columns, details));
        lines.resize(height, Line::plain(""));
        lines
    }

    fn table(&mut self, columns: usize, height: usize) -> Vec<Line> {
        let has_heading = height > 1;
        self.page = height - usize::from(has_heading);
        let lowest = (self.selected + 1).saturating_sub(self.page.max(1));
        self.first = self.first.min(self.rows.len().saturating_sub(self.page)).clamp(lowest, self.selected);

        let longest = self.rows.iter().map(|row| row.name.width()).max().unwrap_or(0);
        let width = longest.min(columns.saturating_sub(NUMBERS) * 3 / 5).max(MIN_NAME);
        let line = |style, [name, percent, time, memory, last]: [&str; 5]| {
            Line::new(
                style,
                format!("{} {percent:>5} {time:>7} {memory:>7}  {last}", pad(name, width)).trim_end(),
            )
        };
        let heading = line(Style::Bold, ["NAME", "CPU", "TIME", "MEMORY", "LATEST DENIAL"]);
        let rows = self.rows.iter().enumerate().skip(self.first).take(self.page).map(|(index, row)| {
            let ps::Row { cpu_seconds, memory_bytes, state, .. } = &row.sandbox.row;
            let percent = row.percent.map(|percent| format!("{percent:.0}%")).unwrap_or_default();
            let time = cpu_seconds.map_or_else(|| state.clone(), processor_time);
            let memory = memory_bytes.map(ps::mebibytes).unwrap_or_default();
            let denial = row.sandbox.denials.first().map(denial).unwrap_or_default();
            let style = if index == self.selected { Style::Selected } else { Style::Plain };
            line(style, [&row.name, &percent, &time, &memory, &denial])
        });
        has_heading.then_some(heading).into_iter().chain(rows).collect()
    }

    fn details(&self, columns: usize, height: usize) -> Vec<Line> {
        let Some(Row { sandbox: Sandbox { row, denials }, .. }) = self.rows.get(self.selected) else {
            return Vec::new();
        };
        let profiles =
            if row.profiles.is_empty() { String::new() } else { format!(", -p {}", row.profiles.join(",")) };
        let place = format!("{} of {}", self.selected + 1, self.rows.len());
        let title = format!("Sandbox {place}: {}, {} old{profiles}", row.id, age(row.age_seconds));
        let mut lines = vec![Line::rule(&title, columns)];
        let mut field = |label: &str, text: &str| lines.push(Line::plain(&format!("{label:>7} │ {text}")));
        if !row.command.is_empty() {
            field("command", &row.command_line());
        }
        // Where rows are few, the denials matter more.
        if height > 2 + denials.len() {
            field("in", &row.directory);
        }
        for recent in denials {
            field("denied", &format!("{} ({})", denial(recent), recent.reason));
        }
        lines
    }
}

fn denial(recent: &Recent) -> String {
    let since = humantime::parse_rfc3339(&recent.time).ok().and_then(|time| time.elapsed().ok());
    let times = if recent.count > 1 { format!("{}× ", recent.count) } else { String::new() };
    format!(
        "{:>3} {times}{} {}",
        age(since.unwrap_or_default().as_secs()),
        name_of(&recent.kind),
        recent.target
    )
}

fn processor_time(seconds: f64) -> String {
    match seconds as u64 {
        ..600 => format!("{seconds:.1}s"),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}
