//! Init's answers to calls. A call for the whole tree is handed down with the caller's connection, so
//! each sandbox answers for itself and none speaks for another.

use std::os::fd::{AsFd, OwnedFd};

use super::grants::Pending;
use super::service::Service;
use crate::error::{Cannot, error};
use crate::protocol::call::{Call, Description, Reply, Route, Side};
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::log::{Denial, Denied, Entry};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

const MAX_STOPPERS: usize = 16;

impl Service<'_> {
    pub(super) fn answer_calls(&mut self) {
        for (call, caller, side, fds) in self.sandbox.listeners.calls() {
            self.answer_call(call, caller, side, fds);
        }
        if let Some(Incoming::Message(call, mut fds)) = self.sandbox.parent.as_ref().map(Channel::receive)
            && !fds.is_empty()
        {
            self.answer_call(call, Channel(fds.remove(0)), Side::Above, fds);
        }
    }

    /// Those inside may learn their own policy, and see, enter and stop what they have started.
    fn answer_call(&mut self, call: Call, caller: Channel, side: Side, fds: Vec<OwnedFd>) {
        let (children, policy) = (&mut self.sandbox.children, self.sandbox.policy.as_fd());
        match (call, side) {
            (Call::PolicyOf(route), _) if !route.is_empty() => {
                children.pass_down(&route, Call::PolicyOf, &caller, &[])
            }
            (Call::Policy | Call::PolicyOf(_), _) => drop(caller.send(&Reply::Policy, &[policy])),
            (Call::Start(request), Side::Inside) => children.enqueue(request, caller, &self.sandbox.bounds),
            (Call::Refused(denial), Side::Inside) => {
                self.logs.write(Entry::Denied(Denial { kind: Denied::Subagent, ..denial }));
            }
            (Call::Applied(applied), Side::Inside) => self.logs.write(Entry::Applied(applied)),
            (Call::Describe(route), _) => {
                let is_above = matches!(side, Side::Above);
                let route = if is_above { route } else { Route::new() };
                let pid = (is_above && self.sandbox.parent.is_none()).then_some(self.sandbox.config.runner);
                let own = Description { route: route.clone(), pid, ..self.sandbox.description.clone() };
                let init = pidfd_open(getpid(), PidfdFlags::empty()).ok().filter(|_| is_above);
                // The whole tree's answers share this buffer. The kernel caps its size.
                let _ = rustix::net::sockopt::set_socket_send_buffer_size(&caller, 1 << 20);
                let _ = caller
                    .send(&Reply::Sandbox(own, children.count()), init.as_ref().map(AsFd::as_fd).as_slice());
                children.describe(&route, &caller);
            }
            (Call::Stop(route), _) if !route.is_empty() => {
                children.dismiss(&route);
                children.pass_down(&route, Call::Stop, &caller, &[]);
            }
            (Call::Exec(to), _) if !to.is_empty() => children.pass_down(&to, Call::Exec, &caller, &[]),
            (Call::Exec(route), Side::Above) => {
                let passed = self.sandbox.spawner.as_ref().ok_or_else(|| error!("it is stopping"));
                let passed = passed
                    .and_then(|spawner| spawner.send(&(), &[caller.as_fd()]).cannot("pass the call on"));
                let _ = passed.map_err(|error| caller.send(&Reply::Failed(route, error), &[]));
            }
            (Call::Stop(route), Side::Above) => {
                let _ = caller.send(&Reply::Done(route, None), &[]);
                self.ask_tree_to_end();
                // They learn that we have ended when their connection closes, which our exit does.
                if self.stoppers < MAX_STOPPERS {
                    self.stoppers += 1;
                    std::mem::forget(caller);
                }
            }
            (Call::Grant(route, subject), Side::Above) if !route.is_empty() => {
                children.pass_down(&route, |rest| Call::Grant(rest, subject.clone()), &caller, &fds);
            }
            (Call::Grant(_, subject), Side::Above) => self.queue_grant(Pending { caller, subject, fds }),
            (Call::Inbox(query), _) => self.tell_inbox(query, Some((side, &caller))),
            _ => {}
        }
    }

    /// It is we who say which sandbox speaks. Our pidfd, the caller's connection and our logs go along.
    pub(super) fn tell_inbox(&self, query: Vec<u8>, caller: Option<(Side, &Channel)>) {
        let (Ok(init), (side, caller)) = (pidfd_open(getpid(), PidfdFlags::empty()), caller.unzip()) else {
            return;
        };
        let channels = caller.into_iter().chain(self.logs.channels()).map(AsFd::as_fd);
        let fds: Vec<_> = [init.as_fd()].into_iter().chain(channels).collect();
        let message = (&self.sandbox.bounds.route, side, query);
        let _ = self.sandbox.children.inbox.as_ref().map(|inbox| inbox.send(&message, &fds));
    }
}
