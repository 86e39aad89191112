//! Following a path link by link, so that a policy names real places and knows how it got there.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::paths::RealPath;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// Each link, with its target.
pub type Links = Vec<(RealPath, OsString)>;

pub struct Trace {
    /// Where the path leads, or would lead if it existed.
    pub real: RealPath,
    /// What is there.
    pub found: io::Result<FileType>,
    /// The links that were followed.
    pub links: Links,
}

impl Trace {
    pub fn is_missing(&self) -> bool {
        self.found.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound)
    }

    /// Each link, and then the end: all that decides what the path means.
    pub fn into_route(self) -> impl Iterator<Item = RealPath> {
        self.links.into_iter().map(|(link, _)| link).chain([self.real])
    }
}

#[derive(Default)]
pub struct Tracer {
    /// The one tree that it sees, and the name by which that is opened. None: the whole file system.
    tree: Option<(RealPath, PathBuf)>,
    /// The paths that were found to be directories. Most paths of a policy share their beginnings, so
    /// this takes 8% off a launch with 100 grants, and 3% off one with none.
    directories: RefCell<HashSet<OsString>>,
    /// See [`Self::remembering_missing`].
    missing: RefCell<Option<HashSet<OsString>>>,
}

impl Tracer {
    /// Sees nothing but the directory `opened`, as if that were at `top`.
    pub fn of_tree(top: RealPath, opened: &impl std::os::fd::AsRawFd) -> Self {
        Self { tree: Some((top, crate::sys::descriptor::path_of(opened).into())), ..Self::default() }
    }

    pub fn is_whole(&self) -> bool {
        self.tree.is_none()
    }

    /// The name by which to open a path that has no links left in it.
    pub fn locate<'a>(&self, path: &'a RealPath) -> Cow<'a, Path> {
        let Some((top, opened)) = &self.tree else { return Cow::Borrowed(path) };
        match path.strip_prefix(top) {
            Ok(rest) => opened.join(".").join(rest).into(),
            // The tree's own directory stands for those above it.
            Err(_) if top.starts_with(path) => opened.join(".").into(),
            // The empty name is never found.
            Err(_) => PathBuf::new().into(),
        }
    }

    pub fn lstat(&self, path: &RealPath) -> io::Result<rustix::fs::Stat> {
        Ok(rustix::fs::lstat(&*self.locate(path))?)
    }

    /// What is at `path` itself, without following it.
    pub fn file_type(&self, path: &RealPath) -> io::Result<FileType> {
        if self.is_known_directory(path) {
            return Ok(FileType::Directory);
        }
        let mut missing = self.missing.borrow_mut();
        if missing.as_ref().is_some_and(|missing| missing.contains(path.as_os_str())) {
            return Err(Errno::NOENT.into());
        }
        let stat = rustix::fs::lstat(&*self.locate(path));
        if let (Err(Errno::NOENT), Some(missing)) = (&stat, &mut *missing) {
            missing.insert(path.as_os_str().to_owned());
        }
        let found = FileType::from_raw_mode(stat?.st_mode);
        // To a policy, the link that a sandbox has over git's configuration is the file that it stands for.
        if found.is_symlink() && super::git_guards::copy_behind(&self.locate(path)).is_some() {
            return Ok(FileType::RegularFile);
        }
        self.directories.borrow_mut().extend(found.is_dir().then(|| path.as_os_str().to_owned()));
        Ok(found)
    }

    /// Follows `path`, which if relative starts at `start`.
    pub fn trace(&self, start: &RealPath, path: impl AsRef<Path>) -> Trace {
        let mut trace = Trace { real: start.clone(), found: Ok(FileType::Directory), links: Vec::new() };
        self.follow(path.as_ref(), &mut trace);
        trace
    }

    /// Whether an earlier trace has led through `path`. It makes no call.
    pub fn is_known_directory(&self, path: &Path) -> bool {
        self.directories.borrow().contains(path.as_os_str())
    }

    /// During `work`, a path that is found missing is not looked for again. So one look answers for all of
    /// a tool's paths if it is not installed. It does not last, because a file that appears must be guarded.
    pub fn remembering_missing<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.missing.borrow().is_some() {
            return work();
        }
        self.missing.replace(Some(HashSet::new()));
        let result = work();
        self.missing.replace(None);
        result
    }

    fn follow(&self, path: &Path, trace: &mut Trace) {
        let mut components = path.components();
        while let Some(component) = components.next() {
            if trace.found.is_err() && component != Component::RootDir {
                trace.real.push(component.as_ref());
                trace.real.push(components.as_path());
                return;
            }
            if component == Component::RootDir {
                trace.real = RealPath::new("/");
                continue;
            }
            trace.real.push(component.as_ref());
            trace.found = self.file_type(&trace.real);
            if !matches!(trace.found, Ok(FileType::Symlink)) {
                continue;
            }
            match std::fs::read_link(self.locate(&trace.real)) {
                Ok(target) if trace.links.len() < MAX_LINKS => {
                    trace.links.push((trace.real.clone(), target.clone().into()));
                    trace.real.push("..".as_ref());
                    trace.found = Ok(FileType::Directory);
                    self.follow(&target, trace);
                }
                Ok(_) => trace.found = Err(Errno::LOOP.into()),
                Err(cause) => trace.found = Err(cause),
            }
        }
    }

    /// The entries of a directory, with their types. Nothing, if it is missing, or somebody else's and closed to us.
    pub fn children(&self, directory: &RealPath) -> io::Result<Vec<(OsString, std::fs::FileType)>> {
        let location = self.locate(directory);
        if let Some(next) =
            self.tree.as_ref().and_then(|(top, _)| top.strip_prefix(directory).ok()?.iter().next())
        {
            return Ok(vec![(next.to_owned(), location.metadata()?.file_type())]);
        }
        match std::fs::read_dir(&location) {
            Ok(entries) => {
                entries.map(|entry| entry.and_then(|e| Ok((e.file_name(), e.file_type()?)))).collect()
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            // One that can be entered and not listed may hold anything, so that stays an error.
            Err(_)
                if rustix::fs::stat(location.join(".")).is_err()
                    && !is_locked_by_caller(&location.join(".")) =>
            {
                Ok(Vec::new())
            }
            Err(cause) => Err(cause),
        }
    }
}

/// Whether `path` is behind a directory that the caller has closed, and so a command could open again.
pub fn is_locked_by_caller(path: &Path) -> bool {
    use rustix::fs::{StatVfsMountFlags, lstat, statvfs};
    let barrier =
        || path.components().as_path().ancestors().find_map(|above| Some((above, lstat(above).ok()?)));
    matches!(lstat(path), Err(Errno::ACCESS))
        && barrier().is_some_and(|(above, stat)| {
            stat.st_uid == rustix::process::geteuid().as_raw()
                && statvfs(above).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::RDONLY))
        })
}
