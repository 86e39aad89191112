//! An orchestrator inside a sandbox holds workers open, each with its own workspace.

use crate::support::*;

#[test]
fn an_orchestrator_holds_eight_workers_and_a_ninth_waits() {
    each_caller(|s| {
        let mut shell = s.shell("--name team");
        shell
            .run("for n in $(seq 8); do sandbox-run start --name w$n || exit; done | xargs")
            .prints("w1 w2 w3 w4 w5 w6 w7 w8");
        shell.run("for n in $(seq 8); do echo $n | sandbox-run cp - w$n:/tmp/.own; done").succeeds();
        shell
            .run("for n in $(seq 8); do sandbox-run exec w$n -- cat /tmp/.own; done | xargs")
            .prints("1 2 3 4 5 6 7 8");
        s.runner("exec team/w3 -- cat /tmp/.own").run().prints("3");
        s.runner("cp w4:/tmp/.own -").run().prints("4");

        shell.run("sandbox-run start --name w9 -- sh -c 'echo ninth; exit 9' > /tmp/.name 2>&1 &").succeeds();
        assert!(eventually(|| s.runner("ps").run().stdout.contains("w9")));
        let rows = s.json("ps --json");
        assert_eq!(entry(&rows, "id", "team/w9")["state"], "waiting");
        assert_eq!(entry(&rows, "id", "team/w9")["command"][0], "sh");
        assert!(entry(&rows, "id", "team/w8")["memory_bytes"].as_u64().unwrap() > 0);
        shell.run("sandbox-run ps").shows("waiting");
        shell.run("sandbox-run exec w9 -- true").is_refused(&["w9", "waiting for a slot"]);
        shell
            .run("sandbox-run stop w1 && until [ -s /tmp/.name ]; do sleep 0.02; done; sandbox-run wait w9")
            .exits(9);
        shell.run("sandbox-run logs w9").prints("ninth");
        s.runner("logs team/w9").run().prints("ninth");
        shell.top.finish().succeeds();
        assert_eq!(s.json("runs --json"), serde_json::json!([]));
    });
}

#[test]
fn a_sub_agent_that_waits_can_be_stopped() {
    each_caller(|s| {
        let mut shell = s.shell("--name team --max-concurrent 1");
        shell.background("--name holder");
        shell.run("(sandbox-run --name late -- touch ran; echo $? > status) > said 2>&1 &").succeeds();
        assert!(eventually(|| s.runner("ps").run().stdout.contains("late")));
        s.runner("stop late").run().succeeds();
        assert!(eventually(|| s.exists("status") && s.read("status") == "125\n"));
        assert!(s.read("said").contains("stopped while it waited") && !s.exists("ran"));
    });
}

#[test]
fn ps_lists_more_that_wait_than_a_connection_has_room_for() {
    each_caller(|s| {
        let mut shell = s.shell("--name team --max-concurrent 1");
        shell.background("--name holder");
        // Long commands, so that fewer fill it.
        let script = "words=$(seq -f %0120g 24); for n in $(seq 100); do sandbox-run -- echo $words > /dev/null 2>&1 & done";
        shell.run(script).succeeds();
        let listed = || s.json("ps --json").as_array().unwrap().len();
        assert!(eventually(|| listed() == 102));
        assert_eq!([(); 10].map(|()| listed()), [102; 10]);
    });
}

#[test]
fn a_worker_that_waits_shows_nothing_of_an_older_one_of_its_name() {
    each_caller(|s| {
        let mut shell = s.shell("--name team --max-concurrent 1");
        shell.run("sandbox-run start --name job -- echo old && sandbox-run wait job").succeeds();
        shell.run("sandbox-run logs job").prints("old");
        shell.background("--name holder");
        shell.run("sandbox-run start --name job -- echo new > /dev/null 2>&1 &").succeeds();
        assert!(eventually(|| s.runner("ps").run().stdout.contains("waiting")));
        shell.run("sandbox-run wait job").is_refused(&["job", "waiting for a slot"]);
        s.runner("logs team/job").run().is_refused(&["job", "waiting for a slot"]);
    });
}

