//! What a person sees of a full-screen program: a [`Terminal`] behind an emulator.

use super::{Scratch, Terminal, eventually};

pub struct Screen {
    pub terminal: Terminal,
    emulator: vt100::Parser,
}

impl Scratch {
    /// Enters `line` at a shell on a terminal of 80 by 24.
    pub fn screen(&self, line: &str) -> Screen {
        let mut screen = Screen { terminal: self.terminal(), emulator: vt100::Parser::new(24, 80, 0) };
        screen.terminal.enter(line);
        screen
    }
}

impl Screen {
    pub fn press(&mut self, keys: &str) {
        self.terminal.press(keys);
    }

    pub fn resize(&mut self, rows: u16, columns: u16) {
        self.emulator.screen_mut().set_size(rows, columns);
        self.terminal.resize(rows, columns);
    }

    pub fn state(&mut self) -> &vt100::Screen {
        self.emulator.process(&self.terminal.take_output());
        self.emulator.screen()
    }

    /// A line for each row.
    pub fn text(&mut self) -> String {
        let state = self.state();
        state.rows(0, state.size().1).map(|row| row.trim_end().to_owned() + "\n").collect()
    }

    /// Returns the text that has met the condition.
    #[track_caller]
    pub fn until(&mut self, condition: impl Fn(&str) -> bool) -> String {
        let mut text = String::new();
        let is_met = eventually(|| {
            text = self.text();
            condition(&text)
        });
        assert!(is_met, "the screen stays:\n{text}");
        text
    }

    #[track_caller]
    pub fn shows(&mut self, wanted: &str) -> String {
        self.until(|text| text.contains(wanted))
    }
}
