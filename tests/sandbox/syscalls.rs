//! The filter shuts off the calls that widen the kernel's surface.

use crate::support::*;

/// Builds `./probe`, which makes the calls that it is given and prints `CALL RESULT` for each.
fn build_probe(s: &Scratch) {
    s.write("probe.c", include_str!("../fixtures/probe.c"));
    s.host("cc -o probe probe.c");
}

/// Each call gives `errno` in the sandbox, and something else behind `control`.
#[track_caller]
fn assert_denied(s: &Scratch, control: &str, calls: &str, errno: &str) {
    build_probe(s);
    let calls = calls.replace('\n', " ");
    let denied: String = calls.split_whitespace().flat_map(|call| [call, " ", errno, "\n"]).collect();
    s.runner(&format!("-- ./probe {calls}")).run().prints(&denied);
    s.bare_sh(&format!("{control} ./probe {calls}")).run().succeeds().never_shows(errno);
}

#[test]
fn the_command_has_no_capabilities_and_cannot_gain_any() {
    each_caller(|s| {
        let outcome = s.runner("-- cat /proc/self/status").run();
        outcome.shows("NoNewPrivs:\t1\n").shows("Seccomp:\t2\n");
        for set in ["Inh", "Prm", "Eff", "Bnd", "Amb"] {
            outcome.shows(&format!("Cap{set}:\t0000000000000000\n"));
        }
    });
}

#[test]
fn mounts_are_denied() {
    let calls = "mount umount2 pivot_root open_tree move_mount
                 fsopen fsconfig fsmount fspick mount_setattr";
    each_caller(|s| assert_denied(s, "unshare --map-root-user --mount", calls, "EPERM"));
}

#[test]
fn new_namespaces_are_denied() {
    each_caller(|s| assert_denied(s, "", "unshare_user clone_user setns", "EPERM"));
}

#[test]
fn bpf_keyrings_io_uring_userfaultfd_and_perf_are_denied() {
    let calls = "bpf keyctl add_key request_key io_uring_setup io_uring_enter io_uring_register
                 userfaultfd perf_event_open";
    each_caller(|s| assert_denied(s, "", calls, "EPERM"));
}

#[test]
fn modules_are_denied() {
    as_root(|s| assert_denied(s, "", "init_module finit_module delete_module", "EPERM"));
}

#[test]
fn terminal_injection_is_denied_whatever_the_upper_bits() {
    each_caller(|s| assert_denied(s, "", "tiocsti tiocsti_high tioclinux", "EPERM"));
}

#[test]
fn clone3_seems_not_to_exist_so_that_libc_falls_back() {
    each_caller(|s| assert_denied(s, "", "clone3", "ENOSYS"));
}

#[test]
fn an_unknown_call_seems_not_to_exist() {
    each_caller(|s| {
        build_probe(s);
        s.runner("-- ./probe unknown").run().prints("unknown ENOSYS");
    });
}

#[test]
fn only_the_everyday_socket_families_open() {
    each_caller(|s| {
        build_probe(s);
        let everyday = "./probe unix inet inet6 netlink";
        s.sh("", everyday).run().prints(&s.host(everyday)).shows("inet ok");
        s.sh("", "./probe vsock alg packet").run().prints("vsock EPERM\nalg EPERM\npacket EPERM");
        s.bare_sh("unshare --map-root-user --net ./probe packet").run().succeeds().never_shows("EPERM");
        if s.host("./probe vsock") != "vsock ok\n" {
            skip("the control needs a kernel with vsock");
        }
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_call_in_a_foreign_abi_kills_the_process() {
    each_caller(|s| {
        build_probe(s);
        s.host("./probe x32");
        s.runner("-- ./probe x32").run().dies_by(libc::SIGSYS);
        if !s.bare_sh("./probe i386").run().status.success() {
            return skip("the kernel runs no i386 calls");
        }
        s.runner("-- ./probe i386").run().dies_by(libc::SIGSYS);
    });
}

/// On aarch64 only a 32-bit program can make such a call.
#[test]
#[cfg(target_arch = "aarch64")]
fn a_call_in_a_foreign_abi_kills_the_process() {
    #[rustfmt::skip]
    const PROGRAM: [u32; 24] = [
        // The ELF header: an executable for 32-bit Arm, with one segment.
        0x464c_457f, 0x0001_0101, 0, 0, 0x0028_0002, 1, 0x1_0054, 52, 0, 0x0500_0000, 0x0020_0034, 1, 0,
        // The segment is the whole file, readable and executable.
        1, 0, 0x1_0000, 0x1_0000, 96, 96, 5, 0x1_0000,
        // mov r0, #42; mov r7, #1 (exit); svc 0
        0xe3a0_002a, 0xe3a0_7001, 0xef00_0000,
    ];
    each_caller(|s| {
        s.write("arm32", PROGRAM.map(u32::to_le_bytes).concat());
        s.host("chmod +x arm32");
        if s.bare("./arm32").run().status.code() != Some(42) {
            return skip("the host runs no 32-bit programs");
        }
        s.runner("-- ./arm32").run().dies_by(libc::SIGSYS);
    });
}

#[test]
fn the_command_can_set_its_own_limits_and_not_inits() {
    each_caller(|s| {
        s.sh("", "prlimit --nofile=99 sh -c 'ulimit -n'").run().prints("99");
        s.sh("", "prlimit --pid 1 --core").run().succeeds().shows("CORE");
        s.sh("", "prlimit --pid 1 --core=0").run().fails_with(EPERM);
        let of_the_shell = "prlimit --pid $$ --core=0; exit";
        s.sh("", of_the_shell).run().fails_with(EPERM);
        s.host(of_the_shell);
    });
}
