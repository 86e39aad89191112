//! `--allow-request`: a host takes the listed requests, and nothing else by any way.

use crate::credentials::{BASIC, NETRC, serve_git};
use crate::proxy::DENIED;
use crate::support::*;

const DOCS: &str = "GET api.test/docs/**";

/// Prints the status of each of the requests that follow, each a list of curl's arguments.
const STATUS: &str =
    "status() { echo $(for call; do (set -f; curl -gso /dev/null -w '%{http_code} ' $call); done); }; status";

fn shell_with(net: &Internet, flags: &str, rules: &[&str]) -> Shell {
    let rules = rules.iter().flat_map(|rule| ["--allow-request", rule]);
    Shell::open(net.runner(flags).args(rules))
}

fn paths(net: &Internet) -> Vec<String> {
    net.seen_by("web").iter().map(|request| request["path"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn only_the_listed_requests_pass_whatever_else_allows_the_host() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        for (flags, login) in
            [("", "-"), ("--credential api.test --allow-host api.test --allow-host *", BASIC)]
        {
            let mut shell = shell_with(net, flags, &[DOCS, "PUT,POST api.test:443/upload/*"]);
            let allowed =
                "https://api.test/docs/a/b?c=../d '-d x https://api.test/upload/a' http://api.test/docs/";
            shell.run(&format!("{STATUS} {allowed}")).prints("200 200 200");
            assert_eq!(net.headers("authorization"), [login, login, "-"]);
            let others = "https://api.test/ '-X DELETE https://api.test/docs/a' '-d x https://api.test/upload/a/b' \
                '-d x http://api.test/upload/a' https://api.test:8443/ '-p http://api.test/' \
                '-x socks5h://127.0.0.1:61080 https://api.test/'";
            shell.run(&format!("{STATUS} {others}")).prints(&["403"; 7].join(" "));
            shell.run("curl -s https://api.test/x?secret").shows("no request rule for this host allows it");
            assert!(paths(net).is_empty());
            shell.top.finish().warns_about("GET /x at api.test:443 was denied");
        }
    });
}

#[test]
fn the_rules_hold_for_a_program_that_knows_of_no_proxy() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        let urls = ["https://api.test/docs/a", "https://api.test/", "http://api.test/"];
        let calls = format!("{STATUS} {}", urls.map(|url| format!("'--noproxy * {url}'")).join(" "));
        let mut shell = net.shell("--credential api.test --allow-host api.test");
        shell.run(&calls).prints("200 200 200");
        net.seen();
        shell.enter(&format!("--allow-request '{DOCS}'"));
        shell.run(&calls).prints("200 403 403");
        assert_eq!(net.headers("authorization"), [BASIC]);
    });
}

#[test]
fn no_spelling_of_a_path_or_a_method_gets_past_a_rule() {
    each_caller_online(|_, net| {
        let code = r"paths = '/docs/../x /docs/%2e%2E/x /docs/.%2e/x /docs//x //docs/x /docs/..%2fx /docs/a%2Fb /docs/..;/x'
paths += ' /docs/a;b /docs/..%5cx /docs/..\\x /docs/%252e%252e/x /docs/%00 /docs/%c0%ae /docs/a?_method=PUT'
paths += ' /docs/a?b=c&%5Fmethod=PUT /docs/a?X-HTTP-Method-Override=PUT'
fields = ['X-HTTP-Method-Override: PUT', 'x_http_method: PUT', 'X-Method-Override: PUT', 'X-Original-URL: /x']
calls = [(path,) for path in paths.split()] + [('/docs/a', field) for field in fields]
statuses = set()
for path, *field in calls:
    statuses.add(ask(secure('api.test'), f'GET {path}', 'Host: api.test', *field)[:3])
    statuses.add(ask(dial(), f'GET http://api.test{path}', *field)[:3])
print(*statuses, ask(secure('api.test'), 'GET /docs/a%20b?method=x', 'Host: api.test'))";
        let run = |flags: &[&str]| {
            let code = format!("{}\n{code}", include_str!("../fixtures/proxy_client.py"));
            net.runner("").args(flags).args(["--", PYTHON, "-c", &code]).run()
        };
        run(&["--allow-request", DOCS]).prints("403 200 hello");
        assert_eq!(paths(net), ["/docs/a%20b?method=x"]);
        run(&["--allow-host", "api.test"]).prints("200 200 hello");
    });
}

