//! What each agent's profile gives and guards.

use std::process::Command;

use crate::support::*;

struct Agent {
    name: &'static str,
    keys: &'static [&'static str],
    /// Its login, or its history if it has none.
    kept: &'static str,
    /// These make the host run code. A write fails.
    protected: &'static [&'static str],
    /// So do these. A write succeeds, and does not reach the host.
    apart: &'static [&'static str],
}

const AGENTS: [Agent; 6] = [
    Agent {
        name: "claude",
        keys: &["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"],
        kept: "~/.claude/.credentials.json",
        protected: &["~/.claude/settings.json", "~/.claude/hooks/a", "~/.claude/plugins/a", "~/.claude/a.sh"],
        apart: &["~/.claude.json", "~/.claude/shell-snapshots/a", "~/.claude/rm-guard/a"],
    },
    Agent {
        name: "codex",
        keys: &["CODEX_API_KEY", "OPENAI_API_KEY"],
        kept: "~/.codex/auth.json",
        protected: &["~/.codex/hooks.json", "~/.codex/.env", "~/.codex/rules/a", "~/.codex/skills/a"],
        apart: &[
            "~/.codex/config.toml",
            "~/.codex/app-server-daemon/daemon.pid",
            "~/.codex/shell_snapshots/a",
            "~/.codex/tmp/a",
        ],
    },
    Agent {
        name: "gemini",
        keys: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
        kept: "~/.gemini/oauth_creds.json",
        protected: &["~/.gemini/.env", "~/.gemini/extensions/a"],
        apart: &["~/.gemini/settings.json", "~/.gemini/trustedFolders.json", "~/.gemini/tmp/bin/rg"],
    },
    Agent {
        name: "pi",
        keys: &["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENAI_API_KEY"],
        kept: "~/.pi/agent/auth.json",
        protected: &["~/.pi/agent/mcp.json", "~/.pi/agent/models.json", "~/.pi/agent/extensions/a"],
        apart: &["~/.pi/agent/settings.json", "~/.pi/agent/trust.json", "~/.pi/agent/bin/rg"],
    },
    Agent {
        name: "opencode",
        keys: &["OPENCODE_API_KEY"],
        kept: "~/.local/share/opencode/auth.json",
        protected: &["~/.config/opencode/opencode.json", "~/.config/opencode/plugins/a"],
        apart: &["~/.local/share/opencode/bin/a"],
    },
    Agent {
        name: "aider",
        keys: &["AIDER_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENAI_API_KEY"],
        kept: "~/.aider/installs.json",
        protected: &["~/.aider.conf.yml"],
        apart: &["~/.aider/oauth-keys.env"],
    },
];

/// `sandbox-run -- NAME -c SCRIPT`, where NAME is a shell.
pub fn stand_in(s: &Scratch, name: &str, script: &str) -> Command {
    s.write(name, "#!/bin/sh\nexec sh \"$@\"\n");
    s.host(&format!("chmod +x {name}"));
    let mut command = s.runner(&format!("--profile dev -- ./{name} -c"));
    command.arg(script);
    command
}

#[test]
fn each_agent_gets_only_its_own_keys_and_login() {
    each_caller(|s| {
        let keys = || AGENTS.iter().flat_map(|agent| agent.keys).chain(&["GITHUB_TOKEN"]);
        AGENTS.iter().for_each(|agent| s.write(agent.kept, format!("login of {}\n", agent.name)));
        let files = AGENTS.map(|agent| agent.kept).join(" ");
        let script = format!("env | sed -n 's/=dummy-key$//p' | sort; cat {files} 2> /dev/null; true");
        let run = |name| stand_in(s, name, &script).envs(keys().map(|key| (key, "dummy-key"))).run();
        for Agent { name, keys, .. } in AGENTS {
            run(name).prints(&format!("{}\nlogin of {name}", keys.join("\n"))).is_quiet();
        }
        run("other").prints("");
    });
}

#[test]
fn a_first_login_and_its_renewal_reach_the_host() {
    each_caller(|s| {
        for Agent { name, kept, .. } in AGENTS {
            for token in ["first", "renewed"] {
                let script = format!("printf {token} > {kept}.new && mv {kept}.new {kept}");
                stand_in(s, name, &script).run().succeeds().is_quiet();
                assert_eq!(s.read(kept), token);
            }
        }
    });
}

#[test]
fn files_that_make_the_host_run_code_stay_as_they_are() {
    each_caller(|s| {
        for Agent { name, protected, apart, .. } in AGENTS {
            for path in protected.iter().chain(apart) {
                s.write(path, "the host's");
                let script = format!("printf changed > {path} && cat {path}");
                let outcome = stand_in(s, name, &script).run();
                if apart.contains(path) {
                    outcome.prints("changed").is_quiet();
                } else {
                    outcome.fails_with(EROFS);
                }
                assert_eq!(s.read(path), "the host's", "{path}");
                s.sh(&format!("--grant {path}"), &script).run().prints("changed");
                assert_eq!(s.read(path), "changed", "{path}");
            }
        }
    });
}

