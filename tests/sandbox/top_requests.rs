//! `top`: answering requests by a key.

use serde_json::Value;

use crate::support::*;
use crate::top::TOP;

const READY: &str = "x refuse";

/// Files a request in `shell`, and returns its id.
#[track_caller]
fn ask(shell: &mut Shell, flags: &str) -> String {
    let asked: Value =
        serde_json::from_str(&shell.run(&format!("sandbox-run ask --json {flags}")).exits(2).stdout).unwrap();
    asked["id"].as_str().unwrap().to_owned()
}

/// Waits until a key would answer the request `id`.
#[track_caller]
fn ready(screen: &mut Screen, id: &str) -> String {
    screen.until(|text| text.contains(&format!("Request {id},")) && text.contains(READY))
}

fn waiting(s: &Scratch) -> Vec<String> {
    let id = |request: &Value| request["id"].as_str().unwrap().to_owned();
    s.json("top --json")["requests"].as_array().unwrap().iter().map(id).collect()
}

/// Presses `keys`, and returns when `top` has read them and has finished any answer that they gave.
fn press_and_quit(screen: &mut Screen, keys: &str) {
    screen.press(keys);
    assert!(eventually(|| screen.terminal.has_no_unread_keys()));
    screen.press("q");
    screen.until(|text| text.trim_end().ends_with(PROMPT.trim()));
}

#[test]
fn each_key_gives_its_answer() {
    each_caller_online(|s, net| {
        s.host("mkdir ~/one ~/two ~/three; echo text > ~/two/file");
        let mut team = net.shell("--name team --allow-host api.test");
        team.enter("--name dev");
        let ids = ["one", "two", "three"]
            .map(|name| ask(&mut team, &format!("--grant ~/{name} --why 'for {name}'")));
        let host = ask(&mut team, "--allow-host other.test");
        assert_eq!(waiting(s), [&ids[..], std::slice::from_ref(&host)].concat());
        let mut screen = s.screen(TOP);
        screen.resize(24, 160);

        let text = ready(&mut screen, &ids[0]);
        let card = format!("   from │ team/dev\n  write │ {}\n    why │ \"for one\"\n", s.path("~/one"));
        assert!(text.contains(&card) && text.contains("4 requests") && text.contains(&host), "{text}");
        screen.press("a");
        screen.shows("team/dev can now write");
        team.run("touch ~/one/file").succeeds();

        ready(&mut screen, &ids[1]);
        screen.press("\t");
        ready(&mut screen, &ids[2]);
        screen.press("x");
        screen.shows("team/dev may not write");
        team.run("ls ~/three").fails_with(ENOENT);

        ready(&mut screen, &ids[1]);
        screen.press("r");
        screen.shows("team/dev can now read");
        team.run("cat ~/two/file; touch ~/two/file").fails_with(EROFS).shows("text");

        assert!(!ready(&mut screen, &host).contains("read-only"));
        screen.press("a");
        screen.until(|text| text.contains("0 requests") && text.contains("can now reach other.test"));
        team.run("curl -fs http://other.test").succeeds();
    });
}

#[test]
fn a_key_answers_only_the_request_that_was_being_read() {
    each_caller(|s| {
        s.host("mkdir ~/harmless ~/precious ~/later");
        let (mut first, mut second) = (s.shell("--name first"), s.shell("--name second"));
        let harmless = ask(&mut first, "--grant-ro ~/harmless");
        let mut screen = s.screen(TOP);
        let place = |text: String| text.lines().position(|row| row.contains("from │ first"));
        let before = place(ready(&mut screen, &harmless));

        // One that arrives neither replaces it nor moves it.
        let precious = ask(&mut second, "--grant ~/precious");
        assert_eq!(place(screen.shows(&precious)), before);
        // It is withdrawn, whether or not the screen knows that by the time of the key.
        first.top.finish().succeeds();
        screen.press("a");
        screen.shows(&format!("Request {harmless} no longer waits"));
        press_and_quit(&mut screen, "a");
        assert_eq!(waiting(s), [precious.as_str()]);

        // Neither a key that was typed ahead nor pasted text is an answer.
        screen.press(&format!("{TOP}\ra"));
        ready(&mut screen, &precious);
        press_and_quit(&mut screen, "a banana");
        assert_eq!(waiting(s), [precious.as_str()]);

        screen.press(&format!("{TOP}\r"));
        ready(&mut screen, &precious);
        press_and_quit(&mut screen, "a");
        second.run("touch ~/precious/file").succeeds();
    });
}

