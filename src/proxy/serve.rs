//! One client's connection, from its first byte to its tunnel.

use std::cell::Cell;
use std::io::Cursor;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::forward::{Forwarder, MAX_BUFFER, Tunnel};
use super::limits::Paced;
use super::restrictions::Restrictions;
use super::secret::LoadedCredential;
use super::{CLIENT_TIMEOUT, Failure, Proxy, Report, relay, socks, transparent};
use crate::policy::host::Target;

const MAX_HEAD: usize = 32 * 1024;
const TLS_HANDSHAKE: u8 = 0x16;

pub type Answer = Response<Either<Paced, Full<Bytes>>>;

/// What a connection turns into when HTTP is over.
pub(super) enum AfterHttp {
    /// With the bytes that were already read from the server.
    Tunnel(TcpStream, Bytes),
    /// A tunnel that ends here, so that its requests can be checked, or given a credential.
    Intercept(Target, Restrictions),
    /// Another protocol, such as WebSocket.
    Upgrade(OnUpgrade),
    /// A response was cut short. A plain close could make the client take it for complete.
    Reset,
}

impl Proxy {
    pub(super) async fn serve(&'static self, mut client: TcpStream) {
        if let Some(dialled) = transparent::dialled(&client) {
            return self.serve_redirected(client, dialled).await;
        }
        let next = match first_byte(&client).await {
            Some(socks::VERSION) => self.serve_socks(&mut client).await.map(|next| (next, Bytes::new())),
            // Boxed, so that the large HTTP future is freed when the connection becomes a tunnel.
            Some(_) => Box::pin(self.serve_http(&mut client, None)).await,
            None => return too_slow().send_to(&mut client).await,
        };
        if let Some((next, early)) = next {
            self.carry(client, next, early).await;
        }
    }

    /// `early` is what the client has sent already.
    pub(super) async fn carry(&'static self, mut client: TcpStream, next: AfterHttp, early: Bytes) {
        match next {
            AfterHttp::Tunnel(mut server, greeting) => {
                let sent = server.write_all(&early).await.and(client.write_all(&greeting).await);
                drop((early, greeting));
                if sent.is_ok() {
                    relay::join(client, server, relay::Unsent::new()).await;
                }
            }
            AfterHttp::Intercept(target, restrictions) => {
                Box::pin(self.intercept(client, early, &target, &restrictions)).await
            }
            AfterHttp::Upgrade(server) => join_upgraded(client, early, server).await,
            AfterHttp::Reset => relay::reset_on_close(&client),
        }
    }

    async fn serve_socks(&'static self, client: &mut TcpStream) -> Option<AfterHttp> {
        let target = timeout(CLIENT_TIMEOUT, socks::read_request(client)).await.ok()?.ok()??;
        let opened = Box::pin(self.open_tunnel(&target, &Restrictions::default())).await;
        socks::answer(client, opened.as_ref().err()).await.ok()?;
        opened.ok()
    }

