//! Mounting a new file system, of the kinds that bubblewrap uses and no other.
//!
//! In cgroup2 the command could lift its limits, freeze init and kill its caller's other processes. An
//! overlay's copy-up would give root's command a setuid program to change.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{MountFlags, mount};
use rustix::process::fchdir;
use rustix::thread::{CapabilitySet, capabilities, move_into_link_name_space};

use super::caller::{Caller, PathArgument};
use super::in_child;

/// Each with the namespaces that decide who may mount it and what it shows.
const KINDS: [(&str, &[&str]); 4] = [
    ("tmpfs", &["user", "mnt"]),
    ("devpts", &["user", "mnt"]),
    ("proc", &["user", "mnt", "pid"]),
    ("mqueue", &["user", "mnt", "ipc"]),
];

/// The kernel drops an old magic number from the flags, whose bits would otherwise ask for propagation.
fn without_magic(flags: u64) -> u64 {
    if flags & libc::MS_MGC_MSK == libc::MS_MGC_VAL { flags & !libc::MS_MGC_MSK } else { flags }
}

pub fn makes_no_file_system(flags: u64) -> bool {
    use libc::*;
    let others = MS_REMOUNT | MS_BIND | MS_MOVE | MS_SHARED | MS_PRIVATE | MS_SLAVE | MS_UNBINDABLE;
    without_magic(flags) & others != 0
}

pub fn make(
    caller: &Caller<'_>,
    source: u64,
    (start, target): PathArgument,
    kind: u64,
    flags: u64,
    options: u64,
) -> Result<()> {
    // We get every capability in the caller's user namespace, and must not lend it one that it has dropped.
    if !capabilities(Some(caller.pid()?))?.effective.contains(CapabilitySet::SYS_ADMIN) {
        return Err(Errno::PERM);
    }
    let optional = |address| if address == 0 { Ok(Vec::new()) } else { caller.text(address) };
    let (source, kind) = (optional(source)?, optional(kind)?);
    let options = CString::new(optional(options)?).map_err(|_| Errno::INVAL)?;
    let &(kind, namespaces) = KINDS.iter().find(|(known, _)| known.as_bytes() == kind).ok_or(Errno::PERM)?;
    let target = caller.directory(start, &caller.text(target)?)?;
    let open = |name| fs::openat(&caller.proc, format!("ns/{name}"), OFlags::CLOEXEC, Mode::empty());
    let namespaces: Vec<OwnedFd> = namespaces.iter().map(open).collect::<Result<_>>()?;

    let flags = MountFlags::from_bits_retain(without_magic(flags) as u32);
    let mount = |flags| mount(&source[..], ".", kind, flags, options.as_c_str());
    in_child(&namespaces.iter().chain([&target]).collect::<Vec<_>>(), || {
        for namespace in &namespaces {
            move_into_link_name_space(namespace.as_fd(), None).map_err(|_| Errno::PERM)?;
        }
        fchdir(&target)?;
        // Only a new process is in the PID namespace that we have entered.
        in_child(&[], || match mount(flags) {
            // Root's /proc is read-only, and the kernel allows no new one that is less so.
            Err(Errno::PERM) if kind == "proc" => mount(flags | MountFlags::RDONLY),
            outcome => outcome,
        })
    })
}
