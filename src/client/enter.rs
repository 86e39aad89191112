//! Getting a monitor in a running sandbox.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use super::Running;
use super::running::{PATIENCE, socket_of};
use crate::error::{Cannot, Kind, Result, error};
use crate::policy::places::Places;
use crate::protocol::blob;
use crate::protocol::call::{Call, Reply, Route, is_run_name};
use crate::protocol::channel::Channel;
use crate::protocol::dial::Connection;
use crate::protocol::exec::Visit;
use crate::store::Store;

pub struct Entered {
    /// The sandbox's full name.
    pub name: String,
    pub monitor: Channel,
    pub has_terminals: bool,
}

impl Entered {
    pub fn new(places: &Places, name: &str) -> Result<Self> {
        // A full name needs no search, which would call on every sandbox.
        let (store, route): (_, Route) =
            (Store::open(places, crate::work::CALLBACKS)?, name.split('/').map(str::to_owned).collect());
        if route.iter().all(|name| is_run_name(name))
            && let Some(entered) = Self::call(&store, places, &route)?
        {
            return Ok(entered);
        }
        let running = Running::find(places)?;
        let found = running.named(name)?;
        // Or any sandbox could get the commands and files of one that has ended, by naming a sub-agent so.
        if found.description.route != route && store.read_console(&route)?.is_some() {
            let other = found.description.route.join("/");
            return Err(error!("cannot enter {name}: it has ended")
                .remedy(format!("for {other}, give that name in full"))
                .of_kind(Kind::NotRunning));
        }
        let (route, why) = (
            &found.description.route,
            if found.is_waiting { "it is waiting for a slot" } else { "it has ended" },
        );
        Self::call(&store, places, route)?
            .ok_or_else(|| error!("cannot enter {}: {why}", route.join("/")).of_kind(Kind::NotRunning))
    }

    /// For a sandbox of our own starting, by its exact name.
    pub fn if_running(places: &Places, store: &Store, name: &str) -> Result<Option<Self>> {
        Self::call(store, places, &vec![name.to_owned()])
    }

    /// None if no sandbox answers.
    fn call(store: &Store, places: &Places, route: &Route) -> Result<Option<Self>> {
        let name = route.join("/");
        let call = Call::Exec(route[usize::from(!places.inside)..].to_vec());
        let init = Connection::open(&socket_of(store, places.inside, &route[0]), &call, &[]);
        match init.and_then(|init| init.next(Some(Instant::now() + PATIENCE))) {
            Ok(Some((Reply::Entered { has_terminals }, mut fds))) => {
                Ok(fds.pop().map(|monitor| Self { name, monitor: Channel(monitor), has_terminals }))
            }
            Err(error) if error.kind == Kind::NotRunning => Ok(None),
            Ok(Some((Reply::Failed(_, error), _))) | Err(error) => {
                Err(error!("cannot enter {name}: {error}"))
            }
            Ok(_) => Ok(None),
        }
    }

    pub fn ask_for(&self, visit: &Visit, fds: Vec<OwnedFd>) -> Result<()> {
        let send = |request: OwnedFd| {
            self.monitor.send(&(), &[&request].into_iter().chain(&fds).map(AsFd::as_fd).collect::<Vec<_>>())
        };
        blob::pack(visit).and_then(send).cannot(format_args!("send the request to {}", self.name))
    }
}
