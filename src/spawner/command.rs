//! The last steps before a command runs.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat, makedev};

use super::program::Program;
use super::{inheritance, relaunch};
use crate::error::{Cannot, Result};
use crate::init::Bounds;
use crate::protocol::job::{Descriptors, Job};
use crate::protocol::messages::Ending;
use crate::sys::process::BeforeExec;
use crate::sys::terminal::open_device;
use crate::text::show;

/// Makes this process the command. Returns only if that could not be exec'd.
pub fn replace(
    process: &BeforeExec,
    bounds: &Bounds,
    job: &Job,
    directory: &Path,
    descriptors: &Descriptors,
    terminal: Option<&OwnedFd>,
) -> Result<Ending> {
    let program = Program::new(job)?;
    // In its parent's own group it would be orphaned, and the kernel would discard its Ctrl-Z.
    rustix::process::setpgid(None, None).cannot("start a process group")?;
    if let Some(terminal) = terminal {
        rustix::termios::tcsetpgrp(terminal, rustix::process::getpid()).cannot("take the terminal")?;
    }
    let reopened: io::Result<Vec<_>> = descriptors.iter().map(|(_, fd)| reopen_device(fd)).collect();
    // They are closed below, with every other descriptor.
    let reopened = ManuallyDrop::new(reopened.cannot("reopen a device")?);
    let both = descriptors.iter().zip(&*reopened);
    let table: Vec<_> =
        both.map(|((number, fd), own)| (*number, own.as_ref().unwrap_or(fd).as_fd())).collect();
    process.arrange_descriptors(&table).cannot("pass descriptors to the command")?;
    // Only now, so that it is entered with the command's own rights, and no link can lead to a descriptor of init's.
    std::env::set_current_dir(directory).cannot(format_args!("enter {}", show(directory)))?;
    if bounds.brokered.is_some() {
        return relaunch::exec(job, &program);
    }
    inheritance::assume(&job.inheritance)?;
    Ok(Ending::CannotExec(program.exec()))
}

/// The view's `/dev/null` or its kin in place of the host's, whose mode root could change.
fn reopen_device(fd: &OwnedFd) -> io::Result<Option<OwnedFd>> {
    let stat = fstat(fd)?;
    let is_device = FileType::from_raw_mode(stat.st_mode).is_char_device();
    let devices =
        [(3, "/dev/null"), (5, "/dev/zero"), (7, "/dev/full"), (8, "/dev/random"), (9, "/dev/urandom")];
    let found = devices.iter().find(|(minor, _)| is_device && stat.st_rdev == makedev(1, *minor));
    let flags = OFlags::RWMODE | OFlags::APPEND | OFlags::NONBLOCK;
    found.map(|(_, path)| open_device(path, fcntl_getfl(fd)? & flags)).transpose()
}
