//! Files that make the host run code are guarded by default.

use crate::git::assert_held_back;
use crate::support::*;

/// Appending to `path` fails by default, and works once it is unprotected.
#[track_caller]
fn assert_protected(s: &Scratch, flags: &str, path: &str) {
    let append = format!("tee -a {path}");
    s.sh(flags, &append).run().fails_with(EROFS);
    s.sh(&format!("{flags} --unprotect {path}"), &append).run().succeeds();
}

#[test]
fn gits_config_files_and_hooks_are_protected() {
    each_caller(|s| {
        s.repository(".");
        s.write(".git/commondir", ".\n");
        assert_protected(s, "", ".git/commondir");
        assert_held_back(s, "", ".git");
    });
}

#[test]
fn a_hook_cannot_be_added() {
    each_caller(|s| {
        s.repository(".");
        let add = "touch .git/hooks/post-checkout";
        s.sh("", add).run().warns_about("post-checkout");
        assert!(!s.exists(".git/hooks/post-checkout"));
        s.sh("--unprotect .git/hooks", add).run().succeeds();
        assert!(s.exists(".git/hooks/post-checkout"));
    });
}

#[test]
fn the_git_directory_cannot_be_swapped_for_another() {
    each_caller(|s| {
        s.repository(".");
        s.sh("", "mv .git old").run().fails_with(EBUSY);
        s.sh("", "mv .git/hooks .git/old").run().fails_with(EBUSY);
        s.sh("--unprotect .git", "mv .git/hooks .git/old && mv .git old").run().succeeds();
    });
}

#[test]
fn submodules_are_guarded_at_any_depth() {
    each_caller(|s| {
        for path in ["~/leaf", "~/lib", "."] {
            s.repository(path);
        }
        s.host(
            "set -e; git config --global protocol.file.allow always
             (cd ~/lib && git submodule add ~/leaf leaf && git commit -m leaf)
             git submodule add ~/lib vendor/lib && git submodule update --init --recursive",
        );
        for git_dir in [".git/modules/vendor/lib", ".git/modules/vendor/lib/modules/leaf"] {
            assert_held_back(s, "", git_dir);
        }
        assert_protected(s, "", "vendor/lib/.git");
        assert_protected(s, "", "vendor/lib/leaf/.git");
    });
}

#[test]
fn an_agents_local_settings_are_protected() {
    each_caller(|s| {
        s.write(".claude/settings.local.json", "{}");
        assert_protected(s, "", ".claude/settings.local.json");
        s.sh("", "touch .claude/notes.md").run().succeeds();
    });
}

#[test]
fn a_checkout_in_a_writable_grant_is_guarded_too() {
    each_caller(|s| {
        s.repository("../other");
        s.write("../other/.claude/settings.local.json", "{}");
        assert_held_back(s, "--grant ../other", "~/projects/other/.git");
        assert_protected(s, "--grant ../other", "../other/.claude/settings.local.json");
    });
}

#[test]
fn git_config_is_covered_again_after_the_host_rewrites_it() {
    each_caller(|s| {
        s.repository(".");
        let script = "echo ready; read _
                      while test -w .git/config; do sleep 0.05; done; tee -a .git/config";
        let run = s.sh("--protect .git/config", script).start();
        s.host("git config core.abbrev 12");
        run.finish().fails_with(EROFS);
    });
}

#[test]
fn a_change_to_an_alert_file_is_allowed_and_reported() {
    each_caller(|s| {
        for file in [".envrc", ".mcp.json"] {
            s.sh("", &format!("echo one > {file}")).run().succeeds().warns_about(file);
            s.sh("", &format!("cat {file}")).run().prints("one").is_quiet();
            s.sh("", &format!("echo two > {file}")).run().succeeds().warns_about(file);
            assert_eq!(s.read(file), "two\n");
        }
    });
}

#[test]
fn a_change_that_keeps_the_size_and_time_is_still_reported() {
    each_caller(|s| {
        s.host("echo one > .envrc && touch -d 2020-01-01 .envrc");
        s.sh("", "echo two > .envrc && touch -d 2020-01-01 .envrc").run().warns_about(".envrc");
    });
}

