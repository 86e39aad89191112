//! A log or standard error that nobody reads holds up neither the timeout nor the guards.

use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use crate::support::*;

/// A pipe at `~/pipe` that is open and that nobody reads.
fn pipe(s: &Scratch) -> File {
    s.host("mkfifo ~/pipe");
    OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(s.path("~/pipe")).unwrap()
}

fn fill(mut pipe: &File) {
    while pipe.write(&[b'\n'; 4096]).is_ok() {}
}

fn read_all(mut pipe: &File, into: &mut Vec<u8>) -> String {
    let _ = pipe.read_to_end(into);
    String::from_utf8_lossy(into).into_owned()
}

#[test]
fn the_timeout_ends_the_tree_while_nobody_reads_the_events() {
    each_caller(|s| {
        let pipe = pipe(s);
        let script = "echo ready; read _; trap '' TERM; sandbox-run -- true; sleep 600";
        let mut run = s.sh("--timeout 3s --events ~/pipe", script).start();
        let tree = run.descendants();
        fill(&pipe);
        run.send("go");
        run.finish().exits(124).says("timed out").says("lacks the run's last events");
        assert!(eventually(|| !tree.iter().any(|pid| is_alive(*pid))));
    });
}

#[test]
fn guards_are_renewed_while_nobody_reads_the_events() {
    each_caller(|s| {
        s.repository(".");
        let pipe = pipe(s);
        let mut shell = s.shell("--events ~/pipe --protect .git/config");
        fill(&pipe);
        // Init has this refusal to log.
        shell.run("sandbox-run --grant /srv -- true").exits(125);
        s.host("git config user.name Other");
        assert!(eventually(|| shell.top.output().1.contains("is guarded again")));
        shell.run("tee -a .git/config").fails_with(EROFS);
        shell.run("touch free").succeeds();

        // Without a timeout the runner waits for its reader, who then misses nothing.
        shell.top.send("exit");
        let mut log = Vec::new();
        assert!(eventually(|| read_all(&pipe, &mut log).contains(r#""event":"exit""#)));
        assert!(read_all(&pipe, &mut log).contains(r#""event":"denied""#));
        shell.top.finish().succeeds();
    });
}

#[test]
fn events_that_find_no_room_are_counted_in_the_log() {
    // A refusal with a long reason, as a sub-agent's supervisor sends it to init.
    const FLOOD: &str = r#"use Socket; print "ready\n"; $| = 1; <STDIN>;
        for (1..400) {
            socket(my $init, AF_UNIX, SOCK_SEQPACKET, 0) or die; connect($init, pack_sockaddr_un("/dev/sandbox-run/socket")) or die;
            send($init, "S\2\5\2\1x\x80\x7d" . "y" x 16000, 0) or die; recv($init, my $end, 1, 0);
        }
        print "sent\n"; <STDIN>;"#;
    each_caller(|s| {
        let pipe = pipe(s);
        let mut run = s.perl("--events ~/pipe", &format!("$| = 1; {FLOOD}")).start();
        fill(&pipe);
        run.send("go");
        run.expect("sent\n");
        run.send("end");
        let mut log = Vec::new();
        assert!(eventually(|| {
            (0..100).for_each(|_| drop((&pipe).read_to_end(&mut log)));
            String::from_utf8_lossy(&log[log.len().saturating_sub(300)..]).contains(r#""event":"exit""#)
        }));
        run.finish().succeeds();
        let events = read_all(&pipe, &mut log);
        let events: Vec<serde_json::Value> =
            events.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let dropped: u64 = events.iter().filter_map(|event| event["dropped"].as_u64()).sum();
        let logged = events.iter().filter(|event| event["event"] == "denied").count() as u64;
        assert!(dropped > 0);
        assert_eq!(dropped + logged, 400);
    });
}

#[test]
fn the_runner_ends_at_its_timeout_while_standard_error_is_full() {
    each_caller(|s| {
        s.repository(".");
        let pipe = pipe(s);
        // The command fills it, and the runner then has a warning to give.
        let script = "head -c 1000000 /dev/zero >&2 & sleep 0.2; touch .mcp.json; sleep 600";
        let line = format!("exec $RUNNER --timeout 1s -- sh -c '{script}' 2> ~/pipe");
        s.bare_sh(&line).run().exits(124);
        // Now it is full from the start, where `-v` has lines to write.
        s.bare_sh(&line.replace("--timeout", "-v --timeout")).run().exits(124);

        let mut said = Vec::new();
        read_all(&pipe, &mut said);
        s.bare_sh("exec $RUNNER --timeout 1s -- sleep 600 2> ~/pipe").run().exits(124);
        assert!(read_all(&pipe, &mut said).ends_with("timed out after 1s\n"));
    });
}

#[test]
fn signals_are_passed_on_while_standard_error_is_full() {
    each_caller(|s| {
        let pipe = pipe(s);
        fill(&pipe);
        let script = "trap \"echo caught; exit 9\" TERM; echo ready; while :; do sleep 0.05; done";
        let mut run = s.bare_sh(&format!("exec $RUNNER -v -- sh -c '{script}' 2> ~/pipe")).start();
        run.signal(nix::sys::signal::SIGTERM);
        run.expect("caught\n");
        let mut said = Vec::new();
        assert!(eventually(|| read_all(&pipe, &mut said).contains("cleared up")));
        run.finish().exits(9);
    });
}
