//! Replacing this process with a program.

use std::ffi::{CStr, CString, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};

use super::check;
use super::descriptor::close_all_but;
use super::process::BeforeExec;

impl BeforeExec {
    /// Leaves exactly `table` open for the new program. No other descriptor is usable afterwards.
    pub fn arrange_descriptors(&self, table: &[(RawFd, BorrowedFd<'_>)]) -> io::Result<()> {
        arrange(table)
    }
}

/// Returns only if it failed.
pub fn exec(program: &CStr, argv: &[CString], env: &[CString]) -> io::Error {
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (argv, env) = (pointers(argv), pointers(env));
    // SAFETY: both arrays end in null and point at strings that outlive the call.
    unsafe { libc::execve(program.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    io::Error::last_os_error()
}

/// Arranges for exactly `table` to survive `exec`, each descriptor under its number.
///
/// Only for a process that is about to exec or exit: it overwrites whatever has those numbers, and closes
/// the rest.
fn arrange(table: &[(RawFd, BorrowedFd<'_>)]) -> io::Result<()> {
    // Move the sources out of the way first: one may sit on another's number.
    let is_target = |fd: RawFd| table.iter().any(|(number, _)| *number == fd);
    let mut sources = Vec::with_capacity(table.len());
    for (_, source) in table {
        let mut fd = source.as_raw_fd();
        while is_target(fd) {
            fd = rustix::io::fcntl_dupfd_cloexec(source, 3)?.into_raw_fd();
        }
        sources.push(fd);
    }
    for ((number, _), source) in table.iter().zip(sources) {
        // SAFETY: no memory is touched, and the process uses no descriptor of its own after this.
        check(unsafe { libc::dup2(source, *number) })?;
    }
    // Now, and not by `exec`: the kernel looks up a program and its interpreter first, and through
    // /proc/self/fd those paths could start at one of init's directories.
    close_all_but(&table.iter().map(|(number, _)| *number).collect::<Vec<_>>())
}
