//! A credential's command runs again when its token has expired, and not whenever the sandbox likes.

use nix::unistd::Pid;

use crate::asking::Team;
use crate::credentials::key_profile;
use crate::support::*;

const CURL: &str = "curl -s -w '%{http_code}' https://api.test/guarded";

/// The command prints the token that the server wants, and counts its runs.
fn issue_tokens(s: &Scratch, settings: &str) {
    s.write("~/valid", "one");
    s.write("~/issue", "echo >> ~/runs; cat ~/valid");
    key_profile(s, &format!("command = ['sh', '~/issue']\n{settings}"));
}

fn runs(s: &Scratch) -> usize {
    s.read("~/runs").len()
}

#[test]
fn after_a_401_a_short_request_is_sent_again_and_a_streamed_one_is_not() {
    each_caller_online(|s, net| {
        issue_tokens(s, "");
        let mut shell = net.shell("-p key");
        s.write("~/valid", "two");
        shell.run(&format!("{CURL} -d abc")).prints("3\n200");
        assert_eq!(net.headers("authorization"), ["Bearer one", "Bearer two"]);

        s.write("~/valid", "three");
        let upload = format!("echo abc | {CURL} -T -");
        shell.run(&upload).prints("4\n401");
        shell.run(&upload).prints("4\n200");
        assert_eq!(net.headers("authorization"), ["Bearer two", "Bearer three"]);

        s.write("~/valid", "four");
        shell.enter("");
        shell
            .run(&format!("for _ in 1 2 3 4; do {CURL} -fo /dev/null & done; wait"))
            .prints(&"200".repeat(4));
        assert_eq!(runs(s), 4);
    });
}

#[test]
fn a_sub_agents_own_command_is_run_again_in_its_parent() {
    each_caller_online(|s, net| {
        s.write("~/valid", "two");
        key_profile(s, "command = ['sh', '-c', 'test -e /tmp/ran && echo two || echo one; touch /tmp/ran']");
        net.sh("--allow-host api.test", &format!("sandbox-run -p key -- {CURL}; rm /tmp/ran"))
            .run()
            .prints("0\n200");
        assert_eq!(net.headers("authorization"), ["Bearer one", "Bearer two"]);
    });
}

#[test]
fn a_token_is_not_sent_past_its_lifetime() {
    each_caller_online(|s, net| {
        issue_tokens(s, "lifetime = '1ms'");
        let mut shell = net.shell("-p key");
        for token in ["a", "b", "c", "d", "e"] {
            s.write("~/valid", token);
            shell.run(&format!("sleep 0.01; {CURL}")).prints("0\n200");
            assert_eq!(net.headers("authorization"), [format!("Bearer {token}")]);
        }
        issue_tokens(s, "lifetime = '1h'");
        let before = runs(s);
        net.sh("-p key", &format!("{CURL}; {CURL}")).run().prints("0\n2000\n200");
        assert_eq!(runs(s), before + 1);

        key_profile(s, "env = 'TOKEN'\nlifetime = '1h'");
        s.launch("-p key").is_refused(&["lifetime", "command"]);
    });
}

#[test]
fn the_sandbox_cannot_make_the_command_run_in_a_loop() {
    each_caller_online(|s, net| {
        issue_tokens(s, "");
        s.write("~/issue", "echo >> ~/runs; echo wrong$$");
        let began = std::time::Instant::now();
        let outcome = net.sh("-p key", "curl -s -w '%{http_code}' 'https://api.test/guarded/[1-40]'").run();
        outcome.prints(&"0\n401".repeat(40)).warns_about("at most every 30 seconds").never_shows("wrong");
        assert!((4..=4 + began.elapsed().as_secs() as usize / 30).contains(&runs(s)), "{}", runs(s));
    });
}

#[test]
fn a_command_that_fails_is_reported_and_the_old_token_stays() {
    each_caller_online(|s, net| {
        issue_tokens(s, "lifetime = '1ms'");
        let mut shell = net.shell("-p key");
        s.write("~/issue", "exit 7");
        shell.run(&format!("sleep 0.01; {CURL}")).prints("0\n200");
        shell.top.finish().warns_about("api.test:443 was not renewed").says("exit status: 7");
    });
}

