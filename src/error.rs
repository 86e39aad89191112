//! The one error type: what failed, on which path, why, and what to do about it.

mod amend;

use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What code decides by. The text is for people alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// The input is bad, or the policy forbids it.
    Refused,
    /// A system call failed, and no kind below says more.
    System,
    /// The sandbox that was named is not running.
    NotRunning,
    /// Init has gone without a word.
    InitDied,
    // The steps of a launch for which the supervisor knows remedies.
    Namespaces,
    IdMap,
    /// The first use of a new namespace, which is where AppArmor and containers object.
    FirstUse,
    ProcMount,
    OverlayMount,
    Mount,
    /// The run that was named has left no work.
    NoWork,
    /// No pseudo-terminal could be made.
    Terminal,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub kind: Kind,
    pub errno: Option<i32>,
    message: String,
    remedy: Option<String>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: Kind::Refused, errno: None, message: message.into(), remedy: None }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "\n  {remedy}"))
    }
}

/// Builds an [`Error`] from a format string.
macro_rules! error {
    ($($format:tt)*) => { $crate::error::Error::new(format!($($format)*)) };
}
pub(crate) use error;

/// The system's words for an error, without the number that `io::Error` appends.
pub fn reason(error: impl Into<io::Error>) -> String {
    let error = error.into();
    match error.raw_os_error() {
        Some(code) => nix::errno::Errno::from_raw(code).desc().to_owned(),
        None => error.to_string(),
    }
}

/// Turns a system error into "cannot ACTION: REASON".
pub trait Cannot<T>: Sized {
    fn cannot_at(self, kind: Kind, action: impl fmt::Display) -> Result<T>;

    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.cannot_at(Kind::System, action)
    }
}

impl<T, E: Into<io::Error>> Cannot<T> for Result<T, E> {
    fn cannot_at(self, kind: Kind, action: impl fmt::Display) -> Result<T> {
        self.map_err(Into::into).map_err(|cause: io::Error| Error {
            kind,
            errno: cause.raw_os_error(),
            ..error!("cannot {action}: {}", reason(cause))
        })
    }
}