#[test]
fn a_form_cannot_name_another_method() {
    each_caller_online(|s, net| {
        let long = format!("a={}", "b".repeat(1 << 20));
        s.write("long", &long);
        s.write("hidden", long + "&_method=DELETE");
        let calls = ["-d a=b", "-d @long", "-d a=b&_method=DELETE", "-F _method=DELETE", "-d @hidden"];
        let calls = calls.map(|call| format!("'{call} https://api.test/upload'")).join(" ");
        for (rule, statuses) in
            [("POST api.test/upload", "403 403 502"), ("* api.test/upload", "200 200 200")]
        {
            shell_with(net, "", &[rule])
                .run(&format!("{STATUS} {calls}"))
                .prints(&format!("200 200 {statuses}"));
        }
    });
}

#[test]
fn no_content_type_or_header_of_a_part_hides_another_method() {
    each_caller_online(|s, net| {
        let mut shell = shell_with(net, "", &["POST api.test/upload"]);
        let multipart = "-H 'Content-Type: multipart/form-data; boundary=urlencoded'";
        let mut post = |headers: &str, parameters: &str| {
            s.write("form", format!("--urlencoded\r\nContent-Disposition: form-data;{parameters}\r\n\r\nDELETE\r\n--urlencoded--\r\n"));
            shell.run(&format!(
                "curl -so /dev/null -w '%{{http_code}}' {headers} --data-binary @form https://api.test/upload"
            ))
        };
        let padding = |length| format!(" a=\"{}\"; ", "b".repeat(length));
        for before in [" ", "\r\n ", &padding(2000)] {
            post(multipart, &format!("{before}name=\"_method\"")).prints("403");
            assert!(paths(net).is_empty());
            post(multipart, &format!("{before}name=\"text\"")).prints("200");
            assert_eq!(paths(net), ["/upload"]);
        }
        post(multipart, &padding(5000)).prints("403");
        post(&format!("-H 'Content-Type: text/plain' {multipart}"), " name=\"text\"").prints("403");
        assert!(paths(net).is_empty());
    });
}

#[test]
fn a_sub_agent_gets_no_name_looked_up_that_its_rules_do_not_allow() {
    each_caller_online(|_, net| {
        let mut shell = net.shell("--allow-host *.corp.test --allow-host localhost:8080");
        let curl = |names: &str| {
            format!(
                "curl -so /dev/null -w '%{{http_code}}' -H 'sandbox-run-avoid: {names}' http://localhost:8080/"
            )
        };
        for (flags, status, is_looked_up) in [
            ("", "200", true),
            ("--deny-host '*.corp.test' --allow-host localhost:8080", "403", false),
            ("-p ci --allow-host localhost:8080", "200", false),
        ] {
            shell.enter(flags);
            shell.run(&curl("leaked.corp.test")).prints(status);
            assert_eq!(
                net.seen_by("dns").iter().any(|note| note["name"].to_string().contains("leaked")),
                is_looked_up,
                "{flags}"
            );
            shell.leave();
        }
        let many: Vec<_> = (0..257).map(|number| format!("n{number}.corp.test")).collect();
        shell.run(&curl(&many.join(" "))).prints("403");
        net.assert_untouched();
    });
}

