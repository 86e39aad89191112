//! From a run that has its directory and its init to its ending.

use std::ffi::OsString;
use std::os::fd::{OwnedFd, RawFd};

use super::alerts::Alerts;
use super::asking::Asking;
use super::console::{self, Console, Detached};
use super::grants::Grants;
use super::job_control::{Front, JobControl};
use super::limits::{self, Limits};
use super::owner::Owned;
use super::patience::Patience;
use super::proxy::Proxy;
use super::reporter::Reporter;
use super::supervise::Supervisor;
use super::terminal::Terminal;
use super::{Init, Sandbox, descriptors, diagnose, handover, mount_points, parent, stderr};
use crate::error::{Cannot, Result};
use crate::logger::sinks::Sinks;
use crate::policy::places::Places;
use crate::policy::{Isolation, Network, Watching, environment, plan};
use crate::protocol::channel;
use crate::protocol::job::{Attached, Descriptors, Inheritance, Job, Launch};
use crate::protocol::messages::Ending;
use crate::store::{Run, Store};
use crate::sys;
use crate::work::Record;

/// What a launch needs besides its sandbox.
pub struct Parts<'a> {
    pub places: &'a Places,
    pub store: &'a Store,
    pub run: &'a Run,
    pub limits: Limits,
    pub detached: Option<&'a mut Detached>,
    pub argv: &'a [OsString],
    pub inheritance: Inheritance,
    pub descriptors: Descriptors,
    pub sinks: Sinks,
    pub proxy: Option<Proxy>,
    pub patience: Patience,
}

