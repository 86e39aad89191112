//! Keeping guards in force while the host changes the files under them.
//!
//! A mount falls off when its target is replaced by rename, as `git config` does. This runs in
//! init because init cannot be stopped from inside, and sees each directory through the view.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use rustix::fs::{AtFlags, StatxAttributes, StatxFlags};

use super::channel::Event;
use super::view::{self, View};
use crate::error::{Cannot, Result};
use crate::plan::{Action, Plan};
use crate::policy::path::RealPath;
use crate::sys::descriptor::path_of;

/// Closing an inotify instance takes milliseconds, which a short run must not pay.
const FIRST_LOOK: Duration = Duration::from_millis(50);
/// How often we look where the user's inotify limits are used up.
const POLL: Duration = Duration::from_millis(250);

struct Guarded {
    path: RealPath,
    /// None: there is no mount, because the path was absent.
    action: Option<Action>,
    present: bool,
}

pub struct Watch {
    guarded: Vec<Guarded>,
    inotify: Option<Inotify>,
    due: Option<Instant>,
}

impl Watch {
    pub fn new(plan: &Plan) -> Self {
        let is_guard = |action: &Action| {
            matches!(action, Action::Pin | Action::Protect | Action::Hide | Action::HideAllBut)
        };
        let steps = plan.steps.iter().filter(|step| is_guard(&step.action));
        let mounted = steps.map(|step| Guarded {
            path: step.path.clone(),
            action: Some(step.action.clone()),
            present: true,
        });
        let absent =
            plan.absent.iter().map(|path| Guarded { path: path.clone(), action: None, present: false });
        let guarded: Vec<_> = mounted.chain(absent).collect();
        Self { due: (!guarded.is_empty()).then(|| Instant::now() + FIRST_LOOK), guarded, inotify: None }
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Looks again if it is time, or if something happened to a name that matters.
    pub fn attend(&mut self, view: &View) -> Result<Vec<Event>> {
        let changes =
            self.inotify.as_ref().and_then(|inotify| inotify.read_events().ok()).unwrap_or_default();
        let matters = |name: &std::ffi::OsString| {
            self.guarded.iter().any(|guarded| guarded.path.iter().any(|part| part == name))
        };
        let changed = changes.iter().any(|change| change.name.as_ref().is_none_or(matters));
        if !changed && self.due.is_none_or(|due| due > Instant::now()) {
            return Ok(Vec::new());
        }
        // Watch first and look second, so that nothing happens unseen in between.
        self.due = self.subscribe(view).is_none().then(|| Instant::now() + POLL);
        self.guarded.iter_mut().filter_map(|guarded| guarded.look(view).transpose()).collect()
    }

    /// Watches the nearest directory above each guarded path.
    fn subscribe(&mut self, view: &View) -> Option<()> {
        if self.inotify.is_none() {
            self.inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        }
        let inotify = self.inotify.as_ref()?;
        let changes = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_DELETE;
        let mut parents: Vec<_> = self.guarded.iter().map(|guarded| guarded.path.join("..")).collect();
        parents.dedup();
        for parent in parents {
            let nearest =
                parent.ancestors().find_map(|above| view::open(&view.root, &RealPath::new(above)).ok())?;
            inotify.add_watch(path_of(&nearest).as_str(), changes).ok()?;
        }
        Some(())
    }
}

impl Guarded {
    fn look(&mut self, view: &View) -> Result<Option<Event>> {
        let was_present = self.present;
        let target = view::open(&view.root, &self.path);
        self.present = target.is_ok();
        let Ok(target) = target else { return Ok(None) };
        let Some(action) = &self.action else {
            return Ok((!was_present).then(|| Event::Appeared(self.path.clone())));
        };
        if is_mounted(&target) {
            return Ok(None);
        }
        match view.guard(action, &target) {
            // It was replaced once more, and we shall hear of that.
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            other => other.cannot(format_args!("guard {} again after it was replaced", self.path))?,
        }
        Ok(match action {
            Action::Pin => None,
            _ if was_present => Some(Event::Regained(self.path.clone())),
            _ => Some(Event::Appeared(self.path.clone())),
        })
    }
}

fn is_mounted(fd: &OwnedFd) -> bool {
    let stat = rustix::fs::statx(fd, "", AtFlags::EMPTY_PATH, StatxFlags::empty());
    stat.is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
