//! What 0.1.0 read and stored still opens whole: a user's profiles, and rescued work.
//!
//! The records in `tests/fixtures/release-0.1.0` are as that binary wrote them, with `@HOME@` for the home.

use std::os::unix::fs::chown;

use serde_json::{Value, json};

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::rescue::{KEPT, SURVEY, kept_runs};
use crate::sockets::serve;
use crate::support::*;

/// Saves the profiles, and the files that they name.
fn install_profiles(s: &Scratch) {
    s.profile("app", include_str!("../fixtures/release-0.1.0/app.toml"));
    s.profile("service", include_str!("../fixtures/release-0.1.0/service.toml"));
    let files = "~/docs/file ~/out/fixed/closed ~/out/fixed/open ~/out/Makefile vault/key vault/public \
        ~/.readable ~/.copied ~/link-target ~/token";
    for file in files.split(' ') {
        s.write(file, "text\n");
    }
    s.write("~/.gitconfig", "[user]\nname = Ada\n");
    s.write(
        "~/.netrc",
        "machine shown.test login a password open\nmachine netrc.test login b password hunter2\n",
    );
}

#[test]
fn a_profile_with_every_key_has_the_same_effect() {
    each_caller(|s| {
        install_profiles(s);
        let (_server, connect) = serve(s, "~/daemon.sock");
        let open = || {
            let variables = [("TOKEN", "hunter2"), ("APP_MODE", "test"), ("TERM", "xterm")];
            Shell::open(s.runner("-p app --name top").current_dir(s.path("~/docs")).envs(variables))
        };
        let mut shell = open();
        shell.run("pwd").prints(&s.path("."));
        shell.run("cat ~/docs/file vault/public ~/.readable ~/.copied ~/.linked").prints(&"text\n".repeat(5));
        shell.run("cat vault/key").fails_with("vault/key").never_shows("text");
        for file in ["new", "~/docs/file", "~/out/fixed/closed", "~/.readable"] {
            shell.run(&format!("touch {file}")).fails_with(EROFS);
        }
        let files = "~/out/Makefile ~/out/fixed/open ~/.writable/file ~/.cached/file ~/.copied /tmp/litter-1";
        shell.run(&format!("echo new | tee {files}")).succeeds();
        shell.run(&connect).prints("CONNECTED");
        shell
            .run("echo $APP_MODE $GREETING ${TERM-unset} ${PATH##*:}")
            .prints("test nobody unset /opt/app/bin");
        shell.run("cat ~/.netrc; env").shows("password open").shows("API_KEY=").never_shows("hunter2");
        shell.run("git config user.name && unshare --user true").prints("Ada");
        shell.run("sandbox-run -p ci -- touch ~/out/new").fails_with(EROFS);
        shell.top.finish().succeeds().warns_about("docs/file was denied").warns_about("Makefile");
        assert_eq!(s.host("cat ~/out/fixed/open ~/.writable/file ~/.copied"), "new\nnew\ntext\n");
        assert!(kept_runs(s).is_empty() && s.read("~/audit.log").contains(r#""top""#));
        s.runner("-p app --cwd ~/docs -- true").env("TOKEN", "x").run().is_refused(&["working_dir_roots"]);
        s.runner("profile list").run().shows("Every key that a test can launch with");

        // A read-only project keeps no cache.
        s.profile("writer", "extends = ['app']\nworking_dir_access = 'write'");
        let run = |script| s.sh("-p writer", script).env("TOKEN", "x").run();
        run("echo warm | tee ~/.cached/file ~/.copied").succeeds();
        run("cat ~/.cached/file ~/.copied").prints("warm\nwarm");
    });
}

#[test]
fn the_keys_that_a_test_cannot_launch_with_mean_the_same() {
    each_caller(|s| {
        install_profiles(s);
        let outcome = s.runner("explain --json -p service -- lint").env("TOKEN", "x").run();
        let plan: Value = serde_json::from_str(&outcome.succeeds().stdout).unwrap();
        assert_eq!(plan["profiles"], json!(["service", "review"]));
        let outcome = s.runner("explain --json -p service").env("TOKEN", "x").run();
        let plan: Value = serde_json::from_str(&outcome.succeeds().stdout).unwrap();
        for (pointer, value) in [
            ("/isolation", json!("full")),
            ("/copy_on_write", json!(true)),
            ("/limits/timeout_seconds", json!(7200.0)),
            ("/limits/memory_bytes", json!(1 << 30)),
            ("/limits/pids", json!(100)),
            ("/limits/cpus", json!(1.5)),
            ("/limits/tmpfs_bytes", json!(64 << 20)),
            ("/subagents/max_concurrent", json!(3)),
            ("/subagents/max_depth", json!(2)),
            ("/network/mode", json!("proxy")),
        ] {
            assert_eq!(plan.pointer(pointer), Some(&value), "{pointer}");
        }
        for (pointer, texts) in [
            ("/network/allow", &["*.api.test:443"][..]),
            ("/network/deny", &["bad.api.test"]),
            ("/network/publish", &["3000", "4001", "3001"]),
            ("/network/host_ports", &["5432"]),
            ("/network/credentials", &["netrc.test", "env.test", "file.test:80", "command.test"]),
            ("/paths", &["/dev/zero"]),
            ("/logs", &["journal"]),
        ] {
            let found = plan.pointer(pointer).expect(pointer).to_string();
            assert!(texts.iter().all(|text| found.contains(text)), "{pointer}: {found}");
        }
    });
}

#[test]
fn rescued_work_is_listed_shown_and_applied_with_its_sub_agents() {
    each_caller(|s| {
        // Work from the private /tmp goes to the host's, so it gets a name that is ours there.
        let temporary = tempfile::TempDir::with_prefix_in("released-", "/tmp").unwrap();
        chown(&temporary, Some(s.uid), Some(s.gid)).unwrap();
        let in_tmp = temporary.path().to_str().unwrap();
        let (top, child) = (format!("{KEPT}/released"), format!("{KEPT}/released/sub/kept/reviewer"));
        for (run, record) in [
            (&top, include_str!("../fixtures/release-0.1.0/record.json")),
            (&child, include_str!("../fixtures/release-0.1.0/sub-agent-record.json")),
        ] {
            s.write(&format!("{run}/record.json"), record.replace("@HOME@", &s.path("~")));
        }
        s.write(&format!("{top}{in_tmp}/draft"), "draft\n");
        s.write(&format!("{child}/home/review"), "findings\n");
        let notes = s.host(&format!(
            "set -e; mkdir -p {top}/home/notes/empty; cd {top}
             chmod 700 ../.. .. . home tmp sub sub/kept {child} {child}/home; cd home/notes
             echo plan > plan; printf '#!/bin/sh\\necho ran\\n' > run; chmod 750 run; ln -s plan link; {SURVEY}"
        ));

        let runs = s.json("runs --json");
        for (id, files, script) in
            [("released", 4, "mkdir -p ~/notes"), ("released/reviewer", 1, "echo findings")]
        {
            let run = entry(&runs, "id", id);
            assert_eq!((&run["rescued"], &run["profiles"]), (&json!(files), &json!(["dev"])), "{run}");
            assert_eq!([&run["directory"], &run["started"]], [&s.path("."), "2026-12-27T12:08:17Z"]);
            assert!(run["command"][2].as_str().unwrap().starts_with(script), "{run}");
        }
        s.runner("diff released").run().succeeds().shows("+plan\n").shows("+draft\n").shows("+findings\n");

        s.runner("apply released/reviewer").run().succeeds();
        assert_eq!(s.read("~/review"), "findings\n");
        assert_eq!(kept_runs(s), ["released"]);
        s.runner("apply released").run().succeeds();
        assert_eq!(s.host(&format!("cd ~/notes; {SURVEY}")), notes);
        assert_eq!(s.read(&format!("{in_tmp}/draft")), "draft\n");
        assert!(kept_runs(s).is_empty());
    });
}

/// Unpacks a project with the work that 0.1.0 held back for it. `hold-back`, beside the archive, made it.
fn install_held_back_work(s: &Scratch) {
    const HOME: &[u8] = b"/dev/shm/ada";
    s.write("~/held.tar.gz", include_bytes!("../fixtures/release-0.1.0/held-back.tar.gz"));
    s.host("cd && tar --xattrs --xattrs-include='user.*' -xpzf held.tar.gz");
    let (home, [record, ledger]) =
        (s.path("~"), ["record.json", "ledger"].map(|name| format!("{KEPT}/old/{name}")));
    s.write(&record, s.read(&record).replace(str::from_utf8(HOME).unwrap(), &home));
    // In the ledger a path follows its length, which has seven bits in each byte.
    let (old, mut new, mut at) = (std::fs::read(s.path(&ledger)).unwrap(), Vec::new(), 0);
    while at < old.len() {
        if old[at + 1..].starts_with(HOME) {
            let length = usize::from(old[at]) - HOME.len() + home.len();
            new.extend(if length < 128 {
                vec![length as u8]
            } else {
                vec![length as u8 | 128, (length >> 7) as u8]
            });
            new.extend(home.bytes());
            at += HOME.len();
        } else {
            new.push(old[at]);
        }
        at += 1;
    }
    s.write(&ledger, new);
}

#[test]
fn work_that_was_held_back_opens_whole_and_merges() {
    each_caller(|s| {
        install_held_back_work(s);
        let diff = s.runner("diff old").run();
        diff.succeeds().shows("-2\n+two\n").shows("new mode 100755").shows("+note").never_shows("early");
        assert!(s.read(&format!("{KEPT}/old/record.json")).contains(r#""format":2"#));
        let before = s.host(&format!("sed -i s/^18$/host/ edited; {SURVEY} | grep -v /.git/"));
        s.runner("apply old").run().succeeds();
        assert_eq!(
            s.host("git fsck; git log --format=%s%d; git status -suall; grep [a-z] edited; cat ~/note"),
            "second (HEAD -> main, topic)\nfirst\n M early\n M edited\n D emptied/old\n D gone/old\n D removed\n M script\n\
             ?? blob\n?? emptied/new\n?? link\ntwo\nhost\nnote\n"
        );
        s.runner("undo").run().succeeds();
        assert_eq!(s.host(&format!("{SURVEY} | grep -v /.git/")), before);
    });
}

/// `interrupt`, beside the archive, made it. A project's cache is found by the project's path, so the home has
/// to be where it was.
#[test]
fn killed_runs_an_open_session_and_a_projects_cache_are_taken_up() {
    each_caller_on_own_host(|s| {
        s.write("~/home.tar.gz", include_bytes!("../fixtures/interrupted-0.1.0/home.tar.gz"));
        let mount = "mkdir /mnt/ada; mount -n --bind ~ /mnt/ada";
        let unpack = format!(
            "tar -C ~ --xattrs --xattrs-include='user.*' -xpzf ~/home.tar.gz; chown -hR {}:{} ~",
            s.uid, s.gid
        );
        on_host(s, &unpack, "").run().succeeds();
        let run =
            |script: &str| on_host(s, mount, &format!("export HOME=/mnt/ada; cd ~/app; {script}")).run();

        run("$RUNNER runs").warns_about("kept/plain (~/.token, ~/notes)").warns_about("kept/held (changes");
        run("$RUNNER -p tool -- cat ~/.tool/index ~/.tool.json").prints("warm\n[1]").is_quiet();
        run("$RUNNER --session talk -- cat ~/transcript").prints("said");
        run("$RUNNER stop talk; $RUNNER apply talk; cat ~/transcript").prints("said");
        run("$RUNNER diff plain").succeeds().shows("-old\n+new\n").shows("+plan\n");
        run("$RUNNER apply plain ~/notes; cat ~/notes ~/.token").prints("plan\nold");

        let state =
            "git fsck --no-dangling; git log --format=%s%d; git stash list --format=%gd; git status -s";
        run("$RUNNER --cow --name held -- cat added").prints("added");
        run(&format!("$RUNNER apply held; {state}; cat ~/log"))
            .prints("second (HEAD -> main, tag: v1)\nfirst\nstash@{0}\ndone");
        run(&format!("$RUNNER undo; {state}; ls")).prints("first (HEAD -> main)\nfile");
    });
}
