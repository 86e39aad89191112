//! Telling where a sandbox may have written, in this run or in an earlier one. A link or a script there
//! must not choose what is granted.

use std::cell::{OnceCell, RefCell};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Resolver;
use crate::paths::{PathMap, RealPath};
use crate::policy::places::{AGENT_LOGINS, Places};
use crate::policy::trace::Trace;
use crate::policy::{Access, Grant, Role};

const CHECKOUTS: &[&str] = &[".git", ".hg", ".jj"];
const MANIFESTS: &[&str] = &["package.json", "pyproject.toml", "Cargo.toml", "go.mod"];

pub struct Projects<'a> {
    places: &'a Places,
    /// The working directory, even if it is read-only, and the writable grants.
    writable: Vec<RealPath>,
    /// For each directory that was looked at, whether it is the top of one.
    known: RefCell<PathMap<bool>>,
    has_notes: OnceCell<bool>,
}

impl<'a> Resolver<'a> {
    /// As the grants now stand.
    pub(super) fn projects(&self) -> Projects<'a> {
        let authority = &self.policy.authority;
        let is_writable =
            |grant: &Grant| grant.access == Access::Write && !matches!(grant.role, Role::Private(_));
        let writable = authority.grants.iter().filter(|(_, grant)| is_writable(grant)).map(|(path, _)| path);
        let working_dir =
            Some(&authority.working_dir.value).filter(|path| authority.grants.contains_key(*path));
        Projects::new(self.places, writable.chain(working_dir).cloned())
    }
}

impl<'a> Projects<'a> {
    pub fn new(places: &'a Places, writable: impl Iterator<Item = RealPath>) -> Self {
        Self { places, writable: writable.collect(), known: RefCell::default(), has_notes: OnceCell::new() }
    }

    /// The top of the project, or other place that sandboxes write, which `directory` is or lies in.
    pub fn around(&self, directory: &RealPath) -> Option<RealPath> {
        if let Some(top) = self.writable.iter().find(|top| directory.starts_with(top)) {
            return Some(top.clone());
        }
        // A home that is a checkout of dotfiles does not make a project of all that is in it.
        let candidates = directory.ancestors().take_while(|above| !self.places.home.real.starts_with(above));
        candidates
            .map(RealPath::new)
            .find(|above| *self.known.borrow_mut().entry(above.clone()).or_insert_with(|| self.is_top(above)))
    }

    /// Why `trace` cannot be trusted, if it cannot.
    pub fn planted_link(&self, trace: &Trace) -> Option<String> {
        let (link, _) = trace.links.iter().find(|(link, _)| self.may_have_written(link))?;
        Some(format!("the link {link}, which a sandbox can write, leads it to {}", trace.real))
    }

    pub fn may_have_written(&self, file: &RealPath) -> bool {
        self.around(&file.join("..")).is_some() || self.is_newer_than_a_grant(file)
    }

    /// Whether it was made or changed since an earlier run was given a directory above it.
    fn is_newer_than_a_grant(&self, file: &RealPath) -> bool {
        let changed =
            |path: &Path| rustix::fs::lstat(path).ok().map(|stat| (stat.st_ctime, stat.st_ctime_nsec));
        *self.has_notes.get_or_init(|| self.places.write_notes().exists())
            && file
                .ancestors()
                .filter_map(|above| changed(&self.places.write_note(above)))
                .any(|granted| changed(file).is_none_or(|changed| changed >= granted))
    }

    pub fn is_checkout(&self, directory: &RealPath) -> bool {
        self.has(directory, CHECKOUTS)
    }

    fn has(&self, directory: &RealPath, names: &[&str]) -> bool {
        names.iter().any(|name| self.places.tracer.lstat(&directory.join(name)).is_ok())
    }

    fn is_top(&self, directory: &RealPath) -> bool {
        let places = self.places;
        let is_agents = |login: &&str| places.home.real.join(login).parent() == Some(directory);
        let has_caches = |root: &RealPath| places.tracer.lstat(&project_store(root, directory)).is_ok();
        if directory.ends_with("node_modules/.bin")
            || AGENT_LOGINS.iter().any(is_agents)
            || places.own_directories().contains(directory)
            || places.cache_directories().iter().map(RealPath::new).any(|root| has_caches(&root))
        {
            return true;
        }
        if places.is_hidden_in_home(directory) {
            // Version managers are installed by `git clone`, and other tools have a manifest of their own.
            return self.is_checkout(directory) && !self.has(directory, &["shims", "versions"]);
        }
        let is_installed = directory.iter().any(|name| name == "node_modules")
            || directory.file_name().is_some_and(has_version);
        self.is_checkout(directory) || !is_installed && self.has(directory, MANIFESTS)
    }
}

/// Whether it is named as an unpacked release is, such as `zig-0.14.1`.
pub fn has_version(name: &OsStr) -> bool {
    name.as_bytes().windows(3).any(|three| matches!(three, [b'0'..=b'9', b'.', b'0'..=b'9']))
}

/// Where the caches and copies of `project` are kept below `root`.
pub fn project_store(root: &RealPath, project: &RealPath) -> RealPath {
    let hash = crate::text::digest(project.as_os_str().as_bytes());
    let name = project.file_name().unwrap_or_default().to_string_lossy();
    let label: String = name.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
    root.join(format!("{label}-{hash}"))
}
