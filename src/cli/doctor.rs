//! `sandbox-run doctor`: finds out by trying.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use clap::Parser;
use serde::Serialize;

use super::explain::GapReport;
use super::options::Options;
use super::{print, print_json, table};
use crate::error::{Cannot, Error, Result};
use crate::policy::places::Places;
use crate::policy::{Network, ceiling, plan};

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Trial {
    #[command(flatten)]
    options: Options,
}

#[derive(Serialize)]
struct Report {
    /// A sandbox can be started.
    ok: bool,
    kernel: String,
    /// 0 without a usable Landlock.
    landlock_abi: u32,
    checks: Vec<Check>,
    gaps: Vec<GapReport>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    detail: String,
    remedy: Option<String>,
}

impl Check {
    fn new(name: &'static str, outcome: Result<String>) -> Self {
        let (ok, text) = (outcome.is_ok(), outcome.unwrap_or_else(|error| error.to_string()));
        let mut lines = text.lines().map(|line| line.trim().trim_start_matches("sandbox-run: ").to_owned());
        Self {
            name,
            ok,
            detail: lines.next().unwrap_or_default(),
            remedy: lines.reduce(|first, next| format!("{first}; {next}")),
        }
    }
}

pub fn run(json: bool) -> Result<u8> {
    let scratch = tempfile::tempdir().cannot("create a scratch directory")?;
    // A ceiling holds no scratch directory, but it does let a run read the directory that it is in.
    let ceiling = Path::new(ceiling::PATH).parent().filter(|_| Path::new(ceiling::PATH).exists());
    let (places, abi) = (Places::find(), plan::landlock_abi());
    let mut place = vec![OsStr::new("--cwd"), ceiling.unwrap_or(scratch.path()).as_os_str()];
    place.extend(ceiling.iter().flat_map(|directory| [OsStr::new("--grant-ro"), directory.as_os_str()]));
    let usual = Trial::try_parse_from(&place).map_err(|cause| Error::new(cause.to_string()))?;
    let usual = usual.options.sandbox(&places, &[]).map(|(sandbox, _)| sandbox);
    let is_cut = ceiling.is_some()
        && usual.as_ref().is_ok_and(|it| it.policy.authority.network.value != Network::Host);

    let mut checks = vec![Check::new("landlock", abi.clone().map(|abi| format!("ABI {abi}")))];
    let mut trial = |name, flags: [&str; 2], enforced: &str| {
        let check = Check::new(name, try_launch(&place, flags).map(|()| enforced.to_owned()));
        let ok = check.ok;
        checks.push(check);
        ok
    };
    if abi.is_ok()
        && !(trial(
            "sandbox",
            ["--net", if is_cut { "none" } else { "host" }],
            "namespaces, mounts, Landlock and seccomp",
        ) && trial("network", ["--net", "none"], "a private network namespace"))
    {
        trial("landlock-only", ["--isolation", "landlock"], "the weaker mode works: --isolation landlock");
    }

    let gaps = match usual {
        Ok(sandbox) => GapReport::all(&sandbox),
        Err(error) => {
            checks.extend(abi.is_ok().then(|| Check::new("profiles", Err(error))));
            Vec::new()
        }
    };
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let ok = checks.iter().all(|check| check.ok);
    // A run does without it. Inside a sandbox we could make no network to try it in.
    checks.extend((ok && !Places::find().inside).then(transparent_proxy));
    let report = Report { ok, kernel, landlock_abi: abi.unwrap_or(0), checks, gaps };
    if json { print_json(&report) } else { print(render(&report)) }?;
    Ok(u8::from(!report.ok))
}

fn transparent_proxy() -> Check {
    let outcome = crate::network::try_redirection().map_err(|error| {
        Error::new(format!("in proxy mode, only programs that use the proxy variables reach a host: {error}"))
            .remedy("load the kernel's modules: modprobe -a nft_chain_nat nft_redir nft_ct")
    });
    Check::new("transparent-proxy", outcome.map(|()| "DNS and plain TCP in proxy mode".to_owned()))
}

/// A real launch, so that `doctor` and a failed run give the same diagnosis.
fn try_launch(place: &[&OsStr], flags: [&str; 2]) -> Result<()> {
    let output = Command::new(std::env::current_exe().cannot("find this program")?)
        .args(flags)
        .args(["--profile", "base"])
        .args(place)
        .args(["--", "sandbox-run", "--version"])
        .stdin(Stdio::null())
        .output()
        .cannot("start a trial run")?;
    match String::from_utf8_lossy(&output.stderr) {
        _ if output.status.success() => Ok(()),
        said if said.is_empty() => Err(Error::new(format!("a trial run ended with {}", output.status))),
        said => Err(Error::new(said)),
    }
}

fn render(report: &Report) -> String {
    let mut rows = vec![["".to_owned(), "kernel".to_owned(), report.kernel.clone()]];
    let mut add = |status: &str, name: &str, detail: &str, remedy: Option<&str>| {
        rows.push([status.to_owned(), name.to_owned(), detail.to_owned()]);
        rows.extend(remedy.map(|remedy| [String::new(), String::new(), format!("remedy: {remedy}")]));
    };
    for check in &report.checks {
        let failed = if report.ok { "missing" } else { "FAILED" };
        add(if check.ok { "ok" } else { failed }, check.name, &check.detail, check.remedy.as_deref());
    }
    for gap in &report.gaps {
        add("gap", &gap.name, gap.detail, Some(gap.remedy));
    }
    table("", &rows)
}
