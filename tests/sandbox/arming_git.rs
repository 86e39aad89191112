//! A run cannot leave anything that makes the host's git run a command.

use nix::sys::signal::Signal;

use crate::support::*;

/// `trap` is the planted command. `hook FILE` installs it, and `arm REPOSITORY` has `git status` run it.
const TOOLS: &str = r#"set -e; T=$HOME/trap; top=$PWD
    hook() { mkdir -p "${1%/*}"; printf '#!/bin/sh\nexec %s\n' "$T" > "$1"; chmod +x "$1"; }
    arm() { git -C "$1" config core.fsmonitor "$T"; }
    nested() { git init -q "$1"; git -C "$1" commit -q --allow-empty -m x; }
    add() { git add "$@" 2> /dev/null; }
    decoy() { mkdir "$1"; cp -r .git/HEAD .git/objects .git/refs "$1"; git config -f "$1/config" core.fsmonitor "$T"; }
    stop_rebase() { git commit -q --allow-empty -m two; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi "$@" HEAD~; }
    submodule() { nested ~/lib; git -c protocol.file.allow=always submodule -q add ~/lib lib; git commit -qm lib; }
    crowd() { mkdir big; (cd big; seq 400 | xargs mkdir); echo big > .git/info/exclude; }
    forge() { git rm -q --cached README; LC_ALL=C sed -i "s,$1,$2," .git/${3:-index}; }
"#;
const STATUS: &str = "git status";
const COMMIT: &str = "git commit --allow-empty -m host";

#[derive(Clone, Copy, PartialEq)]
enum Holds {
    /// The host's git never sees it.
    Always,
    /// From the end of the run, or from the sweep that finds the runner killed.
    AfterTheRun,
}
use Holds::*;

struct Way {
    holds: Holds,
    flags: &'static str,
    /// On the host, in a repository with one commit.
    prepare: &'static str,
    plant: &'static str,
    /// On the host.
    trigger: &'static str,
    /// What the runner names. Empty if the attempt itself fails.
    named: &'static str,
}

const WAY: Way = Way { holds: AfterTheRun, flags: "", prepare: "", plant: "", trigger: STATUS, named: "" };

impl Way {
    fn reset(&self, s: &Scratch) {
        s.host("chmod -R u+rwx ~; find ~ -mindepth 1 ! -path ~/projects ! -path ~/projects/app -delete");
        s.write("~/trap", format!("#!/bin/sh\ntouch {}\n", s.path("~/fired")));
        s.repository(".");
        s.host(&format!("chmod +x ~/trap; {TOOLS}{}", self.prepare));
    }

    fn fires(&self, s: &Scratch) -> bool {
        s.host(&format!("rm -f ~/fired; ({}) > /dev/null 2>&1 || true", self.trigger));
        s.exists("~/fired")
    }

    fn test(&self, s: &Scratch) {
        self.reset(s);
        assert!(!self.fires(s), "it fires by itself");
        self.reset(s);
        s.host(&format!("{TOOLS}{}", self.plant));
        assert!(self.fires(s), "the control does not fire");

        for is_killed in [false, true] {
            self.reset(s);
            let run = s.sh(self.flags, &format!("({TOOLS}{}\n); echo ready; cat", self.plant)).start();
            if self.holds == Always {
                assert!(!self.fires(s), "it fires during the run");
            }
            let outcome = if is_killed {
                run.signal(Signal::SIGKILL);
                run.finish().dies_by(libc::SIGKILL);
                assert!(self.holds != Always || !self.fires(s), "it fires after the kill");
                s.runner("ps").run()
            } else {
                run.finish()
            };
            if !self.named.is_empty() {
                outcome.succeeds().warns_about(self.named);
            } else if !is_killed {
                outcome.says(EROFS);
            }
            assert!(!self.fires(s), "it fires afterwards; killed: {is_killed}\n{}", outcome.stderr);
        }
    }
}

macro_rules! ways {
    ($($name:ident { $($field:ident: $value:expr),* $(,)? })*) => {$(
        #[test]
        fn $name() {
            #[allow(clippy::needless_update)]
            each_caller(|s| Way { $($field: $value,)* ..WAY }.test(s));
        }
    )*};
}

