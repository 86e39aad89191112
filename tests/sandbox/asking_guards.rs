//! A request is the agent's own text, and earns only what its answer says.

use crate::asking::{Team, id, json};
use crate::ceiling::under;
use crate::hosts::each_caller_on_own_host;
use crate::support::*;

#[test]
fn nobody_answers_a_request_of_their_own_or_of_a_sibling() {
    each_caller(|s| {
        s.write("lib/file", "text");
        s.mkdir("app");
        let team = Team::new(s, "");
        team.hire("team", "dev", "--fence app");
        team.hire("team", "sibling", "");
        team.hire("dev", "helper", "");
        let (own, tops) = (team.ask("dev", "--grant ../lib"), team.ask("team", "--grant ~/data"));
        for verb in ["approve", "refuse"] {
            team.sh("dev", &format!("sandbox-run {verb} {own}")).is_refused(&["its own request"]);
            team.sh("team", &format!("sandbox-run {verb} {tops}")).is_refused(&["its own request"]);
            for other in ["sibling", "helper"] {
                team.sh(other, &format!("sandbox-run {verb} {own}")).is_refused(&["no request"]);
            }
        }
        for run in ["dev", "sibling", "helper"] {
            team.sh(run, "sandbox-run requests --json").prints("[]");
        }
        // Nor by way of a sub-agent that asks for it.
        let helpers = team.ask("helper", "--grant ../lib");
        team.sh("dev", &format!("sandbox-run approve {helpers}")).is_refused(&["does not hold"]);
        team.sh("dev", "cat ../lib/file").fails_with(ENOENT);
        team.sh("team", &format!("sandbox-run approve {own}")).succeeds();
        team.sh("dev", "cat ../lib/file").prints("text");
    });
}

