//! A sandbox asks for a path, and somebody above it answers.

use serde_json::Value;

use crate::events::{events, named};
use crate::support::*;

/// A running tree, as the host reaches it.
pub struct Team<'a> {
    pub runner: Box<dyn Fn(&str) -> std::process::Command + 'a>,
    pub top: Shell,
}

impl<'a> Team<'a> {
    /// The top-level run is called `team`.
    pub fn new(s: &'a Scratch, flags: &str) -> Self {
        Self { top: s.shell(&format!("--name team {flags}")), runner: Box::new(|flags| s.runner(flags)) }
    }

    #[track_caller]
    pub fn host(&self, arguments: &str) -> Outcome {
        (self.runner)(arguments).run()
    }

    pub fn command(&self, run: &str, script: &str) -> std::process::Command {
        let mut command = (self.runner)(&format!("exec {run} -- sh -c"));
        command.arg(script);
        command
    }

    #[track_caller]
    pub fn sh(&self, run: &str, script: &str) -> Outcome {
        self.command(run, script).run()
    }

    /// Has `parent` start a sub-agent that lasts.
    #[track_caller]
    pub fn hire(&self, parent: &str, name: &str, flags: &str) {
        self.sh(parent, &format!("sandbox-run start --name {name} {flags}")).prints(name);
    }

