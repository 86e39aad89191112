//! Child processes, with a deadline on every wait.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::{Outcome, eventually};

pub trait Run {
    /// Runs to the end, which includes the end of its output.
    fn run(&mut self) -> Outcome;

    /// Starts, and waits for nothing.
    fn in_background(&mut self) -> Running;

    /// Starts with a pipe for stdin, and waits for the line `ready` on stdout.
    /// A script goes on from `read _` when the test calls `send` or `finish`.
    fn start(&mut self) -> Running;
}

impl Run for Command {
    #[track_caller]
    fn run(&mut self) -> Outcome {
        self.in_background().finish()
    }

    fn in_background(&mut self) -> Running {
        Running::spawn(self.process_group(0))
    }

    #[track_caller]
    fn start(&mut self) -> Running {
        let mut running = self.stdin(Stdio::piped()).in_background();
        running.expect("ready\n");
        running
    }
}

/// A child that leads its own process group. Dropping it kills the group.
pub struct Running {
    command: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    pub(super) fn spawn(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self {
            command: format!("{:?}", command.get_args().skip(1).collect::<Vec<_>>()),
            stdout: Capture::new(child.stdout.take()),
            stderr: Capture::new(child.stderr.take()),
            child,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().try_into().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// Waits until stdout holds `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let _ = eventually(|| self.has_ended() || self.stdout.text().contains(text));
        assert!(self.stdout.text().contains(text), "no {text:?} from {}", self.describe());
    }

    /// Stdout and stderr so far.
    pub fn output(&self) -> (String, String) {
        (self.stdout.text(), self.stderr.text())
    }

    /// Closes stdin, and waits for the exit and for the end of the output.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        assert!(eventually(|| self.has_ended()), "no end to {}", self.describe());
        Outcome {
            command: self.command.clone(),
            status: self.child.wait().unwrap(),
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
        }
    }

    /// Sends SIGKILL unless it has ended, and waits for the end.
    #[track_caller]
    pub fn kill(mut self) -> Outcome {
        self.child.kill().unwrap();
        self.finish()
    }

    /// Every process below this one, as the host numbers them.
    pub fn descendants(&self) -> Vec<Pid> {
        let parents: Vec<(Pid, Pid)> = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .map(Pid::from_raw)
            .filter_map(|pid| Some((pid, state_and_parent(pid)?.1)))
            .collect();
        let mut found = Vec::new();
        let mut pending = vec![self.pid()];
        while let Some(next) = pending.pop() {
            for &(child, _) in parents.iter().filter(|(_, parent)| *parent == next) {
                found.push(child);
                pending.push(child);
            }
        }
        found
    }

    /// The first process below this one that has this name.
    pub fn process_named(&self, name: &str) -> Option<Pid> {
        let is_it =
            |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == name);
        self.descendants().into_iter().find(is_it)
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some() && self.stdout.is_done() && self.stderr.is_done()
    }

    fn describe(&mut self) -> String {
        let (stdout, stderr) = (self.stdout.text(), self.stderr.text());
        let status = self.child.try_wait().unwrap();
        format!("{}\n{status:?}\n-- stdout\n{stdout}\n-- stderr\n{stderr}", self.command)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Once it is reaped, its number may be another process's.
        if let Ok(None) = self.child.try_wait() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

/// Whether `pid` exists and is not a zombie.
pub fn is_alive(pid: Pid) -> bool {
    state_and_parent(pid).is_some_and(|(state, _)| state != 'Z')
}

fn state_and_parent(pid: Pid) -> Option<(char, Pid)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.parse().ok()?, Pid::from_raw(fields.next()?.parse().ok()?)))
}

/// Drains a pipe in the background, so that the child never blocks on it.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let Some(mut pipe) = pipe else { return };
            let mut chunk = [0; 8192];
            while let Ok(count @ 1..) = pipe.read(&mut chunk) {
                sink.lock().unwrap().extend(&chunk[..count]);
            }
        });
        Self { bytes, reader }
    }

    fn is_done(&self) -> bool {
        self.reader.is_finished()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}
