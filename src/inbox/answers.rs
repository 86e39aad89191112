//! Approving and refusing. Each change is carried out by a process of its own, because taking hold of a
//! path takes new namespaces, and because a sub-agent's supervisor can be slow on purpose.

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use nix::sched::CloneFlags;
use rustix::fs::FileType;
use rustix::process::{Pid, WaitOptions};

use super::delivery::{Outcomes, deliver};
use super::entry::{Answer, Caller, tidy};
use super::messages::{Approval, Response, Want};
use super::{Inbox, has_news, respond};
use crate::error::{Cannot, Result, error};
use crate::policy::addition::Addition;
use crate::policy::change::{Change, What};
use crate::policy::host::Rule;
use crate::policy::places::Places;
use crate::policy::{Access, resolve};
use crate::protocol::call::{Route, is_run_name};
use crate::protocol::channel::Channel;
use crate::protocol::{blob, log};
use crate::sys::{self, descriptor::path_of};
use crate::text::{quote, show};

/// How many changes one caller may have under way.
const MAX_JOBS: usize = 16;

/// A change that is on its way.
pub struct Job {
    worker: Pid,
    /// A blob of `Result<Outcomes>` comes on it.
    pub results: Channel,
    change: Change,
    /// The request that it approves.
    id: Option<String>,
    caller: Caller,
    connection: Channel,
}

