//! The supervisor's half of `--watch` and `learn`: which attempts were denials, and what would allow them.

use std::collections::BTreeSet;

use super::observer::Attempt;
use crate::policy::path::RealPath;
use crate::policy::places::Places;
use crate::policy::{Access, Policy, Verdict};
use crate::text::quote;

/// The change of policy that a denial calls for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Grant(RealPath, Access),
    Unhide(RealPath),
    Unprotect(RealPath),
}

pub struct Denials<'a> {
    policy: &'a Policy,
    places: &'a Places,
    reported: BTreeSet<RealPath>,
    pub needs: BTreeSet<Need>,
}

impl<'a> Denials<'a> {
    pub fn new(policy: &'a Policy, places: &'a Places) -> Self {
        Self { policy, places, reported: BTreeSet::new(), needs: BTreeSet::new() }
    }

    pub fn note(&mut self, Attempt { path, access, lacks }: Attempt) {
        if lacks.is_some_and(|lacks| !lacks.exists()) {
            return;
        }
        let need = match self.policy.verdict(&path) {
            Verdict::Hidden(at, _) => Need::Unhide(at.clone()),
            Verdict::Protected(at, _) => Need::Unprotect(at.clone()),
            _ if access == Access::Read => Need::Grant(path.clone(), access),
            _ => Need::Grant(self.to_grant(&path), access),
        };
        if access == Access::Write && self.reported.insert(path.clone()) {
            let flag = match &need {
                Need::Grant(path, access) => self.places.flag_for(path, *access),
                Need::Unhide(path) => format!("--unhide {}", quote(&**path)),
                Need::Unprotect(path) => format!("--unprotect {}", quote(&**path)),
            };
            tracing::warn!("a write to {path} was denied; allow it with: {flag}");
        }
        self.needs.insert(need);
    }

    /// Making, removing and replacing a file all take its directory. Where that would be too much,
    /// or the file has a grant of its own, the file has to do.
    fn to_grant(&self, path: &RealPath) -> RealPath {
        let directory = path
            .ancestors()
            .skip(1)
            .map(RealPath::new)
            .find(|above| above.is_dir())
            .unwrap_or_else(|| path.clone());
        let is_too_much =
            || self.places.sensitivity(&directory, &self.places.key_stores().0).is_some() && path.exists();
        if self.policy.grants.contains_key(path) || is_too_much() { path.clone() } else { directory }
    }
}
