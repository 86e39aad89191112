//! The process that runs a credential's command again. It is unconfined, so it reads nothing but a
//! host's name from the proxy, and decides by itself how often a command may run.

use std::io::{self, Read};
use std::process::Child;
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior};
use serde::{Deserialize, Serialize};

use super::renewal::has_passed;
use super::secret;
use crate::error::{Result, error};
use crate::policy::credential_commands::CredentialCommands;
use crate::policy::egress::{Credential, Secret};
use crate::policy::host::Target;
use crate::policy::{Network, Policy};
use crate::protocol::channel::Channel;
use crate::sys::poll;

/// The sandbox can draw a 401 whenever it likes. So a command runs for one this many times in a row, and
/// then once in each interval.
const BURST: u32 = 3;
const INTERVAL: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(60);
/// What fits into a message, and more than servers take in a header.
const MAX_HEADER_BYTES: usize = 16 * 1024;

#[derive(Serialize, Deserialize)]
pub enum Renewed {
    Header(Vec<u8>),
    Failed(String),
}

/// The credentials that this run's proxy holds, and has from a command.
pub fn renewable(policy: &Policy) -> impl Iterator<Item = &Credential> {
    let is_on = policy.authority.network.value == Network::Proxy;
    let credentials = policy.authority.egress.credentials.iter().map(|held| &held.value);
    credentials.filter(move |held| is_on && !held.is_parents && matches!(held.secret, Secret::Command(_)))
}

struct Schedule {
    last_run: SystemTime,
    /// Each run for a 401 moves this on by an interval.
    booked_until: Instant,
}

impl Schedule {
    fn book(&mut self, lifetime: Option<Duration>, now: Instant) -> bool {
        if !has_passed(lifetime, self.last_run) {
            let booked_until = self.booked_until.max(now) + INTERVAL;
            if booked_until > now + INTERVAL * BURST {
                return false;
            }
            self.booked_until = booked_until;
        }
        self.last_run = SystemTime::now();
        true
    }
}

/// Serves until the proxy has ended, and then ends all that the commands left.
pub fn main(
    policy: &Policy,
    commands: &CredentialCommands,
    started: SystemTime,
    proxy: Channel,
) -> Option<()> {
    let _ = rustix::thread::set_name(c"sandbox-renewer");
    set_dumpable_behavior(DumpableBehavior::NotDumpable).ok()?;
    // A command must not prompt on the terminal that the sandbox is using.
    rustix::process::setsid().ok()?;
    // The proxy dies with the supervisor. We outlive both for a moment, to end our process group.
    rustix::process::set_parent_process_death_signal(None).ok()?;
    let schedule = || Schedule { last_run: started, booked_until: Instant::now() };
    let mut credentials: Vec<_> = renewable(policy).map(|credential| (credential, schedule())).collect();
    while let Some((target, _)) = proxy.wait::<Target>(None)
        && let Some((credential, schedule)) = credentials.iter_mut().find(|(own, _)| own.target == target)
    {
        let header = match schedule.book(credential.lifetime.map(|lifetime| lifetime.0), Instant::now()) {
            true => renew(credential, commands, &proxy),
            false => Err(error!(
                "its command has run {BURST} times in a row, so it now runs at most every {} seconds",
                INTERVAL.as_secs()
            )),
        };
        let answer = header.map_or_else(|why| Renewed::Failed(why.to_string()), Renewed::Header);
        if proxy.send(&answer, &[]).is_err() {
            break;
        }
    }
    rustix::process::kill_current_process_group(Signal::KILL).ok()
}

fn renew(credential: &Credential, commands: &CredentialCommands, proxy: &Channel) -> Result<Vec<u8>> {
    let (_, value) = secret::header(credential, commands, |child| output_in_time(child, proxy))?;
    if value.len() > MAX_HEADER_BYTES {
        return Err(error!("its new secret is longer than {} KiB", MAX_HEADER_BYTES >> 10));
    }
    Ok(value.as_bytes().to_vec())
}

/// Gives up at the timeout, and when the proxy ends.
fn output_in_time(child: &mut Child, proxy: &Channel) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + TIMEOUT;
    let (mut stdout, mut output) = (child.stdout.take(), Vec::new());
    while Instant::now() < deadline && !poll::is_hung_up(proxy) {
        let Some(pipe) = &mut stdout else {
            if child.try_wait()?.is_some() {
                return Ok(output);
            }
            std::thread::sleep(Duration::from_millis(5));
            continue;
        };
        let mut fds = [PollFd::new(pipe, PollFlags::IN), PollFd::new(proxy, PollFlags::empty())];
        poll::wait(&mut fds, Some(deadline));
        if !fds[0].revents().is_empty() {
            let mut buffer = [0; 4096];
            match pipe.read(&mut buffer)? {
                0 => stdout = None,
                // Only the first line counts.
                count if output.len() <= MAX_HEADER_BYTES => output.extend(&buffer[..count]),
                _ => {}
            }
        }
    }
    child.kill()?;
    Err(io::Error::other(format!("it did not end within {} seconds", TIMEOUT.as_secs())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_a_command_runs_once_in_each_interval() {
        let start = Instant::now();
        let mut schedule = Schedule { last_run: SystemTime::now(), booked_until: start };
        let runs = (0..100).filter(|second| schedule.book(None, start + Duration::from_secs(*second)));
        assert_eq!(runs.collect::<Vec<_>>(), [0, 1, 2, 30, 60, 90]);
        assert!(schedule.book(Some(Duration::ZERO), start));
    }
}
