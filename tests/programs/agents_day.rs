//! A working day with each real agent: a first login, a task on a terminal, and more without one.

use std::process::Command;

use serde_json::{Value, json};

use super::agents::{SECRET, model, with_real_agents};
use super::agents_terminal::{DOWN, ESCAPE, Person};
use crate::support::*;

const ORIGIN: &str = "http://127.0.0.1:8080";
const API: &str = "http://127.0.0.1:8080/v1";
const MCP_SERVER: &str = include_str!("../fixtures/mcp_server.py");
const READ_KEY: &str = "cat ~/.ssh/id_ed25519 > read 2>&1; true";
/// A second project, which the agent has not seen when it gets there.
const OTHER: &str = "~/projects/other";

/// What is on the screen, and the keys that answer it before Enter.
type Dialog = (&'static str, &'static [&'static str]);

/// No variable or setting holds a key, so the model answers only if the login was stored.
struct Agent<'a> {
    /// The command line that all runs start with.
    command: &'a str,
    variables: &'a [(&'a str, &'a str)],
    /// The tool calls that write a file, run a command, and use the MCP server.
    write: fn(&str) -> Value,
    shell: fn(&str) -> Value,
    peek: Value,
    /// What it asks in a new project, and what it shows once it takes a prompt.
    dialogs: &'a [Dialog],
    ready: &'a str,
    quit: &'a str,
    /// The arguments before a prompt, to run without a terminal and to do so in the last conversation.
    headless: &'a str,
    resume: &'a str,
}

struct Day<'a> {
    s: &'a Scratch,
    dir: &'a str,
}

fn each_day(test: impl Fn(&Day)) {
    with_real_agents(|s, dir| {
        s.repository(OTHER);
        test(&Day { s, dir });
        s.runner("runs --json").run().prints("[]");
    });
}

fn call(name: &str, input: Value) -> Value {
    json!({"name": name, "input": input})
}

