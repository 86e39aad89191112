//! The directories that are kept between the runs of one project.

use super::Resolver;
use super::projects::project_store;
use crate::error::Result;
use crate::paths::{RealPath, Tree};
use crate::policy::authority::make_caches_temporary;
use crate::policy::expand::variables_in;
use crate::policy::profile::Text;
use crate::policy::trace::Trace;
use crate::policy::{Access, Grant, Private, Role, Source, Verdict, places};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Lazy,
    /// It holds a copy of `home.settings`, so a wider grant does not take its place.
    ForSettings,
}

impl Resolver<'_> {
    /// Adds `home.cache` and `home.lazy_cache`, except where the host's own directory was asked for.
    pub(super) fn caches(&mut self) -> Result<()> {
        self.policy.authority.project_store = self.project_store();
        // Those of a parent whose policy this one starts from.
        for (path, source) in std::mem::take(&mut self.policy.options.lazy_caches) {
            self.place_cache(self.places.tracer.trace(&RealPath::new("/"), path), source, Kind::Lazy);
        }
        for layer in self.layers {
            for text in &layer.profile.home.cache {
                let kind =
                    if layer.profile.home.has_settings_in(text) { Kind::ForSettings } else { Kind::Plain };
                self.cache(text, layer.source(""), kind)?;
            }
        }
        for layer in self.layers {
            for text in &layer.profile.home.lazy_cache {
                self.cache(text, layer.source(""), Kind::Lazy)?;
            }
        }
        // A cache inside another gets no mount: a command could replace its source with a link.
        let grants = &self.policy.authority.grants;
        let is_cache = |(_, grant): &(&RealPath, &Grant)| grant.is_cache();
        let caches = grants.iter().filter(is_cache).map(|(path, _)| path);
        let inner: Vec<_> = caches
            .filter(|path| grants.covering(&path.join("..")).as_ref().is_some_and(is_cache))
            .cloned()
            .collect();
        self.policy.authority.grants.retain(|path, _| !inner.contains(path));
        if self.policy.authority.project_store.is_none() {
            make_caches_temporary(&mut self.policy.authority.grants);
            self.policy.options.lazy_caches.clear();
        }
        Ok(())
    }

    fn cache(&mut self, text: &Text, source: Source, kind: Kind) -> Result<()> {
        let asked = Grant { access: Access::Read, role: Role::Home, source: source.clone() };
        let Some(request) = self.request(text, asked)? else { return Ok(()) };
        let mut trace = request.trace;
        if request.from_variable && !self.is_asked_for(&trace.real, kind) {
            let is_relative = || request.path.is_relative().then(|| "it is a relative path".to_owned());
            // An agent's cache is inside its granted directory, which has been judged already.
            let is_judged = self.policy.verdict(&trace.real).access() == Some(Access::Write);
            if let Some(why) = is_relative().or_else(|| self.why_not_private(&trace)).filter(|_| !is_judged) {
                variables_in(&text.0).iter().for_each(|name| self.drop_variable(name, &why));
                let Some(usual) = self.unmoved(&text.0) else { return Ok(()) };
                trace = self.places.tracer.trace(&RealPath::new("/"), usual);
            }
        }
        self.place_cache(trace, source, kind);
        Ok(())
    }

    fn place_cache(&mut self, trace: Trace, source: Source, kind: Kind) {
        if self.is_asked_for(&trace.real, kind) {
            return;
        }
        if kind == Kind::Lazy && self.can_wait(&trace) {
            self.policy.options.lazy_caches.insert(trace.real, source);
            return;
        }
        if let (Err(_), Verdict::Granted(at, grant)) = (&trace.found, self.policy.verdict(&trace.real)) {
            // Inside one of the host's directories it needs a mount point, or the host's would be written.
            let is_beside_programs = *at == trace.real.join("..") && grant.source.is_built_in_profile();
            if grant.access == Access::Write || is_beside_programs && places::is_ours_to_make(&trace.real) {
                self.policy.authority.to_make.push(trace.real.clone());
            }
        }
        self.policy.authority.links.extend(trace.links);
        let grant = Grant { access: Access::Write, role: Role::Private(Private::Cache), source };
        self.policy.authority.grants.insert(trace.real, grant);
    }

    fn is_asked_for(&self, path: &RealPath, kind: Kind) -> bool {
        self.policy.authority.grants.covering(path).is_some_and(|(at, grant)| {
            let is_wide = grant.role == Role::Work && grant.access == Access::Write
                || grant.role == Role::Home && *at == self.policy.authority.home;
            at == path && !matches!(grant.role, Role::Private(_)) || is_wide && kind != Kind::ForSettings
        })
    }

    /// Whether a run can make it in its private home, from where it is moved to the project's store.
    fn can_wait(&self, Trace { real, links, .. }: &Trace) -> bool {
        let authority = &self.policy.authority;
        links.is_empty()
            && !self
                .parent
                .is_some_and(|parent| parent.authority.grants.get(real).is_some_and(Grant::is_cache))
            && self.policy.authority.is_in_private_home(real)
            && self.places.is_hidden_in_home(real)
            && authority.grants.within(real).next().is_none()
            && authority.links.within(real).next().is_none()
            && !self.policy.cache_of(real).is_some_and(|kept| kept.exists())
    }

    /// Only a run that can change the project has a store: what is in a cache gets run by the next.
    fn project_store(&self) -> Option<RealPath> {
        let project = &self.policy.authority.working_dir.value;
        let grant = self.policy.authority.grants.get(project);
        grant.filter(|grant| grant.role == Role::Work && grant.access == Access::Write)?;
        let root = self.places.cache_directories().swap_remove(0);
        let root = self.places.tracer.trace(&RealPath::new("/"), root).real;
        let is_usable = self.places.home.found.is_ok() && places::is_ours_to_make(&root);
        if !is_usable || self.parent.is_some_and(|parent| parent.reach(&root) != Some(Access::Write)) {
            return None;
        }
        project.file_name().map(|_| project_store(&root, project))
    }
}
