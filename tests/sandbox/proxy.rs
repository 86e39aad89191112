//! In proxy mode the command reaches the listed hosts, and nothing else.

use serde_json::Value;

use crate::support::*;

/// What curl says when a tunnel is denied.
pub const DENIED: &str = "403";

/// Prints the status of a plain request for each of `hosts`, written just as given.
fn statuses(hosts: &str) -> String {
    format!("print(*(ask(dial(), f'GET http://{{h}}/', 'Host: ' + h)[:3] for h in '{hosts}'.split()))")
}

#[test]
fn curl_reaches_an_allowed_host_and_no_other_by_each_protocol() {
    each_caller_online(|_, net| {
        let mut shell = net.shell("--allow-host api.test");
        for (request, refusal) in [
            ("http://", DENIED),
            ("https://", DENIED),
            ("--proxytunnel http://", DENIED),
            ("--proxy socks5h://127.0.0.1:61080 https://", "SOCKS5"),
        ] {
            shell.run(&format!("curl -fsS {request}api.test")).prints("hello").is_quiet();
            assert_eq!(net.headers("host"), ["api.test"]);
            shell.run(&format!("curl -fsS {request}other.test")).fails_with(refusal);
            // The supervisor's notice may come after curl has ended, and must not fall into the next round.
            let notice = if request.ends_with("https://") { "other.test:443\n" } else { "other.test:80\n" };
            assert!(eventually(|| shell.top.output().1.contains(notice)));
            net.assert_untouched();
        }
        shell.run("curl -fsS --socks5 127.0.0.1:61080 http://192.0.2.1").fails_with("SOCKS5");
        shell.run("curl -fsSL https://api.test/redirect/other.test").fails_with(DENIED);
        assert_eq!(net.headers("host"), ["api.test"]);
        net.sh("--allow-host 192.0.2.1", "curl -fsS --socks5 127.0.0.1:61080 192.0.2.1")
            .run()
            .prints("hello");
    });
}

#[test]
fn rules_match_by_label_and_port_and_deny_wins() {
    each_caller_online(|s, net| {
        s.profile("listed", "[network]\nmode = 'proxy'\nallow = ['*.api.test']\ndeny = ['b.api.test']");
        for (flags, allowed, denied) in [
            ("--allow-host api.test", "api.test API.Test api.test. api.test:8080", "xapi.test a.api.test"),
            ("--allow-host API.test.", "api.test", "api.test.other.test 192.0.2.1"),
            ("--allow-host *.api.test", "a.api.test a.b.api.test", "api.test xapi.test"),
            ("--allow-host api.test:8080", "api.test:8080", "api.test api.test:443"),
            ("--allow-host 192.0.2.1:80", "192.0.2.1", "192.0.2.1:8080 api.test"),
            ("--allow-host * --deny-host other.test", "api.test 192.0.2.1", "other.test OTHER.test."),
            ("--allow-host api.test --deny-host api.test:80", "api.test:8080", "api.test"),
            (
                "--deny-host *.api.test --allow-host a.api.test --allow-host api.test",
                "api.test",
                "a.api.test",
            ),
            ("-p listed --allow-host b.api.test", "a.api.test", "b.api.test"),
            ("-p base --net proxy", "", "api.test 192.0.2.1 localhost:8080"),
        ] {
            let all = |status, hosts: &str| vec![status; hosts.split_whitespace().count()].join(" ");
            net.python(flags, &statuses(denied)).run().prints(&all("403", denied));
            net.assert_untouched();
            net.python(flags, &statuses(allowed)).run().prints(&all("200", allowed));
            net.seen();
        }
    });
}

#[test]
fn a_denied_address_is_out_of_reach_under_any_name() {
    each_caller_online(|_, net| {
        let spellings = statuses("192.0.2.1 api.test 3221225985 0xc0.0.2.1 [::ffff:192.0.2.1]");
        net.python("--allow-host * --deny-host 192.0.2.1", &spellings).run().succeeds().never_shows("200");
        assert!(net.seen_by("web").is_empty());
        net.python("--allow-host *", &spellings).run().shows("200 200");
    });
}

#[test]
fn the_hosts_loopback_needs_a_rule_that_names_it() {
    each_caller_online(|_, net| {
        let local = statuses("local.test:8080 localhost:8080 127.0.0.1:8080");
        for flags in
            ["--allow-host *", "--allow-host local.test", "--allow-host * --allow-host localhost:5432"]
        {
            net.python(flags, &local).run().prints("403 403 403");
        }
        net.assert_untouched();
        for flags in ["--allow-host * --allow-host localhost", "--allow-host * --allow-host 127.0.0.1:8080"] {
            net.python(flags, &local).run().prints("200 200 200");
        }
        net.sh("--allow-host localhost:8080", "curl -fsS http://localhost:8080").run().prints("hello");
    });
}