#[test]
fn the_host_gets_no_tunnel_by_an_upgrade_another_protocol_or_its_address() {
    each_caller_online(|_, net| {
        let upgrade =
            |to| format!("curl -sm 20 -H 'Connection: Upgrade' -H 'Upgrade: {to}' https://api.test/socket");
        let rules = ["* api.test/**", "GET 127.0.0.1:8080/docs"];
        let mut shell = shell_with(net, "--allow-host * --allow-host localhost", &rules);
        shell.run(&upgrade("websocket")).shows("WEBSOCKET /socket at api.test:443 was denied");
        shell.run("echo hi | sandbox-run connect api.test 7").never_shows("HI");
        for url in
            ["https://192.0.2.1", "http://192.0.2.1", "http://localhost:8080", "http://local.test:8080"]
        {
            shell.run(&format!("curl -fsS {url}")).fails_with(DENIED);
        }
        assert!(net.seen().iter().all(|note| note["service"] == "dns"));
        shell.run(&upgrade("h2c")).succeeds();
        assert_eq!(net.headers("upgrade"), ["-"]);
        shell.run("echo hi | sandbox-run connect other.test 7").prints("HI");
        shell.top.finish().warns_about("takes only HTTP and HTTPS").warns_about("it leads to api.test");

        // A sub-agent's proxy resolves no name, so its parent's must compare the addresses for it.
        let mut shell = net.shell("--allow-host *");
        shell.run("curl -fsS https://192.0.2.1").prints("hello");
        shell.enter("--allow-request 'WEBSOCKET api.test/socket'");
        shell.run("curl -fsS https://192.0.2.1").fails_with(DENIED);
        let request =
            r"GET http://api.test/socket HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
        let talk = format!(
            "import socket; c = socket.create_connection(('127.0.0.1', 61080)); c.sendall(b'{request}'); \
             print('welcome\\n' in c.makefile())"
        );
        shell.run(&format!("{PYTHON} -c \"{talk}\"")).prints("True");
    });
}

#[test]
fn two_rules_make_a_credential_read_only_for_git() {
    each_caller_online(|s, net| {
        serve_git(s, net);
        s.host("git push -q ~/served/app.git main");
        let rules = ["GET api.test/app.git/info/refs", "POST api.test/app.git/git-upload-pack"];
        let mut shell = shell_with(net, "--credential api.test", &rules);
        shell
            .run("git clone -qb main https://api.test/app.git copy; git -C copy log --format=%s")
            .prints("first");
        shell.run("git push origin main:new").fails_with("403");
        assert_eq!(s.host("git -C ~/served/app.git branch --format='%(refname:short)'"), "main\n");
    });
}

#[test]
fn a_sub_agent_is_lent_the_credential_for_fewer_requests() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", NETRC);
        s.profile("wide", "network = { mode = 'proxy', allow_requests = ['* api.test/**'] }");
        s.profile("host", "network = { mode = 'proxy', allow = ['api.test:443'] }");
        let calls =
            format!("{STATUS} https://api.test/docs/a/x https://api.test/docs/b https://api.test/other");
        let mut shell = net.shell("--credential api.test");
        shell.enter(&format!("--allow-request '{DOCS}'"));
        for (child, statuses, logins) in [
            ("", "200 200 403", &[BASIC; 2][..]),
            ("--allow-request 'GET api.test/docs/a/*'", "200 403 403", &[BASIC]),
            ("-p wide --credential api.test", "200 200 403", &[BASIC; 2]),
            ("-p host", "200 200 403", &["-"; 2]),
        ] {
            shell.enter(child);
            shell.run(&calls).prints(statuses);
            assert_eq!(net.headers("authorization"), logins, "{child}");
            shell.leave();
        }
        for rule in ["GET api.test/**", "GET,PUT api.test/docs/a", "GET other.test/docs/a"] {
            shell
                .run(&format!("sandbox-run --allow-request '{rule}' -- true"))
                .is_refused(&["--allow-request"]);
        }
        // What the proxy of a sub-agent could say, if it had been taken over.
        let forged =
            "curl -sp --proxy-header 'sandbox-run-sub-agent: a' --proxy-header 'sandbox-run-avoid: x'";
        shell.run(&format!("{forged} https://api.test/other")).shows("was denied");
        shell.leave();
        shell.run(&calls).prints("200 200 200");
    });
}

