//! When a command fails, one line names the likely denial and its flag.

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::support::*;

const HINT: &str = "may have failed because";

#[test]
fn the_flag_that_is_named_makes_the_command_succeed() {
    each_caller(|s| {
        for file in ["~/data/file", "~/docs/file", "~/.toolrc", "secret", "locked"] {
            s.write(file, "text");
        }
        s.write("~/tools/tool", "#!/bin/sh\n");
        s.host("chmod +x ~/tools/tool");
        let policy = "-p ci --hide secret --protect locked --grant-ro ~/docs";
        for (script, what, flag) in [
            ("cat ~/data/file", "outside the sandbox", "--grant-ro"),
            ("true && grep --file=$HOME/.toolrc locked", "outside the sandbox", "--home-ro .toolrc"),
            ("echo; cat secret", "is hidden", "--unhide"),
            ("echo more >> locked", "is protected", "--unprotect"),
            ("cp locked ~/docs/new", "is read-only", "--grant "),
            ("cd . && ~/tools/tool", "outside the sandbox", "--grant-ro"),
            ("unshare -Um true", "cannot make namespaces", "--allow-inner-sandbox"),
        ] {
            let failed = s.sh(policy, script).run();
            assert!(!failed.says(what).says(flag).status.success());
            assert_eq!(failed.stderr.matches("sandbox-run: ").count(), 1, "{}", failed.stderr);
            let named = failed.stderr.rsplit("allow it with: ").next().unwrap();
            s.profile(
                "same",
                "extends = ['ci']\npaths = { hide = ['secret'], protect = ['locked'], read = ['~/docs'] }",
            );
            s.sh(&format!("-p same {named}"), script).run().succeeds().never_shows(HINT);
        }
    });
}

#[test]
fn a_failure_that_no_denial_explains_gets_no_hint() {
    each_caller(|s| {
        s.write("~/data/file", "text");
        for script in
            ["false", "cat missing", "cat ~/missing", "ls ~ / /tmp /etc/passwd; echo > /dev/null; exit 3"]
        {
            let failed = s.sh("-p ci", script).run();
            assert!(!failed.never_shows("sandbox-run: ").status.success());
        }
        s.sh("-p ci", "cat ~/data/file || true").run().succeeds().never_shows(HINT);
        s.sh("-p ci -q", "cat ~/data/file").run().fails_with(ENOENT).never_shows(HINT);
    });
}

#[test]
fn a_command_that_found_no_network_is_told_so() {
    each_caller_on_own_host(|s| {
        s.write("dial", "use Socket; socket S, AF_INET, SOCK_STREAM, 0; connect S, pack_sockaddr_in 80, inet_aton $ARGV[0] or die");
        let run = |command: &str| on_host(s, "", &format!("$RUNNER -p ci -- {command}")).run();
        run("perl dial 192.0.2.1").fails_with("it has no network (profile ci)").says("--net proxy");
        run("perl dial 192.0.2.1 https://ada:token@api.test/path")
            .says("--allow-host api.test\n")
            .never_shows("token");
        run("perl dial 127.0.0.1 http://localhost:80").fails_with("Died").never_shows(HINT);
    });
}
