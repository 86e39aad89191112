//! Merging layers into a [`Policy`] for this host.

mod admit;
mod approver;
mod caches;
mod checkout;
mod codex_skills;
mod credentials;
mod filter;
mod git_config;
mod git_trust;
mod guard_links;
mod guard_lists;
mod home_files;
mod identity;
mod idle_guards;
mod mise;
mod moved;
mod network;
mod programs;
mod projects;
mod requests;
mod settings;
mod settings_files;
mod working_dir;

use std::ffi::OsString;
use std::path::Path;

pub use self::admit::unfit;
use super::egress::{Egress, Secret};
use super::expand::{Expanded, Unexpanded, expand, home_in_flag};
use super::places::Places;
use super::profile::{Layer, Profile, Text};
use super::trace::Trace;
use super::{Access, Grant, Inherit, Isolation, Policy, Role, Source, Sourced, Unmet};
use crate::error::{Cannot, Result, error};
use crate::paths::RealPath;
use crate::paths::inside::INSIDE_CERTIFICATES;
use crate::text::show;

/// `profiles` are the names that `layers` were unfolded from. Inside a sandbox there is a `parent`,
/// and without a profile its policy stands in for one; the result is then only a request, which
/// [`super::narrow`] has yet to cut down.
pub fn resolve(
    profiles: Vec<String>,
    layers: Vec<Layer>,
    places: &Places,
    parent: Option<&Policy>,
) -> Result<Policy> {
    places.tracer.remembering_missing(|| resolve_layers(profiles, layers, places, parent))
}

fn resolve_layers(
    profiles: Vec<String>,
    mut layers: Vec<Layer>,
    places: &Places,
    parent: Option<&Policy>,
) -> Result<Policy> {
    let policy = match parent {
        Some(parent) if profiles.is_empty() => request_from(parent),
        _ => Policy::empty(profiles, places.home.real.clone()),
    };
    let mut resolver = Resolver::new(&mut layers, places, parent, policy)?;
    let working_dir = resolver.working_dir()?;
    resolver.grants(working_dir)?;
    resolver.programs()?;
    resolver.network()?;
    resolver.caches()?;
    resolver.base_directories();
    resolver.mise_tools();
    resolver.guards(None)?;
    resolver.home_copies()?;
    resolver.settings_files(false)?;
    resolver.codex_skills()?;
    resolver.withhold_secrets()?;
    resolver.logs()?;
    resolver.approver()?;
    if parent.is_none() && resolver.policy.authority.isolation.value == Isolation::Full {
        resolver.name_the_user();
        resolver.own_ssh_includes();
    }
    resolver.check_working_dir_is_shown()?;
    Ok(resolver.policy)
}

/// The working directory that `layers` lead to, for finding the files that make further layers.
pub fn working_dir_of(mut layers: Vec<Layer>, places: &Places, parent: Option<&Policy>) -> Result<RealPath> {
    layers
        .iter_mut()
        .for_each(|layer| (layer.profile.extra.left_out, layer.profile.env) = Default::default());
    let mut resolver =
        Resolver::new(&mut layers, places, parent, Policy::empty(Vec::new(), places.home.real.clone()))?;
    resolver.working_dir().map(|_| resolver.policy.authority.working_dir.value)
}

/// The run that a ceiling is resolved for. Its relative guards hold there.
pub struct Subject<'a> {
    pub working_dir: &'a RealPath,
    /// Its writable grants, which may be checkouts.
    pub tops: &'a [RealPath],
}

