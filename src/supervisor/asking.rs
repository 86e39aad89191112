//! The supervisor's part in requests: starting the inbox and the approver, and filing refused hosts.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{FileType, Mode};

use super::approver::Approver;
use super::helper::Helper;
use crate::error::{Cannot, Result};
use crate::inbox::{self, Query};
use crate::paths::RealPath;
use crate::paths::inside::INSIDE_SOCKET;
use crate::policy::host::Rule;
use crate::protocol::channel::{Channel, encode};
use crate::protocol::messages::Order;
use crate::store::{HAS_INBOX, Run, open_directory};
use crate::sys::poll;

/// Refusals must not fill the channel on which init gets our signals.
const MAX_FILED_EACH_SECOND: usize = inbox::MAX_FOR_EACH;

pub struct Asking<'a> {
    run: &'a Run,
    /// Where the inits of the tree pass queries on, until the inbox has taken that over.
    pub queries: Option<Channel>,
    approver: Option<Approver>,
    inbox: Option<Helper>,
    /// The rules that were filed since that time.
    filed: (Instant, Vec<Rule>),
}

impl<'a> Asking<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self { run, queries: None, approver: None, inbox: None, filed: (Instant::now(), Vec::new()) }
    }

    /// For a top-level run. Returns the inits' end.
    pub fn listen(&mut self) -> Result<OwnedFd> {
        let (ours, theirs) = Channel::pair()?;
        self.queries = Some(ours);
        Ok(theirs.0)
    }

    /// `socket` is that of a top-level run's init. A sub-agent's approver hears what its parent may.
    pub fn start_approver(&mut self, program: &RealPath, socket: Option<PathBuf>) -> Result<()> {
        let requests = inbox::call(&socket.unwrap_or(INSIDE_SOCKET.into()), &Query::Follow)?;
        self.approver = Some(Approver::start(program, &self.run.name, requests)?);
        Ok(())
    }

    /// What to poll before [`Self::serve`].
    pub fn sources(&self) -> impl Iterator<Item = &Channel> {
        self.queries.iter().chain(self.approver.as_ref().and_then(Approver::source))
    }

    /// Starts the inbox at the first query. Returns the warnings that are due.
    pub fn serve(&mut self) -> Vec<String> {
        let mut warnings = self.approver.as_mut().map(Approver::failures).unwrap_or_default();
        let is_ready =
            |from: &mut Channel| !poll::ready(from, PollFlags::IN, Some(Instant::now())).is_empty();
        if let Some(inits) = self.queries.take_if(is_ready).filter(|inits| !poll::is_hung_up(inits)) {
            warnings.extend(self.start_inbox(inits).err().map(|error| error.to_string()));
        }
        warnings
    }

    fn start_inbox(&mut self, inits: Channel) -> Result<()> {
        let start = || {
            // Not a copy of the run's descriptor, which would hold its lock.
            let directory = open_directory(&self.run.directory, ".")?;
            rustix::fs::mknodat(&directory, HAS_INBOX, FileType::RegularFile, Mode::RUSR, 0)?;
            Helper::fork(&[inits.as_raw_fd(), directory.as_raw_fd()], || {
                inbox::main(&inits, &self.run.name, &directory)
            })
        };
        self.inbox = Some(start().cannot("start the process that keeps requests")?);
        Ok(())
    }

    /// Files a rule that the proxy lacks. It goes by way of `init`, which says whose it is.
    pub fn file(&mut self, init: &Channel, rule: Rule) {
        let (since, rules) = &mut self.filed;
        if since.elapsed() > Duration::from_secs(1) {
            (*since, *rules) = (Instant::now(), Vec::new());
        }
        if rules.len() < MAX_FILED_EACH_SECOND && !rules.contains(&rule) {
            rules.push(rule.clone());
            let _ = encode(&Query::Refused(rule)).and_then(|query| init.send(&Order::Inbox(query), &[]));
        }
    }

    /// For the end of the run. Returns the last warnings.
    pub fn finish(self) -> Vec<String> {
        self.approver.map(Approver::finish).unwrap_or_default()
    }
}
