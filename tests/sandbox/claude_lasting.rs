//! A sub-agent's lasting sandbox: its processes, its private files, its directories and its end.

use serde_json::{Value, json};

use crate::claude_events::{Agent, RECORDS, each_session, reply};
use crate::claude_settings::USER;
use crate::rescue::kept_runs;
use crate::support::*;

const SERVE: &str = "sleep 1000 > /dev/null & echo $! > /tmp/.pid";
const IS_SERVING: &str = "grep -q 1000 /proc/$(cat /tmp/.pid)/cmdline";

fn running(s: &Scratch) -> usize {
    s.json("ps --json").as_array().unwrap().len()
}

/// The path that a file tool is to use in place of `path`, if the hook lets it run.
fn reached(agent: &Agent, tool: &str, path: &str) -> Option<String> {
    let reply = reply(&agent.call(tool, json!({"file_path": path})));
    let used = reply["updatedInput"]["file_path"].as_str().unwrap_or(path);
    (reply["permissionDecision"] != "deny").then(|| used.to_owned())
}

#[test]
fn a_background_process_lives_until_its_agent_stops_and_the_log_names_the_agent() {
    each_session(|s| {
        let agent = Agent { flags: "-- --events ~/events --timeout 3s", ..Agent::new(s, "coder") };
        agent.bash(SERVE).succeeds().is_quiet();
        agent.bash("sleep 60").exits(124).says("timed out");
        agent.bash(IS_SERVING).succeeds();
        assert_eq!(running(s), 1);
        agent.stop("Done.").succeeds();
        assert_eq!(running(s), 0);
        let events: Vec<Value> =
            s.read("~/events").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(events.iter().all(|event| event["run"] == "claude-coder-a40305d101ca79317"), "{events:?}");
        assert_eq!(events.iter().filter(|event| event["event"] == "exec").count(), 3);
    });
}

#[test]
fn a_command_that_is_still_running_keeps_a_stopped_agents_sandbox_up() {
    each_session(|s| {
        let agent = Agent::new(s, "coder");
        let task =
            agent.prepare("echo ready; until test -e go; do sleep 0.05; done; echo late > /tmp/late").start();
        agent.stop("Waiting.").succeeds();
        s.write("go", "");
        task.finish().succeeds();
        let mut news = String::new();
        assert!(eventually(|| {
            news += &Agent::main(s).call("Read", json!({})).stdout;
            news.contains("/tmp/late")
        }));
        assert_eq!((running(s), kept_runs(s).len()), (0, 1));
    });
}

#[test]
fn an_agent_that_stops_to_wait_for_its_child_keeps_its_files() {
    each_session(|s| {
        let parent = Agent::new(s, "coder").record(None, &[]);
        Agent { id: "child", ..parent }.record(Some(parent.id), &[]);
        parent.bash("echo one > /tmp/draft").succeeds();
        let tasks = json!([{"id": "child", "type": "subagent", "status": "running"}]);
        parent.send("SubagentStop", json!({"background_tasks": tasks})).succeeds();
        assert_eq!(running(s), 0);
        parent.bash("cat /tmp/draft").prints("one");
    });
}

#[test]
fn the_death_of_claude_code_ends_the_sandboxes_and_loses_no_work() {
    each_session(|s| {
        let claude = s.bare_sh("echo ready; read _").start();
        let agent = Agent { pid: Some(claude.pid().as_raw().cast_unsigned()), ..Agent::new(s, "coder") };
        agent.bash(&format!("{SERVE}; echo one > /tmp/draft")).succeeds();
        let _ = claude.kill();
        s.runner("wait claude-coder-a40305d101ca79317").run().succeeds();
        // The next Claude Code, which here does not give its process id.
        let next = Agent { id: "next", pid: None, ..agent };
        next.bash("true").succeeds();
        s.runner(&format!("diff {}", kept_runs(s)[0])).run().shows("+one");
        Agent { id: "", ..next }.send("SessionEnd", json!({})).succeeds();
        assert_eq!((running(s), s.host("ls ~/.local/state/sandbox-run/claude")), (0, String::new()));
    });
}

