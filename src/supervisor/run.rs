//! A run from the supervisor's side: what it needs before it starts, and clearing up.

use std::ffi::OsString;
use std::time::Instant;

use super::console::Detached;
use super::denials::Needs;
use super::job_control::FORWARDED;
use super::launch::Parts;
use super::limits::Limits;
use super::patience::Patience;
use super::proxy::Proxy;
use super::report::{self, Report, RunSummary, Summary};
use super::reporter::Reporter;
use super::{Init, Sandbox, diagnose, helper, hint};
use crate::cgroup::Cgroup;
use crate::error::{Cannot, Result, error};
use crate::logger::lines::{self, Exit};
use crate::logger::sinks::Sinks;
use crate::paths::Tree;
use crate::policy::egress::Secret;
use crate::policy::places::Places;
use crate::policy::plan::gaps;
use crate::policy::{Access, Isolation, Network, Role};
use crate::protocol::call::{Description, Request};
use crate::protocol::job::Descriptors;
use crate::protocol::messages::Ending;
use crate::store::{self, DeferredFree, HomeCopies, Placeholders, Store};
use crate::sys::signal;
use crate::work::{self, GitGuard, Record};

pub struct Outcome {
    pub ending: Ending,
    /// Work was left behind that could not be put away.
    pub unsaved: bool,
    /// What the denials that were seen call for.
    pub needs: Needs,
    /// The likely cause, if the command failed and a denial may explain that.
    pub hint: Option<String>,
    pub deferred: DeferredFree,
}

impl Sandbox {
    /// Runs `argv` to its end. An error means that it never started.
    pub fn run(
        &mut self,
        places: &Places,
        name: Option<&str>,
        argv: Vec<OsString>,
        mut descriptors: Descriptors,
        detached: Option<&mut Detached>,
    ) -> Result<Outcome> {
        gaps::require_accepted(&self.policy, &self.gaps)?;
        if detached.is_some() && places.landlock_run.is_some() {
            return Err(error!("`start` is not possible inside a sandbox with --isolation landlock")
                .remedy("nothing could reach the new sandbox; give the top-level run full isolation"));
        }
        let inheritance = crate::spawner::inheritance::capture();
        if !self.suits_early_init() {
            self.early_init = None;
        }
        // These may wait, for a slot or a passphrase, and Ctrl-C must end that.
        let store = Store::open(places, work::CALLBACKS)?;
        let _slot =
            self.policy.options.shared_slots.as_ref().map(|slots| store.take_slot(slots)).transpose()?;
        let limits = Limits::new(&self.policy)?;
        if detached.is_some() {
            // Its command gets a terminal in their place.
            descriptors.retain(|(number, _)| *number > 2);
        }
        let _feeder = helper::replay(std::mem::take(&mut self.input_read), &mut descriptors)
            .cannot("pass standard input on")?;
        // A sub-agent's init and proxy must know the name before the store does.
        let name = name.map(str::to_owned).or_else(|| self.nested.as_ref().map(|_| store::random_name()));
        let proxy = self.policy.needs_proxy().then(|| self.start_proxy(name.as_deref())).transpose()?;
        let init = self.get_init(name.as_deref(), &argv, limits.cgroup.as_ref());
        let mut init = init.map_err(|error| diagnose::launch(error, &self.policy))?;
        let sinks = Sinks::open(&self.policy.authority.logs)?;
        if self.nested.is_some() && !sinks.are_regular_files() {
            return Err(error!("a sub-agent's events can go only to a regular file"));
        }
        let report = self.policy.authority.report.as_ref().map(Report::open).transpose()?;
        let (began, timeout) = (Instant::now(), self.policy.authority.limits.timeout.as_ref());
        let patience = Patience::of(timeout.map(|timeout| timeout.value.0));

        // From here on a signal waits for the command, and cannot end us with a run half made.
        signal::block_only(FORWARDED);
        self.make_directories(places)?;
        let join =
            |name: &String| store.join_session(name, |path| Record::new(&self.policy, &argv).write(path));
        let session = self.policy.options.session.as_ref().map(join).transpose()?;
        let overlay = self.policy.has_own_overlay().then_some(&self.policy.authority.working_dir.value);
        let run = store.begin(name.as_deref(), overlay)?;
        let mut reporter = Reporter::new(places, &run);
        let mut placeholders = Placeholders::default();
        let launch = || {
            limits.cgroup.iter().try_for_each(|cgroup| run.note_cgroup(cgroup.path()))?;
            run.make_private_directories()?;
            placeholders.make(&self.policy, &run)?;
            // This readies the overlay. Other runs write their record while init mounts.
            if self.policy.has_own_overlay() {
                Record::new(&self.policy, &argv).write(&run.path)?;
            }
            store.refresh_settings(&self.policy, &run)?;
            let copies = HomeCopies::bring_in(&self.policy, &run)?;
            reporter.git = Some(GitGuard::begin(&self.policy, &run)?);
            tracing::debug!("made the run's directory");
            let (store, run, argv) = (&store, &run, &argv);
            let parts = Parts {
                places,
                store,
                run,
                limits,
                detached,
                argv,
                inheritance,
                descriptors,
                sinks,
                proxy,
                patience,
            };
            // After an error init may have its plan, and no command must outlive the guards.
            let ending = self.launch(&mut init, parts, &mut reporter).inspect_err(|_| init.end(patience));
            copies.bring_back(run);
            store.share_logins(&self.policy, run);
            store::keep_lazy_caches(&self.policy, run);
            reporter.end_git_guard();
            ending
        };
        let ending = launch();
        placeholders.release(&run, reporter.last_policy.as_ref().unwrap_or(&self.policy));

        let name = run.name.clone();
        let (finished, deferred) = store.finish_last(run);
        match &finished {
            Ok(Some(kept)) => tracing::warn!("the run left {kept}"),
            Ok(None) => {}
            Err(error) => tracing::error!("{error}"),
        }
        session.into_iter().for_each(|session| store.leave_session(session));
        if let Some(report) = report {
            let (exit, kept) = (Exit::of(ending.as_ref()), finished.as_ref().ok().and_then(Option::as_ref));
            report.write(&RunSummary {
                summary: Summary::new(&exit, &name, lines::words(&argv), began, reporter.usage),
                policy: lines::outline(reporter.last_policy.as_ref().unwrap_or(&self.policy)),
                denials: &reporter.denied,
                kept: kept.map(store::Kept::name),
                kept_files: kept
                    .map(|kept| report::files_in(kept, self.policy.has_own_overlay()))
                    .unwrap_or_default(),
            });
        }
        init.end(patience);
        reporter.log.end(&ending, patience);
        tracing::debug!("cleared up");
        // A denial that was seen has been named already.
        let is_unexplained = matches!(ending, Ok(Ending::Exited(1..))) && reporter.denials.needs.is_empty();
        let hint = is_unexplained.then(|| {
            let lacked_a_route = reporter.counters.and_then(|counters| counters.has_lacked_a_route());
            let policy = reporter.last_policy.as_ref().unwrap_or(&self.policy);
            hint::after_failure(&argv, lacked_a_route == Some(true), policy, places)
        });
        Ok(Outcome {
            ending: ending?,
            hint: hint.flatten(),
            needs: reporter.denials.needs,
            unsaved: finished.is_err(),
            deferred,
        })
    }

