//! Setting a terminal's modes and size.

use std::io;
use std::os::fd::AsFd;

use nix::sys::termios::{self, InputFlags, LocalFlags, OutputFlags, SetArg};
use rustix::termios::{Winsize, tcsetwinsize};

use super::terminal::{Modes, Spec};

impl Modes {
    pub fn apply(&self, terminal: impl AsFd) -> io::Result<()> {
        let mut modes = termios::tcgetattr(&terminal)?;
        modes.input_flags = InputFlags::from_bits_retain(self.input);
        modes.output_flags = OutputFlags::from_bits_retain(self.output);
        modes.local_flags = LocalFlags::from_bits_retain(self.local);
        modes.control_chars = self.characters;
        Ok(termios::tcsetattr(terminal, SetArg::TCSANOW, &modes)?)
    }
}

impl Spec {
    pub fn apply(&self, terminal: impl AsFd) -> io::Result<()> {
        self.modes.apply(&terminal)?;
        let [ws_row, ws_col, ws_xpixel, ws_ypixel] = self.size;
        Ok(tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel })?)
    }
}