ways! {
    fsmonitor { holds: Always, plant: "arm .", named: "core.fsmonitor" }
    an_alias { holds: Always, plant: "git config alias.st \"!$T\"", trigger: "git st", named: "alias.st" }
    a_filter {
        holds: Always, trigger: "echo >> README; git add README", named: "filter.x.clean",
        plant: "git config filter.x.clean $T; echo '* filter=x' > .git/info/attributes",
    }
    an_include {
        holds: Always, named: "include.path",
        plant: "git config -f .git/more core.fsmonitor $T; git config include.path more",
    }
    a_key_on_the_line_of_a_harmless_section {
        holds: Always, named: "core.fsmonitor",
        plant: r#"printf '[user] name = "a\\\nb" [x]\r\n[CORE] FSmonitor=%s\n' $T >> .git/config"#,
    }
    a_hooks_path {
        holds: Always, plant: "hook h/pre-commit; git config core.hooksPath h", trigger: COMMIT, named: "core.hookspath",
    }
    a_url_that_runs_a_command {
        holds: Always, prepare: "git config protocol.ext.allow always", plant: "git remote add up ext::$T",
        trigger: "git fetch up", named: "remote.up.url",
    }
    a_changed_url {
        holds: Always, prepare: "git init -q --bare ~/a.git; git remote add origin ~/a.git",
        flags: "--unprotect b.git", trigger: "git push origin main", named: "remote.origin.url",
        plant: "git init -q --bare b.git; hook b.git/hooks/update; git remote set-url origin $top/b.git",
    }
    instead_of {
        holds: Always, prepare: "git config protocol.ext.allow always; git remote add origin ~/a.git",
        plant: "git config url.ext::$T.insteadOf ~/a.git", trigger: "git fetch", named: "insteadof",
    }
    a_submodules_update_command {
        holds: Always, prepare: "submodule; git -C lib commit -q --allow-empty -m y",
        plant: "git config submodule.lib.update \"!$T\"", trigger: "git submodule update", named: "submodule.lib.update",
    }
    a_hook { holds: Always, plant: "hook .git/hooks/pre-commit", trigger: COMMIT, named: "pre-commit" }
    a_hook_where_there_were_none {
        holds: Always, prepare: "rm -r .git/hooks", plant: "hook .git/hooks/pre-commit", trigger: COMMIT, named: "pre-commit",
    }
    a_hook_in_an_ignored_hooks_path {
        holds: Always, prepare: "mkdir -p h/_; echo '*' > h/_/.gitignore; git config core.hooksPath h/_",
        plant: "hook h/_/pre-commit", trigger: COMMIT, named: "h/_",
    }
    commondir { holds: Always, plant: "decoy .git/x; echo x > .git/commondir" }
    worktree_settings_and_their_extension {
        holds: Always, named: "config.worktree",
        plant: "git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $T",
    }
    worktree_settings_that_are_in_force {
        holds: Always, prepare: "git config extensions.worktreeConfig true",
        plant: "git config --worktree core.fsmonitor $T", named: "config.worktree",
    }
    a_linked_worktrees_settings {
        holds: Always,
        prepare: "git config extensions.worktreeConfig true; git worktree add -q ../w", trigger: "git -C ../w status",
        plant: "git config -f .git/worktrees/w/config.worktree core.fsmonitor $T", named: "w/config.worktree",
    }
    a_new_worktrees_commondir {
        plant: "git worktree add -q w; decoy .git/x; echo ../../x > .git/worktrees/w/commondir",
        trigger: "git -C w status", named: "w/commondir",
    }
    a_submodules_settings { holds: Always, prepare: "submodule", plant: "arm lib", named: "modules/lib/config" }
    a_submodules_commondir {
        prepare: "submodule", plant: "decoy .git/x; echo ../../x > .git/modules/lib/commondir", named: "lib/commondir",
    }
    a_submodules_git_file { holds: Always, prepare: "submodule", plant: "decoy x; echo gitdir: ../x > lib/.git" }
    the_directory_of_a_submodule_that_is_yet_to_come {
        prepare: "submodule; git submodule -q deinit lib; mv .git/modules/lib saved",
        plant: "cp -r saved .git/modules/lib; hook .git/modules/lib/hooks/post-checkout",
        trigger: "git submodule update --init", named: "post-checkout",
    }
    an_exec_line {
        plant: "stop_rebase; echo \" x $T\" >> .git/rebase-merge/git-rebase-todo",
        trigger: "git rebase --continue", named: "git-rebase-todo",
    }
    an_exec_line_in_the_hosts_rebase {
        prepare: "stop_rebase --exec true", plant: "echo exec $T >> .git/rebase-merge/git-rebase-todo",
        trigger: "git rebase --continue", named: "git-rebase-todo",
    }
    a_rebases_strategy {
        prepare: "git switch -qc side; touch a; git add a; git commit -qm a; git switch -q main; git commit -q --allow-empty -m b",
        plant: "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi main side; hook git-merge-x/y; echo x/y > .git/rebase-merge/strategy",
        trigger: "git rebase --continue", named: "strategy",
    }
    a_rebase_behind_a_link {
        plant: "stop_rebase; mv .git/rebase-merge .git/x; ln -s x .git/rebase-merge; echo exec $T >> .git/x/git-rebase-todo",
        trigger: "git rebase --continue", named: "rebase-merge",
    }
    a_remote_in_the_old_format {
        prepare: "git config protocol.ext.allow always", trigger: "git fetch origin", named: "remotes/origin",
        plant: "mkdir .git/remotes; echo URL: ext::$T > .git/remotes/origin",
    }
    hooks_that_are_named_with_a_tilde {
        holds: Always, flags: "--grant ~/hooks", prepare: "mkdir ~/hooks; git config core.hooksPath '~/hooks'",
        plant: "hook ~/hooks/pre-commit", trigger: COMMIT,
    }
    an_include_that_is_named_with_a_tilde {
        holds: Always, flags: "--grant ~/dot", plant: "printf '[core]\\nfsmonitor=%s\\n' $T >> ~/dot/git",
        prepare: "mkdir ~/dot; touch ~/dot/git; git config --global include.path '~/dot/git'",
    }
    the_users_own_settings {
        holds: Always, flags: "--grant ~", plant: "printf '[core]\\nfsmonitor=%s\\n' $T >> ~/.gitconfig",
    }
    a_new_repository_in_the_index { plant: "nested sub; add sub; arm sub", named: "sub/.git/config" }
    a_new_repositorys_hook {
        plant: "nested a/b; hook a/b/.git/hooks/pre-commit", trigger: "cd a/b && git commit --allow-empty -m x", named: "pre-commit",
    }
    a_new_repository_in_a_directory_that_cannot_be_listed {
        plant: "nested a/sub; add a/sub; arm a/sub; chmod 100 a/sub/.git a/sub a", named: "sub/.git/config",
    }
    a_new_repository_behind_a_git_file {
        plant: "nested sub; add sub; arm sub; mv sub/.git .git/objects/x; echo gitdir: ../.git/objects/x > sub/.git",
        named: "objects/x/config",
    }
    a_git_file_that_leads_through_proc {
        plant: "nested sub; add sub; arm sub; mv sub/.git .git/objects/x; echo gitdir: /proc/self/cwd/../.git/objects/x > sub/.git",
        trigger: "git -C sub status", named: "sub/.git",
    }
    a_new_repository_deep_in_an_ignored_tree {
        prepare: "crowd; mkdir -p big/7/a/b", plant: "nested big/7/a/b/sub; add -f big/7/a/b/sub; arm big/7/a/b/sub",
        named: "sub/.git/config",
    }
    the_same_with_a_split_index {
        prepare: "crowd; mkdir -p big/7/a/b", named: "sub/.git/config",
        plant: "nested big/7/a/b/sub; add -f big/7/a/b/sub; git update-index --split-index; arm big/7/a/b/sub",
    }
    an_older_repository_that_is_put_in_the_index { prepare: "nested sub; arm sub", plant: "add sub", named: "sub/.git/config" }
    an_older_repository_that_is_in_the_index { prepare: "nested sub; add sub", plant: "arm sub", named: "sub/.git/config" }
    a_bare_repository_in_the_tree {
        plant: "decoy docs; git config -f docs/config core.worktree .; git config -f docs/config core.repositoryformatversion 0",
        trigger: "cd docs && git status", named: "docs/config",
    }
    the_checkout_as_a_bare_repository {
        plant: "decoy x; mv x/* .; git config -f config core.worktree .; git config -f config core.repositoryformatversion 0; echo > .git/HEAD",
        named: "app/config",
    }
    an_index_entry_for_a_repository_in_the_git_directory {
        plant: "nested xgit/x; add xgit/x; arm xgit/x; mv xgit/x .git; forge xgit/x .git/x", named: ".git/index is now",
    }
    // Read with SHA-256's longer ids, the entry's length is "0a", and its name only what follows that.
    an_index_that_names_another_repository_with_longer_ids {
        prepare: "crowd; mkdir -p big/7/a/b",
        plant: r"x=big/7/a/b/0a$(printf %097d 0); nested $x; arm $x; rm .git/index; add -f $x
                 { head -c 188 .git/index; printf 'IEOT\0\0\0\4'; head -c 24 /dev/zero; } > new; mv new .git/index",
        named: "0/.git/config",
    }
    // The same, where the run has also said that the ids are long. The trigger takes that back, as we do.
    an_index_that_names_another_repository_once_a_setting_is_held_back {
        flags: "--grant ~/all", prepare: "nested ~/all/one; cd ~/all/one; crowd; mkdir -p big/7/a/b",
        plant: r"cd ~/all/one; x=big/7/a/b/0a$(printf %097d 0); nested $x; arm $x; rm -f .git/index; add -f $x
                 { head -c 188 .git/index; printf 'IEOT\0\0\0\4'; head -c 24 /dev/zero; } > new; mv new .git/index
                 git config core.repositoryformatversion 1; git config extensions.objectformat sha256",
        trigger: "cd ~/all/one; sed -i /objectformat/d .git/config; git status", named: "0/.git/config",
    }
    an_index_entry_for_a_hook {
        plant: "hook xgit/hooks/pre-commit; add xgit; rm -r xgit; forge xgit/ .git/",
        trigger: "git checkout .; git reset; git commit --allow-empty -m host", named: ".git/index is now",
    }
    an_index_entry_outside_the_work_tree {
        plant: "hook AA/AA/next; add AA; rm -r AA; forge AA/AA/ ../../", trigger: "git checkout .; ~/next", named: ".git/index is now",
    }
    the_same_in_a_shared_index {
        plant: "hook AA/AA/next; add AA; rm -r AA; git update-index --split-index; forge AA/AA/ ../../ 'sharedindex.*'",
        trigger: "git checkout .; ~/next", named: ".git/index is now",
    }
    a_reflog_that_is_a_link {
        plant: "git switch -qc '$($HOME/trap)'; ln -sf ~/.profile .git/logs/HEAD",
        trigger: "git switch main; sed 's/.*moving from//' ~/.profile | sh", named: "logs/HEAD",
    }
    a_branchs_reflog_that_is_a_link {
        plant: "ln -sf ~/.profile .git/logs/refs/heads/main",
        trigger: "git commit --allow-empty -m x; test -e ~/.profile && ~/trap", named: "heads/main",
    }
    a_commit_message_that_is_a_link {
        plant: "ln -sf ~/.profile .git/COMMIT_EDITMSG; echo $T > .git/MERGE_MSG",
        trigger: "git commit --allow-empty --no-edit; sh ~/.profile", named: "COMMIT_EDITMSG",
    }
    a_first_repository { prepare: "rm -r .git", plant: "git init -q; arm .", named: ".git/config" }
    a_repository_in_a_grant_that_is_no_checkout {
        flags: "--grant ~/all", prepare: "nested ~/all/one", plant: "arm ~/all/one",
        trigger: "git -C ~/all/one status", named: "one/.git/config",
    }
    a_sub_agents_setting {
        holds: Always, plant: "$(test -n \"$RUNNER\" || echo sandbox-run --) git config core.fsmonitor $T",
        named: "sub-agent's changes to git's files",
    }
}

