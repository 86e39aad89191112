//! Landlock, the layer that holds where the mount view is bypassed.

use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, make_bitflags,
};
use rustix::fs::{FileType, OFlags};

use crate::error::{Cannot, Error, Result, error};
use crate::protocol::plan::Rights;

const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{Execute | ReadFile | ReadDir});
const USE: BitFlags<AccessFs> =
    make_bitflags!(AccessFs::{ReadFile | ReadDir | WriteFile | Truncate | IoctlDev});
/// No device nodes, and no `ResolveUnix`: the command's own sockets work without that right, and
/// a host socket that lies in a grant is not part of the grant.
const WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    Execute | ReadFile | ReadDir | WriteFile | Truncate | Refer
        | RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym
});

pub struct Ruleset {
    rules: RulesetCreated,
    abi: ABI,
    /// What no further rule gives.
    withheld: BitFlags<AccessFs>,
}

fn failure(cause: impl std::fmt::Display) -> Error {
    error!("cannot set up Landlock: {cause}")
}

impl Ruleset {
    /// Handles every file right and scope of `abi`. Ports are left to the network namespace.
    pub fn new(abi: u32) -> Result<Self> {
        let abi = ABI::from(abi.cast_signed());
        let create = || -> Result<RulesetCreated, RulesetError> {
            let ruleset = landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
            let ruleset = ruleset.handle_access(AccessFs::from_all(abi))?;
            let scopes = Scope::from_all(abi);
            if scopes.is_empty() { ruleset } else { ruleset.scope(scopes)? }.create()
        };
        Ok(Self { rules: create().map_err(failure)?, abi, withheld: BitFlags::EMPTY })
    }

    /// Makes a view's root the only place that gives the right to execute. A rule for a grant would hold in
    /// the host's mounts too, where `/proc/self/exe` leads, and a program can change the mode of its own file.
    pub fn allow_root(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        self.add(fd, AccessFs::ReadDir | AccessFs::Execute).map(|()| self.withheld = AccessFs::Execute.into())
    }

    pub fn allow(&mut self, fd: BorrowedFd<'_>, rights: Rights) -> Result<()> {
        let rights = match rights {
            Rights::List => AccessFs::ReadDir.into(),
            Rights::Read => READ,
            Rights::Write => WRITE,
            Rights::Use => USE,
            Rights::Connect if self.abi < ABI::V9 => return Ok(()),
            Rights::Connect => AccessFs::ResolveUnix.into(),
        };
        self.add(fd, rights & !self.withheld)
    }

    /// Lets the command open again, as `/dev/stdout` does, a file that it holds, in the same mode.
    pub fn allow_reopening(&mut self, fd: BorrowedFd<'_>) {
        let (Ok(flags), Ok(stat)) = (rustix::fs::fcntl_getfl(fd), rustix::fs::fstat(fd)) else { return };
        if flags.contains(OFlags::PATH) || FileType::from_raw_mode(stat.st_mode).is_dir() {
            return;
        }
        let mode = flags & OFlags::RWMODE;
        let mut rights = BitFlags::EMPTY;
        rights.set(AccessFs::ReadFile, mode != OFlags::WRONLY);
        rights.set(AccessFs::WriteFile | AccessFs::Truncate, mode != OFlags::RDONLY);
        // Pipes and sockets take no rule, and need none.
        let _ = self.add(fd, rights);
    }

    fn add(&mut self, fd: BorrowedFd<'_>, rights: BitFlags<AccessFs>) -> Result<()> {
        let kind = FileType::from_raw_mode(rustix::fs::fstat(fd).cannot("inspect a mount")?.st_mode);
        let possible = if kind.is_dir() { AccessFs::from_all } else { AccessFs::from_file }(self.abi);
        (&mut self.rules).add_rule(PathBeneath::new(fd, rights & possible)).map(drop).map_err(failure)
    }

    /// Confines the calling process, and sets `no_new_privs`.
    pub fn enforce(&self) -> Result<()> {
        let status = self.rules.try_clone().map_err(failure)?.restrict_self().map_err(failure)?;
        let is_whole = status.ruleset == RulesetStatus::FullyEnforced && status.no_new_privs;
        is_whole.then_some(()).ok_or_else(|| failure("the kernel enforces only part of the rules"))
    }
}
