//! The fuzz target for the messages that init gets from inside, and for those that it passes on unread to
//! the inbox, the logger and the spawner.

use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Approval, Query, Want};
use crate::error::error;
use crate::fuzz::{self, Parser};
use crate::logger::lines::{self, Event, Line};
use crate::paths::RealPath;
use crate::policy::{Policy, Sourced};
use crate::protocol::call::{self, Call, Description, Subject};
use crate::protocol::channel::{Channel, Incoming, decode, encode, send_bytes};
use crate::protocol::exec::{Exec, Visit};
use crate::protocol::job::{Inheritance, Job, Launch};
use crate::protocol::log::{Applied, Denial, Denied, Entry, Record};
use crate::protocol::messages::{Ending, Order, Target};
use crate::protocol::plan::{Access, Action, GrantPlan, Guard, Plan, Rights, Step};
use crate::text::is_active;

/// What is decoded can be sent on, and arrives as the same. Then `check` gets it.
fn parser<T: Serialize + DeserializeOwned>(
    seeds: impl IntoIterator<Item = T>,
    check: impl Fn(T) + 'static,
) -> Parser {
    let (sender, receiver) = Channel::pair().unwrap();
    Parser::new(seeds.into_iter().map(|seed| encode(&seed).unwrap()), move |bytes| {
        let Ok(message) = decode::<T>(bytes) else { return false };
        let encoded = encode(&message).expect("it could not be passed on");
        send_bytes(sender.as_fd(), &encoded, &[], rustix::net::SendFlags::DONTWAIT).unwrap();
        let Incoming::Message(again, _) = receiver.receive_plain::<T>() else {
            panic!("it was not passed on")
        };
        assert_eq!(encode(&again).unwrap(), encoded);
        check(message);
        true
    })
}

fn assert_is_normal(path: &RealPath) {
    let text = path.as_os_str().as_encoded_bytes();
    assert!(path.is_absolute() && !text.contains(&0) && text.len() < 4096, "{path:?}");
    assert_eq!(path.components().collect::<std::path::PathBuf>().as_os_str(), path.as_os_str());
    fuzz::assert_stays_below(path.relative());
}

fn assert_are_normal(steps: &[Step], guards: &[Guard]) {
    for step in steps {
        assert_is_normal(&step.path);
        if let Action::Bind { from, .. } | Action::Private { from } | Action::Redirect(from) = &step.action {
            assert_is_normal(from);
        }
    }
    guards.iter().flat_map(|guard| &guard.paths).for_each(|(path, _)| assert_is_normal(path));
}

/// It makes one line of JSON, which is safe to print, and which names its own event and run.
fn assert_is_one_line(event: Event) {
    let name = event.0;
    let text = Line::new(SystemTime::UNIX_EPOCH, &["top".into()], 1, event).text();
    assert!(!text.strip_suffix('\n').unwrap().contains(is_active), "{text:?}");
    let line: Value = serde_json::from_str(&text).unwrap();
    assert!(line["event"] == name && line["run"] == "top" && line["pid"] == 1, "{text}");
}

fn check_entry(entry: Entry) {
    // Only the inbox sends these, and the logger takes them from nobody inside.
    if !matches!(entry, Entry::Request(_) | Entry::Answer(_)) {
        lines::of(entry).into_iter().for_each(assert_is_one_line);
    }
}

fn check_call(call: Call) {
    match call {
        Call::Start(request) if call::is_run_name(&request.name) => {
            fuzz::assert_stays_below(request.name.as_ref());
            assert!(
                !request.name.contains(|c| c == '/' || is_active(c)) && !request.name.starts_with(['.', '-'])
            );
            assert_is_normal(&request.description.directory);
        }
        Call::Grant(_, Subject::Path(path, _)) => assert_is_normal(&path),
        Call::Refused(denial) => check_entry(Entry::Denied(denial)),
        Call::Applied(applied) => check_entry(Entry::Applied(applied)),
        _ => {}
    }
}

fn check_query(query: Query) {
    let Query::Ask { want, .. } = query else { return };
    if let Want::Path(path, _) = &want {
        assert_is_normal(path);
    }
    assert!(!want.to_string().contains(is_active), "the user's terminal would act on it");
}

fn check_launch((launch, policy): (Launch, Policy)) {
    assert_are_normal(&launch.plan.steps, &launch.plan.guards);
    assert_is_one_line(lines::start(&launch, &policy, 1));
}

