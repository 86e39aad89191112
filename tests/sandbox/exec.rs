//! `exec`: commands in a sandbox that lasts.

use std::net::TcpStream;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::events::{events, named};
use crate::support::*;

const SERVER: &str = r#"use IO::Socket::INET; my $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8123", Listen => 5) or die;
    open(my $f, ">", "/tmp/.pid"); print $f $$; close $f; $| = 1;
    while (my $c = $s->accept) { print "served\n" x 20000; print $c "hello\n"; close $c }"#;
const FETCH: &str = r#"perl -MIO::Socket::INET -e 'my $c = IO::Socket::INET->new("127.0.0.1:8123") or die "no server\n"; print <$c>'"#;

#[test]
fn one_exec_starts_a_server_a_second_fetches_and_a_third_kills_it() {
    each_caller(|s| {
        s.write("~/.ssh/id", "key");
        s.write("server.pl", SERVER);
        let lasting = s.start("box", "--net none");
        // It returns although the server still has its output open, and the server can go on writing.
        lasting.sh("perl server.pl & while [ ! -s /tmp/.pid ]; do sleep 0.01; done").succeeds().is_quiet();
        lasting.sh(FETCH).succeeds().prints("hello");
        lasting.sh(FETCH).succeeds().prints("hello");
        assert!(TcpStream::connect("127.0.0.1:8123").is_err());
        lasting.sh("cat ~/.ssh/id").fails_with(ENOENT);
        lasting
            .sh("kill $(cat /tmp/.pid) && while kill -0 $(cat /tmp/.pid) 2> /dev/null; do sleep 0.01; done")
            .succeeds();
        lasting.sh(FETCH).says("no server");
        s.start("control", "--home-ro .ssh").sh("cat ~/.ssh/id").succeeds().prints("key");
    });
}

#[test]
fn a_command_is_as_confined_as_the_first() {
    const STATE: &str = "grep -E '^(Cap|NoNewPrivs|Seccomp|Umask)' /proc/self/status; ls /proc/self/fd; env | sort; ulimit -n; \
                         readlink /proc/self/ns/*; pwd; touch /usr/x 2>&1; unshare -U true 2>&1; true";
    each_caller(|s| {
        let mut first = Shell::open(s.runner("--name plain -e KEPT").env("KEPT", "1").env("SECRET", "1"));
        let inside = first.run(STATE).stdout;
        assert!(inside.contains("KEPT=1") && inside.contains("NoNewPrivs:\t1"));
        s.runner("exec plain -- sh -c")
            .arg(STATE)
            .env("OTHER", "1")
            .run()
            .succeeds()
            .prints(inside.trim_end());
        // They share a Landlock domain, so each can signal the other.
        first.run("sleep 600 > /dev/null 2>&1 & echo $! > /tmp/.a").succeeds();
        s.runner("exec plain -- sh -c")
            .arg("kill $(cat /tmp/.a); sleep 600 & echo $! > /tmp/.b")
            .run()
            .succeeds();
        first.run("kill $(cat /tmp/.b)").succeeds();
        // Neither can look into the processes that start commands.
        first.run("cat /proc/$(grep -l sandbox-spawner /proc/*/comm | cut -d/ -f3)/environ").is_denied();
        s.runner("exec plain -- sh -c").arg("cat /proc/$PPID/environ").run().is_denied();
        first.top.finish().succeeds();
    });
}

#[test]
fn streams_status_and_signals_are_as_for_a_run() {
    each_caller(|s| {
        let lasting = s.start("box", "");
        s.host("seq 300000 > ~/numbers");
        assert_eq!(s.host("$RUNNER exec box -- cat < ~/numbers | cksum"), s.host("cksum < ~/numbers"));
        s.host("cat ~/numbers | $RUNNER exec box -- cat > ~/copy; cmp ~/numbers ~/copy");
        s.bare_sh("{ $RUNNER exec box -- sh -c 'read one'; head -n 1; } < ~/numbers").run().prints("2");
        s.bare_sh("$RUNNER exec box -- sh -c 'echo 1; echo 2 >&2; echo 3 > /dev/stdout' 2>&1")
            .run()
            .prints("1\n2\n3");
        s.bare_sh("$RUNNER exec box -- yes | head -n 1").run().prints("y").is_quiet();
        lasting.sh("echo out; echo err >&2; exit 7").exits(7).shows("out").says("err");
        lasting.sh("kill -USR1 $$").dies_by(libc::SIGUSR1);
        s.runner("exec box -- no-such-program").run().exits(127).says("no-such-program");
        s.runner("exec box -- /etc/passwd").run().exits(126);
        let waiting =
            lasting.command("", "trap 'exit 9' TERM; echo ready; while :; do sleep 0.02; done").start();
        waiting.signal(SIGTERM);
        waiting.finish().exits(9);
    });
}

