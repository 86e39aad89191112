//! Hosts that are laid out, or locked down, unlike the one that runs the tests.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::geteuid;

use crate::support::*;

const OWN_SYSTEM: &str = "for dir in /run /mnt; do mount -nt tmpfs -o mode=755 own $dir; done
    cp -a /etc/passwd /etc/group /etc/nsswitch.conf /etc/alternatives /etc/ld.so.cache /mnt
    mount -n --move /mnt /etc; mount -nt tmpfs -o mode=755 own /mnt";

/// As `each_caller`, for a test that needs root to set its host up.
pub fn each_caller_on_own_host(test: impl Fn(&Scratch)) {
    if geteuid().is_root() { each_caller(test) } else { skip("it needs root") }
}

/// A throwaway host, with its own `/etc`, `/run`, `/mnt`, processes and network.
/// Root runs `setup` there, and then the caller runs `script`, unconfined.
pub fn on_host(s: &Scratch, setup: &str, script: &str) -> Command {
    let Scratch { uid, gid, .. } = s;
    let boot = format!(
        "{OWN_SYSTEM}\n{setup}\nsetpriv --reuid {uid} --regid {gid} --clear-groups sh -ec \"$0\"; exit"
    );
    let mut command = s.bare("unshare");
    command.args(["--mount", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", &boot, script]);
    command.uid(0).gid(0);
    command
}

#[test]
fn cow_warns_of_a_store_in_which_it_cannot_note_a_removed_directory() {
    each_caller_on_own_host(|s| {
        s.write("old/file", "");
        let script = "XDG_STATE_HOME=/mnt $RUNNER --cow -- rm -r old";
        let outcome = on_host(s, "mount -t ramfs -o mode=777 none /mnt", script).run();
        outcome.exits(1).warns_about("no extended attributes");
        s.sh("--cow", "rm -r old").run().succeeds().never_shows("extended attributes");
    });
}

#[test]
fn name_service_files_that_link_into_run_or_mnt_work_and_show_nothing_else() {
    each_caller_on_own_host(|s| {
        for dir in ["/run/resolve", "/mnt/wsl"] {
            let setup = format!(
                "mkdir {dir} /run/hop; echo secret > {dir}/other
                 echo 'nameserver 127.0.0.53' > {dir}/resolv.conf; echo '127.0.0.7 build.test' > {dir}/hosts
                 for f in resolv.conf hosts; do ln -s {dir}/$f /run/hop; ln -s ../run/hop/$f /etc; done"
            );
            let run = |script: &str| on_host(s, &setup, script).run();
            run("$RUNNER -- cat /etc/resolv.conf").prints("nameserver 127.0.0.53");
            run("$RUNNER -- getent -s files hosts build.test").succeeds().shows("127.0.0.7");
            run(&format!("cat {dir}/other")).prints("secret");
            run(&format!("$RUNNER -- cat {dir}/other")).fails_with(ENOENT);
        }
    });
}

#[test]
fn a_dangling_or_looping_resolv_conf_does_not_stop_a_launch() {
    each_caller_on_own_host(|s| {
        for target in ["/run/absent/resolv.conf", "resolv.conf"] {
            let setup = format!("ln -s {target} /etc/resolv.conf");
            on_host(s, &setup, "$RUNNER -- echo started").run().prints("started");
        }
    });
}

#[test]
fn a_home_behind_a_link_works_under_both_names() {
    each_caller(|s| {
        s.repository(".");
        s.host("ln -s home ~/../linked");
        let script = format!("git config user.name && cat $HOME/projects/app/README {}", s.path("README"));
        let home = s.path("~").replace("/home", "/linked");
        s.sh("", &script).env("HOME", home).run().prints("Ada\nhello\nhello");
    });
}

#[test]
fn a_user_whom_no_database_knows_is_named_after_the_variable() {
    each_caller_on_own_host(|s| {
        let setup = "echo 'passwd: files' > /etc/nsswitch.conf; echo daemon:x:1:1::/:/bin/sh > /etc/passwd";
        on_host(s, setup, "id -un").env("USER", "grace").run().fails_with("cannot find name");
        on_host(s, setup, "$RUNNER -- sh -c 'id -un; id -u daemon'")
            .env("USER", "grace")
            .run()
            .prints("grace\n1");
    });
}

#[test]
fn a_hidden_directory_costs_one_mount_however_many_files_it_holds() {
    each_caller(|s| {
        let mounts = |flags| -> usize {
            s.sh(flags, "wc -l < /proc/self/mountinfo").run().succeeds().stdout.trim().parse().unwrap()
        };
        s.write("vault/0/key", "secret");
        let plain = mounts("");
        s.host("cd vault; seq 50 | xargs mkdir; for d in *; do (cd $d; seq 200 | xargs touch); done");
        assert_eq!(mounts(""), plain);
        for flags in ["--hide vault", "--hide **/vault", "--hide vault/**", "--hide vault --hide vault/*/*"] {
            assert_eq!(mounts(flags), plain + 1, "{flags}");
            s.sh(flags, "cat vault/0/key").run().fails_with(EACCES);
        }
    });
}

/// Runs `script` unconfined, but for a seccomp filter that takes `feature` away.
fn without(s: &Scratch, feature: &str, script: &str) -> Outcome {
    s.bare(s.compile("deny", include_str!("../fixtures/deny.c"))).args([feature, "sh", "-c", script]).run()
}

/// A launch and `doctor` both give `diagnosis`, and the mode that they offer confines.
#[track_caller]
pub fn assert_diagnosed(s: &Scratch, run: impl Fn(&str) -> Outcome, diagnosis: &[&str], not: &str) {
    let launch = run("$RUNNER -- echo started");
    launch.is_refused(diagnosis).says("--isolation landlock").never_shows(not);
    let doctor = run("$RUNNER doctor");
    doctor.exits(1).shows("--isolation landlock").never_shows(not);
    doctor.shows(launch.stderr.lines().next().unwrap().trim_start_matches("sandbox-run: "));

    s.write("../other/notes", "secret");
    let confined = "$RUNNER --isolation landlock";
    run(&format!("{confined} -- sh -c 'echo work > made'")).succeeds();
    assert_eq!(s.read("made"), "work\n");
    run(&format!("{confined} -- cat ../other/notes")).fails_with(EACCES);
    run(&format!("{confined} --grant-ro ../other -- cat ../other/notes")).prints("secret");
}

#[test]
fn a_host_with_user_namespaces_turned_off_is_diagnosed() {
    each_caller(|s| {
        // The limit belongs to the new user namespace, so the host's is untouched.
        let run = |script: &str| {
            let off = "echo 0 > /proc/sys/user/max_user_namespaces; setpriv --ambient-caps -all sh -c \"$0\"";
            s.bare("unshare").args(["--map-current-user", "--keep-caps", "sh", "-ec", off, script]).run()
        };
        assert_diagnosed(s, run, &["sysctl", "user.max_user_namespaces"], "seccomp filter");
    });
}

#[test]
fn a_mount_over_part_of_proc_is_diagnosed() {
    each_caller_on_own_host(|s| {
        let setup = "mount --bind /dev/null /proc/keys; mount --bind -r /proc/sys /proc/sys";
        assert_diagnosed(s, |script| on_host(s, setup, script).run(), &["/proc", "unmask"], "sysctl");
    });
}

#[test]
fn a_filter_that_denies_namespaces_is_diagnosed() {
    each_caller(|s| {
        assert_diagnosed(s, |script| without(s, "namespaces", script), &["seccomp", "container"], "sysctl");
    });
}

#[test]
fn a_host_without_landlock_is_refused_in_both_modes() {
    each_caller(|s| {
        for mode in ["full", "landlock"] {
            let launch = format!("$RUNNER --isolation {mode} -- echo started");
            without(s, "landlock", &launch).is_refused(&["Landlock"]);
        }
        without(s, "landlock", "$RUNNER doctor").exits(1).shows("Landlock");
    });
}

#[test]
fn allow_userns_permits_namespaces_and_chroot_but_no_mount() {
    each_caller(|s| {
        let chroot = "unshare --user --keep-caps --root=/ --wd=/ echo inside";
        s.sh("", chroot).run().fails_with(EPERM);
        s.sh("--allow-userns", chroot).run().prints("inside");
        let mount = "unshare --user --keep-caps --mount true";
        s.host(mount);
        s.sh("--allow-userns", mount).run().fails_with(EPERM);
        let child = format!("sandbox-run --allow-userns -- {chroot}");
        s.sh("", &child).run().is_refused(&["--allow-userns"]).never_shows("inside\n");
        s.sh("--allow-userns", &child).run().prints("inside");
    });
}
