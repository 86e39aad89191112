//! Whatever happens to a running tree, no sandbox holds more than its parent, and none gains by what was
//! given to another.

mod holdings;
mod steps;
mod tree;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::sample::Index;
use proptest::test_runner::{Config, TestRunner};

use self::holdings::{Holdings, Right, is_within, matches};
use self::steps::{Request, Step, Want};
use self::tree::Tree;
use crate::paths::RealPath;
use crate::policy::addition::Addition;
use crate::policy::change::{Change, What};
use crate::policy::guards::Guard;
use crate::policy::narrow::tests::generate::{paths, policy};
use crate::policy::plan::Host;
use crate::policy::{Access, Grant, Network, Policy, Role, Source, Sourced};

/// What the test knows of one sandbox.
struct Record {
    holdings: Holdings,
    /// What it started with, and what was meant for it since. Only that may be inherited from it.
    heritable: BTreeSet<Right>,
    /// What it has kept when a live grant took it from its parent.
    kept: BTreeSet<Right>,
}

struct Trial<'a> {
    tree: Tree<'a>,
    records: Vec<Record>,
    counts: &'a RefCell<BTreeMap<&'static str, u32>>,
}

impl Want {
    fn includes(&self, right: &Right) -> bool {
        match (self, right) {
            (Self::Path(top, most), Right::File(path, access)) => {
                is_within(path, top.to_str().unwrap()) && access <= most
            }
            (Self::Host(rule), Right::Host(target)) => matches(&rule.to_string(), target),
            _ => false,
        }
    }

    fn to_give(&self) -> What {
        match self.clone() {
            Self::Path(path, access) => {
                What::Path(Addition { path, access, guards: Default::default(), is_named: false })
            }
            Self::Host(rule) => What::Allow(rule),
        }
    }
}

/// A profile that asks for every path and host.
fn greedy(parent: &Policy) -> Request {
    let (mut profile, source) =
        (Policy::empty(Vec::new(), RealPath::new("/")), Source::Profile("all".into()));
    let grant = Grant { access: Access::Write, role: Role::Work, source: source.clone() };
    profile.authority.grants.extend(paths().into_iter().take(3).map(|path| (path, grant.clone())));
    profile.authority.network = Sourced { value: Network::Host, source };
    profile.authority.isolation = parent.authority.isolation.clone();
    Request { profile: Some(profile), ..Request::default() }
}

