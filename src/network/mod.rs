//! The process that prepares a sandbox's network for the proxy, which cannot enter it. Init forks it with
//! `CAP_NET_ADMIN` and `CAP_NET_BIND_SERVICE` alone, and it has ended before the command starts.

mod nftables;
mod redirect;

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};

use crate::error::{Cannot, Result, error};
use crate::protocol::channel::Channel;
use crate::protocol::messages::Event;
use crate::protocol::plan::{Plan, Redirection};
use crate::sys;

/// Tells `init` how it went. Our end of that channel then goes to the proxy, and init's to the spawner.
pub fn main(init: &Channel, supervisor: &Channel, plan: &Plan, proc: &OwnedFd) -> Option<()> {
    let set_up = || {
        let listeners = listen(plan.proxy_ports.as_deref().unwrap_or_default())?;
        // A sub-agent's plan could leave us in its parent's network, which is not ours to change.
        let redirection = plan.redirection.as_ref().filter(|_| plan.own_network);
        let _ = redirection.map(|_| free_low_ports(proc));
        // Without it the run goes on with the proxy variables alone. `doctor` says why.
        let queries = redirection.and_then(|wanted| redirect::set_up(wanted).ok());
        let queries = queries.iter().map(AsFd::as_fd);
        let sockets: Vec<_> =
            listeners.iter().map(AsFd::as_fd).chain(queries).chain([init.as_fd()]).collect();
        supervisor.send(&Event::Listening, &sockets).cannot("reach the supervisor")
    };
    init.send(&set_up(), &[]).ok()
}

/// Tries the redirection in a network of its own.
pub fn try_redirection() -> Result<()> {
    let (ours, theirs) = Channel::pair()?;
    let attempt = || {
        let raised = sys::loopback::raise().cannot("bring up the loopback interface");
        let outcome = raised.and_then(|()| redirect::set_up(&Redirection::default()).map(drop));
        u8::from(theirs.send(&outcome, &[]).is_err())
    };
    let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET;
    let pid = sys::process::fork(namespaces, &[theirs.as_raw_fd()], attempt).cannot("create namespaces")?;
    drop(theirs);
    let _ = rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty());
    ours.wait(None).map_or_else(|| Err(error!("the trial ended without an answer")), |(outcome, _)| outcome)
}

/// Lets the command, which has no capabilities, listen below port 1024 in this network.
fn free_low_ports(proc: &OwnedFd) -> rustix::io::Result<usize> {
    let (setting, flags) = ("sys/net/ipv4/ip_unprivileged_port_start", OFlags::WRONLY | OFlags::CLOEXEC);
    rustix::io::write(rustix::fs::openat(proc, setting, flags, Mode::empty())?, b"0")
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
