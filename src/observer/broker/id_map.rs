//! Letting root's inner sandbox map its user.
//!
//! Root's `/proc` is read-only, and the kernel lets only a process with CAP_SETFCAP map uid 0. So we open
//! a caller's own map for it. The filter denies what that rule is for, which is setting file capabilities.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open};
use rustix::thread::move_into_link_name_space;

use super::caller::{Caller, PathArgument, identity_of};
use super::in_child;
use crate::protocol::channel::Channel;
use crate::sys::user_namespace::parent_of;

const FILES: [&str; 3] = ["uid_map", "gid_map", "setgroups"];

/// None if `path` is no map of the caller's user namespace. `proc` is the top-level run's, and writable.
pub fn open(caller: &Caller<'_>, proc: &OwnedFd, (start, path): PathArgument, flags: u64) -> Option<OwnedFd> {
    let path = caller.text(path).ok()?;
    let (directory, name) =
        FILES.iter().find_map(|name| Some((path.strip_suffix(name.as_bytes())?, name)))?;
    if directory != b"/proc/self/" {
        let directory = caller.directory(start, directory).ok()?;
        let is_in_proc = fs::fstatfs(&directory).ok()?.f_type == fs::PROC_SUPER_MAGIC;
        let is_own = identity_of(&directory, "ns/user").ok()? == identity_of(&caller.proc, "ns/user").ok()?;
        (is_in_proc && is_own).then_some(())?;
    }
    let open = |path: String, mode| fs::openat(proc, path, mode | OFlags::CLOEXEC, Mode::empty()).ok();
    // A sub-agent's processes have other ids in that /proc, which shows them for a pidfd.
    let process = pidfd_open(caller.pid().ok()?, PidfdFlags::empty()).ok()?;
    let facts = open(format!("self/fdinfo/{}", process.as_raw_fd()), OFlags::RDONLY)?;
    let facts = std::io::read_to_string(std::fs::File::from(facts)).ok()?;
    let id: u32 = facts.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok()?;

    // The kernel takes a map only from a file that was opened in the namespace above, or in its own.
    let own = fs::openat(&caller.proc, "ns/user", OFlags::CLOEXEC, Mode::empty()).ok()?;
    let (above, (ours, theirs)) = (parent_of(&own).ok()?, Channel::pair().ok()?);
    let opened = in_child(&[&above, proc, &theirs.0], || {
        // This fails if we are there already.
        let _ = move_into_link_name_space(above.as_fd(), None);
        let file = open(format!("{id}/{name}"), OFlags::from_bits_retain(flags as u32) & OFlags::RWMODE);
        theirs.send(&(), &[file.ok_or(Errno::ACCESS)?.as_fd()]).map_err(|_| Errno::IO)
    });
    opened.ok().and_then(|()| ours.wait::<()>(None)?.1.pop())
}
