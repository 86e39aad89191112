//! Getting a new token when one has expired. The proxy is confined, so it asks the [`super::renewer`].

use std::cell::{Cell, RefCell};
use std::time::{Duration, SystemTime};

use hyper::header::HeaderValue;
use tokio::sync::Mutex;

use super::renewer::Renewed;
use super::secret::LoadedCredential;
use super::{Proxy, Report};
use crate::protocol::asynchronous::AsyncChannel;
use crate::protocol::channel::Channel;

/// A credential's present secret.
pub struct Token {
    value: RefCell<HeaderValue>,
    /// By the wall clock, which unlike `Instant` goes on while the machine sleeps.
    read_at: Cell<SystemTime>,
}

impl Token {
    pub fn new(value: HeaderValue) -> Self {
        Self { value: value.into(), read_at: SystemTime::now().into() }
    }

    pub fn value(&self) -> HeaderValue {
        self.value.borrow().clone()
    }

    fn replace(&self, mut value: HeaderValue) {
        value.set_sensitive(true);
        self.value.replace(value);
        self.read_at.set(SystemTime::now());
    }
}

pub fn has_passed(lifetime: Option<Duration>, since: SystemTime) -> bool {
    lifetime.is_some_and(|lifetime| !since.elapsed().is_ok_and(|age| age < lifetime))
}

/// The way to the renewer. One question is on it at a time.
#[derive(Default)]
pub struct Renewals {
    /// Until the runtime has started.
    unregistered: Cell<Option<Channel>>,
    channel: Mutex<Option<AsyncChannel>>,
}

impl Renewals {
    pub fn new(renewer: Option<Channel>) -> Self {
        Self { unregistered: renewer.into(), ..Self::default() }
    }

    /// Call it in the runtime.
    pub async fn open(&self) -> std::io::Result<()> {
        *self.channel.lock().await = self.unregistered.take().map(AsyncChannel::new).transpose()?;
        Ok(())
    }
}

impl Proxy {
    pub(super) async fn renew_if_expired(&'static self, credential: &'static LoadedCredential) {
        if has_passed(credential.lifetime, credential.token.read_at.get()) {
            self.renew(credential).await;
        }
    }

    /// For a 401 to a request that was sent with `used`. Returns whether there is another token now.
    pub(super) async fn renew_rejected(
        &'static self,
        credential: &'static LoadedCredential,
        used: &HeaderValue,
    ) -> bool {
        if credential.token.value() == used {
            self.renew(credential).await;
        }
        credential.token.value() != used
    }

    async fn renew(&'static self, credential: &'static LoadedCredential) {
        let seen = credential.token.read_at.get();
        // In a task of its own: if the client hung up, the answer would be left for the next question.
        let asked = tokio::task::spawn_local(async move {
            let channel = self.renewals.channel.lock().await;
            // Requests that meet the same expired token share one run of the command.
            let channel = channel.as_ref().filter(|_| credential.token.read_at.get() == seen)?;
            let answer = match channel.send(&credential.target).await {
                Ok(()) => channel.receive().await.map(|(answer, _)| answer),
                Err(_) => None,
            };
            let why = match answer {
                Some(Renewed::Header(value)) => {
                    credential.token.replace(HeaderValue::try_from(value).ok()?);
                    return None;
                }
                Some(Renewed::Failed(why)) => why,
                None => "the process that runs its command has ended".to_owned(),
            };
            let warning = format!("the credential for {} was not renewed: {why}", credential.target);
            self.report(&Report::NotRenewed(warning)).await;
            Some(())
        });
        let _ = asked.await;
    }
}
