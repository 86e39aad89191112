//! The project's copies of the `home.settings` files, which an agent writes in ordinary use, and which can
//! make the host run code.
//!
//! A copy lies in a cache, so the runs of a project share it, and a kill loses nothing. The host's file is
//! never written. Its changes are merged into the copy at each launch. So is the login that a run of any
//! project has made, which is kept beside the projects' caches.

pub(super) mod document;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::document::{Format, merge, pick};
use super::home_copies::{REPLACED, read_if_present, stage};
use super::{Run, Store, is_placeholder, make_private, open_directory};
use crate::error::{Cannot, Result, reason};
use crate::paths::RealPath;
use crate::policy::{HomeCopy, Policy, Settings};
use crate::text::{digest, random_name};

/// In a project's store, what each copy would hold if no run of the project had changed it.
const BASES: &str = "settings";
/// In the cache directory.
const LOGINS: &str = "logins";

/// The login keys of one file.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Login {
    /// As the host had them. If it changes one, that is the later login.
    host: Option<Value>,
    sandbox: Option<Value>,
}

struct Copy<'a> {
    policy: &'a Policy,
    place: &'a RealPath,
    seed: &'a RealPath,
    settings: &'a Settings,
}

fn copies(policy: &Policy) -> impl Iterator<Item = Copy<'_>> {
    policy.authority.home_copies.iter().filter_map(move |(place, HomeCopy { seed, settings, .. })| {
        Some(Copy { policy, place, seed, settings: settings.as_ref()? })
    })
}

impl Store {
    /// Brings the copies up to date, before a run starts.
    pub fn refresh_settings(&self, policy: &Policy, run: &Run) -> Result<()> {
        copies(policy).try_for_each(|copy| {
            copy.refresh(self, run).cannot(format_args!("copy {} into the sandbox", copy.settings.file))
        })
    }

    /// Hands the logins that a run has made on to other projects. After a kill, its project's next run does.
    pub fn share_logins(&self, policy: &Policy, run: &Run) {
        let is_kept = policy.authority.project_store.is_some();
        for copy in copies(policy).filter(|copy| is_kept && copy.login_file(self).is_some()) {
            if let Err(cause) = copy.refresh(self, run) {
                tracing::warn!("cannot keep the login in {}: {}", copy.settings.file, reason(cause));
            }
        }
    }
}

