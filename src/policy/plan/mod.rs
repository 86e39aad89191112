//! A policy and the facts of a host, turned into ordered steps. `explain` prints the same plan
//! that a launch carries out.

pub mod gaps;
mod landlock_only;
pub mod live_grant;
mod mounts;

use std::collections::BTreeSet;
use std::path::Path;

use crate::confine::filter::{Filter, Mounts};
use crate::confine::observed;
use crate::error::{Cannot, Result, error, reason};
use crate::paths::inside::{INSIDE_BIN, INSIDE_PROFILES};
use crate::paths::{PathMap, RealPath, Tree};
use crate::policy::egress::PROXY;
use crate::policy::environment::INSIDE_GIT_CONFIG;
use crate::policy::places::Places;
use crate::policy::profile::Origin;
use crate::policy::trace::Tracer;
use crate::policy::{
    Access, Gap, Isolation, Network, Policy, Source, Watching, catalog, environment, git_guards, java_trust,
    resolver,
};
use crate::protocol::plan::{Action, Guard, Plan, Step};

/// Landlock's first version forbids every rename between directories.
const OLDEST_LANDLOCK: u32 = 2;

/// What a plan depends on besides the policy.
#[derive(Clone, Debug)]
pub struct Host {
    pub landlock_abi: u32,
    pub uid: u32,
    pub gid: u32,
    /// The system directories in which a root caller owns nothing.
    pub id_mapped: BTreeSet<RealPath>,
    /// This program's file. None inside a sandbox, which has it in place already.
    pub program: Option<RealPath>,
    /// The user's own profiles, for sub-agents to use.
    pub profiles: Vec<(RealPath, Vec<u8>)>,
}

