//! Following the sandboxes of a tree, so that each has its start before its other lines and its exit after.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Instant, SystemTime};

use rustix::event::{PollFd, PollFlags};

use super::lines::{self, Event, Line};
use super::sinks::Sinks;
use crate::error::{Cannot, Result};
use crate::paths::RealPath;
use crate::policy::Held;
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::exec::Visit;
use crate::protocol::job::Launch;
use crate::protocol::log::{Entry, Record};
use crate::protocol::messages::Ending;
use crate::protocol::{blob, untrusted};
use crate::sys::poll;

/// How many entries are read from one connection before the others have their turn.
const BATCH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Sandbox,
    Exec,
    Copy,
}

/// A sandbox, or an `exec` or `cp` in one, that has not ended.
struct Run {
    id: u64,
    parent: Option<u64>,
    kind: Kind,
    route: Vec<String>,
    depth: u32,
    working_dir: RealPath,
    /// From its init, or its monitor.
    own: Option<Channel>,
    supervisor: Option<Channel>,
    /// As its init and as its supervisor have it.
    exits: [Option<Record>; 2],
    /// The time of its latest line. Its exit is never dated earlier.
    latest: SystemTime,
}

pub struct Tree {
    sinks: Sinks,
    runner: u32,
    /// Each comes after its parent. The first is the run whose log this is.
    runs: Vec<Run>,
    next_id: u64,
    /// With the run, if this is its start.
    due: Vec<(Line, Option<Run>)>,
}

impl Tree {
    pub fn new(sinks: Sinks, launch: &Launch, held: &Held, [supervisor, init]: [Channel; 2]) -> Self {
        let top = Run {
            id: 0,
            parent: None,
            kind: Kind::Sandbox,
            route: held.route.clone(),
            depth: held.policy.authority.depth,
            working_dir: launch.plan.working_dir.clone(),
            own: Some(init),
            supervisor: Some(supervisor),
            exits: [None, None],
            latest: SystemTime::UNIX_EPOCH,
        };
        Self { sinks, runner: held.runner, runs: vec![top], next_id: 1, due: Vec::new() }
    }

    /// Returns when the exit of the first run is written. Each failure to write goes to `failures`.
    pub fn follow(mut self, failures: &Channel) {
        while !self.runs.is_empty() {
            let channels = self.runs.iter().flat_map(|run| run.own.iter().chain(&run.supervisor));
            poll::wait(&mut channels.map(|from| PollFd::new(from, PollFlags::IN)).collect::<Vec<_>>(), None);
            (0..self.runs.len()).for_each(|index| self.read(index));
            (0..self.runs.len()).rev().for_each(|index| self.close_if_ended(index));
            self.write(failures);
        }
    }

    fn read(&mut self, index: usize) {
        for _ in 0..BATCH {
            let run = &mut self.runs[index];
            match run.own.as_ref().map(Channel::receive) {
                Some(Incoming::Message(Record(time, entry @ (Entry::Start(_) | Entry::Visit)), fds)) => {
                    self.admit(index, time, entry, fds)
                }
                Some(Incoming::Message(exit @ Record(_, Entry::Exit(_)), _)) => {
                    (run.exits[0], run.own) = (Some(exit), None)
                }
                Some(Incoming::Message(record, _)) => self.note(index, record),
                Some(Incoming::Nothing) | None => break,
                Some(_) => run.own = None,
            }
        }
        for _ in 0..BATCH {
            let run = &mut self.runs[index];
            match run.supervisor.as_ref().map(Channel::receive_plain) {
                Some(Incoming::Message(Record(time, entry), _)) => {
                    // A sub-agent's supervisor could name any time.
                    let record = Record(time.min(SystemTime::now()).max(run.latest), entry);
                    match record.1 {
                        Entry::Denied(_)
                        | Entry::Warning(_)
                        | Entry::Credential { .. }
                        | Entry::Dropped(_) => self.note(index, record),
                        Entry::Exit(_) => {
                            run.exits[1] = Some(record);
                            run.supervisor.take().into_iter().for_each(untrusted::close);
                        }
                        Entry::Start(_)
                        | Entry::Visit
                        | Entry::Grant(..)
                        | Entry::Applied(_)
                        | Entry::Request(_)
                        | Entry::Answer(_) => {}
                    }
                }
                Some(Incoming::Nothing) | None => break,
                Some(_) => run.supervisor.take().into_iter().for_each(untrusted::close),
            }
        }
    }

    fn note(&mut self, index: usize, Record(time, entry): Record) {
        let run = &mut self.runs[index];
        run.latest = run.latest.max(time);
        let event = lines::of(entry).and_then(|(name, mut details)| match run.kind {
            Kind::Sandbox => Some((name, details)),
            Kind::Exec => {
                details["exec"] = run.id.into();
                Some(("exec-exit", details))
            }
            Kind::Copy => None,
        });
        self.due.extend(event.map(|event| (Line::new(time, &run.route, self.runner, event), None)));
    }

