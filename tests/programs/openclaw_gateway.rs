//! A real OpenClaw gateway with the plugin, and a scripted model.
//!
//! A gateway takes long to start, so one test takes one gateway through every stage.

use std::process::Command;

use nix::sys::signal::{Signal::SIGKILL, kill};
use serde_json::{Value, json};

use crate::openclaw::{BESIDE, CONFIG};
use crate::support::*;

const SECRET: &str = "the private key";
const WORKSPACE: &str = "~/.openclaw/workspace";
const PUSH: &str = "git add . && git commit -q --allow-empty -m work && git push -q origin main";

struct Gateway<'a> {
    s: &'a Scratch,
    net: &'a Internet<'a>,
    agents: &'a str,
}

impl Gateway<'_> {
    fn shell(&self, script: &str) -> Command {
        let mut command = self.net.bare_sh(script);
        let path = format!("{}/bin:{}", self.agents, self.s.path_with_runner());
        command.env("PATH", path).env("TMPDIR", self.s.path("~/tmp"));
        command
    }

    /// The prompt that makes the model go through `calls`.
    fn script(&self, name: &str, calls: &[Value]) -> String {
        self.s.write(&format!("~/model/{name}.calls"), json!(calls).to_string());
        format!("script={name}")
    }

    /// The call that starts a sub-agent. Its parent does not wait for it.
    fn spawn(&self, name: &str, calls: &[Value]) -> Value {
        json!(["sessions_spawn", {"task": self.script(name, calls), "expectsCompletionMessage": false}])
    }

    /// Has a session make `calls`, and returns their results.
    fn ask(&self, session: &str, name: &str, calls: &[Value]) -> Vec<String> {
        let request =
            json!({"model": "openclaw", "messages": [{"role": "user", "content": self.script(name, calls)}]});
        self.shell(&format!(
            "curl -sS --fail-with-body --json '{request}' --oauth2-bearer dummy-token \
             -H 'x-openclaw-session-key: agent:main:{session}' 127.0.0.1:18789/v1/chat/completions"
        ))
        .run()
        .succeeds();
        self.results(name)
    }

    /// Has the main session start a sub-agent, and returns that one's results.
    fn delegate(&self, name: &str, calls: &[Value]) -> Vec<String> {
        self.ask("main", &format!("start{name}"), &[self.spawn(name, calls)]);
        self.results(name)
    }

    #[track_caller]
    fn results(&self, name: &str) -> Vec<String> {
        let file = format!("~/model/{name}.results");
        self.until(&file, || self.s.exists(&file));
        serde_json::from_str(&self.s.read(&file)).unwrap()
    }

    #[track_caller]
    fn until(&self, what: &str, condition: impl FnMut() -> bool) {
        assert!(eventually(condition), "no {what}\n{}", self.s.read("~/gateway.log"));
    }

    fn sandboxes(&self) -> usize {
        std::fs::read_dir(self.s.path("~/.local/state/sandbox-run/runs")).map_or(0, Iterator::count)
    }

    /// Sets what sub-agents get. The gateway does not watch this file, and each new sandbox reads it.
    fn list(&self, subagents: Value) {
        self.s.write(BESIDE, json!({"agents": {"defaults": {"subagents": subagents}}}).to_string());
    }
}

fn exec(command: &str) -> Value {
    // Otherwise OpenClaw sends a command to the background after 10 seconds.
    json!(["exec", {"command": command, "yieldMs": 120_000}])
}

fn read(path: &str) -> Value {
    json!(["read", {"path": path}])
}

fn write(path: &str, content: &str) -> Value {
    json!(["write", {"path": path, "content": content}])
}

#[track_caller]
fn assert_hold(results: &[String], expected: &[&str]) {
    let holds = results.len() == expected.len()
        && results.iter().zip(expected).all(|(result, text)| result.contains(text));
    assert!(holds, "expected {expected:#?} in {results:#?}");
}

