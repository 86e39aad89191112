//! `--allow-inner-sandbox`: the command can mount, and the guards still hold.

use crate::agents::stand_in;
use crate::ceiling::under;
use crate::hosts::each_caller_on_own_host;
use crate::support::*;

const FLAG: &str = "--allow-inner-sandbox";
const BWRAP: &str = "bwrap --unshare-all --ro-bind / / --tmpfs /tmp --bind . $PWD --dev /dev --proc /proc";

/// Runs `code` after the functions of `inner.pl`.
fn perl(s: &Scratch, flags: &str, code: &str) -> Outcome {
    s.write("inner.pl", include_str!("../fixtures/inner.pl"));
    s.perl(flags, &format!("require './inner.pl'; {code}")).run()
}

#[test]
fn bubblewrap_runs_only_with_the_flag_and_keeps_its_own_restrictions() {
    each_caller(|s| {
        s.needs("bwrap");
        s.write("kept/file", "text");
        let work =
            "mkdir -p a/b && touch a/b/c && mv a/b a/d && ln -s $PWD/a l && rm l/d/c && rm -r a l && echo ok";
        s.sh("", &format!("{BWRAP} true")).run().fails_with("bwrap: ");
        s.sh(FLAG, &format!("{BWRAP} sh -c '{work}'")).run().prints("ok").is_quiet();
        s.sh(&format!("{FLAG} --watch"), &format!("{BWRAP} sh -c '{work}'")).run().prints("ok");
        let inner = |script| s.sh(FLAG, &format!("{BWRAP} --ro-bind kept $PWD/kept {script}")).run();
        inner("rm kept/file").fails_with(EROFS);
        inner("mv kept other").fails_with(EBUSY);
        inner("--cap-drop ALL mount -t tmpfs none /tmp").fails_with("mount: ");
        inner("--cap-drop ALL unshare -Ur id -u").prints("0");
        inner("cat /proc/1/comm").prints("bwrap");
    });
}

#[test]
fn mounts_of_its_own_uncover_nothing_and_make_nothing_writable() {
    each_caller(|s| {
        s.write("secret", "the secret");
        s.write("~/docs/file", "text");
        s.write("~/.ssh/id_ed25519", "the secret");
        let (docs, flags) = (s.path("~/docs"), format!("{FLAG} --hide secret --grant-ro ~/docs"));
        let inside = |code: &str| perl(s, &flags, &format!("enter(); {code}"));
        inside("print call('mount', 'none', '/tmp', 'tmpfs', 0, 0)").prints("done");
        inside("print call('umount2', 'secret', 2)").prints("Invalid argument");
        inside("print call('mount', '.', '/tmp', 0, 4096, 0)").prints("Invalid argument");
        inside(&format!("print call('mount', 0, '{docs}', 0, 4096 | 32, 0)")).prints(EPERM);
        inside("must('mount', '.', '/tmp', 0, 4096 | 16384, 0); open F, '/tmp/secret' or die; print <F>")
            .succeeds()
            .never_shows("the secret");
        inside("open F, \"$ENV{HOME}/.ssh/id_ed25519\" or die $!").fails_with(ENOENT);
        perl(s, FLAG, "enter(); open F, 'secret'; print <F>").prints("the secret");
    });
}

#[test]
fn a_namespace_without_the_guards_cannot_move_or_remove_what_they_cover() {
    each_caller(|s| {
        for name in ["secret", "locked", "free", "other", "deep/secret"] {
            s.write(name, name);
        }
        let flags = format!("{FLAG} --hide secret --hide deep/secret --protect locked");
        let attempt = |call: &str| {
            perl(
                s,
                &flags,
                &format!("open D, '.'; $d = fileno D; enter(); drop_mounts(); print call({call})"),
            )
        };
        for name in ["secret", "locked", "deep", "deep/"] {
            attempt(&format!("'renameat2', $d, '{name}', $d, 'moved', 0")).prints(EBUSY);
            attempt(&format!("'renameat', $d, '{name}', $d, 'moved'")).prints(EBUSY);
            attempt(&format!("'renameat2', $d, 'other', $d, '{name}', 2")).prints(EBUSY);
            attempt(&format!("'unlinkat', $d, '{name}', 0")).prints(EBUSY);
        }
        attempt("'renameat', $d, 'free', $d, 'renamed'").prints("done");
        attempt("'renameat2', $d, 'renamed', $d, 'moved', 0").prints("done");
        attempt("'unlinkat', $d, 'moved', 0").prints("done");
        attempt("'unlinkat', $d, 'moved', 0").prints(ENOENT);
        assert_eq!([s.read("secret"), s.read("locked")], ["secret", "locked"]);
    });
}

