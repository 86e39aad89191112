//! What a sandbox may do, as plain data in which every entry knows where it came from.
//!
//! Nothing in this module changes the system.

pub mod addition;
mod authority;
pub mod catalog;
pub mod ceiling;
pub mod change;
pub mod credential_commands;
pub mod egress;
pub mod environment;
pub mod excess;
pub mod expand;
pub mod filter;
mod gap;
pub mod git;
pub mod git_data;
pub mod git_guards;
pub mod git_index;
pub mod glob;

pub mod guards;
pub mod host;
pub mod host_change;
pub mod ignored;
mod java_trust;
pub mod launchers;
pub mod limits;
pub mod mask;
pub mod narrow;
pub mod netrc;

pub mod placeholders;
pub mod places;
pub mod plan;
pub mod profile;
pub mod relayed;
pub mod resolve;
pub mod resolver;
pub mod root_only;
mod source;
mod tool_variables;
pub mod trace;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::authority::{Authority, Verdict};
pub use self::gap::Gap;
pub use self::source::{Skipped, Source, Sourced};
use crate::paths::{PathMap, RealPath};
pub use crate::protocol::plan::Access;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub authority: Authority,
    pub options: RunOptions,
}

/// What a running sandbox holds, for its sub-agents, its logs and `explain`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Held {
    pub policy: Policy,
    pub gaps: Vec<Gap>,
    /// The names of the sandboxes that lead to it, and last its own.
    pub route: Vec<String>,
    /// The process id of the top-level supervisor.
    pub runner: u32,
}

/// How a command is run. No parent or ceiling bounds these, so nothing here may give access.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunOptions {
    /// The profiles that were asked for, by name.
    pub profiles: Vec<String>,
    /// Runs with the same name here share their private home and `/tmp`.
    pub session: Option<String>,
    pub shared_slots: Option<SharedSlots>,
    /// Names in the private home and `/tmp` that are not work.
    pub scratch: Vec<String>,
    /// Directories of the private home that become caches if the run makes them.
    pub lazy_caches: PathMap<Source>,
    /// Which of its parent's grants a sub-agent asks for. They are then narrowed like any others.
    pub inherit_grants: Sourced<Inherit>,
    /// A sub-agent has asked for all of its parent's hosts, so it gets those that `grant` adds too.
    pub inherits_hosts: bool,
    /// The grants that it holds only because they were approved for a sub-agent.
    pub relayed: PathMap<relayed::Displaced>,
    /// Entries that were asked for and are not in force.
    pub skipped: Vec<Skipped>,
    pub unmet: Unmet,
    /// The repository of a working directory that is a linked worktree or a submodule.
    pub repository: Option<RealPath>,
    /// The protected paths that get a placeholder while they are absent.
    pub placeholders: PathMap<placeholders::Shape>,
    /// The `alert` paths that were found to be absent, so that a launch need not look again.
    #[serde(skip)]
    pub absent_alerts: BTreeSet<RealPath>,
}

/// What was asked for and is lacking on this host. Another host may have it, so [`excess`] counts it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unmet {
    pub grants: PathMap<Grant>,
    /// Grants that lead nowhere, such as those that name an unset variable, as they are written.
    pub entries: Vec<Sourced<(OsString, Access)>>,
    /// Unset variables that `env.set` would expand.
    pub variables: Vec<Sourced<String>>,
    pub netrc_hosts: Vec<Sourced<String>>,
}

impl Unmet {
    fn add_entry(&mut self, text: &OsStr, access: Access, source: &Source) {
        self.entries.push(Sourced { value: (text.to_owned(), access), source: source.clone() });
    }
}

impl Policy {
    pub fn empty(profiles: Vec<String>, home: RealPath) -> Self {
        let options = RunOptions {
            profiles,
            session: None,
            shared_slots: None,
            scratch: Vec::new(),
            lazy_caches: PathMap::new(),
            inherit_grants: Sourced::by_default(Inherit::Write),
            inherits_hosts: false,
            relayed: PathMap::new(),
            skipped: Vec::new(),
            unmet: Unmet::default(),
            repository: None,
            placeholders: PathMap::new(),
            absent_alerts: BTreeSet::new(),
        };
        Self { authority: Authority::empty(home), options }
    }

