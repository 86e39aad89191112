//! Home files that the command gets as copies, so that it can save them by rename.
//!
//! When the run ends, a changed copy is saved to the host's file or, for `home.copy`, to the
//! project's version of it. A copy that cannot be saved stays in the run's directory, and is kept as work.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::unsaved::{self, HostFile, ProjectFile};
use super::{Locations, Run, make_private, merge, open_directory};
use crate::error::{Cannot, Result, error, reason};
use crate::paths::RealPath;
use crate::policy::Policy;
use crate::policy::trace::Tracer;
use crate::text::show;

const MAX_BYTES: u64 = 64 << 20;
/// In a project's store, its versions of the `home.copy` files.
const SAVED: &str = "copy";
/// In a project's store, each such file as it was before the last merge that overwrote a value in it.
pub(super) const REPLACED: &str = "replaced";

pub struct HomeCopies(Vec<Copy>);

struct Copy {
    /// Relative to the home.
    name: PathBuf,
    destination: Destination,
    /// What the run started with. None if there was no such file.
    base: Option<Vec<u8>>,
}

/// Where a changed copy is saved.
enum Destination {
    /// The host's file. For a sub-agent it is the parent's, with where its directory was at the launch.
    Host(RealPath, Locations),
    /// The project's store.
    Project(RealPath),
    /// A run that cannot write the project has no store, and its copy lasts for that run.
    Nowhere,
}

impl HomeCopies {
    /// Makes the copies in the run's home.
    pub fn bring_in(policy: &Policy, run: &Run) -> Result<Self> {
        let earlier = unsaved::changed_copies(&run.directory).cannot(format_args!("read {}", run.path))?;
        if let Some(place) = earlier.first() {
            return Err(error!("the run still holds a version of {} that was not saved", show(place))
                .remedy(format!("see it with: sandbox-run diff {}", run.name)));
        }
        let (mut copies, mut host_files, mut project_files) = (Vec::new(), Vec::new(), Vec::new());
        for (path, carried) in policy.authority.home_copies.iter().filter(|(_, copy)| copy.settings.is_none())
        {
            let name = path.strip_prefix(&policy.authority.home).unwrap_or(path.relative()).to_owned();
            let destination = match &policy.authority.project_store {
                _ if carried.is_written_back => {
                    Destination::Host(carried.seed.clone(), Locations::of(policy, [carried.seed.join("..")]))
                }
                Some(store) => Destination::Project(store.clone()),
                None => Destination::Nowhere,
            };
            let mut copy = Copy { name, destination, base: None };
            let modified = copy.make(run, &carried.seed)?;
            let place = copy.place().as_os_str().as_bytes().to_vec();
            match (&copy.destination, modified) {
                (Destination::Host(..), Some(modified)) => host_files.push(HostFile { place, modified }),
                (Destination::Project(store), _) => project_files.push(ProjectFile {
                    place,
                    project_store: store.clone(),
                    base: copy.base.clone(),
                }),
                _ => {}
            }
            copies.push(copy);
        }
        unsaved::write_list(&run.path, &host_files)
            .and_then(|()| unsaved::write_list(&run.path, &project_files))
            .cannot(format_args!("write in {}", run.path))?;
        Ok(Self(copies))
    }

    /// Saves the copies that changed.
    pub fn bring_back(self, run: &Run) {
        self.0.iter().for_each(|copy| copy.save_or_warn(run, |_| Ok(())));
    }
}

/// Saves the `home.copy` files of a run whose supervisor was killed. Its copies of the host's own files
/// are not saved, and so are kept as work.
///
/// The run's list says where to write. So `run` must be in our own store, whose lists no sandbox below us
/// can change, and never in the store of a run's sub-agents.
pub(super) fn save_after_kill(run: &Run, cache_directories: &[PathBuf]) {
    // If the list cannot be read, the run's whole home is kept, and that is reported.
    for file in unsaved::read_list::<ProjectFile>(&run.directory).unwrap_or_default() {
        let Ok(name) = unsaved::place_of(&file).strip_prefix("home").map(Path::to_owned) else { continue };
        let store = RealPath::new(&*file.project_store);
        let real = |cache| Tracer::default().trace(&RealPath::new("/"), cache).real;
        let is_in_cache = cache_directories.iter().any(|cache| real(cache) == store.join(".."));
        let copy = Copy { name, destination: Destination::Project(store), base: file.base };
        copy.save_or_warn(run, |bytes| {
            if !is_in_cache {
                return Err(io::Error::other("it is not in the cache directory that is in use now"));
            }
            if copy.base.as_deref().is_some_and(merge::is_json) && !merge::is_json(bytes) {
                return Err(io::Error::other("the run was killed, and left it as invalid JSON"));
            }
            Ok(())
        });
    }
}

impl Copy {
    /// Relative to the run's directory.
    fn place(&self) -> PathBuf {
        Path::new("home").join(&self.name)
    }

    fn target(&self) -> Option<RealPath> {
        match &self.destination {
            Destination::Host(file, _) => Some(file.clone()),
            Destination::Project(store) => Some(store.join(SAVED).join(&self.name)),
            Destination::Nowhere => None,
        }
    }