#[test]
fn the_address_that_was_checked_is_the_one_dialled() {
    each_caller_online(|_, net| {
        net.python("--allow-host moving.test", &statuses("moving.test:8080")).run().prints("200");
        net.python("--allow-host moving.test", &statuses("moving.test:8080")).run().prints("403");
        let addresses: Vec<_> = net.seen_by("web").iter().map(|request| request["address"].clone()).collect();
        assert_eq!(addresses, ["192.0.2.1"]);
    });
}

#[test]
fn direct_tcp_udp_and_dns_to_other_hosts_go_nowhere() {
    each_caller_online(|_, net| {
        let query = r"b'id\1\0\0\1' + bytes(6) + b'\3api\4test\0\0\1\0\1'";
        let udp = format!("u = socket.socket(type=2); u.sendto({query}, ('192.0.2.1', 53)); u.recv(99)");
        for (code, error) in [
            ("socket.create_connection(('192.0.2.1', 7)).sendall(b'')", "Network is unreachable"),
            ("socket.create_connection(('127.0.0.1', 8080))", "Connection refused"),
            (&udp, "Network is unreachable"),
            ("socket.gethostbyname('api.test')", "gaierror"),
        ] {
            net.python("--allow-host other.test --allow-host localhost", code).run().fails_with(error);
            assert!(net.seen_by("dns").is_empty());
            net.python("--net host", code).run().succeeds();
            net.seen();
        }
    });
}

#[test]
fn a_denial_is_a_403_that_says_why_one_line_on_stderr_and_an_event() {
    each_caller_online(|s, net| {
        let flags = "--allow-host *.api.test --deny-host b.api.test --events ~/events";
        let script = "curl -si http://other.test http://other.test http://b.api.test http://a.api.test";
        let outcome = net.sh(flags, script).run();
        outcome.shows("HTTP/1.1 403").shows("--allow-host other.test").shows("deny list").shows("hello");
        let lines = |host| outcome.stderr.lines().filter(|line| line.contains(host)).count();
        assert_eq!([lines("other.test:80"), lines("b.api.test:80"), lines("a.api.test")], [1, 1, 0]);

        // A host that is refused is also a request, which another process logs, earlier or later.
        let events = crate::events::events(s, "~/events").into_iter();
        let denials: Value = events.filter(|event| event["event"] == "denied").collect();
        for target in ["other.test:80", "b.api.test:80"] {
            let event = entry(&denials, "target", target);
            assert_eq!(event["kind"], "network");
            assert_ne!(event["reason"].as_str().unwrap(), "");
        }
    });
}

#[test]
fn learn_prints_a_profile_that_allows_what_was_denied() {
    each_caller_online(|s, net| {
        let learned = net.runner("learn --net proxy -- curl -fs https://api.test").run();
        s.profile("learned", &learned.shows("[network]").stdout);
        let flags = "-p dev -p learned --net proxy";
        net.sh(flags, "curl -fsS https://api.test").run().prints("hello");
        net.sh(flags, "curl -fsS https://other.test").run().fails_with(DENIED);
    });
}

#[test]
fn a_profiles_hosts_wait_for_proxy_mode() {
    each_caller_online(|s, net| {
        s.profile("hosts", "[network]\nallow = ['api.test']");
        let both = "curl -fs http://api.test; curl -fs http://other.test; true";
        net.sh("-p dev -p hosts", both).run().prints("hello\nhello");
        net.sh("-p dev -p hosts --net proxy", both).run().prints("hello");
        net.sh("-p ci -p hosts", both).run().prints("");
    });
}

#[test]
fn agent_and_toolchain_profiles_list_their_hosts() {
    each_caller(|s| {
        let allowed =
            |profile| s.json(&format!("explain --json -p {profile} --net proxy"))["network"]["allow"].take();
        assert_eq!(allowed("base"), Value::Array(vec![]));
        for profile in ["claude", "codex", "gemini", "opencode", "aider", "python", "node", "rust", "go"] {
            assert_ne!(allowed(profile).as_array().unwrap().len(), 0, "{profile}");
        }
    });
}

