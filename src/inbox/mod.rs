//! The process that keeps a tree's requests, and carries out their answers. It runs on the host with the
//! user's rights. The top-level supervisor starts it at the first query, and it goes on while that is stopped.
//!
//! Each query comes from the init of the sandbox that it was made in, which adds its own route. So no
//! sandbox can speak for another, whatever it writes.

mod answers;
mod delivery;
mod entry;
mod filing;
#[cfg(test)]
mod fuzz;
mod messages;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use self::answers::Job;
pub use self::delivery::deliver;
use self::entry::{Caller, Entry};
pub use self::filing::MAX_FOR_EACH;
pub use self::messages::{Answered, Approval, Query, Request, Response, State, Want, call};
use crate::error::{Cannot, Result, error};
use crate::protocol::blob;
use crate::protocol::call::{Route, Side};
use crate::protocol::channel::{Channel, Incoming, decode};
use crate::protocol::log::{self, Logs};
use crate::protocol::outbox::Outbox;
use crate::sys::{self, poll, signal};

/// How many callers in one sandbox may wait for an answer or follow the requests.
const MAX_LISTENERS: usize = 64;

struct Inbox<'a> {
    /// The top-level run's name, and its directory.
    name: &'a str,
    directory: &'a OwnedFd,
    askers: BTreeMap<u64, Asker>,
    /// Oldest first. Those that are answered stay for a while, so that their askers can learn of it.
    entries: Vec<Entry>,
    listeners: Vec<Listener>,
    jobs: Vec<Job>,
}

/// A sandbox that has asked. Its name can be used again once it has ended, so its requests end with it.
struct Asker {
    route: Route,
    /// A pidfd.
    init: OwnedFd,
    logs: Logs,
}

impl Asker {
    /// Writes to each log that the sandbox has. The logger names the run, by the connection.
    /// A sandbox may have opened one of them, so `fields` must be as the asker sees them.
    fn log(&mut self, event: fn(String) -> log::Entry, mut fields: serde_json::Value) {
        fields.as_object_mut().map(|fields| fields.remove("run"));
        self.logs.write(event(fields.to_string()));
    }
}

struct Listener {
    caller: Caller,
    /// The request whose answer it waits for. None: it follows all that it may answer.
    id: Option<String>,
    outbox: Outbox<Result<Response>>,
}

/// Returns when every init has gone.
pub fn main(inits: &Channel, name: &str, directory: &OwnedFd) -> Option<()> {
    let _ = rustix::thread::set_name(c"sandbox-inbox");
    signal::block_only(signal::Set::ALL);
    rustix::process::setsid().ok()?;
    sys::process::reset_umask_and_descriptor_limit();
    // We have no standard error. Each failure goes to the caller whom it concerns.
    let _silence = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    let (askers, entries, listeners, jobs) = Default::default();
    let mut inbox = Inbox { name, directory, askers, entries, listeners, jobs };
    loop {
        inbox.wait(inits);
        inbox.finish_jobs();
        inbox.forget_the_gone();
        match inits.receive() {
            Incoming::Message((route, side, query), fds) => drop(inbox.hear(route, side, query, fds)),
            Incoming::Nothing => {}
            Incoming::Closed | Incoming::OtherVersion(_) => return Some(()),
        }
    }
}

fn has_news(fd: impl AsFd) -> bool {
    !poll::ready(fd, PollFlags::IN, Some(Instant::now())).is_empty()
}

fn respond(connection: &Channel, response: Result<Response>) {
    let _ = connection.send(&response, &[]);
}

