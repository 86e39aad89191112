//! Each guide works as written: its commands are typed into one terminal, and show what the page shows.
//!
//! In a `console` block, a line that starts with `$ ` is a command, and the lines below it are its output.
//! There, `...` stands for any text and `/home/me` for the home, and white space counts as one space.
//! Any other block is a file, which the words before it name: "Save it as `FILE`:".

use super::page;
use crate::support::*;

/// The pages' example of a request's id. The reader types the one that was shown in its place.
const EXAMPLE_ID: &str = "3fa9c1d2";

/// A person who follows a guide.
struct Reader<'a> {
    scratch: &'a Scratch,
    terminal: Terminal,
    id: String,
}

impl<'a> Reader<'a> {
    /// `setup` is what the reader's login has done.
    fn new(scratch: &'a Scratch, setup: &str) -> Self {
        let mut terminal = scratch.terminal();
        // The prompt starts with the last status, which typing `echo $?` would change.
        let login = format!("cd; export PATH={}; PS1='status=$? '$PS1", scratch.path_with_runner());
        terminal.output_of(&format!("{login}; {setup}"));
        Self { scratch, terminal, id: EXAMPLE_ID.to_owned() }
    }

    fn follow(&mut self, guide: &str) {
        let page = page(format!("docs/guides/{guide}.md"));
        let parts: Vec<_> = page.split("```").collect();
        let mut commands = 0;
        for [prose, block] in parts.as_chunks().0 {
            let (language, text) = block.split_once('\n').unwrap();
            if language != "console" {
                let (_, name) =
                    prose.trim_end().strip_suffix("`:").and_then(|s| s.rsplit_once('`')).expect(text);
                self.save(name, text);
                continue;
            }
            for step in text.strip_prefix("$ ").expect(text).trim_end().split("\n$ ") {
                let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
                self.try_command(command, shown);
                commands += 1;
            }
        }
        assert!(commands > 10, "only {commands} commands");
        assert_eq!(self.scratch.json("ps --json"), serde_json::json!([]), "a sandbox is left");
        assert_eq!(self.scratch.json("runs --json"), serde_json::json!([]), "work is left");
    }

    /// The output, and the exit status.
    fn enter(&mut self, command: &str) -> (String, String) {
        // What stays on the screen, which a progress bar does not.
        let mut emulator = vt100::Parser::new(100, 400, 0);
        emulator.process(self.terminal.output_of(command).as_bytes());
        let all = emulator.screen().contents();
        let (output, status) = all.rsplit_once("status=").expect(&all);
        (output.to_owned(), status.trim().to_owned())
    }

    fn save(&mut self, name: &str, text: &str) {
        let (directory, _) = self.enter("pwd");
        self.scratch.write(&format!("{}/{name}", directory.trim()), text);
    }

    fn try_command(&mut self, command: &str, shown: &str) {
        let (output, status) = self.enter(&command.replace(EXAMPLE_ID, &self.id));
        let output = output.replace(&self.scratch.path("~"), "/home/me");
        println!("$ {command}\n{output}");
        if shown.contains(EXAMPLE_ID) && self.id == EXAMPLE_ID {
            let is_id = |word: &&str| word.len() == 8 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
            self.id = output.split_whitespace().find(is_id).expect("an id").to_owned();
        }
        assert!(fits(&output, &shown.replace(EXAMPLE_ID, &self.id)), "the page shows:\n{shown}");
        assert!(status == "0" || !shown.is_empty(), "status {status}, and the page shows no failure");
    }
}

fn fits(output: &str, shown: &str) -> bool {
    let squeeze = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let (output, shown) = (squeeze(output), squeeze(shown));
    let pieces: Vec<_> = shown.split("...").map(str::trim).collect();
    let [first, middle @ .., last] = &pieces[..] else { return output == shown };
    let after = |rest: &str, piece: &&str| rest.split_once(piece).map(|(_, rest)| rest.to_owned());
    let rest = output.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    rest.and_then(|rest| middle.iter().try_fold(rest.to_owned(), |rest, piece| after(&rest, piece))).is_some()
}

#[test]
fn output_fits_only_what_the_page_shows() {
    assert!(fits("a  b\r\nc", "a b\nc") && fits("a b c d", "a ... c ...") && fits("", ""));
    for shown in ["", "a b", "b ...", "... b", "... c ... b ...", "a b ... b c"] {
        assert!(!fits("a b c", shown), "{shown}");
    }
}

#[test]
fn one_agent_at_a_desk() {
    // It fails unless it has what the page says that an agent gets, and lacks the rest.
    let agent = r#"#!/bin/sh
        test -n "$ANTHROPIC_API_KEY" -a -r ~/.claude/settings.json -a -w greeting.txt &&
        test -z "$GITHUB_TOKEN" -a ! -e ~/.ssh/id_ed25519"#;
    each_caller(|s| {
        s.write("~/bin/claude", agent);
        s.write("~/.claude/settings.json", "{}");
        s.write("~/.ssh/id_ed25519", "dummy");
        let setup = "chmod +x bin/claude; export PATH=~/bin:$PATH ANTHROPIC_API_KEY=dummy GITHUB_TOKEN=dummy";
        Reader::new(s, setup).follow("desk");
    });
}

#[test]
fn an_orchestrator_with_workers() {
    each_caller(|s| Reader::new(s, "").follow("orchestrator"));
}

#[test]
fn ci_and_a_fleet() {
    each_caller(|s| Reader::new(s, "").follow("ci"));
}
