//! The host's processes and IPC objects are out of reach, and the caller stays who they are.

use crate::support::*;

#[test]
fn the_callers_uid_and_gid_are_kept() {
    each_caller(|s| {
        s.sh("", "echo $(id -u):$(id -g)").run().prints(&format!("{}:{}", s.uid, s.gid));
    });
}

#[test]
fn the_command_has_namespaces_of_its_own() {
    each_caller(|s| {
        for kind in ["user", "mnt", "pid", "ipc", "uts", "cgroup"] {
            let show = format!("readlink /proc/self/ns/{kind}");
            s.sh("", &show).run().shows(kind).never_shows(&s.host(&show));
        }
    });
}

#[test]
fn a_host_process_can_be_neither_seen_nor_signalled() {
    each_caller(|s| {
        let neighbour = s.bare_sh("echo ready; read neighbour").start();
        let signal = format!("kill -0 {}", neighbour.pid());
        let search = "grep -ahos 'read neighbou[r]' /proc/[0-9]*/cmdline | sort -u";
        s.host(&signal);
        s.bare_sh(search).run().prints("read neighbour");
        s.sh("", &signal).run().fails_with("No such process");
        s.sh("", search).run().prints("");
    });
}

#[test]
fn the_sandboxs_init_cannot_be_inspected() {
    each_caller(|s| {
        for look in ["ls /proc/PID/root/", "head -c 0 /proc/PID/mem", "head -c 0 /proc/PID/environ"] {
            s.sh("", &look.replace("PID", "$$")).run().succeeds();
            s.sh("", &look.replace("PID", "1")).run().fails_with("/proc/1/");
        }
    });
}
