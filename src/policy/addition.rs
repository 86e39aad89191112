//! A directory or a file that is granted to a running sandbox.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::guards::{self, Entry, Guard, Guards};
use super::ignored::Ignored;
use super::mask::Mask;
use super::places::{AGENT_LOGINS, KEY_STORES, Places};
use super::trace::Tracer;
use super::{Access, Authority, Grant, Policy, Role, Source, Verdict, placeholders};
use crate::error::{Result, error};
use crate::paths::{RealPath, Tree};

#[derive(Clone, Serialize, Deserialize)]
pub struct Addition {
    pub path: RealPath,
    pub access: Access,
    /// What the sandboxes above have found to guard in it. Each sandbox spares what it could use before.
    pub guards: Guards,
    /// Whoever approved it has named it, so it is shown even if it is a key store.
    pub is_named: bool,
}

const NAMED: &str = "a grant that names it";

impl Addition {
    /// `policy`, without the guards that this grant lifts: those on what was approved for a sibling, and
    /// if it was named, that on a key store.
    pub fn uncovered_in(&self, policy: &Policy) -> Policy {
        let (mut policy, store) = (policy.clone(), Source::key_store());
        let hidden = &mut policy.authority.hidden;
        let is_lifted = |source: &Source| *source == Source::relayed() || self.is_named && *source == store;
        let own = hidden.holds(&self.path).is_some_and(|(_, source)| is_lifted(source)).then_some(&self.path);
        let below = hidden.marks().within(&self.path).filter(|(_, mark)| mark.source == Source::relayed());
        for path in below.map(|(path, _)| path).chain(own).cloned().collect::<Vec<_>>() {
            hidden.lift(path, Source::rule(NAMED));
        }
        policy
    }

    /// Refuses a directory that `policy` cannot take.
    pub fn check(&self, policy: &Policy) -> Result<()> {
        let path = &self.path;
        if let Some((at, source)) = policy.authority.hidden.holds(path) {
            return Err(error!("the run hides {at} ({source})"));
        }
        let overlaps = |directory: &&RealPath| directory.starts_with(path) || path.starts_with(directory);
        if let Some(directory) = policy.held_back().find(overlaps).filter(|_| policy.has_own_overlay()) {
            return Err(error!("it would lead around the overlay on {directory}"));
        }
        match policy.authority.grants.within(path).find(|(_, grant)| matches!(grant.role, Role::Private(_))) {
            Some((at, _)) => Err(error!("it would cover {at}, which is the sandbox's own")
                .remedy("grant a directory below it")),
            None => Ok(()),
        }
    }

    /// Adds what the lists of `policy` find in the directory, which `tracer` must be able to see.
    pub fn find_guards(&mut self, policy: &Policy, tracer: &Tracer) -> Result<()> {
        let is_checkout = tracer.file_type(&self.path.join(".git")).is_ok();
        let tops = if is_checkout { std::slice::from_ref(&self.path) } else { &[] };
        let checkouts = super::git::Checkout::all(tracer, tops)?;
        let home = &policy.authority.home;
        // The run has no entry for a store that was absent at launch.
        let stores =
            KEY_STORES.iter().map(|store| Entry::exact(Guard::Hide, home.join(store), 0, "a key store"));
        // As at a launch, an agent's login shows to a grant of its directory, and not to a wider one.
        let heirs = policy.inheritable();
        let is_unheld = |login: &RealPath| {
            heirs.verdict(login).access().is_none() && !policy.authority.home_copies.contains_key(login)
        };
        let moved = Places::find().moved_logins().into_iter().map(|(login, _)| login);
        let logins = AGENT_LOGINS.iter().map(|login| home.join(login)).chain(moved);
        let logins = logins.filter(|login| login.join("..").is_below(&self.path) && is_unheld(login));
        let stores =
            stores.chain(logins.map(|login| Entry::exact(Guard::Hide, login, 0, "an agent's login")));
        let named = self.is_named.then(|| Entry::exact(Guard::Unhide, self.path.clone(), 0, NAMED));
        let entries: Vec<_> =
            stores.chain(named).chain(policy.authority.guard_entries.iter().cloned()).collect();
        let bears_on_it =
            |directory: &RealPath| directory.starts_with(&self.path) || self.path.starts_with(directory);
        let mut matches = guards::find(tracer, &entries, &checkouts, &bears_on_it)?;
        let mut git = Ignored::new(tracer, home, &|name| std::env::var_os(name));
        // A live grant gets no placeholders, so what is absent there is only reported.
        placeholders::protect_unseen(&mut matches, &mut git, tracer);
        let Guards { hidden, protected, alerts } = guards::combine(matches, &checkouts);
        self.guards.hidden = self.guards.hidden.union(&hidden.around(&self.path));
        self.guards.protected = self.guards.protected.union(&protected.around(&self.path));
        self.guards.alerts.extend(alerts.into_iter().filter(|(path, _)| path.starts_with(&self.path)));
        Ok(())
    }

