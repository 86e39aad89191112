//! The proxy's process, from its fork until it serves.

use std::os::fd::AsFd;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::Proxy;
use crate::confine::capabilities;
use crate::error::{Cannot, Result};
use crate::paths::inside::INSIDE_CERTIFICATES;
use crate::policy::credential_commands::CredentialCommands;
use crate::policy::egress::CERTIFICATE_VARIABLES;
use crate::policy::{Network, Policy};
use crate::protocol::blob;
use crate::protocol::channel::Channel;
use crate::sys::signal;

/// Whether the command needs a file of certificates from us.
pub fn brings_certificates(policy: &Policy) -> bool {
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    policy.authority.network.value == Network::Proxy
        && (!policy.authority.egress.credentials.is_empty()
            || policy.authority.egress.intercepted_hosts().next().is_some()
            || CERTIFICATE_VARIABLES.iter().chain(&["SSL_CERT_DIR"]).any(is_set)
            || std::path::Path::new(INSIDE_CERTIFICATES).exists())
}

/// Tells the supervisor whether it is ready, with the certificates as a blob, and waits for its sockets.
pub fn main(
    policy: &Policy,
    commands: &CredentialCommands,
    chained_as: Option<&str>,
    supervisor: Channel,
    renewer: Option<Channel>,
) -> Option<()> {
    let prepare = || {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("hide the proxy's memory")?;
        let proxy = Proxy::prepare(policy, commands, chained_as, renewer)?;
        let certificates = brings_certificates(policy).then(|| blob::pack(&proxy.certificates(policy)));
        // Ctrl-C is for the command, which may need the network to end in good order.
        signal::block_only(signal::Set::ALL);
        // From here on it reads what the command sends.
        capabilities::drop_bounding_set()?;
        proxy.confine()?;
        Ok((proxy, certificates.transpose().cannot("pass certificates on")?))
    };
    let _ = rustix::thread::set_name(c"sandbox-proxy");
    let (proxy, certificates) = match prepare() {
        Ok(prepared) => prepared,
        Err(error) => return supervisor.send(&Result::<()>::Err(error), &[]).ok(),
    };
    supervisor.send(&Result::<()>::Ok(()), certificates.as_ref().map(AsFd::as_fd).as_slice()).ok()?;
    drop(certificates);
    let (_, mut sockets) = supervisor.wait::<u8>(None)?;
    let Err(error) = proxy.run(supervisor, Channel(sockets.pop()?), sockets);
    tracing::error!("{error}");
    None
}
