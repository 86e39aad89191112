//! The headers, query parameters and form fields by which servers let a client name another method,
//! path or host than the request has.

use hyper::Request;
use hyper::header::{CONTENT_TYPE, HeaderMap};

use crate::policy::filter::decode;

/// Only a name's letters count, since servers read `_`, `.` and `-` alike.
const HEADERS: &[&str] = &[
    "xhttpmethodoverride",
    "xhttpmethod",
    "xmethodoverride",
    "xoriginalmethod",
    "xforwardedmethod",
    "xoriginalurl",
    "xoriginaluri",
    "xrewriteurl",
    "xoverrideurl",
    "xforwardeduri",
    "xforwardedpath",
    "xforwardedprefix",
    "xforwardedhost",
    "xhttphostoverride",
];
const PARAMETERS: &[&str] = &["httpmethod", "httpmethodoverride", "methodoverride"];
/// A longer name in a form is cut down to its letters.
const MAX_NAME_BYTES: usize = 1024;
/// No override's name has more.
const MAX_LETTERS: usize = 32;
const DISPOSITION: &[u8] = b"content-disposition:";
/// A part with a longer header of that name is refused. It has room for a file's name, escaped and given twice.
const MAX_DISPOSITION_BYTES: usize = 4096;

fn letters(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphabetic(), "").to_ascii_lowercase()
}

fn is_parameter(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(&decode(name)).into_owned();
    match letters(&name).as_str() {
        // `_method`, however it is spelled. Plain `method` is an ordinary parameter of many sites.
        "method" => !name.starts_with(char::is_alphabetic),
        other => PARAMETERS.contains(&other) || HEADERS.contains(&other),
    }
}

/// Names the first override in a request's head. It quotes nothing of the query, which may hold a secret.
pub fn in_head<B>(request: &Request<B>) -> Option<String> {
    if let Some(name) = request.headers().keys().find(|name| HEADERS.contains(&&*letters(name.as_str()))) {
        return Some(format!("the header {name}"));
    }
    let mut names = request.uri().query()?.split(['&', ';']).filter_map(|pair| pair.split('=').next());
    names.any(|name| is_parameter(name.as_bytes())).then(|| "a query parameter such as _method".to_owned())
}

/// Looks for an override among a form's fields, as its body passes in pieces.
pub enum Form {
    /// The name that is under way. None within a value.
    Encoded(Option<Vec<u8>>),
    /// Between `Content-Disposition` headers: how much of that name has just passed.
    Multipart(usize),
    Disposition(Disposition),
}

impl Form {
    /// For a POST. None unless a server would read it as a form, as Rack does one without a type.
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, &'static str> {
        let mut types = headers.get_all(CONTENT_TYPE).iter();
        let text = types.next().map(|text| String::from_utf8_lossy(text.as_bytes()).to_ascii_lowercase());
        let text = text.unwrap_or_default();
        let mut unquoted = text.split('"').step_by(2);
        if types.next().is_some() || unquoted.any(|part| part.contains(',')) {
            return Err("it has several content types, and servers would disagree on which one counts");
        }
        let (media_type, parameters) = text.split_once(';').unwrap_or((&text, ""));
        if media_type.trim().starts_with("multipart/") {
            // Without one, Rack reads the body as an encoded form.
            let mut boundaries = parameters.split(';').filter_map(|it| it.trim().strip_prefix("boundary="));
            let is_usable =
                |it: &str| it.strip_prefix('"').unwrap_or(it).starts_with(|c| c != '"' && c != ',');
            return match boundaries.next().is_some_and(is_usable) {
                true => Ok(Some(Self::Multipart(0))),
                false => Err("it is a multipart form without a boundary"),
            };
        }
        let is_encoded = media_type.trim().is_empty() || media_type.contains("urlencoded");
        Ok(is_encoded.then(|| Self::Encoded(Some(Vec::new()))))
    }

    /// Whether an override's name ends in these next bytes, or a header grows too long to tell.
    pub fn has_override(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().any(|&byte| self.take(byte))
    }

    fn take(&mut self, byte: u8) -> bool {
        match self {
            Self::Encoded(name) => match byte {
                b'=' => return name.take().is_some_and(|name| is_parameter(&name)),
                b'&' | b';' => *name = Some(Vec::new()),
                // Servers skip any number of blanks before a name.
                b' ' | b'\t' => {}
                _ => {
                    *name = name.take().and_then(shorten);
                    name.iter_mut().for_each(|name| name.push(byte));
                }
            },
            // Some servers find the header anywhere in a line.
            Self::Multipart(matched) => {
                *matched = advance(*matched, byte);
                if *matched == DISPOSITION.len() {
                    *self = Self::Disposition(Disposition::default());
                }
            }
            Self::Disposition(header) => match header.take(byte) {
                Some(is_override) => return is_override,
                None => *self = Self::Multipart(0),
            },
        }
        false
    }
}

/// Keeps a name short without losing what `is_parameter` goes by. None if it can be no override.
fn shorten(name: Vec<u8>) -> Option<Vec<u8>> {
    if name.len() < MAX_NAME_BYTES {
        return Some(name);
    }
    let open_escape = (name.len() - 2..name.len()).find(|at| name[*at] == b'%');
    let (whole, rest) = name.split_at(open_escape.unwrap_or(name.len()));
    let letters = letters(&String::from_utf8_lossy(&decode(whole)));
    (letters.len() <= MAX_LETTERS).then(|| [b"_", letters.as_bytes(), rest].concat())
}

