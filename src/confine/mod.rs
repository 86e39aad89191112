//! Taking rights away from a process: capabilities, Landlock and seccomp.

pub mod capabilities;
pub mod filter;
pub mod landlock;
pub mod observed;
pub mod scopes;
pub mod seccomp;
