//! Connections that the command made straight to a host, and that the kernel has turned to our port.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::task::Poll;

use rustix::net::sockopt::{ip_original_dst, ipv6_original_dst};
use tokio::io::ReadBuf;
use tokio::net::TcpStream;

use super::restrictions::Restrictions;
use super::{Proxy, relay};
use crate::policy::host::{Host, Rule, Target};
use crate::policy::resolver::RESOLVER;

/// What the client dialled, unless that was the proxy.
pub fn dialled(client: &TcpStream) -> Option<SocketAddr> {
    let original =
        ip_original_dst(client).map(SocketAddr::V4).or_else(|_| ipv6_original_dst(client).map(Into::into));
    original.ok().filter(|address| !address.ip().is_loopback())
}

impl Proxy {
    /// Serves it as a tunnel that the client need not ask for, so every rule of a tunnel holds.
    pub(super) async fn serve_redirected(&'static self, client: TcpStream, dialled: SocketAddr) {
        if dialled == RESOLVER.into() {
            return self.serve_query_stream(client).await;
        }
        let target = Target { host: Host::Address(dialled.ip().to_canonical()), port: dialled.port() };
        let opened = {
            let restrictions = Restrictions::default();
            let mut opening = Box::pin(self.open_tunnel(&target, &restrictions));
            // The client takes itself for connected, and may send all that it has and end meanwhile.
            let (mut unsent, mut has_spoken) = (Some(relay::Unsent::new()), false);
            std::future::poll_fn(|context| {
                if !has_spoken
                    && let Poll::Ready(seen) = client.poll_peek(context, &mut ReadBuf::new(&mut [0]))
                {
                    has_spoken = true;
                    unsent.take_if(|_| !matches!(seen, Ok(1)));
                }
                opening.as_mut().poll(context)
            })
            .await
        };
        match opened {
            Ok(next) => self.carry(client, next, Default::default()).await,
            Err(_) => relay::reset_on_close(&client),
        }
    }

    /// Lets the command dial the addresses that a new rule allows.
    pub(super) fn add_routes(&self, rule: &Rule) {
        let is_for =
            |listener: &TcpListener, is_ipv4| listener.local_addr().is_ok_and(|it| it.is_ipv4() == is_ipv4);
        for range in rule.routes() {
            let listeners = self.redirected_to.iter();
            for listener in listeners.filter(|listener| is_for(listener, range.addr().is_ipv4())) {
                if let Err(cause) = crate::sys::routes::add_route(listener.as_fd(), range) {
                    tracing::warn!(
                        "only the proxy variables lead to {range}: {}",
                        crate::error::reason(cause)
                    );
                }
            }
        }
    }
}