#[test]
fn only_the_file_systems_that_bubblewrap_uses_can_be_mounted() {
    each_caller(|s| {
        let mount = |kind: &str, flags: &str, options: &str| {
            let code =
                format!("enter(); print call('mount', 'none', '/tmp', '{kind}', {flags}, '{options}')");
            perl(s, FLAG, &code)
        };
        mount("tmpfs", "0", "mode=755").prints("done");
        mount("tmpfs", "0xC0ED0000", "").prints("done");
        mount("devpts", "0", "").prints("done");
        mount("cgroup2", "0", "").prints(EPERM);
        // The old magic number has the bits that otherwise change a mount's propagation.
        mount("cgroup2", "0xC0ED0000", "").prints(EPERM);
        mount("overlay", "0", "lowerdir=/usr/bin:/usr/lib").prints(EPERM);
        perl(s, FLAG, "print call('mount', 'none', '/tmp', 'tmpfs', 0, 0)").prints(EPERM);
        perl(s, FLAG, "enter(); print call('fsopen', 'cgroup2', 0)").prints("Function not implemented");
        perl(s, FLAG, "enter(); open N, '/proc/self/ns/mnt'; print call('setns', fileno N, 0)").prints(EPERM);
        perl(s, FLAG, "print call('seccomp', 1, 8, 0)").prints(EPERM);
        perl(s, FLAG, "print call('seccomp', 1, 0, 0)").prints("Bad address");
    });
}

#[test]
fn root_can_leave_no_privileged_program_and_change_no_sysctl() {
    as_root(|s| {
        s.write("program", "");
        let set = |name: &str, value: &str| {
            perl(
                s,
                FLAG,
                &format!(
                    "enter(); $v = {value}; print call('setxattr', 'program', '{name}', $v, length $v, 0)"
                ),
            )
        };
        set("user.note", "'text'").prints("done");
        set("security.capability", "pack('V5', 0x2000001, 128, 0, 0, 0)").prints(EPERM);
        set("security.capability", "pack('V6', 0x3000001, 128, 0, 0, 0, 0)").prints(EPERM);
        perl(s, FLAG, "enter(); chmod 04755, 'program' or die $!").fails_with(EPERM);
        let create = "enter(); must('openat2', -100, 'new', pack('Q3', O_CREAT | O_RDWR, 04755, 0), 24); \
                      sysopen F, 'new', O_RDWR";
        for fill in ["syswrite F, 'x'", "truncate F, 1", "must('fallocate', fileno F, 0, 0, 1)"] {
            perl(s, FLAG, &format!("{create}; {fill}")).succeeds();
            assert_eq!(s.host("stat -c '%a %s' new; rm new"), "755 1\n");
        }
        s.needs("bwrap");
        let sysctl = "test -w /proc/sys/kernel/core_pattern";
        s.sh(FLAG, &format!("{BWRAP} sh -c '{sysctl} || echo closed'")).run().prints("closed");
        let own_proc = "unshare -Urmpf --mount-proc sh -c 'echo $$; mount -o remount,bind,rw /proc'";
        s.sh(FLAG, own_proc).run().shows("1\n").fails_with("permission denied");
    });
}

