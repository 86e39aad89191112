//! The requests that wait, and answering one.

use std::time::Instant;

use super::card::{self, Card};
use super::choice::Choice;
use super::keys::{Answer, Key};
use super::line::{Line, Style, age, count, pad, wrap};
use super::task::Task;
use crate::client::Running;
use crate::client::requests::{self, Answered, Approval, Request, State};
use crate::error::Result;
use crate::policy::Access;
use crate::policy::places::Places;

const MAX_LISTED: usize = 4;
const MAX_MESSAGE_LINES: usize = 3;
/// The rows that the list of requests leaves to the tree.
const LEFT_TO_TREE: usize = 8;

#[derive(Default)]
pub struct Requests {
    /// Oldest first.
    waiting: Vec<Request>,
    pub choice: Choice,
    /// Whether the screen has all the facts of the chosen request.
    is_whole: bool,
    pub answer: Option<Task<Answered>>,
    /// What came of the last answer.
    message: String,
}

impl Requests {
    pub fn update(&mut self, waiting: Vec<Request>) {
        self.choice.follow(&waiting, Instant::now());
        self.waiting = waiting;
    }

    pub fn press(&mut self, key: Key, places: &Places) {
        match (key, &self.choice) {
            (_, Choice::Answering(_)) => {}
            (Key::NextRequest | Key::PreviousRequest, _) => {
                let all = self.waiting.len();
                let step = if key == Key::NextRequest { 1 } else { all.saturating_sub(1) };
                let next = self.choice.position(&self.waiting).map_or(0, |index| (index + step) % all);
                self.choice = self.waiting.get(next).map_or(Choice::None, Choice::of);
                self.message.clear();
            }
            (Key::Answer(answer), Choice::Ready(request)) if self.offers(answer, request) => {
                match Task::start(|| send(answer, request, places)) {
                    Ok(task) => (self.answer, self.choice) = (Some(task), Choice::Answering(request.clone())),
                    Err(error) => self.message = error.to_string(),
                }
            }
            (Key::Answer(_), Choice::Reading(..)) | (Key::Other, _) => self.choice.disturb(),
            _ => {}
        }
    }

    fn offers(&self, answer: Answer, request: &Request) -> bool {
        let can_approve = self.is_whole && !request.must_be_named;
        match answer {
            Answer::Approve => can_approve,
            Answer::ApproveReadOnly => can_approve && request.access.is_some(),
            Answer::Refuse => true,
        }
    }

    /// Waits for the answer that is on its way, if one is. Returns what came of it.
    pub fn finish_answer(&mut self) -> Option<Result<String>> {
        let (answered, said) = self.answer.take()?.finish();
        let outcome = answered.map(|Answered { request, state, .. }| {
            self.waiting.retain(|other| other.id != request.id);
            self.choice = self.waiting.first().map_or(Choice::None, Choice::of);
            let verb = if state == State::Granted { "can now" } else { "may not" };
            format!("{} {verb} {}", request.run, request.want)
        });
        if let Choice::Answering(request) = &self.choice {
            self.choice = Choice::of(request);
        }
        let first = outcome.clone().unwrap_or_else(|error| format!("failed: {error}"));
        self.message = [first].into_iter().chain(said).collect::<Vec<_>>().join("\n");
        Some(outcome)
    }

    /// For the top line.
    pub fn summary(&self) -> String {
        count(self.waiting.len(), "request", "requests")
    }

    /// At most `height` lines. The chosen request comes last, so that no other can move it.
    pub fn lines(&mut self, columns: usize, height: usize) -> Vec<Line> {
        let mut card = Vec::new();
        if let Some(request) = self.choice.request() {
            let Card { facts, remarks, is_legible } = Card::new(request, columns);
            let is_whole = is_legible && facts.len() < height;
            card.push(Line::rule(&self.title(request), columns));
            if !matches!(self.choice, Choice::Gone(..)) {
                card.extend(facts.into_iter().chain(remarks));
            }
            card.truncate(height);
            self.is_whole = is_whole;
        }
        let message = self.message.lines().flat_map(|line| wrap(line.trim(), columns.saturating_sub(3)));
        let message = message.take(MAX_MESSAGE_LINES.min(height - card.len()));
        let mut lines: Vec<_> = message.map(|piece| Line::new(Style::Bold, &format!("» {piece}"))).collect();
        lines.extend(self.list(columns, height.saturating_sub(card.len() + lines.len() + LEFT_TO_TREE)));
        lines.extend(card);
        lines
    }

    fn title(&self, request: &Request) -> String {
        if let Choice::Gone(..) = self.choice {
            return format!("Request {} no longer waits as it was shown", request.id);
        }
        let place = self
            .choice
            .position(&self.waiting)
            .map(|index| format!(", {} of {}", index + 1, self.waiting.len()));
        let times = if request.count > 1 { format!(", made {} times", request.count) } else { String::new() };
        format!(
            "Request {}{}, {} old{times}",
            request.id,
            place.unwrap_or_default(),
            age(request.age_seconds)
        )
    }

    /// The requests around the chosen one, if there are any besides it.
    fn list(&self, columns: usize, height: usize) -> Vec<Line> {
        let chosen = self.choice.position(&self.waiting);
        let room = height.saturating_sub(1).min(MAX_LISTED).min(self.waiting.len());
        if room == 0 || self.waiting.len() == usize::from(chosen.is_some()) {
            return Vec::new();
        }
        let first = chosen.unwrap_or(0).saturating_sub((room - 1) / 2).min(self.waiting.len() - room);
        let longest = self.waiting.iter().map(|request| request.run.len()).max().unwrap_or(0);
        let rows = self.waiting.iter().enumerate().skip(first).take(room).map(|(index, request)| {
            let (run, (verb, target)) = (pad(&request.run, longest.min(columns / 3)), card::subject(request));
            let mark = if chosen == Some(index) { '>' } else { ' ' };
            Line::plain(&format!("{mark} {}  {run}  {verb:5} {target}", request.id))
        });
        [Line::rule("Waiting", columns)].into_iter().chain(rows).collect()
    }

    /// The keys that do something now, for the bottom line. [`Self::lines`] must have come first.
    pub fn help(&self) -> String {
        let answers = match &self.choice {
            Choice::None => return "↑↓ sandboxes".to_owned(),
            Choice::Reading(..) => "read the request…".to_owned(),
            Choice::Answering(_) => return "answering…".to_owned(),
            Choice::Gone(..) => return "Tab go on  ↑↓ sandboxes".to_owned(),
            Choice::Ready(request) if request.must_be_named => {
                format!("x refuse  to approve: sandbox-run approve {} PATH", request.id)
            }
            Choice::Ready(_) if !self.is_whole => "x refuse  to approve, enlarge the terminal".to_owned(),
            Choice::Ready(request) if request.access == Some(Access::Write) => {
                "a approve  r approve read-only  x refuse  ↑↓ sandboxes".to_owned()
            }
            Choice::Ready(_) => "a approve  x refuse  ↑↓ sandboxes".to_owned(),
        };
        answers + if self.waiting.len() > 1 { "  Tab next" } else { "" }
    }
}

fn send(answer: Answer, request: &Request, places: &Places) -> Result<Answered> {
    let running = Running::without_search(places)?;
    // A request to read stays one, whatever its asker has made of it since it was shown.
    let read_only = answer == Answer::ApproveReadOnly || request.access == Some(Access::Read);
    match answer {
        Answer::Refuse => requests::refuse(&running, request, None),
        _ => requests::approve(&running, request, Approval { read_only, ..Approval::default() }),
    }
}
