//! Listing and answering requests, from the host or from a parent.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::Running;
use super::running::{PATIENCE, socket_of};
use crate::error::{self, Cannot, Error, Result, error};
use crate::inbox::{self, Query, Response};
pub use crate::inbox::{Answered, Approval, Request, State, Want};
use crate::paths::inside::INSIDE_SOCKET;
use crate::policy::host::Rule;
use crate::protocol::blob;
use crate::protocol::call::Route;
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::dial::other_version;
use crate::store::HAS_INBOX;
use crate::sys::poll;

/// What waits, oldest first, and the runs that did not say.
pub fn list(running: &Running) -> (Vec<Request>, Vec<(String, Error)>) {
    list_of(running, |_| true)
}

/// The same for those top-level runs that are `wanted`.
pub fn list_of(running: &Running, wanted: impl Fn(&str) -> bool) -> (Vec<Request>, Vec<(String, Error)>) {
    let (mut requests, mut silent) = (Vec::<Request>::new(), Vec::new());
    let names = if running.is_inside { Ok(vec![String::new()]) } else { running.store.names() };
    // A run in which nobody has asked has no inbox, and a call would start one.
    let has_inbox =
        |top: &String| running.is_inside || running.store.socket(top).with_file_name(HAS_INBOX).exists();
    for top in names
        .map_err(|error| silent.push((String::new(), error)))
        .into_iter()
        .flatten()
        .filter(|top| wanted(top) && has_inbox(top))
    {
        let listed = query(running, &top, &Query::List).and_then(|(_, fds)| {
            blob::unpack::<Vec<_>>(fds.first().ok_or_else(unexpected)?).cannot("read the requests")
        });
        match listed {
            Ok(listed) => requests.extend(listed),
            Err(error) if error.kind == error::Kind::NotRunning => {}
            Err(error) => silent.push((top, error)),
        }
    }
    requests.sort_by_key(|request| request.filed);
    (requests, silent)
}

/// The top-level run to call on about the request `id`.
pub fn find(running: &Running, id: &str) -> Result<String> {
    if running.is_inside {
        return Ok(String::new());
    }
    let (requests, silent) = list(running);
    match (requests.iter().find(|request| request.id == id), silent.into_iter().next()) {
        (Some(request), _) => Ok(top_of(request).to_owned()),
        (None, Some((top, why))) => Err(error!("run {top} does not answer: {why}")),
        (None, None) => Err(inbox::unknown(id)),
    }
}

fn top_of(request: &Request) -> &str {
    request.run.split('/').next().unwrap_or_default()
}

pub fn approve(running: &Running, request: &Request, approval: Approval) -> Result<Answered> {
    answer(running, top_of(request), &Query::Approve { id: request.id.clone(), approval })
}

pub fn refuse(running: &Running, request: &Request, why: Option<String>) -> Result<Answered> {
    answer(running, top_of(request), &Query::Refuse { id: request.id.clone(), why })
}

pub fn answer(running: &Running, top: &str, answer: &Query) -> Result<Answered> {
    outcome(query(running, top, answer)?.0)
}

pub fn change_host(running: &Running, route: &Route, rule: Rule, allows: bool) -> Result<()> {
    match query(running, &route[0], &Query::ChangeHost { route: route.clone(), rule, allows })?.0 {
        Response::Changed => Ok(()),
        _ => Err(unexpected()),
    }
}

/// Files a request of the sandbox that we are in. `filed` hears of it if there is a `wait` to come.
pub fn ask(
    want: Want,
    why: Option<String>,
    wait: Option<Duration>,
    filed: impl FnOnce(&Request),
) -> Result<Answered> {
    let (connection, response, _) =
        first_response(INSIDE_SOCKET.as_ref(), &Query::Ask { want, why, waits: wait.is_some() })?;
    let first = outcome(response)?;
    let Some(wait) = wait.filter(|_| first.state == State::Waiting) else { return Ok(first) };
    filed(&first.request);
    if poll::ready(&connection, PollFlags::IN, Instant::now().checked_add(wait)).is_empty() {
        return Ok(first);
    }
    outcome(receive(&connection)?.ok_or_else(no_answer)?.0)
}

fn query(running: &Running, top: &str, query: &Query) -> Result<(Response, Vec<OwnedFd>)> {
    first_response(&socket_of(&running.store, running.is_inside, top), query)
        .map(|(_, response, fds)| (response, fds))
}

fn first_response(socket: &Path, query: &Query) -> Result<(Channel, Response, Vec<OwnedFd>)> {
    // Longer than the inbox waits for a change.
    let deadline = Instant::now() + 2 * PATIENCE;
    // Init waits for nobody, and hangs up if the inbox is behind.
    for pause in (0..10).map(|round| Duration::from_millis(2 << round)) {
        let connection = inbox::call(socket, query)?;
        if poll::ready(&connection, PollFlags::IN, Some(deadline)).is_empty() {
            break;
        }
        match receive(&connection)? {
            Some((response, fds)) => return Ok((connection, response, fds)),
            None => std::thread::sleep(pause),
        }
    }
    Err(no_answer())
}

/// None if the other side has hung up.
fn receive(connection: &Channel) -> Result<Option<(Response, Vec<OwnedFd>)>> {
    match connection.receive::<Result<Response>>() {
        Incoming::Message(response, fds) => Ok(Some((response?, fds))),
        Incoming::OtherVersion(version) => Err(other_version(version)),
        Incoming::Nothing | Incoming::Closed => Ok(None),
    }
}

fn outcome(response: Response) -> Result<Answered> {
    if let Response::Outcome(answered) = response { Ok(answered) } else { Err(unexpected()) }
}

fn no_answer() -> Error {
    error!("the process that keeps the run's requests does not answer")
}

fn unexpected() -> Error {
    error!("the process that keeps the run's requests gave an answer that does not fit")
}