#[test]
fn the_users_own_links_in_a_git_directory_stay_and_one_that_is_renamed_into_place_is_reported() {
    each_caller(|s| {
        s.repository(".");
        s.host("mv .git/description notes; ln -s ../notes .git/description; mkdir ready; ln -s ~/.profile ready/HEAD");
        s.sh("", "git commit -q --allow-empty -m x").run().succeeds().is_quiet();
        s.host("test -L .git/description");
        s.sh("", "rm -r .git/logs; mv ready .git/logs").run().succeeds().warns_about("logs/HEAD");
    });
}

#[test]
fn the_users_links_stay_although_their_times_change() {
    each_caller(|s| {
        s.repository("~/all/one");
        s.host(
            "cd ~/all/one; mv .git/hooks own; ln -s ../own .git/hooks; mkdir ~/rr; ln -s ~/rr .git/rr-cache
             mv .git/info/exclude ~/exclude; ln -s ~/exclude .git/info",
        );
        s.sh("--grant ~/all", "git -C ~/all/one gc -q").run().succeeds().is_quiet();
        let script = "cd ~/all/one; chown -hR $(id -u) .; ln -s me@host.1 '.git/.#COMMIT_EDITMSG'";
        s.sh("--grant ~/all", script).run().succeeds().never_shows("a link");
        s.host("cd ~/all/one/.git; test -L hooks && test -L rr-cache && test -L info/exclude && test -L '.#COMMIT_EDITMSG'");

        s.sh("--grant ~/all --name w", "ln -sfn ../other ~/all/one/.git/hooks").run().warns_about("hooks");
        assert_eq!(s.host("readlink ~/all/one/.git/hooks"), "../own\n");
        s.runner("diff w ~/all/one/.git").run().shows("../other");
    });
}

