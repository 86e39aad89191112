//! What a sandbox that `start` made has written, and how it has ended.
//!
//! `consoles/NAME` holds `output`, the runner's own `warnings`, `exit` and the supervisor's `socket`. The
//! supervisor has a lock on `exit`, and fills it last of all. The directory outlasts the run by a day, or
//! until its name is reused.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::{Store, make_private, open_directory, run_names_in};
use crate::error::{Cannot, Result};
use crate::protocol::call::is_run_name;
use crate::protocol::channel::{self, Channel};
use crate::sys::descriptor::path_of;

/// How much of the end of the output is kept.
pub const KEPT_BYTES: u64 = 4 << 20;
/// How much of the end of the warnings is kept, at least.
const KEPT_WARNINGS: u64 = 256 << 10;
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// More consoles than `FEW` are looked through only this often.
const EXPIRY_PAUSE: Duration = Duration::from_secs(600);
const FEW: usize = 16;
const PUNCH_HOLE: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);
pub(super) const CONSOLES: &str = "consoles";

/// The supervisor's side.
pub struct Writer {
    pub output: File,
    pub warnings: File,
    exit: File,
    /// Up to here the output has been given back to the disk.
    freed: u64,
}

pub struct Reader {
    directory: OwnedFd,
    pub output: File,
    exit: File,
}

impl Store {
    /// For the run that holds `name`. Also returns the socket.
    pub fn make_console(&self, name: &str) -> Result<(Writer, OwnedFd)> {
        let path = self.path.join(CONSOLES).join(name);
        let make = || -> io::Result<_> {
            make_private(&path)?;
            self.expire_consoles()?;
            let directory = open_directory(CWD, &*path)?;
            let create = |name, flags| {
                let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                rustix::fs::openat(&directory, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
            };
            let exit = create("exit", OFlags::empty())?;
            exit.lock()?;
            let listener = channel::listen(format!("{}/socket", path_of(&directory)).as_ref())?;
            let warnings = create("warnings", OFlags::APPEND)?;
            // Last, because a reader takes the console to be there once this is.
            Ok((Writer { output: create("output", OFlags::APPEND)?, warnings, exit, freed: 0 }, listener))
        };
        make().cannot(format_args!("create {path}"))
    }

    /// So that the name shows nothing of an earlier run's.
    pub(super) fn forget_console(&self, name: &str) {
        let _ =
            open_directory(CWD, &*self.path.join(CONSOLES)).map(|consoles| remove(&consoles, name.as_ref()));
    }

    fn expire_consoles(&self) -> io::Result<()> {
        // A program may start thousands of sandboxes a day, and each would look at all the others.
        let stamp = self.path.join(CONSOLES).join(".expired");
        let looked = stamp.symlink_metadata().and_then(|stamp| stamp.modified());
        if looked.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < EXPIRY_PAUSE)) {
            return Ok(());
        }
        let consoles = open_directory(CWD, &*self.path.join(CONSOLES))?;
        let is_over = |name: &String| -> io::Result<bool> {
            let exit = open_regular(open_directory(&consoles, name)?, "exit")?;
            Ok(exit.metadata()?.modified()?.elapsed().is_ok_and(|age| age > KEPT_FOR)
                && exit.try_lock_shared().is_ok())
        };
        let names = run_names_in(&consoles)?;
        names
            .iter()
            .filter(|name| is_over(name).unwrap_or(false))
            .for_each(|name| remove(&consoles, name.as_ref()));
        if names.len() > FEW {
            let _ = std::fs::remove_file(&stamp);
            let _ = File::create_new(&stamp);
        }
        Ok(())
    }

    /// A sub-agent's console is in a directory that its parent can write, so no link is followed.
    pub fn read_console(&self, route: &[String]) -> Result<Option<Reader>> {
        let Some((name, above)) = route.split_last().filter(|_| route.iter().all(|name| is_run_name(name)))
        else {
            return Ok(None);
        };
        let open = || -> io::Result<Reader> {
            let mut way = above.iter().flat_map(|parent| ["runs", parent, "sub"]).chain([CONSOLES, name]);
            let directory = way.try_fold(open_directory(CWD, &*self.path)?, open_directory)?;
            Ok(Reader {
                output: open_regular(&directory, "output")?,
                exit: open_regular(&directory, "exit")?,
                directory,
            })
        };
        match open() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).cannot(format_args!("read the console of {}", route.join("/"))),
        }
    }
}

