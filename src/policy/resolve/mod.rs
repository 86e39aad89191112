//! Merging layers into a [`Policy`] for this host.

mod admit;
mod checkout;
mod git_config;
mod guard_lists;
mod home_files;
mod identity;
mod wishes;
mod working_dir;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

pub use self::admit::unfit;
use super::expand::{Expanded, Unexpanded, expand};
use super::mask::Mask;
use super::path::{PathMap, RealPath};
use super::places::Places;
use super::profile::{Layer, Profile, Text};
use super::trace::Trace;
use super::{Inherit, Isolation, Network, Policy, Role, Skipped, Source, Sourced, Watching};
use crate::error::{Cannot, Result, error};
use crate::text::show;

/// `profiles` are the names that `layers` were unfolded from. Inside a sandbox there is a `parent`,
/// and without a profile its policy stands in for one; the result is then only a request, which
/// [`super::narrow`] has yet to cut down.
pub fn resolve(
    profiles: Vec<String>,
    mut layers: Vec<Layer>,
    places: &Places,
    parent: Option<&Policy>,
) -> Result<Policy> {
    for index in 0..layers.len() {
        for list in layers[index].profile.reset.clone() {
            layers[..index].iter_mut().for_each(|earlier| earlier.profile.clear(list));
        }
    }
    let policy = match parent {
        Some(parent) if profiles.is_empty() => like(parent),
        _ => empty(profiles, places),
    };
    let (key_stores, key_store_links) = places.key_stores();
    let mut resolver = Resolver { layers: &layers, places, parent, key_stores, key_store_links, policy };
    resolver.settings();
    resolver.variables()?;
    let working_dir = resolver.working_dir()?;
    resolver.grants(working_dir)?;
    resolver.caches()?;
    resolver.guards()?;
    resolver.carried_files()?;
    if parent.is_none() && resolver.policy.isolation.value == Isolation::Full {
        resolver.name_the_user();
        resolver.own_ssh_includes();
    }
    resolver.check_working_dir_is_shown()?;
    Ok(resolver.policy)
}

fn empty(profiles: Vec<String>, places: &Places) -> Policy {
    Policy {
        profiles,
        depth: 0,
        home: places.home.real.clone(),
        working_dir: Sourced::by_default(RealPath::new("/")),
        grants: PathMap::new(),
        links: PathMap::new(),
        substitutes: PathMap::new(),
        carried: PathMap::new(),
        project_store: None,
        to_make: Vec::new(),
        hidden: Mask::default(),
        protected: Mask::default(),
        alerts: PathMap::new(),
        guard_entries: Vec::new(),
        variables: Default::default(),
        network: Sourced::by_default(Network::None),
        timeout: None,
        copy_on_write: Sourced::by_default(false),
        watching: Sourced::by_default(Watching::Nothing),
        scratch: Vec::new(),
        isolation: Sourced::by_default(Isolation::Full),
        allow_userns: Sourced::by_default(false),
        inherit_grants: Sourced::by_default(Inherit::Write),
        max_concurrent: Sourced::by_default(8),
        max_depth: Sourced::by_default(5),
        accepted_gaps: BTreeSet::new(),
        skipped: Vec::new(),
    }
}

/// The parent's policy, less what reaches a child by inheritance and narrowing anyway.
fn like(parent: &Policy) -> Policy {
    let mut policy = parent.clone();
    policy.grants.retain(|_, grant| grant.role != Role::Work);
    if parent.isolation.value == Isolation::Landlock {
        policy.grants.retain(|_, grant| !matches!(grant.role, Role::Private(_)));
        policy.carried.clear();
    }
    // It is the parent's copy that a child's starts from, and goes back to.
    policy.carried.iter_mut().for_each(|(place, carried)| carried.seed = place.clone());
    // Those in system directories come along with the directories.
    policy.substitutes.retain(|path, _| parent.verdict(path).access().is_none());
    policy.to_make.clear();
    policy.copy_on_write = Sourced::by_default(false);
    // The parent's flags are not the child's, to be refused if they are cut.
    let settings = [
        &mut policy.network.source,
        &mut policy.max_concurrent.source,
        &mut policy.max_depth.source,
        &mut policy.allow_userns.source,
    ];
    let sources = policy.grants.values_mut().map(|grant| &mut grant.source).chain(settings);
    sources.for_each(|source| *source = Source::parent());
    (policy.timeout, policy.inherit_grants) = (None, Sourced::by_default(Inherit::Write));
    policy.skipped.clear();
    policy
}

struct Resolver<'a> {
    layers: &'a [Layer],
    places: &'a Places,
    parent: Option<&'a Policy>,
    key_stores: Vec<RealPath>,
    key_store_links: Vec<RealPath>,
    policy: Policy,
}

