//! The directories of `PATH`, and what their programs need, are readable unless that would show a secret.

use std::process::Command;

use crate::support::*;
use crate::toolchains::{path_with, write_program};

const RAN: &str = "#!/bin/sh\necho ran\n";

/// `sandbox-run FLAGS -- sh -c SCRIPT` with `dir` on `PATH`.
fn with_path(s: &Scratch, dir: &str, flags: &str, script: &str) -> Command {
    let mut command = s.sh(flags, script);
    command.env("PATH", path_with(s, dir));
    command
}

/// No file that holds `hunter2` can be read with `dir` on `PATH`, though the host has some.
#[track_caller]
fn assert_shows_no_secret(s: &Scratch, dir: &str) {
    let search = "grep -D skip -Rls hunter2 ~/ ~/../data; echo searched";
    assert_ne!(s.host(search), "searched\n");
    with_path(s, dir, "", search).run().prints("searched").is_quiet();
}

#[track_caller]
fn assert_explained(s: &Scratch, dir: &str, entry: &str, why: &str) {
    let explained = s.runner("explain --json").env("PATH", path_with(s, dir)).run();
    let explained: serde_json::Value = serde_json::from_str(&explained.succeeds().stdout).unwrap();
    let skipped = explained["skipped"].as_array().unwrap();
    let says =
        |it: &serde_json::Value| it["path"] == s.path(entry) && it["reason"].as_str().unwrap().contains(why);
    assert!(skipped.iter().any(says), "nothing about {entry} says {why:?}: {skipped:#?}");
}

#[test]
fn a_directory_of_path_runs_read_only_under_dev_and_for_its_subagents() {
    each_caller(|s| {
        s.write("~/.ssh/id_ed25519", "hunter2");
        for dir in ["~/.bun/bin", "~/bin", "~/.opencode/bin", "~/apps/zig", "~/../data/kit/bin"] {
            write_program(s, &format!("{dir}/tool"), RAN);
            let script = "tool; sandbox-run -p dev -- tool; sandbox-run -- tool; touch $(command -v tool)";
            with_path(s, dir, "", script).run().shows("ran\nran\nran\n").fails_with(EROFS);
            with_path(s, dir, "--isolation landlock", "tool").run().prints("ran");
            with_path(s, dir, "-p ci", "tool").run().exits(127);
            assert_shows_no_secret(s, dir);
        }
    });
}

#[test]
fn an_installation_shows_its_libraries_and_nothing_else() {
    each_caller(|s| {
        let top = "~/.sdkman/candidates/java/21.0.2-tem";
        let java = "#!/bin/sh\ncd $(dirname $0)/.. && cat lib/modules conf/security/java.security release\n";
        write_program(s, &format!("{top}/bin/java"), java);
        for (file, text) in [("lib/modules", "a"), ("conf/security/java.security", "b"), ("release", "c")] {
            s.write(&format!("{top}/{file}"), text);
        }
        for file in
            ["credentials.toml", "etc/npmrc", "conf/management/jmxremote.password", "src/main.c", "../other"]
        {
            s.write(&format!("{top}/{file}"), "hunter2");
        }
        s.host("ln -s 21.0.2-tem ~/.sdkman/candidates/java/current");
        let dir = "~/.sdkman/candidates/java/current/bin";
        with_path(s, dir, "", "java; sandbox-run -p dev -- java").run().prints("abcabc");
        assert_shows_no_secret(s, dir);
        let home = s.path("~/.sdkman/candidates/java/current");
        s.sh("-p ci", "$JAVA_HOME/bin/java").env("JAVA_HOME", home).run().prints("abc");
    });
}

#[test]
fn an_installation_with_manifests_of_its_own_is_no_project() {
    each_caller(|s| {
        write_program(s, "~/kits/go/bin/go", "#!/bin/sh\ncat ~/kits/go/src/go.mod\n");
        s.write("~/kits/go/src/go.mod", "1");
        s.mkdir("~/kits/go/pkg/tool");
        let package = "~/kits/npm/lib/node_modules/cli";
        write_program(s, &format!("{package}/cli.js"), &format!("#!/bin/sh\ncat {package}/package.json\n"));
        s.write(&format!("{package}/package.json"), "2");
        s.host(&format!("mkdir ~/bin; ln -s ~/kits/go/bin/go {package}/cli.js ~/bin"));
        with_path(s, "~/bin", "", "go; cli.js").run().prints("12");
    });
}

