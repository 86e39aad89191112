//! Which variables the command gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use serde::{Deserialize, Serialize};

use super::places::INSIDE_BIN;
use super::{Policy, Source, Sourced, glob};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Variables {
    pub inherit: Vec<Sourced<String>>,
    pub set: BTreeMap<String, Sourced<OsString>>,
}

impl Variables {
    /// The entry that passes `name` on.
    pub fn inherits(&self, name: &OsStr) -> Option<&Source> {
        let entry = self.inherit.iter().rev().find(|entry| glob::matches(entry.value.as_ref(), name));
        entry.map(|entry| &entry.source)
    }
}

pub type Environment = BTreeMap<OsString, Sourced<OsString>>;

/// The command's variables, taken from ours.
pub fn build(policy: &Policy) -> Environment {
    let mut env = Environment::new();
    crate::sys::environment::for_each(|name, value| {
        if let Some(source) = policy.variables.inherits(name) {
            env.entry(name.into()).or_insert_with(|| Sourced { value: value.into(), source: source.clone() });
        }
    });
    let ours = |value: &OsStr| Sourced { value: value.to_owned(), source: Source::rule("the sandbox") };
    env.insert("HOME".into(), ours(policy.home.as_os_str()));
    env.insert("TMPDIR".into(), ours("/var/tmp".as_ref()));
    env.extend(policy.variables.set.iter().map(|(name, value)| (name.into(), value.clone())));
    env.insert("PWD".into(), ours(policy.working_dir.value.as_os_str()));

    let path = &mut env.entry("PATH".into()).or_insert_with(|| ours(DEFAULT_PATH.as_ref())).value;
    if std::env::split_paths(path).next().is_none_or(|first| first.as_os_str() != INSIDE_BIN) {
        *path = [INSIDE_BIN.as_ref(), path.as_os_str()].join(OsStr::new(":"));
    }

    // git will not commit with an author alone, and a delegate often has no configuration file.
    for part in ["NAME", "EMAIL"] {
        if let Some(author) = env.get(OsStr::new(&format!("GIT_AUTHOR_{part}"))).cloned() {
            env.entry(format!("GIT_COMMITTER_{part}").into()).or_insert(author);
        }
    }
    env
}
