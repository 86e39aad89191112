//! Taking a request: merging it with its repeats, and keeping the list within its limits.

use super::entry::{Entry, tidy};
use super::messages::{Response, Want};
use super::{Asker, Inbox, respond};
use crate::error::{Result, error};
use crate::protocol::channel::Channel;
use crate::protocol::log;

/// How many requests of one sandbox may wait, and of one tree. Those that the proxy has filed are counted
/// apart, so that they cannot crowd out an agent's own.
pub const MAX_FOR_EACH: usize = 32;
const MAX_FOR_TREE: usize = 256;
/// Past this, the oldest answer is forgotten.
const MAX_ANSWERED: usize = 256;

impl Inbox<'_> {
    pub(super) fn ask(
        &mut self,
        asker: Asker,
        want: Want,
        why: Option<String>,
        waits: bool,
        connection: &Channel,
    ) -> Result<()> {
        let caller = asker.route.clone();
        let index = self.file(asker, want, why, false)?;
        let entry = &mut self.entries[index];
        entry.answer.iter_mut().for_each(|answer| answer.is_delivered = true);
        let outcome = entry.outcome(&caller);
        if waits && entry.answer.is_none() {
            self.listen(caller, Some(outcome.request.id.clone()), connection)?;
        }
        respond(connection, Ok(Response::Outcome(outcome)));
        Ok(())
    }

    /// Returns the index of its entry, which may have an answer already.
    pub(super) fn file(
        &mut self,
        asker: Asker,
        want: Want,
        why: Option<String>,
        automatic: bool,
    ) -> Result<usize> {
        let known = self.askers.iter().find(|(_, known)| known.route == asker.route).map(|(key, _)| *key);
        let key = known.unwrap_or_else(|| self.askers.last_key_value().map_or(0, |(key, _)| key + 1));
        let same = self.entries.iter().position(|entry| entry.asker == key && entry.asked.want == want);
        if let Some(index) = same.filter(|&index| stands(&self.entries[index], automatic)) {
            // One of the proxy's becomes the agent's own, and so makes room for the proxy to file another.
            if self.entries[index].answer.is_none() && self.entries[index].automatic && !automatic {
                self.check_room(key, automatic)?;
            }
            let entry = &mut self.entries[index];
            if entry.answer.is_none() {
                entry.count += 1;
                entry.automatic &= automatic;
                // Once there are words they stay, so that nobody approves on the strength of others.
                entry.why = entry.why.take().or(tidy(why));
            }
            return Ok(index);
        }
        self.check_room(key, automatic)?;
        self.entries.retain(|entry| entry.asker != key || entry.asked.want != want);
        let answered: Vec<_> =
            (0..self.entries.len()).filter(|&at| self.entries[at].answer.is_some()).collect();
        if answered.len() > MAX_ANSWERED {
            self.entries.remove(answered[0]);
        }
        let mut entry = Entry::new(key, asker.route.clone(), want);
        (entry.why, entry.count, entry.automatic) = (tidy(why), 1, automatic);
        let asker = self.askers.entry(key).or_insert(asker);
        asker.log(log::Entry::Request, entry.request(&entry.route).json());
        for follower in self.listeners.iter_mut().filter(|it| it.id.is_none() && entry.is_for(&it.caller)) {
            follower.outbox.offer(&Ok(Response::Filed(entry.request(&follower.caller))), Vec::new());
            follower.outbox.flush();
        }
        self.entries.push(entry);
        Ok(self.entries.len() - 1)
    }

    fn check_room(&self, asker: u64, automatic: bool) -> Result<()> {
        let waiting = || self.entries.iter().filter(|it| it.answer.is_none() && it.automatic == automatic);
        let (most, whose) = match waiting().filter(|entry| entry.asker == asker).count() {
            MAX_FOR_EACH.. => (MAX_FOR_EACH, "this sandbox"),
            _ if waiting().count() >= MAX_FOR_TREE => (MAX_FOR_TREE, "this run and its sub-agents"),
            _ => return Ok(()),
        };
        Err(error!("{most} requests of {whose} are waiting already")
            .remedy("ask again when some are answered"))
    }
}

/// Whether an earlier request for the same thing takes the place of a new one.
fn stands(entry: &Entry, automatic: bool) -> bool {
    let Some(answer) = &entry.answer else { return true };
    match (&answer.granted, &entry.asked.want) {
        // A program that keeps trying a refused host does not bring it up again. An agent can, once it knows.
        (None, _) => automatic || !answer.is_delivered,
        (Some(Want::Path(_, given)), Want::Path(_, asked)) => given >= asked || !answer.is_delivered,
        // It is asked for again, so it has been denied since.
        (Some(_), _) => false,
    }
}