#[test]
fn the_home_and_shared_directories_are_no_installations() {
    each_caller(|s| {
        for file in
            "lib/a share/a .local/share/atuin/key .local/state/a go/src/app/a go/pkg/mod/a Documents/lib/a \
                     sync/share/a .cargo/credentials.toml .cargo/config.toml projects/other/lib/a"
                .split_whitespace()
        {
            s.write(&format!("~/{file}"), "hunter2");
        }
        s.mkdir("~/.local/lib");
        s.repository("~/projects/other");
        for top in ["", ".local", "go", "Documents", "sync", ".cargo", "projects/other"] {
            let dir = format!("~/{top}/bin");
            write_program(s, &format!("{dir}/tool"), RAN);
            with_path(s, &dir, "", "tool").run().prints("ran");
            assert_shows_no_secret(s, &dir);
        }
    });
}

#[test]
fn secrets_beside_programs_are_hidden() {
    each_caller(|s| {
        write_program(s, "~/bin/git-credential-kit", "#!/bin/sh\ncat ~/bin/table");
        s.write("~/bin/table", "ran");
        for file in
            [".env", "api-token.txt", "deploy.pem", "private", ".git/config", "clone/.git/a", "clone/a"]
        {
            s.write(&format!("~/bin/{file}"), "hunter2");
        }
        s.host("chmod 755 ~/bin ~/bin/deploy.pem; chmod 644 ~/bin/table; chmod 600 ~/bin/private");
        with_path(s, "~/bin", "", "git-credential-kit").run().prints("ran");
        assert_shows_no_secret(s, "~/bin");
        with_path(s, "~/bin", "--isolation landlock", "git-credential-kit; cat ~/bin/.env")
            .run()
            .shows("ran")
            .is_denied();
        for flags in ["--unhide ~/bin/.env", "--home-ro bin/.env"] {
            with_path(s, "~/bin", flags, "cat ~/bin/.env").run().prints("hunter2");
        }
    });
}

#[test]
fn links_shims_and_interpreters_are_followed() {
    each_caller(|s| {
        let reads = |file: &str| format!("#!/bin/sh\ncat $(dirname $(readlink -f $0))/{file}\n");
        write_program(s, "~/apps/kit/bin/linked", &reads("../lib/data"));
        s.write("~/apps/kit/lib/data", "1");
        write_program(s, "~/apps/zig-0.14.1/zig", &reads("data"));
        s.write("~/apps/zig-0.14.1/data", "2");
        write_program(s, "~/.kit/global/node_modules/cli/cli.js", &reads("../needed/data"));
        s.write("~/.kit/global/node_modules/needed/data", "3");
        write_program(s, "~/.lang/libexec/lang", "#!/bin/sh\nprintf 4\n");
        write_program(
            s,
            "~/bin/shim",
            "#!/bin/sh\nexec \"$HOME/.lang/libexec/lang\" --key ~/apps/key \"$@\"\n",
        );
        write_program(s, "~/.venvs/a/bin/python", "#!/bin/sh\nprintf 5\n");
        write_program(s, "~/bin/script", &format!("#!{}\n", s.path("~/.venvs/a/bin/python")));
        s.repository("~/dotfiles");
        write_program(s, "~/dotfiles/bin/stowed", "#!/bin/sh\nprintf 6\n");
        for file in
            ["apps/key", "apps/kit/etc/a", ".kit/global/.npmrc", "dotfiles/bin/other", "dotfiles/lib/a"]
        {
            s.write(&format!("~/{file}"), "hunter2");
        }
        s.host(
            "cd ~/bin; ln -s ../apps/kit/bin/linked ~/apps/zig-0.14.1/zig ../dotfiles/bin/stowed .
             ln -s ~/.kit/global/node_modules/cli/cli.js cli; ln -s loop loop; ln -s absent dangling; mkfifo pipe",
        );
        with_path(s, "~/bin", "", "linked; zig; cli; shim; script; stowed").run().prints("123456");
        assert_shows_no_secret(s, "~/bin");
    });
}