impl Copy<'_> {
    /// A sub-agent has its parent's login already.
    fn login_file(&self, store: &Store) -> Option<RealPath> {
        let is_shared = self.policy.authority.depth == 0 && !self.settings.login.is_empty();
        let directory = store.cache_directories.first().filter(|_| is_shared)?;
        Some(RealPath::new(directory).join(LOGINS).join(name_for(&self.settings.file)))
    }

    fn refresh(&self, store: &Store, run: &Run) -> io::Result<()> {
        let Some(directory) = self.policy.directory_of_settings(&self.place.join(".."), &run.path) else {
            return Ok(());
        };
        let (project_store, login_file) =
            (self.policy.authority.project_store.as_ref(), self.login_file(store));
        let _lock = project_store.map(|project_store| lock(&project_store.join(".."))).transpose()?;
        make_private(&directory)?;
        let opened = open_directory(CWD, &*directory)?;
        let (name, format) = (self.place.file_name().unwrap_or_default(), Format::of(&self.settings.file));
        let base_file =
            project_store.map(|project_store| project_store.join(BASES).join(name_for(self.place)));
        let keys = &self.settings.login;

        let hosts_bytes = if is_placeholder(self.seed) { None } else { read(CWD, self.seed)? };
        let hosts = hosts_bytes.as_deref().map(|bytes| format.parse(bytes));
        let login: Login = load(login_file.as_ref())?;
        let with_login = merge(login.host.as_ref(), login.sandbox.as_ref(), hosts.as_ref());
        // A file that cannot be parsed is shown as it is, so that the agent names the mistake.
        let set = self.settings.set.as_deref().filter(|_| with_login.as_ref().is_none_or(Value::is_object));
        let wanted = merge(None, with_login.as_ref(), set.map(serde_json::from_str).transpose()?.as_ref());

        // It may be a link that a command has left, or the mount point of an earlier run.
        let own_bytes = read(&opened, name.as_ref()).or_else(|_| {
            write(&opened, name.as_ref(), None).map(|()| None).map_err(|cause| {
                io::Error::other(format!("{} is in the way: {}", directory.join(name), reason(cause)))
            })
        })?;
        let own = own_bytes.as_deref().map(|bytes| format.parse(bytes));
        let base: Option<Value> = load(base_file.as_ref())?;
        // A copy that is missing, or that a kill has left half written, starts afresh.
        let is_whole = own.as_ref().is_some_and(|own| own.is_object() || matches!(format, Format::Text));
        let merged =
            if is_whole { merge(base.as_ref(), own.as_ref(), wanted.as_ref()) } else { wanted.clone() };

        if merged != own {
            if let Some((bytes, project_store)) = own_bytes.zip(project_store).filter(|_| own != base) {
                let within = self.place.strip_prefix(&self.policy.authority.home);
                replace(&project_store.join(REPLACED).join(within.unwrap_or(self.place.relative())), &bytes)?;
            }
            // The host's own bytes have its comments.
            let rendered = || merged.as_ref().map(|merged| format.render(merged).map(Into::into)).transpose();
            write(&opened, name.as_ref(), if merged == hosts { hosts_bytes } else { rendered()? })?;
        }

        let Some(base_file) = base_file else { return Ok(()) };
        let mut new_base = wanted.clone();
        if let Some(login_file) = login_file.filter(|_| merged.as_ref().is_none_or(Value::is_object)) {
            let new = Login { host: pick(hosts.as_ref(), keys), sandbox: pick(merged.as_ref(), keys) };
            new_base = merge(pick(wanted.as_ref(), keys).as_ref(), new.sandbox.as_ref(), wanted.as_ref());
            save_if_changed(&login_file, &login, &new)?;
        }
        save_if_changed(&base_file, &base, &new_base)
    }
}

fn name_for(path: &RealPath) -> String {
    digest(path.as_os_str().as_bytes())
}

/// Keeps other launches from merging with the same old versions.
fn lock(directory: &RealPath) -> io::Result<OwnedFd> {
    make_private(directory)?;
    let opened = open_directory(CWD, &**directory)?;
    rustix::fs::flock(&opened, FlockOperation::LockExclusive)?;
    Ok(opened)
}

fn read(directory: impl AsFd, name: &Path) -> io::Result<Option<Vec<u8>>> {
    Ok(read_if_present(directory, name)?.map(|(bytes, _)| bytes))
}

/// Replaces or removes a file in a directory that a command can write, and so follows no link.
fn write(directory: &OwnedFd, name: &Path, bytes: Option<Vec<u8>>) -> io::Result<()> {
    let Some(bytes) = bytes else { return Ok(rustix::fs::unlinkat(directory, name, AtFlags::empty())?) };
    let draft = format!(".sandbox-run-{}", random_name());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    File::from(rustix::fs::openat(directory, &draft, flags, Mode::RUSR | Mode::WUSR)?).write_all(&bytes)?;
    Ok(rustix::fs::renameat(directory, &draft, directory, name)?)
}

/// One of our own records. Without it, the host's file wins.
fn load<T: Default + DeserializeOwned>(file: Option<&RealPath>) -> io::Result<T> {
    let bytes = file.map(|file| read(CWD, file)).transpose()?.flatten();
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
}

fn save_if_changed<T: PartialEq + Serialize>(file: &RealPath, old: &T, new: &T) -> io::Result<()> {
    if old == new { Ok(()) } else { replace(file, &serde_json::to_vec(new)?) }
}

fn replace(file: &RealPath, bytes: &[u8]) -> io::Result<()> {
    Ok(stage(file, bytes)?.persist(file).map(drop)?)
}
