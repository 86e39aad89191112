//! The last steps of confinement, which take no privilege.

use std::os::fd::AsFd;

use crate::confine::{scopes, seccomp};
use crate::error::{Cannot, Result};
use crate::init::command::Confined;

pub fn install(sandbox: &Confined<'_>) -> Result<()> {
    let brokered = &sandbox.bounds.brokered;
    if brokered.is_some() {
        scopes::enforce(sandbox.config.landlock_abi)?;
    }
    if let Some(observer) = sandbox.observer {
        let program = brokered.iter().chain(&sandbox.launch.plan.observed).flatten().copied().collect();
        let listener = crate::sys::notify::install(&seccomp::instructions(&program));
        listener.and_then(|listener| observer.send(&(), &[listener.as_fd()])).cannot("watch the command")?;
    }
    // The outermost first, and after all else: a filter can make a later call only seem to succeed.
    sandbox.bounds.filters.iter().try_for_each(seccomp::install)
}