#[test]
fn file_tools_and_bash_share_the_private_files_and_each_write_is_told() {
    each_session(|s| {
        s.write("~/.ssh/key", "secret");
        let agent = Agent::new(s, "reviewer");
        let written = agent.call("Write", json!({"file_path": "/tmp/by-tool"}));
        let kept = reply(written.shows("private"))["updatedInput"]["file_path"].as_str().unwrap().to_owned();
        s.write(&kept, "one");
        agent.bash("cat /tmp/by-tool").prints("one").is_quiet();
        assert_eq!(reached(&agent, "Edit", &kept), Some(kept.clone()));
        assert_eq!(reached(&Agent { id: "other", ..agent }, "Read", &kept), None);

        agent.bash("mkdir -p /tmp/new/src ../beside; echo two > ~/note").succeeds().warns_about("/tmp/new");
        assert_eq!(s.read(&reached(&agent, "Read", "~/note").unwrap()), "two\n");
        agent.bash("echo three > /tmp/new/src/a").succeeds().is_quiet();
        agent.bash("touch ../next").succeeds().warns_about(&s.path("~/projects/next"));
        agent.bash("touch /var/tmp/lost").succeeds().warns_about("/var/tmp/lost");

        agent.bash("ln -s ~/.ssh/key /tmp/key; ln -s ~/note /tmp/note").succeeds();
        agent.bash("ln -s $PWD /tmp/app; ln -s loop /tmp/loop").succeeds();
        assert_eq!(s.read(&reached(&agent, "Read", "/tmp/note").unwrap()), "two\n");
        assert_eq!(reached(&agent, "Read", "/tmp/app/a"), Some(s.path("a")));
        // A link that takes a file's place after the check leads neither the tool nor its text anywhere.
        let copy = reached(&agent, "Write", "/tmp/new/src/a").unwrap();
        s.write(&copy, "by tool");
        let private = format!("~/.local/state/sandbox-run/sessions/claude-reviewer-{}/tmp", agent.id);
        s.host(&format!("ln -sf ~/.ssh/key {private}/new/src/a"));
        agent.bash("cat /tmp/new/src/a").prints("by tool");
        assert_eq!(s.read("~/.ssh/key"), "secret");
        s.write(&reached(&agent, "Write", "/tmp/last/a").unwrap(), "at the end");
        for (tool, path) in [
            ("Read", format!("{private}/app/a").as_str()),
            ("Read", "/tmp/key"),
            ("Write", "/tmp/key"),
            ("Read", &kept.replace("by-tool", "key")),
            ("Write", "/tmp/app/a"),
            ("Read", "/tmp/loop"),
        ] {
            assert_eq!(reached(&agent, tool, path), None, "{tool} {path}");
        }
        agent.stop("Done.").succeeds();
        s.runner(&format!("diff {}", kept_runs(s)[0])).run().shows("+at the end");
    });
}

#[test]
fn an_agent_reaches_its_own_long_output_and_nobody_elses() {
    each_session(|s| {
        let agent = Agent::new(s, "reviewer").record(None, &[]);
        let [own, others] = ["b1", "b2"].map(|id| s.path(&format!("~/tmp/claude-1/tasks/{id}.output")));
        let [own_result, others_result] =
            ["b1", "b2"].map(|id| s.path(&format!("{RECORDS}/tool-results/{id}.txt")));
        [&own, &others, &own_result, &others_result].iter().for_each(|file| s.write(file, "first\n"));
        let output = || std::fs::File::options().append(true).open(&own).unwrap();
        agent.prepare("echo second").stdout(output()).run().succeeds();

        for (file, is_own) in [(&own, true), (&own_result, true), (&others, false), (&others_result, false)] {
            assert_eq!(reached(&agent, "Read", file).is_some(), is_own, "{file}");
            assert_eq!(agent.bash(&format!("grep first {file}")).status.success(), is_own, "{file}");
        }
        let follower =
            agent.prepare(&format!("echo ready; until grep third {own}; do sleep 0.05; done")).start();
        std::io::Write::write_all(&mut output(), b"third\n").unwrap();
        follower.finish().shows("third").is_quiet();
        agent.stop("Done.").succeeds();
        assert!(kept_runs(s).is_empty());
    });
}

#[test]
fn added_directories_reach_running_and_later_agents_with_their_guards() {
    each_session(|s| {
        s.host("mkdir -p ~/first ~/second/.claude ~/third && echo secret > ~/second/.env");
        s.write(USER, json!({"permissions": {"deny": ["Read(.env)"]}}).to_string());
        let flags = "--agent reviewer=review -- --claude-settings";
        let coder = Agent { flags, ..Agent::new(s, "coder") }.record(None, &["~/first"]);
        let reviewer = Agent { id: "r", kind: "reviewer", ..coder }.record(None, &["~/first"]);
        coder.bash(&format!("{SERVE}; touch ~/first/a ~/second/a")).fails_with(ENOENT);
        reviewer.bash("touch ~/first/a").fails_with(EROFS);
        assert_eq!(reached(&coder, "Write", "~/second/a"), None);

        let add = |path| Agent::main(s).send("DirectoryAdded", json!({"directory": s.path(path)}));
        add("~/second").prints("");
        add("~").succeeds().shows("your home directory");
        coder.bash(&format!("{IS_SERVING} && touch ~/second/a")).succeeds();
        coder.bash("cat ~/second/.env").fails_with(EACCES);
        coder.bash("touch ~/second/.claude/a").fails_with(EROFS);
        assert!(
            reached(&coder, "Write", "~/second/b").is_some()
                && reached(&reviewer, "Write", "~/second/b").is_none()
        );
        reviewer.bash("ls ~/second/a && touch ~/second/a").fails_with(EROFS);

        let settings = json!({"permissions": {"deny": ["Read(.env)"], "additionalDirectories": ["~/third"]}});
        s.write(USER, settings.to_string());
        coder.bash(&format!("{IS_SERVING} && touch ~/third/a")).succeeds();
        s.host("ls ~/first/a ~/second/a ~/third/a");

        let configuring = Agent { id: "configuring", ..coder }.record(None, &["~/.claude"]);
        configuring.bash("ls ~/.claude/projects && mkdir ~/.claude/hooks").fails_with(EROFS);

        // The user has removed the second since.
        let later = Agent { id: "later", ..coder }.record(None, &["~/first"]);
        later.bash("ls ~/first/a ~/second/a").fails_with(ENOENT).shows("first");
    });
}

