//! `/etc/sandbox-run/ceiling.toml` is the most that any run on a host may hold.

use crate::claude_events::Agent;
use crate::events::{events, named};
use crate::hosts::{each_caller_on_own_host, on_host};
use crate::support::*;

const CEILING: &str = "/etc/sandbox-run/ceiling.toml";
const PROJECTS: &str = "extends = ['ci']\npaths.write = ['~/projects']\n";

/// Runs `script` on a host with this ceiling, once root has run `setup` in the ceiling's directory.
#[track_caller]
fn under_with(s: &Scratch, ceiling: &str, setup: &str, script: &str) -> Outcome {
    s.write("~/ceiling.toml", ceiling);
    let Scratch { uid, gid, .. } = s;
    let setup = format!(
        "echo ada:x:{uid}:{gid}::$HOME:/bin/sh > /etc/passwd
        [ ! -d /sys/fs/cgroup ] || mount -nt tmpfs none /sys/fs/cgroup
        umask 022; mkdir -p /etc/sandbox-run/profiles; cat ~/ceiling.toml > {CEILING}
        (cd /etc/sandbox-run; {setup})"
    );
    on_host(s, &setup, script).run()
}

#[track_caller]
pub fn under(s: &Scratch, ceiling: &str, script: &str) -> Outcome {
    under_with(s, ceiling, "", script)
}

