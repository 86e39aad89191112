//! The profile format. Flags are turned into the same shape.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::egress::{CredentialTable, Published};
use super::filter::{RefGlob, RequestRule};
use super::host::Rule;
use super::limits::{Cpus, Size, Timeout};
use super::{Access, Gap, Inherit, Isolation, Network, SharedSlots, Source, Sourced};
use crate::error::{Result, error};
use crate::text::{nearest, show};

/// A sandbox-run profile.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    /// One line for `profile list`.
    pub description: Option<String>,
    /// Profiles to apply first. An entry with a `/` is a file, relative to this one.
    pub extends: Vec<Text>,
    /// Lists to empty before this profile adds to them.
    pub reset: Vec<List>,
    /// The working directory, unless `--cwd` overrides it.
    pub working_dir: Option<Text>,
    /// How the working directory is granted.
    pub working_dir_access: Option<Access>,
    /// If not empty, where `--cwd` may point.
    pub working_dir_roots: Vec<Text>,
    /// How a sub-agent under this profile gets its parent's working directory and grants.
    pub inherit_grants: Option<Inherit>,
    /// `landlock` is the weaker mode for hosts without user namespaces.
    pub isolation: Option<Isolation>,
    /// Holds writes to the working directory back, for `diff` and `apply`.
    pub copy_on_write: Option<bool>,
    /// Reports denied writes as they happen.
    pub watch: Option<bool>,
    /// A program that runs outside the sandbox for each request, with that as JSON on its input.
    pub approver: Option<Text>,

    /// Lets the command make user namespaces of its own, but no mounts.
    pub allow_userns: Option<bool>,
    /// Lets the command make namespaces and mounts of its own, as bubblewrap does, and gives up Landlock's
    /// file rules for that. Unless this is set, it is on only for an agent whose own sandbox needs it.
    pub allow_inner_sandbox: Option<bool>,
    /// Shows the user's git settings and the files that they include, without credentials.
    pub git_config: Option<bool>,
    /// A profile to add when the command has this file name. An empty one adds none.
    pub commands: BTreeMap<String, Text>,
    /// What may go unenforced.
    pub accept_gaps: Vec<Gap>,
    pub paths: Paths,
    pub home: Home,
    pub env: Env,
    pub network: NetworkTable,
    pub limits: Limits,
    pub subagents: Subagents,
    pub audit: Audit,
    /// Secrets that the proxy adds to requests, and that are never seen inside.
    pub credentials: Vec<CredentialTable>,
    #[serde(skip)]
    pub extra: Extra,
}

/// What only a flag or another tool's file can say.
#[derive(Clone, Debug, Default)]
pub struct Extra {
    /// Reports denied reads as well as writes. `learn` sets it.
    pub watch_reads: bool,
    pub report: Option<Text>,
    pub session: Option<String>,
    /// Where the code of the program that started us is.
    pub callers: Vec<Text>,
    pub shared_slots: Option<SharedSlots>,
    /// `working_dir` was chosen for this one task, so `working_dir_roots` bounds it.
    pub is_override: bool,
    /// Paths to grant read-only, unless another grant covers them.
    pub at_least_read: Vec<Text>,
    /// Grants that are made if they are missing.
    pub to_make: Vec<PathBuf>,
    /// Turns the host's network into the proxy, and leaves none as it is. The toolchains' hosts are dropped.
    pub prefers_proxy: bool,
    /// As `prefers_proxy` with these hosts, but only in place of the host's network, so that it can only narrow.
    pub hosts_if_open: Option<Vec<Rule>>,
    /// Variables that no layer may pass on.
    pub withheld_variables: Vec<String>,
    /// Settings that could not be carried over, each with the reason, and whether it is a restriction.
    pub left_out: Vec<(String, String, bool)>,
    /// The user has been warned already of `left_out`, and of guards that cover nothing.
    pub is_warned: bool,
}

/// Where events are written. Every layer's is.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    /// A file of JSON Lines, which is hidden inside.
    pub file: Option<Text>,
    /// systemd's journal.
    pub journal: bool,
}

