//! Keeping one policy within another. These functions are pure: they look at no file.

use std::fmt::Display;

use super::mask::Mask;
use super::path::{PathMap, RealPath, Tree};
use super::{Access, Grant, Policy, Role, Source, Sourced, Verdict, name_of};
use crate::error::{Result, error};

/// The policy of a sub-agent that asks `parent` for `request`.
pub fn child_of(parent: &Policy, mut request: Policy) -> Result<Policy> {
    if parent.depth >= parent.max_depth.value {
        let Sourced { value, source } = &parent.max_depth;
        return Err(error!(
            "cannot start a sub-agent at depth {}: max_depth is {value} ({source})",
            parent.depth + 1
        )
        .remedy("raise subagents.max_depth in the profile of the top-level run"));
    }
    if request.isolation.value != parent.isolation.value {
        return Err(error!(
            "{}: a sub-agent has its parent's isolation, which is {}",
            request.isolation.source,
            name_of(&parent.isolation.value)
        ));
    }
    let Sourced { value: wants_overlay, source } =
        std::mem::replace(&mut request.copy_on_write, parent.copy_on_write.clone());
    if wants_overlay && (source.is_flag() || !parent.copy_on_write.value) {
        return Err(error!("--cow ({source}) is not possible inside a sandbox")
            .remedy("give it to the top-level run: its sub-agents share the overlay"));
    }
    request.depth = parent.depth + 1;
    inherit(parent, &mut request);
    // A test builds without the check, to show that the kernel holds by itself.
    if cfg!(skip_narrow) { Ok(request) } else { narrow(parent, request) }
}

/// Adds the parent's working directory and grants, where the child has not asked for that very path.
fn inherit(parent: &Policy, child: &mut Policy) {
    let Some(most) = child.inherit_grants.value.access() else { return };
    for (path, grant) in parent.grants.iter().filter(|(_, grant)| grant.role == Role::Work) {
        if child.grants.get(path).is_none_or(|own| matches!(own.role, Role::Private(_) | Role::System)) {
            child.grants.insert(
                path.clone(),
                Grant { access: grant.access.min(most), role: Role::Work, source: Source::parent() },
            );
        }
    }
}

/// The intersection of `request` and `bound`. What a profile loses is noted in `skipped`; what a
/// flag would lose is an error.
pub fn narrow(bound: &Policy, mut request: Policy) -> Result<Policy> {
    request.project_store.take_if(|store| bound.reach(store) != Some(Access::Write));
    request.settle_caches();
    request.grants = narrow_grants(bound, &mut request)?;
    for (own, bounds, verb) in [
        (request.hidden.clone(), &bound.hidden, "hides"),
        (request.protected.clone(), &bound.protected, "protects"),
    ] {
        for (path, source) in lifts_of(&own, bounds) {
            request.cut(path, &format!("the parent {verb} it"), source)?;
        }
    }
    request.hidden = request.hidden.union(&bound.hidden);
    request.protected = request.protected.union(&bound.protected);

    let directory = &request.working_dir.value;
    if matches!(request.verdict(directory), Verdict::Outside | Verdict::Hidden(..))
        && directory.parent().is_some()
    {
        return Err(error!("the parent does not hold the working directory {directory}")
            .remedy("choose one that it does with --cwd DIR"));
    }

    request.network = lesser(&mut request, |policy| &policy.network, bound, "the network", name_of)?;
    request.allow_userns =
        lesser(&mut request, |policy| &policy.allow_userns, bound, "allow_userns", bool::to_string)?;
    request.max_concurrent =
        lesser(&mut request, |policy| &policy.max_concurrent, bound, "max_concurrent", u32::to_string)?;
    request.max_depth = lesser(&mut request, |policy| &policy.max_depth, bound, "max_depth", u32::to_string)?;
    if let Some(limit) = &bound.timeout {
        if let Some(asked) = request.timeout.take_if(|asked| asked.value > limit.value) {
            let limit = humantime::format_duration(limit.value);
            request.cut("the timeout", &format!("the parent has {limit}"), &asked.source)?;
        }
        request.timeout.get_or_insert(Sourced { value: limit.value, source: Source::parent() });
    }
    request.accepted_gaps.retain(|gap| bound.accepted_gaps.contains(gap));
    Ok(request)
}

