//! A variable that moves a tool's directory moves our grant, our cache and our guards with it.

use crate::support::*;
use crate::toolchains::write_program;

/// In one of the home's hidden directories, elsewhere in the home, and outside it.
const PLACES: [&str; 3] = ["~/.xdg", "~/xdg", "~/../data"];

#[test]
fn moved_base_directories_show_the_same_files_and_can_be_written() {
    each_caller(|s| {
        for top in PLACES {
            let at = |name: &str| s.host(&format!("realpath -m {top}/{name}")).trim().to_owned();
            let variables = ["CONFIG", "DATA", "STATE"].map(|name| (format!("XDG_{name}_HOME"), at(name)));
            write_program(s, &at("DATA/uv/python/3/bin/python"), "#!/bin/sh\necho ran");
            s.write(&at("CONFIG/git/config"), "[include]\npath = more\n");
            s.write(&at("CONFIG/git/more"), "[user]\nname = Ada\n");
            for secret in ["CONFIG/gh/hosts.yml", "CONFIG/other", "DATA/uv/credentials/a", "STATE/history"] {
                s.write(&at(secret), "hunter2");
            }
            let script = "set -e; $XDG_DATA_HOME/uv/python/3/bin/python; git config user.name
                for dir in $XDG_CONFIG_HOME $XDG_DATA_HOME $XDG_STATE_HOME; do
                    ! grep -rs hunter2 $dir || exit; mkdir -p $dir/tool; echo text > $dir/tool/file
                done";
            for runner in ["", "sandbox-run --", "sandbox-run -p dev --"] {
                let mut command = s.sh("", &format!("{runner} sh -c \"$0\""));
                command.arg(script).envs(variables.clone()).run().prints("ran\nAda").is_quiet();
            }
            assert!(!s.exists(&at("CONFIG/tool")));
        }
    });
}

#[test]
fn a_moved_key_store_is_hidden_in_a_wider_grant_and_fleet_still_names_its_own() {
    each_caller(|s| {
        for file in ["gh/hosts.yml", "gopass/config", "credentials.toml", "other"] {
            s.write(&format!("~/moved/{file}"), "hunter2\n");
        }
        let read = |flags, file| {
            let variables = ["XDG_CONFIG_HOME", "CARGO_HOME"].map(|name| (name, s.path("~/moved")));
            s.sh(flags, &format!("cat ~/moved/{file}")).envs(variables).run()
        };
        read("--grant-ro ~/moved", "other").prints("hunter2");
        read("--grant-ro ~/moved", "gh/hosts.yml").is_denied();
        read("--grant-ro ~/moved", "credentials.toml").is_denied();
        read("-p fleet", "gopass/config").prints("hunter2");
        read("-p dev", "gopass/config").fails_with(ENOENT);
    });
}

#[test]
fn a_moved_login_is_hidden_in_a_wider_grant_from_all_but_its_agent() {
    each_caller(|s| {
        for (agent, variable, login) in [
            ("claude", "CLAUDE_CONFIG_DIR", ".credentials.json"),
            ("codex", "CODEX_HOME", "auth.json"),
            ("gemini", "GEMINI_CLI_HOME", ".gemini/oauth_creds.json"),
            ("opencode", "XDG_DATA_HOME", "opencode/auth.json"),
            ("pi", "PI_CODING_AGENT_DIR", "auth.json"),
        ] {
            let (moved, login) = (s.path(&format!("~/all/{agent}")), format!("~/all/{agent}/{login}"));
            s.write(&login, "hunter2");
            let read = |flags: &str| s.sh(flags, &format!("cat {login}")).env(variable, &moved).run();
            read("--grant ~").is_denied();
            read(&format!("--grant ~ -p dev -p {agent}")).prints("hunter2");
            read(&format!("--grant-ro {}", login.rsplit_once('/').unwrap().0)).prints("hunter2");
        }
    });
}

