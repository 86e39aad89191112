//! Properties of narrowing, for every field of an authority.

pub mod generate;

use proptest::prelude::*;

use self::generate::{NAMES, PLACES, TARGETS, authority, ceiling, paths, policy};
use super::{Bound, child_of, narrow};
use crate::paths::{RealPath, Tree};
use crate::policy::egress::{Credential, Egress, Secret};
use crate::policy::environment::Variables;
use crate::policy::filter::{Filter, Request};
use crate::policy::limits::Limits;
use crate::policy::{Access, Authority, Grant, Isolation, Network, Role, Sink, Sourced, Verdict};

fn connects(authority: &Authority, target: &str) -> bool {
    match authority.network.value {
        Network::None => false,
        Network::Proxy => authority.egress.admit(&target.parse().unwrap()).is_ok(),
        Network::Host => true,
    }
}

/// For each of a list of requests and pushes, whether the filters let it pass.
fn passes(authority: &Authority) -> Vec<bool> {
    let (egress, mut passes) = (&authority.egress, Vec::new());
    for path in PLACES {
        for target in TARGETS.map(|target| target.parse().unwrap()) {
            passes.extend(["GET", "PUT", "POST"].map(|method| {
                let request = Request { method, path, has_query: false, content_type: "" };
                egress.admit_request(&target, &request).is_ok()
            }));
        }
        passes.extend([false, true].map(|deletes| egress.admit_ref(&format!("refs{path}"), deletes).is_ok()));
    }
    passes
}

fn has<T: PartialEq>(list: &[Sourced<T>], value: &T) -> bool {
    list.iter().any(|entry| entry.value == *value)
}

/// Asserts that `got`, which `asked` was narrowed to, is within `bound`. The patterns here and below
/// have no `..`, so a new field does not compile until it is checked.
fn assert_within(bound: Bound<'_>, asked: &Authority, got: &Authority) {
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
        alerts,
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
    } = got;
    let (Bound::Parent(held) | Bound::Ceiling(held)) = bound;
    let can_write = |path: &RealPath| held.reach(path) == Some(Access::Write);

    for path in paths() {
        assert!(got.verdict(&path).access() <= held.reach(&path), "{path}");
        for (mask, held, asked) in
            [(hidden, &held.hidden, &asked.hidden), (protected, &held.protected, &asked.protected)]
        {
            assert_eq!(mask.holds(&path).is_some(), held.holds(&path).or(asked.holds(&path)).is_some());
        }
    }
    for (path, grant) in grants.iter().filter(|(_, grant)| matches!(grant.role, Role::Socket | Role::Device))
    {
        let is_parents_own = grant.role == Role::Socket && matches!(held.verdict(path), Verdict::Private(_));
        assert!(
            is_parents_own || held.grants.get(path).is_some_and(|held| held.role == grant.role),
            "{path}"
        );
    }
    let is_lost = matches!(got.verdict(&working_dir.value), Verdict::Outside | Verdict::Hidden(..));
    assert!(!is_lost || working_dir.value.parent().is_none());
    assert!(project_store.is_some() || !grants.values().any(Grant::is_cache));
    assert!(network.value <= held.network.value.min(asked.network.value));
    assert!(allow_inner_sandbox.value <= held.allow_inner_sandbox.value);
    assert!(allow_userns.value <= held.allow_userns.value);
    assert!(max_concurrent.value <= held.max_concurrent.value);
    assert!(max_depth.value <= held.max_depth.value);
    assert!(accepted_gaps.is_subset(&held.accepted_gaps));
    assert!(held.logs.iter().chain(&asked.logs).all(|log| has(logs, &log.value)));
    assert!(asked.alerts.keys().all(|path| alerts.contains_key(path)));
    assert_eq!((home, links, guard_entries), (&asked.home, &asked.links, &asked.guard_entries));
    assert_limits_within(&held.limits, limits);
    assert_egress_within(bound, got, egress);
    let by_both: Vec<_> =
        passes(held).iter().zip(passes(asked)).map(|(held, asked)| *held && asked).collect();
    assert_eq!(passes(got), by_both);
    assert_variables_within(bound, &asked.variables, variables);

    if let Bound::Parent(_) = bound {
        assert!(*depth == held.depth + 1 && *depth <= held.max_depth.value);
        assert!(copy_on_write.value >= held.copy_on_write.value && isolation.value == held.isolation.value);
        assert!(project_store.iter().all(can_write));
        // The supervisor acts on these inside the parent, where the kernel bounds it.
        assert_eq!((home_copies, substitutes), (&asked.home_copies, &asked.substitutes));
        assert_eq!((to_make, report, watching), (&asked.to_make, &asked.report, &asked.watching));
        return;
    }
    assert_eq!((depth, copy_on_write), (&asked.depth, &asked.copy_on_write));
    assert!(isolation.value == Isolation::Full || held.isolation.value == Isolation::Landlock);
    assert!(approver.iter().all(|own| held.approver.iter().any(|held| held.value == own.value)));
    assert!(watching.value >= held.watching.value);
    assert!(held.alerts.keys().all(|path| alerts.contains_key(path)));
    assert!(to_make.iter().chain(report).all(can_write));
    for log in logs.iter().filter(|log| !has(&held.logs, &log.value)) {
        assert!(!matches!(&log.value, Sink::File(path) if !can_write(path)));
    }
    for copy in home_copies.values() {
        assert!(
            held.reach(&copy.seed) >= Some(if copy.is_written_back { Access::Write } else { Access::Read })
        );
    }
    for path in substitutes.keys().filter(|path| held.reach(path).is_none()) {
        let is_listed =
            |machine: &Sourced<_>| *home == held.home && has(&held.egress.netrc_hosts, &machine.value);
        match *path == home.join(".netrc") {
            true => assert!(egress.netrc_hosts.iter().all(is_listed)),
            false => assert!(held.substitutes.contains_key(path)),
        }
    }
    for path in
        paths().iter().filter(|path| grants.contains_key(*path) && got.verdict(path).access().is_some())
    {
        let is_system = |of: &Authority| of.grants.covering(path).unwrap().1.role == Role::System;
        assert!(is_system(got) || !is_system(held), "root has its own access to {path}");
    }
}

