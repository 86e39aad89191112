//! The flags that make a policy.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroU16;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;

use clap::ValueHint::{AnyPath, DirPath, FilePath};

use super::foreign::Foreign;
use super::grants::Grants;
use super::inline_policy;
use super::inner_sandbox;
use crate::error::{Cannot, Result, error};
use crate::policy::egress::Published;
use crate::policy::filter::{RefGlob, RequestRule};
use crate::policy::host::{Rule, Target};
use crate::policy::launchers::{self, Doubt};
use crate::policy::limits::{Cpus, Size, Timeout};
use crate::policy::places::Places;
use crate::policy::plan::Host;
use crate::policy::profile::{self, Count, Layer, Name, Origin, Profile, Publish, Text};
use crate::policy::resolve::resolve;
use crate::policy::{Gap, Inherit, Isolation, Network, Policy};
use crate::protocol::job::Descriptors;
use crate::supervisor::{Init, Sandbox, descriptors, parent};
use crate::text::show;

// The headings of `--help`.
const PROFILES: &str = "Choose a profile";
pub const FILES: &str = "Choose the files that it can use";
const NETWORK: &str = "Choose the hosts that it can reach";
const LOGINS: &str = "Lend a login, and limit its use (each implies --net proxy)";
const ENVIRONMENT: &str = "Pass in variables, sockets and devices";
const LIMITS: &str = "Limit time and resources (sub-agents count too)";
const SUBAGENTS: &str = "Run sub-agents (sandboxes started inside a sandbox)";
const LIFETIME: &str = "Name it, and choose how long it lasts";
const LOGS: &str = "Follow what it does";
const ISOLATION: &str = "Loosen the isolation";

#[derive(clap::Args, Default, PartialEq)]
pub struct Options {
    /// Start from this profile: dev, ci, review, fleet, or one of yours. A value with a `/` is a file. Repeat
    /// it to combine profiles [default: dev, or the parent's policy inside a sandbox]
    #[arg(short, long, value_name = "NAME|FILE", help_heading = PROFILES)]
    pub profile: Vec<OsString>,
    /// Set profile keys from a JSON object. Give `-` or /dev/fd/N to read the JSON from there
    #[arg(long, value_name = "JSON", value_parser = inline_policy::text, help_heading = PROFILES)]
    policy: Option<String>,

