//! Random policies over small alphabets, so that the entries of two of them often meet.
//!
//! No struct here is completed with `..`: a new field must be given a generator.

use std::time::Duration;

use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::{bool, option};

use crate::paths::{PathMap, RealPath};
use crate::policy::egress::{Credential, Egress, Published, Secret};
use crate::policy::environment::Variables;
use crate::policy::filter::Filter;
use crate::policy::git::Choices;
use crate::policy::guards::{Entry, Guard};
use crate::policy::limits::{Cpus, Limits, Size, Timeout};
use crate::policy::mask::Mask;
use crate::policy::{
    Access, Authority, Gap, Grant, HomeCopy, Inherit, Isolation, Network, Policy, Private, Role, Sink,
    Source, Sourced, Watching,
};

/// As paths of requests, and after `refs` as refs.
pub const PLACES: [&str; 5] = ["/a", "/b", "/a/a", "/a/b", "/b/a/b"];
const GLOBS: [&str; 5] = ["/**", "/*", "/a/*", "/*/b", "/a"];
const HOSTS: [&str; 4] = ["a", "a:1", "a.a", "b.a:2"];
pub const TARGETS: [&str; 8] =
    ["a:1", "a:2", "a.a:1", "b.a:2", "a.b.a:1", "1.0.0.1:1", "1.0.1.1:2", "1.1.0.0:1"];
pub const NAMES: [&str; 3] = ["A", "AB", "B"];
const PATTERNS: [&str; 5] = ["A", "AB", "B", "A*", "*"];
pub const RULES: [&str; 13] = [
    "*",
    "*:1",
    "a",
    "a:1",
    "a:2",
    "*.a",
    "*.a:2",
    "a.a",
    "b.a:2",
    "*.b.a",
    "1.0.0.0/8:1",
    "1.0.0.0/16",
    "1.0.0.1",
];

/// Every path of up to three parts, shortest first.
pub fn paths() -> Vec<RealPath> {
    let mut paths = vec![RealPath::new("/")];
    for index in 0..13 {
        let parent = paths[index].clone();
        paths.extend(["a", "b", "ab"].map(|name| parent.join(name)));
    }
    paths.split_off(1)
}

/// Short paths come up more often, so that a grant often covers another entry.
fn path() -> BoxedStrategy<RealPath> {
    prop_oneof![select(paths()[..3].to_vec()), select(paths())].boxed()
}

fn source() -> Source {
    Source::Profile("any".into())
}

fn sourced<S: Strategy + 'static>(value: S) -> BoxedStrategy<Sourced<S::Value>> {
    value.prop_map(|value| Sourced { value, source: source() }).boxed()
}

fn word(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    select(words).prop_map(str::to_owned)
}

fn map<S: Strategy + 'static>(
    key: impl Strategy<Value = RealPath> + 'static,
    value: S,
    most: usize,
) -> BoxedStrategy<PathMap<S::Value>> {
    vec((key, value), 0..=most).prop_map(PathMap::from_iter).boxed()
}

fn grant() -> impl Strategy<Value = Grant> {
    let trees = select(vec![Role::Work, Role::Work, Role::Home, Role::System]);
    let kinds = prop_oneof![
        8 => (trees, select(vec![Access::Read, Access::Write])),
        2 => (select(vec![Private::Tmp, Private::Cache]).prop_map(Role::Private), Just(Access::Write)),
        1 => (select(vec![Role::Socket, Role::Device]), Just(Access::Read)),
    ];
    kinds.prop_map(|(role, access)| Grant { access, role, source: source() })
}

/// A socket or a device is a file, so it has a name below which nothing else lies.
fn grants() -> BoxedStrategy<PathMap<Grant>> {
    let place = |(path, grant): (RealPath, Grant)| match grant.role {
        Role::Socket | Role::Device => (path.join("node"), grant),
        _ => (path, grant),
    };
    vec((path(), grant()).prop_map(place), 0..10).prop_map(PathMap::from_iter).boxed()
}

fn mask() -> BoxedStrategy<Mask> {
    let build = |marks: Vec<(RealPath, bool)>| {
        let mut mask = Mask::default();
        marks.into_iter().for_each(|(path, on)| mask.set(path, on, source()));
        mask
    };
    vec((select(paths()), bool::weighted(0.7)), 0..5).prop_map(build).boxed()
}

prop_compose! {
    fn credential()(
        target in select(&TARGETS[..]),
        secret in prop_oneof![
            path().prop_map(Secret::Netrc),
            path().prop_map(Secret::File),
            word(&NAMES).prop_map(Secret::Variable),
            word(&NAMES).prop_map(|name| Secret::Command(vec![name.into()])),
        ],
        (username, header) in (option::of(word(&NAMES)), option::of(word(&NAMES))),
        placeholders in vec(word(&NAMES), 0..2),
        lifetime in option::of((1..3u64).prop_map(|seconds| Timeout(Duration::from_secs(seconds)))),
        (plain_http, is_parents) in any::<(bool, bool)>(),
    ) -> Credential {
        let target = target.parse().unwrap();
        Credential { target, secret, username, header, placeholders, plain_http, lifetime, is_parents }
    }
}

prop_compose! {
    fn filter()(
        requests in vec(sourced((select(&["GET", "GET,PUT", "*"][..]), select(&HOSTS[..]), select(&GLOBS[..]))
            .prop_map(|(methods, host, path)| format!("{methods} {host}{path}").parse().unwrap())), 0..3),
        push in vec(sourced(select(&GLOBS[..]).prop_map(|glob| format!("refs{glob}").parse().unwrap())), 0..3),
        git_hosts in vec(sourced(select(&HOSTS[..]).prop_map(|host| host.parse().unwrap())), 0..2),
    ) -> Filter {
        Filter { requests, push, git_hosts }
    }
}

