//! The names of what a run may leave unenforced.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Something that a run cannot enforce. It is refused unless the policy accepts it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Gap {
    /// With the host's network, the host's abstract unix sockets can be reached.
    AbstractSockets,
    /// A host socket that lies inside a grant can be connected to.
    PathnameSockets,
    /// A file that is passed read-only as a descriptor can be truncated.
    Truncate,
    /// A root caller can read root-only files in system directories other than /etc.
    RootOnlyFiles,
    /// A directory that is passed as a descriptor leads around the mounts, so around hide and protect.
    DirectoryFd,
    /// A root caller can set the setgid bit, which work in setgid directories needs.
    SetgidFiles,
    /// With Landlock alone, the caller's other processes can be signalled.
    HostSignals,
    /// With Landlock alone, what `base` protects is only watched.
    BaseGuards,
    /// With Landlock alone, a process can outlive the run.
    SurvivingProcesses,
    /// With Landlock alone, the host's processes and file names show, and the caller's files' modes can be changed.
    HostMetadata,
    /// With Landlock alone, sub-agents are not queued.
    SubagentLimits,
    /// With `allow_inner_sandbox`, files are confined by the mounts alone, without Landlock.
    InnerSandbox,
}
