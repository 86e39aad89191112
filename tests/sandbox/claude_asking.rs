//! `hook claude`: a sub-agent is told how to ask, and an approval holds for its tools and for no other's.

use serde_json::{Value, json};

use crate::claude_events::{Agent, each_session, reply};
use crate::support::*;

/// The command between the first backticks, without its wait.
#[track_caller]
fn advice(refusal: Option<String>) -> String {
    refusal.expect("a refusal").split('`').nth(1).expect("a command").replace(" --wait 100s", "")
}

#[track_caller]
pub fn approve_the_request(s: &Scratch, words: &str) {
    let id = s.json("requests --json")[0]["id"].as_str().unwrap().to_owned();
    s.runner(&format!("approve {id} {words}")).run().succeeds();
}

fn file(s: &Scratch, path: &str) -> Value {
    json!({"file_path": s.path(path)})
}

#[test]
fn an_approved_path_holds_for_the_askers_file_tools_with_its_guards() {
    each_session(|s| {
        s.repository("~/lib");
        let asker = Agent::new(s, "coder");
        let sibling = Agent { id: "a8bb22f4e95cad43e", ..asker };
        asker
            .send("SubagentStart", json!({}))
            .shows("sandbox-run ask --grant PATH")
            .never_shows("--allow-host");
        sibling.bash("true").succeeds();
        asker.bash("sleep 600 > /dev/null 2>&1 & echo $! > /tmp/.pid").succeeds();
        let (readme, new) = (file(s, "~/lib/README"), file(s, "~/lib/new"));

        let asking = advice(asker.refusal("Write", new.clone()));
        assert!(asking.contains(&format!("--grant {} ", s.path("~/lib"))), "{asking}");
        asker.bash(&asking).exits(2);
        assert!(advice(asker.refusal("Read", readme.clone())).contains("--grant-ro"));
        approve_the_request(s, "--ro");
        let told = reply(&asker.call("Read", readme.clone()));
        assert_eq!(told["permissionDecision"], "allow");
        assert!(
            told["additionalContext"].as_str().unwrap().contains(&format!("only read: {}", s.path("~/lib")))
        );

        asker.bash(&asking).succeeds().shows("can read").is_quiet();
        asker.bash(&advice(asker.refusal("Write", new.clone()))).exits(2);
        approve_the_request(s, "");
        let decision = |mode| {
            let call = json!({"tool_name": "Write", "tool_input": new, "permission_mode": mode});
            reply(&asker.send("PreToolUse", call))["permissionDecision"].take()
        };
        assert_eq!(
            ["default", "plan", "acceptEdits"].map(decision),
            [Value::Null, Value::Null, "allow".into()]
        );
        assert!(!asker.refusal("Write", file(s, "~/lib/.git/hooks/pre-commit")).unwrap().contains("ask"));
        asker.bash("kill $(cat /tmp/.pid) && touch ~/lib/new").succeeds().is_quiet();
        assert!(s.exists("~/lib/new"));

        assert!(sibling.refusal("Read", readme.clone()).is_some());
        sibling.bash("cat ~/lib/README").fails_with(ENOENT);
        asker.stop("Done.").succeeds();
        assert!(asker.refusal("Read", readme).is_some());
        asker.bash("cat ~/lib/README").fails_with(ENOENT);
    });
}

#[test]
fn a_key_store_that_was_named_opens_and_the_others_stay_shut() {
    each_session(|s| {
        s.write("~/.ssh/key", "secret");
        s.write("~/.aws/credentials", "secret");
        let agent = Agent::new(s, "coder");
        agent.bash("sandbox-run ask --grant-ro ~/.ssh").exits(2);
        assert!(agent.refusal("Read", file(s, "~/.ssh/key")).is_some());
        approve_the_request(s, "~/.ssh");
        assert_eq!(agent.refusal("Read", file(s, "~/.ssh/key")), None);
        assert!(agent.refusal("Read", file(s, "~/.aws/credentials")).is_some());
    });
}

#[test]
fn a_directory_that_was_approved_gets_the_hooks_guards_once_it_is_added() {
    each_session(|s| {
        s.write("~/next/.env", "secret");
        s.write("~/.claude/settings.json", json!({"permissions": {"deny": ["Read(.env)"]}}).to_string());
        let agent = Agent { flags: "-- --claude-settings", ..Agent::new(s, "coder") };
        agent.bash("sandbox-run ask --grant ~/next").exits(2);
        approve_the_request(s, "");
        agent.bash("cat ~/next/.env").prints("secret");
        Agent::main(s).send("DirectoryAdded", json!({"directory": s.path("~/next")})).prints("");
        agent.bash("touch ~/next/new && cat ~/next/.env").fails_with(EACCES).warns_about("restarts");
        assert!(s.exists("~/next/new"));
    });
}

#[test]
fn web_fetch_follows_the_sandboxs_live_hosts() {
    each_session(|s| {
        let agent = Agent { flags: "-- --allow-host api.test", ..Agent::new(s, "coder") };
        let fetch = |agent: Agent| agent.refusal("WebFetch", json!({"url": "https://other.test/page"}));
        agent.send("SubagentStart", json!({})).shows("--allow-host HOST");
        agent.bash(&advice(fetch(agent))).exits(2);
        approve_the_request(s, "");
        assert_eq!(fetch(agent), None);
        assert!(fetch(Agent { id: "a8bb22f4e95cad43e", ..agent }).is_some());
        let name = s.json("ps --json")[0]["id"].as_str().unwrap().to_owned();
        s.runner(&format!("grant {name} --deny-host other.test")).run().succeeds();
        assert!(fetch(agent).is_some());
    });
}
