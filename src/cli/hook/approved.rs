//! What a sub-agent's running sandbox has gained since it started: approved requests, and live grants.
//!
//! Its commands have that from the kernel and the proxy. The hook asks the sandbox before it judges a tool,
//! so the two agree, and an approval ends with the sandbox for both.

use std::borrow::Cow;

use super::lasting::RUNNING;
use super::settle::Settled;
use super::state::{Agent, Claude};
use crate::client::live_policy;
use crate::error::Result;
use crate::paths::{RealPath, Tree};
use crate::policy::addition::Addition;
use crate::policy::guards::Guards;
use crate::policy::host_change::HostChange;
use crate::policy::places::Places;
use crate::policy::{Authority, Policy, Source};

/// `policy` with what the sandbox has gained. One that does not answer has gained nothing.
pub fn added_to<'a>(
    places: &Places,
    claude: &Claude,
    agent: &Agent,
    policy: &'a Policy,
) -> Result<Cow<'a, Policy>> {
    let mut policy = Cow::Borrowed(policy);
    let Some(live) = live_policy(&claude.store, places.inside, &agent.name()) else { return Ok(policy) };
    let Authority { grants, hidden, protected, alerts, egress, .. } = &live.authority;
    let is_live = |source: &Source| [Source::live_grant(), Source::relayed()].contains(source);
    for rule in egress.allow.iter().filter(|rule| is_live(&rule.source)) {
        policy.to_mut().authority.egress.apply(HostChange::Allow(rule.clone()));
    }
    for rule in egress.deny.iter().filter(|rule| is_live(&rule.source)) {
        policy.to_mut().authority.egress.apply(HostChange::Deny(rule.value.clone()));
    }

    let mut gained = grants.iter().filter(|(_, grant)| is_live(&grant.source)).peekable();
    if gained.peek().is_none() {
        return Ok(policy);
    }
    // The hook makes live grants too, for `/add-dir`. Those follow the settings, which may be narrower now.
    let Some(own) = Settled::read(&agent.path.join(RUNNING))? else { return Ok(policy) };
    for (path, grant) in gained.filter(|(path, grant)| own.policy.verdict(path).access() < Some(grant.access))
    {
        let guards = Guards {
            hidden: hidden.clone().around(path),
            protected: protected.clone().around(path),
            alerts: alerts.within(path).map(|(path, source)| (path.clone(), source.clone())).collect(),
        };
        // The sandbox shows a key store only if whoever approved has named it.
        let is_named = hidden.holds(path).is_none();
        let addition = Addition { path: path.clone(), access: grant.access, guards, is_named };
        // This fails if the settings hide it by now.
        if let Ok(widened) = addition.applied_to(&policy) {
            policy = Cow::Owned(widened);
        }
    }
    Ok(policy)
}

/// Whether `policy` has `path` from [`added_to`].
pub fn covers(policy: &Policy, path: &RealPath) -> bool {
    policy.authority.grants.covering(path).is_some_and(|(_, grant)| grant.source == Source::live_grant())
}
