//! The steps for `--isolation landlock`: rules on the host's own paths, and a home made of links.
//!
//! Landlock can only add rights, so whatever takes a right away inside a grant is refused here.

use std::collections::BTreeSet;
use std::path::Path;

use super::Host;
use super::mounts::{is_closed_to_caller, rights_of};
use crate::error::{Cannot, Error, Result, error};
use crate::mounts::fixtures::DEVICES;
use crate::paths::{RealPath, Tree};
use crate::policy::places::{LANDLOCK_BIN, LANDLOCK_HOME_LINK, LANDLOCK_SCRATCH};
use crate::policy::{Access, Grant, Policy, Private, Role, Source};
use crate::protocol::plan::{Action, Rights, Step};
use crate::text::quote;

pub fn lay_out(policy: &Policy, host: &Host, run_dir: &RealPath) -> Result<Vec<Step>> {
    refuse_settings(policy, host)?;
    let mut steps = Steps { steps: Vec::new(), made: ["home", "tmp"].map(|name| run_dir.join(name)).into() };
    for name in ["home", "tmp", "sub"] {
        steps.allow(run_dir.join(name), Rights::Write);
    }
    steps.allow(RealPath::new("/proc"), Rights::Read);
    DEVICES
        .map(RealPath::new)
        .into_iter()
        .filter(|path| path.exists())
        .for_each(|path| steps.allow(path, Rights::Use));
    steps.make(run_dir.join(LANDLOCK_SCRATCH), Action::Directory { mode: 0o700 });
    // What it takes to start a sub-agent.
    steps.make(run_dir.join(LANDLOCK_HOME_LINK), Action::Link(policy.authority.home.clone().into()));
    if let Some(program) = &host.program {
        steps.make(run_dir.join(LANDLOCK_BIN).join("sandbox-run"), Action::Link(program.clone().into()));
        steps.allow(program.clone(), Rights::Read);
    }
    let profiles = host.profiles.iter().filter_map(|(path, _)| path.canonicalize().ok());
    profiles.for_each(|path| steps.allow(RealPath::new(path), Rights::Read));

    for (path, grant) in &policy.authority.grants {
        match (grant.role, policy.verdict(path).access()) {
            (Role::Private(Private::Cache), _) => {
                policy.cache_of(path).into_iter().for_each(|cache| steps.allow(cache, Rights::Write))
            }
            (Role::Socket | Role::Device, Some(_)) => {
                steps.allow(path.clone(), rights_of(grant.role, Access::Write))
            }
            (_, Some(Access::Write)) => {
                refuse_exceptions(policy, path, Access::Write)?;
                steps.allow(path.clone(), Rights::Write);
            }
            (_, Some(Access::Read)) => {
                refuse_exceptions(policy, path, Access::Read)?;
                steps.allow_around(path, &left_out(policy, host, path, grant))?;
            }
            (_, None) => {}
        }
    }
    steps.furnish_home(policy, &run_dir.join("home"));
    Ok(steps.steps)
}

fn refusal(what: impl std::fmt::Display, source: &Source) -> Error {
    error!("--isolation landlock cannot enforce {what} ({source})")
}

fn refuse_settings(policy: &Policy, host: &Host) -> Result<()> {
    let remedy = "drop it, or use full isolation";
    if !matches!(policy.authority.max_concurrent.source, Source::Rule(_)) {
        return Err(refusal("max_concurrent", &policy.authority.max_concurrent.source).remedy(remedy));
    }
    if policy.authority.network.value == crate::policy::Network::Proxy {
        return Err(refusal("a proxy as the only way out", &policy.authority.network.source).remedy(remedy));
    }
    if policy.authority.network.value == crate::policy::Network::None && policy.authority.egress.has_ports() {
        return Err(error!("--publish and --host-port need full isolation"));
    }
    if policy.options.session.is_some() {
        return Err(error!("--session needs full isolation"));
    }
    if let Some(size) = policy.authority.limits.tmpfs.as_ref() {
        return Err(refusal("limits.tmpfs", &size.source).remedy(remedy));
    }
    if policy.authority.copy_on_write.value {
        return Err(refusal("--cow", &policy.authority.copy_on_write.source).remedy(remedy));
    }
    if policy.authority.watching.value != crate::policy::Watching::Nothing {
        return Err(error!("--watch and learn need full isolation ({})", policy.authority.watching.source));
    }
    if policy.authority.allow_inner_sandbox.value {
        let source = &policy.authority.allow_inner_sandbox.source;
        return Err(refusal("its rules together with allow_inner_sandbox", source).remedy(remedy));
    }
    if policy.authority.allow_userns.value {
        return Err(refusal("its rules together with allow_userns", &policy.authority.allow_userns.source)
            .remedy(remedy));
    }
    match policy
        .authority
        .grants
        .iter()
        .find(|(_, grant)| grant.role == Role::Socket && host.landlock_abi < 9)
    {
        Some((path, grant)) => {
            Err(refusal(format_args!("access to the socket {path} alone before Linux 7.1"), &grant.source)
                .remedy(remedy))
        }
        None => Ok(()),
    }
}

/// Whether a hidden path is one of those that [`Steps::allow_around`] deals with.
fn is_left_out(source: &Source) -> bool {
    let reasons = [crate::policy::root_only::REASON, crate::policy::BESIDE_PROGRAMS];
    *source == Source::Profile("base".into()) || reasons.map(Source::rule).contains(source)
}

/// Whether it is one of `home.cache`, for which the host's own directory must not show.
fn is_kept_apart(grant: &Grant) -> bool {
    matches!((grant.role, &grant.source), (Role::Private(_), Source::Profile(_)))
}

