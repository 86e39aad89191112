//! Planning a directory's addition to a running sandbox.

use super::{Host, guarded, is_guard, mounts, within};
use crate::error::Result;
use crate::paths::RealPath;
use crate::policy::addition::Addition;
use crate::policy::trace::Tracer;
use crate::policy::{Access, Policy, Verdict};
use crate::protocol::plan::{Action, GrantPlan, Guard};

/// Returns the plan, and the policy that holds once it is carried out. `tracer` sees the directory.
/// The guards that are found in it are added to `addition`.
pub fn make(
    policy: &Policy,
    host: &Host,
    addition: &mut Addition,
    tracer: &Tracer,
) -> Result<(GrantPlan, Policy)> {
    let uncovered = addition.uncovered_in(policy);
    addition.check(&uncovered)?;
    addition.find_guards(&uncovered, tracer)?;
    let (top, widened) = (&addition.path, addition.applied_to(&uncovered)?);
    let (before, access) = (policy.verdict(top), widened.verdict(top).access().unwrap_or(Access::Read));
    let is_in_view = before.access() >= Some(access);

    let (mut steps, mut absent) = mounts::lay_out(&widened, host, &RealPath::new("/"), tracer)?;
    // In a directory that the view has already, the guards that were there stay in force.
    let is_new = |path: &RealPath| {
        path.is_below(top) && (!is_in_view || policy.verdict(path).access() == before.access())
    };
    steps.retain(|step| match step.action {
        Action::Substitute(_) | Action::Overlay { .. } => false,
        _ => is_new(&step.path) && (!is_in_view || is_guard(step)),
    });
    absent.retain(is_new);
    let paths: Vec<_> =
        guarded(&widened, &steps, &absent).map(|(path, action)| (within(top, path), action)).collect();
    let guards = (!paths.is_empty()).then(|| Guard { grant: top.clone(), paths }).into_iter().collect();
    let read_only_above = match before {
        Verdict::Granted(at, _) | Verdict::Protected(at, _) => Some(at.clone()),
        _ => None,
    };
    Ok((GrantPlan { access, is_in_view, read_only_above, steps, guards }, widened))
}