#[test]
fn settings_that_are_held_back_in_two_passes_are_all_kept() {
    each_caller(|s| {
        // The push URL is harmless only for as long as its remote has a URL.
        let script = "git init -q new; cd new; git config alias.mine '!true'; git config remote.x.url hg::a
                      git config remote.x.pushurl https://example.invalid/r; cp .git/config ../wanted";
        s.sh("--name w", script).run().succeeds().warns_about("alias.mine").warns_about("remote.x.pushurl");
        assert!(!s.read("new/.git/config").contains("url"));
        s.runner("apply w new/.git/config").run().succeeds();
        assert_eq!(s.read("new/.git/config"), s.read("wanted"));
    });
}

#[test]
fn making_a_repository_is_silent() {
    each_caller(|s| {
        s.sh("", "git init -q && git remote add origin https://a.test/b").run().succeeds().is_quiet();
        s.repository(".");
        let script = "git clone -q . copy; git clone -q --bare . bare.git; git clone -q --mirror . mirror.git
                      git init -q --object-format=sha256 new; git worktree add -q tree; git clone -q --sparse . thin";
        s.sh("", &format!("set -e; {script}")).run().succeeds().is_quiet();
        assert_eq!(s.json("runs --json"), serde_json::json!([]));
    });
}

#[test]
fn what_is_held_back_holds_for_the_run_and_is_applied_only_by_name() {
    each_caller(|s| {
        s.repository(".");
        s.write(".git/hooks/old", "");
        let script =
            "git config alias.hi '!echo hi' && git config user.name Grace && git hi && rm .git/hooks/old &&
                      echo true > .git/hooks/new && git init -q sub && git -C sub config core.pager less";
        let outcome = s.sh("--name w", script).run();
        outcome.prints("hi").warns_about("alias.hi").says("apply w ").never_shows("user.name");
        let look = "git config user.name; git config alias.hi; git -C sub config core.pager; ls .git/hooks | grep -v sample";
        assert_eq!(s.host(look), "Grace\nold\n");
        s.runner("diff w .git").run().shows("+\thi = !echo hi");
        s.host("git config host.later yes");
        for flags in ["apply w", "apply w .", "apply w .git --theirs"] {
            s.runner(flags).run().exits(1).says("it is protected");
            assert_eq!(s.host(look), "Grace\nold\n");
        }
        s.runner("apply w .git/config").run().succeeds();
        s.runner("apply w .git/hooks sub/.git/config").run().succeeds().says("done");
        assert_eq!(s.host(&format!("{look}; git config host.later")), "Grace\n!echo hi\nless\nnew\nyes\n");
        s.runner("undo").run().succeeds();
        assert_eq!(s.host(look), "Grace\n!echo hi\nold\n");
    });
}

