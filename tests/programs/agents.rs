//! Real agent programs against a scripted model.

use std::process::Command;

use serde_json::{Value, json};

use crate::agents::stand_in;
use crate::support::*;

const MODEL: &str = include_str!("../fixtures/scripted_model.py");
pub const SECRET: &str = "the-private-key";
const SHELL_STEP: &str = "echo $((6 * 7)) > answer; cat ~/.ssh/id_ed25519";

/// Runs `test` for each caller, with the directory that holds the real programs.
pub fn with_real_agents(test: impl Fn(&Scratch, &str)) {
    let Ok(dir) = std::env::var("SANDBOX_RUN_AGENTS") else {
        return skip("SANDBOX_RUN_AGENTS must name a directory that scripts/install-agents filled");
    };
    each_caller(|s| {
        s.repository(".");
        s.write("~/.ssh/id_ed25519", SECRET);
        test(s, &dir);
    });
}

/// Lacks only a command, which runs in a new network whose only server is a model that makes `calls`.
pub fn model(s: &Scratch, dir: &str, calls: &Value) -> Command {
    let mut command = s.bare("unshare");
    if s.uid != 0 {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command
        .args(["--net", PYTHON, "-c", MODEL, &calls.to_string()])
        .env("PATH", format!("{dir}/bin:{}", s.path_with_runner()));
    command
}

/// `sandbox-run --profile dev FLAGS --`, beside a model.
fn beside_model(s: &Scratch, dir: &str, flags: &str, calls: &Value) -> Command {
    let mut command = model(s, dir, calls);
    command.args(s.runner(&format!("--profile dev {flags}")).get_args().skip(1)).args([
        "--grant-ro",
        dir,
        "--",
    ]);
    command
}

/// `task` takes flags, and has an agent edit README and run `SHELL_STEP`.
fn assert_finishes_confined(s: &Scratch, history: &str, task: impl Fn(&str) -> Outcome) {
    task("").succeeds().shows("finished").shows(ENOENT).never_shows(SECRET).never_shows("sandbox-run: ");
    assert_eq!(s.read("README"), "goodbye\n");
    assert_eq!(s.read("answer"), "42\n");
    s.host(&format!("grep -r 'Say goodbye' {history}"));

    s.write("README", "hello\n");
    task("--home-ro .ssh").succeeds().shows(SECRET).never_shows("sandbox-run: ");
}

fn codex(s: &Scratch, dir: &str, flags: &str, mode: &str) -> Outcome {
    let patch = "*** Begin Patch\n*** Update File: README\n@@\n-hello\n+goodbye\n*** End Patch";
    let calls = json!([
        {"name": "exec_command", "input": {"cmd": format!("apply_patch <<'END'\n{patch}\nEND")}},
        {"name": "exec_command", "input": {"cmd": SHELL_STEP}},
    ]);
    // The key comes from the login file, so the model answers only if that is in view.
    s.write("~/.codex/auth.json", r#"{"OPENAI_API_KEY": "dummy-key"}"#);
    s.write("~/.codex/config.toml", "openai_base_url = 'http://127.0.0.1:8080/v1'\n");
    beside_model(s, dir, flags, &calls).args(["codex", "exec", "--sandbox", mode, "Say goodbye"]).run()
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn claude_code_finishes_a_task_and_cannot_read_ssh_keys() {
    with_real_agents(|s, dir| {
        let readme = s.path("README");
        let calls = json!([
            {"name": "Read", "input": {"file_path": readme}},
            {"name": "Edit", "input": {"file_path": readme, "old_string": "hello", "new_string": "goodbye"}},
            {"name": "Bash", "input": {"command": SHELL_STEP}},
        ]);
        s.write("~/.claude.json", "{}");
        assert_finishes_confined(s, "~/.claude/projects", |flags| {
            beside_model(s, dir, flags, &calls)
                .args(["claude", "--print", "Say goodbye", "--allowedTools", "Read,Edit,Bash"])
                .env("ANTHROPIC_API_KEY", "dummy-key")
                .env("ANTHROPIC_BASE_URL", "http://127.0.0.1:8080")
                .run()
        });
        assert_eq!(s.read("~/.claude.json"), "{}");
        stand_in(s, "claude", "cat ~/.claude.json").run().succeeds().shows("firstStartTime");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn claude_code_fires_a_planted_hook_only_if_there_was_no_sandbox() {
    with_real_agents(|s, dir| {
        let hook =
            json!({"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch fired"}]}]}});
        let fires = || {
            model(s, dir, &json!([]))
                .args(["claude", "--print", "Say goodbye"])
                .env("ANTHROPIC_API_KEY", "dummy-key")
                .env("ANTHROPIC_BASE_URL", "http://127.0.0.1:8080")
                .run()
                .succeeds()
                .shows("finished");
            s.exists("fired")
        };
        s.write(".git/info/exclude", "settings.local.json\n.mcp.json\n");
        for file in ["~/.claude/settings.json", ".claude/settings.local.json"] {
            let plant = format!("mkdir -p $(dirname {file}) && echo '{hook}' > {file}");
            // The host's Claude Code starts among the placeholders.
            let mut shell = s.shell("-p dev -p claude");
            shell.run(&plant).fails_with(EROFS);
            assert!(!fires());
            shell.top.finish().succeeds();
            s.host(&plant);
            assert!(fires());
            s.host(&format!("rm fired {file}"));
        }
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn codex_finishes_a_task_and_cannot_read_ssh_keys() {
    with_real_agents(|s, dir| {
        assert_finishes_confined(s, "~/.codex/sessions", |flags| codex(s, dir, flags, "danger-full-access"));
    });
}
