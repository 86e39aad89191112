//! A repository is merged as one, and nothing that a run wrote is run on the way.

use crate::apply::hold_back_while;
use crate::cow::hold_back;
use crate::rescue::{SURVEY, kept_runs};
use crate::support::*;

const FSCK: &str = "git fsck --strict --no-dangling 2>&1";
/// All that git knows, but for its reflogs.
const STATE: &str = "git for-each-ref; git stash list; git status --short --branch; git ls-files --stage";

fn commit(name: &str) -> String {
    format!("echo {name} > {name} && git add {name} && git commit -qm {name}")
}

fn subjects(s: &Scratch, revisions: &str) -> String {
    s.host(&format!("git log --format=%s {revisions} | sort | xargs")).trim().to_owned()
}

#[test]
fn both_commit_on_main_and_every_commit_is_reachable() {
    each_caller(|s| {
        s.repository(".");
        let user = format!(
            "{}; git checkout -qb side; {}; git checkout -q main; git gc -q --prune=now",
            commit("mine"),
            commit("aside")
        );
        hold_back_while(s, &format!("{}; {}", commit("one"), commit("two")), &user);
        s.host("echo staged > staged; git add staged");
        let before = s.host(STATE);
        s.runner("diff w").run().succeeds().shows("+one").says("the run moved main");
        s.runner("diff w .git").run().succeeds().shows("b/.git/refs/heads/main");
        s.runner("apply w").run().succeeds().warns_about("the run's is now main-w");
        assert_eq!(s.host(FSCK), "");
        assert_eq!([subjects(s, "main"), subjects(s, "main-w")], ["first mine", "first one two"]);
        assert_eq!(subjects(s, "--all"), "aside first mine one two");
        assert_eq!(s.host("git status --short; git gc -q"), "A  staged\n?? one\n?? two\n");
        s.runner("undo").run().succeeds();
        assert_eq!(s.host(&format!("{FSCK}; {STATE}")), before);
    });
}

#[test]
fn an_object_that_the_run_replaced_is_named() {
    each_caller(|s| {
        s.repository(".");
        hold_back(s, &format!("{}; git replace --graft HEAD", commit("one")));
        let applied = s.runner("apply w").run();
        let id = s.host("git rev-parse HEAD");
        applied.succeeds().warns_about(&format!("git replace -d {}", id.trim()));
        assert_eq!(subjects(s, "main"), "one");
        s.host(&format!("git replace -d {}", id.trim()));
        assert_eq!(subjects(s, "main"), "first one");
    });
}

#[test]
fn branches_tags_stashes_and_staged_changes_of_both_sides_survive() {
    each_caller(|s| {
        s.host("seq 20 > text");
        s.repository(".");
        s.host(
            "git branch doomed; git branch busy; git pack-refs --all; echo old >> README; git stash -qm old",
        );
        hold_back(
            s,
            "set -e; git branch -qD doomed busy; git tag -am v1 v1; echo run >> README; git stash -qm theirs
             git checkout -qb topic; sed -i s/^18/run/ text; git commit -qam second; git gc -q; echo 1 > added; git add added",
        );
        s.host("git branch -f busy stash; echo host >> README; git stash -qm ours; sed -i s/^2$/host/ text; git add text");
        let before = s.host(STATE);
        s.runner("apply w").run().succeeds().warns_about("deleted busy, which stays");
        assert_eq!(
            s.host(&format!("{FSCK}; git for-each-ref --format='%(refname:short)' | xargs")),
            "busy main topic stash v1\n"
        );
        assert_eq!(s.host("git stash list --format=%gs | cut -d ' ' -f 3 | xargs"), "theirs ours old\n");
        assert_eq!(
            s.host("git status -sb; git diff --cached text | grep '^[+-][0-9a-z]'"),
            "## topic\nA  added\nM  text\n-2\n+host\n"
        );
        s.runner("undo").run().succeeds();
        assert_eq!(s.host(&format!("{FSCK}; {STATE}")), before);
    });
}

