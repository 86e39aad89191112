//! Telling the user about files that make the host run code, where no mount could guard them.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::plan::Plan;
use crate::policy::path::RealPath;
use crate::policy::trace::is_locked_by_caller;
use crate::policy::{Access, Policy};

/// Past these, a file or directory is judged by its change time.
const MAX_BYTES: u64 = 1 << 20;
const MAX_ENTRIES: usize = 1000;

pub struct Alerts {
    /// Keyed, so that the command cannot aim for a collision.
    hasher: RandomState,
    /// Each path on the `alert` list, with its fingerprint at launch.
    watched: Vec<(RealPath, Option<u64>)>,
    /// Guarded paths that did not exist at launch, and have not been reported.
    absent: BTreeSet<RealPath>,
}

impl Alerts {
    pub fn new(policy: &Policy, plan: &Plan) -> Self {
        let hasher = RandomState::new();
        let writable =
            policy.alerts.keys().filter(|path| policy.verdict(path).access() == Some(Access::Write));
        let watched = writable.map(|path| (path.clone(), fingerprint(&hasher, path))).collect();
        Self { hasher, watched, absent: plan.absent.iter().cloned().collect() }
    }

    pub fn watch(&mut self, path: RealPath) {
        if self.watched.iter().all(|(watched, _)| *watched != path) {
            let before = fingerprint(&self.hasher, &path);
            self.watched.push((path, before));
        }
    }

    pub fn expect_absent(&mut self, path: RealPath) {
        self.absent.insert(path);
    }

    /// `repeat`: a full-screen program may wipe the warning, so it is given again at the end.
    pub fn appeared(&mut self, path: RealPath, repeat: bool) {
        tracing::warn!(
            "{path} is a guarded path, but it appeared during the run and so was not guarded; check it before you trust it"
        );
        if repeat {
            self.absent.insert(path);
        } else {
            self.absent.remove(&path);
        }
    }

    pub fn report(&mut self) {
        let paths = self.absent.iter().chain(self.watched.iter().map(|(path, _)| path));
        for path in paths.filter(|path| is_locked_by_caller(path)) {
            tracing::warn!(
                "{path} can make the host run code, and is behind a closed directory; check it before you trust it"
            );
        }
        for path in
            std::mem::take(&mut self.absent).into_iter().filter(|path| path.symlink_metadata().is_ok())
        {
            self.appeared(path, false);
        }
        for (path, before) in &self.watched {
            let what = match (before, fingerprint(&self.hasher, path)) {
                (before, after) if *before == after => continue,
                (None, _) => "created",
                (_, None) => "removed",
                _ => "changed",
            };
            tracing::warn!(
                "{path} was {what} during the run; it can make the host run code, so check it before you trust it"
            );
        }
    }
}

/// None if nothing is there.
fn fingerprint(keys: &RandomState, path: &Path) -> Option<u64> {
    path.symlink_metadata().ok()?;
    let mut hasher = keys.build_hasher();
    let mut pending = vec![path.to_owned()];
    let mut room = MAX_ENTRIES;
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        (&path, metadata.mode()).hash(&mut hasher);
        let listing = metadata.is_dir().then(|| entries(&path, room)).flatten();
        if let Some(listing) = listing {
            room -= listing.len();
            pending.extend(listing);
        } else if metadata.is_symlink() {
            fs::read_link(&path).ok().hash(&mut hasher);
        } else if let Some(bytes) =
            (metadata.is_file() && metadata.len() <= MAX_BYTES).then(|| content(&path)).flatten()
        {
            bytes.hash(&mut hasher);
        } else {
            (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()).hash(&mut hasher);
        }
    }
    Some(hasher.finish())
}

fn entries(directory: &Path, room: usize) -> Option<BTreeSet<std::path::PathBuf>> {
    let listing: BTreeSet<_> =
        fs::read_dir(directory).ok()?.flatten().take(room + 1).map(|entry| entry.path()).collect();
    (listing.len() <= room).then_some(listing)
}

fn content(path: &Path) -> Option<Vec<u8>> {
    let file =
        fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}
