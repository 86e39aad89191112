//! `top`: the tree, and the terminal. `top_requests` has the answers.

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::support::*;

pub const TOP: &str = "$RUNNER top";
/// The end of the last row.
pub const DRAWN: &str = "q quit";

fn row<'a>(screen: &'a str, start: &str) -> &'a str {
    screen.lines().find(|row| row.starts_with(start)).unwrap_or_default()
}

fn denials(s: &Scratch, id: &str) -> Vec<Value> {
    entry(&s.json("top --json")["sandboxes"], "id", id)["denials"].as_array().unwrap().clone()
}

#[test]
fn the_tree_is_live_and_has_each_sandboxs_use_and_denials() {
    each_caller(|s| {
        s.mkdir("~/docs");
        let mut screen = s.screen(TOP);
        screen.shows("0 sandboxes");
        let mut team = s.shell("--name team --watch --grant-ro ~/docs");
        team.background("--name quiet");
        team.enter("--name writer");
        team.run("touch ~/docs/plan").fails_with(EROFS);
        let text = screen.until(|text| row(text, "└─ writer").contains(" write /") && text.contains(DRAWN));
        assert!(text.contains("3 sandboxes") && row(&text, "NAME").ends_with("LATEST DENIAL"), "{text}");
        assert!(row(&text, "team").ends_with('M') && row(&text, "├─ quiet").ends_with('M'), "{text}");

        screen.resize(24, 200);
        screen.press("\x1b[B\x1b[B");
        screen.shows("Sandbox 3 of 3: team/writer");
        screen.shows(&format!("write {} (it takes --", s.path("~/docs/plan")));
        team.top.send("while :; do :; done");
        let is_busy = |row: &str| row.split_whitespace().any(|word| word.ends_with('%') && word != "0%");
        screen.until(|text| is_busy(row(text, "└─ writer")) && !row(text, "└─ writer").contains(" 0.0s"));
        s.runner("stop team/quiet").run().succeeds();
        screen.shows("Sandbox 2 of 2: team/writer");
    });
}

#[test]
fn a_snapshot_has_the_latest_denials_and_none_outlasts_its_run() {
    each_caller_online(|s, net| {
        assert_eq!(s.json("top --json")["sandboxes"], json!([]));
        let mut shell = net.shell("--name box --allow-host api.test");
        shell.run("curl -fs http://api.test").succeeds();
        assert!(denials(s, "box").is_empty());
        shell.run("for host in a b c d e f c; do curl -s http://$host.other.test || true; done").succeeds();
        let list = || {
            let item = |it: &Value| format!("{} {}", it["target"].as_str().unwrap(), it["count"]);
            denials(s, "box").iter().map(item).collect::<Vec<_>>().join(", ").replace(".other.test:80", "")
        };
        assert!(eventually(|| list() == "c 2, f 1, e 1, d 1, b 1"), "{}", list());
        assert_eq!(denials(s, "box")[0]["kind"], "network");
        let (snapshot, listed) = (s.json("top --json"), s.json("ps --json"));
        assert!(listed[0].as_object().unwrap().keys().all(|key| snapshot["sandboxes"][0].get(key).is_some()));

        shell.enter("--name child");
        shell.run("! curl -fs http://other.test").succeeds();
        assert!(eventually(|| !denials(s, "box/child").is_empty()));
        shell.top.finish().succeeds();
        assert_eq!(s.host("find ~/.local/state -name denials"), "");
        assert_eq!(s.json("runs --json"), json!([]));
    });
}

#[test]
fn an_agents_text_stays_in_its_row() {
    each_caller(|s| {
        s.mkdir("~/docs");
        let odd = format!("\x1b[?1049l\x1b[H\r\nforged\u{9b}2J\u{202e}{}\nforged", "日本 ".repeat(25));
        let script = r#"echo ready; read _; echo > "$HOME/docs/$1"; read _"#;
        let mut run = s.sh("--name odd --watch --grant-ro ~/docs", script).args(["sh", &odd]).start();
        run.send("");
        let mut screen = s.screen(TOP);
        screen.resize(24, 160);
        let text = screen.until(|text| text.contains("denied │") && text.contains(DRAWN));
        assert!(row(&text, "odd").contains(r"\u{1b}[?1049l\u{1b}[H\r\nforged"), "{text}");
        let starts = ["top: 1", "NAME", "odd ", "─ Sandbox 1", "command │", "     in │", " denied │", "↑↓"];
        let rows: Vec<_> = text.lines().filter(|row| !row.is_empty()).collect();
        assert!(
            rows.len() == starts.len() && rows.iter().zip(starts).all(|(row, it)| row.starts_with(it)),
            "{text}"
        );
        assert!(screen.state().alternate_screen());
    });
}

#[test]
fn what_a_parent_leaves_in_place_of_its_childs_denials_does_no_harm() {
    each_caller(|s| {
        let list = r#"[{"kind": "write", "target": "\u009b", "reason": "", "count": 1, "time": "never"}]"#;
        s.write("list", list);
        let mut team = s.shell("--name team");
        team.background("--name child");
        let mut plant = |how: &str| {
            team.run(&format!("f=/dev/sandbox-run/state/runs/child/denials; rm -f $f; {how} $f")).succeeds();
            denials(s, "team/child")
        };
        for how in ["mkfifo", "ln -s $PWD/list", "echo junk >", "truncate -s 1G"] {
            assert!(plant(how).is_empty(), "{how}");
        }
        assert_eq!(plant("cp list")[0]["target"], r"\u{9b}");
    });
}

