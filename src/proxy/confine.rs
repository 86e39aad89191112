//! The proxy's confinement. It parses what a hostile command sends, so once it has read its secrets
//! it gives up all but the network and, if it looks names up, the files that the C library reads for that.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, make_bitflags,
};
use libc::*;
use nix::unistd::{Gid, Uid};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::Proxy;
use super::dial::Upstream;
use crate::error::{Cannot, Result, error};
use crate::paths::RealPath;
use crate::policy::trace::Tracer;
use crate::text::show;

/// The newest ABI whose rights were considered here. On an older kernel, those that it has are enforced.
const LANDLOCK: ABI = ABI::V9;
const NOBODY: u32 = 65534;

const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile});
const CONNECT: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ResolveUnix});

/// What `getaddrinfo` and its NSS modules use.
#[rustfmt::skip]
const FOR_LOOKUPS: &[(BitFlags<AccessFs>, &[&str])] = &[
    // A rule holds for an inode, and `resolv.conf` and `hosts` get a new one when they are replaced by
    // rename, as on joining a VPN. So the rule has to be on their directory.
    (READ, &["/etc"]),
    // Where the link `/etc/resolv.conf` may be pointed during a run.
    (READ, &["/run/systemd/resolve", "/run/NetworkManager", "/run/resolvconf", "/run/connman", "/run/netconfig"]),
    // NSS modules are loaded at the first lookup that needs them.
    (READ, &["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/lib64", "/nix/store", "/gnu/store"]),
    (make_bitflags!(AccessFs::{ReadFile | ReadDir}), &["/var/lib/libvirt/dnsmasq"]),
    // The sockets of the daemons that NSS modules ask.
    (CONNECT, &[
        "/run/nscd", "/run/systemd/resolve", "/run/avahi-daemon", "/run/nslcd", "/var/lib/sss/pipes",
        "/run/samba/winbindd",
    ]),
];

/// These may be links to files that [`FOR_LOOKUPS`] does not cover.
const RESOLVER_FILES: [&str; 5] =
    ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf"];

/// The calls that are allowed with any arguments. Where C libraries differ in which call they use for
/// a job, all are here.
#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Sockets. Without `listen`, `bind` opens no TCP port; lookups need it for netlink and UDP.
    SYS_recvfrom, SYS_sendto, SYS_recvmsg, SYS_sendmsg, SYS_recvmmsg, SYS_sendmmsg, SYS_accept4, SYS_connect,
    SYS_bind, SYS_shutdown, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
    // Descriptors that are open.
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_lseek, SYS_getdents64, SYS_close,
    // Waiting, and time.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_ppoll, SYS_pselect6,
    SYS_futex, SYS_sched_yield, SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres,
    SYS_gettimeofday, SYS_restart_syscall,
    // Memory.
    SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_mprotect, SYS_madvise,
    // Threads, signals and exit.
    SYS_set_robust_list, SYS_rseq, SYS_membarrier, SYS_sched_getaffinity, SYS_sigaltstack, SYS_rt_sigaction,
    SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_exit, SYS_exit_group,
    // Facts about the process, the host and files.
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getrandom, SYS_uname,
    SYS_sysinfo, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_faccessat, SYS_faccessat2, SYS_readlinkat,
];

/// Older forms of those, which aarch64 never had.
#[cfg(target_arch = "x86_64")]
const ALLOWED_LEGACY: &[c_long] =
    &[SYS_epoll_wait, SYS_poll, SYS_select, SYS_time, SYS_stat, SYS_lstat, SYS_access, SYS_readlink];
#[cfg(not(target_arch = "x86_64"))]
const ALLOWED_LEGACY: &[c_long] = &[];

impl Proxy {
    /// Confines this process for good. It must have one thread, and must not have dropped its
    /// capabilities yet: that is done here, after a step that needs them.
    pub fn confine(&self) -> Result<()> {
        // A sub-agent's proxy passes names on to its parent's, and one that only forwards ports has none.
        let looks_up_names = matches!(self.upstream, Upstream::Company(_));
        let rules = if looks_up_names { open_for_lookups()? } else { Vec::new() };
        if looks_up_names && rustix::process::geteuid().is_root() {
            access_files_as_nobody()?;
        }
        crate::confine::capabilities::keep_only(&[])?;
        match enter_landlock(rules) {
            Ok(RulesetStatus::NotEnforced) => {
                Err(error!("cannot confine the proxy: Landlock is not available"))
            }
            Ok(_) => Ok(()),
            Err(cause) => Err(error!("cannot confine the proxy with Landlock: {cause}")),
        }?;
        filter(looks_up_names)
            .map_err(seccompiler::Error::Backend)
            .and_then(|filter| seccompiler::apply_filter(&filter))
            .map_err(|cause| error!("cannot confine the proxy with seccomp: {cause}"))
    }
}

fn open_for_lookups() -> Result<Vec<PathBeneath<OwnedFd>>> {
    let listed = FOR_LOOKUPS
        .iter()
        .flat_map(|(rights, paths)| paths.iter().map(|path| (*rights, PathBuf::from(path))));
    let mut rules = Vec::new();
    for (rights, path) in listed.chain(RESOLVER_FILES.map(|file| (READ, place_of(file)))) {
        match rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            // A lookup could not open it either.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP) => {}
            opened => {
                let opened = opened.cannot(format_args!("open {} for the proxy", show(&path)))?;
                rules.push(PathBeneath::new(opened, rights));
            }
        }
    }
    Ok(rules)
}

