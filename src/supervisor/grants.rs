//! The supervisor's half of a live grant: it plans what init then mounts, or the proxy then allows.

#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use crate::error::{Cannot, Result, error};
use crate::mounts::calls::file_type;
use crate::paths::{RealPath, Tree};
use crate::policy::addition::Addition;
use crate::policy::change::{Change, Part, What};
use crate::policy::credential_commands::CredentialCommands;
use crate::policy::host_change::HostChange;
use crate::policy::mask::Mask;
use crate::policy::places::Places;
use crate::policy::plan::{self, Host};
use crate::policy::trace::Tracer;
use crate::policy::{Access, Held, Isolation, Policy, Verdict};
use crate::protocol::call::Subject;
use crate::protocol::plan::GrantPlan;
use crate::protocol::{blob, channel};

pub struct Grants<'a> {
    host: &'a Host,
    commands: CredentialCommands,
    /// With the grants that init has carried out.
    pub held: Held,
    pub has_grown: bool,
    /// The proxy has yet to confirm [`Planned::Hosts`].
    pub waits_for_proxy: bool,
    planned: Option<(Held, Granted)>,
    /// What it holds of its parent's private directories, at paths where the parent now has something else.
    superseded: Vec<RealPath>,
}

/// What a parent's supervisor adds to a change that it hands on.
#[derive(Default, Serialize, Deserialize)]
struct FromParent {
    /// What it can only read in the directory.
    read_only: Vec<RealPath>,
    /// Where the directory covers private files of its own.
    covered: Mask,
}

/// What a grant adds.
pub struct Granted {
    pub absent: Vec<RealPath>,
    pub alerts: Vec<RealPath>,
    /// The new [`Held`], as a blob.
    pub held: OwnedFd,
}

pub enum Planned {
    /// It is not for this sandbox.
    Passed,
    Taken,
    /// Taken, once the proxy has made this change.
    Hosts(HostChange),
}

impl<'a> Grants<'a> {
    pub fn new(host: &'a Host, held: Held, commands: CredentialCommands) -> Self {
        let (has_grown, waits_for_proxy, planned, superseded) = Default::default();
        Self { host, commands, held, has_grown, waits_for_proxy, planned, superseded }
    }

    /// Answers `Event::PlanGrant`.
    pub fn plan(&mut self, subject: &Subject, fds: &[OwnedFd]) -> Result<Planned> {
        let (policy, malformed) = (&self.held.policy, || error!("the request is malformed"));
        if policy.authority.isolation.value == Isolation::Landlock {
            return Err(error!("with --isolation landlock, the rules of a run are fixed at its start"));
        }
        let [for_plan, for_policy, for_children, description, lent @ ..] = fds else {
            return Err(malformed());
        };
        // A client sends the change alone.
        let alone = |_| blob::unpack(description).map(|change| (change, FromParent::default()));
        let (mut change, FromParent { mut read_only, covered }): (Change, _) =
            blob::unpack(description).or_else(alone).cannot("read the request")?;
        self.superseded.extend(policy.held_within(&covered));
        let mut for_them = FromParent::default();
        let Some(part) = change.part_of(&self.held.route) else { return Ok(Planned::Passed) };
        let (is_inherited, is_closed) = (change.is_inherited, policy.is_closed_to(&change.what));
        let (mut held, mut hosts, mut absent, mut alerts) = (self.held.clone(), None, Vec::new(), Vec::new());
        match (&mut change.what, subject) {
            (What::Path(addition), Subject::Path(path, access)) => {
                (addition.path, addition.access) = (path.clone(), addition.access.min(*access));
                if part == Part::Heir {
                    let Some(most) = policy.options.inherit_grants.value.access() else {
                        return Ok(Planned::Passed);
                    };
                    addition.access = addition.access.min(most);
                }
                let overlaps = |at: &&RealPath| path.starts_with(at) || at.starts_with(path);
                if let Some(at) = self.superseded.iter().find(overlaps).filter(|_| part != Part::Giver) {
                    return Err(error!("it was given its parent's private {at}, which is in the way")
                        .remedy("start that sub-agent again"));
                }
                read_only.retain(|_| addition.access == Access::Write);
                let plan;
                (plan, held.policy) = match is_inherited {
                    true => self.add(addition, &read_only, lent.first())?,
                    false => self.add_approved(addition, &read_only, part, lent.first())?,
                };
                if matches!(part, Part::Recipient | Part::Heir) {
                    held.policy.adopt(path, addition.access, policy);
                }
                for_them.read_only = held.policy.hand_on(addition);
                if !plan.is_in_view {
                    for_them.covered = policy.private_within(path);
                }
                fill(for_plan, &plan).cannot("write the plan")?;
                absent.extend(plan::absent(&plan.guards, &plan.steps));
                // A protected directory may have a writable exception.
                let is_writable = plan.access.max(addition.access) == Access::Write;
                alerts.extend(addition.guards.alerts.keys().filter(|_| is_writable).cloned());
            }
            (What::Path(_), _) => return Err(malformed()),
            _ if part == Part::Heir && is_closed => return Ok(Planned::Passed),
            (What::Lift(rule), _) => hosts = Some(HostChange::Lift(rule.clone())),
            (What::Allow(rule), _) => hosts = policy.to_allow(rule, part)?,
            (What::Deny(rule), _) => {
                hosts = policy.require_proxy().map(|()| Some(HostChange::Deny(rule.clone())))?
            }
        }
        if let Some(HostChange::Lift(rule)) = &hosts {
            change.what = What::Lift(rule.clone());
        }
        hosts.iter().for_each(|hosts| held.policy.authority.egress.apply(hosts.clone()));
        let filled = fill(for_policy, &held).and(fill(for_children, &(change, for_them)));
        let blob = filled.and_then(|()| for_policy.try_clone()).cannot("write the plan")?;
        self.planned = Some((held, Granted { held: blob, absent, alerts }));
        Ok(hosts.map_or(Planned::Taken, Planned::Hosts))
    }

