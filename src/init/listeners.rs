//! Where callers reach init. Those inside may stall, flood or send anything.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{Shutdown, SocketFlags};
use rustix::process::{Resource, getrlimit};

use crate::protocol::call::{Call, Side};
use crate::protocol::channel::{Channel, Incoming};
use crate::protocol::untrusted::{close, shut};

#[derive(Default)]
pub struct Listeners {
    listeners: Vec<(OwnedFd, Side)>,
    /// Callers who have connected and not spoken.
    silent: VecDeque<(Channel, Side)>,
}

/// How many descriptors one kind of caller may make us hold: `most`, or a share of all that we can
/// have. The guards need the rest.
pub fn descriptor_share(most: u64) -> usize {
    getrlimit(Resource::Nofile).current.map_or(most, |limit| most.min(limit / 4)) as usize
}

impl Listeners {
    pub fn add(&mut self, listener: OwnedFd, side: Side) {
        self.listeners.push((listener, side));
    }

    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let silent = self.silent.iter().map(|(caller, _)| caller.as_fd());
        self.listeners.iter().map(|(fd, _)| fd.as_fd()).chain(silent)
    }

    /// The calls that have come, in order. A caller from inside can send nothing more afterwards, so
    /// its connection is safe to close, and to hand to another init.
    pub fn calls(&mut self) -> Vec<(Call, Channel, Side, Vec<OwnedFd>)> {
        for (listener, side) in &self.listeners {
            let caller = rustix::net::accept_with(listener, SocketFlags::CLOEXEC);
            self.silent.extend(caller.map(|caller| (Channel(caller), *side)));
        }
        // After this the caller's message is either here or fails to send, so none is lost.
        for (caller, _) in self.silent.iter().take(self.silent.len().saturating_sub(descriptor_share(64))) {
            let _ = rustix::net::shutdown(caller, Shutdown::Read);
        }
        let mut calls = Vec::new();
        for (caller, side) in std::mem::take(&mut self.silent) {
            match if side == Side::Above { caller.receive() } else { caller.receive_plain() } {
                Incoming::Message(call, fds) if side == Side::Above || !shut(&caller) => {
                    calls.push((call, caller, side, fds));
                }
                Incoming::Nothing => self.silent.push_back((caller, side)),
                Incoming::OtherVersion(_) => {
                    // Any message of ours tells the caller which version we speak.
                    let _ = caller.send(&(), &[]);
                    close(caller);
                }
                _ => close(caller),
            }
        }
        calls
    }
}