impl Inbox<'_> {
    fn wait(&mut self, inits: &Channel) {
        self.askers.values_mut().for_each(|asker| asker.logs.flush());
        self.listeners.iter_mut().for_each(|listener| listener.outbox.flush());
        let mut fds = vec![PollFd::new(inits, PollFlags::IN)];
        fds.extend(self.jobs.iter().map(|job| PollFd::new(&job.results, PollFlags::IN)));
        for Asker { init, logs, .. } in self.askers.values() {
            fds.extend(logs.interests().chain([PollFd::new(init, PollFlags::IN)]));
        }
        let hang_up = |channel| PollFd::new(channel, PollFlags::empty());
        fds.extend(
            self.listeners.iter().map(|it| it.outbox.interest().unwrap_or(hang_up(&it.outbox.channel))),
        );
        poll::wait(&mut fds, None);
    }

    fn forget_the_gone(&mut self) {
        self.askers.retain(|_, asker| !has_news(&asker.init));
        self.entries.retain(|entry| self.askers.contains_key(&entry.asker));
        self.listeners.retain(|listener| !poll::is_hung_up(&listener.outbox.channel));
    }

    /// `fds` are as `tell_inbox` in init sends them. A connection from inside can bring nothing more,
    /// because init has shut it for reading.
    fn hear(&mut self, below: Route, side: Option<Side>, query: Vec<u8>, fds: Vec<OwnedFd>) -> Option<()> {
        let mut fds = fds.into_iter();
        let (init, connection) = (fds.next()?, side.and_then(|_| fds.next()).map(Channel));
        let mut asker =
            Asker { route: [vec![self.name.to_owned()], below].concat(), init, logs: Logs::default() };
        fds.try_for_each(|log| asker.logs.add(Channel(log))).ok()?;
        let caller = if side == Some(Side::Above) { Caller::new() } else { asker.route.clone() };
        let query = decode(&query);
        let Some(connection) = connection else {
            let Ok(Query::Refused(rule)) = query else { return None };
            return self.file(asker, Want::Host(rule), None, true).ok().map(drop);
        };
        let served = match query {
            Ok(Query::Ask { want, why, waits }) if !caller.is_empty() => {
                self.ask(asker, want, why, waits, &connection)
            }
            Ok(Query::List) => blob::pack(&self.waiting_for(&caller))
                .and_then(|all| connection.send(&Result::<_>::Ok(Response::List), &[all.as_fd()]))
                .cannot("list the requests"),
            Ok(Query::Follow) => self.follow(caller, &connection),
            Ok(Query::Approve { id, approval }) => self.approve(caller, &id, approval, &connection),
            Ok(Query::Refuse { id, why }) => self.refuse(caller, &id, why, &connection),
            Ok(Query::ChangeHost { route, rule, allows }) => {
                self.change_host(caller, route, rule, allows, &connection)
            }
            _ => Err(error!("the request is malformed")),
        };
        served.map_err(|error| respond(&connection, Err(error))).ok()
    }

    fn waiting_for(&self, caller: &Caller) -> Vec<Request> {
        let waiting = self.entries.iter().filter(|entry| entry.answer.is_none() && entry.is_for(caller));
        waiting.map(|entry| entry.request(caller)).collect()
    }

    fn follow(&mut self, caller: Caller, connection: &Channel) -> Result<()> {
        let waiting = self.waiting_for(&caller);
        let outbox = self.listen(caller, None, connection)?;
        waiting.into_iter().for_each(|request| outbox.offer(&Ok(Response::Filed(request)), Vec::new()));
        Ok(())
    }

    fn listen(
        &mut self,
        caller: Caller,
        id: Option<String>,
        connection: &Channel,
    ) -> Result<&mut Outbox<Result<Response>>> {
        let is_alike = |other: &&Listener| other.caller == caller && other.id.is_some() == id.is_some();
        if self.listeners.iter().filter(is_alike).count() >= MAX_LISTENERS {
            return Err(error!("{MAX_LISTENERS} processes of this sandbox are waiting already"));
        }
        let outbox = Outbox::new(connection.try_clone()?, |count| Err(error!("{count} were missed")));
        Ok(&mut self.listeners.push_mut(Listener { caller, id, outbox }).outbox)
    }
}

pub fn unknown(id: &str) -> crate::error::Error {
    error!("no request {} is waiting", crate::text::show(id)).remedy(
        "it may have been answered, or its sandbox has ended; `sandbox-run requests` lists those that wait",
    )
}
