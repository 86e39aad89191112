//! On a terminal, a sandboxed command feels like the bare one.

use std::fs;

use nix::unistd::Pid;

use crate::signals::signal_reporter;
use crate::support::*;

/// Runs `test` with a prefix for its commands: first none, as the control, then the runner.
pub fn bare_and_sandboxed(test: impl Fn(&Scratch, &str)) {
    each_caller(|s| {
        for run in ["", "$RUNNER --"] {
            println!("with the prefix {run:?}:");
            test(s, run);
        }
    });
}

#[test]
fn the_command_has_a_terminal_of_its_own() {
    each_caller(|s| {
        let mut t = s.terminal();
        let show = "sh -c 'stat -Lc %d:%i $(tty)'";
        let outer = t.output_of(show);
        let inner = t.output_of(&format!("$RUNNER -- {show}"));
        assert!(inner.starts_with(char::is_numeric), "{inner}");
        assert_ne!(inner, outer);
    });
}

#[test]
fn each_standard_stream_is_a_terminal_only_if_it_was_one() {
    bare_and_sandboxed(|s, run| {
        s.write("which.sh", "for n in 0 1 2; do test -t $n && t=$t$n; done; echo $t > ttys");
        let mut t = s.terminal();
        for (redirect, ttys) in
            [("", "012\n"), ("< /dev/null", "12\n"), ("| cat", "02\n"), ("2> log", "01\n")]
        {
            t.output_of(&format!("{run} sh which.sh {redirect}"));
            assert_eq!(s.read("ttys"), ttys);
        }
    });
}

#[test]
fn output_bytes_are_unchanged() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        let print = r"printf 'a\nb\r\n\033[1mc'";
        for tail in ["", "< /dev/null", "| cat"] {
            assert_eq!(t.output_of(&format!("{run} {print} {tail}")), "a\r\nb\r\r\n\x1b[1mc", "{tail}");
        }
        t.output_of(&format!("{run} {print} > file"));
        assert_eq!(s.read("file"), "a\nb\r\n\x1b[1mc");
    });
}

#[test]
fn no_output_is_lost_when_the_command_exits_at_once() {
    bare_and_sandboxed(|s, run| {
        let output = s.terminal().output_of(&format!("{run} seq 20000"));
        let wrong = output.split_inclusive('\n').zip(1..).find(|(line, n)| *line != format!("{n}\r\n"));
        assert_eq!((wrong, output.lines().count()), (None, 20000));
    });
}

#[test]
fn a_typed_line_is_echoed_once_and_ctrl_d_ends_the_input() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        t.enter(&format!("{run} sh -c 'echo ready; tr a-z A-Z'"));
        t.expect("ready\r\n");
        t.press("hello\r");
        assert_eq!(t.expect("HELLO\r\n"), "hello\r\n");
        t.press(CTRL_D);
        assert_eq!(t.expect(PROMPT), "");
    });
}

#[test]
fn a_password_prompt_works_through_dev_tty() {
    bare_and_sandboxed(|s, run| {
        s.write(
            "ask.sh",
            "exec <> /dev/tty >&0; stty -echo; printf Password:; read p; stty echo; echo ${#p}",
        );
        let mut t = s.terminal();
        for redirect in ["", "< /dev/null", "< /dev/null > log 2>&1"] {
            t.enter(&format!("{run} sh ask.sh {redirect}"));
            t.expect("Password:");
            t.press("hunter2\r");
            assert_eq!(t.expect(PROMPT), "7\r\n", "{redirect}");
        }
    });
}

#[test]
fn the_command_starts_with_the_terminals_modes_and_size() {
    each_caller(|s| {
        let mut t = s.terminal();
        t.resize(31, 97);
        t.output_of("stty erase ^H -ixon");
        assert_eq!(t.output_of("$RUNNER -- stty -a"), t.output_of("stty -a"));
    });
}

#[test]
fn a_resize_reaches_the_command() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        t.enter(&format!(
            "{run} sh -c 'trap \"stty size; exit\" WINCH; echo ready; while sleep 0.05; do :; done'"
        ));
        t.expect("ready\r\n");
        t.resize(40, 120);
        assert_eq!(t.expect(PROMPT), "40 120\r\n");
    });
}

#[test]
fn ctrl_c_ends_the_command_and_its_children() {
    bare_and_sandboxed(assert_ctrl_c_ends_the_job);
}

