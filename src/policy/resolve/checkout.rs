//! What git needs so that it works in the working directory.

use super::Resolver;
use super::admit::GrantRequest;
use crate::paths::{PathMap, RealPath};
use crate::policy::git::{self, Checkout};
use crate::policy::git_data::{self, Elsewhere};
use crate::policy::{Access, Grant, Role, Source, Verdict};
use crate::text::quote;

impl Resolver<'_> {
    /// The repository that lies outside the working directory, with the working directory's access.
    pub(super) fn repository_request(&self, working_dir: &GrantRequest) -> Option<GrantRequest> {
        let path = git::repository_of(&self.places.tracer, &working_dir.trace.real)?;
        let grant = Grant { source: Source::rule("the working directory's repository"), ..working_dir.grant };
        Some(self.rule_request(path, grant))
    }

    /// The data that the working directory's repository keeps elsewhere. `others` may cover it already.
    pub(super) fn data_requests(
        &mut self,
        working_dir: &GrantRequest,
        repository: Option<&RealPath>,
        others: &[GrantRequest],
    ) -> Vec<GrantRequest> {
        let (places, top) = (self.places, &working_dir.trace.real);
        let mut found = git_data::find(places, top, repository.unwrap_or(&top.join(".git")));
        let is_covered = |path: &RealPath| {
            others.iter().any(|other| path.starts_with(&other.trace.real))
                || self.parent.is_some_and(|parent| parent.verdict(path).access().is_none())
        };
        if let Some(store) = self.global_lfs_store.take().filter(|_| found.iter().all(|it| !it.is_lfs_store))
        {
            let attributes = git::read(&places.tracer, &top.join(".gitattributes")).unwrap_or_default();
            let doubt = Some("your other repositories use it too");
            let is_used = attributes.windows(10).any(|word| word == b"filter=lfs");
            found.extend(is_used.then_some(Elsewhere { path: store, is_lfs_store: true, doubt }));
        }
        found.retain(|data| !is_covered(&data.path));
        let mut requests = Vec::new();
        for Elsewhere { path, is_lfs_store, doubt } in found {
            let (what, access) = match is_lfs_store {
                true => ("the repository's store for Git LFS", working_dir.grant.access),
                false => ("the objects that the repository borrows", Access::Read),
            };
            let source = Source::rule(what);
            if let Some(sensitive) = places.sensitivity(&path, &self.key_stores) {
                self.policy.skip(&path, format_args!("it is {sensitive}"), &source);
            } else if let Some(doubt) = doubt {
                if self.parent.is_none() {
                    let flag = places.flag_for(&path, access);
                    tracing::info!("not granting {path} ({what}): {doubt}\n  allow it with: {flag}");
                }
                self.policy.skip(&path, doubt, &source);
            } else {
                requests.push(self.rule_request(path, Grant { access, role: Role::Work, source }));
            }
        }
        requests
    }

    fn rule_request(&self, path: RealPath, grant: Grant) -> GrantRequest {
        let trace = self.places.tracer.trace(&path, "");
        GrantRequest {
            written: path.clone().into(),
            path: path.to_path_buf(),
            trace,
            grant,
            from_variable: false,
        }
    }

    /// Adds the links that these checkouts need under the guards.
    pub(super) fn adapt_to_checkouts(&mut self, checkouts: &PathMap<Checkout>) {
        let policy = &mut self.policy;
        // git prunes a worktree whose `.git` it cannot find, so a link takes the place of one out of view.
        for (git_dir, pointer) in checkouts.values().flat_map(|checkout| &checkout.worktrees) {
            let is_out_of_view = matches!(policy.verdict(pointer), Verdict::Outside | Verdict::Private(_));
            if is_out_of_view && policy.verdict(git_dir).access() == Some(Access::Write) {
                policy.authority.links.insert(pointer.clone(), "/dev/null".into());
            }
        }
        let directory = &policy.authority.working_dir.value;
        let Some(git_dir) = checkouts.get(directory).and_then(|checkout| checkout.git_dirs.first()) else {
            return;
        };
        policy.authority.variables.git_choices.add(checkouts[directory].choices);
        self.notice_git_out_of_view(git_dir);
    }

    fn notice_git_out_of_view(&self, git_dir: &RealPath) {
        let (tracer, directory) = (&self.places.tracer, &self.policy.authority.working_dir.value);
        let needed = match tracer.file_type(git_dir) {
            Ok(_) => Some(git_dir.clone()),
            Err(_) => directory
                .ancestors()
                .skip(1)
                .map(RealPath::new)
                .find(|above| tracer.file_type(&above.join(".git")).is_ok()),
        };
        let is_missed = |path: &RealPath| {
            self.policy.verdict(path).access().is_none()
                && self.places.sensitivity(path, &self.key_stores).is_none()
        };
        if let Some(needed) = needed.filter(is_missed).filter(|_| self.parent.is_none()) {
            tracing::info!(
                "git will not work here: the repository at {needed} is out of view\n  allow it with: --grant {}",
                quote(&*needed)
            );
        }
    }
}
