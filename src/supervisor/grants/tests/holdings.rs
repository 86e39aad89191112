//! What a policy holds, as a set of single rights. This reads a policy's data and calls none of the code
//! that decides by it, so that a mistake there cannot hide itself.
//!
//! No pattern here has `..`: a new field does not compile until it is given a meaning.

use std::collections::BTreeSet;

use crate::paths::PathMap;
use crate::policy::egress::{Credential, Egress};
use crate::policy::environment::Variables;
use crate::policy::filter::Filter;
use crate::policy::limits::Limits;
use crate::policy::narrow::tests::generate::{TARGETS, paths};
use crate::policy::{Access, Authority, Gap, Grant, Isolation, Network, Role, Sourced};

/// No wildcard leads to it.
pub const PRIVATE_ADDRESS: &str = "10.0.0.1";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    File(String, Access),
    Socket(String),
    Device(String),
    Host(String),
    /// Requests to this host get a secret that the sandbox above holds.
    Credential(String),
    /// A setting or a limit is above this number.
    Above(&'static str, u64),
    Gap(Gap),
}

#[derive(Clone, Default)]
pub struct Holdings {
    /// What it must have got from its parent.
    pub taken: BTreeSet<Right>,
    /// What it has of its own to hand on: its private directories, and its credentials.
    pub own: BTreeSet<Right>,
    /// What binds it, and must bind its children too.
    pub duties: BTreeSet<String>,
    /// What no live change may touch.
    pub fixed: String,
}

pub fn is_within(path: &str, top: &str) -> bool {
    path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn nearest<'a, T>(entries: &'a PathMap<T>, path: &str) -> Option<&'a T> {
    let entries = entries.iter().map(|(at, value)| (at.to_str().unwrap(), value));
    entries.filter(|(at, _)| is_within(path, at)).max_by_key(|(at, _)| at.len()).map(|(_, value)| value)
}

/// Whether `rule` matches `target`, both as they are written. Ranges end at a dot.
pub fn matches(rule: &str, target: &str) -> bool {
    let (host, port) = target.split_once(':').unwrap();
    let (pattern, own_port) = rule.split_once(':').unwrap_or((rule, port));
    let is_host = match (pattern.strip_prefix('*'), pattern.split_once('/')) {
        (Some(end), _) => host.ends_with(end),
        (_, Some((first, bits))) => {
            let parts = bits.parse::<usize>().unwrap() / 8;
            host.split('.').take(parts).eq(first.split('.').take(parts))
        }
        _ => host == pattern,
    };
    is_host && own_port == port
}

fn texts<T: ToString>(entries: &[Sourced<T>]) -> Vec<String> {
    entries.iter().map(|entry| entry.value.to_string()).collect()
}

impl Holdings {
    pub fn of(authority: &Authority) -> Self {
        let Authority {
            depth,
            home,
            working_dir,
            grants,
            links,
            substitutes,
            home_copies,
            project_store,
            to_make,
            hidden,
            protected,
            // These give nothing. A parent goes on checking its own, and live grants add to them.
            alerts: _,
            guard_entries,
            variables,
            network,
            egress,
            limits,
            logs,
            report,
            approver,
            copy_on_write,
            watching,
            isolation,
            allow_userns,
            allow_inner_sandbox,
            max_concurrent,
            max_depth,
            accepted_gaps,
        } = authority;
        let mut holdings = Self::default();
        for path in paths().iter().map(|path| path.to_str().unwrap()) {
            let [is_hidden, is_protected] =
                [hidden, protected].map(|mask| nearest(mask.marks(), path).is_some_and(|mark| mark.on));
            holdings.add_path(grants, path, is_hidden, is_protected);
        }
        holdings.add_egress(egress, network.value);
        holdings.add_limits(limits);
        holdings.add_number("network", network.value as u64);
        holdings.add_number("allow_userns", allow_userns.value.into());
        holdings.add_number("allow_inner_sandbox", allow_inner_sandbox.value.into());
        holdings.add_number("max_concurrent", max_concurrent.value.into());
        holdings.add_number("levels below", max_depth.value.saturating_sub(*depth).into());
        holdings.add_number("no namespaces", (isolation.value == Isolation::Landlock).into());
        holdings.taken.extend(accepted_gaps.iter().copied().map(Right::Gap));
        holdings.duties.extend(logs.iter().map(|log| format!("the log {:?}", log.value)));
        holdings.duties.extend(copy_on_write.value.then(|| "an overlay".to_owned()));

        // A sub-agent's supervisor acts on these inside the parent, so they can name only what the kernel
        // lets the parent reach. `tests/sandbox/bounds.rs` probes that.
        let Variables { inherit, at_most, withheld, set, expanded, path, git_choices } = variables;
        let variables = (inherit, at_most, withheld, set, expanded, path, git_choices);
        let files = (home, working_dir, links, substitutes, home_copies, project_store, to_make);
        holdings.fixed += &format!("{:?}", (variables, files, guard_entries, report, approver, watching));
        holdings
    }