#[test]
fn a_worker_does_not_get_the_calls_for_an_ended_sandbox_of_its_name() {
    each_caller(|s| {
        s.start("box", "").stop();
        let mut shell = s.shell("--name team");
        shell.run("sandbox-run start --name box").succeeds();
        s.runner("exec box -- true").run().is_refused(&["box: it has ended", "team/box"]);
        s.runner("cp - box:/tmp/.secret").run().is_refused(&["box: it has ended"]);
        s.runner("exec team/box -- true").run().succeeds();
    });
}

#[test]
fn a_siblings_or_a_parents_sandbox_cannot_be_entered() {
    each_caller(|s| {
        let mut shell = s.shell("--name team");
        shell.run("sandbox-run start --name a && sandbox-run start --name b -- sleep 600").succeeds();
        for name in ["b", "team", "team/b", "a", "../b"] {
            for call in
                [format!("exec {name} -- true"), format!("cp {name}:/etc/passwd -"), format!("attach {name}")]
            {
                shell
                    .run(&format!("sandbox-run exec a -- sandbox-run {call}"))
                    .exits(125)
                    .never_shows("root");
            }
        }
        // Init itself lets nobody in from inside.
        let own = r#"use Socket; socket(I, AF_UNIX, SOCK_SEQPACKET, 0); connect(I, pack_sockaddr_un("/dev/sandbox-run/socket"));
            send(I, "S\2\6" . $ARGV[0] =~ s/^(.*)$/$1 ? "\1\1$1" : "\0"/er, 0); recv(I, $r, 99, 0); print length $r ? "entered" : "nothing""#;
        s.write("enter.pl", own);
        shell.run("perl enter.pl ''").prints("nothing");
        shell.run("perl enter.pl b").prints("entered");
        shell.run("sandbox-run exec a -- sh -c 'sandbox-run start --name own && sandbox-run exec own -- echo in'").prints("own\nin");
        shell.run("sandbox-run exec a/own -- echo deep").prints("deep");
    });
}

#[test]
fn a_worker_is_fenced_into_one_directory() {
    each_caller(|s| {
        s.write("api/file", "api");
        s.write("web/file", "web");
        s.write("~/data/file", "data");
        let mut shell = s.shell("--grant ~/data");
        shell.run("sandbox-run --fence api -- sh -c 'cat file; touch made'").succeeds().prints("api");
        shell.run("sandbox-run --fence api -- cat ../web/file").fails_with(ENOENT);
        shell.run("sandbox-run --fence api -- cat ~/data/file").fails_with(ENOENT);
        shell.run("sandbox-run --cwd api -- cat ../web/file ~/data/file").succeeds().prints("webdata");
        assert!(s.exists("api/made"));
    });
}

#[test]
fn a_workers_changes_are_its_own_until_its_parent_applies_them() {
    for parent in ["", "--cow --name top"] {
        each_caller(|s| {
            s.write("shared", "old\n");
            let mut shell = s.shell(parent);
            shell.run("sandbox-run start --cow --name a && sandbox-run start --cow --name b").succeeds();
            shell.run("sandbox-run exec a -- sh -c 'echo new > shared; echo a > from-a'").succeeds();
            shell.run("sandbox-run exec b -- sh -c 'cat shared; ls'").prints("old\nshared");
            shell.run("cat shared; ls").prints("old\nshared");
            shell.run("sandbox-run exec a -- sandbox-run -- cat shared").prints("new");
            shell.run("sandbox-run stop a; sandbox-run wait a; sandbox-run diff a").shows("+new");
            shell.run("sandbox-run apply a && cat shared from-a").succeeds().shows("new\na");
            assert_eq!(s.read("shared"), if parent.is_empty() { "new\n" } else { "old\n" });
        });
    }
}