#[test]
fn several_runs_that_committed_in_a_checkout_or_a_linked_worktree_are_all_applied() {
    each_caller(|s| {
        s.repository("~/whole");
        s.host("cd ~/whole && git worktree add -qb linked ~/linked");
        for (directory, branch) in [("~/whole", "main"), ("~/linked", "linked")] {
            let git = |script: &str| s.host(&format!("cd {directory} && {script}"));
            let before = git(&format!("{STATE}; cd ~/whole; {SURVEY}"));
            for name in ["a", "b", "c"] {
                let script = format!(
                    "git branch by-{branch}-{name}; {}; echo 1 >> README; git stash -q; git log --format=%s",
                    commit(name)
                );
                let run = s.sh(&format!("--cow --name {name} --cwd {directory}"), &script).run();
                run.prints(&format!("{name}\nfirst"));
            }
            assert_eq!(
                git(&format!("cd ~/whole; {SURVEY}")).lines().filter(|it| !before.contains(it)).count(),
                0
            );
            for name in ["a", "b", "c"] {
                s.runner(&format!("apply {name}")).run().succeeds();
            }
            assert_eq!(git(&format!("{FSCK}; cat a b c; git log --format=%s")), "a\nb\nc\na\nfirst\n");
            assert_eq!(
                git(&format!("git log -1 --format=%s {branch}-b; git log -1 --format=%s {branch}-c")),
                "b\nc\n"
            );
            assert_eq!(
                git(&format!(
                    "git stash list | wc -l; git branch --list 'by-{branch}*' | wc -l; git stash clear"
                )),
                "3\n3\n"
            );
        }
        assert!(kept_runs(s).is_empty());
    });
}

#[test]
fn a_run_that_only_looked_leaves_nothing_and_one_that_resumes_goes_on() {
    each_caller(|s| {
        s.repository(".");
        s.sh("--cow", "touch README; git status -s; git gc -q").run().succeeds().is_quiet();
        assert!(kept_runs(s).is_empty());
        hold_back(s, &format!("{}; echo 1 > later", commit("one")));
        s.runner("apply w .git/refs/heads/main").run().is_refused(&["go as one"]);
        s.runner("apply w one .git").run().succeeds();
        hold_back(s, "git commit -q --amend -m amended");
        s.runner("apply w").run().succeeds();
        assert_eq!(s.host("git status -s; git log --all --format=%s"), "?? later\namended\nfirst\n");
    });
}

#[test]
fn an_index_that_is_too_large_to_copy_still_gives_bases() {
    each_caller(|s| {
        s.host("seq 20 > text");
        s.repository(".");
        s.host(
            "seq -f \"100644 $(git rev-parse :README)\t$(printf %0200d)/%g\" 5000 | git update-index --index-info
             git commit -qm large; echo 1 > staged; git add staged; test $(stat -c %s .git/index) -gt 1048576",
        );
        hold_back_while(s, "sed -i s/^18/run/ text; git add text", "sed -i s/^2$/host/ text; git add text");
        s.host("git rm -q --cached staged");
        s.runner("apply w").run().succeeds().says("from git's version");
        assert_eq!(
            s.host("git diff --cached --name-only; git show :text | cmp - text; grep [a-z] text"),
            "text\nhost\nrun\n"
        );
    });
}

#[test]
fn a_conflict_or_a_broken_repository_changes_nothing() {
    each_caller(|s| {
        s.repository(".");
        let refuses = |flags: &str, status, words: &str| {
            let before = s.host(&format!("{STATE}; ls -A . .git .git/refs/heads"));
            s.runner(flags).run().exits(status).says(words);
            assert_eq!(s.host(&format!("{STATE}; ls -A . .git .git/refs/heads")), before);
        };
        hold_back(s, "echo run >> README; git commit -qam second");
        s.host("echo host >> README");
        refuses("apply w", 1, "README");
        refuses("apply w --partial", 1, "its commits wait");
        s.host("git checkout README; touch .git/refs/heads/main.lock");
        refuses("apply w", 125, "main.lock: git holds this lock");
        s.host("rm .git/refs/heads/main.lock; $RUNNER apply w");

        for (damage, words) in [
            ("rm .git/objects/$(git rev-parse HEAD:new | sed 's,..,&/,')", "git rev-list failed"),
            ("echo nonsense > .git/refs/heads/main", "main with no valid value"),
            ("echo nonsense > .git/packed-refs", "line 1 of packed-refs"),
            ("echo nonsense > .git/index", "git ls-files failed"),
        ] {
            hold_back(s, &format!("{}; {damage}", commit("new")));
            refuses("apply w", 1, words);
            s.runner("discard w").run().succeeds();
        }
    });
}

#[test]
fn a_nested_repository_is_merged_too_and_removed_only_whole() {
    each_caller(|s| {
        s.repository("inner");
        hold_back(s, &format!("cd inner; {}", commit("one")));
        s.host(&format!("cd inner; {}; git gc -q", commit("mine")));
        s.runner("apply w").run().succeeds();
        assert_eq!(
            s.host(&format!("cd inner; {FSCK}; git log --all --format=%s | sort | xargs")),
            "first mine one\n"
        );

        hold_back(s, "rm -rf inner");
        s.host("git -C inner branch new");
        s.runner("apply w --partial").run().exits(1).says("removed this repository");
        assert_eq!(s.host(&format!("cd inner; {FSCK}; git log -1 --format=%s new")), "mine\n");
    });
}

