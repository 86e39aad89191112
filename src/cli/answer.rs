//! `sandbox-run approve` and `sandbox-run refuse`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::print_json;
use super::requests::running;
use super::save::SavedProfile;
use crate::client::requests::{self, Approval};
use crate::error::{Cannot, Result, error};
use crate::inbox::Query;
use crate::paths::RealPath;
use crate::policy::places::Places;
use crate::text::show;

#[derive(clap::Args)]
pub struct Approve {
    /// The request's ID, as `requests` shows it
    id: String,
    /// The requested path. You must repeat it here to approve a sensitive one, such as ~/.ssh or a system
    /// directory
    #[arg(value_hint = clap::ValueHint::AnyPath)]
    path: Option<PathBuf>,
    /// Give the path read-only, even if the request was to write
    #[arg(long)]
    ro: bool,
    /// Also add the path or host to this profile, for later runs
    #[arg(long, value_name = "PROFILE")]
    save: Option<OsString>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Refuse {
    /// The request's ID, as `requests` shows it
    id: String,
    /// The reason, which is shown to the sandbox that asked
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    why: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn approve(Approve { id, path, ro, save, json }: Approve) -> Result<u8> {
    let places = Places::find();
    let running = running(&places)?;
    // First, so that a profile which cannot take the line leaves the request waiting.
    let profile = save.map(|name| SavedProfile::open(&places, &name)).transpose()?;
    // No link is followed, or the agent could choose what the name stands for.
    let absolute = |path: PathBuf| {
        std::path::absolute(places.argument(&path)).cannot(format_args!("resolve \"{}\"", show(&path)))
    };
    let approval = Approval { read_only: ro, named: path.map(absolute).transpose()?.map(RealPath::new) };
    let answered =
        requests::answer(&running, &requests::find(&running, &id)?, &Query::Approve { id, approval })?;
    let request = &answered.request;
    tracing::info!("{} can now {}", request.run, request.want);
    if let Some(profile) = profile {
        profile.add(&places, &request.want).map_err(|why| error!("it is granted, but not saved: {why}"))?;
    }
    if json { print_json(&answered.json()) } else { Ok(0) }
}

pub fn refuse(Refuse { id, why, json }: Refuse) -> Result<u8> {
    let running = running(&Places::find())?;
    let why = why.map(|why| why.chars().take(2000).collect());
    let answered = requests::answer(&running, &requests::find(&running, &id)?, &Query::Refuse { id, why })?;
    tracing::info!("{} may not {}", answered.request.run, answered.request.want);
    if json { print_json(&answered.json()) } else { Ok(0) }
}
