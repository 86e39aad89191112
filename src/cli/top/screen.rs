//! The terminal, while `top` has all of it.

use std::io::{self, IsTerminal, Write};

use rustix::termios::{self, OptionalActions, Termios};

use super::line::Line;
use crate::error::{Cannot, Result, error};

/// The other screen.
const ENTER: &str = "\x1b[?1049h";
/// Also no cursor, and no wrapping: a terminal that draws a character wider than we count it must not carry
/// an agent's text over to the next row.
const CLEAR: &str = "\x1b[2J\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[m\x1b[?7h\x1b[?25h\x1b[?1049l";

#[derive(Clone, Copy, PartialEq)]
pub struct Size {
    pub columns: usize,
    pub rows: usize,
}

/// Dropping it restores the terminal.
pub struct Screen {
    modes: Termios,
    pub size: Size,
    /// What each row shows.
    shown: Vec<String>,
}

impl Screen {
    pub fn require() -> Result<()> {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        if io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb {
            return Ok(());
        }
        Err(error!("`top` needs a terminal{}", if is_dumb { " that can move its cursor" } else { "" })
            .remedy("use `sandbox-run ps` and `sandbox-run requests`, or `sandbox-run top --json`"))
    }

    pub fn enter() -> Result<Self> {
        // In the background this stops us, until the modes are those that the shell leaves to a job.
        termios::tcdrain(io::stdin()).cannot("use the terminal")?;
        let modes = termios::tcgetattr(io::stdin()).cannot("read the terminal's modes")?;
        // A panic aborts, and drops nothing.
        let (owner, saved, report) = (std::process::id(), modes.clone(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            (std::process::id() == owner).then(|| restore(&saved));
            report(panic);
        }));
        let mut screen = Self { modes, size: size(), shown: Vec::new() };
        write(ENTER).cannot("write to the terminal")?;
        screen.reset().map(|()| screen)
    }

    /// For a terminal that may have another size, other modes or other content by now.
    pub fn reset(&mut self) -> Result<()> {
        let mut raw = self.modes.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).cannot("set the terminal's modes")?;
        (self.size, self.shown) = (size(), Vec::new());
        write(CLEAR).cannot("write to the terminal")
    }

    /// Writes the rows that have changed.
    pub fn draw(&mut self, lines: &[Line]) -> Result<()> {
        self.shown.resize(self.size.rows, String::new());
        let mut output = String::new();
        for (index, shown) in self.shown.iter_mut().enumerate() {
            let row = lines.get(index).map(|line| line.render(self.size.columns)).unwrap_or_default();
            if row != *shown {
                output += &format!("\x1b[{};1H\x1b[2K{row}", index + 1);
                *shown = row;
            }
        }
        write(&output).cannot("write to the terminal")
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        drop(std::panic::take_hook());
        restore(&self.modes);
    }
}

/// Keys that we have not read were meant for us, and must not reach the shell.
fn restore(modes: &Termios) {
    let _ = write(LEAVE);
    let _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, modes);
}

fn write(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}

fn size() -> Size {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => {
            Size { columns: size.ws_col.into(), rows: size.ws_row.into() }
        }
        // A serial line has none.
        _ => Size { columns: 80, rows: 24 },
    }
}
