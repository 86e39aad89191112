//! A place in a tree of files. Below the path that it is sent to, it follows no link and takes no name
//! that could lead elsewhere, so nothing that the other side supplies can make it leave that tree.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use tempfile::TempPath;

use super::{Answer, Operation};
use crate::error::{Result, reason};
use crate::file::open_directory_unfollowed;
use crate::protocol::blob;
use crate::sys::descriptor::path_of;

const MAX_DEPTH: usize = 256;
const TEMPORARY: &str = ".sandbox-run-cp-";

pub struct Cursor {
    /// Where a relative path starts.
    base: PathBuf,
    umask: u32,
    /// It is dropped first, because its name may lead through one of the directories.
    unfinished: Option<(OwnedFd, Option<TempPath>)>,
    /// The way to where it stands. One that we have made gets its mode when we leave it.
    directories: Vec<(OwnedFd, Option<Mode>)>,
}

impl Cursor {
    pub fn new(base: &Path, umask: u32) -> Self {
        Self { base: base.to_owned(), umask, unfinished: None, directories: Vec::new() }
    }

    /// An error has only the reason: the caller knows the path.
    pub fn carry_out(&mut self, operation: Operation) -> Result<(Answer, Option<OwnedFd>)> {
        let unfinished = self.unfinished.take();
        let with = |fd| (Answer::Done, Some(fd));
        let done = |()| (Answer::Done, None);
        match operation {
            Operation::Locate(path) => {
                self.locate(&self.base.join(path)).map(|name| (Answer::Located(name), None))
            }
            Operation::Inspect(name) => self.inspect(&name).map(|found| (found, None)),
            Operation::Enter(name, mode) => self.enter(&name, mode).map(done),
            Operation::Leave => self.leave().map(done),
            Operation::List => self.list().map(with),
            Operation::Open(name) => self.open(&name).map(with),
            Operation::Create(mode) => self.create(mode).map(with),
            Operation::Commit(name) => self.commit(unfinished, &name).map(done),
            Operation::Link(name, target) => {
                self.put(&name, |at| std::os::unix::fs::symlink(&target, at)).map(done)
            }
        }
        .map_err(super::failure)
    }

    fn here(&self) -> io::Result<&OwnedFd> {
        Ok(&self.directories.last().ok_or(Errno::BADF)?.0)
    }

    /// No set-id bit is ever copied.
    fn mode(&self, mode: u32) -> Mode {
        Mode::from_raw_mode(mode & 0o777 & !self.umask)
    }

    fn locate(&mut self, path: &Path) -> io::Result<Option<OsString>> {
        let real = match (path.canonicalize(), path.parent().zip(path.file_name())) {
            (Ok(real), _) => real,
            (Err(cause), _) if path.is_symlink() => {
                let kind = cause.kind();
                return Err(io::Error::new(
                    kind,
                    format!("it is a link that leads nowhere ({})", reason(cause)),
                ));
            }
            (Err(cause), Some((parent, name))) if cause.kind() == io::ErrorKind::NotFound => {
                parent.canonicalize()?.join(name)
            }
            (Err(cause), _) => return Err(cause),
        };
        self.go_to(&real)
    }

    /// As [`Operation::Locate`], for an absolute path in which no link is followed.
    pub fn go_to(&mut self, real: &Path) -> io::Result<Option<OsString>> {
        let (directory, name) = match (real.parent(), real.file_name()) {
            (Some(parent), Some(name)) if !real.is_dir() => (parent, Some(name.to_owned())),
            _ => (real, None),
        };
        self.directories = vec![(outside_proc(open_directory_unfollowed(directory)?)?, None)];
        Ok(name)
    }

