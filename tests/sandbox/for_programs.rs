//! What the clients stand on: `--json-errors`, `--policy`, `--caller`, and writing a file with `cp`.

use serde_json::Value;

use crate::support::*;

/// The error with which `script` ends.
fn error_of(s: &Scratch, script: &str) -> Value {
    let last = s.host(&format!("({script}) 2> ~/errors || {{ test $? = 125 && tail -n 1 ~/errors; }}"));
    serde_json::from_str::<Value>(&last).unwrap()["error"].take()
}

#[test]
fn an_error_has_a_kind_and_a_remedy() {
    each_caller(|s| {
        for (arguments, kind) in [
            ("--json-errors --no-such-flag -- true", "usage"),
            ("--json-errors -p deb -- true", "refused"),
            ("start --json-errors -p deb", "refused"),
            ("--json-errors exec nobody -- true", "not-running"),
            ("--json-errors stop nobody", "not-running"),
            ("--json-errors diff nobody", "no-work"),
        ] {
            let error = error_of(s, &format!("$RUNNER {arguments}"));
            assert_eq!(error["kind"], kind, "{arguments}: {error}");
            assert_eq!(error["remedy"].is_string(), kind != "usage", "{arguments}: {error}");
        }
        s.runner("--no-such-flag -- --json-errors").run().is_refused(&["sandbox-run: unexpected"]);
    });
}

