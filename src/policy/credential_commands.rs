//! Where credentials' commands and their helpers are found. They run unconfined while the sandbox does,
//! so it must have no say in that.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::egress::{Credential, Secret};
use super::trace::Tracer;
use super::{Access, Policy};
use crate::error::{Result, error};
use crate::paths::RealPath;

/// It is settled once, before the sandbox runs.
#[derive(Clone, Default)]
pub struct CredentialCommands {
    /// The program that each first word stands for.
    programs: BTreeMap<OsString, PathBuf>,
    directories: Vec<RealPath>,
    /// The programs, the files that their arguments name, and the routes of the links in `directories`.
    files: BTreeSet<RealPath>,
    /// The links for which a directory was taken off `PATH`.
    pub unsafe_entries: Vec<RealPath>,
}

impl CredentialCommands {
    /// Fails if the sandbox could change one of the commands.
    pub fn find<'a>(policy: &Policy, credentials: impl Iterator<Item = &'a Credential>) -> Result<Self> {
        let (mut found, tracer) = (Self::default(), Tracer::default());
        for Credential { target, secret, .. } in credentials {
            let Secret::Command(argv) = secret else { continue };
            let complain = |why| error!("the credential for {target}: cannot run {secret}: {why}");
            let program = program(policy, &argv[0]).ok_or_else(|| {
                complain("it is in no directory of PATH that the sandbox cannot write".to_owned())
            })?;
            for path in named_files(argv).chain([&*program]).flat_map(|file| route(&tracer, file)) {
                if is_writable(policy, &path) {
                    return Err(complain(format!("the sandbox can write {path}")));
                }
                found.files.insert(path);
            }
            found.programs.insert(argv[0].clone(), program);
        }
        if !found.programs.is_empty() {
            directories(policy).for_each(|directory| found.add_if_safe(policy, &tracer, directory));
        }
        Ok(found)
    }

    /// Any entry of a directory may be run as a helper, so none may lead to what the sandbox can write.
    fn add_if_safe(&mut self, policy: &Policy, tracer: &Tracer, directory: RealPath) {
        // One that cannot be listed could hold anything.
        let Ok(entries) = tracer.children(&directory) else { return };
        let mut linked = Vec::new();
        for (name, kind) in entries.into_iter().filter(|(_, kind)| !kind.is_dir()) {
            let entry = directory.join(name);
            let start = linked.len();
            linked.extend(kind.is_symlink().then(|| route(tracer, &entry)).into_iter().flatten());
            if linked[start..].iter().chain([&entry]).any(|path| is_writable(policy, path)) {
                return self.unsafe_entries.push(entry);
            }
        }
        self.files.extend(linked);
        self.directories.push(directory);
    }

    pub fn program(&self, word: &OsStr) -> Option<&Path> {
        self.programs.get(word).map(PathBuf::as_path)
    }

    /// The commands' `PATH`.
    pub fn search_path(&self) -> OsString {
        std::env::join_paths(self.directories.iter().map(|directory| directory.as_os_str()))
            .expect("none holds a colon")
    }

    /// Refuses a live grant of `path` if, with it, the sandbox could change what a command runs.
    pub fn admit_grant(&self, path: &RealPath, widened: &Policy) -> Result<()> {
        let is_helper = |path: &&RealPath| {
            !path.is_dir() && self.directories.iter().any(|directory| path.parent() == Some(&**directory))
        };
        let mut used = self.directories.iter().chain(&self.files).chain(Some(path).filter(is_helper));
        match used.find(|used| is_writable(widened, used)) {
            Some(used) => {
                Err(error!("a credential's command runs outside the sandbox, and could run code from {used}")
                    .remedy("grant it read-only, or at launch"))
            }
            None => Ok(()),
        }
    }
}

/// The file that a command's first word names. The command runs in `/`.
pub(super) fn program(policy: &Policy, word: &OsStr) -> Option<PathBuf> {
    if word.as_encoded_bytes().contains(&b'/') {
        return Some(Path::new("/").join(word));
    }
    let is_program = |path: &PathBuf| {
        path.is_file() && rustix::fs::access(path.as_path(), rustix::fs::Access::EXEC_OK).is_ok()
    };
    directories(policy).map(|directory| directory.to_path_buf().join(word)).find(is_program)
}

pub(super) fn named_files(argv: &[OsString]) -> impl Iterator<Item = &Path> {
    argv.iter().map(Path::new).filter(|word| word.is_absolute() && word.is_file())
}

pub(super) fn route(tracer: &Tracer, file: &Path) -> Vec<RealPath> {
    tracer.trace(&RealPath::new("/"), file).into_route().collect()
}

pub(super) fn is_writable(policy: &Policy, path: &Path) -> bool {
    policy.verdict(path).access() == Some(Access::Write)
}

/// The directories of `PATH` that the sandbox cannot write. It may be able to change a link, so they are
/// given by their real paths.
fn directories(policy: &Policy) -> impl Iterator<Item = RealPath> {
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let listed: Vec<_> = std::env::split_paths(&search).filter(|directory| directory.is_absolute()).collect();
    let mut seen = BTreeSet::new();
    listed
        .into_iter()
        .filter_map(|directory| directory.canonicalize().ok())
        .filter(move |real| !real.as_os_str().as_encoded_bytes().contains(&b':') && seen.insert(real.clone()))
        .map(RealPath::new)
        .filter(|real| !is_writable(policy, real))
}
