//! Bringing a change to a running tree, from the host.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::FileType;

use crate::error::{Cannot, Result, error};
use crate::logger::tell_ceiling;
use crate::mounts::calls::{clone_tree, file_type, open, open_root};
use crate::policy::addition::Addition;
use crate::policy::ceiling::Ceiling;
use crate::policy::change::{Change, What};
use crate::policy::places::Places;
use crate::policy::{Access, resolve};
use crate::protocol::blob;
use crate::protocol::call::{Call, Reply, Route};
use crate::protocol::dial::Connection;
use crate::protocol::log::{Denial, Denied};
use crate::store::claim_own_directories;

const PATIENCE: Duration = Duration::from_secs(10);

/// Each sandbox that has taken or refused a change, with the access that it has to a path.
pub type Outcomes = Vec<(Route, Result<Option<Access>>)>;

/// `socket` is that of the top-level init. For a path of the host's, the caller is left in namespaces of its own.
pub fn deliver(places: &Places, socket: &Path, mut change: Change) -> Result<Outcomes> {
    let tree = match &mut change.what {
        // A parent's path is in its view already, so the ceiling has been asked.
        What::Path(addition) if change.giver.is_none() => Some(prepare(places, addition)?),
        What::Allow(rule) => {
            let admitted = Ceiling::load()?.iter().try_for_each(|ceiling| ceiling.admit_host(rule));
            admitted
                .inspect_err(|error| tell_ceiling(Denial::of(Denied::Grant, &rule, error)))
                .map(|()| None)?
        }
        _ => None,
    };
    let (top, name) = (&change.to[..1], change.to.join("/"));
    let description = blob::pack(&change).cannot("write the request")?;
    let fds: Vec<_> = [&description].into_iter().chain(&tree).map(AsFd::as_fd).collect();
    let gather = || {
        let init = Connection::open(socket, &Call::Grant(change.start(), change.subject()), &fds)?;
        let (deadline, mut outcomes) = (Instant::now() + PATIENCE, Outcomes::new());
        while let Some((reply, _)) = init.next(Some(deadline))? {
            let (below, outcome) = match reply {
                Reply::Done(route, access) => (route, Ok(access)),
                Reply::Failed(route, error) => (route, Err(error)),
                _ => continue,
            };
            let route = [top, &below].concat();
            // Its siblings only decline it, and one that is slow to do so must not hold the answer up.
            let is_last = !change.is_inherited && route == change.to;
            outcomes.push((route, outcome));
            if is_last {
                break;
            }
        }
        Result::Ok(outcomes)
    };
    let outcomes = gather().map_err(|error: crate::error::Error| error!("cannot reach {name}: {error}"))?;
    if outcomes.iter().all(|(route, outcome)| outcome.is_ok() && *route != change.to) {
        return Err(error!("{name} ended before it could be changed"));
    }
    Ok(outcomes)
}

/// Fits a path to the ceiling, and returns its tree.
fn prepare(places: &Places, addition: &mut Addition) -> Result<OwnedFd> {
    let path = addition.path.clone();
    let admitted = Ceiling::load()?.iter().try_for_each(|ceiling| ceiling.admit(addition));
    admitted.inspect_err(|error| tell_ceiling(Denial::of(Denied::Grant, &path, error)))?;
    // No live grant can make /etc writable, and one that covers the home is refused.
    let is_possible = addition.access == Access::Write && !places.home.real.starts_with(&path);
    claim_own_directories(places, |directory| {
        is_possible && directory.starts_with(&path) && !directory.starts_with("/etc")
    })?;
    // Cloning a mount takes a namespace of our own.
    if !rustix::process::geteuid().is_root() || unshare(CloneFlags::CLONE_NEWNS).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS).cannot("create namespaces")?;
    }
    // The path had no link in it when it was shown, and none is followed now.
    let linked =
        || error!("cannot grant {path}: a link has taken its place, or that of a directory above it");
    let found = match open_root().and_then(|root| open(&root, &path)) {
        Err(cause) if cause.raw_os_error() == Some(libc::ELOOP) => return Err(linked()),
        opened => opened.cannot(format_args!("grant {path}"))?,
    };
    match file_type(&found).cannot(format_args!("inspect {path}"))? {
        FileType::Symlink => Err(linked()),
        kind if let Some(why) = resolve::unfit(&path, kind, addition.access) => {
            Err(error!("cannot grant {path}: {why}"))
        }
        _ => clone_tree(&found).cannot(format_args!("take hold of {path}")),
    }
}
