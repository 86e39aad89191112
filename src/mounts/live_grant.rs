//! Adding a directory to the view of a running sandbox.
//!
//! The command's Landlock rules are fixed, so the directory is usable only below one that has a
//! rule already. Where the view has none, one of the spare directories, which got a rule at
//! launch, is mounted above it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{FileType, Mode};
use rustix::mount::UnmountFlags;

use super::builder::Builder;
use super::calls::*;
use super::files::create;
use super::fixtures::{STAGING, spare};
use super::view::View;
use crate::error::{Cannot, Result, error};
use crate::paths::RealPath;
use crate::protocol::plan::{Access, Action, GrantPlan, Plan, Rights, Step};
use crate::sys::descriptor::path_of;

pub struct LiveGrants {
    /// The directories below which Landlock allows writing.
    ruled: Vec<RealPath>,
    spares_used: usize,
}

impl LiveGrants {
    pub fn new(plan: &Plan) -> Self {
        let ruled = plan.steps.iter().filter(|step| step.rule == Some(Rights::Write));
        Self { ruled: ruled.map(|step| step.path.clone()).collect(), spares_used: 0 }
    }

    pub fn add(&mut self, view: &View, path: &RealPath, tree: &OwnedFd, plan: &GrantPlan) -> Result<()> {
        // The tree gets its guards where the command cannot see it, and only then its place.
        let staging = Staging::new(view, path, tree).cannot("prepare the mount")?;
        let unguarded =
            clone_tree(tree).and_then(|copy| Staging::new(view, path, &copy)).cannot("copy the mount")?;
        restrict(tree, plan.access).cannot("restrict the mount")?;
        let mut builder = Builder::new(view, &staging.0, &view.root);
        for step in &plan.steps {
            builder.outside = if plan.exceptions.contains(&step.path) { &unguarded.0 } else { &view.root };
            builder.take(step)?;
        }
        // Before the rule, because Landlock skips a mount that another covers.
        if let Some(cover) = &plan.cover {
            Builder::new(view, &view.root, &view.root).take(cover)?;
        }
        self.give_rule(view, path, plan.read_only_above.as_ref())?;
        let mounted = make_mount_point(view, path, tree).and_then(|target| attach(tree, &target));
        mounted.cannot(format_args!("mount it at {path}"))
    }

    fn give_rule(&mut self, view: &View, path: &RealPath, read_only_above: Option<&RealPath>) -> Result<()> {
        let parent = path.join("..");
        let refuse = |error: crate::error::Error| Err(error.remedy("start the run again with --grant"));
        let spare = match (read_only_above, spare(self.spares_used)) {
            _ if self.ruled.iter().any(|ruled| parent.starts_with(ruled)) => return Ok(()),
            (Some(at), _) => return refuse(error!("Landlock has made {at} read-only for the whole run")),
            _ if parent.parent().is_none() => {
                return refuse(error!("a directory directly under / cannot be added to a running sandbox"));
            }
            (_, None) => {
                let used = self.spares_used;
                return refuse(error!("the run has used its {used} places for grants outside home and /tmp"));
            }
            (_, Some(spare)) => spare,
        };
        // The highest missing directory serves the most later grants, and covers nothing.
        let missing =
            parent.ancestors().map(RealPath::new).take_while(|above| open(&view.root, above).is_err());
        let place = missing.last().unwrap_or(parent);
        self.spares_used += 1;
        replace_with_spare(view, &place, &spare).cannot(format_args!("make room in {place}"))?;
        self.ruled.push(place);
        Ok(())
    }
}

/// A private root in which a tree stands at its real path.
struct Staging(OwnedFd);

impl Staging {
    fn new(view: &View, path: &RealPath, tree: &OwnedFd) -> io::Result<Self> {
        // Root's copy shares mount events with the host, where our unmount would take effect too.
        restrict(tree, Access::Write)?;
        let staging = Self(new_tmpfs("700", None)?);
        attach(&staging.0, &view.own(STAGING)?)?;
        attach(tree, &make_place(&staging.0, path.relative(), tree)?).map(|()| staging)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(path_of(&self.0), UnmountFlags::DETACH);
    }
}

/// Makes the directories on the way, and last one on which `tree` can be mounted, or a file.
fn make_place(start: &OwnedFd, path: &Path, tree: &OwnedFd) -> io::Result<OwnedFd> {
    let file_at = file_type(tree)?.is_file().then(|| path.iter().count());
    path.iter().zip(1..).try_fold(start.try_clone()?, |parent, (name, depth)| {
        let action =
            if file_at == Some(depth) { Action::Placeholder } else { Action::Directory { mode: 0o1755 } };
        let step = Step { path: RealPath::new(name), action, rule: None };
        create(&parent, &step).and_then(|()| open(&parent, &step.path))
    })
}

fn make_mount_point(view: &View, path: &RealPath, tree: &OwnedFd) -> io::Result<OwnedFd> {
    for existing in path.ancestors() {
        match open(&view.root, &RealPath::new(existing)) {
            Ok(directory) if existing == &**path => return Ok(directory),
            Ok(directory) => {
                make_place(&view.writable(directory)?, path.strip_prefix(existing).unwrap_or(path), tree)?;
                break;
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
    }
    open(&view.root, path)
}

/// Mounts `spare` at `place`, with a copy of all that was there.
fn replace_with_spare(view: &View, place: &RealPath, spare: &str) -> io::Result<()> {
    let spare = view.own(spare)?;
    let (old, mount) = (make_mount_point(view, place, &spare)?, clone_mount(&spare)?);
    let _staging = Staging::new(view, place, &mount)?;
    let new = view.writable(spare)?;
    for entry in std::fs::read_dir(path_of(&old))? {
        let name = entry?.file_name();
        let source = open(&old, &RealPath::new(&name))?;
        match file_type(&source)? {
            FileType::Symlink => {
                rustix::fs::symlinkat(rustix::fs::readlinkat(&source, "", Vec::new())?, &new, &name)?;
                continue;
            }
            FileType::Directory => rustix::fs::mkdirat(&new, &name, Mode::RWXU)?,
            _ => rustix::fs::mknodat(&new, &name, FileType::RegularFile, Mode::empty(), 0)?,
        }
        attach(&clone_tree(&source)?, &open(&mount, &RealPath::new(&name))?)?;
    }
    attach(&mount, &old)
}
