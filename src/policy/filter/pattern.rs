//! Globs over paths and refs. Narrowing must know whether one glob holds another, which no library
//! tells. Matching is the case where the other has no wildcard.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::show;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token {
    Byte(u8),
    /// `%2F`. Some servers take it for a slash and some do not, so no wildcard matches it.
    EncodedSlash,
    /// Any bytes but a slash.
    InSegment,
    Any,
}

/// Whether `pattern` matches all that `other` does. It may miss that where `other` has wildcards.
pub fn covers(pattern: &[Token], other: &[Token]) -> bool {
    // For each length, whether the pattern so far covers that much of `other`.
    let mut reached = vec![false; other.len() + 1];
    reached[0] = true;
    for &token in pattern {
        if let Token::Byte(_) | Token::EncodedSlash = token {
            for (index, next) in other.iter().enumerate().rev() {
                reached[index + 1] = reached[index] && *next == token;
            }
            reached[0] = false;
            continue;
        }
        for (index, next) in other.iter().enumerate() {
            let is_taken = match next {
                Token::EncodedSlash => false,
                Token::Byte(b'/') | Token::Any => token == Token::Any,
                Token::Byte(_) | Token::InSegment => true,
            };
            reached[index + 1] |= reached[index] && is_taken;
        }
    }
    reached[other.len()]
}

/// A ref's full name, in which `*` stands for anything, slashes too, as in a refspec.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String", inline)]
pub struct RefGlob(String);

impl RefGlob {
    fn tokens(&self) -> Vec<Token> {
        self.0.bytes().map(|byte| if byte == b'*' { Token::Any } else { Token::Byte(byte) }).collect()
    }

    /// A name that git would not take matches nothing, so `refs/heads/agent/../main` does not.
    pub fn matches(&self, name: &str) -> bool {
        is_ref_name(name) && covers(&self.tokens(), &name.bytes().map(Token::Byte).collect::<Vec<_>>())
    }

    pub fn covers(&self, other: &Self) -> bool {
        covers(&self.tokens(), &other.tokens())
    }
}

/// The rules of `git check-ref-format`, for a name below `refs/`.
fn is_ref_name(name: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.starts_with("refs/")
        && name.split('/').all(is_part)
        && !(name.ends_with('.') || name.contains("..") || name.contains("@{"))
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
}

impl FromStr for RefGlob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shown = show(text);
        if !text.starts_with("refs/") {
            Err(format!("\"{shown}\": write a ref's full name, as in refs/heads/agent/*"))
        } else if !is_ref_name(&text.replace('*', "x")) {
            Err(format!("\"{shown}\" matches no name that git takes for a ref; the only wildcard is `*`"))
        } else {
            Ok(Self(text.to_owned()))
        }
    }
}

impl fmt::Display for RefGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(&self.0).fmt(f)
    }
}

impl TryFrom<String> for RefGlob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RefGlob> for String {
    fn from(glob: RefGlob) -> Self {
        glob.0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_ref_glob_crosses_slashes_and_matches_only_valid_names() {
        let glob: RefGlob = "refs/heads/agent/*".parse().unwrap();
        assert!(glob.matches("refs/heads/agent/x") && glob.matches("refs/heads/agent/x/é"));
        for rest in ["", "/", "s/x", "/../main", "//x", "/x.lock", "/x y", "/x\n", "/*", "/a\\b", "/.x"] {
            assert!(!glob.matches(&format!("refs/heads/agent{rest}")), "{rest:?}");
        }
        for text in ["agent/*", "*", "refs/heads/", "refs/heads/[ab]", "refs/heads/a?", "refs/a b"] {
            assert!(text.parse::<RefGlob>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn a_ref_glob_matches_as_git_does(glob in r"refs(/[ab*]{1,3}){1,2}", name in "refs(/[ab]{1,2}){1,3}") {
            let by_git = crate::policy::glob::wildmatch(glob.as_bytes(), name.as_bytes());
            prop_assert_eq!(glob.parse::<RefGlob>().unwrap().matches(&name), by_git);
        }
    }
}
