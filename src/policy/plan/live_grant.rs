//! Planning a directory's addition to a running sandbox.

use super::{Host, guarded, mounts, within};
use crate::error::{Result, error};
use crate::paths::{RealPath, Tree};
use crate::policy::addition::{Addition, sparing};
use crate::policy::trace::Tracer;
use crate::policy::{Access, Authority, Policy, Verdict};
use crate::protocol::plan::{Action, GrantPlan, Guard, Step};

/// Returns the plan, and the policy that holds once it is carried out. `tracer` sees the directory.
/// The guards that are found in it are added to `addition`. The parent can only read `read_only`.
pub fn make(
    held: &Policy,
    read_only: &[RealPath],
    host: &Host,
    addition: &mut Addition,
    tracer: &Tracer,
) -> Result<(GrantPlan, Policy)> {
    let policy = &held.with_read_only(read_only);
    let uncovered = addition.uncovered_in(policy);
    addition.check(&uncovered)?;
    addition.find_guards(&uncovered, tracer)?;
    let own = Addition { guards: sparing(addition.guards.clone(), held), ..addition.clone() };
    let (top, mut widened) = (&addition.path, own.applied_to(policy)?);
    // What the sandbox holds only for one sub-agent is no reason to spare it for the others.
    let for_heirs = sparing(addition.guards.clone(), &held.inheritable());
    if let Some((at, source)) = for_heirs.hidden.holds(top) {
        return Err(error!("the run hides {at} ({source})"));
    }
    widened.guard_relayed(top, &for_heirs);
    let (before, access) = (policy.verdict(top), widened.verdict(top).access().unwrap_or(Access::Read));
    let Authority { hidden, protected, .. } = &widened.authority;
    let gains = |at: &RealPath| policy.verdict(at).access() < widened.verdict(at).access();
    let gains_an_exception =
        [hidden, protected].iter().any(|mask| mask.marks().within(top).any(|(at, _)| gains(at)));
    if before.access() >= Some(access) && !gains_an_exception {
        return Ok((GrantPlan::in_view(access), widened));
    }

    let (mut steps, mut absent) = mounts::lay_out(&widened, host, &RealPath::new("/"), tracer)?;
    steps.retain(|step| {
        step.path.is_below(top) && !matches!(step.action, Action::Substitute(_) | Action::Overlay { .. })
    });
    absent.retain(|path| path.is_below(top));
    let is_new = |step: &&Step| matches!(step.action, Action::Bind { access, .. } if held.verdict(&step.path).access() < Some(access));
    let exceptions = steps.iter().filter(is_new).map(|step| step.path.clone()).collect();
    let paths: Vec<_> =
        guarded(&widened, &steps, &absent).map(|(path, action)| (within(top, path), action)).collect();
    let guards = (!paths.is_empty()).then(|| Guard { grant: top.clone(), paths }).into_iter().collect();
    let read_only_above = match before {
        Verdict::Granted(at, _) | Verdict::Protected(at, _) => Some(at.clone()),
        _ => None,
    };
    let cover = closed_above(held, top).map(|path| Step { path, action: Action::HideAllBut, rule: None });
    Ok((GrantPlan { access, is_in_view: false, read_only_above, cover, steps, exceptions, guards }, widened))
}

/// The hidden directory around `path`, if its cover shows nothing and so cannot be entered.
fn closed_above(held: &Policy, path: &RealPath) -> Option<RealPath> {
    let is_hidden = |above: &RealPath| matches!(held.verdict(above), Verdict::Hidden(..));
    let covered = path.ancestors().skip(1).map(RealPath::new).take_while(is_hidden).last()?;
    let is_in_view = held.verdict(&covered.join("..")).access().is_some();
    (is_in_view && !mounts::shows_something(held, &covered)).then_some(covered)
}

impl GrantPlan {
    /// For a directory that the sandbox has already.
    pub fn in_view(access: Access) -> Self {
        let (read_only_above, cover, steps, exceptions, guards) = Default::default();
        Self { access, is_in_view: true, read_only_above, cover, steps, exceptions, guards }
    }
}