#[test]
fn output_that_cannot_be_passed_on_is_no_success() {
    // More than the reader's pipe holds, and so little that the command can end.
    const MUCH: &str = "sh -c 'head -c 100000 /dev/zero; echo ready >&2'";
    each_caller(|s| {
        let lasting = s.start("box", "");
        s.bare_sh("$RUNNER exec box -- echo text > /dev/full").run().exits(123).says("No space left");
        s.bare_sh("$RUNNER exec box -- cat < .").run().exits(123).says("Is a directory");

        let slowly = |flags| {
            let script = format!(
                "rm -f status; {{ $RUNNER exec box {flags} -- {MUCH}; echo $? > status; }} | {{ sleep 2; wc -c; }}"
            );
            (s.host(&script), s.read("status"))
        };
        assert_eq!(slowly(""), ("100000\n".into(), "0\n".into()));
        assert_eq!(slowly("--timeout 0.5s").1, "124\n");

        s.host("mkfifo unread");
        let stalled = s.bare_sh(&format!("exec $RUNNER exec box -- {MUCH} 2>&1 1<> unread")).start();
        assert!(eventually(|| lasting.sh("grep -lx -e sh -e head /proc/*/comm | wc -l").stdout == "1\n"));
        stalled.signal(SIGTERM);
        stalled.finish().dies_by(libc::SIGTERM);
    });
}

#[test]
fn a_file_of_the_hosts_is_never_handed_in() {
    each_caller(|s| {
        let _lasting = s.start("box", "");
        s.host("echo text > ~/file; chmod 644 ~/file");
        s.host(
            "$RUNNER exec box -- perl -e 'chmod 0777, \\*STDIN; chmod 0777, \\*STDOUT' < ~/file >> ~/file",
        );
        assert_eq!(s.host("stat -c %a ~/file").trim(), "644");
        s.host("perl -e 'chmod 0600, \\*STDIN' < ~/file");
        assert_eq!(s.host("stat -c %a ~/file").trim(), "600");
    });
}

#[test]
fn the_directory_and_variables_are_those_asked_for_within_the_view() {
    each_caller(|s| {
        s.mkdir("sub");
        s.mkdir("~/other");
        s.host("ln -s ~/other out");
        let lasting = s.start("box", "");
        lasting
            .command("--cwd sub -e A=1=2 -e B=", "echo $PWD $A ${B-unset}")
            .run()
            .prints(&format!("{} 1=2", s.path("sub")));
        lasting.sh("echo ${A-unset}").prints("unset");
        lasting.command("--cwd ~/other", "true").run().is_refused(&["other"]);
        lasting.command("--cwd out", "true").run().is_refused(&["out"]);
        lasting.command("-e NAME", "true").run().is_refused(&["NAME=VALUE"]);
        s.runner("grant box ~/other").run().succeeds();
        lasting.command("--cwd out", "touch made").run().succeeds();
    });
}

#[test]
fn a_timeout_or_the_death_of_exec_ends_its_own_processes_alone() {
    const TREE: &str = "setsid sleep 601 & (sleep 601 &); trap '' TERM; echo ready; sleep 601";
    const COUNT: &str =
        "cat /proc/*/cmdline 2> /dev/null | tr '\\0' ' ' | grep -o 'sleep 60[01]' | sort | xargs";
    each_caller(|s| {
        let lasting = s.start("box", "");
        lasting.sh("sleep 600 &").succeeds();
        let report = || serde_json::from_str::<Value>(&s.read("~/report")).unwrap();
        lasting
            .command("--timeout 0.3s --report ~/report", TREE)
            .run()
            .exits(124)
            .says("timed out after 300ms");
        assert_eq!((&report()["ending"], &report()["name"]), (&json!("timed-out"), &json!("box")));
        lasting.sh(COUNT).prints("sleep 600");
        lasting.command("--timeout 1h --report ~/report", "exit 124").run().exits(124).is_quiet();
        assert_eq!(report()["ending"], "exited");
        assert!(report()["peak_memory_bytes"].as_u64().unwrap() > 0);

        lasting.command("", TREE).start().kill().dies_by(SIGKILL as i32);
        assert!(eventually(|| lasting.sh(COUNT).stdout == "sleep 600\n"));
        // Nor does it get away by stopping its monitor.
        lasting.command("--timeout 0.3s", "kill -STOP $PPID; sleep 601").run().exits(124);
        // Nor by stopping the spawner too, which would have continued the monitor.
        lasting.command("--timeout 1s", "kill -STOP -1; sleep 601").run().exits(124).says("timed out");
        assert!(eventually(|| lasting.sh(COUNT).stdout == "sleep 600\n"));
    });
}

