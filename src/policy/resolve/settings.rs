//! The parts of a policy that are not paths: single settings, variables and logs.

use super::{Resolver, launch_dir};
use crate::error::Result;
use crate::paths::RealPath;
use crate::policy::expand::variables_in;
use crate::policy::limits::Limits;
use crate::policy::profile::Text;
use crate::policy::{Inherit, Sink, Source, Sourced, Watching, glob};
use crate::text::show;

impl Resolver<'_> {
    pub(super) fn settings(&mut self) {
        fn update<T>(setting: &mut T, value: Option<T>) {
            value.into_iter().for_each(|value| *setting = value);
        }
        if let Some(parent) = self.parent {
            self.policy.authority.max_depth =
                Sourced { value: parent.authority.max_depth.value, source: Source::parent() };
            self.policy.authority.isolation =
                Sourced { value: parent.authority.isolation.value, source: Source::parent() };
            self.policy.authority.watching = Sourced {
                value: parent.authority.watching.value.min(Watching::Writes),
                source: Source::parent(),
            };
            // A top-level run has no parent to inherit from, so there it is a default for children.
            if parent.authority.depth == 0 && parent.options.inherit_grants.value != Inherit::Write {
                self.policy.options.inherit_grants =
                    Sourced { value: parent.options.inherit_grants.value, source: Source::parent() };
            }
        }
        let network = self.last("--net", |profile| profile.network.mode);
        let inherit_grants = self.last("--inherit-grants", |profile| profile.inherit_grants);
        let max_concurrent =
            self.last("--max-concurrent", |profile| profile.subagents.max_concurrent.map(|count| count.0));
        let max_depth = self.last("", |profile| profile.subagents.max_depth.map(|depth| depth.0));
        self.policy.authority.limits = Limits {
            timeout: self.last("--timeout", |profile| profile.limits.timeout),
            memory: self.last("--memory", |profile| profile.limits.memory),
            pids: self.last("--pids", |profile| profile.limits.pids.map(|count| count.0)),
            cpus: self.last("--cpus", |profile| profile.limits.cpus),
            tmpfs: self.last("", |profile| profile.limits.tmpfs),
        };
        self.policy.options.session =
            self.last("", |profile| profile.extra.session.clone()).map(|name| name.value);
        if self.policy.options.session.is_some() {
            self.policy.authority.home_copies.retain(|_, copy| copy.settings.is_some());
        }
        // Inside a sandbox, the parent's init keeps the queue.
        self.policy.options.shared_slots = self
            .last("", |profile| profile.extra.shared_slots.clone())
            .filter(|_| self.parent.is_none())
            .map(|slots| slots.value);
        for layer in self.layers {
            for (setting, reason, is_restriction) in &layer.profile.extra.left_out {
                match *is_restriction && !layer.profile.extra.is_warned {
                    true => self.policy.give_up(show(setting), reason, &layer.source("")),
                    false => self.policy.skip(show(setting), reason, &layer.source("")),
                }
            }
        }
        let isolation = self.last("--isolation", |profile| profile.isolation);
        let allow_userns = self.last("--allow-userns", |profile| profile.allow_userns);
        let inner_sandbox = self.last("--allow-inner-sandbox", |profile| profile.allow_inner_sandbox);
        let copy_on_write = self.last("--cow", |profile| profile.copy_on_write);
        let watching = self.last("--watch", |profile| match profile.watch {
            _ if profile.extra.watch_reads => Some(Watching::Everything),
            watch => watch.map(|on| if on { Watching::Writes } else { Watching::Nothing }),
        });
        update(&mut self.policy.authority.copy_on_write, copy_on_write);
        update(&mut self.policy.authority.watching, watching);
        self.policy
            .options
            .scratch
            .extend(self.layers.iter().flat_map(|layer| layer.profile.paths.scratch.clone()));
        update(&mut self.policy.authority.isolation, isolation);
        update(&mut self.policy.authority.allow_userns, allow_userns);
        update(&mut self.policy.authority.allow_inner_sandbox, inner_sandbox);
        update(&mut self.policy.authority.network, network);
        update(&mut self.policy.options.inherit_grants, inherit_grants);
        update(&mut self.policy.authority.max_concurrent, max_concurrent);
        update(&mut self.policy.authority.max_depth, max_depth);
        self.policy
            .authority
            .accepted_gaps
            .extend(self.layers.iter().flat_map(|layer| &layer.profile.accept_gaps));
    }

    pub(super) fn variables(&mut self) -> Result<()> {
        for layer in self.layers {
            let source = layer.source("--env");
            for name in &layer.profile.env.inherit {
                // Naming a variable asks for the caller's value, over one that an earlier layer set.
                if self.places.variable(&name.0).is_some() {
                    self.policy.authority.variables.set.remove(&name.0);
                } else if self
                    .parent
                    .is_some_and(|parent| parent.authority.variables.inherits(name.0.as_ref()).is_none())
                    && !glob::is_pattern(name.0.as_ref())
                {
                    self.policy.cut(show(&name.0), "the parent was not given this variable", &source)?;
                }
                self.policy
                    .authority
                    .variables
                    .inherit
                    .push(Sourced { value: name.0.clone(), source: source.clone() });
            }
            for directory in &layer.profile.env.path {
                let directory = self.expand_path(directory, &source)?;
                self.policy.authority.variables.path.extend(directory.map(|directory| directory.text));
            }
            for (name, value) in &layer.profile.env.set {
                let named = variables_in(&value.0);
                if !source.is_flag() && !source.is_foreign() {
                    let unset = named.iter().filter(|from| self.places.variable(from).is_none());
                    let sourced = |from: &String| Sourced { value: from.clone(), source: source.clone() };
                    self.policy.options.unmet.variables.extend(unset.map(sourced));
                }
                if let Some(value) = self.expand(value, &source)? {
                    let used = named
                        .into_iter()
                        .filter(|from| value.from_variable && self.places.variable(from).is_some());
                    self.policy.authority.variables.expanded.extend(used.map(|from| (name.0.clone(), from)));
                    self.policy
                        .authority
                        .variables
                        .set
                        .insert(name.0.clone(), Sourced { value: value.text, source: source.clone() });
                }
            }
        }
        let withheld = self.layers.iter().flat_map(|layer| &layer.profile.extra.withheld_variables);
        self.policy.authority.variables.withheld.extend(withheld.cloned());
        Ok(())
    }

    /// The logs and the report, which the command can neither read nor change.
    pub(super) fn logs(&mut self) -> Result<()> {
        for layer in self.layers {
            let (audit, source) = (&layer.profile.audit, layer.source("--events"));
            let file = audit.file.as_ref().map(|file| self.own_file(file, &source)).transpose()?;
            for value in file.map(Sink::File).into_iter().chain(audit.journal.then_some(Sink::Journal)) {
                if self.policy.authority.logs.iter().all(|log| log.value != value) {
                    self.policy.authority.logs.push(Sourced { value, source: source.clone() });
                }
            }
        }
        let report = self.last("--report", |profile| profile.extra.report.clone());
        self.policy.authority.report =
            report.map(|report| self.own_file(&report.value, &report.source)).transpose()?;
        Ok(())
    }

    fn own_file(&mut self, text: &Text, source: &Source) -> Result<RealPath> {
        let path = self.expand_required(text, source)?;
        let path = if source.is_flag() {
            launch_dir()?.join_or_replace(path)
        } else {
            self.policy.authority.working_dir.value.join_or_replace(path)
        };
        let real = self.withhold(&path, "sandbox-run's log")?;
        Ok(if path.is_own_stream() { path } else { real })
    }
}