fn assert_limits_within(held: &Limits, got: &Limits) {
    fn is_within<T: Ord>(got: &Option<Sourced<T>>, held: &Option<Sourced<T>>) -> bool {
        held.as_ref().is_none_or(|held| got.as_ref().is_some_and(|got| got.value <= held.value))
    }
    let Limits { timeout, memory, pids, cpus, tmpfs } = got;
    assert!(is_within(timeout, &held.timeout));
    assert!(is_within(memory, &held.memory));
    assert!(is_within(pids, &held.pids));
    assert!(is_within(cpus, &held.cpus));
    assert!(is_within(tmpfs, &held.tmpfs) && got.tmpfs_size() <= held.tmpfs_size());
}

fn assert_egress_within(bound: Bound<'_>, got: &Authority, egress: &Egress) {
    // `allow` is checked through `connects`, and `netrc_hosts` with the substitutes.
    let Egress { allow: _, deny, publish, host_ports, credentials, netrc_hosts: _, filters } = egress;
    let (Bound::Parent(held) | Bound::Ceiling(held)) = bound;
    for target in TARGETS {
        assert!(connects(got, target) <= connects(held, target), "{target}");
        let target = target.parse().unwrap();
        let is_inspected = |filters: &[Filter]| filters.iter().any(|filter| filter.inspects(&target));
        assert!(is_inspected(filters) >= is_inspected(&held.egress.filters), "{target}");
    }
    assert!(held.egress.deny.iter().all(|rule| has(deny, &rule.value)));
    for Sourced { value: credential, .. } in credentials {
        assert!(got.network.value == Network::Proxy && egress.admit(&credential.target).is_ok());
        let is_bounds = held.egress.credential(&credential.target).is_some_and(|held| {
            *credential == Credential { is_parents: credential.is_parents, ..held.clone() }
        });
        let is_readable = match (bound, &credential.secret) {
            (Bound::Parent(_), _) => !credential.is_parents,
            (_, Secret::Netrc(path) | Secret::File(path)) => held.reach(path).is_some(),
            (_, Secret::Variable(name)) => held.variables.inherits(name.as_ref()).is_some(),
            (_, Secret::Command(_)) => false,
        };
        assert!(is_bounds || is_readable, "{credential:?}");
    }
    if matches!(bound, Bound::Ceiling(_)) && held.network.value != Network::Host {
        assert!(host_ports.iter().all(|port| has(&held.egress.host_ports, &port.value)));
        let outside: Vec<_> = held.egress.publish.iter().map(|port| port.value.outside).collect();
        assert!(publish.iter().all(|port| outside.contains(&port.value.outside)));
    }
}

