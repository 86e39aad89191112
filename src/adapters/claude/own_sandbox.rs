//! Whether Claude Code's own sandbox is on.

use std::path::Path;

use super::files::{is_managed, usual_files};
use crate::adapters::document::Node;
use crate::adapters::inner_sandbox::Need;
use crate::paths::RealPath;
use crate::policy::Source;
use crate::policy::ignored::{Ignored, Status};
use crate::policy::places::Places;
use crate::text::show;

/// `given` is the value of its `--settings`: JSON, or a file. Claude Code reports a file that is wrong.
pub fn need(given: Option<&str>, places: &Places, project: &RealPath) -> Option<Need> {
    let enabled = |settings: Node| Some(settings.top().get("sandbox.enabled").ok()??.is_on());
    let in_file = |file: &Path| enabled(Node::read(file, false).ok()?);
    let source = |file: &Path| Source::Foreign(format!("sandbox.enabled in {}", show(file)).into());
    // Each choice with its need, from the weakest to the one that decides.
    let (mut choices, mut managed) = (Vec::new(), Vec::new());
    for (file, root, is_trusted) in usual_files(places, project).ok()? {
        let Some(is_on) = in_file(&file) else { continue };
        let need = match is_trusted || is_users_own(&file, &root, places) {
            true => Need::Chosen(source(&file)),
            false => Need::Untrusted(source(&file)),
        };
        if is_managed(&file) { &mut managed } else { &mut choices }.push((is_on, need));
    }
    let by_flag = given.and_then(|given| match serde_json::from_str::<serde_json::Value>(given) {
        Ok(settings) => settings["sandbox"]["enabled"].as_bool(),
        Err(_) => in_file(&project.join_or_replace(given)),
    });
    choices.extend(by_flag.map(|is_on| (is_on, Need::Chosen(Source::rule("Claude Code's --settings")))));
    choices.extend(managed);
    let still_on = choices.into_iter().rev().take_while(|(is_on, _)| *is_on);
    still_on.map(|(_, need)| need).min_by_key(|need| matches!(need, Need::Untrusted(_)))
}

/// `/sandbox` writes this file. If git ignores it, it came with no clone, and no run can change it.
fn is_users_own(file: &Path, root: &Path, places: &Places) -> bool {
    let mut ignored = Ignored::new(&places.tracer, &places.home.real, &|name| places.variable(name));
    let (root, path) = (RealPath::new(root), RealPath::new(file));
    file.ends_with("settings.local.json")
        && places.tracer.trace(&root, file).links.is_empty()
        && ignored.status(&root, &path, false) == Status::Ignored
}
