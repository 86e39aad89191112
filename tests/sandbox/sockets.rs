//! A host socket or device is reachable only by name, and agents sign without showing their keys.

use std::os::unix::fs::chown;
use std::os::unix::net::UnixListener;

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::support::*;

/// Listens at `path`, and returns a command line that connects there.
pub fn serve(s: &Scratch, path: &str) -> (UnixListener, String) {
    let path = s.path(path);
    let listener = UnixListener::bind(&path).unwrap();
    chown(&path, Some(s.uid), Some(s.gid)).unwrap();
    let code = format!("from socket import *; socket(AF_UNIX).connect('{path}'); print('connected'.upper())");
    (listener, format!("{PYTHON} -c \"{code}\""))
}

#[test]
fn socket_opens_one_socket_and_nothing_beside_it() {
    each_caller(|s| {
        s.mkdir("~/run");
        let (_database, connect) = serve(s, "~/run/database");
        let (_daemon, connect_other) = serve(s, "~/run/daemon");
        s.profile("db", "paths.sockets = ['~/run/database']");
        s.host("ln -s run/database ~/link");
        s.sh("", &connect).run().fails_with(ENOENT);
        for flags in ["--socket ~/run/database", "-p ci -p db", "--socket ~/link"] {
            s.sh(flags, &connect).run().prints("CONNECTED");
            s.sh(flags, &connect_other).run().fails_with(ENOENT);
        }
        s.sh("--socket ~/run/database", "rm ~/run/database").run().fails_with("database");
        assert!(s.exists("~/run/database"));
    });
}

#[test]
fn socket_and_device_refuse_any_other_kind_of_file() {
    each_caller(|s| {
        s.write("~/dir/plain", "");
        for flag in ["--socket", "--device"] {
            for name in ["dir", "dir/plain", "absent"] {
                s.launch(&format!("{flag} ~/{name}")).is_refused(&[name]);
            }
        }
    });
}

#[test]
fn a_subagent_gets_a_socket_only_if_its_parent_has_that_one() {
    each_caller(|s| {
        s.mkdir("~/run");
        let (_server, connect) = serve(s, "~/run/daemon");
        let asking = format!("sandbox-run -p ci --socket ~/run/daemon -- {connect}");
        s.sh("--socket ~/run/daemon", &asking).run().prints("CONNECTED");
        s.sh("--socket ~/run/daemon", &format!("sandbox-run -p ci -- {connect}")).run().fails_with(ENOENT);
        if s.landlock_abi() >= 9 {
            s.sh("--grant-ro ~/run", &asking).run().never_shows("CONNECTED").says("daemon");
        }
    });
}

#[test]
fn no_built_in_profile_shows_a_container_daemon_or_the_session_bus() {
    each_caller_on_own_host(|s| {
        let sockets = format!("/run/docker.sock /run/user/{}/bus", s.uid);
        let setup = format!(
            "mkdir -p /run/user/{}
             for path in {sockets}; do {PYTHON} -c \"from socket import *; socket(AF_UNIX).bind('$path')\"; done
             export XDG_RUNTIME_DIR=/run/user/{0}",
            s.uid
        );
        let list = |flags| on_host(s, &setup, &format!("$RUNNER {flags} -- ls {sockets}")).run();
        for flags in ["-p dev", "-p ci", "-p fleet -p ssh-agent -p gpg-agent"] {
            assert_eq!(list(flags).fails_with(ENOENT).stdout, "");
        }
        list("--socket /run/docker.sock --socket $XDG_RUNTIME_DIR/bus").succeeds();
    });
}

#[test]
fn device_opens_one_device_for_a_run_and_the_subagents_that_ask() {
    each_caller_on_own_host(|s| {
        let setup = "mknod -m 666 /mnt/zeros c 1 5; mknod -m 666 /mnt/other c 1 5";
        let run = |flags: &str, name| {
            let script =
                format!("$RUNNER {flags} -- sh -c 'echo > /mnt/{name} && head -c 3 /mnt/{name} | wc -c'");
            on_host(s, setup, &script).run()
        };
        let device = "--device /mnt/zeros";
        run(device, "zeros").prints("3");
        run(&format!("{device} -- sandbox-run -p ci {device}"), "zeros").prints("3");
        run(&format!("{device} --grant-ro /mnt"), "other").fails_with(EACCES);
        run("--grant /mnt", "zeros").fails_with(EACCES);
        assert_eq!(run(&format!("--grant /mnt -- sandbox-run {device}"), "zeros").says("zeros").stdout, "");
    });
}