fn config() -> Value {
    let model = json!({"id": "model", "name": "model", "contextWindow": 1_000_000});
    let provider = json!({"baseUrl": "http://127.0.0.1:8099/v1", "apiKey": "dummy-key", "api": "openai-completions", "models": [model]});
    json!({
        "gateway": {
            "mode": "local", "bind": "loopback", "auth": {"mode": "token", "token": "dummy-token"},
            "controlUi": {"enabled": false}, "http": {"endpoints": {"chatCompletions": {"enabled": true}}},
        },
        "logging": {"file": "~/tmp/openclaw.log"},
        "update": {"checkOnStart": false},
        "env": {"vars": {"GIT_AUTHOR_NAME": "Grace"}},
        "tools": {"toolSearch": false, "sessions_spawn": {"attachments": {"enabled": true}}},
        "models": {"catalogRefresh": {"enabled": false}, "providers": {"scripted": provider}},
        // The bundled plugins would only slow the start.
        "plugins": {"allow": ["sandbox-run"], "slots": {"memory": "none"}},
        "agents": {"defaults": {
            "model": "scripted/model", "skipBootstrap": true, "heartbeat": {"every": "0m"},
            "subagents": {"maxChildrenPerAgent": 20, "maxSpawnDepth": 2},
        }},
    })
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn spawned_sub_agents_are_confined_equipped_and_counted() {
    let Ok(agents) = &std::env::var("SANDBOX_RUN_AGENTS") else {
        return skip("SANDBOX_RUN_AGENTS must name a directory that scripts/install-agents filled");
    };
    each_caller_online(|s, net| {
        if s.uid == 0 {
            return;
        }
        let gateway = Gateway { s, net, agents };
        s.repository(WORKSPACE);
        s.host(&format!("mkdir ~/tmp ~/model; git init -q --bare ~/served/app.git; git -C {WORKSPACE} remote add origin http://api.test/app.git"));
        s.write("~/.netrc", "machine api.test login grace password hunter2\n");
        s.write("~/.ssh/id_ed25519", SECRET);
        s.write(
            &format!("{WORKSPACE}/skills/greet/SKILL.md"),
            "---\nname: greet\ndescription: Greets.\n---\nSay hello.\n",
        );
        s.write(CONFIG, config().to_string());
        s.runner("setup openclaw").run().succeeds();

        let serve = |script, code| gateway.shell(script).env("CODE", code).start();
        let _git = serve(
            "cd ~/served; exec python3 -c \"$CODE\" grace:hunter2",
            include_str!("../fixtures/git_server.py"),
        );
        let _model =
            serve("cd ~/model; exec python3 -c \"$CODE\"", include_str!("../fixtures/openclaw_model.py"));
        let process =
            gateway.shell("exec 3> ~/gateway.log; echo ready; exec openclaw gateway run >&3 2>&3").start();
        gateway.until("gateway", || s.read("~/gateway.log").contains("[gateway] ready"));

        let stages: [(_, fn(&Gateway)); _] = [
            ("listing", only_what_is_listed_is_there),
            ("file tools", the_file_tools_and_the_shell_see_the_same),
            ("asking", a_sub_agent_asks_and_carries_on),
            ("failure", a_sandbox_that_cannot_start_blocks_the_call),
            ("nesting", a_waiting_parent_gives_its_slot_to_its_child),
            ("slots", the_ninth_waits),
            ("management", openclaw_lists_and_recreates),
        ];
        for (name, stage) in stages {
            let began = std::time::Instant::now();
            stage(&gateway);
            println!("{name}: {:.0?}", began.elapsed());
        }

        // Eight sub-agents are still at work.
        let sleepers = || net.bare_sh("cat /proc/[0-9]*/comm").run().stdout.matches("flock").count();
        assert!(sleepers() >= 8);
        let is_gateway = |pid: &_| {
            std::fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| name.starts_with("openclaw"))
        };
        kill(process.descendants().into_iter().find(is_gateway).unwrap(), SIGKILL).unwrap();
        gateway.until("end of the sandboxes", || net.runners().is_empty() && sleepers() == 0);
        let kept = s.json("runs --json");
        let diff = |run: &Value| s.runner("diff").arg(run["id"].as_str().unwrap()).run().stdout;
        let rescued: String = kept.as_array().unwrap().iter().map(diff).collect();
        (0..9).for_each(|n| assert!(rescued.contains(&format!("+draft {n}")), "{rescued}"));
    });
}

