//! Holding back the logins in an agent's `auth.json` that can name a command.
//!
//! The file must stay writable, because a token is renewed in it. But for a login of the type `wellknown`,
//! opencode loads settings and plugins from that login's URL, and Pi runs a key that starts with `!`. So
//! those that are new are taken out when the run ends, and the whole file is kept beside it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::error::reason;
use crate::paths::RealPath;
use crate::policy::trace::Tracer;
use crate::policy::{Access, Policy, Role};
use crate::text::{random_name, show};

const MAX_BYTES: u64 = 16 << 20;

type Logins = BTreeMap<String, Value>;

#[derive(Serialize, Deserialize)]
pub struct CheckedLogins {
    file: RealPath,
    /// Such logins at launch, each as [`identity`] gives it.
    known: Vec<String>,
    /// Of its bytes at launch. A file that is unchanged stays, whether or not we can parse it.
    digest: Option<[u8; 32]>,
    /// Where it led at launch, if it was a link.
    link: Option<std::ffi::OsString>,
}

impl CheckedLogins {
    /// Notes each such file that a run of `policy` can write.
    pub fn of(policy: &Policy) -> impl Iterator<Item = Self> {
        let grants = policy.authority.grants.iter();
        let directories = grants.filter(|(path, grant)| {
            // A variable can give Pi's directory any name, and a parent or the ceiling any source.
            let is_pis = || policy.authority.protected.marks().contains_key(&path.join("trust.json"));
            grant.access == Access::Write
                && grant.role == Role::Home
                && (path.ends_with("opencode") || path.ends_with(".pi/agent") || is_pis())
        });
        // A user with several accounts may have made it a link.
        let files = directories
            .flat_map(|(directory, _)| Tracer::default().trace(directory, "auth.json").into_route());
        files.filter(|file| policy.verdict(file).access() == Some(Access::Write)).map(|file| {
            let bytes = read(&file).ok();
            let logins = bytes.as_deref().and_then(|bytes| parse(bytes).ok()).unwrap_or_default();
            let known = logins.iter().filter_map(|(name, login)| identity(name, login));
            let (digest, link) = (bytes.as_deref().map(digest), fs::read_link(&file).ok().map(Into::into));
            Self { known: known.collect(), digest, link, file }
        })
    }

    pub fn directory(&self) -> RealPath {
        self.file.join("..")
    }

    /// Returns the warning, if there was anything to hold back.
    pub fn hold_back(&self) -> Option<String> {
        let file = &self.file;
        if self.link.is_some() && self.link == fs::read_link(file).ok().map(Into::into) {
            return None;
        }
        let bytes = read(file);
        if bytes.as_ref().is_ok_and(|bytes| Some(digest(bytes)) == self.digest) {
            return None;
        }
        let (what, rest) = match bytes.and_then(|bytes| parse(&bytes)) {
            Ok(mut logins) => {
                let is_new = |name: &String, login: &mut Value| {
                    identity(name, login).is_some_and(|identity| !self.known.contains(&identity))
                };
                let new: Vec<_> = logins.extract_if(.., is_new).collect();
                let (name, login) = new.first()?;
                let effect = if loads_settings(login) {
                    "makes opencode load plugins from"
                } else {
                    "runs a command for"
                };
                (format!("a new login that {effect} {}", show(name)), Some(logins))
            }
            Err(cause) => (format!("what cannot be checked ({})", reason(cause)), None),
        };
        let held = file.join(format!("../auth.json.held-back-{}", random_name()));
        let replace = || -> io::Result<()> {
            let mut new = tempfile::Builder::new().prefix(".sandbox-run-").tempfile_in(file.join(".."))?;
            new.write_all(&serde_json::to_vec_pretty(&rest.unwrap_or_default())?)?;
            new.as_file().sync_data()?;
            fs::rename(file, &held)?;
            Ok(new.persist(file).map(drop)?)
        };
        Some(match replace() {
            Ok(()) => format!("held back from {file}: {what}\n  if that is yours, put {held} in its place"),
            Err(cause) => format!("{file} holds {what}, and cannot be mended: {}; check it", reason(cause)),
        })
    }
}

fn loads_settings(login: &Value) -> bool {
    login["type"] == "wellknown"
}

fn has_command(value: &Value) -> bool {
    match value {
        Value::String(text) => text.starts_with('!'),
        Value::Object(members) => members.values().any(has_command),
        _ => false,
    }
}

/// What must stay the same in a login that can run code. None: it cannot.
fn identity(name: &str, login: &Value) -> Option<String> {
    match has_command(login) {
        // All of it, because it can also set the command's variables.
        true => Some(crate::text::digest(format!("{name}\0{login}").as_bytes())),
        false => loads_settings(login).then(|| name.to_owned()),
    }
}

fn digest(bytes: &[u8]) -> [u8; 32] {
    Sha256::digest(bytes).into()
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    match crate::file::read_regular(rustix::fs::CWD, file, MAX_BYTES) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => Ok(read?.0),
    }
}

/// An error: it may hold such a login. JavaScript takes some JSON that we do not.
fn parse(bytes: &[u8]) -> io::Result<Logins> {
    let has = |part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
    let may_hold_one = has(b"\\") || has(b"wellknown") || has(b"\"!");
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if may_hold_one { Ok(serde_json::from_slice(text)?) } else { Ok(Logins::new()) }
}
