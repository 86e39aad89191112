//! Landlock and the mount view each confine the command without the other.
//!
//! A directory descriptor opened on the host leads past the view, so only Landlock judges it.
//! Landlock has no say in `stat` or `chmod` and cannot subtract, so only the view judges those.

use crate::support::*;

/// Makes a call in Perl, where `$home` leads through a descriptor to the host's own home directory.
fn past_the_view(s: &Scratch, flags: &str, call: &str) -> Outcome {
    s.needs("perl");
    let runner = format!("$RUNNER {flags} --keep-fd 3 --accept-gap directory-fd");
    s.bare_sh(&format!(r#"{runner} -- {PERL} "$0" 3< ~"#))
        .arg(format!("$home = '/proc/self/fd/3'; {call} or die $!"))
        .run()
}

#[test]
fn landlock_alone_denies_reading_outside_the_grants() {
    each_caller(|s| {
        s.write("~/data/file", "secret");
        past_the_view(s, "", "print(-s qq($home/data/file))").prints("6");
        for read in ["sysopen(F, qq($home/data/file), O_RDONLY)", "opendir(D, qq($home/data))"] {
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
            "sysopen(F, qq($home/data/file), O_WRONLY)",
            "sysopen(F, qq($home/data/new), O_CREAT)",
            "mkdir(qq($home/data/dir))",
            "symlink('file', qq($home/data/link))",
            "rename(qq($home/data/new), qq($home/data/dir/new))",
            "unlink(qq($home/data/file))",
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
        past_the_view(s, "--protect rules", "sysopen(F, qq($home/projects/app/rules), O_WRONLY)").succeeds();
        past_the_view(s, "--protect rules", "sysopen(F, 'rules', O_WRONLY)").fails_with(EROFS);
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

/// Makes the program that it is loaded into writable for all, and exits with the error number.
const LOOSEN: &str = r#"#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>
__attribute__((constructor)) static void loosen(void) { _exit(chmod("/proc/self/exe", 0777) ? errno : 0); }
"#;

#[test]
fn the_runners_own_file_cannot_be_run_from_the_hosts_mount() {
    each_caller(|s| {
        s.write("loosen.c", LOOSEN);
        s.write("script", "#!/proc/self/exe\n");
        s.host(
            "cc -shared -fPIC -o loosen.so loosen.c; mkdir ~/bin; cp $RUNNER ~/bin/runner; cp /bin/true own",
        );
        s.host("chmod 755 script own ~/bin/runner");
        let mode = |path| s.host(&format!("stat -c %a {path}"));
        let sub_agent = |flags: &str, program: &str| {
            let inner = format!("sandbox-run {flags} -e LD_PRELOAD=./loosen.so -- {program}");
            s.bare_sh(&format!("~/bin/runner {flags} --grant-ro ~/bin -- {inner}")).run()
        };
        sub_agent("", "./own").succeeds();
        assert_eq!(mode("own"), "777\n");
        for program in ["/proc/self/exe", "./script"] {
            sub_agent("", program).exits(126);
            if s.landlock_abi() >= 6 {
                sub_agent("--allow-inner-sandbox", program).exits(libc::EROFS);
            }
            assert_eq!(mode("~/bin/runner"), "755\n");
        }
        let _run = s.started(
            "box",
            &mut s.bare_sh("exec ~/bin/runner start --json --name box --allow-inner-sandbox"),
        );
        s.runner("exec box -e LD_PRELOAD=./loosen.so -- ./script").run().exits(libc::EROFS);
        assert_eq!(mode("~/bin/runner"), "755\n");
    });
}

#[test]
fn the_command_of_an_inner_sandbox_starts_as_any_other_does() {
    each_caller(|s| {
        s.write("text", "");
        let state = "ls /proc/self/fd; grep -E '^(Sig(Blk|Ign)|Umask)' /proc/self/status; env | cut -d= -f1";
        let run = |flags| s.host(&format!("umask 027; trap '' HUP; $RUNNER {flags} -- sh -c \"{state}\""));
        assert_eq!(run("--allow-inner-sandbox"), run(""));
        s.runner("--allow-inner-sandbox -- absent").run().exits(127).says("not found");
        s.runner("--allow-inner-sandbox -- ./text").run().exits(126).says(EACCES);
    });
}

#[test]
fn no_interpreter_is_found_through_a_descriptor_of_inits() {
    each_caller(|s| {
        s.host("mkdir ~/private; cp /bin/true ~/private");
        // Without Landlock's file rules, nothing else would stop it.
        let run = |flags: &str, start: &str| {
            s.write("script", format!("#!{start}{}\n", s.path("~/private/true")));
            s.host("chmod +x script");
            s.runner(&format!("--allow-inner-sandbox {flags} -- ./script")).run()
        };
        run("--grant-ro ~/private", "/proc/self/root").succeeds();
        for number in 3..16 {
            run("", &format!("/proc/self/fd/{number}")).exits(127);
        }
    });
}
