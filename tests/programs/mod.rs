//! Tests of other programs inside the sandbox. `scripts/test-programs` installs those and runs them.
//!
//! They are a module of `tests/sandbox`, whose harness they share. Each is marked `#[ignore]`, so that a
//! plain `cargo test` leaves it out.

mod agents;
mod agents_day;
mod agents_terminal;
mod claude_rules;
mod claude_subagents;
mod claude_terminal;
mod debuggers;
mod hosts;
mod inner_sandbox;
mod installs;
mod key_agents;
mod openclaw;
mod openclaw_gateway;
mod plain_clients;
mod proxy_clients;
mod runtimes;
mod terminal;
mod toolchains;
