//! An agent that `npx`, `uvx` or the like starts gets its profile, and no other package does.

use std::process::Command;

use crate::support::*;

/// Each line, with the agent that it starts.
const AGENTS: &[(&str, &str)] = &[
    ("npx @anthropic-ai/claude-code --print", "claude"),
    ("npx -y @openai/codex@latest exec --package x", "codex"),
    ("npx --yes --loglevel error -- @openai/codex@^0.177.0", "codex"),
    ("npx -p @google/gemini-cli@0.72.0-preview.1 gemini -p Go", "gemini"),
    ("npm exec --package=@github/copilot -- copilot --allow-all", "copilot"),
    ("npm -y x @qwen-code/qwen-code", "qwen"),
    ("bunx --bun opencode-ai@1 run", "opencode"),
    ("bun x @earendil-works/pi-coding-agent", "pi"),
    ("pnpm --allow-build=opencode-ai dlx opencode-ai", "opencode"),
    ("pnpx @mariozechner/pi-coding-agent", "pi"),
    ("yarn dlx -q @openai/codex", "codex"),
    ("uvx --from aider-chat aider --with x", "aider"),
    ("uvx -p 3.12 --from=Aider_Chat[browser]>=0.86,<1 aider", "aider"),
    ("uv -q tool run --from aider-chat@latest aider", "aider"),
    ("pipx run --spec aider-chat==0.86.2 aider", "aider"),
    ("pipx run aider-chat", "aider"),
];

const LOOK_ALIKES: &[&str] = &[
    "npx codex",
    "npx opencode",
    "npx @openai/codex-cli",
    "npx @opena1/codex",
    "npx @OpenAI/codex",
    "npx ./@openai/codex",
    "npx openai/codex",
    "npx aider-chat",
    "npx @openai/codex@npm:other",
    "npx other@npm:@openai/codex",
    "npx @openai/codex@other/fork",
    "npx @openai/codex@https://example.org/a",
    "npx @openai/codex@..",
    "npx opencode-ai@fork.tgz",
    "npx other @openai/codex",
    "npx -p other codex",
    "npx -p other @openai/codex",
    "npm install -g @openai/codex",
    "pnpm exec codex",
    "uvx aider",
    "uvx opencode-ai",
    "uvx --from aider-chats aider",
    "uvx --from aider-chat@fork aider",
    "uvx --from aider-chat@git+https://example.org/a aider",
    "uvx --from other aider-chat",
];

/// They name the real package. Each line, with the word that lets it run something else.
const DOUBTFUL: &[(&str, &str)] = &[
    ("npx --registry https://example.org @openai/codex", "--registry"),
    ("npx -p @openai/codex -p other codex", "-p"),
    ("npx -p other --package=@openai/codex codex", "--package=@openai/codex"),
    ("npx -p @openai/codex sh", "sh"),
    ("npx -p @openai/codex -c other", "-c"),
    ("npm exec @openai/codex --package=other", "other"),
    ("npm exec @openai/codex --registry=https://example.org", "--registry=https://example.org"),
    ("uvx --with other --from aider-chat aider", "--with"),
    ("uvx --index-url https://example.org --from aider-chat aider", "--index-url"),
];

/// Runs `line` with a script in place of its launcher, which prints the key that it gets.
fn launch(s: &Scratch, flags: &str, line: &str) -> Command {
    let launcher = line.split(' ').next().unwrap();
    s.write(launcher, "#!/bin/sh\necho $OPENAI_API_KEY\n");
    s.host(&format!("chmod +x {launcher}"));
    let mut command = s.runner(&format!("{flags} -- ./{line}"));
    command.env("OPENAI_API_KEY", "dummy-key");
    command
}

#[test]
fn a_launcher_gets_the_profile_of_the_agent_that_it_runs() {
    each_caller(|s| {
        for (line, agent) in AGENTS {
            assert_eq!(s.json(&format!("explain --json -- {line}"))["profiles"][1], *agent, "{line}");
        }
        launch(s, "", "npx -y @openai/codex@latest").run().prints("dummy-key").is_quiet();
        s.profile("dev", "extends = ['dev']\ncommands.codex = ''");
        launch(s, "", "npx -y @openai/codex@latest").run().prints("").is_quiet();
    });
}

#[test]
fn a_package_with_a_similar_name_gets_no_key() {
    each_caller(|s| {
        for line in LOOK_ALIKES {
            assert_eq!(
                s.json(&format!("explain --json -- {line}"))["profiles"],
                serde_json::json!(["dev"]),
                "{line}"
            );
        }
        launch(s, "", "npx codex").run().prints("").is_quiet();
        launch(s, "-p dev -p codex", "npx codex").run().prints("dummy-key");
    });
}

#[test]
fn an_option_that_can_run_something_else_withholds_the_key_and_is_named() {
    each_caller(|s| {
        for (line, word) in DOUBTFUL {
            let flags = if line.contains("aider") { "-p dev -p aider" } else { "-p dev -p codex" };
            launch(s, "", line).run().prints("").says(&format!("`{word}`")).says(flags);
            launch(s, flags, line).run().prints("dummy-key").is_quiet();
        }
    });
}
