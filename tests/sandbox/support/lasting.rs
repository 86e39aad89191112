//! A sandbox that `start` has made.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Outcome, Run, Scratch, eventually, is_alive};

/// Dropping it stops the sandbox.
pub struct Lasting<'a> {
    scratch: &'a Scratch,
    name: String,
    pub runner: Pid,
}

impl Scratch {
    /// `sandbox-run start --name NAME FLAGS`
    #[track_caller]
    pub fn start(&self, name: &str, flags: &str) -> Lasting<'_> {
        self.started(name, &mut self.runner(&format!("start --json --name {name} {flags}")))
    }

    /// The same with `-- sh -c SCRIPT`.
    #[track_caller]
    pub fn start_sh(&self, name: &str, flags: &str, script: &str) -> Lasting<'_> {
        self.started(name, &mut self.sh(&format!("start --json --name {name} {flags}"), script))
    }

    /// The same for a `start --json` of the test's own.
    #[track_caller]
    pub fn started(&self, name: &str, start: &mut Command) -> Lasting<'_> {
        let said: serde_json::Value = serde_json::from_str(&start.run().succeeds().stdout).unwrap();
        assert_eq!(said["name"], name);
        let runner = Pid::from_raw(said["pid"].as_i64().unwrap().try_into().unwrap());
        Lasting { scratch: self, name: name.to_owned(), runner }
    }
}

impl Lasting<'_> {
    /// `sandbox-run exec NAME FLAGS -- sh -c SCRIPT`
    pub fn command(&self, flags: &str, script: &str) -> Command {
        self.scratch.sh(&format!("exec {} {flags}", self.name), script)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.command("", script).run()
    }

    /// Returns when its runner has finished.
    #[track_caller]
    pub fn stop(&self) {
        self.scratch.runner(&format!("stop {}", self.name)).run().succeeds();
    }
}

impl Drop for Lasting<'_> {
    fn drop(&mut self) {
        // By then the id may be another process's, which has another directory.
        let is_ours = || {
            std::fs::read_link(format!("/proc/{}/cwd", self.runner))
                .is_ok_and(|cwd| cwd.starts_with(self.scratch.path("~")))
        };
        if is_ours() && kill(self.runner, Signal::SIGTERM).is_ok() {
            let _ = eventually(|| !is_alive(self.runner));
        }
    }
}