#[test]
fn a_command_that_hangs_ends_with_the_run() {
    each_caller(|s| {
        s.needs("curl");
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let host = server.local_addr().unwrap();
        s.profile(
            "key",
            format!("[[credentials]]\nhost = '{host}'\ncommand = ['sh', '~/issue']\nlifetime = '1ms'"),
        );
        let hang = "sleep 600 & echo $! > ~/new; mv ~/new ~/pid; wait";
        s.write("~/issue", format!("if test -e ~/ran; then {hang}; fi; touch ~/ran; echo one"));
        for is_killed in [false, true] {
            s.host("rm -f ~/ran ~/pid");
            let run = s
                .sh("-p key --net proxy", &format!("echo ready; sleep 0.01; curl -s http://{host} & read _"))
                .start();
            assert!(eventually(|| s.exists("~/pid")));
            let sleeper = Pid::from_raw(s.read("~/pid").trim().parse().unwrap());
            assert!(is_alive(sleeper));
            let _ = if is_killed { run.kill() } else { run.finish() };
            assert!(eventually(|| !is_alive(sleeper)));
        }
    });
}

#[test]
fn a_link_on_the_path_does_not_let_the_sandbox_change_what_is_run() {
    each_caller_online(|s, net| {
        s.write("~/valid", "one");
        s.write("tok", "#!/bin/sh\ncat ~/valid");
        s.host("chmod +x tok; mkdir ~/bin; ln -s \"$PWD/tok\" ~/bin/tok");
        let path = format!("{}:/usr/bin:/bin", s.path("~/bin"));
        let run = |flags, script| net.sh(flags, script).env("PATH", &path).run();
        key_profile(s, "command = ['tok']");
        run("-p key", CURL).prints("0\n200");
        run("-p key", "echo >> tok").fails_with(EROFS);
        run("-p key", "! mv tok old && ! rm tok").succeeds();
        run("", "echo >> tok").succeeds();

        // As a helper it is not found at all, unless the sandbox cannot write it.
        key_profile(s, "command = ['env', 'tok']");
        run("-p key", CURL).exits(125).says(&s.path("~/bin/tok"));
        run("-p key --protect tok", CURL).prints("0\n200");
    });
}

#[test]
fn a_command_whose_interpreter_the_sandbox_can_write_is_refused() {
    each_caller(|s| {
        s.write("~/tok", format!("#! {} -e\necho one", s.path("env/sh")));
        s.host("chmod +x ~/tok; mkdir env; ln -s /bin/sh env");
        key_profile(s, "command = ['~/tok']");
        s.launch("-p key").is_refused(&["its interpreter", &s.path("env/sh")]);
        s.launch("-p key --protect env").prints("started");
    });
}

#[test]
fn a_command_takes_no_code_from_a_variables_place_that_the_sandbox_can_write() {
    each_caller(|s| {
        s.host("mkdir lib ~/lib");
        key_profile(s, "command = ['sh', '-c', 'printenv PYTHONPATH > ~/seen; echo one']");
        let both = format!("{}:{}", s.path("lib"), s.path("~/lib"));
        for (flags, seen) in [("-p key", s.path("~/lib")), ("-p key --protect lib", both.clone())] {
            s.sh(flags, "true").env("PYTHONPATH", &both).run().succeeds();
            assert_eq!(s.read("~/seen").trim_end(), seen);
        }
    });
}

#[test]
fn a_script_that_would_load_modules_from_the_project_is_named() {
    each_caller(|s| {
        s.needs(PYTHON);
        s.write("tools/tok.py", "print('one')");
        key_profile(s, &format!("command = ['{PYTHON}', '{}']", s.path("tools/tok.py")));
        s.launch("-p key").succeeds().warns_about("may load modules");
        s.launch("-p key --protect tools").succeeds().is_quiet();
    });
}

#[test]
fn no_live_grant_lets_the_sandbox_change_what_is_run() {
    each_caller(|s| {
        s.write("~/tools/bin/other", "");
        s.mkdir("~/kit/sub");
        s.write("~/data/file", "");
        s.host("ln -s ~/kit/sub/absent ~/tools/bin/helper");
        key_profile(s, "command = ['echo', 'one']");
        let path = format!("{}:/usr/bin:/bin", s.path("~/tools/bin"));
        let top = Shell::open(s.runner("--name team -p key").env("PATH", &path));
        let team = Team { top, runner: Box::new(|flags| s.runner(flags)) };
        for place in ["~/tools/bin", "~/kit/sub"] {
            team.host(&format!("grant team {place}")).is_refused(&["a credential's command"]);
        }
        for place in ["~/tools/bin", "~/tools/bin/other"] {
            let id = team.ask("team", &format!("--grant {place}"));
            team.host(&format!("approve {id}")).is_refused(&["a credential's command"]);
        }
        // A directory of `PATH` has a read-only grant of its own, which holds within a wider one.
        team.host("grant team ~/tools").succeeds();
        team.sh("team", "touch ~/tools/new && ! mv ~/tools/bin ~/tools/old").succeeds();
        team.sh("team", "touch ~/tools/bin/echo").fails_with(EROFS);
        team.host("grant team ~/data").succeeds();
        team.sh("team", "touch ~/data/new").succeeds();
    });
}
