//! A Linux sandbox for AI agents and their sub-agents. `docs/architecture.md` is the map.

#![cfg_attr(not(test), no_main)]

mod adapters;
mod cgroup;
mod cli;
mod client;
mod confine;
mod error;
mod file;
#[cfg(test)]
mod fuzz;
mod inbox;
mod init;
mod limiter;
mod logger;
mod mounts;
mod network;
mod observer;
mod paths;
mod policy;
mod protocol;
mod proxy;
mod spawner;
mod store;
mod supervisor;
mod sys;
mod text;
mod transfer;
mod work;

fn start() -> u8 {
    spawner::relaunch::take_over().unwrap_or_else(cli::main)
}

sys::entry::entry!(start);
