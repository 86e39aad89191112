//! A live change, and which sandboxes of a tree it is for.
//!
//! Each init that takes one offers it to all of its children, whose supervisors decide by this.

use serde::{Deserialize, Serialize};

use super::addition::Addition;
use super::host::Rule;
use super::host_change::HostChange;
use super::{Network, Policy, Source, Sourced, name_of};
use crate::error::{Result, error};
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
            What::Allow(rule) => Subject::Host(rule.to_string(), true),
            What::Deny(rule) => Subject::Host(rule.to_string(), false),
        }
    }
}

impl Policy {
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
