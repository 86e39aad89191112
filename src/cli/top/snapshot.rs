//! All that `top` shows, at one moment.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cli::ps;
use crate::client::Running;
use crate::client::requests::{self, Request};
use crate::error::Result;
use crate::policy::places::Places;
use crate::store::denials::Recent;

/// A run that does not answer delays every refresh by this much.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub sandboxes: Vec<Sandbox>,
    /// Oldest first.
    pub requests: Vec<Request>,
    /// What is missing from the rest, and why.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Sandbox {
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
        let (requests, unlisted) =
            requests::list_of(&running, |top| running.silent.iter().all(|(it, _)| it != top));
        let silent = running.silent.iter().chain(&unlisted);
        let warnings = silent.map(|(name, why)| format!("run {name} does not answer: {why}")).collect();
        Ok(Self { sandboxes: sandboxes.collect(), requests, warnings })
    }

    /// A public interface. Add fields; never rename one.
    pub fn json(&self) -> Value {
        let sandbox = |Sandbox { row, denials }: &Sandbox| {
            let mut fields = json!(row);
            fields["denials"] = json!(denials);
            fields
        };
        json!({
            "sandboxes": self.sandboxes.iter().map(sandbox).collect::<Value>(),
            "requests": self.requests.iter().map(Request::json).collect::<Value>(),
            "warnings": self.warnings,
        })
    }
}
