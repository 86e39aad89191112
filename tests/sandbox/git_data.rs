//! Repositories whose data lies outside `.git`, and commits with no identity of the user's.

use crate::support::*;

const COMMIT: &str = "echo more >> README && git commit -qam second && git log --format=%s";

/// The project borrows its objects from `~/upstream`, which borrows from `~/origin`.
fn borrow(s: &Scratch) {
    s.repository("~/origin");
    s.write("~/origin/untracked", "private");
    s.write("~/.ssh/id_ed25519", "private");
    s.host("git clone -q --shared ~/origin ~/upstream && git clone -q --shared ~/upstream .");
}

#[test]
fn borrowed_objects_are_readable_and_nothing_beside_them() {
    each_caller(|s| {
        borrow(s);
        s.sh("", COMMIT).run().prints("second\nfirst").is_quiet();
        s.sh("-p ci", "sandbox-run -- git fsck --no-progress").run().succeeds().is_quiet();
        s.sh("", "touch ~/origin/.git/objects/new").run().fails_with(EROFS);
        for file in ["~/origin/untracked", "~/origin/.git/config", "~/.ssh/id_ed25519"] {
            s.sh("", &format!("cat {file}")).run().fails_with(ENOENT);
        }
    });
}

#[test]
fn a_run_cannot_choose_whose_objects_the_next_one_reads() {
    each_caller(|s| {
        s.repository(".");
        s.repository("~/private");
        let objects = s.path("~/private/.git/objects");
        let (plant, look) =
            (format!("echo {objects} > .git/objects/info/alternates"), format!("ls {objects}"));

        let mut live = s.shell("--name planter");
        live.run(&plant).succeeds();
        s.sh("", &look).run().fails_with(ENOENT).says("a run that is still live").says("--grant-ro");
        live.top.finish().warns_about("alternates");
        s.sh("", &look).run().fails_with(ENOENT);

        s.runner("apply planter .git/objects/info/alternates").run().succeeds();
        s.sh("", &look).run().succeeds();
    });
}

#[test]
fn objects_that_a_run_could_read_stay_borrowed_but_are_not_granted_again() {
    each_caller(|s| {
        s.repository("~/private");
        s.sh("--grant ~/private", "git clone -q --shared ~/private copy").run().warns_about("alternates");
        assert_eq!(s.host("git -C copy log --format=%s"), "first\n");
        s.sh("--cwd copy", "git log").run().fails_with("a run has named it").says("--grant-ro");
        s.sh("--cwd copy --grant-ro ~/private", "git log --format=%s").run().prints("first").is_quiet();
    });
}

#[test]
fn a_live_run_cannot_swap_in_what_an_earlier_one_prepared() {
    each_caller(|s| {
        s.repository(".");
        s.repository("~/private");
        let objects = s.path("~/private/.git/objects");
        s.sh("", &format!("mkdir -p .git/o/info && echo {objects} > .git/o/info/alternates"))
            .run()
            .succeeds();
        let mut live = s.shell("");
        live.run("mv .git/objects .git/old && mv .git/o .git/objects").succeeds();
        s.sh("", &format!("ls {objects}")).run().fails_with(ENOENT).says("still live");
    });
}

#[test]
fn a_run_in_a_subdirectory_cannot_pose_as_the_checkout_around_it() {
    each_caller(|s| {
        s.write("sub/src/file", "text");
        s.repository(".");
        let pose = "mkdir sub && mv src sub && echo 'gitdir: ../.git' > .git";
        s.sh("--cwd sub", pose).run().warns_about("sub/.git");
        s.write("sub/.git", "gitdir: ../.git");
        s.sh("--cwd sub", "cat ../.git/HEAD").run().fails_with(ENOENT);
        s.sh("", "cat .git/HEAD").run().succeeds();
    });
}

#[test]
fn a_run_cannot_name_a_store_for_lfs_in_an_older_repository() {
    each_caller(|s| {
        s.repository(".");
        s.repository("nested");
        s.mkdir("~/store/objects");
        s.sh("", "git -C nested config lfs.storage ~/store").run().warns_about("lfs.storage");
        s.sh("--cwd nested", "ls ~/store").run().fails_with(ENOENT);
        s.host("git -C nested config lfs.storage ~/store");
        s.sh("--cwd nested", "ls ~/store").run().prints("objects");
    });
}