/// Arms the repository in the current directory, to make `~/ran` when git is used there.
const ARM: &str = r#"printf '#!/bin/sh\ntouch ~/ran; cat\n' > trap; chmod +x trap; echo '* filter=x' > .gitattributes
    for hook in reference-transaction post-index-change pre-commit; do cp trap .git/hooks/$hook; done
    git config core.fsmonitor $PWD/trap; git config filter.x.clean $PWD/trap"#;

#[test]
fn hooks_and_config_that_names_a_command_come_home_only_by_name() {
    each_caller(|s| {
        s.repository(".");
        let script = format!(
            "git clone -q --no-local . plain; git init -q armed; {}; mkdir bin; (cd armed; {ARM}); {ARM}; cp trap bin/git",
            commit("one")
        );
        s.sh("--cow --name w --unprotect .git/config --unprotect .git/hooks", &script).run().succeeds();
        s.runner("apply w bin").run().succeeds();
        for flags in ["apply w --branch review", "apply w --theirs", "undo", "apply w", "diff w"] {
            let outcome = s.runner(flags).env("PATH", format!("{}:/usr/bin:/bin", s.path("bin"))).run();
            outcome.exits(i32::from(flags.starts_with("apply") && !flags.contains("--branch")));
            assert!(!s.exists("~/ran"), "{flags}");
        }
        let outcome = s.runner("apply w .").run();
        for path in [".git/config", ".git/hooks", "armed/.git/config", "armed/.git/hooks"] {
            outcome.says(&format!("{}: it is protected", s.path(path))).never_shows("plain/");
        }
        s.host("git status; git -C armed status; git -C plain remote get-url origin");
        assert!(!s.exists("~/ran"));
        s.runner("apply w .git/config .git/hooks armed/.git/config armed/.git/hooks").run().succeeds();
        s.host("git -C armed add trap");
        assert!(s.exists("~/ran"));
    });
}

#[test]
fn a_new_repositorys_index_that_leads_into_its_git_directory_is_left_out() {
    each_caller(|s| {
        s.repository(".");
        let script = "for name in plain forged; do
                          git init -q $name; mkdir -p $name/xgit/hooks; touch $name/xgit/hooks/pre-commit; git -C $name add .
                      done; LC_ALL=C sed -i s,xgit/,.git/, forged/.git/index";
        s.sh("--cow --name w", script).run().succeeds();
        s.runner("apply w").run().says("forged/.git: it is protected").never_shows("plain/");
        assert_eq!(s.host("git -C plain ls-files; git -C forged ls-files"), "xgit/hooks/pre-commit\n");
        // Now the host has the repository, so git merges the index.
        s.runner("apply w forged/.git").run().succeeds();
        assert_eq!(s.host("git -C forged ls-files"), "");
    });
}

#[test]
fn a_new_sha256_repository_comes_home_with_its_index_unless_that_is_forged() {
    each_caller(|s| {
        s.repository(".");
        let script = "for name in plain forged; do
                          git init -q --object-format=sha256 $name; mkdir $name/xgit; touch $name/xgit/file; git -C $name add .
                      done; LC_ALL=C sed -i s,xgit/,.git/, forged/.git/index";
        s.sh("--cow --name w", script).run().succeeds();
        s.runner("apply w").run().says("forged/.git: it is protected").never_shows("plain/");
        assert_eq!(s.host("git -C plain ls-files; git -C forged ls-files"), "xgit/file\n");
    });
}

#[test]
fn a_branch_has_the_commits_and_the_rest_and_leaves_the_checkout_alone() {
    each_caller(|s| {
        s.host("mkdir dir; echo 1 | tee gone dir/f other; echo '*.log' > .gitignore");
        s.repository(".");
        let script = format!(
            "{}; {}; rm -r brief gone dir; ln -s one dir; echo run >> README; echo 1 > new; chmod +x new",
            commit("one"),
            commit("brief")
        );
        hold_back(s, &script);
        s.host(&format!("{}; echo host >> README; git add README; echo host >> other", commit("mine")));
        let checkout =
            "git status --short --branch; git ls-files --stage; cat README other; cksum .git/index";
        s.host("touch -d '1 minute ago' *; git status");
        let before = s.host(checkout);
        for (name, words) in
            [("main", "by that name"), ("main/x", "rules it out"), ("a..b", "cannot be the name")]
        {
            s.runner(&format!("apply w --branch {name}")).run().is_refused(&[words]);
        }
        s.runner("apply w --branch agent/try --check").run().succeeds();
        s.runner("apply w --branch agent/try").run().succeeds();
        assert_eq!(s.host(checkout), before);
        assert_eq!(
            s.host(&format!("{FSCK}; git log --format=%an:%s agent/try; git diff --name-status --no-renames main~ agent/try")),
            "Ada:Commit what the run w left uncommitted\nAda:brief\nAda:one\nAda:first\nM\tREADME\nA\tdir\nD\tdir/f\nD\tgone\nA\tnew\nA\tone\n"
        );
        assert_eq!(
            s.host("git show agent/try:README; git ls-tree agent/try new | cut -c -6"),
            "hello\nrun\n100755\n"
        );
        assert!(kept_runs(s).is_empty());
        s.runner("undo").run().succeeds();
        assert_eq!(subjects(s, "--all"), "first mine");

        hold_back(s, "echo 1 > build.log");
        s.runner("apply w --branch again").run().succeeds().says("build.log");
        assert_eq!(
            (s.host("git ls-tree again build.log"), kept_runs(s)),
            (String::new(), vec!["w".to_owned()])
        );
    });
}

