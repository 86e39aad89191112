//! In proxy mode a program that knows of no proxy reaches the allowed hosts, and nothing else.

use serde_json::Value;

use crate::credentials::{BASIC, NETRC, SECRET};
use crate::support::*;

/// curl, told to ignore the variables.
const CURL: &str = "curl -fsS --noproxy '*'";

/// As `each_caller_online`, with a server that speaks first on ports 2525 and 40001 of every address. The
/// host also has 10.1.2.3, which is `db.internal`, 10.2.0.1 and 2001:db8::1.
fn each_caller_with_greeter(test: impl Fn(&Scratch, &Internet)) {
    each_caller_online(|s, net| {
        s.write("greet.py", include_str!("../fixtures/plain_client.py"));
        net.as_root(&format!(
            "PATH=$PATH:/usr/sbin; echo 10.1.2.3 db.internal >> /etc/hosts
             for address in 10.1.2.3 10.2.0.1 2001:db8::1; do ip address add $address dev lo; done
             {PYTHON} {} --serve ~/../internet/log",
            s.path("greet.py")
        ));
        test(s, net);
    });
}

/// Prints, for each of `targets`, the address that answered or how the connection failed.
fn greet(targets: &str) -> String {
    format!("set -f; {PYTHON} greet.py {targets}")
}

#[test]
fn an_allowed_name_works_on_the_ports_of_its_rule_and_no_other_resolves() {
    each_caller_with_greeter(|_, net| {
        let mut shell =
            net.shell("--allow-host api.test --allow-host *.api.test:2525 --deny-host b.api.test");
        shell
            .run(&greet("other.test:2525 b.api.test:2525 a.api.test:40001 192.0.2.1:2525"))
            .prints("unknown unknown reset ENETUNREACH");
        shell.run("getent hosts api.test a.api.test").shows("240.").never_shows("192.0.2.1");
        net.assert_untouched();
        shell
            .run(&greet("api.test:2525 API.test.:40001 a.api.test:2525"))
            .prints("192.0.2.1 192.0.2.1 192.0.2.1");
        shell.run(&format!("{CURL} http://api.test https://api.test")).prints("hello\nhello");
        // These clients resolve the name themselves, and give the proxy the address.
        shell.run("curl -fsS --socks5 127.0.0.1:61080 https://api.test").prints("hello");
        let ended = shell.top.finish();
        ended.says("a lookup of other.test was denied").says("--allow-host a.api.test:40001");
    });
}

#[test]
fn a_refused_lookup_is_an_event_and_learn_lists_it() {
    each_caller_online(|s, net| {
        let lookup = "getent ahosts other.test; getent hosts api.test localhost a.localhost $(uname -n)";
        net.sh("--allow-host api.test --events ~/events", lookup).run().succeeds();
        let events = s.read("~/events");
        let events = events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let mut denied: Vec<_> =
            events.filter(|it| it["event"] == "denied").map(|it| it["target"].clone()).collect();
        denied.dedup();
        assert_eq!(denied, ["other.test"]);
        net.runner("learn --net proxy -- getent ahosts other.test").run().shows("\"other.test\",");
        net.assert_untouched();
    });
}

#[test]
fn a_stand_in_follows_its_name_and_each_new_address_is_checked() {
    each_caller_with_greeter(|_, net| {
        let mut shell = net.shell("--allow-host moving.test");
        shell.run(&greet("moving.test:2525")).prints("192.0.2.1");
        assert!(eventually(|| shell.run(&greet("moving.test:2525")).stdout == "reset\n"));
        shell.top.finish().says("127.0.0.1 is a loopback address");
    });
}

