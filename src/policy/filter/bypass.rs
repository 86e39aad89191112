//! The ways around a run's request and push rules that the rest of its policy leaves open.

use crate::error::{Result, error};
use crate::policy::host::{Host, Rule, Target};
use crate::policy::netrc::Netrc;
use crate::policy::{Network, Policy, Role, Source, Sourced};

impl Policy {
    /// Refuses a forwarded port that leads to a host under rules. The proxy does not read what it carries.
    pub fn check_filtered_ports(&self) -> Result<()> {
        let egress = &self.authority.egress;
        for Sourced { value: port, source } in &egress.host_ports {
            let is_it = |host: &&Rule| {
                host.host().is_some_and(Host::is_loopback) && host.port().is_none_or(|own| own == *port)
            };
            if let Some(host) = egress.filters.iter().flat_map(|filter| filter.hosts()).find(is_it)
                && self.authority.network.value == Network::Proxy
            {
                return Err(error!(
                    "the host's port {port} ({source}) would lead around the rules for {host}"
                ));
            }
        }
        Ok(())
    }

    /// A warning for each login that the command could push with, through a tunnel that is not read.
    pub fn unchecked_pushes(&self) -> Vec<String> {
        let (authority, egress) = (&self.authority, &self.authority.egress);
        // A parent has given these warnings for its own rules.
        let is_own = egress.all_filters().push.iter().any(|glob| glob.source != Source::parent());
        if !is_own || authority.network.value != Network::Proxy {
            return Vec::new();
        }
        let is_tunnel = |host: &Host, port| {
            let target = Target { host: host.clone(), port };
            egress.admit(&target).is_ok() && !egress.inspects(&target)
        };
        let mut machines: Vec<_> = egress.netrc_hosts.iter().map(|machine| machine.value.clone()).collect();
        let netrc = authority.home.join(".netrc");
        if self.verdict(&netrc).access().is_some() && !authority.substitutes.contains_key(&netrc) {
            let entries = Netrc::read(&netrc).map(|netrc| netrc.0).unwrap_or_default();
            machines.extend(entries.iter().filter_map(|entry| entry.machine.clone()));
        }
        let logins = machines.iter().filter_map(|machine| machine.parse().ok());
        let mut warnings: Vec<_> = logins
            .filter(|host| is_tunnel(host, 443))
            .map(|host: Host| {
                format!(
                    "the push rules do not hold for {host}, whose login the command can read in ~/.netrc; \
                     add --credential {host}"
                )
            })
            .collect();

        let is_open = |rule: &&Sourced<Rule>| match rule.value.host() {
            Some(host) => is_tunnel(host, 22) && rule.value.port().is_none_or(|port| port == 22),
            None => rule.value.port().is_none_or(|port| port == 22),
        };
        let has_agent = authority.variables.inherits("SSH_AUTH_SOCK".as_ref()).is_some()
            && authority.grants.values().any(|grant| grant.role == Role::Socket);
        let ssh = authority.home.join(".ssh");
        let has_keys = self.verdict(&ssh).access().is_some()
            || authority.grants.keys().any(|path| path.starts_with(&ssh));
        let ways = egress.allow.iter().filter(is_open);
        let ways = ways.filter(|rule| has_agent || has_keys || rule.value.port() == Some(22));
        warnings.extend(ways.map(|Sourced { value, source }| {
            format!("the push rules do not hold over ssh, which can reach {value} ({source})")
        }));
        warnings
    }
}
