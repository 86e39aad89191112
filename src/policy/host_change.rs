//! A change to the hosts of a running sandbox.

use serde::{Deserialize, Serialize};

use super::egress::Egress;
use super::host::Rule;
use super::{Source, Sourced};

/// The supervisor applies it to the policy, and the proxy to its own copy of the lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HostChange {
    /// It also lifts a denial of the same rule.
    Allow(Sourced<Rule>),
    Deny(Rule),
    /// Takes back a [`Self::Deny`] of this rule, and allows nothing new.
    Lift(Rule),
}

impl Egress {
    /// The entry of the deny list that matches all of `rule`.
    pub fn denial_of(&self, rule: &Rule) -> Option<&Sourced<Rule>> {
        self.deny.iter().find(|held| held.value.covers(rule))
    }

    /// Whether adding `rule` would allow nothing new.
    pub fn allows(&self, rule: &Rule) -> bool {
        self.allow.iter().any(|held| held.value.opens(rule)) && self.denial_of(rule).is_none()
    }

    pub fn apply(&mut self, change: HostChange) {
        match change {
            HostChange::Allow(rule) => {
                self.apply(HostChange::Lift(rule.value.clone()));
                if !self.allow.contains(&rule) {
                    self.allow.push(rule);
                }
            }
            HostChange::Deny(value) if self.deny.iter().any(|held| held.value == value) => {}
            HostChange::Deny(value) => self.deny.push(Sourced { value, source: Source::live_grant() }),
            HostChange::Lift(rule) => {
                // A change reaches a sub-agent only after its parent has taken it.
                let liftable = [Source::live_grant(), Source::parent()];
                self.deny.retain(|held| held.value != rule || !liftable.contains(&held.source));
            }
        }
    }
}
