//! What is noted at the launch, so that a sweep can end a killed run as its supervisor would have.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files::Files;
use crate::paths::{PathMap, RealPath, Tree as _};
use crate::policy::{Access, Isolation, Policy, Role, git_guards};
use crate::work::ledger::encode;
use crate::work::tree::{Node, Time, Tree};

/// In a run's directory. It is stored with postcard, so a change to a field takes another name.
pub const FILE: &str = "git-note";
const MAX_BYTES: u64 = 256 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Note {
    pub is_sub_agent: bool,
    /// None until the note is written, which is the launch.
    launched: Option<Time>,
    /// The grants in which the run's writes go to the host.
    pub tops: BTreeSet<RealPath>,
    /// Whether what is at a path is to be checked. The most specific entry decides.
    pub checked: PathMap<bool>,
    /// The git directories that the policy guards.
    pub git_dirs: BTreeSet<RealPath>,
    /// For each git directory that was known at the launch, the files that could name a command.
    pub bases: PathMap<Files>,
    /// The gitlinks of each checkout whose index was read at the launch.
    pub gitlinks: PathMap<BTreeSet<RealPath>>,
    /// What each copy started as, by the path that it stands for.
    pub copies: PathMap<Files>,
    /// The copied configuration files that did not turn `config.worktree` on at the launch.
    pub unsplit: BTreeSet<RealPath>,
    /// The git directories in whose index the run's hidden files are flagged.
    pub flagged: BTreeSet<RealPath>,
}

/// Whether the run can write at `path`, and no overlay of its own takes that.
pub fn reaches_host(policy: &Policy, path: &RealPath) -> bool {
    policy.verdict(path).access() == Some(Access::Write)
        && !(policy.has_own_overlay() && policy.holds_back(path))
}

impl Note {
    pub fn new(policy: &Policy) -> Self {
        let mut note = Self { is_sub_agent: policy.authority.depth > 0, ..Self::default() };
        note.widen(policy);
        note
    }

    /// Takes in the places that `policy` can write, where they are not known yet.
    pub fn widen(&mut self, policy: &Policy) {
        let authority = &policy.authority;
        let reaches_host = |path: &RealPath| reaches_host(policy, path);
        let work =
            authority.grants.iter().filter(|(path, grant)| grant.role == Role::Work && reaches_host(path));
        let added: PathMap<()> =
            work.filter(|(path, _)| !self.tops.contains(*path)).map(|(path, _)| (path.clone(), ())).collect();
        let marks = authority.marked_paths();
        for path in authority.grants.keys().chain(marks).filter(|path| added.covering(path).is_some()) {
            let is_checked = reaches_host(path) && !authority.protected.is_lifted(path);
            self.checked.entry(path.clone()).or_insert(is_checked);
        }
        self.tops.extend(added.into_keys());
        for git_dir in git_guards::git_dirs(policy).into_iter().filter(reaches_host) {
            if !self.git_dirs.insert(git_dir.clone()) {
                continue;
            }
            // No mount covers one that is absent, and a `commondir` may be another run's placeholder.
            for name in ["commondir", "config", "config.worktree", "hooks"] {
                let path = git_dir.join(name);
                if !authority.protected.is_lifted(&path)
                    && (name == "commondir" || path.symlink_metadata().is_err())
                {
                    self.checked.insert(path, true);
                }
            }
        }
        if authority.isolation.value == Isolation::Landlock {
            // Without copies, the run's changes to these cannot be told from the host's. They are reported.
            let shared =
                self.git_dirs.iter().flat_map(|git_dir| ["config", "hooks"].map(|it| git_dir.join(it)));
            self.checked.extend(shared.filter(|path| path.exists()).map(|path| (path, false)));
        }
    }

    /// For a grant whose path no longer leads to what the run could write.
    pub fn leave_unchecked(&mut self, top: &RealPath) {
        self.tops.remove(top);
        self.git_dirs.retain(|git_dir| !git_dir.starts_with(top));
        self.checked.retain(|path, _| !path.starts_with(top));
        self.checked.insert(top.clone(), false);
    }

    pub fn is_checked(&self, path: &Path) -> bool {
        self.checked.covering(path).is_some_and(|(_, is_checked)| *is_checked)
    }

    pub fn is_in_tops(&self, path: &RealPath) -> bool {
        self.tops.iter().any(|top| path.starts_with(top))
    }

    /// Whether a file's time may be after the launch. A doubt counts as yes.
    pub fn is_since_launch(&self, time: Time) -> bool {
        self.launched.is_some_and(|launched| {
            time == launched || Node { changed: time, ..Node::default() }.changed_since(launched)
        })
    }

    pub fn write(&mut self, run: &Tree) -> io::Result<()> {
        if self.launched.is_some() {
            return run.replace(FILE.as_ref(), &encode(self)?);
        }
        if self.tops.is_empty() && self.copies.is_empty() && self.flagged.is_empty() {
            self.launched = Some(Time::now(rustix::time::ClockId::RealtimeCoarse));
            return Ok(());
        }
        // The note's own change time is the launch, by the clock that dates files. Since Linux 6.13 that is
        // exact, and not up to a tick early, for a file whose time was asked for before it was written.
        let mut file = run.create(FILE.as_ref(), 0o600)?;
        file.metadata()?;
        file.write_all(&encode(self)?)?;
        self.launched = Some(Node::of(&file.metadata()?).changed);
        Ok(())
    }

    /// None if the run has none, or half of one.
    pub fn read(run: &Tree) -> io::Result<Option<Self>> {
        let Some(bytes) = run.read(FILE.as_ref(), MAX_BYTES)? else { return Ok(None) };
        let Ok(note) = postcard::from_bytes::<Self>(&bytes) else { return Ok(None) };
        let written = run.node(FILE.as_ref())?.map(|node| node.changed);
        Ok(Some(Self { launched: note.launched.or(written), ..note }))
    }
}