#[test]
fn rules_that_cannot_hold_are_refused() {
    each_caller(|s| {
        for rule in
            ["https://api.test", "api.test/v1", "a*.test", "api.*", "api.test:0", "api.test:65536", "a..test"]
        {
            s.launch(&format!("--allow-host {rule}")).is_refused(&[rule]);
        }
        for (rule, cause) in [("10.0.0.1/8", "first address"), ("10.0.0.0/33", "up to 32"), ("10/8", "range")]
        {
            s.launch(&format!("--deny-host {rule} --net proxy")).is_refused(&[rule, cause]);
        }
        s.profile("typo", "[network]\nallow = ['api test']");
        s.launch("-p typo --net proxy").is_refused(&["api test", "typo"]);
        s.profile("denies", "[network]\ndeny = ['api.test']");
        s.launch("-p denies --net host").is_refused(&["denies", "--net proxy"]);
        s.launch("--net host --allow-host api.test").is_refused(&["--allow-host"]);
        s.launch("--isolation landlock --allow-host api.test").is_refused(&["isolation", "proxy"]);
        s.launch("-p denies --allow-host [2001:db8::1]:443").prints("started");
    });
}

#[test]
fn a_tunnel_carries_the_answer_after_its_client_has_finished() {
    each_caller_online(|_, net| {
        let mut shell = net.shell("--allow-host api.test:7");
        shell.run("echo hello | sandbox-run connect api.test 7").prints("HELLO");
        shell.run("head -c 5000000 /dev/zero | sandbox-run connect api.test 7 | wc -c").prints("5000000");
        shell.run("sandbox-run connect other.test 7").is_refused(&["other.test"]);

        let eager = r"c = dial(); c.sendall(b'CONNECT api.test:7 HTTP/1.1\r\nHost: api.test:7\r\n\r\nearly')
c.shutdown(socket.SHUT_WR); print(c.makefile().read())";
        net.python("--allow-host api.test", eager).run().shows(" 200 ").shows("EARLY");
    });
}

#[test]
fn each_request_on_a_kept_connection_is_judged_and_loses_its_proxy_headers() {
    each_caller_online(|_, net| {
        let code = "c = dial()
for host in 'api.test', 'a.api.test', 'other.test':
    fields = 'Proxy-Authorization: Basic eA==', 'Proxy-Connection: close', 'Connection: x-hop', 'X-Hop: 1'
    print(ask(c, f'GET http://{host}/a?b=%2F', 'Host: ' + host, 'X-End: 1', *fields)[:3])";
        net.python("--allow-host api.test --allow-host a.api.test", code).run().prints("200\n200\n403");
        let requests = net.seen_by("web");
        assert_eq!(requests.len(), 2);
        for (request, host) in requests.iter().zip(["api.test", "a.api.test"]) {
            assert_eq!(request["path"], "/a?b=%2F");
            assert_eq!([&request["headers"]["host"], &request["headers"]["x-end"]], [host, "1"]);
            for name in ["proxy-authorization", "proxy-connection", "x-hop"] {
                assert_eq!(request["headers"].get(name), None, "{name}");
            }
        }
    });
}

#[test]
fn only_a_run_in_proxy_mode_has_the_proxy_and_its_variables() {
    each_caller_online(|_, net| {
        let mut shell = net.shell("--net none");
        assert_eq!(shell.run("env | grep -ci proxy").stdout, "0\n");
        assert_eq!(net.total("Threads"), net.runners().len() as u64);

        let mut shell = net.shell("--net proxy");
        for name in ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"] {
            shell.run(&format!("printenv {name}")).shows("://127.0.0.1:61080");
        }
        shell.run("printenv no_proxy NO_PROXY").prints(&"localhost,127.0.0.1,::1\n".repeat(2));
    });
}

#[test]
fn sigkill_of_the_runner_leaves_no_process_port_or_connection() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", "machine api.test login grace password hunter2\n");
        let inner = "sandbox-run -- curl -sN https://api.test/stream & curl -sN https://other.test/stream";
        let flags = "--credential api.test --allow-host other.test --publish 3000 --host-port 5432";
        let script =
            format!("$RUNNER {flags} -- sh -c '{inner}' & echo ready; read _; kill -KILL $!; read _");
        let mut run = net.bare_sh(&script).start();
        run.expect("first\nfirst\n");
        let sockets = || net.bare_sh("ss -Htn state established 'dport 443'; ss -H4tln 'sport 3000'").run();
        assert_eq!(sockets().succeeds().stdout.lines().count(), 3);
        assert!(!net.runners().is_empty());
        let processes = run.descendants().split_off(1);

        run.send("");
        assert!(eventually(|| net.runners().is_empty() && !processes.iter().copied().any(is_alive)));
        assert!(eventually(|| sockets().succeeds().stdout.is_empty()));
    });
}
