//! Random things that happen to a running tree. An `Index` picks one of the sandboxes that exist by then.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::{bool, option};

use super::holdings::PRIVATE_ADDRESS;
use crate::paths::RealPath;
use crate::policy::host::Rule;
use crate::policy::narrow::tests::generate::{RULES, paths, policy};
use crate::policy::{Access, Inherit, Policy};

#[derive(Clone, Debug)]
pub enum Step {
    Start(Index, Box<Request>),
    /// `grant RUN PATH`, which is for the top-level run.
    Grant(RealPath, Access),
    /// `ask` and `approve`. Without a giver, the host answers.
    Approve {
        asker: Index,
        giver: Option<Index>,
        want: Want,
    },
    /// `grant RUN --allow-host` or `--deny-host`.
    ChangeHost {
        run: Index,
        giver: Option<Index>,
        rule: Rule,
        allows: bool,
    },
}

#[derive(Clone, Debug)]
pub enum Want {
    Path(RealPath, Access),
    Host(Rule),
}

/// What a sub-agent is started with.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// None: it takes its parent's policy.
    pub profile: Option<Policy>,
    pub inherit_grants: Option<Inherit>,
    /// `--grant`, `--grant-ro` or `--allow-host`.
    pub flag: Option<Want>,
    /// `--cow`, with this `--cwd`.
    pub overlay: Option<RealPath>,
}

/// Most come from a few that lie in each other, so that changes often meet.
fn path() -> impl Strategy<Value = RealPath> {
    let nested = ["/a", "/a/b", "/a/b/a", "/b", "/b/a"].map(RealPath::new);
    prop_oneof![3 => select(nested.to_vec()), 1 => select(paths())]
}

fn access() -> impl Strategy<Value = Access> {
    select(vec![Access::Read, Access::Write])
}

fn rule() -> impl Strategy<Value = Rule> {
    prop_oneof![select(&RULES[..]), select(vec!["*", "a", "*.a", PRIVATE_ADDRESS])]
        .prop_map(|rule| rule.parse().unwrap())
}

fn want() -> impl Strategy<Value = Want> {
    prop_oneof![2 => (path(), access()).prop_map(|(path, access)| Want::Path(path, access)), 1 => rule().prop_map(Want::Host)]
}

prop_compose! {
    fn request()(
        profile in option::of(policy()),
        inherit_grants in option::weighted(0.3, select(vec![Inherit::None, Inherit::Read])),
        flag in option::weighted(0.3, want()),
        overlay in option::weighted(0.2, path()),
    ) -> Box<Request> {
        Box::new(Request { profile, inherit_grants, flag, overlay })
    }
}

pub fn start() -> impl Strategy<Value = Step> {
    (any::<Index>(), request()).prop_map(|(parent, request)| Step::Start(parent, request))
}

pub fn step() -> impl Strategy<Value = Step> {
    let parties = || (any::<Index>(), option::weighted(0.4, any::<Index>()));
    prop_oneof![
        2 => start(),
        2 => (path(), access()).prop_map(|(path, access)| Step::Grant(path, access)),
        4 => (parties(), want()).prop_map(|((asker, giver), want)| Step::Approve { asker, giver, want }),
        3 => (parties(), rule(), bool::weighted(0.6))
            .prop_map(|((run, giver), rule, allows)| Step::ChangeHost { run, giver, rule, allows }),
    ]
}
