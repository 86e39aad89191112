//! `setup openclaw` edits the config, and `--remove` takes that back.

use serde_json::{Value, json};

use crate::openclaw::CONFIG;
use crate::support::*;

const PLUGIN: &str = "~/.openclaw/extensions/sandbox-run";

const UNTIDY: &str = "// Mine.\n{\n\tgateway: {port: 0x10, 'auth': {token: '${UNSET}'},}, /* kept */\n\
    \tplugins: {allow: ['other' /* why */], entries: {}, load: null},\n\
    \tagents: {},\n\
    \tagents: {defaults: {sandbox: {mode: 'off' // for now\n\t}}},\n}";

fn setup(s: &Scratch, flags: &str) -> Outcome {
    s.runner(&format!("setup openclaw {flags}")).run()
}

fn config(s: &Scratch) -> Value {
    json5::from_str(s.read(CONFIG).trim_start_matches('\u{feff}')).unwrap()
}

#[test]
fn it_keeps_the_rest_can_be_repeated_and_is_removed_byte_for_byte() {
    each_caller(|s| {
        for before in [UNTIDY, &with_bom_and_crlf(UNTIDY), "{}", "", "{\"a\":[1,2]}"] {
            s.write(CONFIG, before);
            let printed = setup(s, "--print").succeeds().stdout.clone();
            assert!(s.read(CONFIG) == before && !s.exists(PLUGIN));

            setup(s, "").succeeds().says("restart the gateway");
            assert_eq!(s.read(CONFIG), printed);
            let after = config(s);
            assert_eq!(
                after["agents"]["defaults"]["sandbox"],
                json!({"mode": "non-main", "backend": "sandbox-run", "scope": "session", "workspaceAccess": "rw"})
            );
            assert_eq!(after["plugins"]["load"]["paths"], json!([s.path(PLUGIN)]));
            if before.contains("gateway") {
                assert_eq!(after["plugins"]["allow"], json!(["other", "sandbox-run"]));
                for kept in [
                    "// Mine.",
                    "{port: 0x10, 'auth': {token: '${UNSET}'},}, /* kept */",
                    "/* why */",
                    "// for now",
                ] {
                    assert!(printed.contains(kept), "{printed}");
                }
            } else {
                assert!(after["plugins"]["allow"].is_null());
            }
            setup(s, "").succeeds().says("already").never_shows("restart");
            assert_eq!(s.read(CONFIG), printed);

            assert_eq!(setup(s, "--remove --print").succeeds().stdout, before);
            assert!(s.read(CONFIG) == printed && s.exists(PLUGIN));
            setup(s, "--remove").succeeds();
            setup(s, "--remove").succeeds().says("nothing to remove");
            assert_eq!(s.read(CONFIG), before);
            assert_eq!(s.host("ls -A ~/.openclaw; find ~/.local/state -type f"), "openclaw.json\n");
        }
    });
}

#[test]
fn what_was_edited_since_stays_when_it_is_removed() {
    each_caller(|s| {
        let before = json!({"agents": {"defaults": {"sandbox": {"mode": "off", "scope": "session"}}}, "plugins": {"load": {}}});
        for is_repeated in [false, true] {
            s.write(CONFIG, before.to_string());
            setup(s, "").succeeds();
            let edited = s.read(CONFIG).replace("\"rw\"", "'ro', /* mine */ docker: {network: 'none'}");
            s.write(CONFIG, &edited);
            if is_repeated {
                s.write(CONFIG, edited.replace("\"enabled\": true", "\"enabled\": false"));
                setup(s, "").succeeds();
                assert_eq!(s.read(CONFIG), edited);
            }
            setup(s, "--remove").succeeds();
            let sandbox = json!({"mode": "off", "scope": "session", "workspaceAccess": "ro", "docker": {"network": "none"}});
            assert_eq!(config(s)["agents"]["defaults"]["sandbox"], sandbox);
            assert_eq!(config(s)["plugins"]["load"], json!({}));
            assert!(s.read(CONFIG).contains("/* mine */"));
        }

        // As on another machine, to which only the config was copied.
        s.write(CONFIG, "{a: 1}");
        setup(s, "").succeeds();
        s.host("rm -r ~/.local/state");
        setup(s, "--remove").succeeds();
        assert_eq!(config(s), json!({"a": 1}));
    });
}

