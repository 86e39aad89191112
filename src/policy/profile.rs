//! The profile format. Flags are turned into the same shape.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Access, Gap, Inherit, Isolation, Network, Source};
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
    /// Set by `learn` alone.
    #[serde(skip)]
    pub watch_reads: bool,
    /// Lets the command make user namespaces of its own. It can never mount.
    pub allow_userns: Option<bool>,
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
}

/// Host paths. Relative ones start at the working directory.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    /// Readable at the same path inside.
    pub read: Vec<Text>,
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
    /// Files that are seeded from the host, then kept for the project and never written back.
    pub copy: Vec<Text>,
    /// Names in the home, each for the first of its files or sockets that exists.
    pub links: BTreeMap<Text, Vec<Text>>,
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
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Ends the whole tree after this long, as in "90s" or "1h 30m".
    pub timeout: Option<Timeout>,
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
            }
        }
    };
}

lists! {
    WorkingDirRoots "working_dir_roots" working_dir_roots;
    AcceptGaps "accept_gaps" accept_gaps;
    PathsRead "paths.read" paths.read;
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
    HomeCopy "home.copy" home.copy;
    HomeLinks "home.links" home.links;
    Commands "commands" commands;
    EnvPath "env.path" env.path;
    EnvInherit "env.inherit" env.inherit;
    EnvSet "env.set" env.set;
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

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Timeout(pub Duration);

impl TryFrom<String> for Timeout {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
        // A bare number is seconds, as for timeout(1).
        let unit = if text.ends_with(|c: char| c.is_ascii_digit()) { "s" } else { "" };
        match humantime::parse_duration(&format!("{text}{unit}")) {
            Ok(duration) if !duration.is_zero() && duration <= LONGEST => Ok(Self(duration)),
            Ok(_) => Err("a timeout must be more than zero and at most ten years".into()),
            Err(_) => Err(format!("\"{}\" is not a duration such as 90s, 10m or 2h", show(&text))),
        }
    }
}

impl Profile {
    /// `origin` names the file in errors.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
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
    File(std::path::PathBuf),
    Flags,
}

impl Layer {
    /// The source of an entry for which the command line has `flag`.
    pub fn source(&self, flag: &str) -> Source {
        match &self.origin {
            Origin::BuiltIn(name) => Source::Profile((*name).to_owned()),
            Origin::File(path) => Source::Profile(show(path).to_string()),
            Origin::Flags => Source::Flag(flag.to_owned()),
        }
    }

    pub fn is_base(&self) -> bool {
        self.origin == Origin::BuiltIn("base")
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