/// Host paths. Relative ones start at the working directory.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    /// Readable at the same path inside.
    pub read: Vec<Text>,
    /// Directories of programs, or lists of them such as `${PATH}`. Each is readable with what its programs
    /// need, unless that would show a secret.
    pub programs: Vec<Text>,
    /// Writable at the same path inside.
    pub write: Vec<Text>,
    /// Unreadable, even inside a grant. Globs are allowed.
    pub hide: Vec<Text>,
    /// Lifts `hide` at and below these paths.
    pub unhide: Vec<Text>,
    /// Read-only, even inside a writable grant. Globs are allowed.
    pub protect: Vec<Text>,
    /// Lifts `protect` at and below these paths.
    pub unprotect: Vec<Text>,
    /// Writable, but a change is reported. Globs are allowed.
    pub alert: Vec<Text>,
    /// Names at the top of the private home and /tmp that are not work. Globs are allowed.
    pub scratch: Vec<String>,
    /// Unix sockets to connect to.
    pub sockets: Vec<Text>,
    /// Device nodes to read and write.
    pub devices: Vec<Text>,
}

/// Paths relative to the home directory, which is otherwise private and empty.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Home {
    pub read: Vec<Text>,
    /// A file is copied in and written back. An entry that ends in `/` is made if it is missing.
    pub write: Vec<Text>,
    /// Writable directories that are kept between runs of one project, apart from the host's.
    pub cache: Vec<Text>,
    /// As `cache`, from the run on that first makes one. Until then it costs a launch no mount.
    pub lazy_cache: Vec<Text>,
    /// Files that are seeded from the host, then kept for the project and never written back.
    pub copy: Vec<Text>,
    /// Files that an agent writes and that can make the host run code. Each project has a copy, which
    /// follows the host's changes.
    pub settings: BTreeMap<Text, SettingsFile>,
    /// Names in the home, each for the first of its files or sockets that exists.
    pub links: BTreeMap<Text, Vec<Text>>,
    /// Shows a `.netrc` with only these machines in it.
    pub netrc_hosts: Vec<String>,
}

impl Home {
    /// Whether a copy of a `settings` file is in `cache`, without which the agent would not work.
    pub fn has_settings_in(&self, cache: &Text) -> bool {
        let mut copies = self.settings.iter().map(|(file, entry)| entry.copy.as_ref().unwrap_or(file));
        copies.any(|copy| std::path::Path::new(&copy.0).parent() == Some(cache.0.as_ref()))
    }
}

/// An entry of `home.settings`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SettingsFile {
    /// Where the copy is, directly in a `home.cache` directory. Without it, the file itself must be in one.
    pub copy: Option<Text>,
    /// The keys that hold a login, which all projects share. Dots separate levels, and globs are allowed.
    pub login: Vec<String>,
    /// Values that the copy has in place of the host's.
    pub set: serde_json::Map<String, serde_json::Value>,
}

/// The command's variables. All others are dropped.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    /// Names or globs to pass on.
    pub inherit: Vec<Name>,
    /// Values to set. They expand `~` and `${VAR}`.
    pub set: BTreeMap<Name, Text>,
    /// Directories to add at the end of `PATH`.
    pub path: Vec<Text>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkTable {
    pub mode: Option<Network>,
    /// The hosts that the proxy leads to: `name`, `*.name`, `*`, an address or a range, and perhaps `:PORT`.
    pub allow: Vec<Rule>,
    /// Hosts that it never leads to.
    pub deny: Vec<Rule>,
    /// "METHOD[,METHOD] HOST[:PORT]/PATH-GLOB". Allows the host, for these requests alone.
    pub allow_requests: Vec<RequestRule>,
    /// The only refs that a git push may create or update, as in "refs/heads/agent/*". None may be deleted.
    pub allow_push: Vec<RefGlob>,
    /// False closes the package registries that the built-in profiles allow.
    pub registries: Option<bool>,
    /// Ports inside to offer on the host's loopback: PORT, or "HOSTPORT:PORT".
    pub publish: Vec<Publish>,
    /// Ports of the host's loopback to offer inside.
    pub host_ports: Vec<NonZeroU16>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "PortOrPair")]
