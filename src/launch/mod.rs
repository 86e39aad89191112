//! Running a plan.
//!
//! ```text
//! supervisor   our own process: signals, the terminal, reports
//!   init       PID 1 of the sandbox: builds the view, reaps; has capabilities and no Landlock
//!     command  no capabilities, no_new_privs, Landlock, seccomp
//! ```

mod alerts;
mod channel;
mod command;
pub mod diagnose;
mod disown;
mod inheritance;
mod init;
mod relay;
mod ruleset;
mod supervisor;
mod terminal;
mod view;
mod watch;

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::event::{PollFd, Timespec};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use self::alerts::Alerts;
use self::channel::Channel;
use self::inheritance::Inheritance;
pub use self::supervisor::Ending;
use self::supervisor::Supervisor;
use self::terminal::Terminal;
use crate::error::{Cannot, Result};
use crate::plan::{self, Host, Plan, gaps};
use crate::policy::path::{PathMap, RealPath};
use crate::policy::places::Places;
use crate::policy::{Gap, Policy, Role, environment, root_only};
use crate::store::Store;
use crate::sys::{self, signal};

/// The descriptors that the command gets, each with its number.
pub type Descriptors = Vec<(RawFd, OwnedFd)>;

pub use self::inheritance::descriptors;

/// The command, and all that it takes over from its caller.
#[derive(Debug, Serialize, Deserialize)]
struct Job {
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
}

pub struct Outcome {
    pub ending: Ending,
    /// Work was left behind that could not be put away.
    pub unsaved: bool,
}

impl Sandbox {
    pub fn fit(mut policy: Policy, descriptors: &Descriptors) -> Result<Self> {
        let mut host = Host::probe()?;
        let mut disowned = PathMap::new();
        if host.is_root() {
            disowned = disown::system_directories(&policy);
            host.disowned = disowned.keys().cloned().collect();
            let etc = RealPath::new("/etc");
            if !disowned.contains_key(&etc)
                && policy.grants.get(&etc).is_some_and(|grant| grant.role == Role::System)
            {
                root_only::hide_below(&mut policy, etc)?;
            }
        }
        let mut gaps = gaps::of_run(&policy, &host);
        let is_directory = |fd: &OwnedFd| {
            rustix::fs::fstat(fd).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
        };
        if descriptors.iter().any(|(_, fd)| is_directory(fd)) {
            gaps.push(Gap::DirectoryFd);
        }
        Ok(Self { policy, host, gaps, disowned })
    }

    pub fn plan(&self, run_dir: &RealPath) -> Result<Plan> {
        Plan::new(&self.policy, &self.host, run_dir, &plan::inspect_here)
    }

    /// Runs `argv` to its end. An error means that it never started.
    pub fn run(
        &mut self,
        places: &Places,
        argv: Vec<OsString>,
        mut descriptors: Descriptors,
    ) -> Result<Outcome> {
        gaps::require_accepted(&self.policy, &self.gaps)?;
        // From here on a signal waits for the command, and cannot end us with a run half made.
        let inheritance = Inheritance::capture(signal::block_only(supervisor::FORWARDED));
        signal::set_ignored(libc::SIGCHLD, false);
        let passed: Vec<RawFd> = descriptors.iter().map(|(number, _)| *number).collect();
        let terminal = Terminal::find(&mut descriptors)?;
        let env =
            environment::build(&self.policy).into_iter().map(|(name, value)| (name, value.value)).collect();
        let job =
            Job { argv, env, inheritance, terminal: terminal.as_ref().map(|terminal| terminal.spec.clone()) };

        self.claim_config_directories(places)?;
        let store = Store::open(places)?;
        let run = store.begin()?;
        let ending = self.plan(&run.path).and_then(|plan| {
            tracing::debug!("run {}: {} steps, Landlock ABI {}", run.id, plan.steps.len(), plan.landlock_abi);
            let mut alerts = Alerts::new(&self.policy, &plan);
            let (init, channel) = self.start(&plan, &job, descriptors)?;
            // Standard error stays, for our own messages.
            let _ = sys::descriptor::release(passed.into_iter().filter(|&number| number != 2));
            for kept in store.sweep() {
                tracing::warn!("a run that was killed left work: {kept}");
            }
            let ending = Supervisor::new(channel, terminal, &mut alerts).and_then(Supervisor::run);
            sys::process::kill_and_reap(init);
            alerts.report();
            ending
        });
        let finished = store.finish(run);
        match &finished {
            Ok(Some(kept)) => tracing::warn!("the command left work in its private directories: {kept}"),
            Ok(None) => {}
            Err(error) => tracing::error!("{error}"),
        }
        Ok(Outcome { ending: ending?, unsaved: finished.is_err() })
    }

    /// A mount needs a target, and a command that could make our configuration directory would
    /// choose the next run's policy.
    fn claim_config_directories(&self, places: &Places) -> Result<()> {
        for directory in places.config_directories() {
            let trace = places.tracer.trace(&RealPath::new("/"), directory);
            if let crate::policy::Verdict::Protected(..) = self.policy.verdict(&trace.real)
                && trace.found.is_err()
            {
                match std::fs::create_dir_all(&trace.real) {
                    Err(cause) if cause.kind() == std::io::ErrorKind::ReadOnlyFilesystem => {}
                    Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => {}
                    other => other.cannot(format_args!("create {}", trace.real))?,
                }
            }
        }
        Ok(())
    }

    fn start(
        &mut self,
        plan: &Plan,
        job: &Job,
        descriptors: Descriptors,
    ) -> Result<(rustix::process::Pid, Channel)> {
        let (ours, theirs) = Channel::pair()?;
        let fds = descriptors.iter().map(|(_, fd)| fd).chain(self.disowned.values());
        let kept: Vec<RawFd> = fds.map(AsRawFd::as_raw_fd).chain([theirs.as_fd().as_raw_fd()]).collect();
        let (policy, host, disowned) = (&self.policy, &self.host, std::mem::take(&mut self.disowned));
        let child =
            move || init::main(theirs, init::Launch { policy, host, plan, job, descriptors, disowned });
        let init = sys::process::fork(NAMESPACES, &kept, child).map_err(diagnose::namespaces)?;
        Ok((init, ours))
    }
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
