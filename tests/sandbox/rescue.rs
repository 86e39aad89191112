//! What a run leaves in its private home and /tmp is kept, and `apply` puts it on the host.

use nix::sys::signal::{Signal, kill};

use crate::support::*;

pub const KEPT: &str = "~/.local/state/sandbox-run/kept";

/// Prints the names, types, modes, link targets and contents below the current directory.
pub const SURVEY: &str =
    "{ find . -mindepth 1 -printf '%p %y %m %l\\n'; find . -type f -exec cksum {} +; } | sort";

pub fn kept_runs(s: &Scratch) -> Vec<String> {
    let runs = s.json("runs --json");
    runs.as_array().unwrap().iter().map(|run| run["id"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_project_made_in_tmp_reaches_the_host_byte_for_byte() {
    each_caller(|s| {
        // The name is the scratch directory's, so that it is ours on the host too.
        let project = format!("{}/new-project", s.path("~").strip_suffix("/home").unwrap());
        let script = format!(
            "mkdir -p {project}/src {project}/empty && cd {project} && git init -q && seq 9 > src/main &&
             head -c 99999 /dev/urandom > blob && chmod 750 blob && ln -s src/main link && {SURVEY}"
        );
        let made = s.sh("--name boot", &script).run();
        made.succeeds().shows("./src/main").says("sandbox-run apply boot");
        assert_eq!(made.stderr.lines().count(), 1, "{}", made.stderr);
        assert!(!s.exists(&project));
        s.runner("runs").run().shows("boot").shows("rescued");
        s.runner("diff boot").run().succeeds().shows(&format!("+++ b{project}/src/main"));
        s.runner("apply boot").run().succeeds();
        assert_eq!(s.host(&format!("cd {project} && {SURVEY}")), made.stdout);
        assert!(kept_runs(s).is_empty());
    });
}

#[test]
fn work_is_kept_however_the_run_ends() {
    each_caller(|s| {
        s.sh("--name failed", "echo 1 > ~/failed; exit 3").run().exits(3).says("apply failed");
        s.sh("--name late --timeout 2s", "echo 1 > ~/late; sleep 600").run().exits(124).says("apply late");
        for (name, signal) in [("ended", Signal::SIGTERM), ("killed", Signal::SIGKILL)] {
            let run =
                s.sh(&format!("--name {name}"), &format!("echo 1 > ~/{name}; echo ready; sleep 600")).start();
            s.runner(&format!("discard {name}")).run().is_refused(&["still running"]);
            run.signal(signal);
            run.finish().dies_by(signal as i32);
        }
        assert!(eventually(|| kept_runs(s).len() == 4));
        for name in ["failed", "late", "ended", "killed"] {
            s.runner(&format!("apply {name}")).run().succeeds();
            assert_eq!(s.read(&format!("~/{name}")), "1\n");
        }
    });
}

#[test]
fn a_huge_sparse_file_stays_sparse_and_out_of_the_patch() {
    each_caller(|s| {
        s.sh("--name r", "echo start > ~/huge; truncate -s 100G ~/huge; echo end >> ~/huge").run().succeeds();
        s.runner("diff r").run().exits(1).warns_about("larger than");
        s.runner("apply r").run().succeeds();
        s.host("test $(du -k ~/huge | cut -f1) -lt 9999");
        assert_eq!(s.host("head -c 5 ~/huge; tail -c 4 ~/huge"), "startend\n");
    });
}

#[test]
fn litter_is_not_work() {
    each_caller(|s| {
        let litter =
            "system('mkdir -p /tmp/a/b /tmp/tmux-1 ~/.cache; touch /tmp/tmux-1/x ~/.cache/x $TMPDIR/x');
            socket(S, AF_UNIX, SOCK_STREAM, 0) and bind(S, pack_sockaddr_un('/tmp/socket')) or die $!";
        s.perl("", litter).run().succeeds().is_quiet();
        assert!(kept_runs(s).is_empty());
    });
}

#[test]
fn a_profile_names_more_scratch() {
    each_caller(|s| {
        s.profile("tidy", "[paths]\nscratch = ['build-*']");
        s.sh("-p tidy", "echo 1 > /tmp/build-7").run().succeeds().is_quiet();
        assert!(kept_runs(s).is_empty());
        s.sh("--name plain", "echo 1 > /tmp/build-7").run().succeeds();
        assert_eq!(kept_runs(s), ["plain"]);
    });
}

#[test]
fn a_rescued_file_overwrites_nothing_and_follows_no_link() {
    each_caller(|s| {
        s.sh(
            "--name r",
            "mkdir ../new ../linked; for f in ../new/a ../linked/a ~/taken; do echo run > $f; done",
        )
        .run()
        .succeeds();
        s.write("~/taken", "host");
        s.host("mkdir ~/elsewhere; ln -s ~/elsewhere ../linked");
        s.runner("apply r ~/taken").run().exits(1).says("exists");
        s.runner("apply r --partial").run().exits(1).says("taken").says("linked");
        assert_eq!((s.read("~/taken"), s.read("../new/a")), ("host".into(), "run\n".into()));
        assert!(!s.exists("~/elsewhere/a"));
        s.host("rm ~/taken ../linked");
        s.runner("apply r").run().succeeds();
        assert_eq!(s.host("cat ~/taken ../linked/a"), "run\nrun\n");
    });
}

#[test]
fn a_rescued_hook_enters_a_repository_of_the_hosts_only_by_name() {
    each_caller(|s| {
        s.repository("../other");
        s.sh("--name r", "mkdir -p ../other/.git/hooks; echo 1 > ../other/.git/hooks/x").run().succeeds();
        s.runner("apply r").run().exits(1).says("protected");
        assert!(!s.exists("../other/.git/hooks/x"));
        s.runner("apply r ../other/.git/hooks/x").run().succeeds();
        assert!(s.exists("../other/.git/hooks/x"));
    });
}

#[test]
fn a_sub_agents_work_reaches_its_parent_or_else_the_host() {
    each_caller(|s| {
        let script = "for n in a b c; do sandbox-run --name $n -- sh -c \"echo $n > ~/$n\"; done
                      sandbox-run apply a && cat ~/a && rm ~/a";
        s.sh("--name top", script).run().prints("a");
        assert_eq!(kept_runs(s), ["top", "top/b", "top/c"]);
        s.runner("apply top/b").run().succeeds();
        assert_eq!(kept_runs(s), ["top", "top/c"]);
        s.runner("apply top").run().succeeds();
        assert_eq!(s.host("cat ~/b ~/c"), "b\nc\n");
        assert!(kept_runs(s).is_empty());
    });
}

#[test]
fn a_sub_agents_record_chooses_no_target() {
    each_caller(|s| {
        s.mkdir("~/elsewhere");
        s.write(&format!("{KEPT}/top/sub/kept/x/home/file"), "1");
        s.write(&format!("{KEPT}/top/sub/kept/x/home/.profile"), "1");
        s.write(&format!("{KEPT}/top/sub/kept/x/upper/planted"), "1");
        let record = serde_json::json!({
            "format": 1, "profiles": [], "command": ["\x1b[2J"], "started": {"seconds": i64::MAX, "nanoseconds": 0},
            "home": s.path("~/elsewhere"), "working_dir": s.path("~/elsewhere"), "copy_on_write": true,
            "hidden": [], "protected": [], "alerts": [],
        });
        s.write(&format!("{KEPT}/top/sub/kept/x/record.json"), record.to_string());
        s.runner("runs").run().succeeds().shows("elsewhere").never_shows("\x1b");
        s.runner("apply top").run().exits(1).says(".profile").says("upper");
        assert_eq!(s.host("ls -A ~/elsewhere"), "");
        assert!(s.exists("~/file") && !s.exists("~/.profile"));
    });
}

#[test]
fn discard_removes_a_tree_of_any_depth_and_follows_no_link() {
    each_caller(|s| {
        s.write("~/data/file", "precious");
        let dig = "chdir; mkdir('d') and chdir('d') or die $! for 1 .. 2500;
            symlink(qq($ENV{HOME}/data), 'link') and chmod(0, '.') or die $!";
        s.perl("--name deep", dig).run().succeeds();
        assert_eq!(kept_runs(s), ["deep"]);
        s.runner("apply deep").run().exits(1).says("directories deep");
        s.runner("discard deep").run().succeeds();
        assert_eq!(s.host(&format!("ls -A {KEPT}; cat ~/data/file")), "precious");
    });
}

#[test]
fn the_store_is_private_and_a_newer_format_is_refused() {
    each_caller(|s| {
        s.sh("--name r", "echo 1 > ~/file").run().succeeds();
        assert_eq!(s.host(&format!("stat -c %a {KEPT}/..")), "700\n");
        s.write(&format!("{KEPT}/r/record.json"), r#"{"format": 3}"#);
        s.runner("runs").run().succeeds().shows("unknown").warns_about("format 3");
        for verb in ["diff", "apply", "discard"] {
            s.runner(&format!("{verb} r")).run().is_refused(&["format 3"]);
            for name in ["absent", "..", "r/..", "/"] {
                s.runner(&format!("{verb} {name}")).run().is_refused(&[]);
            }
        }
        s.write(&format!("{KEPT}/r/record.json"), r#"{"format": 2, "ho"#);
        s.runner("diff r").run().succeeds().shows("+1").warns_about("r/record.json is damaged");
        s.host(&format!("rm {KEPT}/r/record.json"));
        s.runner("apply r absent").run().is_refused(&["absent"]);
        s.runner("apply r").run().succeeds();
        assert!(s.exists("~/file"));
    });
}

#[test]
fn files_dated_1970_and_huge_holes_are_rescued() {
    each_caller(|s| {
        let script = "cd; mkdir p; ln -s a p/link; echo 1 > p/old; chmod 444 p/old; touch -hd @0 p/*; truncate -s 1T huge";
        s.sh("--name r", script).run().succeeds();
        s.runner("apply r ~/huge").run().succeeds();
        s.runner("apply r").run().succeeds();
        assert_eq!(s.host("cd; readlink p/link; cat p/old; stat -c %s huge"), "a\n1\n1099511627776\n");
    });
}

#[test]
fn the_work_of_a_session_inside_a_sandbox_can_be_applied() {
    each_caller(|s| {
        let script =
            "for name in ended open; do sandbox-run --session $name -- sh -c \"echo $name > ~/$name\"; done
                      sandbox-run --session open -- cat ~/open && sandbox-run stop ended";
        s.sh("--name top", script).run().prints("open");
        assert_eq!(kept_runs(s), ["top", "top/ended", "top/open"]);
        s.runner("apply top").run().succeeds();
        assert_eq!(s.host("cat ~/ended ~/open"), "ended\nopen\n");
        assert!(kept_runs(s).is_empty());
    });
}

/// With Landlock alone init outlives its runner, so stopping it stands in for a host too busy to run it.
#[test]
fn a_sweep_leaves_a_killed_run_alone_until_its_command_has_ended() {
    each_caller(|s| {
        let script = "echo ready; until test -e go; do sleep 0.02; done; echo late > ~/notes; touch written; sleep 600";
        let run = s.sh("--isolation landlock --name w", script).start();
        let init = run.process_named("sandbox-init").unwrap();
        kill(init, Signal::SIGSTOP).unwrap();
        run.signal(Signal::SIGKILL);
        assert!(eventually(|| !is_alive(run.pid())));
        let swept = s.runner("runs").run();
        s.write("go", "");
        let has_written = eventually(|| s.exists("written"));
        kill(init, Signal::SIGCONT).unwrap();
        assert!(has_written);
        swept.succeeds();
        assert!(eventually(|| kept_runs(s) == ["w"]));
        s.runner("diff w").run().succeeds().shows("+late");
    });
}