fn assert_variables_within(bound: Bound<'_>, asked: &Variables, got: &Variables) {
    let Variables { inherit, at_most, withheld, set, expanded, path, git_choices } = got;
    assert_eq!((inherit, withheld, expanded), (&asked.inherit, &asked.withheld, &asked.expanded));
    assert_eq!((path, git_choices), (&asked.path, &asked.git_choices));
    let Bound::Ceiling(held) = bound else { return assert_eq!(at_most, &asked.at_most) };
    let is_held = |name: &str| held.variables.inherits(name.as_ref()).is_some();
    assert!(NAMES.into_iter().all(|name| is_held(name) || got.inherits(name.as_ref()).is_none()));
    assert!(expanded.iter().all(|(name, from)| is_held(from) || !set.contains_key(name)));
}

#[test]
fn a_list_of_hosts_does_not_grow_from_level_to_level() {
    let rules =
        |texts: &[&str]| texts.iter().map(|text| Sourced::by_default(text.parse().unwrap())).collect();
    let mut policy = crate::policy::Policy::empty(Vec::new(), RealPath::new("/home"));
    policy.authority.network.value = Network::Proxy;
    (policy.authority.egress.allow, policy.authority.egress.deny) = (rules(&["*", "a"]), rules(&["a"]));
    for _ in 0..4 {
        policy = child_of(&policy, crate::policy::resolve::request_from(&policy)).unwrap();
        assert_eq!(policy.authority.egress.allow.len(), 2);
    }
}

proptest! {
    // A refused run is a rejected case. The limit keeps a test from passing on refusals alone.
    #![proptest_config(ProptestConfig { max_global_rejects: 4000, ..crate::text::seeded() })]

    #[test]
    fn a_child_is_within_its_parent(parent in policy(), request in policy()) {
        let child = child_of(&parent, request.clone());
        prop_assume!(child.is_ok());
        assert_within(Bound::Parent(&parent.authority), &request.authority, &child.unwrap().authority);
    }

    #[test]
    fn a_run_is_within_the_ceiling(ceiling in ceiling(), request in authority()) {
        let run = narrow(Bound::Ceiling(&ceiling), request.clone());
        prop_assume!(run.is_ok());
        assert_within(Bound::Ceiling(&ceiling), &request, &run.unwrap().0);
    }

    #[test]
    fn narrowing_gives_no_more_than_was_asked_and_cuts_no_more_than_it_must(bound in authority(), request in authority()) {
        let narrowed = narrow(Bound::Parent(&bound), request.clone());
        prop_assume!(narrowed.is_ok());
        let (narrowed, _) = narrowed.unwrap();
        for path in paths() {
            let (got, asked) = (narrowed.verdict(&path).access(), request.verdict(&path).access());
            prop_assert!(got <= asked, "{path}");
            if !matches!(bound.verdict(&path), Verdict::Private(_)) {
                prop_assert_eq!(got, asked.min(bound.reach(&path)), "{}", path);
            }
        }
        for target in TARGETS {
            prop_assert!(connects(&narrowed, target) <= connects(&request, target), "{target}");
        }
    }
}
