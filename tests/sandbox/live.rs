//! `ps`, `stop` and `grant` reach running sandboxes.

use std::os::unix::fs::chown;
use std::process::Command;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::support::*;

fn ids(s: &Scratch) -> Vec<String> {
    let rows = s.json("ps --json");
    rows.as_array().unwrap().iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn grant(s: &Scratch, arguments: &str) -> Outcome {
    s.runner(&format!("grant top {arguments}")).run()
}

/// A script that can mount, in a private mount namespace. Its `$runner` is `sandbox-run` as the caller has it.
fn with_own_mounts(s: &Scratch, script: &str) -> Command {
    let mut command = s.bare("unshare");
    let mut runner = "$RUNNER";
    if s.uid != 0 {
        command.args(["--map-current-user", "--keep-caps"]);
        runner = "setpriv --ambient-caps=-all --inh-caps=-all $RUNNER";
    }
    command.args(["--mount", "sh", "-ec", &format!("runner=\"{runner}\"; {script}"), "sh"]);
    command
}

/// `sandbox-run ARGUMENTS` in a private mount namespace where `/mnt` is `~/mnt`.
fn with_own_mnt(s: &Scratch, arguments: &str) -> Command {
    with_own_mounts(s, &format!("mount --bind ~/mnt /mnt; exec $runner {arguments} \"$@\""))
}

/// `dir` is out of reach until `grant` runs. Then a running grandchild, those above it and a later
/// child can all write there.
#[track_caller]
fn assert_grant_reaches_the_tree(mut shell: Shell, dir: &str, grant: &mut Command) {
    shell.enter("--name child -p ci");
    shell.enter("--name grandchild");
    shell.run(&format!("ls {dir}")).fails_with(ENOENT);
    grant.run().succeeds().says("top can now write").says("top/child/grandchild can now write");
    for name in ["grandchild", "child"] {
        shell.run(&format!("echo {name} >> {dir}/log")).succeeds();
        shell.leave();
    }
    shell.run(&format!("echo top >> {dir}/log")).succeeds();
    shell.run(&format!("sandbox-run -p ci -- sh -c 'echo later >> {dir}/log'")).succeeds();
    shell
        .run(&format!("sandbox-run --cwd {dir} -- sh -c 'mkdir d; mv log d; mv d/log .; rmdir d'"))
        .succeeds();
    shell.top.finish().succeeds().never_shows("left work");
}

const WRITERS: &str = "grandchild\nchild\ntop\nlater\n";

#[test]
fn a_grant_under_home_reaches_the_whole_tree() {
    each_caller(|s| {
        s.mkdir("~/clients/new");
        let mut grant = s.runner("grant top ../../clients/new");
        assert_grant_reaches_the_tree(s.shell("--name top"), "~/clients/new", &mut grant);
        assert_eq!(s.read("~/clients/new/log"), WRITERS);
    });
}

#[test]
fn a_grant_under_tmp_reaches_the_whole_tree() {
    each_caller(|s| {
        let temporary = tempfile::TempDir::with_prefix_in("granted-", "/tmp").unwrap();
        chown(&temporary, Some(s.uid), Some(s.gid)).unwrap();
        let dir = temporary.path().to_str().unwrap();
        assert_grant_reaches_the_tree(s.shell("--name top"), dir, &mut s.runner(&format!("grant top {dir}")));
        assert_eq!(s.read(&format!("{dir}/log")), WRITERS);
    });
}

#[test]
fn a_grant_outside_home_and_tmp_reaches_the_whole_tree() {
    each_caller(|s| {
        s.mkdir("~/mnt/disk/new");
        let shell = Shell::open(&mut with_own_mnt(s, "--name top"));
        assert_grant_reaches_the_tree(
            shell,
            "/mnt/disk/new",
            &mut with_own_mnt(s, "grant top /mnt/disk/new"),
        );
        assert_eq!(s.read("~/mnt/disk/new/log"), WRITERS);
    });
}

#[test]
fn a_grant_outside_home_and_tmp_changes_nothing_beside_it() {
    each_caller(|s| {
        for dir in ["work", "docs", "new", "notes", "other"] {
            s.write(&format!("~/mnt/{dir}/file"), "text");
        }
        let mut shell = Shell::open(&mut with_own_mnt(s, "--name top --cwd /mnt/work --grant-ro /mnt/docs"));
        shell.enter("");
        with_own_mnt(s, "grant top /mnt/new").run().succeeds();
        with_own_mnt(s, "grant top /mnt/notes --ro").run().succeeds();
        for last in [false, true] {
            shell.run("ls /mnt").prints("docs\nnew\nnotes\nwork");
            shell
                .run("touch file /mnt/work/file /mnt/new/file; cat /mnt/docs/file /mnt/notes/file")
                .prints("texttext")
                .is_quiet();
            for path in ["/mnt/docs/file", "/mnt/notes/file", "/mnt/stray"] {
                shell.run(&format!("touch {path}")).fails_with(EROFS);
            }
            shell.run("sandbox-run -- touch file /mnt/new/file").succeeds();
            if !last {
                shell.leave();
            }
        }
        with_own_mnt(s, "grant top /mnt").run().is_refused(&["directly under /"]);
    });
}

#[test]
fn a_read_only_grant_can_be_read_until_a_second_one_allows_writing() {
    each_caller(|s| {
        s.write("~/lib/file", "text");
        let mut shell = s.shell("--name top");
        shell.enter("");
        grant(s, "~/lib --ro").succeeds().says("top can now read");
        shell.run("cat ~/lib/file").prints("text");
        shell.run("touch ~/lib/file").fails_with(EROFS);
        shell.run("sandbox-run --grant ~/lib -- true").is_refused(&["--grant"]);
        grant(s, "~/lib").succeeds();
        shell.run("touch ~/lib/file").succeeds();
    });
}

#[test]
fn a_grant_reaches_children_only_as_they_inherit() {
    each_caller(|s| {
        s.write("~/lib/file", "text");
        for (flags, error) in
            [("--inherit-grants read", EROFS), ("-p review", EROFS), ("--inherit-grants none", ENOENT)]
        {
            let mut shell = s.shell("--name top");
            shell.enter(&format!("{flags} --cwd ."));
            shell.enter("--inherit-grants write");
            grant(s, "~/lib").succeeds();
            let script = "cat ~/lib/file && touch ~/lib/file";
            for _ in 0..2 {
                shell.run(script).fails_with(error);
                shell.leave();
            }
            shell.run(&format!("sandbox-run {flags} -- sh -c '{script}'")).fails_with(error);
            shell.run(script).prints("text");
            shell.top.finish().succeeds();
        }
    });
}

#[test]
fn a_grant_comes_under_the_runs_hide_and_protect_lists() {
    each_caller(|s| {
        s.repository("~/lib");
        for file in ["~/lib/.env", "~/lib/keys/a.pem", "~/lib/conf/fixed"] {
            s.write(file, "hunter2");
        }
        s.profile("careful", "extends = ['dev']\npaths.hide = ['~/lib/.env', '~/lib/**/*.pem']\npaths.protect = ['~/lib/conf/fixed']");
        let mut shell = s.shell("--name top -p careful");
        shell.enter("-p ci");
        grant(s, "~/lib").succeeds();
        let assert_guarded = |shell: &mut Shell| {
            shell.run("cd ~/lib; touch README conf/new keys/new .git/new").succeeds();
            for file in [".env", "keys/a.pem"] {
                shell.run(&format!("cat ~/lib/{file}")).fails_with(file).never_shows("hunter2");
            }
            shell.run("touch ~/lib/conf/fixed").fails_with(EROFS);
            // These are read-only, or to a sub-agent that starts after the grant its own copies.
            let _ = shell.run("git -C ~/lib config core.pager less; touch ~/lib/.git/hooks/pre-commit");
            assert!(
                !s.read("~/lib/.git/config").contains("pager") && !s.exists("~/lib/.git/hooks/pre-commit")
            );
            for dir in ["conf", "keys", ".git"] {
                shell.run(&format!("mv ~/lib/{dir} ~/lib/moved")).fails_with(EBUSY);
            }
        };
        assert_guarded(&mut shell);
        shell.leave();
        assert_guarded(&mut shell);
        shell.enter("-p ci");
        assert_guarded(&mut shell);
    });
}

#[test]
fn a_grant_comes_under_a_childs_own_lists_too() {
    each_caller(|s| {
        s.write("~/lib/.env", "hunter2");
        s.profile("careful", "paths.hide = ['~/lib/.env']");
        let mut shell = s.shell("--name top");
        shell.enter("-p careful");
        grant(s, "~/lib").succeeds();
        shell.run("touch ~/lib/new && cat ~/lib/.env").fails_with(".env").never_shows("hunter2");
        shell.leave();
        shell.run("cat ~/lib/.env").prints("hunter2");
    });
}

#[test]
fn a_grant_takes_nothing_from_a_parent_that_its_running_child_would_keep() {
    each_caller(|s| {
        s.repository(".");
        s.repository("lib");
        s.host("mkdir -p ~/w/written ~/w/read; echo hunter2 > ~/w/old.pem");
        s.profile("careful", "extends = ['dev']\npaths.hide = ['~/w/**/*.pem']");
        let mut shell = s.shell("--name top -p careful --grant ~/w/written --grant-ro ~/w/read");
        s.host("echo new | tee ~/w/written/new.pem ~/w/read/new.pem");
        shell.enter("--inherit-grants none --grant . --cwd . --grant ~/w/written");
        grant(s, "lib").succeeds();
        grant(s, "~/w").succeeds();
        let held = "touch lib/.git/hooks/x.sample ~/w/written/new.pem";
        shell.run(held).succeeds();
        shell.leave();
        shell.run(held).succeeds();
        shell.run("cat ~/w/read/new.pem").prints("new");
        shell.run("touch ~/w/read/new.pem").fails_with(EROFS);
        shell.run("touch ~/w/new && cat ~/w/old.pem").fails_with(EACCES);
    });
}

#[test]
fn a_grant_has_the_exceptions_to_its_guards() {
    each_caller(|s| {
        s.host(
            "mkdir -p ~/data/conf/local ~/data/keys/public; cd ~/data/keys; echo text | tee own public/key",
        );
        let lists = "protect = ['~/data/conf']\nunprotect = ['~/data/conf/local']\n\
            hide = ['~/data/keys']\nunhide = ['~/data/keys/public']";
        s.profile("careful", format!("extends = ['dev']\n[paths]\n{lists}"));
        for (flag, is_writable) in [("--ro", false), ("", true)] {
            let mut shell = s.shell("--name top -p careful");
            // The private home has directories of the same names.
            shell.run("mkdir -p ~/data/conf/local ~/data/keys/public").succeeds();
            shell.enter("--name child -p ci");
            grant(s, &format!("~/data {flag}")).succeeds();
            let check = |shell: &mut Shell, name: &str| {
                shell.run("cat ~/data/keys/public/key").prints("text");
                shell.run("cat ~/data/keys/own").fails_with(ENOENT);
                shell.run("touch ~/data/conf/new").fails_with(EROFS);
                for place in ["conf/local", "keys/public"] {
                    let outcome = shell.run(&format!("touch ~/data/{place}/{name}"));
                    let _ = if is_writable { outcome.succeeds() } else { outcome.fails_with(EROFS) };
                    assert_eq!(s.exists(&format!("~/data/{place}/{name}")), is_writable);
                }
            };
            check(&mut shell, "running");
            shell.leave();
            check(&mut shell, "top");
            shell.enter("--name later");
            check(&mut shell, "later");
            shell.leave();
            shell.top.finish().succeeds();
        }
    });
}

#[test]
fn a_grant_says_so_if_a_child_keeps_its_parents_private_directory_at_that_path() {
    each_caller(|s| {
        s.write("~/data/file", "host");
        let mut shell = s.shell("--name top");
        shell.run("mkdir -p ~/data/part; echo private > ~/data/file").succeeds();
        shell.background("--name other");
        shell.background("--name below --grant ~/data/part");
        shell.enter("--name child --grant ~/data");
        for _ in 0..2 {
            let outcome = grant(s, "~/data");
            outcome.exits(125).says("top/other can now").says("top/child: it was given its parent's private");
            outcome.says("top/below: it was given its parent's private");
        }
        shell.run("cat ~/data/file").prints("private");
        shell.leave();
        shell.run("cat ~/data/file; sandbox-run -- cat ~/data/file").prints("hosthost");
    });
}

#[test]
fn a_grant_keeps_the_runners_own_files_guarded() {
    each_caller(|s| {
        s.profile("mine", "");
        s.write("~/.local/share/file", "");
        let _other = s.shell("--name other");
        let mut shell = s.shell("--name top");
        grant(s, "~/.config").succeeds();
        grant(s, "~/.local").succeeds();
        shell.run("touch ~/.config/new ~/.local/share/file").succeeds();
        shell.run("touch ~/.config/sandbox-run/profiles/mine.toml").fails_with(EROFS);
        assert!(s.exists("~/.local/state/sandbox-run/runs/other"));
        shell.run("ls ~/.local/state/sandbox-run/runs/other").fails_with("runs/other");
    });
}

#[test]
fn a_grant_shows_in_explain_and_lasts_for_that_run_only() {
    each_caller(|s| {
        s.mkdir("~/lib");
        let (mut shell, mut other) = (s.shell("--name top"), s.shell("--name other"));
        grant(s, "~/lib").succeeds();
        shell.run("sandbox-run explain ~/lib").succeeds().shows("write").shows("sandbox-run grant");
        other.run("ls ~/lib").fails_with(ENOENT);
        shell.top.finish().succeeds();
        s.sh("--name top", "ls ~/lib").run().fails_with(ENOENT);
    });
}

#[test]
fn a_grant_that_cannot_be_made_is_refused_and_the_run_goes_on() {
    each_caller(|s| {
        s.write("~/lib/file", "");
        s.mkdir("~/vault/inner");
        let mut shell = s.shell("--name top --hide ~/vault");
        shell.background("--name child");
        for (path, why) in [
            ("~/missing", ENOENT),
            ("~/lib/file", "not a directory"),
            ("~/vault", "hides"),
            ("~/vault/inner", "hides"),
            ("~", "the sandbox's own"),
            ("/tmp", "the sandbox's own"),
            ("/", "cannot grant"),
            ("/proc", "/proc"),
            ("/dev", "/dev"),
            ("~/.local/state/sandbox-run", "hides"),
        ] {
            grant(s, path).is_refused(&[why]);
        }
        s.runner("grant nobody ~/lib").run().is_refused(&["nobody", "sandbox-run ps"]);
        s.runner("grant top/child ~/lib").run().is_refused(&["sub-agent", "sandbox-run grant top"]);
        shell.run("ls ~/lib").fails_with(ENOENT);
        shell.run("ls ~/vault/inner").fails_with("vault");
        grant(s, "~/lib").succeeds();
        shell.run("ls ~/lib").prints("file");
    });
}

#[test]
fn a_grant_reaches_a_child_that_was_waiting_for_a_slot() {
    each_caller(|s| {
        s.mkdir("~/lib");
        let mut shell = s.shell("--name top --max-concurrent 1");
        shell.background("--name holder");
        shell.run("(sandbox-run -v -- touch ~/lib/new 2> log; echo $? > status) &").succeeds();
        assert!(eventually(|| s.exists("log") && s.read("log").contains("slot")));
        grant(s, "~/lib").succeeds();
        s.runner("stop holder").run().succeeds();
        assert!(eventually(|| s.exists("status")));
        assert!(s.exists("~/lib/new"), "{}", s.read("log"));
    });
}

#[test]
fn a_grant_of_a_directory_above_the_project_keeps_the_projects_guards() {
    each_caller(|s| {
        s.repository(".");
        s.write("secret", "hunter2");
        s.write("~/projects/docs/file", "");
        let mut shell = s.shell("--name top --hide secret --grant-ro ~/projects/docs");
        shell.enter("");
        grant(s, "~/projects").succeeds();
        for dir in [".", "~/projects/app"] {
            shell.run(&format!("touch {dir}/README ~/projects/new")).succeeds();
            shell.run(&format!("cat {dir}/secret")).fails_with("secret").never_shows("hunter2");
            shell.run(&format!("touch {dir}/.git/commondir")).fails_with(EROFS);
            let _ = shell.run(&format!("echo '# planted' >> {dir}/.git/config"));
            assert!(!s.read(".git/config").contains("planted"));
        }
        shell.run("touch ~/projects/docs/file").fails_with(EROFS);
        shell.run("sandbox-run -- touch README ~/projects/new").succeeds();
    });
}

#[test]
fn a_grant_loses_no_work_that_the_command_had_put_at_that_path() {
    each_caller(|s| {
        s.write("~/lib/hosts", "");
        let mut shell = s.shell("--name top");
        shell.run("mkdir ~/lib && echo findings > ~/lib/report.md").succeeds();
        grant(s, "~/lib").succeeds();
        shell.run("ls ~/lib").prints("hosts");
        shell.top.finish().succeeds().warns_about("lib");
        assert_eq!(s.host("find ~ -name report.md -exec cat {} +"), "findings\n");
    });
}

#[test]
fn a_grant_does_not_follow_a_link_that_the_command_left_at_its_path() {
    each_caller(|s| {
        s.write("~/lib/file", "text");
        s.mkdir("part");
        let mut shell = s.shell("--name top");
        shell.run("ln -s $PWD/part ~/lib").succeeds();
        grant(s, "~/lib").is_refused(&["lib"]);
        shell.run("ls part").prints("");
        shell.run("rm ~/lib").succeeds();
        grant(s, "~/lib").succeeds();
        shell.run("cat ~/lib/file").prints("text");
    });
}

#[test]
fn a_write_grant_inside_a_read_only_one_outside_home_is_refused() {
    each_caller(|s| {
        s.mkdir("~/mnt/docs/drafts");
        let mut shell = Shell::open(&mut with_own_mnt(s, "--name top --grant-ro /mnt/docs"));
        with_own_mnt(s, "grant top /mnt/docs/drafts").run().is_refused(&["/mnt/docs", "--grant"]);
        shell.run("touch /mnt/docs/drafts/new").fails_with(EROFS);
        with_own_mnt(s, "--grant-ro /mnt/docs --grant /mnt/docs/drafts -- touch /mnt/docs/drafts/new")
            .run()
            .succeeds();
    });
}

#[test]
fn a_grant_from_inside_widens_nothing() {
    each_caller(|s| {
        s.mkdir("~/lib");
        let mut shell = s.shell("--name top --grant-ro ~/lib");
        shell.background("--name child --inherit-grants none");
        for name in ["top", "child"] {
            shell.run(&format!("sandbox-run grant {name} ~/lib")).is_refused(&["inside", "host"]);
        }
        shell.run("touch ~/lib/new").fails_with(EROFS);
        grant(s, "~/lib").succeeds();
        shell.run("touch ~/lib/new").succeeds();
    });
}

#[test]
fn ps_draws_the_tree() {
    each_caller(|s| {
        s.mkdir("part");
        assert_eq!(ids(s), [""; 0]);
        let mut shell = s.shell("--name top -p fleet");
        shell.background("--name first -p ci --cwd part -- sandbox-run --name below");
        shell.background("--name second -p review");
        let table = s.runner("ps").run().succeeds().stdout.clone();
        let lines: Vec<_> = table.lines().collect();
        assert_eq!(
            lines[0].split_whitespace().collect::<Vec<_>>(),
            ["NAME", "PROFILE", "DIRECTORY", "AGE", "CPU", "MEMORY", "COMMAND"]
        );
        assert_eq!(lines.len(), 5, "{table}");
        for (line, (name, profile, directory)) in lines[1..].iter().zip([
            ("top", "fleet", "."),
            ("├─ first", "ci", "part"),
            ("│  └─ below", "ci", "part"),
            ("└─ second", "review", "."),
        ]) {
            let cells: Vec<_> = line.strip_prefix(name).expect(&table).split_whitespace().collect();
            assert_eq!(cells[..2], [profile, &s.path(directory)], "{table}");
            assert!(cells[2].ends_with(['s', 'm']) && line.contains("sh -c"), "{table}");
        }

        let rows = s.json("ps --json");
        assert_eq!(entry(&rows, "id", "top")["pid"], shell.top.pid().as_raw());
        assert_eq!(entry(&rows, "id", "top/first/below")["parent"], "top/first");
        assert!(eventually(|| s.json("ps --json")[0]["age_seconds"].as_u64() > Some(0)));
        shell.run("sandbox-run ps").shows("└─ below").shows("second").never_shows("top ");
        shell.top.finish().succeeds();
        assert_eq!(ids(s), [""; 0]);
    });
}

#[test]
fn ps_shows_no_control_characters_from_a_childs_command_line() {
    each_caller(|s| {
        let mut shell = s.shell("");
        shell.background(r#"-- env "A=$(printf '\033[2J\nforged')" nice"#);
        s.runner("ps").run().shows("forged").never_shows("\x1b").never_shows("\nforged");
    });
}

#[test]
fn stop_asks_politely_first() {
    each_caller(|s| {
        let run = s.sh("--name top", "trap 'echo saved; exit 3' TERM; echo ready; sleep 600 & wait").start();
        s.runner("stop top").run().succeeds();
        run.finish().exits(3).shows("saved");
        assert_eq!(ids(s), [""; 0]);
    });
}

#[test]
fn stopping_a_parent_asks_its_children_politely_too() {
    each_caller(|s| {
        let script =
            r#"trap 'trap "" TERM; read -t 0.2; echo saved; exit 3' TERM; echo ready; sleep 600 & wait"#;
        let run = s.runner("--name top -- sandbox-run -- bash -c").arg(script).start();
        s.runner("stop top").run().succeeds();
        run.finish().exits(3).shows("saved");
    });
}

#[test]
fn stop_kills_a_tree_that_ignores_the_request() {
    each_caller(|s| {
        for flags in ["--name it", "--name it -- sandbox-run", "-- sandbox-run --name it"] {
            let run = s.sh(flags, "trap '' TERM; echo ready; sleep 600").start();
            let tree = run.descendants();
            s.runner("stop it").run().succeeds();
            run.finish().dies_by(SIGKILL as i32);
            assert!(!tree.into_iter().any(is_alive));
        }
    });
}

#[test]
fn stop_ends_only_the_sandbox_that_it_names() {
    each_caller(|s| {
        let mut shell = s.shell("--name top");
        for name in ["a", "b"] {
            shell.background(&format!("--name {name} -- sandbox-run --name worker"));
        }
        s.runner("stop worker").run().is_refused(&["top/a/worker", "top/b/worker"]);
        s.runner("stop nobody").run().is_refused(&["nobody", "sandbox-run ps"]);
        assert_eq!(ids(s).len(), 5);
        s.runner("stop a/worker").run().succeeds();
        assert!(eventually(|| ids(s) == ["top", "top/b", "top/b/worker"]));
        s.runner("stop top").run().succeeds();
        shell.top.finish().dies_by(SIGTERM as i32);
    });
}

#[test]
fn a_name_is_taken_while_its_run_lives_and_free_after_sigkill() {
    each_caller(|s| {
        s.mkdir("~/lib");
        let mut shell = s.shell("--name top");
        shell.background("--name child");
        s.launch("--name top").is_refused(&["top", "running already"]);
        shell.top.signal(SIGKILL);
        shell.top.finish().dies_by(SIGKILL as i32);
        s.runner("stop top").run().is_refused(&["no running sandbox"]);
        grant(s, "~/lib").is_refused(&["no running sandbox"]);
        assert_eq!(ids(s), [""; 0]);

        let again = s.shell("--name top");
        assert_eq!(ids(s), ["top"]);
        assert_eq!(s.json("ps --json")[0]["pid"], again.top.pid().as_raw());
    });
}

#[test]
fn a_childs_name_is_taken_while_it_lives_and_free_after_sigkill() {
    each_caller(|s| {
        let mut shell = s.shell("--name top");
        let child = "sandbox-run --name child -- sh -c 'echo up; exec sleep 600'";
        shell.run(&format!("({child} & echo $! > pid) | head -n 1")).prints("up");
        shell.run("sandbox-run --name child -- true").is_refused(&["child", "running already"]);
        shell.run("kill -KILL $(cat pid)").succeeds();
        assert!(eventually(|| ids(s) == ["top"]));
        shell.background("--name child");
        assert_eq!(ids(s), ["top", "top/child"]);
    });
}

#[test]
fn a_process_that_gets_a_dead_runs_id_is_not_taken_for_it() {
    as_root(|s| {
        let script = "mkfifo up
            $RUNNER --name top -- sh -c 'echo > up; exec sleep 600' & runner=$!
            read _ < up; kill -KILL $runner; wait $runner || :
            echo $((runner - 1)) > /proc/sys/kernel/ns_last_pid
            sleep 600 & test $! = $runner
            $RUNNER stop top || echo refused
            $RUNNER ps --json
            kill -USR1 $runner; wait $runner || kill -l $?";
        let mut unshare = s.bare("unshare");
        unshare
            .args(["--pid", "--fork", "--mount-proc", "sh", "-ec", script])
            .run()
            .prints("refused\n[]\nUSR1");
    });
}

#[test]
fn a_grant_of_a_protected_directory_makes_its_exceptions_writable() {
    each_caller(|s| {
        s.mkdir("~/data/conf/local");
        let mut shell =
            s.shell("--name top --grant-ro ~/data --protect ~/data/conf --unprotect ~/data/conf/local");
        shell.run("touch ~/data/conf/local/new").fails_with(EROFS);
        grant(s, "~/data/conf").succeeds();
        shell.run("touch ~/data/conf/local/new").succeeds();
        shell.run("touch ~/data/conf/new").fails_with(EROFS);
    });
}

#[test]
fn a_grant_makes_no_mount_point_in_a_read_only_directory_of_the_hosts() {
    each_caller(|s| {
        s.mkdir("~/data/there");
        let mut shell = s.shell("--name top --grant-ro ~/data");
        grant(s, "~/data/there").succeeds();
        shell.run("touch ~/data/there/new").succeeds();
        s.host("mv ~/data ~/old; mkdir -p ~/data/absent");
        grant(s, "~/data/absent").exits(125).says(EROFS);
        assert!(!s.exists("~/old/absent"));
    });
}

#[test]
fn a_grant_leaves_the_hosts_shared_mounts_in_place() {
    each_caller(|s| {
        s.mkdir("~/disk");
        let script = "mount -t tmpfs disk ~/disk; mount --make-shared ~/disk
            mkdir -p ~/disk/data/inner; mount -t tmpfs inner ~/disk/data/inner; echo text > ~/disk/data/inner/file
            $runner start --name top --owner $$ >/dev/null
            $runner grant top ~/disk/data
            $runner exec top -- cat ~/disk/data/inner/file
            $runner stop top
            cat ~/disk/data/inner/file";
        with_own_mounts(s, script).run().prints("text\ntext");
    });
}

#[test]
fn an_approved_part_of_a_key_store_is_writable_where_landlock_has_no_rule_for_it() {
    each_caller(|s| {
        s.host("mkdir -p ~/mnt/home/.aws/sso/cache ~/mnt/home/.aws/cli ~/mnt/home/work; touch ~/mnt/home/.aws/config");
        let script = r#"mount --bind ~/mnt /mnt; export HOME=/mnt/home; cd ~/work
            $runner start --name top --owner $$ --grant-ro ~ >/dev/null
            for part in ~/.aws/sso/cache ~/.aws/cli; do
                id=$($runner exec top -- sandbox-run ask --json --grant $part | grep -o '"id": *"[^"]*' | cut -d'"' -f4)
                $runner approve $id $part
            done
            $runner exec top -- touch ~/.aws/sso/cache/new ~/.aws/cli/new
            ! $runner exec top -- cat ~/.aws/config
            $runner stop top"#;
        with_own_mounts(s, script).run().succeeds().says(ENOENT);
        assert!(s.exists("~/mnt/home/.aws/sso/cache/new") && s.exists("~/mnt/home/.aws/cli/new"));
    });
}
