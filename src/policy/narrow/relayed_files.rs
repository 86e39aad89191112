//! Keeping a sub-agent's supervisor away from what was approved for another sub-agent.
//!
//! It runs in the parent's view, which has all that the parent relays. So the kernel does not stop it from
//! copying such a file, or from lending the secret in one.

use crate::error::{Result, error};
use crate::paths::RealPath;
use crate::policy::egress::Secret;
use crate::policy::{Access, Authority, HomeCopy, Policy, Sink, Source, Sourced};

const WHY: &str = "the parent holds it only for another sub-agent";

/// Cuts the files for which `parent` has more than `bound`. A flag is the parent's way to hand one on.
pub(super) fn cut(parent: &Authority, bound: &Authority, request: &mut Policy) -> Result<()> {
    let is_relayed = |path: &RealPath| parent.verdict(path).access() > bound.verdict(path).access();
    let is_out_of_reach = |path: &RealPath| is_relayed(path) && bound.verdict(path).access().is_none();
    let (asked, mut cuts) = (&mut request.authority, Vec::new());

    asked.to_make.retain(|path| !is_relayed(path));
    asked.home_copies.retain(|place, copy| {
        // The approval covers the parent's own copy of this file, which was there to be inherited.
        let is_alike = |held: &&HomeCopy| (&held.seed, &held.settings) == (&copy.seed, &copy.settings);
        let held = bound.home_copies.get(place).filter(is_alike);
        if copy.source.is_flag() || !is_relayed(&copy.seed) {
            return true;
        }
        let is_lost = held.is_none() && is_out_of_reach(&copy.seed);
        let can_write = held.is_some_and(|held| held.is_written_back)
            && parent.verdict(&copy.seed).access() == Some(Access::Write);
        if is_lost || copy.is_written_back && !can_write {
            copy.is_written_back = false;
            cuts.push((place.clone(), copy.source.clone()));
        }
        !is_lost
    });
    // Without listed machines, the substitute for `.netrc` holds only placeholders.
    let (netrc, machines) = (asked.home.join(".netrc"), &mut asked.egress.netrc_hosts);
    let has_logins = machines.iter().any(|machine| !machine.source.is_flag());
    let is_listed = |held: &Sourced<String>| machines.iter().any(|machine| machine.value == held.value);
    let lists_the_parents = bound.egress.netrc_hosts.iter().all(is_listed);
    asked.substitutes.retain(|path, (text, source)| {
        if !is_out_of_reach(path) || *path == netrc && !has_logins {
            return true;
        }
        // It was made from the approved file. The parent's own, from before that, takes its place.
        let held = bound.substitutes.get(path).filter(|_| *path != netrc || lists_the_parents);
        match held {
            Some((held, _)) => text.clone_from(held),
            None => cuts.push((path.clone(), source.clone())),
        }
        held.is_some()
    });
    if has_logins && is_out_of_reach(&netrc) {
        let is_held = |machine: &Sourced<String>| {
            bound.egress.netrc_hosts.iter().any(|held| held.value == machine.value)
        };
        machines.retain(|machine| lists_the_parents && is_held(machine));
    }
    asked.egress.credentials.retain(|credential| {
        let (Secret::File(path) | Secret::Netrc(path)) = &credential.value.secret else { return true };
        let is_lost = !credential.value.is_parents && !credential.source.is_flag() && is_out_of_reach(path);
        cuts.extend(is_lost.then(|| (path.clone(), credential.source.clone())));
        !is_lost
    });
    for log in asked.logs.iter().filter(|log| !log.source.is_flag() && log.source != Source::parent()) {
        // A run must not go on without a log that it was to have.
        if let Sink::File(path) = &log.value
            && is_relayed(path)
        {
            return Err(error!("cannot write the log {path} ({}): {WHY}", log.source));
        }
    }
    cuts.into_iter().try_for_each(|(path, source)| request.cut(path, WHY, &source))
}