#[test]
fn a_workers_overlay_keeps_its_parents_guards() {
    each_caller(|s| {
        s.repository("plain");
        s.host("mv plain 'odd name'");
        s.write("odd name/deep/secret", "hidden");
        s.write("odd name/deep/open", "open");
        let mut runner = s.runner("--hide **/secret --protect **/.git/config --protect **/.git/hooks --cwd");
        let mut shell = Shell::open(runner.arg("odd name"));
        shell.run("cat deep/secret").is_denied();
        shell.enter("--cow");
        shell.run("cat deep/open; echo changed > deep/open; touch .git/new").succeeds().prints("open");
        shell.run("cat deep/secret").is_denied();
        shell.run("tee -a .git/config").fails_with(EROFS);
        shell.run("touch .git/hooks/pre-commit").fails_with(EROFS);
        shell.run("mv deep moved").fails_with("busy");
        shell.leave();
        assert_eq!(s.read("odd name/deep/open"), "open");
        assert!(!s.exists("odd name/.git/new"));
    });
}

#[test]
fn a_workers_overlay_has_nothing_under_its_parents_guards() {
    each_caller(|s| {
        for file in ["deep/secret", "vault/key"] {
            s.write(file, "hidden");
        }
        s.write("deep/open", "open");
        s.host("chmod 750 deep");
        s.write("overlay.py", include_str!("../fixtures/lent_overlay.py"));
        s.needs(PYTHON);
        // Only with a rule above the overlay does Landlock let the parent use it.
        let flags = "--grant ~/projects --hide deep/secret --hide vault";
        s.sh(flags, &format!("{PYTHON} overlay.py"))
            .run()
            .prints("deep 750\nrenamed open: 'open'\nrenamed secret: ''");
    });
}

#[test]
fn a_third_overlay_is_refused_by_name() {
    each_caller(|s| {
        let mut shell = s.shell("--cow");
        shell.enter("--cow");
        shell.run("sandbox-run --cow -- true").is_refused(&["--cow", "only two overlays"]);
        shell.run("sandbox-run -- true").succeeds();
    });
}

#[test]
fn four_workers_commit_on_one_checkout_and_their_parent_applies_them() {
    const TEAM: &str = r#"set -e
        for n in 1 2 3 4; do sandbox-run -q start --cow --name w$n; done > /dev/null
        for n in 1 2 3 4; do
            sandbox-run exec w$n -- sh -ec "echo $n > file$n; git add .; git commit -qm work$n; git branch own$n; echo x >> file$n; git stash -q"
        done
        for n in 1 2 3 4; do sandbox-run exec w$n -- sh -c 'ls file*; git log --format=%s; git branch --list "own*"; git stash list | wc -l' | xargs; done
        git log --all --format=%s; git stash list | wc -l
        for n in 1 2 3 4; do sandbox-run stop w$n; sandbox-run -q apply w$n; done
        cat file1 file2 file3 file4 | xargs; git fsck --no-dangling; git log --all --format=%s | grep -c '^work'"#;
    for (flags, checkout) in
        [("", "."), ("--cow", "."), ("", "~/projects/linked"), ("--cow", "~/projects/linked")]
    {
        each_caller(|s| {
            s.repository(".");
            s.host(
                "git worktree add -q --detach ~/projects/linked; cd ~/projects/linked; git switch -qc side",
            );
            let flags = format!("-p fleet --name team --cwd {checkout} --events ~/log {flags}");
            let own: String = (1..=4).map(|n| format!("file{n} work{n} first own{n} 1\n")).collect();
            s.sh(&flags, TEAM).run().prints(&format!("{own}first\n0\n1 2 3 4\n4"));
            let events = crate::events::events(s, "~/log");
            assert_eq!(crate::events::named(&events, "apply", "work"), ["w1", "w2", "w3", "w4"]);
            assert_eq!(s.exists(&format!("{checkout}/file4")), !flags.contains("--cow"));
        });
    }
}
