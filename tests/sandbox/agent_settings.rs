//! `home.settings`: the files that an agent must write, and that make the host run code.

use serde_json::{Value, json};

use crate::support::*;

const CODEX: &str = "~/.codex/config.toml";
const GEMINI: &str = "~/.gemini/settings.json";
const QWEN: &str = "~/.qwen/settings.json";

#[track_caller]
fn seen(s: &Scratch, flags: &str, file: &str) -> Value {
    serde_json::from_str(&s.sh(flags, &format!("cat {file}")).run().succeeds().is_quiet().stdout).unwrap()
}

#[track_caller]
fn save(s: &Scratch, flags: &str, file: &str, text: impl std::fmt::Display) {
    s.sh(flags, &format!("echo '{text}' > {file}")).run().succeeds().is_quiet();
}

#[test]
fn a_change_lasts_for_the_project_and_the_hosts_changes_still_arrive() {
    each_caller(|s| {
        s.mkdir("../other");
        for (flags, file) in [("-p dev -p gemini", GEMINI), ("-p dev -p qwen", QWEN)] {
            s.write(file, with_bom_and_crlf("{\n// Mine.\n\"both\": 0, \"gone\": 0,\n}"));
            s.sh(flags, &format!("cat {file}")).run().shows("// Mine.");
            save(s, flags, file, json!({"both": 1, "gone": 0, "inside": 1}));
            assert!(s.read(file).contains("// Mine."));
            assert_eq!(seen(s, flags, file), json!({"both": 1, "gone": 0, "inside": 1}));

            s.write(file, json!({"both": 2, "outside": 2}).to_string());
            assert_eq!(seen(s, flags, file), json!({"both": 2, "inside": 1, "outside": 2}));
            assert_eq!(seen(s, &format!("{flags} --cwd ../other"), file), json!({"both": 2, "outside": 2}));
        }
        assert_eq!(s.host("grep -rl '\"both\":1' ~/.cache/sandbox-run/*/replaced | wc -l"), "2\n");
    });
}

#[test]
fn a_login_reaches_every_project_and_nothing_else_does() {
    each_caller(|s| {
        s.mkdir("../other");
        let (here, there) = ("-p dev -p qwen", "-p dev -p qwen --cwd ../other");
        s.write(QWEN, "{}");
        assert_eq!(seen(s, there, QWEN), json!({}));
        save(s, here, QWEN, json!({"env": {"A_API_KEY": "first", "NODE_OPTIONS": "-r x"}, "hooks": {}}));
        for flags in [there, "-p review -p qwen"] {
            assert_eq!(seen(s, flags, QWEN), json!({"env": {"A_API_KEY": "first"}}));
        }
        assert_eq!(s.read(QWEN), "{}");
        s.sh("--grant ~", "grep -r first ~/.cache").run().never_shows("A_API_KEY");

        save(s, there, QWEN, json!({"env": {"A_API_KEY": "second"}}));
        assert_eq!(seen(s, here, QWEN)["env"], json!({"A_API_KEY": "second", "NODE_OPTIONS": "-r x"}));
        save(s, there, QWEN, "{}");
        assert_eq!(seen(s, here, QWEN)["env"], json!({"NODE_OPTIONS": "-r x"}));
        s.write(QWEN, json!({"env": {"A_API_KEY": "the host's"}}).to_string());
        assert_eq!(seen(s, here, QWEN)["env"]["A_API_KEY"], "the host's");
    });
}

#[test]
fn aiders_login_lasts_and_its_options_stay_in_the_project() {
    each_caller(|s| {
        s.mkdir("../other");
        let file = "~/.aider/oauth-keys.env";
        save(s, "-p dev -p aider", file, "AIDER_LINT_CMD=x\nOPENROUTER_API_KEY=\"key\"");
        s.sh("-p dev -p aider --cwd ../other", &format!("cat {file}"))
            .run()
            .prints("OPENROUTER_API_KEY=\"key\"");
        assert!(!s.exists(file));
    });
}

