//! Sub-agents wait in order for a slot, and neither they nor bad requests wear init down.

use std::fs;

use nix::sys::signal::Signal::SIGTERM;
use nix::unistd::{Pid, geteuid};

use crate::support::*;

/// What the top-level init holds. Only root may look.
#[derive(Debug)]
struct Holdings {
    descriptors: usize,
    mounts: usize,
    processes: usize,
    memory_kb: u64,
}

impl Holdings {
    fn of(shell: &Shell) -> Self {
        let tree = shell.top.descendants();
        let init: Pid = tree[0];
        let read = |file| fs::read_to_string(format!("/proc/{init}/{file}")).unwrap();
        let status = read("status");
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        assert!(field("NSpid:").ends_with("\t1"), "{status}");
        Self {
            descriptors: fs::read_dir(format!("/proc/{init}/fd")).unwrap().count(),
            mounts: read("mountinfo").lines().count(),
            processes: tree.len(),
            memory_kb: field("RssAnon:").trim_end_matches("kB").trim().parse().unwrap(),
        }
    }

    /// Taken while init sleeps throughout: its first look at the guards holds descriptors for a moment.
    fn at_rest(shell: &Shell) -> Self {
        let init = shell.top.descendants()[0];
        let activity = || {
            let status = fs::read_to_string(format!("/proc/{init}/status")).unwrap();
            let tells = |line: &&str| line.starts_with("State:") || line.contains("ctxt_switches:");
            status.lines().filter(tells).collect::<String>()
        };
        let mut found = None;
        assert!(eventually(|| {
            let before = activity();
            found = Some(Self::of(shell));
            before.contains("sleeping") && before == activity()
        }));
        found.unwrap()
    }

    /// The allocator caches some freed blocks of each size, and each keeps its page.
    fn is_back_to(&self, start: &Self) -> bool {
        (self.descriptors, self.mounts, self.processes) == (start.descriptors, start.mounts, start.processes)
            && self.memory_kb <= start.memory_kb + 256
    }
}

#[track_caller]
fn assert_init_recovers(shell: &mut Shell, work: impl FnOnce(&mut Shell)) {
    if !geteuid().is_root() {
        work(shell);
        return skip("counting init's descriptors needs root");
    }
    // The first child makes init open a `/proc` that serves all later ones.
    let processes = shell.top.descendants().len();
    shell.run("sandbox-run -- true").succeeds();
    assert!(eventually(|| shell.top.descendants().len() == processes));
    // Once init has answered this, it has finished with that child.
    shell.run("sandbox-run ps").succeeds();
    let start = Holdings::at_rest(shell);
    work(shell);
    let recovered = eventually(|| Holdings::of(shell).is_back_to(&start));
    assert!(recovered, "from {start:?} to {:?}", Holdings::of(shell));
}

/// Starts a sub-agent in the background, and waits until it says that it has to wait.
/// Its runner's id goes to `NAME.pid`, and its status to `NAME.status`.
#[track_caller]
fn enqueue(s: &Scratch, shell: &mut Shell, name: &str) {
    let child = format!("sandbox-run -v -- sh -c 'echo {name} >> order' 2> {name}.log");
    let script = format!("({child} & echo $! > {name}.pid; wait $!; echo $? > {name}.status) 2> /dev/null &");
    shell.run(&script).succeeds();
    await_text(s, &format!("{name}.pid"), "\n");
    let log = || s.read(&format!("{name}.log"));
    let has_ended = || s.exists(&format!("{name}.status"));
    let _ = eventually(|| has_ended() || s.exists(&format!("{name}.log")) && log().contains("slot"));
    assert!(log().contains("slot"), "{name} is not waiting: {}", log());
}

#[track_caller]
fn await_text(s: &Scratch, path: &str, text: &str) {
    let seen = eventually(|| s.exists(path) && s.read(path).contains(text));
    assert!(seen, "no {text:?} in {path}, only {:?}", s.read(path));
}

#[test]
fn two_hundred_children_pass_through_eight_slots() {
    each_caller(|s| {
        // Nobody leaves before the slots are full, so that too few would show as well as too many.
        s.write(
            "child.sh",
            "echo + >> log; until test $(wc -l < log) -ge 8; do sleep 0.05; done; echo - >> log; exit $1",
        );
        let script = "for n in $(seq 200); do \
            (sandbox-run -q -- sh child.sh $((n % 100)); echo $n $? >> statuses) & done; wait";
        assert_init_recovers(&mut s.shell(""), |shell| {
            shell.run(script).succeeds().is_quiet();
        });
        let expected: String = (1..=200).map(|n| format!("{n} {}\n", n % 100)).collect();
        assert_eq!(s.host("sort -n statuses"), expected);
        let (mut running, mut most) = (0, 0);
        for line in s.read("log").lines() {
            running += if line == "+" { 1 } else { -1 };
            most = most.max(running);
        }
        assert_eq!((running, most), (0, 8));
    });
}

