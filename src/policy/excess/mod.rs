//! What one policy holds beyond another, for `check --within`. These functions look at no file.
//!
//! [`super::narrow`] cannot answer this: it adds a bound's guards and limits without a word, and
//! knows nothing of the paths that this host lacks.

mod egress;
mod filter;
mod paths;
mod variables;

use std::fmt::Display;

use super::limits::Limits;
use super::{Access, Authority, Isolation, Policy, Sink, Source, Sourced, name_of};
use crate::text::show;

#[derive(Debug)]
pub struct Excess {
    /// A path, a host, a variable or a profile key.
    pub subject: String,
    pub detail: String,
    /// False if that depends on something which this host lacks.
    pub is_certain: bool,
}

/// Each thing that `policy` may do and `bound` may not. `is_root` says whether root runs them.
///
/// The patterns here and in the other files have no `..`, so a new field does not compile until it
/// is compared.
pub fn excess(policy: &Policy, bound: &Policy, is_root: bool) -> Vec<Excess> {
    let Authority {
        // Compared in `paths.rs`, by their effect.
        grants: _,
        substitutes: _,
        home_copies: _,
        project_store: _,
        hidden: _,
        protected: _,
        alerts: _,
        guard_entries: _,
        copy_on_write: _,
        // These give nothing without a grant.
        working_dir: _,
        links: _,
        to_make: _,
        // The caller decides these, for both alike.
        depth: _,
        home: _,
        variables,
        network,
        egress,
        limits,
        logs,
        report,
        approver,
        watching,
        isolation,
        allow_userns,
        allow_inner_sandbox,
        max_concurrent,
        max_depth,
        accepted_gaps,
    } = &policy.authority;
    let held = &bound.authority;
    let mut found = Comparison { policy, bound, found: Vec::new() };

    found.paths(is_root);
    found.variables(variables);
    found.at_most("network.mode", network, held.network.value, name_of);
    found.egress(egress, network.value);
    found.limits(limits);
    found.logs(logs);
    for own in approver.iter().filter(|own| held.approver.iter().all(|held| held.value != own.value)) {
        found.add(
            "approver",
            format_args!("is {} ({}), which runs outside the sandbox", own.value, own.source),
        );
    }
    for path in report.iter().filter(|path| !path.is_own_stream()) {
        found.written_for_the_run(path, &Source::Flag("--report".into()));
    }
    found.at_most("allow_userns", allow_userns, held.allow_userns.value, bool::to_string);
    found.at_most(
        "allow_inner_sandbox",
        allow_inner_sandbox,
        held.allow_inner_sandbox.value,
        bool::to_string,
    );
    found.at_most("subagents.max_concurrent", max_concurrent, held.max_concurrent.value, u32::to_string);
    found.at_most("subagents.max_depth", max_depth, held.max_depth.value, u32::to_string);
    if watching.value < held.watching.value {
        found.add("watch", "is off");
    }
    if (isolation.value, held.isolation.value) == (Isolation::Landlock, Isolation::Full) {
        found.add("isolation", format_args!("is landlock ({}), not full", isolation.source));
    }
    for gap in accepted_gaps - &held.accepted_gaps {
        found.add(name_of(&gap), "is an accepted gap");
    }
    found.unresolved();
    found.found
}

struct Comparison<'a> {
    policy: &'a Policy,
    bound: &'a Policy,
    found: Vec<Excess>,
}

impl Comparison<'_> {
    fn add(&mut self, subject: impl Display, detail: impl Display) {
        let (subject, detail) = (subject.to_string(), detail.to_string());
        if !self.found.iter().any(|known| known.subject == subject && known.detail == detail) {
            self.found.push(Excess { subject, detail, is_certain: true });
        }
    }

    fn at_most<T: Ord>(&mut self, key: &str, own: &Sourced<T>, held: T, text: impl Fn(&T) -> String) {
        if own.value > held {
            self.add(key, format_args!("is {} ({}), not {}", text(&own.value), own.source, text(&held)));
        }
    }

    fn limits(&mut self, own: &Limits) {
        let Limits { timeout, memory, pids, cpus, tmpfs: _ } = own;
        let held = &self.bound.authority.limits;
        self.limit("limits.timeout", timeout, &held.timeout);
        self.limit("limits.memory", memory, &held.memory);
        self.limit("limits.pids", pids, &held.pids);
        self.limit("limits.cpus", cpus, &held.cpus);
        if own.tmpfs_size() > held.tmpfs_size() {
            self.add("limits.tmpfs", format_args!("is {}, not {}", own.tmpfs_size(), held.tmpfs_size()));
        }
    }

    fn limit<T: Copy + Ord + Display>(
        &mut self,
        key: &str,
        own: &Option<Sourced<T>>,
        held: &Option<Sourced<T>>,
    ) {
        match (own, held) {
            (Some(own), Some(held)) => self.at_most(key, own, held.value, T::to_string),
            (None, Some(held)) => self.add(key, format_args!("is unlimited, not {}", held.value)),
            (_, None) => {}
        }
    }

    fn logs(&mut self, own: &[Sourced<Sink>]) {
        let held = &self.bound.authority.logs;
        let lacks =
            |logs: &[Sourced<Sink>], log: &Sourced<Sink>| logs.iter().all(|one| one.value != log.value);
        for log in held.iter().filter(|log| lacks(own, log)) {
            match &log.value {
                Sink::File(path) => self.add("audit.file", format_args!("is not {path}")),
                Sink::Journal => self.add("audit.journal", "is off"),
            }
        }
        for log in own.iter().filter(|log| lacks(held, log)) {
            if let Sink::File(path) = &log.value
                && !path.is_own_stream()
            {
                self.written_for_the_run(path, &log.source);
            }
        }
    }

    /// Entries that could lead anywhere are compared as they are written.
    fn unresolved(&mut self) {
        let held = &self.bound.options.unmet.entries;
        for Sourced { value: (text, access), source } in &self.policy.options.unmet.entries {
            let covers = |(other, most): &(_, Access)| other == text && most >= access;
            let subject = show(text).to_string();
            if !held.iter().any(|held| covers(&held.value))
                && self.found.iter().all(|known| known.subject != subject)
            {
                self.found.push(Excess {
                    subject,
                    detail: format!("stands for nothing on this host ({source}), and may on another"),
                    is_certain: false,
                });
            }
        }
    }
}
