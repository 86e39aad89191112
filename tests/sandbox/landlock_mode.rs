//! `--isolation landlock` confines without namespaces, and refuses what it cannot enforce.

use std::net::TcpListener;

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::network::connect;
use crate::sockets::serve;
use crate::support::*;

const MODE: &str = "--isolation landlock";

fn run(s: &Scratch, flags: &str, script: &str) -> Outcome {
    s.sh(&format!("{MODE} {flags}"), script).run()
}

#[test]
fn it_makes_no_namespace_and_keeps_the_filter_and_the_status() {
    each_caller(|s| {
        let namespaces = "readlink /proc/self/ns/user /proc/self/ns/mnt";
        s.profile("weak", "isolation = 'landlock'");
        s.sh("-p weak", namespaces).run().prints(&s.host(namespaces));
        run(s, "", "cat /proc/self/status").shows("NoNewPrivs:\t1").shows("CapEff:\t0000000000000000");
        s.host("unshare --user true");
        run(s, "", "unshare --user true").fails_with(EPERM);
        run(s, "", "exit 7").exits(7).is_quiet();
        run(s, "--timeout 100ms", "sleep 600").exits(124);
    });
}

#[test]
fn files_are_reachable_only_as_granted() {
    each_caller(|s| {
        s.write("../other/file", "secret");
        run(s, "", "mkdir dir && touch new && mv new dir").succeeds();
        run(s, "-p review", "touch new").fails_with(EACCES);
        run(s, "", "cat ../other/file").fails_with(EACCES);
        run(s, "--grant-ro ../other", "cat ../other/file").prints("secret");
        for change in ["tee ../other/file", "touch ../other/new", "rm ../other/file"] {
            run(s, "--grant-ro ../other", change).fails_with(EACCES);
            run(s, "--grant ../other", change).succeeds();
        }
    });
}

#[test]
fn home_is_private_and_holds_the_granted_paths() {
    each_caller(|s| {
        s.write("~/.notes", "secret");
        s.write("~/.tool/state", "old\n");
        s.write("~/.tool.json", "old\n");
        run(s, "", "cat ~/.notes").fails_with(ENOENT);
        run(s, "", &format!("cat {}", s.path("~/.notes"))).fails_with(EACCES);
        run(s, "--home-ro .notes", "cat ~/.notes").prints("secret");
        run(s, "--home-ro .notes", "tee ~/.notes").fails_with(EACCES);
        let save = "cd; echo new > .tool/state; echo new > .tmp; mv .tmp .tool.json; echo new > .notes";
        run(s, "--home-rw .tool --home-rw .tool.json", save).succeeds();
        assert_eq!(
            ["~/.tool/state", "~/.tool.json", "~/.notes"].map(|f| s.read(f)),
            ["new\n", "new\n", "secret"]
        );
    });
}

#[test]
fn key_stores_are_not_opened_by_a_grant_of_all_of_home() {
    each_caller(|s| {
        s.write("~/.ssh/key", "secret");
        let read = format!("cat {}", s.path("~/.ssh/key"));
        run(s, "--home-ro .ssh", &read).prints("secret");
        for flags in ["--grant ~", "--grant-ro ~"] {
            run(s, flags, &read).is_refused(&["cannot enforce hiding"]).never_shows("secret");
        }
    });
}

#[test]
fn tmpdir_is_private_and_the_shared_directories_are_denied() {
    each_caller(|s| {
        let file = run(s, "", "mktemp").succeeds().stdout.clone();
        assert!(!s.exists(file.trim()));
        for dir in ["/tmp", "/var/tmp", "/dev/shm"] {
            s.host(&format!("ls {dir}"));
            run(s, "", &format!("ls {dir}")).fails_with(EACCES);
        }
    });
}

#[test]
fn the_environment_is_filtered_and_no_other_process_gives_it_away() {
    each_caller(|s| {
        let neighbour = s.bare_sh("echo ready; read _").env("TOKEN", "hunter2").start();
        let look = format!("env; cat /proc/$PPID/environ /proc/{}/environ", neighbour.pid());
        s.bare_sh(&format!("cat /proc/{}/environ", neighbour.pid())).run().shows("hunter2");
        s.sh(MODE, &look).env("TOKEN", "hunter2").run().shows("PATH=").never_shows("hunter2");
    });
}

#[test]
fn a_host_process_cannot_be_signalled_or_that_is_a_stated_gap() {
    each_caller(|s| {
        let neighbour = s.bare_sh("echo ready; read _").start();
        let signal = format!("kill -0 {}", neighbour.pid());
        s.host(&signal);
        if s.landlock_abi() >= 6 {
            run(s, "", &signal).fails_with(EPERM);
        } else {
            entry(&s.json(&format!("explain --json {MODE}"))["gaps"], "name", "host-signals");
        }
    });
}

#[test]
fn no_network_denies_internet_sockets_altogether() {
    each_caller(|s| {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        for code in [
            &connect("AF_INET", &format!("pack_sockaddr_in({port}, INADDR_LOOPBACK)")),
            "socket(S, AF_INET, SOCK_DGRAM, 0) or die $!",
            "socket(S, AF_INET6, SOCK_STREAM, 0) or die $!",
        ] {
            s.perl(&format!("{MODE} --net host"), code).run().succeeds();
            s.perl(&format!("{MODE} --net none"), code).run().is_denied();
        }
    });
}

