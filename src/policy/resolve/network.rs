//! The network's mode, its lists of hosts, and its ports.

use super::Resolver;
use crate::error::{Result, error};
use crate::policy::egress::PROXY;
use crate::policy::filter::Filter;
use crate::policy::profile::Origin;
use crate::policy::{Network, Source, Sourced, name_of};

/// Each port's listener is sent as a descriptor, and one message carries a limited number.
const MAX_PORTS: usize = 100;

impl Resolver<'_> {
    pub(super) fn network(&mut self) -> Result<()> {
        for layer in self.layers {
            let (table, egress) = (&layer.profile.network, &mut self.policy.authority.egress);
            egress.allow.extend(layer.sourced("--allow-host", table.allow.iter().cloned()));
            egress.deny.extend(layer.sourced("--deny-host", table.deny.iter().cloned()));
            egress.publish.extend(layer.sourced("--publish", table.publish.iter().map(|port| port.0)));
            egress
                .host_ports
                .extend(layer.sourced("--host-port", table.host_ports.iter().map(|port| port.get())));
            let machines = layer.profile.home.netrc_hosts.iter();
            let machines = machines.map(|machine| machine.trim_end_matches('.').to_ascii_lowercase());
            egress.netrc_hosts.extend(layer.sourced("", machines));
            for table in &layer.profile.credentials {
                self.add_credential(table, layer.source("--credential"))?;
            }
        }
        self.add_filter();
        let closes_registries = self.close_registries()?;
        let asks_for_proxy = self.take_foreign_hosts(closes_registries.as_ref());
        self.choose_mode(asks_for_proxy, closes_registries)?;
        self.check_filter()?;
        self.check_ports()
    }

    /// Returns the other tool's file that lists all the hosts it wants, if one does.
    fn take_foreign_hosts(&mut self, closes_registries: Option<&Source>) -> Option<Source> {
        let mut listing =
            self.last("", |profile| profile.extra.prefers_proxy.then_some(())).map(|at| at.source);
        let (mode, egress) = (&self.policy.authority.network, &self.policy.authority.egress);
        let credentials = egress.credentials.iter().map(|credential| &credential.source);
        let is_chosen = egress
            .allow
            .iter()
            .map(|rule| &rule.source)
            .chain(credentials)
            .chain(egress.filters.iter().flat_map(Filter::sources))
            .chain([&mode.source])
            .chain(closes_registries)
            .any(Source::is_flag);
        let is_open = mode.value == Network::Host && listing.is_none() && !is_chosen;
        for layer in self.layers {
            let Some(hosts) = &layer.profile.extra.hosts_if_open else { continue };
            if is_open {
                self.policy.authority.egress.allow.extend(layer.sourced("", hosts.iter().cloned()));
                listing = Some(layer.source(""));
            } else {
                let reason = "an agent can write this file, so they only narrow a profile's open network";
                self.policy.skip("the allowed domains", reason, &layer.source(""));
            }
        }
        let toolchains = self
            .layers
            .iter()
            .filter(|layer| matches!(layer.origin, Origin::BuiltIn(_)) && !layer.is_agent());
        for source in toolchains.filter(|_| listing.is_some()).map(|layer| layer.source("")) {
            self.policy.authority.egress.allow.retain(|rule| rule.source != source);
        }
        listing
    }

    fn choose_mode(
        &mut self,
        asks_for_proxy: Option<Source>,
        closes_registries: Option<Source>,
    ) -> Result<()> {
        let policy = &mut self.policy;
        let (mode, egress) = (&mut policy.authority.network, &mut policy.authority.egress);
        let credentials = egress.credentials.iter().map(|credential| &credential.source);
        let lists = credentials.clone().chain(egress.allow.iter().map(|rule| &rule.source));
        let rules = egress.filters.iter().flat_map(Filter::sources).chain(&closes_registries);
        match (lists.chain(rules).find(|source| source.is_flag()), asks_for_proxy) {
            (Some(flag), _) if mode.source.is_flag() && mode.value != Network::Proxy => {
                return Err(error!("{flag} needs --net proxy, not --net {}", name_of(&mode.value)));
            }
            (Some(flag), _) => *mode = Sourced { value: Network::Proxy, source: flag.clone() },
            (None, Some(source)) if mode.value == Network::Host && !mode.source.is_flag() => {
                *mode = Sourced { value: Network::Proxy, source }
            }
            _ => {}
        }
        if mode.value != Network::Host
            || self.parent.is_some_and(|parent| parent.authority.network.value != Network::Host)
        {
            return Ok(());
        }
        let denials = egress.deny.iter().map(|rule| &rule.source).filter(|source| !source.is_foreign());
        // A ceiling may have both the host's network and credentials, for runs that choose the proxy.
        if let Some(source) = denials.chain(credentials.filter(|_| self.places.reads_environment)).next() {
            return Err(error!(
                "{source}: denied hosts and credentials need the proxy, and the network is the host's ({})",
                mode.source
            )
            .remedy("add --net proxy, or network.mode = \"proxy\""));
        }
        for Sourced { value, source } in std::mem::take(&mut egress.deny) {
            let (entry, reason) =
                (format!("the denied host {value}"), "the network is the host's; it needs --net proxy");
            match self.layers.iter().any(|layer| layer.profile.extra.is_warned) {
                true => policy.skip(entry, reason, &source),
                false => policy.give_up(entry, reason, &source),
            }
        }
        Ok(())
    }

    fn check_ports(&mut self) -> Result<()> {
        let policy = &mut self.policy;
        let (publish, host_ports) =
            (&mut policy.authority.egress.publish, &mut policy.authority.egress.host_ports);
        if publish.len() + host_ports.len() > MAX_PORTS {
            return Err(error!("a run may have at most {MAX_PORTS} ports in --publish and --host-port"));
        }
        // Two layers may name the same port, and it can be bound only once.
        publish.sort_by_key(|port| (port.value.outside, port.value.inside));
        publish.dedup_by_key(|port| port.value);
        host_ports.sort_by_key(|port| port.value);
        host_ports.dedup_by_key(|port| port.value);
        for Sourced { value: port, source } in host_ports.iter() {
            if *port == PROXY.port() || publish.iter().any(|published| published.value.inside == *port) {
                return Err(error!("{source} {port}: inside, that port is the proxy's or is published"));
            }
        }
        if let Some(Sourced { value, source }) = publish.iter().find(|port| port.value.inside == PROXY.port())
        {
            return Err(error!("{source} {value}: inside, that port is the proxy's"));
        }
        if policy.authority.network.value != Network::Host
            || self.parent.is_some_and(|parent| parent.authority.network.value != Network::Host)
        {
            return Ok(());
        }
        if let Some(Sourced { value, source }) =
            publish.iter().find(|port| port.value.inside != port.value.outside)
        {
            return Err(error!("{source} {value}: on the host's network a port cannot have another number")
                .remedy("add --net proxy or --net none"));
        }
        Ok(())
    }
}
