//! Running a plan.
//!
//! ```text
//! supervisor   our own process: signals, the terminal, reports
//!   init       PID 1 of the sandbox: builds the view, reaps; has capabilities and no Landlock
//!     command  no capabilities, no_new_privs, Landlock, seccomp
//!     init     a sub-agent's, built from this view; its supervisor is a process of the command's
//! ```

mod alerts;
pub mod call;
mod channel;
mod children;
mod command;
mod denials;
pub mod diagnose;
mod disown;
mod door;
mod graft;
mod handed;
mod inheritance;
mod init;
mod observer;
mod relay;
mod ruleset;
mod service;
mod supervisor;
mod terminal;
mod tree;
mod unshared;
mod view;
mod watch;

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::event::{PollFd, Timespec};
use rustix::fs::FileType;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use self::alerts::Alerts;
use self::call::Parent;
use self::channel::Channel;
use self::denials::Denials;
pub use self::denials::{Need, Needs};
use self::inheritance::Inheritance;
pub use self::observer::Deed;
pub use self::supervisor::Ending;
use self::supervisor::Supervisor;
use self::terminal::Terminal;
use crate::error::{Cannot, Result};
use crate::plan::{self, Host, Plan, gaps};
use crate::policy::path::{PathMap, RealPath, Tree};
use crate::policy::places::Places;
use crate::policy::{Access, Gap, Isolation, Policy, Role, environment, narrow, root_only};
use crate::store::{self, Carried, Run, Store};
use crate::sys::{self, signal};
use crate::work::{self, Record};

/// The descriptors that the command gets, each with its number.
pub type Descriptors = Vec<(RawFd, OwnedFd)>;

pub use self::inheritance::descriptors;

/// The command, and all that it takes over from its caller.
#[derive(Debug, Serialize, Deserialize)]
struct Job {
    name: String,
    /// The supervisor's process id.
    runner: u32,
    argv: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    inheritance: Inheritance,
    terminal: Option<terminal::Spec>,
}

/// A policy that has been fitted to this host.
pub struct Sandbox {
    pub policy: Policy,
    pub host: Host,
    pub gaps: Vec<Gap>,
    /// The trees behind [`Host::disowned`].
    disowned: PathMap<OwnedFd>,
    /// For a sub-agent, what it asks its parent's init for. Init narrows that by itself.
    request: Option<Policy>,
}

pub struct Outcome {
    pub ending: Ending,
    /// Work was left behind that could not be put away.
    pub unsaved: bool,
    /// What the denials that were seen call for.
    pub needs: Needs,
}

impl Sandbox {
    /// With a `parent`, `policy` is a request to it.
    pub fn fit(
        mut policy: Policy,
        places: &Places,
        parent: Option<&Parent>,
        descriptors: &Descriptors,
    ) -> Result<Self> {
        let mut host = Host::probe(places)?;
        let mut disowned = PathMap::new();
        let is_full = policy.isolation.value == Isolation::Full;
        let request = parent.filter(|_| is_full).map(|_| policy.clone());
        if let Some(parent) = parent {
            policy = narrow::child_of(&parent.policy, policy)?;
        } else if host.is_root() {
            disowned.extend(is_full.then(|| disown::system_directories(&policy)).into_iter().flatten());
            host.disowned = disowned.keys().cloned().collect();
            let etc = RealPath::new("/etc");
            if !disowned.contains_key(&etc)
                && policy.grants.get(&etc).is_some_and(|grant| grant.role == Role::System)
            {
                root_only::hide_below(&mut policy, etc)?;
            }
        }
        let mut gaps = gaps::of_run(&policy, &host);
        // A sub-agent's system directories are its parent's, disowned or not.
        gaps.retain(|gap| {
            *gap != Gap::RootOnlyFiles || parent.is_none_or(|parent| parent.gaps.contains(gap))
        });
        let is_directory = |fd: &OwnedFd| view::file_type(fd).is_ok_and(FileType::is_dir);
        if descriptors.iter().any(|(_, fd)| is_directory(fd)) {
            gaps.push(Gap::DirectoryFd);
        }
        Ok(Self { policy, host, gaps, disowned, request })
    }

    /// The sandbox that we are in.
    pub fn current(places: &Places, Parent { policy, gaps }: Parent) -> Result<Self> {
        Ok(Self { policy, host: Host::probe(places)?, gaps, disowned: PathMap::new(), request: None })
    }

    pub fn plan(&self, run_dir: &RealPath) -> Result<Plan> {
        Plan::new(&self.policy, &self.host, run_dir, &plan::inspect_here)
    }

    /// Runs `argv` to its end. An error means that it never started.
    pub fn run(
        &mut self,
        places: &Places,
        name: Option<&str>,
        argv: Vec<OsString>,
        descriptors: Descriptors,
    ) -> Result<Outcome> {
        gaps::require_accepted(&self.policy, &self.gaps)?;
        // From here on a signal waits for the command, and cannot end us with a run half made.
        let inheritance = Inheritance::capture(signal::block_only(supervisor::FORWARDED));
        signal::set_ignored(libc::SIGCHLD, false);
        self.make_directories(places)?;
        let store = Store::open(places, work::holds_changes)?;
        let overlay = self.policy.has_own_overlay().then_some(&self.policy.working_dir.value);
        let run = store.begin(name, overlay)?;
        let recorded = Record::new(&self.policy, &argv, overlay.is_some()).write(&run.path);
        let env = environment::build(&self.policy, &run.path)
            .into_iter()
            .map(|(name, value)| (name, value.value))
            .collect();
        let job = Job {
            name: run.name.clone(),
            runner: std::process::id(),
            argv,
            env,
            inheritance,
            terminal: None,
        };
        let ending = recorded.and_then(|()| Carried::bring_in(&self.policy, &run)).and_then(|carried| {
            let ending = self.supervise(places, &store, &run, job, descriptors);
            carried.bring_back(&run);
            ending
        });
        let finished = store.finish(run);
        match &finished {
            Ok(Some(kept)) => tracing::warn!("the run left {kept}"),
            Ok(None) => {}
            Err(error) => tracing::error!("{error}"),
        }
        let (ending, needs) = ending?;
        Ok(Outcome { ending, needs, unsaved: finished.is_err() })
    }

