//! Hosts that are laid out, or locked down, unlike the one that runs the tests.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::geteuid;
use serde_json::{Value, json};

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
fn a_host_with_only_a_nix_store_runs_its_programs() {
    each_caller(|s| {
        s.host(
            r#"set -e; mkdir -p ~/../store/libs ~/../store/system/sw/bin; cd ~/../store
            cp /bin/ls $RUNNER system/sw/bin
            for program in system/sw/bin/*; do
                loader=$(patchelf --print-interpreter $program) || continue
                cp $loader libs/ld.so; cp $(ldd $program | awk '/=>/ { print $3 }') libs
                patchelf --set-interpreter /nix/store/libs/ld.so $program
                patchelf --force-rpath --set-rpath /nix/store/libs $program
            done"#,
        );
        let nixos = "bwrap --unshare-user --ro-bind ~/../store /nix/store --bind $HOME $HOME --dir /etc \
            --symlink /nix/store/system /run/current-system --bind /proc /proc --dev-bind /dev /dev \
            --setenv PATH /run/current-system/sw/bin";
        s.bare_sh(&format!("{nixos} sandbox-run -- ls /"))
            .run()
            .succeeds()
            .shows("nix\n")
            .never_shows("lib64");
    });
}

#[test]
fn ssh_accepts_the_systems_included_files_and_keeps_their_settings() {
    each_caller_on_own_host(|s| {
        let setup = "mkdir -p /etc/ssh/ssh_config.d /etc/policies; cd /etc/ssh
            echo 'Include /etc/ssh/ssh_config.d/*.conf' > ssh_config
            printf 'Port 2201\nInclude /etc/policies/ssh\n' > ssh_config.d/site.conf
            echo 'User deploy' > /etc/policies/ssh
            echo 'ConnectTimeout 7' > /etc/policies/linked; ln -s /etc/policies/linked ssh_config.d/z.conf
            echo ada:x:54321:54321::$HOME:/bin/sh >> /etc/passwd; cd - > /dev/null";
        for runner in ["", "$RUNNER --", "$RUNNER -- sandbox-run --"] {
            let outcome = on_host(s, setup, &format!("{runner} ssh -G build.test")).run();
            outcome.succeeds().shows("port 2201\n").shows("user deploy\n").shows("connecttimeout 7\n");
        }
        on_host(s, setup, "$RUNNER -- tee -a /etc/ssh/ssh_config.d/site.conf").run().fails_with("site.conf");
    });
}

#[test]
fn a_user_from_a_directory_service_has_a_name() {
    each_caller_on_own_host(|s| {
        // Like sssd's socket, this module's data is out of the sandbox's view.
        let Scratch { uid, gid, .. } = s;
        let setup = format!(
            "mount -t tmpfs -o mode=755 lib /var/lib; mkdir /var/lib/extrausers
             echo grace:x:{uid}:{gid}::$HOME:/bin/sh > /var/lib/extrausers/passwd
             echo staffers:x:{gid}: > /var/lib/extrausers/group
             printf 'passwd: files extrausers\ngroup: files extrausers\n' > /etc/nsswitch.conf"
        );
        let (user, group) = if *uid == 0 { ("root", "root") } else { ("grace", "staffers") };
        let script = "sh -c 'id -un; id -gn; ssh -TG build.test | grep \"^user \"'";
        for runner in ["", "$RUNNER --", "$RUNNER -- sandbox-run --"] {
            on_host(s, &setup, &format!("{runner} {script}"))
                .run()
                .prints(&format!("{user}\n{group}\nuser {user}"));
        }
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

/// Runs `script` as the caller in a crun container that shares the host's programs.
fn in_container(s: &Scratch, linux: &Value, script: &str) -> Outcome {
    let bind = |path: &str, mode| json!({"destination": path, "source": path, "options": ["rbind", mode]});
    let fresh = |path, kind| json!({"destination": path, "source": kind, "type": kind});
    let (home, runner) = (s.path("~"), s.host("printf %s $RUNNER"));
    let mut config = json!({
        "ociVersion": "1.0.0",
        "root": {"path": "/mnt"},
        "process": {
            "user": {"uid": s.uid, "gid": s.gid},
            "args": ["sh", "-c", script],
            "cwd": s.path("."),
            "env": ["PATH=/usr/bin:/bin", format!("HOME={home}"), format!("RUNNER={runner}")],
            "capabilities": {
                "bounding": ["CAP_SETFCAP"], "permitted": ["CAP_SETFCAP"], "effective": ["CAP_SETFCAP"],
            },
        },
        "mounts": [
            fresh("/proc", "proc"), fresh("/dev", "tmpfs"), fresh("/dev/pts", "devpts"), fresh("/tmp", "tmpfs"),
            bind("/usr", "ro"), bind("/etc", "ro"), bind(&runner, "ro"), bind(&home, "rw"),
        ],
        "linux": linux,
    });
    config["linux"]["namespaces"] =
        ["pid", "mount", "ipc", "uts", "network"].map(|kind| json!({"type": kind})).into();
    s.write("~/bundle/config.json", config.to_string());
    // crun does not support a hybrid cgroup layout. It manages no cgroup here, so our own mount
    // namespace shows it none.
    let setup = "mount -nt tmpfs own /sys/fs/cgroup; for d in bin lib lib64; do ln -s usr/$d /mnt; done
        crun --root /run/crun --cgroup-manager disabled run --no-new-keyring --bundle ~/bundle test; exit";
    on_host(s, setup, "").run()
}

/// Runs `script` unconfined, but for a seccomp filter that takes `feature` away.
fn without(s: &Scratch, feature: &str, script: &str) -> Outcome {
    s.write("deny.c", include_str!("../fixtures/deny.c"));
    s.host("test -e deny || cc -o deny deny.c");
    s.bare("./deny").args([feature, "sh", "-c", script]).run()
}

/// A launch and `doctor` both give `diagnosis`, and the mode that they offer confines.
#[track_caller]
fn assert_diagnosed(s: &Scratch, run: impl Fn(&str) -> Outcome, diagnosis: &[&str], not: &str) {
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
fn a_container_that_masks_nothing_gets_full_isolation() {
    each_caller_on_own_host(|s| {
        in_container(s, &json!({}), "$RUNNER doctor > /dev/null && $RUNNER -- echo started")
            .prints("started");
    });
}

#[test]
fn a_container_that_masks_proc_is_diagnosed() {
    each_caller_on_own_host(|s| {
        let linux =
            json!({"maskedPaths": ["/proc/keys", "/proc/timer_list"], "readonlyPaths": ["/proc/sys"]});
        assert_diagnosed(s, |script| in_container(s, &linux, script), &["/proc", "unmask"], "sysctl");
    });
}

#[test]
fn a_container_whose_seccomp_profile_denies_namespaces_is_diagnosed() {
    each_caller_on_own_host(|s| {
        let new_user = libc::CLONE_NEWUSER;
        let linux = json!({"seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["unshare", "setns", "mount"], "action": "SCMP_ACT_ERRNO"},
            {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS},
            {"names": ["clone"], "action": "SCMP_ACT_ERRNO", "args": [
                {"index": 0, "value": new_user, "valueTwo": new_user, "op": "SCMP_CMP_MASKED_EQ"},
            ]},
        ]}});
        assert_diagnosed(s, |script| in_container(s, &linux, script), &["seccomp", "container"], "sysctl");
    });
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
        s.sh("", &format!("sandbox-run --allow-userns -- {chroot}")).run().never_shows("inside\n");
    });
}

#[test]
fn bubblewrap_cannot_run_inside_and_a_subagent_does_its_job() {
    each_caller(|s| {
        s.mkdir("out");
        let job = "sh -c 'touch out/made; echo ran; touch stray'";
        let bwrap = format!("bwrap --unshare-user --unshare-net --ro-bind / / --bind out $PWD/out {job}");
        s.bare_sh(&bwrap).run().shows("ran").fails_with(EROFS);
        s.host("rm out/made");
        for flags in ["", "--allow-userns"] {
            s.sh(flags, &bwrap).run().fails_with("bwrap: ");
            assert!(!s.exists("out/made"));
        }
        s.sh("", &format!("sandbox-run -p review --grant out -- {job}")).run().shows("ran").fails_with(EROFS);
        assert!(s.exists("out/made"));
    });
}

#[test]
fn chromium_renders_a_page_with_its_own_sandbox_on() {
    each_caller(|s| {
        // Chromium refuses to sandbox itself as root.
        if s.uid != 0 {
            s.write("page.html", "<script>document.write('answer ' + 6 * 7)</script>");
            let browse = "chromium --headless --user-data-dir=$TMPDIR/chromium --dump-dom page.html";
            s.sh("--net none --allow-userns", browse).run().succeeds().shows("answer 42");
            s.sh("--net none", browse).run().never_shows("answer 42").says("sandbox");
        }
    });
}