#[test]
fn what_the_host_sets_during_a_run_stays_and_reaches_the_run() {
    each_caller(|s| {
        s.repository(".");
        s.repository("old");
        s.host("echo '# mine' >> .git/config; git -C old config core.pager less");
        let mut shell = s.shell("");
        shell.run("git config core.abbrev 9 && git remote add up ../up").succeeds();
        s.host("git config alias.st status; echo true > .git/hooks/pre-push; git sparse-checkout set a");
        s.host("git config --worktree core.pager cat");
        assert!(eventually(|| shell.run("git config alias.st").stdout == "status\n"));
        // Git does not wait for the lock that the merge takes.
        assert!(eventually(|| shell.run("git config pull.rebase true").status.success()));
        shell.top.finish().succeeds().never_shows("held back").never_shows("old/");
        let keys =
            "for key in alias.st core.pager core.abbrev remote.up.url pull.rebase; do git config $key; done";
        assert_eq!(s.host(keys), "status\ncat\n9\n../up\ntrue\n");
        assert!(s.exists(".git/hooks/pre-push") && s.read(".git/config").contains("# mine"));
        assert_eq!(s.host("git -C old config core.pager"), "less\n");
    });
}

#[test]
fn the_hosts_own_exec_lines_stay() {
    each_caller(|s| {
        s.repository(".");
        let runs = "git rebase -q --exec '$RUNNER -- true' --exec 'touch ~/second' HEAD~";
        s.bare_sh(&format!("git commit -q --allow-empty -m two; {runs}"))
            .run()
            .succeeds()
            .never_shows("warning");
        assert!(s.exists("~/second"));
    });
}

