//! Landlock without its file rules, under which no process can mount.

use landlock::{ABI, Access, CompatLevel, Compatible, RulesetAttr, Scope};

use crate::error::{Cannot, Result, error};

/// Keeps the caller from signalling, tracing or reaching the abstract sockets of any process but its own
/// descendants, and sets `no_new_privs`. Before Linux 6.12 only the latter is possible.
pub fn enforce(abi: u32) -> Result<()> {
    let scopes = Scope::from_all(ABI::from(abi.cast_signed()));
    if scopes.is_empty() {
        return rustix::thread::set_no_new_privs(true).cannot("give up new privileges");
    }
    let ruleset = landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let enforced = ruleset.scope(scopes).and_then(|ruleset| ruleset.create()?.restrict_self());
    enforced.map(drop).map_err(|cause| error!("cannot set up Landlock: {cause}"))
}
