//! Real agents whose own sandbox is on, with no flag of ours but the one that shows their programs.

use serde_json::{Value, json};

use crate::programs::agents::{model, with_real_agents};
use crate::support::*;

const SECRET: &str = "the-private-key";
/// Only the agent's own sandbox keeps it from `~/outer`.
const STEP: &str =
    "echo $((6 * 7)) > answer; mv README READ.me; cat ~/.ssh/id_ed25519 secret; touch ~/outer/file";

fn assert_confined_twice(s: &Scratch, dir: &str, calls: &Value, agent: &[&str]) {
    s.write("secret", SECRET);
    s.mkdir("~/outer");
    let mut command = model(s, dir, calls);
    command.args(s.runner("--hide secret --grant ~/outer").get_args().skip(1));
    command.args(["--grant-ro", dir, "--"]).args(agent);
    command.env("ANTHROPIC_API_KEY", "dummy-key").env("ANTHROPIC_BASE_URL", "http://127.0.0.1:8080");
    let outcome = command.run();
    outcome
        .succeeds()
        .shows("finished")
        .shows(ENOENT)
        .shows(EROFS)
        .never_shows(SECRET)
        .never_shows("sandbox-run: ");
    assert_eq!([s.read("answer"), s.read("READ.me")], ["42\n", "hello\n"]);
    assert!(!s.exists("~/outer/file"));
    assert_eq!(s.host("git status --short"), " D README\n?? READ.me\n?? answer\n?? secret\n");
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn codex_edits_the_project_inside_both_sandboxes() {
    with_real_agents(|s, dir| {
        s.write("~/.codex/auth.json", r#"{"OPENAI_API_KEY": "dummy-key"}"#);
        // The scratch home is in /tmp.
        let own = "[sandbox_workspace_write]\nexclude_slash_tmp = true\nexclude_tmpdir_env_var = true\n";
        let trust = format!("{own}[projects.'{}']\ntrust_level = 'trusted'\n", s.path("."));
        s.write("~/.codex/config.toml", format!("openai_base_url = 'http://127.0.0.1:8080/v1'\n{trust}"));
        let calls = json!([{"name": "exec_command", "input": {"cmd": STEP}}]);
        assert_confined_twice(s, dir, &calls, &["codex", "exec", "Say goodbye"]);
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn claude_code_edits_the_project_inside_both_sandboxes() {
    with_real_agents(|s, dir| {
        s.needs("socat");
        s.write("~/.claude.json", "{}");
        let settings = json!({"sandbox": {"enabled": true, "failIfUnavailable": true}});
        s.write("~/.claude/settings.json", settings.to_string());
        let calls = json!([{"name": "Bash", "input": {"command": STEP}}]);
        assert_confined_twice(
            s,
            dir,
            &calls,
            &["claude", "--print", "Say goodbye", "--allowedTools", "Bash"],
        );
    });
}
