//! What a sub-agent takes over from its parent before it is narrowed.

use super::{Bound, relayed_files};
use crate::error::{Result, error};
use crate::paths::{RealPath, Tree};
use crate::policy::limits::Limits;
use crate::policy::{
    Access, Authority, Grant, Inherit, Isolation, Network, Policy, Role, Source, Sourced, name_of,
};

/// The policy of a sub-agent that asks `parent` for `request`.
pub fn child_of(parent: &Policy, mut request: Policy) -> Result<Policy> {
    let (inheritable, bound) = (parent.inheritable(), parent.bound_for(&request.authority));
    let (held, asked) = (&bound.authority, &mut request.authority);
    request.options.inherits_hosts |= asked.network.value == Network::Host;
    check_is_possible(held, asked)?;
    asked.depth = held.depth + 1;
    // It shares its parent's overlay unless it asks for its own. A profile that the two have in common does not.
    let Sourced { value: wants_overlay, source } = &asked.copy_on_write;
    if !wants_overlay || held.copy_on_write.value && !source.is_flag() {
        asked.copy_on_write = Sourced { value: held.copy_on_write.value, source: Source::parent() };
    }
    share_equal_limits(&held.limits, &mut asked.limits);
    inherit_logs(held, asked);
    inherit_grants(&inheritable.authority, asked, request.options.inherit_grants.value);
    relayed_files::cut(parent, held, &mut request)?;
    // A test builds without the check, to show that the kernel holds by itself.
    if cfg!(skip_narrow) { Ok(request) } else { request.within(Bound::Parent(held)) }
}

fn check_is_possible(parent: &Authority, child: &Authority) -> Result<()> {
    if parent.depth >= parent.max_depth.value {
        let Sourced { value, source } = &parent.max_depth;
        return Err(error!(
            "cannot start a sub-agent at depth {}: max_depth is {value} ({source})",
            parent.depth + 1
        )
        .remedy("raise subagents.max_depth in the profile of the top-level run"));
    }
    if child.isolation.value != parent.isolation.value {
        return Err(error!(
            "{}: a sub-agent has its parent's isolation, which is {}",
            child.isolation.source,
            name_of(&parent.isolation.value)
        ));
    }
    let Limits { memory, pids, cpus, .. } = &parent.limits;
    let (held, asked) =
        ((memory, pids, cpus), (&child.limits.memory, &child.limits.pids, &child.limits.cpus));
    let is_lower = is_lower(asked.0, held.0) || is_lower(asked.1, held.1) || is_lower(asked.2, held.2);
    if is_lower && child.isolation.value == Isolation::Landlock {
        return Err(error!(
            "--memory, --pids and --cpus are not possible inside a sandbox with --isolation landlock"
        )
        .remedy("give them to the top-level run: its limits hold for the whole tree"));
    }
    Ok(())
}

fn is_lower<T: Ord>(asked: &Option<Sourced<T>>, held: &Option<Sourced<T>>) -> bool {
    asked.as_ref().is_some_and(|asked| held.as_ref().is_none_or(|held| asked.value < held.value))
}

/// A limit that equals the parent's is kept by the parent's cgroup, and needs none of its own.
fn share_equal_limits(parent: &Limits, child: &mut Limits) {
    fn share<T: Ord>(asked: &mut Option<Sourced<T>>, held: &Option<Sourced<T>>) {
        asked.take_if(|asked| held.as_ref().is_some_and(|held| held.value == asked.value));
    }
    share(&mut child.memory, &parent.memory);
    share(&mut child.pids, &parent.pids);
    share(&mut child.cpus, &parent.cpus);
}

fn inherit_logs(parent: &Authority, child: &mut Authority) {
    child.logs.retain(|own| own.source.is_flag() || parent.logs.iter().all(|held| held.value != own.value));
    child.logs.extend(
        parent.logs.iter().map(|held| Sourced { value: held.value.clone(), source: Source::parent() }),
    );
}

/// Adds the parent's working directory and grants, where the child has not asked for that very path.
fn inherit_grants(parent: &Authority, child: &mut Authority, how: Inherit) {
    let Some(most) = how.access() else { return };
    let (derived, others): (Vec<_>, Vec<_>) = parent.grants.iter().partition(|(_, grant)| {
        grant.source.is_repeated() || grant.source == Source::read_only_grant_of_entry()
    });
    for (path, grant) in others.into_iter().filter(|(_, grant)| grant.role == Role::Work) {
        if child.grants.get(path).is_none_or(|own| matches!(own.role, Role::Private(_) | Role::System)) {
            child.grants.insert(
                path.clone(),
                Grant { access: grant.access.min(most), role: Role::Work, source: Source::parent() },
            );
        }
    }
    // These depend on the child's entries above them, which the order of paths has settled by then.
    for (path, grant) in derived {
        if grant.source == Source::wider_grant() {
            if let Some(wider) = writable_around(path, parent, child) {
                child.grants.entry(path.clone()).or_insert(Grant { source: Source::wider_grant(), ..wider });
            }
        } else if child.grants.get(path).is_none_or(|own| !own.source.is_flag()) {
            child.grants.insert(path.clone(), child.live_grant(path, Access::Read));
        }
    }
}

/// The entry by which `child` would write to `exception`, if it had not inherited the key store for reading.
fn writable_around(exception: &RealPath, parent: &Authority, child: &Authority) -> Option<Grant> {
    let decides = |at: &RealPath| {
        parent.grants.get(at).is_some_and(|held| held.access == Access::Write)
            || child.grants.get(at).is_some_and(|own| own.source != Source::parent())
    };
    let (_, own) = child.grants.covering(&exception.ancestors().skip(1).map(RealPath::new).find(decides)?)?;
    (own.access == Access::Write && !matches!(own.role, Role::Private(_))).then(|| own.clone())
}
