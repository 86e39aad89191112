//! The command uses a secret, for one host, and never holds it.

use crate::proxy::DENIED;
use crate::support::*;

pub const SECRET: &str = "hunter2";
pub const NETRC: &str = "machine api.test login grace password hunter2\n";
pub const BASIC: &str = "Basic Z3JhY2U6aHVudGVyMg==";

/// Prints each readable file, the system's programs aside, that holds the secret, plain or as it is
/// sent, or a private key. The brackets keep it from finding itself.
const SEARCH: &str = "{ find / -regex '/\\(usr\\|opt\\|proc\\|sys\\)' -prune -o -type f -print; \
    ls /proc/*/environ /proc/*/cmdline; } 2> /dev/null | xargs -d '\\n' grep --devices=skip -als \
    -e 'hunte[r]2' -e 'Z3JhY2U6aHVudGV[y]Mg' -e '^-----BEGIN .*PRIVATE KE[Y]'; echo searched";

/// Serves `https://HOST/app.git` to grace, and makes it the origin of a new repository.
pub fn serve_git(s: &Scratch, net: &Internet) {
    s.repository(".");
    s.write("~/.netrc", NETRC);
    s.write("~/served/server.py", include_str!("../fixtures/git_server.py"));
    s.host("git init -q --bare ~/served/app.git; git remote add origin https://api.test/app.git");
    s.host("git config branch.main.remote origin; git config branch.main.merge refs/heads/main");
    let start = format!("cd ~/served; ({PYTHON} server.py grace:{SECRET} 2> log &) | head -n 1");
    net.bare_sh(&start).run().prints("ready");
}

/// Saves the profile `key`: `dev`, and one credential for `api.test`.
pub fn key_profile(s: &Scratch, settings: &str) {
    s.profile(
        "key",
        format!(
            "extends = ['dev']\n[network]\nmode = 'proxy'\n[[credentials]]\nhost = 'api.test'\n{settings}"
        ),
    );
}

#[test]
fn git_pushes_over_https_and_the_secret_is_nowhere_inside_or_in_the_logs() {
    each_caller_online(|s, net| {
        serve_git(s, net);
        net.sh("--allow-host api.test", "git push -q").run().fails_with("could not read Username");
        assert_eq!(s.host("git -C ~/served/app.git for-each-ref"), "");

        for (flags, branch) in [("", "one"), ("-p fleet", "two")] {
            let flags = format!("{flags} --credential api.test -v --events ~/events --report ~/report");
            let mut shell = net.shell(&flags);
            shell
                .run(&format!("GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git push -q origin main:{branch}"))
                .succeeds();
            assert_eq!(s.host(&format!("git -C ~/served/app.git log --format=%s {branch}")), "first\n");
            shell.run(SEARCH).prints("searched");
            shell.run("sandbox-run explain; sandbox-run explain --json").succeeds().shows("api.test");

            let explain = |format| net.runner(&format!("explain {format} {flags}")).run();
            for outcome in [explain(""), explain("--json"), shell.top.finish()] {
                outcome.succeeds().shows("api.test").never_shows(SECRET).never_shows(&BASIC[6..24]);
            }
        }
        let logs = s.host("cat ~/events ~/report; find ~/.local ~/.cache -type f -exec cat {} +; true");
        assert!(
            logs.contains("api.test") && !logs.contains(SECRET) && !logs.contains(&BASIC[6..24]),
            "{logs}"
        );

        let found = net.sh("-p fleet -e TOKEN", SEARCH).env("TOKEN", BASIC).run();
        found.shows("/.netrc\n").shows("/environ\n");
    });
}

#[test]
fn a_large_push_flows_through_without_being_held() {
    each_caller_online(|s, net| {
        serve_git(s, net);
        s.host(
            "git config core.compression 0; head -c 32M /dev/urandom > big; git add big; git commit -qm big",
        );
        let mut shell = net.shell("--credential api.test");
        shell.run("git ls-remote origin").succeeds();
        let before = net.total("VmHWM");
        shell.run("git push -q").succeeds();
        let growth = net.total("VmHWM").saturating_sub(before) >> 10;
        assert!(growth < 12, "{growth} MiB");
        assert_eq!(s.host("git -C ~/served/app.git rev-parse main"), s.host("git rev-parse main"));
    });
}