/// `run` is what goes in front of the command.
pub fn assert_ctrl_c_ends_the_job(s: &Scratch, run: &str) {
    let mut t = s.terminal();
    let has = |processes: Vec<Pid>, program: &str| {
        processes.iter().any(|pid| {
            fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim() == program)
        })
    };
    for redirect in ["", "< /dev/null", "| cat", "< /dev/null > /dev/null 2>&1"] {
        println!("with {redirect:?}:");
        // bash waits for a child that was not interrupted.
        t.enter(&format!("{run} bash -c 'sleep 600; :' {redirect}"));
        for program in ["sleep"].into_iter().chain(redirect.strip_prefix("| ")) {
            assert!(eventually(|| has(t.shell.descendants(), program)));
        }
        t.press(CTRL_C);
        t.expect(PROMPT);
        assert_eq!(t.output_of("echo $?"), "130\r\n", "{redirect}");
        assert!(eventually(|| !has(t.shell.descendants(), "sleep")));
    }
}

/// Returns a command that prints `ready`, and `resumed` and the terminal's size when it is continued.
pub fn resumable_job(s: &Scratch) -> String {
    s.compile("job", include_str!("../fixtures/resumable_job.c"))
}

#[test]
fn ctrl_c_arrives_once_at_a_command_that_handles_it() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        t.enter(&format!("{run} {}", signal_reporter(s)));
        t.expect("ready\r\n");
        t.press(CTRL_C);
        t.expect("SIGINT\r\n");
        t.resize(30, 90);
        assert!(!t.expect("SIGWINCH\r\n").contains("SIGINT"));
        // It would outlive the terminal, because it handles SIGHUP too.
        t.press(CTRL_Z);
        t.expect(PROMPT);
        t.enter("kill %1; fg");
        t.expect(PROMPT);
    });
}

#[test]
fn ctrl_z_suspends_with_the_modes_restored_and_fg_resumes() {
    bare_and_sandboxed(assert_ctrl_z_suspends_and_fg_resumes);
}

/// `run` is what goes in front of the command.
pub fn assert_ctrl_z_suspends_and_fg_resumes(s: &Scratch, run: &str) {
    let mut t = s.terminal();
    let modes = t.modes();
    t.enter(&format!("{run} {}", resumable_job(s)));
    t.expect("ready\r\n");
    t.press(CTRL_Z);
    t.expect("Stopped");
    t.expect(PROMPT);
    assert_eq!(t.modes(), modes);

    t.enter("fg > /dev/null");
    t.expect("resumed\r\n");
    t.expect("\r\n");
    t.output_of("7");
    assert_eq!(t.output_of("echo $?"), "7\r\n");
    assert_eq!(t.modes(), modes);
}

#[test]
fn a_suspended_command_goes_on_in_the_background() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        t.output_of("rm -f gate; mkfifo gate");
        t.enter(&format!("{run} sh -c 'echo ready; read x < gate; echo $x'"));
        t.expect("ready\r\n");
        t.press(CTRL_Z);
        t.expect("Stopped");
        t.expect(PROMPT);
        let output = t.output_of("bg > /dev/null; echo opened > gate; wait %1; echo $?");
        assert!(output.starts_with("opened\r\n0\r\n"), "{output:?}");
    });
}

#[test]
fn a_background_job_leaves_the_terminal_to_the_shell() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        let modes = t.modes();
        t.output_of("rm -f gate; mkfifo gate");
        t.enter(&format!("{run} sh -c 'echo ready; read x < gate; exit $x' &"));
        t.expect("ready\r\n");
        assert_eq!(t.modes(), modes);
        t.enter("echo 7 > gate; wait $!; echo status $?");
        t.expect("status 7\r\n");
    });
}

#[test]
fn the_modes_are_restored_after_a_command_dies_in_raw_mode() {
    each_caller(|s| {
        let mut t = s.terminal();
        let modes = t.modes();
        t.output_of("$RUNNER -- sh -c 'stty raw -echo; kill -KILL $$'");
        assert_eq!(t.modes(), modes);
        assert_eq!(t.output_of("echo $?"), "137\r\n");
    });
}

#[test]
fn closing_the_terminal_ends_the_command() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        t.enter(&format!("{run} sh -c 'echo ready; sleep 600'"));
        t.expect("ready\r\n");
        let tree = t.shell.descendants();
        assert!(!tree.is_empty());
        let _shell = t.hang_up();
        assert!(eventually(|| !tree.iter().copied().any(is_alive)));
    });
}

#[test]
fn an_interactive_shell_controls_its_own_jobs() {
    bare_and_sandboxed(|s, run| {
        let mut t = s.terminal();
        t.enter(&format!("{run} env PS1='inner> ' bash --norc --noediting"));
        assert_eq!(t.expect("inner> "), "");

        t.enter(&resumable_job(s));
        t.expect("ready\r\n");
        t.press(CTRL_Z);
        t.expect("Stopped");
        t.expect("inner> ");

        t.resize(40, 120);
        t.enter("until test \"$(stty size)\" = '40 120'; do sleep 0.05; done; fg");
        t.expect("resumed\r\n40 120\r\n");
        t.press(CTRL_C);
        t.expect("inner> ");

        t.output_of("exit $?");
        assert_eq!(t.output_of("echo $?"), "130\r\n");
    });
}