#[test]
fn inside_a_sandbox_it_shows_that_ones_children() {
    each_caller(|s| {
        s.mkdir("~/docs");
        let _other = s.start("other", "");
        let child = "sandbox-run start --name child --watch -- sh -c 'touch ~/docs/x; sleep 600'";
        let mut screen =
            s.screen(&format!("$RUNNER --grant-ro ~/docs -- sh -c \"{child}; sandbox-run top\""));
        let text = screen.until(|text| row(text, "child").contains("M  ") && text.contains(" write /"));
        assert!(text.contains("top: 1 sandbox") && !text.contains("other"), "{text}");
        screen.press("q");
        screen.shows(PROMPT.trim());
    });
}

#[test]
fn a_crowd_is_listed_whole_and_scrolls_at_any_size() {
    // Once is enough for what takes this long.
    as_root(|s| {
        // Long commands make long answers, of which the connection has room for fewer.
        let child = format!(
            "sandbox-run -p base --name w$n -- sh -c 'echo; exec sleep 600' {}",
            format!("{:0120} ", 0).repeat(20)
        );
        let mut team = s.shell("--name team --max-concurrent 200");
        team.run(&format!("for n in $(seq 200); do ({child} &) | head -n 1; done")).succeeds();
        for _ in 0..10 {
            assert_eq!(s.json("top --json")["sandboxes"].as_array().unwrap().len(), 201);
        }
        let mut screen = s.screen(TOP);
        assert!(!screen.shows("Sandbox 1 of 201").contains("w200"));
        screen.press("\x1b[F");
        screen.until(|text| text.contains("└─ w200") && text.contains("201 of 201: team/w200"));
        screen.press("\x1b[5~");
        screen.shows("Sandbox 188 of 201");
        screen.resize(1, 2);
        screen.until(|text| text.ends_with("…\n"));
        screen.resize(5, 20);
        screen.until(|text| text.contains("├─ w187") && !text.contains("Sandbox"));
        screen.resize(50, 100);
        screen.press("\x1b[H");
        screen.until(|text| text.contains("Sandbox 1 of 201") && text.contains("├─ w35"));
    });
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    each_caller(|s| {
        let mut screen = s.screen("true");
        let modes = screen.terminal.modes();
        let endings = [
            (Ok("q"), 0),
            (Ok(CTRL_C), 0),
            (Err(Signal::SIGTERM), 143),
            (Err(Signal::SIGHUP), 129),
            (Err(Signal::SIGUSR1), 138),
            (Ok(CTRL_Z), 148),
        ];
        for (round, (ending, status)) in endings.into_iter().enumerate() {
            screen.press(&format!("sh -c 'echo $$ > pid; exec {TOP}'; echo round {round}: $?.\r"));
            screen.shows(DRAWN);
            assert_ne!(screen.terminal.modes(), modes);
            match ending {
                Ok(key) => screen.press(key),
                Err(signal) => {
                    kill(nix::unistd::Pid::from_raw(s.read("pid").trim().parse().unwrap()), signal).unwrap()
                }
            }
            screen.shows(&format!("round {round}: {status}."));
            assert!(!screen.state().alternate_screen() && !screen.state().hide_cursor());
            assert_eq!(screen.terminal.modes(), modes);
        }
        screen.press("fg\r");
        screen.shows(DRAWN);
        let top = nix::unistd::Pid::from_raw(s.read("pid").trim().parse().unwrap());
        let _shell = screen.terminal.hang_up();
        assert!(eventually(|| !is_alive(top)));
    });
}

#[test]
fn an_error_restores_the_terminal_and_is_shown_on_it() {
    each_caller(|s| {
        // Standard input is the terminal, but not open for reading.
        let mut screen = s.screen(&format!("{TOP} 0> /dev/tty; echo status $?."));
        screen.shows(DRAWN);
        screen.press("\r");
        assert!(screen.shows("status 125.").contains("cannot read the terminal"));
        assert!(!screen.state().alternate_screen());
        assert_eq!(screen.terminal.modes(), s.terminal().modes());
    });
}

#[test]
fn a_run_that_does_not_answer_is_named_and_holds_up_no_key() {
    as_root(|s| {
        let (stuck, _other) = (s.shell("--name stuck"), s.start("other", ""));
        let inits = stuck.top.descendants();
        inits.iter().for_each(|&pid| kill(pid, Signal::SIGSTOP).unwrap());
        let mut screen = s.screen(TOP);
        screen.until(|text| text.contains("run stuck does not answer") && !row(text, "other").is_empty());
        screen.press("q");
        screen.shows(PROMPT.trim());
        inits.iter().for_each(|&pid| kill(pid, Signal::SIGCONT).unwrap());
    });
}

#[test]
fn without_a_terminal_it_names_what_works() {
    each_caller(|s| {
        s.runner("top").run().is_refused(&["needs a terminal", "sandbox-run ps", "sandbox-run requests"]);
        assert!(s.terminal().output_of(&format!("{TOP} | cat")).contains("needs a terminal"));
    });
}
