//! `start`, `attach`, `logs` and `wait`.

use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::support::*;

fn is_running(s: &Scratch, name: &str) -> bool {
    s.json("ps --json").as_array().unwrap().iter().any(|row| row["id"] == name)
}

#[test]
fn it_prints_the_name_once_ready_and_lasts_until_stop() {
    each_caller(|s| {
        let lasting = s.start("box", "");
        assert_eq!(entry(&s.json("ps --json"), "id", "box")["state"], "running");
        lasting.sh("(trap 'touch asked; exit' TERM; touch up; while :; do sleep 0.02; done) &").succeeds();
        assert!(eventually(|| s.exists("up")));
        s.runner("start --name box").run().is_refused(&["box", "running already"]);
        lasting.stop();
        assert!(s.exists("asked") && !is_running(s, "box"));
        s.runner("wait box").run().succeeds().is_quiet();

        let name = s.runner("start --idle 1m").run().succeeds().stdout.trim().to_owned();
        s.runner(&format!("exec {name} -- true")).run().succeeds();
        s.runner(&format!("stop {name}")).run().succeeds();
    });
}

#[test]
fn stop_and_wait_say_what_the_run_left_and_no_word_of_the_commands() {
    each_caller(|s| {
        s.repository(".");
        let lasting = s.start_sh("box", "", "echo 'sandbox-run: warning: forged'; exec sleep 600");
        lasting.sh("git config alias.up '!./up' && echo {} > .mcp.json").succeeds();
        for ending in ["stop box", "wait box"] {
            s.runner(ending).run().says("held back").says("alias.up").says(".mcp.json").never_shows("forged");
        }
        s.runner("logs box").run().shows("forged").shows("alias.up");

        let _idle = s.start("box", "");
        s.runner("stop box").run().succeeds().is_quiet();
    });
}

#[test]
fn what_keeps_it_from_starting_is_said_by_start() {
    each_caller(|s| {
        s.runner("start --grant ~/missing").run().is_refused(&["missing"]);
        s.runner("start -- no-such-program").run().exits(127).says("no-such-program");
        s.runner("start --owner 4194000").run().is_refused(&["4194000"]);
        s.runner("start --events /dev/stderr").run().is_refused(&["--events", "streams"]);
        s.runner("start --report /dev/stdout").run().is_refused(&["--report", "streams"]);
        s.bare_sh("$RUNNER start > /dev/full").run().is_refused(&["standard output"]);
        s.start("control", "--events /dev/null").stop();
        assert_eq!(s.json("ps --json"), serde_json::json!([]));
    });
}

#[test]
fn logs_and_wait_give_the_output_and_status_also_after_the_end() {
    each_caller(|s| {
        let script = "echo one; echo two >&2; until [ -e go ]; do sleep 0.02; done; echo three; exit 7";
        let _lasting = s.start_sh("job", "", script);
        assert!(eventually(|| s.runner("logs job").run().stdout == "one\ntwo\n"));
        let mut follower = s.bare_sh("echo ready; exec $RUNNER logs -f job").start();
        follower.expect("two\n");
        s.write("go", "");
        s.runner("wait job").run().exits(7);
        follower.finish().succeeds().prints("ready\none\ntwo\nthree");
        s.runner("logs job").run().succeeds().prints("one\ntwo\nthree");
        let ending: Value = serde_json::from_str(&s.runner("wait job --json").run().exits(7).stdout).unwrap();
        assert_eq!(ending["ending"], "exited");

        let _lasting = s.start_sh("slow", "--timeout 0.2s", "sleep 600");
        s.runner("wait slow").run().exits(124);
        s.runner("logs slow").run().shows("timed out");
    });
}

#[test]
fn a_reused_name_shows_nothing_of_the_older_run() {
    each_caller(|s| {
        let _first = s.start_sh("job", "", "echo old; exit 3");
        s.runner("wait job").run().exits(3);
        let _second = s.start_sh("job", "", "echo new");
        s.runner("wait job").run().succeeds();
        s.runner("logs job").run().prints("new");
        let plain = s.shell("--name job");
        s.runner("logs job").run().is_refused(&["not made by `start`"]);
        plain.top.finish().succeeds();
        s.runner("wait job").run().is_refused(&["job"]);

        s.sh("--name job", "echo first > ~/notes").run().succeeds();
        let second = s.sh("--name job", "true").run();
        let older = second.succeeds().stderr.split_once("is now called ").unwrap().1.trim();
        s.runner("diff job").run().is_refused(&["job"]);
        s.sh("--name job", "echo third > ~/notes").run().succeeds();
        s.runner("diff job").run().shows("+third").never_shows("first");
        s.runner(&format!("diff {older}")).run().shows("+first");
    });
}

