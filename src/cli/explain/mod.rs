//! `sandbox-run explain`: the policy and the plan, or one path's access.
//!
//! The fields of the reports are a public interface. Add to them; never rename one.

mod path;
mod render;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

use serde::Serialize;

use self::path::PathReport;
use super::options::Options;
use super::{print, print_json};
use crate::error::{Cannot, Result};
use crate::paths::RealPath;
use crate::paths::inside::INSIDE_SOCKET;
use crate::policy::places::Places;
use crate::policy::plan::{self, gaps};
use crate::policy::{
    Access, Grant, Isolation, Policy, Role, Sink, Source, Sourced, Verdict, environment, limits, name_of,
    placeholders,
};
use crate::protocol::plan::{Action, Rights, Step};
use crate::supervisor::{Sandbox, parent};
use crate::text::show;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show only this path: what access the command has, why, and which flag changes that
    path: Option<PathBuf>,
    /// The command that you would run. It is not started, but an agent's name adds that agent's profile
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<u8> {
    let places = Places::find();
    let parent = if args.options == Options::default() { parent::find(&places)? } else { None };
    let sandbox = match parent {
        Some(parent) => Sandbox::current(&places, parent)?,
        None => args.options.sandbox(&places, &args.command)?.0,
    };
    if let Some(path) = args.path {
        let path = std::path::absolute(places.argument(&path))
            .cannot(format_args!("resolve \"{}\"", show(&path)))?;
        let report = PathReport::new(&sandbox, &places, &places.tracer.trace(&RealPath::new("/"), path).real);
        return if args.json { print_json(&report) } else { print(report.render()) };
    }
    let report = Report::new(&sandbox)?;
    if args.json { print_json(&report) } else { print(report.render()) }
}

#[derive(Serialize)]
struct Report {
    profiles: Vec<String>,
    isolation: String,
    allow_userns: bool,
    allow_inner_sandbox: bool,
    copy_on_write: bool,
    watch: bool,
    working_dir: PathEntry,
    paths: Vec<PathEntry>,
    alerts: Vec<PathEntry>,
    skipped: Vec<SkippedEntry>,
    env: Vec<Variable>,
    network: NetworkEntry,
    timeout_seconds: Option<f64>,
    limits: limits::Outline,
    logs: Vec<Entry>,
    approver: Option<Entry>,
    subagents: Subagents,
    gaps: Vec<GapReport>,
    landlock_abi: u32,
    seccomp_denies: Vec<&'static str>,
    mounts: Vec<Mount>,
}

#[derive(Serialize)]
struct PathEntry {
    path: String,
    access: &'static str,
    source: String,
}

#[derive(Serialize)]
struct SkippedEntry {
    path: String,
    reason: String,
    source: String,
}

/// Without its value, which may be a secret.
#[derive(Serialize)]
struct Variable {
    name: String,
    source: String,
}

#[derive(Serialize)]
struct NetworkEntry {
    mode: String,
    source: String,
    /// These six are in force only with the proxy.
    allow: Vec<Entry>,
    deny: Vec<Entry>,
    credentials: Vec<Entry>,
    allow_requests: Vec<Entry>,
    allow_push: Vec<Entry>,
    /// The hosts whose pushes are read, besides those of `allow_requests`.
    git_hosts: Vec<Entry>,
    publish: Vec<Entry>,
    host_ports: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    value: String,
    source: String,
}

fn entries<T>(list: &[Sourced<T>], describe: impl Fn(&T) -> String) -> Vec<Entry> {
    list.iter()
        .map(|entry| Entry { value: describe(&entry.value), source: entry.source.to_string() })
        .collect()
}

#[derive(Serialize)]
struct Subagents {
    /// How many sandboxes are around this one.
    depth: u32,
    max_depth: u32,
    max_concurrent: u32,
    inherit_grants: String,
}

#[derive(Serialize)]
pub struct GapReport {
    pub name: String,
    pub accepted: bool,
    pub detail: &'static str,
    pub remedy: &'static str,
}

#[derive(Serialize)]
struct Mount {
    path: String,
    kind: &'static str,
    landlock: Option<Rights>,
}

