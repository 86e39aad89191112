//! A person at a terminal: a real pty with an interactive shell on it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::fchown;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use super::running::Running;
use super::{Scratch, eventually};

pub const PROMPT: &str = "outer> ";
pub const CTRL_C: &str = "\x03";
pub const CTRL_D: &str = "\x04";
pub const CTRL_Z: &str = "\x1a";

pub struct Terminal {
    leader: File,
    /// Output that no `expect` has consumed.
    unread: String,
    pub shell: Running,
}

impl Terminal {
    pub(super) fn open(scratch: &Scratch) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let leader = openpt(flags).unwrap();
        unlockpt(&leader).unwrap();
        fcntl_setfl(&leader, OFlags::NONBLOCK).unwrap();
        let follower = ioctl_tiocgptpeer(&leader, flags).unwrap();
        fchown(&follower, Some(scratch.uid), None).unwrap();

        // dash, because bash repairs the terminal's modes after a job and would hide a fault.
        let shell = Running::spawn(
            scratch
                .bare("setsid")
                .args(["--ctty", "dash", "-i"])
                .env("PS1", PROMPT)
                .env("TERM", "xterm")
                .stdin(follower.try_clone().unwrap())
                .stdout(follower.try_clone().unwrap())
                .stderr(follower),
        );
        let mut terminal = Self { leader: leader.into(), unread: String::new(), shell };
        terminal.resize(24, 80);
        terminal.expect(PROMPT);
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.leader.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line and consumes its echo, so that `expect` cannot match the line itself.
    #[track_caller]
    pub fn enter(&mut self, line: &str) {
        self.press(&format!("{line}\r"));
        self.expect(&format!("{line}\r\n"));
    }

    /// Enters a line at the prompt, and returns all the output before the next prompt.
    #[track_caller]
    pub fn output_of(&mut self, line: &str) -> String {
        self.enter(line);
        self.expect(PROMPT)
    }

    /// Consumes output up to the end of `text`, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let seen = eventually(|| self.has_shown(text));
        assert!(seen, "no {text:?} on the terminal, only {:?}", self.unread);
        let unread = std::mem::take(&mut self.unread);
        let (before, after) = unread.split_once(text).unwrap();
        self.unread = after.to_owned();
        before.to_owned()
    }

    /// Whether `expect` would return at once.
    pub fn has_shown(&mut self, text: &str) -> bool {
        let mut chunk = [0; 4096];
        while let Ok(count @ 1..) = self.leader.read(&mut chunk) {
            self.unread += &String::from_utf8_lossy(&chunk[..count]);
        }
        self.unread.contains(text)
    }

    /// Consumes all output so far, for an emulator.
    pub fn take_output(&mut self) -> Vec<u8> {
        let mut output = std::mem::take(&mut self.unread).into_bytes();
        // It fails once nothing is left.
        let _ = self.leader.read_to_end(&mut output);
        output
    }

    /// Whether the program has read all that was typed.
    pub fn has_no_unread_keys(&self) -> bool {
        let follower = ioctl_tiocgptpeer(&self.leader, OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        // Unlike FIONREAD, this waits for the keys that the kernel has yet to hand to the line discipline.
        let mut fds = [rustix::event::PollFd::new(&follower, rustix::event::PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Default::default())) == Ok(0)
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.leader, size).unwrap();
    }

    /// The terminal's modes, in a form to compare.
    pub fn modes(&self) -> String {
        format!("{:?}", tcgetattr(&self.leader).unwrap())
    }

    /// Closes the terminal, as closing its window does.
    pub fn hang_up(self) -> Running {
        self.shell
    }
}
