//! Neither a kill nor a full disk makes `apply` or `undo` lose anything.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::apply::rounds;
use crate::cow::hold_back;
use crate::rescue::{KEPT, SURVEY, kept_runs};
use crate::support::*;

/// The files, and what git knows. Looking must not take git's locks, which a kill may have left.
fn state(s: &Scratch) -> String {
    s.host(&format!("{SURVEY} | grep -v /.git/; git for-each-ref; git ls-files --stage; find .git -name '*.lock' -o -name '.sandbox*'"))
}

/// Kills `sandbox-run FLAGS` at a random time after one of its records has reached `stage`. Returns whether
/// it was still running.
fn kill(s: &Scratch, flags: &str, stage: &str) -> bool {
    let records = || std::fs::read_dir(s.path(&format!("{KEPT}/../applied"))).into_iter().flatten().flatten();
    let old: Vec<_> = records().map(|record| record.path()).collect();
    let process = s.bare_sh(&format!("echo ready; exec $RUNNER {flags}")).start();
    // Not `eventually`, which sleeps for as long as many changes take.
    while !records().any(|it| !old.contains(&it.path()) && it.path().join(stage).exists())
        && is_alive(process.pid())
    {
        std::thread::sleep(Duration::from_micros(100));
    }
    let random = u64::from(std::time::UNIX_EPOCH.elapsed().unwrap().subsec_nanos());
    std::thread::sleep(Duration::from_micros(random % 4000));
    let outcome = process.kill();
    outcome.never_shows("refused").never_shows("cannot");
    outcome.status.code().is_none()
}

#[test]
fn apply_and_undo_killed_at_random_points_lose_nothing() {
    each_caller(|s| {
        s.host("for n in $(seq 15); do mkdir d$n; seq 2$n | tee f$n e$n > d$n/f; done");
        s.repository(".");
        hold_back(
            s,
            "for n in $(seq 15); do rm -r d$n f$n; mkdir f$n; seq 999 | tee -a d$n e$n > f$n/f; done; git add .; git commit -qm run",
        );
        s.host("sed -i 1s/^/host/ e*");
        let before = state(s);
        s.runner("apply w").run().succeeds();
        let after = state(s);
        s.runner("undo").run().succeeds();

        // A kill that comes before the first change or after the last shows nothing, so it does not count.
        let (mut half_done, mut stages) =
            ([0; 2], ["swapping", "summary", "swapping", "committed"].iter().cycle());
        let enough = (0..100 * rounds(3)).any(|_| {
            let stage = stages.next().unwrap();
            for (index, (flags, goal)) in [("apply w", &after), ("undo", &before)].into_iter().enumerate() {
                let is_reached = || kept_runs(s).len() == index;
                let was_killed = kill(s, flags, stage);
                half_done[index] += u32::from(![&before, &after].contains(&&state(s)));
                // The next one is killed too, which may be while it recovers.
                if was_killed && !is_reached() {
                    kill(s, flags, "");
                }
                let last = s.runner(flags).run();
                assert!(
                    last.status.success() || last.stderr.contains(["no kept run", "no apply"][index]),
                    "{}",
                    last.stderr
                );
                assert!(is_reached());
                assert_eq!(&state(s), goal);
            }
            half_done.iter().all(|count| *count >= rounds(3))
        });
        println!("{half_done:?} kills left an apply and an undo half done");
        assert!(enough);
        assert_eq!(s.host("git fsck --strict --no-dangling 2>&1"), "");
    });
}

#[test]
fn undo_takes_back_an_apply_that_was_killed_and_keeps_what_the_user_wrote_since() {
    each_caller(|s| {
        let was_half_done = eventually(|| {
            s.host("rm -rf ./* .sandbox-run-* ~/.local; for n in $(seq 100 300); do echo old > $n; done");
            hold_back(s, "for f in *; do echo run > $f; done");
            kill(s, "apply w", "swapping");
            s.read("100") == "run\n" && s.read("300") == "old\n"
        });
        assert!(was_half_done);
        s.host("echo mine >> 100");
        for look in ["runs", "diff w"] {
            s.runner(look).run().succeeds().warns_about("an apply of w was interrupted");
        }
        s.runner("undo").run().succeeds().warns_about("taken back").warns_about("100 is not taken back");
        assert_eq!(s.host("cat 100 .sandbox-run-*; cat * | grep -c old"), "run\nmine\nold\n200\n");
        assert_eq!(kept_runs(s), ["w"]);
        s.runner("runs").run().succeeds().never_shows("interrupted");
    });
}