#[test]
fn the_list_of_allowed_plugins_is_never_widened() {
    each_caller(|s| {
        for allow in [json!([]), json!(["sandbox-run"]), json!(["sandbox-run", "other"])] {
            for suffix in ["", "// Edited.\n"] {
                s.write(CONFIG, json!({"plugins": {"allow": allow}}).to_string());
                setup(s, "").succeeds();
                assert_eq!(config(s)["plugins"]["allow"], allow);
                s.write(CONFIG, s.read(CONFIG) + suffix);
                setup(s, "--remove").succeeds();
                assert_eq!(config(s), json!({"plugins": {"allow": allow}}));
            }
        }
    });
}

#[test]
fn it_makes_a_missing_file_and_follows_a_link() {
    each_caller(|s| {
        setup(s, "").succeeds();
        assert_eq!(s.host(&format!("stat -c %a {CONFIG}")), "600\n");
        let sources = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/openclaw")).unwrap();
        for name in sources.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
            assert!(!name.ends_with(".js") || s.exists(&format!("{PLUGIN}/{name}")), "{name}");
        }
        let sources = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/node/src")).unwrap();
        for name in sources.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
            assert!(name == "claude-agent-sdk.ts" || s.exists(&format!("{PLUGIN}/client/{name}")), "{name}");
        }
        setup(s, "--remove").succeeds();
        assert!(!s.exists(CONFIG) && !s.exists(PLUGIN));

        s.write("~/dotfiles/openclaw.json", "{}\n");
        s.host(&format!("chmod 640 ~/dotfiles/openclaw.json; ln -s ../dotfiles/openclaw.json {CONFIG}"));
        for (flags, is_there) in [("", true), ("--remove", false)] {
            setup(s, flags).succeeds();
            assert_eq!(s.read("~/dotfiles/openclaw.json").contains("sandbox-run"), is_there);
            assert_eq!(s.host(&format!("test -L {CONFIG} && stat -Lc %a {CONFIG}")), "640\n");
        }

        s.runner("setup openclaw").env("OPENCLAW_HOME", "~/service").run().succeeds();
        assert!(s.exists("~/service/.openclaw/extensions/sandbox-run/index.js"));
        assert!(s.read("~/service/.openclaw/openclaw.json").contains("sandbox-run"));
    });
}

#[test]
fn it_widens_no_sandbox_and_names_what_stays_outside() {
    each_caller(|s| {
        s.write(
            "~/.openclaw/agents.json5",
            "{defaults: {sandbox: {mode: 'all'}}, entries: {free: {sandbox: {mode: 'off'}}}}",
        );
        s.write(CONFIG, "{agents: {$include: 'agents.json5'}, tools: {exec: {host: 'gateway'}}}");
        setup(s, "").succeeds().says("agent free sets sandbox.mode to off").says("tools.exec.host");
        assert_eq!(
            config(s)["agents"],
            json!({"$include": "agents.json5", "defaults": {"sandbox": {"backend": "sandbox-run", "docker": {"network": "none"}}}})
        );
    });
}

#[test]
fn a_file_that_it_cannot_use_is_left_alone() {
    each_caller(|s| {
        for (text, cause) in [
            (&b"{\n  a: 1\n  b: 2}"[..], "openclaw.json:3:"),
            (b"{a: 1", "openclaw.json:1:"),
            (b"[]", "object"),
            (b"{a: '\xff'}", "UTF-8"),
            (b"{plugins: 7}", "plugins: it must be an object"),
            (b"{plugins: {load: {paths: 'one'}}}", "plugins.load.paths: it must be a list"),
            (b"{plugins: {enabled: false}}", "plugins.enabled"),
            (b"{plugins: {deny: ['sandbox-run']}}", "plugins.deny"),
            (b"{$include: 'absent.json'}", "absent.json"),
            ("{a:".repeat(100_000).as_bytes(), "nest"),
        ] {
            s.write(CONFIG, text);
            setup(s, "").is_refused(&[cause]);
            assert!(std::fs::read(s.path(CONFIG)).unwrap() == text && !s.exists(PLUGIN));
        }
        s.write(CONFIG, "{a: 1");
        setup(s, "--remove").is_refused(&["openclaw.json:1:"]);
        s.write(CONFIG, "{}");
        s.sh("", "sandbox-run setup openclaw").run().is_refused(&["inside a sandbox"]);
        if s.uid != 0 {
            s.host(&format!("chmod 400 {CONFIG}"));
            setup(s, "").exits(125).says(EACCES);
            s.host(&format!("chmod 600 {CONFIG}"));
        }
        setup(s, "").succeeds();
    });
}