fn path() -> RealPath {
    RealPath::new("/a/.b./c")
}

fn steps() -> Vec<Step> {
    let bind = Action::Bind { from: path(), access: Access::Write, directory: true };
    let actions = [bind, Action::Private { from: path() }, Action::Link("b".into()), Action::Socket];
    actions.map(|action| Step { path: path(), action, rule: Some(Rights::Read) }).into()
}

fn guards() -> Vec<Guard> {
    vec![Guard { grant: path(), paths: vec![(path(), Some(Action::Hide))] }]
}

fn launch() -> (Launch, Policy) {
    let plan = Plan {
        steps: steps(),
        guards: guards(),
        working_dir: path(),
        own_network: true,
        proxy_ports: Some(vec![(80, true)]),
        redirection: Some(Default::default()),
        filter: vec![(6, 0, 0, 0)],
        observed: None,
        brokered: None,
        timeout: Some(Duration::from_secs(1)),
        limits: None,
        tmpfs_bytes: 1,
        max_concurrent: 1,
        max_depth: 1,
    };
    let (blocked, ignored, umask, niceness, processors, limits) = Default::default();
    let inheritance = Inheritance { blocked, ignored, umask, niceness, processors, limits };
    let job =
        Job { argv: vec!["sh".into()], env: vec![("A".into(), "b".into())], inheritance, terminal: None };
    let mut policy = Policy::empty(vec!["dev".into()], path());
    policy.authority.network.value = crate::policy::Network::Proxy;
    policy.authority.egress.allow.push(Sourced::by_default("*.a.test:80".parse().unwrap()));
    policy.authority.hidden.set(path(), true, crate::policy::Source::parent());
    (Launch { plan, job, profiles: vec!["dev".into()], idle: None, attached: Vec::new() }, policy)
}

#[test]
fn fuzz_messages() {
    let description =
        Description { started: SystemTime::UNIX_EPOCH, ..Description::new(&[], &path(), &["sh".into()]) };
    let denial = Denial::of(Denied::Network, "a.test", "no");
    let calls = [
        Call::Start(call::Request { name: "a.b".into(), own_network: true, has_overlay: false, description }),
        Call::Grant(vec!["a".into()], Subject::Path(path(), Access::Read)),
        Call::Refused(denial.clone()),
        Call::Applied(Applied { work: "a".into(), is_undo: false, changes: 1, paths: vec!["é".into()] }),
    ];
    let orders = [
        Order::Signal(15, Target::Job),
        Order::GrantPlanned(Err(error!("no"))),
        Order::Overlays(vec![[path(), path(), path()]]),
    ];
    let grant = GrantPlan {
        access: Access::Read,
        is_in_view: false,
        read_only_above: None,
        cover: None,
        steps: steps(),
        exceptions: vec![path()],
        guards: guards(),
    };
    let queries = [
        Query::Ask { want: Want::Path(path(), Access::Write), why: Some("a".into()), waits: true },
        Query::Ask { want: Want::Host("192.0.2.0/24:80".parse().unwrap()), why: None, waits: false },
        Query::Approve { id: "a".into(), approval: Approval::default() },
    ];
    let entries = [Entry::Denied(denial), Entry::Warning("a".into()), Entry::Exit(Ok(Ending::CannotExec(2)))];
    let (env, timeout, blocked, ignored, terminal) = Default::default();
    let exec = Exec {
        argv: vec!["sh".into()],
        env,
        directory: "../a".into(),
        timeout,
        blocked,
        ignored,
        terminal,
        numbers: vec![0],
    };
    let visits = [Visit::Command(exec), Visit::Copy { path: "a".into(), is_inward: true }];
    fuzz::run([
        parser(calls, check_call),
        parser(orders, |order| {
            if let Order::Overlays(overlays) = order {
                overlays.iter().flatten().for_each(assert_is_normal);
            }
        }),
        parser([launch()], check_launch),
        parser([grant], |grant| assert_are_normal(&grant.steps, &grant.guards)),
        parser(queries, check_query),
        parser(entries.map(|entry| Record(SystemTime::UNIX_EPOCH, entry)), |record| check_entry(record.1)),
        parser(visits, |visit| assert_is_one_line(lines::visit(&visit, &path(), 1))),
    ]);
}
