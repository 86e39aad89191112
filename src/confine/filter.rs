//! The seccomp filter.
//!
//! The kernel runs a new filter once for every call number, so its depth is paid at each launch. A
//! binary search over ranges of numbers comes first; only the calls whose arguments matter go on to
//! the rules that seccompiler builds.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};

use crate::error::{Result, error};
use crate::protocol::plan::Program;

#[cfg(not(all(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64",
    target_endian = "little"
)))]
compile_error!("the seccomp filters are written for x86-64 and little-endian aarch64 alone");

// i386 and AArch32 have other values, so a call of theirs kills the process.
#[cfg(target_arch = "x86_64")]
const ARCH: (seccompiler::TargetArch, u32) = (seccompiler::TargetArch::x86_64, 0xc000_003e);
#[cfg(target_arch = "aarch64")]
const ARCH: (seccompiler::TargetArch, u32) = (seccompiler::TargetArch::aarch64, 0xc000_00b7);

// These have the same number on every architecture.
pub(super) const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const OPEN_TREE_ATTR: c_long = 467;
/// `file_setattr`. Later calls have not been looked at, so they answer ENOSYS.
const LAST_KNOWN: c_long = 469;
/// x32 shares x86-64's architecture and sets this bit in the number. No call of aarch64 has it.
const X32: u32 = 0x4000_0000;

/// Calls that answer EPERM, by what they would open up.
#[rustfmt::skip]
pub const DENIED: &[(&str, &[c_long])] = &[
    ("file handles", &[SYS_open_by_handle_at]),
    ("bpf", &[SYS_bpf]),
    ("keyrings", &[SYS_add_key, SYS_request_key, SYS_keyctl]),
    ("io_uring", &[SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register]),
    ("userfaultfd", &[SYS_userfaultfd]),
    ("perf", &[SYS_perf_event_open]),
    ("modules", &[SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_kexec_load, SYS_kexec_file_load]),
    ("administration", &[
        SYS_syslog, SYS_reboot, SYS_swapon, SYS_swapoff, SYS_acct, SYS_quotactl, SYS_quotactl_fd, SYS_vhangup,
    ]),
    #[cfg(target_arch = "x86_64")]
    ("hardware access", &[SYS_iopl, SYS_ioperm, SYS_modify_ldt]),
];

const OLD_MOUNT_CALLS: [c_long; 3] = [SYS_mount, SYS_umount2, SYS_pivot_root];
#[rustfmt::skip]
const NEW_MOUNT_CALLS: [c_long; 8] = [
    SYS_open_tree, SYS_move_mount, SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_fspick, SYS_mount_setattr,
    OPEN_TREE_ATTR,
];
/// The sizes of the attribute that holds a file's capabilities. A filter cannot read its name.
const FILE_CAPABILITY_BYTES: [u32; 2] = [20, 24];

const NEW_NAMESPACES: c_int =
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;
#[rustfmt::skip]
const IPC: [c_long; 13] = [
    SYS_shmget, SYS_shmat, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl,
    SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink,
];
/// Typing into a terminal, pasting into a console, taking the console, swapping the line discipline.
const TERMINAL_INJECTION: [Ioctl; 4] = [TIOCSTI, TIOCLINUX, TIOCCONS, TIOCSETD];

