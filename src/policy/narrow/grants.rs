//! Keeping the grants, and the guards inside them, within a bound.

use super::Narrowing;
use crate::error::{Result, error};
use crate::paths::{PathMap, RealPath, Tree};
use crate::policy::authority::make_caches_temporary;
use crate::policy::mask::Mask;
use crate::policy::{Access, Grant, PRIVATE, Private, Role, Source, Verdict};

impl Narrowing<'_> {
    /// On the host the store is ours, and needs no grant.
    pub(super) fn project_store(&self, asked: Option<RealPath>) -> Option<RealPath> {
        asked.filter(|store| self.is_ceiling || self.bound.reach(store) == Some(Access::Write))
    }

    /// Whether the bound has `path` only for another sub-agent, inside a private directory.
    fn is_relayed(&self, path: &RealPath) -> bool {
        self.bound.hidden.holds(path).is_some_and(|(_, source)| *source == Source::relayed())
    }

    pub(super) fn grants(&mut self, mut asked: PathMap<Grant>, has_store: bool) -> Result<PathMap<Grant>> {
        let bound = self.bound;
        if !has_store {
            make_caches_temporary(&mut asked);
        }
        let mut grants = PathMap::new();
        for (path, grant) in &asked {
            // A sandbox's own directories are new and empty, so they take nothing from the bound.
            if let Role::Private(_) = grant.role {
                grants.insert(path.clone(), grant.clone());
                continue;
            }
            // A grant of its directory does not open a socket or a device, so the bound must name it.
            if matches!(grant.role, Role::Socket | Role::Device) {
                let is_parents_own = grant.role == Role::Socket
                    && matches!(bound.verdict(path), Verdict::Private(_))
                    && !self.is_relayed(path);
                if is_parents_own || bound.grants.get(path).is_some_and(|held| held.role == grant.role) {
                    grants.insert(path.clone(), Grant { access: Access::Read, ..grant.clone() });
                } else {
                    self.cut(path, "does not hold it", &grant.source)?;
                }
                continue;
            }
            match bound.reach(path) {
                Some(held) if held >= grant.access => {}
                _ if grant.source == Source::parent() => {}
                Some(_) => self.cut(path, "can only read it", &grant.source)?,
                None => self.cut(path, "does not hold it", &grant.source)?,
            }
            // An entry that was kept there would take effect when a live grant lifts the guard.
            if let Some((_, held)) = bound.grants.covering(path).filter(|_| !self.is_relayed(path)) {
                // Root reads a system directory as any other user would. Granting a path in it
                // must not give root's own access back.
                let role =
                    if self.is_ceiling && held.role == Role::System { Role::System } else { grant.role };
                grants.insert(
                    path.clone(),
                    Grant { access: grant.access.min(held.access), role, ..grant.clone() },
                );
            }
        }
        // A grant of the bound's that lies inside a requested one may have another access.
        let is_tree = |grant: &Grant| !matches!(grant.role, Role::Socket | Role::Device);
        for (path, held) in bound.grants.iter().filter(|(_, held)| is_tree(held)) {
            let around = asked
                .covering(path)
                .filter(|(_, grant)| is_tree(grant) && !matches!(grant.role, Role::Private(_)));
            let Some((_, grant)) = around else { continue };
            let access = grant.access.min(held.access);
            if grants
                .covering(path)
                .is_none_or(|(_, above)| above.access != access || matches!(above.role, Role::Private(_)))
            {
                let role =
                    if self.is_ceiling && held.role == Role::System { Role::System } else { grant.role };
                grants.insert(path.clone(), Grant { access, role, source: self.source() });
            }
        }
        Ok(grants)
    }

    /// Where the host's `/tmp` or home was asked for and is cut, the sandbox needs its own after all.
    pub(super) fn restore_private_directories(
        &self,
        mut grants: PathMap<Grant>,
        home: &RealPath,
    ) -> PathMap<Grant> {
        if !self.is_ceiling {
            return grants;
        }
        let own = PRIVATE.map(|(path, which)| (RealPath::new(path), which));
        for (path, which) in own.into_iter().chain([(home.clone(), Private::Home)]) {
            let covering = grants.covering(&path);
            if covering.is_none_or(|(at, grant)| matches!(grant.role, Role::Private(_)) && *at != path) {
                grants.insert(path, Grant::private(which));
            }
        }
        grants
    }

    /// Everything that either mask holds. A user's attempt to lift one of the bound's entries is cut.
    pub(super) fn mask(&mut self, asked: &Mask, held: &Mask, why: &str) -> Result<Mask> {
        lifts_of(asked, held).try_for_each(|(path, source)| self.cut(path, why, source))?;
        Ok(asked.union(held))
    }

    /// A parent goes on checking its own alerts. A ceiling has no run to do that.
    pub(super) fn alerts(&self, mut asked: PathMap<Source>) -> PathMap<Source> {
        if self.is_ceiling {
            asked.extend(self.bound.alerts.clone());
        }
        asked
    }

    /// `verdict` is that of the narrowed grants and masks.
    pub(super) fn check_working_dir(&self, directory: &RealPath, verdict: Verdict<'_>) -> Result<()> {
        let is_lost = match verdict {
            Verdict::Outside | Verdict::Hidden(..) => true,
            Verdict::Private(_) => self.is_ceiling || self.is_relayed(directory),
            _ => false,
        };
        if is_lost && directory.parent().is_some() {
            return Err(error!("{} does not hold the working directory {directory}", self.source())
                .remedy("choose one that it does with --cwd DIR"));
        }
        Ok(())
    }
}

/// The lifts in `own` that a user asked for, and that would lift something of `bounds`.
fn lifts_of<'a>(own: &'a Mask, bounds: &'a Mask) -> impl Iterator<Item = (&'a RealPath, &'a Source)> {
    let touches = |path: &RealPath| {
        bounds.holds(path).is_some() || bounds.marks().within(path).any(|(_, mark)| mark.on)
    };
    let lifts = own
        .marks()
        .iter()
        .filter(|(_, mark)| !mark.on && matches!(mark.source, Source::Flag(_) | Source::Profile(_)));
    lifts.filter(move |(path, _)| touches(path)).map(|(path, mark)| (path, &mark.source))
}