#[schemars(with = "PortOrPair", inline)]
pub struct Publish(pub Published);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a port, or \"HOSTPORT:PORT\"")]
enum PortOrPair {
    Port(u16),
    Pair(String),
}

impl TryFrom<PortOrPair> for Publish {
    type Error = String;

    fn try_from(given: PortOrPair) -> Result<Self, String> {
        match given {
            PortOrPair::Port(port) => port.to_string().parse().map(Self),
            PortOrPair::Pair(text) => text.parse().map(Self),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Ends the whole tree after this long, as in "90s" or "1h 30m".
    pub timeout: Option<Timeout>,
    /// Kills the whole tree if it uses more, as in "512M" or "2G".
    pub memory: Option<Size>,
    /// How many processes and threads the whole tree may have.
    pub pids: Option<Count<1, 4_000_000>>,
    /// How many processors' worth of time the whole tree may use.
    pub cpus: Option<Cpus>,
    /// The size of each private file system in memory. The default is a quarter of the machine's.
    pub tmpfs: Option<Size>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Subagents {
    /// How many children of one parent run at once. Further ones wait in order.
    pub max_concurrent: Option<Count<1, 1024>>,
    /// How many levels of sub-agents there may be. The kernel nests 32 namespaces.
    pub max_depth: Option<Count<0, 30>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
#[schemars(with = "u32", inline)]
pub struct Count<const LEAST: u32, const MOST: u32>(pub u32);

impl<const LEAST: u32, const MOST: u32> TryFrom<i64> for Count<LEAST, MOST> {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        let count = u32::try_from(count).ok().filter(|count| (LEAST..=MOST).contains(count));
        count.map(Self).ok_or_else(|| format!("it must be from {LEAST} to {MOST}"))
    }
}

/// Declares the lists that `reset` can name.
macro_rules! lists {
    ($($variant:ident $name:literal $($field:ident).+;)*) => {
        #[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
        pub enum List {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Profile {
            pub fn clear(&mut self, list: List) {
                match list {
                    $(List::$variant => self.$($field).+.clear(),)*
                }
                // Whoever empties one of these wants nothing of its kind from the profiles before.
                match list {
                    List::HomeCache => self.home.lazy_cache.clear(),
                    List::HomeRead => self.paths.programs.clear(),
                    _ => {}
                }
            }
        }
    };
}

lists! {
    WorkingDirRoots "working_dir_roots" working_dir_roots;
    AcceptGaps "accept_gaps" accept_gaps;
    PathsRead "paths.read" paths.read;
    PathsPrograms "paths.programs" paths.programs;
    PathsWrite "paths.write" paths.write;
    PathsHide "paths.hide" paths.hide;
    PathsUnhide "paths.unhide" paths.unhide;
    PathsProtect "paths.protect" paths.protect;
    PathsUnprotect "paths.unprotect" paths.unprotect;
    PathsAlert "paths.alert" paths.alert;
    PathsScratch "paths.scratch" paths.scratch;
    PathsSockets "paths.sockets" paths.sockets;
    PathsDevices "paths.devices" paths.devices;
    HomeRead "home.read" home.read;
    HomeWrite "home.write" home.write;
    HomeCache "home.cache" home.cache;
    HomeLazyCache "home.lazy_cache" home.lazy_cache;
    HomeCopy "home.copy" home.copy;
    HomeSettings "home.settings" home.settings;
    HomeLinks "home.links" home.links;
    Commands "commands" commands;
    EnvPath "env.path" env.path;
    EnvInherit "env.inherit" env.inherit;
    EnvSet "env.set" env.set;
    HomeNetrcHosts "home.netrc_hosts" home.netrc_hosts;
    NetworkAllow "network.allow" network.allow;
    NetworkDeny "network.deny" network.deny;
    NetworkAllowRequests "network.allow_requests" network.allow_requests;
    NetworkAllowPush "network.allow_push" network.allow_push;
    NetworkPublish "network.publish" network.publish;
    NetworkHostPorts "network.host_ports" network.host_ports;
    Credentials "credentials" credentials;
}

/// Bytes that the kernel can take: from a profile they are UTF-8, from a flag they need not be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline, description = "")]
pub struct Text(pub OsString);

impl TryFrom<String> for Text {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.contains('\0') { Err("a NUL character is not allowed here") } else { Ok(Self(text.into())) }
    }
}

impl From<OsString> for Text {
    fn from(text: OsString) -> Self {
        Self(text)
    }
}

/// A variable's name, or a glob of names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline, description = "")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() || name.contains(|c: char| c == '=' || c.is_whitespace() || c.is_control()) {
            return Err(format!("\"{}\" is not a variable's name", show(&name)));
        }
        Ok(Self(name))
    }
}