#[test]
fn hosts_that_are_added_to_a_live_run_work_on_any_port() {
    each_caller_with_greeter(|_, net| {
        let mut shell = net.shell("--name live -p base --net proxy");
        let targets = greet("api.test:40001 10.1.2.3:2525 [2001:db8::1]:2525");
        shell.run(&targets).prints("unknown ENETUNREACH ENETUNREACH");
        let grant =
            "grant live --allow-host api.test:40001 --allow-host 10.1.0.0/16 --allow-host 2001:db8::/32";
        net.runner(grant).run().succeeds();
        shell.run(&targets).prints("192.0.2.1 10.1.2.3 2001:db8::1");
        net.runner("grant live --deny-host api.test --deny-host 10.1.2.0/24").run().succeeds();
        shell.run(&targets).prints("unknown reset 2001:db8::1");

        shell.enter("--name child");
        let targets = greet("other.test:2525 10.2.0.1:2525");
        shell.run(&targets).prints("unknown ENETUNREACH");
        shell.run("sandbox-run ask --allow-host 10.2.0.0/16:2525").exits(2);
        let waiting = || serde_json::from_str::<Value>(&net.runner("requests --json").run().stdout).unwrap();
        assert!(eventually(|| waiting().to_string().contains("other.test")));
        for target in ["other.test", "10.2.0.0/16:2525"] {
            let request = entry(&waiting(), "target", target).clone();
            assert_eq!(request["run"], "live/child");
            net.runner(&format!("approve {}", request["id"].as_str().unwrap())).run().succeeds();
        }
        shell.run(&targets).prints("192.0.2.1 10.2.0.1");
    });
}

#[test]
fn addresses_and_ranges_can_be_dialled_and_bound_the_names() {
    each_caller_with_greeter(|_, net| {
        for (flags, targets, expected) in [
            ("10.1.2.3:2525", "10.1.2.3:2525 10.1.2.3:40001 10.2.0.1:2525", "10.1.2.3 reset ENETUNREACH"),
            ("10.0.0.0/8 --deny-host 10.2.0.0/16", "10.1.2.3:2525 10.2.0.1:2525", "10.1.2.3 reset"),
            ("10.0.0.0/8:40001", "10.2.0.1:40001 10.2.0.1:2525 db.internal:40001", "10.2.0.1 reset unknown"),
            ("2001:db8::/32", "[2001:db8::1]:2525 [2001:db9::1]:2525", "2001:db8::1 ENETUNREACH"),
            ("db.internal", "db.internal:2525", "reset"),
            ("db.internal --allow-host 10.1.0.0/16", "db.internal:2525", "10.1.2.3"),
            ("api.test --deny-host 192.0.2.0/24:2525", "api.test:2525 api.test:40001", "reset 192.0.2.1"),
            (
                "*",
                "192.0.2.1:2525 10.1.2.3:2525 local.test:2525 240.9.9.9:2525",
                "192.0.2.1 reset reset reset",
            ),
            (
                "0.0.0.0/0 --allow-host local.test",
                "192.0.2.1:2525 10.1.2.3:2525 local.test:2525",
                "192.0.2.1 reset reset",
            ),
        ] {
            net.sh(&format!("--allow-host {flags}"), &greet(targets)).run().prints(expected);
            let reached = expected.split(' ').filter(|it| it.starts_with(|c: char| c.is_ascii_digit()));
            assert_eq!(net.seen_by("greeter").len(), reached.count(), "{flags}");
        }
        let mut shell = net.shell("--allow-host 192.0.2.0/24:80");
        shell.run("curl -fsS http://192.0.2.1").prints("hello");
        shell.run("curl -fsS http://192.0.2.1:8080").fails_with("403");
    });
}

#[test]
fn sub_agents_narrow_names_and_ranges_at_any_depth() {
    each_caller_with_greeter(|s, net| {
        s.profile("wide", "[network]\nmode = 'proxy'\nallow = ['*.test', 'db.internal', '10.0.0.0/8']");
        let mut shell = net.shell("--allow-host api.test --allow-host db.internal --allow-host 10.0.0.0/14");
        let targets = greet("api.test:2525 db.internal:2525 10.2.0.1:2525 other.test:2525");
        for (child, reached) in [
            ("", "192.0.2.1 10.1.2.3 10.2.0.1 unknown"),
            ("--deny-host 10.1.0.0/16 --deny-host api.test", "unknown reset 10.2.0.1 unknown"),
            (
                "-p base --allow-host db.internal --allow-host 10.1.2.0/24",
                "unknown 10.1.2.3 ENETUNREACH unknown",
            ),
            ("-p base --allow-host db.internal --allow-host 10.2.0.0/16", "unknown reset 10.2.0.1 unknown"),
            ("--net none", "unknown unknown ENETUNREACH unknown"),
        ] {
            shell.enter(child);
            shell.run(&targets).prints(reached);
            shell.run(&format!("sandbox-run -p wide -- sh -c '{targets}'")).prints(reached);
            shell.leave();
        }
        shell.run("sandbox-run --allow-host 10.0.0.0/8 -- echo started").is_refused(&["10.0.0.0/8"]);
        let public = "--allow-host 0.0.0.0/0";
        net.sh(public, "sandbox-run --allow-host 10.0.0.0/8 -- echo started")
            .run()
            .exits(125)
            .says("10.0.0.0/8");
        net.sh(public, "sandbox-run --allow-host 192.0.2.0/24 -- echo started").run().prints("started");
        net.sh("", &format!("sandbox-run --allow-host api.test -- sh -c '{targets}'"))
            .run()
            .prints("192.0.2.1 unknown ENETUNREACH unknown");
    });
}

