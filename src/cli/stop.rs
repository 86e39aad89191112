//! `sandbox-run stop`.

use std::time::{Duration, Instant};

use crate::client::Running;
use crate::error::{Kind, Result, error};
use crate::policy::places::Places;
use crate::protocol::call::Route;
use crate::store::console::Reader;
use crate::text::show;

/// A sub-agent's runner is a process of its parent's, which could hold it up for ever.
const PUTTING_AWAY: Duration = Duration::from_secs(60);

pub fn run(name: &str) -> Result<u8> {
    let places = Places::find();
    let known = Running::without_search(&places)?;
    let ended_session = known.store.end_sessions(|session| session == name)?;
    let given: Route = name.split('/').map(str::to_owned).collect();
    let started = known.store.read_console(&given).ok().flatten();
    // One that `start` made needs no search by its full name, which would call on every sandbox.
    if let Some(console) = started.as_ref().filter(|console| !console.has_ended())
        && known.ask_to_stop(&given).unwrap_or(false)
    {
        return finish(console);
    }
    let running = Running::find(&places)?;
    match running.named(name) {
        Err(error) if ended_session && error.kind == Kind::NotRunning => Ok(0),
        // Or the end of one sandbox would turn its owner's `stop` on another's sub-agent.
        Ok(found) if started.is_some() && found.description.route != given => {
            Err(error!("{} has ended", show(name))
                .remedy(format!("for {}, give that name in full", found.description.route.join("/")))
                .of_kind(Kind::NotRunning))
        }
        found => {
            let route = &found?.description.route;
            let console = running.store.read_console(route).ok().flatten();
            running.stop(route)?;
            console.as_ref().map_or(Ok(0), finish)
        }
    }
}

/// Nobody else waits for the runner of one that `start` made, which has its work to put away.
fn finish(console: &Reader) -> Result<u8> {
    console.wait_until(Instant::now() + PUTTING_AWAY)?;
    super::console::repeat_warnings(console).map(|()| 0)
}
