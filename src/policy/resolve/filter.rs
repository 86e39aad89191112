//! Request and push rules, and closing the package registries.

use super::Resolver;
use crate::error::{Result, error};
use crate::policy::catalog::Catalog;
use crate::policy::filter::{Filter, may_serve_git};
use crate::policy::host::{Rule, Target};
use crate::policy::profile::{Layer, Origin};
use crate::policy::{Network, Source, Sourced};

impl Resolver<'_> {
    /// Call it when the hosts and credentials of all layers are known.
    pub(super) fn add_filter(&mut self) {
        let egress = &mut self.policy.authority.egress;
        let mut filter = Filter::default();
        for layer in self.layers {
            let table = &layer.profile.network;
            filter.requests.extend(layer.sourced("--allow-request", table.allow_requests.iter().cloned()));
            filter.push.extend(layer.sourced("--allow-push", table.allow_push.iter().cloned()));
        }
        if let Some(first) = filter.push.first() {
            let targets = egress.credentials.iter().map(|held| &held.value.target);
            // All of a host's ports, or ssh would lead around the rules. On loopback each is another server.
            let ports = |target: &Target| match target.host.is_loopback() {
                true => Rule::from(target),
                false => Rule::from(&target.host),
            };
            let mut hosts: Vec<_> = targets.filter(|target| may_serve_git(&target.host)).map(ports).collect();
            if hosts.is_empty() {
                // Then the command has a login of its own, for a host that the user named.
                let is_users =
                    |source: &Source| !source.is_built_in_profile() && !matches!(source, Source::Rule(_));
                let named = egress.allow.iter().filter(|rule| is_users(&rule.source)).map(|rule| &rule.value);
                hosts.extend(named.filter(|rule| rule.host().is_some_and(may_serve_git)).cloned());
            }
            filter.git_hosts =
                hosts.into_iter().map(|value| Sourced { value, source: first.source.clone() }).collect();
        }
        egress.allow.extend(
            filter.requests.iter().map(|Sourced { value, source }| Sourced {
                value: value.host.clone(),
                source: source.clone(),
            }),
        );
        egress.filters.extend((!filter.is_empty()).then_some(filter));
    }

    /// Drops the hosts that the built-in toolchain profiles bring, if a layer says so. Returns that layer.
    pub(super) fn close_registries(&mut self) -> Result<Option<Source>> {
        let Some(Sourced { value: false, source }) =
            self.last("--no-registries", |profile| profile.network.registries)
        else {
            return Ok(None);
        };
        let is_toolchain = |layer: &&Layer| matches!(layer.origin, Origin::BuiltIn(_)) && !layer.is_agent();
        let toolchains: Vec<_> = self.layers.iter().filter(is_toolchain).map(|it| it.source("")).collect();
        // What a sub-agent takes over from its parent no longer says which profile it came from.
        let mut inherited = Vec::new();
        if self.parent.is_some() {
            let built_in = Catalog { directories: Vec::new() };
            let layers =
                built_in.layers(&built_in.names().into_iter().map(Into::into).collect::<Vec<_>>())?;
            inherited
                .extend(layers.iter().filter(is_toolchain).flat_map(|it| it.profile.network.allow.clone()));
        }
        let egress = &mut self.policy.authority.egress;
        let has_credential =
            |rule: &Rule| egress.credentials.iter().any(|held| rule.covers(&(&held.value.target).into()));
        let is_registry = |rule: &mut Sourced<Rule>| {
            toolchains.contains(&rule.source)
                || rule.source == Source::parent()
                    && inherited.contains(&rule.value)
                    && !has_credential(&rule.value)
        };
        for rule in egress.allow.extract_if(.., is_registry).collect::<Vec<_>>() {
            let reason = format!("the registries are closed ({source})");
            self.policy.skip(format_args!("the host {}", rule.value), reason, &rule.source);
        }
        Ok(Some(source))
    }

    /// Refuses rules that could not hold. Call it when the network's mode is chosen.
    pub(super) fn check_filter(&self) -> Result<()> {
        let (mode, egress) = (&self.policy.authority.network, &self.policy.authority.egress);
        let Some(filter) = egress.filters.last() else { return Ok(()) };
        let is_open = |mode: &Sourced<Network>| mode.value == Network::Host;
        if is_open(mode) && self.parent.is_none_or(|parent| is_open(&parent.authority.network)) {
            return Err(error!(
                "{}: request and push rules need the proxy, and the network is the host's ({})",
                filter.sources().next().unwrap_or(&mode.source),
                mode.source
            )
            .remedy("add --net proxy, or network.mode = \"proxy\""));
        }
        let inherits_hosts = self.parent.is_some_and(|parent| parent.authority.egress.limits_pushes());
        if let Some(glob) = filter.push.iter().find(|glob| glob.source.is_flag())
            && filter.hosts().next().is_none()
            && !inherits_hosts
        {
            return Err(error!("{} names no host whose pushes the proxy could read", glob.source)
                .remedy("name the git server with --credential HOST, or with --allow-host HOST"));
        }
        Ok(())
    }
}
