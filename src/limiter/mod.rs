//! The process that puts sub-agents in cgroups of their own. It runs on the host with the user's rights,
//! because a sandbox that could reach the cgroup files could freeze its own init. The top-level supervisor
//! starts it when the first sub-agent asks.
//!
//! An init asks with its `Limits` and a connection that it has made, by which the kernel tells us who it
//! is. It gets a `Result<()>` there, with a connection for its supervisor. That one gets the `Findings`
//! when it sends `()`, and the cgroup is removed when it hangs up.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags};

use crate::cgroup::limits::Limits;
use crate::cgroup::{Cgroup, Place};
use crate::error::{Cannot, Result, error};
use crate::protocol::channel::{Channel, Incoming, decode};
use crate::protocol::untrusted;
use crate::sys::{poll, signal};

pub const REMEDY: &str = "it takes cgroup v2, and a systemd user session (loginctl enable-linger), a unit with \
                          Delegate=yes, or a cgroup of this user's with those controllers";

/// `top` is the cgroup of the top-level run, if that has one. Returns when every init has gone, also if
/// the supervisor was killed, and leaves no cgroup behind.
pub fn main(inits: &Channel, top: Option<&Path>) -> u8 {
    let _ = rustix::thread::set_name(c"sandbox-limits");
    signal::block_only(signal::Set::ALL);
    // Out of the job, whose stop or death must not keep us from clearing up.
    let _ = rustix::process::setsid();
    // Declared first, so that it is dropped after the cgroups in it.
    let mut place = None;
    let mut held: Vec<(Channel, Cgroup)> = Vec::new();
    loop {
        let channels = held.iter().map(|(supervisor, _)| supervisor).chain([inits]);
        poll::wait(&mut channels.map(|from| PollFd::new(from, PollFlags::IN)).collect::<Vec<_>>(), None);
        let is_over = |(supervisor, cgroup): &mut (Channel, Cgroup)| match supervisor.receive_plain() {
            Incoming::Message((), _) => supervisor.send(&cgroup.findings(), &[]).is_err(),
            other => !matches!(other, Incoming::Nothing),
        };
        held.extract_if(.., is_over).for_each(|(supervisor, _)| untrusted::close(supervisor));
        match inits.receive::<Vec<u8>>() {
            Incoming::Message(limits, mut fds) => {
                let Some(init) = fds.pop().map(Channel) else { continue };
                let ours: Vec<_> = held.iter().map(|(_, cgroup)| cgroup.path()).chain(top).collect();
                let limits = decode(&limits).cannot("read the request for limits");
                match limits.and_then(|limits| admit(&init, &limits, &ours, &mut place)) {
                    Ok(admitted) => held.push(admitted),
                    Err(error) => drop(init.send(&Result::<()>::Err(error), &[])),
                }
            }
            Incoming::Nothing => {}
            Incoming::Closed | Incoming::OtherVersion(_) => return 0,
        }
    }
}

fn admit(
    init: &Channel,
    limits: &Limits,
    ours: &[&Path],
    place: &mut Option<Place>,
) -> Result<(Channel, Cgroup)> {
    let pid = rustix::net::sockopt::socket_peercred(init).cannot("tell who asks for limits")?.pid;
    // Once it has gone, its id may be another process's.
    if poll::is_hung_up(init) {
        return Err(error!("the sub-agent has ended"));
    }
    let cgroup = Cgroup::for_sub_agent(pid, limits, ours, place).map_err(|why| {
        let flags: Vec<_> =
            limits.controllers().iter().map(|name| format!("--{}", name.replace("cpu", "cpus"))).collect();
        let error = error!("cannot enforce {} for a sub-agent: {why}", flags.join(", "));
        error
            .remedy(REMEDY)
            .alternative("where the run is alone in its cgroup, give the top-level run a limit too")
    })?;
    let (supervisor, theirs) = Channel::pair()?;
    init.send(&Result::<()>::Ok(()), &[theirs.as_fd()]).cannot("reach the sub-agent's init")?;
    Ok((supervisor, cgroup))
}