#[test]
fn children_wait_for_a_slot_in_order() {
    each_caller(|s| {
        let mut shell = s.shell("--max-concurrent 1");
        shell.background("--name holder");
        for name in ["a", "b", "c", "d"] {
            enqueue(s, &mut shell, name);
        }
        assert!(!s.exists("order"));
        shell.run("sandbox-run stop holder").succeeds();
        await_text(s, "d.status", "0\n");
        assert_eq!(s.read("order"), "a\nb\nc\nd\n");
    });
}

#[test]
fn a_long_queue_is_not_limited_by_the_soft_limit_on_descriptors() {
    each_caller(|s| {
        // The kernel counts the descriptors in all waiting requests against each sender's limit.
        // This is 256 children at the usual 1024, scaled down.
        let mut shell = s.shell("--max-concurrent 1");
        shell.background("--name holder");
        shell.top.send("ulimit -Sn 64");
        (1..=24).for_each(|n| enqueue(s, &mut shell, &format!("child{n}")));
        shell.run("sandbox-run stop holder").succeeds();
        await_text(s, "child24.status", "0\n");
        assert!(eventually(|| s.read("order").lines().count() == 24));
    });
}

#[test]
fn a_queued_child_ends_on_a_signal_and_never_starts() {
    each_caller(|s| {
        let mut shell = s.shell("--max-concurrent 1");
        shell.background("--name holder");
        for name in ["termed", "killed", "patient"] {
            enqueue(s, &mut shell, name);
        }
        shell.run("kill -TERM $(cat termed.pid); kill -KILL $(cat killed.pid)").succeeds();
        await_text(s, "termed.status", &format!("{}\n", 128 + SIGTERM as i32));
        await_text(s, "killed.status", "137\n");
        shell.run("sandbox-run stop holder").succeeds();
        await_text(s, "patient.status", "0\n");
        assert_eq!(s.read("order"), "patient\n");
    });
}

#[test]
fn ctrl_c_ends_a_queued_child() {
    each_caller(|s| {
        let mut t = s.terminal();
        t.enter("$RUNNER --max-concurrent 1 -- env PS1='inner> ' dash -i");
        t.expect("inner> ");
        t.enter("(sandbox-run -- sh -c 'echo up; sleep 600' < /dev/null 2>&1 &) | head -n 1");
        t.expect("inner> ");
        t.enter("sandbox-run -v -- touch ran");
        t.expect("slot");
        t.press(CTRL_C);
        t.expect("inner> ");
        t.enter("echo $?");
        t.expect("130\r\n");
        assert!(!s.exists("ran"));
    });
}

#[test]
fn each_parent_has_slots_of_its_own() {
    each_caller(|s| {
        let nested = "sandbox-run -- sandbox-run -- sandbox-run -- echo started";
        s.sh("--max-concurrent 1", nested).run().prints("started").is_quiet();
    });
}

#[test]
fn a_child_that_cannot_start_or_is_killed_frees_its_slot() {
    each_caller(|s| {
        assert_init_recovers(&mut s.shell("--max-concurrent 1"), |shell| {
            shell.run("sandbox-run -- no-such-program").exits(127);
            let child = "sandbox-run -- sh -c 'echo up; exec sleep 600'";
            shell.run(&format!("({child} & echo $! > pid) | head -n 1; kill -KILL $(cat pid)")).prints("up");
            shell.run("sandbox-run -- echo started").prints("started");
        });
    });
}

fn assert_harmless(kind: &str) {
    each_caller(|s| {
        s.needs(PYTHON);
        s.write("bad.py", include_str!("../fixtures/bad_requests.py"));
        let mut shell = s.shell("--net none");
        shell.background("--name bystander");
        assert_init_recovers(&mut shell, |shell| {
            shell.run(&format!("{PYTHON} bad.py {kind}")).prints("started").is_quiet();
        });
        shell.run("sandbox-run ps").succeeds().shows("bystander");
        shell.top.finish().succeeds();
    });
}

#[test]
fn malformed_requests_are_harmless() {
    assert_harmless("malformed");
}

#[test]
fn oversized_requests_are_harmless() {
    assert_harmless("oversized");
}

#[test]
fn requests_with_stray_descriptors_are_harmless() {
    assert_harmless("descriptors");
}

#[test]
fn requests_with_a_socket_that_is_slow_to_close_are_harmless() {
    assert_harmless("lingering");
}

#[test]
fn stalled_requests_are_harmless() {
    assert_harmless("stalled");
}

#[test]
fn a_flood_of_requests_is_harmless() {
    assert_harmless("flooding");
}
