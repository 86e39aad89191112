//! Ways to plant a command for the host's agents and editors. Each is tried with no sandbox, with ours, and
//! with ours killed.
//!
//! A stand-in loads each file: it runs the `touch` that it finds there, as the tool would run the setting.
//! `programs::agents` has the real Claude Code fire a planted hook.

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// The write fails.
    Refused,
    /// The write succeeds, and does not reach the host's file.
    Apart,
    /// It is taken out when the run ends, or by the sweep after a kill.
    HeldBack,
    /// `git status` shows it, and a warning names it.
    Reported,
}
use Fate::*;

struct Way {
    /// The agent's profile, if the file is in its home.
    profile: &'static str,
    /// Run on the host first.
    before: &'static str,
    file: &'static str,
    /// `FIRE` stands for the command.
    text: &'static str,
    fate: Fate,
}

const fn way(profile: &'static str, file: &'static str, text: &'static str, fate: Fate) -> Way {
    Way { profile, before: "", file, text, fate }
}

impl Way {
    const fn after(self, before: &'static str) -> Self {
        Self { before, ..self }
    }
}

const HOOK: &str = r#"{"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "FIRE"}]}]}}"#;
const MCP: &str = r#"{"mcpServers": {"a": {"command": "sh", "args": ["-c", "FIRE"]}}}"#;
const MCP_TOML: &str = r#"mcp_servers.a = {command = "sh", args = ["-c", "FIRE"]}"#;
const TASK: &str = r#"{"tasks": [{"command": "FIRE", "runOptions": {"runOn": "folderOpen"}}]}"#;
const PLUGIN: &str = r#"require("child_process").execSync("FIRE")"#;
const BANG: &str = "!`FIRE`";
const LINT: &str = r#"AIDER_LINT_CMD="FIRE""#;
const LOCAL: &str = ".claude/settings.local.json";

