//! Passing one HTTP request on, with its credential if it has one. Bodies stream both ways.

use std::cell::Cell;

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONNECTION, HOST, HeaderMap, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::body::Outgoing;
use super::dial::{Hop, bad_gateway, in_time};
use super::restrictions::{self, Restrictions};
use super::secret::LoadedCredential;
use super::serve::Answer;
use super::{Failure, Proxy};
use crate::policy::egress::Refusal;
use crate::policy::host::Target;

pub const MAX_BUFFER: usize = 256 * 1024;

/// Where the requests in an intercepted tunnel go.
#[derive(Clone, Copy)]
pub struct Tunnel<'a> {
    pub target: &'a Target,
    pub restrictions: &'a Restrictions,
    pub is_tls: bool,
}

#[derive(Clone, PartialEq)]
struct Destination {
    target: Target,
    is_tls: bool,
    restrictions: Restrictions,
}

struct ServerConnection {
    destination: Destination,
    sender: SendRequest<Outgoing>,
    /// The next proxy, if it is sent the requests themselves. None for a direct connection or a tunnel.
    hop: Option<Hop>,
    /// Nothing on it leaves this machine.
    is_local: bool,
}

/// Forwards the requests of one client, over one connection for as long as they go to one place.
pub struct Forwarder<'a> {
    proxy: &'static Proxy,
    tunnel: Option<Tunnel<'a>>,
    server: Cell<Option<ServerConnection>>,
}

fn bad_request(reason: impl ToString) -> Failure {
    Failure::new(StatusCode::BAD_REQUEST, reason)
}

impl<'a> Forwarder<'a> {
    pub fn new(proxy: &'static Proxy, tunnel: Option<Tunnel<'a>>) -> Self {
        Self { proxy, tunnel, server: Cell::new(None) }
    }

    /// None: the server closed a connection that had been idle. If we do the same, the client
    /// knows whether it may try again.
    pub async fn forward(
        &self,
        request: Request<Incoming>,
        restrictions: &Restrictions,
    ) -> Result<Option<Answer>, Failure> {
        let destination = self.destination(&request, restrictions)?;
        self.proxy.admit(&destination.target).await?;
        let mut request = request.map(Outgoing::from);
        strip_hop_headers(request.headers_mut());
        if let Some(answer) = self.proxy.inspect(&destination.target, &mut request).await? {
            return Ok(Some(answer));
        }
        let answer = match self.proxy.credential_for(&destination.target, restrictions) {
            Some(credential) if credential.is_renewable => {
                Box::pin(self.send_renewing(request, &destination, credential)).await?
            }
            credential => {
                self.send(request, &destination, credential.map(|it| (it, it.token.value()))).await?
            }
        };
        Ok(answer.map(|answer| answer.map(|body| Either::Left(body.into()))))
    }

    /// After a 401 the token is renewed. A request whose body has streamed cannot be sent again, so its
    /// client gets the 401, and the new token when it tries again.
    async fn send_renewing(
        &self,
        request: Request<Outgoing>,
        destination: &Destination,
        credential: &'static LoadedCredential,
    ) -> Result<Option<Response<Incoming>>, Failure> {
        let (head, mut body) = request.into_parts();
        let copy = body.copy().await.map_err(bad_request)?;
        let copy = copy.map(|body| Request::from_parts(head.clone(), body));
        self.proxy.renew_if_expired(credential).await;
        let used = credential.token.value();
        let answer =
            self.send(Request::from_parts(head, body), destination, Some((credential, used.clone()))).await?;
        if answer.as_ref().is_some_and(|answer| answer.status() == StatusCode::UNAUTHORIZED)
            && self.proxy.renew_rejected(credential, &used).await
            && let Some(copy) = copy
        {
            // The first answer's body is unread, so its connection is of no more use.
            drop((answer, self.server.take()));
            return self.send(copy, destination, Some((credential, credential.token.value()))).await;
        }
        Ok(answer)
    }

