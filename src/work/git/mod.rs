//! Repositories in a run's work. One that the host has too is merged by its refs, index and objects, and
//! never file by file.

mod branch;
mod changes;
pub mod config;
#[cfg(test)]
pub mod fuzz;
mod guard;
pub mod harmless;
mod index;
mod launch;
mod merge;
mod refs;
mod scratch;
mod stale;
mod tracked;
mod update;

use std::ffi::OsStr;
use std::io;
use std::path::Path;

pub use self::branch::{check_branch_name, make_branch};
pub use self::changes::{RepositoryChanges, read_changes};
pub use self::guard::{Risk, push_warnings, risk};
pub use self::launch::note_launch;
pub use self::merge::{Merge, merge};
pub use self::scratch::{Scratch, is_sha256, merges_otherwise};
pub use self::tracked::Tracked;
pub use self::update::Update;
use super::tree::Tree;

/// The outermost `.git` that `path` is or lies in.
pub fn git_directory(path: &Path) -> Option<&Path> {
    path.ancestors()
        .filter(|above| above.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".git")))
        .last()
}

/// For a path in a git directory.
pub fn is_config(path: &Path) -> bool {
    path.ends_with("config") || path.ends_with("config.worktree")
}

pub fn is_repository(tree: &Tree, path: &Path) -> io::Result<bool> {
    Ok(tree.node(&path.join("HEAD"))?.is_some_and(|head| head.kind().is_file())
        && tree.has_directory(&path.join("objects"))?
        && tree.has_directory(&path.join("refs"))?)
}

/// Whether an entry of a git directory stores refs, the index or objects, or is what one git command
/// leaves for the next.
pub fn is_merged_by_meaning(name: &OsStr) -> bool {
    const STORAGE: [&str; 6] = ["HEAD", "index", "logs", "objects", "packed-refs", "refs"];
    const TRANSIENT: [&str; 11] = [
        "AUTO_MERGE",
        "COMMIT_EDITMSG",
        "FETCH_HEAD",
        "MERGE_MSG",
        "MERGE_RR",
        "ORIG_HEAD",
        "REBASE_HEAD",
        "SQUASH_MSG",
        "gc.log",
        "gc.pid",
        "packed-refs.new",
    ];
    let bytes = name.as_encoded_bytes();
    STORAGE.iter().chain(&TRANSIENT).any(|known| name == *known)
        || bytes.starts_with(b"sharedindex.")
        || bytes.ends_with(b".lock")
}