    /// Run the command in this directory [default: the profile's, or else the current one]
    #[arg(long, value_name = "DIR", value_hint = DirPath, help_heading = FILES)]
    pub cwd: Option<OsString>,
    #[command(flatten)]
    grants: Grants,
    /// Make a path or glob unreadable, even inside a granted directory
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = FILES)]
    hide: Vec<OsString>,
    /// Stop hiding this path and everything below it
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = FILES)]
    unhide: Vec<OsString>,
    /// Make a path or glob read-only, even inside a writable directory
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = FILES)]
    protect: Vec<OsString>,
    /// Stop protecting this path and everything below it
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = FILES)]
    unprotect: Vec<OsString>,
    /// Keep the code of the program that calls sandbox-run read-only, such as a .venv in the project
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = FILES)]
    caller: Vec<OsString>,
    /// Copy on write: hold back changes to the working directory, to review with `diff` and accept with
    /// `apply`
    #[arg(long, help_heading = FILES)]
    cow: bool,

    /// Choose the network: host (the same as yours), proxy (only the allowed hosts) or none
    #[arg(long, value_name = "MODE", hide_possible_values = true, help_heading = NETWORK)]
    net: Option<Network>,
    /// Allow a host, a `*.domain` or a range like 10.0.0.0/8. Implies --net proxy, which blocks every host
    /// that is not allowed
    #[arg(long, value_name = "HOST[:PORT]", help_heading = NETWORK)]
    allow_host: Vec<Rule>,
    /// Block a host, even if another rule allows it
    #[arg(long, value_name = "HOST[:PORT]", help_heading = NETWORK)]
    deny_host: Vec<Rule>,
    /// Block the package registries that the built-in profiles allow. Implies --net proxy
    #[arg(long, help_heading = NETWORK)]
    no_registries: bool,
    /// Make a port in the sandbox reachable on the host's localhost
    #[arg(long, value_name = "[HOSTPORT:]PORT", help_heading = NETWORK)]
    publish: Vec<Published>,
    /// Make a port on the host's localhost reachable in the sandbox
    #[arg(long, value_name = "PORT", help_heading = NETWORK)]
    host_port: Vec<NonZeroU16>,

    /// Add your login from ~/.netrc to the command's requests to this host. The command never sees the login
    #[arg(long, value_name = "HOST[:PORT]", help_heading = LOGINS)]
    credential: Vec<Target>,
    /// Allow only these HTTP requests to a host, as in 'GET,HEAD example.org/docs/**'
    #[arg(long, value_name = "RULE", help_heading = LOGINS)]
    allow_request: Vec<RequestRule>,
    /// Let git push only to these refs, as in 'refs/heads/agent/*'. It can force-push them, but cannot delete
    /// any ref
    #[arg(long, value_name = "REF-GLOB", help_heading = LOGINS)]
    allow_push: Vec<RefGlob>,

    /// Pass your environment variables in by name or glob, or set one
    #[arg(short, long, value_name = "NAME|GLOB|NAME=VALUE", help_heading = ENVIRONMENT)]
    env: Vec<OsString>,
    /// For the hook: a variable that no profile may pass on
    #[arg(long, hide = true)]
    withhold: Vec<String>,
    /// Let the command connect to this unix socket
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = ENVIRONMENT)]
    socket: Vec<OsString>,
    /// Let the command use this device
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = ENVIRONMENT)]
    device: Vec<OsString>,
    /// Pass this file descriptor in, as well as 0, 1 and 2
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(0..))]
    #[arg(help_heading = ENVIRONMENT)]
    pub keep_fd: Vec<RawFd>,

    /// Stop the sandbox after this long, as in 90s or 10m
    #[arg(long, value_name = "DURATION", help_heading = LIMITS)]
    pub timeout: Option<Timeout>,
    /// Kill the sandbox if it uses more memory than this, as in 512M or 2G
    #[arg(long, value_name = "SIZE", help_heading = LIMITS)]
    memory: Option<Size>,
    /// Allow at most this many processes and threads
    #[arg(long, value_name = "N", value_parser = count::<1, 4_000_000>, help_heading = LIMITS)]
    pids: Option<Count<1, 4_000_000>>,
    /// Allow at most this many CPUs' worth of time, as in 1.5
    #[arg(long, value_name = "N", value_parser = |text: &str| Cpus::try_from(text.parse().unwrap_or(0.0)))]
    #[arg(help_heading = LIMITS)]
    cpus: Option<Cpus>,

    /// Give a sub-agent this directory and none of its parent's others. Short for --cwd DIR --inherit-grants
    /// none
    #[arg(long, value_name = "DIR", value_hint = DirPath, conflicts_with_all = ["cwd", "inherit_grants"])]
    #[arg(help_heading = SUBAGENTS)]
    fence: Option<OsString>,
    /// The access that a sub-agent gets to its parent's working directory and grants: write, read or none
    /// [default: write]
    #[arg(long, value_name = "HOW", hide_possible_values = true, help_heading = SUBAGENTS)]
    inherit_grants: Option<Inherit>,
    /// Run at most this many sub-agents at once. The rest wait their turn [default: 8]
    #[arg(long, value_name = "N", value_parser = count::<1, 1024>, help_heading = SUBAGENTS)]
    max_concurrent: Option<Count<1, 1024>>,

    /// Name the sandbox, so that `exec`, `stop`, `diff` and others can refer to it [default: a random name]
    #[arg(long, value_parser = run_name, help_heading = LIFETIME)]
    pub name: Option<String>,
    /// Stop the sandbox when the process with this id ends
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    #[arg(help_heading = LIFETIME)]
    pub owner: Option<i32>,
    /// Share one private home and /tmp among all runs that give this name, until `stop NAME`
    #[arg(long, value_name = "NAME", value_parser = run_name, help_heading = LIFETIME)]
    session: Option<String>,

    /// Append a log of what happens to this file, as JSON Lines
    #[arg(long, value_name = "FILE", value_hint = FilePath, help_heading = LOGS)]
    pub events: Option<OsString>,
    /// Write a JSON summary to this file when the run ends
    #[arg(long, value_name = "FILE", value_hint = FilePath, help_heading = LOGS)]
    pub report: Option<OsString>,
    /// Print a warning when a write is denied
    #[arg(long, help_heading = LOGS)]
    watch: bool,
    /// Run this program outside the sandbox each time the command asks for access. It gets the request as
    /// JSON on standard input
    #[arg(long, value_name = "PROGRAM", value_hint = FilePath, help_heading = LOGS)]
    approver: Option<OsString>,

    /// Choose full, or landlock: a weaker mode for hosts without user namespaces [default: full]
    #[arg(long, value_name = "MODE", hide_possible_values = true, help_heading = ISOLATION)]
    isolation: Option<Isolation>,
    /// Let the command create user namespaces, which Chromium needs
    #[arg(long, help_heading = ISOLATION)]
    allow_userns: bool,
    /// Let the command run bubblewrap. This turns off Landlock's file rules, so only mounts limit file access
    /// [default: on if the agent needs it]
    #[arg(long, help_heading = ISOLATION)]
    allow_inner_sandbox: bool,
    /// Run even though this host cannot enforce the named protection. `doctor` lists the names
    #[arg(long, value_name = "NAME", hide_possible_values = true, help_heading = ISOLATION)]
    accept_gap: Vec<Gap>,
    #[arg(skip)]
    pub learn: bool,
    /// The sandbox is to be started, not just looked at.
    #[arg(skip)]
    pub is_launch: bool,
    #[command(flatten)]
    foreign: Foreign,
}