#[test]
fn a_credential_is_added_with_no_tunnel_asked_for() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        let mut shell = net.shell("--credential api.test");
        for (launch, sent) in [
            ("", BASIC),
            ("sandbox-run --", BASIC),
            ("sandbox-run -p base --allow-host api.test:443 --", "-"),
        ] {
            shell.run(&format!("{launch} {CURL} https://api.test")).prints("hello").never_shows(SECRET);
            assert_eq!(net.headers("authorization"), [sent], "{launch}");
        }
        shell.run(&format!("{CURL} -H 'Host: other.test' https://api.test")).fails_with("400");
        assert!(net.seen_by("web").is_empty());
    });
}

#[test]
fn request_rules_hold_with_no_tunnel_asked_for() {
    each_caller_online(|s, net| {
        s.profile("reads", "[network]\nmode = 'proxy'\nallow_requests = ['GET api.test/echo']");
        let mut shell = net.shell("-p base -p reads");
        shell.run(&format!("{CURL} -X PUT https://api.test/echo")).fails_with("403");
        assert!(net.seen_by("web").is_empty());
        shell.run(&format!("{CURL} https://api.test/echo")).shows("Host: api.test");
    });
}

#[test]
fn a_companys_proxy_is_on_the_way() {
    each_caller_with_greeter(|_, net| {
        let script = format!("{CURL} https://unlisted.test; {}", greet("unlisted.test:2525 other.test:2525"));
        let mut command = net.sh("--allow-host *.test", &script);
        command
            .env("https_proxy", "http://staff:c0mp%40ny@proxy.test:3128")
            .run()
            .prints("hello\n192.0.2.1 reset");
        let asked: Vec<_> = net.seen_by("company").iter().map(|it| it["path"].clone()).collect();
        assert_eq!(asked, ["unlisted.test:443", "unlisted.test:2525", "other.test:2525"]);

        let script = format!("{CURL} http://unlisted.test; sandbox-run -- {CURL} http://unlisted.test/echo");
        let mut command = net.sh("--allow-host *.test", &script);
        let outcome = command.env("all_proxy", "http://staff:c0mp%40ny@proxy.test:3128").run();
        outcome.succeeds().shows("hello").shows("Host: unlisted.test").never_shows("uthorization");
    });
}

#[test]
fn the_commands_own_servers_keep_every_port() {
    each_caller_online(|_, net| {
        let code = "
held = socket.create_connection(('api.test', 8080))
for port in 53, 80, 443, 5432, 8080:
    for family, own in (socket.AF_INET, '127.0.0.1'), (socket.AF_INET, '240.0.0.1'), (socket.AF_INET6, '::1'):
        with socket.socket(family) as server, socket.socket(family, socket.SOCK_DGRAM) as udp:
            server.bind(('', port)); server.listen(); udp.bind(('', port))
            with socket.create_connection((own, port)) as client:
                server.accept()[0].sendall(b'own'); assert client.recv(9) == b'own'
                # The end that closes first would keep the port for a minute.
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1] + 7 * [0]))
            udp.sendto(b'own', (own, port)); assert udp.recv(9) == b'own'
            socket.gethostbyname('api.test')
            if port in (80, 8080):
                assert ask(socket.create_connection(('api.test', port)), 'GET /', 'Host: api.test') == '200 hello'
print(ask(held, 'GET /', 'Host: api.test'))";
        net.python("--allow-host api.test", code).run().prints("200 hello");
        let bind = format!("sandbox-run -- {PYTHON} -c 'import socket; socket.create_server((\"\", 80))'");
        net.sh("--allow-host api.test", &bind).run().succeeds();
        net.bare_sh("cat /proc/sys/net/ipv4/ip_unprivileged_port_start").run().prints("1024");
    });
}