/// Refuses whatever would have less than `access` inside the grant at `top`.
fn refuse_exceptions(policy: &Policy, top: &RealPath, access: Access) -> Result<()> {
    let lift = |flag, path: &RealPath| {
        format!("grant less, lift it with {flag} {}, or use full isolation", quote(&**path))
    };
    let matters = |path: &RealPath| access == Access::Write || path.symlink_metadata().is_ok();
    if let Some((path, mark)) = policy
        .authority
        .hidden
        .marks()
        .within(top)
        .find(|(path, mark)| mark.on && !is_left_out(&mark.source) && matters(path))
    {
        return Err(
            refusal(format_args!("hiding {path} inside {top}"), &mark.source).remedy(lift("--unhide", path))
        );
    }
    if access == Access::Read {
        return Ok(());
    }
    if let Some((path, mark)) = policy.authority.protected.marks().within(top).find(|(_, mark)| mark.on) {
        return Err(refusal(format_args!("protecting {path} inside {top}"), &mark.source)
            .remedy(lift("--unprotect", path)));
    }
    if let Some((path, grant)) = policy.authority.grants.within(top).find(|(_, grant)| is_kept_apart(grant)) {
        return Err(refusal(format_args!("keeping {path} apart inside {top}"), &grant.source)
            .remedy("use full isolation"));
    }
    match policy
        .authority
        .grants
        .within(top)
        .find(|(_, grant)| grant.access == Access::Read && grant.role != Role::Socket)
    {
        Some((path, grant)) => {
            Err(refusal(format_args!("read-only access to {path} inside {top}"), &grant.source)
                .remedy("grant it as writable too, or use full isolation"))
        }
        None => Ok(()),
    }
}

/// What a read-only grant must not show: the hidden files of `base`, caches, and a home inside a system directory.
fn left_out<'a>(policy: &'a Policy, host: &Host, top: &'a RealPath, grant: &Grant) -> Vec<&'a RealPath> {
    let is_open = |path: &RealPath| {
        rustix::fs::lstat(&**path).is_ok_and(|stat| !is_closed_to_caller(host, path, &stat))
    };
    let hidden = policy
        .authority
        .hidden
        .marks()
        .within(top)
        .filter(|(path, mark)| mark.on && is_open(path))
        .map(|(path, _)| path);
    let apart =
        policy.authority.grants.within(top).filter(|(_, grant)| is_kept_apart(grant)).map(|(path, _)| path);
    hidden
        .chain(apart)
        .chain(Some(&policy.authority.home).filter(|home| grant.role == Role::System && home.is_below(top)))
        .collect()
}

struct Steps {
    steps: Vec<Step>,
    made: BTreeSet<RealPath>,
}

impl Steps {
    fn allow(&mut self, path: RealPath, rights: Rights) {
        self.steps.push(Step { path, action: Action::Allow, rule: Some(rights) });
    }

    /// Allows reading `path` but for `holes`, with a rule for each thing beside them.
    fn allow_around(&mut self, path: &RealPath, holes: &[&RealPath]) -> Result<()> {
        if !holes.iter().any(|hole| hole.starts_with(path)) {
            self.allow(path.clone(), Rights::Read);
        } else if !holes.contains(&path) {
            self.allow(path.clone(), Rights::List);
            for entry in std::fs::read_dir(path).cannot(format_args!("list {path}"))?.flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_file()) {
                    self.allow_around(&path.join(entry.file_name()), holes)?;
                }
            }
        }
        Ok(())
    }

    fn make(&mut self, path: RealPath, action: Action) {
        let missing: Vec<_> = path
            .ancestors()
            .skip(1)
            .take_while(|above| !self.made.contains(*above))
            .map(RealPath::new)
            .collect();
        for directory in missing.into_iter().rev() {
            self.steps.push(Step {
                path: directory.clone(),
                action: Action::Directory { mode: 0o700 },
                rule: None,
            });
            self.made.insert(directory);
        }
        self.steps.push(Step { path, action, rule: None });
    }

    /// Makes what the policy puts below the real home appear below the private one.
    fn furnish_home(&mut self, policy: &Policy, home: &RealPath) {
        let moved = |path: &Path| path.strip_prefix(&policy.authority.home).ok().map(|rest| home.join(rest));
        let link = |target: RealPath| Action::Link(target.into());
        let granted = policy.authority.grants.iter().filter_map(|(path, grant)| match grant.role {
            Role::Private(Private::Cache) => Some((path, link(policy.cache_of(path)?))),
            _ => policy.verdict(path).access().map(|_| (path, link(path.clone()))),
        });
        let links = policy.authority.links.iter().map(|(path, target)| {
            let target = if Path::new(target).is_absolute() {
                RealPath::new(target)
            } else {
                path.join("..").join(target)
            };
            (path, link(moved(&target).unwrap_or(target)))
        });
        let substitutes =
            policy.authority.substitutes.iter().map(|(path, (text, _))| (path, Action::File(text.clone())));
        let entries: std::collections::BTreeMap<_, _> = links.chain(granted).chain(substitutes).collect();
        // Below a link we would be writing on the host, unless it leads to a cache.
        let mut links: Vec<&RealPath> = Vec::new();
        for (path, action) in entries.into_iter().filter(|(path, _)| path.is_below(&policy.authority.home)) {
            while links.pop_if(|link| !path.starts_with(&**link)).is_some() {}
            let is_cache = |link: &RealPath| policy.authority.grants.get(link).is_some_and(Grant::is_cache);
            let place = match links.last() {
                None => moved(path),
                Some(link) if is_cache(link) && !is_cache(path) => {
                    self.made.extend(policy.cache_of(link));
                    policy.cache_of(path)
                }
                Some(_) => None,
            };
            if let Some(place) = place {
                self.make(place, action);
                links.push(path);
            }
        }
    }
}
