//! Many sandboxes on one host: an idle one costs nothing, and a limit of the kernel's is named when it is met.
//!
//! Each limit is lowered in a user namespace of the test's own, or is a resource limit of its processes.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nix::unistd::Pid;

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::support::*;

/// Runs `script` in a new user namespace, where `limit NAME VALUE` sets the sysctl `user.NAME`, and `$RUNNER`
/// has no capabilities to inherit.
fn with_own_limits(s: &Scratch, script: &str) -> Command {
    let prelude = r#"limit() { echo $2 > /proc/sys/user/$1; }; RUNNER="setpriv --ambient-caps -all $RUNNER""#;
    let mut command = s.bare("unshare");
    command.args(["--map-current-user", "--keep-caps", "sh", "-ec", &format!("{prelude}\n{script}")]);
    command
}

fn switches(pid: Pid) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().filter(|line| line.contains("ctxt_switches:")).collect()
}

/// Whether none of `processes` runs for longer than init waits when it cannot watch.
fn sleep_through(processes: &[Pid], meanwhile: impl FnOnce()) -> bool {
    let all = || processes.iter().copied().map(switches).collect::<Vec<_>>();
    let before = all();
    meanwhile();
    std::thread::sleep(Duration::from_millis(600));
    before == all()
}

#[test]
fn an_idle_sandbox_sleeps_and_keeps_its_guards_with_no_inotify_instance() {
    each_caller(|s| {
        s.write("key", "secret");
        s.repository(".");
        let script = "echo ready; read _; while cat key > /dev/null; do sleep 0.05; done; exit 1";
        let launch = format!("limit max_inotify_instances 0; $RUNNER --hide key -- sh -c '{script}'");
        let run = with_own_limits(s, &launch).start();
        assert!(eventually(|| sleep_through(&run.descendants(), || ())));
        s.host("echo other > new && mv new key");
        assert!(eventually(|| run.output().1.contains("is guarded again")));
        run.finish().fails_with(EACCES).never_shows("250 ms");
    });
}

#[test]
fn a_launch_does_not_wake_the_sandboxes_in_its_checkout() {
    each_caller(|s| {
        s.write(".gitignore", ".env\n.claude\n");
        s.repository(".");
        let idle = s.sh("", "echo ready; read _").start();
        let launch = || {
            s.launch("").prints("started");
        };
        assert!(eventually(|| sleep_through(&idle.descendants(), || ())));
        assert!(sleep_through(&idle.descendants(), launch));
        assert!(!sleep_through(&idle.descendants(), || s.write("new", "")));
    });
}

#[test]
fn a_directory_that_comes_later_or_is_replaced_is_watched_too() {
    each_caller(|s| {
        let mut shell = s.shell("--hide deep/er/key");
        for round in 1..=3 {
            s.host("rm -rf deep; mkdir -p deep/er");
            assert!(eventually(|| sleep_through(&shell.top.descendants(), || ())));
            s.host("echo secret | tee deep/er/key deep/er/free");
            assert!(eventually(|| shell.top.output().1.matches("is hidden now").count() == round));
            shell.run("cat deep/er/free").prints("secret");
            shell.run("cat deep/er/key").fails_with(EACCES);
        }
    });
}

#[test]
fn guards_that_cannot_all_be_watched_are_polled_and_that_is_said() {
    each_caller(|s| {
        s.host("for n in $(seq 100 199); do mkdir $n; echo secret > $n/key; done");
        let open = |descriptors: u32| {
            let script = format!("exec prlimit --nofile={descriptors} $RUNNER --hide '*/key' \"$@\"");
            Shell::open(s.bare_sh(&script).arg("sh"))
        };
        for (descriptors, is_polled) in [(1024, false), (256, true)] {
            let mut shell = open(descriptors);
            assert!(eventually(|| is_polled == shell.top.output().1.contains("ulimit -Hn")));
            s.host("echo other > new && mv new 199/key");
            assert!(eventually(|| shell.top.output().1.contains("is guarded again")));
            shell.run("cat 199/key").fails_with(EACCES);
            let warnings = shell.top.finish().succeeds().stderr.matches("for 250 ms").count();
            assert_eq!(warnings, usize::from(is_polled));
        }
    });
}

