//! A tree of sandboxes without processes. Each has a supervisor's real [`Grants`], and this file does what
//! the inits do between them: it offers a change that one has taken to its children.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use super::steps::{Request, Want};
use crate::policy::change::Change;
use crate::policy::narrow::child_of;
use crate::policy::plan::Host;
use crate::policy::resolve::request_from;
use crate::policy::{Grant, Held, Network, Policy, Role, Source, Sourced};
use crate::protocol::blob;
use crate::protocol::call::{Route, Subject};
use crate::supervisor::grants::{Grants, Planned};

pub struct Tree<'a> {
    host: &'a Host,
    /// It stands for the host's `/`.
    files: &'a Path,
    /// Each with the index of its parent, which comes before it.
    pub sandboxes: Vec<(Option<usize>, Grants<'a>)>,
}

impl<'a> Tree<'a> {
    pub fn new(host: &'a Host, files: &'a Path, top: Policy) -> Self {
        let mut tree = Self { host, files, sandboxes: Vec::new() };
        tree.add(None, top);
        tree
    }

    pub fn add(&mut self, parent: Option<usize>, policy: Policy) {
        let mut route = parent.map(|parent| self.route(parent)).unwrap_or_default();
        route.push(self.sandboxes.len().to_string());
        let held = Held { policy, gaps: Vec::new(), route, runner: 0 };
        self.sandboxes.push((parent, Grants::new(self.host, held, Default::default())));
    }

    pub fn route(&self, index: usize) -> Route {
        self.sandboxes[index].1.held.route.clone()
    }

    pub fn policy(&self, index: usize) -> &Policy {
        &self.sandboxes[index].1.held.policy
    }

    /// What a sub-agent would get. None: it is refused.
    pub fn child(&self, parent: usize, request: &Request) -> Option<Policy> {
        let (parent, source) = (self.policy(parent), || Source::Flag("any".into()));
        let mut asked = request.profile.clone().unwrap_or_else(|| request_from(parent));
        let authority = &mut asked.authority;
        if let Some(value) = request.inherit_grants {
            asked.options.inherit_grants = Sourced { value, source: source() };
        }
        match request.flag.clone() {
            Some(Want::Path(path, access)) => {
                authority.grants.insert(path, Grant { access, role: Role::Work, source: source() });
            }
            Some(Want::Host(value)) => {
                authority.network = Sourced { value: Network::Proxy, source: source() };
                authority.egress.allow.push(Sourced { value, source: source() });
            }
            None => {}
        }
        if let Some(value) = request.overlay.clone() {
            authority.copy_on_write = Sourced { value: true, source: source() };
            authority.working_dir = Sourced { value, source: source() };
        }
        child_of(parent, asked).ok()
    }

    /// Returns the sandboxes that have taken it.
    pub fn deliver(&mut self, change: &Change) -> Vec<usize> {
        let first = (0..self.sandboxes.len()).find(|&index| self.route(index)[1..] == change.start());
        let mut takers = Vec::new();
        self.offer(first.unwrap(), change.subject(), &blob::pack(change).unwrap(), &mut takers);
        takers
    }

    fn offer(&mut self, index: usize, subject: Subject, description: &OwnedFd, takers: &mut Vec<usize>) {
        let mut fds: Vec<_> = (0..3).map(|_| blob::empty().unwrap()).collect();
        fds.push(description.try_clone().unwrap());
        if let Subject::Path(path, _) = &subject {
            fds.push(File::open(self.files.join(path.relative())).unwrap().into());
        }
        let grants = &mut self.sandboxes[index].1;
        let is_taken = matches!(grants.plan(&subject, &fds), Ok(Planned::Taken | Planned::Hosts(_)));
        if grants.settle(is_taken).is_none() {
            return;
        }
        takers.push(index);
        for child in index + 1..self.sandboxes.len() {
            if self.sandboxes[child].0 == Some(index) {
                self.offer(child, subject.clone(), &fds[2], takers);
            }
        }
    }
}
