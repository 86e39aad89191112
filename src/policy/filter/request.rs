//! One request rule, and the paths that no rule can judge.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pattern::{Token, covers};
use crate::policy::host::Rule;
use crate::text::show;

/// Stands for the method of a request to open a WebSocket. What follows one cannot be read, so a rule
/// must name it: `*` does not include it.
pub const WEBSOCKET: &str = "WEBSOCKET";
const WHOLE_HOST: &str = "/**";

/// What the rules look at in a request, as it was sent.
pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub has_query: bool,
    pub content_type: &'a str,
}

/// `METHOD[,METHOD] HOST[:PORT]/PATH-GLOB`
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String", inline)]
pub struct RequestRule {
    methods: Vec<String>,
    /// It has no wildcard, because each certificate is made at launch.
    pub host: Rule,
    path: String,
}

impl RequestRule {
    fn allows_method(&self, method: &str) -> bool {
        self.methods.iter().any(|own| own == method || own == "*" && method != WEBSOCKET)
    }

    /// The caller has matched the host. However a server reads a path, it is within the whole host.
    pub fn matches(&self, request: &Request<'_>) -> bool {
        let is_within = || {
            ambiguity(request.path).is_none_or(|part| part == ENCODED_SLASH)
                && covers(&tokens(&self.path, true), &tokens(request.path, false))
        };
        self.allows_method(request.method) && (self.path == WHOLE_HOST || is_within())
    }

    /// Whether `rules` together allow all the methods and paths that this does. Hosts are not compared.
    pub fn is_within<'a>(&self, rules: impl Iterator<Item = &'a Self>) -> bool {
        let holds_path = |rule: &&Self| {
            rule.path == WHOLE_HOST
                || self.path != WHOLE_HOST && covers(&tokens(&rule.path, true), &tokens(&self.path, true))
        };
        let rules: Vec<_> = rules.filter(holds_path).collect();
        self.methods.iter().all(|method| rules.iter().any(|rule| rule.allows_method(method)))
    }

    pub fn only_reads(&self) -> bool {
        self.methods.iter().all(|method| super::git::READS.contains(&method.as_str()))
    }
}

/// The first byte that `text` stands for, and what follows it.
fn next_byte(text: &[u8]) -> Option<(u8, &[u8])> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    if let [b'%', high, low, rest @ ..] = text
        && let (Some(high), Some(low)) = (digit(high), digit(low))
    {
        return Some(((high * 16 + low) as u8, rest));
    }
    text.split_first().map(|(byte, rest)| (*byte, rest))
}

/// Undoes percent-encoding once. A `%` that starts no escape stays.
pub fn decode(text: &[u8]) -> Vec<u8> {
    std::iter::successors(next_byte(text), |(_, rest)| next_byte(rest)).map(|(byte, _)| byte).collect()
}

fn tokens(path: &str, has_wildcards: bool) -> Vec<Token> {
    let (mut text, mut tokens) = (path.as_bytes(), Vec::new());
    while let Some((byte, rest)) = next_byte(text) {
        let (token, rest) = match text {
            [b'*', b'*', rest @ ..] if has_wildcards => (Token::Any, rest),
            [b'*', ..] if has_wildcards => (Token::InSegment, rest),
            [b'%', ..] if byte == b'/' => (Token::EncodedSlash, rest),
            _ => (Token::Byte(byte), rest),
        };
        tokens.push(token);
        text = rest;
    }
    tokens
}

const ENCODED_SLASH: &str = "`%2f`";

/// What in `path` could make a server take it for another path than a glob does.
pub fn ambiguity(path: &str) -> Option<&'static str> {
    let Ok(decoded) = String::from_utf8(decode(path.as_bytes())) else {
        return Some("bytes that are not UTF-8");
    };
    let sent = path.to_ascii_lowercase();
    // Windows drops a name's last dots and spaces, and some servers trim any white space.
    let is_dots = |part: &str| !part.is_empty() && part.chars().all(|c| c == '.' || c.is_whitespace());
    // Unicode's compatibility forms of `.`, `..`, `/` and `\`.
    let look_alikes = ['\u{2024}', '\u{2025}', '\u{fe52}', '\u{ff0e}', '\u{ff0f}', '\u{fe68}', '\u{ff3c}'];
    let found = [
        (!path.starts_with('/'), "no `/` at its start"),
        (sent.contains("%2e"), "`%2e`"),
        (decoded.split('/').any(is_dots), "a `.` or `..` segment"),
        (decoded.contains("//"), "`//`"),
        (decoded.contains('\\'), "a backslash"),
        (decoded.contains(';'), "`;`"),
        (decoded.contains('%'), "a `%` that could be decoded again"),
        (decoded.contains(['?', '#']), "an encoded `?` or `#`"),
        (decoded.contains(char::is_control), "a control character"),
        (decoded.contains(look_alikes), "a character that stands for `.` or `/`"),
        // Last, because a rule that spells it out allows it.
        (sent.contains("%2f"), ENCODED_SLASH),
    ];
    found.into_iter().find_map(|(is_found, part)| is_found.then_some(part))
}

