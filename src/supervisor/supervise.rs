//! What a supervisor does while the command runs: one loop, in which it waits for no reader.

use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};

use super::asking::Asking;
use super::grants::{Grants, Planned};
use super::job_control::Front;
use super::limits::Limits;
use super::patience::Patience;
use super::proxy::Proxy;
use super::reporter::Reporter;
use crate::error::{Error, Kind, Result, error};
use crate::policy::resolver;
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::messages::{Ending, Event, Order};
use crate::proxy::Report;

/// More than a channel holds, and yet a flood does not keep us from our other work.
const BATCH: usize = 1024;

pub struct Supervisor<'a, 'b> {
    pub init: &'a Channel,
    pub job: Box<dyn Front + 'a>,
    pub limits: &'a mut Limits,
    pub grants: Grants<'a>,
    pub asking: Asking<'a>,
    pub reporter: &'a mut Reporter<'b>,
    pub proxy: Option<Proxy>,
    pub observer: Option<Channel>,
    /// Init's id, if the sandbox has no network.
    pub offline: Option<rustix::process::Pid>,
    pub may_have_started: bool,
}

fn proxy_ended() -> Error {
    error!("its proxy has ended")
}

impl Supervisor<'_, '_> {
    /// An error means that the command never started.
    pub fn run(mut self, patience: Patience) -> Result<Ending> {
        let ending = loop {
            if let Some(ending) = self.turn()? {
                break ending;
            }
        };
        self.reporter.last_policy = self.grants.has_grown.then(|| self.grants.held.policy.clone());
        if let Some(proxy) = &self.proxy {
            proxy.ask_to_end(matches!(ending, Ending::Exited(_)));
            while self.proxy.as_ref().is_some_and(|proxy| patience.wait_for(&proxy.channel)) {
                self.hear_from_proxy(true);
            }
        }
        self.reporter.warn(self.asking.finish());
        Ok(ending)
    }

    fn turn(&mut self) -> Result<Option<Ending>> {
        let log = &self.reporter.log;
        let sources = self.proxy.iter().map(|proxy| &proxy.channel).chain(&self.observer).chain(log.source());
        let sources = sources
            .chain(&self.limits.requests)
            .chain(self.asking.sources())
            .map(|from| PollFd::new(from, PollFlags::IN));
        self.job.wait(sources.chain(log.loggers.interests()).collect());
        self.limits.serve();
        self.reporter.warn(self.asking.serve());

        let incoming = self.init.receive();
        // After that, so that no denial which came before the end is left unread.
        self.hear_from_proxy(matches!(incoming, Incoming::Closed));
        self.hear_from_observer();
        self.reporter.log.loggers.flush();
        self.reporter.log.hear_of_failures();
        match incoming {
            Incoming::Message(Event::Ended(ending), _) => ending.map(Some),
            Incoming::Message(event, fds) => match self.handle(event, fds) {
                Err(error) if self.may_have_started => Ok(Some(Ending::Broken(error))),
                handled => handled.map(|()| None),
            },
            Incoming::Nothing => {
                self.job.follow_stop(self.asking.queries.as_ref());
                Ok(None)
            }
            _ if self.may_have_started => {
                Ok(Some(Ending::Broken(error!("the sandbox's init died").of_kind(Kind::InitDied))))
            }
            _ => Err(error!("the sandbox's init ended before the command started").of_kind(Kind::InitDied)),
        }
    }