/// What must be readable for one of the [`RESOLVER_FILES`]. If it leads into a daemon's directory, where
/// it gets replaced, that is the directory. Anywhere else, such as in a home, it is the file alone.
fn place_of(file: &str) -> PathBuf {
    let real = Tracer::default().trace(&RealPath::new("/"), file).real.to_path_buf();
    let is_daemons = |directory: &&Path| {
        directory.starts_with("/mnt/wsl")
            || ["/run", "/var/run", "/var/lib"]
                .iter()
                .any(|top| directory.starts_with(top) && directory != top)
    };
    real.parent().filter(is_daemons).unwrap_or(&real).to_owned()
}

/// Root without capabilities still owns `/etc/shadow` and the host's keys, and Landlock cannot take a
/// file out of a readable directory.
fn access_files_as_nobody() -> Result<()> {
    let (parent, death_signal) = (rustix::process::getppid(), rustix::process::parent_process_death_signal());
    // These do nothing without CAP_SETUID and CAP_SETGID, or in a user namespace that lacks the id.
    let _ = nix::unistd::setgroups(&[]);
    nix::unistd::setfsgid(Gid::from_raw(NOBODY));
    nix::unistd::setfsuid(Uid::from_raw(NOBODY));
    // The kernel resets both of these when an id changes.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .cannot("hide the proxy's memory")?;
    death_signal
        .and_then(rustix::process::set_parent_process_death_signal)
        .cannot("make the proxy end with its supervisor")?;
    if rustix::process::getppid() == parent {
        Ok(())
    } else {
        Err(error!("the proxy's supervisor has ended"))
    }
}

fn enter_landlock(rules: Vec<PathBeneath<OwnedFd>>) -> Result<RulesetStatus, RulesetError> {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(LANDLOCK))?;
    Ok(ruleset.create()?.add_rules(rules.into_iter().map(Ok::<_, RulesetError>))?.restrict_self()?.ruleset)
}

/// Any call that is not listed fails with ENOSYS. At that error a C library falls back on an older call,
/// as it must for `clone3`, whose flags a filter cannot read.
fn filter(looks_up_names: bool) -> Result<BpfProgram, BackendError> {
    use SeccompCmpOp::{Eq, MaskedEq};
    // The kernel reads each of these arguments as 32 bits, so the upper half must not count.
    let compare = |index, op, value: c_int| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, op, value.cast_unsigned().into())
    };
    let one_of = |index, values: &[c_int]| -> Result<Vec<_>, BackendError> {
        values.iter().map(|&value| SeccompRule::new(vec![compare(index, Eq, value)?])).collect()
    };
    let masked = |index, mask: c_int, value| {
        SeccompRule::new(vec![compare(index, MaskedEq(mask.cast_unsigned().into()), value)?])
            .map(|rule| vec![rule])
    };

    let mut kinds: Vec<_> = [AF_INET, AF_INET6]
        .into_iter()
        .flat_map(|family| [0, IPPROTO_TCP, IPPROTO_UDP].map(|protocol| (family, protocol)))
        .collect();
    if looks_up_names {
        kinds.extend([(AF_UNIX, 0), (AF_NETLINK, NETLINK_ROUTE)]);
    }
    let socket =
        |(family, protocol)| SeccompRule::new(vec![compare(0, Eq, family)?, compare(2, Eq, protocol)?]);
    // Before ABI 3, Landlock does not stop O_TRUNC on a file that may be read.
    let read_only = |index| masked(index, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY);
    let no_new_limit = SeccompCondition::new(2, SeccompCmpArgLen::Qword, Eq, 0)?;

    let mut rules = BTreeMap::from([
        (SYS_socket, kinds.into_iter().map(socket).collect::<Result<_, _>>()?),
        (SYS_openat, read_only(2)?),
        #[cfg(target_arch = "x86_64")]
        (SYS_open, read_only(1)?),
        // The kernel refuses a thread a new user namespace, and the other kinds need a capability.
        (SYS_clone, masked(0, CLONE_THREAD, CLONE_THREAD)?),
        (SYS_fcntl, one_of(1, &[F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD, F_DUPFD_CLOEXEC])?),
        // Standard error may be the caller's terminal, so no terminal request is allowed.
        // We can add a route only to the sandbox's network, whose user namespace our user owns.
        (
            SYS_ioctl,
            one_of(1, &[FIONBIO as c_int, FIONREAD as c_int, SIOCGIFINDEX as c_int, SIOCADDRT as c_int])?,
        ),
        (SYS_prctl, one_of(0, &[PR_SET_NAME, PR_GET_NAME])?),
        (SYS_prlimit64, vec![SeccompRule::new(vec![no_new_limit])?]),
        // `abort` signals its own thread.
        (SYS_tgkill, one_of(0, &[rustix::process::getpid().as_raw_pid()])?),
    ]);
    rules.extend(ALLOWED.iter().chain(ALLOWED_LEGACY).map(|&call| (call, Vec::new())));
    let refuse = SeccompAction::Errno(ENOSYS.cast_unsigned());
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?.try_into()
}
