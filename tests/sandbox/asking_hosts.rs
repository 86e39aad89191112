//! Asking for hosts, and changing those of a live run.

use crate::asking::{Team, id};
use crate::events::{events, named};
use crate::support::*;

fn team<'a>(net: &'a Internet, flags: &str) -> Team<'a> {
    Team { top: net.shell(&format!("--name team {flags}")), runner: Box::new(|flags| net.runner(flags)) }
}

/// Prints the status that the proxy or the server gives.
fn get(host: &str) -> String {
    format!("curl -so /dev/null -w %{{http_code}} http://{host}")
}

#[test]
fn a_refused_host_is_filed_and_approved_for_the_asker_alone() {
    each_caller_online(|s, net| {
        s.profile("wide", "[network]\nmode = 'proxy'\nallow = ['*']");
        let mut team = team(net, "--allow-host api.test --events ~/log");
        team.hire("team", "dev", "");
        team.hire("team", "sibling", "");
        team.sh("dev", "curl -s http://other.test").shows("sandbox-run ask --allow-host other.test:80");
        let request = team.request("other.test:80");
        assert!(request["run"] == "team/dev" && request["kind"] == "host" && request["automatic"] == true);
        net.assert_untouched();

        let script = format!(
            "echo ready; sandbox-run ask --allow-host other.test:80 --why docs --wait 2m && {}",
            get("other.test")
        );
        let agent = team.command("dev", &script).start();
        assert!(eventually(|| team.request("other.test:80")["why"] == "docs"));
        assert_eq!(team.requests().len(), 1);
        team.host(&format!("approve {}", id(&request))).succeeds();
        agent.finish().succeeds().shows("200");

        team.top.run(&get("other.test")).prints("200");
        team.sh("dev", &format!("sandbox-run -- {}", get("other.test"))).prints("200");
        team.sh("dev", &get("other.test:8080")).prints("403");
        team.sh("sibling", &get("other.test")).prints("403");
        for later in ["", "-p dev", "-p wide"] {
            let said = team.top.run(&format!("sandbox-run {later} -- {}", get("other.test")));
            said.prints("403").warns_about("sandbox-run ask --allow-host other.test:80");
        }
        team.top
            .run(&format!("sandbox-run --allow-host other.test:80 -- {}", get("other.test")))
            .prints("200");

        // A refusal stands, however often the program tries.
        let siblings = team.request("other.test:80");
        assert_eq!(siblings["run"], "team/sibling");
        team.sh("team", &format!("sandbox-run refuse {}", id(&siblings))).succeeds();
        team.sh("sibling", &format!("{}; {}", get("other.test"), get("a.api.test"))).prints("403403");
        team.request("a.api.test:80");
        assert!(team.requests().iter().all(|request| request["target"] != "other.test:80"));

        team.top.top.finish().succeeds();
        let log = events(s, "~/log");
        assert_eq!(named(&log, "grant", "run"), ["team", "team/dev"]);
        assert_eq!(named(&log, "grant", "host"), ["other.test:80"; 2]);
    });
}

#[test]
fn an_address_that_only_the_outermost_proxy_sees_is_filed_as_the_subagents() {
    each_caller_online(|_, net| {
        let team = team(net, "--allow-host local.test");
        for (name, flags) in [("plain", ""), ("tunnel", "--proxytunnel")] {
            team.hire("team", name, "");
            let fetch = format!("curl -fsS -o /dev/null {flags} http://local.test:8080");
            team.sh(name, &fetch).fails_with("403");
            let request = team.request("127.0.0.1:8080");
            assert!(request["run"] == format!("team/{name}") && request["caution"] == "a loopback address");
            team.approve("127.0.0.1:8080");
            team.sh(name, &fetch).succeeds();
        }
        assert_eq!(team.requests().len(), 0);
    });
}

#[test]
fn a_name_that_a_program_looks_up_by_itself_is_filed_too() {
    each_caller_online(|_, net| {
        let team = team(net, "--allow-host api.test");
        team.hire("team", "dev", "");
        team.hire("team", "sibling", "");
        let fetch = "curl -fsS -o /dev/null --noproxy '*' http://other.test";
        team.sh("dev", fetch).fails_with("resolve");
        assert_eq!(team.request("other.test")["run"], "team/dev");
        team.approve("other.test");
        team.sh("dev", fetch).succeeds();
        team.sh("sibling", fetch).fails_with("resolve");
    });
}

