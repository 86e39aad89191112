//! Telling from a call's arguments whether it will be denied.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::memory;
use crate::confine::observed::{Intent, Observed, WRITES};
use crate::mounts::calls::{file_type, is_read_only, mount_at, open};
use crate::paths::RealPath;
use crate::policy::trace::Tracer;
use crate::policy::{Policy, Verdict};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attempt {
    pub path: RealPath,
    pub operation: Operation,
    /// It fails for lack of this path, so it is a denial only if that exists outside.
    pub lacks: Option<RealPath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Operation {
    Look,
    Read,
    Write,
    /// Remove the name, or put another file under it.
    Unlink,
}

pub fn predict(
    view: &OwnedFd,
    policy: &Policy,
    pid: u32,
    observed: &Observed,
    arguments: &[u64; 6],
) -> Option<Attempt> {
    let &Observed(_, intent, directory, name) = observed;
    let named = named_path(pid, directory.map(|index| arguments[index] as i32), arguments[name])?;
    let (tracer, root) = (Tracer::default(), RealPath::new("/"));
    let path = match intent {
        Intent::Create | Intent::Remove | Intent::Replace => {
            tracer.trace(&root, named.parent()?).real.join(named.file_name()?)
        }
        _ => tracer.trace(&root, &named).real,
    };
    // These lead through /proc/self, which to us is another process.
    if [&named, &*path]
        .iter()
        .any(|path| path.starts_with("/proc") || path.starts_with("/dev") && !path.starts_with("/dev/shm"))
    {
        return None;
    }
    let (nearest, found) =
        path.ancestors().find_map(|above| Some((above, open(view, &RealPath::new(above)).ok()?)))?;
    let (exists, verdict) = (nearest == &*path, policy.verdict(&path));
    let is_directory = file_type(&found).ok()?.is_dir();
    let flags = match intent {
        Intent::Open(index) => arguments[index] as i32,
        Intent::Overwrite => libc::O_WRONLY | libc::O_CREAT,
        _ => 0,
    };
    let has = |flag| flags & flag == flag;
    let creates = !exists && (has(libc::O_CREAT) || matches!(intent, Intent::Create | Intent::Replace));
    let operation = match intent {
        // These fail under any policy.
        _ if !exists && !is_directory => return None,
        _ if exists && (intent == Intent::Create || has(libc::O_CREAT | libc::O_EXCL)) => return None,
        _ if exists && is_directory && flags & WRITES != 0 && !has(libc::O_TMPFILE) => return None,
        _ if creates => Operation::Write,
        Intent::Look => Operation::Look,
        Intent::Open(_) if flags & WRITES & !libc::O_CREAT == 0 => Operation::Read,
        Intent::Remove | Intent::Replace => Operation::Unlink,
        _ => Operation::Write,
    };
    let needed = if creates { path.join("..") } else { path.clone() };
    let is_missing = !nearest.starts_with(&needed);
    let lacks = match verdict {
        Verdict::Hidden(at, _) if nearest.starts_with(at) => None,
        Verdict::Outside | Verdict::Private(_) if is_missing => Some(needed),
        _ if is_missing || operation <= Operation::Read => return None,
        // A file with a grant of its own is a mount. Renaming onto such a directory is how `mv` probes.
        Verdict::Granted(at, _)
            if operation == Operation::Unlink && *at == path && mount_at(&found).is_some() =>
        {
            (intent == Intent::Remove || !is_directory).then_some(None)?
        }
        _ if is_read_only(&found).ok()? => None,
        _ => return None,
    };
    Some(Attempt { path, operation, lacks })
}

/// The absolute path that a call names.
fn named_path(pid: u32, directory: Option<i32>, address: u64) -> Option<PathBuf> {
    let name = memory::read_text(pid, address).ok().filter(|name| !name.is_empty())?;
    let start = match directory {
        _ if name.starts_with(b"/") => PathBuf::new(),
        None | Some(libc::AT_FDCWD) => std::fs::read_link(format!("/proc/{pid}/cwd")).ok()?,
        Some(fd) => std::fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?,
    };
    Some(start.join(OsStr::from_bytes(&name)))
        .filter(|path| path.is_absolute() && path.as_os_str().len() < libc::PATH_MAX as usize)
}