    fn inspect(&self, name: &OsStr) -> io::Result<Answer> {
        let stat = match fs::statat(self.here()?, plain(name)?, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(Answer::Absent),
            stat => stat?,
        };
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => Answer::File { mode: stat.st_mode },
            FileType::Directory => {
                Answer::Directory { mode: stat.st_mode, identity: (stat.st_dev, stat.st_ino) }
            }
            FileType::Symlink => {
                Answer::Link(OsString::from_vec(fs::readlinkat(self.here()?, name, Vec::new())?.into()))
            }
            _ => Answer::Special,
        })
    }

    fn enter(&mut self, name: &OsStr, mode: Option<u32>) -> io::Result<()> {
        if self.directories.len() > MAX_DEPTH {
            return Err(io::Error::other(format!("it is more than {MAX_DEPTH} directories deep")));
        }
        let is_missing = matches!(self.inspect(name)?, Answer::Absent);
        let made = mode.filter(|_| is_missing).map(|mode| self.mode(mode));
        match made.map(|_| Ok::<_, io::Error>(fs::mkdirat(self.here()?, name, Mode::RWXU))).transpose()? {
            // Another copy has made it meanwhile.
            None | Some(Err(Errno::EXIST)) => {}
            Some(outcome) => outcome?,
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.directories.push((outside_proc(fs::openat(self.here()?, name, flags, Mode::empty())?)?, made));
        Ok(())
    }

    fn leave(&mut self) -> io::Result<()> {
        let (directory, mode) = self.directories.pop().ok_or(Errno::BADF)?;
        Ok(mode.map_or(Ok(()), |mode| fs::chmod(path_of(&directory), mode))?)
    }

    fn list(&self) -> io::Result<OwnedFd> {
        let names = std::fs::read_dir(path_of(self.here()?))?.map(|entry| Ok(entry?.file_name()));
        blob::pack(&names.collect::<io::Result<std::collections::BTreeSet<_>>>()?)
    }

    fn open(&self, name: &OsStr) -> io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = fs::openat(self.here()?, plain(name)?, flags, Mode::empty())?;
        let is_file = FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file();
        is_file.then_some(file).ok_or_else(|| io::Error::other("it is not a regular file"))
    }

    /// Without a name, it leaves nothing even if we are killed. Overlays before Linux 6.10 and NFS have
    /// no such files.
    fn create(&mut self, mode: u32) -> io::Result<OwnedFd> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let (file, name) = match fs::openat(self.here()?, ".", flags, Mode::RUSR | Mode::WUSR) {
            Err(Errno::OPNOTSUPP) => {
                let (file, name) = tempfile::Builder::new()
                    .prefix(TEMPORARY)
                    .tempfile_in(path_of(self.here()?))?
                    .into_parts();
                (file.into(), Some(name))
            }
            opened => (opened?, None),
        };
        fs::fchmod(&file, self.mode(mode))?;
        self.unfinished.insert((file, name)).0.try_clone()
    }

    fn commit(&self, unfinished: Option<(OwnedFd, Option<TempPath>)>, name: &OsStr) -> io::Result<()> {
        match unfinished.ok_or(Errno::BADF)? {
            (_, Some(temporary)) => self.rename(temporary, name),
            (file, None) => {
                self.put(name, |at| Ok(fs::linkat(CWD, path_of(&file), CWD, at, AtFlags::SYMLINK_FOLLOW)?))
            }
        }
    }

    /// Has `make` create something under a temporary name, which then takes the place of `name`.
    fn put(&self, name: &OsStr, make: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
        let made = tempfile::Builder::new().prefix(TEMPORARY).make_in(path_of(self.here()?), make)?;
        self.rename(made.into_temp_path(), name)
    }

    fn rename(&self, temporary: TempPath, name: &OsStr) -> io::Result<()> {
        if let Answer::Special = self.inspect(name)? {
            return Err(io::Error::other("a device, a pipe or a socket is in the way"));
        }
        Ok(temporary.persist(Path::new(&path_of(self.here()?)).join(name))?)
    }
}

fn plain(name: &OsStr) -> io::Result<&OsStr> {
    let is_plain = !name.is_empty() && name != ".." && !name.as_bytes().contains(&b'/');
    is_plain.then_some(name).ok_or_else(|| io::Error::other("that is not the name of a file"))
}

fn outside_proc(directory: OwnedFd) -> io::Result<OwnedFd> {
    // There a monitor could open its own memory, which the command cannot.
    if fs::fstatfs(&directory)?.f_type == fs::PROC_SUPER_MAGIC {
        return Err(io::Error::other("nothing in /proc can be copied"));
    }
    Ok(directory)
}
