//! Keeping a run from arming the host's git: from leaving a setting, a hook or a repository that makes git
//! run a command afterwards. `docs/git.md` has the rules.
//!
//! | When | Files |
//! |---|---|
//! | From the launch to the end | `note`, `copies`, `placeholders`, `hidden` |
//! | When the run has ended, or a sweep finds it killed | `search`, `inspect`, `links`, `held` |
//! | Reading and writing what a command chose | `files`, `index` |

mod copies;
mod files;
pub(super) mod held;
mod hidden;
mod index;
mod inspect;
mod links;
mod note;
mod placeholders;
mod search;

use std::path::Path;

use self::files::Host;
use self::held::Held;
use self::hidden::Flags;
use self::note::Note;
use self::placeholders::Placeholders;
use super::tree::Tree;
use crate::error::{Cannot, Result, reason};
use crate::paths::RealPath;
use crate::policy::Policy;
use crate::store::{Locations, Run};

/// How deep sub-agents' runs are looked for in a run's directory.
const MAX_LEVELS: usize = 32;

/// What a supervisor holds for its run.
pub struct GitGuard {
    run: Tree,
    store: RealPath,
    name: String,
    note: Note,
    placeholders: Placeholders,
    flags: Flags,
    tops: Locations,
}

impl GitGuard {
    /// Call it before the view is planned, which mounts what this makes.
    pub fn begin(policy: &Policy, run: &Run) -> Result<Self> {
        let mut guard = Self::of(run, Note::default()).cannot(format_args!("open {}", run.path))?;
        let host = Host::new().cannot("open the root directory")?;
        guard.placeholders = Placeholders::make(policy, &host);
        guard.note = Note::new(policy);
        guard.tops = Locations::of(policy, guard.note.tops.iter().cloned());
        match guard.prepare(policy, &host) {
            Ok(()) => Ok(guard),
            Err(error) => {
                guard.release(&host).iter().for_each(|warning| tracing::warn!("{warning}"));
                copies::remove_all(&guard.run);
                Err(error)
            }
        }
    }

    fn of(run: &Run, note: Note) -> std::io::Result<Self> {
        Ok(Self {
            run: Tree::of(run.directory.try_clone()?),
            store: run.path.join("../.."),
            name: run.name.clone(),
            note,
            placeholders: Placeholders::default(),
            flags: Flags::default(),
            tops: Locations::default(),
        })
    }

    fn prepare(&mut self, policy: &Policy, host: &Host) -> Result<()> {
        copies::make(policy, host, &self.run, &mut self.note)?;
        self.flags = Flags::set(policy, host, &self.store, &mut self.note);
        inspect::note_bases(host, &mut self.note);
        self.note.write(&self.run).cannot("note the state of git's files")
    }

    /// For a policy that a live grant has widened.
    pub fn widen(&mut self, policy: &Policy) {
        self.note.widen(policy);
        self.note
            .write(&self.run)
            .unwrap_or_else(|cause| tracing::warn!("cannot note a grant: {}", reason(cause)));
    }

    /// Call it before a sub-agent's live grant is mounted, with the policy that it will leave.
    pub fn prepare_grant(&mut self, policy: &Policy) -> Result<()> {
        copies::add_linked(policy, &self.run, &mut self.note).cannot("copy git's configuration")
    }

    /// Brings the host's changes to `path` into the run's copy, if it has one.
    pub fn refresh(&mut self, path: &RealPath) {
        if let Err(cause) = copies::refresh(path, &self.run, &mut self.note) {
            tracing::info!("the run keeps its earlier copy of {path}: {}", reason(cause));
        }
    }

    /// Call it when no process of the run is left. Returns the warnings.
    pub fn end(mut self) -> Vec<String> {
        let host = match Host::new() {
            Ok(host) => host,
            Err(cause) => return vec![format!("cannot check the run's repositories: {}", reason(cause))],
        };
        let mut warnings = Vec::new();
        for top in self.tops.covered() {
            self.note.leave_unchecked(top);
            warnings.push(format!(
                "a grant has covered {top} in the parent, so the run's repositories there were not checked"
            ));
        }
        let mut held = Held::new(&self.run);
        // First, because a setting of the copies may put another file in force.
        inspect::check(&host, &self.store, &self.note, &mut held);
        copies::bring_back(&host, &self.run, &self.note, &self.placeholders, &mut held);
        warnings.extend(held.into_warnings(&self.name));
        end_sub_agents(&self.run, 0);
        warnings.extend(self.release(&host));
        let _ = self.run.unlink(note::FILE.as_ref());
        warnings
    }

    fn release(&mut self, host: &Host) -> Vec<String> {
        std::mem::take(&mut self.placeholders).remove(host, &self.note);
        std::mem::take(&mut self.flags).clear(host, &self.store, &self.note)
    }
}

/// Does for a run whose supervisor was killed what that would have done.
///
/// The note says where to write, so `run` must be in our own store, which no sandbox below us can change.
pub fn end_after_kill(run: &Run) {
    let guard = || {
        let note = note_of(&Tree::of(run.directory.try_clone()?))?;
        note.map(|note| GitGuard::of(run, note)).transpose()
    };
    match guard() {
        Ok(Some(guard)) => guard.end().iter().for_each(|warning| tracing::warn!("{warning}")),
        Ok(None) => {}
        Err(cause) => {
            tracing::warn!("cannot check the repositories of the killed run {}: {}", run.name, reason(cause))
        }
    }
}

/// A run without a whole note had nothing to check, or was killed before its command started.
fn note_of(run: &Tree) -> std::io::Result<Option<Note>> {
    let note = Note::read(run)?;
    if note.is_none() {
        copies::remove_all(run);
        run.unlink(note::FILE.as_ref())?;
    }
    Ok(note)
}

/// Holds back what is in the copies of the sub-agents that ended with this run. Our own check has covered
/// their repositories. A sandbox could write their notes, so nothing outside their directories is touched.
fn end_sub_agents(run: &Tree, level: usize) {
    let runs = Path::new("sub/runs");
    for name in run.names_if_any(runs).unwrap_or_default().into_iter().filter(|_| level < MAX_LEVELS) {
        let Ok(child) = run.below(&runs.join(name)) else { continue };
        if let Ok(Some(note)) = note_of(&child) {
            copies::hold_all(&child, &note, &mut Held::new(&child));
            let _ = child.unlink(note::FILE.as_ref());
        }
        end_sub_agents(&child, level + 1);
    }
}
