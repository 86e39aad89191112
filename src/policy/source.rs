//! Who asked for each entry of a policy.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Where an entry came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// The program itself, for the stated reason.
    Rule(Cow<'static, str>),
    Profile(Cow<'static, str>),
    Flag(Cow<'static, str>),
    /// Another tool's file.
    Foreign(Cow<'static, str>),
}

impl Source {
    pub fn rule(reason: &'static str) -> Self {
        Self::Rule(reason.into())
    }

    pub fn parent() -> Self {
        Self::rule("the parent")
    }

    pub fn ceiling() -> Self {
        Self::rule("the ceiling")
    }

    pub fn live_grant() -> Self {
        Self::rule("sandbox-run grant")
    }

    /// Of a read-only live grant inside a writable entry. It stays writable, and is inherited read-only.
    pub fn read_only_grant() -> Self {
        Self::rule("held before sandbox-run grant --ro")
    }

    /// The same, of a live grant that names the writable entry itself.
    pub fn read_only_grant_of_entry() -> Self {
        Self::rule("listed before sandbox-run grant --ro")
    }

    /// Of a writable exception in a key store that was approved for reading. A sub-agent writes there only if
    /// it writes in the grant around the store.
    pub fn wider_grant() -> Self {
        Self::rule("the grant around its key store")
    }

    /// See [`super::relayed`].
    pub fn relayed() -> Self {
        Self::rule("approved for a sub-agent")
    }

    /// Of an exception that a live grant makes to its guards.
    pub fn held_before() -> Self {
        Self::rule("held before a live grant")
    }

    pub fn key_store() -> Self {
        Self::rule("a key store")
    }

    /// Whether the entry has its write access only from one around it, and so must be narrowed with that one.
    pub fn is_repeated(&self) -> bool {
        *self == Self::read_only_grant() || *self == Self::wider_grant()
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self, Self::Foreign(_))
    }

    /// Any other profile goes by its file's path.
    pub fn is_built_in_profile(&self) -> bool {
        matches!(self, Self::Profile(name) if !name.contains('/'))
    }

    pub fn is_base(&self) -> bool {
        matches!(self, Self::Profile(name) if name == "base")
    }

    pub fn is_flag(&self) -> bool {
        matches!(self, Self::Flag(_))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(text) | Self::Flag(text) | Self::Foreign(text) => crate::text::show(&**text).fmt(f),
            Self::Profile(name) => write!(f, "profile {}", crate::text::show(&**name)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sourced<T> {
    pub value: T,
    pub source: Source,
}

impl<T> Sourced<T> {
    pub fn by_default(value: T) -> Self {
        Self { value, source: Source::rule("default") }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub entry: String,
    pub reason: String,
    pub source: Source,
}
