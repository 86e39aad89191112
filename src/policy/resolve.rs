//! Merging layers into a [`Policy`] for this host.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Component, Path};

use super::expand::{Expanded, Unexpanded, expand};
use super::grants::{self, Wish};
use super::guards::{self, Entry, Guard};
use super::mask::Mask;
use super::path::{PathMap, RealPath, Tree};
use super::places::Places;
use super::profile::{Layer, Origin, Profile, Text};
use super::trace::Trace;
use super::{Access, Grant, Network, Policy, Role, Skipped, Source, Sourced, Verdict};
use crate::error::{Cannot, Result, error};
use crate::text::{quote, show};

/// `profiles` are the names that `layers` were unfolded from.
pub fn resolve(profiles: Vec<String>, mut layers: Vec<Layer>, places: &Places) -> Result<Policy> {
    for index in 0..layers.len() {
        for list in layers[index].profile.reset.clone() {
            layers[..index].iter_mut().for_each(|earlier| earlier.profile.clear(list));
        }
    }
    let policy = Policy {
        profiles,
        home: places.home.real.clone(),
        working_dir: Sourced::by_default(RealPath::new("/")),
        grants: PathMap::new(),
        links: PathMap::new(),
        hidden: Mask::default(),
        protected: Mask::default(),
        alerts: PathMap::new(),
        standing_guards: Vec::new(),
        variables: Default::default(),
        network: Sourced::by_default(Network::None),
        timeout: None,
        accepted_gaps: BTreeSet::new(),
        skipped: Vec::new(),
    };
    let mut resolver = Resolver { layers: &layers, places, key_stores: places.key_stores(), policy };
    resolver.settings()?;
    let working_dir = resolver.working_dir()?;
    resolver.grants(working_dir)?;
    resolver.guards()?;
    resolver.check_working_dir()?;
    Ok(resolver.policy)
}

