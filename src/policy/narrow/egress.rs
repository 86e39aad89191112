//! Keeping hosts, ports and credentials within a bound.

use super::Narrowing;
use crate::error::Result;
use crate::paths::RealPath;
use crate::policy::egress::{Credential, Egress, Secret};
use crate::policy::host::Rule;
use crate::policy::{Network, Sourced};

impl Narrowing<'_> {
    /// `mode` is what `asked_mode` was narrowed to. Also returns the variables that must hold a
    /// placeholder, for the credentials that are taken over from the bound.
    pub(super) fn egress(
        &mut self,
        asked: Egress,
        asked_mode: Network,
        mode: Network,
        home: &RealPath,
    ) -> Result<(Egress, Vec<Sourced<String>>)> {
        let Egress { allow, deny, publish, host_ports, credentials, netrc_hosts, filters } = asked;
        let allow = self.fit_ports(allow, &filters);
        let held = &self.bound.egress;
        let is_between_proxies = mode == Network::Proxy && self.bound.network.value == Network::Proxy;
        let mut egress = Egress {
            allow: if is_between_proxies { self.allowed_hosts(allow, asked_mode)? } else { allow },
            deny: self.denied_hosts(deny),
            host_ports: self.ports(host_ports, &held.host_ports, "the host's port", |port| *port)?,
            publish: self.ports(publish, &held.publish, "publishing on port", |port| port.outside)?,
            credentials: Vec::new(),
            // The logins are in the substitute for `.netrc`, which is cut if this list is too long.
            netrc_hosts,
            filters: self.filters(filters)?,
        };
        let mut placeholders = Vec::new();
        for Sourced { value: credential, source } in credentials {
            let target = credential.target.clone();
            let is_reachable = mode == Network::Proxy && egress.admit(&target).is_ok();
            let value = match held.credential(&target) {
                // A source of the run's own choosing could be any file or command of the host's.
                Some(held) if is_reachable && (self.is_ceiling || credential.is_parents) => {
                    let sourced = |name: &String| Sourced { value: name.clone(), source: source.clone() };
                    placeholders.extend(held.placeholders.iter().map(sourced));
                    Credential { is_parents: !self.is_ceiling, ..held.clone() }
                }
                _ if is_reachable && !credential.is_parents && self.could_read(&credential.secret, home) => {
                    credential
                }
                _ => {
                    self.cut(format_args!("the credential for {target}"), "does not hold it", &source)?;
                    continue;
                }
            };
            egress.credentials.push(Sourced { value, source });
        }
        Ok((egress, placeholders))
    }

    /// Whether the bound holds the secret itself.
    fn could_read(&self, secret: &Secret, home: &RealPath) -> bool {
        match secret {
            // A sub-agent's supervisor runs in the parent, and can read no other.
            _ if !self.is_ceiling => true,
            Secret::Netrc(path) => *home == self.bound.home && self.bound.reach(path).is_some(),
            Secret::File(path) => self.bound.reach(path).is_some(),
            Secret::Variable(name) => self.bound.variables.inherits(name.as_ref()).is_some(),
            Secret::Command(_) => false,
        }
    }

    fn denied_hosts(&self, own: Vec<Sourced<Rule>>) -> Vec<Sourced<Rule>> {
        let held = self.bound.egress.deny.iter();
        held.filter(|held| own.iter().all(|rule| rule.value != held.value)).chain(&own).cloned().collect()
    }

    fn allowed_hosts(&mut self, own: Vec<Sourced<Rule>>, asked_mode: Network) -> Result<Vec<Sourced<Rule>>> {
        let bound = &self.bound.egress;
        if asked_mode == Network::Host {
            return Ok(bound.allow.iter().map(|held| self.given(held.value.clone())).collect());
        }
        // A parent's proxy has the last word, and its `*` leads to no special address.
        let permits = if self.is_ceiling { Rule::permits } else { Rule::opens };
        let mut allow = Vec::new();
        for rule in own {
            let is_denied = bound.deny.iter().any(|held| held.value.covers(&rule.value));
            if bound.allow.iter().any(|held| permits(&held.value, &rule.value)) && !is_denied {
                allow.push(rule);
                continue;
            }
            self.cut(format_args!("the host {}", rule.value), "does not allow it", &rule.source)?;
            let shared =
                |held: &Sourced<Rule>| held.value.meet(&rule.value).filter(|met| permits(&held.value, met));
            // Each only once, or the list would be squared at every level.
            for met in bound.allow.iter().filter_map(shared).map(|met| self.given(met)) {
                allow.extend((!allow.contains(&met)).then_some(met));
            }
        }
        Ok(allow)
    }

    /// `number` gives the port on the host's side.
    fn ports<T>(
        &mut self,
        asked: Vec<Sourced<T>>,
        held: &[Sourced<T>],
        name: &str,
        number: impl Fn(&T) -> u16,
    ) -> Result<Vec<Sourced<T>>> {
        if !self.is_ceiling || self.bound.network.value == Network::Host {
            return Ok(asked);
        }
        let mut ports = Vec::new();
        for port in asked {
            if held.iter().any(|held| number(&held.value) == number(&port.value)) {
                ports.push(port);
            } else {
                self.cut(format_args!("{name} {}", number(&port.value)), "does not list it", &port.source)?;
            }
        }
        Ok(ports)
    }
}
