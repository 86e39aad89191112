//! The hosts, ports and credentials that one policy has beyond another.

use super::Comparison;
use crate::policy::egress::{Credential, Egress};
use crate::policy::host::Rule;
use crate::policy::{Network, Sourced};
use crate::text::show;

impl Comparison<'_> {
    pub(super) fn egress(&mut self, own: &Egress, mode: Network) {
        let Egress { allow, deny, publish, host_ports, credentials, netrc_hosts, filters: _ } = own;
        let bound = &self.bound.authority;
        let (held, held_mode) = (&bound.egress, bound.network.value);
        if mode == Network::Proxy && held_mode != Network::Host {
            self.hosts(allow, deny);
            self.filters(own);
        }
        // The host's network has every port, and is an excess by itself.
        if mode != Network::Host && held_mode != Network::Host {
            for Sourced { value: port, source } in host_ports {
                if held.host_ports.iter().all(|held| held.value != *port) {
                    self.add(
                        format_args!("port {port}"),
                        format_args!("of the host can be reached ({source})"),
                    );
                }
            }
            for Sourced { value: port, source } in publish {
                if held.publish.iter().all(|held| held.value.outside != port.outside) {
                    self.add(format_args!("port {}", port.outside), format_args!("is published ({source})"));
                }
            }
        }
        for Sourced { value: credential, source } in credentials.iter().filter(|_| mode == Network::Proxy) {
            match held.credential(&credential.target).filter(|_| held_mode == Network::Proxy) {
                Some(held) if sends_no_more(credential, held) => {}
                Some(_) => self.add(&credential.target, format_args!("gets another credential ({source})")),
                None => self.add(&credential.target, format_args!("gets a credential ({source})")),
            }
        }
        if !self.bound_reads(&bound.home.join(".netrc")) {
            let listed = held.netrc_hosts.iter().chain(&self.bound.options.unmet.netrc_hosts);
            for Sourced { value: machine, source } in
                netrc_hosts.iter().chain(&self.policy.options.unmet.netrc_hosts)
            {
                if listed.clone().all(|held| held.value != *machine) {
                    self.add(show(machine), format_args!("has its login from ~/.netrc shown ({source})"));
                }
            }
        }
    }

    fn hosts(&mut self, allow: &[Sourced<Rule>], deny: &[Sourced<Rule>]) {
        let bound = &self.bound.authority;
        let is_denied = |rule: &Rule| deny.iter().any(|denied| denied.value.covers(rule));
        for Sourced { value: rule, source } in allow.iter().filter(|rule| !is_denied(&rule.value)) {
            if bound.network.value == Network::None
                || !bound.egress.allow.iter().any(|held| held.value.opens(rule))
            {
                self.add(rule, format_args!("is allowed ({source})"));
                continue;
            }
            for Sourced { value: denied, .. } in &bound.egress.deny {
                // Any name may resolve to a denied address.
                let reached =
                    if denied.is_about_addresses() { Some(denied.clone()) } else { denied.meet(rule) };
                if reached.is_some_and(|reached| !is_denied(&reached)) {
                    self.add(denied, "is not denied");
                }
            }
        }
    }
}

fn sends_no_more(own: &Credential, held: &Credential) -> bool {
    // The caller has matched the target. A placeholder is no secret, and a lifetime only renews one.
    let Credential {
        target: _,
        placeholders: _,
        lifetime: _,
        is_parents: _,
        secret,
        username,
        header,
        plain_http,
    } = own;
    (secret, username, header) == (&held.secret, &held.username, &held.header)
        && *plain_http <= held.plain_http
}