    /// Whether a parent or the ceiling has narrowed it.
    pub fn is_bounded(&self) -> bool {
        self.authority.depth > 0 || self.authority.variables.at_most.is_some()
    }

    /// Resolves a path that we are to open on the host. Fails at a link that a sandbox can write, because
    /// the command could have pointed it at any file.
    pub fn follow_trusted_links(
        &self,
        tracer: &trace::Tracer,
        path: &Path,
    ) -> crate::error::Result<RealPath> {
        let trace = tracer.trace(&RealPath::new("/"), path);
        let is_agent_link = |link: &&RealPath| matches!(self.verdict(link), Verdict::Granted(_, grant) if grant.access == Access::Write);
        match trace.links.iter().map(|(link, _)| link).find(is_agent_link) {
            Some(link) => Err(crate::error::error!(
                "the link {link}, which a sandbox can write, leads {} to {}",
                crate::text::show(path),
                trace.real
            )
            .remedy("if you mean it, name that path")),
            None => Ok(trace.real),
        }
    }

    /// Notes that something was asked for and is not in force.
    pub fn skip(&mut self, entry: impl fmt::Display, reason: impl fmt::Display, source: &Source) {
        self.options.skipped.push(Skipped {
            entry: entry.to_string(),
            reason: reason.to_string(),
            source: source.clone(),
        });
    }

    /// As [`Self::skip`], and warns: the entry is another tool's restriction, which its user counts on.
    fn give_up(&mut self, entry: impl fmt::Display, reason: &str, source: &Source) {
        tracing::warn!("{entry} ({source}) is not enforced: {reason}");
        self.skip(entry, reason, source);
    }

    /// Whether this sandbox mounts an overlay, as against sharing its parent's or having none.
    pub fn has_own_overlay(&self) -> bool {
        self.authority.copy_on_write.value && self.authority.copy_on_write.source != Source::parent()
    }

    /// Whether the run needs the proxy's process, for allowed hosts or for forwarded ports.
    pub fn needs_proxy(&self) -> bool {
        self.authority.network.value == Network::Proxy
            || self.authority.network.value == Network::None && self.authority.egress.has_ports()
    }

    /// Whether writes to `path` go to an overlay.
    pub fn holds_back(&self, path: &Path) -> bool {
        self.authority.copy_on_write.value && self.held_back().any(|top| path.starts_with(top))
    }

    /// The directories that `--cow` covers.
    pub fn held_back(&self) -> impl Iterator<Item = &RealPath> {
        [&self.authority.working_dir.value].into_iter().chain(&self.options.repository)
    }

    /// The repository outside the working directory that gets an overlay too, so that commits are held back.
    pub fn overlaid_repository(&self) -> Option<&RealPath> {
        let is_writable = |path: &&RealPath| self.verdict(path).access() == Some(Access::Write);
        self.options.repository.as_ref().filter(|path| self.has_own_overlay() && is_writable(path))
    }

    /// The directories that hold the caches.
    pub fn cache_directories(&self) -> impl Iterator<Item = RealPath> {
        self.authority
            .grants
            .iter()
            .filter(|(_, grant)| grant.is_cache())
            .filter_map(|(path, _)| self.cache_of(path))
    }

    /// The directory that holds the cache which is at `path` inside.
    pub fn cache_of(&self, path: &RealPath) -> Option<RealPath> {
        Some(
            self.authority
                .project_store
                .as_ref()?
                .join("cache")
                .join(path.strip_prefix(&self.authority.home).unwrap_or(path)),
        )
    }

    /// The directory that holds the cache at `path`, if that has copies of `home.settings` files. They are
    /// written before the launch, so a cache that is not kept is a dot entry of the run's home, and no tmpfs.
    pub fn directory_of_settings(&self, path: &RealPath, run_dir: &RealPath) -> Option<RealPath> {
        let grant = self.authority.grants.get(path).filter(|grant| grant.is_cache_or_scratch())?;
        self.authority
            .home_copies
            .iter()
            .find(|(place, copy)| copy.settings.is_some() && place.parent() == Some(path))?;
        let name = || format!("home/.cache-{}", crate::text::digest(path.as_os_str().as_encoded_bytes()));
        self.cache_of(path).filter(|_| grant.is_cache()).or_else(|| Some(run_dir.join(name())))
    }

