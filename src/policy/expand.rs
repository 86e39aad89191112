//! `~`, `${VAR}` and `${VAR:-default}` in a profile's text, and the names for home in a flag's.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::text::show;

#[derive(Debug, PartialEq)]
pub struct Expanded {
    pub text: OsString,
    /// A variable's value is part of the text, so whoever set it chose the result.
    pub from_variable: bool,
}

#[derive(Debug, PartialEq)]
pub enum Unexpanded {
    Unset(String),
    Malformed(&'static str),
}

impl std::fmt::Display for Unexpanded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unset(name) => write!(f, "{} is not set", show(name)),
            Self::Malformed(why) => f.write_str(why),
        }
    }
}

/// An empty variable counts as unset: `${EMPTY}/etc` must not become `/etc`. `$${` is a literal `${`.
pub fn expand(
    text: &OsStr,
    home: &Path,
    lookup: &impl Fn(&str) -> Option<OsString>,
) -> Result<Expanded, Unexpanded> {
    let text = text.to_str().ok_or(Unexpanded::Malformed("it is not UTF-8"))?;
    let (mut out, mut rest) = match text.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => (home.as_os_str().to_owned(), rest),
        _ => (OsString::new(), text),
    };
    let mut from_variable = false;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"].map(OsStr::new));
            rest = after;
            continue;
        }
        let (inner, after) =
            split_at_closing_brace(after).ok_or(Unexpanded::Malformed("`${` has no closing `}`"))?;
        let (name, default) =
            inner.split_once(":-").map_or((inner, None), |(name, default)| (name, Some(default)));
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Err(Unexpanded::Malformed("write ${NAME} or ${NAME:-default}"));
        }
        out.push(before);
        match (lookup(name).filter(|value| !value.is_empty()), default) {
            (Some(value), default) => {
                // A variable that only spells out the default has chosen nothing.
                let usual = default.and_then(|default| expand(default.as_ref(), home, &unset).ok());
                from_variable |= usual.is_none_or(|usual| usual.text != value);
                out.push(value);
            }
            (None, Some(default)) => {
                let default = expand(default.as_ref(), home, lookup)?;
                from_variable |= default.from_variable;
                out.push(default.text);
            }
            (None, None) => return Err(Unexpanded::Unset(name.to_owned())),
        }
        rest = after;
    }
    out.push(rest);
    Ok(Expanded { text: out, from_variable })
}

/// A lookup for which no variable is set.
pub fn unset(_: &str) -> Option<OsString> {
    None
}

/// The variables that `text` names, the outermost first.
pub fn variables_in(text: &OsStr) -> Vec<String> {
    let text = text.to_string_lossy();
    text.split("${").skip(1).filter_map(|rest| rest.split(['}', ':']).next().map(str::to_owned)).collect()
}

/// A flag's path with a leading `~`, `$HOME` or `${HOME}` replaced. No shell has done that if the path was
/// quoted to keep a glob whole, or came from a program. `./~` names a file that is called `~`.
pub fn home_in_flag(path: &Path, home: &Path) -> Option<PathBuf> {
    let first =
        path.iter().next().filter(|first| ["~", "$HOME", "${HOME}"].iter().any(|name| first == name))?;
    let mut expanded = home.as_os_str().to_owned();
    expanded.push(OsStr::from_bytes(&path.as_os_str().as_bytes()[first.len()..]));
    Some(expanded.into())
}

/// None also if defaults are nested beyond reason.
fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    for (at, c) in text.char_indices() {
        open += i32::from(c == '{') - i32::from(c == '}');
        match open {
            0 => return Some((&text[..at], &text[at + 1..])),
            9.. => break,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(text: &str) -> Result<(String, bool), Unexpanded> {
        let lookup = |name: &str| match name {
            "DIR" => Some("/d/${DIR}".into()),
            "EMPTY" => Some("".into()),
            _ => None,
        };
        expand(text.as_ref(), Path::new("/h"), &lookup)
            .map(|e| (e.text.into_string().unwrap(), e.from_variable))
    }

    #[test]
    fn values_are_inserted_once_and_defaults_may_start_at_home() {
        assert_eq!(run("${DIR}/x"), Ok(("/d/${DIR}/x".into(), true)));
        assert_eq!(run("${NONE:-~/.cargo}/bin"), Ok(("/h/.cargo/bin".into(), false)));
        assert_eq!(run("${NONE:-${DIR}}"), Ok(("/d/${DIR}".into(), true)));
        assert_eq!(run("~x/$y/$${DIR}"), Ok(("~x/$y/${DIR}".into(), false)));
    }

    #[test]
    fn an_empty_variable_never_leaves_a_shorter_path() {
        assert_eq!(run("${EMPTY}/etc"), Err(Unexpanded::Unset("EMPTY".into())));
        assert!(matches!(run("${DIR"), Err(Unexpanded::Malformed(_))));
        assert!(matches!(run("${}"), Err(Unexpanded::Malformed(_))));
    }
}