struct Resolver<'a> {
    layers: &'a [Layer],
    places: &'a Places,
    key_stores: Vec<RealPath>,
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

    fn launch_dir(&self) -> Result<RealPath> {
        let found = std::env::current_dir().cannot("find the launch directory");
        found
            .map(RealPath::new)
            .map_err(|error| error.remedy("change to one that exists, or pass an absolute --cwd"))
    }

    /// Follows a path that, if relative, starts at the launch directory.
    fn trace_from_launch_dir(&self, path: &OsString) -> Result<Trace> {
        let start = if Path::new(path).is_absolute() { RealPath::new("/") } else { self.launch_dir()? };
        Ok(self.places.tracer.trace(&start, path))
    }

    fn settings(&mut self) -> Result<()> {
        if let Some(network) = self.last("--net", |profile| profile.network.mode) {
            self.policy.network = network;
        }
        if let Some(timeout) =
            self.last("--timeout", |profile| profile.limits.timeout.map(|timeout| timeout.0))
        {
            self.policy.timeout = Some(timeout);
        }
        for layer in self.layers {
            self.policy.accepted_gaps.extend(&layer.profile.accept_gaps);
            let source = layer.source("--env");
            for name in &layer.profile.env.inherit {
                // Naming a variable asks for the caller's value, over one that an earlier layer set.
                if std::env::var_os(&name.0).is_some() {
                    self.policy.variables.set.remove(&name.0);
                }
                self.policy.variables.inherit.push(Sourced { value: name.0.clone(), source: source.clone() });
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

    /// The override, else the configured directory, else the launch directory.
    fn working_dir(&mut self) -> Result<Wish> {
        let (written, source) = match self.last("--cwd", |profile| profile.working_dir.clone()) {
            Some(Sourced { value, source }) => match self.expand_path(&value, &source)? {
                Some(expanded) => (expanded.text, source),
                None => {
                    return Err(error!(
                        "{source}: working_dir \"{}\" names a variable that is not set",
                        show(&value.0)
                    ));
                }
            },
            None => (".".into(), Source::rule("the launch directory")),
        };
        let trace = self.trace_from_launch_dir(&written)?;
        rustix::fs::stat(Path::new(&written).join("."))
            .cannot(format_args!("use {} ({source}) as the working directory", trace.real))
            .map_err(|error| error.remedy("create it, or choose another with --cwd DIR"))?;
        if source.is_flag() {
            self.check_roots(&trace.real)?;
        }
        let access =
            self.last("", |profile| profile.working_dir_access).map_or(Access::Write, |access| access.value);
        self.policy.working_dir = Sourced { value: trace.real.clone(), source };
        let grant = Grant { access, role: Role::Work, source: Source::rule("the working directory") };
        Ok(Wish { written, trace, grant, from_variable: false })
    }

    fn check_roots(&mut self, directory: &RealPath) -> Result<()> {
        let mut roots = Vec::new();
        let mut bounded = false;
        for layer in self.layers {
            for root in &layer.profile.working_dir_roots {
                bounded = true;
                if let Some(root) = self.expand_path(root, &layer.source(""))? {
                    roots.push(self.trace_from_launch_dir(&root.text)?.real);
                }
            }
        }
        if !bounded || roots.iter().any(|root| directory.starts_with(root)) {
            return Ok(());
        }
        let roots: Vec<_> = roots.iter().map(ToString::to_string).collect();
        Err(error!("--cwd {directory} is outside working_dir_roots ({})", roots.join(", "))
            .remedy("choose a directory below one of them, or add a root to the profile"))
    }

    fn grants(&mut self, mut working_dir: Wish) -> Result<()> {
        let mut wishes = Vec::new();
        for layer in self.layers {
            let (paths, home) = (&layer.profile.paths, &layer.profile.home);
            let role = if layer.is_base() { Role::System } else { Role::Work };
            // Where one layer asks for both, the narrower comes last and wins.
            for (list, flag, access, role) in [
                (&paths.write, "--grant", Access::Write, role),
                (&home.write, "--home-rw", Access::Write, Role::Home),
                (&paths.read, "--grant-ro", Access::Read, role),
                (&home.read, "--home-ro", Access::Read, Role::Home),
            ] {
                for text in list {
                    wishes.extend(self.wish(text, Grant { access, role, source: layer.source(flag) })?);
                }
            }
        }

        let directory = working_dir.trace.real.clone();
        let named = |wish: &Wish| wish.trace.real == directory && wish.grant.source.is_flag();
        if let Some(what) =
            self.places.sensitivity(&directory, &self.key_stores).filter(|_| !wishes.iter().any(named))
        {
            return Err(error!("the working directory {directory} is {what}").remedy(format!(
                "choose a project with --cwd DIR, or if you mean it, add: --grant {}",
                quote(&*directory)
            )));
        }
        // The links were followed by whoever chose the directory, and are only wanted inside.
        self.policy.links.extend(std::mem::take(&mut working_dir.trace.links));
        // It goes first, so that an entry for the same path wins.
        wishes.insert(wishes.iter().take_while(|wish| wish.grant.role == Role::System).count(), working_dir);
        grants::add(&mut self.policy, wishes, self.places, &self.key_stores)
    }

    fn wish(&mut self, text: &Text, grant: Grant) -> Result<Option<Wish>> {
        let source = &grant.source;
        let Some(Expanded { text: path, from_variable }) = self.expand_path(text, source)? else {
            return Ok(None);
        };
        let tracer = &self.places.tracer;
        let trace = if grant.role == Role::Home {
            let home = &self.policy.home;
            let path = Path::new(&path);
            let path = path.strip_prefix("~").unwrap_or(path);
            let climbs = path.components().any(|part| part == Component::ParentDir);
            let spelled_home = std::env::var_os("HOME").is_some_and(|home| path.starts_with(home));
            // A variable such as CARGO_HOME may move a tool's home anywhere.
            if !from_variable && (climbs || path.is_absolute() && !path.starts_with(home) && !spelled_home) {
                return Err(error!("{source}: {} is not inside the home directory", show(path))
                    .remedy("grant other paths with --grant or --grant-ro (paths.write, paths.read)"));
            }
            tracer.trace(home, path)
        } else if source.is_flag() {
            self.trace_from_launch_dir(&path)?
        } else {
            tracer.trace(&self.policy.working_dir.value, path)
        };
        Ok(Some(Wish { written: text.0.clone(), trace, grant, from_variable }))
    }

    fn guards(&mut self) -> Result<()> {
        let mut entries = self.key_store_entries();
        for (index, layer) in self.layers.iter().enumerate() {
            if let Origin::File(path) = &layer.origin
                && path.is_file()
            {
                let route = self.places.tracer.trace(&RealPath::new("/"), path).into_route();
                entries
                    .extend(route.map(|path| Entry::exact(Guard::Protect, path, index, "a profile in use")));
            }
            let paths = &layer.profile.paths;
            for (list, flag, guard) in [
                (&paths.hide, "--hide", Guard::Hide),
                (&paths.unhide, "--unhide", Guard::Unhide),
                (&paths.protect, "--protect", Guard::Protect),
                (&paths.unprotect, "--unprotect", Guard::Unprotect),
                (&paths.alert, "", Guard::Alert),
            ] {
                let source = layer.source(flag);
                for text in list {
                    if let Some(Expanded { text: pattern, .. }) = self.expand_path(text, &source)? {
                        let (anchor, pattern) = self.anchor(layer, pattern)?;
                        entries.push(Entry { guard, anchor, pattern, layer: index, source: source.clone() });
                    }
                }
            }
        }

        let tracer = &self.places.tracer;
        let is_top = |(path, grant): &(&RealPath, &Grant)| {
            **path == self.policy.working_dir.value
                || grant.role == Role::Work
                    && grant.access == Access::Write
                    && tracer.file_type(&path.join(".git")).is_ok()
        };
        let tops: Vec<_> = self.policy.grants.iter().filter(is_top).map(|(path, _)| path.clone()).collect();
        let guards = guards::expand(tracer, &entries, &tops)?;
        (self.policy.hidden, self.policy.protected, self.policy.alerts) =
            (guards.hidden, guards.protected, guards.alerts);
        entries.retain(|entry| {
            entry.anchor.as_ref() != Some(&self.policy.working_dir.value)
                || Path::new(&entry.pattern).starts_with("..")
        });
        self.policy.standing_guards = entries;
        self.guard_our_own();
        Ok(())
    }

    /// Splits a guard into the part that is literal and the part that may be a glob.
    fn anchor(&self, layer: &Layer, pattern: OsString) -> Result<(Option<RealPath>, OsString)> {
        let path = Path::new(&pattern);
        let path = path.strip_prefix(".").unwrap_or(path);
        if path.is_absolute() {
            let mut known = [&self.policy.working_dir.value, &self.policy.home].into_iter();
            let split =
                known.find_map(|anchor| Some((Some(anchor.clone()), path.strip_prefix(anchor).ok()?.into())));
            return Ok(split.unwrap_or((Some(RealPath::new("/")), path.into())));
        }
        let anchor = match layer.origin {
            Origin::Flags => Some(self.launch_dir()?),
            Origin::BuiltIn(_) => None,
            Origin::File(_) => Some(self.policy.working_dir.value.clone()),
        };
        Ok((anchor, path.into()))
    }

    /// Hides each key store that no grant names.
    fn key_store_entries(&self) -> Vec<Entry> {
        let grants = &self.policy.grants;
        let mut entries = Vec::new();
        for store in &self.key_stores {
            entries.push(Entry::exact(Guard::Hide, store.clone(), 0, "a key store"));
            entries.extend(
                grants
                    .within(store)
                    .map(|(path, _)| Entry::exact(Guard::Unhide, path.clone(), 0, "a grant that names it")),
            );
        }
        entries
    }

    /// No layer can lift these: an agent that could write a profile would choose its next policy.
    fn guard_our_own(&mut self) {
        let trace = |path: &Path| self.places.tracer.trace(&RealPath::new("/"), path);
        for directory in self.places.config_directories() {
            for trace in [trace(&directory.join("profiles")), trace(&directory)] {
                for path in trace.into_route() {
                    self.policy.protected.set(path, true, Source::rule(super::OWN_CONFIG));
                }
            }
        }
        for directory in self.places.state_directories() {
            let trace = trace(&directory);
            for (link, _) in trace.links {
                self.policy.protected.set(link, true, Source::rule(super::OWN_STATE));
            }
            self.policy.hidden.set(trace.real, true, Source::rule(super::OWN_STATE));
        }
    }

    fn check_working_dir(&self) -> Result<()> {
        let directory = &self.policy.working_dir.value;
        match self.policy.verdict(directory) {
            Verdict::Hidden(at, source) => {
                Err(error!("the working directory {directory} is hidden ({source})")
                    .remedy(format!("choose another with --cwd DIR, or add: --unhide {}", quote(&**at))))
            }
            _ => Ok(()),
        }
    }
}
