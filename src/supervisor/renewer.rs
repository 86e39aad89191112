//! The supervisor's end of the process that runs credentials' commands again.

use std::os::fd::AsRawFd;
use std::time::SystemTime;

use rustix::process::Signal;

use super::helper::Helper;
use crate::error::{Cannot, Result};
use crate::policy::Policy;
use crate::policy::credential_commands::CredentialCommands;
use crate::protocol::channel::Channel;
use crate::proxy::renewer;

pub struct Renewer(Helper);

impl Renewer {
    /// None if no credential has a command. The channel is for the proxy.
    pub fn start(policy: &Policy, commands: &CredentialCommands) -> Result<Option<(Self, Channel)>> {
        if renewer::renewable(policy).next().is_none() {
            return Ok(None);
        }
        let started = SystemTime::now();
        let (for_proxy, theirs) = Channel::pair()?;
        let kept = [2, theirs.as_raw_fd()];
        let process = Helper::fork(&kept, || renewer::main(policy, commands, started, theirs));
        Ok(Some((Self(process.cannot("start the renewer of credentials")?), for_proxy)))
    }
}

impl Drop for Renewer {
    /// Ends a command that is still running. The renewer is not reaped yet, so its id is still its group's.
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(self.0.pid(), Signal::KILL);
    }
}
