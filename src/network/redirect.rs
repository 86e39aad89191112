//! Leading plain TCP connections and DNS queries to the proxy, for programs that ignore its variables.
//!
//! The network still has only its loopback interface. Routes make the stand-in addresses and the allowed
//! ones reachable there, and NAT turns each connection to one of them to the proxy's port. So nothing
//! listens on the port that was dialled, and the command's own servers can have it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;

use ipnet::IpNet;
use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_ACCEPT, NF_DROP};

use super::nftables::{Batch, has_address, has_port, has_protocol, no_tracking, redirect, verdict};
use crate::error::{Cannot, Result};
use crate::policy::egress::PROXY;
use crate::policy::resolver::{OWN_ADDRESSES, RESOLVER, STAND_INS};
use crate::protocol::plan::Redirection;
use crate::sys::routes::{add_address, add_route};

/// Returns the socket at which DNS queries arrive. The rules come first: without them a route would lead to
/// the command's own servers.
pub fn set_up(redirection: &Redirection) -> Result<UdpSocket> {
    let [own_v4, own_v6] = OWN_ADDRESSES;
    let queries = UdpSocket::bind(PROXY).cannot("listen for DNS queries")?;
    rules(own_v4, redirection).commit().cannot("add NAT rules to a private network")?;
    let routes = redirection.routes.iter().filter_map(|&(address, bits)| IpNet::new(address, bits).ok());
    let routes: Vec<_> = routes.chain([STAND_INS.into()]).collect();
    let route = |socket: &UdpSocket, own: IpAddr| {
        let mut ranges = routes.iter().filter(|range| range.addr().is_ipv4() == own.is_ipv4());
        add_address(socket.as_fd(), own)?;
        ranges.try_for_each(|range| add_route(socket.as_fd(), *range))
    };
    route(&queries, own_v4).cannot("add routes to a private network")?;
    // The host may have no IPv6. Only a rule that is an IPv6 address needs it.
    let _ = UdpSocket::bind((Ipv6Addr::LOCALHOST, 0))
        .and_then(|socket| rules(own_v6, redirection).commit().and_then(|()| route(&socket, own_v6)));
    Ok(queries)
}

fn rules(own: IpAddr, redirection: &Redirection) -> Batch {
    // The offsets are those of the source and the destination in the IP header.
    let (family, [from, to], loopback, own) = match own {
        IpAddr::V4(own) => (libc::NFPROTO_IPV4, [12, 16], vec![127], own.octets().to_vec()),
        IpAddr::V6(own) => {
            (libc::NFPROTO_IPV6, [8, 24], Ipv6Addr::LOCALHOST.octets().to_vec(), own.octets().to_vec())
        }
    };
    let query = |resolver: Ipv4Addr| {
        let address = has_address(to, &resolver.octets());
        vec![address, has_protocol(IPPROTO_UDP), has_port(RESOLVER.port()), redirect(PROXY.port())]
    };
    let resolvers =
        [*RESOLVER.ip()].into_iter().chain(redirection.resolves_on_loopback.then_some(Ipv4Addr::LOCALHOST));
    let mut translation: Vec<_> = resolvers.filter(|_| family == libc::NFPROTO_IPV4).map(query).collect();
    translation.extend([
        vec![has_address(to, &loopback), verdict(NF_ACCEPT)],
        vec![has_address(to, &own), verdict(NF_ACCEPT)],
        vec![has_protocol(IPPROTO_TCP), redirect(PROXY.port())],
        // So that sending it fails at once. It would get no answer.
        vec![verdict(NF_DROP)],
    ]);
    // The command's connections to its own servers would fill the kernel's table of connections.
    let local = vec![
        has_address(from, &loopback),
        has_address(to, &loopback),
        has_protocol(IPPROTO_TCP),
        no_tracking(),
    ];

    let mut batch = Batch::new();
    batch.add_table(family);
    batch.add_chain(family, "filter", libc::NF_IP_PRI_RAW, &[local]);
    batch.add_chain(family, "nat", libc::NF_IP_PRI_NAT_DST, &translation);
    batch
}
