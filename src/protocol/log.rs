//! What is said to a logger. Each sandbox has a connection of its own to every logger above it, so
//! none can speak for another, and a connection that closes without `Exit` shows that it was killed.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};

use super::call::Subject;
use super::channel::Channel;
use super::messages::Ending;
use super::outbox::Outbox;
use crate::error::{Result, error};

/// Until when a launch that begins now waits for a log to take its start: a minute, or for its timeout.
pub fn deadline(timeout: Option<Duration>) -> Instant {
    Instant::now() + timeout.unwrap_or(Duration::MAX).clamp(Duration::from_secs(2), Duration::from_secs(60))
}

/// With its time, because the logger may be far behind.
#[derive(Serialize, Deserialize)]
pub struct Record(pub SystemTime, pub Entry);

impl From<Entry> for Record {
    fn from(entry: Entry) -> Self {
        Self(SystemTime::now(), entry)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Entry {
    /// Of the sub-agent with this name. It carries its connection, its `Launch` and its policy. On that
    /// connection comes a `Result<()>` once the line is written, with another for its supervisor.
    Start(String),
    /// Of an `exec` or a `cp`. It carries its connection, and its `exec::Visit`. The answer is as for `Start`.
    Visit,
    Grant(Subject),
    /// From the inbox: the fields of a request or its answer, as JSON.
    Request(String),
    Answer(String),
    Applied(Applied),
    Denied(Denial),
    Warning(String),
    /// A request to which the proxy added a credential. No status: no response came.
    Credential {
        host: String,
        method: String,
        path: String,
        status: Option<u16>,
        sub_agent: Option<String>,
    },
    /// This many entries found no room.
    Dropped(u64),
    Exit(Result<Ending>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Applied {
    /// The run whose work it is.
    pub work: String,
    pub is_undo: bool,
    pub changes: u64,
    /// The first few.
    pub paths: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub kind: Denied,
    pub target: String,
    pub reason: String,
}

impl Denial {
    pub fn of(kind: Denied, target: impl ToString, reason: impl ToString) -> Self {
        let clip = |text: String| text.chars().take(2000).collect();
        Self { kind, target: clip(target.to_string()), reason: clip(reason.to_string()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Denied {
    Network,
    Write,
    Subagent,
    /// A top-level run.
    Launch,
    Grant,
}

/// A connection to the logger of a run, if it has one, and to each logger above it.
#[derive(Default)]
pub struct Logs(Vec<Outbox<Record>>);

impl Logs {
    pub fn add(&mut self, logger: Channel) -> Result<()> {
        self.0.push(Outbox::new(logger, |count| Entry::Dropped(count).into()));
        // One for each level that there can be.
        if self.0.len() > 32 { Err(error!("the request has too many logs")) } else { Ok(()) }
    }

    /// Connections of its own for what `first` announces. `fds` go with that.
    pub fn branch(&self, first: &Entry, fds: &[BorrowedFd<'_>], deadline: Instant) -> Result<Self> {
        let mut branch = Self::default();
        for logger in self.channels() {
            let (ours, theirs) = Channel::pair()?;
            crate::sys::poll::ready(logger, PollFlags::OUT, Some(deadline));
            let _ = logger.send(&Record::from(first.clone()), &[&[theirs.as_fd()], fds].concat());
            branch.add(ours)?;
        }
        Ok(branch)
    }

    /// Returns when each log has its first line, with the connections that are for a supervisor.
    pub fn confirm(&self, deadline: Instant) -> Result<Vec<OwnedFd>> {
        let silent = || error!("a log has not taken the start").remedy("see that it is being read");
        let mut notes = Vec::new();
        for logger in self.channels() {
            let (written, fds) = logger.wait::<Result<()>>(Some(deadline)).ok_or_else(silent)?;
            written.map(|()| notes.extend(fds))?;
        }
        Ok(notes)
    }

    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.0.iter().map(|log| &log.channel)
    }

    /// It never waits. What finds no room is counted, but for the exit, which is always kept.
    pub fn write(&mut self, entry: Entry) {
        let (is_last, record) = (matches!(entry, Entry::Exit(_)), Record::from(entry));
        self.0
            .iter_mut()
            .for_each(|log| if is_last { log.push(&record) } else { log.offer(&record, Vec::new()) });
        self.flush();
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.0.iter().filter_map(Outbox::interest)
    }

    pub fn flush(&mut self) {
        self.0.iter_mut().for_each(Outbox::flush);
    }

    pub fn drain(&mut self, deadline: Option<Instant>) {
        self.0.iter_mut().for_each(|log| log.drain(deadline));
    }
}