    fn handle(&mut self, event: Event, mut fds: Vec<OwnedFd>) -> Result<()> {
        match event {
            Event::Listening => self.proxy.iter().try_for_each(|proxy| proxy.open(&fds))?,
            Event::Logging => fds.into_iter().try_for_each(|fd| self.reporter.log.loggers.add(Channel(fd)))?,
            Event::Limited => self.limits.own = fds.pop().map(Channel),
            Event::Used(usage) => self.reporter.usage = usage,
            Event::Observing => self.observer = fds.pop().map(Channel),
            Event::Starting => self.may_have_started = true,
            Event::Started(mounts) => {
                self.reporter.counters = self.offline.and_then(super::hint::Counters::of);
                tracing::debug!("started the command; init's mounts took {mounts:.2?}");
                self.job.hear(&event, fds)?;
            }
            Event::PlanGrant(subject) => match self.grants.plan(&subject, &fds) {
                // Init hears of it once the proxy has it in force.
                Ok(Planned::Hosts(change)) => {
                    let proxy = self.proxy.as_ref().ok_or_else(proxy_ended);
                    match proxy.and_then(|proxy| proxy.change(change)) {
                        Ok(()) => self.grants.waits_for_proxy = true,
                        Err(error) => self.finish_plan(Err(error)),
                    }
                }
                Ok(Planned::Taken) => {
                    let both = self.reporter.git.as_mut().zip(self.grants.planned());
                    let prepared = both.map_or(Ok(()), |(git, policy)| git.prepare_grant(policy));
                    self.finish_plan(prepared.map(|()| true))
                }
                other => self.finish_plan(other.map(|_| false)),
            },
            Event::Granted(is_done) => {
                if let Some(granted) = self.grants.settle(is_done) {
                    self.reporter.granted(&granted);
                    self.reporter.git.iter_mut().for_each(|git| git.widen(&self.grants.held.policy));
                    let _ = self.observer.as_ref().map(|observer| observer.send(&(), &[granted.held.as_fd()]));
                }
            }
            Event::Appeared(path) | Event::Regained(path) if resolver::is_covered(&self.grants.held.policy, &path) => {}
            Event::Appeared(path) => {
                let warning = self.reporter.alerts.appeared(&self.grants.held.policy, path, self.job.has_screen());
                self.reporter.warn(warning);
            }
            Event::Regained(path) => {
                self.reporter.git.iter_mut().for_each(|git| git.refresh(&path));
                tracing::info!("{path} was replaced from outside, and is guarded again");
            }
            Event::Diverted(path) => self.reporter.warn([format!(
                "a link has appeared on the way to {path}, and what it leads to is not guarded; check it before you trust it"
            )]),
            Event::Polling(why) => self.reporter.warn([super::capacity::polling(why)]),
            Event::Dropped(count) => self.reporter.warn([format!("{count} reports of the sandbox's init were lost")]),
            Event::Stopped(_) | Event::Continued | Event::Stopping | Event::Ended(_) => self.job.hear(&event, fds)?,
        }
        Ok(())
    }

    fn finish_plan(&mut self, is_taken: Result<bool>) {
        self.grants.waits_for_proxy = false;
        let _ = self.init.send(&Order::GrantPlanned(is_taken), &[]);
    }

    fn hear_from_proxy(&mut self, may_end: bool) {
        for _ in 0..BATCH {
            match self.proxy.as_ref().map(|proxy| proxy.channel.receive()) {
                Some(Incoming::Message(Report::Refused(refusal), _)) => self.reporter.refused(refusal),
                Some(Incoming::Message(Report::CredentialUsed(used), _)) => {
                    self.reporter.credential_used(used)
                }
                Some(Incoming::Message(Report::RequestRefused(refusal), _)) => {
                    self.reporter.request_refused(refusal)
                }
                Some(Incoming::Message(Report::NotRenewed(warning), _)) => self.reporter.warn_once(warning),
                Some(Incoming::Message(Report::Failed(reason), _)) => self.reporter.unreachable(reason),
                Some(Incoming::Message(Report::Needed(rule), _)) => self.asking.file(self.init, rule),
                Some(Incoming::Message(Report::Changed, _)) if self.grants.waits_for_proxy => {
                    self.finish_plan(Ok(true))
                }
                Some(Incoming::Message(Report::Changed, _)) => {}
                Some(Incoming::Nothing) | None => return,
                Some(Incoming::Closed | Incoming::OtherVersion(_)) => {
                    self.proxy = None;
                    if self.grants.waits_for_proxy {
                        self.finish_plan(Err(proxy_ended()));
                    }
                    self.reporter.warn(
                        (!may_end).then(|| "the proxy has ended, so the sandbox has no way out".to_owned()),
                    );
                }
            }
        }
    }

    fn hear_from_observer(&mut self) {
        for _ in 0..BATCH {
            match self.observer.as_ref().map(Channel::receive) {
                Some(Incoming::Message(attempt, _)) => {
                    self.reporter.attempted(&self.grants.held.policy, attempt)
                }
                Some(Incoming::Nothing) | None => return,
                Some(Incoming::Closed | Incoming::OtherVersion(_)) => self.observer = None,
            }
        }
    }
}