    fn add_path(&mut self, grants: &PathMap<Grant>, path: &str, is_hidden: bool, is_protected: bool) {
        let node = format!("{path}/node");
        let file = |access| Right::File(path.to_owned(), access);
        match nearest(grants, &node).map(|grant| grant.role) {
            Some(Role::Socket) => self.taken.extend([Right::Socket(node)]),
            Some(Role::Device) => self.taken.extend([Right::Device(node)]),
            Some(Role::Private(_)) => self.own.extend([Right::Socket(node)]),
            Some(Role::System | Role::Work | Role::Home) | None => {}
        }
        let Some(Grant { access, role, source: _ }) = nearest(grants, path) else { return };
        if let Role::Private(_) = role {
            self.own.extend([file(Access::Read), file(Access::Write)]);
        } else if !is_hidden {
            self.taken.insert(file(Access::Read));
            self.taken.extend((*access == Access::Write && !is_protected).then(|| file(Access::Write)));
        }
    }

    fn add_egress(&mut self, egress: &Egress, mode: Network) {
        let Egress { allow, deny, publish, host_ports, credentials, netrc_hosts, filters } = egress;
        let (allow, deny, private) = (texts(allow), texts(deny), format!("{PRIVATE_ADDRESS}:1"));
        for target in TARGETS.into_iter().chain([private.as_str()]) {
            let opens =
                |rule: &String| matches(rule, target) && (target != private || rule.starts_with("10."));
            let is_listed = allow.iter().any(opens) && !deny.iter().any(|rule| matches(rule, target));
            if mode == Network::Host || mode == Network::Proxy && is_listed {
                self.taken.insert(Right::Host(target.to_owned()));
            }
        }
        for credential in credentials {
            // Only the proxy that holds the secret reads the others.
            let Credential {
                target,
                is_parents,
                secret: _,
                username: _,
                header: _,
                placeholders: _,
                plain_http: _,
                lifetime: _,
            } = &credential.value;
            let rights = if *is_parents { &mut self.taken } else { &mut self.own };
            rights.insert(Right::Credential(target.to_string()));
        }
        for Filter { requests, push, git_hosts } in filters {
            self.duties.insert(format!("the rules {:?}", (texts(requests), texts(push), texts(git_hosts))));
        }
        // The ports are those of the parent's loopback, and the logins those that the parent can read.
        self.fixed += &format!("{:?}", (publish, host_ports, netrc_hosts, credentials, filters));
    }

    fn add_limits(&mut self, Limits { timeout, memory, pids, cpus, tmpfs }: &Limits) {
        self.add_number("timeout", timeout.as_ref().map_or(u64::MAX, |limit| limit.value.0.as_secs()));
        self.add_number("memory", memory.as_ref().map_or(u64::MAX, |limit| limit.value.0));
        self.add_number("pids", pids.as_ref().map_or(u64::MAX, |limit| limit.value.into()));
        self.add_number("cpus", cpus.as_ref().map_or(u64::MAX, |limit| limit.value.0.into()));
        // The default is a part of the memory, which lies between the small sizes and the huge one.
        self.add_number("tmpfs", tmpfs.as_ref().map_or(1 << 20, |limit| limit.value.0));
    }

    fn add_number(&mut self, name: &'static str, value: u64) {
        let steps = (0..8).chain([1 << 51]).filter(|step| value > *step);
        self.taken.extend(steps.map(|step| Right::Above(name, step)));
    }

    /// What this has taken and `parent` lacks.
    pub fn beyond(&self, parent: &Self) -> BTreeSet<Right> {
        &(&self.taken - &parent.taken) - &parent.own
    }
}