/// The calls that give a file a mode, with that argument's position.
#[rustfmt::skip]
const SET_MODE: &[(c_long, u8)] = &[
    (SYS_fchmod, 1), (SYS_fchmodat, 2), (FCHMODAT2, 2), (SYS_mknodat, 2), (SYS_openat, 3),
    #[cfg(target_arch = "x86_64")] (SYS_chmod, 1),
    #[cfg(target_arch = "x86_64")] (SYS_creat, 1),
    #[cfg(target_arch = "x86_64")] (SYS_mknod, 1),
    #[cfg(target_arch = "x86_64")] (SYS_open, 2),
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mounts {
    #[default]
    None,
    /// For an inner sandbox: only in ways that its broker sees.
    Brokered,
    /// For the broker.
    Any,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Filter {
    /// For root, whose setuid file in a grant would be a way to root for every user of the host.
    pub forbid_set_id: bool,
    /// The filter cannot tell a file from a directory, where the bit is harmless.
    pub allow_set_gid: bool,
    pub allow_userns: bool,
    /// Any mounts bring new namespaces with them.
    pub mounts: Mounts,
    // These three stand in for namespaces where there are none.
    pub forbid_network: bool,
    pub forbid_unix_sockets: bool,
    pub forbid_ipc: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Allow,
    Fail(c_int),
    Kill,
    /// Depends on the arguments.
    Inspect,
}

type Rules = BTreeMap<c_long, Vec<SeccompRule>>;

impl Filter {
    /// What the filter shuts off, in words.
    pub fn summary(self) -> Vec<&'static str> {
        let others = [
            (true, "vsock and other rare sockets"),
            (true, "terminal injection"),
            (true, "foreign ABIs"),
            (true, "other processes' limits"),
            (!self.allows_namespaces(), "new namespaces"),
            (self.forbid_set_id, if self.allow_set_gid { "setuid modes" } else { "setuid and setgid modes" }),
            (self.forbid_network, "network sockets"),
            (self.forbid_unix_sockets, "unix sockets but connected pairs"),
            (self.forbid_ipc, "System V and POSIX IPC"),
        ];
        ((self.mounts == Mounts::None).then_some("mounts").into_iter())
            .chain(DENIED.iter().map(|(name, _)| *name))
            .chain(others.into_iter().filter_map(|(on, name)| on.then_some(name)))
            .collect()
    }

    fn allows_namespaces(self) -> bool {
        self.allow_userns || self.mounts != Mounts::None
    }

    pub fn compile(self) -> Result<Program> {
        self.assemble().map(portable).map_err(|cause| error!("cannot build the seccomp filter: {cause}"))
    }

    fn assemble(self) -> Result<BpfProgram, seccompiler::BackendError> {
        let rules = self.rules()?;
        let mut program = vec![
            statement(BPF_LD | BPF_W | BPF_ABS, 4),
            jump(BPF_JEQ, ARCH.1, 1, 0),
            statement(BPF_RET, SECCOMP_RET_KILL_PROCESS),
            statement(BPF_LD | BPF_W | BPF_ABS, 0),
        ];
        program.extend(search(&self.ranges(&rules)));
        let inspect =
            SeccompFilter::new(rules, SeccompAction::Errno(EPERM as u32), SeccompAction::Allow, ARCH.0)?;
        program.extend(BpfProgram::try_from(inspect)?);
        Ok(program)
    }

    /// The arguments that these calls may have. With any others they answer EPERM.
    fn rules(self) -> Result<Rules, seccompiler::BackendError> {
        use SeccompCmpOp::{Eq, MaskedEq, Ne};
        // The kernel reads each of these arguments as 32 bits, so the upper half must not count.
        let compare =
            |index, op, value: u32| SeccompCondition::new(index, SeccompCmpArgLen::Dword, op, value.into());
        let only = |condition: Result<_, _>| SeccompRule::new(vec![condition?]);
        let no_bit = |index, mask: u32| only(compare(index, MaskedEq(mask.into()), 0)).map(|rule| vec![rule]);

        // No socket has AF_UNSPEC, but an empty list would allow everything.
        let mut families = vec![AF_UNSPEC];
        families.extend((!self.forbid_unix_sockets).then_some(AF_UNIX));
        families.extend([AF_INET, AF_INET6, AF_NETLINK].into_iter().filter(|_| !self.forbid_network));
        let sockets = families.into_iter().map(|family| only(compare(0, Eq, family as u32)));
        let unix = || compare(0, Eq, AF_UNIX as u32);
        let of_kind = |kind: c_int| SeccompRule::new(vec![unix()?, compare(1, MaskedEq(0xf), kind as u32)?]);
        let pairs = match self.forbid_unix_sockets {
            // One end of a datagram pair can still send to any socket by its name.
            true => vec![of_kind(SOCK_STREAM)?, of_kind(SOCK_SEQPACKET)?],
            false => vec![only(unix())?],
        };
        // Init has our user's id, and with no descriptors or file size left it could guard and log nothing.
        let own_limits = only(compare(0, Eq, 0))?;
        let no_new_limit = only(SeccompCondition::new(2, SeccompCmpArgLen::Qword, Eq, 0))?;
        let no_injection = TERMINAL_INJECTION.iter().map(|&request| compare(1, Ne, request as u32));
        let mut rules = Rules::from([
            (SYS_socket, sockets.collect::<Result<_, _>>()?),
            (SYS_socketpair, pairs),
            (SYS_prlimit64, vec![own_limits, no_new_limit]),
            (SYS_ioctl, vec![SeccompRule::new(no_injection.collect::<Result<_, _>>()?)?]),
        ]);
        if self.mounts == Mounts::Brokered {
            // With the broker gone, a new listener would be asked in its place.
            rules.insert(SYS_seccomp, no_bit(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as u32)?);
        }
        if self.mounts == Mounts::Brokered && self.forbid_set_id {
            // Capabilities that root sets on a file in a namespace of its own hold on the host too.
            for call in [SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr] {
                let other_size = FILE_CAPABILITY_BYTES.iter().map(|&size| compare(3, Ne, size));
                rules.insert(call, vec![SeccompRule::new(other_size.collect::<Result<_, _>>()?)?]);
            }
        }
        if !self.allows_namespaces() {
            rules.insert(SYS_clone, no_bit(0, NEW_NAMESPACES as u32)?);
            rules.insert(SYS_unshare, no_bit(0, (NEW_NAMESPACES | CLONE_NEWTIME) as u32)?);
        }
        for &(call, index) in SET_MODE.iter().filter(|_| self.forbid_set_id) {
            rules.insert(call, no_bit(index, if self.allow_set_gid { S_ISUID } else { S_ISUID | S_ISGID })?);
        }
        Ok(rules)
    }

    /// Each range's first number and its outcome, in order.
    fn ranges(self, rules: &Rules) -> Vec<(u32, Outcome)> {
        let mut outcomes = [Outcome::Allow; LAST_KNOWN as usize + 1];
        let mut set = |call: c_long, outcome| outcomes[call as usize] = outcome;
        let optional: [(bool, &[c_long]); 5] = [
            (self.mounts == Mounts::None, &OLD_MOUNT_CALLS),
            (self.mounts == Mounts::None, &NEW_MOUNT_CALLS),
            (!self.allows_namespaces(), &[SYS_chroot, SYS_setns]),
            // A sub-agent without a broker could be handed a mount namespace that lacks the guards.
            (self.mounts == Mounts::Brokered, &[SYS_setns]),
            (self.forbid_ipc, &IPC),
        ];
        let optional = optional.into_iter().filter_map(|(is_denied, calls)| is_denied.then_some(calls));
        for &call in DENIED.iter().map(|(_, calls)| *calls).chain(optional).flatten() {
            set(call, Outcome::Fail(EPERM));
        }
        if self.mounts == Mounts::Brokered {
            // ENOSYS makes callers use mount(2), which the broker sees, and the older calls for attributes.
            for call in NEW_MOUNT_CALLS.into_iter().chain(self.forbid_set_id.then_some(SETXATTRAT)) {
                set(call, Outcome::Fail(ENOSYS));
            }
        }
        rules.keys().for_each(|&call| set(call, Outcome::Inspect));
        // A filter cannot read the structs that these take. ENOSYS makes callers use the older call.
        set(SYS_clone3, Outcome::Fail(ENOSYS));
        // Bubblewrap needs openat2. A setuid file that is made with it loses the bit as soon as it has content.
        if self.forbid_set_id && self.mounts == Mounts::None {
            set(SYS_openat2, Outcome::Fail(ENOSYS));
        }
        let mut ranges: Vec<_> = (0..).zip(outcomes).collect();
        // A debugger cancels a call by giving it the number -1, which is no x32 call.
        ranges.extend([
            (LAST_KNOWN as u32 + 1, Outcome::Fail(ENOSYS)),
            (X32, Outcome::Kill),
            (X32 << 1, Outcome::Fail(ENOSYS)),
        ]);
        ranges.dedup_by_key(|(_, outcome)| *outcome);
        ranges
    }
}

/// Where a search ends, in this order. The rules follow.
const ENDS: [Outcome; 5] =
    [Outcome::Allow, Outcome::Fail(EPERM), Outcome::Fail(ENOSYS), Outcome::Kill, Outcome::Inspect];

/// A binary search of `ranges`, and then its [`ENDS`].
fn search(ranges: &[(u32, Outcome)]) -> Vec<sock_filter> {
    let mut program = Vec::new();
    branch(ranges, ranges.len() - 1, &mut program);
    program.extend(ENDS.iter().filter_map(|outcome| match outcome {
        Outcome::Allow => Some(statement(BPF_RET, SECCOMP_RET_ALLOW)),
        Outcome::Fail(errno) => Some(statement(BPF_RET, SECCOMP_RET_ERRNO | *errno as u32)),
        Outcome::Kill => Some(statement(BPF_RET, SECCOMP_RET_KILL_PROCESS)),
        Outcome::Inspect => None,
    }));
    program
}

/// Adds one jump fewer than there are `ranges`. The ends start at instruction `first_end`.
fn branch(ranges: &[(u32, Outcome)], first_end: usize, program: &mut Vec<sock_filter>) {
    if ranges.len() < 2 {
        return;
    }
    let (lower, upper) = ranges.split_at(ranges.len() / 2);
    let next = program.len() + 1;
    let distance = |half: &[(u32, Outcome)], to_its_jumps: usize| {
        let end = |outcome| ENDS.iter().position(|end| end == outcome).expect("each outcome has an end");
        let distance = if let [(_, outcome)] = half { first_end + end(outcome) - next } else { to_its_jumps };
        u8::try_from(distance).expect("the table has fewer than 250 ranges")
    };
    program.push(jump(BPF_JGE, upper[0].0, distance(upper, lower.len() - 1), distance(lower, 0)));
    branch(lower, first_end, program);
    branch(upper, first_end, program);
}

pub(super) fn portable(program: BpfProgram) -> Program {
    program.into_iter().map(|sock_filter { code, jt, jf, k }| (code, jt, jf, k)).collect()
}

pub(super) fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

pub(super) fn jump(condition: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | condition) as u16, jt, jf, k }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_range_of_every_number() {
        let filter = Filter { forbid_set_id: true, forbid_ipc: true, ..Filter::default() };
        let ranges = filter.ranges(&filter.rules().unwrap());
        let program = search(&ranges);
        for number in (0..600).chain([X32 - 1, X32, X32 + 1, u32::MAX]) {
            let mut at = 0;
            while program.get(at).is_some_and(|next| u32::from(next.code) == BPF_JMP | BPF_JGE) {
                at += 1 + usize::from(if number >= program[at].k { program[at].jt } else { program[at].jf });
            }
            let expected = ranges.iter().rfind(|(first, _)| *first <= number).unwrap();
            let answer = match expected.1 {
                Outcome::Allow => Some(SECCOMP_RET_ALLOW),
                Outcome::Fail(errno) => Some(SECCOMP_RET_ERRNO | errno as u32),
                Outcome::Kill => Some(SECCOMP_RET_KILL_PROCESS),
                Outcome::Inspect => None,
            };
            assert!(at <= program.len(), "call {number} jumps into the rules");
            assert_eq!(
                program.get(at).cloned(),
                answer.map(|answer| statement(BPF_RET, answer)),
                "call {number}"
            );
        }
    }
}
