//! The host's files that one policy reaches beyond another.

use std::collections::BTreeSet;
use std::path::Path;

use super::Comparison;
use crate::paths::inside::INSIDE_CERTIFICATES;
use crate::paths::{PathMap, RealPath, Tree};
use crate::policy::guards::{Entry, Guard};
use crate::policy::{Access, Grant, PROFILE_IN_USE, Policy, Role, Source, Verdict, glob};
use crate::text::show;

/// How much a command gets of one of the host's files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    /// A substitute, from which credentials are left out.
    Part,
    Read,
    Write,
}

impl From<Access> for Level {
    fn from(access: Access) -> Self {
        if access == Access::Write { Self::Write } else { Self::Read }
    }
}

fn is_node(grant: &Grant) -> bool {
    matches!(grant.role, Role::Socket | Role::Device)
}

/// The grants that are in force, and those that would be if their paths existed.
fn all_grants(policy: &Policy) -> impl Iterator<Item = (&RealPath, &Grant)> {
    policy.authority.grants.iter().chain(&policy.options.unmet.grants)
}

/// Each policy guards the files that it was read from, so those guards always differ.
fn is_of_own_file(source: &Source) -> bool {
    *source == Source::rule(PROFILE_IN_USE)
}

/// The level at `path`, as if every granted path existed, and the entry that gives it.
fn level<'a>(policy: &'a Policy, path: &RealPath) -> Option<(Level, &'a Source)> {
    let authority = &policy.authority;
    let present = authority.grants.covering(path);
    // Under a system directory a substitute only adds the caller's name, or changes a file's owner.
    if let Some((_, source)) = authority.substitutes.get(path)
        && present.is_none_or(|(_, grant)| grant.role != Role::System)
    {
        return Some((Level::Part, source));
    }
    let missing = policy.options.unmet.grants.covering(path);
    let granted = match missing.filter(|(at, _)| present.is_none_or(|(above, _)| at.starts_with(above))) {
        // Once a key store exists, the grant that names it lifts the guard that hides it.
        Some((at, grant)) => {
            let is_hidden = authority.hidden.holds(path).is_some_and(|(hidden, _)| hidden.is_below(at));
            (!is_hidden).then_some(grant)
        }
        None => policy.verdict(path).access().and(present).map(|(_, grant)| grant),
    };
    let mut marks =
        path.ancestors().filter_map(|above| authority.protected.marks().get(&RealPath::new(above)));
    let is_protected = marks.find(|mark| !is_of_own_file(&mark.source)).is_some_and(|mark| mark.on);
    let mounted = granted
        .filter(|grant| !is_node(grant))
        .map(|grant| (if is_protected { Level::Read } else { grant.access.into() }, &grant.source));
    let copies = authority.home_copies.values().filter(|copy| copy.seed == *path);
    let copied =
        copies.map(|copy| (if copy.is_written_back { Level::Write } else { Level::Read }, &copy.source));
    mounted.into_iter().chain(copied).max_by_key(|(level, _)| *level)
}

/// The paths at which [`level`] can differ from that of the directory above.
fn boundaries(policy: &Policy) -> impl Iterator<Item = &RealPath> {
    let authority = &policy.authority;
    all_grants(policy)
        .map(|(path, _)| path)
        .chain(authority.marked_paths())
        .chain(authority.substitutes.keys())
        .chain(authority.home_copies.values().map(|copy| &copy.seed))
}

/// Whether `policy` has `least` at `top`, or anywhere below it.
fn has_below(policy: &Policy, top: &RealPath, least: Level) -> bool {
    let mut places = boundaries(policy).filter(|path| path.starts_with(top)).chain([top]);
    places.any(|path| level(policy, path).is_some_and(|(level, _)| level >= least))
}

