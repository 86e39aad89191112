//! What a host cannot enforce.

use super::Host;
use crate::error::{Result, error};
use crate::policy::{Gap, Network, Policy, Role, name_of};

/// The gaps that the kernel leaves, whatever the policy.
pub fn of_kernel(landlock_abi: u32) -> impl Iterator<Item = Gap> {
    let closed_by = [(Gap::Truncate, 3), (Gap::AbstractSockets, 6), (Gap::PathnameSockets, 9)];
    closed_by.into_iter().filter(move |&(_, abi)| landlock_abi < abi).map(|(gap, _)| gap)
}

/// The gaps that a run under `policy` has.
pub fn of_run(policy: &Policy, host: &Host) -> Vec<Gap> {
    let matters = |gap: &Gap| *gap != Gap::AbstractSockets || policy.network.value == Network::Host;
    let mut gaps: Vec<_> = of_kernel(host.landlock_abi).filter(matters).collect();
    let mut system =
        policy.grants.iter().filter(|(_, grant)| grant.role == Role::System).map(|(path, _)| path);
    let is_owned = |path: &crate::policy::path::RealPath| {
        !path.starts_with("/etc")
            && !path.starts_with("/sys")
            && path.is_dir()
            && !host.disowned.iter().any(|top| path.starts_with(top))
    };
    if host.is_root() && system.any(is_owned) {
        gaps.push(Gap::RootOnlyFiles);
    }
    gaps
}

/// What is open, and what would close it.
pub fn describe(gap: Gap) -> (&'static str, &'static str) {
    match gap {
        Gap::AbstractSockets => {
            ("the host's abstract unix sockets can be reached", "use Linux 6.12 or later, or --net none")
        }
        Gap::PathnameSockets => (
            "a host socket inside a grant can be connected to",
            "use Linux 7.1 or later, or --hide the socket",
        ),
        Gap::Truncate => (
            "a file passed read-only as a descriptor can be truncated",
            "use Linux 6.2 or later, or pass a pipe",
        ),
        Gap::RootOnlyFiles => (
            "root can read root-only files in system directories other than /etc",
            "run as an ordinary user, or on a file system with id-mapped mounts",
        ),
        Gap::DirectoryFd => (
            "a directory passed as a descriptor leads around hide and protect, and to the modes of any file",
            "--grant the directory instead",
        ),
    }
}

pub fn require_accepted(policy: &Policy, gaps: &[Gap]) -> Result<()> {
    let Some(gap) = gaps.iter().find(|gap| !policy.accepted_gaps.contains(gap)) else {
        return Ok(());
    };
    let (name, (what, remedy)) = (name_of(gap), describe(*gap));
    Err(error!("the policy does not accept the gap {name}: {what}")
        .remedy(format!("{remedy}; or accept it with: --accept-gap {name}")))
}