    pub(super) async fn open_tunnel(
        &'static self,
        target: &Target,
        restrictions: &Restrictions,
    ) -> Result<AfterHttp, Failure> {
        // A client may resolve a name itself, and then ask for the address.
        let target = &self.stand_ins.borrow().named(target.clone());
        self.admit(target).await?;
        if self.must_inspect(target).await? || self.credential_for(target, restrictions).is_some() {
            return Ok(AfterHttp::Intercept(target.clone(), restrictions.clone()));
        }
        match self.reach(target, restrictions).await {
            Ok((server, greeting)) => Ok(AfterHttp::Tunnel(server, greeting)),
            // A company's proxy often has tunnels for TLS alone, and takes plain HTTP as requests.
            Err(failure) if failure.status == StatusCode::BAD_GATEWAY && self.is_for_company(target) => {
                Ok(AfterHttp::Intercept(target.clone(), restrictions.clone()))
            }
            // Few clients show why a tunnel failed.
            Err(failure) if failure.status != StatusCode::FORBIDDEN => {
                self.report(&Report::Failed(failure.reason.clone())).await;
                Err(failure)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Whether it is plain HTTP's port, and requests for it go to a company's proxy.
    fn is_for_company(&self, target: &Target) -> bool {
        let hop = || self.upstream.hop(target, "http", &Restrictions::default());
        target.port == 80 && hop().is_some_and(|hop| !hop.is_parent)
    }

    pub(super) fn credential_for(
        &self,
        target: &Target,
        restrictions: &Restrictions,
    ) -> Option<&LoadedCredential> {
        self.credentials
            .iter()
            .find(|credential| !restrictions.without_credential && credential.target == *target)
    }

    async fn intercept(
        &'static self,
        mut client: TcpStream,
        early: Bytes,
        target: &Target,
        restrictions: &Restrictions,
    ) {
        let first = if early.is_empty() { first_byte(&client).await } else { Some(early[0]) };
        let (reader, writer) = client.split();
        let client = tokio::io::join(Cursor::new(early).chain(reader), writer);
        match first {
            Some(TLS_HANDSHAKE) => {
                if let Some(acceptor) = self.trust.acceptor(&target.host)
                    && let Ok(Ok(client)) = timeout(CLIENT_TIMEOUT, acceptor.accept(client)).await
                {
                    self.serve_tunnel(client, Tunnel { target, restrictions, is_tls: true }).await;
                }
            }
            // Node's fetch asks for a tunnel even for plain HTTP.
            Some(_) => self.serve_tunnel(client, Tunnel { target, restrictions, is_tls: false }).await,
            None => {}
        }
    }

    async fn serve_tunnel(
        &'static self,
        mut client: impl AsyncRead + AsyncWrite + Unpin,
        tunnel: Tunnel<'_>,
    ) {
        if let Some((AfterHttp::Upgrade(server), early)) = self.serve_http(&mut client, Some(tunnel)).await {
            join_upgraded(client, early, server).await;
        }
    }

    /// Serves requests until the connection ends or stops being HTTP. Also returns what the client has
    /// sent beyond them.
    async fn serve_http(
        &'static self,
        client: &mut (impl AsyncRead + AsyncWrite + Unpin),
        tunnel: Option<Tunnel<'_>>,
    ) -> Option<(AfterHttp, Bytes)> {
        let (forwarder, next) = (Forwarder::new(self, tunnel), Cell::new(None));
        let answer = async |request: Request<Incoming>| {
            let restrictions = &tunnel
                .map_or_else(|| Restrictions::of(request.headers()), |tunnel| tunnel.restrictions.clone());
            if request.method() == Method::CONNECT && tunnel.is_none() {
                let target = request
                    .uri()
                    .to_string()
                    .parse()
                    .map_err(|why| Failure::new(StatusCode::BAD_REQUEST, why))?;
                next.set(Some(self.open_tunnel(&target, restrictions).await?));
                return Ok(Some(Response::new(Either::Right(Full::default()))));
            }
            let Some(mut answer) = forwarder.forward(request, restrictions).await? else { return Ok(None) };
            if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
                next.set(Some(AfterHttp::Upgrade(hyper::upgrade::on(&mut answer))));
            }
            Ok(Some(answer))
        };
        let service = hyper::service::service_fn(|request| {
            Box::pin(async {
                answer(request)
                    .await
                    .unwrap_or_else(|failure| Some(page(&failure)))
                    .ok_or("the server hung up")
            })
        });
        let mut connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .max_header_size(MAX_HEAD)
            .max_buf_size(MAX_BUFFER)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(self.connections.limit_reads(&mut *client)), service);
        let served = std::future::poll_fn(|context| connection.poll_without_shutdown(context)).await;
        let early = connection.into_parts().read_buf;
        if let (Err(cause), Some(Tunnel { target, .. })) = (&served, tunnel)
            && cause.is_parse()
            && !cause.is_parse_too_large()
            && self.rules().inspects(target)
        {
            self.refuse_other_protocol(target).await;
        }
        match (served, next.take()) {
            (Ok(()), Some(next)) => return Some((next, early)),
            // An idle connection just closes, or the client would take this for its next answer.
            (Err(cause), _) if cause.is_timeout() && !early.is_empty() => too_slow().send_to(client).await,

            (Err(cause), _) if !cause.is_parse() && !cause.is_timeout() => {
                return Some((AfterHttp::Reset, early));
            }
            _ => drop(timeout(CLIENT_TIMEOUT, client.shutdown()).await),
        }
        // Closing with input unread resets the connection, and the client would lose our answer.
        let _ = timeout(CLIENT_TIMEOUT / 10, tokio::io::copy(client, &mut tokio::io::sink())).await;
        None
    }
}

async fn first_byte(client: &TcpStream) -> Option<u8> {
    let mut byte = [0];
    timeout(CLIENT_TIMEOUT, client.peek(&mut byte))
        .await
        .ok()?
        .ok()
        .filter(|count| *count == 1)
        .map(|_| byte[0])
}

async fn join_upgraded(mut client: impl AsyncRead + AsyncWrite + Unpin, early: Bytes, server: OnUpgrade) {
    if let Ok(mut server) = server.await.map(TokioIo::new)
        && server.write_all(&early).await.is_ok()
    {
        let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    }
}

fn too_slow() -> Failure {
    Failure::new(
        StatusCode::REQUEST_TIMEOUT,
        format_args!("no whole request came within {} seconds", CLIENT_TIMEOUT.as_secs()),
    )
}

fn page(failure: &Failure) -> Answer {
    let mut answer = Response::new(Either::Right(Full::from(failure.body())));
    *answer.status_mut() = failure.status;
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    let need = failure.need.as_ref().and_then(|rule| rule.to_string().parse::<HeaderValue>().ok());
    answer.headers_mut().extend(need.map(|rule| (super::restrictions::NEED, rule)));
    answer
}
