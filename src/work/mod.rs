//! The work of runs that have ended: rescued from the private home and `/tmp`, or held back by an
//! overlay. `docs/work.md` describes the store's format.
//!
//! | Step | Files |
//! |---|---|
//! | Finding a run and its layers | `kept`, `parts`, `record`, `layer` |
//! | Reading its own changes | `overlay`, `rescued`, `bases`, `ledger`, `format1` |
//! | Merging them with the host's | `scope`, `plan`, `merge`, `moves`, `git/` |
//! | Writing, and going back | `apply`, `undo`, `edits`, `transaction`, `history`, `recovery`, `interruption` |
//! | Holding back what would make the host's git run a command | `arming/` |

pub mod apply;
mod arming;
mod bases;
mod edits;
mod format1;
#[cfg(test)]
mod fuzz;
mod git;
mod history;
pub mod inline;
mod interruption;
mod kept;
mod launch;
mod layer;
mod ledger;
mod merge;
mod moves;
mod overlay;
mod parts;
pub mod patch;
mod plan;
mod record;
mod recovery;
mod remove;
mod rescued;
mod scope;
mod transaction;
mod tree;
pub mod undo;
mod version;

pub use self::arming::GitGuard;
pub use self::interruption::then_allow_signals;
pub use self::kept::{KeptRun, Loaded, Shelf};
pub use self::layer::{Change, Layer, Repository, Work};
pub use self::ledger::Base;
pub use self::merge::OnConflict;
pub use self::plan::conflicts;
pub use self::record::Record;
pub use self::scope::Scope;
pub use self::version::{Version, are_same};

/// What the store needs of this module.
pub const CALLBACKS: crate::store::Callbacks =
    crate::store::Callbacks { holds_changes: launch::holds_changes, after_kill: arming::end_after_kill };
