//! Only listed variables reach the command.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

#[test]
fn an_unlisted_variable_is_dropped() {
    each_caller(|s| {
        for name in ["API_TOKEN", "AWS_SECRET_ACCESS_KEY", "SSH_AUTH_SOCK", "GITHUB_TOKEN"] {
            s.runner("-- env").env(name, "secret").run().succeeds().never_shows("secret");
            let listed = format!("-e {name} -- printenv {name}");
            s.runner(&listed).env(name, "secret").run().prints("secret");
        }
    });
}

#[test]
fn an_unlisted_variable_is_in_no_process_that_the_command_can_see() {
    each_caller(|s| {
        let dump = "cat /proc/[0-9]*/environ; true";
        s.sh("", dump).env("API_TOKEN", "secret").run().succeeds().never_shows("secret");
        s.sh("-e API_TOKEN", dump).env("API_TOKEN", "secret").run().shows("secret");
    });
}

#[test]
fn a_glob_passes_the_names_that_match() {
    each_caller(|s| {
        s.sh("-e APP_*", "echo $APP_A $APP_B ${MY_APP_C-dropped}")
            .envs([("APP_A", "a"), ("APP_B", "b"), ("MY_APP_C", "c")])
            .run()
            .prints("a b dropped");
    });
}

#[test]
fn a_value_in_a_flag_beats_the_inherited_one() {
    each_caller(|s| {
        s.sh("-e MODE=a=b -e MODE -e EMPTY=", "echo $MODE [${EMPTY-unset}]")
            .env("MODE", "inherited")
            .run()
            .prints("a=b []");
    });
}

#[test]
fn a_listed_variable_that_is_unset_stays_unset() {
    each_caller(|s| {
        s.sh("-e ABSENT", "echo ${ABSENT-unset}").run().prints("unset");
    });
}

#[test]
fn values_are_bytes() {
    each_caller(|s| {
        s.sh("-e RAW", r#"printf %s "$RAW" | od -An -tx1"#)
            .env("RAW", OsStr::from_bytes(b"\xff\n="))
            .run()
            .prints(" ff 0a 3d");
    });
}

#[test]
fn a_profile_inherits_and_sets_variables() {
    each_caller(|s| {
        s.profile("vars", "[env]\ninherit = ['KEPT']\nset = { FIXED = 'fixed' }");
        s.sh("-p vars", "echo $KEPT $FIXED").env("KEPT", "kept").run().prints("kept fixed");
    });
}

#[test]
fn an_empty_allowlist_means_none() {
    each_caller(|s| {
        s.profile("none", "extends = ['dev']\nreset = ['env.inherit']\nenv.inherit = []");
        let vars = [("TERM", "inherited"), ("OTHER", "inherited")];
        s.runner("-p dev -- /usr/bin/env").envs(vars).run().shows("TERM=inherited");
        s.runner("-p none -- /usr/bin/env").envs(vars).run().succeeds().never_shows("inherited");
    });
}

#[test]
fn tmpdir_is_the_private_scratch_directory() {
    each_caller(|s| {
        s.sh("", "dirname $(mktemp)").env("TMPDIR", s.path("~")).run().prints("/var/tmp").is_quiet();
    });
}

#[test]
fn fleet_passes_the_password_stores_that_dev_does_not() {
    each_caller(|s| {
        s.write("~/store/entry", "secret");
        for name in ["GOPASS_STORE_DIR", "PASSWORD_STORE_DIR"] {
            let read = format!("cat ${name}/entry");
            s.sh("-p dev", &read).env(name, s.path("~/store")).run().fails_with(ENOENT);
            s.sh("-p fleet", &read).env(name, s.path("~/store")).run().prints("secret");
        }
    });
}
