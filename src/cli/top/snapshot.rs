//! All that `top` shows, at one moment.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cli::ps;
use crate::client::Running;
use crate::error::Result;
use crate::policy::places::Places;
use crate::store::denials::Recent;

/// A run that does not answer delays every refresh by this much.
const PATIENCE: Duration = Duration::from_secs(3);

/// A public interface, as `top --json`. Add fields; never rename one.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub sandboxes: Vec<Sandbox>,
    /// What is missing from the rest, and why.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Sandbox {
    #[serde(flatten)]
    pub row: ps::Row,
    /// The latest first.
    pub denials: Vec<Recent>,
}

impl Snapshot {
    /// It changes nothing, so it can be killed at any point.
    pub fn take(places: &Places) -> Result<Self> {
        let running = Running::without_search(places)?.search(PATIENCE)?;
        let rows = running.sandboxes.iter().zip(ps::rows(&running.sandboxes));
        let sandboxes = rows.map(|(found, row)| {
            let denials = (!found.is_waiting).then(|| running.store.recent_denials(&found.description.route));
            Sandbox { row, denials: denials.unwrap_or_default() }
        });
        let warnings = running.silent.iter().map(|(name, why)| format!("run {name} does not answer: {why}"));
        Ok(Self { sandboxes: sandboxes.collect(), warnings: warnings.collect() })
    }
}
