//! The working directory: the override, else the configured one, else the launch directory.

use crate::support::*;

#[test]
fn the_override_beats_the_profile_which_beats_the_launch_directory() {
    each_caller(|s| {
        s.mkdir("~/configured");
        s.mkdir("~/override");
        s.profile("placed", "working_dir = '~/configured'");
        for (flags, dir) in
            [("", "."), ("-p placed", "~/configured"), ("-p placed --cwd ~/override", "~/override")]
        {
            s.sh(flags, "pwd -P").run().prints(&s.path(dir));
            s.runner(&format!("{flags} -- printenv PWD")).env("PWD", "/stale").run().prints(&s.path(dir));
        }
    });
}

#[test]
fn an_override_is_granted_in_place_of_the_launch_directory() {
    each_caller(|s| {
        s.write("file", "");
        s.mkdir("../other");
        s.sh("--cwd ../other", "touch made").run().succeeds();
        assert!(s.exists("../other/made"));
        s.sh("--cwd ../other", "cat ../app/file").run().fails_with(ENOENT);
    });
}

#[test]
fn profile_paths_are_relative_to_the_working_directory() {
    each_caller(|s| {
        s.write("token", "outer");
        s.write("sub/token", "inner");
        s.profile("shy", "paths.hide = ['token']");
        s.sh("-p shy --cwd sub --grant .", "cat token").run().fails_with(EACCES);
        s.sh("-p shy --cwd sub --grant .", "cat ../token").run().prints("outer");
    });
}

#[test]
fn flag_paths_are_relative_to_the_launch_directory() {
    each_caller(|s| {
        s.write("data/file", "outer");
        s.write("sub/data/file", "inner");
        s.sh("--cwd sub --grant-ro data", "cat ../data/file").run().prints("outer");
    });
}

#[test]
fn a_relative_command_is_found_from_the_working_directory() {
    each_caller(|s| {
        s.host(r"mkdir sub && printf '#!/bin/sh\necho found' > sub/tool && chmod +x sub/tool");
        s.runner("--cwd sub -- ./tool").run().prints("found");
    });
}

#[test]
fn a_checkout_entered_through_a_link_starts_in_the_real_path() {
    each_caller(|s| {
        s.host("ln -s projects/app ~/link");
        s.bare_sh("cd ~/link && $RUNNER -- printenv PWD").run().prints(&s.path("."));
        s.runner("--cwd ~/link -- printenv PWD").run().prints(&s.path("."));
    });
}

#[test]
fn the_working_directory_can_be_read_only() {
    each_caller(|s| {
        s.write("file", "content");
        s.sh("-p review", "cat file").run().prints("content");
        s.sh("-p review", "touch file").run().fails_with(EROFS);
        s.sh("-p ci", "touch file").run().succeeds();
    });
}

#[test]
fn a_working_directory_that_is_missing_or_a_file_is_refused() {
    each_caller(|s| {
        s.write("plain-file", "");
        s.profile("lost", "working_dir = 'absent'");
        s.launch("--cwd absent").is_refused(&["absent"]);
        s.launch("-p lost").is_refused(&["absent"]);
        s.launch("--cwd plain-file").is_refused(&["plain-file"]);
    });
}

#[test]
fn a_deleted_launch_directory_is_refused_with_the_remedy() {
    each_caller(|s| {
        s.bare_sh("mkdir gone && cd gone && rmdir ../gone && $RUNNER -- echo started")
            .run()
            .is_refused(&["--cwd"]);
    });
}

#[test]
fn a_sweeping_working_directory_is_refused_with_the_remedy() {
    each_caller(|s| {
        s.mkdir("~/.ssh");
        s.host("ln -s ~ link");
        for dir in ["/", "/etc", "/usr", "/tmp", "~", "~/..", "~/.ssh", "link"] {
            s.launch(&format!("--cwd {dir}")).is_refused(&["--grant"]);
        }
        s.sh("", "echo started").current_dir(s.path("~")).run().is_refused(&["--grant"]);
    });
}

#[test]
fn a_sweeping_working_directory_is_accepted_when_a_grant_names_it() {
    each_caller(|s| {
        s.sh("--cwd ~ --grant ~", "touch made").run().succeeds();
        assert!(s.exists("~/made"));
    });
}

#[test]
fn a_sweeping_grant_from_a_variable_is_refused() {
    each_caller(|s| {
        s.mkdir("~/data");
        s.profile("data", "paths.read = ['${DATA}']");
        s.sh("-p data", "ls ~/data").env("DATA", s.path("~/data")).run().succeeds();
        s.sh("-p data", "echo started").env("DATA", s.path("~")).run().is_refused(&["--grant"]);
    });
}

#[test]
fn an_override_must_lie_within_the_roots() {
    each_caller(|s| {
        s.mkdir("~/trees/one");
        s.mkdir("~/trees-other");
        s.host("ln -s ~/trees-other ~/trees/link");
        s.profile("rooted", "working_dir_roots = ['~/trees']");
        s.launch("-p rooted --cwd ~/trees/one").prints("started");
        for dir in ["~/trees-other", "~/trees/../trees-other", "~/trees/link"] {
            s.launch(&format!("-p rooted --cwd {dir}")).is_refused(&["working_dir_roots"]);
        }
    });
}