#[test]
fn with_a_terminal_it_gives_a_working_shell() {
    each_caller(|s| {
        let lasting = s.start("box", "");
        let mut terminal = s.terminal();
        let before = terminal.modes();
        terminal.enter("$RUNNER exec box -e PS1=in-box: -- bash --norc");
        terminal.expect("in-box:");
        terminal.resize(31, 97);
        terminal.press("echo $((6 * 7)); sleep 600\r");
        terminal.expect("42");
        assert!(eventually(|| lasting.sh("grep -qx sleep /proc/*/comm").status.success()));
        terminal.press("\x1a");
        terminal.expect("Stopped");
        terminal.press("bg; stty size; echo done$?\r");
        assert!(terminal.expect("done0").contains("31 97"));
        terminal.press("disown; exit 5\r");
        terminal.expect(PROMPT);
        assert!(terminal.output_of("echo status $?").contains("status 5"));
        assert_eq!(terminal.modes(), before);
        lasting.sh("grep -x sleep /proc/*/comm").succeeds();
        // What a command leaves in its own process group outlives the terminal too.
        terminal.output_of("$RUNNER exec box -- sh -c '(sleep 0.3; echo late; touch lived) &'");
        assert!(eventually(|| s.exists("lived")));
    });
}

#[test]
fn a_sandbox_that_is_gone_or_stopping_is_refused_by_name() {
    each_caller(|s| {
        s.runner("exec nobody -- true").run().is_refused(&["nobody"]);
        s.runner("exec ../up -- true").run().is_refused(&["../up"]);
        let lasting = s.start("box", "");
        let script = "trap 'echo asked' TERM; echo ready; while :; do sleep 0.02; done 2> /dev/null";
        let mut stubborn = lasting.command("", script).start();
        let stop = s.bare_sh("echo ready; $RUNNER stop box").start();
        stubborn.expect("asked");
        let late = lasting.sh("true");
        assert!(late.exits(125).stderr.contains("box: it is stopping") || late.stderr.contains("called box"));
        stubborn.finish().dies_by(libc::SIGKILL).says("box has ended");
        stop.finish().succeeds();
        lasting.sh("true").is_refused(&["box"]);
    });
}

#[test]
fn another_users_sandbox_cannot_be_entered() {
    as_root(|s| {
        let lasting = s.start("box", "");
        let store = s.path("~/.local/state");
        s.host("chmod a+rx ~/.. ~ ~/.local ~/.local/state");
        let as_other =
            format!("setpriv --reuid 54399 --regid 54399 --clear-groups env XDG_STATE_HOME={store}");
        s.bare_sh(&format!("{as_other} $RUNNER exec box -- true")).run().exits(125).says("box");
        s.host("rm -rf /tmp/sandbox-run-54399");
        lasting.sh("true").succeeds();
    });
}

#[test]
fn there_is_a_limit_to_the_commands_at_once() {
    each_caller(|s| {
        let lasting = s.start("box", "");
        let script = "mkdir up; for i in $(seq 256); do $RUNNER exec box -- sh -c \"touch up/$i; exec sleep 600\" & done 2> /dev/null; \
                      until [ $(ls up | wc -l) = 256 ]; do sleep 0.1; done; echo ready; read _; kill $!; read _";
        let mut crowd = s.bare_sh(script).start();
        lasting.sh("true").is_refused(&["box", "256 commands"]);
        crowd.send("go");
        assert!(eventually(|| lasting.sh("true").status.success()));
    });
}

