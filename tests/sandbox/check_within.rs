//! `check --within` fails when a policy holds more than a profile, and names each excess.

use std::os::unix::net::UnixListener;

use serde_json::Value;

use crate::support::*;

/// The rows that did not pass, as `result subject`. The exit status must agree with them.
#[track_caller]
fn excesses(s: &Scratch, flags: &str) -> Vec<String> {
    let outcome = s.runner(&format!("check --json {flags}")).env("TOKEN", "hunter2").run();
    let report: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    let rows = report["checks"].as_array().unwrap().iter().filter(|row| row["result"] != "pass");
    let text = |row: &Value, key: &str| row[key].as_str().unwrap().replace(&s.path("~"), "~");
    let rows: Vec<_> = rows.map(|row| format!("{} {}", text(row, "result"), text(row, "subject"))).collect();
    outcome.exits(if rows.is_empty() { 0 } else { 1 }).never_shows("hunter2");
    assert_eq!(report["ok"], rows.is_empty());
    rows
}

/// Of two profiles that add these lines to `ci`, the wide one exceeds the narrow one by just the
/// subjects that end in `subjects`. As controls, the narrow one is within it, and so is it itself.
#[track_caller]
fn assert_exceeds(s: &Scratch, wide: &str, narrow: &str, subjects: &[&str]) {
    s.write("wide.toml", format!("extends = ['ci']\n{wide}"));
    s.write("narrow.toml", format!("extends = ['ci']\n{narrow}"));
    let rows = excesses(s, "-p ./wide.toml --within ./narrow.toml");
    let is_it = |(row, subject): (&String, &&str)| row.starts_with("fail ") && row.ends_with(subject);
    assert!(
        rows.len() == subjects.len() && rows.iter().zip(subjects).all(is_it),
        "{wide} | {narrow}: {rows:?}"
    );
    for control in ["narrow", "wide"] {
        let rows = excesses(s, &format!("-p ./{control}.toml --within ./wide.toml"));
        assert!(rows.is_empty(), "{control} of {wide} | {narrow}: {rows:?}");
    }
}

#[test]
fn each_wider_path_is_named_whether_or_not_it_exists() {
    each_caller(|s| {
        s.repository(".");
        for exists in [false, true] {
            if exists {
                s.host("mkdir -p ~/.aws ~/data/private docs; touch ~/.aws/config ~/state.json .env");
            }
            for (wide, narrow, subject) in [
                ("home.read = ['.aws']", "", "~/.aws"),
                ("paths.write = ['~/data']", "paths.read = ['~/data']", "~/data"),
                ("paths.read = ['~/data']", "paths.read = ['~/data/private']", "~/data"),
                (
                    "paths.read = ['~/data']",
                    "paths.read = ['~/data']\npaths.hide = ['~/data/private']",
                    "/private",
                ),
                ("", "paths.read = ['docs']", "/docs"),
                ("", "paths.hide = ['.env']", "/.env"),
                ("", "paths.protect = ['docs']", "/docs"),
                ("", "paths.alert = ['Makefile']", "/Makefile"),
                ("paths.unprotect = ['.git/hooks']", "", "/.git/hooks"),
                ("home.copy = ['state.json']", "", "~/state.json"),
                ("home.write = ['state.json']", "home.copy = ['state.json']", "~/state.json"),
                ("home.cache = ['.ccache']", "", "~/.ccache"),
            ] {
                assert_exceeds(s, wide, narrow, &[subject]);
            }
        }
        assert_exceeds(s, "", "paths.hide = ['**/*.pem']", &["/**/*.pem"]);
        assert_exceeds(s, "", "copy_on_write = true", &["copy_on_write"]);
    });
}

#[test]
fn a_socket_needs_its_own_entry() {
    each_caller(|s| {
        let _listener = UnixListener::bind(s.path("db.sock")).unwrap();
        assert_exceeds(s, "paths.sockets = ['db.sock']", "", &["/db.sock"]);
    });
}

#[test]
fn each_wider_variable_limit_and_setting_is_named() {
    each_caller(|s| {
        for (wide, narrow, subject) in [
            ("env.inherit = ['TOKEN']", "", "TOKEN"),
            ("env.inherit = ['DEPLOY_*']", "env.inherit = ['DEPLOY_A*', 'DEPLOY_B']", "DEPLOY_*"),
            ("env.set.COPY = '${TOKEN}'", "env.set.COPY = 'fixed'", "TOKEN"),
            ("env.set.COPY = '${UNSET:-none}'", "", "UNSET"),
            ("", "limits.timeout = '1h'", "limits.timeout"),
            ("limits.timeout = '2h'", "limits.timeout = '1h'", "limits.timeout"),
            ("", "limits.memory = '1G'", "limits.memory"),
            ("", "limits.tmpfs = '1M'", "limits.tmpfs"),
            ("", "audit.journal = true", "audit.journal"),
            ("", "watch = true", "watch"),
            ("allow_userns = true", "", "allow_userns"),
            ("allow_inner_sandbox = true", "", "allow_inner_sandbox"),
            ("subagents.max_depth = 6", "", "subagents.max_depth"),
            ("accept_gaps = ['directory-fd']", "", "directory-fd"),
        ] {
            assert_exceeds(s, wide, narrow, &[subject]);
        }
    });
}

