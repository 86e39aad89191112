//! Calls on a live sandbox, from the host or from the sandbox that started it.

pub mod attach;
pub mod console;
pub mod copy;
pub mod enter;
pub mod exec;
pub mod own_path;
pub mod requests;
mod running;
mod streams;
pub mod usage;

pub use self::running::{Found, Running, live_policy};