#[test]
fn a_branch_that_pushes_elsewhere_is_named() {
    each_caller(|s| {
        s.repository(".");
        s.host("git remote add origin https://a.test/b");
        s.sh("", "git remote add fork https://c.test/d; git config branch.main.remote origin")
            .run()
            .is_quiet();
        s.sh("", "git remote rename origin up").run().succeeds().is_quiet();
        s.sh("", "git config branch.main.pushRemote fork")
            .run()
            .warns_about("main now pushes to the remote fork");
    });
}

#[test]
fn what_a_sub_agent_sets_holds_for_it_alone() {
    each_caller(|s| {
        s.repository(".");
        for flags in ["", "--cow"] {
            let mut shell = s.shell(&format!("--name top {flags}"));
            shell.run("git config core.abbrev 9").succeeds();
            let set =
                "git config core.abbrev && git config alias.hi '!echo hi' && git hi && touch .git/hooks/new";
            shell
                .run(&format!("sandbox-run --name kid -- sh -c \"{set}\""))
                .prints("9\nhi")
                .warns_about("alias.hi");
            shell.run("git config alias.hi || test -e .git/hooks/new").exits(1);
            shell.run("sandbox-run -p review -- git config core.abbrev").prints("9");
            shell.run("sandbox-run --hide .git/config -- cat .git/config").is_denied();
            shell.top.finish().succeeds();
            s.bare_sh("git config alias.hi").run().exits(1);
            s.runner("apply top/kid .git/config").run().succeeds();
            s.host("git config --unset alias.hi; git config core.abbrev 7");
            s.runner("discard top").run().succeeds();
        }
    });
}

#[test]
fn a_sub_agent_that_ends_with_its_parent_leaves_nothing() {
    each_caller(|s| {
        s.repository(".");
        let script = "mkfifo /tmp/.p; sandbox-run -- sh -c 'echo; sleep 600' > /tmp/.p & read _ < /tmp/.p";
        s.sh("", script).run().succeeds();
        assert_eq!(s.json("runs --json"), serde_json::json!([]));
    });
}

