//! The requests and pushes that one policy may make beyond another.

use super::Comparison;
use crate::policy::Sourced;
use crate::policy::egress::Egress;
use crate::policy::filter::{Filter, RequestRule};
use crate::policy::host::Rule;

impl Comparison<'_> {
    /// For a policy in proxy mode.
    pub(super) fn filters(&mut self, own: &Egress) {
        for held in &self.bound.authority.egress.filters {
            let Filter { requests: _, push, git_hosts: _ } = held;
            // Each of a policy's filters holds by itself, so one that is narrow enough will do.
            for host in held.hosts().flat_map(|host| reached(own, host)) {
                if own.filters.iter().all(|filter| !asks_no_more(filter, held, &host)) {
                    self.add(&host, "takes requests that the other's rules do not allow");
                }
            }
            let is_held = |glob: &Sourced<_>| push.iter().any(|held| held.value.covers(&glob.value));
            let lists = || own.filters.iter().map(|filter| &filter.push).filter(|list| !list.is_empty());
            if push.is_empty() || lists().any(|list| list.iter().all(is_held)) {
                continue;
            }
            if !own.limits_pushes() {
                self.add("network.allow_push", "is not set, so any ref may be pushed");
            }
            for Sourced { value, source } in lists().flatten().filter(|glob| !is_held(glob)) {
                self.add(value, format_args!("may be pushed ({source})"));
            }
        }
    }
}

/// The parts of `host` that a policy leads to.
fn reached(own: &Egress, host: &Rule) -> Vec<Rule> {
    let allowed = own.allow.iter().filter_map(|rule| rule.value.meet(host));
    allowed.filter(|part| !own.deny.iter().any(|denied| denied.value.covers(part))).collect()
}

fn asks_no_more(own: &Filter, held: &Filter, host: &Rule) -> bool {
    let is_listed = own.requests.iter().any(|rule| rule.value.host.covers(host));
    let is_git_only = own.git_hosts.iter().any(|rule| rule.value.covers(host));
    let is_held = |rule: &Sourced<RequestRule>| {
        let Some(part) = rule.value.host.meet(host) else { return true };
        if held.rules_for(&part).next().is_none() {
            return rule.value.only_reads();
        }
        let rules = held.requests.iter().map(|held| &held.value);
        rule.value.is_within(rules.filter(|held| held.host.covers(&part)))
    };
    own.requests.iter().all(is_held) && (is_listed || is_git_only && held.rules_for(host).next().is_none())
}