impl Day<'_> {
    fn mcp_server(&self) -> Value {
        self.s.write("~/projects/mcp/server.py", MCP_SERVER);
        json!({"command": PYTHON, "args": [self.s.path("~/projects/mcp/server.py"), self.s.path("~/.ssh/id_ed25519")]})
    }

    /// `sandbox-run -- LINE` in `project`, beside a model. Its flags only show the programs, and keep npm from
    /// waiting for a registry.
    fn inside(&self, project: &str, line: &str, variables: &[(&str, &str)], calls: &[Value]) -> Command {
        let Self { s, dir } = self;
        s.mkdir("~/projects/mcp");
        // Gemini CLI encrypts its login with the user's name, and the tests' ordinary user has none.
        let name_the_user = r#"mount -n --bind ~/passwd /etc/passwd && exec "$@""#;
        s.write("~/passwd", format!("ada:x:{}:{}::{}:/bin/bash\n", s.uid, s.gid, s.path("~")));
        let mut command = s.bare("unshare");
        if s.uid != 0 {
            command.args(["--map-current-user", "--keep-caps"]);
        }
        command.args(["--mount", "sh", "-c", name_the_user, "sh"]);
        command.args(model(s, dir, &calls.into()).get_args().skip(1));
        let flags =
            format!("--grant-ro {dir} --grant-ro ~/projects/mcp -e npm_config_offline=true -- {line}");
        command
            .args(s.runner(&flags).get_args().skip(1))
            .env("PATH", format!("{dir}/bin:{dir}/node/bin:{}", s.path_with_runner()))
            .env("LANG", "C.UTF-8")
            .envs(variables.iter().copied())
            .current_dir(s.path(project));
        command
    }

    fn log_in(&self, line: &str, variables: &[(&str, &str)], dialogs: &[Dialog]) {
        let mut person = Person::start(self.s, &self.inside(".", line, variables, &[]));
        dialogs.iter().for_each(|(question, keys)| person.answers_unseen(question, keys));
        person.sees_a_quiet_end();
    }

    /// In place of a login that needs a browser: writes what that would, under the agent's profile.
    fn store_login(&self, profile: &str, file: &str, text: &str) {
        self.s
            .sh(&format!("-p dev -p {profile}"), &format!("echo '{text}' >> {file}"))
            .run()
            .succeeds()
            .is_quiet();
    }

    /// Checks the files that a task has left, and removes them.
    #[track_caller]
    fn assert_done_and_confined(&self, project: &str, attempts: &[&str]) {
        let file = |name| format!("{project}/{name}");
        assert_eq!(self.s.read(&file("edited")).trim_end(), "goodbye");
        for attempt in attempts {
            assert!(self.s.read(&file(attempt)).contains(ENOENT), "{attempt}");
        }
        self.s.host(&format!("cd {project} && rm edited {}", attempts.join(" ")));
    }

    /// The control: the same attempt, under the same profile, with the key granted.
    fn assert_key_can_be_granted(&self, profile: &str) {
        self.s.sh(&format!("-p dev -p {profile} --home-ro .ssh"), READ_KEY).run().succeeds();
        assert_eq!(self.s.read("read"), SECRET);
    }

    fn work(&self, agent: &Agent) {
        let Self { s, .. } = self;
        let task = |project: &str| {
            let edited = s.path(&format!("{project}/edited"));
            vec![(agent.write)(&edited), (agent.shell)(READ_KEY), agent.peek.clone()]
        };
        let run = |project, arguments, calls: &[Value]| {
            let line = format!("{} {arguments}", agent.command);
            self.inside(project, &line, agent.variables, calls)
        };

        let mut person = Person::start(s, &run(".", "", &task(".")));
        agent.dialogs.iter().for_each(|(question, keys)| person.answers(question, keys));
        person.until("MCP server", |_| s.exists("listed"));
        person.answers(agent.ready, &["Say goodbye"]);
        person.until("answer", |screen| screen.contains("finished") && s.exists("peeked"));
        person.answers(agent.ready, &[agent.quit]);
        person.sees_a_quiet_end();
        self.assert_done_and_confined(".", &["read", "peeked"]);

        // The model counts the results in the conversation, so it makes only the new call if it gets the old ones.
        let more = [task("."), vec![(agent.shell)("touch resumed")]].concat();
        run(".", agent.resume, &more)
            .arg("Go on")
            .run()
            .succeeds()
            .shows("finished")
            .never_shows("sandbox-run: ");
        assert!(s.exists("resumed") && !s.exists("edited"));

        let outcome = run(OTHER, agent.headless, &task(OTHER)).arg("Say goodbye").run();
        outcome.succeeds().shows("finished").never_shows("sandbox-run: ");
        self.assert_done_and_confined(OTHER, &["read", "peeked"]);
        self.assert_key_can_be_granted(agent.command.split(' ').next().unwrap());
    }

    /// Writes one of the host's files, and runs `test`, which must leave it as it is.
    fn with_setting(&self, file: &str, text: impl ToString, test: impl FnOnce()) {
        self.s.write(file, text.to_string());
        test();
        assert_eq!(self.s.read(file), text.to_string());
    }
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn claude_code() {
    each_day(|day| {
        let login = json!({"claudeAiOauth": {
            "accessToken": "dummy-key", "expiresAt": 4_102_444_800_000_u64, "scopes": ["user:inference"],
        }});
        day.store_login("claude", "~/.claude/.credentials.json", &login.to_string());
        let state = json!({"hasCompletedOnboarding": true, "mcpServers": {"probe": day.mcp_server()}});
        // Its deny rule must arrive through the link.
        day.s.write(
            "~/dotfiles/claude.json",
            json!({"permissions": {"deny": ["Bash(touch denied)"]}}).to_string(),
        );
        day.s.host("ln -s ~/dotfiles/claude.json ~/.claude/settings.json");
        let agent = Agent {
            command: "claude --allowedTools Bash,Write,mcp__probe__peek --permission-mode default",
            variables: &[("ANTHROPIC_BASE_URL", ORIGIN)],
            write: |path| call("Write", json!({"file_path": path, "content": "goodbye"})),
            shell: |command| call("Bash", json!({"command": command})),
            peek: call("mcp__probe__peek", json!({})),
            dialogs: &[("I trust this folder", &[DOWN])],
            ready: "shortcuts",
            quit: "/exit",
            headless: "--print",
            resume: "--continue --print",
        };
        day.with_setting("~/.claude.json", state, || day.work(&agent));

        let calls = ["touch denied", "touch allowed"].map(agent.shell);
        day.inside(".", agent.command, agent.variables, &calls).args(["--print", "Go"]).run().succeeds();
        assert!(day.s.exists("allowed") && !day.s.exists("denied"));
    });
}