#[test]
fn git_can_switch_across_a_change_to_an_alert_file() {
    each_caller(|s| {
        s.write(".envrc", "old\n");
        s.repository(".");
        s.host("git switch -c next && echo new > .envrc && git commit -am new");
        s.sh("", "git switch -q main").run().succeeds().warns_about(".envrc");
        assert_eq!(s.read(".envrc"), "old\n");
    });
}

#[test]
fn a_profile_can_add_an_alert() {
    each_caller(|s| {
        s.write("Makefile", "");
        s.profile("wary", "paths.alert = ['Makefile']");
        s.sh("", "echo >> Makefile").run().succeeds().is_quiet();
        s.sh("-p wary", "echo >> Makefile").run().succeeds().warns_about("Makefile");
    });
}

#[test]
fn settings_that_were_absent_at_launch_are_reported() {
    each_caller(|s| {
        let files = [".claude/settings.json", ".claude/settings.local.json"];
        s.sh("", "mkdir other; echo {} > other/settings.json").run().succeeds().is_quiet();
        let outcome = s.sh("", &format!("mkdir .claude; echo {{}} | tee {}", files.join(" "))).run();
        outcome.succeeds().warns_about(files[0]).warns_about(files[1]);
    });
}

/// A log that is full holds the launch between the mounts and the command.
#[test]
fn a_file_that_the_host_replaces_during_the_launch_is_still_guarded() {
    const HOST: &str = r#"
import os, subprocess, time
os.mkfifo("../log")
log = os.open("../log", os.O_RDWR | os.O_NONBLOCK)
try:
    while True:
        os.write(log, b"x" * 4096)
except BlockingIOError:
    pass
run = subprocess.Popen([os.environ["RUNNER"], "--events", "../log", "--protect", ".git/config", "--", "sh", "-c", "touch free && tee -a .git/config"])
def is_guarded():
    children = open(f"/proc/{run.pid}/task/{run.pid}/children").read().split()
    try:
        return any("/.git/hooks " in open(f"/proc/{child}/mountinfo").read() for child in children)
    except OSError:  # A root caller's launch has a helper, which ends early.
        return False
while run.poll() is None and not is_guarded():
    time.sleep(0.01)
subprocess.run(["git", "config", "user.name", "Other"], check=True)
os.read(log, 1 << 20)
exit(run.wait())
"#;
    each_caller(|s| {
        s.needs(PYTHON);
        s.repository(".");
        s.bare(PYTHON).args(["-c", HOST]).run().fails_with(EROFS);
        assert!(s.exists("free"));
    });
}

#[test]
fn a_guard_that_cannot_be_looked_at_ends_the_run() {
    each_caller(|s| {
        s.repository(".");
        let run = s.sh("", "echo ready; sleep 600").start();
        s.host("git config user.name First");
        assert!(eventually(|| run.output().1.contains("is guarded again")));
        // Init can open nothing now, which must not pass for the path's absence.
        s.host(&format!("prlimit --nofile=3 --pid {}", run.process_named("sandbox-init").unwrap()));
        s.host("git config user.name Second");
        run.finish().dies_by(libc::SIGKILL).says("guarded: Too many open files");
    });
}

#[test]
fn a_link_in_the_way_of_a_guarded_path_is_reported() {
    each_caller(|s| {
        s.repository(".");
        let shell = s.shell("");
        s.host("mv .git moved && ln -s moved .git");
        assert!(eventually(|| shell.top.output().1.contains("a link has appeared on the way to")));
        shell.top.finish().succeeds();
    });
}

#[test]
fn a_cache_works_inside_a_hidden_directory() {
    each_caller(|s| {
        s.write("~/.nuget/config", "secret");
        s.write("~/.nuget/packages/hosts", "");
        let script = "cd ~/.nuget; touch packages/own && ls packages; cat config";
        s.sh("--grant-ro ~", script).run().shows("secret");
        s.sh("--grant-ro ~ --hide ~/.nuget", script)
            .run()
            .fails_with(ENOENT)
            .shows("own")
            .never_shows("hosts");
    });
}
