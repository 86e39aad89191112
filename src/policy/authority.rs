//! The part of a policy that says what may be touched.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::egress::Egress;
use super::environment::Variables;
use super::limits::Limits;
use super::mask::Mask;
use super::{
    Access, Gap, Grant, HomeCopy, Isolation, Network, Private, Role, Sink, Source, Sourced, Watching, guards,
};
use crate::paths::{PathMap, RealPath, Tree};

/// What a run may touch and use, and how closely it is watched. A parent or the ceiling bounds all
/// of it: see [`super::narrow`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Authority {
    /// How many sandboxes are around this one.
    pub depth: u32,
    pub home: RealPath,
    pub working_dir: Sourced<RealPath>,
    pub grants: PathMap<Grant>,
    /// Links on the way to a grant, with their targets, so that its usual name works inside.
    pub links: PathMap<OsString>,
    /// Read-only files that are shown in place of the host's, each with its content.
    pub substitutes: PathMap<(Vec<u8>, Source)>,
    /// Files of the private home that start as copies.
    pub home_copies: PathMap<HomeCopy>,
    /// Where the project's caches and copies are kept.
    pub project_store: Option<RealPath>,
    /// Granted directories that the launch has yet to make.
    pub to_make: Vec<RealPath>,
    pub hidden: Mask,
    pub protected: Mask,
    pub alerts: PathMap<Source>,
    /// The unexpanded entries of the three lists above, to expand again in a live grant.
    pub guard_entries: Vec<guards::Entry>,
    pub variables: Variables,
    pub network: Sourced<Network>,
    pub egress: Egress,
    pub limits: Limits,
    /// Where events are written.
    pub logs: Vec<Sourced<Sink>>,
    pub report: Option<RealPath>,
    /// The program that the supervisor runs for each request.
    pub approver: Option<Sourced<RealPath>>,
    pub copy_on_write: Sourced<bool>,
    pub watching: Sourced<Watching>,
    pub isolation: Sourced<Isolation>,
    pub allow_userns: Sourced<bool>,
    pub allow_inner_sandbox: Sourced<bool>,
    pub max_concurrent: Sourced<u32>,
    pub max_depth: Sourced<u32>,
    pub accepted_gaps: BTreeSet<Gap>,
}

impl Authority {
    pub fn empty(home: RealPath) -> Self {
        Self {
            depth: 0,
            home,
            working_dir: Sourced::by_default(RealPath::new("/")),
            grants: PathMap::new(),
            links: PathMap::new(),
            substitutes: PathMap::new(),
            home_copies: PathMap::new(),
            project_store: None,
            to_make: Vec::new(),
            hidden: Mask::default(),
            protected: Mask::default(),
            alerts: PathMap::new(),
            guard_entries: Vec::new(),
            variables: Variables::default(),
            network: Sourced::by_default(Network::None),
            egress: Egress::default(),
            limits: Limits::default(),
            logs: Vec::new(),
            report: None,
            approver: None,
            copy_on_write: Sourced::by_default(false),
            watching: Sourced::by_default(Watching::Nothing),
            isolation: Sourced::by_default(Isolation::Full),
            allow_userns: Sourced::by_default(false),
            allow_inner_sandbox: Sourced::by_default(false),
            max_concurrent: Sourced::by_default(8),
            max_depth: Sourced::by_default(5),
            accepted_gaps: BTreeSet::new(),
        }
    }

    /// What the command can do at `path`, and the entry that decides it.
    pub fn verdict(&self, path: &Path) -> Verdict<'_> {
        Verdict::of(&self.grants, &self.hidden, &self.protected, path)
    }

    /// The paths at which `hidden` or `protected` has a mark, whether that guards or lifts.
    pub fn marked_paths(&self) -> impl Iterator<Item = &RealPath> {
        self.hidden.marks().keys().chain(self.protected.marks().keys())
    }

    pub fn is_in_private_home(&self, path: &Path) -> bool {
        let above = path.parent().and_then(|parent| self.grants.covering(parent));
        above.is_some_and(|(_, grant)| grant.role == Role::Private(Private::Home))
    }

    /// The most that the command can hand on at `path`, its own directories included.
    pub fn reach(&self, path: &Path) -> Option<Access> {
        match self.verdict(path) {
            Verdict::Private(_) => Some(Access::Write),
            verdict => verdict.access(),
        }
    }
}

/// Makes the caches among `grants` last for one run, for when there is no place to keep them.
pub(super) fn make_caches_temporary(grants: &mut PathMap<Grant>) {
    let caches = grants.values_mut().filter(|grant| grant.is_cache());
    caches.for_each(|grant| grant.role = Role::Private(Private::Scratch));
}

#[derive(Clone, Copy, Debug)]
pub enum Verdict<'a> {
    Outside,
    /// In a directory of the sandbox's own, which shows nothing of the host's.
    Private(&'a RealPath),
    Hidden(&'a RealPath, &'a Source),
    Protected(&'a RealPath, &'a Source),
    Granted(&'a RealPath, &'a Grant),
}

impl<'a> Verdict<'a> {
    pub(super) fn of(grants: &'a PathMap<Grant>, hidden: &'a Mask, protected: &'a Mask, path: &Path) -> Self {
        let Some((at, grant)) = grants.covering(path) else {
            return Self::Outside;
        };
        if let Role::Private(_) = grant.role {
            return Self::Private(at);
        }
        if let Some((at, source)) = hidden.holds(path) {
            return Self::Hidden(at, source);
        }
        match protected.holds(path) {
            Some((at, source)) if grant.access == Access::Write => Self::Protected(at, source),
            _ => Self::Granted(at, grant),
        }
    }

    /// The access to the host's file.
    pub fn access(self) -> Option<Access> {
        match self {
            Self::Outside | Self::Private(_) | Self::Hidden(..) => None,
            Self::Protected(..) => Some(Access::Read),
            Self::Granted(_, grant) => Some(grant.access),
        }
    }
}
