//! Toolchains in the home directory work read-only, with warm caches and without their tokens.

use crate::support::*;

pub fn write_program(s: &Scratch, path: &str, text: &str) {
    s.write(path, text);
    s.host(&format!("chmod 755 {path}"));
}

pub fn path_with(s: &Scratch, dir: &str) -> String {
    format!("{}:/usr/bin:/bin", s.path(dir))
}

#[test]
fn each_version_managers_programs_run_and_cannot_be_changed() {
    each_caller(|s| {
        for (variable, bin) in [
            ("", "~/.cargo/bin"),
            ("", "~/.nvm/versions/node/v22/bin"),
            ("", "~/.local/share/fnm/node-versions/v22/installation/bin"),
            ("", "~/.pyenv/shims"),
            ("", "~/.local/share/uv/python/cpython/bin"),
            ("", "~/miniconda3/bin"),
            ("", "~/.local/share/mise/installs/go/1/bin"),
            ("", "~/.asdf/shims"),
            ("", "~/go/bin"),
            ("", "~/.nix-profile/bin"),
            ("", "~/.local/bin"),
            ("CARGO_HOME", "~/CARGO_HOME/bin"),
            ("RUSTUP_HOME", "~/RUSTUP_HOME/toolchains/stable/bin"),
            ("PYENV_ROOT", "~/PYENV_ROOT/shims"),
            ("NVM_DIR", "~/NVM_DIR/versions/node/v22/bin"),
            ("ASDF_DATA_DIR", "~/ASDF_DATA_DIR/shims"),
            ("CONDA_PREFIX", "~/CONDA_PREFIX/bin"),
            ("GOROOT", "~/GOROOT/bin"),
        ] {
            write_program(s, &format!("{bin}/tool"), "#!/bin/sh\necho ran; touch $0");
            let moved = (!variable.is_empty()).then(|| (variable, s.path(&format!("~/{variable}"))));
            let run = |flags| s.runner(flags).env("PATH", path_with(s, bin)).envs(moved.clone()).run();
            for flags in ["-p dev -- tool", "-p ci -- tool"] {
                run(flags).shows("ran").fails_with(EROFS);
            }
            run("-p base -- tool").exits(127).says("allow it with: --");
        }
    });
}

#[test]
fn no_toolchain_shows_its_tokens() {
    each_caller(|s| {
        s.mkdir("~/.cargo/bin");
        s.mkdir("~/.nvm/versions");
        let files = ".cargo/credentials.toml .cargo/credentials .cargo/config.toml .npmrc .nvm/.npmrc .pypirc \
            .git-credentials .config/pip/pip.conf .config/uv/uv.toml .local/share/uv/credentials/credentials.toml \
            .config/mise/config.toml .config/go/env .condarc miniconda3/.condarc .cache/huggingface/token";
        for file in files.split(' ') {
            s.write(&format!("~/{file}"), "hunter2\n");
        }
        for profile in ["dev", "fleet", "ci", "review"] {
            s.sh(&format!("-p {profile}"), "grep -rls hunter2 ~; echo searched").run().prints("searched");
        }
        assert_eq!(s.host("grep -rls hunter2 ~").lines().count(), files.split(' ').count());
        s.sh("--home-ro .cargo/credentials.toml", "cat ~/.cargo/credentials.toml").run().prints("hunter2");
    });
}

#[test]
fn an_active_virtualenv_in_the_project_stays_writable() {
    each_caller(|s| {
        s.mkdir(".venv");
        s.sh("", "touch .venv/package").env("VIRTUAL_ENV", s.path(".venv")).run().succeeds();
    });
}

#[test]
fn an_interpreter_or_link_target_out_of_view_is_named_with_its_grant() {
    each_caller(|s| {
        write_program(s, "~/.kit/bin/lang", "#!/bin/sh\necho ran");
        write_program(s, "direct", &format!("#!{}\n", s.path("~/.kit/bin/lang")));
        write_program(s, "by-env", "#!/usr/bin/env lang\n");
        s.host("ln -s ~/.kit/bin/lang linked");
        for name in ["direct", "linked", "by-env"] {
            let run = |flags| {
                s.runner(&format!("-p ci {flags} -- ./{name}")).env("PATH", path_with(s, "~/.kit/bin")).run()
            };
            run("--home-ro .kit").prints("ran");
            run("").exits(127).says("--home-ro .kit");
        }
    });
}

#[test]
fn caches_are_warm_for_one_project_and_apart_from_the_hosts() {
    each_caller(|s| {
        s.mkdir("../other");
        for dir in [
            "~/.cache/uv",
            "~/.cache/pip",
            "~/.npm",
            "~/.cargo/registry",
            "~/.m2/repository",
            "~/.gradle/caches",
            "~/.local/share/pnpm/store",
            "~/.bun/install/cache",
            "~/.yarn/berry",
        ] {
            s.write(&format!("{dir}/entry"), "host");
            let read = format!("cat {dir}/entry");
            s.sh("", &read).run().fails_with(ENOENT);
            s.sh("", &format!("mkdir -p {dir} && echo warm > {dir}/entry")).run().succeeds().is_quiet();
            s.sh("", &read).run().prints("warm");
            for flags in ["--cwd ../other", "-p ci", "-p review"] {
                s.sh(flags, &read).run().fails_with(ENOENT);
            }
            assert_eq!(s.read(&format!("{dir}/entry")), "host");
        }
    });
}