prop_compose! {
    fn egress()(
        allow in vec(sourced(select(&RULES[..]).prop_map(|rule| rule.parse().unwrap())), 0..4),
        deny in vec(sourced(select(&RULES[..]).prop_map(|rule| rule.parse().unwrap())), 0..2),
        publish in vec(sourced((1..4u16, 1..4u16).prop_map(|(outside, inside)| Published { outside, inside })), 0..3),
        host_ports in vec(sourced(1..4u16), 0..3),
        credentials in vec(sourced(credential()), 0..4),
        netrc_hosts in vec(sourced(word(&["a", "b"])), 0..3),
        filters in vec(filter(), 0..3),
    ) -> Egress {
        Egress { allow, deny, publish, host_ports, credentials, netrc_hosts, filters }
    }
}

prop_compose! {
    fn variables()(
        inherit in vec(sourced(word(&PATTERNS)), 0..3),
        at_most in option::of(vec(word(&PATTERNS), 0..3)),
        withheld in vec(word(&NAMES), 0..2),
        set in btree_map(word(&NAMES), sourced(word(&NAMES).prop_map_into()), 0..3),
        expanded in vec((word(&NAMES), word(&NAMES)), 0..3),
        path in vec(path().prop_map_into(), 0..2),
        (name, email) in any::<(bool, bool)>(),
    ) -> Variables {
        let git_choices = Choices { name, email };
        Variables { inherit, at_most, withheld, set, expanded, path, git_choices }
    }
}

prop_compose! {
    /// A sub-agent is refused most limits that take a cgroup, so those are rare.
    fn limits()(
        timeout in option::of(sourced((1..4u64).prop_map(|seconds| Timeout(Duration::from_secs(seconds))))),
        memory in option::weighted(0.15, sourced((1..4u64).prop_map(Size))),
        pids in option::weighted(0.15, sourced(1..4u32)),
        cpus in option::weighted(0.15, sourced((1..4u32).prop_map(Cpus))),
        tmpfs in option::of(sourced(select(vec![Size(1), Size(2), Size(1 << 52)]))),
    ) -> Limits {
        Limits { timeout, memory, pids, cpus, tmpfs }
    }
}

prop_compose! {
    /// Values for which narrowing refuses a whole run are rare, so that most cases get through.
    pub fn authority()(
        (depth, max_depth, max_concurrent) in (0..2u32, sourced(1..8u32), sourced(1..4u32)),
        (home, working_dir) in (
            select(vec![RealPath::new("/a"), RealPath::new("/a"), RealPath::new("/home")]),
            sourced(prop_oneof![4 => Just(RealPath::new("/")), 1 => path()]),
        ),
        (grants, hidden, protected) in (grants(), mask(), mask()),
        (links, alerts, guard_entries) in (
            map(path(), path().prop_map_into(), 2),
            map(path(), Just(source()), 2),
            vec(path().prop_map(|path| Entry::exact(Guard::Hide, path, 0, "any")), 0..2),
        ),
        (substitutes, home_copies) in (
            map(prop_oneof![path(), Just(RealPath::new("/a/.netrc"))], Just((Vec::new(), source())), 2),
            map(path(), (path(), any::<bool>()).prop_map(|(seed, is_written_back)| HomeCopy { seed, is_written_back, settings: None, source: source() }), 3),
        ),
        (project_store, to_make) in (option::of(path()), vec(path(), 0..3)),
        (variables, limits) in (variables().boxed(), limits().boxed()),
        (network, egress) in (
            sourced(select(vec![Network::None, Network::Proxy, Network::Proxy, Network::Host])),
            egress().boxed(),
        ),
        (logs, report, approver) in (
            vec(sourced(prop_oneof![2 => Just(Sink::Journal), 1 => path().prop_map(Sink::File)]), 0..2),
            option::weighted(0.15, path()),
            option::weighted(0.1, sourced(path())),
        ),
        (copy_on_write, allow_userns, allow_inner_sandbox, watching, isolation) in (
            sourced(bool::weighted(0.1)),
            sourced(any::<bool>()),
            sourced(bool::weighted(0.2)),
            sourced(select(vec![Watching::Nothing, Watching::Writes, Watching::Everything])),
            sourced(prop_oneof![15 => Just(Isolation::Full), 1 => Just(Isolation::Landlock)]),
        ),
        accepted_gaps in btree_set(select(vec![Gap::Truncate, Gap::DirectoryFd]), 0..2),
    ) -> Authority {
        Authority {
            depth, home, working_dir, grants, links, substitutes, home_copies, project_store, to_make, hidden,
            protected, alerts, guard_entries, variables, network, egress, limits, logs, report, copy_on_write,
            watching, isolation, allow_userns, allow_inner_sandbox, max_concurrent, max_depth, accepted_gaps,
            approver,
        }
    }
}

/// As `resolve_ceiling` leaves one: with no private directory, and bounded by nothing itself.
pub fn ceiling() -> impl Strategy<Value = Authority> {
    authority().prop_map(|mut ceiling| {
        ceiling.grants.retain(|_, grant| !matches!(grant.role, Role::Private(_)));
        ceiling.variables.at_most = None;
        ceiling.variables.withheld.clear();
        ceiling
    })
}

pub fn policy() -> impl Strategy<Value = Policy> {
    let inherit = sourced(select(vec![Inherit::None, Inherit::Read, Inherit::Write]));
    (authority(), inherit).prop_map(|(authority, inherit)| {
        let mut options = Policy::empty(Vec::new(), authority.home.clone()).options;
        options.inherit_grants = inherit;
        Policy { authority, options }
    })
}
