//! `home.settings`: the files of which an agent gets the project's copy in place of the host's.

use super::Resolver;
use crate::error::{Result, error};
use crate::paths::RealPath;
use crate::policy::profile::{SettingsFile, Text};
use crate::policy::{Access, Grant, HomeCopy, Private, Role, Settings, Source};

impl Resolver<'_> {
    /// A ceiling has no caches, and only has to hold the host's files.
    pub(super) fn settings_files(&mut self, is_ceiling: bool) -> Result<()> {
        for layer in self.layers {
            for (text, entry) in &layer.profile.home.settings {
                self.settings_file(text, entry, layer.source(""), is_ceiling)?;
            }
        }
        Ok(())
    }

    /// The file's own name, with the links in its directory resolved, and what it leads to.
    fn name_and_target(&mut self, text: &Text, source: &Source) -> Result<Option<(RealPath, RealPath)>> {
        let grant = Grant { access: Access::Read, role: Role::Home, source: source.clone() };
        let Some(request) = self.request(text, grant)? else { return Ok(None) };
        let (Some(directory), Some(name)) = (request.path.parent(), request.path.file_name()) else {
            return Err(error!("{source}: an entry of home.settings names no file"));
        };
        let directory = self.places.tracer.trace(&self.policy.authority.home, directory).real;
        Ok(Some((directory.join(name), request.trace.real)))
    }

    fn settings_file(
        &mut self,
        text: &Text,
        entry: &SettingsFile,
        source: Source,
        is_ceiling: bool,
    ) -> Result<()> {
        let Some((file, seed)) = self.name_and_target(text, &source)? else { return Ok(()) };
        let Some((place, _)) = self.name_and_target(entry.copy.as_ref().unwrap_or(text), &source)? else {
            return Ok(());
        };
        let (policy, directory) = (&mut self.policy, place.join(".."));
        let is_shown = policy.verdict(&seed).access().is_some();
        let has_cache = policy.authority.grants.get(&directory).is_some_and(Grant::is_cache_or_scratch);
        let guard = policy.authority.protected.holds(&file).map(|(at, by)| *at == file && *by == source);
        let why_not = if [&file, &seed].iter().any(|path| policy.authority.hidden.holds(path).is_some()) {
            // The cache may hold the copy that an earlier run got.
            let cache = policy.authority.grants.get_mut(&directory).filter(|_| has_cache);
            cache.into_iter().for_each(|cache| cache.role = Role::Private(Private::Scratch));
            Some("it is hidden")
        } else if self.key_stores.iter().any(|store| seed.starts_with(store)) {
            Some("it leads to a key store")
        } else if is_ceiling {
            None
        } else if !has_cache {
            Some("there is no cache for it")
        } else if file != place && guard != Some(true) {
            Some("it is not this profile's `paths.protect` that guards the file")
        } else if file != place {
            // A link that is not followed for reading must not be followed for copying.
            (!is_shown && self.parent.is_none()).then_some("it leads out of view")
        } else if guard == Some(false) && file == seed && file.is_file() {
            let grant = Grant { access: Access::Read, role: Role::Home, source: source.clone() };
            policy.authority.grants.entry(file.clone()).or_insert(grant);
            Some("the file is protected")
        } else {
            policy.verdict(&file).access().map(|_| "the host's file is granted")
        };
        if let Some(why) = why_not {
            policy.skip(format_args!("a copy of {file}"), why, &source);
        }
        if why_not.is_some() || is_ceiling && is_shown {
            return Ok(());
        }
        // In a sandbox the file is a link to the parent's copy, which would be shown read-only.
        policy.authority.grants.remove(&place);
        let set = (!entry.set.is_empty()).then(|| serde_json::Value::from(entry.set.clone()).to_string());
        let settings = Some(Settings { file, login: entry.login.clone(), set });
        policy
            .authority
            .home_copies
            .insert(place, HomeCopy { seed, is_written_back: false, settings, source });
        Ok(())
    }
}
