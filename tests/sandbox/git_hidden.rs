//! A hidden file that git tracks is neither in git's way nor committed as changed.

use crate::support::*;

const HIDE: &str = "--hide secret --hide keys";
const FLAGGED: &str = "git ls-files -t | grep ^S || true";

fn checkout(s: &Scratch) {
    for file in ["secret", "keys/one", "own"] {
        s.write(file, "hunter2\n");
    }
    s.repository(".");
    s.host("git update-index --skip-worktree own; echo edited >> secret");
}

#[test]
fn everyday_commands_work_and_leave_it_as_it_was() {
    const WORK: &str = "set -e; test -z \"$(git status --porcelain)\"; echo more >> README; git stash -q; git stash pop -q
                        git commit -qam one; date +%N > new; git add -A; git commit -qm two; git reset -q --hard; ! cat secret";
    each_caller(|s| {
        checkout(s);
        for version in ["2", "4"] {
            s.host(&format!("git update-index --index-version {version}"));
            s.sh(&format!("{HIDE} --hide own"), WORK).run().succeeds().never_shows("sandbox-run:");
        }
        s.sh(&format!("{HIDE} --cow --name w"), WORK).run().succeeds();
        s.runner("apply w").run().succeeds();
        assert_eq!(s.host("git log --format= --name-only -6 | sort -u"), "README\nnew\n");
        assert_eq!(
            s.host(&format!("git status -s; {FLAGGED}; cat secret")),
            " M secret\nS own\nhunter2\nedited\n"
        );
    });
}

#[test]
fn the_flag_lasts_as_long_as_any_run_hides_the_file() {
    each_caller(|s| {
        checkout(s);
        let first = s.sh(HIDE, "echo ready; read _; git status -s").start();
        // It runs no git, which would leave index.lock behind when it is killed.
        let second = s.sh("--hide secret", "echo ready; cat").start();
        first.finish().prints("ready");
        assert_eq!(s.host(FLAGGED), "S own\nS secret\n");
        second.kill().dies_by(libc::SIGKILL);
        s.runner("ps").run().succeeds();
        assert_eq!(s.host(&format!("{FLAGGED}; ls .git | grep sandbox || true")), "S own\n");
    });
}

#[test]
fn a_parent_sees_the_file_again_when_the_sub_agent_that_hid_it_has_ended() {
    each_caller(|s| {
        checkout(s);
        s.sh("", "sandbox-run --hide secret -- git status -s; echo -; git status -s")
            .run()
            .prints("-\n M secret");
    });
}

#[test]
fn runs_that_come_and_go_never_clear_each_others_flag() {
    const RUNS: &str = "for _ in 1 2 3; do
                            for _ in $(seq 20); do $RUNNER --hide secret -- git ls-files -t secret; done &
                        done | sort -u";
    each_caller(|s| {
        checkout(s);
        s.bare_sh(RUNS).run().prints("S secret");
        assert_eq!(s.host(FLAGGED), "S own\n");
    });
}

#[test]
fn a_file_that_the_hosts_sparse_checkout_removes_is_not_left_as_deleted() {
    each_caller(|s| {
        checkout(s);
        let run = s.sh(HIDE, "echo ready; cat").start();
        s.host("git sparse-checkout set other; test ! -e keys/one");
        run.finish().succeeds();
        assert_eq!(s.host("git status -s"), " M secret\n");
    });
}

#[test]
fn the_flag_is_cleared_in_a_checkout_that_was_moved_after_a_kill() {
    each_caller(|s| {
        checkout(s);
        s.sh(HIDE, "echo ready; cat").start().kill().dies_by(libc::SIGKILL);
        s.bare_sh("mv ../app ../moved; cd ../moved; git status -s; echo -; $RUNNER -- true; git status -s")
            .run()
            .prints("-\n M secret")
            .is_quiet();
    });
}

#[test]
fn a_hidden_file_in_conflict_does_not_keep_the_flag_from_the_others() {
    each_caller(|s| {
        checkout(s);
        s.host("git stash -q; echo other >> secret; git commit -qam other; ! git stash pop -q");
        s.sh(HIDE, "git status -s").run().prints("UU secret").never_shows("sandbox-run:");
    });
}

#[test]
fn the_index_keeps_its_mode() {
    each_caller(|s| {
        checkout(s);
        for mode in ["664", "600"] {
            s.host(&format!("chmod {mode} .git/index"));
            s.launch(HIDE).succeeds();
            assert_eq!(s.host("stat -c %a .git/index").trim(), mode);
        }
    });
}
