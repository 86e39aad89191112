//! Telling whether a live grant has covered a directory in a sub-agent's parent.
//!
//! A sub-agent's supervisor works by path in the parent's view. Once a grant is mounted over a private
//! directory there, the path leads to files of the host's that the sub-agent was never given.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Mode, OFlags};

use crate::paths::RealPath;
use crate::policy::Policy;

/// Where some directories were at the launch.
#[derive(Default)]
pub struct Locations(Vec<(RealPath, Location)>);

struct Location {
    mount: u64,
    inode: (u64, u64),
}

impl Locations {
    /// Empty for a top-level run, whose supervisor sees the host. A directory that is missing is noted
    /// by the nearest one above it.
    pub fn of(policy: &Policy, directories: impl IntoIterator<Item = RealPath>) -> Self {
        let directories = directories.into_iter().filter(|_| policy.authority.depth > 0);
        Self(directories.filter_map(|path| Location::of(&path).map(|found| (path, found))).collect())
    }

    /// A directory that was only replaced stays in its mount, and one that was granted again keeps its inode.
    pub fn covered(&self) -> impl Iterator<Item = &RealPath> {
        let is_covered = |(path, before): &&(RealPath, Location)| {
            Location::of(path).is_some_and(|now| now.mount != before.mount && now.inode != before.inode)
        };
        self.0.iter().filter(is_covered).map(|(path, _)| path)
    }
}

impl Location {
    fn of(path: &RealPath) -> Option<Self> {
        let at = |path| -> io::Result<Self> {
            let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let (mount, _) = crate::mounts::calls::mount_of(&opened)?;
            let found = File::from(opened).metadata()?;
            Ok(Self { mount, inode: (found.dev(), found.ino()) })
        };
        path.ancestors().find_map(|path| at(path).ok())
    }
}
