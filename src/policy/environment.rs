//! Which variables the command gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::egress::{CERTIFICATE_VARIABLES, PROXY};
use super::places::{LANDLOCK_BIN, LANDLOCK_GIT_CONFIG, LANDLOCK_RUN, LANDLOCK_SCRATCH};
use super::{Isolation, Network, Policy, Source, Sourced, Verdict, glob};
use crate::paths::RealPath;
use crate::paths::inside::{INSIDE_BIN, INSIDE_CERTIFICATES};

pub const INSIDE_GIT_CONFIG: &str = "/dev/sandbox-run/gitconfig";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Variables {
    pub inherit: Vec<Sourced<String>>,
    /// The ceiling's list. A variable must be on both.
    pub at_most: Option<Vec<String>>,
    /// Never passed on.
    pub withheld: Vec<String>,
    pub set: BTreeMap<String, Sourced<OsString>>,
    /// Pairs of a name in `set` and a variable of the caller's that was expanded into its value.
    pub expanded: Vec<(String, String)>,
    /// Added at the end of `PATH`, so that nothing in them can stand in for a host program.
    pub path: Vec<OsString>,
    pub git_choices: super::git::Choices,
}

impl Variables {
    /// The entry that passes `name` on.
    pub fn inherits(&self, name: &OsStr) -> Option<&Source> {
        let entry = self.inherit.iter().rev().find(|entry| glob::matches(entry.value.as_ref(), name));
        let is_on = |names: &Vec<String>| names.iter().any(|listed| glob::matches(listed.as_ref(), name));
        entry
            .filter(|_| self.at_most.as_ref().is_none_or(is_on) && !is_on(&self.withheld))
            .map(|entry| &entry.source)
    }
}

pub type Environment = BTreeMap<OsString, Sourced<OsString>>;

/// The command's variables, taken from ours.
pub fn build(policy: &Policy, run_dir: &RealPath) -> Environment {
    let mut env = Environment::new();
    crate::sys::environment::for_each(|name, value| {
        if let Some(source) = policy.authority.variables.inherits(name) {
            env.entry(name.into()).or_insert_with(|| Sourced { value: value.into(), source: source.clone() });
        }
    });
    let ours = |value: &OsStr| Sourced { value: value.to_owned(), source: Source::rule("the sandbox") };
    let locate = |path: &OsStr| OsString::from(locate(policy, run_dir, path.as_ref()));
    let (bin, scratch) = match policy.authority.isolation.value {
        Isolation::Full => (RealPath::new(INSIDE_BIN), RealPath::new("/var/tmp")),
        Isolation::Landlock => {
            env.insert(LANDLOCK_RUN.into(), ours(run_dir.as_os_str()));
            (run_dir.join(LANDLOCK_BIN), run_dir.join(LANDLOCK_SCRATCH))
        }
    };
    env.insert("HOME".into(), ours(&locate(policy.authority.home.as_os_str())));
    env.insert("TMPDIR".into(), ours(scratch.as_os_str()));
    let set = policy.authority.variables.set.iter();
    env.extend(
        set.map(|(name, set)| {
            (name.into(), Sourced { value: locate(&set.value), source: set.source.clone() })
        }),
    );
    if policy.authority.network.value == Network::Proxy {
        let variables = proxy_variables(policy, &env);
        env.extend(variables.into_iter().map(|(name, value)| (name.into(), ours(value.as_ref()))));
    } else if policy.authority.depth > 0 && policy.authority.network.value == Network::None {
        // They would lead to the parent's proxy, which is out of reach.
        env.retain(|_, set| !set.value.to_string_lossy().contains(&PROXY.to_string()));
    }
    super::tool_variables::adapt(policy, &mut env);
    env.insert("PWD".into(), ours(&locate(policy.authority.working_dir.value.as_os_str())));

    let path = &mut env.entry("PATH".into()).or_insert_with(|| ours(DEFAULT_PATH.as_ref())).value;
    let mut directories: Vec<OsString> = std::env::split_paths(path)
        .map(Into::into)
        .filter(|directory| directory != bin.as_os_str())
        .collect();
    directories.insert(0, bin.into());
    for added in policy.authority.variables.path.iter().map(|directory| locate(directory)) {
        directories.extend((!directories.contains(&added)).then_some(added));
    }
    *path = directories.join(OsStr::new(":"));

    // git will not commit with an author alone, and a sub-agent often has no configuration file.
    let choices = policy.authority.variables.git_choices;
    for (part, _) in
        [("NAME", choices.name), ("EMAIL", choices.email)].into_iter().filter(|(_, is_chosen)| !is_chosen)
    {
        if let Some(author) = env.get(OsStr::new(&format!("GIT_AUTHOR_{part}"))).cloned() {
            env.entry(format!("GIT_COMMITTER_{part}").into()).or_insert(author);
        }
    }
    env
}

/// The variables that make programs use the proxy.
fn proxy_variables(policy: &Policy, env: &Environment) -> Vec<(String, String)> {
    const THROUGH_PROXY: &str = " -o 'ProxyCommand=sandbox-run connect %h %p'";
    // Loopback is the sandbox's own, unless a rule says that it is the host's.
    let is_named = |host: &&str| {
        policy.authority.egress.allow.iter().any(|rule| rule.value.host() == host.parse().ok().as_ref())
    };
    let direct: Vec<_> =
        ["localhost", "127.0.0.1", "::1"].into_iter().filter(|host| !is_named(host)).collect();
    let url = format!("http://{PROXY}");
    let usual =
        [("http_proxy", &url), ("https_proxy", &url), ("all_proxy", &url), ("no_proxy", &direct.join(","))];
    let mut variables: Vec<_> = usual
        .iter()
        .flat_map(|(name, value)| {
            [name.to_string(), name.to_uppercase()].map(|name| (name, value.to_string()))
        })
        .collect();
    // The first value that ssh is given for an option wins, so the user's own stays in force.
    let ssh =
        env.get(OsStr::new("GIT_SSH_COMMAND")).and_then(|command| command.value.to_str()).unwrap_or("ssh");
    variables
        .push(("GIT_SSH_COMMAND".into(), format!("{}{THROUGH_PROXY}", ssh.trim_end_matches(THROUGH_PROXY))));
    variables.push(("NODE_USE_ENV_PROXY".into(), "1".into()));
    if policy.authority.substitutes.contains_key(Path::new(INSIDE_CERTIFICATES)) {
        variables.extend(CERTIFICATE_VARIABLES.map(|name| (name.into(), INSIDE_CERTIFICATES.into())));
        let own = env.get(OsStr::new("JAVA_TOOL_OPTIONS")).and_then(|options| options.value.to_str());
        variables.push(("JAVA_TOOL_OPTIONS".into(), super::java_trust::options(own)));
    }
    variables
}

/// Where the command finds `path`. With Landlock alone, its private home is not at the usual place.
pub fn locate(policy: &Policy, run_dir: &RealPath, path: &Path) -> PathBuf {
    match (policy.authority.isolation.value, path.strip_prefix(&policy.authority.home)) {
        (Isolation::Landlock, Ok(rest)) if matches!(policy.verdict(path), Verdict::Private(_)) => {
            run_dir.join("home").join(rest).to_path_buf()
        }
        (Isolation::Landlock, _) if path == INSIDE_GIT_CONFIG => {
            run_dir.join(LANDLOCK_GIT_CONFIG).to_path_buf()
        }
        _ => path.to_owned(),
    }
}
