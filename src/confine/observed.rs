//! The calls that the observer is shown, and the filter that announces them.

use libc::*;

use super::filter::{FCHMODAT2, jump, portable, statement};
use crate::protocol::plan::Program;

#[cfg(target_arch = "x86_64")]
pub const RENAMEAT: c_long = SYS_renameat;
/// The kernel has it, and `rename` in the C library calls it, but the libc crate gives it no name.
#[cfg(target_arch = "aarch64")]
pub const RENAMEAT: c_long = 38;

/// What a call wants with a path.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    /// As the flags in this argument say.
    Open(usize),
    Change,
    /// Makes a file, or empties the one that is there.
    #[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "it has no `creat`"))]
    Overwrite,
    Create,
    Remove,
    /// The new name of a rename, which may exist or not.
    Replace,
    Look,
}

/// A call, and one of its paths: the argument with the directory, if any, and the one with the name.
pub struct Observed(pub c_long, pub Intent, pub Option<usize>, pub usize);

pub const WRITES: c_int = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;

#[rustfmt::skip]
pub const OBSERVED: &[Observed] = {
    use Intent::*;
    &[
        Observed(SYS_openat, Open(2), Some(0), 1),
        Observed(SYS_truncate, Change, None, 0),
        Observed(SYS_fchmodat, Change, Some(0), 1),
        Observed(FCHMODAT2, Change, Some(0), 1),
        Observed(SYS_fchownat, Change, Some(0), 1),
        Observed(SYS_utimensat, Change, Some(0), 1),
        Observed(SYS_mkdirat, Create, Some(0), 1),
        Observed(SYS_mknodat, Create, Some(0), 1),
        Observed(SYS_symlinkat, Create, Some(1), 2),
        Observed(SYS_linkat, Create, Some(2), 3),
        Observed(SYS_unlinkat, Remove, Some(0), 1),
        Observed(RENAMEAT, Remove, Some(0), 1), Observed(RENAMEAT, Replace, Some(2), 3),
        Observed(SYS_renameat2, Remove, Some(0), 1), Observed(SYS_renameat2, Replace, Some(2), 3),
        Observed(SYS_newfstatat, Look, Some(0), 1),
        Observed(SYS_statx, Look, Some(0), 1),
        Observed(SYS_faccessat, Look, Some(0), 1),
        Observed(SYS_faccessat2, Look, Some(0), 1),
        #[cfg(target_arch = "x86_64")] Observed(SYS_open, Open(1), None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_creat, Overwrite, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_chmod, Change, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_chown, Change, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_mkdir, Create, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_mknod, Create, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_symlink, Create, None, 1),
        #[cfg(target_arch = "x86_64")] Observed(SYS_link, Create, None, 1),
        #[cfg(target_arch = "x86_64")] Observed(SYS_unlink, Remove, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_rmdir, Remove, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_rename, Remove, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_rename, Replace, None, 1),
        #[cfg(target_arch = "x86_64")] Observed(SYS_stat, Look, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_lstat, Look, None, 0),
        #[cfg(target_arch = "x86_64")] Observed(SYS_access, Look, None, 0),
    ]
};

/// A filter to stack on the enforcing one, whose refusals, of foreign ABIs too, take precedence.
pub fn filter(only_writes: bool) -> Program {
    let (announce, allow) =
        (statement(BPF_RET, SECCOMP_RET_USER_NOTIF), statement(BPF_RET, SECCOMP_RET_ALLOW));
    let mut program = vec![statement(BPF_LD | BPF_W | BPF_ABS, 0)];
    for &Observed(call, intent, ..) in OBSERVED {
        let body = match (only_writes, intent) {
            (true, Intent::Look) => continue,
            (true, Intent::Open(flags)) => {
                let load_flags = statement(BPF_LD | BPF_W | BPF_ABS, 16 + 8 * flags as u32);
                vec![load_flags, jump(BPF_JSET, WRITES as u32, 0, 1), announce.clone(), allow.clone()]
            }
            _ => vec![announce.clone()],
        };
        program.push(jump(BPF_JEQ, call as u32, 0, body.len() as u8));
        program.extend(body);
    }
    program.push(allow);
    portable(program)
}

#[rustfmt::skip]
const BROKERED: &[c_long] = &[
    SYS_mount, SYS_unlinkat, RENAMEAT, SYS_renameat2,
    #[cfg(target_arch = "x86_64")] SYS_unlink,
    #[cfg(target_arch = "x86_64")] SYS_rmdir,
    #[cfg(target_arch = "x86_64")] SYS_rename,
];

/// The start of a filter, which announces the calls that the broker of an inner sandbox makes. The rest
/// is [`filter`] or [`nothing`].
pub fn brokered(with_id_maps: bool) -> Program {
    let announce = statement(BPF_RET, SECCOMP_RET_USER_NOTIF);
    let load = |offset| statement(BPF_LD | BPF_W | BPF_ABS, offset);
    let mut program = vec![load(0)];
    for &call in BROKERED {
        program.extend([jump(BPF_JEQ, call as u32, 0, 1), announce.clone()]);
    }
    for &Observed(call, intent, ..) in OBSERVED.iter().filter(|_| with_id_maps) {
        let Intent::Open(flags) = intent else { continue };
        // An id map is opened for writing and never created, which leaves most other opens out.
        program.extend([
            load(0),
            jump(BPF_JEQ, call as u32, 0, 4),
            load(16 + 8 * flags as u32),
            jump(BPF_JSET, O_CREAT as u32, 2, 0),
            jump(BPF_JSET, (O_WRONLY | O_RDWR) as u32, 0, 1),
            announce.clone(),
        ]);
    }
    portable(program)
}

pub fn nothing() -> Program {
    portable(vec![statement(BPF_RET, SECCOMP_RET_ALLOW)])
}
