//! The process that prepares a sandbox's network for the proxy, which cannot enter it. Init forks it with
//! `CAP_NET_ADMIN` and `CAP_NET_BIND_SERVICE` alone, and it has ended before the command starts.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::AsFd;

use crate::error::{Cannot, Result};
use crate::protocol::channel::Channel;
use crate::protocol::messages::Event;
use crate::protocol::plan::Plan;

/// Tells `init` how it went. Our end of that channel then goes to the proxy, and init's to the spawner.
pub fn main(init: &Channel, supervisor: &Channel, plan: &Plan) -> Option<()> {
    let set_up = || {
        let listeners = listen(plan.proxy_ports.as_deref().unwrap_or_default())?;
        let sockets: Vec<_> = listeners.iter().map(AsFd::as_fd).chain([init.as_fd()]).collect();
        supervisor.send(&Event::Listening, &sockets).cannot("reach the supervisor")
    };
    init.send(&set_up(), &[]).ok()
}

/// Listens where the command will connect.
fn listen(ports: &[(u16, bool)]) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for &(port, has_ipv6) in ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        listeners.push(listener.cannot(format_args!("listen on port {port} inside"))?);
        // The host may have no IPv6.
        listeners.extend(has_ipv6.then(|| TcpListener::bind((Ipv6Addr::LOCALHOST, port)).ok()).flatten());
    }
    listeners
        .iter()
        .try_for_each(|listener| rustix::net::listen(listener, libc::SOMAXCONN))
        .cannot("listen inside")?;
    Ok(listeners)
}
