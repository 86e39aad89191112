//! What language runtimes take for granted works, even with no network.

use crate::support::*;

#[test]
fn the_calls_behind_tokios_child_processes_work() {
    each_caller(|s| {
        let code = "import os, select, socket
socket.socketpair()
os.eventfd(0)
child = os.pidfd_open(os.posix_spawn('/bin/sh', ['sh', '-c', 'exit 7'], {}))
reactor = select.epoll()
reactor.register(child)
reactor.poll()
print(os.waitid(os.P_PIDFD, child, os.WEXITED).si_status)";
        s.python("--net none", code).run().prints("7");
    });
}

#[test]
fn a_grandchild_reads_its_own_maps() {
    each_caller(|s| {
        s.sh("", "sh -c 'cat /proc/self/maps; :'; :").run().shows("[stack]").is_quiet();
    });
}

#[test]
fn a_grandchild_opens_a_new_pty() {
    each_caller(|s| {
        s.needs(PYTHON);
        s.write("open.py", "import pty; pty.spawn(['sh', '-c', 'tty > /dev/tty'])");
        s.sh("", &format!("sh -c '{PYTHON} open.py; :'; :")).run().shows("/dev/pts/").is_quiet();
    });
}

#[test]
fn process_substitution_works() {
    each_caller(|s| {
        s.sh("", "bash -c 'cat <(echo hello)'").run().prints("hello");
    });
}

#[test]
fn a_program_built_in_a_temporary_directory_runs() {
    each_caller(|s| {
        s.sh("", "for d in /tmp $TMPDIR; do cp /bin/echo $d/echo && $d/echo ran; done")
            .run()
            .prints("ran\nran");
    });
}

#[test]
fn fakeroot_can_build_a_package() {
    each_caller(|s| {
        s.needs("fakeroot");
        s.write("file", "text");
        let build = "fakeroot sh -c 'chown 12:34 file && tar c file' | tar tv --numeric-owner";
        for flags in ["", "-p ci"] {
            s.sh(flags, build).run().succeeds().shows(" 12/34 ").is_quiet();
        }
    });
}
