//! Carrying out a plan's steps.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{FileType, fstat};
use rustix::mount::{MoveMountFlags, move_mount};

use super::calls::*;
use super::files::create;
use super::view::View;
use crate::error::{Cannot, Kind, Result};
use crate::paths::RealPath;
use crate::protocol::plan::{Access, Action, Step};
use crate::sys::descriptor::path_of;

/// Takes steps below `root`, with trees from below `outside`.
pub struct Builder<'a> {
    view: &'a View,
    root: &'a OwnedFd,
    pub outside: &'a OwnedFd,
    /// For `Action::BindIdMapped`.
    pub trees: Vec<(RealPath, OwnedFd)>,
    /// For `Action::Tmpfs`.
    pub tmpfs_bytes: Option<u64>,
}

impl<'a> Builder<'a> {
    pub fn new(view: &'a View, root: &'a OwnedFd, outside: &'a OwnedFd) -> Self {
        Self { view, root, outside, trees: Vec::new(), tmpfs_bytes: None }
    }

    /// Returns the mount that the step made, if a rule can go on it.
    pub fn take(&mut self, step: &Step) -> Result<Option<OwnedFd>> {
        let kind = match step.action {
            Action::Proc(_) => Kind::ProcMount,
            Action::Overlay { .. } => Kind::OverlayMount,
            _ => Kind::Mount,
        };
        self.try_take(step).cannot_at(kind, format_args!("set up {} in the sandbox", step.path))
    }

    fn try_take(&mut self, step: &Step) -> io::Result<Option<OwnedFd>> {
        let (path, outside) = (&step.path, self.outside);
        let parent = || open(self.root, &path.join(".."));
        let tree = match &step.action {
            Action::Directory { .. } | Action::Placeholder | Action::Link(_) | Action::File(_) => {
                return create(&self.view.writable(parent()?)?, step).map(|()| None);
            }
            Action::Allow => return Ok(None),
            Action::Overlay { upper, work } => {
                return super::overlay::mount(outside, path, upper, work).map(|()| None);
            }
            Action::Pin | Action::Protect | Action::Hide | Action::Redirect(_) => {
                return self.view.guard(&step.action, &open(self.root, path)?).map(|()| None);
            }
            Action::Substitute(bytes) => self.view.mount_of_new(Action::File(bytes.clone()))?,
            Action::Socket => restricted_clone(&open_as(outside, path, FileType::is_socket)?, READ_ONLY)?,
            Action::Private { from } => restricted_clone(&open_as(outside, from, FileType::is_dir)?, PLAIN)?,
            Action::Bind { from, access, directory } => {
                let source =
                    open_as(outside, from, if *directory { FileType::is_dir } else { FileType::is_file })?;
                // The host has replaced a file that our parent has mounted, and the kernel mounts no
                // file that has lost its name. The parent still sees the old text, so we do too.
                if !directory && *access == Access::Read && fstat(&source)?.st_nlink == 0 {
                    self.view.mount_of_new(Action::File(std::fs::read(path_of(&source))?))?
                } else {
                    restricted_clone(&source, flags_for(*access))?
                }
            }
            Action::BindIdMapped => {
                self.trees.extract_if(.., |(at, _)| at == path).next().ok_or(io::ErrorKind::NotFound)?.1
            }
            // Read-only keeps the node's mode and owner. It does not stop writes to the device.
            Action::Device => {
                let source = open_as(outside, path, |kind| kind.is_char_device() || kind.is_block_device())?;
                restricted_clone(&source, DEVICES | READ_ONLY.difference(PLAIN))?
            }
            Action::HideAllBut => self.view.mount_of_new(Action::Directory { mode: 0o111 })?,
            Action::Tmpfs => new_tmpfs("1777", self.tmpfs_bytes)?,
            Action::Proc(access) => new_proc(*access)?,
            Action::Devpts => new_file_system("devpts", &[("mode", "620"), ("ptmxmode", "666")], DEVICES)?,
        };
        // By its last name alone, which is not followed if it is a link.
        let name = path.file_name().unwrap_or_default();
        move_mount(&tree, "", parent()?, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(Some(tree))
    }
}

fn open_as(root: &OwnedFd, path: &RealPath, is_expected: fn(FileType) -> bool) -> io::Result<OwnedFd> {
    let found = open(root, path)?;
    let replaced = || io::Error::other("it was replaced by another kind of file");
    is_expected(file_type(&found)?).then_some(found).ok_or_else(replaced)
}