#[test]
fn an_agents_settings_are_copied_only_if_the_ceiling_holds_them() {
    each_caller_on_own_host(|s| {
        for agent in ["gemini", "qwen"] {
            let file = format!("~/.{agent}/settings.json");
            s.write(&file, r#"{"a": 0}"#);
            let script = format!("$RUNNER -p dev -p {agent} -- sh -c 'cat {file} && echo {{}} > {file}'");
            under(s, PROJECTS, &script).fails_with(ENOENT);
            let wider = PROJECTS.replace("'ci'", &format!("'ci', '{agent}'"));
            under(s, &wider, &script).prints(r#"{"a": 0}"#);
            assert_eq!(s.read(&file), r#"{"a": 0}"#);
        }
    });
}

#[test]
fn a_flag_that_asks_for_more_is_refused_unless_the_ceiling_holds_it() {
    each_caller_on_own_host(|s| {
        s.write("~/data/file", "text");
        s.write("~/.toolrc", "text");
        s.write("secret", "text");
        let _server = crate::sockets::serve(s, "~/agent.sock");
        let secret = s.path("secret");
        let hide = format!("paths.hide = ['{secret}']");
        let protect = format!("paths.protect = ['{secret}']");
        let hosts = |list| format!("network = {{ mode = 'proxy', allow = [{list}] }}");
        s.write("~/.netrc", "machine a.test login ada password hunter2\n");
        let credential = hosts("") + "\ncredentials = [{ host = 'a.test' }]";
        for (flag, narrow, wide) in [
            ("--grant-ro ~/data", "", "paths.read = ['~/data']"),
            ("--home-ro .toolrc", "", "home.read = ['.toolrc']"),
            ("--home-rw .toolrc", "home.read = ['.toolrc']", "home.write = ['.toolrc']"),
            ("--socket ~/agent.sock", "", "paths.sockets = ['~/agent.sock']"),
            ("--unhide secret", &hide, ""),
            ("--unprotect secret", &protect, ""),
            ("--net host", "", "network.mode = 'host'"),
            ("--allow-host 10.1.0.0/16", &hosts("'10.1.0.0/17'"), &hosts("'10.0.0.0/8'")),
            ("--allow-host 10.0.0.1:22", &hosts("'0.0.0.0/0'"), &hosts("'10.0.0.0/8:22'")),
            ("--allow-host b.test", &hosts("'a.test'"), &hosts("'*.test'")),
            ("--host-port 8080", "", "network.host_ports = [8080]"),
            ("--publish 8080", "", "network.publish = ['8080']"),
            ("--env TOKEN", "", "env.inherit = ['TOK*']"),
            ("--credential a.test", &hosts("'a.test'"), &credential),
            ("--allow-userns", "", "allow_userns = true"),
            ("--allow-inner-sandbox", "", "allow_inner_sandbox = true"),
            ("--timeout 2h", "limits.timeout = '1h'", "limits.timeout = '3h'"),
            ("--max-concurrent 4", "subagents.max_concurrent = 2", "subagents.max_concurrent = 4"),
        ] {
            let script = format!("TOKEN=x $RUNNER -p ci {flag} -- echo started");
            let name = flag.split(' ').next().unwrap();
            under(s, &format!("{PROJECTS}{narrow}"), &script).is_refused(&[name, "ceiling"]);
            under(s, &format!("{PROJECTS}{wide}"), &script).prints("started");
        }
    });
}

#[test]
fn a_profile_is_cut_at_every_depth_and_explain_says_so() {
    each_caller_on_own_host(|s| {
        s.write("~/data/file", "data\n");
        s.write("~/docs/file", "docs\n");
        s.write("~/.netrc", "netrc\n");
        s.profile("wide", "extends = ['fleet']\npaths.write = ['~/data', '~/docs']\nenv.inherit = ['TOKEN']");
        s.write(
            "probe",
            "cat ~/data/file ~/docs/file ~/.netrc; printenv TOKEN
            touch ~/docs/file && echo writes; touch made && echo works
            [ $(readlink /proc/self/ns/net) != $1 ] || echo network",
        );
        let ceiling = format!("{PROJECTS}paths.read = ['~/docs']");
        for runner in ["$RUNNER -p wide --", "$RUNNER -p wide -- sandbox-run -p wide --"] {
            let script = format!("TOKEN=token {runner} sh probe $(readlink /proc/self/ns/net)");
            on_host(s, "", &script).run().prints("data\ndocs\nnetrc\ntoken\nwrites\nworks\nnetwork");
            under(s, &ceiling, &script).prints("docs\nworks");
        }
        let outcome = under(s, &ceiling, "$RUNNER explain --json -p wide");
        let plan: serde_json::Value = serde_json::from_str(&outcome.succeeds().stdout).unwrap();
        for path in ["~/data", "~/docs"] {
            let reason = entry(&plan["skipped"], "path", &s.path(path))["reason"].to_string();
            assert!(reason.contains("ceiling"), "{reason}");
        }
        under(s, &ceiling, "$RUNNER explain -p wide").succeeds().shows("ceiling");
        under(s, &ceiling, "$RUNNER -p wide --grant ~/docs -- true").is_refused(&["--grant", "ceiling"]);
    });
}

#[test]
fn the_runner_writes_and_runs_nothing_beyond_it_on_a_runs_behalf() {
    each_caller_on_own_host(|s| {
        s.mkdir("~/logs");
        s.profile("audited", "audit.file = '~/logs/file'");
        for flags in ["--events ~/logs/file", "--report ~/logs/file", "-p audited"] {
            let script = format!("$RUNNER {flags} -- echo started");
            under(s, PROJECTS, &script).is_refused(&["logs/file", "ceiling"]);
            assert!(!s.exists("~/logs/file"));
            under(s, "paths.write = ['~/projects', '~/logs']", &script).prints("started");
            s.host("rm ~/logs/file");
        }

        s.write("helper", "#!/bin/sh\ntouch ~/ran; exit 1");
        let run = |mode| {
            let setup = format!("install -m {mode} {} /mnt/helper", s.path("helper"));
            under_with(s, PROJECTS, &setup, "$RUNNER --middleware /mnt/helper -- true")
        };
        run("777").is_refused(&["/mnt/helper", "ceiling"]);
        assert!(!s.exists("~/ran"));
        run("755").exits(125);
        assert!(s.exists("~/ran"));
    });
}

#[test]
fn a_profile_cannot_fetch_a_secret_that_it_withholds() {
    each_caller_on_own_host(|s| {
        s.profile("renames", "env.set.ALIAS = '${TOKEN}'");
        let script = "TOKEN=hunter2 $RUNNER -p renames -- sh -c 'echo ${ALIAS-unset}'";
        under(s, PROJECTS, script).prints("unset");
        under(s, &format!("{PROJECTS}env.inherit = ['TOKEN']"), script).prints("hunter2");

        let network = "network = { mode = 'proxy', allow = ['a.test'] }";
        let credential = |name| {
            let command = format!("['/bin/sh', '-c', 'touch ~/{name}; echo secret']");
            format!("{network}\ncredentials = [{{ host = 'a.test', command = {command} }}]")
        };
        s.profile("fetches", credential("profiles"));
        let script = "$RUNNER -p fetches -- true";
        under(s, &format!("{PROJECTS}{network}"), script).succeeds();
        under(s, &format!("{PROJECTS}{}", credential("ceilings")), script).succeeds();
        assert!(s.exists("~/ceilings") && !s.exists("~/profiles"));
        on_host(s, "", script).run().succeeds();
        assert!(s.exists("~/profiles"));
    });
}

#[test]
fn the_weaker_isolation_needs_its_consent() {
    each_caller_on_own_host(|s| {
        let ceiling = format!("{PROJECTS}network.mode = 'host'\n");
        let script = "$RUNNER --isolation landlock -- echo started";
        under(s, &ceiling, script).is_refused(&["--isolation", "ceiling"]);
        under(s, &format!("{ceiling}isolation = 'landlock'"), script).prints("started");
    });
}

#[test]
fn the_manuals_example_holds_as_it_says() {
    each_caller_on_own_host(|s| {
        let manual = include_str!("../../docs/ceiling.md");
        let example = manual.split("```").nth(1).unwrap().strip_prefix("toml").unwrap();
        let outcome = under(s, example, "$RUNNER explain -p dev");
        outcome.succeeds().shows("cut: the ceiling has proxy").shows("*.github.com").shows("journal");
        under(s, example, "$RUNNER --net host -- make").is_refused(&["--net", "ceiling"]);
    });
}

#[test]
fn it_grants_nothing_and_names_where_work_may_be() {
    each_caller_on_own_host(|s| {
        s.write("~/projects/other/file", "text");
        s.mkdir("~/elsewhere");
        under(s, PROJECTS, "$RUNNER -- cat ../other/file").fails_with(ENOENT);
        under(s, PROJECTS, "$RUNNER --grant ../other -- cat ../other/file").prints("text");
        under(s, PROJECTS, "cd ~/elsewhere; $RUNNER -- true").is_refused(&["elsewhere", "ceiling"]);
        under(s, PROJECTS, "$RUNNER --cwd ~/elsewhere -- true").is_refused(&["elsewhere", "ceiling"]);
        under(s, "extends = ['ci']", "$RUNNER -- true").is_refused(&["projects/app", "ceiling"]);
        under(s, "", "$RUNNER -- true").is_refused(&["projects/app", "ceiling"]);
    });
}

#[test]
fn no_variable_and_no_profile_of_the_users_lifts_it() {
    each_caller_on_own_host(|s| {
        s.write("~/fake/projects/file", "secret");
        let target = s.path("~/fake/projects");
        let wide = format!("paths.read = ['{target}']");
        for name in ["ci", "toolchains", "site", "ceiling"] {
            s.profile(name, &wide);
            s.write(&format!("~/fake/sandbox-run/profiles/{name}.toml"), &wide);
        }
        s.write("~/.config/sandbox-run/ceiling.toml", &wide);
        s.write("~/fake/sandbox-run/ceiling.toml", &wide);
        let ceiling = "extends = ['ci', 'site']\npaths.write = ['~/projects', '${EXTRA}']";
        let run = |site: &str, variables: &str| {
            let script = format!("{variables} $RUNNER -p base --grant-ro {target} -- cat {target}/file");
            under_with(s, ceiling, &format!("echo \"{site}\" > profiles/site.toml"), &script)
        };
        run(&wide, "").prints("secret");
        for variables in ["", "HOME=~/fake", "XDG_CONFIG_HOME=~/fake", "EXTRA=~/fake", "CARGO_HOME=~/fake"] {
            run("", variables).is_refused(&["--grant-ro", "ceiling"]);
        }
        run("", "SANDBOX_RUN_DIR=~/fake").is_refused(&[]);
    });
}

#[test]
fn its_guards_on_a_live_grant_add_to_those_of_claude_codes_hook() {
    each_caller_on_own_host(|s| {
        s.host("mkdir ../next; cd ../next; echo text | tee open key .env");
        let settings = serde_json::json!({"permissions": {"deny": ["Read(.env)"]}});
        s.write(crate::claude_settings::USER, settings.to_string());
        let (main, agent) = (Agent::main(s), Agent::new(s, "coder"));
        let call = serde_json::json!({"tool_name": "Bash", "tool_input": {"command": "grep -sl text ../next/open ../next/key ../next/.env"}});
        s.write("call", agent.event("PreToolUse", call));
        s.write("added", main.event("DirectoryAdded", serde_json::json!({"directory": s.path("../next")})));
        let script = r#"export CLAUDE_PID=$$; hook() { $RUNNER hook claude -- --claude-settings; }
            look() { sh -c "$(hook < call | perl -ne 'print /"command":"(.*?)"/')" || true; }
            look; hook < added; echo added; look"#;
        s.needs("perl");
        let ceiling = format!("{PROJECTS}paths.hide = ['~/projects/*/key']");
        under(s, &ceiling, script).prints("added\n../next/open").never_shows("restarts");
    });
}

#[test]
fn what_it_hides_and_protects_holds_in_runs_and_live_grants() {
    each_caller_on_own_host(|s| {
        for name in
            ["app/key", "app/locked", "next/key", "next/locked", "next/open", "../docs/a", "../data/a"]
        {
            s.write(&format!("../{name}"), "text\n");
        }
        let ceiling = format!(
            "{PROJECTS}paths.read = ['~/docs']
            paths.hide = ['~/projects/*/key']
            paths.protect = ['~/projects/*/locked']"
        );
        s.write(
            "agent",
            "echo > up; read _ < go
            for file in key locked ../next/key ../next/locked ../next/open ~/docs/a ~/data/a; do
                grep -q text $file && printf r || printf -
                (echo >> $file) && echo w || echo -
            done 2> /dev/null",
        );
        let script = "mkfifo up go; $RUNNER --name top -- sh agent & read _ < up
            for path in ~/data '--ro ../../data' ~/docs '--ro ../../docs' ../next; do
                $RUNNER grant top $path && echo 0 || echo $?
            done
            echo > go; wait $!";
        under(s, &ceiling, script).prints("125\n125\n125\n0\n0\n--\nr-\n--\nr-\nrw\nr-\n--").says("ceiling");
    });
}

#[test]
fn its_limits_are_imposed() {
    each_caller_on_own_host(|s| {
        let run = |limit: &str, command: &str| {
            under(s, &format!("{PROJECTS}{limit}"), &format!("$RUNNER -p lax -- {command}"))
        };
        s.profile("lax", "extends = ['ci']\nlimits = { timeout = '1h', tmpfs = '1G' }");
        run("limits.timeout = '200ms'", "sleep 100").exits(124);
        let fill = "dd if=/dev/zero of=/var/tmp/file bs=1M count=2";
        run("", fill).succeeds();
        run("limits.tmpfs = '1M'", fill).fails_with("No space left");
        run("subagents.max_depth = 1", "sandbox-run -- true").succeeds();
        run("subagents.max_depth = 1", "sandbox-run -- sandbox-run -- true").is_refused(&["max_depth"]);
        // This host has no cgroups, and a limit that cannot be had stops the run.
        run("limits.memory = '1G'", "true").is_refused(&["memory", "cgroup"]);
    });
}

#[test]
fn its_audit_log_is_written_whatever_else_is_and_stays_out_of_reach() {
    each_caller_on_own_host(|s| {
        let ceiling = format!("{PROJECTS}audit.file = '{}'", s.path("audit.log"));
        s.profile("own", format!("extends = ['ci']\naudit.file = '{}'", s.path("own.log")));
        let forge = "sandbox-run --name child -- true; echo forged >> audit.log; rm -f audit.log; true";
        under(s, &ceiling, &format!("$RUNNER -p own --name top --events flag.log -- sh -c '{forge}'"))
            .succeeds();
        for log in ["audit.log", "own.log", "flag.log"] {
            let events = events(s, log);
            assert_eq!(named(&events, "start", "run"), ["top", "top/child"], "{log}");
            assert_eq!(named(&events, "exit", "run"), ["top/child", "top"], "{log}");
        }
        under(s, &ceiling, "$RUNNER --unhide audit.log -- cat audit.log")
            .says("audit.log")
            .never_shows("top/child");
        under(s, &format!("{PROJECTS}audit.file = '/mnt/absent/log'"), "$RUNNER -- echo started")
            .is_refused(&["/mnt/absent/log"]);
    });
}

#[test]
fn what_it_refuses_is_in_its_audit_log() {
    each_caller_on_own_host(|s| {
        s.mkdir("~/data");
        let script = "mkfifo up go; $RUNNER --name top -- sh -c 'echo > up; read _ < go' & read _ < up
            $RUNNER --net host -- make || echo $?
            $RUNNER grant top ~/data || echo $?
            echo > go; wait $!";
        under(s, &format!("{PROJECTS}audit.file = '~/audit.log'"), script).prints("125\n125");
        let events = events(s, "~/audit.log");
        assert_eq!(named(&events, "denied", "kind"), ["launch", "grant"]);
        assert_eq!(named(&events, "denied", "target"), ["make", &s.path("~/data")]);
        assert_eq!(named(&events, "denied", "run"), ["", ""]);
        assert_eq!(named(&events, "start", "run"), ["top"]);
    });
}

#[test]
fn one_that_is_wrong_or_not_roots_alone_stops_every_run() {
    each_caller_on_own_host(|s| {
        let ceiling = "extends = ['site']\npaths.write = ['~/projects']";
        let run = |damage: &str, arguments: &str| {
            let setup = format!("echo \"extends = ['ci']\" > profiles/site.toml; {damage}");
            under_with(s, ceiling, &setup, &format!("$RUNNER {arguments}"))
        };
        run("", "-- echo started").prints("started");
        let unreadable = [("chmod 600 ceiling.toml", CEILING), ("chmod 700 .", "/etc/sandbox-run")];
        let damages = [
            ("chmod g+w ceiling.toml", CEILING),
            ("chmod o+w ceiling.toml", CEILING),
            ("chown 54321 ceiling.toml", CEILING),
            ("chmod 777 .", "/etc/sandbox-run"),
            ("chown 54321 .", "/etc/sandbox-run"),
            ("chmod 777 /etc", "/etc"),
            ("chmod o+w profiles/site.toml", "site.toml"),
            ("chown 54321 profiles", "profiles"),
            ("rm profiles/site.toml", "site"),
            ("echo 'paths.read = [' >> ceiling.toml", CEILING),
            ("printf '\\nnetwrok = 1' >> ceiling.toml", "netwrok"),
            ("printf '\\nworking_dir = \"/\"' >> ceiling.toml", "working_dir"),
            ("rm ceiling.toml; mkdir ceiling.toml", CEILING),
            ("ln -sf absent ceiling.toml", CEILING),
            ("mkdir -m 777 /mnt/open; mv ceiling.toml /mnt/open; ln -s /mnt/open/ceiling.toml", "/mnt/open"),
        ];
        for (damage, name) in damages.into_iter().chain(unreadable.into_iter().filter(|_| s.uid != 0)) {
            println!("{damage}");
            run(damage, "-- echo started").is_refused(&[name]);
        }
        for arguments in ["explain", "check", "learn -- true", "--isolation landlock -- true"] {
            run("chmod o+w ceiling.toml", arguments).is_refused(&[CEILING]);
        }
    });
}

#[test]
fn under_the_manuals_example_doctor_passes_and_claude_has_its_login() {
    each_caller_on_own_host(|s| {
        let ceiling = fenced_block(include_str!("../../docs/ceiling.md"), "extends");
        // In the journal's place, a socket that takes every message.
        let journal = r#"mkdir -p /run/systemd/journal; perl -MSocket -e 'umask 0; socket S, AF_UNIX, SOCK_DGRAM, 0;
            bind S, pack_sockaddr_un "/run/systemd/journal/socket" or die; exit if fork; 1 while defined recv S, $_, 1, 0' >&- 2>&-"#;
        let run = |script: &str| under_with(s, ceiling, journal, script);
        run("cd /; $RUNNER doctor").succeeds().never_shows("FAILED").is_quiet();
        s.write("~/.claude/.credentials.json", "login");
        s.write("claude", "#!/bin/sh\ncat ~/.claude/.credentials.json; echo \" $ANTHROPIC_API_KEY\"; touch ~/.claude/history");
        s.host("chmod +x claude");
        run("ANTHROPIC_API_KEY=key $RUNNER -- ./claude").prints("login key");
        run("$RUNNER explain -- claude")
            .succeeds()
            .shows("api.anthropic.com:443")
            .never_shows("cut: the ceiling does not");
        assert!(s.exists("~/.claude/history"));
    });
}