#[test]
fn it_goes_to_its_host_and_port_alone_also_after_a_redirect() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        let mut shell = net.shell("--credential api.test --allow-host *.test");
        for (target, sent) in
            [("other.test", "-"), ("a.api.test", "-"), ("api.test:8443", "-"), ("api.test/again", BASIC)]
        {
            shell
                .run(&format!("curl -fsS --location-trusted https://api.test/redirect/{target}"))
                .prints("hello");
            assert_eq!(net.headers("authorization"), [BASIC, sent], "{target}");
        }
        shell.run("curl -fsS http://api.test").prints("hello");
        shell.run("curl -fsS -x socks5h://127.0.0.1:61080 https://api.test").prints("hello");
        shell.run("curl -fsS --user some:other https://API.test.").prints("hello");
        assert_eq!(net.headers("authorization"), ["-", BASIC, BASIC]);

        let mut shell = net.shell("--credential api.test:8443");
        shell.run("curl -fsS https://api.test").fails_with(DENIED);
        shell.run("curl -fsS https://api.test:8443").prints("hello");
        assert_eq!(net.headers("authorization"), [BASIC]);
        let denied = "--credential api.test --deny-host api.test";
        net.sh(denied, "curl -fsS https://api.test").run().fails_with(DENIED);
    });
}

#[test]
fn each_source_and_each_header_form_reaches_the_server() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        s.write("token", "hunter2\n");
        s.write("~/vault", "hunter2\nnotes: not part of it\n");
        let command = format!("command = ['cat', '{}']", s.path("~/vault"));
        for (settings, header, value) in [
            ("", "authorization", BASIC),
            ("netrc = true", "authorization", BASIC),
            ("env = 'TOKEN'", "authorization", "Bearer hunter2"),
            ("env = 'TOKEN'\nheader = 'x-api-key'", "x-api-key", SECRET),
            ("file = '~/projects/app/token'\nusername = 'grace'", "authorization", BASIC),
            (&command, "authorization", "Bearer hunter2"),
        ] {
            key_profile(s, settings);
            let request = format!("curl -fsS -H '{header}: mine' https://api.test https://api.test");
            net.sh("-p key", &request).env("TOKEN", SECRET).run().prints("hello\nhello").is_quiet();
            assert_eq!(net.headers(header), [value, value], "{settings}");
        }
    });
}

#[test]
fn a_source_variable_holds_a_placeholder_and_a_source_file_is_hidden() {
    each_caller_online(|s, net| {
        key_profile(s, "env = 'TOKEN'\nplaceholder = 'ALIAS'");
        let script = format!(r#"test -n "$TOKEN" && test -n "$ALIAS" && {SEARCH}"#);
        for flags in ["-p key", "-p key -e TOKEN", "-p key -e *"] {
            net.sh(flags, &script).env("TOKEN", SECRET).run().prints("searched");
        }
        s.write("token", SECRET);
        s.host("ln -s projects/app/token ~/link");
        for file in ["~/projects/app/token", "~/link"] {
            key_profile(s, &format!("file = '{file}'"));
            net.sh("-p key", SEARCH).run().prints("searched");
        }
        net.sh("", SEARCH).run().shows("/token\n");
    });
}

#[test]
fn a_source_command_runs_once_outside_and_cannot_be_rewritten_inside() {
    each_caller_online(|s, net| {
        s.write("helper", "pwd >> ~/calls; echo token");
        key_profile(s, "command = ['sh', '~/projects/app/helper']");
        let script = "curl -fsS https://api.test; curl -fsS https://api.test; echo >> helper";
        net.sh("-p key", script).run().fails_with(EROFS);
        assert_eq!(net.headers("authorization"), ["Bearer token"; 2]);
        assert_eq!(s.read("~/calls"), "/\n");
        net.sh("", script).run().succeeds();
    });
}

#[test]
fn a_credential_that_cannot_be_had_stops_the_launch() {
    each_caller(|s| {
        s.launch("--credential api.test").is_refused(&[".netrc"]);
        s.write("~/.netrc", NETRC);
        s.launch("--credential other.test").is_refused(&["other.test", ".netrc"]).never_shows(SECRET);
        s.launch("--credential *.test").is_refused(&["*.test"]);
        s.launch("--credential api.test").prints("started");
        for (settings, name) in [
            ("env = 'UNSET'", "UNSET"),
            ("env = 'EMPTY'", "EMPTY"),
            ("env = 'BROKEN'", "api.test"),
            ("file = '~/absent'", "absent"),
            ("command = ['false']", "false"),
            ("command = ['absent']", "absent"),
            ("command = []", "command"),
            ("env = 'TOKEN'\nfile = '~/.netrc'", "api.test"),
            ("env = 'TOKEN'\nheader = 'x key'", "x key"),
        ] {
            key_profile(s, settings);
            let variables = [("TOKEN", SECRET), ("EMPTY", ""), ("BROKEN", "hunter2\x1b")];
            s.sh("-p key", "echo started").envs(variables).run().is_refused(&[name]).never_shows(SECRET);
        }
    });
}

#[test]
fn a_server_with_a_bad_certificate_gets_no_request() {
    each_caller_online(|s, net| {
        for host in ["intranet.test", "misnamed.test"] {
            s.write("~/.netrc", NETRC.replace("api.test", host));
            let outcome = net.sh(&format!("--credential {host}"), &format!("curl -ksi https://{host}")).run();
            outcome.shows(" 502 ").shows("certificate");
            assert!(net.seen_by("web").is_empty());
            net.sh(&format!("--allow-host {host}"), &format!("curl -ks https://{host}"))
                .run()
                .prints("hello");
            assert_eq!(net.headers("authorization"), ["-"]);
        }
    });
}

#[test]
fn each_run_has_its_own_authority_and_other_hosts_keep_their_certificates() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        let flags = "--credential api.test --allow-host other.test";
        net.sh(flags, "cp $SSL_CERT_FILE old.pem; curl -fsS --cacert old.pem https://api.test")
            .run()
            .prints("hello");
        let mut shell = net.shell(flags);
        shell.run("curl -fsS --cacert old.pem https://api.test").fails_with("curl: ");
        shell.run("curl -fsS --cacert /etc/ssl/certs/ca-certificates.crt https://other.test").prints("hello");
    });
}