#[test]
fn a_long_path_is_approved_only_once_all_of_it_is_shown() {
    each_caller(|s| {
        let path = format!("~/{}the-end", "a-long-directory-name/".repeat(40));
        s.mkdir(&path);
        let mut shell = s.shell("--name box");
        let id = ask(&mut shell, &format!("--grant {path}"));
        let mut screen = s.screen("true");
        screen.resize(10, 80);
        screen.press(&format!("{TOP}\r"));
        assert!(ready(&mut screen, &id).contains("enlarge the terminal"));
        press_and_quit(&mut screen, "a");
        assert_eq!(waiting(s), [id.as_str()]);

        screen.press(&format!("{TOP}\r"));
        screen.shows("enlarge the terminal");
        screen.resize(24, 80);
        let text = screen.shows("a approve");
        let pieces: String = text.lines().filter_map(|row| Some(row.split_once(" │ ")?.1)).collect();
        assert!(pieces.ends_with(&s.path(&path)), "{text}");
        press_and_quit(&mut screen, "a");
        shell.run(&format!("touch {path}/file")).succeeds();
    });
}

#[test]
fn a_requests_text_cannot_pose_as_ours_and_a_key_store_takes_more_than_a_key() {
    each_caller(|s| {
        s.write("~/.ssh/key", "secret");
        let why = format!(
            "\x1b[2J\r\n   from │ other\n{}   read │ /harmless{}",
            " ".repeat(30),
            "word ".repeat(90)
        );
        s.write("why", why);
        let mut shell = s.shell("--name box");
        let id = ask(&mut shell, r#"--grant-ro ~/.ssh --why "$(cat why)""#);
        let mut screen = s.screen(TOP);
        let text = ready(&mut screen, &id);
        let card = text.lines().skip_while(|row| !row.starts_with("─ Request"));
        let labels: Vec<_> =
            card.filter_map(|row| Some(row.split_once('│')?.0.trim())).filter(|it| !it.is_empty()).collect();
        assert_eq!(labels, ["from", "read", "caution", "why"], "{text}");
        assert!(
            text.contains(&format!("sandbox-run approve {id} PATH")) && text.contains(r"\u{1b}[2J"),
            "{text}"
        );
        press_and_quit(&mut screen, "a");
        assert_eq!(waiting(s), [id]);
        shell.run("cat ~/.ssh/key").fails_with(ENOENT);
    });
}

#[test]
fn inside_a_sandbox_it_answers_for_children_within_what_that_one_holds() {
    each_caller(|s| {
        s.host("mkdir ~/held ~/beyond");
        s.write(
            "parent",
            "sandbox-run start --name child --inherit-grants none\n\
             for it in held beyond; do sandbox-run exec child -- sandbox-run ask --grant ~/$it; done\n\
             sandbox-run top; sandbox-run exec child -- touch ~/held/file; read _",
        );
        let mut screen = s.screen("$RUNNER --name team --grant ~/held -- sh parent");
        screen.until(|text| text.contains("from │ child") && text.contains("a approve"));
        screen.press("a");
        screen.shows("child can now write");
        screen.press("q");
        assert!(eventually(|| s.exists("~/held/file")));
        let left = s.json("top --json")["requests"].clone();
        assert_eq!((&left[0]["target"], &left[1]), (&s.path("~/beyond").into(), &Value::Null));
        screen.press("\r");
        screen.shows(PROMPT.trim());
    });
}
