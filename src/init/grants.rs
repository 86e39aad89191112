//! Live grants. The sandbox's supervisor plans each, since that takes the policy, globs and git's files.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use super::bounds::check_steps;
use super::service::Service;
use crate::error::{Cannot, Result, error};
use crate::mounts::calls::{clone_tree, open};
use crate::mounts::live_grant::LiveGrants;
use crate::protocol::blob;
use crate::protocol::call::{Call, Reply, Route, Subject};
use crate::protocol::channel::Channel;
use crate::protocol::log::{Denial, Denied, Entry};
use crate::protocol::messages::Event;
use crate::protocol::plan::{GrantPlan, Plan};

const MAX_PENDING: usize = 16;

pub struct Grants {
    mounts: LiveGrants,
    /// The supervisor is planning the first. Each plan starts from the policy that the last one left.
    pending: VecDeque<Pending>,
}

pub struct Pending {
    pub caller: Channel,
    pub subject: Subject,
    /// The three blobs that the supervisor fills, the description, and perhaps a tree.
    pub fds: Vec<OwnedFd>,
}

impl Grants {
    pub fn new(plan: &Plan) -> Self {
        Self { mounts: LiveGrants::new(plan), pending: VecDeque::new() }
    }
}

impl Service<'_> {
    pub(super) fn queue_grant(&mut self, mut grant: Pending) {
        let (waiting, given) = (self.sandbox.grants.pending.len(), grant.fds.len());
        // The supervisor answers in blobs of ours, because we take no descriptor from it.
        grant.fds.splice(..0, (0..3).filter_map(|_| blob::empty().ok()));
        if given == 0 || grant.fds.len() != given + 3 || waiting >= MAX_PENDING {
            return self.answer(&grant, Err(error!("too many grants are waiting for its runner")));
        }
        self.sandbox.grants.pending.push_back(grant);
        if waiting == 0 {
            self.ask_for_plan();
        }
    }

    fn ask_for_plan(&mut self) {
        let Some(Pending { subject, fds, .. }) = self.sandbox.grants.pending.front() else { return };
        // A sub-agent's supervisor gets no tree. It has the path in its own view by now.
        let lent = fds.iter().take(if self.sandbox.parent.is_none() { 5 } else { 4 });
        let lent = lent.filter_map(|fd| fd.try_clone().ok()).collect();
        self.supervisor.offer(&Event::PlanGrant(subject.clone()), lent);
    }

    pub(super) fn finish_grant(&mut self, planned: Result<bool>) {
        let Some(grant) = self.sandbox.grants.pending.pop_front() else { return };
        let outcome = planned.and_then(|inherits| inherits.then(|| self.carry_out(&grant)).transpose());
        self.supervisor.offer(&Event::Granted(matches!(outcome, Ok(Some(_)))), Vec::new());
        if let Some(outcome) = outcome.transpose() {
            let is_done = outcome.is_ok();
            self.answer(&grant, outcome);
            if is_done && let Err(error) = self.pass_grant_on(&grant).cannot("pass it on to sub-agents") {
                let _ = grant.caller.send(&Reply::Failed(self.sandbox.bounds.route.clone(), error), &[]);
            }
        }
        self.ask_for_plan();
    }

    fn answer(&mut self, Pending { caller, subject, .. }: &Pending, outcome: Result<Subject>) {
        let (target, access) = match outcome.as_ref().unwrap_or(subject) {
            Subject::Path(path, access) => (path.to_string(), Some(*access)),
            Subject::Host(rule, _) => (rule.clone(), None),
        };
        let route = self.sandbox.bounds.route.clone();
        let (entry, reply) = match outcome {
            Ok(given) => (Entry::Grant(given), Reply::Done(route, access)),
            Err(why) => (Entry::Denied(Denial::of(Denied::Grant, target, &why)), Reply::Failed(route, why)),
        };
        self.logs.write(entry);
        let _ = caller.send(&reply, &[]);
    }

    /// Returns what the sandbox has got. A host is the proxy's business, and changes only the policy here.
    fn carry_out(&mut self, Pending { subject, fds, .. }: &Pending) -> Result<Subject> {
        let (sandbox, mut given) = (&mut self.sandbox, subject.clone());
        let view = sandbox.view.as_ref().ok_or_else(|| error!("the run has no view of its own"))?;
        let policy = blob::check(&fds[1]).and_then(|_| fds[1].try_clone()).cannot("keep the policy")?;
        if let Subject::Path(path, access) = &mut given {
            let plan: GrantPlan = blob::unpack(&fds[0]).cannot("read the plan")?;
            check_steps(&plan.steps).and(check_steps(plan.cover.as_slice()))?;
            // A parent that gives from its own view gets no tree.
            let tree = fds.get(4).filter(|_| !plan.is_in_view);
            tree.map_or(Ok(()), |tree| sandbox.grants.mounts.add(view, path, tree, &plan))?;
            *access = plan.access;
            self.failure = sandbox.guards.add(&plan.guards, view).err().or(self.failure.take());
        }
        sandbox.policy = policy;
        Ok(given)
    }

    /// A child gets a path as it stands in our view, with our guards on it.
    fn pass_grant_on(&self, Pending { caller, subject, fds }: &Pending) -> io::Result<()> {
        self.sandbox.children.pass_on(caller, |_| {
            let mut lent = vec![fds[2].try_clone()?];
            if let (Subject::Path(path, _), Some(view)) = (subject, &self.sandbox.view) {
                lent.push(clone_tree(&open(&view.root, path)?)?);
            }
            Ok(Some((Call::Grant(Route::new(), subject.clone()), lent)))
        })
    }
}
