//! What serves whoever answers: `--approver`, `requests --follow` and `approve --save`.

use serde_json::Value;

use crate::asking::Team;
use crate::support::*;

/// Approves what is below `~/open`, and refuses the rest.
const RULE: &str = r#"#!/bin/sh
request=$(cat); id=${request#*'"id":"'}; id=${id%%'"'*}
case $request in
*'"target":"'$HOME/open/*) exec ${RUNNER:-sandbox-run} approve $id;;
*) exec ${RUNNER:-sandbox-run} refuse $id --why 'not by the rule';;
esac
"#;

fn program(s: &Scratch, path: &str, text: &str) {
    s.write(path, text);
    s.host(&format!("chmod +x {path}"));
}

#[test]
fn an_approver_can_be_a_rule_and_the_command_cannot_change_it() {
    each_caller(|s| {
        s.write("~/open/a/file", "text");
        program(s, "rule", RULE);
        let script = "sandbox-run ask --grant-ro ~/open/a --wait 2m && cat ~/open/a/file; sandbox-run ask --grant ~/x --wait 2m";
        s.sh("--approver ./rule", script).run().exits(1).shows("text").shows("refused: not by the rule");
        s.sh("--approver ./rule", "echo >> rule").run().fails_with(EROFS);
        s.host("ln -s rule link");
        s.launch("--approver ./link").is_refused(&["which a sandbox can write"]);
        s.launch("--approver ./missing").is_refused(&["not an executable file"]);

        // A sub-agent's runs in the parent, and answers from what that holds.
        let fenced = format!("sandbox-run --inherit-grants none --approver ./rule -- sh -c '{script}'");
        s.sh("--grant-ro ~/open", &fenced).run().exits(1).shows("text").shows("not by the rule");

        s.profile("ruled", format!("extends = ['dev']\napprover = '{}'", s.path("rule")));
        assert_eq!(s.json("explain --json -p ruled")["approver"]["value"], s.path("rule"));
        s.runner("check -p ruled --within dev").run().exits(1).shows("approver");
    });
}

#[test]
fn an_approver_that_only_listens_grants_nothing_and_leaves_nothing() {
    each_caller(|s| {
        s.write("~/data/file", "text");
        program(
            s,
            "~/notify",
            "#!/bin/sh\ncat >> ~/heard; echo noise; sleep 600 & echo $! > ~/pid; true > /dev/tty && touch ~/tty; exit 0",
        );
        let mut terminal = s.terminal();
        terminal.enter(
            "$RUNNER --approver ~/notify -- sandbox-run ask --grant ~/data --why reason; echo status=$?",
        );
        terminal.expect("status=2");
        let heard: Value = serde_json::from_str(&s.read("~/heard")).unwrap();
        assert!(heard["target"] == s.path("~/data") && heard["why"] == "reason");
        assert!(!s.exists("~/tty"));
        let left = nix::unistd::Pid::from_raw(s.read("~/pid").trim().parse().unwrap());
        assert!(eventually(|| !is_alive(left)));

        program(s, "~/broken", "#!/bin/sh\necho no display >&2; exit 3");
        s.sh("--approver ~/broken", "sandbox-run ask --grant ~/data")
            .run()
            .exits(2)
            .warns_about("no display");
    });
}

#[test]
fn following_shows_each_request_once_also_of_later_runs() {
    each_caller(|s| {
        let mut follower = s.bare_sh("echo ready; exec $RUNNER requests --follow --json").start();
        let team = Team::new(s, "");
        let ids = ["one", "one", "two"].map(|name| {
            let id = team.ask("team", &format!("--grant /srv/{name}"));
            follower.expect(&format!("/srv/{name}"));
            id
        });
        let lines = follower.kill().stdout;
        let shown: Vec<_> = lines
            .lines()
            .skip(1)
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].clone())
            .collect();
        assert_eq!(shown, ids[1..]);
    });
}

#[test]
fn save_adds_a_line_to_a_profile_and_keeps_its_comments() {
    each_caller(|s| {
        s.write("~/da${ta}/file", "text");
        let path = "~/.config/sandbox-run/profiles/work.toml";
        s.profile("work", "# Mine.\nextends = ['dev']\n\n[paths]\nread = [\n    '/usr', # tools\n]\n");
        s.profile("broken", "paths = 1");
        let team = Team::new(s, "--net proxy");
        team.hire("team", "dev", "");
        let id = team.ask("dev", "--grant ~/'da${ta}'");
        team.host(&format!("approve {id} --save broken")).is_refused(&["broken.toml"]);
        team.sh("team", &format!("sandbox-run approve {id} --save work"))
            .is_refused(&["cannot change your profiles"]);
        team.host(&format!("approve {id} --ro --save work")).succeeds();
        team.host(&format!("approve {} --save work", team.ask("dev", "--allow-host a.test"))).succeeds();
        assert_eq!(
            s.read(path),
            "# Mine.\nextends = ['dev']\n\n[paths]\nread = [\n    '/usr', # tools\n    \"~/da$${ta}\",\n]\n\n\
             [network]\nallow = [\"a.test\"]\n"
        );
        s.sh("-p work", "cat ~/da*/file").run().prints("text");

        team.host(&format!("approve {} --save ci", team.ask("dev", "--allow-host b.test")))
            .succeeds()
            .says("which is new");
        assert_eq!(
            s.read("~/.config/sandbox-run/profiles/ci.toml"),
            "extends = [\"ci\"]\n\n[network]\nallow = [\"b.test\"]\n"
        );
    });
}