fn count<const LEAST: u32, const MOST: u32>(text: &str) -> Result<Count<LEAST, MOST>, String> {
    Count::try_from(text.parse().unwrap_or(-1))
}

fn run_name(name: &str) -> Result<String, &'static str> {
    let rule = "a name is up to 64 letters, digits, `.`, `_` and `-`, and starts with a letter or digit";
    crate::protocol::call::is_run_name(name).then(|| name.to_owned()).ok_or(rule)
}

impl Options {
    /// The sandbox that these options ask for, and the descriptors that its command gets.
    pub fn sandbox(self, places: &Places, argv: &[OsString]) -> Result<(Sandbox, Descriptors)> {
        let is_launch = self.is_launch;
        let descriptors = descriptors::inherited(&self.keep_fd)?;
        let parent = parent::find(places)?;
        let bound = parent.as_ref().map(|parent| &parent.policy);
        let (names, layers, input_read) = self.layers(places, argv, bound)?;
        tracing::debug!("read the profiles");

        // Resolving can take the host's network away, and never gives it.
        let last = || layers.iter().rev().map(|layer| &layer.profile);
        let own_network = last().find_map(|profile| profile.network.mode) != Some(Network::Host);
        let is_full = last().find_map(|profile| profile.isolation) != Some(Isolation::Landlock);
        let host = Host::probe(places);
        let early = host.as_ref().ok().filter(|_| is_launch && is_full && parent.is_none());
        let early_init = early.and_then(|host| Init::early(host, own_network));

        let mut policy = resolve(names, layers, places, bound)?;
        let agent = inner_sandbox::turn_on(&mut policy, argv, places);
        let mut sandbox = Sandbox::fit(policy, host?, places, parent, &descriptors)?;
        agent.iter().for_each(|agent| inner_sandbox::warn_if_cut(agent, &sandbox.policy));
        tracing::debug!("resolved the policy");
        (sandbox.input_read, sandbox.early_init) = (input_read, early_init);
        Ok((sandbox, descriptors))
    }

    /// The profiles' names, all the layers, and what was taken from standard input for them.
    pub fn layers(
        mut self,
        places: &Places,
        argv: &[OsString],
        parent: Option<&Policy>,
    ) -> Result<(Vec<String>, Vec<Layer>, Vec<u8>)> {
        let foreign = std::mem::take(&mut self.foreign);
        if let Some(project) = &foreign.project {
            std::env::set_current_dir(project).cannot(format_args!("enter {}", show(project)))?;
        }
        let (names, mut layers) = self.profiles(places, argv, parent.is_some())?;
        let flags = layers.len();
        // A layer of its own, so that lifting `.venv` also lifts the callers that are within it.
        if !self.caller.is_empty() {
            let mut profile = Profile::default();
            profile.extra.callers = std::mem::take(&mut self.caller).into_iter().map(Text).collect();
            layers.push(Layer { profile, origin: Origin::Flags });
        }
        layers.extend(self.policy.as_deref().map(inline_policy::layer).transpose()?);
        layers.extend(self.grants.layers());
        layers.push(Layer { profile: self.into_profile()?, origin: Origin::Flags });
        let input_read =
            foreign.insert(&mut layers, flags, places, parent, argv.first().map(AsRef::as_ref))?;
        Ok((names, layers, input_read))
    }

