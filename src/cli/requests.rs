//! `sandbox-run requests`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::{FAILURE, print, print_json, table};
use crate::client::Running;
use crate::client::requests::{self, Request, Want};
use crate::error::{Result, error};
use crate::policy::name_of;
use crate::policy::places::Places;
use crate::sys::poll;
use crate::text::quote;

/// Runs come and go, so following is looking again.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Keep running, and print each new request as it arrives
    #[arg(short, long)]
    follow: bool,
    /// Print JSON. With --follow, each request is one line
    #[arg(long)]
    json: bool,
}

/// For those who list or answer requests.
pub fn running(places: &Places) -> Result<Running> {
    if places.landlock_run.is_some() {
        return Err(error!("with --isolation landlock, a sandbox has no requests to answer"));
    }
    Running::without_search(places)
}

pub fn run(args: Args) -> Result<u8> {
    let running = running(&Places::find())?;
    if args.follow {
        return follow(&running, args.json);
    }
    let (waiting, silent) = requests::list(&running);
    if args.json {
        print_json(&waiting.iter().map(Request::json).collect::<Vec<_>>())?;
    } else if !waiting.is_empty() {
        let header = ["ID", "RUN", "KIND", "TARGET", "WHY"].map(str::to_owned);
        print(table("", &[header].into_iter().chain(waiting.iter().map(row)).collect::<Vec<_>>()))?;
    }
    silent.iter().for_each(|(name, why)| tracing::error!("run {name} does not answer: {why}"));
    Ok(if silent.is_empty() { 0 } else { FAILURE })
}

fn follow(running: &Running, json: bool) -> Result<u8> {
    let (mut shown, mut named) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let (waiting, silent) = requests::list(running);
        for request in waiting.iter().filter(|request| !shown.contains(&request.id)) {
            print(if json { format!("{}\n", request.json()) } else { table("", &[row(request)]) })?;
        }
        // Those of a run that has missed a turn are still waiting.
        if silent.is_empty() {
            shown.clear();
        }
        shown.extend(waiting.into_iter().map(|request| request.id));
        for (name, why) in silent.into_iter().filter(|(name, _)| named.insert(name.clone())) {
            tracing::warn!("run {name} does not answer: {why}");
        }
        // This ends early only if the reader has gone.
        if !poll::ready(std::io::stdout(), PollFlags::empty(), Some(Instant::now() + INTERVAL)).is_empty() {
            return Ok(0);
        }
    }
}

/// The agent chose the target and the words, so both are quoted, and our own notes stand between them.
fn row(request: &Request) -> [String; 5] {
    let (kind, target) = match &request.want {
        Want::Path(path, access) => (name_of(access), quote(&**path)),
        Want::Host(rule) => ("host".to_owned(), rule.to_string()),
    };
    let notes = [
        request.caution.clone(),
        request.asked.as_ref().map(|asked| format!("by a link from {}", quote(asked))),
        request.automatic.then(|| "refused by the proxy".to_owned()),
        (request.count > 1).then(|| format!("{} times", request.count)),
    ];
    let notes = notes.into_iter().flatten().map(|note| format!("({note})"));
    let why = notes.chain(request.why.as_ref().map(|why| format!("\"{}\"", why.replace('"', "\\\""))));
    [request.id.clone(), request.run.clone(), kind, target, why.collect::<Vec<_>>().join(" ")]
}
