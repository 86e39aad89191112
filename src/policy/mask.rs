//! The `hide` and `protect` lists, with what `unhide` and `unprotect` lifted from them.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Source;
use crate::paths::{PathMap, RealPath, Tree};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// False where the restriction is lifted.
    pub on: bool,
    pub source: Source,
}

/// A set of paths, stored as marks of which the most specific decides.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mask(PathMap<Mark>);

impl Mask {
    /// Decides for `path` and everything below it, over whatever was set before.
    pub fn set(&mut self, path: RealPath, on: bool, source: Source) {
        let below: Vec<_> = self.0.within(&path).map(|(path, _)| path.clone()).collect();
        for path in below {
            self.0.remove(&path);
        }
        self.0.insert(path, Mark { on, source });
    }

    /// Takes `path` out of the set, and leaves the entries below it in force.
    pub fn lift(&mut self, path: RealPath, source: Source) {
        self.0.insert(path, Mark { on: false, source });
    }

    /// The entry that puts `path` in the set, if one does.
    pub fn holds(&self, path: &Path) -> Option<(&RealPath, &Source)> {
        self.0.covering(path).filter(|(_, mark)| mark.on).map(|(path, mark)| (path, &mark.source))
    }

    /// Whether an entry takes `path` out of the set, as against none putting it there.
    /// What [`Self::without`] takes out is no entry's doing.
    pub fn is_lifted(&self, path: &Path) -> bool {
        self.0.covering(path).is_some_and(|(_, mark)| !mark.on && mark.source != Source::held_before())
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(|mark| !mark.on)
    }

    pub fn marks(&self) -> &PathMap<Mark> {
        &self.0
    }

    /// Only the marks that bear on `path` and what is below it.
    pub fn around(mut self, path: &Path) -> Self {
        self.0.retain(|marked, _| marked.starts_with(path) || path.starts_with(marked));
        self
    }

    /// The part of the set that is at or below `top`.
    pub fn inside(&self, top: &RealPath) -> Self {
        self.without(&[top], |path| !path.starts_with(top))
    }

    /// The set less the paths that are `spared`. Whether one is must change only at `edges`.
    pub fn without(&self, edges: &[&RealPath], spared: impl Fn(&RealPath) -> bool) -> Self {
        let mut rest = Self::default();
        // Each comes after those above it.
        for path in self.0.keys().chain(edges.iter().copied()).collect::<BTreeSet<_>>() {
            let Some((at, mark)) = self.0.covering(path) else { continue };
            let (is_spared, is_covered) = (mark.on && spared(path), rest.holds(path).is_some());
            if is_spared && is_covered {
                rest.lift(path.clone(), Source::held_before());
            } else if !is_spared && (at == path || mark.on && !is_covered) {
                rest.0.insert(path.clone(), mark.clone());
            }
        }
        rest
    }

    /// Everything that either set holds. Neither side's lifts touch the other's entries.
    pub fn union(&self, other: &Self) -> Self {
        let mark = |(path, own): (&RealPath, &Mark)| {
            // A default can be enforced more gently than an entry that somebody wrote, so that one counts.
            let holders = self.holds(path).into_iter().chain(other.holds(path));
            let mark = match holders.min_by_key(|(_, source)| source.is_base()) {
                Some((_, source)) => Mark { on: true, source: source.clone() },
                None => own.clone(),
            };
            (path.clone(), mark)
        };
        Self(self.0.iter().chain(&other.0).map(mark).collect())
    }
}
