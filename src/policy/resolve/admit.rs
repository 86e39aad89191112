//! Deciding which of the paths that were asked for are granted.

use std::ffi::OsString;
use std::io::ErrorKind;

use rustix::fs::FileType;

use super::Resolver;
use super::projects::Projects;
use crate::error::{Cannot, Result, error, reason};
use crate::paths::inside::INSIDE;
use crate::paths::{PathMap, RealPath, Tree};
use crate::policy::places::is_ours_to_make;
use crate::policy::trace::Trace;
use crate::policy::{Access, Grant, PRIVATE, Private, Role};
use crate::text::{quote, show};

/// A path that some layer asks for.
pub struct GrantRequest {
    /// As the layer has it, for messages.
    pub written: OsString,
    /// With `~` and variables expanded.
    pub path: std::path::PathBuf,
    pub trace: Trace,
    pub grant: Grant,
    pub from_variable: bool,
}

impl GrantRequest {
    /// Whether it is one of a tool's files that we ask for unbidden, so that a run goes on without it.
    fn is_for_a_tool(&self) -> bool {
        let Grant { access, role, source } = &self.grant;
        source.is_built_in_profile() && (*role, *access) == (Role::Home, Access::Read)
    }
}

/// Why a path can never be a grant.
pub fn unfit(path: &RealPath, found: FileType, access: Access) -> Option<&'static str> {
    if path.starts_with("/proc") {
        Some("the sandbox has its own /proc")
    } else if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        Some("the sandbox has its own /dev")
    } else if path.starts_with("/sys") && access == Access::Write {
        Some("/sys can only be read")
    } else if !matches!(found, FileType::Directory | FileType::RegularFile) {
        Some("it is neither a directory nor a regular file")
    } else {
        None
    }
}

fn why_not_grantable_as(
    role: Role,
    path: &RealPath,
    found: FileType,
    access: Access,
) -> Option<&'static str> {
    let is_device = matches!(found, FileType::CharacterDevice | FileType::BlockDevice);
    match role {
        Role::Socket if path.starts_with(INSIDE) => Some("it is the sandbox's own"),
        Role::Socket => (found != FileType::Socket).then_some("it is not a socket"),
        Role::Device if path.starts_with("/dev/pts") || path.ends_with("ptmx") => {
            Some("the sandbox has its own terminals")
        }
        Role::Device => (!is_device).then_some("it is not a device"),
        _ if found == FileType::Socket => Some("it is a socket, which takes --socket (paths.sockets)"),
        _ if is_device => Some("it is a device, which takes --device (paths.devices)"),
        _ => unfit(path, found, access),
    }
}