impl FromStr for RequestRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let complain = |why: &str| format!("\"{}\": {why}", show(text));
        let (methods, place) = text.trim().rsplit_once(char::is_whitespace).ok_or_else(|| {
            complain("write METHOD[,METHOD] HOST[:PORT]/PATH, as in 'GET,HEAD example.org/docs/**'")
        })?;
        let methods: Vec<_> = methods.split(',').map(|method| method.trim().to_ascii_uppercase()).collect();
        let is_word = |word: &str| word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-');
        if !methods.iter().all(|method| method == "*" || !method.is_empty() && is_word(method)) {
            return Err(complain("it must start with `*`, or with methods that commas separate"));
        }
        if place.contains("://") {
            return Err(complain("write the host without its scheme"));
        }
        let slash = place.find('/').ok_or_else(|| complain("it has no path; `/**` is every path"))?;
        let (host, path) = place.split_at(slash);
        let host: Rule = host.parse()?;
        if host.host().is_none() {
            return Err(complain("a request rule names one host, without a wildcard"));
        }
        if path.contains(['?', '#']) {
            return Err(complain("a rule matches the path alone, with any query, and `?` is no wildcard"));
        }
        match ambiguity(path).filter(|part| *part != ENCODED_SLASH) {
            Some(part) => Err(complain(&format!("a path that holds {part} matches nothing"))),
            None if path.contains(crate::text::is_active) => Err(complain("write that character as %XX")),
            None => Ok(Self { methods, host, path: path.to_owned() }),
        }
    }
}

impl fmt::Display for RequestRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.methods.join(","), self.host, self.path)
    }
}

crate::text::as_text!(RequestRule);

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn matches(rule: &str, method: &str, path: &str) -> bool {
        let request = Request { method, path, has_query: false, content_type: "" };
        rule.parse::<RequestRule>().unwrap().matches(&request)
    }

    #[test]
    fn one_star_stays_in_its_segment_and_escapes_are_decoded() {
        assert!(matches("get, post a/x/*", "POST", "/x/y") && !matches("GET a/x/*", "GET", "/x/y/z"));
        assert!(matches("GET a/x/**", "GET", "/x/y/z") && !matches("GET a/x/**", "GET", "/xy"));
        assert!(matches("GET a/é/a%20b", "GET", "/%c3%A9/%61%20b") && !matches("GET a/%2a", "GET", "/x"));
        assert!(!matches("GET a/x", "get", "/x") && !matches("GET a/x", "GET", "/X"));
        assert!(matches("* a/**", "PURGE", "/a%2f..") && !matches("* a/**", WEBSOCKET, "/"));
    }

    #[test]
    fn an_encoded_slash_passes_only_where_the_rule_has_one() {
        assert!(matches("GET a/p/g%2Fapp/**", "GET", "/p/g%2fapp/x"));
        assert!(!matches("GET a/p/**", "GET", "/p/g%2fapp") && !matches("GET a/p/g/*", "GET", "/p/g%2fx"));
        assert!(!matches("GET a/p/g%2f*/x", "GET", "/p/g%2f../x"));
    }

    #[test]
    fn a_path_that_servers_read_in_different_ways_matches_nothing() {
        let tails = ".. . ../a %2e%2E .%2e a%2e /a ..;/a a;b %3b ..\\a %5c %252e % %u002e %3f %23 %00 %0a \
            %c0%ae ..%20 ... %ef%bc%8e%ef%bc%8e";
        for tail in tails.split_whitespace() {
            assert!(!matches("GET a/x/**", "GET", &format!("/x/{tail}")), "{tail}");
        }
        assert!(matches("GET a/x/**", "GET", "/x/.well-known/a...b/"));
    }

    #[test]
    fn a_bad_rule_is_refused() {
        for text in ["a/x", "GET a", "GET *.a/x", "GET https://a/x", "GET a/x?y", "GET, a/x", "GET a/../x"] {
            assert!(text.parse::<RequestRule>().is_err(), "{text}");
        }
    }

    fn path(segments: &'static [&'static str]) -> impl Strategy<Value = String> {
        vec(select(segments), 1..4).prop_map(|segments| format!("/{}", segments.join("/")))
    }

    fn rule() -> impl Strategy<Value = String> {
        (select(&["GET", "PUT", "GET,PUT", "*"]), path(&["a", "b", "*", "**", "a*", "a%2fb"]))
            .prop_map(|(methods, path)| format!("{methods} a{path}"))
    }

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn a_rule_is_refused_or_reads_back_as_itself(text in r"[A-Cc*, ]{0,5} [a:1*]{1,3}/\PC{0,9}|\PC{0,99}") {
            if let Ok(rule) = text.parse::<RequestRule>() {
                prop_assert_eq!(rule.to_string().parse(), Ok(rule));
            }
        }

        #[test]
        fn a_rule_within_another_matches_nothing_more(
            (own, held) in (rule(), rule()),
            paths in vec(path(&["a", "b", "ab", "a%2fb", "..", ""]), 20),
        ) {
            let [narrow, wide] = [&own, &held].map(|rule| rule.parse::<RequestRule>().unwrap());
            prop_assert!(narrow.is_within([&narrow].into_iter()));
            for path in paths.iter().filter(|_| narrow.is_within([&wide].into_iter())) {
                for method in ["GET", "PUT", "POST"] {
                    prop_assert!(matches(&own, method, path) <= matches(&held, method, path), "{path}");
                }
            }
        }
    }
}