#[test]
fn the_ceilings_rules_hold_for_every_run() {
    each_caller_online(|s, net| {
        let ceiling = format!(
            "extends = ['dev']\npaths.write = ['~/projects']\n[network]\nmode = 'proxy'\n\
             allow_requests = ['{DOCS}']\nallow_push = ['refs/heads/agent/*']"
        );
        s.write("~/ceiling.toml", ceiling);
        net.as_root(&format!(
            "umask 022; mkdir /etc/sandbox-run; cat {} > /etc/sandbox-run/ceiling.toml",
            s.path("~/ceiling.toml")
        ));
        s.profile("wide", "network = { mode = 'proxy', allow_requests = ['* api.test/**'] }");
        for flags in ["", "--allow-host api.test", "-p dev -p wide"] {
            net.sh(flags, &format!("{STATUS} https://api.test/docs/a https://api.test/"))
                .run()
                .prints("200 403");
        }
        net.sh("--allow-host api.test --allow-push refs/*", "true").run().is_refused(&["refs/*", "ceiling"]);
        let mut wider = net.runner("");
        wider.args(["--allow-request", "PUT api.test/docs/a", "--", "true"]).run().is_refused(&["ceiling"]);
    });
}

#[test]
fn explain_and_within_know_the_rules() {
    each_caller(|s| {
        let profile = |name, network| {
            s.profile(
                name,
                format!("extends = ['ci']\n[network]\nmode = 'proxy'\nallow = ['git.test']\n{network}"),
            )
        };
        profile("bound", "allow_requests = ['GET,PUT api.test/a/**']\nallow_push = ['refs/heads/a/*']");
        let network = &s.json("explain --json -p bound")["network"];
        assert_eq!(network["allow_requests"][0]["value"], "GET,PUT api.test/a/**");
        assert_eq!(network["allow_push"][0]["value"], "refs/heads/a/*");
        s.runner("explain -p bound").run().shows("GET,PUT api.test/a/**").shows("refs/heads/a/*");
        for (network, excess) in [
            ("allow_requests = ['GET api.test:443/a/b/*']\nallow_push = ['refs/heads/a/b']", None),
            ("allow_requests = ['GET api.test/**']\nallow_push = ['refs/heads/a/b']", Some("api.test")),
            ("allow_requests = ['DELETE git.test/**']\nallow_push = ['refs/heads/a/b']", Some("git.test")),
            ("allow_push = ['refs/heads/*']", Some("refs/heads/*")),
            ("", Some("network.allow_push")),
        ] {
            profile("own", network);
            let outcome = s.runner("check -p own --within bound").run();
            outcome.exits(excess.is_some().into()).shows(excess.unwrap_or_default());
        }
    });
}

#[test]
fn one_flag_closes_the_registries_and_keeps_the_agents_hosts() {
    each_caller(|s| {
        s.write("~/.netrc", NETRC);
        let hosts = |explained: Outcome| {
            let report: serde_json::Value = serde_json::from_str(&explained.succeeds().stdout).unwrap();
            let allowed = report["network"]["allow"].as_array().unwrap().iter();
            allowed.map(|entry| entry["value"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
        };
        let top = |flags: &str| hosts(s.runner(&format!("explain --json {flags}")).run());
        assert!(top("--credential api.test").contains(&"pypi.org:443".to_owned()));
        assert_eq!(top("--credential api.test --no-registries"), ["api.test:443"]);
        assert_eq!(top("--no-registries --allow-host pypi.org:443"), ["pypi.org:443"]);
        assert!(top("--no-registries -- claude").contains(&"api.anthropic.com:443".to_owned()));
        s.profile("closed", "extends = ['dev']\nnetwork.registries = false");
        assert_eq!(top("-p closed --credential api.test"), ["api.test:443"]);
        let grandchild = "sandbox-run -- sandbox-run explain --json --no-registries";
        assert_eq!(hosts(s.sh("--credential api.test", grandchild).run()), ["api.test:443"]);
    });
}
