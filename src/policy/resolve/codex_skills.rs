//! Letting Codex install the skills that it comes with.
//!
//! It removes and makes again `skills/.system` whenever its version changes, and reports an error at each start
//! if it cannot. So each project has `skills` to itself, with the user's own skills read-only in it.

use super::Resolver;
use crate::error::{Cannot, Result};
use crate::paths::RealPath;
use crate::policy::{Access, Grant, Private, Role, Source};

impl Resolver<'_> {
    /// Call it after the guards, which have followed the links among the skills.
    pub(super) fn codex_skills(&mut self) -> Result<()> {
        let (authority, source) = (&mut self.policy.authority, Source::Profile("codex".into()));
        let is_profiles = |(path, grant): &(&RealPath, &Grant)| {
            grant.source == source
                && grant.access == Access::Write
                && path.ends_with("skills")
                && authority.hidden.holds(path).is_none()
                && authority.protected.holds(path).is_some_and(|(at, by)| at == *path && *by == source)
        };
        let Some(skills) = authority.grants.iter().find(is_profiles).map(|(path, _)| path.clone()) else {
            return Ok(());
        };
        if !authority.to_make.contains(&skills) {
            let children = self.places.tracer.children(&skills).cannot(format_args!("list {skills}"))?;
            let own = children
                .into_iter()
                .filter(|(name, kind)| name != ".system" && (kind.is_dir() || kind.is_file()));
            for (name, _) in own {
                let grant = Grant { access: Access::Read, role: Role::Home, source: source.clone() };
                authority.grants.entry(skills.join(name)).or_insert(grant);
            }
        }
        let which = if authority.project_store.is_some() { Private::Cache } else { Private::Scratch };
        authority.grants.insert(skills, Grant { access: Access::Write, role: Role::Private(which), source });
        Ok(())
    }
}
