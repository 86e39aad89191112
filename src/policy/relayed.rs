//! What a sandbox holds only because it was approved for a sub-agent below it.
//!
//! A sub-agent never holds more than its parent, so an approval has to reach every sandbox above the
//! asker. The asker's siblings must not gain by that, not even those that start later. So nothing that
//! is relayed is inherited, and a parent hands it on only by naming it in a flag.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::guards::Guards;
use super::host::Rule;
use super::mask::Mask;
use super::{Access, Authority, Grant, Policy, Role, Source, Sourced, Verdict};
use crate::paths::{RealPath, Tree};

pub(super) const WHY_CUT: &str = "the parent holds it only for another sub-agent";

/// What held at a path before it was relayed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Displaced {
    grant: Option<Grant>,
    /// The entry only keeps the write access that a wider grant gave before the approval.
    is_repeated: bool,
    /// What hid it, with the exceptions.
    hidden_before: Mask,
    /// The guards that later grants would have put there.
    hidden: Mask,
    protected: Mask,
}

impl Policy {
    /// Marks the grant of `path` as relayed, and those that came with it. `before` is this policy without them.
    pub fn relay(&mut self, path: &RealPath, before: &Self) {
        let is_new =
            |at: &RealPath| at == path || at.is_below(path) && !before.authority.grants.contains_key(at);
        let heirs = before.inheritable();
        for (at, grant) in self.authority.grants.iter_mut().filter(|(at, _)| is_new(at)) {
            let hidden = Some(&before.authority.hidden).filter(|hidden| hidden.holds(at).is_some());
            let displaced = Displaced {
                is_repeated: grant.source.is_repeated(),
                hidden_before: hidden.map(|hidden| hidden.inside(at)).unwrap_or_default(),
                ..Displaced::default()
            };
            // A second approval of the path must not lift the restriction that the first has become.
            self.options.relayed.entry(at.clone()).or_insert(displaced).grant =
                heirs.authority.grants.get(at).cloned();
            grant.source = Source::relayed();
        }
    }

    /// Keeps the `guards` of a grant of `top` for the sub-agents that will inherit it without what is relayed.
    pub fn guard_relayed(&mut self, top: &RealPath, guards: &Guards) {
        for (path, displaced) in
            self.options.relayed.iter_mut().filter(|(path, _)| path.starts_with(top) || top.starts_with(path))
        {
            displaced.hidden = displaced.hidden.union(&guards.hidden.inside(path));
            displaced.protected = displaced.protected.union(&guards.protected.inside(path));
        }
    }

    /// Makes `access` to a relayed `path` the sandbox's own, to be inherited like any other. `before` is this
    /// policy without the grant that gives it.
    pub fn adopt(&mut self, path: &RealPath, access: Access, before: &Self) {
        // Inside a relayed directory, the path has that one's access.
        let around = before.authority.grants.covering(path);
        if let Some((_, around)) = around.filter(|(at, _)| before.options.relayed.contains_key(*at)) {
            self.authority.grants.entry(path.clone()).or_insert(around.clone());
            self.relay(path, before);
        }
        let (Some(displaced), Some(grant)) =
            (self.options.relayed.get_mut(path), self.authority.grants.get_mut(path))
        else {
            return;
        };
        let own = before.inheritable().authority.live_grant(path, access);
        (displaced.grant, displaced.hidden_before) = (Some(own.clone()), Mask::default());
        displaced.hidden.lift(path.clone(), Source::held_before());
        if own.access >= grant.access {
            *grant = own;
            // The guards on what lies in it still bind those who inherit it.
            if displaced.hidden.is_empty() && displaced.protected.is_empty() {
                self.options.relayed.remove(path);
            }
        }
    }

