//! Keeping one authority within another: a sub-agent's within its parent's, and every run's within
//! the host's ceiling. These functions are pure: they look at no file.
//!
//! Some fields are cut for the ceiling alone. A sub-agent's supervisor runs inside its parent, so it
//! cannot copy a file, pass on a variable, write a log or reach a port that the parent lacks. A
//! top-level supervisor runs on the host, where nothing would stop it. See also [`relayed_files`].

mod child;
mod egress;
mod files;
mod filter;
mod grants;
mod limits;
mod relayed_files;
#[cfg(test)]
pub mod tests;
mod variables;

use std::fmt::Display;

pub use self::child::child_of;
use super::{Authority, Isolation, Policy, Skipped, Source, Sourced, Verdict, Watching, name_of};
use crate::error::{Result, error};
use crate::paths::RealPath;

#[derive(Clone, Copy)]
pub enum Bound<'a> {
    Parent(&'a Authority),
    Ceiling(&'a Authority),
}

/// The intersection of `request` and `bound`, and the entries that profiles lost to it. What a flag
/// would lose is an error.
///
/// The pattern below has no `..`, and neither have those for the structs inside it. A new field
/// therefore does not compile until it is given a rule here.
pub fn narrow(bound: Bound<'_>, request: Authority) -> Result<(Authority, Vec<Skipped>)> {
    let Authority {
        depth,
        home,
        working_dir,
        grants,
        links,
        substitutes,
        home_copies,
        project_store,
        to_make,
        hidden,
        protected,
        alerts,
        guard_entries,
        variables,
        network,
        egress,
        limits,
        logs,
        report,
        approver,
        copy_on_write,
        watching,
        isolation,
        allow_userns,
        allow_inner_sandbox,
        max_concurrent,
        max_depth,
        accepted_gaps,
    } = request;
    let (Bound::Parent(held) | Bound::Ceiling(held)) = bound;
    let mut to = Narrowing { bound: held, is_ceiling: matches!(bound, Bound::Ceiling(_)), cuts: Vec::new() };

    let project_store = to.project_store(project_store);
    let grants = to.grants(grants, project_store.is_some())?;
    let hidden = to.mask(&hidden, &held.hidden, "hides it")?;
    let protected = to.mask(&protected, &held.protected, "protects it")?;
    to.check_working_dir(&working_dir.value, Verdict::of(&grants, &hidden, &protected, &working_dir.value))?;
    let asked_network = network.value;
    let network = to.lesser(network, &held.network, "the network", name_of)?;
    let (egress, placeholders) = to.egress(egress, asked_network, network.value, &home)?;

    let narrowed = Authority {
        allow_userns: to.lesser(allow_userns, &held.allow_userns, "allow_userns", bool::to_string)?,
        allow_inner_sandbox: to.lesser(
            allow_inner_sandbox,
            &held.allow_inner_sandbox,
            "allow_inner_sandbox",
            bool::to_string,
        )?,
        max_concurrent: to.lesser(max_concurrent, &held.max_concurrent, "max_concurrent", u32::to_string)?,
        max_depth: to.lesser(max_depth, &held.max_depth, "max_depth", u32::to_string)?,
        limits: to.limits(limits)?,
        accepted_gaps: &accepted_gaps & &held.accepted_gaps,
        isolation: to.isolation(isolation)?,
        home_copies: to.copies(home_copies)?,
        substitutes: to.substitutes(substitutes, &home, &egress.netrc_hosts)?,
        variables: to.variables(variables, placeholders)?,
        report: to.report(report)?,
        approver: to.approver(approver)?,
        logs: to.logs(logs)?,
        watching: to.watching(watching),
        alerts: to.alerts(alerts),
        to_make: to.directories_to_make(to_make),
        grants: to.restore_private_directories(grants, &home),
        // Narrowed or checked above.
        project_store,
        hidden,
        protected,
        working_dir,
        network,
        egress,
        // `child_of` sets these two, and an overlay only holds writes back. A ceiling has neither.
        depth,
        copy_on_write,
        // This only says where the private home is mounted.
        home,
        // A link is followed inside the sandbox, so it leads only to what is granted.
        links,
        // These find guards in a live grant, to which the bound adds its own.
        guard_entries,
    };
    Ok((narrowed, to.cuts))
}

struct Narrowing<'a> {
    bound: &'a Authority,
    is_ceiling: bool,
    cuts: Vec<Skipped>,
}

