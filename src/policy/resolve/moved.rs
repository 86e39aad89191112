//! Directories that a variable has moved, and what such a variable must not open.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::Resolver;
use crate::paths::{RealPath, Tree};
use crate::policy::expand::{expand, unset, variables_in};
use crate::policy::places::{AGENT_LOGINS, BASE_DIRECTORIES, KEY_STORES};
use crate::policy::trace::Trace;
use crate::policy::{Access, Grant, Isolation, Private, Role, Source, Verdict};
use crate::text::show;

impl Resolver<'_> {
    /// What makes `path` unfit for a grant that nobody has named, if anything does.
    pub(super) fn exposure(&self, path: &RealPath) -> Option<&'static str> {
        let (places, home) = (self.places, &self.places.home.real);
        let mut logins = AGENT_LOGINS.iter().map(|login| home.join(login));
        let overlaps = |own: &RealPath| own.starts_with(path) || path.starts_with(own);
        if let Some(what) = places.sensitivity(path, &self.key_stores) {
            Some(what)
        } else if self.key_stores.iter().any(|store| store.starts_with(path))
            || logins.any(|login| login.starts_with(path))
        {
            Some("a directory where keys are kept")
        } else if places.own_directories().iter().any(overlaps) {
            Some("where sandbox-run keeps its own files")
        } else {
            places.holds_documents(path).then_some("a directory of your documents")
        }
    }

    /// Why an entry for a part of a tool's directory earns no grant, if its variable names no such directory.
    pub(super) fn misdirected(&self, written: &OsStr) -> Option<String> {
        if written.as_encoded_bytes().ends_with(b"}") {
            return None;
        }
        let value =
            |name: String| Some((self.places.variable(&name).filter(|value| !value.is_empty())?, name));
        let (value, name) = variables_in(written).into_iter().find_map(value)?;
        let home = &self.places.home.real;
        let real = self.places.tracer.trace(home, value).real;
        let is_wrong = home.starts_with(&real) || self.key_stores.iter().any(|store| real.starts_with(store));
        let what = self.places.sensitivity(&real, &self.key_stores).filter(|_| is_wrong)?;
        Some(format!("{name} leads to {real}, which is {what}"))
    }

    /// Where a profile's entry leads when no variable is set.
    pub(super) fn unmoved(&self, written: &OsStr) -> Option<PathBuf> {
        let home = &self.policy.authority.home;
        expand(written, home, &unset).ok().map(|path| Path::join(home, path.text))
    }

    /// Whether an entry names a key store, and a variable says only in which directory that is.
    pub(super) fn names_key_store(&self, written: &OsStr, real: &RealPath) -> bool {
        let is_store =
            |path: PathBuf| KEY_STORES.iter().any(|store| *self.places.home.real.join(store) == path);
        !written.as_encoded_bytes().ends_with(b"}")
            && self.key_stores.contains(real)
            && self.unmoved(written).is_some_and(is_store)
    }

    /// Why one of the sandbox's own directories cannot be mounted where a variable leads.
    pub(super) fn why_not_private(&self, trace: &Trace) -> Option<String> {
        let (real, authority) = (&trace.real, &self.policy.authority);
        let holds_work = authority.grants.within(real).any(|(_, grant)| grant.role == Role::Work);
        let is_system =
            matches!(self.policy.verdict(real), Verdict::Granted(_, grant) if grant.role == Role::System);
        let sensitivity = self.places.sensitivity(real, &self.key_stores);
        if let Some(what) = sensitivity.or(is_system.then_some("in a system directory")) {
            Some(format!("{real} is {what}"))
        } else if authority.isolation.value == Isolation::Landlock {
            Some("with Landlock alone, nothing can be mounted".to_owned())
        } else if holds_work {
            Some(format!("{real} holds a granted directory"))
        } else {
            self.projects().planted_link(trace)
        }
    }

    /// Keeps a variable that a built-in profile passes from the command, whose tools then use the usual place.
    pub(super) fn drop_variable(&mut self, name: &str, why: &str) {
        let variables = &mut self.policy.authority.variables;
        if let Some(source) = variables.inherits(name.as_ref()).filter(|it| it.is_built_in_profile()).cloned()
        {
            variables.withheld.push(name.to_owned());
            for (set, _) in variables.expanded.iter().filter(|(_, from)| from == name) {
                variables.set.retain(|name, value| name != set || !value.source.is_built_in_profile());
            }
            self.policy.skip(show(name), format_args!("it is not passed on: {why}"), &source);
        }
    }

    /// Gives each base directory that the command is told of an empty, writable stand-in, as the usual ones
    /// have in the private home.
    pub(super) fn base_directories(&mut self) {
        for (name, usual) in BASE_DIRECTORIES {
            let is_passed = self.policy.authority.variables.inherits(name.as_ref()).is_some();
            let Some(moved) = self.places.moved(name, usual).filter(|_| is_passed) else { continue };
            let trace = self.places.tracer.trace(&RealPath::new("/"), moved);
            let is_ready = match self.policy.verdict(&trace.real) {
                Verdict::Granted(_, grant) => grant.role != Role::System,
                // The private home's hidden entries are not work, so they are as good.
                Verdict::Private(at) if self.places.sensitivity(&trace.real, &self.key_stores).is_none() => {
                    self.policy.authority.isolation.value == Isolation::Full
                        && (*at == trace.real
                            || *at == self.policy.authority.home
                                && self.places.is_hidden_in_home(&trace.real))
                }
                _ => false,
            };
            if !is_ready {
                if let Some(why) = self.why_not_private(&trace) {
                    self.drop_variable(name, &why);
                    continue;
                }
                let role = Role::Private(Private::Scratch);
                let grant = Grant { access: Access::Write, role, source: Source::rule(name) };
                self.policy.authority.grants.insert(trace.real, grant);
            }
            self.policy.authority.links.extend(trace.links);
        }
    }
}
