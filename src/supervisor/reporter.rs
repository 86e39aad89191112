//! What a supervisor tells of a run: on standard error, in the log, and in the report.

use std::collections::BTreeSet;

use super::alerts::Alerts;
use super::denials::{Denials, Need};
use super::grants::Granted;
use super::log::Log;
use crate::observer::Attempt;
use crate::policy::Policy;
use crate::policy::egress::Refusal;
use crate::policy::places::Places;
use crate::protocol::log::{Denial, Denied, Entry};
use crate::protocol::messages::Usage;
use crate::proxy::{CredentialUse, RequestRefusal};
use crate::store::Run;
use crate::store::denials::RecentDenials;
use crate::work::GitGuard;

/// A command can cause any number of denials. Past these, they are not logged or listed.
const MAX_LOGGED: usize = 10_000;
const MAX_DISTINCT: usize = 1000;

pub struct Reporter<'a> {
    pub alerts: Alerts,
    pub git: Option<GitGuard>,
    pub denials: Denials<'a>,
    pub log: Log,
    pub usage: Usage,
    /// The policy at the end, if a live grant has changed it.
    pub last_policy: Option<Policy>,
    refused: BTreeSet<String>,
    pub counters: Option<super::hint::Counters>,
    failures: BTreeSet<String>,
    /// The first denial of each target.
    pub denied: Vec<Denial>,
    logged: usize,
    recent: RecentDenials,
}

impl<'a> Reporter<'a> {
    pub fn new(places: &'a Places, run: &Run) -> Self {
        Self {
            alerts: Alerts::default(),
            git: None,
            denials: Denials::new(places),
            log: Log::default(),
            usage: Usage::default(),
            last_policy: None,
            counters: None,
            refused: BTreeSet::new(),
            failures: BTreeSet::new(),
            denied: Vec::new(),
            logged: 0,
            recent: RecentDenials::new(run),
        }
    }

    pub fn attempted(&mut self, policy: &Policy, attempt: Attempt) {
        if let Some(denial) = self.denials.note(policy, attempt) {
            self.denied.extend((self.denied.len() < MAX_DISTINCT).then(|| denial.clone()));
            self.record(Entry::Denied(denial));
        }
    }

    pub fn granted(&mut self, granted: &Granted) {
        self.alerts.add(&granted.absent, &granted.alerts);
    }

    pub fn end_git_guard(&mut self) {
        let warnings = self.git.take().map(GitGuard::end);
        self.warn(warnings.into_iter().flatten());
    }

    pub fn refused(&mut self, refusal: Refusal) {
        let denial =
            Denial { kind: Denied::Network, target: refusal.subject(), reason: refusal.reason.clone() };
        if self.refused.len() < MAX_DISTINCT && self.refused.insert(refusal.subject()) {
            tracing::warn!("{refusal}");
            self.denied.push(denial.clone());
            self.denials.needs.extend(refusal.need.map(|rule| (Need::Host(rule.to_string()), Vec::new())));
        }
        self.record(Entry::Denied(denial));
    }

    pub fn request_refused(&mut self, refusal: RequestRefusal) {
        let denial = Denial {
            kind: Denied::Network,
            target: refusal.target.to_string(),
            reason: format!("{}: {}", refusal.request, refusal.reason),
        };
        if self.failures.len() < MAX_DISTINCT && self.failures.insert(refusal.to_string()) {
            tracing::warn!("{refusal}");
            let is_listed = self.denied.iter().any(|listed| listed.target == denial.target);
            self.denied.extend((!is_listed && self.denied.len() < MAX_DISTINCT).then(|| denial.clone()));
        }
        self.record(Entry::Denied(denial));
    }

    pub fn warn_once(&mut self, warning: String) {
        if self.failures.len() < MAX_DISTINCT && self.failures.insert(warning.clone()) {
            self.warn([warning]);
        }
    }

    pub fn credential_used(&mut self, used: CredentialUse) {
        tracing::debug!("credential used: {used}");
        let CredentialUse { target, method, path, status, sub_agent } = used;
        self.log.loggers.write(Entry::Credential {
            host: target.to_string(),
            method,
            path,
            status,
            sub_agent,
        });
    }

    pub fn unreachable(&mut self, reason: String) {
        if self.failures.len() < MAX_DISTINCT && self.failures.insert(reason.clone()) {
            tracing::info!("{}", crate::text::show(&reason));
        }
    }

    pub fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            tracing::warn!("{warning}");
            self.record(Entry::Warning(warning));
        }
    }

    fn record(&mut self, note: Entry) {
        if let Entry::Denied(denial) = &note {
            // Only `top` would miss it: standard error, the log and the report have it too.
            let _ = self.recent.add(denial);
        }
        let note = match note {
            Entry::Denied(_) if self.logged > MAX_LOGGED => return,
            Entry::Denied(_) if self.logged == MAX_LOGGED => {
                Entry::Warning(format!("denials past the first {MAX_LOGGED} are not logged"))
            }
            note => note,
        };
        self.logged += 1;
        self.log.loggers.write(note);
    }
}
