//! The supervisor's end of the proxy.
//!
//! It has a process to itself so that no secret is in the memory that init is copied from, and so
//! that the network lives on while the supervisor is stopped.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use super::helper::Helper;
use super::renewer::Renewer;
use crate::error::{Cannot, Result, error};
use crate::policy::Policy;
use crate::policy::credential_commands::CredentialCommands;
use crate::policy::host_change::HostChange;
use crate::protocol::blob;
use crate::protocol::channel::Channel;
use crate::proxy::Order;

pub struct Proxy {
    /// Each `proxy::Report` comes on it.
    pub channel: Channel,
    pub commands: CredentialCommands,
    _process: Helper,
    _renewer: Option<Renewer>,
}

impl Proxy {
    /// Returns once the secrets are read and the ports taken. Also returns what the command is to trust,
    /// if that is not just the system's store. `chained_as` is the name of a sub-agent whose parent's
    /// proxy is its only way out.
    pub fn start(policy: &Policy, chained_as: Option<&str>) -> Result<(Self, Option<Vec<u8>>)> {
        for warning in policy.unchecked_pushes() {
            tracing::warn!("{warning}");
        }
        let commands = CredentialCommands::find(policy, crate::proxy::renewer::renewable(policy))?;
        let (renewer, to_renewer) = Renewer::start(policy, &commands)?.unzip();
        let (channel, theirs) = Channel::pair()?;
        let kept: Vec<_> =
            [2, theirs.as_raw_fd()].into_iter().chain(to_renewer.as_ref().map(Channel::as_raw_fd)).collect();
        let process = Helper::fork(&kept, || {
            crate::proxy::process::main(policy, &commands, chained_as, theirs, to_renewer)
        });
        let process = process.cannot("start the proxy")?;
        let (ready, fds) =
            channel.wait::<Result<()>>(None).ok_or_else(|| error!("the proxy ended before it was ready"))?;
        ready?;
        let certificates =
            fds.first().map(blob::unpack).transpose().cannot("read the proxy's certificates")?;
        tracing::debug!("started the proxy");
        Ok((Self { channel, commands, _process: process, _renewer: renewer }, certificates))
    }

    /// Hands over what came with `Event::Listening`.
    pub fn open(&self, sockets: &[OwnedFd]) -> Result<()> {
        self.channel
            .send(&0u8, &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
            .cannot("reach the proxy")
    }

    /// It answers with `Report::Changed`.
    pub fn change(&self, change: HostChange) -> Result<()> {
        self.channel.send(&Order::Change(change), &[]).cannot("reach the proxy")
    }

    /// It sends its last reports, and closes its channel. With `flush`, what the command sent last goes
    /// out first.
    pub fn ask_to_end(&self, flush: bool) {
        if !flush {
            let _ = self.channel.send(&Order::Abandon, &[]);
        }
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Write);
    }
}