/// The policy of a ceiling. It has no working directory and no private directories.
pub fn resolve_ceiling(mut layers: Vec<Layer>, places: &Places, subject: Subject<'_>) -> Result<Policy> {
    let mut resolver =
        Resolver::new(&mut layers, places, None, Policy::empty(Vec::new(), places.home.real.clone()))?;
    resolver.grants(None)?;
    resolver.network()?;
    resolver.logs()?;
    resolver.approver()?;
    for held in resolver.policy.authority.egress.credentials.clone() {
        if let Secret::File(path) = &held.value.secret {
            resolver.withhold(path, "it holds a credential")?;
        }
    }
    let withheld = std::mem::take(&mut resolver.policy.authority.hidden);
    resolver.policy.authority.working_dir.value = subject.working_dir.clone();
    resolver.guards(Some(subject.tops))?;
    resolver.home_copies()?;
    resolver.settings_files(true)?;
    let mut policy = resolver.policy;
    policy.authority.hidden = policy.authority.hidden.union(&withheld);
    policy.authority.grants.retain(|_, grant| !matches!(grant.role, Role::Private(_)));
    for file in std::mem::take(&mut policy.authority.home_copies).into_values() {
        let access = if file.is_written_back { Access::Write } else { Access::Read };
        policy.authority.grants.insert(file.seed, Grant { access, role: Role::Home, source: file.source });
    }
    Ok(policy)
}

/// The request of a sub-agent that names no profile: its parent's policy, less what inheritance and
/// narrowing will add anyway.
pub fn request_from(parent: &Policy) -> Policy {
    let inheritable = parent.inheritable();
    let mut policy = Policy::clone(&inheritable);
    policy.options.inherits_hosts = true;
    policy.authority.grants.retain(|_, grant| grant.role != Role::Work && !grant.source.is_repeated());
    if parent.authority.isolation.value == Isolation::Landlock {
        policy.authority.grants.retain(|_, grant| !matches!(grant.role, Role::Private(_)));
        policy.authority.home_copies.clear();
    }
    // It is the parent's copy that a child's starts from, and goes back to.
    policy.authority.home_copies.iter_mut().for_each(|(place, copy)| copy.seed = place.clone());
    // A substitute inside a granted directory is already in the mount that the child inherits.
    policy.authority.substitutes.retain(|path, _| inheritable.verdict(path).access().is_none());
    policy.authority.substitutes.remove(Path::new(INSIDE_CERTIFICATES));
    policy.authority.to_make.clear();
    policy.authority.logs.clear();
    policy.authority.approver = None;
    // The parent has those ports already.
    policy.authority.egress.publish.clear();
    // The child gets the parent's substitute for `.netrc` unchanged.
    policy.authority.egress.netrc_hosts.clear();
    // Narrowing puts the parent's back.
    policy.authority.egress.filters.clear();
    policy.authority.copy_on_write = Sourced::by_default(false);
    // A child keeps every layer unless it needs an inner sandbox itself.
    policy.authority.allow_inner_sandbox = Sourced::by_default(false);
    // Cutting an entry that came from a flag is an error, and the child did not give these flags.
    let settings = [
        &mut policy.authority.network.source,
        &mut policy.authority.max_concurrent.source,
        &mut policy.authority.max_depth.source,
        &mut policy.authority.allow_userns.source,
    ];
    let Egress { allow, deny, host_ports, credentials, .. } = &mut policy.authority.egress;
    credentials.iter_mut().for_each(|held| held.value.is_parents = true);
    let rules = allow.iter_mut().chain(deny).map(|rule| &mut rule.source);
    let ways = host_ports
        .iter_mut()
        .map(|port| &mut port.source)
        .chain(credentials.iter_mut().map(|held| &mut held.source));
    let sources = policy
        .authority
        .grants
        .values_mut()
        .map(|grant| &mut grant.source)
        .chain(policy.authority.home_copies.values_mut().map(|copy| &mut copy.source))
        .chain(settings)
        .chain(rules)
        .chain(ways);
    sources.for_each(|source| *source = Source::parent());
    policy.options.inherit_grants = Sourced::by_default(Inherit::Write);
    policy.options.skipped.clear();
    policy.options.unmet = Unmet::default();
    policy
}

struct Resolver<'a> {
    layers: &'a [Layer],
    places: &'a Places,
    parent: Option<&'a Policy>,
    key_stores: Vec<RealPath>,
    key_store_links: Vec<RealPath>,
    /// For each of the stores, whether it is absent and no link leads to it.
    is_key_store_missing: Vec<bool>,
    /// Grants that are made if they are missing.
    may_make: Vec<RealPath>,
    /// What looks like a secret in a directory that `paths.programs` has granted.
    beside_programs: Vec<RealPath>,
    /// `lfs.storage` in the user's git settings.
    global_lfs_store: Option<RealPath>,
    policy: Policy,
}

