//! All that init needs to build a sandbox. Whoever sends it has made every decision.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::paths::RealPath;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    Read,
    Write,
}

/// A seccomp program. Each instruction is its code, its two jumps and its constant.
pub type Program = Vec<(u16, u8, u8, u32)>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Parents come before their children.
    pub steps: Vec<Step>,
    pub guards: Vec<Guard>,
    pub working_dir: RealPath,
    pub own_network: bool,
    /// The loopback ports to listen on for the proxy, and whether for IPv6 too. None if there is no proxy.
    pub proxy_ports: Option<Vec<(u16, bool)>>,
    /// In proxy mode.
    pub redirection: Option<Redirection>,
    pub filter: Program,
    /// Announces calls to the observer, for `--watch` and `learn`.
    pub observed: Option<Program>,
    /// For an inner sandbox: what goes before `observed`. The command then has no Landlock rules for files.
    pub brokered: Option<Program>,
    pub timeout: Option<Duration>,
    /// For a sub-agent that is to have a cgroup of its own: its `Limits`, encoded. Init only hands them on.
    pub limits: Option<Vec<u8>>,
    pub tmpfs_bytes: u64,
    pub max_concurrent: u32,
    pub max_depth: u32,
}

/// What leads to the proxy besides its own port and the stand-in addresses.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Redirection {
    /// Each range, as its first address and the length of its prefix.
    pub routes: Vec<(std::net::IpAddr, u8)>,
    /// There is no `resolv.conf` to cover, so resolvers ask 127.0.0.1.
    pub resolves_on_loopback: bool,
}

/// One change to the view.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub path: RealPath,
    pub action: Action,
    /// Landlock's rule for what this step puts at `path`.
    pub rule: Option<Rights>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// With the sticky bit if it leads to a writable grant, so that what turns up in it may be work.
    Directory {
        mode: u16,
    },
    /// An empty file that nobody can open, to mount on.
    Placeholder,
    Link(OsString),
    File(Vec<u8>),
    /// A read-only file of ours, mounted over whatever is there.
    Substitute(Vec<u8>),
    /// A tree from outside the view.
    Bind {
        from: RealPath,
        access: Access,
        directory: bool,
    },
    /// A directory from outside that the sandbox has to itself, such as its home.
    Private {
        from: RealPath,
    },
    Tmpfs,
    Socket,
    Device,
    /// Mounts a path on itself, so that it cannot be renamed away from what it guards.
    Pin,
    Protect,
    Hide,
    /// Hides a directory in which later steps show something.
    HideAllBut,

    // A sub-agent's plan can have none of the rest.
    /// Nothing but the step's rule, on a path of the host's.
    Allow,
    /// Covers the path outside the view, so that every tree taken from it afterwards is the overlay's.
    Overlay {
        upper: RealPath,
        work: RealPath,
    },
    /// A system directory through an id map that leaves root out. The supervisor sends the tree.
    BindIdMapped,
    Proc(Access),
    Devpts,

    /// Mounts the link or file that is at this path of the view over a file. A sub-agent's plan can have it.
    Redirect(RealPath),
}

/// What a Landlock rule allows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rights {
    List,
    Read,
    Write,
    /// Read and write what exists, and create nothing.
    Use,
    Connect,
}

/// The guarded paths in one mounted grant, which the host may replace while the sandbox runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Guard {
    pub grant: RealPath,
    /// Each with the grant as its root. No action: the path was absent, and is only reported if it appears.
    pub paths: Vec<(RealPath, Option<Action>)>,
}

/// How a directory is added to a running sandbox.
#[derive(Serialize, Deserialize)]
pub struct GrantPlan {
    /// What the sandbox can do there afterwards.
    pub access: Access,
    /// The view has the directory already, so there is nothing to mount.
    pub is_in_view: bool,
    /// A read-only grant that covers the directory.
    pub read_only_above: Option<RealPath>,
    /// Gives the hidden directory around it a cover that can be entered.
    pub cover: Option<Step>,
    pub steps: Vec<Step>,
    /// What a guard leaves out. A bind takes these from the directory, and anything else from the view.
    pub exceptions: Vec<RealPath>,
    pub guards: Vec<Guard>,
}