    fn admit(&mut self, parent: usize, time: SystemTime, entry: Entry, mut fds: Vec<OwnedFd>) {
        let Some(own) = (!fds.is_empty()).then(|| Channel(fds.remove(0))) else { return };
        let parent = &self.runs[parent];
        let mut run = Run {
            id: self.next_id,
            parent: Some(parent.id),
            route: parent.route.clone(),
            working_dir: parent.working_dir.clone(),
            own: None,
            supervisor: None,
            exits: [None, None],
            latest: time,
            ..*parent
        };
        match run.begin(entry, &fds).cannot("read the request") {
            Ok(event) => self
                .due
                .push((Line::new(time, &run.route, self.runner, event), Some(Run { own: Some(own), ..run }))),
            Err(error) => drop(own.send(&Result::<()>::Err(error), &[])),
        }
        self.next_id += 1;
    }

    /// A run's exit is its last line, so it waits for its children's exits and its supervisor's warnings.
    fn close_if_ended(&mut self, index: usize) {
        let run = &self.runs[index];
        let mut others = self.runs.iter().chain(self.due.iter().flat_map(|(_, run)| run));
        if run.own.is_some() || others.any(|other| other.parent == Some(run.id)) {
            return;
        }
        // Once the parent has ended, so has the supervisor, whoever may hold its connection now.
        let parent = self.runs.iter().find(|other| Some(other.id) == run.parent);
        let has_more = |from: &Channel| {
            parent.is_none_or(|parent| parent.own.is_some())
                || !poll::ready(from, PollFlags::IN, Some(Instant::now())).is_empty()
        };
        if run.supervisor.as_ref().is_some_and(has_more) {
            return;
        }
        let killed =
            parent.and_then(|parent| parent.exits[0].as_ref()).map_or_else(SystemTime::now, |exit| exit.0);
        let Record(time, exit) =
            self.runs[index].take_exit().unwrap_or(Record(killed, Entry::Exit(Ok(Ending::Abandoned))));
        self.note(index, Record(time.max(self.runs[index].latest), exit));
        let Run { supervisor, parent, latest, .. } = self.runs.remove(index);
        supervisor.into_iter().for_each(untrusted::close);
        let parent = self.runs.iter_mut().find(|run| Some(run.id) == parent);
        parent.into_iter().for_each(|parent| parent.latest = parent.latest.max(latest));
    }

    fn write(&mut self, failures: &Channel) {
        self.due.sort_by_key(|(line, _)| line.time);
        for (line, started) in std::mem::take(&mut self.due) {
            let written = self.sinks.write(&line.text());
            match started {
                Some(run) => self.answer(run, written),
                None if written.is_err() => drop(failures.send(&written, &[])),
                None => {}
            }
        }
    }

    /// Lets a run start, if its line is written.
    fn answer(&mut self, mut run: Run, written: Result<()>) {
        let Some(own) = &run.own else { return };
        match written.and_then(|()| (run.kind == Kind::Sandbox).then(Channel::pair).transpose()) {
            Ok(pair) => {
                let _ = own
                    .send(&Result::<()>::Ok(()), pair.as_ref().map(|(_, theirs)| theirs.as_fd()).as_slice());
                run.supervisor = pair.map(|(ours, _)| ours);
                self.runs.push(run);
            }
            Err(error) => drop(own.send(&Result::<()>::Err(error), &[])),
        }
    }
}

impl Run {
    /// Takes on what its first entry says, and returns its first line.
    fn begin(&mut self, entry: Entry, blobs: &[OwnedFd]) -> std::io::Result<Event> {
        match (entry, blobs) {
            (Entry::Start(name), [launch, held]) => {
                let launch: Launch = blob::unpack(launch)?;
                self.route.push(name);
                (self.depth, self.working_dir) = (self.depth + 1, launch.plan.working_dir.clone());
                Ok(lines::start(&launch, &blob::unpack::<Held>(held)?.policy, self.depth))
            }
            (Entry::Visit, [visit]) => {
                let visit = blob::unpack(visit)?;
                self.kind = if let Visit::Command(_) = visit { Kind::Exec } else { Kind::Copy };
                Ok(lines::visit(&visit, &self.working_dir, self.id))
            }
            _ => Err(std::io::ErrorKind::InvalidData.into()),
        }
    }

    /// Only a supervisor sees init's own death, and what the cgroup has counted. A sub-agent's is
    /// believed just so far as to name the cause of a SIGKILL.
    fn take_exit(&mut self) -> Option<Record> {
        match std::mem::take(&mut self.exits) {
            [own, told] if self.parent.is_none() => told.or(own),
            [
                None | Some(Record(_, Entry::Exit(Ok(Ending::Signalled(libc::SIGKILL))))),
                told @ Some(Record(_, Entry::Exit(Ok(Ending::OutOfMemory)))),
            ] => told,
            [own, _] => own,
        }
    }
}