#[test]
fn a_sub_agent_has_one_only_if_it_asks_and_its_parent_has_one() {
    each_caller(|s| {
        s.write("inner.pl", include_str!("../fixtures/inner.pl"));
        let mount = r#"perl -le 'require "./inner.pl"; enter(); drop_mounts(); print "mounted"'"#;
        s.sh("", &format!("sandbox-run {FLAG} -- {mount}")).run().is_refused(&[FLAG, "the parent"]);
        if s.landlock_abi() < 6 {
            s.sh(FLAG, "sandbox-run -- true").run().is_refused(&["an inner sandbox before Linux 6.12"]);
            return;
        }
        s.sh(FLAG, &format!("sandbox-run {FLAG} -- {mount}")).run().prints("mounted");
        s.sh(FLAG, &format!("sandbox-run -- {mount}")).run().fails_with(EPERM);
        s.sh(FLAG, "sandbox-run --watch -- sh -c 'touch a && rm a'").run().succeeds();

        // The child's namespace lacks the project and its guard, and the parent hands it the directory.
        s.write("secret", "text");
        s.write("free", "text");
        s.mkdir("~/elsewhere");
        let child = "require Socket; $b = 'x' x 24; $i = pack('PQ', $x = ' ', 1); \
            syscall($Config::Config{archname} =~ /^x86_64/ ? 47 : 212, 0, $m = pack('QQPQPQQ', 0, 0, $i, 1, $b, 24, 0), 0); \
            $d = unpack('x16 l', $b); print call('renameat2', $d, $_, $d, 'moved', 0) for 'secret', 'free'";
        s.write("~/elsewhere/child.pl", format!("require './inner.pl'; $\\ = qq(\\n); {child}"));
        s.write("~/elsewhere/inner.pl", include_str!("../fixtures/inner.pl"));
        let parent = format!(
            "socketpair A, B, AF_UNIX, SOCK_STREAM, 0; open D, '.'; $b = pack('Qlllx4', 20, 1, 1, fileno D); \
             $i = pack('PQ', $x = ' ', 1); \
             syscall($Config::Config{{archname}} =~ /^x86_64/ ? 46 : 211, fileno A, $m = pack('QQPQPQQ', 0, 0, $i, 1, $b, 24, 0), 0); \
             open STDIN, '<&B'; exec qw(sandbox-run {FLAG} --fence {} -- perl child.pl)",
            s.path("~/elsewhere")
        );
        perl(s, &format!("{FLAG} --hide secret --grant ~/elsewhere"), &parent)
            .prints(&format!("{EBUSY}\ndone"));
    });
}

#[test]
fn it_is_a_named_gap_and_brings_those_that_landlock_would_close() {
    each_caller(|s| {
        let gaps = &s.json(&format!("explain --json {FLAG}"))["gaps"];
        for name in ["inner-sandbox", "pathname-sockets", "truncate"] {
            entry(gaps, "name", name);
        }
        s.profile("strict", "reset = ['accept_gaps']\naccept_gaps = ['root-only-files']");
        s.launch(&format!("-p strict {FLAG}")).is_refused(&["does not accept the gap"]);
        let with_directory =
            |flags| format!("$RUNNER {flags} --accept-gap directory-fd --keep-fd 3 -- true 3< .");
        s.bare_sh(&with_directory("")).run().succeeds();
        let renamed = |flags| format!("touch a; ln -f a b; exec < a; rm a; $RUNNER {flags} -- true");
        s.bare_sh(&renamed("")).run().succeeds();
        s.bare_sh(&renamed(FLAG)).run().is_refused(&["cannot be kept read-only"]);
        s.bare_sh(&with_directory(FLAG)).run().is_refused(&["leads to every file"]);
    });
}

#[test]
fn files_can_be_copied_in_and_removed_by_any_name() {
    each_caller(|s| {
        s.write("source", "text");
        let copy = format!(
            "$0 start -q --name box {FLAG} > /dev/null && $0 cp source box:copy; $0 exec box -- cat copy; $0 stop box; rm copy"
        );
        s.bare_sh(&format!("sh -c '{copy}' $RUNNER")).run().prints("text");
        if s.landlock_abi() >= 6 {
            s.sh(FLAG, &format!("sh -c '{copy}' sandbox-run")).run().prints("text");
        }
        let code = "open D, '.'; $d = fileno D; enter(); \
            syscall($Config::Config{archname} =~ /^x86_64/ ? 157 : 167, 4, 0); \
            for ('', \"/dev/fd/$d/\", '/proc/self/cwd/') { open F, '>f'; print call('unlinkat', $d, $_ . 'f', 0) }";
        perl(s, FLAG, code).prints("done\ndone\ndone");
    });
}