    /// Copies the saved version or else `seed`, if either exists. Returns the copy's modification time.
    fn make(&mut self, run: &Run, seed: &RealPath) -> Result<Option<(i64, i64)>> {
        for source in self.target().iter().chain([seed]) {
            let action = format_args!("copy {source} into the sandbox");
            let Some((bytes, metadata)) = read_if_present(CWD, source).cannot(action)? else { continue };
            let write = || {
                let mut file = create(&run.directory, &self.place())?;
                file.set_permissions(fs::Permissions::from_mode(metadata.mode() & 0o777))?;
                file.write_all(&bytes)?;
                file.set_modified(metadata.modified()?)?;
                file.metadata()
            };
            let made = write().cannot(action)?;
            self.base = Some(bytes);
            return Ok(Some((made.mtime(), made.mtime_nsec())));
        }
        Ok(None)
    }

    /// Saves the copy if it changed and passes `check`, and then removes it from the run.
    fn save_or_warn(&self, run: &Run, check: impl Fn(&[u8]) -> io::Result<()>) {
        let save = || -> io::Result<()> {
            let place = self.place();
            let (parent, name) = match unsaved::locate(&run.directory, &place) {
                Err(Errno::NOENT | Errno::NOTDIR) => return Ok(()),
                located => located?,
            };
            let Some((bytes, _)) = read_if_present(&parent, name.as_ref())? else { return Ok(()) };
            if Some(&bytes) != self.base.as_ref() {
                check(&bytes)?;
                match &self.destination {
                    Destination::Host(file, location) => self.save_to_host(file, location, &bytes)?,
                    Destination::Project(store) => self.save_to_project(store, &bytes)?,
                    Destination::Nowhere => {}
                }
            }
            // If this fails, the copy is kept as work although it was saved, which loses nothing.
            let _ = rustix::fs::unlinkat(&parent, name, AtFlags::empty());
            Ok(())
        };
        if let (Err(cause), Some(target)) = (save(), self.target()) {
            tracing::warn!("{target} was not updated with the sandbox's version: {}", reason(cause));
        }
    }

    fn save_to_host(&self, target: &RealPath, location: &Locations, bytes: &[u8]) -> io::Result<()> {
        let check = || match location.covered().next() {
            Some(_) => Err(io::Error::other("a grant has covered it in the parent meanwhile")),
            None => Ok(()),
        };
        check()?;
        let new = stage(target, bytes)?;
        // A grant that comes later than this covers the new file too, and the rename then fails.
        check()?;
        let (current, metadata) = crate::file::read_regular(CWD, target, MAX_BYTES)?;
        if Some(&current) != self.base.as_ref() && current != bytes {
            return Err(io::Error::other("it changed outside meanwhile"));
        }
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            std::os::unix::fs::fchown(new.as_file(), Some(metadata.uid()), Some(metadata.gid()))?;
        }
        new.as_file().set_permissions(fs::Permissions::from_mode(metadata.mode() & 0o777))?;
        Ok(new.persist(target).map(drop)?)
    }

    /// Merges with what other runs of the project have saved since this one started.
    fn save_to_project(&self, store: &RealPath, bytes: &[u8]) -> io::Result<()> {
        let replace = |path: &RealPath, bytes: &[u8]| Ok(stage(path, bytes)?.persist(path).map(drop)?);
        // Without the lock, two runs that end together would each merge with the same old version.
        make_private(&store.join(SAVED))?;
        let lock = open_directory(CWD, &*store.join(SAVED))?;
        rustix::fs::flock(&lock, FlockOperation::LockExclusive)?;
        let target = store.join(SAVED).join(&self.name);
        let saved = match read_if_present(CWD, &target)? {
            Some((saved, _)) if Some(&saved) != self.base.as_ref() && saved != bytes => saved,
            _ => return replace(&target, bytes),
        };
        let merged = merge::json(self.base.as_deref(), &saved, bytes).map_err(|conflict| {
            io::Error::other(format!("another run changed it meanwhile, and {conflict}"))
        })?;
        if !merged.overwritten.is_empty() {
            let backup = store.join(REPLACED).join(&self.name);
            replace(&backup, &saved)?;
            tracing::debug!(
                "another run also set {} in ~/{}; this run's values were saved, and the other's are in {backup}",
                show(&merged.overwritten.join(", ")),
                show(&self.name),
            );
        }
        replace(&target, merged.text.as_bytes())
    }
}

/// Writes `bytes` to a temporary file that can be renamed to `target`.
pub(super) fn stage(target: &RealPath, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let directory = target.join("..");
    make_private(&directory)?;
    let mut new = tempfile::Builder::new().prefix(".sandbox-run-").tempfile_in(&directory)?;
    new.write_all(bytes)?;
    new.as_file().sync_data()?;
    Ok(new)
}

/// Follows no link: in a run that is resumed, the command may have left one in its home.
fn create(run: &OwnedFd, place: &Path) -> io::Result<File> {
    let mut parent = run.try_clone()?;
    for name in place.parent().into_iter().flatten() {
        match rustix::fs::mkdirat(&parent, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => parent = open_directory(&parent, name)?,
            Err(cause) => return Err(cause.into()),
        }
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(&parent, place.file_name().unwrap_or_default(), flags, Mode::RUSR)?.into())
}

pub(super) fn read_if_present(
    directory: impl AsFd,
    name: &Path,
) -> io::Result<Option<(Vec<u8>, fs::Metadata)>> {
    match crate::file::read_regular(directory, name, MAX_BYTES) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}
