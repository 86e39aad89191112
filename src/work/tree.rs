//! A directory whose insides are reached without following a link or leaving it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::store::names_in;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: i64,
}

/// What is at a path.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// With the type.
    pub mode: u32,
    pub size: u64,
    pub inode: u64,
    pub links: u64,
    pub owner: (u32, u32),
    pub modified: Time,
    pub changed: Time,
}

impl Node {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_dir(&self) -> bool {
        self.kind().is_dir()
    }

    /// The bits that are carried over. A sandbox does not get to make set-id programs.
    pub fn permissions(&self) -> u32 {
        self.mode & if self.is_dir() { 0o7777 } else { 0o1777 }
    }

    pub fn changed_since(&self, start: Time) -> bool {
        match self.changed {
            // The file system may round down, by up to two seconds. A doubt counts as a change.
            Time { seconds, nanoseconds: 0 } => seconds.saturating_add(2) > start.seconds,
            exact => exact > start,
        }
    }
}

pub struct Tree {
    pub root: OwnedFd,
    resolve: ResolveFlags,
}

impl Tree {
    /// `path` has no link in it.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = open_without_links(CWD, path, flags, ResolveFlags::NO_SYMLINKS)?;
        Ok(Self { root, resolve: ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH })
    }

    /// Stops at mounts, as an overlay does.
    pub fn without_mounts(self) -> Self {
        Self { resolve: self.resolve | ResolveFlags::NO_XDEV, ..self }
    }

    pub fn below(&self, path: &Path) -> io::Result<Self> {
        Ok(Self { root: self.directory(path)?, resolve: self.resolve })
    }

    fn reach(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        open_without_links(self.root.as_fd(), path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, self.resolve)
    }

    pub fn directory(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(self.reach(path, OFlags::RDONLY | OFlags::DIRECTORY)?)
    }

    /// The directory that `path` is in, and its name there.
    pub fn locate<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.reach(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }

    pub fn names(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let mut names = names_in(&self.directory(path)?)?;
        names.sort();
        Ok(names)
    }

    /// None also if a file or a link is in the way.
    pub fn node(&self, path: &Path) -> io::Result<Option<Node>> {
        let found = match self.reach(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            Err(Errno::XDEV) => return Err(io::Error::other("another file system is mounted there")),
            other => File::from(other?).metadata()?,
        };
        Ok(Some(Node {
            mode: found.mode(),
            size: found.size(),
            inode: found.ino(),
            links: found.nlink(),
            owner: (found.uid(), found.gid()),
            modified: Time { seconds: found.mtime(), nanoseconds: found.mtime_nsec() },
            changed: Time { seconds: found.ctime(), nanoseconds: found.ctime_nsec() },
        }))
    }

    pub fn file(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.reach(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    /// A file's bytes, or a link's target.
    pub fn content(&self, path: &Path, node: &Node) -> io::Result<Box<dyn Read>> {
        Ok(match node.kind() {
            FileType::RegularFile => Box::new(self.file(path)?.take(node.size)),
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(self.reach(path, OFlags::PATH)?, "", Vec::new())?;
                Box::new(io::Cursor::new(target.into_bytes()))
            }
            _ => Box::new(io::empty()),
        })
    }

    /// One of the overlay's notes on a file or directory of its upper layer.
    pub fn overlay_note(&self, path: &Path, name: &str) -> io::Result<Option<Vec<u8>>> {
        let file = self.reach(path, OFlags::RDONLY | OFlags::NONBLOCK)?;
        let mut value = [0; 256];
        match rustix::fs::fgetxattr(file, format!("user.overlay.{name}"), &mut value) {
            Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
            length => Ok(Some(value[..length?].to_vec())),
        }
    }
}

fn open_without_links(
    start: BorrowedFd<'_>,
    path: &Path,
    flags: OFlags,
    resolve: ResolveFlags,
) -> Result<OwnedFd, Errno> {
    match openat2(start, path, flags, Mode::empty(), resolve) {
        // A root caller's sandbox does not have that call. It has no overlays either.
        Err(Errno::NOSYS) if !resolve.contains(ResolveFlags::NO_XDEV) => {}
        other => return other,
    }
    if path.as_os_str().len() >= libc::PATH_MAX as usize {
        return Err(Errno::NAMETOOLONG);
    }
    let (mut reached, mut names) = (None::<OwnedFd>, path.iter().peekable());
    while let Some(name) = names.next() {
        if name == ".." {
            return Err(Errno::XDEV);
        }
        let flags = names.peek().map_or(flags, |_| OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
        let parent = reached.as_ref().map_or(start, AsFd::as_fd);
        reached = Some(openat(parent, name, flags | OFlags::NOFOLLOW, Mode::empty())?);
    }
    reached.ok_or(Errno::NOENT)
}

pub fn same_bytes(one: impl Read, other: impl Read) -> io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(one), BufReader::new(other));
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left.is_empty() && right.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}

/// Compares two files of one size, and skips where both have a hole.
pub fn same_data(mut one: &File, mut other: &File, size: u64) -> io::Result<bool> {
    use std::io::Seek;
    const PIECE: u64 = 1 << 20;
    let next_data = |file: &File, from| match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(from)) {
        Err(rustix::io::Errno::NXIO) => Ok(size),
        found => found,
    };
    let mut done = 0;
    while done < size {
        let start = next_data(one, done)?.min(next_data(other, done)?);
        one.seek(io::SeekFrom::Start(start))?;
        other.seek(io::SeekFrom::Start(start))?;
        if !same_bytes(one.take(PIECE), other.take(PIECE))? {
            return Ok(false);
        }
        done = start.saturating_add(PIECE);
    }
    Ok(true)
}