#[test]
fn a_kill_loses_no_change_and_half_a_file_is_not_kept() {
    each_caller(|s| {
        let flags = "-p dev -p gemini";
        s.write(GEMINI, r#"{"a": 0}"#);
        for (text, expected) in [(r#"{"a": 1}"#, 1), (r#"{"a": "#, 0)] {
            let script = format!("echo '{text}' > {GEMINI}; echo ready; cat");
            s.sh(flags, &script).start().kill().dies_by(libc::SIGKILL);
            assert_eq!(seen(s, flags, GEMINI), json!({"a": expected}));
        }
    });
}

#[test]
fn codex_keeps_its_background_server_off_and_sees_its_own_mistakes() {
    each_caller(|s| {
        let show = || s.sh("-p dev -p codex", &format!("cat {CODEX}")).run();
        s.write(CODEX, "model = 'mine'\n[features]\ndaemon_auto_start = true\nother = true\n");
        show().shows("mine").shows("daemon_auto_start = false").shows("other = true");
        s.write(CODEX, "model = ");
        show().prints("model = ");
    });
}

#[test]
fn every_kind_of_run_starts_with_the_settings() {
    each_caller(|s| {
        for (agent, file) in [("gemini", GEMINI), ("qwen", QWEN)] {
            s.write(file, r#"{"a": 0}"#);
            let change = format!("cat {file} && echo {{}} > {file}");
            for flags in ["", &format!("-p dev -p {agent}"), &format!("-p review -p {agent}")] {
                let script =
                    format!("sandbox-run {flags} -- sh -c '{change}' && cat {file} && rm -rf ~/.cache/*");
                s.sh(&format!("-p dev -p {agent}"), &script).run().prints(r#"{"a": 0}{"a": 0}"#).is_quiet();
            }
            for flags in ["-p review", "-p review", "-p review --grant ~", "-p dev --session one"] {
                s.sh(&format!("{flags} -p {agent}"), &change).run().prints(r#"{"a": 0}"#).is_quiet();
            }
            assert_eq!(s.read(file), r#"{"a": 0}"#);
        }
    });
}

#[test]
fn a_home_below_a_private_directory_has_its_settings() {
    each_caller(|s| {
        let home = tempfile::tempdir_in("/var/tmp").unwrap();
        std::os::unix::fs::chown(&home, Some(s.uid), Some(s.gid)).unwrap();
        s.write(&format!("{}/.gemini/settings.json", home.path().display()), r#"{"a": 0}"#);
        s.sh("-p dev -p gemini", &format!("cat {GEMINI}"))
            .env("HOME", home.path())
            .run()
            .prints(r#"{"a": 0}"#);
    });
}

#[test]
fn with_landlock_alone_an_agent_that_has_its_own_directory_gets_its_settings() {
    each_caller(|s| {
        s.write(QWEN, r#"{"a": 0}"#);
        let script = format!("cat {QWEN} && echo {{}} > {QWEN}");
        s.sh("-p dev -p qwen --isolation landlock", &script).run().prints(r#"{"a": 0}"#);
        assert_eq!(s.read(QWEN), r#"{"a": 0}"#);
    });
}

#[test]
fn the_users_guards_hold_for_the_copy_too() {
    each_caller(|s| {
        for (agent, file) in [("gemini", GEMINI), ("qwen", QWEN)] {
            s.write(file, r#"{"key": "secret"}"#);
            let (flags, read) = (format!("-p dev -p {agent}"), format!("cat {file}"));
            s.sh(&flags, &read).run().shows("secret");
            s.sh("", "grep -rs secret ~").run().never_shows("key");
            s.sh(&format!("{flags} --hide {file}"), &read).run().exits(1).never_shows("secret");
            for more in [format!("--protect {file}"), format!("--home-rw .{agent} --protect {file}")] {
                s.sh(&format!("{flags} {more}"), &format!("{read}; tee {file}"))
                    .run()
                    .shows("secret")
                    .fails_with(EROFS);
            }
        }
    });
}

#[test]
fn a_link_into_dotfiles_is_copied_and_one_to_a_key_is_not() {
    each_caller(|s| {
        s.write("~/.ssh/id", "secret");
        s.write("~/dotfiles/a.json", r#"{"a": 0}"#);
        for (flags, file) in [("-p dev -p gemini", GEMINI), ("-p dev -p qwen", QWEN)] {
            s.host(&format!("mkdir $(dirname {file}) && ln -s ~/.ssh/id {file}"));
            s.sh(flags, &format!("cat {file}")).run().fails_with(ENOENT).never_shows("secret");
            s.host(&format!("ln -sf ../dotfiles/a.json {file}"));
            assert_eq!(seen(s, flags, file), json!({"a": 0}));
            save(s, flags, file, "{}");
            assert_eq!(s.read(file), r#"{"a": 0}"#);
        }
    });
}

#[test]
fn a_link_in_place_of_the_copy_is_not_followed() {
    each_caller(|s| {
        s.write("~/private.json", r#"{"key": "secret"}"#);
        s.sh("-p dev -p qwen", &format!("ln -s ~/private.json {QWEN}")).run().succeeds();
        s.write(QWEN, r#"{"a": 0}"#);
        assert_eq!(seen(s, "-p dev -p qwen", QWEN), json!({"a": 0}));
        assert_eq!(s.read("~/private.json"), r#"{"key": "secret"}"#);
    });
}