#[test]
fn only_the_end_of_long_output_is_kept() {
    each_caller(|s| {
        let _lasting = s.start_sh("job", "", "head -c 12000000 /dev/zero | tr '\\0' x; echo; echo last");
        s.runner("wait job").run().succeeds();
        let logs = s.runner("logs job").run();
        assert!(logs.says("no longer kept").stdout.ends_with("x\nlast\n"));
        assert_eq!(logs.stdout.len(), (4 << 20) - 2);
        let used: u64 =
            s.host("du -k ~/.local/state/sandbox-run/consoles/job/output | cut -f 1").trim().parse().unwrap();
        assert!(used < 7 << 10, "{used} KiB");
    });
}

#[test]
fn attach_joins_the_commands_terminal_until_the_detach_key() {
    each_caller(|s| {
        let _lasting = s.start_sh("job", "", "PS1=inner: exec bash --norc");
        assert!(eventually(|| s.runner("logs job").run().stdout.contains("inner:")));
        let mut terminal = s.terminal();
        let before = terminal.modes();
        terminal.resize(31, 97);
        terminal.enter("$RUNNER attach job");
        terminal.expect("inner:");
        terminal.press("x=$((6 * 7)); stty size\r");
        terminal.expect("31 97");
        terminal.press("\x1d");
        terminal.expect("detached");
        terminal.expect(PROMPT);
        assert!(terminal.output_of("echo status $?").contains("status 0"));
        assert_eq!(terminal.modes(), before);

        terminal.enter("$RUNNER attach job --detach-key ctrl-a");
        terminal.expect("inner:");
        terminal.press("exit $x\r");
        terminal.expect("job has ended");
        terminal.expect(PROMPT);
        assert!(terminal.output_of("echo status $?").contains("status 42"));

        let _empty = s.start("box", "");
        s.runner("attach box").run().exits(125).says("no command");
    });
}

#[test]
fn output_without_end_holds_up_neither_logs_nor_the_detach_key() {
    each_caller(|s| {
        let _lasting = s.start_sh("job", "", "while :; do head -c 100000 /dev/zero; sleep 0.01; done");
        s.host("until [ $($RUNNER logs job | head -c 300000 | wc -c) = 300000 ]; do sleep 0.05; done");
        const SLOWLY: &str = "perl -e 'select undef, undef, undef, 0.05 while sysread STDIN, $_, 65536'";
        s.host(&format!("$RUNNER logs job | {SLOWLY}"));
        s.bare_sh(&format!(r"(sleep 0.5; printf '\035') | $RUNNER attach job | {SLOWLY}"))
            .run()
            .says("detached");
    });
}

#[test]
fn attach_loses_no_input_that_the_command_is_slow_to_read() {
    each_caller(|s| {
        let _lasting =
            s.start_sh("job", "", "stty raw -echo; touch up; sleep 1; head -c 2000000 | cksum > sum");
        assert!(eventually(|| s.exists("up")));
        s.host("seq 400000 | head -c 2000000 > ~/keys; $RUNNER attach job < ~/keys");
        assert_eq!(s.read("sum"), s.host("cksum < ~/keys"));
    });
}

#[test]
fn detaching_from_a_full_screen_program_works_and_leaves_a_plain_terminal() {
    each_caller(|s| {
        let _lasting = s.start_sh("job", "", r"printf '\033[?25l\033[>1uinner:'; sleep 600");
        let mut terminal = s.terminal();
        for key in ["\x1b[93;5u", "\x1b[27;5;93~"] {
            terminal.enter("$RUNNER attach job");
            terminal.expect("inner:");
            terminal.press(key);
            assert!(terminal.expect("detached").contains("\x1b[?25h"));
            terminal.expect(PROMPT);
        }
    });
}

#[test]
fn there_is_a_limit_to_those_who_follow() {
    each_caller(|s| {
        let _lasting = s.start_sh("job", "", "echo line; sleep 600");
        let script = "for i in $(seq 64); do $RUNNER logs -f job >> seen & done; \
                      until [ $(cat seen | wc -l) = 64 ]; do sleep 0.1; done; echo ready; read _; kill $!; read _";
        let mut crowd = s.bare_sh(script).start();
        s.runner("logs -f job").run().is_refused(&["64 clients"]);
        s.runner("attach job").run().exits(125).says("64 clients");
        crowd.send("go");
        assert!(eventually(|| s.bare_sh(r"printf '\035' | $RUNNER attach job").run().status.success()));
    });
}

