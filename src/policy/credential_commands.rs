//! Where credentials' commands and their helpers are found. They run unconfined while the sandbox does,
//! so it must have no say in that.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::iter::successors;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::egress::{Credential, Secret};
use super::trace::Tracer;
use super::{Access, Policy};
use crate::error::{Result, error};
use crate::paths::RealPath;

/// The lists of places from which a loader or an interpreter takes code.
const CODE_PATHS: [&str; 11] = [
    "BASH_ENV",
    "CLASSPATH",
    "GEM_HOME",
    "GEM_PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NODE_PATH",
    "PERL5LIB",
    "PYTHONHOME",
    "PYTHONPATH",
    "RUBYLIB",
];
/// These look for modules beside the script that they run, or beside their own file.
const LOAD_FROM_BESIDE: [&str; 2] = ["node", "python"];
/// How many scripts the kernel lets be each other's interpreters.
const MAX_INTERPRETERS: usize = 5;

/// It is settled once, before the sandbox runs.
#[derive(Clone, Default)]
pub struct CredentialCommands {
    /// The program that each first word stands for.
    programs: BTreeMap<OsString, PathBuf>,
    directories: Vec<RealPath>,
    /// The programs, their interpreters, the files that their arguments name, the places in [`CODE_PATHS`], and
    /// the routes of the links in `directories`.
    files: BTreeSet<RealPath>,
    /// The links for which a directory was taken off `PATH`.
    unsafe_entries: Vec<RealPath>,
    /// Those of [`CODE_PATHS`] that named a place which the sandbox can write, each with the rest of its places.
    pub cut_variables: Vec<(&'static str, OsString)>,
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
            // Guarding that one file would not do: an interpreter's modules lie around it.
            let lines: Vec<_> = successors(first_line(&program), |line| first_line(line.first()?))
                .take(MAX_INTERPRETERS)
                .collect();
            for path in lines.iter().filter_map(|line| line.first()).flat_map(|file| route(&tracer, file)) {
                if is_writable(policy, &path) {
                    return Err(complain(format!("the sandbox can write its interpreter, {path}"))
                        .remedy("--protect the directory that it is installed in, or use another"));
                }
                found.files.insert(path);
            }
            if lines.iter().flatten().chain([&program]).any(|word| loads_from_beside(word)) {
                let files = named_files(argv).chain([&*program]).flat_map(|file| route(&tracer, file));
                if let Some(directory) = files.map(|file| file.join("..")).find(|it| is_writable(policy, it))
                {
                    tracing::warn!(
                        "the credential for {target}: {secret} runs outside the sandbox, and may load modules from \
                         {directory}, which the sandbox can write\n  move it, or --protect that directory"
                    );
                }
            }
            found.programs.insert(argv[0].clone(), program);
        }
        if !found.programs.is_empty() {
            directories(policy).for_each(|directory| found.add_if_safe(policy, &tracer, directory));
            CODE_PATHS.into_iter().for_each(|name| found.cut_variable(policy, &tracer, name));
        }
        Ok(found)
    }

    fn cut_variable(&mut self, policy: &Policy, tracer: &Tracer, name: &'static str) {
        let Some(value) = std::env::var_os(name) else { return };
        let is_separator = |byte: &u8| *byte == b':' || *byte == b' ' && name == "LD_PRELOAD";
        let (safe, writable): (Vec<_>, Vec<_>) = (value.as_bytes().split(is_separator))
            .map(|place| (OsStr::from_bytes(place), route(tracer, OsStr::from_bytes(place).as_ref())))
            .partition(|(_, route)| !route.iter().any(|path| is_writable(policy, path)));
        let (places, routes): (Vec<_>, Vec<_>) = safe.into_iter().unzip();
        self.files.extend(routes.into_iter().flatten());
        self.cut_variables.extend((!writable.is_empty()).then(|| (name, places.join(OsStr::new(":")))));
    }

    /// What a command was kept from, which may be why it has failed.
    pub fn lack(&self) -> Option<String> {
        let directory =
            self.unsafe_entries.first().map(|entry| format!("its PATH lacks the directory of {entry}"));
        let place = || self.cut_variables.first().map(|(name, _)| format!("its {name} lacks a place"));
        directory.or_else(place).map(|lack| format!("{lack}, which the sandbox could change"))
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

/// The interpreter and its arguments, if `file` is a script.
fn first_line(file: &Path) -> Option<Vec<PathBuf>> {
    // The kernel reads no more than this.
    let (file, mut start) = (Path::new("/").join(file), Vec::new());
    File::open(file.is_file().then_some(file)?).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|byte| b"\n\0".contains(byte)).next()?;
    let words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    Some(words.map(|word| OsStr::from_bytes(word).into()).collect())
}

fn loads_from_beside(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().as_bytes();
    LOAD_FROM_BESIDE.iter().any(|known| name.starts_with(known.as_bytes()))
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