#[test]
fn a_narrower_policy_restarts_the_sandbox_and_keeps_its_files() {
    each_session(|s| {
        s.write("key", "secret");
        let agent = Agent { flags: "-- --claude-settings", ..Agent::new(s, "coder") };
        agent.bash(&format!("{SERVE}; cp key /tmp/copy")).succeeds();
        s.write(".claude/settings.local.json", json!({"permissions": {"allow": ["Bash(ls)"]}}).to_string());
        agent.bash(IS_SERVING).succeeds().is_quiet();
        s.write(USER, json!({"permissions": {"deny": ["Read(key)"]}}).to_string());
        agent.bash("cat /tmp/copy key").fails_with(EACCES).shows("secret").warns_about("restarts");
    });
}

#[test]
fn an_added_directory_whose_guards_take_access_away_restarts_the_sandbox() {
    each_session(|s| {
        s.repository("lib");
        let agent = Agent { flags: "-- --claude-settings", ..Agent::new(s, "coder") };
        agent.bash("touch lib/.git/hooks/before.sample").succeeds();
        Agent::main(s).send("DirectoryAdded", json!({"directory": s.path("lib")})).prints("");
        agent.bash("touch lib/.git/hooks/after.sample").warns_about("restarts");
        assert!(!s.exists("lib/.git/hooks/after.sample"));
    });
}

#[test]
fn with_cow_the_commands_share_one_overlay_and_read_refuses_a_stale_file() {
    each_session(|s| {
        s.write("changed", "old");
        s.write("same", "old");
        let agent = Agent { flags: "-- --cow", ..Agent::new(s, "coder") };
        agent.bash("echo new > changed").succeeds();
        agent.bash("cat changed").prints("new");
        assert!(reached(&agent, "Read", "changed").is_none() && reached(&agent, "Read", "same").is_some());
        agent.stop("Done.").succeeds().says("sandbox-run apply");
        assert_eq!(s.read("changed"), "old");
    });
}

#[test]
fn in_a_sandbox_a_failed_add_dir_names_the_grant_and_the_hooks_files_are_no_work() {
    each_caller(|s| {
        s.needs("perl");
        let (main, agent) = (Agent::main(s), Agent::new(s, "coder"));
        let history = s.path("~/.claude/history.jsonl");
        let entry = json!({"display": "/add-dir ~/next", "sessionId": crate::claude_events::SESSION});
        s.write(&history, format!("{entry}\n"));
        s.mkdir("~/next");
        s.write("started", main.event("SessionStart", json!({})));
        s.write("changed", main.event("FileChanged", json!({"file_path": history})));
        s.write(
            "call",
            agent.event(
                "PreToolUse",
                json!({"tool_name": "Bash", "tool_input": {"command": "touch ~/next/a"}}),
            ),
        );
        let grant = format!("sandbox-run grant work {}", s.path("~/next"));
        main.send("SessionStart", json!({})).prints("");

        let mut shell = s.shell("--name work --home-ro .claude");
        let touch = r#"sh -c "$(sandbox-run hook claude < call | perl -ne 'print /"command":"(.*?)"/')""#;
        shell.run("sandbox-run hook claude < started").shows("sandbox-run grant work DIR").shows(&history);
        shell.run("sandbox-run hook claude < changed").shows(&grant);
        shell.run(touch).fails_with(ENOENT);
        s.pasted(&grant).run().succeeds();
        shell.run("sandbox-run hook claude < changed").prints("");
        shell.run(touch).succeeds().is_quiet();
        shell.top.finish().succeeds();
        assert!(s.exists("~/next/a") && kept_runs(s).is_empty());
    });
}