#[test]
fn a_requests_text_stays_text_on_its_own_line() {
    each_caller(|s| {
        let team = Team::new(s, "--events ~/log");
        let text = r"\033[2J\r\n00000000      other  read  /harmless\342\200\256\302\233";
        let id = team.ask(
            "team",
            &format!(r#"--grant "/srv/$(printf '{text}')" --why "$(printf '{text}%9000s' . | tr ' ' x)""#),
        );
        let list = team.host("requests");
        assert_eq!(list.stdout.lines().count(), 2);
        assert!(list.stdout.lines().nth(1).unwrap().starts_with(&format!("{id}  team  write")));
        assert!(list.stdout.len() < 1000);
        let (listed, refused) = (team.host("requests --json"), team.host(&format!("refuse {id}")));
        team.top.top.finish().succeeds();
        for shown in [list.stdout, listed.stdout, refused.stderr, s.read("~/log")] {
            assert!(
                shown.contains("harmless") && shown.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
                "{shown:?}"
            );
        }
    });
}

#[test]
fn the_real_path_is_shown_and_a_link_that_comes_later_earns_nothing() {
    each_caller(|s| {
        s.write("~/private/file", "private");
        s.write("~/store/data/file", "data");
        s.host("ln -s store/data ~/shortcut; mkdir -p ~/shared/box/inner ~/private/inner");
        let mut team = Team::new(s, "--grant-ro ~/shared");
        team.top
            .run("ln -s ~/shortcut harmless; sandbox-run ask --grant-ro harmless")
            .exits(2)
            .never_shows("store");
        let request = team.request(&s.path("~/store/data"));
        assert_eq!(request["asked"], s.path("~/shortcut"));
        s.host("ln -sfn private ~/shortcut");
        team.host(&format!("approve {}", id(&request))).succeeds();
        team.top.run("cat ~/store/data/file").prints("data");

        // Another run that can write there swaps the directory, or one above it.
        let ids = ["box", "box/inner"].map(|path| team.ask("team", &format!("--grant ~/shared/{path}")));
        s.sh("--grant ~/shared", "cd ~/shared; mv box old; ln -s ~/private box").run().succeeds();
        for id in &ids {
            team.host(&format!("approve {id}")).is_refused(&["a link has taken"]);
        }
        team.top.run("cat ~/private/file ~/shared/box/file").fails_with(ENOENT).never_shows("privateprivate");
        s.host("cd ~/shared; rm box; mv old box");
        team.host(&format!("approve {}", ids[0])).succeeds();
        team.top.run("touch ~/shared/box/made").succeeds();
    });
}

#[test]
fn a_key_store_is_granted_only_by_name() {
    each_caller(|s| {
        s.write("~/.ssh/key", "secret");
        s.write("~/.config/gh/hosts.yml", "secret");
        s.write("~/.config/tool/settings", "plain");
        let mut team = Team::new(s, "");
        team.hire("team", "dev", "");
        team.ask("dev", "--grant-ro ~/.config");
        team.approve(&s.path("~/.config"));
        team.sh("dev", "cat ~/.config/tool/settings ~/.config/gh/hosts.yml")
            .shows("plain")
            .never_shows("secret")
            .is_denied();

        s.write("~/.local/share/opencode/auth.json", "secret");
        s.write("~/.local/share/opencode/log", "plain");
        let login = team.ask("dev", "--grant ~/.local/share/opencode");
        team.host(&format!("approve {login}")).is_refused(&["its login", "name it"]);
        team.ask("dev", "--grant-ro ~/.local/share");
        team.approve(&s.path("~/.local/share"));
        team.sh("dev", "cd ~/.local/share/opencode; cat log auth.json").shows("plain").is_denied();

        team.host("grant team ~/.config --ro").succeeds();
        for (store, file) in [("~/.ssh", "key"), ("~/.config/gh", "hosts.yml")] {
            team.sh("dev", &format!("ln -sfn {store} docs")).succeeds();
            let id = team.ask("dev", "--grant-ro docs");
            assert_eq!(team.request(&s.path(store))["must_be_named"], true);
            team.host("requests").shows("(a key store)");
            team.host(&format!("approve {id}")).is_refused(&["a key store", "name it"]);
            team.host(&format!("approve {id} docs")).is_refused(&[&s.path(store)]);
            let read = format!("cat {store}/{file}");
            team.sh("dev", &read).exits(1).never_shows("secret");
            team.host(&format!("approve {id} {store}")).succeeds();
            team.sh("dev", &read).prints("secret");
            for later in ["", "-p dev"] {
                team.top.run(&format!("sandbox-run {later} -- {read}")).exits(1).never_shows("secret");
            }
        }
    });
}

#[test]
fn what_the_run_hides_or_protects_stays_so() {
    each_caller(|s| {
        s.write("~/data/.env", "secret");
        s.write("~/data/rules", "text");
        let mut team = Team::new(s, "--hide ~/data/*.env --hide ~/data/.env --protect ~/data/rules");
        for (path, why) in
            [("~/data/.env", "hides"), ("~/data/rules", "protects"), ("~/.local/state/sandbox-run", "hides")]
        {
            let id = team.ask("team", &format!("--grant {path}"));
            team.host(&format!("approve {id}")).is_refused(&[why]);
        }
        let id = team.ask("team", "--grant-ro /proc/sys");
        team.host(&format!("approve {id} /proc/sys")).is_refused(&["its own /proc"]);
        team.ask("team", "--grant ~/data");
        team.approve(&s.path("~/data"));
        team.top.run("touch ~/data/new; cat ~/data/.env").is_denied();
        team.top.run("echo > ~/data/rules").fails_with(EROFS);
        team.top.run("sandbox-run ask --grant ~/data/rules").exits(1).shows("protects");
        assert!(s.exists("~/data/new"));
    });
}

#[test]
fn repeats_are_merged_and_the_list_has_a_limit() {
    each_caller(|s| {
        let team = Team::new(s, "");
        let ids = ["--why first", "--why second", ""]
            .map(|why| team.ask("team", &format!("--grant /srv/1/../1/ {why}")));
        let request = team.request("/srv/1");
        assert!(
            ids.iter().all(|id| request["id"] == **id) && request["count"] == 3 && request["why"] == "first"
        );
        team.sh("team", "for n in $(seq 2 32); do sandbox-run ask --grant /srv/$n; done").exits(2).is_quiet();
        team.sh("team", "sandbox-run ask --grant /srv/33").is_refused(&["32 requests"]);
        assert_eq!(team.requests().len(), 32);
        team.hire("team", "dev", "");
        team.ask("dev", "--grant /srv/33");
        assert_eq!(json(team.host(&format!("refuse {} --json", ids[0])).succeeds())["state"], "refused");
        team.ask("team", "--grant /srv/33");
    });
}

#[test]
fn the_ceiling_bounds_every_answer() {
    each_caller_on_own_host(|s| {
        for directory in ["~/projects/lib", "~/docs", "~/data"] {
            s.mkdir(directory);
        }
        let ceiling = "extends = ['ci']\npaths = { write = ['~/projects'], read = ['~/docs'] }\n\
            network = { mode = 'proxy', allow = ['*.test'], deny = ['bad.test'] }";
        let script = r#"set +e; $RUNNER start -q --name box -p base --net proxy > /dev/null
            try() {
                id=$($RUNNER exec box -- sandbox-run ask --json $1 $2 | sed -n 's/.*"id": "\(.*\)".*/\1/p')
                $RUNNER -q approve $id $3 2> ~/said; echo $? $(grep -c ceiling ~/said)
            }
            try --grant ~/data; try --grant ~/docs; try --allow-host example.org; try --allow-host bad.test
            $RUNNER grant box --allow-host '*'; echo $?
            try --grant ~/docs --ro; try --grant ~/projects/lib; try --allow-host a.test
            $RUNNER stop box"#;
        under(s, ceiling, script)
            .prints("125 1\n125 1\n125 1\n125 1\n125\n0 0\n0 0\n0 0")
            .says("the ceiling does not allow it");
        under(s, ceiling, "$RUNNER --approver /bin/true -- echo started")
            .is_refused(&["ceiling", "approver"]);
        let naming = format!("approver = '/bin/true'\n{ceiling}");
        under(s, &naming, "$RUNNER --approver /bin/true -- echo started").prints("started");
    });
}

#[test]
fn a_tree_has_a_limit_on_its_requests() {
    each_caller(|s| {
        let team = Team::new(s, "");
        for name in (1..=8).map(|number| format!("dev{number}")) {
            team.hire("team", &name, "");
            team.sh(&name, "for n in $(seq 32); do sandbox-run ask --grant /srv/$n; done")
                .exits(2)
                .is_quiet();
        }
        let requests = team.requests();
        assert_eq!(requests.len(), 256);
        team.sh("team", "sandbox-run ask --grant /srv/1").is_refused(&["256 requests", "its sub-agents"]);
        team.host(&format!("refuse {}", id(&requests[0]))).succeeds();
        team.ask("team", "--grant /srv/1");
    });
}

#[test]
fn a_sandbox_has_a_limit_on_the_processes_that_wait_for_an_answer() {
    each_caller(|s| {
        let team = Team::new(s, "");
        team.hire("team", "dev", "");
        let script = "echo ready; for n in $(seq 64); do sandbox-run ask --grant /srv --wait 5m & done; wait";
        let waiting = team.command("team", script).start();
        assert!(eventually(|| team.request("/srv")["count"] == 64));
        let wait = "sandbox-run ask --grant /srv --wait 10ms";
        team.sh("team", wait).is_refused(&["64 processes"]);
        team.sh("dev", wait).exits(2);
        team.host(&format!("refuse {}", id(&team.request("/srv")))).succeeds();
        assert_eq!(waiting.finish().succeeds().stdout.matches("refused").count(), 64);
        team.sh("team", wait).exits(2);
    });
}

#[test]
fn a_caller_has_a_limit_on_the_changes_that_are_under_way() {
    each_caller(|s| {
        let mut team = Team::new(s, "--allow-host *.test");
        let runner = json(team.top.run("sandbox-run start --json --name dev").succeeds())["pid"].clone();
        // A change waits for the sub-agent's runner, which goes on once one has been refused.
        let script = format!(
            "kill -STOP {runner}; for n in $(seq 17); do \
             (sandbox-run -q grant dev --deny-host $n.test && echo done || kill -CONT {runner}) & done; wait"
        );
        team.top.run(&script).prints(&"done\n".repeat(16)).says("16 changes are under way");
        team.top.run("sandbox-run grant dev --deny-host 18.test").succeeds();
    });
}

#[test]
fn what_a_parent_only_reads_in_a_live_grant_stays_so_when_the_host_replaces_it() {
    each_caller(|s| {
        s.write("~/data/rules", "text");
        s.profile("reader", "extends = ['base']\nhome.read = ['data/rules']");
        let team = Team::new(s, "-p reader");
        team.hire("team", "heir", "-p base");
        team.hire("team", "dev", "-p base --inherit-grants none");
        team.host("grant team ~/data").succeeds();
        team.sh("team", &format!("sandbox-run approve {}", team.ask("dev", "--grant ~/data"))).succeeds();
        s.host("echo new > ~/data/new; mv ~/data/new ~/data/rules");
        for run in ["team", "heir", "dev"] {
            assert!(eventually(|| team.sh(run, "touch ~/data/rules").stderr.contains(EROFS)), "{run}");
            team.sh(run, "touch ~/data/other && cat ~/data/rules").prints("new");
            team.ask(run, "--grant ~/data/rules");
        }
    });
}

#[test]
fn a_read_only_grant_inside_an_approved_path_is_read_only_to_later_siblings() {
    each_caller(|s| {
        s.write("~/data/part/file", "text");
        let team = Team::new(s, "");
        team.hire("team", "dev", "");
        team.ask("dev", "--grant ~/data");
        team.approve(&s.path("~/data"));
        team.host("grant team ~/data/part --ro").succeeds();
        let script = "cat ~/data/part/file; touch ~/data/part/file";
        team.sh("dev", script).prints("text");
        team.sh("team", &format!("sandbox-run -- sh -c '{script}'")).shows("text").fails_with(EROFS);
    });
}
