//! Collecting the paths that the layers ask for.

use std::path::{Component, Path};

use super::Resolver;
use super::admit::GrantRequest;
use crate::error::{Result, error};
use crate::policy::expand::Expanded;
use crate::policy::profile::Text;
use crate::policy::{Access, Grant, Role};
use crate::text::{quote, show};

impl Resolver<'_> {
    pub(super) fn grants(&mut self, working_dir: Option<GrantRequest>) -> Result<()> {
        let (mut requests, mut at_least) = (Vec::new(), Vec::new());
        // If a profile makes the working directory read-only, another tool's file grants no writes.
        let access = self.last("", |profile| profile.working_dir_access);
        let only_reads =
            access.is_some_and(|access| access.value == Access::Read && !access.source.is_foreign());
        for layer in self.layers {
            let write =
                if only_reads && layer.source("").is_foreign() { Access::Read } else { Access::Write };
            let (paths, home) = (&layer.profile.paths, &layer.profile.home);
            let role = if layer.is_base() { Role::System } else { Role::Work };
            // Where one layer asks for both, the narrower comes last and wins.
            for (list, flag, access, role) in [
                (&paths.write, "--grant", write, role),
                (&home.write, "--home-rw", Access::Write, Role::Home),
                (&paths.read, "--grant-ro", Access::Read, role),
                (&home.read, "--home-ro", Access::Read, Role::Home),
                (&paths.sockets, "--socket", Access::Read, Role::Socket),
                (&paths.devices, "--device", Access::Read, Role::Device),
            ] {
                for text in list {
                    requests.extend(self.request(text, Grant { access, role, source: layer.source(flag) })?);
                }
            }
            requests.extend(self.link_requests(layer)?);
            for text in &layer.profile.extra.at_least_read {
                at_least.extend(
                    self.request(text, Grant { access: Access::Read, role, source: layer.source("") })?,
                );
            }
        }
        let (gits, cleaned) = self.git_config(&requests);
        requests.splice(..0, gits);
        if let Some(working_dir) = working_dir {
            self.check_working_dir_is_intended(&requests)?;
            // They come straight after `base`, so that any other entry for the same path wins.
            requests.sort_by_key(|request| request.grant.role != Role::System);
            let after_base = requests.partition_point(|request| request.grant.role == Role::System);
            let repository = self.repository_request(&working_dir);
            self.policy.options.repository = repository.as_ref().map(|request| request.trace.real.clone());
            let data =
                self.data_requests(&working_dir, repository.as_ref().map(|it| &it.trace.real), &requests);
            requests.splice(after_base..after_base, data.into_iter().chain(repository).chain([working_dir]));
        }
        at_least.retain(|asked: &GrantRequest| {
            requests.iter().all(|request| !asked.trace.real.starts_with(&request.trace.real))
        });
        for asked in at_least {
            let (path, source) = (&asked.trace.real, &asked.grant.source);
            match self.places.sensitivity(path, &self.key_stores) {
                Some(what) => {
                    let reason = format!("it is {what}; if you mean it, add: --grant-ro {}", quote(&**path));
                    tracing::info!("not granting {path} ({source}): {reason}");
                    self.policy.skip(path, reason, source);
                }
                None => requests.push(asked),
            }
        }
        self.admit(requests)?;
        self.substitute(cleaned);
        Ok(())
    }

    pub(super) fn request(&mut self, text: &Text, grant: Grant) -> Result<Option<GrantRequest>> {
        let source = &grant.source;
        let Some(Expanded { text: path, from_variable }) = self.expand_path(text, source)? else {
            self.policy.options.unmet.add_entry(&text.0, grant.access, source);
            return Ok(None);
        };
        let tracer = &self.places.tracer;
        let trace = if grant.role == Role::Home {
            let home = &self.policy.authority.home;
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
            tracer.trace(&self.policy.authority.working_dir.value, &path)
        };
        // A path from another tool's file is checked as if a variable had chosen it, unless it is an
        // entry below the home directory. So it may name a key store, but not the home itself.
        let is_named = grant.role == Role::Home && !self.policy.authority.home.starts_with(&trace.real);
        let from_variable = from_variable || source.is_foreign() && !is_named;
        Ok(Some(GrantRequest { written: text.0.clone(), path: path.into(), trace, grant, from_variable }))
    }
}
