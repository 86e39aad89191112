//! `sandbox-run top`: the live tree on a terminal, and the requests that wait.

mod card;
mod choice;
mod keys;
mod line;
mod requests;
mod screen;
mod snapshot;
mod task;
mod tree;

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use self::keys::Key;
use self::line::{Line, Style};
use self::requests::Requests;
use self::screen::{Screen, Size};
use self::snapshot::Snapshot;
use self::task::Task;
use self::tree::Tree;
use super::print_json;
use crate::error::{Cannot, Result};
use crate::policy::places::Places;
use crate::sys::poll;
use crate::sys::signal::{self, Set};

/// From the end of one refresh to the start of the next.
const INTERVAL: Duration = Duration::from_secs(1);
/// Each of these would end or stop us with the terminal in our modes, or tells that it has changed. The
/// other two stop us before we can touch the terminal from the background.
const HEEDED: Set = Set::ALL.without(&[libc::SIGTTIN, libc::SIGTTOU, libc::SIGCHLD, libc::SIGURG]);

pub fn run(json: bool) -> Result<u8> {
    if !json {
        Screen::require()?;
    }
    let places = Places::find();
    // Once, and here: what a killed run has left must stay on the user's screen.
    super::requests::running(&places)?.store.sweep_and_report();
    if json {
        return print_json(&Snapshot::take(&places)?.json());
    }
    signal::block_only(HEEDED);
    let signals = signal::Queue::new(HEEDED).cannot("receive signals")?;
    let mut top = Top::new(&places);
    let left = loop {
        match Screen::enter().and_then(|screen| top.show(screen, &signals)) {
            Ok(Leave::Suspend) => {
                let _ = signal::send(0, libc::SIGTSTP);
                signal::block_only(HEEDED.without(&[libc::SIGTSTP]));
                signal::block_only(HEEDED);
            }
            left => break left,
        }
    };
    // The terminal is restored, so any signal may end us. Until then, a last answer is seen through.
    signal::block_only(Set::default());
    let answered = top.requests.finish_answer().transpose();
    answered?.into_iter().for_each(|outcome| tracing::info!("{outcome}"));
    Ok(if let Leave::Signalled(number) = left? { super::run::die_by(number) } else { 0 })
}

/// Why the terminal is given back.
enum Leave {
    Quit,
    Suspend,
    Signalled(i32),
}

struct Top<'a> {
    places: &'a Places,
    tree: Tree,
    requests: Requests,
    /// Those of the last refresh.
    warnings: Vec<String>,
    refresh: Option<Task<Snapshot>>,
    next_refresh: Instant,
}

impl<'a> Top<'a> {
    fn new(places: &'a Places) -> Self {
        Self {
            places,
            tree: Tree::default(),
            requests: Requests::default(),
            warnings: Vec::new(),
            refresh: None,
            next_refresh: Instant::now(),
        }
    }

    fn show(&mut self, mut screen: Screen, signals: &signal::Queue) -> Result<Leave> {
        let stdin = io::stdin();
        self.requests.choice.disturb();
        loop {
            self.refresh();
            let now = Instant::now();
            if poll::ready(&stdin, PollFlags::IN, Some(now)).is_empty() {
                self.requests.choice.rest(now);
            }
            let lines = self.lines(screen.size);
            let drawn = screen.draw(&lines);

            let mut fds = vec![PollFd::new(&stdin, PollFlags::IN), PollFd::new(signals, PollFlags::IN)];
            fds.extend(self.refresh.iter().map(|task| PollFd::new(task, PollFlags::IN)));
            fds.extend(self.requests.answer.iter().map(|task| PollFd::new(task, PollFlags::IN)));
            let tick = if self.refresh.is_some() { Instant::now() + INTERVAL } else { self.next_refresh };
            let tick = self.requests.choice.drawn(Instant::now()).map_or(tick, |read| read.min(tick));
            poll::wait(&mut fds, Some(if drawn.is_ok() { tick } else { Instant::now() }));
            let has_input = !fds[0].revents().is_empty();

            while let Some(received) = signals.take() {
                match received.signal {
                    libc::SIGWINCH | libc::SIGCONT => self.redraw(&mut screen)?,
                    libc::SIGTSTP => return Ok(Leave::Suspend),
                    number => return Ok(Leave::Signalled(number)),
                }
            }
            // After the signals: a terminal that has hung up is no error.
            drawn?;
            let mut bytes = [0; 256];
            let count = match has_input.then(|| rustix::io::read(&stdin, &mut bytes)) {
                Some(Ok(0) | Err(rustix::io::Errno::IO)) => return Ok(Leave::Quit),
                None | Some(Err(rustix::io::Errno::AGAIN)) => 0,
                Some(count) => count.cannot("read the terminal")?,
            };
            for key in keys::parse(&bytes[..count]) {
                match key {
                    Key::Quit => return Ok(Leave::Quit),
                    Key::Suspend => return Ok(Leave::Suspend),
                    Key::Redraw => self.redraw(&mut screen)?,
                    key => {
                        self.tree.press(key);
                        self.requests.press(key, self.places);
                    }
                }
            }
        }
    }

    /// What the person has seen until now may not have been all of the request.
    fn redraw(&mut self, screen: &mut Screen) -> Result<()> {
        self.requests.choice.disturb();
        screen.reset()
    }

    /// Takes the snapshot that is ready, or starts the one that is due. A failure may pass, so it is only
    /// shown.
    fn refresh(&mut self) {
        if self.requests.answer.as_ref().is_some_and(Task::is_done) {
            self.requests.finish_answer();
            // One that is under way may still list the request.
            (self.refresh, self.next_refresh) = (None, Instant::now());
        }
        let outcome = match self.refresh.take_if(|task| task.is_done()) {
            Some(task) => task.finish().0,
            None if self.refresh.is_some() || Instant::now() < self.next_refresh => return,
            None => match Task::start(|| Snapshot::take(self.places)) {
                Ok(task) => return self.refresh = Some(task),
                Err(error) => Err(error),
            },
        };
        self.next_refresh = Instant::now() + INTERVAL;
        match outcome {
            Ok(Snapshot { sandboxes, requests, warnings }) => {
                self.requests.update(requests);
                self.tree.update(sandboxes);
                self.warnings = warnings;
            }
            Err(error) => self.warnings = vec![error.to_string()],
        }
    }

    /// The chosen request has the first claim on the rows, and the tree gets what is left.
    fn lines(&mut self, Size { columns, rows }: Size) -> Vec<Line> {
        let requests = self.requests.lines(columns, rows - 1);
        let room = rows - 1 - requests.len();
        let title = format!("top: {}, {}", self.tree.summary(), self.requests.summary());
        let mut lines = vec![Line::new(Style::Bold, &title)];
        lines.extend(self.warnings.iter().take(2).map(|warning| Line::plain(&warning.replace("\n ", ";"))));
        lines.truncate(room);
        lines.extend(self.tree.lines(columns, room - lines.len()));
        lines.extend(requests);
        lines.push(Line::new(Style::Selected, &format!("{}  q quit", self.requests.help())));
        lines
    }
}