#[test]
fn a_parent_gives_only_the_hosts_that_it_reaches() {
    each_caller_online(|_, net| {
        let team = team(net, "--allow-host api.test --allow-host *.api.test");
        team.hire("team", "dev", "-p base --net proxy");
        team.hire("team", "offline", "--net none");
        let parent = |arguments: String| team.sh("team", &format!("sandbox-run {arguments}"));
        parent(format!("approve {}", team.ask("dev", "--allow-host other.test")))
            .is_refused(&["does not hold"]);
        parent("grant dev --allow-host other.test".into()).is_refused(&["does not hold"]);
        team.sh("dev", "sandbox-run grant dev --allow-host api.test").is_refused(&["no running sandbox"]);
        let all = ["api.test", "a.api.test", "other.test"].map(get).join("; ");
        team.sh("dev", &all).prints("403403403");
        parent(format!("approve {}", team.ask("dev", "--allow-host api.test"))).succeeds();
        parent("grant dev --allow-host a.api.test".into()).succeeds();
        team.sh("dev", &all).prints("200200403");
        team.sh("offline", "sandbox-run ask --allow-host api.test").exits(1).shows("no way out");
    });
}

#[test]
fn grant_changes_the_hosts_of_a_live_run() {
    each_caller_online(|s, net| {
        s.profile("listed", "[network]\nmode = 'proxy'\nallow = ['api.test']");
        let mut team = team(net, "--allow-host api.test --deny-host b.api.test");
        team.hire("team", "heir", "");
        team.hire("team", "listed", "-p listed");
        let assert_reached = |team: &Team, expected: [&str; 3]| {
            for (run, codes) in ["team", "heir", "listed"].into_iter().zip(expected) {
                team.sh(run, &format!("{}; {}", get("api.test"), get("other.test"))).prints(codes);
            }
        };
        team.host("grant team --allow-host other.test").succeeds();
        assert_reached(&team, ["200200", "200200", "200403"]);
        team.top.run(&format!("sandbox-run -- {}", get("other.test"))).prints("200");

        let tunnel = format!(
            "{PYTHON} -uc \"import socket; c = socket.create_connection(('127.0.0.1', 61080)); \
             c.send(b'CONNECT api.test:7 HTTP/1.1\\r\\n\\r\\n'); assert b'200' in c.recv(99); print('ready'); c.recv(1)\""
        );
        let open = team.command("team", &tunnel).start();
        team.host("grant team --deny-host api.test").succeeds();
        open.finish().fails_with("reset");
        assert_reached(&team, ["403200", "403200", "403403"]);
        team.host("grant team --allow-host api.test").succeeds();
        team.host("grant heir --deny-host other.test").succeeds();
        assert_reached(&team, ["200200", "200403", "200403"]);

        for (run, range) in [("heir", "192.0.2.0/25"), ("team", "192.0.2.0/24")] {
            let open = team.command(run, &tunnel).start();
            team.host(&format!("grant {run} --deny-host {range}")).succeeds();
            open.finish().fails_with("reset");
        }

        team.host("grant team --allow-host b.api.test").is_refused(&["deny list", "--deny-host"]);
        let _open = net.shell("--name open");
        team.host("grant open --deny-host api.test").is_refused(&["--net proxy"]);
    });
}

#[test]
fn asking_for_a_host_that_the_proxy_has_filed_counts_towards_the_limit() {
    each_caller_online(|_, net| {
        let team = team(net, "--allow-host api.test");
        team.sh("team", &format!("{}; {}", get("a.test"), get("b.test"))).prints("403403");
        team.request("b.test:80");
        team.sh("team", "for n in $(seq 31); do sandbox-run ask --grant /srv/$n; done").exits(2).is_quiet();
        team.ask("team", "--allow-host a.test:80");
        team.sh("team", "sandbox-run ask --allow-host b.test:80").is_refused(&["32 requests"]);
    });
}

#[test]
fn a_granted_host_stops_at_a_subagent_with_a_list_of_its_own() {
    each_caller_online(|_, net| {
        let team = team(net, "--allow-host api.test");
        team.hire("team", "listed", "-p base --allow-host api.test");
        team.hire("listed", "heir", "");
        team.hire("listed", "dev", "");
        team.host("grant team --allow-host other.test").succeeds();
        team.ask("heir", "--allow-host other.test");
        team.host("grant dev --allow-host other.test").succeeds();
        team.sh("dev", &get("other.test")).prints("200");
        team.sh("heir", &get("other.test")).prints("403");
    });
}

#[test]
fn a_parents_wildcard_gives_a_child_no_special_address() {
    each_caller_online(|s, net| {
        s.profile("local", "[network]\nmode = 'proxy'\nallow = ['127.0.0.1:8080']");
        let mut team = team(net, "--allow-host *");
        team.top.run("sandbox-run --allow-host 127.0.0.1:8080 -- true").is_refused(&["127.0.0.1:8080"]);
        team.hire("team", "sibling", "-p base -p local");
        team.hire("team", "dev", "");
        team.host("grant dev --allow-host 127.0.0.1:8080").succeeds();
        let fetch = format!("no_proxy= NO_PROXY= {}", get("127.0.0.1:8080"));
        team.sh("dev", &fetch).prints("200");
        team.sh("sibling", &fetch).prints("403");
    });
}
