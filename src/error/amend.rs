//! Amending an error on its way to the user, which init leaves to its supervisor.

use serde_json::{Value, json};

use super::{Error, Kind};

impl Error {
    pub fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn with_errno(self, errno: Option<i32>) -> Self {
        Self { errno, ..self }
    }

    /// Adds a second remedy, on a line of its own.
    pub fn alternative(self, other: &str) -> Self {
        let first = self.remedy.as_ref().map(|first| format!("{first}\n  ")).unwrap_or_default();
        self.remedy(first + other)
    }

    /// For `--json-errors`. The fields are a public interface. Add to them; never rename one.
    pub fn to_json(&self) -> Value {
        let kind = match self.kind {
            Kind::Refused => "refused",
            Kind::NotRunning => "not-running",
            Kind::NoWork => "no-work",
            Kind::Namespaces | Kind::IdMap | Kind::FirstUse | Kind::ProcMount | Kind::OverlayMount => {
                "unsupported"
            }
            Kind::System | Kind::InitDied | Kind::Mount | Kind::Terminal => "system",
        };
        json!({ "kind": kind, "errno": self.errno, "message": self.message, "remedy": self.remedy })
    }
}
