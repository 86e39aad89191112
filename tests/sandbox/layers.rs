//! Landlock and the mount view each confine the command without the other.
//!
//! A directory descriptor opened on the host leads past the view, so only Landlock judges it.
//! Landlock has no say in `stat` or `chmod` and cannot subtract, so only the view judges those.

use crate::support::*;

/// Runs a Python statement in which `home` is a descriptor for the host's own home directory.
fn past_the_view(s: &Scratch, flags: &str, statement: &str) -> Outcome {
    let runner = format!("$RUNNER {flags} --keep-fd 3 --accept-gap directory-fd");
    s.bare_sh(&format!(r#"{runner} -- {PYTHON} -c "$0" 3< ~"#))
        .arg(format!("from os import *; home = 3; {statement}"))
        .run()
}

#[test]
fn landlock_alone_denies_reading_outside_the_grants() {
    each_caller(|s| {
        s.write("~/data/file", "secret");
        past_the_view(s, "", "print(stat('data/file', dir_fd=home).st_size)").prints("6");
        for read in ["open('data/file', O_RDONLY, dir_fd=home)", "open('data', O_DIRECTORY, dir_fd=home)"] {
            past_the_view(s, "", read).fails_with(EACCES);
            past_the_view(s, "--grant-ro ~/data", read).succeeds();
        }
    });
}

#[test]
fn landlock_alone_denies_changing_a_read_grant() {
    each_caller(|s| {
        s.write("~/data/file", "");
        for change in [
            "open('data/file', O_WRONLY, dir_fd=home)",
            "open('data/new', O_CREAT, dir_fd=home)",
            "mkdir('data/dir', dir_fd=home)",
            "symlink('file', 'data/link', dir_fd=home)",
            "rename('data/new', 'data/dir/new', src_dir_fd=home, dst_dir_fd=home)",
            "unlink('data/file', dir_fd=home)",
        ] {
            past_the_view(s, "--grant-ro ~/data", change).fails_with(EACCES);
            past_the_view(s, "--grant ~/data", change).succeeds();
        }
    });
}

#[test]
fn the_view_alone_denies_stat_and_chmod_outside_the_grants() {
    each_caller(|s| {
        s.write("~/data/file", "");
        for script in ["stat ~/data/file", "chmod 600 ~/data/file"] {
            s.sh("", script).run().fails_with(ENOENT);
            s.sh("--grant ~/data", script).run().succeeds();
        }
        s.sh("--grant-ro ~/data", "chmod 600 ~/data/file").run().fails_with(EROFS);
    });
}

#[test]
fn the_view_alone_denies_writing_a_protected_file() {
    each_caller(|s| {
        s.write("rules", "");
        past_the_view(s, "--protect rules", "open('projects/app/rules', O_WRONLY, dir_fd=home)").succeeds();
        past_the_view(s, "--protect rules", "open('rules', O_WRONLY)").fails_with(EROFS);
    });
}

#[test]
fn a_directory_descriptor_is_refused_unless_its_gap_is_accepted() {
    each_caller(|s| {
        for rest in ["--keep-fd 3 -- echo started 3< ~", "-- echo started < ~"] {
            s.bare_sh(&format!("$RUNNER {rest}")).run().is_refused(&["--accept-gap directory-fd"]);
            s.bare_sh(&format!("$RUNNER --accept-gap directory-fd {rest}")).run().prints("started");
        }
    });
}
