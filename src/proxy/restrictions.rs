//! What a sub-agent's proxy asks of its parent's. Only the outermost proxy resolves names and it
//! may hold a credential, so the others send their part of the policy along. None of these headers
//! can widen a request, so it does not matter who really sent one.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use crate::policy::Sourced;
use crate::policy::egress::Egress;
use crate::policy::host::Rule;

/// This client was not given your credential.
const NO_CREDENTIAL: HeaderName = HeaderName::from_static("sandbox-run-no-credential");
/// One sandbox's rules about addresses: those that allow, `;`, and those that deny.
const ADDRESSES: HeaderName = HeaderName::from_static("sandbox-run-addresses");

/// The hosts for which a sandbox has request or push rules that this connection is not checked by.
const AVOID: HeaderName = HeaderName::from_static("sandbox-run-avoid");

/// Each name among them costs a lookup.
pub const MAX_AVOIDED: usize = 256;

/// For the log alone: the names of the sub-agents that a request has come through, outermost first. A
/// sandbox can send any, so it is only as true as the sandbox that gave it.
const SUB_AGENT: HeaderName = HeaderName::from_static("sandbox-run-sub-agent");

/// In a refusal: the rule that would allow the request, for the sub-agent's own proxy to ask for.
pub const NEED: HeaderName = HeaderName::from_static("sandbox-run-need");

pub const HEADERS: [HeaderName; 5] = [NO_CREDENTIAL, ADDRESSES, AVOID, SUB_AGENT, NEED];

pub fn need_in(headers: &HeaderMap) -> Option<Rule> {
    headers.get(NEED)?.to_str().ok()?.parse().ok()
}

#[derive(Clone, Default, PartialEq)]
pub struct Restrictions {
    pub without_credential: bool,
    addresses: Vec<HeaderValue>,
    avoid: Vec<HeaderValue>,
    pub sub_agent: Option<String>,
}

fn is_route(route: &&str) -> bool {
    route.len() <= 1024 && route.split('/').all(crate::protocol::call::is_run_name)
}

impl Restrictions {
    pub fn of(headers: &HeaderMap) -> Self {
        Self {
            without_credential: headers.contains_key(NO_CREDENTIAL),
            addresses: headers.get_all(ADDRESSES).iter().cloned().collect(),
            avoid: headers.get_all(AVOID).iter().cloned().collect(),
            sub_agent: headers
                .get(SUB_AGENT)
                .and_then(|route| route.to_str().ok())
                .filter(is_route)
                .map(str::to_owned),
        }
    }

    /// Adds the restrictions of a sandbox that has `egress`, and that was given its parent's credential or not.
    pub fn and(mut self, egress: &Egress, has_credential: bool, name: Option<&str>) -> Self {
        let list = |rules: &[Sourced<Rule>]| {
            let named = rules.iter().filter(|rule| rule.value.is_about_addresses());
            named.map(|rule| rule.value.to_string()).collect::<Vec<_>>().join(" ")
        };
        let own = HeaderValue::try_from(format!("{};{}", list(&egress.allow), list(&egress.deny)));
        self.addresses.push(own.expect("a rule is printable ASCII"));
        self.sub_agent =
            name.map(|name| self.sub_agent.iter().fold(name.to_owned(), |own, below| own + "/" + below));
        self.without_credential |= !has_credential;
        self
    }

    /// Puts `hosts` in place of those that the client has sent.
    pub fn avoiding(mut self, hosts: &[Rule]) -> Self {
        let list = hosts.iter().map(Rule::to_string).collect::<Vec<_>>().join(" ");
        let list = (!hosts.is_empty()).then(|| list.try_into().expect("a rule is printable ASCII"));
        self.avoid = list.into_iter().collect();
        self
    }

    pub fn hosts_to_avoid(&self) -> impl Iterator<Item = Rule> {
        let lists = self.avoid.iter().filter_map(|hosts| hosts.to_str().ok());
        lists.flat_map(|hosts| hosts.split(' ')).filter_map(|host| host.parse().ok())
    }

    pub fn headers(&self) -> HeaderMap {
        let no_credential = self.without_credential.then_some((NO_CREDENTIAL, HeaderValue::from_static("1")));
        let sub_agent = self.sub_agent.as_ref().and_then(|route| Some((SUB_AGENT, route.parse().ok()?)));
        self.addresses
            .iter()
            .map(|rules| (ADDRESSES, rules.clone()))
            .chain(self.avoid.iter().map(|hosts| (AVOID, hosts.clone())))
            .chain(no_credential)
            .chain(sub_agent)
            .collect()
    }

    /// The lists of each sandbox on the way. An address must pass them all.
    pub fn lists(&self) -> impl Iterator<Item = Egress> {
        self.addresses.iter().map(|rules| {
            let (allow, deny) =
                rules.to_str().ok().and_then(|rules| rules.split_once(';')).unwrap_or_default();
            let rule = |text: &str| {
                Some(Sourced {
                    value: text.parse().ok()?,
                    source: crate::policy::Source::rule("a sub-agent"),
                })
            };
            let [allow, deny] = [allow, deny].map(|list| list.split(' ').filter_map(rule).collect());
            Egress { allow, deny, ..Egress::default() }
        })
    }
}
