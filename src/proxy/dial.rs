//! Reaching an admitted host: by a checked address, or through the next proxy.

use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::Empty;
use hyper::body::Bytes;
use hyper::header::{HOST, HeaderMap, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::ports::LOOPBACK;
use super::restrictions::Restrictions;
use super::{Failure, Proxy};
use crate::error::{Result, error, reason};
use crate::policy::egress::PROXY;
use crate::policy::host::{Host, Target};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// An address may never answer, as where IPv6 is configured and leads nowhere.
const NEXT_ADDRESS: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

pub enum Upstream {
    Parent,
    /// A company's proxy, for the hosts that the usual variables send there.
    Company(Box<Matcher>),
}

/// The next proxy on the way, and what to tell it.
pub struct Hop {
    address: Target,
    /// It is the proxy of the sandbox that we run in, and not a company's.
    pub is_parent: bool,
    pub headers: HeaderMap,
}

impl Upstream {
    pub fn from_variables() -> Result<Self> {
        let variable = |name: &str| {
            let mut values = [name.to_owned(), name.to_uppercase()].into_iter().filter_map(std::env::var_os);
            values.find(|value| !value.is_empty()).unwrap_or_default()
        };
        // If a value that cannot be used counted as unset, requests would go around the company's proxy.
        let is_usable = |value: &str| {
            let proxy =
                Matcher::builder().http(value).build().intercept(&Uri::from_static("http://example.org"));
            proxy.is_some_and(|proxy| {
                proxy.uri().scheme_str() == Some("http") && address_of(proxy.uri()).is_some()
            })
        };
        let [http, https] = ["http_proxy", "https_proxy"].map(|name| {
            let name = if variable(name).is_empty() { "all_proxy" } else { name };
            let value = variable(name).into_string().ok().filter(|value| value.is_empty() || is_usable(value));
            // The message leaves the value out, because that may hold a login.
            value.ok_or_else(|| {
                error!("cannot chain to the proxy in {name}: only http://[USER:PASSWORD@]HOST[:PORT] is understood")
            })
        });
        let direct = variable("no_proxy").to_string_lossy().into_owned();
        Ok(Self::Company(Matcher::builder().http(http?).https(https?).no(direct).build().into()))
    }

    pub fn hop(&self, target: &Target, scheme: &str, restrictions: &Restrictions) -> Option<Hop> {
        match self {
            Self::Parent => Some(Hop {
                address: Target { host: Host::Address(PROXY.ip()), port: PROXY.port() },
                is_parent: true,
                headers: restrictions.headers(),
            }),
            Self::Company(_) if target.host.is_loopback() => None,
            Self::Company(matcher) => {
                let proxy = matcher.intercept(&format!("{scheme}://{target}").parse().ok()?)?;
                Some(Hop {
                    address: address_of(proxy.uri())?,
                    is_parent: false,
                    headers: proxy
                        .basic_auth()
                        .map(|login| (PROXY_AUTHORIZATION, login.clone()))
                        .into_iter()
                        .collect(),
                })
            }
        }
    }
}

fn address_of(proxy: &Uri) -> Option<Target> {
    Target::parse(proxy.authority()?.as_str(), 80).ok()
}

pub fn bad_gateway(target: &Target, cause: impl std::fmt::Display) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, format_args!("cannot reach {target}: {cause}"))
}

pub async fn in_time<T>(
    target: &Target,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = || Failure::new(StatusCode::GATEWAY_TIMEOUT, format_args!("{target} did not answer in time"));
    timeout(CONNECT_TIMEOUT, step).await.unwrap_or_else(|_| Err(late()))
}

pub async fn resolve(target: &Target) -> Result<Vec<SocketAddr>, Failure> {
    match &target.host {
        Host::Address(address) => Ok(vec![(*address, target.port).into()]),
        host if host.is_loopback() => Ok(LOOPBACK.map(|address| (address, target.port).into()).into()),
        Host::Name(name) => match tokio::net::lookup_host((name.as_str(), target.port)).await {
            Ok(found) => Ok(found.collect()),
            Err(cause) => Err(bad_gateway(target, cause)),
        },
    }
}

/// Alternates between IPv4 and IPv6 addresses, and starts each attempt while the earlier ones go on.
async fn connect(target: &Target, addresses: &[SocketAddr]) -> Result<TcpStream, Failure> {
    let (first, other): (Vec<SocketAddr>, Vec<_>) =
        addresses.iter().partition(|address| address.is_ipv4() == addresses[0].is_ipv4());
    let turns = (0..addresses.len()).flat_map(|index| [first.get(index), other.get(index)]).flatten();
    let (mut waiting, mut attempts, mut failure) =
        (turns.take(MAX_ADDRESSES), tokio::task::JoinSet::new(), None);
    loop {
        let next = waiting.next().map(|address| attempts.spawn_local(TcpStream::connect(*address)));
        match timeout(next.map_or(CONNECT_TIMEOUT * 2, |_| NEXT_ADDRESS), attempts.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => {
                return stream.set_nodelay(true).map(|()| stream).map_err(|cause| bad_gateway(target, cause));
            }
            Ok(Some(Ok(Err(cause)))) => failure = failure.or(Some(reason(cause))),
            Ok(None) => return Err(bad_gateway(target, failure.as_deref().unwrap_or("it has no address"))),
            _ => {}
        }
    }
}