impl Comparison<'_> {
    pub(super) fn paths(&mut self, is_root: bool) {
        self.levels();
        self.sockets_and_devices();
        self.caches();
        self.patterns();
        self.alerts();
        self.overlay();
        if is_root {
            self.system_directories();
        }
    }

    fn levels(&mut self) {
        let (policy, bound) = (self.policy, self.bound);
        let nodes = all_grants(policy).chain(all_grants(bound)).filter(|(_, grant)| is_node(grant));
        let nodes: BTreeSet<_> = nodes.map(|(path, _)| path).collect();
        let places: BTreeSet<_> = boundaries(policy).chain(boundaries(bound)).collect();
        let netrc = policy.authority.home.join(".netrc");
        // The level that was reported at each place. What merely continues it below is not repeated.
        let mut reported = PathMap::new();
        for &path in places.difference(&nodes) {
            let held = level(bound, path).map(|(level, _)| level);
            let beyond = level(policy, path).filter(|(own, _)| Some(*own) > held);
            let above = reported.covering(path).and_then(|(_, level)| *level);
            reported.insert(path.clone(), beyond.map(|(own, _)| own));
            let Some((own, source)) = beyond.filter(|(own, _)| Some(*own) > above) else { continue };
            let what = match own {
                // These two hold only what `egress.rs` compares.
                Level::Part if *path == netrc || **path == *Path::new(INSIDE_CERTIFICATES) => continue,
                Level::Part => "can be read in part",
                Level::Read if held.is_some() => "can be read with its credentials",
                Level::Read => "can be read",
                Level::Write => "can be written",
            };
            let when = if policy.options.unmet.grants.contains_key(path) { " once it exists" } else { "" };
            self.add(path, format_args!("{what}{when} ({source})"));
        }
    }

    /// A grant of its directory does not open a socket or a device, so the bound must name it.
    fn sockets_and_devices(&mut self) {
        let is_hidden = |policy: &Policy, path| matches!(policy.verdict(path), Verdict::Hidden(..));
        let (policy, bound) = (self.policy, self.bound);
        for (path, own) in all_grants(policy).filter(|(path, own)| is_node(own) && !is_hidden(policy, path)) {
            if is_hidden(bound, path)
                || !all_grants(bound).any(|(at, held)| at == path && held.role == own.role)
            {
                let kind = if own.role == Role::Socket { "socket" } else { "device" };
                self.add(path, format_args!("is a {kind} that can be used ({})", own.source));
            }
        }
    }

    /// A cache shows nothing of the host's, but the next run executes what is left in it.
    fn caches(&mut self) {
        let (policy, bound) = (self.policy, self.bound);
        let mounted = policy.authority.grants.iter().filter(|(_, grant)| grant.is_cache());
        for (path, source) in
            mounted.map(|(path, own)| (path, &own.source)).chain(&policy.options.lazy_caches)
        {
            let is_kept = bound.authority.grants.covering(path).is_some_and(|(_, held)| held.is_cache())
                || bound.options.lazy_caches.covering(path).is_some();
            if !is_kept && !matches!(level(bound, path), Some((Level::Write, _))) {
                self.add(path, format_args!("is kept between runs ({source})"));
            }
        }
    }

    /// A glob may match nothing here and a secret elsewhere, so globs are also compared as written.
    fn patterns(&mut self) {
        let (policy, bound) = (self.policy, self.bound);
        let (own, held) = (&policy.authority.guard_entries, &bound.authority.guard_entries);
        let restricting = held.iter().filter(|entry| !entry.guard.lifts()).map(|entry| (entry, own));
        let lifting = own.iter().filter(|entry| entry.guard.lifts()).map(|entry| (entry, held));
        for (entry, others) in
            restricting.chain(lifting).filter(|(entry, _)| glob::is_pattern(&entry.pattern))
        {
            let anchor = entry.anchor.as_ref().unwrap_or(&bound.authority.working_dir.value);
            let names = Path::new(&entry.pattern).iter().take_while(|name| !glob::is_pattern(name));
            let top = names.fold(anchor.clone(), |top, name| top.join(name));
            let (matters_from, what) = match entry.guard {
                Guard::Hide => (Level::Read, "is not hidden".to_owned()),
                Guard::Protect => (Level::Write, "is not protected".to_owned()),
                Guard::Alert => (Level::Write, "raises no alert".to_owned()),
                Guard::Unhide => (Level::Read, format!("is unhidden ({})", entry.source)),
                Guard::Unprotect => (Level::Write, format!("is unprotected ({})", entry.source)),
            };
            if !others.iter().any(|other| does_as_much(other, entry)) && has_below(policy, &top, matters_from)
            {
                self.add(show(&Path::join(anchor, &entry.pattern)), what);
            }
        }
    }

    fn alerts(&mut self) {
        let (policy, bound) = (self.policy, self.bound);
        for (path, _) in bound.authority.alerts.iter().filter(|(_, source)| !is_of_own_file(source)) {
            if policy.authority.alerts.covering(path).is_none() && has_below(policy, path, Level::Write) {
                self.add(path, "raises no alert");
            }
        }
    }

    fn overlay(&mut self) {
        let (policy, held) = (self.policy, &self.bound.authority);
        let top = &held.working_dir.value;
        let is_direct = |path: &RealPath| {
            !policy.holds_back(path) && matches!(level(policy, path), Some((Level::Write, _)))
        };
        if held.copy_on_write.value
            && boundaries(policy).filter(|path| path.starts_with(top)).chain([top]).any(is_direct)
        {
            self.add("copy_on_write", format_args!("does not hold back the writes to {top}"));
        }
    }

    /// Root reads a system directory as any other user would, and any other grant as itself.
    fn system_directories(&mut self) {
        let (policy, bound) = (self.policy, self.bound);
        for (path, own) in &policy.authority.grants {
            let is_system =
                matches!(bound.verdict(path), Verdict::Granted(_, held) if held.role == Role::System);
            if is_system && matches!(own.role, Role::Work | Role::Home) {
                self.add(path, format_args!("is open to root's own access ({})", own.source));
            }
        }
    }

    /// A log or report, which the supervisor writes on the host.
    pub(super) fn written_for_the_run(&mut self, path: &RealPath, source: &Source) {
        if !matches!(level(self.bound, path), Some((Level::Write, _))) {
            self.add(path, format_args!("is written by the runner ({source})"));
        }
    }

    /// Whether the bound shows all of the host's file at `path`.
    pub(super) fn bound_reads(&self, path: &RealPath) -> bool {
        level(self.bound, path).is_some_and(|(level, _)| level >= Level::Read)
    }
}

/// Whether `one` has the same pattern as `other`, and at least its effect.
fn does_as_much(one: &Entry, other: &Entry) -> bool {
    let is_stronger = matches!(
        (one.guard, other.guard),
        (Guard::Hide, Guard::Protect | Guard::Alert) | (Guard::Protect, Guard::Alert)
    );
    (&one.anchor, &one.pattern) == (&other.anchor, &other.pattern)
        && (one.guard == other.guard || is_stronger)
}