impl Resolver<'_> {
    /// The last value that any layer gives.
    fn last<T>(&self, flag: &str, get: impl Fn(&Profile) -> Option<T>) -> Option<Sourced<T>> {
        self.layers
            .iter()
            .rev()
            .find_map(|layer| Some(Sourced { value: get(&layer.profile)?, source: layer.source(flag) }))
    }

    /// A flag is taken as it is, for the shell has had its turn. None: a variable is unset.
    fn expand(&mut self, text: &Text, source: &Source) -> Result<Option<Expanded>> {
        if source.is_flag() {
            return Ok(Some(Expanded { text: text.0.clone(), from_variable: false }));
        }
        match expand(&text.0, &self.policy.home, &|name| std::env::var_os(name)) {
            Ok(expanded) => Ok(Some(expanded)),
            Err(unset @ Unexpanded::Unset(_)) => {
                let entry = show(&text.0).to_string();
                self.policy.skipped.push(Skipped {
                    entry,
                    reason: unset.to_string(),
                    source: source.clone(),
                });
                Ok(None)
            }
            Err(malformed) => Err(error!("{source}: cannot expand \"{}\": {malformed}", show(&text.0))),
        }
    }

    fn expand_path(&mut self, text: &Text, source: &Source) -> Result<Option<Expanded>> {
        if text.0.is_empty() {
            return Err(error!("{source}: a path is empty"));
        }
        self.expand(text, source)
    }

    /// Follows a path that, if relative, starts at the launch directory.
    fn trace_from_launch_dir(&self, path: &OsString) -> Result<Trace> {
        let start = if Path::new(path).is_absolute() { RealPath::new("/") } else { launch_dir()? };
        Ok(self.places.tracer.trace(&start, path))
    }

    fn settings(&mut self) {
        fn update<T>(setting: &mut T, value: Option<T>) {
            value.into_iter().for_each(|value| *setting = value);
        }
        if let Some(parent) = self.parent {
            self.policy.max_depth = Sourced { value: parent.max_depth.value, source: Source::parent() };
            self.policy.isolation = Sourced { value: parent.isolation.value, source: Source::parent() };
            self.policy.watching =
                Sourced { value: parent.watching.value.min(Watching::Writes), source: Source::parent() };
            // A top-level run has no parent to inherit from, so there it is a default for children.
            if parent.depth == 0 && parent.inherit_grants.value != Inherit::Write {
                self.policy.inherit_grants =
                    Sourced { value: parent.inherit_grants.value, source: Source::parent() };
            }
        }
        let network = self.last("--net", |profile| profile.network.mode);
        let inherit_grants = self.last("--inherit-grants", |profile| profile.inherit_grants);
        let max_concurrent =
            self.last("--max-concurrent", |profile| profile.subagents.max_concurrent.map(|count| count.0));
        let max_depth = self.last("", |profile| profile.subagents.max_depth.map(|depth| depth.0));
        self.policy.timeout =
            self.last("--timeout", |profile| profile.limits.timeout.map(|timeout| timeout.0));
        let isolation = self.last("--isolation", |profile| profile.isolation);
        let allow_userns = self.last("--allow-userns", |profile| profile.allow_userns);
        let copy_on_write = self.last("--cow", |profile| profile.copy_on_write);
        let watching = self.last("--watch", |profile| match profile.watch {
            _ if profile.watch_reads => Some(Watching::Everything),
            watch => watch.map(|on| if on { Watching::Writes } else { Watching::Nothing }),
        });
        update(&mut self.policy.copy_on_write, copy_on_write);
        update(&mut self.policy.watching, watching);
        self.policy.scratch.extend(self.layers.iter().flat_map(|layer| layer.profile.paths.scratch.clone()));
        update(&mut self.policy.isolation, isolation);
        update(&mut self.policy.allow_userns, allow_userns);
        update(&mut self.policy.network, network);
        update(&mut self.policy.inherit_grants, inherit_grants);
        update(&mut self.policy.max_concurrent, max_concurrent);
        update(&mut self.policy.max_depth, max_depth);
        self.policy.accepted_gaps.extend(self.layers.iter().flat_map(|layer| &layer.profile.accept_gaps));
    }

    fn variables(&mut self) -> Result<()> {
        for layer in self.layers {
            let source = layer.source("--env");
            for name in &layer.profile.env.inherit {
                // Naming a variable asks for the caller's value, over one that an earlier layer set.
                if std::env::var_os(&name.0).is_some() {
                    self.policy.variables.set.remove(&name.0);
                } else if self
                    .parent
                    .is_some_and(|parent| parent.variables.inherits(name.0.as_ref()).is_none())
                    && !super::glob::is_pattern(name.0.as_ref())
                {
                    self.policy.cut(show(&name.0), "the parent was not given this variable", &source)?;
                }
                self.policy.variables.inherit.push(Sourced { value: name.0.clone(), source: source.clone() });
            }
            for directory in &layer.profile.env.path {
                let directory = self.expand_path(directory, &source)?;
                self.policy.variables.path.extend(directory.map(|directory| directory.text));
            }
            for (name, value) in &layer.profile.env.set {
                if let Some(value) = self.expand(value, &source)? {
                    self.policy
                        .variables
                        .set
                        .insert(name.0.clone(), Sourced { value: value.text, source: source.clone() });
                }
            }
        }
        Ok(())
    }
}

fn launch_dir() -> Result<RealPath> {
    let found = std::env::current_dir().cannot("find the launch directory");
    found
        .map(RealPath::new)
        .map_err(|error| error.remedy("change to one that exists, or pass an absolute --cwd"))
}
