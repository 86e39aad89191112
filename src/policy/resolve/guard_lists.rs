//! Collecting the `hide`, `protect` and `alert` entries of the layers, and adding our own.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{Resolver, launch_dir};
use crate::error::Result;
use crate::paths::{PathMap, RealPath, Tree};
use crate::policy::expand::{Expanded, expand};
use crate::policy::git::Checkout;
use crate::policy::guards::{self, Entry, Guard};
use crate::policy::ignored::Ignored;
use crate::policy::places::AGENT_LOGINS;
use crate::policy::profile::{Layer, Origin, Text};
use crate::policy::{
    Access, Authority, BESIDE_PROGRAMS, Grant, Isolation, OWN_CONFIG, OWN_STATE, PROFILE_IN_USE, Role,
    Source, catalog, placeholders,
};

impl Resolver<'_> {
    /// `others`: the writable grants of the run that a ceiling is for.
    pub(super) fn guards(&mut self, others: Option<&[RealPath]>) -> Result<()> {
        // Without a profile a child has its parent's entries. What they gave the parent reaches it
        // by narrowing, so only those for checkouts, and the lifts, are expanded again.
        let mut parents = std::mem::take(&mut self.policy.authority.guard_entries);
        let mut entries: Vec<_> =
            parents.extract_if(.., |entry| entry.anchor.is_none() || entry.guard.lifts()).collect();
        entries
            .iter_mut()
            .filter(|entry| entry.source.is_flag())
            .for_each(|entry| entry.source = Source::parent());
        let first_layer = parents.iter().chain(&entries).map(|entry| entry.layer + 1).max().unwrap_or(0);
        if first_layer == 0 {
            entries = self.key_store_entries();
            // A ceiling that holds all of home is meant to let agents run.
            entries.extend(self.agent_login_entries().filter(|_| others.is_none()));
        }
        let beside_programs = std::mem::take(&mut self.beside_programs).into_iter();
        entries.extend(
            beside_programs.map(|path| Entry::exact(Guard::Hide, path, first_layer, BESIDE_PROGRAMS)),
        );
        for (index, layer) in (first_layer..).zip(self.layers) {
            self.collect(layer, index, &mut entries)?;
        }

        let tracer = &self.places.tracer;
        let is_checkout = |path: &&RealPath| tracer.file_type(&path.join(".git")).is_ok();
        let work = self
            .policy
            .authority
            .grants
            .iter()
            .filter(|(_, grant)| grant.role == Role::Work && grant.access == Access::Write);
        let directory = &self.policy.authority.working_dir.value;
        let is_granted = others.is_some()
            || self.policy.authority.grants.get(directory).is_some_and(|grant| grant.role == Role::Work);
        let writable =
            work.map(|(path, _)| path).chain(others.unwrap_or_default()).filter(|path| *path != directory);
        let tops: Vec<_> =
            writable.filter(is_checkout).chain(is_granted.then_some(directory)).cloned().collect();
        let checkouts = Checkout::all(tracer, &tops)?;
        let grants = &self.policy.authority.grants;
        let parents_grants = self.parent.map(|parent| &parent.authority.grants);
        let leads_to_a_grant = |directory: &RealPath| {
            [grants].into_iter().chain(parents_grants).any(|grants| {
                let is_hosts = |(_, grant): (&RealPath, &Grant)| !matches!(grant.role, Role::Private(_));
                grants.covering(directory).is_some_and(is_hosts) || grants.within(directory).any(is_hosts)
            })
        };
        let mut matches = guards::find(tracer, &entries, &checkouts, &leads_to_a_grant)?;
        let tells = others.is_none() && !self.layers.iter().any(|layer| layer.profile.extra.is_warned);
        self.follow_guarded_links(&mut matches, tells)?;
        let mut shapes = PathMap::new();
        if self.policy.authority.isolation.value == Isolation::Full {
            let places = self.places;
            let mut git = Ignored::new(tracer, &places.home.real, &|name| places.variable(name));
            shapes = placeholders::protect_unseen(&mut matches, &mut git, tracer);
        }
        if tells {
            self.name_idle_guards(&matches, &shapes);
        }
        let alerts = matches.iter().filter(|it| it.entry.guard == Guard::Alert).flat_map(|it| &it.traces);
        self.policy.options.absent_alerts =
            alerts.filter(|it| it.is_missing()).map(|it| it.real.clone()).collect();
        let mut guards = guards::combine(matches, &checkouts);
        self.policy.options.placeholders = placeholders::settle(shapes, &mut guards);
        (self.policy.authority.hidden, self.policy.authority.protected, self.policy.authority.alerts) =
            (guards.hidden, guards.protected, guards.alerts);
        self.policy.authority.guard_entries = [parents, entries].concat();
        self.guard_what_git_trusts(&checkouts);
        self.guard_our_own();
        let Authority { substitutes, hidden, .. } = &mut self.policy.authority;
        substitutes.retain(|path, _| hidden.holds(path).is_none());
        if others.is_none() {
            self.adapt_to_checkouts(&checkouts);
        }
        Ok(())
    }

    fn collect(&mut self, layer: &Layer, index: usize, entries: &mut Vec<Entry>) -> Result<()> {
        // With Landlock alone nothing can be protected, and our own entries become reports.
        let by_default = if self.policy.authority.isolation.value == Isolation::Full {
            Guard::Protect
        } else {
            Guard::Alert
        };
        let protect = if layer.is_base() { by_default } else { Guard::Protect };
        if let Origin::File(path) | Origin::Foreign { path, is_trusted: true } = &layer.origin
            && path.is_file()
        {
            let route = self.places.tracer.trace(&RealPath::new("/"), path).into_route();
            entries.extend(route.map(|path| Entry::exact(by_default, path, index, PROFILE_IN_USE)));
        }
        for code in &layer.profile.extra.callers {
            let code = self.expand_required(code, &layer.source("--caller"))?;
            let trace = self.trace_from_launch_dir(&code)?;
            // A project below the interpreter's prefix, or a grant that names the code, is meant to be written.
            let is_work = |(_, grant): (_, &Grant)| grant.role == Role::Work && grant.access == Access::Write;
            if trace.found.is_ok() && !self.policy.authority.grants.within(&trace.real).any(is_work) {
                let protect = |path| Entry::exact(by_default, path, index, "the calling program's code");
                entries.extend(trace.into_route().map(protect));
            }
        }
        let paths = &layer.profile.paths;
        for (list, flag, guard) in [
            (&paths.hide, "--hide", Guard::Hide),
            (&paths.unhide, "--unhide", Guard::Unhide),
            (&paths.protect, "--protect", protect),
            (&paths.unprotect, "--unprotect", Guard::Unprotect),
            (&paths.alert, "", Guard::Alert),
        ] {
            let source = layer.source(flag);
            for text in list {
                if let Some(Expanded { text: pattern, .. }) = self.expand_path(text, &source)? {
                    let is_directory = source.is_built_in_profile() && pattern.as_bytes().ends_with(b"/");
                    let (anchor, mut pattern) = self.anchor(layer, pattern)?;
                    // That decides the shape of its placeholder, and splitting a path drops the slash.
                    if is_directory && !pattern.is_empty() && !pattern.as_bytes().ends_with(b"/") {
                        pattern.push("/");
                    }
                    entries.push(Entry { guard, anchor, pattern, layer: index, source: source.clone() });
                }
            }
        }
        Ok(())
    }

    /// Splits a guard into the part that is literal and the part that may be a glob.
    fn anchor(&self, layer: &Layer, pattern: OsString) -> Result<(Option<RealPath>, OsString)> {
        let path = Path::new(&pattern);
        let path = path.strip_prefix(".").unwrap_or(path);
        if path.is_absolute() {
            let mut known =
                [&self.policy.authority.working_dir.value, &self.policy.authority.home].into_iter();
            let split =
                known.find_map(|anchor| Some((Some(anchor.clone()), path.strip_prefix(anchor).ok()?.into())));
            return Ok(split.unwrap_or((Some(RealPath::new("/")), path.into())));
        }
        let anchor = match layer.origin {
            Origin::Flags => Some(launch_dir()?),
            Origin::BuiltIn(_) => None,
            Origin::File(_) | Origin::Foreign { .. } => Some(self.policy.authority.working_dir.value.clone()),
        };
        Ok((anchor, path.into()))
    }

    /// Hides each key store, but for what a grant names.
    fn key_store_entries(&self) -> Vec<Entry> {
        let inherited = self.parent.filter(|_| self.policy.options.inherit_grants.value.access().is_some());
        // Without its link, a store would be an ordinary directory to the next run.
        let links = self
            .key_store_links
            .iter()
            .map(|link| Entry::exact(Guard::Protect, link.clone(), 0, "a link to a key store"));
        let mut entries: Vec<_> = links.collect();
        // Most are absent and out of view, and would only make each launch longer. A live grant looks for itself.
        let matters = |(store, is_missing): &(&RealPath, &bool)| {
            !**is_missing || self.parent.is_some() || self.policy.verdict(store).access().is_some()
        };
        for (store, _) in self.key_stores.iter().zip(&self.is_key_store_missing).filter(matters) {
            entries.push(Entry::exact(Guard::Hide, store.clone(), 0, "a key store"));
            let inherited = inherited
                .iter()
                .flat_map(|parent| parent.authority.grants.within(store))
                .filter(|(_, grant)| grant.role == Role::Work);
            let named = self.policy.authority.grants.within(store).chain(inherited);
            entries.extend(
                named.map(|(path, _)| Entry::exact(Guard::Unhide, path.clone(), 0, "a grant that names it")),
            );
        }
        entries
    }

    fn agent_login_entries(&self) -> impl Iterator<Item = Entry> {
        let Authority { grants, home, .. } = &self.policy.authority;
        let is_in_wider_grant = |login: &RealPath| {
            grants.covering(login).is_some_and(|(at, grant)| {
                !matches!(grant.role, Role::Private(_)) && login.join("..").is_below(at)
            })
        };
        let moved = self.places.moved_logins().into_iter();
        let moved =
            moved.filter(|(login, variable)| !self.is_login_meant(login, variable)).map(|(login, _)| login);
        // A sub-agent's view has its parent's guards.
        let logins =
            AGENT_LOGINS.iter().map(|login| home.join(login)).chain(moved).filter(|_| self.parent.is_none());
        logins.filter(is_in_wider_grant).map(|login| Entry::exact(Guard::Hide, login, 0, "an agent's login"))
    }

    /// Whether the command is meant to use a login that `variable` has moved. Within a wider grant, a directory
    /// that a variable names gets no grant of its own that would show it.
    fn is_login_meant(&self, login: &RealPath, variable: &str) -> bool {
        let (authority, places) = (&self.policy.authority, self.places);
        let names_its_directory = |text: &Text| {
            let path = expand(&text.0, &authority.home, &|name| places.variable(name));
            path.is_ok_and(|path| places.tracer.trace(&authority.home, path.text).real == login.join(".."))
        };
        // Every tool is told of the base directories.
        !variable.starts_with("XDG_") && authority.variables.inherits(variable.as_ref()).is_some()
            || self.layers.iter().flat_map(|layer| &layer.profile.home.write).any(names_its_directory)
    }

    /// No layer can lift these: an agent that could write a profile would choose its next policy.
    fn guard_our_own(&mut self) {
        let trace = |path: &Path| self.places.tracer.trace(&RealPath::new("/"), path);
        for directory in self.places.config_directories() {
            let profiles = directory.join("profiles");
            // A profile may be a link into a checkout of dotfiles.
            let places = catalog::files_in(&profiles).chain([profiles, directory]);
            for path in places.flat_map(|place| trace(&place).into_route()) {
                self.policy.authority.protected.set(path, true, Source::rule(OWN_CONFIG));
            }
        }
        for directory in [self.places.state_directories(), self.places.cache_directories()].concat() {
            let trace = trace(&directory);
            for (link, _) in trace.links {
                self.policy.authority.protected.set(link, true, Source::rule(OWN_STATE));
            }
            self.policy.authority.hidden.set(trace.real, true, Source::rule(OWN_STATE));
        }
    }
}