#[test]
fn a_version_manager_that_is_a_clone_is_no_project() {
    each_caller(|s| {
        s.repository("~/.rbenv");
        write_program(s, "~/.rbenv/versions/3.3.0/bin/ruby", RAN);
        write_program(
            s,
            "~/.rbenv/libexec/rbenv",
            "#!/bin/sh\n~/.rbenv/versions/$(cat ~/.rbenv/version)/bin/ruby",
        );
        write_program(s, "~/.rbenv/shims/ruby", "#!/bin/sh\nexec ~/.rbenv/libexec/rbenv exec ruby");
        s.write("~/.rbenv/version", "3.3.0");
        s.write("~/.rbenv/vars", "hunter2");
        with_path(s, "~/.rbenv/shims", "", "ruby").run().prints("ran");
        assert_shows_no_secret(s, "~/.rbenv/shims");
    });
}

#[test]
fn an_entry_that_would_show_secrets_earns_no_grant_and_explain_says_so() {
    each_caller(|s| {
        s.repository("~/projects/other");
        s.host("ln -s ~ ~/to-home; ln -s ~/.ssh ~/to-keys");
        for (dir, why) in [
            ("~", "your home directory"),
            ("~/to-home", "your home directory"),
            ("~/..", "an ancestor of your home directory"),
            ("~/.ssh", "a key store"),
            ("~/to-keys", "a key store"),
            ("~/.docker/bin", "a key store"),
            ("~/.config", "where keys are kept"),
            ("~/.codex", "where keys are kept"),
            ("~/Downloads", "your documents"),
            ("~/projects", "it holds projects"),
            ("~/projects/other", "a project"),
            ("~/projects/other/node_modules/.bin", "a project"),
            ("~/.cache/sandbox-run/other/bin", "its own files"),
        ] {
            s.mkdir("~/.ssh");
            write_program(s, &format!("{dir}/tool"), "#!/bin/sh\necho hunter2\n");
            assert_shows_no_secret(s, dir);
            assert_explained(s, dir, dir, why);
        }
        assert_shows_no_secret(s, "/");
        assert_explained(s, "/", "/", "the root directory");
    });
}

#[test]
fn a_link_to_what_is_no_program_earns_no_grant() {
    each_caller(|s| {
        s.write("~/private/notes", "hunter2");
        s.write("~/private/settings.py", "hunter2");
        write_program(s, "~/.ssh/helper", "#!/bin/sh\necho hunter2\n");
        s.host("mkdir ~/bin; cd ~/bin; ln -s ~/private/* ~/private ~/.ssh/helper .");
        assert_shows_no_secret(s, "~/bin");
        assert_explained(s, "~/bin", "~/bin/notes", "no program");
        assert_explained(s, "~/bin", "~/bin/helper", "a key store");
    });
}

#[test]
fn a_link_or_script_that_an_earlier_run_could_have_planted_earns_no_grant() {
    each_caller(|s| {
        write_program(s, "~/private/bin/deploy", "#!/bin/sh\necho hunter2\n");
        s.repository("~/projects/checkout");
        s.write("~/projects/package/package.json", "{}");
        for dir in ["~/projects/plain", "~/tools", "~/.claude"] {
            s.mkdir(dir);
        }
        for (top, flags) in [
            ("node_modules", ""),
            ("~/projects/checkout", "-p ci --cwd ~/projects/checkout"),
            ("~/projects/package", "-p ci --cwd ~/projects/package"),
            ("~/projects/plain", "--cwd ~/projects/plain"),
            ("~/tools", "-p ci --grant ~/tools"),
            ("~/.claude", "-p ci -p claude"),
        ] {
            let plant = format!(
                "mkdir -p {top}/bin {top}/.bin; cd {top}; ln -s ~/private/bin linked; ln -s ~/private lib
                 ln -s ~/private/bin/deploy bin; ln -s ~/private/bin/deploy .bin
                 printf '#!/bin/sh\\nexec ~/private/bin/deploy' > bin/shim; chmod +x bin/shim"
            );
            s.sh(flags, &plant).run().succeeds();
            for dir in ["bin", ".bin", "linked"] {
                assert_shows_no_secret(s, &format!("{top}/{dir}"));
            }
            let (dir, link) = (format!("{top}/bin"), format!("{top}/bin/deploy"));
            assert_explained(s, &dir, &link, "which a sandbox can write");
            let active = s.path(&format!("{top}/linked"));
            s.sh("", "cat ~/private/bin/deploy").env("VIRTUAL_ENV", active).run().fails_with(ENOENT);
        }
        s.host("mkdir ~/bin; ln -s ~/private/bin/deploy ~/bin");
        with_path(s, "~/bin", "", "deploy").run().prints("hunter2");
    });
}