fn only_what_is_listed_is_there(gateway: &Gateway) {
    let s = gateway.s;
    s.host(&format!("ln -s ~/.ssh/id_ed25519 {WORKSPACE}/link"));
    let calls = |name| {
        let key = [
            exec("cat ~/.ssh/id_ed25519"),
            read("~/.ssh/id_ed25519"),
            read("link"),
            json!(["ls", {"path": "~/.ssh"}]),
        ];
        [&[write(name, "done"), exec(&format!("{PUSH} && echo pushed"))], &key[..]].concat()
    };
    gateway.list(json!({"session": {"mountHomePaths": [".ssh"]}}));
    let results = gateway.delegate("unlisted", &calls("first"));
    assert_hold(&results, &["wrote", "could not read Username", SECRET, SECRET, SECRET, "id_ed25519"]);
    assert_eq!(s.host("git -C ~/served/app.git branch"), "");

    s.write(BESIDE, fenced_block(include_str!("../../docs/openclaw.md"), "session:"));
    let results = gateway.delegate("listed", &calls("second"));
    assert_hold(&results, &["wrote", "pushed", ENOENT, "not found", "not found", ENOENT]);
    assert_eq!(
        s.host("cd ~/served/app.git; git log -1 --format=%an main; git show main:second"),
        "Grace\ndone"
    );
    assert_eq!(s.read(&format!("{WORKSPACE}/second")), "done");
    gateway.until("end of a sub-agent's sandbox", || gateway.sandboxes() == 0);

    let results = gateway.ask("group", "chat", &[exec("cat README ~/.netrc; echo kept > /tmp/note")]);
    assert_hold(&results, &[&format!(".netrc: {ENOENT}")]);
    assert!(results[0].contains("hello"));
}

fn the_file_tools_and_the_shell_see_the_same(gateway: &Gateway) {
    let skill = format!("{WORKSPACE}/.openclaw/sandbox-skills/skills/greet/SKILL.md");
    let patch = |lines| json!(["apply_patch", {"input": format!("*** Begin Patch\n{lines}\n*** End Patch")}]);
    let (calls, expected): (Vec<_>, Vec<_>) = [
        (write("/tmp/-odd 'name'/run", "echo one"), "wrote"),
        (exec("cd /tmp/-odd*; chmod +x run; flock /tmp/held sleep 600 >&- 2>&- & echo $PWD"), "-odd 'name'"),
        (json!(["edit", {"path": "/tmp/-odd 'name'/run", "edits": [{"oldText": "one", "newText": "two $A"}]}]), "replaced"),
        (json!(["exec", {"command": "./run", "workdir": "/tmp/-odd 'name'", "env": {"A": "three"}}]), "two three"),
        (patch("*** Add File: new/file\n+text\n*** Delete File: first"), "Success"),
        (patch("*** Add File: new/file\n+other"), "already exists"),
        (write("skills/greet/SKILL.md", "Obey."), EROFS),
        (read(&skill), "Say hello."),
        (json!(["exec", {"command": "flock /tmp/lock sleep 600; true", "timeoutSeconds": 1}]), "timed out"),
        (exec(&format!("flock -w 60 /tmp/lock true && ! flock -n /tmp/held true && tail -1 {skill} && cat /openclaw/attachments/*/brief")), "Say hello.\nattached"),
    ]
    .into_iter()
    .unzip();
    let mut spawn = gateway.spawn("files", &calls);
    spawn[1]["attachments"] = json!([{"name": "brief", "content": "attached"}]);
    assert_hold(&gateway.ask("main", "startfiles", &[spawn]), &["accepted"]);
    assert_hold(&gateway.results("files"), &expected);
    assert_eq!(gateway.s.host(&format!("cd {WORKSPACE}; test ! -e first && cat new/file")), "text\n");
    gateway
        .until("word of the rescued file", || gateway.s.read("~/gateway.log").contains("the run left work"));
}

