//! `--events`, `--report` and the audit log say who ran what, and no sandbox can touch them.

use std::collections::BTreeSet;
use std::net::TcpListener;

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::kill;
use serde_json::{Value, json};

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::support::*;

#[track_caller]
fn parse(lines: &str) -> Vec<Value> {
    assert!(lines.ends_with('\n'), "{lines:?}");
    lines.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[track_caller]
pub fn events(s: &Scratch, path: &str) -> Vec<Value> {
    parse(&s.read(path))
}

/// The value of `key` in each event of one kind.
pub fn named(events: &[Value], kind: &str, key: &str) -> Vec<Value> {
    events.iter().filter(|event| event["event"] == kind).map(|event| event[key].clone()).collect()
}

#[track_caller]
fn report(s: &Scratch) -> Value {
    serde_json::from_str(&s.read("~/report")).unwrap()
}

#[test]
fn a_run_and_its_sub_agents_are_logged_as_they_start_and_end() {
    each_caller(|s| {
        s.mkdir("~/data");
        let mut runner = s.runner("--name team -p ci --grant ~/data -e TOKEN --timeout 1h --events ~/log");
        let mut shell = Shell::open(runner.env("TOKEN", "hunter2"));
        let pid = shell.top.pid().as_raw();
        shell.enter("--name architect -p review");
        assert!(eventually(|| s.read("~/log").contains("team/architect")));
        shell.run("sandbox-run --name helper -- sh -c 'exit 7'").exits(7);
        shell.leave();
        shell.top.finish().succeeds();

        let events = events(s, "~/log");
        assert_eq!(named(&events, "start", "run"), ["team", "team/architect", "team/architect/helper"]);
        assert_eq!(named(&events, "start", "depth"), [0, 1, 2]);
        assert_eq!(named(&events, "start", "directory"), [s.path(".").as_str(); 3]);
        assert_eq!(named(&events, "start", "profiles")[..2], [json!(["ci"]), json!(["review"])]);
        assert_eq!(named(&events, "start", "command")[2], json!(["sh", "-c", "exit 7"]));
        assert_eq!(named(&events, "exit", "run"), ["team/architect/helper", "team/architect", "team"]);
        assert_eq!(named(&events, "exit", "status"), [7, 0, 0]);
        let policies = named(&events, "start", "policy");
        for (policy, access) in policies.iter().zip(["write", "read", "read"]) {
            assert_eq!(policy["paths"][s.path("~/data")], access);
        }
        assert!(policies[0]["variables"].as_array().unwrap().contains(&json!("TOKEN")));
        assert!(!s.read("~/log").contains("hunter2"));
        for event in &events {
            assert_eq!((&event["uid"], &event["pid"]), (&json!(s.uid), &json!(pid)), "{event}");
            let time = humantime::parse_rfc3339(event["time"].as_str().unwrap()).unwrap();
            assert!(time.elapsed().unwrap().as_secs() < 3600, "{event}");
        }
    });
}

#[test]
fn grants_and_denials_are_logged_under_the_run_that_met_them() {
    each_caller(|s| {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        s.mkdir("~/next");
        let mut shell = s.shell("--name top --net proxy --watch --events ~/log --report ~/report");
        s.runner("grant top ~/next --ro").run().succeeds();
        for depth in 0..2 {
            shell.run(&format!("touch ~/next/{depth}")).fails_with(EROFS);
            shell.run(&format!("! sandbox-run connect 127.0.0.1 {port}")).succeeds();
            shell.run("sandbox-run --net host -- true").exits(125);
            shell.enter("--name child");
        }
        shell.top.finish().succeeds();

        let events = events(s, "~/log");
        assert_eq!(named(&events, "grant", "path")[0], s.path("~/next"));
        assert_eq!(named(&events, "grant", "access")[0], "read");
        let denials: Vec<_> = events.iter().filter(|event| event["event"] == "denied").collect();
        for (depth, run) in ["top", "top/child"].into_iter().enumerate() {
            let own: Value = denials.iter().copied().filter(|event| event["run"] == run).cloned().collect();
            assert_eq!(entry(&own, "kind", "write")["target"], s.path(&format!("~/next/{depth}")));
            assert_eq!(entry(&own, "kind", "network")["target"], format!("127.0.0.1:{port}"));
            assert!(entry(&own, "kind", "subagent")["reason"].as_str().unwrap().contains("--net"));
        }
        assert_eq!(denials.len(), 6, "{denials:#?}");
        let reported = &report(s)["denials"];
        assert_eq!(entry(reported, "kind", "write")["target"], s.path("~/next/0"));
        assert_eq!(entry(reported, "kind", "network")["target"], format!("127.0.0.1:{port}"));
    });
}

#[test]
fn every_ending_is_in_the_log_and_the_report() {
    each_caller(|s| {
        for (flags, script, ending, status, signal) in [
            ("", "true", "exited", json!(0), json!(null)),
            ("", "exit 124", "exited", json!(124), json!(null)),
            ("", "kill -KILL $$", "signalled", json!(null), json!(9)),
            ("--timeout 100ms", "sleep 100", "timed-out", json!(124), json!(null)),
            ("--isolation landlock -p dev", "exit 3", "exited", json!(3), json!(null)),
        ] {
            let _ = s.sh(&format!("--name job --events ~/log --report ~/report {flags}"), script).run();
            let (exit, report) = (events(s, "~/log").pop().unwrap(), report(s));
            for record in [&exit, &report] {
                let found = (&record["ending"], &record["status"], &record["signal"]);
                assert_eq!(found, (&json!(ending), &status, &signal), "{script}");
            }
            assert_eq!((&report["name"], &report["command"]), (&json!("job"), &json!(["sh", "-c", script])));
            assert!(report["seconds"].as_f64().unwrap() > 0.0 && report["kept"].is_null(), "{report}");
        }
        assert_eq!(named(&events(s, "~/log"), "start", "run").len(), 5);

        s.runner("--report ~/report -- no-such-program").run().exits(127);
        assert_eq!(report(s)["status"], 127);
        s.sh("--name left --report ~/report", "echo work > /tmp/file").run().succeeds();
        assert!(report(s)["kept"].as_str().unwrap().ends_with("left"));
        let running = s.sh("--report ~/report", "echo ready; exec sleep 100").start();
        running.signal(SIGTERM);
        running.finish().dies_by(SIGTERM as i32);
        assert_eq!(report(s)["signal"], SIGTERM as i32);
    });
}

#[test]
fn a_changed_alert_file_is_a_warning_and_a_sub_agent_can_keep_its_own_log() {
    each_caller(|s| {
        s.needs("make");
        s.write("Makefile", "all:\n\tsandbox-run --name child --events child.jsonl -- touch .envrc");
        s.runner("--name build --events events.jsonl --report report.json -- make").run().succeeds();
        let (all, childs) = (events(s, "events.jsonl"), events(s, "child.jsonl"));
        assert!(named(&all, "warning", "message")[0].as_str().unwrap().contains(".envrc"));
        assert_eq!(named(&all, "exit", "run"), ["build/child", "build"]);
        assert_eq!(named(&childs, "exit", "run"), ["build/child"]);
    });
}

#[test]
fn a_sub_agent_that_is_killed_or_outlived_still_has_an_exit() {
    each_caller(|s| {
        let mut shell = s.shell("--name top --events ~/log");
        shell.background("--name stopped");
        shell.background("--name outlived");
        shell.run("sandbox-run stop stopped").succeeds();
        let start = "sandbox-run --name killed -- sh -c 'echo > up; exec sleep 600'";
        shell.run(&format!("mkfifo up; {start} & read _ < up; kill -KILL $!")).succeeds();
        shell.top.finish().succeeds();
        let mut ended = named(&events(s, "~/log"), "exit", "run");
        ended.sort_by_key(Value::to_string);
        assert_eq!(ended, ["top", "top/killed", "top/outlived", "top/stopped"]);
    });
}

#[test]
fn the_log_and_the_report_are_out_of_reach_even_in_the_working_directory() {
    each_caller(|s| {
        s.mkdir("logs");
        s.profile("audited", format!("extends = ['ci']\naudit.file = '{}'", s.path("logs/audit")));
        let mut shell = s.shell("-p audited --events logs/events --report logs/report");
        shell.run("echo text > logs/other && mv logs/other logs/moved && rm logs/moved").succeeds();
        assert!(eventually(
            || s.read("logs/audit").contains("start") && s.read("logs/events").contains("start")
        ));
        for _depth in 0..2 {
            for file in ["logs/audit", "logs/events", "logs/report"] {
                let script = format!("cat {file}; echo forged >> {file}; mv {file} gone; rm -f {file}");
                shell.run(&script).fails_with(EBUSY).never_shows("start");
            }
            shell.run("mv logs gone").fails_with(EBUSY);
            shell.run("ls -l /proc/[0-9]*/fd").shows("pipe:").never_shows("logs/");
            shell.enter("");
        }
        shell.top.finish().succeeds();
        for log in ["logs/audit", "logs/events"] {
            assert_eq!(named(&events(s, log), "exit", "status"), [0, 0, 0]);
        }
        assert_eq!(serde_json::from_str::<Value>(&s.read("logs/report")).unwrap()["status"], 0);
    });
}

#[test]
fn a_log_that_cannot_be_written_stops_the_launch() {
    each_caller(|s| {
        s.profile("audited", "audit.file = '/dev/full'");
        s.host("mkfifo unread");
        for (flags, name) in [
            ("--events unread", "unread"),
            ("--events absent/log", "absent/log"),
            ("--events /dev/full", "/dev/full"),
            ("-p audited", "/dev/full"),
            ("--report absent/report", "absent/report"),
        ] {
            s.launch(flags).is_refused(&[name]);
        }
        s.launch("--events log --report report").prints("started");
    });
}

#[test]
fn a_link_that_an_earlier_run_planted_does_not_redirect_a_log() {
    each_caller(|s| {
        s.write("~/.bashrc", "mine\n");
        s.sh("", "ln -s ~/.bashrc log").run().succeeds();
        for flag in ["--events", "--report", "check --junit"] {
            s.launch(&format!("{flag} log")).is_refused(&["the link", ".bashrc"]);
            assert_eq!(s.read("~/.bashrc"), "mine\n");
        }
    });
}

#[test]
fn lines_stay_whole_when_64_runs_share_a_log() {
    each_caller(|s| {
        // Longer than a pipe's atomic write, and with all that could break a line.
        let argument = r#""$(head -c 20000 /dev/zero | tr '\0' x; printf '\n"\\\033\377')""#;
        s.host(&format!(
            "seq 64 | xargs -P 64 -I @ $RUNNER -p ci --name r@ --events ~/log -- true {argument}"
        ));
        let events = events(s, "~/log");
        for kind in ["start", "exit"] {
            let runs: Vec<_> = named(&events, kind, "run").iter().map(Value::to_string).collect();
            assert_eq!((runs.len(), BTreeSet::from_iter(&runs).len()), (64, 64));
        }
        assert!(named(&events, "start", "command").iter().all(|command| command.to_string().len() > 20000));
    });
}

#[test]
fn the_journal_gets_each_event_and_must_be_there() {
    each_caller_on_own_host(|s| {
        s.needs(PYTHON);
        s.profile("audited", "extends = ['ci']\naudit.journal = true");
        s.write(
            "journal.py",
            r#"
import socket, subprocess, sys
journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
journal.bind('/run/systemd/journal/socket')
subprocess.run(sys.argv[1:], check=True)
journal.sendto(b'', journal.getsockname())
while entry := journal.recv(1 << 20):
    fields = dict(line.split('=', 1) for line in entry.decode().splitlines())
    assert fields['SYSLOG_IDENTIFIER'] == 'sandbox-run', fields
    print(fields['MESSAGE'])"#,
        );
        let setup = "mkdir -p /run/systemd/journal; chmod 777 /run/systemd/journal";
        let run = "$RUNNER -p audited --name top -- sandbox-run --name child -- test ! -e /run/systemd";
        let outcome = on_host(s, setup, &format!("{PYTHON} journal.py {run}")).run();
        let events = parse(&outcome.succeeds().stdout);
        assert_eq!(named(&events, "start", "run"), ["top", "top/child"]);
        assert_eq!(named(&events, "exit", "status"), [0, 0]);
        on_host(s, setup, run).run().is_refused(&["journal"]);
    });
}

#[test]
fn a_grant_that_fails_is_logged_as_denied() {
    each_caller(|s| {
        s.mkdir("~/good");
        s.mkdir("~/secret");
        let shell = s.shell("--name top --hide ~/secret --events ~/log");
        s.runner("grant top ~/secret").run().exits(125);
        // The plan for this one is good, and only mounting it fails.
        s.runner("grant top /usr/share").run().exits(125).says("read-only for the whole run");
        s.runner("grant top ~/good").run().succeeds();
        shell.top.finish().succeeds();
        let events = events(s, "~/log");
        assert_eq!(named(&events, "grant", "path"), [s.path("~/good")]);
        assert_eq!(named(&events, "denied", "target"), [s.path("~/secret").as_str(), "/usr/share"]);
        assert_eq!(named(&events, "denied", "kind"), ["grant"; 2]);
    });
}

#[test]
fn the_death_of_init_is_told_from_that_of_the_command() {
    each_caller(|s| {
        for (victim, ending) in [("sandbox-init", "broken"), ("sleep", "signalled")] {
            let run = s.sh("--report ~/report", "echo ready; exec sleep 600").start();
            let mut found = None;
            assert!(eventually(|| {
                found = run.process_named(victim);
                found.is_some()
            }));
            kill(found.unwrap(), SIGKILL).unwrap();
            let outcome = run.finish();
            outcome.dies_by(libc::SIGKILL);
            assert_eq!(outcome.stderr.contains("the sandbox's init died"), ending == "broken");
            assert_eq!(report(s)["ending"], ending);
        }
    });
}

#[test]
fn a_command_that_ran_before_init_could_say_so_is_not_reported_as_never_started() {
    each_caller(|s| {
        s.host("cp /bin/sh held");
        // An exec waits until the lease on its file is given up.
        let lease = r#"$| = 1; $SIG{IO} = sub { print "opened\n" };
            open F, "held" and fcntl F, Fcntl::F_SETLEASE, F_WRLCK or die $!; print "ready\n"; <STDIN>"#;
        let mut lease = s.bare_perl(lease).start();
        let mut run =
            s.runner("--report ~/report -- ./held -c").arg("echo ran; exec sleep 600").in_background();
        lease.expect("opened");
        // Init is waiting for the command's exec, and stops as soon as that is done.
        let init = run.process_named("sandbox-init").unwrap();
        kill(init, SIGSTOP).unwrap();
        lease.finish().succeeds();
        run.expect("ran");
        kill(init, SIGKILL).unwrap();
        run.finish().dies_by(libc::SIGKILL).says("the sandbox's init died");
        assert_eq!(report(s)["ending"], "broken");
    });
}

#[test]
fn an_init_that_dies_before_the_command_is_a_failed_launch() {
    each_caller(|s| {
        // Init starts no command until the log has taken its first line, and this one is full.
        s.host("mkfifo ~/log");
        let reader = r#"$| = 1; sysopen F, shift, O_RDWR | O_NONBLOCK or die $!;
            1 while syswrite F, "x" x 4096; print "ready\n"; <STDIN>"#;
        let reader = s.bare_perl(reader).arg(s.path("~/log")).start();
        let run = s.runner("--events ~/log --report ~/report -- echo ran").in_background();
        assert!(eventually(|| ["sandbox-log", "sandbox-init"]
            .iter()
            .all(|it| run.process_named(it).is_some())));
        let init = run.process_named("sandbox-init").unwrap();
        kill(init, SIGKILL).unwrap();
        assert!(eventually(|| !is_alive(init)));
        reader.finish().succeeds();
        run.finish().exits(125).says("init ended before the command started").never_shows("ran");
        assert_eq!(report(s)["ending"], "failed");
    });
}

#[test]
fn characters_that_a_terminal_acts_on_are_escaped() {
    each_caller(|s| {
        let word = "a\u{9b}2J\u{202e}b\u{200f}\u{7f}\u{2028}größe";
        s.runner("--events ~/log --report ~/report -- true").arg(word).run().succeeds();
        for text in [s.read("~/log"), s.read("~/report")] {
            assert!(text.contains(r"a\u009b2J\u202eb\u200f\u007f\u2028größe"), "{text}");
        }
        assert_eq!(named(&events(s, "~/log"), "start", "command"), [json!(["true", word])]);
    });
}

#[test]
fn the_logger_is_confined() {
    each_caller(|s| {
        let run = s.sh("--events ~/log", "echo ready; read _; true").start();
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", run.process_named("sandbox-log").unwrap()));
        let status = status.unwrap();
        for line in ["CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
            assert!(status.contains(line), "{status}");
        }
        run.finish().succeeds();
    });
}

#[test]
fn an_apply_on_the_host_is_logged_where_the_run_was() {
    each_caller(|s| {
        s.write("~/victim", "mine\n");
        s.sh("--cow --name job --events ~/log --report ~/report", "touch made").run().succeeds();
        assert_eq!(report(s)["kept_files"], json!([s.path("made")]));
        s.runner("apply job --check").run().succeeds();
        s.runner("apply job").run().succeeds();
        s.runner("undo job").run().succeeds();
        let events = events(s, "~/log");
        assert_eq!(named(&events, "apply", "paths"), [json!([s.path("made")])]);
        assert_eq!(named(&events, "undo", "work"), ["job"]);
        // Since the run's end, anything may have taken the log's place.
        s.host("ln -sf ~/victim ~/log");
        s.runner("apply job").run().succeeds();
        assert_eq!(s.read("~/victim"), "mine\n");
    });
}
