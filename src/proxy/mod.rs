//! The only way out of a private network: HTTP, CONNECT, SOCKS5 and plain TCP to allowed hosts, with
//! credentials added on the way, and forwarded loopback ports.
//!
//! It runs in a process of its own, on one thread but for name lookups, and is confined
//! before it reads anything from the sandbox.

mod audit;
mod body;
pub mod client;
mod confine;
mod dial;
mod dns;
mod forward;
#[cfg(test)]
mod fuzz;
mod inspect;
mod limits;
mod overrides;
mod ports;
pub mod process;
mod push;
mod relay;
mod renewal;
pub mod renewer;
mod restrictions;
mod rules;
pub mod secret;
mod serve;
mod socks;
mod tls;
mod transparent;

use std::cell::{OnceCell, RefCell};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use rustix::net::SocketType;
use rustix::net::sockopt::socket_type;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use tokio::task::spawn_local;

pub use self::audit::CredentialUse;
use self::audit::Unanswered;
use self::dial::Upstream;
use self::dns::StandIns;
pub use self::inspect::RequestRefusal;
use self::limits::ConnectionLimit;
use self::renewal::Renewals;
use self::rules::Rules;
use self::secret::LoadedCredential;
use self::tls::Trust;
use crate::error::{Cannot, Result};
use crate::policy::credential_commands::CredentialCommands;
use crate::policy::egress::{CERTIFICATE_VARIABLES, PROXY, Refusal};
use crate::policy::host::Rule;
use crate::policy::host_change::HostChange;
use crate::policy::{Network, Policy};
use crate::protocol::asynchronous::AsyncChannel;
use crate::protocol::channel::Channel;

const MAX_CONNECTIONS: u64 = 1024;
/// How long a client may take to send a request head, and how long its last bytes may take to go out.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_PREFIX: &str = "sandbox-run: ";

/// Why a request was not carried out, as the client is told.
#[derive(Debug)]
pub struct Failure {
    status: StatusCode,
    reason: String,
    /// The rule that would allow it, until that has been filed as a request.
    need: Option<Rule>,
}

impl Failure {
    fn new(status: StatusCode, reason: impl ToString) -> Self {
        Self { status, reason: reason.to_string(), need: None }
    }

    fn body(&self) -> String {
        format!("{BODY_PREFIX}{}\n", self.reason)
    }

    /// The failure whose [`Self::body`] a parent's proxy sent.
    async fn from_parent(answer: hyper::Response<hyper::body::Incoming>) -> Option<Self> {
        let (status, need) = (answer.status(), restrictions::need_in(answer.headers()));
        let body = Limited::new(answer.into_body(), 4096).collect().await.ok()?.to_bytes();
        let body = String::from_utf8_lossy(&body);
        let reason = crate::text::show(body.strip_prefix(BODY_PREFIX).unwrap_or(&body).trim_end());
        Some(Self { need, ..Self::new(status, reason) })
    }

    /// Answers a client whose request was never read.
    async fn send_to(&self, client: &mut (impl AsyncWriteExt + Unpin)) {
        let (status, body) = (self.status, self.body());
        let answer =
            format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let _ = tokio::time::timeout(CLIENT_TIMEOUT, async {
            client.write_all(answer.as_bytes()).await.and(client.shutdown().await)
        })
        .await;
    }
}

/// From the proxy to its supervisor.
#[derive(serde::Serialize, serde::Deserialize)]
pub enum Report {
    Refused(Refusal),
    /// An allowed host could not be reached.
    Failed(String),
    CredentialUsed(CredentialUse),
    RequestRefused(RequestRefusal),
    /// A warning: a credential's command gave no new token.
    NotRenewed(String),
    /// A rule to file as this sandbox's request.
    Needed(Rule),
    /// The last [`Order::Change`] is in force.
    Changed,
}

/// From the supervisor to the proxy, once it serves.
#[derive(serde::Serialize, serde::Deserialize)]
pub enum Order {
    /// End now, and drop what has yet to go out.
    Abandon,
    Change(HostChange),
}

pub struct Proxy {
    rules: Rules,
    upstream: Upstream,
    name: Option<String>,
    credentials: Vec<LoadedCredential>,
    renewals: Renewals,
    unanswered: Unanswered,
    trust: Trust,
    /// Each listener outside, with the port inside that it leads to.
    published: Vec<(TcpListener, u16)>,
    stand_ins: RefCell<StandIns>,
    /// Our listeners inside, if the kernel turns plain connections to them.
    redirected_to: Vec<TcpListener>,
    connections: ConnectionLimit,
    /// Where each [`Report`] goes.
    supervisor: OnceCell<AsyncChannel>,
}

impl Proxy {
    /// Does all that can fail before the command starts: reads the secrets, and takes the ports.
    /// `chained_as` is our sandbox's name, if its parent has a proxy too.
    pub fn prepare(
        policy: &Policy,
        commands: &CredentialCommands,
        chained_as: Option<&str>,
        renewer: Option<Channel>,
    ) -> Result<Self> {
        let is_on = policy.authority.network.value == Network::Proxy;
        let mut trust = if is_on { Trust::open() } else { Trust::default() };
        let own = policy
            .authority
            .egress
            .credentials
            .iter()
            .filter(|credential| is_on && !credential.value.is_parents);
        let credentials =
            own.map(|credential| LoadedCredential::read(credential, commands)).collect::<Result<_>>()?;
        for host in policy.authority.egress.intercepted_hosts().filter(|_| is_on) {
            trust.impersonate(host)?;
        }
        trust.forget_key();
        // A connection takes two descriptors.
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let capacity = descriptors
            .map_or(MAX_CONNECTIONS, |most| (most.saturating_sub(20) / 2).min(MAX_CONNECTIONS))
            as usize;

        Ok(Self {
            rules: Rules::new(policy.authority.egress.clone()),
            upstream: if chained_as.is_some() || !is_on {
                Upstream::Parent
            } else {
                Upstream::from_variables()?
            },
            name: chained_as.map(str::to_owned),
            credentials,
            renewals: Renewals::new(renewer),
            unanswered: Unanswered::default(),
            trust,
            published: ports::take(&policy.authority.egress.publish)?,
            stand_ins: RefCell::default(),
            redirected_to: Vec::new(),
            connections: ConnectionLimit::new(capacity),
            supervisor: OnceCell::new(),
        })
    }