fn access_name(verdict: Verdict<'_>) -> &'static str {
    match (verdict, verdict.access()) {
        (Verdict::Granted(_, grant), _) if grant.role == Role::Socket => "socket",
        (Verdict::Granted(_, grant), _) if grant.role == Role::Device => "device",
        (Verdict::Hidden(..), _) => "hidden",
        (Verdict::Private(_), _) => "private",
        (_, Some(Access::Write)) => "write",
        (_, Some(Access::Read)) => "read",
        (_, None) => "none",
    }
}

impl PathEntry {
    fn new(policy: &Policy, path: &RealPath, source: &Source) -> Self {
        let is_cache = policy.authority.grants.get(path).is_some_and(Grant::is_cache);
        let access = if is_cache { "cache" } else { access_name(policy.verdict(path)) };
        Self { path: path.to_string(), access, source: source.to_string() }
    }

    /// The entries for files that are not mounts of the host's.
    fn of_files(policy: &Policy) -> impl Iterator<Item = Self> {
        let carried =
            policy.authority.home_copies.iter().map(|(path, file)| {
                (path, if file.is_written_back { "write" } else { "copy" }, &file.source)
            });
        let substitutes =
            policy.authority.substitutes.iter().map(|(path, (_, source))| (path, "read", source));
        carried.chain(substitutes).map(|(path, access, source)| Self {
            path: path.to_string(),
            access,
            source: source.to_string(),
        })
    }

    /// The entry for `path`, if something at that very path decides its access.
    fn deciding(policy: &Policy, path: &RealPath) -> Option<Self> {
        let lift = [&policy.authority.hidden, &policy.authority.protected]
            .into_iter()
            .find_map(|mask| mask.marks().get(path).filter(|mark| !mark.on));
        let grant = policy.authority.grants.get(path).map(|grant| &grant.source);
        let source = match policy.verdict(path) {
            Verdict::Hidden(at, source) | Verdict::Protected(at, source) => {
                (at == path || grant.is_some()).then_some(source)
            }
            Verdict::Granted(..) => grant.or(lift.map(|mark| &mark.source)),
            Verdict::Private(_) | Verdict::Outside => grant,
        };
        source.map(|source| Self::new(policy, path, source))
    }
}

impl GapReport {
    pub fn all(sandbox: &Sandbox) -> Vec<Self> {
        let report = |gap| {
            let (detail, remedy) = gaps::describe(gap);
            Self { name: name_of(&gap), accepted: gaps::is_accepted(&sandbox.policy, gap), detail, remedy }
        };
        sandbox.gaps.iter().copied().map(report).collect()
    }
}

impl Mount {
    fn of(step: &Step) -> Option<Self> {
        let kind = match &step.action {
            Action::Directory { .. } if step.rule.is_some() => "directory",
            Action::Directory { .. } | Action::Placeholder => return None,
            Action::File(_) | Action::Substitute(_) => "file",
            Action::Allow => "rule",
            Action::Overlay { .. } => "overlay",
            Action::Socket => "socket",
            Action::Link(_) | Action::Redirect(_) => "link",
            Action::Bind { access: Access::Write, .. } | Action::Private { .. } => "bind",
            Action::Bind { .. } => "bind-read-only",
            Action::BindIdMapped => "bind-disowned",
            Action::Device => "device",
            Action::Pin => "pin",
            Action::Protect => "protect",
            Action::Hide | Action::HideAllBut => "hide",
            Action::Tmpfs => "tmpfs",
            Action::Proc(_) => "proc",
            Action::Devpts => "devpts",
        };
        Some(Self { path: step.path.to_string(), kind, landlock: step.rule })
    }
}

impl Report {
    fn new(sandbox: &Sandbox) -> Result<Self> {
        let policy = &sandbox.policy;
        let plan = plan::make(policy, &sandbox.host, &RealPath::new("/"))?;
        let mut fixtures = crate::mounts::fixtures::steps(sandbox.host.is_root());
        fixtures.push(Step {
            path: RealPath::new(INSIDE_SOCKET),
            action: Action::Socket,
            rule: Some(Rights::Connect),
        });
        fixtures.retain(|_| policy.authority.isolation.value == Isolation::Full);
        let marks = policy.authority.marked_paths();
        let paths: BTreeSet<&RealPath> = policy
            .authority
            .grants
            .keys()
            .chain(marks.filter(|path| path.symlink_metadata().is_ok()))
            .collect();
        let placeholders = placeholders::needed(policy);
        let is_placed = |path: &RealPath| placeholders.iter().any(|(placed, _)| placed == path);
        let absent = plan::absent(&plan.guards, &plan.steps).filter_map(|path| {
            let reason = match policy.verdict(&path) {
                _ if is_placed(&path) => "it does not exist, so a launch guards a placeholder",
                Verdict::Hidden(..) => "it does not exist; if it appears it is hidden, and a warning follows",
                _ => "it does not exist, so it cannot be guarded; a warning follows if it appears",
            };
            let PathEntry { path, source, .. } = PathEntry::deciding(policy, &path)?;
            Some(SkippedEntry { path, reason: reason.to_owned(), source })
        });
        let skipped = policy.options.skipped.iter().map(|skipped| SkippedEntry {
            path: skipped.entry.clone(),
            reason: skipped.reason.clone(),
            source: skipped.source.to_string(),
        });
        let lazy_caches = policy.options.lazy_caches.iter().map(|(path, source)| SkippedEntry {
            path: path.to_string(),
            reason: "it is kept for the project once a run has made it".to_owned(),
            source: source.to_string(),
        });
        let alerts = policy
            .authority
            .alerts
            .iter()
            .filter(|(path, _)| policy.verdict(path).access() == Some(Access::Write));
        let filters = policy.authority.egress.all_filters();
        let env = environment::build(policy, &RealPath::new("/")).into_iter();
        Ok(Self {
            profiles: policy.options.profiles.clone(),
            isolation: name_of(&policy.authority.isolation.value),
            copy_on_write: policy.authority.copy_on_write.value,
            watch: policy.authority.watching.value != crate::policy::Watching::Nothing,
            allow_userns: policy.authority.allow_userns.value,
            allow_inner_sandbox: policy.authority.allow_inner_sandbox.value,
            working_dir: PathEntry::new(
                policy,
                &policy.authority.working_dir.value,
                &policy.authority.working_dir.source,
            ),
            paths: paths
                .into_iter()
                .filter_map(|path| PathEntry::deciding(policy, path))
                .chain(PathEntry::of_files(policy))
                .collect(),
            alerts: alerts.map(|(path, source)| PathEntry::new(policy, path, source)).collect(),
            skipped: skipped.chain(absent).chain(lazy_caches).collect(),
            env: env
                .map(|(name, value)| Variable {
                    name: show(&name).to_string(),
                    source: value.source.to_string(),
                })
                .collect(),
            network: NetworkEntry {
                mode: name_of(&policy.authority.network.value),
                source: policy.authority.network.source.to_string(),
                allow: entries(&policy.authority.egress.allow, ToString::to_string),
                deny: entries(&policy.authority.egress.deny, ToString::to_string),
                credentials: entries(&policy.authority.egress.credentials, |credential| {
                    credential.target.to_string()
                }),
                allow_requests: entries(&filters.requests, ToString::to_string),
                allow_push: entries(&filters.push, ToString::to_string),
                git_hosts: entries(&filters.git_hosts, ToString::to_string),
                publish: entries(&policy.authority.egress.publish, ToString::to_string),
                host_ports: entries(&policy.authority.egress.host_ports, ToString::to_string),
            },
            limits: policy.authority.limits.outline(),
            logs: entries(&policy.authority.logs, |sink| match sink {
                Sink::File(path) => path.to_string(),
                Sink::Journal => "the journal".to_owned(),
            }),
            approver: entries(policy.authority.approver.as_slice(), ToString::to_string).pop(),
            timeout_seconds: policy.authority.limits.outline().timeout_seconds,
            subagents: Subagents {
                depth: policy.authority.depth,
                max_depth: policy.authority.max_depth.value,
                max_concurrent: policy.authority.max_concurrent.value,
                inherit_grants: name_of(&policy.options.inherit_grants.value),
            },
            gaps: GapReport::all(sandbox),
            landlock_abi: sandbox.host.landlock_abi,
            seccomp_denies: plan::filter(policy, &sandbox.host).summary(),
            mounts: fixtures.iter().chain(&plan.steps).filter_map(Mount::of).collect(),
        })
    }
}