    /// This policy without all that is relayed.
    pub fn inheritable(&self) -> Cow<'_, Self> {
        self.keeping_relayed(|_| false)
    }

    /// What bounds a sub-agent that asks for `request`: of what is relayed, only what its flags name.
    pub fn bound_for(&self, request: &Authority) -> Cow<'_, Self> {
        let is_named = |path: &RealPath| request.grants.get(path).is_some_and(|grant| grant.source.is_flag());
        let mut bound = self.keeping_relayed(is_named);
        if let Cow::Owned(bound) = &mut bound {
            let is_held = |rule: &&Sourced<Rule>| {
                rule.source.is_flag()
                    && self.authority.egress.allow.iter().any(|held| held.value.opens(&rule.value))
            };
            // A sub-agent may have any of its parent's private directories, and the mount would come with one.
            for path in self.options.relayed.keys().filter(|path| !is_named(path)) {
                let is_private = |grant: &Grant| matches!(grant.role, Role::Private(_));
                let mut near = request.grants.within(path).chain(request.grants.covering(path));
                let is_exposed = matches!(bound.verdict(path), Verdict::Private(_))
                    && near.any(|(_, grant)| !is_private(grant));
                let own = &mut bound.authority;
                // A flag that names a part of it gets that part alone, and not what is hidden inside that.
                for (part, _) in request.grants.within(path).filter(|(part, _)| is_named(part)) {
                    let (Some(_), Some((_, held))) =
                        (self.verdict(part).access(), self.authority.grants.covering(part))
                    else {
                        continue;
                    };
                    own.grants.insert(part.clone(), held.clone());
                    if own.hidden.holds(part).is_some() {
                        own.hidden.lift(part.clone(), Source::relayed());
                    }
                }
                if is_exposed {
                    let mut guard = Mask::default();
                    guard.set(path.clone(), true, Source::relayed());
                    // Those parts stay in view, and so does what the parent holds in there by other entries.
                    own.grants.within(path).for_each(|(at, _)| guard.lift(at.clone(), Source::held_before()));
                    own.hidden = guard.union(&own.hidden);
                }
            }
            bound.authority.egress.allow.extend(request.egress.allow.iter().filter(is_held).cloned());
            self.restrict(&mut bound.authority);
        }
        bound
    }

    fn keeping_relayed(&self, keeps: impl Fn(&RealPath) -> bool) -> Cow<'_, Self> {
        let relayed = Source::relayed();
        if self.options.relayed.is_empty()
            && self.authority.egress.allow.iter().all(|rule| rule.source != relayed)
        {
            return Cow::Borrowed(self);
        }
        let mut policy = self.clone();
        let Authority { grants, hidden, protected, egress, .. } = &mut policy.authority;
        egress.allow.retain(|rule| rule.source != relayed);
        for (path, displaced) in std::mem::take(&mut policy.options.relayed) {
            if keeps(&path) {
                continue;
            }
            *hidden = hidden.union(&displaced.hidden_before).union(&displaced.hidden);
            *protected = protected.union(&displaced.protected);
            match displaced.grant {
                Some(grant) => grants.insert(path, grant),
                None => grants.remove(&path),
            };
        }
        self.restrict(&mut policy.authority);
        Cow::Owned(policy)
    }

    /// Puts back the restrictions that `part` has lost with what is relayed. A read-only grant inside a
    /// writable one is such a restriction.
    fn restrict(&self, part: &mut Authority) {
        part.hidden = part.hidden.union(&self.authority.hidden);
        let unrestricted = part.grants.clone();
        for (path, own) in
            self.authority.grants.iter().filter(|(at, _)| self.options.relayed.contains_key(*at))
        {
            let around =
                unrestricted.covering(path).filter(|(_, grant)| !matches!(grant.role, Role::Private(_)));
            let Some((_, around)) = around else { continue };
            if around.access > own.access {
                part.grants.insert(path.clone(), Grant { source: Source::live_grant(), ..own.clone() });
            } else if self.options.relayed[path].is_repeated
                && part.grants.covering(path).is_some_and(|(_, now)| now.access < around.access)
            {
                part.grants.insert(path.clone(), Grant { source: Source::wider_grant(), ..around.clone() });
            }
        }
    }
}