#[test]
fn a_name_that_is_no_object_directory_earns_nothing() {
    each_caller(|s| {
        s.repository(".");
        s.repository("~/private");
        s.write("~/.ssh/id_ed25519", "the key");
        s.write("~/data/objects/file", "the key");
        s.host("ln -s ~/private/.git/objects link");
        for named in
            ["$HOME/.ssh", "$HOME", "$HOME/data/objects", "$PWD/link", "../../../../private/.git/objects"]
        {
            s.host(&format!("echo {named} > .git/objects/info/alternates"));
            let script = "cat ~/.ssh/* ~/data/objects/*; ls ~/private/.git/objects";
            s.sh("", script).run().fails_with(ENOENT).never_shows("the key").never_shows("pack");
        }
    });
}

#[test]
fn a_git_directory_that_is_kept_apart_is_granted_to_its_own_checkout_alone() {
    each_caller(|s| {
        s.repository(".");
        s.host("git init -q --separate-git-dir ~/app.git");
        s.sh("", COMMIT).run().prints("second\nfirst").is_quiet();
        s.sh("", "git config alias.up '!true'").run().succeeds().warns_about("alias.up");
        s.host("rm .git && ln -s ~/app.git .git");
        s.sh("", "git log -1 --format=%s").run().prints("second");

        s.host("mkdir ~/other && cp -a README .git ~/other");
        s.sh("--cwd ~/other", "git log").run().fails_with("not a git repository").says("--grant");
    });
}

#[test]
fn lfs_files_are_committed_and_pushed_wherever_their_store_is() {
    each_caller(|s| {
        s.needs("git-lfs");
        s.repository(".");
        s.host("git init -q --bare ~/remote.git && git remote add origin file://$HOME/remote.git");
        let push = |name: &str| {
            let script = format!(
                "git lfs install --local && git lfs track '*.bin' && echo {name} > {name}.bin && git add . && \
                 git commit -qm big && git push -q origin main"
            );
            s.sh("--grant ~/remote.git", &script).run()
        };
        let count = |store: &str| s.host(&format!("find {store}/objects -type f | wc -l"));
        push("a").succeeds();
        assert_eq!(count("~/remote.git/lfs"), "1\n");

        s.host("mv .git/lfs ~/store && git config lfs.storage ~/store");
        push("b").succeeds();
        assert_eq!([count("~/store"), count("~/remote.git/lfs")], ["2\n", "2\n"]);

        // A store of all the user's repositories is more than this one's data.
        s.host("git config --unset lfs.storage && git config --global lfs.storage ~/store");
        s.sh("", "ls ~/store").run().fails_with(ENOENT).says("Git LFS").says("--grant");
    });
}

#[test]
fn ci_commits_under_a_name_of_its_own_unless_it_is_given_one() {
    each_caller(|s| {
        s.repository(".");
        let author = |flags: &str, options: &str| {
            let script =
                format!("git {options} commit -q --allow-empty -m next && git log -1 --format='%an %ae %cn'");
            s.sh(flags, &script).run()
        };
        for flags in ["-p ci", "-p ci --isolation landlock"] {
            author(flags, "").prints("sandbox-run sandbox-run@localhost sandbox-run").is_quiet();
        }
        s.sh("", "sandbox-run -p ci -- git var GIT_AUTHOR_IDENT")
            .run()
            .succeeds()
            .shows("sandbox-run@localhost");
        author("-p ci", "-c user.name=Bot").prints("Bot sandbox-run@localhost Bot");
        author("-p ci -e GIT_AUTHOR_NAME=Bot -e GIT_AUTHOR_EMAIL=b@example.org", "")
            .prints("Bot b@example.org Bot");
        author("-p ci -p git", "").prints("Ada ada@example.org Ada");
        s.host("git config user.name Local");
        author("-p ci", "").prints("Local sandbox-run@localhost Local");
    });
}