/// How much of [`DISPOSITION`] has passed after one more byte. Its first letter does not recur in it.
fn advance(matched: usize, byte: u8) -> usize {
    match byte.to_ascii_lowercase() {
        b' ' | b'\t' if matched < DISPOSITION.len() => matched,
        byte if DISPOSITION.get(matched) == Some(&byte) => matched + 1,
        byte => usize::from(byte == DISPOSITION[0]),
    }
}

/// A `Content-Disposition` header, with the lines that continue it: those that start with a blank, and
/// for PHP those that have no colon.
#[derive(Default)]
pub struct Disposition {
    length: usize,
    /// Since the last `;`, in lower case and without white space.
    parameter: Vec<u8>,
    line: Line,
    /// The next header may be one of these too.
    matched: usize,
}

#[derive(Clone, Copy, Default)]
enum Line {
    #[default]
    Own,
    Empty,
    /// The next header, if a colon comes.
    Unindented,
}

impl Disposition {
    /// Whether the form must be refused. None once the header is over.
    fn take(&mut self, byte: u8) -> Option<bool> {
        self.matched = advance(self.matched, byte);
        self.line = match (self.line, byte) {
            (Line::Unindented, b':') if self.matched == DISPOSITION.len() => {
                *self = Self::default();
                return Some(false);
            }
            (Line::Empty, b'\n') | (Line::Unindented, b':') => return None,
            (_, b'\n') | (Line::Empty, b'\r') => Line::Empty,
            (Line::Empty, b' ' | b'\t') => Line::Own,
            (Line::Empty, _) => Line::Unindented,
            (line, _) => line,
        };
        self.length += 1;
        // Servers end a name at one or another of the other characters.
        let may_end = !byte.is_ascii_alphanumeric() && !b"_-.%".contains(&byte);
        let name = self.parameter.strip_prefix(b"name=").filter(|_| may_end);
        let is_override = name.is_some_and(|name| is_parameter(name.strip_prefix(b"\"").unwrap_or(name)));
        match byte {
            _ if byte == b';' || self.matched == DISPOSITION.len() => self.parameter.clear(),
            _ if byte.is_ascii_whitespace() => {}
            _ => self.parameter.push(byte.to_ascii_lowercase()),
        }
        // `name*` is in an encoding of the sender's choice, and forms may not use it.
        Some(is_override || self.parameter == b"name*" || self.length > MAX_DISPOSITION_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn form(types: &[&str]) -> Result<Option<Form>, &'static str> {
        Form::of(&types.iter().map(|kind| (CONTENT_TYPE, kind.parse().unwrap())).collect())
    }

    #[test]
    fn a_forms_override_is_found_wherever_the_body_is_cut() {
        let part = |rest: &str| {
            format!("--b\r\nContent-Disposition: form-data;{rest}\r\n\r\n_method=x; name=_method\r\n")
        };
        let multipart = "multipart/form-data; boundary=b";
        let padding = |length| format!(" a=\"{}\";", "b".repeat(length));
        for (kind, body, expected) in [
            ("application/x-www-form-urlencoded", "a=1&%5Fmethod=PUT", true),
            ("", "_method=PUT", true),
            ("", "method=PUT&a=_method=&payment_method=b", false),
            ("", &format!("{}_%6dethod=PUT", "+".repeat(1021)), true),
            ("", &format!("{}_method=PUT", "a".repeat(2000)), false),
            (multipart, &part(" name=\"_method\""), true),
            (multipart, &part(" name=\"method\""), false),
            ("multipart/form-data; boundary=urlencoded", &part(" name=\"_method\""), true),
            (multipart, &part(&(padding(2000) + " name=\"_method\"")), true),
            (multipart, &part(&(padding(2000) + " name=\"a\"")), false),
            (multipart, &part(&padding(5000)), true),
            (multipart, &part("\r\n\tname=\"_method\""), true),
            (multipart, &part("\r\nname=\"_met\r\nhod\""), true),
            (multipart, &part("\r\n name=\"a\"\r\nContent-Type: a/b; name=_method"), false),
            (multipart, &part(" name=a\r\nContent-Disposition: name=_method"), true),
            (multipart, &part(" name=_method more"), true),
            (multipart, &part(" name*=utf-8''_method"), true),
            (multipart, &(part(" name=a") + &"b".repeat(5000)), false),
        ] {
            for size in (1..=body.len()).take(100) {
                let mut form = form(&[kind]).unwrap().unwrap();
                assert_eq!(body.as_bytes().chunks(size).any(|it| form.has_override(it)), expected, "{body}");
            }
        }
    }

    #[test]
    fn a_type_that_servers_read_in_different_ways_is_refused() {
        assert!(form(&["text/plain", "multipart/form-data; boundary=b"]).is_err());
        assert!(form(&["text/plain; a=b, application/x-www-form-urlencoded"]).is_err());
        assert!(form(&["multipart/form-data"]).is_err());
        assert!(form(&["multipart/form-data; boundary=\"a,b\""]).unwrap().is_some());
        assert!(form(&["application/json; a=urlencoded"]).unwrap().is_none());
    }
}