    /// Returns the id of the request, which must be left waiting.
    #[track_caller]
    pub fn ask(&self, run: &str, flags: &str) -> String {
        let said = json(self.sh(run, &format!("sandbox-run ask --json {flags}")).exits(2));
        said["id"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn requests(&self) -> Vec<Value> {
        json(self.host("requests --json").succeeds()).as_array().unwrap().clone()
    }

    /// Waits for a request with this target.
    #[track_caller]
    pub fn request(&self, target: &str) -> Value {
        let find = || self.requests().into_iter().find(|request| request["target"] == target);
        assert!(eventually(|| find().is_some()), "no request for {target}");
        find().unwrap()
    }

    /// Has `run` ask for `path` with `flag`, and approves that by name, as a key store needs.
    #[track_caller]
    pub fn give_by_name(&self, run: &str, flag: &str, path: &str) {
        let request = self.ask(run, &format!("{flag} {path}"));
        self.host(&format!("approve {request} {path}")).succeeds();
    }

    #[track_caller]
    pub fn approve(&self, target: &str) {
        self.host(&format!("approve {}", id(&self.request(target)))).succeeds();
    }
}

#[track_caller]
pub fn json(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

pub fn id(request: &Value) -> &str {
    request["id"].as_str().unwrap()
}

#[test]
fn a_subagent_is_approved_from_outside_and_its_siblings_gain_nothing() {
    each_caller(|s| {
        s.write("~/data/file", "text");
        s.profile("reader", "paths.read = ['~/data']");
        s.profile("wider", "paths.read = ['~']");
        let mut team = Team::new(s, "--events ~/log");
        team.hire("team", "dev", "");
        team.hire("team", "sibling", "");
        let script = "cat ~/data/file; echo ready; sandbox-run ask --grant ~/data --why 'the fixtures' --wait 2m \
            && cat ~/data/file && echo more > ~/data/new";
        let agent = team.command("dev", script).start();

        let request = team.request(&s.path("~/data"));
        for (field, value) in
            [("run", "team/dev"), ("kind", "path"), ("access", "write"), ("why", "the fixtures")]
        {
            assert_eq!(request[field], value);
        }
        team.host("requests").shows(id(&request)).shows("team/dev  write").shows("\"the fixtures\"");
        team.host(&format!("approve {}", id(&request))).succeeds();
        agent.finish().succeeds().says(ENOENT).shows("granted").shows("text");
        assert_eq!(s.read("~/data/new"), "more\n");
        assert_eq!(team.requests().len(), 0);

        team.top.run("cat ~/data/file").prints("text");
        team.sh("sibling", "cat ~/data/file").fails_with(ENOENT);
        for later in ["", "-p dev", "-p reader"] {
            team.top.run(&format!("sandbox-run {later} -- cat ~/data/file")).fails_with(ENOENT);
        }
        team.hire("team", "wider", "-p wider");
        team.sh("wider", "cat ~/data/file").is_denied();
        team.ask("wider", "--grant-ro ~/data");
        team.approve(&s.path("~/data"));
        team.sh("wider", "cat ~/data/file").prints("text");
        team.top.run("sandbox-run --grant-ro ~/data -- cat ~/data/file").prints("text");
        s.write("~/data/part/file", "part");
        for profile in ["reader", "wider"] {
            let script = format!(
                "sandbox-run -p {profile} --grant-ro ~/data/part -- cat ~/data/part/file ~/data/file"
            );
            team.top.run(&script).exits(1).shows("part").never_shows("text");
        }
        team.sh("dev", "sandbox-run -- cat ~/data/file").prints("text");
        team.sh("dev", "sandbox-run ask --grant ~/data").shows("granted").succeeds();

        // A grant to the whole run makes it everybody's.
        team.host("grant team ~/data --ro").succeeds();
        team.sh("sibling", "cat ~/data/file; touch ~/data/file").shows("text").fails_with(EROFS);
        team.top
            .run("sandbox-run -- sh -c 'cat ~/data/file; touch ~/data/file'")
            .shows("text")
            .fails_with(EROFS);

        team.top.top.finish().succeeds().never_shows("the fixtures");
        let log = events(s, "~/log");
        for (event, field, value) in
            [("request", "why", "the fixtures"), ("answer", "state", "granted"), ("answer", "by", "host")]
        {
            assert_eq!(named(&log, event, field)[0], value);
            assert_eq!(named(&log, event, "id")[0], id(&request));
            assert_eq!(named(&log, event, "run"), ["team/dev", "team/wider"]);
        }
        assert_eq!(s.host("ls ~/.local/state/sandbox-run/runs"), "");
    });
}

#[test]
fn an_answer_can_be_a_refusal_or_less_than_was_asked() {
    each_caller(|s| {
        s.write("~/data/file", "text");
        s.write("~/notes/todo", "list");
        s.write("~/notes/diary", "private");
        let mut team = Team::new(s, "");
        let first = team.ask("team", "--grant ~/data");
        team.top.run("sandbox-run ask --grant ~/data --wait 50ms").exits(2).shows(&first);
        team.host(&format!("refuse {first} --why read-only-please")).succeeds();
        team.host(&format!("approve {first}")).is_refused(&["no request", &first]);
        team.top.run("sandbox-run ask --grant ~/data").exits(1).shows("read-only-please");
        team.top.run("cat ~/data/file").fails_with(ENOENT);

        let waiting = team.command("team", "echo ready; sandbox-run ask --grant ~/data --wait 2m").start();
        let second = team.request(&s.path("~/data"));
        assert_eq!(
            json(team.host(&format!("approve {} --ro --json", id(&second))).succeeds())["access"],
            "read"
        );
        waiting.finish().succeeds().shows("can read");
        team.top.run("cat ~/data/file; touch ~/data/file").shows("text").fails_with(EROFS);

        team.ask("team", "--grant ~/notes/todo");
        team.approve(&s.path("~/notes/todo"));
        team.top
            .run("echo more >> ~/notes/todo; cat ~/notes/todo; cat ~/notes/diary")
            .shows("listmore")
            .fails_with(ENOENT);

        // The asker is not told whether it exists.
        let missing = team.ask("team", "--grant ~/later");
        team.host(&format!("approve {missing}")).is_refused(&[ENOENT]);
        s.mkdir("~/later");
        team.host("grant team ~/later").succeeds();
        assert_eq!(team.requests().len(), 0);
        team.top.top.finish().succeeds().never_shows("left work");
    });
}

#[test]
fn a_parent_answers_from_what_it_holds_and_the_rest_goes_up() {
    each_caller(|s| {
        for directory in ["app", "lib", "~/docs", "~/data"] {
            s.write(&format!("{directory}/file"), directory);
        }
        let team = Team::new(s, "--grant-ro ~/docs");
        team.hire("team", "lead", "");
        team.sh("lead", "mkdir /tmp/own; echo own > /tmp/own/file").succeeds();
        team.hire("lead", "dev", "--fence app");
        team.hire("lead", "sibling", "--fence app");
        let approve = |id: &str| team.sh("lead", &format!("sandbox-run approve {id}"));

        for (path, text) in [("../lib", "lib"), ("/tmp/own", "own")] {
            let id = team.ask("dev", &format!("--grant {path}"));
            assert_eq!(json(&team.sh("lead", "sandbox-run requests --json"))[0]["run"], "dev");
            approve(&id).succeeds();
            team.sh("dev", &format!("touch {path}/new && cat {path}/file")).prints(text);
            team.sh("sibling", &format!("cat {path}/file")).fails_with(ENOENT);
        }

        let docs = team.ask("dev", "--grant ~/docs");
        approve(&docs).is_refused(&["can only read", "goes on waiting"]);
        approve(&format!("{docs} --ro")).succeeds();
        team.sh("dev", "cat ~/docs/file; touch ~/docs/file").shows("docs").fails_with(EROFS);

        approve(&team.ask("dev", "--grant-ro ~/projects")).is_refused(&["does not hold"]);
        let data = team.ask("dev", "--grant-ro ~/data");
        approve(&data).is_refused(&["does not hold"]);
        team.sh("team", &format!("sandbox-run approve {data}")).is_refused(&["does not hold"]);
        team.sh("dev", "cat ~/data/file").fails_with(ENOENT);
        team.host(&format!("approve {data}")).succeeds();
        for run in ["dev", "lead", "team"] {
            team.sh(run, "cat ~/data/file").prints("~/data");
        }
        team.sh("sibling", "cat ~/data/file").fails_with(ENOENT);
    });
}

#[test]
fn a_checkout_that_a_parent_hands_on_keeps_its_guards_and_its_overlay() {
    each_caller(|s| {
        s.repository(".");
        s.write(".env", "secret");
        s.host("git config remote.origin.url https://git.example.org/app");
        for flags in ["", "--cow"] {
            let team = Team::new(s, &format!("--hide .env {flags}"));
            team.hire("team", "dev", "--inherit-grants none");
            team.ask("dev", &format!("--grant {}", s.path(".")));
            team.approve(&s.path("."));
            let dev = |script: &str| team.sh("dev", &format!("cd {} && {script}", s.path(".")));
            dev("git log --format=%s && git remote && touch made").prints("first\norigin");
            dev("cat .env").is_denied();
            dev("touch .git/hooks/pre-commit").fails_with(EROFS);
            dev("git config core.pager planted; true").succeeds();
            team.sh("team", "git config core.pager").exits(1);
            assert_eq!(s.exists("made"), flags.is_empty());
            team.top.top.finish().succeeds().warns_about("changes to git's files");
            s.host("rm -f made; ! git config core.pager");
        }
    });
}

#[test]
fn a_request_is_served_while_the_runner_is_stopped_and_ends_with_its_sandbox() {
    each_caller(|s| {
        s.write("~/data/file", "text");
        let mut team = Team::new(s, "");
        team.hire("team", "dev", "");
        team.top.top.send("kill -STOP $$");
        let status = format!("/proc/{}/status", team.top.top.pid());
        let is_stopped = || std::fs::read_to_string(&status).unwrap().contains("T (stopped)");
        assert!(eventually(is_stopped));
        team.ask("dev", "--grant-ro ~/data");
        team.approve(&s.path("~/data"));
        team.sh("dev", "cat ~/data/file").prints("text");
        assert!(eventually(is_stopped));

        let stale = team.ask("dev", "--grant ~/data");
        team.sh("team", "sandbox-run stop dev").succeeds();
        team.hire("team", "dev", "");
        team.host(&format!("approve {stale}")).is_refused(&["no request"]);
    });
}

#[test]
fn nothing_is_started_until_somebody_asks() {
    each_caller(|s| {
        let team = Team::new(s, "");
        team.host("requests").prints("");
        assert!(team.top.top.process_named("sandbox-inbox").is_none());
        team.ask("team", "--grant ~/data");
        let inbox = team.top.top.process_named("sandbox-inbox").unwrap();
        let _ = team.top.top.kill();
        assert!(eventually(|| !is_alive(inbox)));
        s.runner("requests --json").run().prints("[]");
        s.runner("ask --grant ~/data").run().is_refused(&["inside a sandbox"]);
    });
}

#[test]
fn a_log_that_a_sandbox_reads_does_not_tell_where_a_link_of_the_host_leads() {
    each_caller(|s| {
        s.mkdir("~/unknown-target");
        s.host("ln -s unknown-target ~/link");
        let mut top = s.shell("--name top");
        top.background("--name child --events /tmp/.log");
        top.run("sandbox-run exec child -- sandbox-run ask --grant-ro ~/link").exits(2);
        s.runner("requests").run().succeeds().shows("unknown-target");
        assert!(eventually(|| top.run("cat /tmp/.log").stdout.contains("\"request\"")));
        top.run("cat /tmp/.log").shows(&s.path("~/link")).never_shows("unknown-target");
    });
}
