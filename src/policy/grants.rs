//! Deciding which of the paths that were asked for are granted.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

use rustix::fs::FileType;

use super::path::{PathMap, RealPath, Tree};
use super::places::Places;
use super::trace::Trace;
use super::{Access, Grant, Policy, Private, Role, Skipped, Source};
use crate::error::{Cannot, Result, error, reason};
use crate::text::{quote, show};

/// A path that some layer asks for.
pub struct Wish {
    pub written: OsString,
    pub trace: Trace,
    pub grant: Grant,
    pub from_variable: bool,
}

/// Adds `wishes`, which are in layer order, to the policy.
pub fn add(policy: &mut Policy, wishes: Vec<Wish>, places: &Places, key_stores: &[RealPath]) -> Result<()> {
    let mut present = Vec::new();
    for wish in wishes {
        present.extend(keep_if_present(policy, wish)?);
    }

    // An agent may have left a link wherever it could write, and a checkout may come with one.
    let mut agents_ground: PathMap<()> = [(policy.working_dir.value.clone(), ())].into();
    let writable = present.iter().filter(|wish| wish.grant.access == Access::Write);
    agents_ground.extend(writable.map(|wish| (wish.trace.real.clone(), ())));
    let planted = |wish: &Wish| {
        let mut links = wish.trace.links.iter().map(|(link, _)| link);
        links.find(|link| agents_ground.covering(link).is_some()).cloned()
    };
    // What a person wrote down, as against what a link or a variable chose.
    let named: PathMap<Access> = present
        .iter()
        .filter(|wish| !wish.from_variable && planted(wish).is_none())
        .map(|wish| (wish.trace.real.clone(), wish.grant.access))
        .collect();

    for wish in present {
        let Wish { trace, grant, written, .. } = &wish;
        let held =
            named.covering(&trace.real).filter(|(_, access)| **access >= grant.access).map(|(at, _)| at);
        let link = planted(&wish);
        if let (Some(link), None, false) = (&link, held, grant.source.is_flag()) {
            let why = format!("the link {link}, which a sandbox can write, leads it to {}", trace.real);
            tracing::warn!("not granting {} ({}): {why}", show(written), grant.source);
            policy.skipped.push(Skipped {
                entry: show(written).to_string(),
                reason: why,
                source: grant.source.clone(),
            });
            continue;
        }
        // A wider grant does not show a key store, so it cannot vouch for one.
        let vouched = held.is_some_and(|at| {
            !key_stores.iter().any(|store| store.is_below(at) && trace.real.starts_with(store))
        });
        if (wish.from_variable || link.is_some())
            && !vouched
            && let Some(what) = places.sensitivity(&trace.real, key_stores)
        {
            let flag = if grant.access == Access::Write { "--grant" } else { "--grant-ro" };
            return Err(error!(
                "{} ({}) leads to {}, which is {what}",
                show(written),
                grant.source,
                trace.real
            )
            .remedy(format!("if you mean it, add: {flag} {}", quote(&*trace.real))));
        }
        insert(policy, wish, places)?;
    }
    add_private(policy, places);
    Ok(())
}

/// A missing path is an error in a flag, and skipped in a profile.
fn keep_if_present(policy: &mut Policy, wish: Wish) -> Result<Option<Wish>> {
    let source = &wish.grant.source;
    let refusal = match &wish.trace.found {
        Err(cause) if cause.kind() == ErrorKind::NotFound => "it does not exist".to_owned(),
        Err(cause) => reason(std::io::Error::from_raw_os_error(cause.raw_os_error().unwrap_or(libc::EIO))),
        Ok(found) => match unfit(&wish.trace.real, *found, wish.grant.access) {
            Some(why) => return Err(error!("cannot grant {} ({source}): {why}", wish.trace.real)),
            None => return Ok(Some(wish)),
        },
    };
    if source.is_flag() {
        return Err(error!("cannot grant {} ({source}): {refusal}", wish.trace.real)
            .remedy("check the path, or create it first"));
    }
    policy.skipped.push(Skipped {
        entry: wish.trace.real.to_string(),
        reason: refusal,
        source: source.clone(),
    });
    Ok(None)
}

/// Why a path can never be a grant.
pub fn unfit(path: &RealPath, found: FileType, access: Access) -> Option<&'static str> {
    if path.starts_with("/proc") {
        Some("the sandbox has its own /proc")
    } else if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        Some("the sandbox has its own /dev")
    } else if path.starts_with("/sys") && access == Access::Write {
        Some("/sys can only be read")
    } else if !matches!(found, FileType::Directory | FileType::RegularFile) {
        Some("it is neither a directory nor a regular file")
    } else {
        None
    }
}

fn insert(policy: &mut Policy, wish: Wish, places: &Places) -> Result<()> {
    policy.links.extend(wish.trace.links);
    if wish.trace.real.parent().is_some() {
        policy.grants.insert(wish.trace.real, wish.grant);
        return Ok(());
    }
    // The view's root is always our own, so a grant of `/` is a grant of each thing in it.
    for (name, _) in places.tracer.children(&wish.trace.real).cannot("list /")? {
        let child = places.tracer.trace(&wish.trace.real, &name);
        let access = if name == "sys" { Access::Read } else { wish.grant.access };
        let fits = child.found.as_ref().is_ok_and(|found| unfit(&child.real, *found, access).is_none());
        if !child.links.is_empty() {
            policy.links.extend(child.links);
        } else if fits && name != "tmp" {
            policy.grants.insert(child.real, Grant { access, ..wish.grant.clone() });
        }
    }
    Ok(())
}

/// Adds the sandbox's own directories, except where the host's was asked for.
fn add_private(policy: &mut Policy, places: &Places) {
    let mut private = |path: RealPath, which| {
        let grant =
            Grant { access: Access::Write, role: Role::Private(which), source: Source::rule("the sandbox") };
        policy.grants.entry(path).or_insert(grant);
    };
    for (path, which) in
        [("/tmp", Private::Tmp), ("/var/tmp", Private::Scratch), ("/dev/shm", Private::Scratch)]
    {
        private(RealPath::new(path), which);
    }
    let shows_home = |(_, grant): (&RealPath, &Grant)| matches!(grant.role, Role::Work | Role::Home);
    if !policy.grants.covering(Path::new(&*policy.home)).is_some_and(shows_home) {
        let grant = Grant {
            access: Access::Write,
            role: Role::Private(Private::Home),
            source: Source::rule("the sandbox"),
        };
        policy.grants.insert(policy.home.clone(), grant);
    }
    policy.links.extend(places.home.links.iter().cloned());
}