impl Inbox<'_> {
    /// The index of a request that `caller` may answer now.
    fn find(&self, caller: &Caller, id: &str) -> Result<usize> {
        let is_it = |entry: &super::Entry| {
            entry.id == id && entry.answer.is_none() && entry.route.starts_with(caller)
        };
        match self.entries.iter().position(is_it) {
            Some(index) if !self.entries[index].is_for(caller) => {
                Err(error!("a sandbox cannot answer its own request")
                    .remedy("that is for its parent, or for somebody on the host"))
            }
            Some(_) if self.jobs.iter().any(|job| job.id.as_deref() == Some(id)) => {
                Err(error!("request {id} is just being approved"))
            }
            Some(index) => Ok(index),
            None => Err(super::unknown(id)),
        }
    }

    pub(super) fn refuse(
        &mut self,
        caller: Caller,
        id: &str,
        why: Option<String>,
        connection: &Channel,
    ) -> Result<()> {
        let index = self.find(&caller, id)?;
        self.settle(index, None, tidy(why), &caller);
        respond(connection, Ok(Response::Outcome(self.entries[index].outcome(&caller))));
        self.tell_waiters();
        Ok(())
    }

    pub(super) fn approve(
        &mut self,
        caller: Caller,
        id: &str,
        approval: Approval,
        connection: &Channel,
    ) -> Result<()> {
        let entry = &self.entries[self.find(&caller, id)?];
        let meaning = entry.meaning_for(&caller);
        let what = match (&meaning.want, &approval.named, &meaning.caution) {
            (Want::Host(rule), None, _) if !approval.read_only => What::Allow(rule.clone()),
            (Want::Host(rule), ..) => {
                return Err(error!("request {id} is for the host {rule}, so it takes no path and no --ro"));
            }
            (Want::Path(path, _), Some(named), _) if named != path => {
                return Err(error!("request {id} is for {path}, not {named}"));
            }
            (Want::Path(path, _), None, Some(what)) => {
                return Err(error!("request {id} is for {path}, which is {what}").remedy(format!(
                    "if you mean it, name it: sandbox-run approve {id} {}",
                    quote(&**path)
                )));
            }
            (Want::Path(path, access), ..) => {
                let access = if approval.read_only { Access::Read } else { *access };
                if let Some(why) = resolve::unfit(path, FileType::Directory, access) {
                    return Err(error!("cannot grant {path}: {why}"));
                }
                let is_named = meaning.must_be_named();
                What::Path(Addition { path: path.clone(), access, guards: Default::default(), is_named })
            }
        };
        self.start(what, entry.route.clone(), Some(id.to_owned()), caller, connection)
    }

    pub(super) fn change_host(
        &mut self,
        caller: Caller,
        below: Route,
        rule: Rule,
        allows: bool,
        connection: &Channel,
    ) -> Result<()> {
        let to = [&caller[..], &below].concat();
        if below.is_empty() || to[0] != self.name || !below.iter().all(|name| is_run_name(name)) {
            return Err(error!("no running sandbox is called {}", show(&below.join("/"))));
        }
        self.start(if allows { What::Allow(rule) } else { What::Deny(rule) }, to, None, caller, connection)
    }

    fn start(
        &mut self,
        what: What,
        to: Route,
        id: Option<String>,
        caller: Caller,
        connection: &Channel,
    ) -> Result<()> {
        if self.jobs.iter().filter(|job| job.caller == caller).count() >= MAX_JOBS {
            return Err(error!("{MAX_JOBS} changes are under way already").remedy("try again"));
        }
        let giver = Some(caller.clone()).filter(|route| !route.is_empty());
        let change = Change { what, to, is_inherited: id.is_none(), giver };
        let ((results, theirs), connection) = (Channel::pair()?, connection.try_clone()?);
        let socket = PathBuf::from(path_of(self.directory)).join("socket");
        let work = || {
            let outcomes = blob::pack(&deliver(&Places::find(), &socket, change.clone()));
            outcomes.and_then(|outcomes| theirs.send(&(), &[outcomes.as_fd()])).is_err().into()
        };
        let worker =
            sys::process::fork(CloneFlags::empty(), &[theirs.as_raw_fd(), self.directory.as_raw_fd()], work);
        self.jobs.push(Job {
            worker: worker.cannot("start a process")?,
            results,
            change,
            id,
            caller,
            connection,
        });
        Ok(())
    }

    pub(super) fn finish_jobs(&mut self) {
        for job in self.jobs.extract_if(.., |job| has_news(&job.results)).collect::<Vec<_>>() {
            let response = job.outcomes().and_then(|outcomes| self.conclude(&job, outcomes));
            // First, because an asker that hears may end the run.
            respond(&job.connection, response);
            self.tell_waiters();
        }
    }

    fn conclude(&mut self, job: &Job, outcomes: Outcomes) -> Result<Response> {
        let Job { change, id, caller, .. } = job;
        let granted = match &change.what {
            What::Path(addition) => Some(Want::Path(addition.path.clone(), addition.access)),
            What::Allow(rule) => Some(Want::Host(rule.clone())),
            What::Deny(_) | What::Lift(_) => None,
        };
        // A sub-agent with a list of its own takes part only to lift a denial, so its requests stay.
        let is_done = outcomes.iter().any(|(route, outcome)| *route == change.to && outcome.is_ok());
        for index in 0..self.entries.len() {
            let entry = &self.entries[index];
            if is_done
                && entry.answer.is_none()
                && entry.route == change.to
                && let Some(granted) = &granted
                && (Some(&entry.id) == id.as_ref() || covers(granted, &entry.meaning_for(caller).want))
            {
                self.settle(index, Some(granted.clone()), None, caller);
            }
        }
        if let Some((route, Err(why))) =
            outcomes.into_iter().find(|(_, outcome)| outcome.is_err()).filter(|_| !is_done || id.is_none())
        {
            let what = granted.map_or("go without the host".to_owned(), |granted| granted.to_string());
            let error = match change.giver.as_ref() == Some(&route) {
                // Its policy cannot tell what its private directories have in them.
                true if why.errno == Some(libc::ENOENT) => {
                    error!("this sandbox cannot let another {what}: it does not hold that itself")
                }
                true => error!("this sandbox cannot let another {what}: {why}"),
                false => error!(
                    "cannot let {} {what}: {why}",
                    route[caller.len().min(route.len() - 1)..].join("/")
                ),
            };
            return Err(if id.is_some() { error.remedy("the request goes on waiting") } else { error });
        }
        match self.entries.iter().find(|entry| Some(&entry.id) == id.as_ref()) {
            Some(entry) => Ok(Response::Outcome(entry.outcome(caller))),
            None if id.is_some() => Err(error!("{} has ended", change.to[caller.len()..].join("/"))),
            None => Ok(Response::Changed),
        }
    }

    fn settle(&mut self, index: usize, granted: Option<Want>, reason: Option<String>, by: &Caller) {
        let entry = &mut self.entries[index];
        entry.answer = Some(Answer { granted, reason, by: by.clone(), is_delivered: false });
        if let Some(asker) = self.askers.get_mut(&entry.asker) {
            asker.log(log::Entry::Answer, entry.outcome(&entry.route).json());
        }
    }

    fn tell_waiters(&mut self) {
        self.listeners.retain(|waiter| {
            let found = self.entries.iter_mut().find(|entry| Some(&entry.id) == waiter.id.as_ref());
            let Some(entry) = found.filter(|entry| entry.answer.is_some()) else { return true };
            let outcome = Result::<_>::Ok(Response::Outcome(entry.outcome(&waiter.caller)));
            let is_sent = waiter.outbox.channel.send(&outcome, &[]).is_ok();
            entry.answer.iter_mut().for_each(|answer| answer.is_delivered |= is_sent);
            false
        });
    }
}

impl Job {
    fn outcomes(&self) -> Result<Outcomes> {
        let blob = self.results.wait::<()>(None).and_then(|((), mut fds)| fds.pop());
        let _ = rustix::process::waitpid(Some(self.worker), WaitOptions::empty());
        let blob = blob.ok_or_else(|| error!("the process that was to make the change has died"))?;
        blob::unpack(&blob).cannot("read what became of the change")?
    }
}

/// A path below a granted one may be hidden or protected, so only the same path counts.
fn covers(granted: &Want, wanted: &Want) -> bool {
    match (granted, wanted) {
        (Want::Path(path, given), Want::Path(other, asked)) => path == other && given >= asked,
        (Want::Host(rule), Want::Host(other)) => rule.opens(other),
        _ => false,
    }
}