    /// `held` with the directory in it.
    pub fn applied_to(&self, held: &Policy) -> Result<Policy> {
        let mut policy = self.uncovered_in(held);
        policy.authority.grants.insert(self.path.clone(), held.authority.live_grant(&self.path, self.access));
        self.settle_access(&held.authority, &mut policy.authority);
        policy.authority.hidden = policy.authority.hidden.union(&self.guards.hidden);
        policy.authority.protected = policy.authority.protected.union(&self.guards.protected);
        policy.authority.alerts.extend(self.guards.alerts.clone());
        match policy.verdict(&self.path) {
            Verdict::Hidden(at, source) => Err(error!("the run hides {at} ({source})")),
            _ => Ok(policy),
        }
    }

    /// Sees to it that no path in the directory has less access than it had, or gains more than is granted.
    fn settle_access(&self, held: &Authority, widened: &mut Authority) {
        for edge in held.edges().into_iter().filter(|edge| edge.is_below(&self.path)) {
            let had = held.verdict(edge).access();
            let exceeds = |now: &Authority| now.verdict(edge).access() > had.max(Some(self.access));
            // An entry may lie idle under a guard that this grant has lifted.
            if exceeds(widened) {
                widened.grants.remove(edge);
            }
            if exceeds(widened) {
                let grant = Grant { access: self.access, role: Role::Work, source: Source::live_grant() };
                widened.grants.insert(edge.clone(), grant);
            }
            // A key store that is opened for reading may have exceptions, which a wider grant has made writable.
            if let Some((_, wider)) =
                held.grants.covering(edge).filter(|_| widened.verdict(edge).access() < had)
            {
                widened.grants.insert(edge.clone(), Grant { source: Source::wider_grant(), ..wider.clone() });
            }
        }
    }
}

impl Authority {
    /// The paths at which access can change, each after those above it.
    fn edges(&self) -> Vec<&RealPath> {
        self.grants.keys().chain(self.marked_paths()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The entry for `path` once it is granted with `access`. It is never less than the one that covers it now.
    pub(super) fn live_grant(&self, path: &RealPath, access: Access) -> Grant {
        let had = self.verdict(path).access().and(self.grants.covering(path));
        match had.filter(|(_, had)| had.access > access) {
            Some((at, had)) if at == path && (had.role == Role::Work || had.source.is_repeated()) => {
                had.clone()
            }
            Some((at, had)) if at == path => {
                Grant { source: Source::read_only_grant_of_entry(), ..had.clone() }
            }
            Some((_, had)) => Grant { source: Source::read_only_grant(), ..had.clone() },
            None => Grant { access, role: Role::Work, source: Source::live_grant() },
        }
    }
}

/// `guards`, less whatever would take access from a sandbox that has `held`. Its running sub-agents would
/// keep that access, and so have more than their parent.
pub fn sparing(Guards { hidden, protected, alerts }: Guards, held: &Policy) -> Guards {
    let (edges, had) = (held.authority.edges(), |path: &RealPath| held.verdict(path).access());
    // What it could read of the hidden paths must not become writable.
    let mut read_only = Mask::default();
    for (path, mark) in hidden.without(&edges, |path| had(path) != Some(Access::Read)).marks() {
        if mark.on {
            read_only.set(path.clone(), true, mark.source.clone());
        } else if read_only.holds(path).is_some() {
            read_only.lift(path.clone(), Source::held_before());
        }
    }
    Guards {
        hidden: hidden.without(&edges, |path| had(path).is_some()),
        protected: protected.without(&edges, |path| had(path) == Some(Access::Write)).union(&read_only),
        alerts,
    }
}
