//! A view's root, and init's own directory in it.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::mount::UnmountFlags;

use super::builder::Builder;
use super::calls::*;
use super::files::create;
use super::fixtures::{self, EMPTY_DIRECTORY, EMPTY_FILE};
use crate::confine::landlock::Ruleset;
use crate::error::{Cannot, Kind, Result};
use crate::paths::RealPath;
use crate::paths::inside::{INSIDE_SOCKET, INSIDE_STATE};
use crate::protocol::channel::listen;
use crate::protocol::plan::{Access, Action, Rights, Step};

pub struct View {
    pub root: OwnedFd,
    /// Init's own directory, which a step of the plan covers.
    own: OwnedFd,
    /// How many substitutes and covers are in that directory.
    made: Cell<usize>,
}

impl View {
    /// Makes a root with the fixtures in it. Also returns the socket on which those inside call.
    pub fn new(outside: &OwnedFd, is_root: bool, ruleset: &mut Ruleset) -> Result<(Self, OwnedFd)> {
        // Mounted over `/`, it is in our namespace and yet in the way of no path below `outside`.
        let mount = || -> io::Result<Self> {
            let root = new_tmpfs("755", None)?;
            attach(&root, outside)?;
            rustix::process::fchdir(&root)?;
            Ok(Self { own: root.try_clone()?, root, made: Cell::new(0) })
        };
        let mut view = mount().cannot_at(Kind::FirstUse, "mount the sandbox's root")?;
        ruleset.allow_root(view.root.as_fd())?;
        let mut builder = Builder::new(&view, &view.root, outside);
        for step in fixtures::steps(is_root) {
            let made = builder.take(&step)?;
            step.rule
                .iter()
                .try_for_each(|rights| view.allow(ruleset, &step.path, made.as_ref(), *rights))?;
        }
        drop(builder);
        view.own = open(&view.root, &RealPath::new(INSIDE_STATE)).cannot("open init's directory")?;
        // A socket is bound by name alone, and we stand in the view's root.
        let socket = RealPath::new(INSIDE_SOCKET);
        let listener = listen(socket.relative()).cannot("listen inside")?;
        view.allow(ruleset, &socket, None, Rights::Connect).map(|()| (view, listener))
    }

    fn allow(
        &self,
        ruleset: &mut Ruleset,
        path: &RealPath,
        made: Option<&OwnedFd>,
        rights: Rights,
    ) -> Result<()> {
        match made {
            Some(made) => ruleset.allow(made.as_fd(), rights),
            None => {
                ruleset.allow(open(&self.root, path).cannot(format_args!("open {path}"))?.as_fd(), rights)
            }
        }
    }

    /// Makes the view our root, and lets go of all that is outside it.
    pub fn enter(&self) -> io::Result<()> {
        crate::sys::mount::set_read_only(self.root.as_fd(), true)?;
        rustix::process::pivot_root(".", ".")?;
        Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
    }

    /// Opens something in init's own directory.
    pub(super) fn own(&self, name: &str) -> io::Result<OwnedFd> {
        open(&self.own, &RealPath::new(name))
    }

    /// Carries out a step that needs nothing from outside the view.
    pub fn guard(&self, action: &Action, target: &OwnedFd) -> io::Result<()> {
        let tree = match action {
            // A sub-agent's grants come with its parent's guards, and need no second set on top.
            Action::Pin if mount_at(target).is_some() => return Ok(()),
            Action::Protect if mount_at(target).is_some() => return restrict(target, Access::Read),
            // A sub-agent's plan may have left out the link of a guard that it inherits. Then the file is read-only.
            Action::Redirect(link) => {
                restricted_clone(open(&self.root, link).as_ref().unwrap_or(target), READ_ONLY)?
            }
            Action::Pin => clone_tree(target)?,
            Action::Protect => restricted_clone(target, READ_ONLY)?,
            _ if file_type(target)?.is_dir() => restricted_clone(&self.own(EMPTY_DIRECTORY)?, READ_ONLY)?,
            _ => restricted_clone(&self.own(EMPTY_FILE)?, READ_ONLY)?,
        };
        attach(&tree, target)
    }

    /// A read-only mount of the file or directory that `action` makes.
    pub(super) fn mount_of_new(&self, action: Action) -> io::Result<OwnedFd> {
        let name = format!("made-{}", self.made.replace(self.made.get() + 1));
        let step = Step { path: RealPath::new(&name), action, rule: None };
        create(&self.writable(self.own.try_clone()?)?, &step)?;
        restricted_clone(&self.own(&name)?, READ_ONLY)
    }

    /// A way to write in one of our own read-only directories, that the command does not share. Any other
    /// is refused: the kernel would also let us write in a live grant that a parent has made read-only.
    pub(super) fn writable(&self, directory: OwnedFd) -> io::Result<OwnedFd> {
        if !is_read_only(&directory)? {
            return Ok(directory);
        }
        let (found, shared) = (identity(&directory)?, identity(&self.own(EMPTY_DIRECTORY)?)?);
        // The empty directory covers every hidden one, so what we made in it would be in them all.
        if found.0 != shared.0 || found == shared {
            return Err(rustix::io::Errno::ROFS.into());
        }
        let copy = clone_mount(&directory)?;
        crate::sys::mount::set_read_only(copy.as_fd(), false).map(|()| copy)
    }
}
