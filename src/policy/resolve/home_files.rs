//! What the private home holds besides mounts of the host's files and caches: copies and links.

use std::path::Path;

use rustix::fs::FileType;

use super::Resolver;
use super::admit::GrantRequest;
use crate::error::Result;
use crate::policy::profile::{Layer, Text};
use crate::policy::trace::Trace;
use crate::policy::{Access, Grant, HomeCopy, Role, Source, Verdict};

impl Resolver<'_> {
    /// Follows an entry of one of the `home` lists. None: it names a variable that is unset.
    fn trace_in_home(&mut self, text: &Text, source: Source) -> Result<Option<Trace>> {
        Ok(self
            .request(text, Grant { access: Access::Read, role: Role::Home, source })?
            .map(|request| request.trace))
    }

    /// For each of `home.links`, the first candidate that exists.
    pub(super) fn link_requests(&mut self, layer: &Layer) -> Result<Vec<GrantRequest>> {
        let mut requests = Vec::new();
        for (name, candidates) in &layer.profile.home.links {
            let grant = Grant { access: Access::Read, role: Role::Home, source: layer.source("") };
            let Some(own) = self.request(name, grant.clone())? else { continue };
            let place = self
                .policy
                .authority
                .home
                .join(own.path.strip_prefix(&self.policy.authority.home).unwrap_or(&own.path));
            // A parent has the file under this very name, wherever it came from.
            let mut found: Vec<_> = self.parent.map(|_| own).into_iter().collect();
            for candidate in candidates {
                found.extend(self.request(candidate, grant.clone())?);
            }
            let Some(mut request) = found.into_iter().find(|request| request.trace.found.is_ok()) else {
                for candidate in candidates {
                    self.policy.options.unmet.add_entry(&candidate.0, grant.access, &grant.source);
                }
                tracing::info!(
                    "{place} is left out ({}): nothing that it could stand for exists",
                    grant.source
                );
                self.policy.skip(place, "nothing that it could stand for exists", &grant.source);
                continue;
            };
            if matches!(request.trace.found, Ok(FileType::Socket)) {
                request.grant.role = Role::Socket;
            }
            // The profile names the file, even where a variable says in which directory it is.
            request.from_variable = false;
            let place = self
                .places
                .tracer
                .trace(&self.policy.authority.home, place.join(".."))
                .real
                .join(place.file_name().unwrap_or_default());
            if place != request.trace.real {
                request.trace.links.push((place, request.trace.real.clone().into()));
            }
            requests.push(request);
        }
        Ok(requests)
    }

    /// Turns writable home files into copies, because a mounted file cannot be saved by rename,
    /// and adds `home.copy`.
    pub(super) fn home_copies(&mut self) -> Result<()> {
        for layer in self.layers {
            for text in &layer.profile.home.write {
                let source = layer.source("--home-rw");
                let Some(Trace { real, found: Ok(FileType::RegularFile), links }) =
                    self.trace_in_home(text, source.clone())?
                else {
                    continue;
                };
                let is_writable = matches!(self.policy.verdict(&real), Verdict::Granted(at, grant) if *at == real && grant.access == Access::Write)
                    && self.parent.is_none_or(|parent| parent.reach(&real) == Some(Access::Write));
                // Where the name is a link, the copy takes the link's place, as a rename would.
                let place = links
                    .into_iter()
                    .map(|(link, _)| link)
                    .find(|link| link.is_file())
                    .unwrap_or_else(|| real.clone());
                if is_writable && !self.policy.holds_back(&real) && self.can_hold_copy(&place) {
                    self.policy.authority.grants.remove(&real);
                    self.policy.authority.links.remove(&place);
                    self.policy.authority.home_copies.insert(
                        place,
                        HomeCopy { seed: real, is_written_back: true, settings: None, source },
                    );
                }
            }
            for text in &layer.profile.home.copy {
                let source = layer.source("");
                let Some(request) = self.request(
                    text,
                    Grant { access: Access::Read, role: Role::Home, source: source.clone() },
                )?
                else {
                    continue;
                };
                let (seed, home) = (request.trace.real, &self.policy.authority.home);
                let place = home.join(request.path.strip_prefix(home).unwrap_or(&request.path));
                if self.policy.authority.grants.contains_key(&seed)
                    || self.policy.authority.home_copies.contains_key(&place)
                    || self.policy.authority.hidden.holds(&seed).is_some()
                {
                    continue;
                }
                if (request.path.is_relative() || request.path.starts_with(home))
                    && self.can_hold_copy(&place)
                {
                    self.policy
                        .authority
                        .home_copies
                        .insert(place, HomeCopy { seed, is_written_back: false, settings: None, source });
                } else {
                    // The host's own file is in view, so all that is left is to keep it as it is.
                    self.policy.authority.protected.set(seed, true, source);
                }
            }
        }
        Ok(())
    }

    /// A session has no copies, because its runs would write over each other's.
    fn can_hold_copy(&self, path: &Path) -> bool {
        self.policy.options.session.is_none() && self.policy.authority.is_in_private_home(path)
    }
}