/// Reads a profile, or another file of ours. `origin` names it in errors.
pub fn parse<T: serde::de::DeserializeOwned>(text: &str, origin: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        let before = text.get(..cause.span().map_or(0, |span| span.start)).unwrap_or(text);
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n' && c != '\u{feff}').count() + 1;
        let message = cause.message().replacen("unknown field", "unknown key", 1);
        let error = error!("{origin}:{line}:{column}: {}", show(&message));
        // serde quotes the unknown word first, and then each word that it knows.
        let mut words = message.split('`').skip(1).step_by(2);
        let unknown = words.next().filter(|_| message.starts_with("unknown"));
        match unknown.and_then(|word| nearest(word, words)) {
            Some(known) => error.remedy(format!("did you mean `{}`?", show(known))),
            None => error,
        }
    })
}

/// One profile, or the flags, in the order in which they apply.
#[derive(Clone, Debug)]
pub struct Layer {
    pub profile: Profile,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    BuiltIn(&'static str),
    File(PathBuf),
    /// Another tool's file. Its text is taken as it is, with nothing expanded.
    Foreign {
        path: PathBuf,
        /// It can widen a policy, so the command must not change it.
        is_trusted: bool,
    },
    Flags,
}

impl Layer {
    /// The source of an entry for which the command line has `flag`.
    pub fn source(&self, flag: &'static str) -> Source {
        match &self.origin {
            Origin::BuiltIn(name) => Source::Profile((*name).into()),
            Origin::File(path) => Source::Profile(show(path).to_string().into()),
            Origin::Foreign { path, .. } => Source::Foreign(show(path).to_string().into()),
            Origin::Flags if flag.is_empty() => Source::Flag("--policy".into()),
            Origin::Flags => Source::Flag(flag.into()),
        }
    }

    pub fn sourced<T>(
        &self,
        flag: &'static str,
        values: impl Iterator<Item = T>,
    ) -> impl Iterator<Item = Sourced<T>> {
        values.map(move |value| Sourced { value, source: self.source(flag) })
    }

    pub fn is_base(&self) -> bool {
        self.origin == Origin::BuiltIn("base")
    }

    /// Whether it is the built-in profile of an agent, such as `claude`.
    pub fn is_agent(&self) -> bool {
        matches!(self.origin, Origin::BuiltIn(_))
            && self.profile.description.as_ref().is_some_and(|text| text.starts_with("Agent: "))
    }
}

/// The profile that `layers` add for a command with this file name.
pub fn for_command(layers: &[Layer], command: &str) -> Option<OsString> {
    let last_reset = layers
        .iter()
        .rposition(|layer| layer.profile.reset.iter().any(|list| matches!(list, List::Commands)));
    let name = layers[last_reset.unwrap_or(0)..]
        .iter()
        .rev()
        .find_map(|layer| layer.profile.commands.get(command))?;
    (!name.0.is_empty()).then(|| name.0.clone())
}
