//! A process that works for the supervisor, and ends with it.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use nix::sched::CloneFlags;
use rustix::process::{Pid, Signal, WaitOptions};

use crate::sys;

pub struct Helper(Pid);

impl Helper {
    /// `work` may use only the descriptors in `kept`.
    pub fn fork(kept: &[RawFd], work: impl FnOnce() -> Option<()>) -> io::Result<Self> {
        let supervisor = rustix::process::getpid();
        let child = || {
            let follows = rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).is_ok();
            u8::from(!(follows && rustix::process::getppid() == Some(supervisor) && work().is_some()))
        };

        sys::process::fork(CloneFlags::empty(), kept, child).map(Self)
    }

    pub fn pid(&self) -> Pid {
        self.0
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(self.0, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.0), WaitOptions::empty());
    }
}

/// Copies by reading and writing. `io::copy` would splice, which holds a pipe's lock while it
/// waits, and so keeps the reader from what is in the pipe already.
pub fn copy_plainly(from: &mut impl io::Read, to: &mut impl io::Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}

/// Gives the command a standard input that starts with `read`, and goes on with ours.
pub fn replay(
    read: Vec<u8>,
    descriptors: &mut crate::protocol::job::Descriptors,
) -> io::Result<Option<Helper>> {
    let Some((_, input)) = descriptors.iter_mut().find(|(number, _)| *number == 0 && !read.is_empty()) else {
        return Ok(None);
    };
    let (reader, mut writer) = io::pipe()?;
    let mut rest = std::fs::File::from(std::mem::replace(input, reader.into()));
    let kept = [rest.as_raw_fd(), writer.as_raw_fd()];
    let feed = move || {
        sys::signal::block_only(sys::signal::Set::ALL);
        copy_plainly(&mut io::Read::chain(&read[..], &mut rest), &mut writer).ok()
    };
    Helper::fork(&kept, feed).map(Some)
}