#[test]
fn an_idle_sandbox_ends_and_a_busy_one_does_not() {
    each_caller(|s| {
        let lasting = s.start("box", "--idle 2s");
        lasting.sh("sleep 2.5; echo done").succeeds().prints("done");
        s.runner("wait box").run().succeeds();
        assert!(!is_running(s, "box"));
    });
}

#[test]
fn it_ends_with_its_owner() {
    each_caller(|s| {
        let owner = s.bare_sh("echo ready; read _").start();
        let lasting = s.start("box", &format!("--owner {}", owner.pid()));
        lasting.sh("echo work > ~/notes").succeeds();
        owner.kill().dies_by(libc::SIGKILL);
        s.runner("wait box").run().succeeds();
        s.runner("logs box").run().shows("its owner has ended").shows("~/notes");
    });
}

#[test]
fn the_work_of_one_that_is_killed_is_rescued() {
    each_caller(|s| {
        let lasting = s.start("box", "");
        lasting.sh("echo precious > ~/notes").succeeds();
        kill(lasting.runner, Signal::SIGKILL).unwrap();
        s.runner("wait box").run().exits(137).says("was killed");
        assert!(eventually(|| !is_running(s, "box")));
        s.runner("diff box").run().succeeds().shows("+precious");
        lasting.sh("true").is_refused(&["box"]);
    });
}

#[test]
fn ps_and_the_report_tell_what_a_sandbox_has_used() {
    const BURN: &str = "perl -e '$x = \"x\" x 40e6; 1 while (times)[0] + (times)[1] < 0.3; $| = 1; print \"ready\\n\"; <STDIN>; exit'";
    each_caller(|s| {
        let (busy, _quiet) = (s.start("busy", "--report ~/report --hide secret"), s.start("quiet", ""));
        let burning = busy.command("", BURN).start();
        let rows = s.json("ps --json");
        let used = |name, what| entry(&rows, "id", name)[what].as_f64().unwrap();
        assert!(used("busy", "cpu_seconds") >= 0.25 && used("quiet", "cpu_seconds") < 0.25, "{rows}");
        assert!(used("busy", "memory_bytes") > 40e6 && used("quiet", "memory_bytes") < 40e6, "{rows}");
        burning.finish().succeeds();
        busy.sh("echo work > /tmp/result").succeeds();
        busy.stop();

        let report: Value = serde_json::from_str(&s.read("~/report")).unwrap();
        assert!(report["cpu_seconds"].as_f64().unwrap() >= 0.25, "{report}");
        assert!(report["peak_memory_bytes"].as_f64().unwrap() > 40e6, "{report}");
        assert_eq!(report["policy"]["paths"][s.path(".")], "write");
        assert_eq!(report["kept_files"], serde_json::json!(["/tmp/result"]));
    });
}

#[test]
fn it_lasts_only_if_start_could_print_its_name() {
    each_caller(|s| {
        s.needs("perl");
        for is_killed in [true, false] {
            // The pipe is full, so `start` waits with the sandbox up and its name not printed.
            let (mut reader, writer) = std::io::pipe().unwrap();
            let fill = "print STDOUT 'x' x fcntl(STDOUT, 1032, 0); STDOUT->flush; exec @ARGV";
            let mut command = s.bare("sh");
            command.args(["-c", r#"exec perl -e "$0" $RUNNER start --name box --idle 10m"#, fill]);
            let mut start = command.stdout(writer).spawn().unwrap();
            drop(command);
            assert!(eventually(|| s.runner("exec box -- true").run().status.success()));
            if is_killed {
                start.kill().unwrap();
                start.wait().unwrap();
                s.runner("wait box").run().succeeds();
            } else {
                assert!(std::io::read_to_string(&mut reader).unwrap().ends_with("xbox\n"));
                assert!(start.wait().unwrap().success());
                s.runner("exec box -- true").run().succeeds();
                s.runner("stop box").run().succeeds();
            }
        }
    });
}

#[test]
fn start_says_that_its_runner_was_killed_before_it_was_ready() {
    each_caller(|s| {
        // The runner waits for the task on its standard input.
        let start = s.bare_sh("echo ready; exec $RUNNER start --noolog-task -").start();
        assert!(eventually(|| !start.descendants().is_empty()));
        kill(start.descendants()[0], Signal::SIGKILL).unwrap();
        start.finish().exits(125).says("the runner was killed by signal 9");
    });
}
