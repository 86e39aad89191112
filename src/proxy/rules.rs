//! Deciding a host by the run's lists, which `grant` and `approve` change while it runs.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use hyper::StatusCode;
use tokio::task::{self, AbortHandle};

use super::dial::Upstream;
use super::restrictions::Restrictions;
use super::{Failure, Proxy, Report};
use crate::policy::egress::{Egress, Refusal};
use crate::policy::host::{Host, Target};
use crate::policy::host_change::HostChange;

pub struct Rules {
    egress: RefCell<Rc<Egress>>,
    /// The task of each open connection, with the hosts that it was admitted to.
    open: RefCell<HashMap<task::Id, (AbortHandle, Admitted)>>,
}

/// Each host with the address that we dialled for it.
type Admitted = BTreeMap<Target, Option<IpAddr>>;

/// One connection can ask for any number of hosts in turn, and only the latest is in use.
const MAX_REMEMBERED: usize = 16;

impl Rules {
    pub fn new(egress: Egress) -> Self {
        Self { egress: RefCell::new(egress.into()), open: RefCell::default() }
    }
}

impl Proxy {
    /// The lists as they are now.
    pub(super) fn rules(&self) -> Rc<Egress> {
        self.rules.egress.borrow().clone()
    }

    /// Decides a host. A refusal is logged, and filed as a request if a rule would allow it.
    pub(super) async fn admit(&self, target: &Target) -> Result<(), Failure> {
        let decided = self.rules().admit(target);
        if let Err(refusal) = decided {
            return Err(self.refuse(refusal).await);
        }
        let mut open = self.rules.open.borrow_mut();
        if let Some((_, targets)) = task::try_id().and_then(|id| open.get_mut(&id)) {
            if targets.len() >= MAX_REMEMBERED {
                targets.clear();
            }
            targets.entry(target.clone()).or_default();
        }
        Ok(())
    }

    /// So that a later denial of the address ends this task's connection too.
    pub(super) fn note_dialled(&self, target: &Target, address: IpAddr) {
        let mut open = self.rules.open.borrow_mut();
        if let Some((_, targets)) = task::try_id().and_then(|id| open.get_mut(&id)) {
            targets.insert(target.clone(), Some(address));
        }
    }

    /// As [`Self::admit`], for a name whose port is not known yet. Any allowed port will do.
    pub(super) async fn admit_name(&self, host: &Host) -> Result<(), Failure> {
        let Err(refusal) = self.rules().admit_name(host) else { return Ok(()) };
        Err(self.refuse(refusal).await)
    }

    pub(super) async fn refuse(&self, refusal: Refusal) -> Failure {
        self.refuse_for(refusal, &Restrictions::default()).await
    }

    /// For a request that may have come through a sub-agent's proxy.
    pub(super) async fn refuse_for(&self, refusal: Refusal, restrictions: &Restrictions) -> Failure {
        let failure = Failure { need: refusal.need.clone(), ..Failure::new(StatusCode::FORBIDDEN, &refusal) };
        self.report(&Report::Refused(refusal)).await;
        self.file(failure, restrictions).await
    }

    /// Files what `failure` needs as a request. A sub-agent's is left in it, for its own proxy to file.
    pub(super) async fn file(&self, mut failure: Failure, restrictions: &Restrictions) -> Failure {
        if let Some(rule) = failure.need.take_if(|_| restrictions.sub_agent.is_none()) {
            self.report(&Report::Needed(rule)).await;
        }
        failure
    }

    /// Serves a connection in a task that ends if its host is denied later.
    pub(super) fn spawn_connection(&'static self, served: impl Future<Output = ()> + 'static) {
        let task = task::spawn_local(async move {
            served.await;
            self.rules.open.borrow_mut().remove(&task::id());
        });
        self.rules.open.borrow_mut().insert(task.id(), (task.abort_handle(), Admitted::new()));
    }

    /// The supervisor is told that the change is in force when this returns.
    pub(super) async fn change(&'static self, change: HostChange) {
        if let HostChange::Allow(rule) = &change {
            self.add_routes(&rule.value);
        }
        // Only the outermost proxy learns where a name leads.
        let may_hit_any_name = matches!(self.upstream, Upstream::Parent)
            && matches!(&change, HostChange::Deny(rule) if rule.is_about_addresses());
        Rc::make_mut(&mut self.rules.egress.borrow_mut()).apply(change);
        let rules = self.rules();
        let mut open = self.rules.open.borrow_mut();
        let is_denied = |(to, address): (&Target, &Option<IpAddr>)| {
            rules.admit(to).is_err()
                || address.is_some_and(|address| rules.admit_address(to, address).is_err())
                || may_hit_any_name && matches!(to.host, Host::Name(_))
        };
        let denied = open.extract_if(|_, (_, targets)| targets.iter().any(is_denied));
        denied.for_each(|(_, (task, _))| task.abort());
    }
}
