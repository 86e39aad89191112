//! What a host cannot enforce.

use super::Host;
use crate::error::{Result, error};
use crate::policy::{Gap, Isolation, Network, Policy, Role, name_of};

/// Whoever asks for `--isolation landlock` accepts these.
const OF_LANDLOCK_ALONE: [Gap; 4] =
    [Gap::BaseGuards, Gap::SurvivingProcesses, Gap::HostMetadata, Gap::SubagentLimits];

/// It is Landlock's file rules that close the last two.
pub const OF_INNER_SANDBOX: [Gap; 3] = [Gap::InnerSandbox, Gap::Truncate, Gap::PathnameSockets];

/// The gaps that the kernel leaves, whatever the policy.
pub fn of_kernel(landlock_abi: u32) -> impl Iterator<Item = Gap> {
    let closed_by = [(Gap::Truncate, 3), (Gap::AbstractSockets, 6), (Gap::PathnameSockets, 9)];
    closed_by.into_iter().filter(move |&(_, abi)| landlock_abi < abi).map(|(gap, _)| gap)
}

/// The gaps that a run under `policy` has.
pub fn of_run(policy: &Policy, host: &Host) -> Vec<Gap> {
    let matters = |gap: &Gap| *gap != Gap::AbstractSockets || policy.authority.network.value == Network::Host;
    let mut gaps: Vec<_> = of_kernel(host.landlock_abi).filter(matters).collect();
    if policy.authority.isolation.value == Isolation::Landlock {
        // The filter shuts off unix sockets where Landlock cannot.
        gaps.retain(|gap| *gap == Gap::Truncate);
        gaps.extend((host.landlock_abi < 6).then_some(Gap::HostSignals).into_iter().chain(OF_LANDLOCK_ALONE));
    }
    if policy.authority.allow_inner_sandbox.value {
        gaps.retain(|gap| !OF_INNER_SANDBOX.contains(gap));
        gaps.extend(OF_INNER_SANDBOX);
    }
    gaps.extend(
        Some(Gap::SetgidFiles)
            .filter(|gap| (host.is_root() || host.gid == 0) && policy.authority.accepted_gaps.contains(gap)),
    );
    let mut system =
        policy.authority.grants.iter().filter(|(_, grant)| grant.role == Role::System).map(|(path, _)| path);
    let is_owned = |path: &crate::paths::RealPath| {
        !path.starts_with("/etc")
            && !path.starts_with("/sys")
            && path.is_dir()
            && !host.id_mapped.iter().any(|top| path.starts_with(top))
    };
    if host.is_root() && system.any(is_owned) {
        gaps.push(Gap::RootOnlyFiles);
    }
    gaps
}

/// What is open, and what would close it.
pub fn describe(gap: Gap) -> (&'static str, &'static str) {
    const FULL: &str = "use full isolation";
    match gap {
        Gap::AbstractSockets => {
            ("the host's abstract unix sockets can be reached", "use Linux 6.12 or later, or --net none")
        }
        Gap::PathnameSockets => (
            "a host socket inside a grant can be connected to",
            "use Linux 7.1 or later and no inner sandbox, or --hide the socket",
        ),
        Gap::Truncate => (
            "a file passed read-only as a descriptor can be truncated",
            "use Linux 6.2 or later and no inner sandbox, or pass a pipe",
        ),
        Gap::RootOnlyFiles => (
            "root can read root-only files in system directories other than /etc",
            "run as an ordinary user, or on a file system with id-mapped mounts",
        ),
        Gap::HostSignals => {
            ("the caller's other processes can be signalled", "use Linux 6.12 or later, or full isolation")
        }
        Gap::BaseGuards => (
            "git's hooks and the rest of base's protect list are writable, and a change is only reported",
            FULL,
        ),
        Gap::SurvivingProcesses => ("processes live on if the run's init is killed", FULL),
        Gap::HostMetadata => (
            "the host's processes and file names show, and the modes and times of the caller's files can be changed",
            FULL,
        ),
        Gap::SubagentLimits => ("sub-agents are not queued, and nothing makes them keep to max_depth", FULL),
        Gap::InnerSandbox => (
            "the command can mount, so its files are confined by the mounts alone, without Landlock",
            "turn the agent's own sandbox off, and leave --allow-inner-sandbox out",
        ),
        Gap::SetgidFiles => ("the command can leave setgid files of the root group", "do not accept it"),
        Gap::DirectoryFd => (
            "a directory passed as a descriptor leads around hide and protect, and to the modes of any file",
            "--grant the directory instead",
        ),
    }
}

pub fn is_accepted(policy: &Policy, gap: Gap) -> bool {
    policy.authority.accepted_gaps.contains(&gap)
        || OF_LANDLOCK_ALONE.contains(&gap)
        || gap == Gap::InnerSandbox
}

pub fn require_accepted(policy: &Policy, gaps: &[Gap]) -> Result<()> {
    if gaps.contains(&Gap::InnerSandbox) && gaps.contains(&Gap::DirectoryFd) {
        return Err(error!(
            "with an inner sandbox, a directory that is passed as a descriptor leads to every file"
        )
        .remedy("--grant the directory instead"));
    }
    let Some(gap) = gaps.iter().find(|gap| !is_accepted(policy, **gap)) else {
        return Ok(());
    };
    let (name, (what, remedy)) = (name_of(gap), describe(*gap));
    Err(error!("the policy does not accept the gap {name}: {what}").remedy(format!(
        "{remedy}; or accept it with: --accept-gap {name}{}",
        if policy.is_bounded() { " (if the parent and the ceiling do)" } else { "" }
    )))
}
