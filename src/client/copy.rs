//! Copying files into and out of a running sandbox.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::{Cannot, Error, Kind, Result, error};
use crate::paths::RealPath;
use crate::policy::places::Places;
use crate::protocol::blob;
use crate::protocol::channel::Channel;
use crate::text::show;
use crate::transfer::{self, Answer, Cursor, Operation};

/// One side of a copy, standing at `path`.
pub struct Side {
    holder: Holder,
    /// For messages.
    path: PathBuf,
}

enum Holder {
    /// With where the path leads.
    Ours(Cursor, RealPath),
    Monitor(Channel),
}

impl Side {
    pub fn ours(places: &Places, path: &Path) -> Result<Self> {
        let real = super::own_path::resolve(places, path)?;
        let umask = crate::sys::process::reset_umask_and_descriptor_limit().bits();
        Ok(Self { holder: Holder::Ours(Cursor::new(Path::new("."), umask), real), path: path.to_owned() })
    }

    pub fn inside(monitor: Channel, path: &Path) -> Self {
        Self { holder: Holder::Monitor(monitor), path: path.to_owned() }
    }

    fn ask(&mut self, operation: Operation) -> Result<(Answer, Option<OwnedFd>)> {
        match &mut self.holder {
            Holder::Ours(cursor, real) if matches!(operation, Operation::Locate(_)) => {
                let name = cursor.go_to(real).map_err(transfer::failure)?;
                Ok((Answer::Located(name), None))
            }
            Holder::Ours(cursor, _) => cursor.carry_out(operation),
            Holder::Monitor(monitor) => {
                let answered = monitor
                    .send_waiting(&operation, &[])
                    .ok()
                    .and_then(|()| monitor.wait::<Result<Answer>>(None));
                let (answer, mut fds) =
                    answered.ok_or_else(|| error!("the sandbox has ended").of_kind(Kind::NotRunning))?;
                Ok((answer?, fds.pop()))
            }
        }
    }

    /// `name` is what the operation is about, if that is not where the cursor stands.
    fn call(
        &mut self,
        verb: &str,
        name: Option<&OsStr>,
        operation: Operation,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        self.ask(operation)
            .map_err(|why| self.failure(verb, name, &why).of_kind(why.kind).with_errno(why.errno))
    }

    fn failure(&self, verb: &str, name: Option<&OsStr>, why: &dyn std::fmt::Display) -> Error {
        let path = name.map_or_else(|| self.path.clone(), |name| self.path.join(name));
        let place = if let Holder::Monitor(_) = self.holder { " in the sandbox" } else { "" };
        error!("cannot {verb} {}{place}: {why}", show(&path.components().collect::<PathBuf>()))
    }

    fn file(&mut self, verb: &str, name: Option<&OsStr>, operation: Operation) -> Result<File> {
        let (_, fd) = self.call(verb, name, operation)?;
        fd.map(File::from).ok_or_else(|| self.failure(verb, name, &"the answer is malformed"))
    }

    /// Returns the name, if the path is not that of a directory.
    fn locate(&mut self, verb: &str) -> Result<Option<OsString>> {
        let Answer::Located(Some(name)) =
            self.call(verb, None, Operation::Locate(self.path.clone().into()))?.0
        else {
            return Ok(None);
        };
        self.path.pop();
        Ok(Some(name))
    }

    /// As [`Self::locate`], for what is to be written.
    fn locate_target(&mut self) -> Result<Option<OsString>> {
        // A file is replaced and not written to, which is not what a name like /dev/stdout asks for.
        if matches!(self.holder, Holder::Ours(..)) && self.path.is_symlink() && !self.path.is_dir() {
            return Err(self
                .failure("write", None, &"it is a link")
                .remedy("name the file that it leads to, or use - for a stream"));
        }
        self.locate("write")
    }

    /// As [`Self::locate_target`], and makes the directories on the way that are missing.
    fn make_way(&mut self) -> Result<Option<OsString>> {
        let (whole, mut missing) = (self.path.clone(), Vec::new());
        let nearest = loop {
            match (self.locate_target(), self.path.file_name()) {
                (Err(error), Some(name)) if error.errno == Some(libc::ENOENT) => {
                    missing.push(name.to_owned());
                    self.path.pop();
                }
                (located, _) => break located?,
            }
        };
        missing.extend(nearest);
        for directory in missing.iter().skip(1).rev() {
            self.enter("make", directory, Some(0o777))?;
        }
        // A directory that was made gets its mode when it is left.
        missing.iter().skip(1).try_for_each(|_| self.leave())?;
        self.path = whole;
        self.locate_target()
    }

    fn is_a_directory(&self, verb: &str) -> Error {
        self.failure(verb, None, &"it is a directory").with_errno(Some(libc::EISDIR))
    }

    fn inspect(&mut self, verb: &str, name: &OsStr) -> Result<Answer> {
        Ok(self.call(verb, Some(name), Operation::Inspect(name.to_owned()))?.0)
    }

    fn enter(&mut self, verb: &str, name: &OsStr, mode: Option<u32>) -> Result<()> {
        self.call(verb, Some(name), Operation::Enter(name.to_owned(), mode))?;
        self.path.push(name);
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let left = self.call("finish", None, Operation::Leave);
        self.path.pop();
        left.map(drop)
    }

