//! Finding the running sandboxes, and calling on one.

use std::collections::{HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Resource, getrlimit};

use crate::error::{Cannot, Kind, Result, error};
use crate::paths::inside::INSIDE_SOCKET;
use crate::policy::places::Places;
use crate::policy::{Held, Policy};
use crate::protocol::blob;
use crate::protocol::call::{Call, Description, Reply, Route};
use crate::protocol::dial::{Connection, other_version};
use crate::store::Store;
use crate::text::show;

pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// For the description of one run's tree.
const MAX_CALLS: usize = 8;
/// How many runs are called before the first answer is read. On a busy host each init waits for a processor,
/// and one after the other those waits would add up.
const CALLS_AT_ONCE: u64 = 64;

/// The sandboxes that we may see: on the host all of the user's, inside one those that it started.
pub struct Running {
    pub store: Store,
    pub(super) is_inside: bool,
    /// Parents first, and siblings by age.
    pub sandboxes: Vec<Found>,
    /// The runs that gave no description, with the reason.
    pub silent: Vec<(String, crate::error::Error)>,
}

pub struct Found {
    pub description: Description,
    /// For a slot.
    pub is_waiting: bool,
    /// The process id of its init, as we see it.
    pub init: Option<u32>,
}

impl Found {
    /// It has described itself, so its words may hold anything.
    fn waiting(mut description: Description) -> Self {
        description
            .profiles
            .iter_mut()
            .chain(&mut description.command)
            .for_each(|text| *text = show(text).to_string());
        Self { description, is_waiting: true, init: None }
    }
}

/// Where the calls for the run `top` and its sub-agents go. Inside a sandbox that is our own init.
pub(super) fn socket_of(store: &Store, is_inside: bool, top: &str) -> PathBuf {
    if is_inside { INSIDE_SOCKET.into() } else { store.socket(top) }
}

/// The policy that the sandbox `name` of our own starting has now. None if it does not answer.
pub fn live_policy(store: &Store, is_inside: bool, name: &str) -> Option<Policy> {
    let route = is_inside.then(|| name.to_owned()).into_iter().collect();
    let init = Connection::open(&socket_of(store, is_inside, name), &Call::PolicyOf(route), &[]).ok()?;
    let (Reply::Policy, fds) = init.next(Some(Instant::now() + PATIENCE)).ok()?? else { return None };
    blob::unpack::<Held>(fds.first()?).ok().map(|held| held.policy)
}

impl Running {
    /// Knows of no sandbox, and can call on one by its route.
    pub fn without_search(places: &Places) -> Result<Self> {
        let store = Store::open(places, crate::work::CALLBACKS)?;
        Ok(Self { store, is_inside: places.inside, sandboxes: Vec::new(), silent: Vec::new() })
    }

    pub fn find(places: &Places) -> Result<Self> {
        let found = Self::without_search(places)?;
        found.store.sweep_and_report();
        found.search(PATIENCE)
    }

    /// Calls on every run, and waits for each for as long as `patience`.
    pub fn search(mut self, patience: Duration) -> Result<Self> {
        let names = if self.is_inside { vec![String::new()] } else { self.store.names()? };
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        for names in names.chunks((descriptors / 8).clamp(1, CALLS_AT_ONCE) as usize) {
            // A call that fails is made again when its turn comes.
            let calls: Vec<_> = names.iter().map(|name| self.call_for_description(name).ok()).collect();
            for (name, call) in names.iter().zip(calls) {
                match self.describe(name, call, patience) {
                    Ok(sandboxes) => self.sandboxes.extend(sandboxes),
                    // It is just starting, or just ending.
                    Err(error) if error.kind == Kind::NotRunning => {}
                    Err(error) => self.silent.push((name.clone(), error)),
                }
            }
        }
        let descriptions = self.sandboxes.iter().map(|run| &run.description);
        let started: HashMap<_, _> = descriptions.map(|run| (run.route.clone(), run.started)).collect();
        self.sandboxes.sort_by_cached_key(|Found { description: run, .. }| {
            let key =
                |depth: usize| (started.get(&run.route[..depth]).copied(), run.route[depth - 1].clone());
            (1..=run.route.len()).map(key).collect::<Vec<_>>()
        });
        Ok(self)
    }

    fn call_for_description(&self, top: &str) -> Result<Connection> {
        let socket = socket_of(&self.store, self.is_inside, top);
        Connection::open(&socket, &Call::Describe(self.route_of(top)), &[])
    }

