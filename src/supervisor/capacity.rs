//! Naming the kernel's limit behind an error. Its error numbers do not: a full table of namespaces, of
//! mounts and of terminals all read "No space left on device". `docs/capacity.md` has the limits.

use nix::sched::CloneFlags;
use rustix::process::WaitOptions;

use crate::error::{Error, Kind, error};
use crate::sys::process;

/// Each kind's sysctl. The user namespace comes first, because the others are made in one.
pub const NAMESPACES: [(&str, CloneFlags); 7] = [
    ("user.max_user_namespaces", CloneFlags::CLONE_NEWUSER),
    ("user.max_mnt_namespaces", CloneFlags::CLONE_NEWNS),
    ("user.max_pid_namespaces", CloneFlags::CLONE_NEWPID),
    ("user.max_ipc_namespaces", CloneFlags::CLONE_NEWIPC),
    ("user.max_uts_namespaces", CloneFlags::CLONE_NEWUTS),
    ("user.max_cgroup_namespaces", CloneFlags::from_bits_retain(libc::CLONE_NEWCGROUP)),
    ("user.max_net_namespaces", CloneFlags::CLONE_NEWNET),
];

/// Adds the limit that the error's number stands for, if it stands for one.
pub fn name_limit(error: Error) -> Error {
    let limit = match (error.errno, error.kind) {
        (Some(libc::EMFILE), _) => "raise the limit on open descriptors: ulimit -n, or systemd's LimitNOFILE",
        (Some(libc::ETOOMANYREFS), _) => {
            "too many of this user's descriptors are in transit between processes; their limit is ulimit -n"
        }
        (Some(libc::ENFILE), _) => "the sysctl fs.file-max or fs.pipe-user-pages-hard is reached",
        (Some(libc::EAGAIN), _) => {
            "the kernel says this at a limit on processes: ulimit -u, a cgroup's pids.max (--pids, or systemd's \
             TasksMax), or the sysctl kernel.pid_max or kernel.threads-max"
        }
        (Some(libc::ENOSPC), Kind::Terminal) => {
            "the limit on terminals is reached: end some sandboxes, or raise the sysctl kernel.pty.max"
        }
        _ => return error,
    };
    error.alternative(limit)
}

/// For when the kernel has answered a request for namespaces with ENOSPC.
pub(super) fn namespaces() -> Error {
    let error = error!("the limit on namespaces is reached");
    match NAMESPACES.iter().find(|(_, kind)| is_used_up(*kind)) {
        Some((name, _)) => error.remedy(format!("end some sandboxes, or raise the sysctl {name}")),
        // A sub-agent's supervisor may make none, and so cannot tell which.
        None => error.remedy("end some sandboxes, or raise the sysctls user.max_*_namespaces"),
    }
}

/// The kernel does not show how many a user has, so this tries to make one more.
fn is_used_up(kind: CloneFlags) -> bool {
    let forked = process::fork(CloneFlags::CLONE_NEWUSER | kind, &[], || 0);
    let reaped = forked.map(|child| rustix::process::waitpid(Some(child), WaitOptions::empty()));
    reaped.is_err_and(|cause| cause.raw_os_error() == Some(libc::ENOSPC))
}

/// For ENOSPC from a mount. Until it is attached, each new mount has a mount namespace of its own.
pub(super) fn mounts(error: Error) -> Error {
    error.remedy(
        "the sysctl user.max_mnt_namespaces or fs.mount-max is reached, or the disk that holds the run is full",
    )
}

/// The warning for guards that init cannot watch.
pub(super) fn polling(why: Error) -> String {
    let why = match why.errno {
        Some(libc::EINVAL) => {
            why.remedy("it takes a kernel with CONFIG_DNOTIFY, and the sysctl fs.dir-notify-enable")
        }
        Some(libc::EMFILE) => {
            why.remedy("watches may take a quarter of the hard limit on descriptors: raise ulimit -Hn")
        }
        _ => name_limit(why),
    };
    format!("a guarded file that the host replaces or creates can be open to the command for 250 ms: {why}")
}