#[test]
fn names_resolve_whatever_the_hosts_files_say_and_when_it_replaces_them() {
    each_caller_with_greeter(|_, net| {
        net.as_root("echo 192.0.2.1 api.test other.test >> /etc/hosts");
        let (targets, expected) = (greet("api.test:2525 other.test:2525"), "192.0.2.1 unknown");
        for setup in [
            "echo 'hosts: resolve [!UNAVAIL=return] files' > nsswitch.conf; echo search corp.test >> resolv.conf",
            "mkdir /run/stub; echo nameserver 127.0.0.53 > /run/stub/conf; ln -sf /run/stub/conf resolv.conf",
            "rm /run/stub/conf",
            "rm resolv.conf",
        ] {
            net.as_root(&format!("cd /etc; {setup}"));
            let script = format!("{targets}; sandbox-run -- sh -c '{targets}'");
            net.sh("--allow-host api.test", &script).run().prints(&format!("{expected}\n{expected}"));
        }
        net.as_root("echo nameserver 192.0.2.1 > /etc/resolv.conf");
        let mut shell = net.shell("--allow-host api.test");
        shell.enter("");
        net.as_root(
            "cd /etc; for file in resolv.conf hosts nsswitch.conf; do cp $file new; mv new $file; done",
        );
        assert!(eventually(|| shell.run(&targets).stdout.trim() == expected));
        shell.leave();
        assert!(eventually(|| shell.run(&targets).stdout.trim() == expected));
        shell.top.finish().succeeds().never_shows("/etc/");
    });
}

#[test]
fn the_resolver_answers_over_tcp_and_outlasts_what_is_no_query() {
    each_caller_online(|_, net| {
        let code = r"
import random
def query(kind): return b'id\1\0\0\1' + bytes(6) + b'\3api\4test\0\0' + bytes([kind, 0, 1])
def outcome(reply): return f'{reply[3] & 15}/{reply[7]}'
resolver, noise = ('240.0.0.53', 53), random.Random(1)
def exchange(message):
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.sendto(message, resolver); return udp.recv(999)
for _ in range(300):
    spoiled = bytearray(query(1) + noise.randbytes(noise.randrange(30)))
    spoiled[noise.randrange(3, len(spoiled))] = noise.choice([0, 1, 0xc0, 0xff])
    exchange(spoiled)
socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', resolver)
print(*(outcome(exchange(message)) for message in (query(1), query(28), query(16), query(1)[:15])))
tcp = socket.create_connection(resolver); tcp.sendall(b'\0\x1a' + query(1))
print(outcome(tcp.recv(999)[2:]), socket.gethostbyaddr(socket.gethostbyname('api.test'))[0])";
        net.python("--allow-host api.test", code).run().prints("0/1 0/0 0/0 1/0\n0/1 api.test");
        net.assert_untouched();
    });
}

#[test]
fn only_tcp_goes_out_and_what_was_sent_last_arrives() {
    each_caller_online(|_, net| {
        for host in ["api.test", "192.0.2.1"] {
            let udp = format!("socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('{host}', 53))");
            net.python("--allow-host *", &udp).run().is_denied();
        }
        net.assert_untouched();
        let last = r"socket.create_connection(('api.test', 80)).sendall(b'GET /last-words HTTP/1.1\r\n\r\n'); os._exit(0)";
        net.python("--allow-host api.test", last).run().succeeds();
        assert!(eventually(|| net.seen_by("web").iter().any(|it| it["path"] == "/last-words")));
        // Port 9 never accepts, and the run has nothing to wait for.
        net.python("--allow-host api.test", "socket.create_connection(('api.test', 9))")
            .run()
            .succeeds()
            .is_quiet();
    });
}

#[test]
fn without_nftables_the_variables_still_work_and_doctor_says_so() {
    each_caller_online(|s, net| {
        let deny = s.compile("deny", include_str!("../fixtures/deny.c"));
        let script =
            format!("$RUNNER --allow-host api.test -- sh -c \"curl -fsS api.test; {CURL} api.test\"");
        net.bare_sh(&script).run().prints("hello\nhello");
        net.bare_sh(&format!("{deny} nftables {script}"))
            .run()
            .fails_with("Could not resolve")
            .shows("hello");
        for (prefix, is_there) in [(String::new(), true), (format!("{deny} nftables"), false)] {
            let doctor = net.bare_sh(&format!("{prefix} $RUNNER doctor --json")).run();
            let report: Value = serde_json::from_str(&doctor.succeeds().stdout).unwrap();
            assert_eq!(entry(&report["checks"], "name", "transparent-proxy")["ok"], is_there);
        }
    });
}