#[test]
fn a_directory_is_kept_apart_in_a_fresh_home_and_without_a_writable_project() {
    each_caller(|s| {
        for profile in ["dev", "review"] {
            let script =
                "mkdir -p ~/.claude/rm-guard && echo x > ~/.claude/rm-guard/a && echo x > ~/.claude/kept";
            s.sh(&format!("-p {profile} -p claude"), script).run().succeeds();
            assert!(s.exists("~/.claude/kept") && !s.exists("~/.claude/rm-guard/a"));
            s.host("rm -r ~/.claude");
        }
    });
}

#[test]
fn an_agent_cannot_create_its_settings_file() {
    each_caller(|s| {
        for Agent { name, protected, .. } in &AGENTS[..4] {
            let path = protected[0];
            stand_in(s, name, &format!("echo new > {path}")).run().fails_with(EROFS);
            assert!(!s.exists(path));
            s.sh(&format!("-p {name} --unprotect {path}"), &format!("echo new > {path}")).run().succeeds();
        }
    });
}

#[test]
fn an_agent_with_a_directory_for_each_project_gets_only_its_own_keys_and_login() {
    each_caller(|s| {
        let agents = [
            ("copilot", "COPILOT_GITHUB_TOKEN", "~/.copilot/config.json"),
            ("qwen", "DASHSCOPE_API_KEY", "~/.qwen/settings.json"),
        ];
        agents.iter().for_each(|(name, _, login)| s.write(login, format!("login of {name}\n")));
        let keys = agents.iter().map(|agent| agent.1).chain(["GH_TOKEN", "GITHUB_TOKEN", "GEMINI_API_KEY"]);
        let files = agents.map(|agent| agent.2).join(" ");
        let script = format!("env | sed -n 's/=dummy-key$//p'; cat {files} 2> /dev/null; true");
        let run = |name| stand_in(s, name, &script).envs(keys.clone().map(|key| (key, "dummy-key"))).run();
        for (name, key, _) in agents {
            run(name).prints(&format!("{key}\nlogin of {name}")).is_quiet();
        }
        run("other").prints("");
    });
}

#[test]
fn a_variable_that_moves_an_agents_directory_moves_its_grants_and_guards() {
    each_caller(|s| {
        // Below the variable: a file that stays the host's, and one that a write reaches.
        for (name, variable, guarded, kept) in [
            ("claude", "CLAUDE_CONFIG_DIR", Some("settings.json"), Some(".credentials.json")),
            ("codex", "CODEX_HOME", Some("config.toml"), Some("auth.json")),
            ("copilot", "COPILOT_HOME", Some("mcp-config.json"), None),
            ("gemini", "GEMINI_CLI_HOME", Some(".gemini/settings.json"), Some(".gemini/oauth_creds.json")),
            ("opencode", "OPENCODE_CONFIG_DIR", Some("opencode.json"), None),
            ("opencode", "XDG_CONFIG_HOME", Some("opencode/opencode.json"), None),
            ("opencode", "XDG_DATA_HOME", None, Some("opencode/auth.json")),
            ("opencode", "XDG_STATE_HOME", None, Some("opencode/model.json")),
            ("pi", "PI_CODING_AGENT_DIR", Some("settings.json"), Some("auth.json")),
            ("qwen", "QWEN_HOME", Some("settings.json"), Some("projects/a")),
        ] {
            for file in guarded.into_iter().chain(kept) {
                let path = format!("~/../moved/{variable}/{file}");
                s.write(&path, "the host's");
                stand_in(
                    s,
                    name,
                    &format!("cat ${variable}/{file}; (printf new > ${variable}/{file}) 2>&-; true"),
                )
                .env(variable, s.path("~").replace("/home", &format!("/moved/{variable}")))
                .run()
                .prints("the host's")
                .is_quiet();
                assert_eq!(s.read(&path), if Some(file) == kept { "new" } else { "the host's" }, "{path}");
            }
        }
    });
}

#[test]
fn codex_can_replace_the_skills_that_it_comes_with_and_not_the_users() {
    each_caller(|s| {
        for skill in ["~/.codex/skills/.system/a", "~/.codex/skills/own", "~/dotfiles/linked"] {
            s.write(&format!("{skill}/SKILL.md"), "the host's\n");
        }
        s.host("ln -s ~/dotfiles/linked ~/.codex/skills");
        let script = "cd ~/.codex/skills && rm -rf .system && mkdir .system && cat own/* linked/*";
        for flags in ["-p dev -p codex", "-p dev -p codex", "-p review -p codex"] {
            s.sh(flags, script).run().prints("the host's\nthe host's").is_quiet();
            for skill in ["own", "linked"] {
                s.sh(flags, &format!("tee ~/.codex/skills/{skill}/SKILL.md")).run().fails_with(EROFS);
            }
        }
        for flags in ["", "-p dev -p codex"] {
            let nested = format!("sandbox-run {flags} -- sh -c '{script}'");
            s.sh("-p dev -p codex", &nested).run().prints("the host's\nthe host's");
        }
        assert!(s.exists("~/.codex/skills/.system/a/SKILL.md"));
    });
}
