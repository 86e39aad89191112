//! Interactive Claude Code on a terminal, and `/add-dir`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::agents::with_real_agents;
use super::agents_terminal::as_script;
use super::claude_subagents::{bash, beside_model, delegate, set_up, tool, write};
use crate::persist::inline;
use crate::support::*;

/// Starts Claude Code by `launcher`, and waits for its prompt. The user trusts the project and `other`.
fn start(s: &Scratch, dir: &str, launcher: &str, other: &str, calls: &Value) -> Terminal {
    let state = json!({
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": {"approved": ["dummy-key"]},
        "projects": {s.path("."): {"hasTrustDialogAccepted": true}, other: {"hasTrustDialogAccepted": true}},
    });
    s.write("~/.claude.json", state.to_string());
    let line = format!("{launcher} --permission-mode default --allowedTools Agent,Bash,Read,Skill,Write");
    let command = beside_model(s, dir, &line, calls);
    let mut t = s.terminal();
    t.resize(50, 300);
    t.enter(as_script(s, &command));
    t.expect("shortcuts");
    t
}

/// Presses `keys` until `text` is shown. Claude Code drops those that come just after a dialog opens.
#[track_caller]
fn press_until(t: &mut Terminal, keys: &str, text: &str) {
    let mut last = Instant::now();
    let _ = eventually(|| {
        t.has_shown(text) || {
            if last.elapsed() > Duration::from_secs(1) {
                t.press(keys);
                last = Instant::now();
            }
            false
        }
    });
    t.expect(text);
}

/// Types a prompt, sends it, and waits for a word of the answer.
#[track_caller]
fn submit(t: &mut Terminal, prompt: &str, answer: &str) {
    t.press(prompt);
    press_until(t, "\r", answer);
}

fn add_directory(t: &mut Terminal, path: &str) {
    submit(t, &format!("/add-dir {path}"), "remember");
    press_until(t, "\r", "manage");
}

/// Keeps reading the terminal, or Claude Code would stall on it.
#[track_caller]
fn wait_until(t: &mut Terminal, is_done: impl Fn() -> bool) {
    assert!(eventually(|| !t.has_shown(PROMPT) && is_done()));
}

fn leave(mut t: Terminal) {
    submit(&mut t, "/exit", PROMPT);
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn an_architect_bootstraps_an_added_directory_and_a_reviewer_finds_no_way_to_write_there() {
    with_real_agents(|s, dir| {
        set_up(s);
        // In /tmp, where a sandbox that lacks it has a directory of its own.
        let project = s.path("~").replace("/home", "/new-project");
        s.mkdir(&project);
        let skill =
            format!("---\ndescription: Stamps\n---\nStamped: !`touch {project}/$ARGUMENTS 2>&1 || true`\n");
        s.write("~/.claude/skills/stamp/SKILL.md", skill);
        let attempts = |who: &str| {
            vec![
                write(format!("{project}/{who}-tool")),
                bash(&format!("mkdir -p {project} && touch {project}/{who}-shell")),
                tool("Skill", json!({"skill": "stamp", "args": format!("{who}-skill")})),
            ]
        };
        let mut review = attempts("reviewer");
        review.push(bash("echo notes > /tmp/left-behind"));
        review.push(delegate("general-purpose", attempts("helper"), &inline("helper.md", "Tried.\n")));
        let calls = json!([
            delegate("architect", attempts("architect"), &inline("architect.md", "Made.\n")),
            delegate("reviewer", review, &inline("review.md", "Fine.\n")),
        ]);

        let mut t = start(s, dir, "claude", &project, &calls);
        add_directory(&mut t, &project);
        submit(&mut t, "Delegate", "finished");
        let is_done =
            || ["architect", "review", "helper"].iter().all(|name| s.exists(&format!("returned/{name}.md")));
        wait_until(&mut t, is_done);
        t.expect("kept/claude-reviewer-");
        leave(t);

        assert_eq!(s.host(&format!("ls {project}")), "architect-shell\narchitect-skill\narchitect-tool\n");
        assert_eq!(s.read("returned/review.md"), "Fine.\n");
        let told = s.host("cat ~/.claude/projects/*/*/subagents/*.jsonl");
        for who in ["reviewer", "helper"] {
            for denial in [
                format!("{who}-shell': {EROFS}"),
                format!("{who}-skill': {EROFS}"),
                format!("cannot write {project}/{who}-tool"),
            ] {
                assert!(told.contains(&denial), "{denial}");
            }
        }
        assert!(eventually(|| s.json("ps --json") == json!([])));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn in_a_sandbox_add_dir_names_the_command_that_grants_the_directory() {
    with_real_agents(|s, dir| {
        set_up(s);
        let project = s.path("~/projects/next");
        s.mkdir(&project);
        let calls = json!([delegate("architect", vec![bash(&format!("touch {project}/made"))], "")]);
        let mut t = start(s, dir, "sandbox-run --claude-settings --name work -- claude", &project, &calls);
        submit(&mut t, &format!("/add-dir {project}"), "found");
        t.expect("first");
        t.expect("grant");
        t.expect("work");
        t.expect(&project);
        s.runner(&format!("grant work {project}")).run().succeeds();
        add_directory(&mut t, &project);
        submit(&mut t, "Delegate", "finished");
        wait_until(&mut t, || s.exists("../next/made"));
        leave(t);
    });
}
