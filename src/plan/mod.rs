//! A policy and the facts of a host, turned into ordered steps. `explain` prints the same plan
//! that a launch carries out.

pub mod filter;
pub mod gaps;
mod mounts;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;

use rustix::fs::Stat;

pub use self::mounts::{EMPTY_DIRECTORY, EMPTY_FILE};
use crate::error::{Result, error, reason};
use crate::policy::path::RealPath;
use crate::policy::{Access, Network, Policy};

/// Landlock's first version forbids every rename between directories.
const OLDEST_LANDLOCK: u32 = 2;

/// What a plan depends on besides the policy.
#[derive(Clone, Debug)]
pub struct Host {
    pub landlock_abi: u32,
    pub uid: u32,
    pub gid: u32,
    /// The system directories in which a root caller owns nothing.
    pub disowned: BTreeSet<RealPath>,
    /// This program's file.
    pub program: RealPath,
}

impl Host {
    pub fn probe() -> Result<Self> {
        let program = std::env::current_exe()
            .map_err(|cause| error!("cannot find this program in /proc: {}", reason(cause)))?;
        Ok(Self {
            landlock_abi: landlock_abi()?,
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            disowned: BTreeSet::new(),
            program: RealPath::new(program),
        })
    }

    pub fn is_root(&self) -> bool {
        self.uid == 0
    }
}

pub fn landlock_abi() -> Result<u32> {
    match crate::sys::kernel::landlock_abi() {
        Ok(abi) if abi >= OLDEST_LANDLOCK => Ok(abi),
        Ok(_) => Err(error!("this kernel's Landlock is too old").remedy("use Linux 5.19 or later")),
        Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Err(error!("Landlock is turned off in this kernel").remedy("add `landlock` to the lsm= boot parameter"))
        }
        Err(cause) => Err(error!("Landlock is not available: {}", reason(cause)).remedy(
            "use Linux 5.19 or later with CONFIG_SECURITY_LANDLOCK; in a container, allow the landlock_* calls",
        )),
    }
}

#[derive(Debug)]
pub struct Plan {
    /// Parents come before their children.
    pub steps: Vec<Step>,
    /// Guarded paths that have nothing to mount on, because they do not exist.
    pub absent: Vec<RealPath>,
    pub own_network: bool,
    pub filter: filter::Filter,
    pub landlock_abi: u32,
}

/// One change to the view.
#[derive(Clone, Debug)]
pub struct Step {
    pub path: RealPath,
    pub action: Action,
    /// Landlock's rule for what this step puts at `path`.
    pub rule: Option<Rights>,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// `beside_work`: it leads to a writable grant, so what turns up in it may be somebody's work.
    Directory {
        beside_work: bool,
    },
    /// An empty file that nobody can open, to mount on.
    Placeholder,
    Link(OsString),
    /// A tree from outside the view.
    Bind {
        from: RealPath,
        access: Access,
        directory: bool,
    },
    /// A system directory in which root owns nothing. See [`Host::disowned`].
    BindDisowned,
    Device,
    /// Mounts a path on itself, so that it cannot be renamed away from what it guards.
    Pin,
    Protect,
    Hide,
    /// Hides a directory in which later steps show something.
    HideAllBut,
    Scratch,
    Proc(Access),
    Terminals,
}

/// What a Landlock rule allows.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rights {
    List,
    Read,
    Write,
    /// Read and write what exists, and create nothing.
    Use,
}

/// Looks at a path without following it.
pub type Inspect<'a> = &'a dyn Fn(&RealPath) -> io::Result<Stat>;

impl Plan {
    /// `run_dir` holds the private home and `/tmp`.
    pub fn new(policy: &Policy, host: &Host, run_dir: &RealPath, inspect: Inspect<'_>) -> Result<Self> {
        let (steps, absent) = mounts::lay_out(policy, host, run_dir, inspect)?;
        Ok(Self {
            steps,
            absent,
            own_network: policy.network.value != Network::Host,
            filter: filter::Filter { forbid_set_id: host.uid == 0 || host.gid == 0 },
            landlock_abi: host.landlock_abi,
        })
    }
}

/// The [`Inspect`] for a process without privileges, in its own view.
pub fn inspect_here(path: &RealPath) -> io::Result<Stat> {
    Ok(rustix::fs::lstat(&**path)?)
}
