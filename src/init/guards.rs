//! Keeping guards in force while the host changes the files under them.
//!
//! A mount falls off when its target is replaced by rename, as `git config` does. This runs in
//! init because init cannot be stopped from inside, and sees each directory through the view.
//!
//! Directories are watched with dnotify, which costs a descriptor of our own for each. inotify would take
//! one of the user's 128 instances for each sandbox, and leave none for editors and build tools.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use super::listeners::descriptor_share;
use crate::error::{Cannot, Result};
use crate::mounts::calls::{identity, identity_at, mount_at, open};
use crate::mounts::overlay::mounts_below;
use crate::mounts::view::View;
use crate::paths::RealPath;
use crate::protocol::messages::Event;
use crate::protocol::plan::{Action, Guard};
use crate::sys::{descriptor, signal};

/// A parent's guards, under the identity of each directory above them. Names would not do: a sub-agent's
/// plan can mount any of those directories anywhere.
pub type Inherited = HashMap<(u64, u64), HashMap<std::ffi::OsString, Option<Action>>>;

#[derive(Default)]
pub struct Guards {
    grants: Vec<Grant>,
    /// Open directories, under their identities. Closing one ends its watch.
    watches: HashMap<(u64, u64), OwnedFd>,
    /// Receives the SIGIO by which a watch tells of a change. It does not say to which name.
    pub changes: Option<signal::Queue>,
    has_polled: bool,
    /// When to look, whatever the watches say.
    pub due: Option<Instant>,
}

/// A mounted grant that has guards in it.
struct Grant {
    path: RealPath,
    /// Held open, because the command may rename a private directory above it, and a later grant
    /// may cover it while a process still stands in it. Past a few hundred, it is found by its path.
    root: Option<OwnedFd>,
    guarded: Vec<(RealPath, Option<Action>, State)>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Absent,
    Present,
    /// A link is on the way to it, which leads to something that has no guard.
    Diverted,
}

impl Guards {
    /// Takes on more guards. They are looked at in the next [`Self::check`].
    pub fn add(&mut self, guards: &[Guard], view: &View) -> Result<()> {
        for Guard { grant, paths } in guards {
            let root = (self.grants.len() < descriptor_share(256)).then(|| open(&view.root, grant));
            let root = root.transpose().cannot(format_args!("watch the guards in {grant}"))?;
            let state = |action: &Option<_>| if action.is_some() { State::Present } else { State::Absent };
            let guarded = paths.iter().map(|(path, action)| (path.clone(), action.clone(), state(action)));
            self.grants.push(Grant { path: grant.clone(), root, guarded: guarded.collect() });
            self.due = Some(Instant::now());
        }
        Ok(())
    }

    pub fn for_child(&self, view: &View) -> Inherited {
        let mut inherited = Inherited::new();
        for Grant { path: grant, root, guarded } in &self.grants {
            let pairs = guarded.iter().flat_map(|it| std::iter::repeat(it).zip(it.0.ancestors().skip(1)));
            for ((path, action, _), above) in pairs.filter(|((_, action, _), _)| action.is_some()) {
                let Ok(directory) = open_in(view, grant, root, above) else { continue };
                let paths = inherited.entry(identity(&directory).unwrap_or_default()).or_default();
                paths.insert(path.strip_prefix(above).unwrap_or(path).into(), action.clone());
            }
        }
        inherited
    }

    /// Takes on the parent's guards, wherever the view has their directories. The plan may have left them
    /// out, and a guard that the parent's init renews does not reach our mounts.
    pub fn inherit(&mut self, inherited: &Inherited, view: &View) -> Result<()> {
        for grant in mounts_below(&view.root, &view.root).cannot("list the sandbox's mounts")? {
            let Ok(id) = open(&view.root, &grant).and_then(|it| identity(&it)) else { continue };
            let paths =
                inherited.get(&id).map(|all| all.iter().map(|it| (RealPath::new(it.0), it.1.clone())));
            self.add(paths.map(|paths| Guard { grant, paths: paths.collect() }).as_slice(), view)?;
        }
        Ok(())
    }