/// Whether the agent, which a script stands in for, could mount; and what the runner said.
fn agent_mounts(s: &Scratch, agent: &str, arguments: &[&str]) -> (bool, String) {
    s.write("inner.pl", include_str!("../fixtures/inner.pl"));
    let script = r#"perl -le 'require "./inner.pl"; enter(); drop_mounts(); print "mounted"' 2> /dev/null"#;
    let outcome = stand_in(s, agent, script).args(arguments).run();
    (outcome.stdout == "mounted\n", outcome.stderr)
}

#[test]
fn codex_gets_it_unless_its_own_sandbox_is_off() {
    each_caller(|s| {
        let check = |arguments: &[&str], is_on| {
            assert_eq!(agent_mounts(s, "codex", arguments), (is_on, String::new()), "{arguments:?}");
        };
        check(&[], true);
        check(&["exec", "--sandbox", "read-only"], true);
        check(&["exec", "--", "--yolo"], true);
        check(&["exec", "--sandbox=danger-full-access"], false);
        check(&["-s", "danger-full-access"], false);
        check(&["--yolo"], false);
        check(&["-c", "sandbox_mode=\"danger-full-access\""], false);
        s.write("~/.codex/config.toml", with_bom_and_crlf("sandbox_mode = 'danger-full-access'\n"));
        check(&[], false);
        check(&["-s", "workspace-write"], true);
        s.write("~/.codex/careful.config.toml", "sandbox_mode = 'read-only'");
        check(&["--profile", "careful"], true);

        s.write(".codex/config.toml", "sandbox_mode = 'read-only'");
        let (mounts, said) = agent_mounts(s, "codex", &[]);
        assert!(!mounts && said.contains("only the project asks for it"), "{said}");

        s.profile("dev", "extends = ['dev']\nallow_inner_sandbox = false");
        let (mounts, said) = agent_mounts(s, "codex", &["-s", "read-only"]);
        assert!(!mounts && said.contains("turns allow_inner_sandbox off"), "{said}");
    });
}

#[test]
fn claude_code_gets_it_if_the_user_has_turned_its_sandbox_on() {
    each_caller(|s| {
        let [on, off] = [true, false].map(|is_on| format!(r#"{{"sandbox": {{"enabled": {is_on}}}}}"#));
        let check = |arguments: &[&str], is_on| {
            assert_eq!(agent_mounts(s, "claude", arguments), (is_on, String::new()), "{arguments:?}");
        };
        s.repository(".");
        check(&[], false);
        check(&["--settings", &on], true);

        // A clone can bring either file.
        for file in [".claude/settings.json", ".claude/settings.local.json"] {
            s.write(file, &on);
            let (mounts, said) = agent_mounts(s, "claude", &[]);
            assert!(!mounts && said.contains(file) && said.contains(FLAG), "{said}");
            s.host(&format!("rm {file}"));
        }
        s.write(".git/info/exclude", "settings.local.json\n");
        s.write(".claude/settings.local.json", &on);
        check(&[], true);

        s.write("~/.claude/settings.json", with_bom_and_crlf(&on));
        s.write(".claude/settings.local.json", &off);
        check(&[], false);
        s.host("rm .claude/settings.local.json");
        check(&[], true);
        check(&["--settings", &off], false);
    });
}

#[test]
fn under_a_ceiling_or_parent_without_it_an_agent_keeps_every_layer_and_is_told() {
    each_caller_on_own_host(|s| {
        s.write("codex", "#!/bin/sh\nunshare -Um true 2> /dev/null && echo loose || echo whole");
        s.host("chmod +x codex");
        let ceiling = "extends = ['ci']\npaths.write = ['~/projects']\n";
        under(s, ceiling, "$RUNNER -p ci -- ./codex")
            .prints("whole")
            .warns_about("the ceiling does not allow");
        under(s, &format!("{ceiling}allow_inner_sandbox = true"), "$RUNNER -p ci -- ./codex").prints("loose");
        s.sh("", "sandbox-run -- ./codex").run().prints("whole").warns_about("the parent does not allow");
    });
}