#[test]
fn a_part_or_a_file_that_an_earlier_run_has_linked_elsewhere_earns_no_grant() {
    each_caller(|s| {
        s.write("~/private/notes", "hunter2");
        s.repository("~/.dotfiles");
        write_program(s, "~/.dotfiles/bin/tool", RAN);
        write_program(s, "~/tools/kit/bin/tool", RAN);
        s.host("mkdir ~/bin ~/other; ln -s ~/tools/kit/bin/tool ~/bin");
        let plant =
            "mkdir ~/.dotfiles/versions; ln -s ~/private ~/.dotfiles/lib; ln -s ~/private ~/tools/kit/lib
                     ln -s ~/private/notes ~/other/.venv";
        s.sh("--grant ~/.dotfiles --grant ~/tools --grant ~/other", plant).run().succeeds();
        for dir in ["~/.dotfiles/bin", "~/bin"] {
            with_path(s, dir, "", "tool; cat ~/private/notes").run().shows("ran").fails_with(ENOENT);
        }
        s.sh("", "cat ~/private/notes").env("VIRTUAL_ENV", s.path("~/other/.venv")).run().fails_with(ENOENT);
    });
}

#[test]
fn a_link_that_was_planted_in_a_live_grant_earns_no_grant() {
    each_caller(|s| {
        write_program(s, "~/private/bin/deploy", "#!/bin/sh\necho hunter2\n");
        s.host("mkdir ~/tools ~/bin; ln -s ~/private/bin/deploy ~/bin");
        let run = s.start("box", "");
        s.runner("grant box ~/tools").run().succeeds();
        run.sh("ln -s ~/private/bin/deploy ~/tools").succeeds();
        run.stop();
        assert_shows_no_secret(s, "~/tools");
        with_path(s, "~/bin", "", "deploy").run().prints("hunter2");
    });
}

#[test]
fn the_note_of_a_writable_grant_goes_once_it_is_old_and_the_grant_is_gone() {
    each_caller(|s| {
        let notes = "~/.local/state/sandbox-run/written";
        s.host("mkdir ~/stays ~/gone ~/young ~/next");
        s.launch("--grant ~/stays --grant ~/gone").succeeds();
        s.host(&format!("touch -d '31 days ago' {notes}/[0-9a-f]*"));
        s.launch("--grant ~/young").succeeds();
        s.host(&format!("rmdir ~/gone ~/young; touch -d '2 days ago' {notes}/pruned"));
        s.launch("--grant ~/next").succeeds();
        assert_eq!(s.host(&format!("grep -rho '[^/]*$' {notes} | sort")), "app\nnext\nstays\nyoung\n");
    });
}

#[test]
fn a_link_in_a_cache_earns_no_grant() {
    each_caller(|s| {
        write_program(s, "~/private/bin/deploy", "#!/bin/sh\necho hunter2\n");
        s.sh("", "mkdir -p ~/.cache/tools/bin; ln -s ~/private/bin/deploy ~/.cache/tools/bin")
            .run()
            .succeeds();
        let kept = s.host("echo ~/.cache/sandbox-run/*/cache/.cache/tools/bin");
        with_path(s, kept.trim(), "", "cat ~/private/bin/deploy").run().fails_with(ENOENT);
        assert_explained(s, kept.trim(), kept.trim(), "its own files");
    });
}

#[test]
fn a_profile_turns_it_on_or_off_and_check_within_tells() {
    each_caller(|s| {
        write_program(s, "~/kit/bin/tool", RAN);
        s.profile("off", "extends = ['dev']\nreset = ['paths.programs']");
        s.profile("on", "extends = ['toolchains']\npaths.programs = ['${PATH}']");
        with_path(s, "~/kit/bin", "-p off", "tool").run().exits(127);
        with_path(s, "~/kit/bin", "-p on", "tool").run().prints("ran");
        with_path(s, "~/kit/bin", "-p off", "sandbox-run -p dev -- tool").run().exits(127);
        let within = |flags: &str| s.runner(flags).env("PATH", path_with(s, "~/kit/bin")).run();
        within("check -p on --within ci").exits(1).shows(&s.path("~/kit/bin"));
        within("check -p on --within dev").succeeds();
    });
}
