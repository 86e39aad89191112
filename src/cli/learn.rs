//! `sandbox-run learn`: the profile lines that a run's denials call for.

use std::collections::BTreeSet;
use std::ffi::OsString;

use super::options::Options;
use crate::error::Result;
use crate::launch::Need;
use crate::policy::Access;
use crate::policy::path::RealPath;
use crate::policy::places::Places;
use crate::sys::kernel::matches;
use crate::text::show;

const SECRET_NAMES: [&str; 12] = [
    "*.pem",
    "*.key",
    "*.p12",
    "*.kdbx",
    "id_*",
    ".env",
    ".env.*",
    "*secret*",
    "*token*",
    "*credential*",
    "*password*",
    "auth.json",
];

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

pub fn run(Args { command, mut options }: Args) -> Result<u8> {
    options.learn = true;
    super::run::run(options, command, |places, needs| super::print(render(places, needs)).map(drop))
}

fn render(places: &Places, needs: &BTreeSet<Need>) -> String {
    let (key_stores, _) = places.key_stores();
    let grants = || {
        needs.iter().filter_map(|need| {
            if let Need::Grant(path, access) = need { Some((path, *access)) } else { None }
        })
    };
    let is_needless = |path: &RealPath, access| {
        let is_covered = |(other, held): (&RealPath, Access)| {
            held == Access::Write && (path.is_below(other) || path == other && access == Access::Read)
        };
        // A directory that was only passed through on the way to something else.
        let leads_on = |(other, _): (&RealPath, Access)| access == Access::Read && other.is_below(path);
        grants().any(|other| is_covered(other) || leads_on(other))
    };
    let caution = |path: &RealPath| {
        let name = path.file_name().unwrap_or_default().to_ascii_lowercase();
        let is_secret = key_stores.iter().any(|store| path.starts_with(store) || store.starts_with(path))
            || SECRET_NAMES.iter().any(|pattern| matches(pattern.as_ref(), &name));
        is_secret
            .then(|| "looks like a secret".to_owned())
            .or_else(|| places.sensitivity(path, &key_stores).map(|what| format!("is {what}")))
    };
    let mut lists = [
        ("read", String::new()),
        ("write", String::new()),
        ("unhide", String::new()),
        ("unprotect", String::new()),
    ];
    for need in needs {
        let (list, path, caution) = match need {
            Need::Grant(path, access) if is_needless(path, *access) => continue,
            Need::Grant(path, access) => (usize::from(*access == Access::Write), path, caution(path)),
            Need::Unhide(path) => (2, path, caution(path).or(Some("is hidden on purpose".to_owned()))),
            Need::Unprotect(path) => (3, path, Some("is protected on purpose".to_owned())),
        };
        lists[list].1 += &match (literal(path, &places.home.real), caution) {
            (Some(literal), None) => format!("    {literal},\n"),
            (Some(literal), Some(caution)) => format!("    # {literal},  # {caution}\n"),
            (None, _) => format!("    # {path} cannot be written in a profile: use a flag\n"),
        };
    }
    let lists: String = lists
        .iter()
        .filter(|(_, lines)| !lines.is_empty())
        .map(|(key, lines)| format!("{key} = [\n{lines}]\n"))
        .collect();
    if lists.is_empty() {
        "# Nothing was denied.\n".to_owned()
    } else {
        format!("# Read these before you use them: the command chose them.\n[paths]\n{lists}")
    }
}

/// `path` as a TOML string that a profile reads back as that very path.
fn literal(path: &RealPath, home: &RealPath) -> Option<String> {
    let text = path
        .strip_prefix(home)
        .map_or_else(|_| path.to_path_buf(), |rest| std::path::Path::new("~").join(rest));
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if show(&c.to_string()).to_string().starts_with('\\') => format!("\\U{:08x}", u32::from(c)),
        _ => c.to_string(),
    };
    Some(format!("\"{}\"", text.to_str()?.replace("${", "$${").chars().map(escape).collect::<String>()))
}