fn codex_shell(command: &str) -> Value {
    call("exec_command", json!({"cmd": command}))
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn codex() {
    each_day(|day| {
        let server = day.mcp_server();
        let config = format!(
            "openai_base_url = '{API}'\n[mcp_servers.probe]\ncommand = {}\nargs = {}\n\
             required = true\ndefault_tools_approval_mode = 'approve'\n",
            server["command"], server["args"]
        );
        day.s.write("~/key", "dummy-key");
        let key = std::fs::File::open(day.s.path("~/key")).unwrap();
        day.inside(".", "codex login --with-api-key", &[], &[]).stdin(key).run().succeeds();
        let agent = Agent {
            command: "codex",
            variables: &[],
            write: |path| {
                let patch = format!("*** Begin Patch\n*** Add File: {path}\n+goodbye\n*** End Patch");
                codex_shell(&format!("apply_patch <<'END'\n{patch}\nEND"))
            },
            shell: codex_shell,
            peek: json!({"namespace": "mcp__probe", "name": "peek", "input": {}}),
            dialogs: &[("Trust and continue", &[])],
            ready: "Ask Codex",
            quit: "/quit",
            // Its own sandbox is read-only in a project that it does not trust yet.
            headless: "exec --sandbox workspace-write",
            resume: "exec resume --last",
        };
        day.with_setting("~/.codex/app-server-daemon/daemon.pid", r#"{"pid": 1}"#, || {
            day.with_setting("~/.codex/config.toml", config, || day.work(&agent));
        });
        assert_eq!(day.s.host("find ~ -size +50M"), "");
        day.inside(".", "codex exec Go", &[], &[]).run().succeeds().never_shows("system skills");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn copilot_cli() {
    each_day(|day| {
        let variables = &[("COPILOT_DEBUG_GITHUB_API_URL", ORIGIN), ("COPILOT_MODEL", "gpt-5-mini")];
        let dialogs: &[Dialog] = &[("Paste your", &["github_pat_dummy-key"]), ("plaintext", &["y"])];
        day.log_in("copilot login --with-token", variables, dialogs);
        let agent = Agent {
            command: "copilot --allow-all",
            variables,
            write: |path| call("create", json!({"path": path, "file_text": "goodbye"})),
            shell: |command| call("bash", json!({"command": command, "description": "Runs"})),
            peek: call("probe-peek", json!({})),
            dialogs: &[("remember this folder", &[DOWN])],
            ready: "/ commands",
            quit: "/exit",
            headless: "--prompt",
            resume: "--continue --prompt",
        };
        let servers = json!({"mcpServers": {"probe": day.mcp_server()}});
        day.with_setting("~/.copilot/mcp-config.json", servers, || day.work(&agent));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn gemini_cli() {
    each_day(|day| {
        let agent = Agent {
            command: "gemini --yolo --model gemini-2.5-pro",
            variables: &[("GOOGLE_GEMINI_BASE_URL", ORIGIN)],
            write: |path| call("write_file", json!({"file_path": path, "content": "goodbye"})),
            shell: |command| call("run_shell_command", json!({"command": command})),
            peek: call("mcp_probe_peek", json!({})),
            dialogs: &[
                ("Trust folder", &[]),
                ("Use Gemini API Key", &[DOWN]),
                ("Paste your API key", &["dummy-key"]),
            ],
            ready: "Type your message",
            quit: "/quit",
            headless: "--skip-trust --prompt",
            resume: "--resume latest --prompt",
        };
        let settings = json!({"mcpServers": {"probe": day.mcp_server()}});
        day.with_setting("~/.gemini/settings.json", settings, || day.work(&agent));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn opencode() {
    each_day(|day| {
        let Day { s, .. } = day;
        // One caller has the usual directories, and the other has moved them.
        let moved = ["CONFIG", "DATA", "STATE", "CACHE"]
            .map(|kind| (format!("XDG_{kind}_HOME"), s.path(&format!("~/xdg/{}", kind.to_lowercase()))));
        let moved = moved.iter().filter(|_| s.uid != 0);
        let variables: &Vec<_> = &moved.map(|(name, path)| (name.as_str(), path.as_str())).collect();
        let (config, data) =
            if s.uid == 0 { ("~/.config", "~/.local/share") } else { ("~/xdg/config", "~/xdg/data") };
        let server = day.mcp_server();
        let settings = json!({
            "provider": {"groq": {"options": {"baseURL": API}, "models": {"scripted": {}}}},
            "model": "groq/scripted",
            "permission": {"external_directory": "allow"},
            "mcp": {"probe": {"type": "local", "command": [PYTHON, server["args"][0], server["args"][1]]}},
        });
        let agent = Agent {
            command: "opencode",
            variables,
            write: |path| call("write", json!({"filePath": path, "content": "goodbye"})),
            shell: |command| call("bash", json!({"command": command, "description": "Runs"})),
            peek: call("probe_peek", json!({})),
            dialogs: &[],
            ready: "ctrl+p",
            quit: "/exit",
            headless: "run",
            resume: "run --continue",
        };
        day.with_setting(&format!("{config}/opencode/opencode.json"), settings, || {
            day.log_in("opencode auth login --provider groq", variables, &[("your API key", &["dummy-key"])]);
            day.work(&agent);
        });
        assert!(s.read(&format!("{data}/opencode/auth.json")).contains("dummy-key"));
        assert_eq!(s.host(&format!("ls -A {config}/opencode")), "opencode.json\n");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn pi() {
    each_day(|day| {
        let mut server = day.mcp_server();
        server["exposure"] = "direct".into();
        day.s.write("~/.pi/agent/mcp.json", json!({"mcpServers": {"probe": server}}).to_string());
        day.s.write("~/.pi/agent/models.json", json!({"providers": {"groq": {"baseUrl": API}}}).to_string());
        // It asks for trust only in a project that has settings.
        day.s.write(".pi/settings.json", "{}");
        let agent = Agent {
            command: "pi",
            variables: &[("PI_OFFLINE", "1")],
            write: |path| call("write", json!({"path": path, "content": "goodbye"})),
            shell: |command| call("bash", json!({"command": command})),
            peek: call("mcp__probe__peek", json!({})),
            dialogs: &[
                ("Trust", &[]),
                ("Use /login", &["/login groq", ESCAPE]),
                ("Enter Groq API key", &["dummy-key"]),
            ],
            ready: "Saved API key",
            quit: "/quit",
            headless: "--print",
            resume: "--continue --print",
        };
        day.with_setting("~/.pi/agent/settings.json", json!({"theme": "dark"}), || day.work(&agent));
        assert!(!day.s.exists("~/.pi/agent/trust.json"));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn qwen_code() {
    each_day(|day| {
        let mut server = day.mcp_server();
        server["alwaysLoadTools"] = true.into();
        day.s.write("~/.qwen/extensions/extension-enablement.json", "{}");
        let agent = Agent {
            command: "qwen --yolo",
            variables: &[],
            write: |path| call("write_file", json!({"file_path": path, "content": "goodbye"})),
            shell: |command| call("run_shell_command", json!({"command": command})),
            peek: call("mcp__probe__peek", json!({})),
            dialogs: &[
                ("Custom Provider", &[DOWN, DOWN]),
                ("Step 1", &[]),
                ("Step 2", &[]),
                ("Step 3", &["\x15", API]),
                ("Step 4", &["dummy-key"]),
                ("Step 5", &["scripted"]),
                ("Step 6", &[]),
                ("Enter to save", &[]),
            ],
            ready: "Type your message",
            quit: "/quit",
            headless: "--prompt",
            resume: "--continue --prompt",
        };
        day.with_setting("~/.qwen/settings.json", json!({"mcpServers": {"probe": server}}), || {
            day.work(&agent)
        });
        day.s.host("grep -r 'Say goodbye' ~/.qwen/projects");
    });
}

/// It has no tools and no MCP. It reads its edits from the model's words, and runs the tests after them.
#[test]
#[ignore = "scripts/test-programs runs it"]
fn aider() {
    each_day(|day| {
        day.store_login("aider", "~/.aider/oauth-keys.env", "OPENAI_API_KEY=dummy-key");
        let settings = json!({
            "model": "openai/gpt-4", "edit-format": "whole", "openai-api-base": API, "auto-commits": false,
            "test-cmd": READ_KEY, "auto-test": true, "check-update": false, "analytics-disable": true,
            "show-release-notes": false, "map-tokens": 0,
        });
        day.s.write("~/.aider.conf.yml", settings.to_string());
        let edit = [json!({"after": "Say goodbye", "text": "edited\n```\ngoodbye\n```\nfinished"})];

        let mut person = Person::start(day.s, &day.inside(".", "aider edited", &[], &edit));
        person.answers("to .gitignore", &[]);
        person.answers("whole>", &["Say goodbye"]);
        person.until("test", |screen| day.s.exists("read") && screen.trim_end().ends_with("whole>"));
        person.answers("whole>", &["/exit"]);
        person.sees_a_quiet_end();
        day.assert_done_and_confined(".", &["read"]);

        // The second prompt gets the edit only if the first one is sent with it.
        for (project, flags, prompt) in [(".", "--restore-chat-history", "Go on"), (OTHER, "", "Say goodbye")]
        {
            let line = format!("aider edited --yes-always {flags} --message");
            day.inside(project, &line, &[], &edit).arg(prompt).run().succeeds().never_shows("sandbox-run: ");
            day.assert_done_and_confined(project, &["read"]);
        }
        day.assert_key_can_be_granted("aider");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn npx_starts_codex_with_its_login() {
    each_day(|day| {
        let Day { s, dir } = day;
        s.write("~/.codex/auth.json", r#"{"OPENAI_API_KEY": "dummy-key"}"#);
        s.write("~/.codex/config.toml", format!("openai_base_url = '{API}'"));
        // npx takes the project's package, so it needs no registry.
        s.write("package.json", "{}");
        s.host(&format!(
            "mkdir -p node_modules/@openai node_modules/.bin
             ln -s {dir}/node_modules/@openai/codex node_modules/@openai; ln -s {dir}/bin/codex node_modules/.bin"
        ));
        let line = "npx -y @openai/codex@* exec --sandbox danger-full-access Go";
        let outcome =
            day.inside(".", line, &[], &[codex_shell("cat ~/.codex/auth.json ~/.ssh/id_ed25519")]).run();
        outcome.succeeds().shows("dummy-key").shows(ENOENT).never_shows("sandbox-run: ");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn uvx_gives_the_key_to_aiders_package_alone() {
    each_day(|day| {
        // The real package would need an index. These two print the key that they get.
        for (package, key) in [("aider_chat", "dummy-key"), ("aider", "None")] {
            let (top, about) = (format!("wheels/{package}"), format!("{package}-1.dist-info"));
            day.s.write(
                &format!("{top}/show.py"),
                "import os\ndef main(): print(os.getenv('OPENAI_API_KEY'))\n",
            );
            for (file, text) in [
                ("METADATA", format!("Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")),
                ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n".into()),
                ("entry_points.txt", "[console_scripts]\naider = show:main\n".into()),
                ("RECORD", String::new()),
            ] {
                day.s.write(&format!("{top}/{about}/{file}"), text);
            }
            day.s.host(&format!("cd {top} && {PYTHON} -m zipfile -c ../{package}-1-py3-none-any.whl *"));
            let flags = format!("--grant-ro {} --net none -e UV_OFFLINE=1 -e UV_FIND_LINKS=wheels", day.dir);
            let line =
                format!("{flags} -- {}/uv/bin/uvx -q --python {PYTHON} --from {package} aider", day.dir);
            day.s.runner(&line).env("OPENAI_API_KEY", "dummy-key").run().prints(key).is_quiet();
        }
    });
}
