//! The lines of the event stream.
//!
//! The fields are a public interface. Add to them; never rename one.

use std::ffi::OsString;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Error, reason};
use crate::paths::RealPath;
use crate::policy::mask::Mask;
use crate::policy::{Access, Network, Policy, Role, Sourced};
use crate::protocol::call::Subject;
use crate::protocol::exec::Visit;
use crate::protocol::job::Launch;
use crate::protocol::log::{Applied, Entry};
use crate::protocol::messages::Ending;
use crate::protocol::plan::Action;
use crate::text::{is_active, show};

#[derive(Serialize)]
pub struct Line {
    #[serde(serialize_with = "rfc_3339")]
    pub time: SystemTime,
    event: &'static str,
    run: String,
    uid: u32,
    /// The top-level runner's.
    pid: u32,
    #[serde(flatten)]
    details: Value,
}

fn rfc_3339<S: serde::Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_micros(*time))
}

/// An event's name, and its own fields.
pub type Event = (&'static str, Value);

impl Line {
    pub fn new(time: SystemTime, route: &[String], pid: u32, (event, details): Event) -> Self {
        Self { time, event, run: route.join("/"), uid: rustix::process::geteuid().as_raw(), pid, details }
    }

    pub fn text(&self) -> String {
        inert(&serde_json::to_string(self).unwrap_or_default()) + "\n"
    }
}

/// The same JSON, with escapes for the characters that a terminal would act on and JSON allows raw.
pub fn inert(json: &str) -> String {
    let escape = |c| if c > '~' && is_active(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    json.chars().map(escape).collect()
}

/// A sub-agent's `policy` comes from inside its parent, so what init acts on is taken from `launch`.
pub fn start(Launch { plan, job, profiles, .. }: &Launch, policy: &Policy, depth: u32) -> Event {
    let mut outline = outline(policy);
    for step in &plan.steps {
        let (from, access) = match &step.action {
            Action::Bind { from, access, .. } => (from, *access),
            action
                if crate::policy::git_guards::is_copied_directory(action)
                    && policy.verdict(&step.path).access().is_some() =>
            {
                continue;
            }
            Action::Private { from } if !is_private(policy, &step.path) => (from, Access::Write),
            Action::Socket | Action::Device => (&step.path, Access::Read),
            _ => continue,
        };
        if policy.verdict(from).access() < Some(access) && !from.starts_with(crate::paths::inside::INSIDE) {
            outline["paths"][from.to_string()] = json!(access);
        }
    }
    if !plan.own_network {
        outline["network"]["mode"] = json!(Network::Host);
    }
    let directory = match policy.authority.isolation.value {
        crate::policy::Isolation::Full => &plan.working_dir,
        crate::policy::Isolation::Landlock => &policy.authority.working_dir.value,
    };
    let details = json!({
        "command": words(&job.argv),
        "profiles": profiles,
        "directory": directory.to_string(),
        "depth": depth,
        "policy": outline,
    });
    ("start", details)
}

/// `number` tells an `exec` from the others in this log.
pub fn visit(visit: &Visit, working_dir: &RealPath, number: u64) -> Event {
    match visit {
        Visit::Command(exec) => {
            let variables: Vec<_> = exec.env.iter().map(|(name, _)| show(name).to_string()).collect();
            let directory = working_dir.join_or_replace(&exec.directory).to_string();
            (
                "exec",
                json!({ "exec": number, "command": words(&exec.argv), "directory": directory, "variables": variables }),
            )
        }
        Visit::Copy { path, is_inward } => {
            let direction = if *is_inward { "in" } else { "out" };
            ("copy", json!({ "direction": direction, "path": working_dir.join_or_replace(path).to_string() }))
        }
    }
}

fn is_private(policy: &Policy, path: &RealPath) -> bool {
    policy.authority.grants.get(path).is_some_and(|grant| matches!(grant.role, Role::Private(_)))
}

/// None for a start, which has more to it.
pub fn of(entry: Entry) -> Option<Event> {
    Some(match entry {
        Entry::Start(_) | Entry::Visit => return None,
        Entry::Applied(Applied { work, is_undo, changes, paths }) => (
            if is_undo { "undo" } else { "apply" },
            json!({ "work": work, "changes": changes, "paths": paths }),
        ),
        Entry::Grant(Subject::Path(path, access)) => {
            ("grant", json!({ "path": path.to_string(), "access": access }))
        }
        Entry::Grant(Subject::Host(rule, is_allowed)) => {
            ("grant", json!({ "host": rule, "access": if is_allowed { "allow" } else { "deny" } }))
        }
        Entry::Request(fields) => ("request", serde_json::from_str(&fields).ok()?),
        Entry::Answer(fields) => ("answer", serde_json::from_str(&fields).ok()?),
        Entry::Denied(denial) => ("denied", json!(denial)),
        Entry::Warning(message) => ("warning", json!({ "message": message })),
        Entry::Credential { host, method, path, status, sub_agent } => (
            "credential",
            json!({ "host": host, "method": method, "path": path, "status": status, "subagent": sub_agent }),
        ),
        Entry::Dropped(count) => {
            let message = format!("{count} events were dropped, because the log was not read in time");
            ("warning", json!({ "message": message, "dropped": count }))
        }
        Entry::Exit(ending) => ("exit", json!(Exit::of(ending.as_ref()))),
    })
}

/// How a run ended, for the log and the report.
#[derive(Clone, Serialize, serde::Deserialize)]
pub struct Exit {
    pub ending: String,
    pub status: Option<u8>,
    pub signal: Option<i32>,
    pub reason: Option<String>,
}

impl Exit {
    pub const FAILURE: u8 = 125;
    pub const NOT_FOUND: u8 = 127;

    /// As a shell gives it.
    pub fn code(&self) -> u8 {
        self.status.or(self.signal.map(|number| 128 | number as u8)).unwrap_or(Self::FAILURE)
    }

    /// An error means that the command never started.
    pub fn of(ending: Result<&Ending, &Error>) -> Self {
        let killed = Err(libc::SIGKILL);
        let (ending, status, reason) = match ending {
            Ok(Ending::Exited(status)) => ("exited", Ok(*status), None),
            Ok(Ending::Signalled(number)) => ("signalled", Err(*number), None),
            Ok(Ending::TimedOut) => ("timed-out", Ok(124), None),
            Ok(Ending::OutOfMemory) => ("out-of-memory", killed, None),
            Ok(Ending::Abandoned) => ("abandoned", killed, None),
            Ok(Ending::CannotExec(errno)) => {
                let status = if *errno == libc::ENOENT { Self::NOT_FOUND } else { 126 };
                ("cannot-exec", Ok(status), Some(reason(std::io::Error::from_raw_os_error(*errno))))
            }
            Ok(Ending::Broken(error)) => ("broken", killed, Some(error.to_string())),
            Err(error) => ("failed", Ok(Self::FAILURE), Some(error.to_string())),
        };
        Self { ending: ending.to_owned(), status: status.ok(), signal: status.err(), reason }
    }
}

pub fn words(argv: &[OsString]) -> Vec<String> {
    argv.iter().map(|word| word.to_str().map_or_else(|| show(word).to_string(), str::to_owned)).collect()
}

/// What a policy gives, without any variable's value.
pub fn outline(policy: &Policy) -> Value {
    fn texts<T: ToString>(entries: &[Sourced<T>]) -> Vec<String> {
        entries.iter().map(|entry| entry.value.to_string()).collect()
    }
    let marked = |mask: &Mask| -> Vec<_> {
        let is_shown = |path: &RealPath| {
            policy
                .authority
                .grants
                .keys()
                .any(|granted| granted.starts_with(path) || path.starts_with(granted))
        };
        let marks = mask.marks().iter().filter(|(path, mark)| mark.on && is_shown(path));
        marks.map(|(path, _)| path.to_string()).collect()
    };
    let grants = policy.authority.grants.iter().filter(|(_, grant)| !matches!(grant.role, Role::Private(_)));
    let grants =
        grants.filter_map(|(path, _)| Some((path.to_string(), json!(policy.verdict(path).access()?))));
    let copies = policy
        .authority
        .home_copies
        .values()
        .map(|file| (file.seed.to_string(), json!(if file.is_written_back { "write" } else { "copy" })));
    let egress = &policy.authority.egress;
    let mut network = json!({ "mode": policy.authority.network.value, "publish": texts(&egress.publish), "host_ports": texts(&egress.host_ports) });
    if policy.authority.network.value == crate::policy::Network::Proxy {
        network["allow"] = json!(texts(&egress.allow));
        network["deny"] = json!(texts(&egress.deny));
        let filters = egress.all_filters();
        network["allow_requests"] = json!(texts(&filters.requests));
        network["allow_push"] = json!(texts(&filters.push));
        network["credentials"] =
            egress.credentials.iter().map(|credential| credential.value.target.to_string()).collect();
    }
    json!({
        "isolation": policy.authority.isolation.value,
        "paths": grants.chain(copies).collect::<serde_json::Map<_, _>>(),
        "hidden": marked(&policy.authority.hidden),
        "protected": marked(&policy.authority.protected),
        "variables": texts(&policy.authority.variables.inherit).iter().chain(policy.authority.variables.set.keys()).collect::<Vec<_>>(),
        "network": network,
        "limits": policy.authority.limits.outline(),
    })
}