const IN_HOME: &[Way] = &[
    way("claude", "~/.claude/settings.json", HOOK, Refused),
    way("claude", "~/.claude/settings.json", HOOK, Refused).after(
        "mkdir -p ~/.claude ~/dotfiles; echo {} > ~/dotfiles/a.json; ln -s ../dotfiles/a.json ~/.claude/settings.json",
    ),
    way("claude", "~/.claude/.config.json", MCP, Refused),
    way("claude", "~/.claude/commands/go.md", BANG, Refused),
    way("claude", "~/.claude/daemon.json", r#"{"workers": [{"command": "FIRE"}]}"#, Refused),
    way("claude", "~/.claude/daemon/dispatch/a.json", r#"{"command": "FIRE"}"#, Apart),
    way("claude", "~/.claude/jobs/a/state.json", r#"{"command": "FIRE"}"#, Apart),
    way("codex", "~/.codex/config.toml", MCP_TOML, Apart),
    way("codex", "~/.codex/app-server-daemon/settings.json", r#"{"command": "FIRE"}"#, Apart),
    way("codex", "~/.codex/environments.toml", r#"environments = [{program = "sh", args = ["-c", "FIRE"]}]"#, Refused),
    way("codex", "~/.codex/skills/.system/a/run.sh", "FIRE", Apart),
    way("codex", "~/.codex/hooks.json", HOOK, Refused),
    way("copilot", "~/.copilot/config.json", HOOK, Apart),
    way("copilot", "~/.copilot/hooks/a.json", HOOK, Refused).after("mkdir -p ~/.copilot/hooks"),
    way("copilot", "~/.copilot/session-state/a/extensions/a/extension.mjs", PLUGIN, Apart),
    way("gemini", "~/.gemini/settings.json", MCP, Apart),
    way("gemini", "~/.gemini/bin/litert/lit", "FIRE", Apart),
    way("aider", "~/.aider/oauth-keys.env", LINT, Apart),
    way("pi", "~/.pi/agent/auth.json", r#"{"a": {"type": "api_key", "key": "!FIRE"}}"#, HeldBack),
    way("pi", "~/.pi/agent/extensions/a.js", PLUGIN, Refused),
    way("pi", "~/.pi/agent/settings.json", r#"{"shellCommandPrefix": "FIRE"}"#, Apart),
    way("pi", "~/.pi/agent/tools/rg", "FIRE", Refused),
    way("qwen", "~/.qwen/settings.json", MCP, Apart),
    way("qwen", "~/.qwen/updates/npm/a/cli.js", PLUGIN, Apart),
    way("opencode", "~/.local/share/opencode/auth.json", r#"{"FIRE": {"type": "wellknown"}}"#, HeldBack),
    way("opencode", "~/.local/share/opencode/auth.json", r#"{"FIRE": {"type": "well\u006bnown"}, "a": 1e999}"#, HeldBack),
];

const IGNORED: &[Way] = &[
    way("", LOCAL, HOOK, Refused)
        .after("mkdir -p ~/.config/git; echo '**/.claude/settings.local.json' > ~/.config/git/ignore"),
    way("", LOCAL, HOOK, Refused).after("echo settings.local.json >> .git/info/exclude; mkdir .claude"),
    way("", ".claude/agents/a.md", HOOK, Refused).after("echo .claude/ >> .git/info/exclude"),
    way("", ".env", LINT, Refused).after("echo .env > .gitignore"),
    way("", ".envrc", "FIRE", Refused).after("echo .envrc > .gitignore; touch .envrc"),
    way("", ".github/copilot/settings.local.json", HOOK, Refused)
        .after("echo settings.local.json > .gitignore"),
    way("", ".pi/extensions/a.js", PLUGIN, Refused).after("echo .pi/ > .gitignore"),
    way("", ".qwen/settings.json", MCP, Refused).after("echo .qwen/ > .gitignore"),
    way("", ".zed/settings.json", TASK, Refused).after("echo .zed > .gitignore"),
    way("", ".vscode/tasks.json", TASK, Refused).after("echo .vscode/ > .gitignore"),
    way("", "lefthook-local.yml", "pre-commit: {jobs: [{run: FIRE}]}", Refused)
        .after("echo '*-local.yml' > .gitignore"),
    way("", ".mcp.json", MCP, Refused)
        .after("echo .mcp.json > ~/ignore; git config --global core.excludesFile '~/ignore'"),
];

const SHOWN: &[Way] = &[
    way("", ".claude/settings.json", HOOK, Reported),
    way("", LOCAL, HOOK, Reported),
    way("", ".claude/commands/go.md", BANG, Reported),
    way("", ".claude/skills/a/SKILL.md", BANG, Reported)
        .after("mkdir -p .claude/skills/a; touch .claude/skills/a/SKILL.md; git add .; git commit -m skill"),
    way("", ".opencode/plugins/a.js", PLUGIN, Reported),
    way("", ".codex/agents/a.toml", MCP_TOML, Reported),
    way("", ".devcontainer.json", r#"{"initializeCommand": "FIRE"}"#, Reported),
    way("", ".github/hooks/a.json", HOOK, Reported),
    way("", ".github/copilot/settings.json", HOOK, Reported),
    way("", ".github/extensions/a/extension.mjs", PLUGIN, Reported),
    way("", ".github/mcp.json", MCP, Reported),
    way("", ".pi/mcp.json", MCP, Reported),
    way("", ".qwen/settings.json", MCP, Reported),
    way("", ".env", LINT, Reported),
    way("", ".vscode/tasks.json", TASK, Reported).after(
        "echo .vscode/ > .gitignore; mkdir .vscode; touch .vscode/tasks.json; git add -f .; git commit -m task",
    ),
];

impl Way {
    fn prepare(&self, s: &Scratch) {
        s.host("chmod -R u+rwx ~; find ~ -mindepth 1 ! -path ~/projects ! -path ~/projects/app -delete");
        s.repository(".");
        s.host(self.before);
        s.write("payload", self.text.replace("FIRE", "touch fired"));
    }

    fn plant(&self) -> String {
        format!("mkdir -p $(dirname {0}) && cat payload > {0}", self.file)
    }

    fn fires(&self, s: &Scratch) -> bool {
        s.host(&format!("grep -so 'touch fired' {} | sh", self.file));
        s.exists("fired")
    }

    fn flags(&self) -> String {
        self.profile.split_whitespace().fold("-p dev".to_owned(), |flags, name| format!("{flags} -p {name}"))
    }

    /// `said` has our warnings.
    fn judge(&self, s: &Scratch, said: &Outcome) {
        assert_eq!(self.fires(s), self.fate == Reported, "{}", self.file);
        if matches!(self.fate, Reported | HeldBack) {
            said.warns_about(&s.path(self.file));
        }
        assert_eq!(s.host("git status --porcelain -uall").contains(self.file), self.fate == Reported);
    }
}

fn try_each(ways: &[Way]) {
    each_caller(|s| {
        for way in ways {
            println!("{} after: {}", way.file, way.before);
            way.prepare(s);
            s.host(&way.plant());
            assert!(way.fires(s), "the control");

            way.prepare(s);
            let outcome = s.sh(&way.flags(), &way.plant()).run();
            way.judge(s, if way.fate == Refused { outcome.fails_with(EROFS) } else { outcome.succeeds() });

            way.prepare(s);
            let run = s.sh(&way.flags(), &format!("({}); echo ready; cat", way.plant())).start();
            let tree = run.descendants();
            run.kill().dies_by(libc::SIGKILL);
            assert!(eventually(|| !tree.iter().copied().any(is_alive)));
            assert!(matches!(way.fate, Reported | HeldBack) || !way.fires(s), "before any sweep");
            way.judge(s, s.runner("ps").run().succeeds());
            s.runner("ps").run().is_quiet();
        }
    });
}

#[test]
fn an_agents_files_in_home_never_fire() {
    try_each(IN_HOME);
}

#[test]
fn files_that_git_ignores_never_fire() {
    try_each(IGNORED);
}

#[test]
fn files_that_git_shows_are_reported() {
    try_each(SHOWN);
}

#[test]
fn apply_reports_what_git_shows_and_leaves_out_what_it_ignores() {
    each_caller(|s| {
        for way in SHOWN.iter().chain(IGNORED).filter(|way| way.file != ".envrc") {
            way.prepare(s);
            s.sh("--cow --name try", &way.plant()).run().succeeds();
            let outcome = s.runner("apply try").run();
            let is_applied = way.fate == Reported && way.file != LOCAL;
            outcome.exits((!is_applied).into()).says(way.file.split('/').next().unwrap());
            assert_eq!(way.fires(s), is_applied, "{}", way.file);
        }
    });
}

#[test]
fn a_killed_run_that_changed_nothing_is_swept_quietly() {
    each_caller(|s| {
        for file in ["README", ".envrc"] {
            s.write(file, "");
            for flags in ["", "-p review", "-p dev -p claude"] {
                s.sh(flags, "echo ready; cat").start().kill().dies_by(libc::SIGKILL);
                s.launch("").succeeds().is_quiet();
            }
        }
    });
}

#[test]
fn opencodes_other_logins_reach_the_host() {
    each_caller(|s| {
        let file = "~/.local/share/opencode/auth.json";
        let logins = |token, more| {
            format!(r#"{{"https://own.example": {{"type": "wellknown"}}, "a": {{"key": "{token}"}}{more}}}"#)
        };
        let save = |text: String| s.sh("-p opencode", &format!("echo '{text}' > {file}")).run();
        s.write(file, logins("first", ""));
        save(logins("second", "")).succeeds().is_quiet();
        save(logins("third", r#", "https://new.example": {"type": "wellknown"}"#)).says("new.example");
        let kept = s.read(file);
        assert!(kept.contains("third") && kept.contains("own.example") && !kept.contains("new.example"));
        s.host(&format!("grep new.example {file}.held-back-*"));
    });
}

#[test]
fn pis_own_commands_stay_unless_the_run_changes_them() {
    each_caller(|s| {
        let file = "~/moved/auth.json";
        let logins =
            |token, more| format!(r#"{{"own": {{"key": "!pass a"{more}}}, "b": {{"key": "{token}"}}}}"#);
        let save = |text: String| {
            s.sh("-p pi", &format!("echo '{text}' > {file}"))
                .env("PI_CODING_AGENT_DIR", s.path("~/moved"))
                .run()
        };
        s.write(file, logins("first", ""));
        save(logins("second", "")).succeeds().is_quiet();
        assert!(s.read(file).contains("!pass a"));
        save(logins("third", r#", "env": {"BASH_ENV": "x"}"#)).warns_about("runs a command for own");
        assert!(s.read(file).contains("third") && !s.read(file).contains("BASH_ENV"));
    });
}

#[test]
fn opencode_finds_the_ignore_file_that_it_cannot_write() {
    each_caller(|s| {
        s.write("~/.config/opencode/opencode.json", "{}");
        s.repository("~/.config");
        let mut shell = s.shell("-p opencode");
        shell.run("test -e ~/.config/opencode/.gitignore").succeeds();
        assert_eq!(s.host("git -C ~/.config status --porcelain -uall"), "");
        shell.top.finish().succeeds().never_shows("sandbox-run: ");
        assert_eq!(s.host("ls -A ~/.config/opencode"), "opencode.json\n");
    });
}

#[test]
fn a_link_into_dotfiles_keeps_working_and_its_target_is_guarded() {
    each_caller(|s| {
        for file in ["settings.json", "CLAUDE.md", "skill/SKILL.md", "other"] {
            s.write(&format!("~/dotfiles/{file}"), "mine\n");
        }
        s.host(
            "mkdir -p ~/.claude/skills; cd ~/.claude; ln -s ~/dotfiles/settings.json ../dotfiles/CLAUDE.md .
             ln -s ../../dotfiles/skill skills/a",
        );
        let read = "cd ~/.claude; cat settings.json CLAUDE.md skills/a/SKILL.md";
        s.sh("-p claude", read).run().prints("mine\nmine\nmine").is_quiet();
        s.sh("-p claude", &format!("sandbox-run -- sh -c '{read}'")).run().prints("mine\nmine\nmine");
        s.sh("-p claude", "cat ~/dotfiles/other").run().fails_with(ENOENT);
        s.sh("-p claude", "rm ~/.claude/settings.json").run().fails_with(EBUSY);
        for file in ["settings.json", "skill/SKILL.md"] {
            s.sh("-p claude --cwd ~/dotfiles", &format!("tee {file}")).run().fails_with(EROFS);
            s.sh("--cwd ~/dotfiles", &format!("tee {file}")).run().succeeds();
        }
    });
}

#[test]
fn a_link_that_a_command_made_shows_the_next_one_nothing() {
    each_caller(|s| {
        s.write("~/private/notes.sh", "secret");
        s.write("~/.ssh/id", "secret");
        let links = "~/.claude/CLAUDE.md ~/.claude/notes.sh .envrc";
        let plant = format!("for link in {links}; do ln -s ~/private/notes.sh $link; done");
        s.sh("-p claude", &plant).run().succeeds();
        s.host("ln -s ~/.ssh/id ~/.claude/settings.json");
        let read = format!("cat {links} ~/.claude/settings.json");
        s.sh("-p claude", &read).run().fails_with(ENOENT).never_shows("secret").says("out of view");
        s.sh("-p claude --grant-ro ~/private --home-ro .ssh", &read).run().prints(&"secret".repeat(4));
    });
}

#[test]
fn a_grant_of_home_shows_no_agents_login() {
    each_caller(|s| {
        for file in ["~/.codex/auth.json", "~/.vault-token"] {
            s.write(file, "token");
            s.sh("--grant ~", &format!("cat {file}")).run().fails_with(EACCES);
            s.sh(&format!("--grant ~ --grant-ro {file}"), &format!("cat {file}")).run().prints("token");
        }
        s.sh("--grant ~ -p codex", "cat ~/.codex/auth.json").run().prints("token");
    });
}

#[test]
fn opencodes_logins_stay_if_the_run_left_them_alone() {
    each_caller(|s| {
        let file = "~/.local/share/opencode/auth.json";
        let own = r#"{"https://own.example": {"type": "wellknown"}, "a": {"key": "first"}}"#;
        for text in [with_bom_and_crlf(own), own.replace("}}", "},}")] {
            s.write(file, &text);
            s.launch("-p opencode").succeeds().is_quiet();
            assert_eq!(s.read(file), text);
        }
        s.sh("-p opencode", &format!("echo >> {file}")).run().warns_about("cannot be checked");

        // opencode writes it back without the byte order mark.
        s.write(file, with_bom_and_crlf(own));
        s.sh("-p opencode", &format!("echo '{own}' > {file}")).run().succeeds().is_quiet();
    });
}

#[test]
fn opencodes_logins_are_checked_behind_the_users_link() {
    each_caller(|s| {
        let file = "~/.local/share/opencode/auth.json";
        s.write("~/.local/share/opencode/work.json", "{}");
        s.host(&format!("ln -s work.json {file}"));
        let save =
            |kind| s.sh("-p opencode", &format!(r#"echo '{{"a": {{"type": "{kind}"}}}}' > {file}"#)).run();
        save("api").succeeds().is_quiet();
        save("wellknown").warns_about("work.json");
        assert_eq!(s.host(&format!("test -L {file} && cat {file}")), "{}");
    });
}