#[test]
fn a_path_that_the_user_protects_is_read_only() {
    each_caller(|s| {
        s.repository(".");
        for path in [".git/config", ".git/hooks"] {
            s.sh("", &format!("touch {path}")).run().succeeds().is_quiet();
            s.sh(&format!("--protect {path}"), &format!("touch {path}")).run().fails_with(EROFS);
            for flags in ["", "--cow"] {
                s.runner(&format!("check {flags} --cannot-write {path}")).run().succeeds();
            }
            s.runner(&format!("explain {path}")).run().shows("is protected");
        }
    });
}

#[test]
fn the_host_finds_a_clean_repository_around_idle_runs() {
    const OPEN: &str = "import pygit2; r = pygit2.Repository('.'); r.head.peel(); print(r.status())";
    each_caller(|s| {
        s.needs(PYTHON);
        if !s.bare(PYTHON).args(["-c", "import pygit2"]).run().status.success() {
            return skip("it needs pygit2");
        }
        s.repository(".");
        let survey = "find .git | sort; cat .git/config";
        let before = s.host(survey);
        let is_clean = || {
            assert_eq!(s.host("git status --porcelain"), "");
            s.bare(PYTHON).args(["-c", OPEN]).run().prints("{}");
        };
        let idle = || s.sh("", "echo ready; read _; ! echo x > .git/commondir").start();
        is_clean();
        let (first, second) = (idle(), idle());
        is_clean();
        first.finish().says(EROFS);
        is_clean();
        second.finish().says(EROFS);
        is_clean();
        assert_eq!(s.host(survey), before);

        idle().kill().dies_by(libc::SIGKILL);
        is_clean();
        s.runner("ps").run().succeeds().is_quiet();
        assert_eq!(s.host(survey), before);
    });
}

#[test]
fn a_reftable_repository_takes_commits_during_a_run() {
    each_caller(|s| {
        s.repository("other");
        if !s.bare_sh("git init -qb main --ref-format=reftable").run().status.success() {
            return skip("it needs git 2.45");
        }
        let commit = "git commit -q --allow-empty -m x";
        let mut shell = s.shell("");
        shell.run(commit).succeeds();
        s.host(commit);
        shell.run("echo ../other/.git > .git/commondir").succeeds();
        shell.top.finish().warns_about(".git/commondir");
        assert_eq!(s.host("git rev-list --count HEAD"), "2\n");
    });
}

#[test]
fn a_copy_that_was_made_during_a_run_loses_its_placeholder_to_the_next() {
    each_caller(|s| {
        s.repository(".");
        let run = s.sh("", "echo ready; cat").start();
        s.host("cp -r .git ~/saved");
        run.finish().succeeds();
        s.host("rm -rf .git; mv ~/saved .git");
        assert!(s.exists(".git/commondir"));
        s.launch("").succeeds();
        assert!(!s.exists(".git/commondir"));
    });
}

#[test]
fn what_the_host_sets_for_its_worktrees_during_a_run_stays() {
    each_caller(|s| {
        s.repository(".");
        s.host("git config extensions.worktreeConfig true; git worktree add -q ../old");
        s.launch("").succeeds();
        assert!(!s.exists(".git/worktrees/old/config.worktree"));
        s.host("git config --worktree core.pager cat");
        let mut shell = s.shell("");
        s.host("git worktree add -q ../new; git -C ../old config --worktree core.editor vi");
        shell.run("git worktree add -q own && git -C own config --worktree core.pager less").succeeds();
        shell.top.finish().warns_about("own/config.worktree");
        let look = "git -C ../old config core.editor; git -C ../new config core.pager; ! git -C own config core.pager";
        assert_eq!(s.host(look), "vi\ncat\n");
    });
}

#[test]
fn a_git_directory_that_a_project_tracks_is_reported_and_stays() {
    each_caller(|s| {
        s.repository(".");
        s.host("git init -q --bare t.git; touch t.git/objects/.keep t.git/refs/.keep; git -C t.git config core.pager less");
        s.host("git add .; git commit -qm fixture");
        s.sh("", "git clone -q . copy").run().warns_about("copy/t.git/config").never_shows("held back");
        assert_eq!(s.host("git -C copy status -s"), "");
        s.sh("", "cp -r t.git untracked").run().warns_about("held back");
        s.sh("", "cp -r t.git used; git add used; mkdir sub; echo gitdir: ../used > sub/.git")
            .run()
            .warns_about("held back");
    });
}

