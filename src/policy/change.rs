//! A live change, and which sandboxes of a tree it is for.
//!
//! Each init that takes one offers it to all of its children, whose supervisors decide by this.

use serde::{Deserialize, Serialize};

use super::addition::Addition;
use super::host::Rule;
use super::host_change::HostChange;
use super::mask::Mask;
use super::{Access, Grant, Network, Policy, Role, Source, Sourced, Verdict, name_of};
use crate::error::{Result, error};
use crate::paths::{RealPath, Tree};
use crate::protocol::call::{Route, Subject};

#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    pub what: What,
    /// The sandbox that it is for. Like the giver's, its route starts with the top-level run's name.
    pub to: Route,
    /// It is also for the sub-agents of that one which inherit.
    pub is_inherited: bool,
    /// The sandbox above that gives it from what it holds. None: the host does.
    pub giver: Option<Route>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum What {
    Path(Addition),
    Allow(Rule),
    Deny(Rule),
    /// What is left of [`Self::Allow`] below a sub-agent that has a list of its own.
    Lift(Rule),
}

/// What a sandbox is to a change.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Giver,
    /// It lies between the giver and the recipient. See [`super::relayed`].
    Relay,
    Recipient,
    Heir,
}

impl Change {
    /// None: it is not for the sandbox at `route`, nor for any below.
    pub fn part_of(&self, route: &Route) -> Option<Part> {
        match () {
            _ if self.giver.as_ref() == Some(route) => Some(Part::Giver),
            _ if *route == self.to => Some(Part::Recipient),
            _ if self.to.starts_with(route) => Some(Part::Relay),
            _ => (self.is_inherited && route.starts_with(&self.to)).then_some(Part::Heir),
        }
    }

    /// The route of the first sandbox that takes it, below the top.
    pub fn start(&self) -> Route {
        let first = if let What::Deny(_) = self.what { Some(&self.to) } else { self.giver.as_ref() };
        first.map_or(Route::new(), |route| route[1..].to_vec())
    }

    pub fn subject(&self) -> Subject {
        match &self.what {
            What::Path(addition) => Subject::Path(addition.path.clone(), addition.access),
            What::Allow(rule) | What::Lift(rule) => Subject::Host(rule.to_string(), true),
            What::Deny(rule) => Subject::Host(rule.to_string(), false),
        }
    }
}

impl Policy {
    /// Adds this sandbox's guards to a path that it hands on, and returns what it can only read in there.
    /// The mounts carry both down, but when the host replaces a file, a child renews only what it knows of.
    pub fn hand_on(&self, addition: &mut Addition) -> Vec<RealPath> {
        let (Addition { path, guards, .. }, own) = (addition, &self.authority);
        if !matches!(self.verdict(path), Verdict::Private(_)) {
            guards.hidden = guards.hidden.union(&own.hidden.clone().around(path));
            guards.protected = guards.protected.union(&own.protected.clone().around(path));
        }
        let read_only =
            own.grants.within(path).filter(|(at, grant)| *at != path && grant.access == Access::Read);
        read_only.map(|(at, _)| at.clone()).collect()
    }

    /// The parts of `top` where the command has private files, if `top` is one.
    pub fn private_within(&self, top: &RealPath) -> Mask {
        let mut private = Mask::default();
        if let Verdict::Private(_) = self.verdict(top) {
            private.set(top.clone(), true, Source::parent());
            self.authority.grants.within(top).for_each(|(at, _)| private.lift(at.clone(), Source::parent()));
        }
        private
    }

    /// The tops of what the command holds of `paths`, without its private directories.
    pub fn held_within(&self, paths: &Mask) -> Vec<RealPath> {
        let tops = paths.marks().keys().chain(self.authority.grants.keys());
        tops.filter(|top| paths.holds(top).is_some() && self.verdict(top).access().is_some())
            .cloned()
            .collect()
    }

    /// This policy, with a grant that keeps each of `paths` read-only inside a writable one.
    pub fn with_read_only(&self, paths: &[RealPath]) -> Self {
        let mut policy = self.clone();
        for path in paths.iter().filter(|path| self.verdict(path).access() != Some(Access::Write)) {
            let grant = Grant { access: Access::Read, role: Role::Work, source: Source::parent() };
            policy.authority.grants.entry(path.clone()).or_insert(grant);
        }
        policy
    }

    /// Whether a change to its parent's hosts means nothing to this sandbox, nor to any below it.
    pub fn is_closed_to(&self, what: &What) -> bool {
        let (What::Allow(rule) | What::Lift(rule)) = what else { return self.require_proxy().is_err() };
        let mut egress = self.authority.egress.clone();
        egress.apply(HostChange::Lift(rule.clone()));
        self.require_proxy().is_err() || egress.deny.iter().any(|denied| denied.value == *rule)
    }

    /// Whether the command can reach all that `rule` matches.
    pub fn reaches(&self, rule: &Rule) -> bool {
        match self.authority.network.value {
            Network::Host => true,
            Network::Proxy => self.authority.egress.allows(rule),
            Network::None => false,
        }
    }

    /// Refuses a sandbox that has no list of hosts to change.
    pub fn require_proxy(&self) -> Result<()> {
        let Sourced { value, source } = &self.authority.network;
        match value {
            Network::Proxy => Ok(()),
            mode => Err(error!("its network is `{}` ({source}), which has no list of hosts", name_of(mode))
                .remedy("start it with --net proxy")),
        }
    }

    /// What it takes for this sandbox to play its `part` in allowing `rule`. None: nothing.
    pub fn to_allow(&self, rule: &Rule, part: Part) -> Result<Option<HostChange>> {
        let allow = |source| HostChange::Allow(Sourced { value: rule.clone(), source });
        let mut egress = self.authority.egress.clone();
        let change = match part {
            Part::Giver | Part::Relay if self.reaches(rule) => return Ok(None),
            Part::Giver => return Err(error!("it does not hold that itself")),
            Part::Relay => allow(Source::relayed()),
            Part::Recipient => allow(Source::live_grant()),
            Part::Heir if self.options.inherits_hosts => return Ok(Some(allow(Source::parent()))),
            Part::Heir => return Ok(Some(HostChange::Lift(rule.clone()))),
        };
        self.require_proxy()?;
        // What is approved for one sub-agent lifts no denial of the whole run's.
        if part == Part::Recipient {
            egress.apply(change.clone());
        }
        match egress.denial_of(rule) {
            Some(Sourced { value, source }) => Err(error!("{value} is on its deny list ({source})")),
            None => Ok(Some(change)),
        }
    }
}