impl Resolver<'_> {
    /// Adds `requests`, which are in layer order, to the policy.
    pub(super) fn admit(&mut self, requests: Vec<GrantRequest>) -> Result<()> {
        let mut present = Vec::new();
        for request in requests {
            let is_ours = request.from_variable && request.is_for_a_tool();
            match is_ours.then(|| self.misdirected(&request.written)).flatten() {
                Some(why) => self.policy.skip(show(&request.written), why, &request.grant.source),
                None => present.extend(self.keep_if_present(request)?),
            }
        }

        // An agent may have left a link wherever it could write, and a checkout may come with one.
        let is_agent_writable = |request: &&GrantRequest| {
            request.grant.access == Access::Write
                || request.trace.real == self.policy.authority.working_dir.value
        };
        let agent_writable: PathMap<()> = present
            .iter()
            .filter(is_agent_writable)
            .map(|request| (request.trace.real.clone(), ()))
            .collect();
        let agent_link = |request: &GrantRequest| {
            let mut links = request.trace.links.iter().map(|(link, _)| link);
            links.find(|link| agent_writable.covering(link).is_some()).cloned()
        };
        // The paths that were written out in full, which neither a link nor a variable has chosen.
        let named: PathMap<Access> = present
            .iter()
            .filter(|request| !request.from_variable && agent_link(request).is_none())
            .map(|request| (request.trace.real.clone(), request.grant.access))
            .collect();

        let projects = Projects::new(self.places, agent_writable.keys().cloned());
        for request in present {
            let GrantRequest { trace: Trace { real, .. }, grant, written, .. } = &request;
            // A wider grant does not show a key store, so it does not count as naming one.
            let is_within_named = named.covering(real).is_some_and(|(at, access)| {
                *access >= grant.access
                    && !self.key_stores.iter().any(|store| store.is_below(at) && real.starts_with(store))
            });
            let link = agent_link(&request).filter(|_| !is_within_named);
            if let Some(link) = link.as_ref().filter(|_| !grant.source.is_flag()) {
                let reason = format!("the link {link}, which a sandbox can write, leads it to {real}");
                tracing::warn!("not granting {} ({}): {reason}", show(written), grant.source);
                self.policy.skip(show(written), reason, &grant.source);
                continue;
            }
            // A toolchain that a variable points at may lie in the project, and is as writable as that.
            if request.from_variable && is_within_named && grant.role == Role::Home {
                self.policy.authority.links.extend(request.trace.links);
                continue;
            }
            let is_named_store = || grant.source.is_built_in_profile() && self.names_key_store(written, real);
            let is_chosen = request.from_variable && !is_within_named && !is_named_store();
            if request.is_for_a_tool() {
                let is_directory = request.trace.found.as_ref().is_ok_and(|found| found.is_dir());
                let exposed = is_chosen.then(|| self.exposure(real)).flatten();
                let planted = || {
                    projects.planted_link(&request.trace).filter(|_| is_directory || request.from_variable)
                };
                if let Some(why) = exposed.map(|what| format!("{real} is {what}")).or_else(planted) {
                    let reason = format!("{why}; if you mean it, add: --grant-ro {}", quote(&**real));
                    self.policy.skip(show(written), reason, &grant.source);
                    continue;
                }
            }
            // A socket is exempt: granting it shows nothing else of the sensitive directory that it is in.
            if (is_chosen && grant.role != Role::Socket || link.is_some())
                && let Some(what) = self.places.sensitivity(real, &self.key_stores)
            {
                let flag = if grant.access == Access::Write { "--grant" } else { "--grant-ro" };
                return Err(error!("{} ({}) leads to {real}, which is {what}", show(written), grant.source)
                    .remedy(format!("if you mean it, add: {flag} {}", quote(&**real))));
            }
            self.insert(request)?;
        }
        self.add_private();
        Ok(())
    }

    /// A missing path is an error in a flag, and skipped in a profile.
    fn keep_if_present(&mut self, request: GrantRequest) -> Result<Option<GrantRequest>> {
        let (path, source) = (&request.trace.real, &request.grant.source);
        let why = match &request.trace.found {
            Ok(found) => match why_not_grantable_as(request.grant.role, path, *found, request.grant.access) {
                Some(why) => return Err(error!("cannot grant {path} ({source}): {why}")),
                None => return Ok(Some(request)),
            },
            Err(_) if self.parent.is_some_and(|parent| parent.verdict(path).access().is_none()) => {
                return self.policy.cut(path, "the parent does not hold it", source).map(|()| None);
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound && self.is_to_be_made(&request) => {
                self.policy.authority.to_make.push(path.clone());
                return Ok(Some(request));
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => "it does not exist".to_owned(),
            Err(cause) => {
                reason(std::io::Error::from_raw_os_error(cause.raw_os_error().unwrap_or(libc::EIO)))
            }
        };
        if source.is_flag() {
            return Err(
                error!("cannot grant {path} ({source}): {why}").remedy("check the path, or create it first")
            );
        }
        self.policy.skip(path, why, source);
        self.policy.options.unmet.grants.insert(request.trace.real, request.grant);
        Ok(None)
    }

    fn is_to_be_made(&self, request: &GrantRequest) -> bool {
        let asks = request.grant.role == Role::Home
            && request.grant.access == Access::Write
            && request.written.as_encoded_bytes().ends_with(b"/");
        (asks && self.places.home.found.is_ok() || self.may_make.contains(&request.trace.real))
            && is_ours_to_make(&request.trace.real)
    }

    fn insert(&mut self, request: GrantRequest) -> Result<()> {
        let (policy, tracer) = (&mut self.policy, &self.places.tracer);
        policy.authority.links.extend(request.trace.links);
        if request.trace.real.parent().is_some() {
            policy.authority.grants.insert(request.trace.real, request.grant);
            return Ok(());
        }
        // The view's root is always our own, so a grant of `/` is a grant of each thing in it.
        for (name, _) in tracer.children(&request.trace.real).cannot("list /")? {
            let child = tracer.trace(&request.trace.real, &name);
            let access = if name == "sys" { Access::Read } else { request.grant.access };
            let fits = child.found.as_ref().is_ok_and(|found| unfit(&child.real, *found, access).is_none());
            if !child.links.is_empty() {
                policy.authority.links.extend(child.links);
            } else if fits && name != "tmp" {
                policy.authority.grants.insert(child.real, Grant { access, ..request.grant.clone() });
            }
        }
        Ok(())
    }

    /// Adds the sandbox's own directories, except where the host's was asked for.
    fn add_private(&mut self) {
        let policy = &mut self.policy;
        for (path, which) in PRIVATE {
            policy.authority.grants.entry(RealPath::new(path)).or_insert_with(|| Grant::private(which));
        }
        if !policy
            .authority
            .grants
            .covering(&policy.authority.home)
            .is_some_and(|(_, grant)| matches!(grant.role, Role::Work | Role::Home))
        {
            policy.authority.grants.insert(policy.authority.home.clone(), Grant::private(Private::Home));
        }
        policy.authority.links.extend(self.places.home.links.iter().cloned());
    }
}