    /// What the command is to trust, as PEM.
    pub fn certificates(&self, policy: &Policy) -> Vec<u8> {
        let set = CERTIFICATE_VARIABLES.iter().filter_map(|name| policy.authority.variables.set.get(*name));
        self.trust.pem(
            set.map(|file| policy.authority.working_dir.value.join_or_replace(&file.value))
                .filter(|file| file.is_file()),
        )
    }

    /// Serves `sockets`, which are inside, until the supervisor says that the run has ended. `spawner` makes
    /// sockets inside.
    ///
    /// If the supervisor shuts its sending side down, what the command sent still goes out. After
    /// [`Order::Abandon`] that is dropped. Either way it must read on to the channel's end, to get the last reports.
    pub fn run(
        mut self,
        supervisor: Channel,
        spawner: Channel,
        sockets: Vec<OwnedFd>,
    ) -> Result<std::convert::Infallible> {
        let published = std::mem::take(&mut self.published);
        let (queries, listeners): (Vec<_>, Vec<_>) =
            sockets.into_iter().partition(|socket| socket_type(socket) == Ok(SocketType::DGRAM));
        let listeners: Vec<_> = listeners.into_iter().map(TcpListener::from).collect();
        let is_ours =
            |listener: &&TcpListener| listener.local_addr().is_ok_and(|it| it.port() == PROXY.port());
        let ours = listeners.iter().filter(is_ours).filter(|_| !queries.is_empty());
        self.redirected_to =
            ours.map(TcpListener::try_clone).collect::<Result<_, _>>().cannot("run the proxy")?;
        let proxy: &'static Self = Box::leak(Box::new(self));
        block_on(async {
            proxy.renewals.open().await?;
            let inside: &_ = Box::leak(Box::new(tokio::sync::Mutex::new(AsyncChannel::new(spawner)?)));
            for (listener, port) in published {
                proxy.accept(listener, false, move |client| ports::forward_inward(client, inside, port))?;
            }
            for listener in listeners {
                match listener.local_addr()?.port() {
                    port if port == PROXY.port() => {
                        proxy.accept(listener, true, |client| proxy.serve(client))?
                    }
                    port => {
                        proxy.accept(listener, false, move |client| ports::forward_outward(client, port))?
                    }
                }
            }
            for socket in queries.into_iter().map(UdpSocket::from) {
                socket.set_nonblocking(true)?;
                spawn_local(proxy.serve_queries(tokio::net::UdpSocket::from_std(socket)?));
            }
            let supervisor = AsyncChannel::new(supervisor)?;
            let supervisor = proxy.supervisor.get_or_init(|| supervisor);
            loop {
                match supervisor.receive().await {
                    Some((Order::Change(change), _)) => proxy.change(change).await,
                    Some((Order::Abandon, _)) => break,
                    None => break drain().await,
                }
                proxy.report(&Report::Changed).await;
            }
            proxy.report_unanswered().await;
            // Returning would drop the runtime, which waits for the name lookups that are under way.
            crate::sys::process::exit(0)
        })
        .cannot("run the proxy")
    }

    fn accept<F: Future<Output = ()> + 'static>(
        &'static self,
        listener: TcpListener,
        speaks_http: bool,
        serve: impl Fn(TcpStream) -> F + 'static,
    ) -> std::io::Result<()> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        spawn_local(async move {
            loop {
                let Ok((mut client, _)) = listener.accept().await else {
                    // Out of descriptors or memory, which may pass.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    continue;
                };
                let _ = client.set_nodelay(true);
                match self.connections.try_acquire() {
                    Some(permit) => {
                        let served = serve(client);
                        self.spawn_connection(async move {
                            served.await;
                            drop(permit);
                        });
                    }
                    None if transparent::dialled(&client).is_some() => relay::reset_on_close(&client),
                    None if speaks_http => {
                        let reason =
                            format!("the sandbox has {} connections open already", self.connections.capacity);
                        Failure::new(StatusCode::SERVICE_UNAVAILABLE, reason).send_to(&mut client).await;
                    }
                    None => {}
                }
            }
        });
        Ok(())
    }

    /// Call it before answering the client: the command may exit at that answer, and the report must be
    /// queued by then.
    async fn report(&self, report: &Report) {
        if let Some(supervisor) = self.supervisor.get() {
            let _ = supervisor.send(report).await;
        }
    }
}

/// Waits until all that the command sent has gone out.
async fn drain() {
    let deadline = Instant::now() + CLIENT_TIMEOUT;
    while Instant::now() < deadline {
        // Sleep before the first test, so that connections still in the backlog are accepted and counted.
        tokio::time::sleep(Duration::from_millis(1)).await;
        if !relay::Unsent::is_any() {
            return;
        }
    }
    tracing::warn!(
        "not all that the command sent had gone out {} seconds after its end",
        CLIENT_TIMEOUT.as_secs()
    );
}

fn block_on<T>(task: impl Future<Output = std::io::Result<T>>) -> std::io::Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(16).build()?;
    tokio::task::LocalSet::new().block_on(&runtime, task)
}