    fn write(&mut self, name: &OsStr, mode: u32, mut content: impl Read) -> Result<()> {
        let mut file = self.file("write", Some(name), Operation::Create(mode))?;
        io::copy(&mut content, &mut file)
            .map_err(transfer::failure)
            .map_err(|why| self.failure("copy to", Some(name), &why).with_errno(why.errno))?;
        self.call("write", Some(name), Operation::Commit(name.to_owned())).map(drop)
    }

    /// As much as it has now: a command may go on adding to it for ever.
    fn read(&mut self, name: &OsStr) -> Result<io::Take<File>> {
        let file = self.file("read", Some(name), Operation::Open(name.to_owned()))?;
        let length = file.metadata().cannot(format_args!("read {}", show(name)))?.len();
        Ok(file.take(length))
    }
}

pub fn from_stream(mut target: Side, makes_parents: bool, if_writable: bool) -> Result<()> {
    let name = if makes_parents { target.make_way() } else { target.locate_target() };
    let name = name?.ok_or_else(|| target.is_a_directory("write"))?;
    let mode = if let Answer::File { mode } = target.inspect("write", &name)? { mode } else { 0o666 };
    if if_writable && mode & 0o200 == 0 {
        return Err(target.failure("write", Some(&name), &"it is read-only").with_errno(Some(libc::EACCES)));
    }
    target.write(
        &name,
        mode,
        File::from(io::stdin().as_fd().try_clone_to_owned().cannot("read standard input")?),
    )
}

/// Makes an empty file at `path` below the directory `target`, with the directories on the way.
pub fn create(mut target: Side, path: &Path) -> Result<File> {
    let (None, Some(parent), Some(name)) = (target.locate_target()?, path.parent(), path.file_name()) else {
        return Err(target.failure("write in", None, &"it is not a directory"));
    };
    parent.iter().try_for_each(|directory| target.enter("write in", directory, Some(0o700)))?;
    let file = target.file("write", Some(name), Operation::Create(0o600))?;
    target.call("write", Some(name), Operation::Commit(name.to_owned())).map(|_| file)
}

pub fn to_stream(mut source: Side) -> Result<()> {
    let name = source.locate("read")?.ok_or_else(|| source.is_a_directory("read"))?;
    let mut output =
        File::from(io::stdout().as_fd().try_clone_to_owned().cannot("write to standard output")?);
    io::copy(&mut source.read(&name)?, &mut output).map(drop).cannot("write to standard output")
}

/// Copies as `cp -r` does. It goes on past what cannot be copied, and returns whether all could be.
pub fn tree(mut source: Side, mut target: Side) -> Result<bool> {
    let is_contents = source.path.as_os_str().as_bytes().ends_with(b"/.");
    let own_name = source.path.file_name().filter(|_| !is_contents).map(OsStr::to_owned);
    let wants_directory = target.path.as_os_str().as_bytes().ends_with(b"/");
    let (from, to) = (source.locate("read")?, target.locate_target()?);
    if let Some(to) = to.as_deref().filter(|_| wants_directory && from.is_some()) {
        return Err(target.failure("write in", Some(to), &"it is not a directory"));
    }
    let (from, to) = (from.unwrap_or_else(|| ".".into()), to.or(own_name).unwrap_or_else(|| ".".into()));
    let mut copy = Copy { source, target, top: None, is_whole: true };
    copy.entry(&from, &to).map(|()| copy.is_whole)
}

struct Copy {
    source: Side,
    target: Side,
    /// The first directory of the target, which may lie within the source.
    top: Option<(u64, u64)>,
    is_whole: bool,
}

impl Copy {
    fn entry(&mut self, from: &OsStr, to: &OsStr) -> Result<()> {
        match self.source.inspect("read", from)? {
            Answer::File { mode } => self.target.write(to, mode, self.source.read(from)?),
            Answer::Link(target) => {
                self.target.call("write", Some(to), Operation::Link(to.to_owned(), target)).map(drop)
            }
            Answer::Directory { identity, .. } if self.top == Some(identity) => {
                Err(self.source.failure("copy", Some(from), &"it is the target"))
            }
            Answer::Directory { mode, .. } => {
                self.source.enter("read", from, None)?;
                let copied = self.directory(to, mode);
                self.source.leave().and(copied)
            }
            Answer::Absent => Err(self.source.failure("read", Some(from), &"No such file or directory")),
            _ => Err(self.source.failure("copy", Some(from), &"it is a device, a pipe or a socket")),
        }
    }

    fn directory(&mut self, to: &OsStr, mode: u32) -> Result<()> {
        let names = self.source.file("list", None, Operation::List)?;
        let names: Vec<OsString> = blob::unpack(&names.into()).cannot("read a list of files")?;
        self.target.enter("write in", to, Some(mode))?;
        if let (None, Answer::Directory { identity, .. }) =
            (self.top, self.target.inspect("write in", ".".as_ref())?)
        {
            self.top = Some(identity);
        }
        for name in names {
            match self.entry(&name, &name) {
                Err(error) if error.kind != Kind::NotRunning => {
                    tracing::error!("{error}");
                    self.is_whole = false;
                }
                other => other?,
            }
        }
        self.target.leave()
    }
}
