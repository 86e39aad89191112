//! Letting the kernel free a run's directories after we have exited.
//!
//! Removing a directory is quick, but whoever drops the last reference to it waits until its block
//! is free. On a disk that discards at once, as those of many virtual machines do, a launch takes
//! 8 to 15% longer without this module. A Landlock rule is a reference that takes no descriptor, and
//! the kernel drops a process's rules in the background.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;

use landlock::{AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr};
use rustix::fs::{Mode, OFlags};

/// One that files and directories can both have, and that a supervisor does not use at its exit.
const RIGHT: AccessFs = AccessFs::Execute;

/// References to files and directories that are about to lose their names. Dropping it frees them at once,
/// and any failure here costs only that time.
#[derive(Default)]
pub struct DeferredFree(Option<RefCell<RulesetCreated>>);

impl DeferredFree {
    pub(super) fn new() -> Self {
        Self(Ruleset::default().handle_access(RIGHT).and_then(Ruleset::create).ok().map(RefCell::new))
    }

    pub(super) fn hold(&self, parent: &OwnedFd, name: &OsStr) {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        if let Some(rules) = &self.0
            && let Ok(found) = rustix::fs::openat(parent, name, flags, Mode::empty())
        {
            let _ = (&mut *rules.borrow_mut()).add_rule(PathBeneath::new(found, RIGHT));
        }
    }

    /// Only as the last thing before exit: the process can mount nothing afterwards.
    pub fn leave_to_kernel(self) {
        let _ = self.0.map(|rules| rules.into_inner().restrict_self());
    }
}