impl Narrowing<'_> {
    fn source(&self) -> Source {
        if self.is_ceiling { Source::ceiling() } else { Source::parent() }
    }

    /// A value that the bound has decided.
    fn given<T>(&self, value: T) -> Sourced<T> {
        Sourced { value, source: self.source() }
    }

    /// Notes that `entry` is lost, or fails if a flag asked for it. The bound is the subject of `why`.
    fn cut(&mut self, entry: impl Display, why: &str, source: &Source) -> Result<()> {
        let bound = self.source();
        self.cuts.push(cut_by(&bound, entry, &format!("{bound} {why}"), source)?);
        Ok(())
    }

    fn lesser<T: Copy + Ord>(
        &mut self,
        asked: Sourced<T>,
        held: &Sourced<T>,
        name: &str,
        describe: impl Fn(&T) -> String,
    ) -> Result<Sourced<T>> {
        if asked.value <= held.value {
            return Ok(asked);
        }
        self.cut(
            format_args!("{name} {}", describe(&asked.value)),
            &format!("has {}", describe(&held.value)),
            &asked.source,
        )?;
        Ok(self.given(held.value))
    }

    /// For a parent, `child_of` has required the same isolation.
    fn isolation(&self, asked: Sourced<Isolation>) -> Result<Sourced<Isolation>> {
        let is_weaker = asked.value == Isolation::Landlock && self.bound.isolation.value == Isolation::Full;
        if self.is_ceiling && is_weaker {
            return Err(error!("the ceiling asks for full isolation, and {} for less", asked.source));
        }
        Ok(asked)
    }

    /// It runs outside the sandbox: for a sub-agent in its parent, and else with all the user's rights.
    fn approver(&mut self, asked: Option<Sourced<RealPath>>) -> Result<Option<Sourced<RealPath>>> {
        let held = self.bound.approver.as_ref().map(|held| &held.value);
        match asked {
            Some(Sourced { value, source }) if self.is_ceiling && held != Some(&value) => {
                self.cut(format_args!("the approver {value}"), "does not name it", &source).map(|()| None)
            }
            asked => Ok(asked),
        }
    }

    fn watching(&self, asked: Sourced<Watching>) -> Sourced<Watching> {
        let least = self.bound.watching.value;
        if self.is_ceiling && least > asked.value { self.given(least) } else { asked }
    }
}

impl Policy {
    /// This policy with its authority narrowed, and what that cut added to the skipped entries.
    pub fn within(self, bound: Bound<'_>) -> Result<Self> {
        let Self { authority, mut options } = self;
        let (authority, cuts) = narrow(bound, authority)?;
        options.skipped.extend(cuts);
        Ok(Self { authority, options })
    }

    /// Notes that the parent's policy takes `entry` away, or refuses if a flag asked for it.
    pub(super) fn cut(&mut self, entry: impl Display, why: &str, source: &Source) -> Result<()> {
        self.options.skipped.push(cut_by(&Source::parent(), entry, why, source)?);
        Ok(())
    }
}

fn cut_by(bound: &Source, entry: impl Display, why: &str, source: &Source) -> Result<Skipped> {
    if source.is_flag() {
        let remedy = match *bound == Source::parent() {
            true => "a sub-agent can only narrow; give it to the parent first".to_owned(),
            false => format!("only root can change {}", super::ceiling::PATH),
        };
        return Err(error!("{source} asks for more than {bound} holds: {entry}: {why}").remedy(remedy));
    }
    Ok(Skipped { entry: entry.to_string(), reason: format!("cut: {why}"), source: source.clone() })
}
