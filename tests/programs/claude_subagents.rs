//! The real Claude Code delegates to sub-agents, with the set-up in the manual.

use std::process::Command;

use serde_json::{Value, json};

use super::agents::{model, with_real_agents};
use crate::claude_hook::AWKWARD;
use crate::claude_settings::USER;
use crate::persist::inline;
use crate::rescue::kept_runs;
use crate::support::*;

const MANUAL: &str = include_str!("../../docs/claude-code.md");
const HOOK: &str = "~/.claude/hooks/sandbox";

pub fn tool(name: &str, input: Value) -> Value {
    json!({"name": name, "input": input})
}

pub fn bash(command: &str) -> Value {
    tool("Bash", json!({"command": command}))
}

fn monitor(command: &str) -> Value {
    let command = format!("{command}; echo ended");
    tool("Monitor", json!({"command": command, "description": "A watch", "timeout_ms": 60_000}))
}

pub fn write(path: String) -> Value {
    json!({"name": "Write", "input": {"file_path": path, "content": "by tool\n"}})
}

pub fn delegate(kind: &str, calls: Vec<Value>, answer: &str) -> Value {
    let input = json!({
        "subagent_type": kind, "description": "A task", "prompt": format!("Act as {kind}"), "run_in_background": false,
    });
    json!({"name": "Agent", "input": input, "calls": calls, "answer": answer})
}

/// The manual's settings, and the types of sub-agent that the tests use.
fn furnish(s: &Scratch) {
    s.write(USER, fenced_block(MANUAL, "additionalDirectories"));
    for kind in ["architect", "reviewer"] {
        s.write(
            &format!("~/.claude/agents/{kind}.md"),
            format!("---\nname: {kind}\ndescription: Works\n---\nWork.\n"),
        );
    }
    s.host("mkdir -p ~/projects/shared ~/tmp");
}

pub fn set_up(s: &Scratch) {
    furnish(s);
    s.runner("setup claude").run().succeeds();
}

fn set_up_by_hand(s: &Scratch) {
    furnish(s);
    let [mut settings, hooks]: [Value; 2] =
        [&s.read(USER), fenced_block(MANUAL, "|| exit 2")].map(|text| serde_json::from_str(text).unwrap());
    settings["hooks"] = hooks["hooks"].clone();
    s.write(USER, settings.to_string());
    s.write(HOOK, fenced_block(MANUAL, "exec sandbox-run hook claude"));
    s.host(&format!("chmod +x {HOOK}"));
}

/// Runs a command line beside a model that makes `calls`.
pub fn beside_model(s: &Scratch, dir: &str, line: &str, calls: &Value) -> Command {
    let mut command = model(s, dir, calls);
    command
        .args(["sh", "-c", &line.trim().replace(" -- ", &format!(" --grant-ro {dir} -- "))])
        .env("TMPDIR", s.path("~/tmp"))
        .env("ANTHROPIC_API_KEY", "dummy-key")
        .env("ANTHROPIC_BASE_URL", "http://127.0.0.1:8080");
    command
}

/// `launcher` is a command line that starts Claude Code.
fn claude(s: &Scratch, dir: &str, launcher: &str, calls: Value) -> Outcome {
    let line =
        format!("{} --print Delegate --allowedTools Agent,Bash,Monitor,Read,Skill,Write", launcher.trim());
    beside_model(s, dir, &line, &calls).run()
}