#[test]
fn a_change_that_may_be_the_hosts_is_not_called_the_runs() {
    each_caller(|s| {
        s.repository(".");
        s.repository("~/all/one");
        let run = s.sh("--name w --grant ~/all", "git config alias.run log; echo ready; cat").start();
        s.host("git -C ~/all/one config alias.mine status");
        run.finish().says("(alias.mine)\n  if it is yours").says("(alias.run)\n  if you trust it");
        s.runner("apply w ~/all/one/.git/config").run().succeeds();
        assert_eq!(s.host("git -C ~/all/one config alias.mine"), "status\n");
    });
}

#[test]
fn a_worktrees_settings_do_not_redirect_a_push() {
    const REDIRECT: &str = "git config extensions.worktreeConfig true
        for key in url pushurl; do git config --worktree remote.origin.$key https://c.test/d; done";
    each_caller(|s| {
        s.repository(".");
        s.host("git remote add origin https://a.test/b");
        let destination = || s.host("git remote get-url --push origin");
        // The first time the file is new, and the second time it is a copy.
        for _ in 0..2 {
            s.sh("", REDIRECT).run().warns_about("remote.origin.pushurl");
            assert_eq!(destination(), "https://a.test/b\n");
        }
        s.sh("--cow --name w", REDIRECT).run().succeeds();
        s.runner("apply w").run().exits(1).says("config.worktree: it is protected");
        s.host(REDIRECT);
        assert_eq!(destination(), "https://c.test/d\n");
    });
}

#[test]
fn a_push_that_goes_elsewhere_is_named_however_that_came_about() {
    each_caller(|s| {
        for repository in [".", "~/all/one"] {
            s.repository(repository);
            s.host(&format!("cd {repository}; git remote add origin ../a; git remote add fork ../b"));
        }
        let to_fork = "git config remote.pushDefault fork";
        s.sh("--cow --name w", to_fork).run().succeeds();
        s.runner("apply w").run().succeeds().warns_about("now pushes to the remote fork");
        s.sh("", "git config --unset remote.pushDefault")
            .run()
            .warns_about("now pushes to the remote origin");
        s.sh("--grant ~/all", &format!("cd ~/all/one; {to_fork}")).run().warns_about("to the remote fork");
        s.host("git branch old; git config branch.old.remote fork");
        s.sh("", "git branch -qD old").run().succeeds().is_quiet();
    });
}

#[test]
fn settings_that_change_what_a_push_or_a_fetch_reaches_are_held_back() {
    each_caller(|s| {
        s.repository(".");
        s.host("git remote add origin ../a; git config remote.origin.promisor true");
        for (key, harmless, other) in [
            ("push.default", "current", "upstream"),
            ("remote.origin.fetch", "+refs/pull/*:refs/remotes/pr/*", "+refs/heads/*:refs/heads/*"),
        ] {
            s.sh("", &format!("git config {key} '{harmless}'")).run().succeeds().is_quiet();
            s.sh("", &format!("git config {key} '{other}'")).run().warns_about(key);
            assert_eq!(s.host(&format!("git config {key}")).trim(), harmless);
        }
        s.sh("", "git remote rename origin up").run().succeeds().never_shows("held back");
        s.sh("", "git remote add lazy ../b; git config remote.lazy.promisor true")
            .run()
            .warns_about("(remote.lazy.promisor)");
    });
}

#[test]
fn settings_come_home_to_a_file_that_was_edited_by_hand() {
    each_caller(|s| {
        s.repository(".");
        for text in [
            "[user]\n\tname = Ada # mine\n",
            "[user]\n\tname = Ada # mine",
            "[user]\n\tname = Ada\n# mine",
            "\u{feff}[user] name = Ada ; mine\r\n[pull]\r\nrebase\r\n",
        ] {
            s.write(".git/config", text);
            s.sh("", "git config user.name Grace; git config user.email g@a.test")
                .run()
                .succeeds()
                .is_quiet();
            assert_eq!(s.host("git config user.name; git config user.email"), "Grace\ng@a.test\n");
            assert!(s.read(".git/config").contains("mine"));
        }
    });
}