#[test]
fn plain_http_carries_it_only_to_loopback_or_by_opt_in() {
    each_caller_online(|s, net| {
        for (host, settings, sent) in [
            ("api.test:8080", "", false),
            ("api.test:8080", "plain_http = true", true),
            ("localhost:8080", "", true),
            ("127.0.0.1:8080", "", true),
        ] {
            s.profile("plain", format!("[[credentials]]\nhost = '{host}'\nenv = 'TOKEN'\n{settings}"));
            let mut curl = net.sh("-p plain --net proxy", &format!("curl -s http://{host}"));
            let (answer, headers) =
                if sent { ("hello", &["Bearer hunter2"][..]) } else { ("not sent without TLS", &[][..]) };
            curl.env("TOKEN", SECRET).run().succeeds().shows(answer);
            assert_eq!(net.headers("authorization"), headers, "{host} {settings}");
        }
    });
}

#[test]
fn answers_and_uploads_stream() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        let mut shell = net.shell("--credential api.test --allow-host other.test");
        // The server sends its second line only when the upload has begun, which ends only after that line.
        for origin in ["https://api.test", "http://other.test"] {
            let script = format!("curl -fsSN {origin}/stream | cat | curl -fsS -T - {origin}/upload");
            shell.run(&script).prints(&s.host("printf 'first\\nsecond\\n' | sha256sum"));
        }
        assert_eq!(net.headers("authorization"), [BASIC, BASIC, "-", "-"]);
    });
}

#[test]
fn an_upgraded_connection_works_in_both_directions() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        let code = r"upgrade = 'Connection: Upgrade\r\nUpgrade: websocket'
for c, origin, host in (secure('api.test'), '', 'api.test'), (dial(), 'http://other.test', 'other.test'):
    c.sendall(f'GET {origin}/socket HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n\r\n'.encode())
    lines = c.makefile()
    head = ''.join(iter(lines.readline, '\n')).lower()
    assert ' 101 ' in head and 'upgrade: websocket' in head and 'connection: upgrade' in head, head
    print(lines.readline(), end='')
    for word in b'one\n', b'two\n':
        c.sendall(word)
        print(lines.readline(), end='')";
        let flags = "--credential api.test --allow-host other.test";
        net.python(flags, code).run().prints(&"welcome\nONE\nTWO\n".repeat(2));
        assert_eq!(net.headers("authorization"), [BASIC, "-"]);
    });
}

#[test]
fn trace_is_refused_but_a_host_that_echoes_gives_the_secret_away() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        let mut shell = net.shell("--credential api.test");
        shell.run("curl -fsS -X TRACE https://api.test/echo").fails_with("error: 40");
        assert!(net.seen_by("web").is_empty());
        shell.run("curl -fsS https://api.test/echo").shows(BASIC);
    });
}

#[test]
fn a_source_command_is_not_taken_from_a_directory_that_the_sandbox_can_write() {
    each_caller_online(|s, net| {
        s.write("bin/vault", "#!/bin/sh\necho planted");
        s.write("~/tools/vault", "#!/bin/sh\necho real");
        s.host("chmod +x bin/vault ~/tools/vault");
        key_profile(s, "command = ['vault']");
        let path = format!("{}:{}:/usr/bin:/bin", s.path("bin"), s.path("~/tools"));
        for (flags, sent) in [("-p key", "Bearer real"), ("-p key --grant-ro bin", "Bearer planted")] {
            net.sh(flags, "curl -fsS https://api.test").env("PATH", &path).run().prints("hello");
            assert_eq!(net.headers("authorization"), [sent]);
        }
    });
}