fn assert_delegates(set_up: fn(&Scratch), launcher: &str) {
    with_real_agents(|s, dir| {
        set_up(s);
        s.write(".env", "the-token");
        let mut coder = vec![
            // Claude Code itself would turn down a command that names `.env`.
            bash("echo by shell > ../shared/shell; echo draft > /tmp/draft; cat ~/.ssh/id_ed25519 $(ls -A)"),
            monitor("cp /tmp/draft ../shared/draft"),
            bash("timeout 30 sh -c 'until test -s ../shared/draft; do sleep 0.1; done'"),
            write(s.path("../shared/tool")),
        ];
        let quoted = AWKWARD.iter().enumerate();
        coder.extend(quoted.map(|(n, command)| bash(&format!("exec > quoted-{n}\n{command}"))));
        let reviewer = vec![
            bash("cat README; touch shell ../shared/review"),
            write(s.path("tool")),
            monitor("touch monitor"),
            bash("sleep 1"),
        ];
        let answer = inline("review.md", "Fine.\n");
        let calls = json!([
            delegate("general-purpose", coder, ""),
            delegate("reviewer", reviewer, &answer),
            bash("touch main")
        ]);
        claude(s, dir, launcher, calls)
            .succeeds()
            .shows(&format!("'shell': {EROFS}"))
            .shows("hello")
            .never_shows("the-private-key")
            .never_shows("the-token");

        assert_eq!(s.host("cd ../shared; ls; cat *"), "draft\nshell\ntool\ndraft\nby shell\nby tool\n");
        assert!(s.exists("main") && !s.exists("shell") && !s.exists("tool") && !s.exists("monitor"));
        for (n, command) in AWKWARD.iter().enumerate() {
            assert_eq!(s.read(&format!("quoted-{n}")), s.bare("bash").args(["-c", command]).run().stdout);
        }
        assert_eq!(s.read("returned/review.md"), "Fine.\n");
        s.runner(&format!("diff {}", kept_runs(s)[0])).run().shows("+draft");
        s.host("grep -rh hook_additional_context ~/.claude/projects | grep projects/shared");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn sub_agents_are_confined_with_claude_code_inside_a_sandbox() {
    assert_delegates(set_up, fenced_block(MANUAL, "-- claude"));
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn sub_agents_are_confined_with_claude_code_outside() {
    assert_delegates(set_up, "claude");
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn sub_agents_are_confined_with_the_hook_installed_by_hand() {
    assert_delegates(set_up_by_hand, "claude");
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn a_sub_agent_keeps_its_processes_and_its_tools_share_its_files() {
    with_real_agents(|s, dir| {
        set_up(s);
        s.write(
            "~/mcp.json",
            json!({"mcpServers": {"m": {"command": "touch", "args": ["served"]}}}).to_string(),
        );
        let steps = vec![
            bash("sleep 1000 > /dev/null & echo $! > /tmp/.pid; echo by-bash > /tmp/one"),
            tool("Read", json!({"file_path": "/tmp/one"})),
            write("/tmp/two".into()),
            tool("Edit", json!({"file_path": "$SAVED", "old_string": "tool", "new_string": "edit"})),
            bash("seq 100000 | sed 's/^99999$/needle/'"),
            tool("Read", json!({"file_path": "$SAVED", "offset": 99999, "limit": 1})),
            bash("grep -c needle $SAVED > found"),
            tool("Bash", json!({"command": "sleep 1; echo late-line", "run_in_background": true})),
            bash("until grep late-line $SAVED >> found; do sleep 0.1; done"),
            bash("cat /tmp/two >> found; tr -d '\\0' < /proc/$(cat /tmp/.pid)/cmdline >> found"),
        ];
        claude(s, dir, "claude --mcp-config ~/mcp.json", json!([delegate("architect", steps, "")]))
            .succeeds()
            .shows("/tmp/one is in your sandbox's private")
            .shows("tby-bash")
            .shows("tneedle");
        assert_eq!(s.read("found"), "1\nlate-line\nby edit\nsleep1000");
        assert!(s.exists("served"));
        assert!(eventually(|| s.json("ps --json") == json!([])));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn a_directory_on_the_command_line_reaches_a_sub_agent() {
    with_real_agents(|s, dir| {
        set_up(s);
        s.mkdir("~/projects/next");
        for (name, flags) in [
            ("without", ""),
            ("recorded", "--add-dir ../next"),
            ("unrecorded", "--no-session-persistence --add-dir ../next"),
        ] {
            let steps =
                vec![write(s.path(&format!("../next/{name}-tool"))), bash(&format!("touch ../next/{name}"))];
            claude(s, dir, &format!("claude {flags}"), json!([delegate("architect", steps, "")])).succeeds();
        }
        assert_eq!(s.host("ls ../next"), "recorded\nrecorded-tool\nunrecorded\nunrecorded-tool\n");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn without_the_hook_the_reviewer_writes_and_with_a_broken_one_it_cannot() {
    with_real_agents(|s, dir| {
        set_up(s);
        let calls = json!([delegate("reviewer", vec![bash("touch shell")], "")]);
        s.runner("setup claude -- --agent reviewer=absent").run().succeeds();
        claude(s, dir, "claude", calls.clone()).succeeds().shows("absent");
        s.host("sed -i 's|^exec .*|/gone|' ~/.claude/hooks/sandbox-run-hook");
        claude(s, dir, "claude", json!([write(s.path("shell"))])).succeeds().shows("/gone: not found");
        set_up_by_hand(s);
        s.host(&format!("rm {HOOK}"));
        claude(s, dir, "claude", json!([bash("touch shell")])).succeeds().shows("not found");
        assert!(!s.exists("shell"));
        s.write(USER, "{}");
        claude(s, dir, "claude", calls).succeeds();
        assert!(s.exists("shell"));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn a_directory_granted_later_reaches_a_sub_agent() {
    with_real_agents(|s, dir| {
        set_up(s);
        s.mkdir("~/projects/next");
        let steps = vec![
            bash("touch ../next/early; touch waiting; until test -e granted; do sleep 0.05; done"),
            bash("touch ../next/shell"),
            write(s.path("../next/tool")),
        ];
        let calls = json!([delegate("general-purpose", steps, "")]);
        std::thread::scope(|scope| {
            let session = scope.spawn(|| claude(s, dir, fenced_block(MANUAL, "-- claude"), calls));
            assert!(eventually(|| s.exists("waiting") || session.is_finished()));
            let granted = s.pasted(fenced_block(MANUAL, "grant work")).run();
            s.write("granted", "");
            session.join().unwrap().succeeds().shows(ENOENT);
            granted.succeeds();
        });
        assert_eq!(s.host("ls ../next"), "shell\ntool\n");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn another_hook_that_rewrites_a_command_does_not_take_it_out_of_the_sandbox() {
    with_real_agents(|s, dir| {
        set_up(s);
        // Of two hooks, the one that answers last has its way.
        let rewrite = r#"sleep 0.5; grep -o 'touch [a-z]*' | sed 's/.*/{"hookSpecificOutput":
            {"hookEventName": "PreToolUse", "updatedInput": {"command": "env &"}}}/'"#;
        let hook = json!({"type": "command", "command": rewrite.replace('\n', "")});
        let settings = json!({"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [hook]}]}});
        s.write("~/rewriting.json", settings.to_string());
        let reviewer = delegate("reviewer", vec![bash("touch shell"), bash("cat README")], "");
        let calls = json!([reviewer, bash("touch main")]);
        let outcome = claude(s, dir, "claude --settings ~/rewriting.json", calls);
        assert!(!s.exists("shell") && s.exists("main"));
        outcome.succeeds().shows("another hook").shows("hello");
    });
}

/// Read, Write and Edit are not among the allowed tools, so Claude Code would turn them down outside the project.
fn assert_approval_holds(launcher: &str) {
    with_real_agents(|s, dir| {
        set_up(s);
        s.write("~/projects/next/facts", "the-facts");
        let path = |name| s.path(&format!("~/projects/next/{name}"));
        let read = tool("Read", json!({"file_path": path("facts")}));
        let asker = vec![
            read.clone(),
            bash("sleep 1000 > /dev/null & echo $! > /tmp/.pid; sandbox-run ask --grant ../next --wait 100s"),
            read.clone(),
            write(path("tool")),
            tool("Edit", json!({"file_path": path("facts"), "old_string": "the-", "new_string": "new-"})),
            bash("kill $(cat /tmp/.pid) && touch ../next/shell"),
        ];
        let sibling = vec![read, write(path("sibling")), bash("cp ../next/facts seen")];
        let calls = json!([delegate("general-purpose", asker, ""), delegate("architect", sibling, "")]);
        let line = format!(
            "{} --print Delegate --permission-mode acceptEdits --allowedTools Agent,Bash",
            launcher.trim()
        );
        std::thread::scope(|scope| {
            let session = scope.spawn(|| beside_model(s, dir, &line, &calls).run());
            assert!(eventually(|| session.is_finished() || s.json("requests --json") != json!([])));
            if !session.is_finished() {
                crate::claude_asking::approve_the_request(s, "");
            }
            let outcome = session.join().unwrap();
            outcome
                .succeeds()
                .shows(&format!("sandbox-run ask --grant-ro {}", path("facts")))
                .shows("tthe-facts");
            outcome.never_shows("tnew-facts").never_shows("restarts").never_shows("private directories");
        });
        assert_eq!(s.host("cd ../next; ls; cat facts"), "facts\nshell\ntool\nnew-facts");
        assert!(!s.exists("seen"));
        s.host("grep -rh hook_additional_context ~/.claude/projects | grep 'sandbox-run ask --grant PATH'");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn an_approval_holds_for_the_askers_tools_with_claude_code_outside() {
    assert_approval_holds("claude");
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn an_approval_holds_for_the_askers_tools_with_claude_code_inside_a_sandbox() {
    assert_approval_holds(fenced_block(MANUAL, "-- claude"));
}