fn narrow_grants(bound: &Policy, request: &mut Policy) -> Result<PathMap<Grant>> {
    let asked = std::mem::take(&mut request.grants);
    let mut grants = PathMap::new();
    for (path, grant) in &asked {
        // A sandbox's own directories are new and empty, so they take nothing from the parent.
        if let Role::Private(_) = grant.role {
            grants.insert(path.clone(), grant.clone());
            continue;
        }
        // A grant of its directory does not open a socket or a device, so that vouches for neither.
        if matches!(grant.role, Role::Socket | Role::Device) {
            let is_parents_own =
                grant.role == Role::Socket && matches!(bound.verdict(path), Verdict::Private(_));
            if is_parents_own || bound.grants.get(path).is_some_and(|held| held.role == grant.role) {
                grants.insert(path.clone(), Grant { access: Access::Read, ..grant.clone() });
            } else {
                request.cut(path, "the parent does not hold it", &grant.source)?;
            }
            continue;
        }
        match bound.reach(path) {
            Some(held) if held >= grant.access => {}
            _ if grant.source == Source::parent() => {}
            Some(_) => request.cut(path, "the parent can only read it", &grant.source)?,
            None => request.cut(path, "the parent does not hold it", &grant.source)?,
        }
        if let Some((_, held)) = bound.grants.covering(path) {
            grants.insert(path.clone(), Grant { access: grant.access.min(held.access), ..grant.clone() });
        }
    }
    // Where the bound changes inside a grant, so does the intersection.
    let is_tree = |grant: &Grant| !matches!(grant.role, Role::Socket | Role::Device);
    for (path, held) in bound.grants.iter().filter(|(_, held)| is_tree(held)) {
        if let Some((_, grant)) = asked
            .covering(path)
            .filter(|(_, grant)| is_tree(grant) && !matches!(grant.role, Role::Private(_)))
        {
            let access = grant.access.min(held.access);
            if grants
                .covering(path)
                .is_none_or(|(_, above)| above.access != access || matches!(above.role, Role::Private(_)))
            {
                grants.insert(path.clone(), Grant { access, role: grant.role, source: Source::parent() });
            }
        }
    }
    Ok(grants)
}

/// The lifts in `own` that a user asked for, and that would lift something of `bounds`.
fn lifts_of<'a>(own: &'a Mask, bounds: &'a Mask) -> impl Iterator<Item = (&'a RealPath, &'a Source)> {
    let touches = |path: &RealPath| {
        bounds.holds(path).is_some() || bounds.marks().within(path).any(|(_, mark)| mark.on)
    };
    let lifts = own.marks().iter().filter(|(_, mark)| !mark.on && !matches!(mark.source, Source::Rule(_)));
    lifts.filter(move |(path, _)| touches(path)).map(|(path, mark)| (path, &mark.source))
}

fn lesser<T: Copy + Ord, D: Display>(
    request: &mut Policy,
    setting: impl Fn(&Policy) -> &Sourced<T>,
    bound: &Policy,
    name: &str,
    describe: impl Fn(&T) -> D,
) -> Result<Sourced<T>> {
    let (asked, held) = (setting(request).clone(), setting(bound).value);
    if asked.value <= held {
        return Ok(asked);
    }
    request.cut(
        format_args!("{name} {}", describe(&asked.value)),
        &format!("the parent has {}", describe(&held)),
        &asked.source,
    )?;
    Ok(Sourced { value: held, source: Source::parent() })
}

impl Policy {
    /// The most that the command can hand on at `path`, its own directories included.
    pub(super) fn reach(&self, path: &RealPath) -> Option<Access> {
        match self.verdict(path) {
            Verdict::Private(_) => Some(Access::Write),
            verdict => verdict.access(),
        }
    }

    /// Notes that the parent's policy takes `entry` away, or refuses if a flag asked for it.
    pub(super) fn cut(&mut self, entry: impl Display, why: &str, source: &Source) -> Result<()> {
        if source.is_flag() {
            return Err(error!("{source} asks for more than the parent holds: {entry}: {why}")
                .remedy("a sub-agent can only narrow; give it to the parent first"));
        }
        self.skipped.push(super::Skipped {
            entry: entry.to_string(),
            reason: format!("cut: {why}"),
            source: source.clone(),
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests;