    fn get_init(&mut self, name: Option<&str>, argv: &[OsString], cgroup: Option<&Cgroup>) -> Result<Init> {
        let own_network = self.policy.authority.network.value != Network::Host;
        if let Some(name) = name.filter(|_| self.nested.is_some()) {
            let policy = &self.policy;
            let description =
                Description::new(&policy.options.profiles, &policy.authority.working_dir.value, argv);
            let request = Request {
                name: name.to_owned(),
                own_network,
                has_overlay: policy.has_own_overlay(),
                description,
            };
            let (init, parent) = Init::of_sub_agent(request)?;
            return self.refit(parent).map(|()| init);
        }
        let fork = || Init::fork(&self.host, self.policy.authority.isolation.value, own_network, cgroup);
        self.early_init.take().map_or_else(fork, Ok)
    }

    /// It has the usual namespaces and our cgroup, and a copy of the mounts that must not grow stale.
    fn suits_early_init(&self) -> bool {
        let policy = &self.policy;
        let credentials = &policy.authority.egress.credentials;
        let may_prompt = credentials.iter().any(|held| matches!(held.value.secret, Secret::Command(_)));
        policy.authority.isolation.value == Isolation::Full
            && policy.authority.limits.controllers().next().is_none()
            && policy.options.shared_slots.is_none()
            && !may_prompt
    }

    fn start_proxy(&mut self, name: Option<&str>) -> Result<Proxy> {
        let parent = self.nested.as_ref().map(|(parent, _)| parent.policy.authority.network.value);
        let (proxy, certificates) =
            Proxy::start(&self.policy, name.filter(|_| parent == Some(Network::Proxy)))?;
        certificates.into_iter().for_each(|certificates| self.trust(certificates));
        Ok(proxy)
    }

    fn make_directories(&self, places: &Places) -> Result<()> {
        let policy = &self.policy;
        store::claim_own_directories(places, |path| {
            policy.authority.grants.covering(path).is_some_and(|(_, grant)| {
                grant.access == Access::Write && !matches!(grant.role, Role::Private(_))
            })
        })?;
        if self.nested.is_none() {
            store::note_writable_grants(policy, places);
        }
        let mut directories = policy.cache_directories().chain(policy.authority.to_make.iter().cloned());
        directories.try_for_each(|path| store::make_private(&path).cannot(format_args!("create {path}")))
    }
}