/// Connects without applying the policy: to the next proxy, or for the `check` subcommand.
pub async fn directly(target: &Target) -> Result<TcpStream, Failure> {
    connect(target, &resolve(target).await?).await
}

impl Hop {
    pub async fn connect(&self) -> Result<TcpStream, Failure> {
        let stream = directly(&self.address).await;
        stream.map_err(|failure| {
            Failure::new(failure.status, format_args!("the proxy is down: {}", failure.reason))
        })
    }

    /// Also returns the bytes that were already read from the host.
    pub async fn tunnel(&self, target: &Target) -> Result<(TcpStream, Bytes), Failure> {
        let failed = |cause: &dyn std::fmt::Display| {
            bad_gateway(target, format_args!("the proxy {}: {cause}", self.address))
        };
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(self.connect().await?));
        let (mut sender, connection) = handshake.await.map_err(|cause| failed(&cause))?;
        tokio::task::spawn_local(connection.with_upgrades());
        let request =
            Request::connect(target.to_string()).header(HOST, target.to_string()).body(Empty::<Bytes>::new());
        let mut request = request.map_err(|cause| failed(&cause))?;
        request.headers_mut().extend(self.headers.clone());
        let answer = sender.send_request(request).await.map_err(|cause| failed(&cause))?;
        let status = answer.status();
        if status.is_success() {
            let tunnel = hyper::upgrade::on(answer).await.map_err(|cause| failed(&cause))?;
            let parts =
                tunnel.downcast::<TokioIo<TcpStream>>().map_err(|_| failed(&"the tunnel was lost"))?;
            return Ok((parts.io.into_inner(), parts.read_buf));
        }
        // Only the body of a parent's proxy is passed on: a company's error page may quote the login.
        if self.is_parent
            && let Some(failure) = Failure::from_parent(answer).await
        {
            return Err(failure);
        }
        Err(failed(&format_args!("it answered {status}")))
    }
}

impl Proxy {
    /// Resolves the name once, and dials only addresses that have passed.
    pub(super) async fn dial(
        &self,
        target: &Target,
        restrictions: &Restrictions,
    ) -> Result<TcpStream, Failure> {
        let recent = self.stand_ins.borrow().recent_addresses(target);
        let mut addresses = match recent {
            Some(addresses) => addresses,
            None => {
                resolve(target).await.inspect(|found| self.stand_ins.borrow_mut().remember(target, found))?
            }
        };
        let lists: Vec<_> = restrictions.lists().collect();
        let check = |address: &SocketAddr| {
            [&*self.rules()]
                .into_iter()
                .chain(&lists)
                .try_for_each(|egress| egress.admit_address(target, address.ip()))
        };
        let refusal = addresses.iter().find_map(|address| check(address).err());
        addresses.retain(|address| check(address).is_ok());
        // A client can make these lists large, so free them before waiting for the connection.
        drop(lists);
        match refusal {
            Some(refusal) if addresses.is_empty() => Err(self.refuse_for(refusal, restrictions).await),
            _ => {
                self.refuse_alias(target, &addresses, restrictions).await?;
                let stream = connect(target, &addresses).await?;
                stream.peer_addr().into_iter().for_each(|peer| self.note_dialled(target, peer.ip()));
                Ok(stream)
            }
        }
    }

    /// The next proxy, if there is one.
    pub(super) async fn hop(
        &self,
        target: &Target,
        scheme: &str,
        restrictions: &Restrictions,
    ) -> Result<Option<Hop>, Failure> {
        let avoided = self.hosts_to_avoid(target, restrictions).await?;
        let egress = self.rules();
        let is_parents = egress.credential(target).is_some_and(|credential| credential.is_parents);
        let restrictions = restrictions.clone().and(&egress, is_parents, self.name.as_deref());
        Ok(self.upstream.hop(target, scheme, &restrictions.avoiding(&avoided)))
    }

    /// A connection to `target` directly or through the next proxy, and the bytes already read from it.
    pub(super) async fn reach(
        &self,
        target: &Target,
        restrictions: &Restrictions,
    ) -> Result<(TcpStream, Bytes), Failure> {
        match self.hop(target, "https", restrictions).await? {
            Some(hop) => match in_time(target, hop.tunnel(target)).await {
                Err(failure) => Err(self.file(failure, restrictions).await),
                opened => opened,
            },
            None => Ok((in_time(target, self.dial(target, restrictions)).await?, Bytes::new())),
        }
    }
}
