//! Calls that no crate wraps safely. This is the only module that may use `unsafe`.
//!
//! Several invariants below rest on one fact: a process that has started a thread calls nothing here.
//! Only the proxy's starts any, for name lookups; `connect` and `check` let theirs end first.

#![allow(unsafe_code)]

pub mod cgroup;
pub mod descriptor;
pub mod entry;
pub mod environment;
pub mod exec;
pub mod inherited;
pub mod kernel;
mod libraries;
pub mod loopback;
pub mod middleware;
pub mod mount;
pub mod notifications;
pub mod notify;
pub mod poll;
pub mod process;
pub mod received;
pub mod routes;
pub mod runtime;
pub mod signal;
pub mod terminal;
mod terminal_modes;
pub mod user_namespace;
pub mod wake;
pub mod wipe;

use std::io;

fn check<T: Copy + Into<i64>>(returned: T) -> io::Result<T> {
    if returned.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

#[cfg(test)]
pub mod testing {
    pub mod libfuzzer;
}
