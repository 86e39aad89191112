//! The plan, and the messages between processes.
//!
//! Each message is one datagram of a stated size that starts with [`VERSION`]. What is larger travels
//! beside it as a [`blob`].

pub mod asynchronous;
pub mod blob;
pub mod call;
pub mod channel;
pub mod console;
pub mod dial;
pub mod exec;
pub mod job;
pub mod log;
pub mod messages;
pub mod outbox;
pub mod plan;
pub mod untrusted;

/// Raise this with any change to a type that is sent, the policy included: a sandbox outlives an
/// upgrade of the program, and its init must be able to tell that it is being misunderstood.
pub const VERSION: u8 = 2;
