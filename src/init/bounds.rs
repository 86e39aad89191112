//! Keeping a sub-agent within its parent, whatever its plan says. The plan comes from inside the parent.
//!
//! Most of that is the kernel's work: the child's view is made of the parent's mounts, which are locked
//! in its user namespace, and its network is the parent's or an empty one. This is the rest.

use std::io;
use std::os::fd::OwnedFd;

use crate::error::{Cannot, Result, error};
use crate::mounts::calls::{identity, is_read_only, mount_at, mount_of, open};
use crate::paths::RealPath;
use crate::protocol::call::Route;
use crate::protocol::plan::{Action, Plan, Program, Rights, Step};

#[derive(Clone, Default)]
pub struct Bounds {
    /// The names that lead to us from the top-level run, whose own is empty.
    pub route: Route,
    pub max_depth: u32,
    pub max_concurrent: u32,
    pub tmpfs_bytes: u64,
    /// Those of the sandboxes above, and last our own.
    pub filters: Vec<Program>,
    /// The top-level plan's, if every plan from there to ours has one.
    pub brokered: Option<Program>,
    /// Ours, as of when a sub-agent last started.
    pub guards: super::guards::Inherited,
    /// The roots of the mounts whose sockets can be handed to a sub-agent: the sockets that were
    /// granted, and the directories in which no host process listens.
    connectable: Vec<(u64, u64)>,
}

impl Bounds {
    pub(super) fn new(plan: &Plan, above: Option<&super::Parent<'_>>) -> Result<Self> {
        let parent = above.map(|above| above.bounds);
        let mut filters = parent.map(|parent| parent.filters.clone()).unwrap_or_default();
        filters.extend((!filters.contains(&plan.filter)).then(|| plan.filter.clone()));
        parent.iter().try_for_each(|_| check_steps(&plan.steps))?;
        Ok(Self {
            route: above.map_or(Route::new(), |it| [&it.bounds.route[..], &[it.name.to_owned()]].concat()),
            max_depth: plan.max_depth.min(parent.map_or(u32::MAX, |parent| parent.max_depth)),
            max_concurrent: plan.max_concurrent.min(parent.map_or(u32::MAX, |parent| parent.max_concurrent)),
            tmpfs_bytes: plan.tmpfs_bytes.min(parent.map_or(u64::MAX, |parent| parent.tmpfs_bytes)),
            filters,
            brokered: plan.brokered.as_ref().and(parent.map_or(&plan.brokered, |it| &it.brokered).clone()),
            ..Self::default()
        })
    }

    /// The Landlock rule for the `mount` that `step` has made from the parent's view, `outside`.
    pub fn rule(
        &mut self,
        step: &Step,
        mount: &OwnedFd,
        outside: &OwnedFd,
        parent: Option<&Self>,
    ) -> Result<Option<Rights>> {
        let is_held =
            |from| parent.is_none_or(|parent| parent.can_connect(outside, from, mount).unwrap_or(false));
        let is_connectable = match &step.action {
            Action::Socket if !is_held(&step.path) => {
                return Err(error!("the parent does not hold the socket {}", step.path));
            }
            Action::Private { from } => is_held(from),
            action => matches!(action, Action::Socket | Action::Tmpfs),
        };
        let inspect = format_args!("inspect {}", step.path);
        self.connectable.extend(is_connectable.then(|| identity(mount)).transpose().cannot(inspect)?);
        // A rule is for the inode, so it would hold through a descriptor from a writable mount too.
        let is_too_wide =
            parent.is_some() && step.rule == Some(Rights::Write) && is_read_only(mount).cannot(inspect)?;
        Ok(if is_too_wide { Some(Rights::Read) } else { step.rule })
    }

    /// By mounts and not by names, because a command can rename the directories above a grant.
    fn can_connect(&self, root: &OwnedFd, path: &RealPath, expected: &OwnedFd) -> io::Result<bool> {
        let found = open(root, path)?;
        let (id, _) = mount_of(&found)?;
        let mut above = path.ancestors().filter_map(|above| open(root, &RealPath::new(above)).ok());
        let top = above.find(|above| mount_at(above) == Some(id)).ok_or(io::ErrorKind::NotFound)?;
        Ok(identity(&found)? == identity(expected)? && self.connectable.contains(&identity(&top)?))
    }
}

/// Refuses the steps that only a top-level run may have, and any rule that its step does not call for.
pub fn check_steps(steps: &[Step]) -> Result<()> {
    use Action::*;
    let fits = |step: &Step| match (&step.action, step.rule) {
        // The inits below it read their mounts there.
        _ if step.path.starts_with("/proc") => false,
        (Allow | Overlay { .. } | BindIdMapped | Proc(_) | Devpts, _) => false,
        (Bind { .. } | Private { .. } | Tmpfs | Substitute(_), Some(Rights::Read | Rights::Write)) => true,
        (Socket, Some(Rights::Connect)) | (Device, Some(Rights::Use)) => true,
        (_, rule) => rule.is_none(),
    };
    steps.iter().find(|step| !fits(step)).map_or(Ok(()), |step| {
        Err(error!("the request for a sub-agent is malformed: it cannot have that step at {}", step.path))
    })
}
