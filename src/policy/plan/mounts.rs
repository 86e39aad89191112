//! Laying out the view: the fewest mounts that give each path the access that the policy decides.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

use rustix::fs::{FileType, Stat};

use super::Host;
use crate::error::{Cannot, Result, error};
use crate::paths::inside::{INSIDE, INSIDE_STATE};
use crate::paths::{RealPath, Tree};
use crate::policy::git_guards::{Treatment, copy_name, global_config, treatment};
use crate::policy::trace::Tracer;
use crate::policy::{Access, Policy, Private, Role, Verdict};
use crate::protocol::plan::{Action, Rights, Step};

const STICKY: u16 = 0o1000;

/// What the steps so far have put at a path.
#[derive(Clone, Copy, PartialEq)]
enum Ground {
    /// A directory of our own, where we may make mount points.
    Ours,
    Host(Access),
    System,
    Covered,
}

struct Layout<'a> {
    policy: &'a Policy,
    host: &'a Host,
    run_dir: &'a RealPath,
    tracer: &'a Tracer,
    global_config: Option<RealPath>,
    steps: Vec<Step>,
    absent: Vec<RealPath>,
    /// The entries above the path in hand, outermost first.
    enclosing: Vec<(RealPath, Ground)>,
}

/// The steps, and the guarded paths that are absent.
pub fn lay_out(
    policy: &Policy,
    host: &Host,
    run_dir: &RealPath,
    tracer: &Tracer,
) -> Result<(Vec<Step>, Vec<RealPath>)> {
    let mut layout = Layout {
        policy,
        host,
        run_dir,
        tracer,
        global_config: global_config(policy, tracer),
        steps: Vec::new(),
        absent: Vec::new(),
        enclosing: Vec::new(),
    };
    // First, because a bare repository may have the working directory inside it.
    if let Some(repository) = policy.overlaid_repository() {
        let [upper, work] = ["upper", "work"].map(|name| run_dir.join("repository").join(name));
        layout.push(repository, Action::Overlay { upper, work }, None);
    }
    if policy.has_own_overlay() {
        layout.push(
            &policy.authority.working_dir.value,
            Action::Overlay { upper: run_dir.join("upper"), work: run_dir.join("work") },
            None,
        );
    }
    layout.push(INSIDE_STATE, Action::Private { from: run_dir.join("sub") }, Some(Rights::Write));
    let marks = policy.authority.marked_paths();
    let paths: BTreeSet<&RealPath> = policy
        .authority
        .grants
        .keys()
        .chain(policy.authority.links.keys())
        .chain(policy.authority.substitutes.keys())
        .chain(marks)
        .collect();
    for path in paths {
        layout.place(path)?;
    }
    Ok((layout.steps, layout.absent))
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

/// Whether a hidden directory has an exception in it, or a private directory such as a cache.
pub fn shows_something(policy: &Policy, hidden: &RealPath) -> bool {
    policy.authority.hidden.marks().within(hidden).any(|(_, mark)| !mark.on)
        || policy.authority.grants.within(hidden).any(|(_, grant)| matches!(grant.role, Role::Private(_)))
}

pub fn rights_of(role: Role, access: Access) -> Rights {
    match (role, access) {
        (Role::Socket, _) => Rights::Connect,
        (Role::Device, _) => Rights::Use,
        (_, Access::Write) => Rights::Write,
        (_, Access::Read) => Rights::Read,
    }
}

/// Whether a file's own permissions keep the caller out, who can do nothing about them.
pub fn is_closed_to_caller(host: &Host, path: &RealPath, stat: &Stat) -> bool {
    use rustix::fs::{Access, access};
    stat.st_uid != host.uid
        && [Access::READ_OK, Access::EXEC_OK].iter().all(|&how| access(&**path, how).is_err())
}

impl Layout<'_> {
    fn push(&mut self, path: impl AsRef<Path>, action: Action, rule: Option<Rights>) {
        self.steps.push(Step { path: RealPath::new(path), action, rule });
    }

    /// The innermost entry above `path`.
    fn ground(&mut self, path: &RealPath) -> (RealPath, Ground) {
        while self.enclosing.pop_if(|(above, _)| !path.starts_with(&*above)).is_some() {}
        let base = || RealPath::new(if path.starts_with("/dev") { "/dev" } else { "/" });
        self.enclosing.last().cloned().unwrap_or_else(|| (base(), Ground::Ours))
    }

    fn find(&self, path: &RealPath) -> Result<Option<Stat>> {
        match self.tracer.lstat(path) {
            // A parent still has the mount of a directory that the host has removed.
            Ok(stat) if is_directory(&stat) && stat.st_nlink == 0 => Ok(None),
            Ok(stat) => Ok(Some(stat)),
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            // The command cannot reach it either, unless the directory in the way is the caller's own.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied && !self.could_unlock(path) => Ok(None),
            Err(cause) => Err(cause).cannot(format_args!("inspect {path}")),
        }
    }

    fn could_unlock(&self, path: &RealPath) -> bool {
        let barrier =
            path.ancestors().find_map(|above| Some((above, self.tracer.lstat(&RealPath::new(above)).ok()?)));
        barrier.is_some_and(|(above, stat)| {
            stat.st_uid == self.host.uid && self.policy.verdict(above).access() == Some(Access::Write)
        })
    }

    fn place(&mut self, path: &RealPath) -> Result<()> {
        let (above, ground) = self.ground(path);
        let verdict = self.policy.verdict(path);
        match (verdict, ground) {
            (Verdict::Private(at), _) if at == path => self.private(path, ground),
            (Verdict::Hidden(..), Ground::Ours | Ground::Covered) => Ok(()),
            (Verdict::Hidden(..), _) => self.hide(path, &above, ground),
            (_, Ground::Ours) if self.global_config.as_ref() == Some(path) => {
                self.guard_git(path, Treatment::CopiedFile);
                Ok(())
            }
            _ if let Some((text, _)) = self.policy.authority.substitutes.get(path) => {
                self.mount(
                    path,
                    false,
                    Action::Substitute(text.clone()),
                    Some(Rights::Read),
                    Ground::Covered,
                );
                Ok(())
            }
            (Verdict::Granted(at, grant), _)
                if matches!(grant.role, Role::Socket | Role::Device) && at == path =>
            {
                let action = if grant.role == Role::Socket { Action::Socket } else { Action::Device };
                self.mount(path, false, action, Some(rights_of(grant.role, grant.access)), Ground::Covered);
                Ok(())
            }
            (Verdict::Outside | Verdict::Private(_), _) => {
                let is_ours =
                    ["/proc", "/dev/pts", INSIDE].iter().all(|reserved| !path.starts_with(reserved));
                if let Some(target) = self.policy.authority.links.get(path).filter(|_| is_ours) {
                    self.approach(path);
                    self.push(path, Action::Link(target.clone()), None);
                }
                Ok(())
            }
            _ if let Some(treatment) = treatment(self.policy, self.tracer, path) => {
                self.guard_git(path, treatment);
                Ok(())
            }
            _ if let Some(copy) = self.policy.copy_of_settings(path) => self.link_to_copy(path, copy, ground),
            (Verdict::Protected(..), _) => self.show(path, Access::Read, ground),
            (Verdict::Granted(_, grant), _) => self.show(path, grant.access, ground),
        }
    }

    /// Deals with the directories between `path` and what encloses it: makes them where the ground
    /// is ours, and pins them where the command could otherwise rename them.
    fn approach(&mut self, path: &RealPath) -> Ground {
        let (above, ground) = self.ground(path);
        let between: Vec<_> =
            path.ancestors().skip(1).take_while(|directory| *directory != &*above).collect();
        for directory in between.into_iter().rev() {
            let action = match ground {
                Ground::Ours | Ground::Covered => {
                    let mut below = self.policy.authority.grants.within(directory);
                    let is_beside_work =
                        below.any(|(_, grant)| grant.role == Role::Work && grant.access == Access::Write);
                    // gpg, for one, wants its directory to be the user's alone.
                    let mode = if directory.starts_with(&self.policy.authority.home) { 0o700 } else { 0o755 };
                    Action::Directory { mode: if is_beside_work { mode | STICKY } else { mode } }
                }
                Ground::Host(Access::Write) => Action::Pin,
                Ground::Host(Access::Read) | Ground::System => break,
            };
            self.push(directory, action, None);
            self.enclosing.push((RealPath::new(directory), ground));
        }
        ground
    }

    fn mount(
        &mut self,
        path: &RealPath,
        directory: bool,
        action: Action,
        rule: Option<Rights>,
        becomes: Ground,
    ) {
        if matches!(self.approach(path), Ground::Ours | Ground::Covered) {
            self.push(
                path,
                if directory { Action::Directory { mode: 0o755 } } else { Action::Placeholder },
                None,
            );
        }
        self.push(path, action, rule);
        self.enclosing.push((path.clone(), becomes));
    }

    fn guard_git(&mut self, path: &RealPath, treatment: Treatment) {
        let (name, inside) = (copy_name(path), Path::new(INSIDE_STATE));
        let action = match treatment {
            Treatment::CopiedFile => {
                let link = RealPath::new(INSIDE).join(&name);
                self.push(&link, Action::Link(inside.join(name).into()), None);
                Action::Redirect(link)
            }
            Treatment::CopiedDirectory => Action::Private { from: self.run_dir.join("sub").join(name) },
            Treatment::Overlaid => {
                self.approach(path);
                return;
            }
            Treatment::Checked => return,
        };
        self.mount(path, treatment == Treatment::CopiedDirectory, action, None, Ground::Covered);
    }

    fn link_to_copy(&mut self, path: &RealPath, copy: &RealPath, ground: Ground) -> Result<()> {
        if self.find(path)?.is_none() {
            return self.show(path, Access::Read, ground);
        }
        let link = RealPath::new(INSIDE).join(copy_name(path));
        self.push(&link, Action::Link(copy.as_os_str().into()), None);
        self.mount(path, false, Action::Redirect(link), None, Ground::Covered);
        Ok(())
    }

    fn private(&mut self, path: &RealPath, ground: Ground) -> Result<()> {
        if ground != Ground::Ours && self.find(path)?.is_none() {
            return Ok(());
        }
        let session =
            self.policy.options.session.as_ref().map(|name| self.run_dir.join("../../sessions").join(name));
        let own = session.as_ref().unwrap_or(self.run_dir);
        let from = match self.policy.authority.grants[path].role {
            Role::Private(Private::Home) => Some(own.join("home")),
            Role::Private(Private::Tmp) => Some(own.join("tmp")),
            Role::Private(Private::Cache) => self.policy.cache_of(path),
            _ => self.policy.directory_of_settings(path, self.run_dir),
        };
        let action = from.map_or(Action::Tmpfs, |from| Action::Private { from });
        self.mount(path, true, action, Some(Rights::Write), Ground::Ours);
        Ok(())
    }

    fn hide(&mut self, path: &RealPath, above: &RealPath, ground: Ground) -> Result<()> {
        let Some(stat) = self.find(path)? else {
            if self.policy.authority.hidden.marks().contains_key(path) && ground != Ground::System {
                self.absent.push(path.clone());
            }
            return Ok(());
        };
        if shows_something(self.policy, path) && is_directory(&stat) {
            self.mount(path, true, Action::HideAllBut, None, Ground::Covered);
        } else if ground != Ground::System || !self.is_closed(path, above, &stat) {
            self.mount(path, is_directory(&stat), Action::Hide, None, Ground::Covered);
        }
        Ok(())
    }

    /// Whether a system file's own permissions keep the command out, which saves a mount.
    fn is_closed(&self, path: &RealPath, system_directory: &RealPath, stat: &Stat) -> bool {
        if self.host.id_mapped.contains(system_directory) {
            stat.st_mode & 0o007 == 0
        } else {
            is_closed_to_caller(self.host, path, stat)
        }
    }

    fn show(&mut self, path: &RealPath, access: Access, ground: Ground) -> Result<()> {
        let role = self.policy.authority.grants.get(path).map(|grant| grant.role);
        let is_enough = match ground {
            Ground::Host(held) => held == access,
            // A path that root names is root's to read, though the directory around it is id-mapped.
            Ground::System => {
                access == Access::Read && (matches!(role, None | Some(Role::System)) || !self.host.is_root())
            }
            Ground::Ours | Ground::Covered => false,
        };
        if is_enough {
            // Inside a wider grant, the overlay could be renamed away and a real directory made in its place.
            if self.policy.authority.copy_on_write.value && self.policy.held_back().any(|top| top == path) {
                self.approach(path);
            }
            return Ok(());
        }
        let Some(stat) = self.find(path)? else {
            if ground == Ground::Host(Access::Write)
                && self.absent.last().is_none_or(|last| !path.starts_with(last))
            {
                self.absent.push(path.clone());
            }
            return Ok(());
        };
        let directory = is_directory(&stat);
        if ground == Ground::Host(Access::Write) {
            self.mount(path, directory, Action::Protect, None, Ground::Host(access));
        } else if self.host.id_mapped.contains(path) {
            self.mount(
                path,
                directory,
                Action::BindIdMapped,
                Some(rights_of(Role::Work, access)),
                Ground::System,
            );
        } else if FileType::from_raw_mode(stat.st_mode) == FileType::Symlink {
            if role.is_some() {
                return Err(error!("cannot grant {path}: it has just been replaced by a link"));
            }
        } else {
            let becomes = if role == Some(Role::System) { Ground::System } else { Ground::Host(access) };
            self.mount(
                path,
                directory,
                Action::Bind { from: path.clone(), access, directory },
                Some(rights_of(Role::Work, access)),
                becomes,
            );
        }
        Ok(())
    }
}
