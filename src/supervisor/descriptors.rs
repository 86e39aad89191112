//! The descriptors that our caller hands to the command.

use std::fs::File;
use std::os::fd::{OwnedFd, RawFd};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_getfl};

use crate::error::{Cannot, Result, error};
use crate::mounts::calls::file_type;
use crate::paths::RealPath;
use crate::policy::{Access, Policy};
use crate::protocol::job::Descriptors;
use crate::sys::{descriptor, inherited};

/// Those of 0, 1 and 2 that are open, and each of `kept`.
pub fn inherited(kept: &[RawFd]) -> Result<Descriptors> {
    let mut numbers: Vec<RawFd> = [0, 1, 2].iter().chain(kept).copied().collect();
    numbers.sort_unstable();
    numbers.dedup();
    let mut descriptors = Vec::new();
    for number in numbers {
        match inherited::copy(number).cannot(format_args!("keep descriptor {number}"))? {
            Some(fd) => descriptors.push((number, fd)),
            None if kept.contains(&number) => {
                return Err(error!("--keep-fd {number}: that descriptor is not open"));
            }
            None => {}
        }
    }
    Ok(descriptors)
}

/// The inherited descriptor that `/dev/fd/N` names. Opening that name would fail for a socket, which is
/// what Node.js gives its children in place of a pipe.
pub fn named(path: &Path) -> Option<File> {
    let number = path.strip_prefix("/dev/fd").ok()?.to_str()?.parse().ok()?;
    inherited::copy(number).ok().flatten().map(File::from)
}

/// The path of a file that is handed over for reading, unless the command may write it anyway.
pub(super) fn read_only_input(fd: &OwnedFd, policy: &Policy) -> Option<RealPath> {
    (file_type(fd).ok()?.is_file() && fcntl_getfl(fd).ok()? & OFlags::RWMODE == OFlags::RDONLY)
        .then_some(())?;
    let path = RealPath::new(std::fs::read_link(descriptor::path_of(fd)).ok()?);
    (policy.verdict(&path).access() != Some(Access::Write) || policy.holds_back(&path)).then_some(path)
}

/// Init finds an input by its name, to hand it on through a read-only mount. Without Landlock nothing else
/// keeps the command from opening it again for writing.
pub(super) fn check_inputs_have_names(descriptors: &Descriptors) -> Result<()> {
    for (number, fd) in descriptors {
        let stat = rustix::fs::fstat(fd).cannot(format_args!("inspect descriptor {number}"))?;
        let is_input = file_type(fd).is_ok_and(|kind| kind.is_file())
            && fcntl_getfl(fd).is_ok_and(|flags| flags & OFlags::RWMODE == OFlags::RDONLY);
        let named =
            std::fs::read_link(descriptor::path_of(fd)).ok().and_then(|path| rustix::fs::lstat(path).ok());
        let is_found = named.is_some_and(|named| (named.st_dev, named.st_ino) == (stat.st_dev, stat.st_ino));
        if is_input && stat.st_nlink > 0 && !is_found {
            return Err(error!("with an inner sandbox, descriptor {number} cannot be kept read-only: its file is not at its name")
                .remedy("pass it through a pipe"));
        }
    }
    Ok(())
}