    fn make_directories(&self, places: &Places) -> Result<()> {
        let policy = &self.policy;
        claim_own_directories(places, |path| {
            policy.grants.covering(path).is_some_and(|(_, grant)| {
                grant.access == Access::Write && !matches!(grant.role, Role::Private(_))
            })
        })?;
        let mut directories = policy.cache_directories().chain(policy.to_make.iter().cloned());
        directories.try_for_each(|path| store::make_private(&path).cannot(format_args!("create {path}")))
    }

    fn supervise(
        &mut self,
        places: &Places,
        store: &Store,
        run: &Run,
        mut job: Job,
        mut descriptors: Descriptors,
    ) -> Result<(Ending, Needs)> {
        let plan = self.plan(&run.path)?;
        tracing::debug!("run {}: {} steps, Landlock ABI {}", run.name, plan.steps.len(), plan.landlock_abi);
        let mut alerts = Alerts::new(&self.policy, &plan);
        // Standard error stays, for our own messages.
        let to_release: Vec<RawFd> =
            descriptors.iter().map(|(number, _)| *number).filter(|&number| number != 2).collect();
        // Under Landlock alone a sub-agent cannot open a new terminal, and keeps its parent's.
        let is_nested = places.landlock_run.is_some();
        let terminal = if is_nested { None } else { Terminal::find(&mut descriptors)? };
        job.terminal = terminal.as_ref().map(|terminal| terminal.spec.clone());
        let fatal = job.inheritance.fatal_signals();

        let (init, (channel, request)) = match self.request.take() {
            Some(request) => (None, call::start(request, job, descriptors)?),
            None => {
                if plan.isolation == Isolation::Landlock {
                    unshared::publish(&self.policy, &self.gaps, &run.path)?;
                }
                let listener = (!is_nested)
                    .then(|| channel::listen(&store.socket(&run.name)))
                    .transpose()
                    .cannot(format_args!("listen in {}", run.path))?;
                self.fork_init(&plan, &job, descriptors, listener)
                    .map(|(init, channel)| (Some(init), (channel, Vec::new())))?
            }
        };
        // `learn` has yet to print.
        let keeps_stdout = self.policy.watching.value == crate::policy::Watching::Everything;
        let _ =
            sys::descriptor::release(to_release.into_iter().filter(|&number| number != 1 || !keeps_stdout));
        let mut denials = Denials::new(&self.policy, places);
        store.sweep_and_report();
        let ending = Supervisor::new(channel, request, terminal, fatal, &mut alerts, &mut denials)
            .and_then(Supervisor::run);
        // Init has seen its channel close, and is ending.
        let _ = init.map(|init| rustix::process::waitpid(Some(init), rustix::process::WaitOptions::empty()));
        alerts.report();
        Ok((ending?, denials.needs))
    }

    fn fork_init(
        &mut self,
        plan: &Plan,
        job: &Job,
        descriptors: Descriptors,
        listener: Option<OwnedFd>,
    ) -> Result<(Pid, Channel)> {
        let (ours, theirs) = Channel::pair()?;
        let disowned = std::mem::take(&mut self.disowned);
        let fds = descriptors.iter().map(|(_, fd)| fd).chain(disowned.values()).chain(&listener);
        let kept: Vec<RawFd> = fds.map(AsRawFd::as_raw_fd).chain([theirs.as_fd().as_raw_fd()]).collect();
        let Self { policy, host, gaps, .. } = &*self;
        let child = move || {
            let (policy, above) = (policy.clone(), init::Above::Host { listener });
            init::main(&theirs, init::Launch { policy, host, gaps, plan, job, descriptors, disowned, above })
        };
        let namespaces = if plan.isolation == Isolation::Full { NAMESPACES } else { CloneFlags::empty() };
        Ok((sys::process::fork(namespaces, &kept, child).map_err(diagnose::namespaces)?, ours))
    }
}

/// Makes those of our configuration and cache directories that are missing and `exposed`. A mount needs a
/// target, and a command that could make one of them would choose the next run's policy.
pub fn claim_own_directories(places: &Places, exposed: impl Fn(&RealPath) -> bool) -> Result<()> {
    use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    for directory in [places.config_directories(), places.cache_directories()].concat() {
        let trace = places.tracer.trace(&RealPath::new("/"), directory);
        if trace.found.is_err() && exposed(&trace.real) {
            // Every user reads the one in /etc.
            let made = if trace.real.starts_with("/etc") {
                std::fs::create_dir_all(&trace.real)
            } else {
                store::make_private(&trace.real)
            };
            match made {
                // Then the command cannot make it either.
                Err(cause) if matches!(cause.kind(), PermissionDenied | ReadOnlyFilesystem) => {}
                other => other.cannot(format_args!("create {}", trace.real))?,
            }
        }
    }
    Ok(())
}

/// Init makes the network namespace itself, if the plan has one.
const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWUSER
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWCGROUP);

/// Waits until one of `fds` is ready or `timeout` is over. It may return early.
fn wait_for(fds: &mut [PollFd<'_>], timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = rustix::event::poll(fds, timeout.as_ref());
}
