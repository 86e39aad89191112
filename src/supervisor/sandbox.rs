//! A policy that has been fitted to this host, and to its parent or the ceiling.

use std::os::fd::OwnedFd;

use rustix::fs::FileType;

use super::{Init, id_map};
use crate::error::Result;
use crate::mounts::calls::file_type;
use crate::paths::inside::INSIDE_CERTIFICATES;
use crate::paths::{PathMap, RealPath};
use crate::policy::ceiling::Ceiling;
use crate::policy::places::Places;
use crate::policy::plan::{Host, gaps};
use crate::policy::{Gap, Held, Isolation, Policy, Role, Source, Sourced, narrow, root_only};
use crate::protocol::job::Descriptors;

pub struct Sandbox {
    pub policy: Policy,
    pub host: Host,
    pub gaps: Vec<Gap>,
    /// The trees behind [`Host::id_mapped`].
    pub(super) id_mapped: PathMap<OwnedFd>,
    /// For a sub-agent that its parent's init starts: the parent, and what we asked of it.
    pub(super) nested: Option<(Held, Policy)>,
    /// What we have taken from standard input, and the command is still to get.
    pub input_read: Vec<u8>,
    /// An init that was started while the policy was resolved.
    pub early_init: Option<Init>,
    /// A pidfd of the process with which the sandbox ends.
    pub owner: Option<OwnedFd>,
}

impl Sandbox {
    /// With a `parent`, `policy` is a request to it.
    pub fn fit(
        mut policy: Policy,
        mut host: Host,
        places: &Places,
        parent: Option<Held>,
        descriptors: &Descriptors,
    ) -> Result<Self> {
        let is_full = policy.authority.isolation.value == Isolation::Full;
        let request = (parent.is_some() && is_full).then(|| policy.clone());
        if let Some(parent) = &parent {
            policy = narrow::child_of(&parent.policy, policy)?;
        }
        // With Landlock alone it is a variable that says we have a parent, and anyone can set that.
        if !places.inside
            && let Some(ceiling) = Ceiling::load()?
        {
            policy = ceiling.bound(policy)?;
        }
        policy.check_filtered_ports()?;
        if policy.authority.allow_inner_sandbox.value && host.landlock_abi < 6 {
            // The command is then in no Landlock domain, which is what keeps it from tracing a new init.
            let source = Source::rule("an inner sandbox before Linux 6.12");
            policy.authority.max_depth = Sourced { value: 0, source };
        }
        if policy.authority.allow_inner_sandbox.value {
            super::descriptors::check_inputs_have_names(descriptors)?;
        }
        let mut id_mapped = PathMap::new();
        if parent.is_none() && host.is_root() {
            id_mapped.extend(is_full.then(|| id_map::system_directories(&policy)).into_iter().flatten());
            host.id_mapped = id_mapped.keys().cloned().collect();
            let etc = RealPath::new("/etc");
            let is_shown = policy.authority.grants.get(&etc).is_some_and(|grant| grant.role == Role::System);
            if is_shown && !id_mapped.contains_key(&etc) {
                root_only::hide_below(&mut policy, etc)?;
            }
        }
        let mut gaps = gaps::of_run(&policy, &host);
        // A sub-agent's system directories are its parent's, id-mapped or not.
        gaps.retain(|gap| {
            *gap != Gap::RootOnlyFiles || parent.as_ref().is_none_or(|parent| parent.gaps.contains(gap))
        });
        if descriptors.iter().any(|(_, fd)| file_type(fd).is_ok_and(FileType::is_dir)) {
            gaps.push(Gap::DirectoryFd);
        }
        let mut sandbox = Self { id_mapped, nested: parent.zip(request), ..Self::of(policy, host, gaps) };
        if crate::proxy::process::brings_certificates(&sandbox.policy) {
            // The proxy fills it in.
            sandbox.trust(Vec::new());
        }
        Ok(sandbox)
    }

    /// The sandbox that we are in.
    pub fn current(places: &Places, Held { policy, gaps, .. }: Held) -> Result<Self> {
        Ok(Self::of(policy, Host::probe(places)?, gaps))
    }

    fn of(policy: Policy, host: Host, gaps: Vec<Gap>) -> Self {
        Self {
            policy,
            host,
            gaps,
            id_mapped: PathMap::new(),
            nested: None,
            input_read: Vec::new(),
            early_init: None,
            owner: None,
        }
    }

    /// For a sub-agent whose parent may have been granted more while it waited for its slot.
    pub(super) fn refit(&mut self, now: Held) -> Result<()> {
        if let Some((parent, request)) =
            self.nested.as_mut().filter(|(parent, _)| parent.policy != now.policy)
        {
            let before = std::mem::replace(&mut self.policy, narrow::child_of(&now.policy, request.clone())?);
            self.policy.authority.substitutes.extend(before.authority.substitutes);
            *parent = now;
        }
        Ok(())
    }

    /// Shows the command a file of `certificates`.
    pub(super) fn trust(&mut self, certificates: Vec<u8>) {
        let file = (certificates, Source::rule("the certificates to trust"));
        self.policy.authority.substitutes.insert(RealPath::new(INSIDE_CERTIFICATES), file);
    }

    /// What the run of this `name` holds.
    pub(super) fn held(&self, name: &str) -> Held {
        let parent = self.nested.as_ref().map(|(parent, _)| parent);
        Held {
            policy: self.policy.clone(),
            gaps: self.gaps.clone(),
            route: parent.iter().flat_map(|parent| parent.route.clone()).chain([name.to_owned()]).collect(),
            runner: parent.map_or_else(std::process::id, |parent| parent.runner),
        }
    }
}