#[test]
fn each_wider_host_port_and_credential_is_named() {
    each_caller(|s| {
        let proxy = |lines: &str| format!("network.mode = 'proxy'\n{lines}");
        let credential = "network.allow = ['a.test']\n[[credentials]]\nhost = 'a.test'\nenv = 'TOKEN'";
        for (wide, narrow, subject) in [
            ("network.allow = ['*.a.test']", "network.allow = ['x.a.test']", "*.a.test"),
            ("network.allow = ['a.test']", "network.allow = ['a.test:443']", "a.test"),
            ("network.allow = ['*', 'localhost:80']", "network.allow = ['*']", "localhost:80"),
            ("network.allow = ['*']", "network.allow = ['*']\nnetwork.deny = ['a.test']", "a.test"),
            ("network.host_ports = [5432]", "", "port 5432"),
            ("network.publish = [3000]", "", "port 3000"),
            ("home.netrc_hosts = ['a.test', 'b.test']", "home.netrc_hosts = ['a.test']", "b.test"),
            (credential, "network.allow = ['a.test']", "a.test:443"),
        ] {
            assert_exceeds(s, &proxy(wide), &proxy(narrow), &[subject]);
        }
        assert_exceeds(s, "network.mode = 'host'", "", &["network.mode"]);
        assert_exceeds(s, "network.mode = 'host'", &proxy("network.allow = ['a.test']"), &["network.mode"]);
    });
}

#[test]
fn a_secret_that_the_profile_only_lends_is_an_excess_when_it_is_shown() {
    each_caller(|s| {
        s.write("~/.netrc", "machine a.test login ada password hunter2\n");
        let lent = "extends = ['ci']\nnetwork.mode = 'proxy'\nenv.inherit = ['TOK*']\nhome.netrc_hosts = ['a.test']\n";
        s.profile("lent", format!("{lent}[[credentials]]\nhost = 'b.test'\nenv = 'TOKEN'"));
        assert_eq!(excesses(s, "-p lent --within lent"), [""; 0]);
        assert_eq!(excesses(s, "-p ci -e TOK* --within lent"), ["fail TOKEN"]);
        assert_eq!(excesses(s, "-p ci --home-ro .netrc --within lent"), ["fail ~/.netrc"]);
    });
}

#[test]
fn a_grant_that_names_an_unset_variable_is_inconclusive() {
    each_caller(|s| {
        s.profile("agent", "extends = ['ci']\npaths.sockets = ['${AGENT_SOCKET}']");
        assert_eq!(excesses(s, "-p agent --within ci"), ["inconclusive ${AGENT_SOCKET}"]);
        assert_eq!(excesses(s, "-p agent --within agent"), [""; 0]);
    });
}

#[test]
fn the_built_in_profiles_nest() {
    each_caller(|s| {
        s.repository(".");
        for (narrow, wide) in [("review", "ci"), ("dev", "fleet")] {
            assert_eq!(excesses(s, &format!("-p {narrow} --within {wide}")), [""; 0]);
            assert!(!excesses(s, &format!("-p {wide} --within {narrow}")).is_empty());
        }
    });
}

#[test]
fn the_profile_gets_the_directory_and_the_command_and_no_other_flag() {
    each_caller(|s| {
        s.host("mkdir ~/other");
        assert_eq!(excesses(s, "-p ci --cwd ~/other --within ci"), [""; 0]);
        assert_eq!(excesses(s, "-p ci --grant ~/other --within ci"), ["fail ~/other"]);
        assert_eq!(excesses(s, "--within dev -- claude"), [""; 0]);
        assert!(!excesses(s, "-p dev -p claude --within dev").is_empty());
        s.profile("moved", "extends = ['ci']\nworking_dir = '~/other'");
        assert!(excesses(s, "-p moved --within ci").contains(&"fail ~/other".into()));
    });
}

#[test]
fn it_is_reported_beside_expectations_and_a_missing_profile_is_an_error() {
    each_caller(|s| {
        let flags = "check -p ci -e TOKEN --within ci --can-write . --junit out.xml";
        s.runner(flags).run().exits(1).shows("is passed on (--env)").shows("1 passed, 1 failed");
        assert!(s.read("out.xml").contains(r#"name="within TOKEN"><failure"#));
        s.runner("check -p ci --within ci --can-write .").run().succeeds().shows("2 passed");
        s.runner("check -p ci --within nonesuch").run().exits(125).says("nonesuch");
    });
}

#[test]
fn inside_a_sandbox_it_judges_a_sub_agent() {
    each_caller(|s| {
        s.sh("-p ci", "sandbox-run check --within review").run().exits(1).shows("can be written");
        s.sh("-p ci", "sandbox-run check -p review --within ci").run().succeeds();
    });
}

#[test]
fn a_grant_in_a_system_directory_is_more_for_root() {
    as_root(|s| assert_exceeds(s, "paths.read = ['/usr/share']", "", &["/usr/share"]));
}

#[test]
fn a_wider_range_of_addresses_is_named() {
    each_caller(|s| {
        let lists =
            |allow, deny| format!("network = {{ mode = 'proxy', allow = [{allow}], deny = [{deny}] }}");
        for (wide, narrow, subject) in [
            (lists("'10.0.0.0/8'", ""), lists("'10.1.0.0/16', '10.2.0.1:22'", ""), "10.0.0.0/8"),
            (lists("'*', '10.0.0.0/8'", ""), lists("'*', '0.0.0.0/0'", ""), "10.0.0.0/8"),
            (lists("'a.test'", "'192.0.2.0/25'"), lists("'a.test'", "'192.0.2.0/24'"), "192.0.2.0/24"),
        ] {
            assert_exceeds(s, &wide, &narrow, &[subject]);
        }
    });
}
