//! The standard streams of an `exec`.
//!
//! The command gets pipes of ours, and we copy. What it leaves in the background then cannot keep our
//! caller waiting for an end of file, and it never holds a file of the host's, which a running sandbox
//! could not be kept from changing the mode of.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, SeekFrom, fstat, makedev};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};

use crate::error::{Cannot, Result};
use crate::protocol::job::Descriptors;
use crate::supervisor::patience::Patience;
use crate::sys::poll::{self, ready};
use crate::sys::signal::{Queue, Set};

const CHUNK: usize = 64 * 1024;

#[derive(Default)]
pub struct Streams {
    input: Option<Pump>,
    /// Our standard input and the command's, if that is a pipe of ours.
    inputs: Option<[OwnedFd; 2]>,
    outputs: Vec<Pump>,
    /// A stream has been cut off by an error, which the command could not see.
    has_failed: bool,
}

/// Why the command and our caller have not had all that the other wrote.
pub enum Loss {
    /// It has been reported.
    Error,
    TimedOut,
    Signal(i32),
}

struct Pump {
    from: OwnedFd,
    to: OwnedFd,
    /// As much as `to` takes without making us wait, once it says that it has room.
    piece: usize,
    pending: Vec<u8>,
}

impl Streams {
    /// Also returns what the command gets in place of `descriptors`.
    pub fn new(descriptors: Descriptors) -> Result<(Self, Descriptors)> {
        let (mut streams, mut given) = (Self::default(), Descriptors::new());
        let mut last_output = None;
        let mut add = |(number, ours): (RawFd, OwnedFd)| -> io::Result<()> {
            let stat = fstat(&ours)?;
            let (kind, identity) = (FileType::from_raw_mode(stat.st_mode), (stat.st_dev, stat.st_ino));
            let theirs = match (number, given.last()) {
                // The sandbox opens its own in its place.
                _ if kind.is_char_device() && stat.st_rdev == makedev(1, 3) => ours,
                // As it is, so that the command takes no more from it than it reads. A named one has a mode.
                (0, _) if rustix::fs::fstatfs(&ours)?.f_type == PIPEFS_MAGIC => ours,
                (0, _) => {
                    let (theirs, to) = io::pipe()?;
                    ioctl_fionbio(&to, true)?;
                    streams.inputs = Some([ours.try_clone()?, theirs.try_clone()?.into()]);
                    streams.input =
                        Some(Pump { from: ours, to: to.into(), piece: CHUNK, pending: Vec::new() });
                    theirs.into()
                }
                // One pipe for both keeps the order of what is written to them.
                (_, Some((_, shared))) if last_output == Some(identity) => shared.try_clone()?,
                _ => {
                    let (from, theirs) = io::pipe()?;
                    ioctl_fionbio(&from, true)?;
                    let piece = if kind.is_file() { CHUNK } else { libc::PIPE_BUF };
                    streams.outputs.push(Pump { from: from.into(), to: ours, piece, pending: Vec::new() });
                    last_output = Some(identity);
                    theirs.into()
                }
            };
            given.push((number, theirs));
            Ok(())
        };
        descriptors.into_iter().try_for_each(&mut add).cannot("pass the standard streams on")?;
        Ok((streams, given))
    }