#[test]
fn another_projects_cache_is_unreadable_whatever_is_granted() {
    each_caller(|s| {
        s.mkdir("../other");
        s.sh("--cwd ../other", "echo secret > ~/.cache/entry").run().succeeds();
        let search = "grep -rhsx secret ~/.cache; echo searched";
        assert_eq!(s.host(search), "secret\nsearched\n");
        for flags in ["-p ci --grant ~", "--home-rw .cache", "-p ci --home-ro .cache --unhide ~"] {
            s.sh(flags, search).run().prints("searched");
        }
    });
}

#[test]
fn a_subagent_cannot_change_its_parents_cache() {
    each_caller(|s| {
        let script = "echo parent > ~/.cache/entry
            sandbox-run -p dev -- sh -c 'echo child > ~/.cache/entry; cat ~/.cache/entry'; cat ~/.cache/entry";
        s.sh("", script).run().prints("child\nparent");
    });
}

#[test]
fn a_link_left_in_a_cache_does_not_redirect_the_next_runs_mounts() {
    each_caller(|s| {
        s.mkdir("~/outside");
        s.sh("", "ln -s ~/outside ~/.cargo/bin && ln -s ~/outside/made ~/.cargo/env").run().succeeds();
        s.write("~/.cargo/bin/tool", "tool\n");
        s.write("~/.cargo/env", "env\n");
        s.sh("--home-ro .cargo/env", "cat ~/.cargo/bin/tool ~/.cargo/env").run().prints("tool\nenv");
        assert_eq!(s.host("ls -A ~/outside"), "");
    });
}

#[test]
fn a_lazy_cache_costs_no_mount_until_a_run_has_made_it() {
    each_caller(|s| {
        let mounts =
            "grep -c /.m2 /proc/self/mountinfo; mkdir -p ~/.m2; echo run >> ~/.m2/runs; wc -l < ~/.m2/runs";
        s.sh("", mounts).run().prints("0\n1").is_quiet();
        s.sh("", mounts).run().prints("1\n2").is_quiet();
        s.write("~/.m2/settings.xml", "settings\n");
        s.sh("--home-ro .m2/settings.xml", "cat ~/.m2/settings.xml ~/.m2/runs")
            .run()
            .prints("settings\nrun\nrun");
        s.sh("--home-rw .m2", "ls ~/.m2").run().prints("settings.xml");
    });
}

#[test]
fn a_subagents_lazy_cache_is_kept_from_its_second_run_on_and_apart_from_its_parents() {
    each_caller(|s| {
        let script = "for run in 1 2 3; do
            sandbox-run -p dev -- sh -c 'mkdir -p ~/.m2; echo >> ~/.m2/runs; wc -l < ~/.m2/runs'; done; ls ~/.m2/runs";
        s.sh("", script).run().shows("1\n1\n2\n").fails_with(ENOENT);
    });
}

#[test]
fn a_link_in_the_place_of_a_lazy_cache_is_not_followed() {
    each_caller(|s| {
        s.write("~/outside/berry/file", "host");
        s.sh("", "ln -s ~/outside ~/.m2; ln -s ~/outside ~/.yarn").run().succeeds().is_quiet();
        s.sh("", "cat ~/.m2/berry/file ~/.yarn/berry/file").run().fails_with(ENOENT).never_shows("host");
        assert_eq!(s.read("~/outside/berry/file"), "host");
    });
}

#[test]
fn a_variable_that_turns_telemetry_off_is_passed_by_every_profile_and_to_subagents() {
    each_caller(|s| {
        let names = "DO_NOT_TRACK DISABLE_TELEMETRY DISABLE_ERROR_REPORTING CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC \
            NEXT_TELEMETRY_DISABLED DOTNET_CLI_TELEMETRY_OPTOUT HOMEBREW_NO_ANALYTICS HF_HUB_DISABLE_TELEMETRY \
            SAM_CLI_TELEMETRY AZURE_CORE_COLLECT_TELEMETRY CHECKPOINT_DISABLE GEMINI_TELEMETRY_ENABLED \
            YARN_ENABLE_TELEMETRY NG_CLI_ANALYTICS SCARF_ANALYTICS WRANGLER_SEND_METRICS OTEL_SDK_DISABLED";
        let variables = names.split_whitespace().chain(["APP_TELEMETRY_KEY"]).map(|name| (name, "off"));
        let expected = names.split_whitespace().count().to_string();
        for flags in ["-p base", "-p ci", "-p review", "-p dev", "-p fleet"] {
            for runner in ["", "sandbox-run --", "sandbox-run -p base --"] {
                let count = format!("{runner} env | grep -c =off$");
                s.sh(flags, &count).envs(variables.clone()).run().prints(&expected);
            }
        }
    });
}

/// No registry serves nvm, so this has only the rule for which `nvm use` exits with 11.
#[test]
fn npms_prefix_is_one_that_nvm_accepts_and_is_still_the_cache() {
    each_caller(|s| {
        let script = r#"case $npm_config_prefix in "${NVM_DIR:-$HOME/.nvm}"/*) ;; *) exit 11; esac
                        realpath -m $npm_config_prefix"#;
        s.write("~/.nvm/nvm.sh", "");
        s.sh("", script).run().prints(&s.path("~/.cache/tools"));
        s.write("~/.config/nvm/nvm.sh", "");
        s.sh("", script).env("NVM_DIR", s.path("~/.config/nvm")).run().prints(&s.path("~/.cache/tools"));
    });
}
