//! mise's global choice of versions, without the rest of the file that holds it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::Resolver;
use crate::policy::Source;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    tools: BTreeMap<String, toml::Value>,
}

impl Resolver<'_> {
    /// Its shims run nothing without `[tools]`, and `[env]` beside that often holds secrets.
    pub(super) fn mise_tools(&mut self) {
        let (places, home) = (self.places, &self.places.home.real);
        if !self.policy.authority.grants.values().any(|grant| grant.source == Source::Profile("mise".into()))
        {
            return;
        }
        let config_home =
            places.moved("XDG_CONFIG_HOME", ".config").unwrap_or_else(|| PathBuf::from(".config"));
        let trace = places.tracer.trace(home, config_home.join("mise/config.toml"));
        let text = crate::file::read_regular(rustix::fs::CWD, &trace.real, MAX_BYTES);
        let text = text.and_then(|(bytes, _)| crate::file::text(bytes)).ok();
        let Some(Config { tools }) = text.and_then(|text| toml::from_str(&text).ok()) else { return };
        if self.policy.verdict(&trace.real).access().is_some()
            || self.projects().planted_link(&trace).is_some()
        {
            return;
        }
        // A JSON string, or a list of them, is TOML too.
        let line =
            |(name, tool)| format!("{} = {}\n", serde_json::json!(name), serde_json::json!(versions(tool)));
        let text: String = ["[tools]\n".to_owned()].into_iter().chain(tools.iter().map(line)).collect();
        let substitute = (text.into_bytes(), Source::rule("mise's versions alone"));
        self.policy.authority.links.extend(trace.links);
        self.policy.authority.substitutes.insert(trace.real, substitute);
    }
}

/// A tool's other options may hold a token.
fn versions(tool: &toml::Value) -> Vec<&str> {
    match tool {
        toml::Value::Array(each) => each.iter().flat_map(versions).collect(),
        _ => tool.get("version").unwrap_or(tool).as_str().into_iter().collect(),
    }
}
