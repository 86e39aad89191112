//! Work that calls on sandboxes. It is done in a child process, so that a sandbox which does not answer
//! holds up no key and no signal.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Instant;

use rustix::event::PollFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Cannot, Result, error};
use crate::protocol::{blob, channel};
use crate::supervisor::helper::Helper;
use crate::sys::poll;

/// Its descriptor is readable once the work is done. Dropping it kills the child.
pub struct Task<T> {
    _child: Helper,
    output: io::PipeReader,
    /// The child's standard error, which would otherwise be written across the screen.
    messages: File,
    result: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Task<T> {
    pub fn start(work: impl FnOnce() -> Result<T>) -> Result<Self> {
        let start = || -> io::Result<Self> {
            let ((output, mut writer), messages) = (io::pipe()?, File::from(blob::empty()?));
            let child = Helper::fork(&[0, 1, 2, writer.as_raw_fd(), messages.as_raw_fd()], || {
                rustix::stdio::dup2_stderr(&messages).ok()?;
                writer.write_all(&channel::encode(&work()).ok()?).ok()
            })?;
            Ok(Self { _child: child, output, messages, result: PhantomData })
        };
        start().cannot("start a process")
    }

    pub fn is_done(&self) -> bool {
        !poll::ready(self, PollFlags::IN, Some(Instant::now())).is_empty()
    }

    /// Waits for the result. Also returns the lines that the work has written to standard error.
    pub fn finish(mut self) -> (Result<T>, Vec<String>) {
        let (mut output, mut messages) = (Vec::new(), Vec::new());
        let _ = self.output.read_to_end(&mut output);
        let _ = self.messages.rewind().and_then(|()| self.messages.read_to_end(&mut messages));
        let result = channel::decode(&output).unwrap_or_else(|_| Err(error!("a process of ours died")));
        let messages = String::from_utf8_lossy(&messages);
        (result, messages.lines().map(|line| line.trim_start_matches("sandbox-run: ").to_owned()).collect())
    }
}

impl<T> AsFd for Task<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }
}
