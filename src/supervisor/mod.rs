//! The host side of a run: the process that the user started. It has the user's rights. For a
//! sub-agent it is a process of the parent's command, and is as confined as that.
//!
//! It makes every decision, hands init a plan, and then stands in for the command: signals, the
//! terminal, logs and reports.

mod alerts;
mod approver;
mod asking;
pub mod capacity;
pub mod console;
mod denials;
pub mod descriptors;
pub mod diagnose;
mod grants;
mod handover;
pub mod helper;
pub mod hint;
mod id_map;
mod init;
pub mod job_control;
mod launch;
mod limits;
mod log;
mod mount_points;
pub mod owner;
pub mod parent;
pub mod patience;
mod proxy;
mod relay;
mod renewer;
pub mod report;
mod reporter;
mod run;
mod sandbox;
pub mod stderr;
mod supervise;
pub mod terminal;

pub use self::denials::{Need, Needs};
pub use self::init::Init;
pub use self::run::Outcome;
pub use self::sandbox::Sandbox;