pub(super) fn remove(consoles: &OwnedFd, name: &std::ffi::OsStr) {
    if let Ok(directory) = open_directory(consoles, name) {
        for file in ["output", "warnings", "exit", "socket"] {
            let _ = rustix::fs::unlinkat(&directory, file, AtFlags::empty());
        }
        let _ = rustix::fs::unlinkat(consoles, name, AtFlags::REMOVEDIR);
    }
}

fn open_regular(directory: impl AsFd, name: &str) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(directory, name, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

/// A command can cause warnings without end, so the disk gets the old ones back.
pub fn add_warning(mut file: &File, message: &[u8]) -> io::Result<()> {
    file.write_all(message)?;
    match file.metadata()?.len().saturating_sub(KEPT_WARNINGS) {
        0 => Ok(()),
        old => Ok(rustix::fs::fallocate(file, PUNCH_HOLE, 0, old)?),
    }
}

impl Writer {
    /// The file only grows, so that each reader's offset stays true. What is no longer kept becomes a hole.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(bytes)?;
        // With a margin for a reader that has just looked at the length.
        let unwanted = self.output.metadata()?.len().saturating_sub(KEPT_BYTES + KEPT_BYTES / 4);
        if unwanted > self.freed + KEPT_BYTES / 4 {
            self.freed =
                match rustix::fs::fallocate(&self.output, PUNCH_HOLE, self.freed, unwanted - self.freed) {
                    // On a file system without holes, it starts afresh.
                    Err(Errno::OPNOTSUPP) => self.output.set_len(0).map(|()| 0)?,
                    punched => punched.map(|()| unwanted)?,
                };
        }
        Ok(())
    }

    pub fn finish(mut self, exit: &[u8]) -> io::Result<()> {
        self.exit.write_all(exit)
    }
}

impl Reader {
    /// None if the sandbox has ended.
    pub fn connect(&self) -> Option<Channel> {
        let socket = rustix::fs::openat(
            &self.directory,
            "socket",
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .ok()?;
        let channel =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).ok()?;
        net::connect(&channel, &net::SocketAddrUnix::new(path_of(&socket)).ok()?)
            .ok()
            .map(|()| Channel(channel))
    }

    /// Whether the runner has ended.
    pub fn has_ended(&self) -> bool {
        self.exit.try_lock_shared().is_ok()
    }

    pub fn wait_until(&self, deadline: Instant) -> Result<()> {
        // Most runners end within a millisecond of their sandbox.
        let mut pause = Duration::from_micros(100);
        while !self.has_ended() {
            if Instant::now() > deadline {
                return Err(crate::error::error!("the sandbox has ended, and its runner has not"));
            }
            std::thread::sleep(pause);
            pause = (pause + pause / 8).min(Duration::from_millis(10));
        }
        Ok(())
    }

    /// The runner's last warnings and errors. A sub-agent's parent can have written anything there.
    pub fn warnings(&self) -> Result<Vec<u8>> {
        let read = || -> io::Result<_> {
            let (mut file, mut bytes) = (open_regular(&self.directory, "warnings")?, Vec::new());
            file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(KEPT_WARNINGS)))?;
            file.take(KEPT_WARNINGS).read_to_end(&mut bytes).map(|_| bytes)
        };
        match read() {
            // The name has been used again, or the console has gone with the sub-agent's parent.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            bytes => bytes.cannot("read the runner's warnings"),
        }
    }

    /// Returns what the supervisor wrote last, once it has ended. Nothing, if it was killed.
    pub fn wait(&self) -> Result<Vec<u8>> {
        let mut exit = vec![0; 64 * 1024];
        let count = self
            .exit
            .lock_shared()
            .and_then(|()| std::os::unix::fs::FileExt::read_at(&self.exit, &mut exit, 0));
        exit.truncate(count.cannot("wait for the sandbox")?);
        Ok(exit)
    }
}