impl<'a> Resolver<'a> {
    fn new(
        layers: &'a mut [Layer],
        places: &'a Places,
        parent: Option<&'a Policy>,
        policy: Policy,
    ) -> Result<Self> {
        for index in 0..layers.len() {
            for list in layers[index].profile.reset.clone() {
                layers[..index].iter_mut().for_each(|earlier| earlier.profile.clear(list));
            }
        }
        let (mut key_stores, mut key_store_links, mut is_key_store_missing) =
            <(Vec<_>, Vec<_>, Vec<_>)>::default();
        for trace in places.trace_key_stores() {
            is_key_store_missing.push(trace.is_missing() && trace.links.is_empty());
            key_store_links.extend(trace.links.into_iter().map(|(link, _)| link));
            key_stores.push(trace.real);
        }
        let to_make = layers.iter().flat_map(|layer| &layer.profile.extra.to_make);
        let may_make = to_make.map(|path| places.tracer.trace(&RealPath::new("/"), path).real).collect();
        let mut resolver = Self {
            layers,
            places,
            parent,
            key_stores,
            key_store_links,
            is_key_store_missing,
            may_make,
            beside_programs: Vec::new(),
            global_lfs_store: None,
            policy,
        };
        resolver.settings();
        resolver.variables().map(|()| resolver)
    }

    /// The last value that any layer gives.
    fn last<T>(&self, flag: &'static str, get: impl Fn(&Profile) -> Option<T>) -> Option<Sourced<T>> {
        self.layers
            .iter()
            .rev()
            .find_map(|layer| Some(Sourced { value: get(&layer.profile)?, source: layer.source(flag) }))
    }

    /// Expands `~` and variables, except in a flag, where the shell has done that. None: a variable is unset.
    fn expand(&mut self, text: &Text, source: &Source) -> Result<Option<Expanded>> {
        if source.is_flag() || source.is_foreign() {
            return Ok(Some(Expanded { text: text.0.clone(), from_variable: false }));
        }
        match expand(&text.0, &self.policy.authority.home, &|name| self.places.variable(name)) {
            Ok(expanded) => Ok(Some(expanded)),
            Err(unset @ Unexpanded::Unset(_)) => {
                self.policy.skip(show(&text.0), unset, source);
                Ok(None)
            }
            Err(malformed) => Err(error!("{source}: cannot expand \"{}\": {malformed}", show(&text.0))),
        }
    }

    fn expand_path(&mut self, text: &Text, source: &Source) -> Result<Option<Expanded>> {
        if text.0.is_empty() {
            return Err(error!("{source}: a path is empty"));
        }
        match home_in_flag(text.0.as_ref(), &self.policy.authority.home).filter(|_| source.is_flag()) {
            Some(path) => Ok(Some(Expanded { text: path.into(), from_variable: false })),
            None => self.expand(text, source),
        }
    }

    /// For a path without which the run cannot go on.
    fn expand_required(&mut self, text: &Text, source: &Source) -> Result<OsString> {
        let expanded = self.expand_path(text, source)?.map(|expanded| expanded.text);
        expanded.ok_or_else(|| error!("{source}: \"{}\" names a variable that is not set", show(&text.0)))
    }

    /// Follows a path that, if relative, starts at the launch directory.
    fn trace_from_launch_dir(&self, path: &OsString) -> Result<Trace> {
        let start = if Path::new(path).is_absolute() { RealPath::new("/") } else { launch_dir()? };
        Ok(self.places.tracer.trace(&start, path))
    }
}

pub fn launch_dir() -> Result<RealPath> {
    let found = std::env::current_dir().cannot("find the launch directory");
    found
        .map(RealPath::new)
        .map_err(|error| error.remedy("change to one that exists, or pass an absolute --cwd"))
}