impl Sandbox {
    /// Returns when no process is left. An error means that the command never started.
    pub(super) fn launch(
        &mut self,
        init: &mut Init,
        parts: Parts<'_>,
        reporter: &mut Reporter<'_>,
    ) -> Result<Ending> {
        let Parts {
            places,
            store,
            run,
            mut limits,
            mut detached,
            argv,
            inheritance,
            mut descriptors,
            sinks,
            proxy,
            patience,
        } = parts;
        let mut plan = plan::make(&self.policy, &self.host, &run.path)?;
        if self.nested.is_some() && self.policy.has_own_overlay() {
            handover::send_overlays(init, &mut plan);
        }
        tracing::debug!(
            "planned run {}: {} steps, Landlock ABI {}",
            run.name,
            plan.steps.len(),
            self.host.landlock_abi
        );

        // Standard error stays, for our own messages, and `learn` has yet to print.
        let is_ours = |number: &RawFd| {
            *number == 2 || *number == 1 && self.policy.authority.watching.value == Watching::Everything
        };
        let to_release: Vec<RawFd> =
            descriptors.iter().map(|(number, _)| *number).filter(|number| !is_ours(number)).collect();
        // Under Landlock alone a sub-agent cannot open a new terminal, and keeps its parent's.
        let has_terminals = places.landlock_run.is_none() && detached.is_none();
        let terminal = if has_terminals { Terminal::find(&mut descriptors)? } else { None };
        let unattended = (detached.is_some() && !argv.is_empty()).then(console::new_terminal).transpose()?;
        let job = Job {
            argv: argv.to_vec(),
            env: environment::build(&self.policy, &run.path)
                .into_iter()
                .map(|(name, set)| (name, set.value))
                .collect(),
            inheritance,
            terminal: terminal.as_ref().map(|terminal| terminal.spec.clone()).or(unattended),
        };
        let idle = detached.as_ref().and_then(|detached| detached.idle);
        let mut launch =
            Launch { plan, job, idle, profiles: self.policy.options.profiles.clone(), attached: Vec::new() };

        let held = self.held(&run.name);
        let mut attached = self.attachments(descriptors);
        if self.policy.authority.isolation.value == Isolation::Landlock {
            parent::publish(held.clone(), &run.path)?;
        }
        let mut asking = Asking::new(run);
        if places.landlock_run.is_none() && self.nested.is_none() {
            let listener =
                channel::listen(&store.socket(&run.name)).cannot(format_args!("listen in {}", run.path))?;
            attached.extend([(Attached::Listener, listener), (Attached::Limiter, limits.listen()?)]);
            attached.push((Attached::Inbox, asking.listen()?));
        }
        if let Some(program) = &self.policy.authority.approver {
            asking.start_approver(&program.value, self.nested.is_none().then(|| store.socket(&run.name)))?;
        }
        let logger = reporter.log.start(sinks, &launch, &held, self.host.landlock_abi)?;
        attached.extend(logger.map(|logger| (Attached::Log, logger)));
        let fds: Vec<_>;
        (launch.attached, fds) = attached.into_iter().unzip();
        let console = detached.as_mut().map(|detached| {
            let (files, listener) = store.make_console(&run.name)?;
            detached.console = Some(files);
            Ok(listener)
        });
        let console = console.transpose()?;
        stderr::share(patience);
        // A run with an overlay may be a resumed one, and has its record already.
        let needs_record = !self.policy.has_own_overlay();
        handover::send_plan(init, &launch, &held, fds, || {
            tracing::debug!("sent init its plan");
            if needs_record {
                mount_points::make(&launch.plan, &run.path);
            }
        })?;
        let _ = sys::inherited::release(to_release.into_iter().chain(detached.is_some().then_some(0)));
        // Before the record: a sweep that finds a record and no list of watched files derives the list.
        let absent = plan::absent(&launch.plan.guards, &launch.plan.steps);
        reporter.alerts = Alerts::new(&self.policy, absent, run)?;
        if needs_record {
            Record::new(&self.policy, argv).write(&run.path)?;
        }
        let job: Box<dyn Front> = match detached.zip(console) {
            Some((detached, listener)) => {
                Box::new(Console::new(&init.channel, &run.name, detached, listener)?)
            }
            None => Box::new(JobControl::new(&init.channel, terminal, patience)?),
        };
        // Last, because an error up to here is reported as a command that never started.
        handover::start_command(init)?;

        let authority = &self.policy.authority;
        let is_offline =
            authority.network.value == Network::None && authority.isolation.value == Isolation::Full;
        let supervisor = Supervisor {
            init: &init.channel,
            job: Box::new(Owned { front: job, init: &init.channel, owner: self.owner.take() }),
            limits: &mut limits,
            grants: Grants::new(
                &self.host,
                held,
                proxy.as_ref().map(|proxy| proxy.commands.clone()).unwrap_or_default(),
            ),
            asking,
            reporter,
            proxy,
            observer: None,
            offline: init.pid.filter(|_| is_offline),
            may_have_started: false,
        };
        let mut ending = supervisor.run(patience).map_err(|error| diagnose::launch(error, &self.policy));
        tracing::debug!("the command has ended");
        // Init says how the command ended only when the rest of the tree is gone. It can then exit while
        // we clear up, unless it still holds an overlay or a cgroup.
        if matches!(ending, Ok(Ending::Broken(_)) | Err(_))
            || limits.are_in_use()
            || self.policy.has_own_overlay()
        {
            init.end(patience);
        }
        let findings = limits.finish(patience);
        reporter.usage.cpu_time = findings.cpu_time.unwrap_or(reporter.usage.cpu_time);
        reporter.usage.peak_memory_bytes =
            findings.peak_memory_bytes.unwrap_or(reporter.usage.peak_memory_bytes);
        let (changes, limited) =
            (reporter.alerts.report(), limits::judge(&findings, &self.policy, &mut ending));
        reporter.warn(changes.into_iter().chain(limited));
        ending
    }

    fn attachments(&mut self, descriptors: Descriptors) -> Vec<(Attached, OwnedFd)> {
        let describe = |(number, fd)| {
            (Attached::Descriptor(number, descriptors::read_only_input(&fd, &self.policy)), fd)
        };
        let trees =
            std::mem::take(&mut self.id_mapped).into_iter().map(|(path, tree)| (Attached::Tree(path), tree));
        descriptors.into_iter().map(describe).chain(trees).collect()
    }
}