    pub fn interests(&self) -> Vec<PollFd<'_>> {
        self.input.iter().chain(&self.outputs).map(Pump::interest).collect()
    }

    /// A pump that has ended closes both its ends, which passes an end of file or a SIGPIPE on.
    pub fn pump(&mut self) {
        let mut goes_on = |pump: &mut Pump, what| {
            let moved = pump.fill(CHUNK).and_then(|has_more| Ok(has_more && pump.empty()?));
            moved.cannot(format_args!("pass the command's {what} on")).unwrap_or_else(|error| {
                tracing::error!("{error}");
                self.has_failed = true;
                false
            })
        };
        self.input.take_if(|pump| !goes_on(pump, "input"));
        self.outputs.retain_mut(|pump| goes_on(pump, "output"));
    }

    /// Passes on what the command wrote before its end. `interrupts` are the signals that end the wait for
    /// a slow reader. Returns the pipes, which may have other writers.
    pub fn finish(mut self, patience: Patience, interrupts: Set) -> (Vec<OwnedFd>, Option<Loss>) {
        if let Some([ours, theirs]) = &self.inputs {
            // So that the caller reads on from where the command left off.
            let unread = ioctl_fionread(theirs).unwrap_or(0) as usize
                + self.input.map_or(0, |pump| pump.pending.len());
            let _ = rustix::fs::seek(ours, SeekFrom::Current(-(unread as i64)));
        }
        let (signals, mut loss) = (Queue::new(interrupts).ok(), self.has_failed.then_some(Loss::Error));
        for pump in &mut self.outputs {
            let lost =
                pump.finish(patience.deadline(), signals.as_ref()).cannot("pass the command's output on");
            let lost = lost.inspect_err(|error| tracing::error!("{error}")).unwrap_or(Some(Loss::Error));
            loss = lost.or(loss);
            if let Some(Loss::Signal(_)) = loss {
                break;
            }
        }
        (self.outputs.into_iter().map(|pump| pump.from).collect(), loss)
    }
}

const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

impl Pump {
    fn interest(&self) -> PollFd<'_> {
        if self.pending.is_empty() {
            PollFd::new(&self.from, PollFlags::IN)
        } else {
            PollFd::new(&self.to, PollFlags::OUT)
        }
    }

    /// Returns false at the end of the input.
    fn fill(&mut self, most: usize) -> io::Result<bool> {
        // A pipe that has ended is ready with nothing in it, and a read needs room.
        let has_room = most > 0 && self.pending.is_empty();
        if !has_room || ready(&self.from, PollFlags::IN, Some(Instant::now())).is_empty() {
            return Ok(true);
        }
        // Not zeroed first, because most commands write little and a page costs only when it is touched.
        self.pending.reserve_exact(most);
        let read = rustix::io::read(&self.from, rustix::buffer::spare_capacity(&mut self.pending));
        match read {
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => Ok(true),
            // `nohup` leaves a standard input that is open only for writing.
            Ok(0) | Err(Errno::CONNRESET | Errno::BADF) => Ok(false),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Writes what there is room for. Returns false if nobody reads any more.
    fn empty(&mut self) -> io::Result<bool> {
        let mut done = 0;
        while done < self.pending.len() && !ready(&self.to, PollFlags::OUT, Some(Instant::now())).is_empty() {
            let rest = &self.pending[done..];
            match rustix::io::write(&self.to, &rest[..rest.len().min(self.piece)]) {
                Ok(written) => done += written,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(Errno::PIPE | Errno::CONNRESET) => return Ok(false),
                Err(cause) => return Err(cause.into()),
            }
        }
        self.pending.drain(..done);
        Ok(true)
    }

    /// Passes on what is in the pipe now, and no more: a process in the background may write for ever.
    fn finish(&mut self, deadline: Option<Instant>, signals: Option<&Queue>) -> io::Result<Option<Loss>> {
        let earlier = std::mem::take(&mut self.pending);
        self.fill(ioctl_fionread(&self.from)? as usize)?;
        self.pending.splice(..0, earlier);
        while self.empty()? && !self.pending.is_empty() {
            if let Some(received) = signals.and_then(Queue::take) {
                return Ok(Some(Loss::Signal(received.signal)));
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Ok(Some(Loss::TimedOut));
            }
            let mut fds = vec![self.interest()];
            fds.extend(signals.map(|signals| PollFd::new(signals, PollFlags::IN)));
            poll::wait(&mut fds, deadline);
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_pending_is_passed_on_when_the_pipe_has_ended_empty() {
        let ((from, _), (reader, to)) = (io::pipe().unwrap(), io::pipe().unwrap());
        let mut pump = Pump { from: from.into(), to: to.into(), piece: 512, pending: b"last".to_vec() };
        assert!(pump.finish(None, None).unwrap().is_none());
        drop(pump);
        assert_eq!(io::read_to_string(reader).unwrap(), "last");
    }
}