    /// Adds the answers to one call to `found`. Returns whether no sandbox's child is missing from it.
    fn gather(
        init: Connection,
        patience: Duration,
        found: &mut HashMap<(Route, SystemTime), Found>,
    ) -> Result<bool> {
        let (deadline, mut missing) = (Instant::now() + patience, HashMap::new());
        let mut add =
            |one: Found| found.insert((one.description.route.clone(), one.description.started), one);
        while let Some((reply, fds)) = init.next(Some(deadline))? {
            match (reply, fds.first()) {
                (Reply::Sandbox(description, children), init) => {
                    missing.insert(description.route.clone(), children);
                    // The one that we are in has no route.
                    if !description.route.is_empty() {
                        add(Found {
                            description,
                            is_waiting: false,
                            init: init.and_then(super::usage::pid_of),
                        });
                    }
                }
                (Reply::Queued, Some(all)) => {
                    let all: Vec<_> = blob::unpack(all).cannot("read the list of those that wait")?;
                    all.into_iter().for_each(|one| drop(add(Found::waiting(one))));
                }
                _ => {}
            }
        }
        for (route, _) in found.keys() {
            missing
                .get_mut(&route[..route.len() - 1])
                .into_iter()
                .for_each(|count| *count = count.saturating_sub(1));
        }
        Ok(missing.values().all(|&count| count == 0))
    }

    /// `first` is a call that has been made already.
    fn describe(&self, top: &str, mut first: Option<Connection>, patience: Duration) -> Result<Vec<Found>> {
        // No init waits for us to read, so a large tree's answers can overflow the connection.
        let mut ask = || -> Result<Vec<Found>> {
            let mut found = HashMap::new();
            for _ in 0..MAX_CALLS {
                let init = first.take().map_or_else(|| self.call_for_description(top), Ok)?;
                if Self::gather(init, patience, &mut found)? {
                    break;
                }
            }
            // One that got its slot between two calls has answered as both.
            let running = found.values().filter(|one| !one.is_waiting);
            let running: HashSet<_> = running.map(|one| one.description.route.clone()).collect();
            Ok(found
                .into_values()
                .filter(|one| !one.is_waiting || !running.contains(&one.description.route))
                .collect())
        };
        match ask()? {
            // An init that is ending hangs up once, and is gone for the next call. One from before the
            // protocol had versions hangs up every time.
            none if none.is_empty() && !self.is_inside => {
                std::thread::sleep(Duration::from_millis(20));
                Some(ask()?).filter(|found| !found.is_empty()).ok_or_else(|| other_version(0))
            }
            found => Ok(found),
        }
    }

    /// The route of the init that a call for `top` reaches.
    pub fn route_of(&self, top: &str) -> Route {
        if self.is_inside { Route::new() } else { vec![top.to_owned()] }
    }

    /// Makes a call, and gathers the replies until every sandbox has let go of the connection.
    pub fn ask(&self, top: &str, call: &Call, fds: &[BorrowedFd<'_>]) -> Result<Vec<Reply>> {
        let socket = socket_of(&self.store, self.is_inside, top);
        let replies = Connection::open(&socket, call, fds)?.all(Instant::now() + PATIENCE)?;
        Ok(replies.into_iter().map(|(reply, _)| reply).collect())
    }

    /// The sandbox with this full name, else the only one whose name ends in it.
    pub fn named(&self, name: &str) -> Result<&Found> {
        let wanted: Route = name.split('/').map(str::to_owned).collect();
        if let Some((_, why)) = self.silent.iter().find(|(top, _)| *top == wanted[0]) {
            return Err(error!("run {} does not answer: {why}", wanted[0]));
        }
        let matches: Vec<_> =
            self.sandboxes.iter().filter(|run| run.description.route.ends_with(&wanted)).collect();
        match (matches.iter().find(|run| run.description.route == wanted), matches.as_slice()) {
            (Some(run), _) | (None, [run]) => Ok(run),
            (None, []) => Err(error!("no running sandbox is called {}", show(name))
                .remedy("`sandbox-run ps` lists them")
                .of_kind(Kind::NotRunning)),
            (None, _) => {
                let names: Vec<_> = matches.iter().map(|run| run.description.route.join("/")).collect();
                Err(error!("several sandboxes are called {}", show(name))
                    .remedy(format!("name one of: {}", names.join(", "))))
            }
        }
    }

    /// Returns whether a sandbox answered, and then only when it has ended.
    pub fn ask_to_stop(&self, route: &Route) -> Result<bool> {
        let call = Call::Stop(route[self.route_of(&route[0]).len()..].to_vec());
        Ok(!self.ask(&route[0], &call, &[])?.is_empty())
    }

    /// Returns when the sandbox has ended.
    pub fn stop(&self, route: &Route) -> Result<()> {
        let (top, name) = (&route[0], route.join("/"));
        let is_heard = match self.ask_to_stop(route) {
            Err(error) if error.kind == Kind::NotRunning => true,
            is_heard => is_heard.map_err(|error| error!("cannot stop {name}: {error}"))?,
        };
        // Without an answer it has either ended by itself, or never heard us.
        if !is_heard
            && self
                .describe(top, None, PATIENCE)
                .is_ok_and(|left| left.iter().any(|run| run.description.route == *route))
        {
            return Err(error!("{name} did not get the request to stop").remedy("try again"));
        }
        Ok(())
    }
}