#[test]
fn a_moved_login_is_hidden_in_a_live_grant() {
    each_caller(|s| {
        s.write("~/all/codex/auth.json", "hunter2");
        s.write("~/all/codex/other", "plain");
        let _run =
            s.started("box", s.runner("start --json --name box").env("CODEX_HOME", s.path("~/all/codex")));
        s.runner("grant box ~/all").run().succeeds();
        s.sh("exec box", "cat ~/all/codex/other").run().prints("plain");
        s.sh("exec box", "cat ~/all/codex/auth.json").run().is_denied();
    });
}

#[test]
fn a_moved_cache_is_warm_and_apart_from_the_hosts() {
    each_caller(|s| {
        for top in PLACES {
            for (name, cache) in [
                ("XDG_CACHE_HOME", "uv"),
                ("CARGO_HOME", "registry"),
                ("GRADLE_USER_HOME", "caches"),
                ("PNPM_HOME", "store"),
                ("XDG_DATA_HOME", "pnpm/store"),
            ] {
                let moved = s.host(&format!("realpath -m {top}/{name}")).trim().to_owned();
                s.write(&format!("{moved}/{cache}/entry"), "host");
                let run = |script: &str| {
                    s.sh("", &format!("dir=${name}/{cache}; {script}")).env(name, &moved).run()
                };
                run("mkdir -p $dir && echo warm >> $dir/entry").succeeds().is_quiet();
                run("echo $dir; cat $dir/entry").prints(&format!("{moved}/{cache}\nwarm")).is_quiet();
                assert_eq!(s.read(&format!("{moved}/{cache}/entry")), "host");
            }
        }
    });
}

#[test]
fn a_cache_that_a_variable_puts_in_the_project_is_the_projects_own() {
    each_caller(|s| {
        for name in ["CARGO_HOME", "GRADLE_USER_HOME", "UV_CACHE_DIR"] {
            s.sh("", &format!("mkdir ${name}")).env(name, s.path(name)).run().succeeds().is_quiet();
            assert!(s.exists(name));
        }
        let mode = || s.sh("", "echo ${UV_LINK_MODE-links}");
        mode().run().prints("copy");
        mode().env("UV_CACHE_DIR", s.path(".uv")).run().prints("links");
        mode().env("UV_LINK_MODE", "clone").run().prints("clone");
    });
}

#[test]
fn a_variable_that_names_home_the_root_or_a_key_store_earns_no_grant_and_explain_says_so() {
    each_caller(|s| {
        for file in ["notes", "bin/tool", ".ssh/id_ed25519", ".ssh/bin/tool", ".ssh/uv/python/a"] {
            write_program(s, &format!("~/{file}"), "hunter2");
        }
        let names = "PYENV_ROOT CONDA_PREFIX VIRTUAL_ENV JAVA_HOME CARGO_HOME GRADLE_USER_HOME XDG_DATA_HOME \
                     XDG_CONFIG_HOME";
        for name in names.split_whitespace() {
            for (value, what) in
                [("~", "your home directory"), ("/", "the root directory"), ("~/.ssh", "a key store")]
            {
                let search = "grep -rs hunter2 ~; echo searched";
                s.sh("", search).env(name, s.path(value)).run().prints("searched").is_quiet();
                let explained = s.runner("explain").env(name, s.path(value)).run();
                let says = |line: &str| line.contains(name) && line.contains(what);
                assert!(
                    explained.succeeds().stdout.lines().any(says),
                    "{name}={value}: {}",
                    explained.stdout
                );
            }
        }
    });
}

#[test]
fn a_cache_that_cannot_move_stays_warm_in_its_usual_place() {
    each_caller(|s| {
        for value in ["/usr/local/cargo", "relative", &s.path("~"), &s.path("~/projects")] {
            let script = "cd ${CARGO_HOME-~/.cargo} && echo >> runs && pwd";
            s.sh("", script).env("CARGO_HOME", value).run().prints(&s.path("~/.cargo")).is_quiet();
        }
        s.sh("", "wc -l < ~/.cargo/runs").run().prints("4");
    });
}