#[test]
fn a_full_disk_at_any_point_loses_neither_side() {
    as_root(|s| {
        s.repository("~/seed");
        // The project alone, then the store with it. Each try has a little more room than the last.
        for store in ["~/state", "$PWD/state"] {
            let script = format!(
                r#"mkdir -p disk; mount -t tmpfs -o size=4m none disk; cd disk; export XDG_STATE_HOME={store}
                 cp -a ~/seed p; cd p; seq 3000 > big
                 $RUNNER --cow --name w -- sh -c 'seq 3001 > big; seq 2000 > new; git add .; git commit -qm run'
                 sed -i 1s/^/host/ big
                 state() {{ ls -A; cksum *; git for-each-ref; git ls-files --stage; find .git -name '*.lock'; }}
                 first=$(state)
                 for verb in 'apply w' undo; do
                     cat /dev/zero > ../filler || true
                     before=$(state) tries=0
                     until $RUNNER $verb; do
                         test "$(state)" = "$before"; truncate -s -12K ../filler; tries=$((tries + 1))
                     done
                     test $tries -gt 0; rm ../filler; git fsck --no-dangling; sed -n '1p;$p' big
                 done
                 test "$(state)" = "$first"; $RUNNER diff w | grep -c '^+3001'
                 rm -r $XDG_STATE_HOME/sandbox-run/applied; cat /dev/zero > ../filler || $RUNNER discard w"#
            );
            let outcome = s.bare("unshare").args(["--mount", "sh", "-ec", &script]).run();
            outcome.prints("host1\n3001\nhost1\n3000\n1").says("nothing is lost");
        }
    });
}

#[test]
fn ctrl_c_leaves_no_temporary_file_and_no_lock() {
    each_caller(|s| {
        s.repository(".");
        hold_back(s, "echo run > README; git commit -qam run");
        // It waits for this lock when its new files are written, and before they are in place.
        let signalled = |prefix: &str, signal| {
            s.write(".git/index.lock", "");
            let apply = s.bare_sh(&format!("{prefix} echo ready; exec $RUNNER apply w")).start();
            let names = || std::fs::read_dir(s.path(".")).unwrap().flatten().map(|entry| entry.file_name());
            assert!(eventually(
                || names().any(|name| name.to_string_lossy().starts_with(".sandbox-run-apply-"))
            ));
            apply.signal(signal);
            std::fs::remove_file(s.path(".git/index.lock")).unwrap();
            apply.finish()
        };
        let before = state(s);
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            signalled("", signal).dies_by(signal as i32).says("interrupted: nothing is lost");
            assert_eq!(state(s), before);
        }
        signalled("trap '' HUP;", Signal::SIGHUP).succeeds().never_shows("interrupted");
        assert_eq!(s.read("README"), "run\n");
    });
}

#[test]
fn a_signal_ends_an_apply_that_is_done_and_whose_output_nobody_reads() {
    each_caller(|s| {
        hold_back(s, "for n in $(seq 600); do touch $(printf %0200d $n); done");
        let script = "mkfifo ~/pipe; echo ready; exec $RUNNER apply w --json 1<> ~/pipe 2> ~/log";
        let apply = s.bare_sh(script).start();
        assert!(eventually(|| s.exists("~/log") && s.read("~/log").contains("applied 600 files")));
        assert!(is_alive(apply.pid()));
        assert!(eventually(|| {
            apply.signal(Signal::SIGTERM);
            !is_alive(apply.pid())
        }));
        apply.finish().dies_by(libc::SIGTERM);
    });
}
