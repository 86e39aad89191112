//! Normalised absolute paths.

pub mod inside;
mod map;
mod names;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::map::{PathMap, Tree};
use crate::text::show;

/// An absolute path without `.` or `..`, so that comparing names is comparing places.
///
/// That also lets it be compared as bytes. `Path` would parse it each time, which was a tenth of a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RealPath(PathBuf);

impl RealPath {
    /// Normalises by the text alone: the caller has dealt with links.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(PathBuf::new()).join(path)
    }

    /// None unless `text` is normalised already, and the kernel would take it.
    pub fn from_normal(text: &[u8]) -> Option<Self> {
        Some(Self::new(OsStr::from_bytes(text))).filter(|path| bytes(path) == text && is_usable(text))
    }

    /// Appends `path`, even if it is absolute.
    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        // With room for all of it, so that it is never moved.
        let room = self.0.as_os_str().len() + 1 + path.as_ref().as_os_str().len();
        let mut joined = Self(PathBuf::with_capacity(room));
        joined.0.as_mut_os_string().push(&self.0);
        joined.push(path.as_ref());
        joined
    }

    /// As `join`, in place.
    pub fn push(&mut self, path: &Path) {
        let mut text = std::mem::take(&mut self.0).into_os_string().into_vec();
        text.pop_if(|last| *last == b'/');
        for name in bytes(path).split(|&byte| byte == b'/') {
            match name {
                b"" | b"." => {}
                b".." => text.truncate(text.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
                _ => {
                    text.push(b'/');
                    text.extend_from_slice(name);
                }
            }
        }
        text.extend(text.is_empty().then_some(b'/'));
        self.0 = OsString::from_vec(text).into();
    }

    pub fn starts_with(&self, ancestor: impl AsRef<Path>) -> bool {
        let ancestor = ancestor.as_ref();
        let (own, other) = (bytes(&self.0), bytes(ancestor));
        match own.strip_prefix(other) {
            Some([] | [b'/', ..]) => true,
            _ => !is_tidy(other) && self.0.starts_with(ancestor),
        }
    }

    /// The path as seen from a descriptor of the root.
    pub fn relative(&self) -> &Path {
        match &self.0.as_os_str().as_bytes()[1..] {
            [] => Path::new("."),
            rest => Path::new(OsStr::from_bytes(rest)),
        }
    }
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// Whether no name in it is empty or `.`. The root is not tidy.
fn is_tidy(path: &[u8]) -> bool {
    !path.split(|&byte| byte == b'/').skip(1).any(|name| matches!(name, b"" | b"."))
}

const ABNORMAL: &str = "not a normal path";

/// Whether the kernel would take it.
fn is_usable(path: &[u8]) -> bool {
    path.len() < libc::PATH_MAX as usize && !path.contains(&0)
}

/// As an `OsString` is.
impl Serialize for RealPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !is_usable(bytes(&self.0)) {
            return Err(serde::ser::Error::custom(ABNORMAL));
        }
        self.0.as_os_str().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RealPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// An `OsString` that is read in one piece, and not byte by byte.
        #[derive(Deserialize)]
        enum Text<'a> {
            Unix(&'a [u8]),
        }
        let Text::Unix(text) = Text::deserialize(deserializer)?;
        Self::from_normal(text).ok_or_else(|| serde::de::Error::custom(ABNORMAL))
    }
}

impl Deref for RealPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for RealPath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl fmt::Display for RealPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(&self.0).fmt(f)
    }
}
