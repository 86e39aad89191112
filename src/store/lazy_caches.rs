//! Moving the directories of `home.lazy_cache` that a run has made to the project's store.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, RenameFlags, renameat_with, statat};

use super::{Run, make_private, open_directory};
use crate::paths::RealPath;
use crate::policy::Policy;

/// Call it once the command has ended. A failure costs the next run only a download.
pub fn keep_lazy_caches(policy: &Policy, run: &Run) {
    let Ok(home) = open_directory(&run.directory, "home") else { return };
    for path in policy.options.lazy_caches.keys() {
        let is_made = |rest: &&Path| statat(&home, *rest, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        let Some(rest) = path.strip_prefix(&policy.authority.home).ok().filter(is_made) else { continue };
        let Some(kept) = policy.cache_of(path) else { continue };
        if let Err(cause) = keep(&home, rest, &kept) {
            tracing::debug!("{path} is not kept for the next run: {}", crate::error::reason(cause));
        }
    }
}

fn keep(home: &OwnedFd, in_home: &Path, kept: &RealPath) -> io::Result<()> {
    let (Some(above), Some(name)) = (in_home.parent(), in_home.file_name()) else { return Ok(()) };
    // The command chose all that is in its home, so no link there is followed.
    let parent = above.iter().try_fold(home.try_clone()?, open_directory)?;
    open_directory(&parent, name)?;
    let destination = kept.join("..");
    make_private(&destination)?;
    let destination = crate::file::open_directory_unfollowed(&destination)?;
    match renameat_with(&parent, name, &destination, name, RenameFlags::NOREPLACE) {
        // Another run was first.
        Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
        // As across mounts, where a sub-agent's always is. The next run then mounts it, and fills it for good.
        Err(cause) => make_private(kept).and(Err(cause.into())),
    }
}
