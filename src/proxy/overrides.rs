//! The headers, query parameters and form fields by which servers let a client name another method,
//! path or host than the request has.

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request};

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
/// How much of a form's name, or of a line of a multipart form, is looked at.
const MAX_NAME_BYTES: usize = 1024;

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
pub struct Form {
    is_multipart: bool,
    /// The name, or the line of a multipart form, that is under way. None within a value or a long line.
    current: Option<Vec<u8>>,
}

impl Form {
    /// None unless it is a POST that a server would read as a form, as Rack does one without a type.
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        let types = request.headers().get_all(CONTENT_TYPE).iter().map(HeaderValue::as_bytes);
        let types = String::from_utf8_lossy(&types.collect::<Vec<_>>().concat()).to_ascii_lowercase();
        let is_encoded = types.is_empty() || types.contains("urlencoded");
        (request.method() == Method::POST && (is_encoded || types.contains("multipart/")))
            .then(|| Self { is_multipart: !is_encoded, current: Some(Vec::new()) })
    }

    /// Whether an override's name ends in these next bytes.
    pub fn has_override(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().any(|&byte| match (self.is_multipart, byte) {
            (true, b'\n') => self.current.replace(Vec::new()).is_some_and(|line| is_override_part(&line)),
            (false, b'=') => self.current.take().is_some_and(|name| is_parameter(&name)),
            (false, b'&' | b';') => {
                self.current = Some(Vec::new());
                false
            }
            // Servers skip any number of blanks before a name.
            (_, b' ' | b'\t') => false,
            _ => {
                self.current.take_if(|text| text.len() >= MAX_NAME_BYTES);
                self.current.iter_mut().for_each(|text| text.push(byte));
                false
            }
        })
    }
}

fn is_override_part(line: &[u8]) -> bool {
    let line = line.to_ascii_lowercase();
    let mut names = line.split(|byte| *byte == b';').filter_map(|part| part.strip_prefix(b"name="));
    line.starts_with(b"content-disposition:")
        && names.any(|name| is_parameter(name.strip_prefix(b"\"").unwrap_or(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forms_override_is_found_wherever_the_body_is_cut() {
        let part =
            |name| format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n_method=x\r\n");
        for (kind, body, expected) in [
            ("application/x-www-form-urlencoded", "a=1&%5Fmethod=PUT", true),
            ("", "_method=PUT", true),
            ("", "method=PUT&a=_method=&payment_method=b", false),
            ("multipart/form-data; boundary=b", &part("_method"), true),
            ("multipart/form-data; boundary=b", &part("method"), false),
        ] {
            let request = Request::post("/").header(CONTENT_TYPE, kind).body(()).unwrap();
            for size in 1..=body.len() {
                let mut form = Form::of(&request).unwrap();
                assert_eq!(body.as_bytes().chunks(size).any(|it| form.has_override(it)), expected, "{body}");
            }
        }
    }
}
