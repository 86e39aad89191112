//! What may be asked of a host: the rules of `--allow-request` and `--allow-push`.

mod bypass;
mod git;
mod pattern;
mod request;

use serde::{Deserialize, Serialize};

pub use self::git::may_serve_git;
pub use self::pattern::RefGlob;
pub use self::request::{Request, RequestRule, WEBSOCKET, decode};
use super::egress::Egress;
use super::host::{Host, Rule, Target};
use super::{Source, Sourced};

/// The rules of one sandbox, or of the ceiling. Two globs have no intersection that is a glob, so a
/// sub-agent keeps the filters above it beside its own, and a request must pass each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    /// A host that one of these names takes no other request, whatever else allows that host.
    pub requests: Vec<Sourced<RequestRule>>,
    /// If there are any, the only refs that a push may create or update.
    pub push: Vec<Sourced<RefGlob>>,
    /// The hosts that `push` is meant for. A forge's API can move a ref too, so unless `requests` names
    /// one of them, it takes only reads and git's own requests.
    pub git_hosts: Vec<Sourced<Rule>>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.push.is_empty()
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.requests.iter().map(|rule| &rule.source).chain(self.push.iter().map(|glob| &glob.source))
    }

    /// The hosts that get no tunnel, because the proxy must read their requests. None has a wildcard.
    pub fn hosts(&self) -> impl Iterator<Item = &Rule> {
        let named = self.requests.iter().map(|rule| &rule.value.host);
        named.chain(self.git_hosts.iter().map(|host| &host.value))
    }

    pub fn inspects(&self, target: &Target) -> bool {
        let asked = target.into();
        self.hosts().any(|host| host.covers(&asked))
    }

    /// The request rules that hold for at least one port of `host`.
    pub fn rules_for<'a>(&'a self, host: &'a Rule) -> impl Iterator<Item = &'a Sourced<RequestRule>> {
        self.requests.iter().filter(|rule| rule.value.host.meet(host).is_some())
    }

    /// Checks a request's method and path. The commands of a push are for [`Self::admit_ref`].
    pub fn admit(&self, target: &Target, request: &Request<'_>) -> Result<(), String> {
        let asked = target.into();
        let rules: Vec<_> = self.rules_for(&asked).collect();
        if let Some(first) = rules.first() {
            if rules.iter().any(|rule| rule.value.matches(request)) {
                return Ok(());
            }
            return Err(match request::ambiguity(request.path) {
                Some(part) => format!("its path holds {part}, which servers read in different ways"),
                None => format!("no request rule for this host allows it ({})", first.source),
            });
        }
        match self.git_hosts.iter().find(|host| host.value.covers(&asked)) {
            Some(host) if !git::is_read_or_git(request) => Err(format!(
                "an API could move a ref, so push rules ({}) leave this host only reads and git's own \
                 requests; to allow more, list all that it needs with --allow-request",
                host.source
            )),
            _ => Ok(()),
        }
    }

    /// Checks one command of a push.
    pub fn admit_ref(&self, name: &str, is_deletion: bool) -> Result<(), String> {
        if self.push.is_empty() {
            Ok(())
        } else if is_deletion {
            Err("this sandbox may delete no ref".to_owned())
        } else if self.push.iter().any(|glob| glob.value.matches(name)) {
            Ok(())
        } else {
            let globs: Vec<_> = self.push.iter().map(|glob| glob.value.to_string()).collect();
            Err(format!("this sandbox may push only to {}", globs.join(", ")))
        }
    }
}

impl Egress {
    /// Whether the proxy must read every request to `target`.
    pub fn inspects(&self, target: &Target) -> bool {
        let has_credential = || self.limits_pushes() && self.credential(target).is_some();
        self.filters.iter().any(|filter| filter.inspects(target)) || has_credential()
    }

    /// The hosts for which this run's proxy may end TLS.
    pub fn intercepted_hosts(&self) -> impl Iterator<Item = &Host> {
        let credentials = self.credentials.iter().map(|held| &held.value);
        let credentials = credentials.filter(|held| !held.is_parents || self.limits_pushes());
        let filtered = self.filters.iter().flat_map(Filter::hosts).filter_map(Rule::host);
        credentials.map(|held| &held.target.host).chain(filtered)
    }

    pub fn limits_pushes(&self) -> bool {
        self.filters.iter().any(|filter| !filter.push.is_empty())
    }

    pub fn admit_request(&self, target: &Target, request: &Request<'_>) -> Result<(), String> {
        self.filters.iter().try_for_each(|filter| filter.admit(target, request))
    }

    pub fn admit_ref(&self, name: &str, is_deletion: bool) -> Result<(), String> {
        self.filters.iter().try_for_each(|filter| filter.admit_ref(name, is_deletion))
    }

    /// The hosts that a connection to `target` must not turn out to lead to: it would miss their rules.
    pub fn hosts_to_avoid(&self, target: &Target) -> Vec<Rule> {
        let others = self.filters.iter().filter(|filter| !filter.inspects(target));
        let mut hosts: Vec<Rule> = Vec::new();
        for host in others.flat_map(Filter::hosts) {
            if host.port().is_none_or(|port| port == target.port) && !hosts.contains(host) {
                hosts.push(host.clone());
            }
        }
        hosts
    }

    /// The lists of all filters, as they are shown.
    pub fn all_filters(&self) -> Filter {
        Filter {
            requests: self.filters.iter().flat_map(|filter| filter.requests.clone()).collect(),
            push: self.filters.iter().flat_map(|filter| filter.push.clone()).collect(),
            git_hosts: self.filters.iter().flat_map(|filter| filter.git_hosts.clone()).collect(),
        }
    }
}
