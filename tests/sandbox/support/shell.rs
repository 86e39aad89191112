//! A sandbox that stays up, and runs one script after another.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use super::running::Running;
use super::{Outcome, Run, Scratch, eventually};

const SERVE: &str = r#"echo ready; while IFS= read -r line; do eval "$line"; done"#;

pub struct Shell {
    pub top: Running,
    scripts: usize,
}

impl Scratch {
    /// `sandbox-run FLAGS`, waiting for scripts.
    #[track_caller]
    pub fn shell(&self, flags: &str) -> Shell {
        Shell::open(&mut self.runner(flags))
    }
}

impl Shell {
    /// `runner` is a command line that lacks only `-- COMMAND`.
    #[track_caller]
    pub fn open(runner: &mut Command) -> Self {
        Self { top: runner.args(["--", "sh", "-c", SERVE]).start(), scripts: 0 }
    }

    /// Runs a script of one line, in a subshell.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> Outcome {
        self.exchange(script, |end| format!("({script}) < /dev/null; {end}"))
    }

    /// Starts a sub-agent, which takes the scripts until `leave`.
    #[track_caller]
    pub fn enter(&mut self, flags: &str) {
        let start = format!("sandbox-run {flags} -- sh -c '{SERVE}'");
        self.exchange(&start, |end| format!("{start}\n{end}")).prints("ready");
    }

    /// Ends the innermost sub-agent.
    #[track_caller]
    pub fn leave(&mut self) {
        self.exchange("exit", |end| format!("exit 0\n{end}")).succeeds();
    }

    /// Starts a sub-agent that runs until it is ended, and waits until it is up.
    #[track_caller]
    pub fn background(&mut self, flags: &str) {
        let start = format!("sandbox-run {flags} -- sh -c 'echo up; exec sleep 600'");
        self.run(&format!("({start} &) | head -n 1")).prints("up");
    }

    /// `lines` gets the command that marks the end of the output on both streams.
    #[track_caller]
    fn exchange(&mut self, script: &str, lines: impl Fn(&str) -> String) -> Outcome {
        self.scripts += 1;
        let mark = format!("<end of {}>", self.scripts);
        let (old_out, old_err) = self.top.output();
        self.top.send(&lines(&format!("echo \"{mark}$?.\"; echo '{mark}' >&2")));
        self.top.expect(&mark);
        assert!(eventually(|| self.top.output().1.contains(&mark)));
        assert!(eventually(|| self.top.output().0.rsplit(&mark).next().unwrap().contains(".\n")));
        let (stdout, stderr) = self.top.output();
        let (stdout, rest) = stdout[old_out.len()..].split_once(&mark).unwrap();
        let code: i32 = rest.split_once('.').unwrap().0.parse().unwrap();
        Outcome {
            command: script.to_owned(),
            status: ExitStatus::from_raw(code << 8),
            stdout: stdout.to_owned(),
            stderr: stderr[old_err.len()..].split_once(&mark).unwrap().0.to_owned(),
        }
    }
}