    /// The copy that `file` is a link to inside.
    pub fn copy_of_settings(&self, file: &RealPath) -> Option<&RealPath> {
        let is_of_file = |copy: &HomeCopy| copy.settings.as_ref().is_some_and(|it| it.file == *file);
        let (place, _) = self.authority.home_copies.iter().find(|(_, copy)| is_of_file(copy))?;
        (self.verdict(&file.join("..")).access() == Some(Access::Write)).then_some(place)
    }

    /// What the command can do at `path`, and the entry that decides it.
    pub fn verdict(&self, path: &Path) -> Verdict<'_> {
        self.authority.verdict(path)
    }

    /// The most that the command can hand on at `path`, its own directories included.
    pub fn reach(&self, path: &Path) -> Option<Access> {
        self.authority.reach(path)
    }
}

/// A file of the private home that starts as a copy of one of the host's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HomeCopy {
    /// The host's file.
    pub seed: RealPath,
    /// Whether changes go back to `seed`. Otherwise they are kept in the project's store.
    pub is_written_back: bool,
    /// For an entry of `home.settings`, whose copy lies in a cache instead.
    pub settings: Option<Settings>,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The name by which the agent opens it. If the copy is elsewhere, this is a link to it inside.
    pub file: RealPath,
    /// The keys that all projects share.
    pub login: Vec<String>,
    /// A JSON object of values that hold in place of the host's.
    pub set: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub access: Access,
    pub role: Role,
    pub source: Source,
}

impl Grant {
    fn private(which: Private) -> Self {
        Self { access: Access::Write, role: Role::Private(which), source: Source::rule("the sandbox") }
    }

    pub fn is_cache(&self) -> bool {
        self.role == Role::Private(Private::Cache)
    }

    /// A cache is scratch in a run that keeps none.
    fn is_cache_or_scratch(&self) -> bool {
        matches!(self.role, Role::Private(Private::Cache | Private::Scratch))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// From the built-in `base`. A root caller reads these as any other user would.
    System,
    /// The working directory and `paths.*`.
    Work,
    Home,
    Socket,
    Device,
    Private(Private),
}

/// The private directories that every sandbox has, besides its home.
const PRIVATE: [(&str, Private); 3] =
    [("/tmp", Private::Tmp), ("/var/tmp", Private::Scratch), ("/dev/shm", Private::Scratch)];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sink {
    File(RealPath),
    Journal,
}

/// A limit on how many top-level runs with the same key go on at once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedSlots {
    pub key: String,
    pub count: u32,
}

/// A directory that the sandbox has to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Private {
    Home,
    Tmp,
    /// In memory, and never kept.
    Scratch,
    /// Kept for the project.
    Cache,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Network {
    /// A private loopback and nothing else.
    None,
    /// The same, and a proxy that leads to the allowed hosts.
    Proxy,
    /// The host's network.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    Full,
    Landlock,
}

/// Which denials are reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Watching {
    Nothing,
    Writes,
    Everything,
}

/// How a sub-agent gets its parent's working directory and grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Inherit {
    Write,
    Read,
    None,
}

impl Inherit {
    pub fn access(self) -> Option<Access> {
        match self {
            Self::Write => Some(Access::Write),
            Self::Read => Some(Access::Read),
            Self::None => None,
        }
    }
}

/// The name by which users know a value of one of the enums above.
pub fn name_of(value: &impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
}

/// What `explain` gives as the source of the guards that no profile or flag can lift.
pub const OWN_CONFIG: &str = "sandbox-run's configuration";
pub const OWN_STATE: &str = "sandbox-run's state";

/// The source of the guard on a file in a directory of `paths.programs`.
const BESIDE_PROGRAMS: &str = "it lies beside programs, and may be a secret";

/// The source of the guard on a file that the policy was read from.
const PROFILE_IN_USE: &str = "a profile in use";