/// Set-up that gives the caller the name that OpenSSH insists on.
fn account(s: &Scratch) -> String {
    format!("echo ada:x:{}:{}::$HOME:/bin/sh >> /etc/passwd", s.uid, s.gid)
}

const SIGN: &str = "git commit -qS --allow-empty -m signed";

#[test]
fn a_commit_is_signed_through_ssh_agent_with_no_key_in_view() {
    each_caller_on_own_host(|s| {
        s.repository(".");
        s.write("~/.ssh/known_hosts", "known\n");
        let keygen = r#"ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key
            echo ada@example.org $(cat ~/.ssh/key.pub) > ~/signers
            git config --global gpg.format ssh
            git config --global gpg.ssh.allowedSignersFile ~/signers
            git config --global user.signingKey "key::$(cat ~/.ssh/key.pub)""#;
        on_host(s, &account(s), keygen).run().succeeds();
        let run = |script: &str| {
            let agent = "rm -f ~/agent; eval $(ssh-agent -sa ~/agent) > /dev/null; ssh-add -q ~/.ssh/key";
            on_host(s, &account(s), &format!("{agent}; {script}")).run()
        };
        run(&format!("$RUNNER -- {SIGN}")).fails_with("failed to write commit");
        run(&format!("$RUNNER -p dev -p ssh-agent -- {SIGN}; git log -1 --format='%s %G?'"))
            .prints("signed G");
        run("$RUNNER -p dev -p ssh-agent -- ls -A ~/.ssh").prints("known_hosts");
    });
}

/// Runs `script` beside a gpg-agent that holds Ada's key, once for each place where its sockets may be.
fn with_gpg_agent(s: &Scratch, script: &str, judge: impl Fn(Outcome)) {
    let runtime_dir = format!("/run/user/{}", s.uid);
    let logind = format!("install -dm 700 -o {} {runtime_dir}; export XDG_RUNTIME_DIR={runtime_dir}", s.uid);
    let agent = "test -d ~/.gnupg ||
        gpg --batch --passphrase '' --quick-generate-key 'Ada <ada@example.org>' future-default 2> /dev/null
        gpg -k > /dev/null 2>&1; gpgconf --launch gpg-agent";
    for setup in ["", &logind] {
        judge(on_host(s, setup, &format!("{agent}\n{script}")).run());
    }
}

#[test]
fn a_commit_is_signed_through_gpg_agent() {
    each_caller_on_own_host(|s| {
        s.repository(".");
        with_gpg_agent(s, &format!("$RUNNER -- {SIGN}"), |run| _ = run.fails_with("failed to sign"));
        let script = format!("$RUNNER -p dev -p gpg-agent -- {SIGN}; git log -1 --format='%s %G?'");
        with_gpg_agent(s, &script, |run| _ = run.prints("signed G").is_quiet());
    });
}

#[test]
fn gpg_agent_gives_away_no_private_key() {
    each_caller_on_own_host(|s| {
        let look = "sh -c 'gpg -k; gpg --batch -a --export-secret-keys; ls ~/.gnupg/private-keys-v1.d'";
        with_gpg_agent(s, look, |run| _ = run.shows("PRIVATE KEY").shows(".key"));
        with_gpg_agent(s, &format!("$RUNNER -p fleet -p gpg-agent -- {look}"), |run| {
            run.shows("ada@example.org").never_shows("PRIVATE KEY").never_shows(".key");
        });
    });
}

#[test]
fn fleet_with_gpg_agent_decrypts_from_a_password_store() {
    each_caller_on_own_host(|s| {
        let store = "export GOPASS_STORE_DIR=~/vault
            test -d ~/vault || (export PASSWORD_STORE_DIR=~/vault
                pass init ada@example.org; echo hunter2 | pass insert -e deploy) > /dev/null";
        let run = |rest| format!("{store}\n$RUNNER {rest}");
        with_gpg_agent(s, &run("-p fleet -p gpg-agent -- pass deploy"), |run| _ = run.prints("hunter2"));
        with_gpg_agent(s, &run("-p fleet -- pass deploy"), |run| _ = run.fails_with("decryption failed"));
        with_gpg_agent(s, &run("-p dev -p gpg-agent -- pass deploy"), |run| _ = run.fails_with("Error: "));
        with_gpg_agent(s, &run("-p fleet -- rm ~/vault/deploy.gpg"), |run| _ = run.fails_with(EROFS));
    });
}