#[test]
fn a_host_socket_is_out_of_reach_and_socket_pairs_work() {
    each_caller(|s| {
        let (_server, connect) = serve(s, "~/daemon");
        s.host(&connect);
        run(s, "", &connect).is_denied();
        let pair = |kind: &str| {
            let code = format!(
                "socketpair(A, B, AF_UNIX, {kind}, 0) or die $!; send(A, q(hi), 0); recv(B, $_, 2, 0); print"
            );
            s.perl(&format!("{MODE} --net none"), &code).run()
        };
        pair("SOCK_STREAM").prints("hi");
        pair("SOCK_SEQPACKET").prints("hi");
        let granted = run(s, "--socket ~/daemon", &connect);
        if s.landlock_abi() >= 9 {
            pair("SOCK_DGRAM").prints("hi");
            granted.prints("CONNECTED");
        } else {
            pair("SOCK_DGRAM").is_denied();
            granted.is_refused(&["--socket"]);
        }
    });
}

#[test]
fn git_works_and_a_change_to_a_guarded_file_is_reported() {
    each_caller(|s| {
        s.repository(".");
        s.host("git config --global github.token hunter2");
        run(s, "", "git commit -q --allow-empty -m second && git log -1 --format=%an")
            .prints("Ada")
            .is_quiet();
        let look = format!("git config -l; cat {}", s.path("~/.gitconfig"));
        run(s, "", &look).shows("user.name=Ada").never_shows("hunter2");
        run(s, "--home-ro .gitconfig", &look).shows("hunter2");
        run(s, "", "touch .git/hooks/pre-commit").succeeds().warns_about(".git/hooks");
        run(s, "", "git config core.abbrev 12").succeeds().warns_about(".git/config");
    });
}

#[test]
fn caches_stay_warm_and_apart_from_the_hosts() {
    each_caller(|s| {
        s.write("~/.cargo/credentials.toml", "secret");
        s.write("~/.cargo/bin/tool", "tool");
        run(s, "", "echo warm > ~/.cargo/index").succeeds();
        run(s, "", "cat ~/.cargo/index ~/.cargo/bin/tool").prints("warm\ntool");
        run(s, "", "cat ~/.cargo/credentials.toml").fails_with(ENOENT);
        assert!(!s.exists("~/.cargo/index"));
    });
}

#[test]
fn root_cannot_read_the_systems_secrets() {
    each_caller_on_own_host(|s| {
        let setup = "echo public > /etc/motd; umask 077; mkdir -m 755 /etc/app
            echo secret > /etc/shadow; echo secret > /etc/app/token";
        on_host(s, setup, &format!("$RUNNER {MODE} -- cat /etc/motd")).run().prints("public");
        for file in ["/etc/shadow", "/etc/app/token"] {
            if s.uid == 0 {
                on_host(s, setup, &format!("cat {file}")).run().prints("secret");
            }
            on_host(s, setup, &format!("$RUNNER {MODE} -- cat {file}")).run().fails_with(EACCES);
        }
    });
}

#[test]
fn what_it_cannot_enforce_is_refused_by_name() {
    each_caller(|s| {
        s.mkdir("inner");
        for (flags, name) in [
            ("--hide inner", "inner"),
            ("--protect inner", "inner"),
            ("--grant-ro inner", "inner"),
            ("--max-concurrent 2", "--max-concurrent"),
            ("--allow-userns", "--allow-userns"),
            ("--allow-inner-sandbox", "--allow-inner-sandbox"),
        ] {
            s.launch(flags).prints("started");
            s.launch(&format!("{MODE} {flags}")).is_refused(&[name, "landlock"]);
        }
    });
}

#[test]
fn a_live_grant_is_refused() {
    each_caller(|s| {
        s.mkdir("~/late");
        let _run = s.sh(&format!("{MODE} --name weak"), "echo ready; read _").start();
        s.runner("grant weak ~/late").run().is_refused(&["landlock"]);
    });
}

#[test]
fn explain_lists_its_gaps() {
    each_caller(|s| {
        let (weak, full) = (s.json(&format!("explain --json {MODE}")), s.json("explain --json"));
        for gap in ["base-guards", "surviving-processes"] {
            assert_eq!(entry(&weak["gaps"], "name", gap)["accepted"], true);
            assert!(!full["gaps"].to_string().contains(gap));
        }
    });
}

#[test]
fn a_nested_run_narrows_and_cannot_widen() {
    each_caller(|s| {
        s.needs("perl");
        s.write("../other/file", "secret");
        run(s, "", "sandbox-run -- touch made").succeeds();
        run(s, "", "sandbox-run -p review -- touch denied").fails_with(EACCES);
        let read = "sandbox-run --grant-ro ../other -- cat ../other/file";
        run(s, "--grant-ro ../other", read).prints("secret");
        assert!(!run(s, "", read).says("other").never_shows("secret").status.success());
        let socket =
            format!("sandbox-run --net MODE -- {PERL} 'socket(S, AF_INET, SOCK_STREAM, 0) or die $!'");
        run(s, "", &socket.replace("MODE", "host")).succeeds();
        run(s, "", &socket.replace("MODE", "none")).is_denied();
        assert!(!run(s, "--net none", &socket.replace("MODE", "host")).status.success());
    });
}

#[test]
fn a_daemon_ends_with_the_command() {
    each_caller(|s| {
        let script = "setsid sleep 600 < /dev/null > /dev/null 2>&1 & echo ready; read _; true";
        let running = s.sh(MODE, script).start();
        let tree = running.descendants();
        running.finish().succeeds();
        assert!(tree.len() >= 2 && eventually(|| !tree.iter().copied().any(is_alive)));
    });
}