impl Host {
    pub fn probe(places: &Places) -> Result<Self> {
        let program = std::env::current_exe().cannot("find this program in /proc")?;
        let read = |path: std::path::PathBuf| {
            let text = path.is_file().then(|| catalog::text(&Origin::File(path.clone())).ok())??;
            Some((RealPath::new(path), text.into_bytes()))
        };
        Ok(Self {
            landlock_abi: landlock_abi()?,
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            id_mapped: BTreeSet::new(),
            program: (!places.inside).then(|| RealPath::new(program)),
            profiles: catalog::files_in(&places.user_profiles())
                .filter(|_| !places.inside)
                .filter_map(read)
                .collect(),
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

/// `run_dir` holds the private home and `/tmp`.
pub fn make(policy: &Policy, host: &Host, run_dir: &RealPath) -> Result<Plan> {
    let authority = &policy.authority;
    let (tracer, has_proxy) = (Tracer::default(), authority.network.value == Network::Proxy);
    let (redirection, resolver_files) = has_proxy.then(|| resolver::plan(policy, &tracer)).unzip();
    let (steps, guards) = match authority.isolation.value {
        Isolation::Full => {
            let (mut steps, absent) = mounts::lay_out(policy, host, run_dir, &tracer)?;
            steps.extend(resolver_files.into_iter().flatten().chain(java_trust::step(policy)));
            let guards = guards_by_grant(policy, &steps, &absent);
            let identity = git_identity(policy, run_dir);
            (runner_files(host).into_iter().chain(identity).chain(steps).collect(), guards)
        }
        Isolation::Landlock => {
            let steps = landlock_only::lay_out(policy, host, run_dir)?;
            (steps.into_iter().chain(git_identity(policy, run_dir)).collect(), Vec::new())
        }
    };
    let proxy = has_proxy.then_some((PROXY.port(), true));
    let host_ports = authority.egress.host_ports.iter().map(|port| (port.value, true));
    Ok(Plan {
        steps,
        guards,
        working_dir: RealPath::new(environment::locate(policy, run_dir, &authority.working_dir.value)),
        own_network: authority.network.value != Network::Host,
        proxy_ports: policy.needs_proxy().then(|| proxy.into_iter().chain(host_ports).collect()),
        redirection,
        filter: filter(policy, host).compile()?,
        observed: match authority.watching.value {
            Watching::Nothing => authority.allow_inner_sandbox.value.then(observed::nothing),
            watching => Some(observed::filter(watching == Watching::Writes)),
        },
        brokered: authority.allow_inner_sandbox.value.then(|| observed::brokered(host.is_root())),
        timeout: authority.limits.timeout.as_ref().map(|timeout| timeout.value.0),
        // With Landlock alone a sub-agent is to its init a top-level run.
        limits: Some(authority.limits.for_cgroup(|source| *source != Source::parent()))
            .filter(|own| {
                authority.depth > 0
                    && authority.isolation.value == Isolation::Full
                    && *own != Default::default()
            })
            .map(|own| crate::protocol::channel::encode(&own))
            .transpose()
            .cannot("encode the limits")?,
        tmpfs_bytes: authority.limits.tmpfs_size().0,
        max_concurrent: authority.max_concurrent.value,
        max_depth: authority.max_depth.value,
    })
}

pub fn filter(policy: &Policy, host: &Host) -> Filter {
    let authority = &policy.authority;
    let is_shared = authority.isolation.value == Isolation::Landlock;
    Filter {
        forbid_set_id: host.uid == 0 || host.gid == 0,
        allow_set_gid: authority.accepted_gaps.contains(&Gap::SetgidFiles),
        allow_userns: authority.allow_userns.value,
        mounts: if authority.allow_inner_sandbox.value { Mounts::Brokered } else { Mounts::None },
        forbid_network: is_shared && authority.network.value != Network::Host,
        forbid_unix_sockets: is_shared && host.landlock_abi < 9,
        forbid_ipc: is_shared,
    }
}

/// The guarded paths that have nothing to mount on, because they do not exist.
pub fn absent(guards: &[Guard], steps: &[Step]) -> impl Iterator<Item = RealPath> {
    let hidden: BTreeSet<_> =
        steps.iter().filter(|step| step.action == Action::Hide).map(|step| &step.path).collect();
    let paths = guards.iter().flat_map(|Guard { grant, paths }| {
        let may_be_absent = paths.iter().filter(|(_, action)| matches!(action, None | Some(Action::Hide)));
        may_be_absent.map(|(within, _)| grant.join(within))
    });
    paths.filter(move |path| !hidden.contains(path))
}

/// What it takes to start a sub-agent: this program, and the user's profiles.
fn runner_files(host: &Host) -> Vec<Step> {
    let step = |path: &Path, action| Step { path: RealPath::new(path), action, rule: None };
    let directories = [INSIDE_BIN, INSIDE_PROFILES].map(Path::new);
    let mut steps = Vec::from(directories.map(|path| step(path, Action::Directory { mode: 0o755 })));
    let bind = |from, directory| Action::Bind { from, access: Access::Read, directory };
    let Some(program) = host.program.clone() else {
        // By its directory: the file itself cannot be mounted again once an upgrade has replaced it.
        steps.extend(directories.map(|path| step(path, bind(RealPath::new(path), true))));
        return steps;
    };
    let inside = directories[0].join("sandbox-run");
    steps.extend([step(&inside, Action::Placeholder), step(&inside, bind(program, false))]);
    for (path, text) in &host.profiles {
        steps.push(step(
            &directories[1].join(path.file_name().unwrap_or_default()),
            Action::File(text.clone()),
        ));
    }
    steps
}

/// Git's system settings with an identity before them, if a variable names that file.
fn git_identity(policy: &Policy, run_dir: &RealPath) -> Option<Step> {
    const TEXT: &str =
        "[user]\n\tname = sandbox-run\n\temail = sandbox-run@localhost\n[include]\n\tpath = /etc/gitconfig\n";
    let named =
        policy.authority.variables.set.get("GIT_CONFIG_SYSTEM").filter(|it| it.value == INSIDE_GIT_CONFIG)?;
    let path = RealPath::new(environment::locate(policy, run_dir, named.value.as_ref()));
    Some(Step { path, action: Action::File(TEXT.into()), rule: None })
}

/// What init is to watch, by the mount of the host's that each path lies in.
fn guards_by_grant(policy: &Policy, steps: &[Step], absent: &[RealPath]) -> Vec<Guard> {
    let is_grant = |step: &&Step| matches!(step.action, Action::Bind { .. } | Action::BindIdMapped);
    let grants: PathMap<()> = steps.iter().filter(is_grant).map(|step| (step.path.clone(), ())).collect();
    let mut found = PathMap::<Vec<_>>::new();
    // If the host replaces a directory of hooks, the run gets the new one read-only.
    let copied = steps.iter().filter(|step| git_guards::is_copied_directory(&step.action));
    for (path, action) in
        guarded(policy, steps, absent).chain(copied.map(|step| (&step.path, Some(Action::Protect))))
    {
        if let Some((grant, ())) = grants.covering(&path.join("..")) {
            found.entry(grant.clone()).or_default().push((within(grant, path), action));
        }
    }
    found.into_iter().map(|(grant, paths)| Guard { grant, paths }).collect()
}

fn is_guard(step: &Step) -> bool {
    matches!(
        step.action,
        Action::Pin | Action::Protect | Action::Hide | Action::HideAllBut | Action::Redirect(_)
    )
}

fn guarded<'a>(
    policy: &'a Policy,
    steps: &'a [Step],
    absent: &'a [RealPath],
) -> impl Iterator<Item = (&'a RealPath, Option<Action>)> {
    let mounted = steps.iter().filter(|step| is_guard(step));
    // A secret is covered as soon as it appears. Protecting what the command may have written gains nothing.
    let when_it_appears = |path| policy.authority.hidden.holds(path).map(|_| Action::Hide);
    let absent = absent.iter().map(move |path| (path, when_it_appears(path)));
    mounted.map(|step| (&step.path, Some(step.action.clone()))).chain(absent)
}

/// `path` with `top` as its root.
fn within(top: &RealPath, path: &RealPath) -> RealPath {
    RealPath::new(path.strip_prefix(top).unwrap_or(path))
}