#[test]
fn a_branch_does_not_take_back_what_the_host_committed_later() {
    each_caller(|s| {
        s.host("mkdir sub; seq 20 > sub/text");
        s.repository(".");
        for (flags, file, resumes) in
            [("--cwd sub", "text", false), ("--cwd sub", "text", true), ("", "sub/text", true)]
        {
            let run = |script: &str| _ = s.sh(&format!("--cow --name w {flags}"), script).run().succeeds();
            run(&format!("sed -i s/^18/run/ {file}"));
            s.host("sed -i s/^2$/host/ sub/text; git commit -qam host");
            if resumes {
                run("true");
            }
            s.runner("apply w --branch b").run().succeeds();
            assert_eq!(s.host("git merge -q --no-edit b > /dev/null; grep [a-z] sub/text"), "host\nrun\n");
            s.host("git reset -q --hard $(git rev-list --max-parents=0 @); git branch -D b");
        }
    });
}

#[test]
fn a_resumed_run_stays_on_its_commit_if_its_index_would_take_the_hosts_back() {
    each_caller(|s| {
        s.repository(".");
        hold_back(s, "echo 1 > one; git add one");
        s.host(&commit("mine"));
        hold_back(s, "git commit -qm one");
        s.runner("apply w").run().succeeds().warns_about("the run's is now main-w");
        assert_eq!(
            s.host("rm one; git merge -q --no-edit main-w; git ls-files | xargs"),
            "README mine one\n"
        );

        hold_back(s, "echo 2 > two");
        s.host(&commit("later"));
        hold_back(s, "git add two; git commit -qm two");
        s.runner("apply w").run().succeeds();
        assert_eq!(s.host("git log -2 --format=%s; git status -s"), "two\nlater\n");
    });
}

#[test]
fn a_branch_does_not_move_to_commits_that_take_the_hosts_back() {
    each_caller(|s| {
        s.host("seq 20 > text");
        s.repository(".");
        let edit = "sed -i s/^18/run/ text";
        for (early, late, is_stale) in [
            ("echo 1 > one; git add one", "true", true),
            (edit, "git add text", true),
            ("true", &format!("{edit}; git add text"), false),
        ] {
            let script = format!("{early}; echo ready; read _; {late}; git commit -qm run");
            let mut run = s.sh("--cow --name w", &script).start();
            s.host("sed -i s/^2$/host/ text; git commit -qam host");
            run.send("");
            run.finish().succeeds();
            let outcome = s.runner("apply w").run();
            let has_warned =
                outcome.succeeds().stderr.contains("take back what you committed meanwhile in text");
            assert_eq!(has_warned, is_stale, "{early}: {}", outcome.stderr);
            let tip = if is_stale { "host" } else { "run" };
            assert_eq!(
                s.host("git log -1 --format=%s; git show @:text | sed -n 2p"),
                format!("{tip}\nhost\n")
            );
            s.host("$RUNNER undo; $RUNNER discard w; git reset -q --hard @~");
        }
    });
}

#[test]
fn a_branch_that_the_host_is_rebasing_stays() {
    each_caller(|s| {
        s.repository(".");
        hold_back(s, &commit("one"));
        s.host("GIT_SEQUENCE_EDITOR='echo break >' git rebase -qi @");
        s.runner("apply w").run().succeeds().warns_about("the run's is now main-w");
        s.host("git rebase --abort");
        assert_eq!(subjects(s, "--all"), "first one");

        s.host("rm one; GIT_SEQUENCE_EDITOR='echo break >' git rebase -qi @");
        hold_back(s, &format!("{}; git rebase --continue", commit("two")));
        s.runner("apply w").run().succeeds();
        assert_eq!(s.host("git status -sb; git log --format=%s"), "## main\ntwo\nfirst\n");
    });
}
