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

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Policy")]
pub struct Options {
    /// A profile's name, or its file if this holds a `/`; repeatable [default: dev; in a sandbox, its policy]
    #[arg(short, long, value_name = "NAME|FILE")]
    pub profile: Vec<OsString>,
    /// A profile's keys as JSON, which count as flags; `-` or /dev/fd/N reads them
    #[arg(long, value_name = "JSON", value_parser = inline_policy::text)]
    policy: Option<String>,
    /// The working directory [default: the profile's, else this one]
    #[arg(long, value_name = "DIR", value_hint = DirPath)]
    pub cwd: Option<OsString>,
    /// Give a sub-agent this directory, and none of its parent's others: --cwd DIR --inherit-grants none
    #[arg(long, value_name = "DIR", value_hint = DirPath, conflicts_with_all = ["cwd", "inherit_grants"])]
    fence: Option<OsString>,
    #[command(flatten)]
    grants: Grants,
    /// Make a path or glob unreadable, even inside a grant
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    hide: Vec<OsString>,
    /// Lift `hide` at and below a path
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    unhide: Vec<OsString>,
    /// Make a path or glob read-only, even inside a writable grant
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    protect: Vec<OsString>,
    /// Lift `protect` at and below a path
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    unprotect: Vec<OsString>,
    /// Keep the calling program's own code read-only, where a wider grant holds it
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    caller: Vec<OsString>,
    /// Let the command connect to one unix socket
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    socket: Vec<OsString>,
    /// Let the command use one device
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    device: Vec<OsString>,
    /// Pass variables on, or set one
    #[arg(short, long, value_name = "NAME|GLOB|NAME=VALUE")]
    env: Vec<OsString>,
    /// For the hook: a variable that no profile may pass on
    #[arg(long, hide = true)]
    withhold: Vec<String>,
    /// The network: host, proxy (allowed hosts only), or none but a private loopback
    #[arg(long, value_name = "MODE", hide_possible_values = true)]
    net: Option<Network>,
    /// Let the command reach a host, `*.domain` or `10.0.0.0/8`, and only such ones; implies --net proxy
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<Rule>,
    /// Keep the command from a host that is otherwise allowed
    #[arg(long, value_name = "HOST[:PORT]")]
    deny_host: Vec<Rule>,
    /// Add a host's login from ~/.netrc to requests, unseen by the command; implies --net proxy
    #[arg(long, value_name = "HOST[:PORT]")]
    credential: Vec<Target>,
    /// Allow a host for these requests alone, as in 'GET,HEAD example.org/docs/**'; implies --net proxy
    #[arg(long, value_name = "RULE")]
    allow_request: Vec<RequestRule>,
    /// Let a git push create or update only these refs, even by force, and delete none; implies --net proxy
    #[arg(long, value_name = "REF-GLOB")]
    allow_push: Vec<RefGlob>,
    /// Close the package registries that the built-in profiles allow; implies --net proxy
    #[arg(long)]
    no_registries: bool,
    /// Offer a port of the sandbox on the host's loopback
    #[arg(long, value_name = "[HOSTPORT:]PORT")]
    publish: Vec<Published>,
    /// Offer a port of the host's loopback in the sandbox
    #[arg(long, value_name = "PORT")]
    host_port: Vec<NonZeroU16>,
    /// End the whole tree after this long, as in 90s or 10m
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Timeout>,
    /// Kill the whole tree if it uses more memory, as in 512M or 2G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// How many processes and threads the whole tree may have
    #[arg(long, value_name = "N", value_parser = count::<1, 4_000_000>)]
    pids: Option<Count<1, 4_000_000>>,
    /// How many processors' worth of time the whole tree may use
    #[arg(long, value_name = "N", value_parser = |text: &str| Cpus::try_from(text.parse().unwrap_or(0.0)))]
    cpus: Option<Cpus>,
    /// How a sub-agent gets its parent's directory and grants [default: write]
    #[arg(long, value_name = "HOW")]
    inherit_grants: Option<Inherit>,
    /// How many sub-agents run at once; further ones wait [default: 8]
    #[arg(long, value_name = "N", value_parser = count::<1, 1024>)]
    max_concurrent: Option<Count<1, 1024>>,
    /// Hold writes to the working directory back, for `diff` and `apply`
    #[arg(long)]
    cow: bool,
    /// Report denied writes as they happen
    #[arg(long)]
    watch: bool,
    /// Run this program outside for each request, with the request as JSON on its input
    #[arg(long, value_name = "PROGRAM", value_hint = FilePath)]
    approver: Option<OsString>,
    #[arg(skip)]
    pub learn: bool,
    /// The sandbox is to be started, not just looked at.
    #[arg(skip)]
    pub is_launch: bool,
    /// A name for `exec`, `ps`, `stop` and the other subcommands
    #[arg(long, value_parser = run_name)]
    pub name: Option<String>,
    /// End the sandbox when this process ends
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pub owner: Option<i32>,
    /// Share the private home and /tmp with the other runs of this session, until `stop NAME`
    #[arg(long, value_name = "NAME", value_parser = run_name)]
    session: Option<String>,
    /// Append what happens to a file, as JSON Lines
    #[arg(long, value_name = "FILE", value_hint = FilePath)]
    pub events: Option<OsString>,
    /// Write a summary as JSON when the run ends
    #[arg(long, value_name = "FILE", value_hint = FilePath)]
    pub report: Option<OsString>,
    /// `landlock` is the weaker mode for hosts without user namespaces [default: full]
    #[arg(long, value_name = "MODE")]
    isolation: Option<Isolation>,
    /// Let the command make user namespaces of its own, as Chromium does
    #[arg(long)]
    allow_userns: bool,
    /// Let the command run bubblewrap, and give up Landlock's file rules [default: if the agent needs it]
    #[arg(long)]
    allow_inner_sandbox: bool,
    /// Run although this cannot be enforced; `doctor` names the gaps
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    accept_gap: Vec<Gap>,
    /// Pass a descriptor besides 0, 1 and 2
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(0..))]
    pub keep_fd: Vec<RawFd>,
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