#[test]
fn a_policy_in_json_counts_as_flags() {
    each_caller(|s| {
        s.write("~/data/file", "text");
        s.sh("", "cat ~/data/file").run().fails_with(ENOENT);
        let policy = r#"{"paths": {"read": ["~/data"]}, "env": {"set": {"A": "${HOME}"}}}"#;
        s.write("~/policy", with_bom_and_crlf(policy));
        s.bare_sh("$RUNNER --policy - -- sh -c 'cat ~/data/file; echo $A' < ~/policy")
            .run()
            .prints("text${HOME}");
        s.bare_sh("$RUNNER --policy - -e A=flag -- sh -c 'echo $A' < ~/policy").run().prints("flag");
        for (policy, complaint) in [
            (r#"{"paths": {"read": ["missing"]}}"#, "missing"),
            (r#"{"path": {}}"#, "unknown key `path`"),
            (r#"{"extends": ["ci"]}"#, "-p"),
            ("[]", "object"),
            ("{", "EOF"),
        ] {
            s.bare_sh(&format!("$RUNNER --policy '{policy}' -- true")).run().is_refused(&[complaint]);
        }
        s.bare_sh("yes | $RUNNER --policy - -- true").run().is_refused(&["1 MiB"]);
        s.sh("-p ci", r#"sandbox-run --policy '{"network": {"mode": "host"}}' -- true"#)
            .run()
            .is_refused(&["--net"]);
    });
}

#[test]
fn the_callers_code_is_read_only_unless_a_grant_names_it() {
    each_caller(|s| {
        s.write("tools/venv/module", "mine");
        let change = "echo changed > tools/venv/module";
        s.sh("--caller tools/venv", change).run().fails_with("Read-only file system");
        s.sh("--caller tools/venv", "! mv tools other 2> /dev/null").run().succeeds();
        assert_eq!(s.read("tools/venv/module"), "mine");
        for flags in [
            "--caller tools/venv --grant tools/venv",
            "--caller tools/venv/module --unprotect tools",
            "--caller .. --caller missing --caller /usr",
        ] {
            s.sh(flags, change).run().succeeds().is_quiet();
        }
    });
}

#[test]
fn a_stream_gets_its_directories_and_spares_a_read_only_file() {
    each_caller(|s| {
        let _lasting = s.start("box", "");
        let errno = |arguments: &str| {
            error_of(s, &format!("echo new | $RUNNER --json-errors cp {arguments}"))["errno"].as_i64()
        };
        assert_eq!(errno("- box:a/b/c/file"), Some(libc::ENOENT.into()));
        s.host("echo old | $RUNNER cp --parents - box:a/b/c/file; chmod -w a/b/c/file; mkdir plain");
        assert_eq!(s.host("stat -c %a a a/b/c | uniq"), s.host("stat -c %a plain"));
        assert_eq!(errno("--if-writable - box:a/b/c/file"), Some(libc::EACCES.into()));
        assert_eq!(errno("--parents - box:a/b/c/file/below/more"), Some(libc::ENOTDIR.into()));
        assert_eq!(errno("--parents - box:a/b"), Some(libc::EISDIR.into()));
        assert_eq!(errno("--parents - box:/usr/new/file"), Some(libc::EROFS.into()));
        assert_eq!(errno("box:missing -"), Some(libc::ENOENT.into()));
        assert_eq!(s.read("a/b/c/file"), "old\n");
        assert_eq!(s.host("echo new | $RUNNER cp - box:a/b/c/file; cat a/b/c/file"), "new\n");
        s.runner("cp --parents plain box:d/e").run().is_refused(&["SOURCE"]);
    });
}

#[test]
fn stopping_one_that_has_ended_spares_a_sub_agent_of_that_name() {
    each_caller(|s| {
        s.host("$RUNNER start --name api; $RUNNER stop api");
        let team = s.start("team", "");
        team.sh("sandbox-run start --name api").succeeds();
        s.runner("stop api").run().is_refused(&["team/api"]);
        s.runner("exec team/api -- true").run().succeeds();
        s.runner("stop team/api").run().succeeds();
        s.runner("exec team/api -- true").run().is_refused(&["api"]);
    });
}

#[test]
fn a_policy_variables_and_a_report_pass_through_sockets() {
    each_caller(|s| {
        let code = r#"
            use Socket; $^F = 99;
            sub stream { socketpair(my $ours, my $theirs, AF_UNIX, SOCK_STREAM, 0); push @kept, $theirs;
                syswrite $ours, shift; shutdown $ours, 1; ($ours, "/dev/fd/" . fileno $theirs) }
            ($p, $policy) = stream('{"env": {"set": {"A": "a"}}}');
            ($v, $variables) = stream("B=b\nb\0C=\0");
            ($r, $report) = stream("");
            system $ENV{RUNNER}, qw(start --name box --owner), $$, "--policy", $policy;
            system $ENV{RUNNER}, qw(exec box --env-from), $variables, "--report", $report, qw(-- printenv A B C);
            system $ENV{RUNNER}, qw(stop box);
            sysread $r, $text, 4096; print $text =~ /"ending": "(\w+)"/"#;
        s.write("~/script", code);
        s.bare_sh("perl ~/script").run().prints("box\na\nb\nb\n\nexited");
        s.runner("exec box --env-from /dev/fd/77 -- true").run().is_refused(&["open descriptor"]);
    });
}

#[test]
fn a_plain_run_ends_with_its_owner() {
    each_caller(|s| {
        let script = r#"sleep 600 & $RUNNER --name owned --owner $! -- sh -c "echo work > /tmp/file; echo; sleep 600" |
            { read ready; kill $!; cat; }; $RUNNER diff owned"#;
        s.bare_sh(script).run().succeeds().shows("+work").says("its owner has ended");
    });
}

#[test]
fn a_path_need_not_be_utf8() {
    each_caller(|s| {
        let _lasting = s.start("box", "--events ~/log");
        let script = r#"odd=$(printf '\377'); echo text | $RUNNER cp --parents - "box:$odd/$odd"
            $RUNNER cp "box:$odd/$odd" -; $RUNNER exec box --cwd "$odd" -- cat "$odd""#;
        s.bare_sh(script).run().prints("text\ntext");
    });
}

#[test]
fn the_death_of_exec_ends_the_background_even_if_the_command_went_first() {
    each_caller(|s| {
        let lasting = s.start("box", "--events ~/log");
        let has_sleeper = || s.host("$RUNNER exec box -- sh -c 'cat /proc/*/comm; true'").contains("sleep");
        s.host("mkfifo go");
        let mut client = lasting.command("", "sleep 600 & echo ready; cat go; exit 7").start();
        client.expect("ready");
        client.signal(nix::sys::signal::Signal::SIGSTOP);
        s.host("echo > go");
        assert!(eventually(|| s.read("~/log").contains(r#""status":7"#)) && eventually(has_sleeper));
        client.kill().dies_by(libc::SIGKILL);
        assert!(eventually(|| !has_sleeper()));
    });
}
