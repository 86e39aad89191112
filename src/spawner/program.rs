//! Finding and running a program, as a shell does.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use rustix::fs::{Access, FileType, access};

use crate::error::{Cannot, Result, error};
use crate::protocol::job::Job;
use crate::sys::exec::exec;

/// Where `exec` looks for `name`, in order.
pub fn candidates(name: &OsStr, search_path: &OsStr) -> Vec<PathBuf> {
    if name.is_empty() || name.as_bytes().contains(&b'/') {
        return vec![name.into()];
    }
    std::env::split_paths(search_path).map(|directory| directory.join(name)).collect()
}

/// The arguments of `execve`.
pub(super) struct Program {
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
}

impl Program {
    pub fn new(job: &Job) -> Result<Self> {
        fn c_strings(strings: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Vec<CString>> {
            let strings = strings.into_iter().map(|string| CString::new(string.into().into_vec()));
            strings.collect::<Result<_, _>>().cannot("pass the command's arguments")
        }
        let name = job.argv.first().ok_or_else(|| error!("there is no command"))?;
        let search_path = job.env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value.as_os_str());
        Ok(Self {
            candidates: c_strings(candidates(name, search_path.unwrap_or_default()))?,
            argv: c_strings(&job.argv)?,
            env: c_strings(
                job.env.iter().map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("="))),
            )?,
        })
    }

    /// What [`Self::exec`] would return because no candidate is an executable file.
    pub fn find_failure(&self) -> Option<i32> {
        let mut failure = libc::ENOENT;
        for candidate in &self.candidates {
            let Ok(found) = rustix::fs::stat(candidate) else { continue };
            if FileType::from_raw_mode(found.st_mode).is_file() && access(candidate, Access::EXEC_OK).is_ok()
            {
                return None;
            }
            failure = libc::EACCES;
        }
        Some(failure)
    }

    /// Searches as a shell does. Returns the error number if nothing could be run.
    pub fn exec(&self) -> i32 {
        let mut failure = libc::ENOENT;
        for candidate in &self.candidates {
            match exec(candidate, &self.argv, &self.env).raw_os_error().unwrap_or(libc::EIO) {
                libc::ENOENT | libc::ENOTDIR => {}
                // A directory of PATH that we may not search holds nothing for us.
                libc::EACCES if self.candidates.len() > 1 && rustix::fs::statfs(candidate).is_err() => {}
                libc::EACCES => failure = libc::EACCES,
                libc::ENOEXEC => {
                    let script = [&[c"sh".to_owned(), candidate.clone()], &self.argv[1..]].concat();
                    exec(c"/bin/sh", &script, &self.env);
                    return libc::ENOEXEC;
                }
                other => return other,
            }
        }
        failure
    }
}
