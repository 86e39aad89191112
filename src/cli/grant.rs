//! `sandbox-run grant`.

use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::FAILURE;
use crate::client::Running;
use crate::client::requests::{self, Approval, Want};
use crate::error::{Cannot, Result, error};
use crate::inbox;
use crate::paths::RealPath;
use crate::policy::addition::Addition;
use crate::policy::change::{Change, What};
use crate::policy::guards::Guards;
use crate::policy::host::Rule;
use crate::policy::places::Places;
use crate::policy::{Access, name_of, resolve};
use crate::text::{quote, show};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct Args {
    /// The sandbox's name, as `ps` shows it
    run: String,
    /// The directory to give it
    #[arg(group = "what", conflicts_with_all = ["allow_host", "deny_host"])]
    path: Option<PathBuf>,
    /// Give the directory read-only
    #[arg(long, conflicts_with_all = ["allow_host", "deny_host"])]
    ro: bool,
    /// Allow a host or a `*.domain`. Can be repeated
    #[arg(long, group = "what", value_name = "HOST[:PORT]")]
    allow_host: Vec<Rule>,
    /// Block a host, and close open connections to it. Can be repeated
    #[arg(long, group = "what", value_name = "HOST[:PORT]")]
    deny_host: Vec<Rule>,
}

pub fn run(Args { run, path, ro, allow_host, deny_host }: Args) -> Result<u8> {
    if let Some(path) = path {
        return with_guards(&run, path, ro, Guards::default());
    }
    if let Some(rule) = allow_host.iter().find(|rule| deny_host.contains(rule)) {
        return Err(error!("{rule} cannot be both allowed and denied"));
    }
    let running = Running::find(&Places::find())?;
    let route = &running.named(&run)?.description.route;
    // Denials first, so that there is no moment in which a wider rule leads to a denied host.
    for (rules, allows) in [(deny_host, false), (allow_host, true)] {
        for rule in rules {
            let can = if allows { "can now" } else { "can no longer" };
            requests::change_host(&running, route, rule.clone(), allows)?;
            tracing::info!("{} {can} reach {rule}", route.join("/"));
        }
    }
    Ok(0)
}

/// `guards` hold in the directory besides those that the run's own lists give.
pub fn with_guards(name: &str, path: PathBuf, read_only: bool, guards: Guards) -> Result<u8> {
    let places = Places::find();
    if places.inside || places.landlock_run.is_some() {
        return Err(
            error!("`grant` cannot widen anything from inside a sandbox").remedy("run it on the host")
        );
    }
    let access = if read_only { Access::Read } else { Access::Write };
    let path = directory(&places, &places.argument(&path), access)?;
    let running = Running::find(&places)?;
    let route = &running.named(name)?.description.route;
    let top = &route[0];
    if route.len() > 1 {
        return Err(error!("{} is a sub-agent, which can hold no more than its parent", route.join("/"))
            .remedy(format!("grant it to the whole run: sandbox-run grant {top} {}", quote(&*path))));
    }
    let addition = Addition { path: path.clone(), access, guards, is_named: false };
    let change = Change { what: What::Path(addition), to: route.clone(), is_inherited: true, giver: None };
    let (mut status, mut reached) = (0, Vec::new());
    for (route, outcome) in inbox::deliver(&places, &running.store.socket(top), change)? {
        let name = route.join("/");
        match outcome {
            Ok(access) => {
                tracing::info!("{name} can now {} {path}", name_of(&access));
                reached.push((name, access));
            }
            Err(error) => {
                tracing::error!("cannot grant {path} to {name}: {error}");
                status = FAILURE;
            }
        }
    }
    // Whoever has asked for it holds it now, so these approvals change nothing and only end the wait.
    for request in requests::list(&running).0 {
        if let Want::Path(asked, access) = &request.want
            && *asked == path
            && reached.iter().any(|(name, held)| *name == request.run && *held >= Some(*access))
        {
            let _ = requests::approve(
                &running,
                &request,
                Approval { read_only: false, named: Some(path.clone()) },
            );
        }
    }
    Ok(status)
}

fn directory(places: &Places, path: &Path, access: Access) -> Result<RealPath> {
    let trace = places.tracer.trace(
        &RealPath::new("/"),
        std::path::absolute(path).cannot(format_args!("resolve \"{}\"", show(path)))?,
    );
    if let Some(what) =
        places.sensitivity(&trace.real, &places.key_stores().0).filter(|_| !trace.links.is_empty())
    {
        return Err(error!("{} leads by a link to {}, which is {what}", show(path), trace.real)
            .remedy("if you mean it, name that path"));
    }
    let found = trace.found.cannot(format_args!("grant {}", trace.real))?;
    match resolve::unfit(&trace.real, found, access)
        .or((found != FileType::Directory).then_some("it is not a directory"))
    {
        Some(why) => Err(error!("cannot grant {}: {why}", trace.real)),
        None => Ok(trace.real),
    }
}
