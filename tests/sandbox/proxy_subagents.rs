//! A sub-agent's hosts and credentials are within its parent's, at every depth.

use serde_json::Value;

use crate::credentials::{BASIC, NETRC, SECRET, key_profile};
use crate::proxy::DENIED;
use crate::support::*;

/// Prints those of four hosts that answer.
const REACHED: &str = "echo $(for host in api.test a.api.test b.api.test other.test; do \
    curl -fso /dev/null https://$host && curl -fso /dev/null http://$host && echo $host; done)";

#[test]
fn hosts_narrow_at_each_level() {
    each_caller_online(|s, net| {
        s.profile("wide", "[network]\nmode = 'proxy'\nallow = ['*']");
        s.profile("some", "[network]\nmode = 'proxy'\nallow = ['*.api.test', 'other.test']");
        let mut shell = net.shell("--allow-host api.test --allow-host *.api.test --deny-host b.api.test");
        for (child, grandchild, reached) in [
            ("", "", "api.test a.api.test"),
            ("-p wide", "-p wide", "api.test a.api.test"),
            ("-p some", "-p wide", "a.api.test"),
            ("--deny-host a.api.test", "-p wide", "api.test"),
            ("-p base --allow-host api.test", "", "api.test"),
            ("-p ci", "-p wide", ""),
        ] {
            for flags in [child, grandchild] {
                shell.enter(flags);
                shell.run(REACHED).prints(reached);
            }
            shell.leave();
            shell.leave();
        }
        for flags in ["--allow-host other.test", "--allow-host '*.test'"] {
            shell.run(&format!("sandbox-run {flags} -- echo started")).is_refused(&[".test"]);
        }
        shell.run("sandbox-run --net host -- echo started").is_refused(&["host"]);
    });
}

#[test]
fn a_child_of_a_parent_with_the_hosts_network_can_be_given_a_list() {
    each_caller_online(|_, net| {
        let mut shell = net.shell("");
        shell.run(REACHED).prints("api.test a.api.test b.api.test other.test");
        shell.enter("--allow-host api.test");
        shell.run(REACHED).prints("api.test");
        net.sh("--net none", "sandbox-run --allow-host api.test -- echo started").run().exits(125);
    });
}

#[test]
fn a_childs_rules_about_addresses_hold_for_names_too() {
    each_caller_online(|_, net| {
        let mut shell = net.shell("--allow-host *.test --allow-host 127.0.0.1:8080");
        let curl = "curl -fsS http://api.test:8080 http://local.test:8080";
        shell.run(&format!("sandbox-run -- {curl}")).prints("hello\nhello");
        shell.run("sandbox-run --deny-host 192.0.2.1 -- curl -fsS http://api.test").fails_with(DENIED);
        shell.run(&format!("sandbox-run -p base --allow-host '*.test' -- {curl}")).fails_with(DENIED);
    });
}

#[test]
fn a_credential_passes_only_to_a_child_that_asks_for_it() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", format!("{NETRC}machine other.test login x password hunter2\n"));
        key_profile(s, "");
        s.profile("host", "[network]\nmode = 'proxy'\nallow = ['api.test']");
        let mut shell = net.shell("--credential api.test --allow-host other.test");
        for (child, grandchild, sent) in [
            ("", "", [BASIC, BASIC]),
            ("-p key", "-p base --credential api.test", [BASIC, BASIC]),
            ("", "-p host", [BASIC, "-"]),
            ("-p host", "", ["-", "-"]),
            ("-p host", "-p key -p host", ["-", "-"]),
        ] {
            for flags in [child, grandchild] {
                shell.enter(flags);
                shell.run("curl -fsS https://api.test").prints("hello");
                shell.run("env; cat ~/.netrc /proc/*/environ").shows("PATH=").never_shows(SECRET);
            }
            assert_eq!(net.headers("authorization"), sent, "{child} then {grandchild}");
            shell.leave();
            shell.leave();
        }
        shell.run("sandbox-run --credential other.test -- echo started").is_refused(&["other.test"]);

        shell.enter("-p host");
        shell.run("sandbox-run --credential api.test -- echo started").is_refused(&["api.test"]);
        shell.run("curl -fsS -x socks5h://127.0.0.1:61080 https://api.test").prints("hello");
        assert_eq!(net.headers("authorization"), ["-"]);
    });
}

#[test]
fn a_child_without_a_plain_http_credential_does_not_borrow_its_parents() {
    each_caller_online(|s, net| {
        s.profile("plain", "[[credentials]]\nhost = 'api.test:80'\nenv = 'TOKEN'\nplain_http = true");
        let script = "for flags in '' '-p base --allow-host api.test:80'; do
            sandbox-run $flags -- curl -fsS http://api.test; done";
        net.sh("-p plain --net proxy", script).env("TOKEN", SECRET).run().prints("hello\nhello");
        assert_eq!(net.headers("authorization"), ["Bearer hunter2", "-"]);
    });
}

#[test]
fn a_parent_that_holds_a_secret_can_lend_it_without_showing_it() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        for parent in ["-p fleet", "-p fleet --allow-host api.test"] {
            let mut shell = net.shell(parent);
            shell.run("cat ~/.netrc").shows(SECRET);
            shell.enter("--credential api.test");
            shell.run("curl -fsS https://api.test; cat ~/.netrc").shows("hello").never_shows(SECRET);
            assert_eq!(net.headers("authorization"), [BASIC]);
        }
    });
}

#[test]
fn a_grandchilds_denial_is_logged_under_its_name() {
    each_caller_online(|s, net| {
        let flags = "--name top --events ~/events --allow-host *.test";
        let script = "sandbox-run --name a --deny-host other.test -- \
            sandbox-run --name b -- curl -fsS https://other.test";
        net.sh(flags, script).run().fails_with(DENIED);
        let events = crate::events::events(s, "~/events").into_iter();
        let denials: Value = events.filter(|event| event["event"] == "denied").collect();
        assert_eq!(entry(&denials, "target", "other.test:443")["run"], "top/a/b");
    });
}
