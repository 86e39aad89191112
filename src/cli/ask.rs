//! `sandbox-run ask`.

use std::path::{Path, PathBuf};

use clap::ValueHint::AnyPath;

use super::{print, print_json};
use crate::client::requests::{self, Answered, Request, State, Want};
use crate::error::{Cannot, Result, error};
use crate::paths::RealPath;
use crate::policy::host::Rule;
use crate::policy::limits::Timeout;
use crate::policy::places::Places;
use crate::policy::{Access, Policy, Verdict};
use crate::supervisor::parent;
use crate::text::show;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Args {
    /// Ask to read and write this directory or file
    #[arg(long, group = "what", value_name = "PATH", value_hint = AnyPath)]
    grant: Option<PathBuf>,
    /// Ask to read this directory or file
    #[arg(long, group = "what", value_name = "PATH", value_hint = AnyPath)]
    grant_ro: Option<PathBuf>,
    /// Ask to reach this host
    #[arg(long, group = "what", value_name = "HOST[:PORT]")]
    allow_host: Option<Rule>,
    /// Why you need it. This is shown to whoever answers
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    why: Option<String>,
    /// Wait this long for the answer, as in 90s or 5m [default: do not wait]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    wait: Option<std::time::Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn duration(text: &str) -> Result<std::time::Duration, String> {
    match text {
        "0" | "0s" => Ok(std::time::Duration::ZERO),
        _ => text.parse().map(|Timeout(time)| time).map_err(|why| why.to_string()),
    }
}

pub fn run(args: Args) -> Result<u8> {
    let places = Places::find();
    let held = parent::find(&places)?.ok_or_else(|| {
        error!("`ask` is for a command inside a sandbox").remedy("on the host, use `sandbox-run grant`")
    })?;
    let want = match (args.allow_host, args.grant.as_ref().or(args.grant_ro.as_ref())) {
        (Some(rule), _) => Want::Host(rule),
        (None, path) => {
            let access = if args.grant.is_some() { Access::Write } else { Access::Read };
            Want::Path(resolve(&places, path.map_or(Path::new(""), PathBuf::as_path))?, access)
        }
    };
    let why = args.why.map(|why| why.chars().take(2000).collect());
    let answered = match foregone(&held.policy, &want, places.inside) {
        Some((state, reason)) => {
            Answered { request: Request::new(held.route.join("/"), want.clone()), state, reason, by: None }
        }
        None => requests::ask(want.clone(), why, args.wait, |request| {
            tracing::info!(
                "request {} waits for somebody outside to run: sandbox-run approve {0}",
                request.id
            )
        })?,
    };
    if args.json { print_json(&answered.json()) } else { print(describe(&answered, &want)) }?;
    Ok(match answered.state {
        State::Granted => 0,
        State::Refused => 1,
        State::Waiting => 2,
    })
}

/// Follows the links that can be seen from here. The inbox follows the host's.
fn resolve(places: &Places, path: &Path) -> Result<RealPath> {
    let path =
        std::path::absolute(places.argument(path)).cannot(format_args!("resolve \"{}\"", show(path)))?;
    Ok(places.tracer.trace(&RealPath::new("/"), path).real)
}

/// The answer, if the sandbox's own policy gives it. This only saves a wait: an approval is checked anew.
fn foregone(policy: &Policy, want: &Want, can_ask: bool) -> Option<(State, Option<String>)> {
    let obstacle = match want {
        Want::Path(path, access) if policy.verdict(path).access() >= Some(*access) => {
            return Some((State::Granted, None));
        }
        Want::Host(rule) if policy.reaches(rule) => {
            let is_limited =
                policy.authority.egress.filters.iter().any(|filter| filter.rules_for(rule).next().is_some());
            let limit = "only for the requests that its rules list, which no answer can change";
            return Some((State::Granted, is_limited.then(|| limit.to_owned())));
        }
        _ if !can_ask => "with --isolation landlock, the rules of a run are fixed at its start".to_owned(),
        Want::Path(path, _) => match policy.verdict(path) {
            Verdict::Protected(at, source) => format!("the run protects {at} ({source})"),
            _ => return None,
        },
        Want::Host(_) => {
            format!("this sandbox has no way out: {}", policy.require_proxy().err()?).replace("\n ", ";")
        }
    };
    Some((State::Refused, Some(obstacle)))
}

fn describe(Answered { request, state, reason, .. }: &Answered, want: &Want) -> String {
    let (id, got) = (&request.id, &request.want);
    match state {
        State::Granted if let Some(limit) = reason => format!("granted: this sandbox can {got}, {limit}\n"),
        State::Granted if got == want => format!("granted: this sandbox can {got}\n"),
        State::Granted => format!("granted: this sandbox can {got}, in answer to the request to {want}\n"),
        State::Refused => format!("refused: {}\n", reason.as_deref().unwrap_or("no reason was given")),
        State::Waiting => format!(
            "waiting: request {id} is to {got}\n  \
             somebody outside this sandbox answers with: sandbox-run approve {id}\n  \
             to wait for that, ask again with --wait 5m\n"
        ),
    }
}