    /// The profiles' names, and their layers.
    fn profiles(
        &mut self,
        places: &Places,
        argv: &[OsString],
        has_parent: bool,
    ) -> Result<(Vec<String>, Vec<Layer>)> {
        let (mut names, catalog) = (std::mem::take(&mut self.profile), places.catalog());
        names.iter_mut().for_each(|name| *name = places.argument(name.as_ref()).into());
        if names.is_empty() && !has_parent {
            names.push("dev".into());
        }
        let mut layers = if names.is_empty() { Vec::new() } else { catalog.layers(&names)? };
        let to_add = |program| profile::for_command(&layers, program).filter(|added| !names.contains(added));
        let added = launchers::started(argv).and_then(|started| to_add(started.program));
        if let Some(Doubt { agent, word }) = launchers::doubt(argv)
            && let Some(profile) = to_add(agent)
        {
            let flags: Vec<_> =
                names.iter().chain([&profile]).map(|name| format!("-p {}", show(name))).collect();
            tracing::info!(
                "{agent} gets no login or keys: with `{}`, the command may run something else\n  \
                 if you trust it, use: {}",
                show(word),
                flags.join(" ")
            );
        }
        catalog.extend(&mut layers, added.as_slice())?;
        Ok((names.iter().chain(&added).map(|name| show(name).to_string()).collect(), layers))
    }

    fn into_profile(self) -> Result<Profile> {
        let texts = |list: Vec<OsString>| list.into_iter().map(Text).collect();
        let is_fenced = self.fence.is_some();
        let mut profile = Profile {
            working_dir: self.cwd.or(self.fence).map(Text),
            accept_gaps: self.accept_gap,
            ..Profile::default()
        };
        profile.paths.hide = texts(self.hide);
        profile.paths.unhide = texts(self.unhide);
        profile.paths.protect = texts(self.protect);
        profile.paths.unprotect = texts(self.unprotect);
        profile.paths.sockets = texts(self.socket);
        profile.paths.devices = texts(self.device);
        profile.copy_on_write = self.cow.then_some(true);
        profile.watch = self.watch.then_some(true);
        profile.approver = self.approver.map(Text);
        profile.extra.watch_reads = self.learn;
        profile.extra.withheld_variables = self.withhold;
        profile.extra.session = self.session;
        profile.extra.report = self.report.map(Text);
        profile.audit.file = self.events.map(Text);
        profile.isolation = self.isolation;
        profile.allow_userns = self.allow_userns.then_some(true);
        profile.allow_inner_sandbox = self.allow_inner_sandbox.then_some(true);
        profile.network.mode = self.net;
        profile.network.allow = self.allow_host;
        profile.network.deny = self.deny_host;
        profile.network.allow_requests = self.allow_request;
        profile.network.allow_push = self.allow_push;
        profile.network.registries = self.no_registries.then_some(false);
        profile.network.publish = self.publish.into_iter().map(Publish).collect();
        profile.network.host_ports = self.host_port;
        profile.credentials = self.credential.into_iter().map(Into::into).collect();
        profile.inherit_grants = self.inherit_grants.or(is_fenced.then_some(Inherit::None));
        profile.subagents.max_concurrent = self.max_concurrent;
        profile.limits = profile::Limits {
            timeout: self.timeout,
            memory: self.memory,
            pids: self.pids,
            cpus: self.cpus,
            tmpfs: None,
        };
        for entry in &self.env {
            let mut parts = entry.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts
                .next()
                .and_then(OsStr::to_str)
                .ok_or_else(|| error!("--env: a variable's name must be UTF-8"))?;
            let name =
                Name::try_from(name.to_owned()).map_err(|why| error!("--env {}: {why}", show(entry)))?;
            match parts.next() {
                Some(value) => drop(profile.env.set.insert(name, Text(value.to_owned()))),
                None => profile.env.inherit.push(name),
            }
        }
        Ok(profile)
    }
}
