//! A settings file as a tree of keys, whatever its format, and merging such trees.

use std::io;
use std::path::Path;

use serde_json::{Map, Value};

use crate::policy::glob::matches;

#[derive(Clone, Copy)]
pub enum Format {
    /// With comments, which most agents allow.
    Json,
    Toml,
    /// Lines of `NAME=value`.
    Env,
    /// It has no keys, and is taken whole.
    Text,
}

impl Format {
    pub fn of(file: &Path) -> Self {
        match file.extension().and_then(|extension| extension.to_str()) {
            Some("json" | "jsonc") => Self::Json,
            Some("toml") => Self::Toml,
            Some("env") => Self::Env,
            _ => Self::Text,
        }
    }

    /// An object, or else a string that holds all of the text.
    pub fn parse(self, bytes: &[u8]) -> Value {
        let whole = String::from_utf8_lossy(bytes);
        let text = whole.trim_start_matches('\u{feff}');
        let object = match self {
            Self::Text => None,
            _ if text.trim().is_empty() => Some(Map::new()),
            Self::Json => jsonc_parser::parse_to_serde_value(text, &Default::default()).ok(),
            Self::Toml => toml::from_str(text).ok(),
            Self::Env => {
                let lines = text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
                lines
                    .map(|line| line.split_once('=').map(|(name, value)| (name.into(), value.into())))
                    .collect()
            }
        };
        object.map_or_else(|| whole.into(), Value::Object)
    }

    pub fn render(self, document: &Value) -> io::Result<String> {
        match (self, document) {
            (_, Value::String(text)) => Ok(text.clone()),
            (Self::Toml, _) => toml::to_string(document).map_err(io::Error::other),
            (Self::Env, Value::Object(object)) => {
                let line =
                    |(name, value): (_, &Value)| format!("{name}={}\n", value.as_str().unwrap_or_default());
                Ok(object.iter().map(line).collect())
            }
            _ => Ok(serde_json::to_string_pretty(document)? + "\n"),
        }
    }
}

/// Takes the changes that `weaker` and `stronger` have made to `base`. None stands for what is absent.
pub fn merge(base: Option<&Value>, weaker: Option<&Value>, stronger: Option<&Value>) -> Option<Value> {
    if stronger == base {
        return weaker.cloned();
    }
    let versions = [base, weaker, stronger];
    if weaker == base || !versions.into_iter().flatten().all(Value::is_object) {
        return stronger.cloned();
    }
    let keys = [weaker, stronger].into_iter().flatten().filter_map(Value::as_object).flat_map(Map::keys);
    let members = keys.filter_map(|key| {
        let [base, weaker, stronger] = versions.map(|version| version?.get(key));
        Some((key.clone(), merge(base, weaker, stronger)?))
    });
    Some(Value::Object(members.collect()))
}

/// The part of `document` at `keys`, each of which has dots between its levels, and may have globs.
pub fn pick(document: Option<&Value>, keys: &[impl AsRef<str>]) -> Option<Value> {
    let members = document?.as_object()?.iter().filter_map(|(name, value)| {
        let mut below = Vec::new();
        for key in keys.iter().map(AsRef::as_ref) {
            let (first, rest) = key.split_once('.').map_or((key, None), |(first, rest)| (first, Some(rest)));
            match rest {
                _ if !matches(first.as_ref(), name.as_ref()) => {}
                Some(rest) => below.push(rest),
                None => return Some((name.clone(), value.clone())),
            }
        }
        (!below.is_empty()).then(|| Some((name.clone(), pick(Some(value), &below)?)))?
    });
    Some(members.collect::<Map<_, _>>()).filter(|members| !members.is_empty()).map(Value::Object)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_side_keeps_its_changes_and_the_stronger_wins_a_collision() {
        let base = json!({"both": 0, "gone": 0, "table": {"a": 0}});
        let weaker = json!({"both": 1, "gone": 0, "table": {"a": 0, "b": 1}, "new": {"a": 1}});
        let stronger = json!({"both": 2, "table": {"a": 2}, "new": {"b": 2}});
        let merged = json!({"both": 2, "table": {"a": 2, "b": 1}, "new": {"a": 1, "b": 2}});
        assert_eq!(merge(Some(&base), Some(&weaker), Some(&stronger)), Some(merged));
    }

    #[test]
    fn only_the_named_keys_are_picked() {
        let document = json!({"env": {"A_KEY": 1, "NODE_OPTIONS": 2}, "auth": {"a": 3}, "hooks": 4, "x": {}});
        let picked = json!({"env": {"A_KEY": 1}, "auth": {"a": 3}});
        assert_eq!(pick(Some(&document), &["env.*_KEY", "auth", "hooks.a", "x.y"]), Some(picked));
    }

    #[test]
    fn deep_nesting_is_taken_as_text() {
        for (format, start) in [(Format::Json, r#"{"a": "#), (Format::Toml, "a = ")] {
            assert!(format.parse(format!("{start}{}", "[".repeat(100_000)).as_bytes()).is_string());
        }
    }
}
