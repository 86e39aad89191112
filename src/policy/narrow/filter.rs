//! Keeping request and push rules within a bound.

use super::Narrowing;
use crate::error::Result;
use crate::policy::filter::Filter;
use crate::policy::host::Rule;
use crate::policy::{Network, Source, Sourced};

impl Narrowing<'_> {
    /// The bound's filters, and then the run's own. A request must pass each, so an own rule that goes
    /// beyond the bound gains nothing. It is only named.
    pub(super) fn filters(&mut self, own: Vec<Filter>) -> Result<Vec<Filter>> {
        let bound = self.bound;
        let mut filters: Vec<_> = bound.egress.filters.iter().map(|held| self.given_filter(held)).collect();
        for filter in own {
            bound.egress.filters.iter().try_for_each(|held| self.name_excess(&filter, held))?;
            // A profile that the two have in common gives both the same.
            if !filters.contains(&self.given_filter(&filter)) {
                filters.push(filter);
            }
        }
        Ok(filters)
    }

    fn given_filter(&self, Filter { requests, push, git_hosts }: &Filter) -> Filter {
        Filter {
            requests: requests.iter().map(|rule| self.given(rule.value.clone())).collect(),
            push: push.iter().map(|glob| self.given(glob.value.clone())).collect(),
            git_hosts: git_hosts.iter().map(|host| self.given(host.value.clone())).collect(),
        }
    }

    fn name_excess(&mut self, own: &Filter, held: &Filter) -> Result<()> {
        for Sourced { value: rule, source } in &own.requests {
            let mut rules = held.rules_for(&rule.host).map(|held| &held.value).peekable();
            if rules.peek().is_some() && !rule.is_within(rules) {
                self.cut(format_args!("the request rule {rule}"), "does not allow all of it", source)?;
            }
        }
        for Sourced { value: glob, source } in own.push.iter().filter(|_| !held.push.is_empty()) {
            if !held.push.iter().any(|held| held.value.covers(glob)) {
                self.cut(format_args!("pushing to {glob}"), "does not allow all of it", source)?;
            }
        }
        Ok(())
    }

    /// A request rule without a port asks for the ports that the bound has, not for all. Otherwise it would
    /// be refused for the host of a parent's credential, which has one.
    pub(super) fn fit_ports(&self, allow: Vec<Sourced<Rule>>, filters: &[Filter]) -> Vec<Sourced<Rule>> {
        let is_requests = |rule: &Rule, source: &Source| {
            let mut requests = filters.iter().flat_map(|filter| &filter.requests);
            requests.any(|request| request.value.host == *rule && request.source == *source)
        };
        let held = self.bound.egress.allow.iter().filter(|_| self.bound.network.value == Network::Proxy);
        let fit = |Sourced { value: rule, source }: Sourced<Rule>| {
            let mut fitted: Vec<_> = held.clone().filter_map(|held| held.value.meet(&rule)).collect();
            if fitted.is_empty() || fitted.contains(&rule) || !is_requests(&rule, &source) {
                fitted = vec![rule];
            }
            fitted.dedup();
            fitted.into_iter().map(move |value| Sourced { value, source: source.clone() })
        };
        allow.into_iter().flat_map(fit).collect()
    }
}