#[test]
fn the_kind_of_namespace_that_is_used_up_is_named() {
    each_caller(|s| {
        for kind in ["user", "pid", "ipc", "uts", "cgroup", "net"] {
            let name = format!("max_{kind}_namespaces");
            let second = |most: u32| {
                let script = format!(
                    "$RUNNER start -p ci --owner $$ --name first > /dev/null; trap '$RUNNER stop first' EXIT
                     limit {name} {most}; $RUNNER -p ci -- echo started"
                );
                with_own_limits(s, &script).run()
            };
            second(1).is_refused(&["the limit on namespaces", &format!("the sysctl user.{name}\n")]);
            second(10).prints("started");
        }
    });
}

/// A launch needs several at once, and which step fails depends on how many are left.
#[test]
fn the_limit_on_mount_namespaces_is_named_at_every_step() {
    each_caller(|s| {
        s.repository(".");
        let launch =
            |most: u32| format!("limit max_mnt_namespaces {most}; $RUNNER -p ci --cow -- echo started");
        assert_named_until_it_starts(|most| with_own_limits(s, &launch(most)).run(), 1, "max_mnt_namespaces");
    });
}

/// Raises a limit from `least` until the command starts. Until then each launch is refused by the limit's `name`.
#[track_caller]
fn assert_named_until_it_starts(launch: impl Fn(u32) -> Outcome, least: u32, name: &str) {
    launch(least).is_refused(&[name]);
    let starts = |most| {
        let outcome = launch(most);
        outcome.stdout.contains("started") || outcome.is_refused(&[name]).status.success()
    };
    assert!((least + 1..200).any(starts));
}

#[test]
fn the_limit_on_descriptors_is_named_at_every_step() {
    each_caller(|s| {
        s.repository(".");
        for flags in ["-p ci", "--allow-host example.test --events ../log"] {
            let launch =
                |most| s.bare_sh(&format!("prlimit --nofile={most} $RUNNER {flags} -- echo started")).run();
            launch(5).says("ulimit -n");
            assert_named_until_it_starts(launch, 5, "Too many open files");
            assert_eq!(s.host("git status --porcelain --ignored; $RUNNER ps --json"), "[]\n");
        }
    });
}

#[test]
fn the_limit_on_processes_is_named_at_every_step() {
    each_caller(|s| {
        // The kernel does not hold root to it.
        for flags in ["-p ci", "--allow-host example.test --events ../log"].iter().filter(|_| s.uid != 0) {
            let script = |most| format!("exec prlimit --nproc={most} $RUNNER {flags} -- echo started");
            assert_named_until_it_starts(|most| with_own_limits(s, &script(most)).run(), 1, "ulimit -u");
        }
    });
}

#[test]
fn an_exec_that_meets_the_limit_on_processes_names_it() {
    each_caller(|s| {
        let exec = |most: u32| {
            let script = format!(
                "prlimit --nproc={most} $RUNNER start -p ci --owner $$ --name box > /dev/null
                 trap '$RUNNER stop box' EXIT
                 $RUNNER exec box -- perl -e 'while (defined($_ = fork)) {{ $_ or exec qw(sleep 600) }}' < /dev/null
                 $RUNNER exec box -- echo started"
            );
            with_own_limits(s, &script).run()
        };
        s.needs("perl");
        if s.uid != 0 {
            exec(20).is_refused(&["ulimit -u"]);
        }
    });
}

#[test]
fn the_limit_on_terminals_is_named() {
    each_caller_on_own_host(|s| {
        let start = |most: u32| {
            let setup = format!(
                "mount -nt devpts -o max={most},ptmxmode=666 own /dev/pts; mount -n --bind /dev/pts/ptmx /dev/ptmx
                 exec 7<> /dev/ptmx"
            );
            on_host(s, &setup, "$RUNNER start -p ci --name box -- true 7>&-; $RUNNER wait box").run()
        };
        start(1).is_refused(&["kernel.pty.max"]);
        start(2).prints("box");
    });
}

#[test]
fn a_launch_sweeps_a_bounded_number_of_runs_and_ps_sweeps_all() {
    each_caller(|s| {
        let runs = "~/.local/state/sandbox-run/runs";
        let left = || fs::read_dir(s.path(runs)).unwrap().count();
        s.launch("").prints("started");
        s.host(&format!("cd {runs} && seq 100 | xargs mkdir"));
        s.launch("").prints("started");
        assert_eq!(left(), 68);
        s.runner("ps").run().succeeds();
        assert_eq!(left(), 0);
    });
}
