//! Keeping a sub-agent's supervisor away from what was approved for another sub-agent.
//!
//! It runs in the parent's view, which has all that the parent relays. So the kernel does not stop it from
//! copying such a file, or from lending the secret in one.

use crate::error::{Result, error};
use crate::paths::RealPath;
use crate::policy::egress::Secret;
use crate::policy::relayed::WHY_CUT;
use crate::policy::{Authority, HomeCopy, Policy, Sink, Source, Sourced};

/// Cuts the files for which `parent` has more than `bound`. A flag is the parent's way to hand one on.
pub(super) fn cut(parent: &Policy, bound: &Authority, request: &mut Policy) -> Result<()> {
    if parent.options.relayed.is_empty() {
        return Ok(());
    }
    let mut files = Files { parent: &parent.authority, bound, cuts: Vec::new() };
    let asked = &mut request.authority;
    asked.to_make.retain(|path| !files.is_relayed(path));
    asked.home_copies.retain(|place, copy| files.keep_copy(place, copy));
    files.cut_substitutes(asked);
    files.cut_credentials(asked);
    files.check_logs(asked)?;
    files.cuts.into_iter().try_for_each(|(path, source)| request.cut(path, WHY_CUT, &source))
}

struct Files<'a> {
    parent: &'a Authority,
    bound: &'a Authority,
    cuts: Vec<(RealPath, Source)>,
}

impl Files<'_> {
    fn is_relayed(&self, path: &RealPath) -> bool {
        self.parent.verdict(path).access() > self.bound.verdict(path).access()
    }

    fn is_out_of_reach(&self, path: &RealPath) -> bool {
        self.is_relayed(path) && self.bound.verdict(path).access().is_none()
    }

    /// Returns whether the copy stays. One that stays may no longer be written back.
    fn keep_copy(&mut self, place: &RealPath, copy: &mut HomeCopy) -> bool {
        if copy.source.is_flag() || !self.is_relayed(&copy.seed) {
            return true;
        }
        // Even if the parent had a copy of its own: the approval covers that, so the path leads to the host's file.
        let is_lost = self.is_out_of_reach(&copy.seed);
        if is_lost || copy.is_written_back {
            copy.is_written_back = false;
            self.cuts.push((place.clone(), copy.source.clone()));
        }
        !is_lost
    }

    /// The parent's own substitute, from before the approval, takes the place of what the approved file would give.
    fn cut_substitutes(&mut self, asked: &mut Authority) {
        let netrc = asked.home.join(".netrc");
        asked.substitutes.retain(|path, (text, source)| {
            // The resolver has made the one for `.netrc` from the parent's, machine by machine.
            if !self.is_out_of_reach(path) || *path == netrc {
                return true;
            }
            let held = self.bound.substitutes.get(path);
            match held {
                Some((held, _)) => text.clone_from(held),
                None => self.cuts.push((path.clone(), source.clone())),
            }
            held.is_some()
        });
        for (path, held) in self.bound.substitutes.iter().filter(|(path, _)| self.is_out_of_reach(path)) {
            if asked.is_in_private_home(path)
                && asked.hidden.holds(path).is_none()
                && asked.grants.remove(path).is_some()
            {
                asked.substitutes.entry(path.clone()).or_insert_with(|| held.clone());
            }
        }
    }

    fn cut_credentials(&mut self, asked: &mut Authority) {
        asked.egress.credentials.retain(|Sourced { value, source }| {
            let (Secret::File(path) | Secret::Netrc(path)) = &value.secret else { return true };
            let is_lost = !value.is_parents && !source.is_flag() && self.is_out_of_reach(path);
            self.cuts.extend(is_lost.then(|| (path.clone(), source.clone())));
            !is_lost
        });
    }

    /// A run must not go on without a log that it was to have.
    fn check_logs(&self, asked: &Authority) -> Result<()> {
        for log in asked.logs.iter().filter(|log| !log.source.is_flag() && log.source != Source::parent()) {
            if let Sink::File(path) = &log.value
                && self.is_relayed(path)
            {
                return Err(error!("cannot write the log {path} ({}): {WHY_CUT}", log.source));
            }
        }
        Ok(())
    }
}