    /// Looks again if it is time, or if a watched directory has changed. An error means that a guard may
    /// be off.
    pub fn check(&mut self, view: &View) -> Result<Vec<Event>> {
        let (is_due, mut events) = (self.due.take_if(|due| *due <= Instant::now()).is_some(), Vec::new());
        if !self.changes.iter().any(signal::Queue::discard) && !is_due {
            return Ok(events);
        }
        // Watch first and look second, so that nothing happens unseen in between.
        if self.changes.is_none() {
            self.changes = Some(signal::Queue::new(signal::Set::of(&[libc::SIGIO])).cannot("receive SIGIO")?);
            // The first look sets no watch, so that the shortest runs pay for none.
            self.due = Some(Instant::now() + Duration::from_millis(5));
        } else if let Err(error) = self.watch(view) {
            self.due = Some(Instant::now() + Duration::from_millis(250));
            events.extend((!std::mem::replace(&mut self.has_polled, true)).then_some(Event::Polling(error)));
        }
        for Grant { path: grant, root, guarded } in &mut self.grants {
            for (within, action, state) in guarded {
                let path = grant.join(&within);
                let event = renew(view, open_in(view, grant, root, within), action.as_ref(), state, &path);
                events.extend(event.cannot(format_args!("keep {path} guarded"))?);
            }
        }
        Ok(events)
    }

    /// Watches the directories that are on the way to a guarded path now, as many as it can, and no others.
    fn watch(&mut self, view: &View) -> Result<()> {
        let (mut before, now, mut outcome) = (std::mem::take(&mut self.watches), &mut self.watches, Ok(()));
        for Grant { path: grant, root, guarded } in &self.grants {
            // Parents come first, so we hear of a directory that is replaced after we have opened it.
            for parent in BTreeSet::from_iter(guarded.iter().flat_map(|it| it.0.ancestors().skip(1))) {
                // Closing a directory walks all runs' locks on it, so we open it only if a link could be on the way.
                let top = root.as_ref().zip(parent.strip_prefix("/").ok().filter(|it| it.iter().count() < 2));
                let opened = || open_in(view, grant, root, parent).and_then(|it| identity(&it));
                let id = top.map_or_else(opened, |(top, name)| identity_at(top, name)).ok();
                now.extend(id.and_then(|id| before.remove_entry(&id)));
                if !id.is_some_and(|id| now.contains_key(&id)) {
                    let added = add_watch(open_in(view, grant, root, parent), now);
                    outcome = outcome.and(added.cannot(format_args!("watch {}", grant.join(parent))));
                }
            }
        }
        outcome
    }
}

fn open_in(view: &View, grant: &RealPath, root: &Option<OwnedFd>, within: &Path) -> io::Result<OwnedFd> {
    root.as_ref().map_or_else(|| open(&view.root, &grant.join(within)), |it| open(it, &RealPath::new(within)))
}

/// Succeeds if we shall hear of changes in `directory`, or of its coming within reach.
fn add_watch(directory: io::Result<OwnedFd>, watches: &mut HashMap<(u64, u64), OwnedFd>) -> io::Result<()> {
    const OUT_OF_REACH: [i32; 4] = [libc::ENOENT, libc::ENOTDIR, libc::ELOOP, libc::EACCES];
    // This fails for what is no directory, and for one that the command cannot pass either.
    match directory.and_then(|it| open(&it, &RealPath::new("/"))) {
        Err(cause) if OUT_OF_REACH.contains(&cause.raw_os_error().unwrap_or_default()) => Ok(()),
        Ok(_) if watches.len() >= descriptor_share(u64::MAX) => Err(rustix::io::Errno::MFILE.into()),
        opened => opened.and_then(|it| Ok(watches.insert(identity(&it)?, descriptor::watch(&it)?))).map(drop),
    }
}

fn renew(
    view: &View,
    target: io::Result<OwnedFd>,
    action: Option<&Action>,
    state: &mut State,
    path: &RealPath,
) -> io::Result<Option<Event>> {
    let (target, now) = match target.map_err(|cause| (cause.raw_os_error(), cause)) {
        Ok(target) => (Some(target), State::Present),
        Err((Some(libc::ENOENT | libc::ENOTDIR), _)) => (None, State::Absent),
        Err((Some(libc::ELOOP), _)) => (None, State::Diverted),
        // Another user's directory is in the way, which the command cannot pass either.
        Err((Some(libc::EACCES), _)) => return Ok(None),
        Err((_, cause)) => return Err(cause),
    };
    let before = std::mem::replace(state, now);
    Ok(match (target, action) {
        (None, _) => (now == State::Diverted && before != now).then(|| Event::Diverted(path.clone())),
        (Some(_), None) => (before != now).then(|| Event::Appeared(path.clone())),
        (Some(target), Some(_)) if mount_at(&target).is_some() => None,
        (Some(target), Some(action)) => match view.guard(action, &target) {
            // It was replaced once more, and we shall hear of that.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            Err(cause) => return Err(cause),
            Ok(()) if *action == Action::Pin => None,
            Ok(()) => Some(if before == now { Event::Regained } else { Event::Appeared }(path.clone())),
        },
    })
}
