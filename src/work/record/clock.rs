//! Making sure that no later change to a file can seem older than a run's launch.
//!
//! Linux dates files by a clock that lags by up to a tick, which is 1 to 10 ms. Since 6.13, a file whose
//! time has been asked for gets the exact time at its next change, and no file gets an earlier one after
//! that. So changing one such file moves the clock forward, and there is nothing to wait for.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{FsWord, MemfdFlags, Mode, fchmod, fstat, memfd_create, statfs};
use rustix::time::ClockId;

use crate::paths::RealPath;
use crate::work::tree::Time;

/// ext4, XFS, Btrfs and tmpfs. Other file systems, such as ZFS, may read the lagging clock directly.
const WITH_SHARED_CLOCK: [FsWord; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994];

/// Returns when a change in any of `directories` would be dated after `launch`.
pub fn pass(launch: Time, directories: &[RealPath]) {
    let shares_clock =
        |path: &RealPath| statfs(&**path).is_ok_and(|found| WITH_SHARED_CLOCK.contains(&found.f_type));
    let can_advance = directories.iter().all(shares_clock);
    let file = can_advance.then(|| memfd_create("clock", MemfdFlags::CLOEXEC).ok()).flatten();
    // The bound is for a clock that is set back.
    for _ in 0..100 {
        if file.as_ref().and_then(advance).unwrap_or_else(|| Time::now(ClockId::RealtimeCoarse)) > launch {
            break;
        }
        std::thread::sleep(Duration::from_micros(250));
    }
}

/// Changes `file`, and returns the time that it got.
fn advance(file: &OwnedFd) -> Option<Time> {
    let changed = fstat(file).and_then(|_| fchmod(file, Mode::RUSR)).and_then(|()| fstat(file)).ok()?;
    Some(Time { seconds: changed.st_ctime, nanoseconds: changed.st_ctime_nsec.cast_signed() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::work::tree::Node;

    #[test]
    fn a_file_that_is_made_straight_afterwards_counts_as_changed() {
        let directory = tempfile::tempdir().unwrap();
        for name in 0..200 {
            let launch = Time::now(ClockId::Realtime);
            pass(launch, &[RealPath::new(directory.path())]);
            let file = std::fs::File::create(directory.path().join(name.to_string())).unwrap();
            assert!(Node::of(&file.metadata().unwrap()).changed_since(launch));
        }
    }
}