impl Trial<'_> {
    fn count(&self, what: &'static str, happened: bool) {
        *self.counts.borrow_mut().entry(what).or_default() += u32::from(happened);
    }

    fn record(&mut self, holdings: Holdings) {
        self.records.push(Record { heritable: holdings.taken.clone(), holdings, kept: BTreeSet::new() });
    }

    fn take(&mut self, step: &Step) {
        let pick = |index: &Index| index.index(self.records.len());
        let change = |what, run, giver: &Option<Index>, is_inherited| {
            let to = self.tree.route(run);
            let giver = giver.filter(|_| to.len() > 1).map(|at| to[..=at.index(to.len() - 1)].to_vec());
            Change { what, to, is_inherited, giver }
        };
        match step {
            Step::Start(parent, request) => self.start(pick(parent), request),
            Step::Grant(path, access) => {
                let want = Want::Path(path.clone(), *access);
                self.change(&change(want.to_give(), 0, &None, true), Some(&want));
            }
            Step::Approve { asker, giver, want } => {
                self.change(&change(want.to_give(), pick(asker), giver, false), Some(want));
            }
            Step::ChangeHost { run, giver, rule, allows } => {
                let want = allows.then(|| Want::Host(rule.clone()));
                let what = want.as_ref().map_or(What::Deny(rule.clone()), Want::to_give);
                self.change(&change(what, pick(run), giver, true), want.as_ref());
            }
        }
    }

    fn start(&mut self, parent: usize, request: &Request) {
        let child = self.try_child(parent, request);
        self.count("sub-agents refused", child.is_none());
        let Some((policy, holdings)) = child else { return };
        self.count("sub-agents with an overlay", request.overlay.is_some());
        self.count("sub-agents of sub-agents", parent > 0);
        self.tree.add(Some(parent), policy);
        self.record(holdings);
    }

    fn try_child(&self, parent: usize, request: &Request) -> Option<(Policy, Holdings)> {
        let policy = self.tree.child(parent, request)?;
        let (child, above) = (Holdings::of(&policy.authority), &self.records[parent]);
        assert_eq!(child.beyond(&above.holdings), [].into(), "a new child of {parent} has more");
        assert_eq!(&above.holdings.duties - &child.duties, [].into(), "a new child of {parent} is free");
        // A flag hands on all that the parent has at its path.
        let flag = request.flag.clone().map(|flag| match flag {
            Want::Path(path, _) => Want::Path(path, Access::Write),
            host => host,
        });
        let mut unmeant = &(&child.taken - &above.heritable) - &above.holdings.own;
        unmeant.retain(|right| !flag.as_ref().is_some_and(|flag| flag.includes(right)));
        assert_eq!(unmeant, [].into(), "a new child of {parent} inherits what was approved for another");
        self.count("children of one that relays", !above.holdings.taken.is_subset(&above.heritable));
        Some((policy, child))
    }

    fn change(&mut self, change: &Change, want: Option<&Want>) {
        let takers = self.tree.deliver(change);
        self.count("changes refused", takers.is_empty());
        let before: Vec<_> = self.records.iter().map(|record| record.holdings.clone()).collect();
        for &index in &takers {
            self.check_gain(index, change, want);
        }
        for (child, (parent, _)) in self.tree.sandboxes.iter().enumerate() {
            let Some(parent) = *parent else { continue };
            let mut excess = self.records[child].holdings.beyond(&self.records[parent].holdings);
            let kept = &mut self.records[child].kept;
            // A mount is not taken back. So a child keeps what it had of a private directory that the grant
            // covers.
            let can_keep = |right: &&Right| {
                matches!(right, Right::File(..) | Right::Socket(_))
                    && before[child].taken.contains(right)
                    && before[parent].own.contains(right)
            };
            kept.extend(excess.iter().filter(can_keep).cloned());
            excess.retain(|right| !kept.contains(right));
            assert_eq!(excess, [].into(), "{child} has more than {parent}");
        }
        for index in takers {
            self.try_child(index, &Request::default());
            self.try_child(index, &greedy(self.tree.policy(index)));
        }
    }

    fn check_gain(&mut self, index: usize, change: &Change, want: Option<&Want>) {
        let (now, route) = (Holdings::of(&self.tree.policy(index).authority), self.tree.route(index));
        let before = std::mem::replace(&mut self.records[index].holdings, now.clone());
        assert_eq!((&now.fixed, &now.duties), (&before.fixed, &before.duties));
        let is_for_it = route == change.to || change.is_inherited && route.starts_with(&change.to);
        let is_below_giver = change.giver.as_ref().is_none_or(|giver| route.len() > giver.len());
        let is_on_the_way = change.to.starts_with(&route) && is_below_giver;
        let is_given = |right: &&Right| want.is_some_and(|want| want.includes(right));
        if let Some(Want::Path(..)) = want {
            assert_eq!(&before.taken - &now.taken, [].into(), "{index} has lost by a grant");
        }
        let gained = &now.taken - &before.taken;
        for right in &gained {
            assert!((is_for_it || is_on_the_way) && is_given(&right), "{index} has gained {right:?}");
        }
        self.records[index]
            .heritable
            .extend(now.taken.iter().filter(|_| is_for_it).filter(is_given).cloned());
        let how = match (want, is_for_it, route == change.to) {
            (None, ..) => return self.count("hosts lost", now.taken != before.taken),
            (Some(Want::Path(..)), false, _) => "paths relayed",
            (Some(Want::Host(_)), false, _) => "hosts relayed",
            (Some(Want::Path(..)), _, false) => "paths inherited",
            (Some(Want::Host(_)), _, false) => "hosts inherited",
            _ if change.giver.is_some() => "gains from a parent",
            _ => "gains from the host",
        };
        self.count(how, !gained.is_empty());
    }
}

/// As resolving leaves a policy: with what its guards' entries have found.
fn resolved(mut policy: Policy) -> Policy {
    for entry in policy.authority.guard_entries.iter().filter(|entry| entry.guard == Guard::Hide) {
        policy.authority.hidden.set(entry.anchor.clone().unwrap(), true, entry.source.clone());
    }
    policy
}

#[test]
fn no_sequence_of_starts_approvals_and_grants_leaves_a_child_with_more_than_its_parent() {
    let files = tempfile::tempdir().unwrap();
    paths().iter().for_each(|path| std::fs::create_dir(files.path().join(path.relative())).unwrap());
    let (id_mapped, program, profiles) = Default::default();
    let host = Host { landlock_abi: 6, uid: 1, gid: 1, id_mapped, program, profiles };
    let cases = std::env::var("SANDBOX_RUN_TEST_ROUNDS").map_or(200, |rounds| rounds.parse().unwrap());
    let counts = RefCell::default();

    let mut runner = TestRunner::new(Config { cases, max_shrink_iters: 1000, ..crate::text::seeded() });
    let trials =
        (policy(), proptest::bool::weighted(0.7), vec(steps::start(), 0..6), vec(steps::step(), 0..24));
    let outcome = runner.run(&trials, |(top, has_proxy, starts, steps)| {
        let mut top = resolved(top);
        // At depth 0 a supervisor would note its grants in the user's own store.
        top.authority.depth = 1;
        if has_proxy {
            top.authority.network.value = Network::Proxy;
        }
        let holdings = Holdings::of(&top.authority);
        let mut trial =
            Trial { tree: Tree::new(&host, files.path(), top), records: Vec::new(), counts: &counts };
        trial.record(holdings);
        for mut step in starts.into_iter().chain(steps) {
            if let Step::Start(_, request) = &mut step {
                request.profile = request.profile.take().map(resolved);
            }
            trial.take(&step);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));

    let counts = counts.into_inner();
    println!("{counts:#?}");
    assert!(counts.len() == 12 && counts.values().all(|count| count * 50 >= cases), "too rare: {counts:#?}");
}