    async fn send(
        &self,
        mut request: Request<Outgoing>,
        destination: &Destination,
        credential: Option<(&LoadedCredential, HeaderValue)>,
    ) -> Result<Option<Response<Incoming>>, Failure> {
        let Destination { target, restrictions, .. } = destination;
        if credential.is_some() && request.method() == Method::TRACE {
            return Err(self.refuse(target, "TRACE would echo the credential").await);
        }
        let mut kept = self.server.take().filter(|server| server.destination == *destination);
        if let Some(server) = &mut kept
            && server.sender.ready().await.is_err()
        {
            kept = None;
        }
        let is_reused = kept.is_some();
        let mut server = match kept {
            Some(server) => server,
            None => Box::pin(in_time(target, self.connect(destination))).await?,
        };

        // A proxy that answers by itself may quote the request, with our login in it.
        let has_login = server.hop.as_ref().is_some_and(|hop| hop.headers.contains_key(PROXY_AUTHORIZATION));
        if has_login && request.method() == Method::TRACE {
            return Err(self.refuse(target, "TRACE would echo the login for the next proxy").await);
        }
        rewrite(&mut request, destination, server.hop.as_ref())?;
        if let Some((credential, token)) = &credential {
            if !(destination.is_tls || server.is_local || credential.plain_http) {
                return Err(self
                    .refuse(target, "its credential is not sent without TLS, unless it has plain_http = true")
                    .await);
            }
            request.headers_mut().insert(credential.name.clone(), token.clone());
        }
        let pending =
            credential.map(|_| self.proxy.begin_use(target, &request, restrictions.sub_agent.clone()));
        let asks_to_upgrade = request.headers().contains_key(UPGRADE);
        let answer = server.sender.send_request(request).await;
        if let Some(pending) = pending {
            pending.finish(answer.as_ref().ok().map(Response::status)).await;
        }
        let mut answer = match answer {
            Ok(answer) => answer,
            Err(_) if is_reused => return Ok(None),
            Err(cause) => return Err(bad_gateway(target, cause)),
        };
        if server.hop.as_ref().is_some_and(|hop| hop.is_parent)
            && answer.headers().contains_key(restrictions::NEED)
        {
            let failure = Failure::from_parent(answer).await;
            let failure = failure.unwrap_or_else(|| bad_gateway(target, "the parent's proxy hung up"));
            return Err(self.proxy.file(failure, restrictions).await);
        }
        if answer.status() == StatusCode::SWITCHING_PROTOCOLS && !asks_to_upgrade {
            return Err(bad_gateway(target, "it switched to another protocol unasked"));
        }
        if answer.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED && server.hop.is_some() {
            return Err(bad_gateway(target, format_args!("the next proxy answered {}", answer.status())));
        }
        if has_login && matches!(answer.status().as_u16(), 400 | 403 | 413 | 417 | 500..) {
            return Err(Failure::new(
                answer.status(),
                format_args!("{target} or the next proxy answered {}", answer.status()),
            ));
        }
        self.server.set(Some(server));
        *answer.version_mut() = Version::HTTP_11;
        strip_hop_headers(answer.headers_mut());
        Ok(Some(answer))
    }

    async fn refuse(&self, target: &Target, reason: &str) -> Failure {
        self.proxy.refuse(Refusal { target: target.clone(), reason: reason.to_owned(), need: None }).await
    }

