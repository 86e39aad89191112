//! Starting the command of an inner sandbox by way of the view's copy of this program.
//!
//! In a process that was only forked from init, `/proc/self/exe` is the runner's file in the host's own mount.
//! A script could name that as its interpreter, and then change the file. Elsewhere Landlock refuses to run it.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::io::FdFlags;

use super::inheritance;
use super::program::Program;
use crate::error::{Cannot, Error, Result, error, reason};
use crate::mounts::calls::is_read_only;
use crate::paths::inside::INSIDE_BIN;
use crate::protocol::blob;
use crate::protocol::job::Job;
use crate::protocol::messages::Ending;
use crate::sys::{self, descriptor::path_of};
use crate::text::show;

/// The new program's `argv[0]`. It has no command line to parse, and every `exec` pays for its start.
const NAME: &CStr = c"sandbox-relaunch";

/// Returns only if the command cannot be run.
pub(super) fn exec(job: &Job, program: &Program) -> Result<Ending> {
    // After the first exec, the runner no longer hears why a second has failed.
    if let Some(errno) = program.find_failure() {
        return Ok(Ending::CannotExec(errno));
    }
    let failure = || -> io::Result<io::Error> {
        let (runner, job) = (open_runner()?, blob::pack(job)?);
        rustix::io::fcntl_setfd(&job, FdFlags::empty())?;
        let argv = [NAME.into(), CString::new(job.as_raw_fd().to_string())?];
        Ok(sys::exec::exec(&CString::new(path_of(&runner))?, &argv, &[]))
    };
    Err(failure().unwrap_or_else(|cause| cause)).cannot(format_args!("run {INSIDE_BIN}/sandbox-run"))
}

/// A sub-agent's plan can put anything at that path.
fn open_runner() -> io::Result<OwnedFd> {
    let path = Path::new(INSIDE_BIN).join("sandbox-run");
    let file = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let (found, own, file) = (file.metadata()?, std::fs::metadata("/proc/self/exe")?, file.into());
    let is_ours = (found.dev(), found.ino()) == (own.dev(), own.ino()) && is_read_only(&file)?;
    is_ours.then_some(file).ok_or_else(|| io::Error::other("it is not a read-only mount of this program"))
}

/// None in any program but the one that [`exec`] has started. That returns only a failure's status.
pub fn take_over() -> Option<u8> {
    let mut arguments = std::env::args_os();
    arguments.next().filter(|name| name.as_bytes() == NAME.to_bytes())?;
    let number = arguments.next()?.to_str()?.parse().ok()?;
    let (status, error) = become_command(number).unwrap_or_else(|error| (125, error));
    let _ = writeln!(io::stderr(), "sandbox-run: {error}");
    Some(status)
}

/// `number` is the descriptor of the job's blob.
fn become_command(number: RawFd) -> Result<(u8, Error)> {
    let packed = sys::inherited::copy(number).and_then(|blob| blob.ok_or(io::ErrorKind::NotFound.into()));
    let job: Job = packed.and_then(|packed| blob::unpack(&packed)).cannot("read the command")?;
    sys::inherited::release([number]).cannot("read the command")?;
    let program = Program::new(&job)?;
    inheritance::assume(&job.inheritance)?;
    let errno = program.exec();
    let why = reason(io::Error::from_raw_os_error(errno));
    Ok((if errno == libc::ENOENT { 127 } else { 126 }, error!("cannot run `{}`: {why}", show(&job.argv[0]))))
}
