//! The process behaves like the bare command, and nothing outlives the runner.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nix::sys::signal::Signal;

use crate::support::*;

/// Leaves a grandchild in a session of its own, deaf to polite signals, then waits for stdin.
const DAEMONISE: &str = r#"
    setsid -f sh -c 'trap "" HUP TERM; echo ready; exec sleep 600 >&- 2>&-'
    exec cat"#;

#[test]
fn arguments_arrive_unchanged() {
    each_caller(|s| {
        let args = ["two words", "", "'single'", "\"double\"", "wow!", "$HOME", "*", "a\nb", "--", "--help"];
        let expected: String = args.iter().flat_map(|arg| ["<", arg, ">"]).collect();
        s.runner("-- printf <%s>").args(args).run().prints(&expected);
    });
}

#[test]
fn arguments_are_bytes() {
    each_caller(|s| {
        let bytes = OsStr::from_bytes(b"\xff\xfe");
        s.sh("", r#"printf %s "$0" | od -An -tx1"#).arg(bytes).run().prints(" ff fe");
    });
}

#[test]
fn the_command_keeps_the_name_that_it_was_called_by() {
    each_caller(|s| {
        s.runner("-- cat /proc/self/cmdline").run().prints("cat\0/proc/self/cmdline\0");
    });
}

#[test]
fn the_exit_status_is_the_commands() {
    each_caller(|s| {
        for code in [0, 1, 42, 125, 127, 137, 255] {
            s.sh("", &format!("exit {code}")).run().exits(code).is_quiet();
        }
    });
}

#[test]
fn a_command_that_cannot_run_gives_126_or_127() {
    each_caller(|s| {
        s.write("not-executable", "");
        s.runner("-- no-such-command").run().exits(127).says("no-such-command");
        s.runner("-- ./no-such-file").run().exits(127).says("no-such-file");
        s.runner("-- ./not-executable").run().exits(126).says("not-executable");
    });
}

#[test]
fn a_command_outside_the_view_is_named_with_the_grant_that_it_needs() {
    each_caller(|s| {
        s.mkdir("~/.kit/bin");
        s.host(r"cd ~/.kit/bin && printf '#!/bin/sh\necho ran' > tool && chmod +x tool");
        let path = format!("{}:/usr/bin:/bin", s.path("~/.kit/bin"));
        s.runner("-p ci -- tool").env("PATH", &path).run().exits(127).says("--home-ro .kit");
        s.runner("-p ci --home-ro .kit -- tool").env("PATH", &path).run().prints("ran");
    });
}

#[test]
fn stdout_and_stderr_stay_apart_and_hold_nothing_else() {
    each_caller(|s| {
        let outcome = s.sh("", "printf out; printf err >&2").run();
        assert_eq!((&*outcome.stdout, &*outcome.stderr), ("out", "err"));
    });
}

#[test]
fn diagnostics_go_to_stderr() {
    each_caller(|s| {
        assert_ne!(s.launch("-v").prints("started").stderr, "");
    });
}

#[test]
fn a_pipe_carries_binary_data_both_ways() {
    each_caller(|s| {
        s.host("head -c 3000000 /dev/urandom > sent");
        s.bare_sh("cat sent | $RUNNER -- cat | cmp - sent").run().succeeds();
    });
}

#[test]
fn input_that_the_command_does_not_read_is_left_for_the_next_one() {
    each_caller(|s| {
        s.write("~/lines", "one\ntwo\n");
        let both = "{ $RUNNER -- sh -c 'read line'; cat; }";
        s.bare_sh(&format!("cat ~/lines | {both}")).run().prints("two");
        s.bare_sh(&format!("{both} < ~/lines")).run().prints("two");
    });
}

#[test]
fn a_reader_that_leaves_ends_the_command_by_sigpipe() {
    each_caller(|s| {
        s.bare_sh("{ $RUNNER -- yes; echo $? > status; } | head -n 1").run().prints("y").is_quiet();
        assert_eq!(s.read("status"), "141\n");
    });
}

#[test]
fn the_reader_sees_the_end_when_the_command_closes_its_output() {
    each_caller(|s| {
        let script = "$RUNNER -- sh -c 'exec >&-; cat > /dev/null' | { cat; echo ready; }";
        s.bare_sh(script).start().finish().prints("ready");
    });
}

#[test]
fn dev_stdin_and_dev_stdout_reach_files_outside_the_sandbox() {
    each_caller(|s| {
        s.write("~/in", "content");
        s.host("$RUNNER -- sh -c 'cat /dev/stdin > /dev/stdout' < ~/in > ~/out");
        assert_eq!(s.read("~/out"), "content");
    });
}

#[test]
fn a_file_given_as_stdin_cannot_be_reopened_for_writing() {
    each_caller(|s| {
        s.write("~/in", "content");
        let overwrite = "sh -c 'echo changed > /dev/stdin' < ~/in";
        s.bare_sh(&format!("$RUNNER -- {overwrite}")).run().fails_with(EROFS);
        assert_eq!(s.read("~/in"), "content");
        s.host(overwrite);
    });
}

#[test]
fn closed_standard_streams_stay_closed() {
    each_caller(|s| {
        let list = "for n in 0 1 2; do test -e /proc/$$/fd/$n && o=$o$n; done; echo $o > open";
        for (redirect, open) in [("<&-", "12\n"), (">&-", "02\n"), ("<&- >&- 2>&-", "\n")] {
            s.host(&format!("$RUNNER -- sh -c '{list}' {redirect}"));
            assert_eq!(s.read("open"), open);
        }
    });
}

#[test]
fn only_the_standard_descriptors_pass() {
    each_caller(|s| {
        s.write("~/token", "secret");
        s.bare_sh("$RUNNER -- sh -c 'ls /proc/$$/fd' 3< ~/token 9< ~").run().prints("0\n1\n2");
        s.bare_sh("$RUNNER -- sh -c 'cat <&7' 7< ~/token").run().fails_with(EBADF);
    });
}

#[test]
fn keep_fd_passes_the_descriptors_that_it_names() {
    each_caller(|s| {
        s.write("~/token", "secret\n");
        let script = "exec 3> ~/out 5< ~/token 7< ~/token
                      $RUNNER --keep-fd 3 --keep-fd 7 -- sh -c 'cat <&7 >&3; ls /proc/$$/fd'";
        s.bare_sh(script).run().prints("0\n1\n2\n3\n7");
        assert_eq!(s.read("~/out"), "secret\n");
    });
}

#[test]
fn keeping_a_descriptor_that_is_not_open_is_refused() {
    each_caller(|s| {
        // 3 is the number that the runner's own first file would get.
        s.bare_sh("$RUNNER --keep-fd 3 -- echo started 3<&-").run().is_refused(&["--keep-fd"]);
        s.launch("--keep-fd 4321").is_refused(&["4321"]);
    });
}

#[test]
fn the_umask_limits_and_priority_are_inherited() {
    each_caller(|s| {
        let set = "umask 0277; ulimit -Sn 200; nice -n 3";
        let show = "sh -c 'umask; ulimit -a; nice'";
        s.bare_sh(&format!("{set} $RUNNER -- {show}")).run().prints(&s.host(&format!("{set} {show}")));
    });
}

#[test]
fn a_daemon_ends_with_the_command() {
    each_caller(|s| {
        let run = s.sh("", DAEMONISE).start();
        let tree = run.descendants();
        assert!(tree.len() >= 2, "{tree:?}");
        run.finish().succeeds();
        assert!(!tree.into_iter().any(is_alive));
    });
}

#[test]
fn nothing_survives_sigkill_of_the_runner() {
    each_caller(|s| {
        let run = s.sh("", DAEMONISE).start();
        let tree = run.descendants();
        assert!(tree.len() >= 2, "{tree:?}");
        run.signal(Signal::SIGKILL);
        assert!(eventually(|| !tree.iter().copied().any(is_alive)));
        run.finish().dies_by(libc::SIGKILL);
    });
}

#[test]
fn nothing_survives_sigkill_during_the_launch() {
    each_caller(|s| {
        // A survivor would hold the output open, and `run` waits for its end.
        let script = "for ms in $(seq -w 0 2 40); do
                          $RUNNER -- sleep 600 & sleep 0.0$ms; kill -KILL $!; wait $!; echo $?
                      done | sort -u";
        s.bare_sh(script).run().prints("137");
    });
}

#[test]
fn orphans_are_reaped_while_the_command_runs() {
    each_caller(|s| {
        let script = "orphan=$(sh -c 'sleep 0.1 & echo $!')
                      while test -e /proc/$orphan; do sleep 0.05; done; echo reaped";
        s.sh("", script).run().prints("reaped");
    });
}

#[test]
fn short_runs_leave_no_zombie_under_a_pid_1_that_reaps_nothing() {
    each_caller(|s| {
        let user = if s.uid == 0 { "" } else { "--map-current-user" };
        s.needs("perl");
        s.write("init.pl", include_str!("../fixtures/careless_init.pl"));
        let leftovers = |command: &str| {
            s.host(&format!("unshare {user} --pid --kill-child --mount-proc perl init.pl {command}"))
        };
        assert_eq!(leftovers("sh -c 'true &'"), "20\n");
        assert_eq!(leftovers("$RUNNER -- sh -c 'true &'"), "0\n");
        assert_eq!(leftovers("$RUNNER -- no-such-command"), "0\n");
    });
}

#[test]
fn verbose_shows_the_steps_of_a_launch_with_their_times() {
    each_caller(|s| {
        let outcome = s.runner("-v -- true").run();
        let step = |line: &str| {
            let (time, step) = line.strip_prefix("sandbox-run: [")?.split_once(" ms] ")?;
            Some((time.trim().parse::<f64>().ok()?, step.to_owned()))
        };
        let steps: Vec<_> = outcome.succeeds().stderr.lines().map(|line| step(line).expect(line)).collect();
        assert!(steps.is_sorted_by_key(|(time, _)| *time), "{steps:?}");
        let mut rest = steps.iter();
        for name in
            ["read the profiles", "resolved the policy", "planned", "started the command", "cleared up"]
        {
            assert!(rest.any(|(_, step)| step.starts_with(name)), "no {name} in {steps:?}");
        }
        s.runner("-- true").run().succeeds().is_quiet();
    });
}
