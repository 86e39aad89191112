//! Which agents run their commands in a bubblewrap of their own, and so need `allow_inner_sandbox`.

use std::ffi::OsString;
use std::path::Path;

use super::claude;
use crate::paths::RealPath;
use crate::policy::Source;
use crate::policy::places::Places;

pub enum Need {
    /// The agent's sandbox is on, by its default or by the user's choice.
    Chosen(Source),
    /// It is on by a file that may have come with the project, which cannot take a layer away.
    Untrusted(Source),
}

/// None if `program` has no such sandbox, or if that is off.
pub fn need(program: &str, arguments: &[OsString], places: &Places, project: &RealPath) -> Option<Need> {
    let arguments: Vec<_> = arguments
        .iter()
        .map(|word| word.to_str().unwrap_or_default())
        .take_while(|word| *word != "--")
        .collect();
    match program {
        "codex" => {
            let own = project.join(".codex/config.toml");
            let is_on = |project_file| codex_is_sandboxed(&arguments, places, project, project_file);
            is_on(Some(own.clone())).then(|| match is_on(None) {
                true => Need::Chosen(Source::rule("Codex's own sandbox")),
                false => Need::Untrusted(Source::Foreign(own.to_string().into())),
            })
        }
        "claude" => claude::own_sandbox::need(last_value(&arguments, &["--settings"]), places, project),
        _ => None,
    }
}

/// The values of an option, as in `-s X`, `-sX`, `--sandbox X` and `--sandbox=X`.
fn values<'a>(arguments: &[&'a str], names: &[&str]) -> Vec<&'a str> {
    let value = |at: usize, name: &str| match arguments[at].strip_prefix(name)? {
        "" => arguments.get(at + 1).copied(),
        rest => rest.strip_prefix('=').or(Some(rest).filter(|_| !name.starts_with("--"))),
    };
    (0..arguments.len()).filter_map(|at| names.iter().find_map(|name| value(at, name))).collect()
}

fn last_value<'a>(arguments: &[&'a str], names: &[&str]) -> Option<&'a str> {
    values(arguments, names).pop()
}

fn codex_is_sandboxed(
    arguments: &[&str],
    places: &Places,
    project: &RealPath,
    project_file: Option<RealPath>,
) -> bool {
    const KEYS: [&str; 2] = ["sandbox_mode", "default_permissions"];
    if arguments.iter().any(|word| ["--dangerously-bypass-approvals-and-sandbox", "--yolo"].contains(word)) {
        return false;
    }
    let moved = places.variable("CODEX_HOME").filter(|home| !home.is_empty());
    let home = moved.map_or_else(|| places.home.real.join(".codex"), |home| project.join_or_replace(home));
    let profile =
        last_value(arguments, &["-p", "--profile"]).map(|name| home.join(format!("{name}.config.toml")));
    let files = [
        profile,
        project_file,
        Some(home.join("config.toml")),
        Some(RealPath::new("/etc/codex/config.toml")),
    ];
    let overridden = values(arguments, &["-c", "--config"]).into_iter().rev().find_map(|setting| {
        let (key, value) = setting.split_once('=')?;
        KEYS.contains(&key.trim()).then(|| value.trim().trim_matches(['"', '\'']))
    });
    // Codex says what is wrong with a file that it cannot read.
    let in_file = |file: &Path| {
        let (bytes, _) =
            crate::file::read_regular(rustix::fs::CWD, &file.canonicalize().ok()?, 1 << 20).ok()?;
        let table: toml::Table = toml::from_str(&crate::file::text(bytes).ok()?).ok()?;
        KEYS.iter().find_map(|key| Some(table.get(*key)?.as_str()?.to_owned()))
    };
    let mode = last_value(arguments, &["-s", "--sandbox"]).or(overridden).map(str::to_owned);
    let mode = mode.or_else(|| files.iter().flatten().find_map(|file| in_file(file)));
    mode.is_none_or(|mode| mode.trim_start_matches(':') != "danger-full-access")
}