    /// For a path that is on its way to one sandbox. Whoever holds it already hands it on from its own view.
    fn add_approved(
        &self,
        addition: &mut Addition,
        read_only: &[RealPath],
        part: Part,
        tree: Option<&OwnedFd>,
    ) -> Result<(GrantPlan, Policy)> {
        let (policy, path, access) = (&self.held.policy, addition.path.clone(), addition.access);
        // A parent can also give from its private directories, but not one that only stands in for the
        // host's on the way to a grant. In those places, the host means its own files.
        let is_plain =
            policy.authority.grants.within(&path).all(|(at, grant)| *at == path && grant.is_cache());
        let held = if part == Part::Giver && is_plain {
            policy.reach(&path)
        } else {
            policy.verdict(&path).access()
        };
        if held >= Some(access) {
            return Ok((GrantPlan::in_view(access), policy.clone()));
        }
        if part == Part::Giver {
            return Err(if held.is_some() {
                error!("it can only read that itself")
            } else {
                error!("it does not hold that itself")
            });
        }
        let (plan, mut widened) = self.add(addition, read_only, tree)?;
        if let Verdict::Protected(at, source) = widened.verdict(&path)
            && access == Access::Write
        {
            return Err(error!("the run protects {at} ({source})"));
        }
        if part == Part::Relay {
            widened.relay(&path, policy);
        }
        Ok((plan, widened))
    }

    fn add(
        &self,
        addition: &mut Addition,
        read_only: &[RealPath],
        tree: Option<&OwnedFd>,
    ) -> Result<(GrantPlan, Policy)> {
        let path = addition.path.clone();
        // A sub-agent's supervisor has it in its own view, and init checks each path that we name.
        let open = || {
            Ok(rustix::fs::open(&*path, rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC, 0.into())?)
        };
        let tree = tree.map_or_else(open, OwnedFd::try_clone).cannot(format_args!("open {path}"))?;
        // A file has nothing in it to guard, and a pattern finds it by way of its directory.
        let is_file = file_type(&tree).cannot(format_args!("inspect {path}"))?.is_file();
        let tracer = if is_file { Tracer::default() } else { Tracer::of_tree(path, &tree) };
        let (plan, widened) =
            plan::live_grant::make(&self.held.policy, read_only, self.host, addition, &tracer)?;
        self.commands.admit_grant(&addition.path, &widened)?;
        if widened.authority.depth == 0 {
            crate::store::note_writable_grants(&widened, &Places::find());
        }
        Ok((plan, widened))
    }

    /// The policy that holds once init has carried the last plan out.
    pub fn planned(&self) -> Option<&Policy> {
        self.planned.as_ref().map(|(held, _)| &held.policy)
    }

    /// For `Event::Granted`.
    pub fn settle(&mut self, is_done: bool) -> Option<Granted> {
        let (held, granted) = self.planned.take().filter(|_| is_done)?;
        (self.held, self.has_grown) = (held, true);
        Some(granted)
    }
}

fn fill(blob: &OwnedFd, value: &impl Serialize) -> io::Result<()> {
    blob::fill(blob, &channel::encode(value)?)
}