#[test]
fn a_client_that_stalls_or_sends_nonsense_costs_the_sandbox_nothing() {
    const CLIENTS: &str = r#"use Socket; $| = 1; my @held; chdir "$ENV{HOME}/.local/state/sandbox-run/runs/box" or die;
        for my $message ("", "S\2", "S\2\6\377", "S\2\6\0", "S\2\6\0", "junk" x 9000) {
            socket(my $init, AF_UNIX, SOCK_SEQPACKET, 0) or die; connect($init, pack_sockaddr_un("socket")) or die;
            send($init, $message, 0) if $message; push @held, $init;
        }
        print "ready\n"; <STDIN>"#;
    each_caller(|s| {
        let lasting = s.start("box", "");
        let nonsense = s.bare_perl(CLIENTS).start();
        let stalled = s
            .bare_sh("exec 3>&1; $RUNNER exec box -- sh -c 'echo ready >&2; exec yes' 2>&3 | sleep 600")
            .start();
        lasting.sh("echo fine").succeeds().prints("fine");
        drop(stalled);
        nonsense.finish().succeeds();
        assert!(eventually(|| lasting.sh("grep -lx sandbox-exec /proc/*/comm | wc -l").stdout == "1\n"));
    });
}

#[test]
fn killing_everything_inside_does_not_close_the_sandbox() {
    each_caller(|s| {
        let lasting = s.start("box", "");
        lasting
            .sh("touch /tmp/.kept; kill -STOP $(grep -l sandbox-spawner /proc/*/comm | cut -d/ -f3)")
            .succeeds();
        lasting.sh("kill -KILL -1; sleep 600").dies_by(libc::SIGKILL).says("monitor was killed");
        lasting.sh("ls /tmp/.kept && touch /usr/x").shows("/tmp/.kept").fails_with(EROFS);
        lasting
            .sh("grep -E '^(CapEff|Seccomp):' /proc/self/status")
            .prints("CapEff:\t0000000000000000\nSeccomp:\t2");
    });
}

#[test]
fn each_exec_and_copy_is_logged() {
    each_caller(|s| {
        let lasting = s.start("box", "--events ~/log");
        lasting.command("-e TOKEN=hunter2 --cwd /tmp", "exit 3").run().exits(3);
        lasting.sh("kill -KILL $PPID").dies_by(libc::SIGKILL);
        s.bare_sh("echo text | $RUNNER cp - box:file").run().succeeds();
        lasting.sh("sandbox-run start --name worker && sandbox-run exec worker -- true").succeeds();
        lasting.stop();

        let events = events(s, "~/log");
        assert_eq!(named(&events, "exec", "run"), ["box", "box", "box", "box/worker"]);
        assert_eq!(named(&events, "exec", "command")[0], json!(["sh", "-c", "exit 3"]));
        assert_eq!(named(&events, "exec", "directory")[0], "/tmp");
        assert_eq!(named(&events, "exec", "variables")[0], json!(["TOKEN"]));
        assert_eq!(named(&events, "exec-exit", "ending"), ["exited", "abandoned", "exited", "exited"]);
        assert_eq!(named(&events, "exec-exit", "status")[0], 3);
        assert_eq!(named(&events, "exec-exit", "exec")[..2], named(&events, "exec", "exec")[..2]);
        assert_eq!(named(&events, "copy", "path"), [s.path("file")]);
        assert_eq!(named(&events, "copy", "direction"), ["in"]);
        assert_eq!(named(&events, "exit", "run"), ["box/worker", "box"]);
        assert!(!s.read("~/log").contains("hunter2"));
    });
}

#[test]
fn it_works_with_landlock_alone() {
    each_caller(|s| {
        s.write("~/.ssh/id", "key");
        let lasting = s.start("box", "--isolation landlock");
        lasting.sh("sleep 600 & echo $! > pid").succeeds();
        lasting.sh(&format!("cat {}", s.path("~/.ssh/id"))).is_denied();
        lasting.sh("sandbox-run start").is_refused(&["`start`", "landlock"]);
        s.runner("cp box:pid ~/pid").run().succeeds();
        s.runner(&format!("cp box:{} ~/stolen", s.path("~/.ssh/id")))
            .run()
            .is_refused(&["Permission denied"]);
        let pid = nix::unistd::Pid::from_raw(s.read("~/pid").trim().parse().unwrap());
        assert!(is_alive(pid));
        lasting.stop();
        assert!(!is_alive(pid));
    });
}
