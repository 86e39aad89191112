//! A person who uses an agent's full-screen interface.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::*;

const ROWS: u16 = 60;
const COLUMNS: u16 = 160;
/// Agents take a key that follows text at once for a part of a paste, and drop one just after a dialog opens.
const PAUSE: Duration = Duration::from_millis(500);
/// A key that has changed nothing for this long never will.
const RETRY: Duration = Duration::from_secs(10);

pub const DOWN: &str = "\x1b[B";
pub const ESCAPE: &str = "\x1b";

pub struct Person {
    terminal: Terminal,
    emulator: vt100::Parser,
    /// All that was written to the terminal, which outlasts a cleared screen.
    output: Vec<u8>,
    /// The screen at the last Enter, and when that was.
    entered: Option<(String, Instant)>,
}

/// Saves a script that runs `command`, which comes from [`Scratch::bare`], and returns the line that starts it.
pub fn as_script(s: &Scratch, command: &Command) -> &'static str {
    let variables = command
        .get_envs()
        .filter_map(|(name, value)| Some(format!("{}={}", name.to_str()?, value?.to_str()?)));
    let words = variables.chain(command.get_args().skip(1).map(|word| word.to_str().unwrap().to_owned()));
    let words: Vec<_> = words.map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
    s.write("~/start", format!("exec env {}", words.join(" ")));
    "sh ~/start"
}

impl Person {
    pub fn start(s: &Scratch, command: &Command) -> Self {
        let mut terminal = s.terminal();
        terminal.resize(ROWS, COLUMNS);
        terminal.enter(&format!("{}; echo \"status $?.\"", as_script(s, command)));
        Self { terminal, emulator: vt100::Parser::new(ROWS, COLUMNS, 0), output: Vec::new(), entered: None }
    }

    /// Reads on, which also keeps the agent from stalling, and answers its questions as a terminal does.
    fn screen(&mut self) -> String {
        let new = self.terminal.take_output();
        self.emulator.process(&new);
        let (row, column) = self.emulator.screen().cursor_position();
        let position = format!("\x1b[{};{}R", row + 1, column + 1);
        for (question, answer) in [("\x1b[6n", position.as_str()), ("\x1b[c", "\x1b[?62c")] {
            String::from_utf8_lossy(&new).matches(question).for_each(|_| self.terminal.press(answer));
        }
        self.output.extend(new);
        self.emulator.screen().contents()
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, is_met: impl Fn(&str) -> bool) {
        let has_come = eventually(|| {
            std::thread::sleep(Duration::from_millis(50));
            let screen = self.screen();
            if self.entered.take_if(|(before, at)| *before == screen && at.elapsed() > RETRY).is_some() {
                self.press_enter();
            }
            is_met(&screen)
        });
        assert!(has_come, "no {what:?}; the screen stays:\n{}", self.screen());
        self.entered = None;
    }

    #[track_caller]
    pub fn sees(&mut self, text: &str) {
        self.until(text, |screen| screen.contains(text));
    }

    fn pause(&mut self) {
        let start = Instant::now();
        self.until("pause", |_| start.elapsed() > PAUSE);
    }

    fn press_enter(&mut self) {
        self.entered = Some((self.screen(), Instant::now()));
        self.terminal.press("\r");
    }

    /// Waits for `question`, then types each of `keys`, and Enter. A key that shows nothing is typed again.
    #[track_caller]
    pub fn answers(&mut self, question: &str, keys: &[&str]) {
        self.sees(question);
        self.pause();
        for key in keys {
            let before = self.screen();
            // Ctrl-U and Escape may have nothing to clear.
            let tries = if key.len() == 1 { 1 } else { 3 };
            for _ in 0..tries {
                let start = Instant::now();
                self.terminal.press(key);
                self.until("echo", |screen| screen != before || start.elapsed() > RETRY);
                if self.screen() != before {
                    break;
                }
            }
            self.pause();
        }
        self.press_enter();
    }

    /// As `answers`, at a plain prompt, which drops no key and shows no secret.
    #[track_caller]
    pub fn answers_unseen(&mut self, question: &str, keys: &[&str]) {
        self.sees(question);
        self.pause();
        self.terminal.press(&keys.concat());
        self.pause();
        self.press_enter();
    }

    /// The agent ends well, and `sandbox-run` has said nothing from its start.
    #[track_caller]
    pub fn sees_a_quiet_end(mut self) {
        self.sees(PROMPT.trim_end());
        let screen = self.screen();
        assert!(screen.contains("status 0."), "{screen}");
        let output = String::from_utf8_lossy(&self.output);
        let said: Vec<_> = output.lines().filter(|line| line.contains("sandbox-run: ")).collect();
        assert!(said.is_empty(), "{said:?}");
    }
}