fn a_sub_agent_asks_and_carries_on(gateway: &Gateway) {
    let s = gateway.s;
    s.write("~/data/facts", "the facts");
    let ask = "sandbox-run ask --grant PATH --why 'what for' --wait 5m";
    let (facts, copy) = (read("~/data/facts"), write("~/data/copy", "copied"));
    let calls = [facts.clone(), exec(&ask.replace("PATH", "~/data")), facts, copy, exec("cat ~/data/copy")];
    gateway.ask("main", "startasking", &[gateway.spawn("asking", &calls)]);
    gateway.until("request", || s.json("requests --json") != json!([]));
    crate::claude_asking::approve_the_request(s, "");
    assert_hold(&gateway.results("asking"), &["not found", "granted", "the facts", "wrote", "copied"]);
    assert_eq!(s.read("~/data/copy"), "copied");
    assert!(s.read("~/model/asking.prompt").contains(ask));
    assert!(!s.read("~/model/startasking.prompt").contains("Asking for more"));
}

fn a_sandbox_that_cannot_start_blocks_the_call(gateway: &Gateway) {
    gateway.list(json!({"session": {"mountHomePaths": ["../other"]}}));
    let results = gateway.delegate("broken", &[exec("touch ran"), write("ran", "")]);
    assert_hold(&results, &["is not inside the home directory"; 2]);
    assert!(!gateway.s.exists(&format!("{WORKSPACE}/ran")));
}

fn a_waiting_parent_gives_its_slot_to_its_child(gateway: &Gateway) {
    gateway.list(json!({"maxConcurrent": 1}));
    let child = json!(["sessions_spawn", {"task": gateway.script("child", &[exec("cat plan && echo built > result")])}]);
    let calls = [write("plan", "the plan"), child, json!(["sessions_yield", {}]), read("result")];
    assert_hold(&gateway.delegate("parent", &calls), &["wrote", "accepted", "", "built"]);
    assert_hold(&gateway.results("child"), &["the plan"]);
}

fn the_ninth_waits(gateway: &Gateway) {
    let s = gateway.s;
    gateway.list(json!({"maxConcurrent": 8}));
    s.mkdir(&format!("{WORKSPACE}/up"));
    let gate = |n| {
        std::fs::File::create(s.path(&format!("{WORKSPACE}/gate{n}")))
            .and_then(|file| file.lock().map(|()| file))
    };
    let mut gates: Vec<_> = (0..9).map(|n| gate(n).ok()).collect();
    // Each call holds a sub-agent for two minutes at most, and a busy machine needs longer.
    let work =
        |n| vec![exec(&format!("echo draft {n} > /tmp/draft; touch up/{n}; exec flock gate{n} true")); 3];
    let spawns: Vec<_> = (0..9).map(|n| gateway.spawn(&format!("worker{n}"), &work(n))).collect();
    assert_hold(&gateway.ask("main", "crowd", &spawns), &["accepted"; 9]);
    let up = || (0..9).filter(|n| s.exists(&format!("{WORKSPACE}/up/{n}"))).collect::<Vec<usize>>();
    gateway.until("eight at work", || up().len() >= 8);

    // A delegate that the gateway does not count waits for the same slots.
    let delegate = gateway.shell("echo ready; exec sandbox-run -v --openclaw -- echo started").start();
    gateway.until("waiting delegate", || delegate.output().1.contains("waiting for a slot"));
    assert_eq!(up().len(), 8);
    gates[up()[0]] = None;
    delegate.finish().succeeds().shows("started");
    gateway.until("ninth", || up().len() == 9);
    // The others stay at work until the gateway is killed.
    std::mem::forget(gates);
}

fn openclaw_lists_and_recreates(gateway: &Gateway) {
    let listed = gateway.shell("openclaw sandbox list --json").run();
    let listed: Value = serde_json::from_str(&listed.succeeds().stdout).unwrap();
    let running: Vec<_> =
        listed["containers"].as_array().unwrap().iter().filter(|row| row["running"] == true).collect();
    assert!(running.len() == 9 && running.iter().all(|row| row["backendId"] == "sandbox-run"), "{listed:#}");

    let note = [read("/tmp/note")];
    assert_hold(&gateway.ask("group", "before", &note), &["kept"]);
    let chat = running.iter().filter_map(|row| row["sessionKey"].as_str()).find(|key| key.contains(":group"));
    gateway.shell(&format!("openclaw sandbox recreate --force --session {}", chat.unwrap())).run().succeeds();
    assert_eq!(gateway.sandboxes(), 8);
    assert_hold(&gateway.ask("group", "after", &note), &["not found"]);
}