    /// Where the request goes. Its URL, `Host` headers and tunnel must all name that target, or a server that has many names
    /// would be asked for one that the policy was not asked about.
    fn destination(
        &self,
        request: &Request<Incoming>,
        restrictions: &Restrictions,
    ) -> Result<Destination, Failure> {
        let uri = request.uri();
        let (target, is_tls) = match (self.tunnel, uri.scheme_str(), uri.authority()) {
            _ if request.method() == Method::CONNECT => {
                return Err(bad_request("a tunnel cannot hold another"));
            }
            (Some(Tunnel { target, is_tls, .. }), ..) => (target.clone(), is_tls),
            (None, Some(scheme @ ("http" | "https")), Some(authority)) => {
                let is_tls = scheme == "https";
                (
                    Target::parse(authority.as_str(), if is_tls { 443 } else { 80 }).map_err(bad_request)?,
                    is_tls,
                )
            }
            _ => return Err(bad_request("this is a proxy: ask it for a whole http:// URL, or CONNECT")),
        };
        let hosts = request.headers().get_all(HOST).iter().map(|host| host.to_str().unwrap_or_default());
        let mut named = hosts.chain(uri.authority().map(|authority| authority.as_str()));
        match named.find(|named| Target::parse(named, target.port).ok().as_ref() != Some(&target)) {
            Some(other) => Err(bad_request(format_args!(
                "the request names the host \"{}\", and goes to {target}",
                crate::text::show(other)
            ))),
            None => Ok(Destination { target, is_tls, restrictions: restrictions.clone() }),
        }
    }

    async fn connect(&self, destination: &Destination) -> Result<ServerConnection, Failure> {
        let (proxy, Destination { target, is_tls, restrictions }) = (self.proxy, destination);
        let (sender, hop, is_local) = if *is_tls {
            let stream = proxy.trust.connect(target, proxy.reach(target, restrictions).await?.0).await;
            (self.start(stream.map_err(|cause| bad_gateway(target, cause))?).await, None, false)
        } else if let Some(hop) = proxy.hop(target, "http", restrictions).await? {
            (self.start(hop.connect().await?).await, Some(hop), target.host.is_loopback())
        } else {
            let stream = proxy.dial(target, restrictions).await?;
            let is_local = stream.peer_addr().is_ok_and(|peer| peer.ip().is_loopback());
            (self.start(stream).await, None, is_local)
        };
        Ok(ServerConnection {
            destination: destination.clone(),
            sender: sender.map_err(|cause| bad_gateway(target, cause))?,
            hop,
            is_local,
        })
    }

    async fn start(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> hyper::Result<SendRequest<Outgoing>> {
        let mut builder = hyper::client::conn::http1::Builder::new();
        let handshake = builder
            .max_buf_size(MAX_BUFFER)
            .preserve_header_case(true)
            .handshake(TokioIo::new(self.proxy.connections.limit_reads(stream)));
        let (sender, connection) = handshake.await?;
        tokio::task::spawn_local(connection.with_upgrades());
        Ok(sender)
    }
}

fn rewrite(
    request: &mut Request<Outgoing>,
    destination: &Destination,
    hop: Option<&Hop>,
) -> Result<(), Failure> {
    let Destination { target, is_tls, .. } = destination;
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let is_usual = target.port == if *is_tls { 443 } else { 80 };
    let authority = if is_usual { target.host.to_string() } else { target.to_string() };
    let uri = match hop {
        Some(_) => Uri::builder().scheme("http").authority(authority.as_str()),
        None => Uri::builder(),
    };
    *request.uri_mut() = uri.path_and_query(path).build().map_err(bad_request)?;
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    headers.entry(HOST).or_insert(HeaderValue::try_from(authority).map_err(bad_request)?);
    headers.extend(hop.map(|hop| hop.headers.clone()).unwrap_or_default());
    Ok(())
}

/// Removes what was meant for this connection alone. A request to upgrade it is passed on.
fn strip_hop_headers(headers: &mut HeaderMap) {
    let named = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','));
    let mut names: Vec<_> = named.map(|name| name.trim().to_ascii_lowercase()).collect();
    let upgrade = headers.remove(UPGRADE).filter(|_| names.iter().any(|name| name == "upgrade"));
    names.extend(["connection", "keep-alive", "proxy-connection", "proxy-authorization"].map(str::to_owned));
    names
        .iter()
        .map(String::as_str)
        .chain(restrictions::HEADERS.iter().map(|name| name.as_str()))
        .for_each(|name| drop(headers.remove(name)));
    if let Some(protocol) = upgrade {
        headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    }
}
