//! Moving the directories of `home.lazy_cache` that a run has made to the project's store.

use std::io;
use std::path::Path;

use rustix::fs::{RenameFlags, renameat_with};

use super::{Run, make_private, open_directory};
use crate::paths::RealPath;
use crate::policy::Policy;

/// Call it once the command has ended. A failure costs the next run only a download.
pub fn keep_lazy_caches(policy: &Policy, run: &Run) {
    for path in policy.options.lazy_caches.keys() {
        let (Some(kept), Ok(rest)) = (policy.cache_of(path), path.strip_prefix(&policy.authority.home))
        else {
            continue;
        };
        if let Err(cause) = keep(run, rest, &kept) {
            tracing::debug!("{path} is not kept for the next run: {}", crate::error::reason(cause));
        }
    }
}

fn keep(run: &Run, in_home: &Path, kept: &RealPath) -> io::Result<()> {
    let (Some(above), Some(name)) = (in_home.parent(), in_home.file_name()) else { return Ok(()) };
    // The command chose all that is in its home, so no link there is followed.
    let parent =
        open_directory(&run.directory, "home").and_then(|home| above.iter().try_fold(home, open_directory));
    let Some(parent) = parent.ok().filter(|parent| open_directory(parent, name).is_ok()) else {
        return Ok(());
    };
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
