//! `--allow-push`: reading a push's commands before the server is sent any of it.

mod commands;
#[cfg(test)]
mod fuzz;
mod report;

use std::io::Read;

use http_body_util::{Either, Full};
use hyper::body::Body;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response};
use tokio::sync::Semaphore;

use self::commands::{Push, Unparsed};
use super::body::Outgoing;
use super::serve::Answer;
use super::{Failure, Proxy};
use crate::policy::filter::decode;
use crate::policy::host::Target;

const FIRST_READ: usize = 16 * 1024;
/// Room for about 8,000 refs.
const MAX_COMMAND_BYTES: usize = 1 << 20;
/// Bounds the memory that pushes of many refs take together.
static LONG_LISTS: Semaphore = Semaphore::const_new(8);

/// The push options by which GitLab and Gerrit merge what was pushed into another branch.
const MERGING_OPTIONS: [&str; 3] =
    ["merge_request.auto_merge", "merge_request.merge_when_pipeline_succeeds", "submit"];

/// Whether any server could take the request for a push. They differ in what they decode, in case, and
/// in what may follow the service's name, so it is enough that the name occurs.
pub fn may_be_push(request: &Request<Outgoing>) -> bool {
    let mut url = request.uri().path_and_query().map_or("", |url| url.as_str()).as_bytes().to_vec();
    // Once for each proxy that may stand before the server.
    for _ in 0..4 {
        url = decode(&url);
    }
    let types = request.headers().get_all(CONTENT_TYPE).iter().map(HeaderValue::as_bytes);
    let names_it = |text: &[u8]| text.windows(12).any(|part| part.eq_ignore_ascii_case(b"receive-pack"));
    !request.body().is_end_stream() && types.chain([&url[..]]).any(names_it)
}

impl Proxy {
    /// None: the push may go on. Otherwise the answer for git. No ref of a refused push is sent.
    pub(super) async fn check_push(
        &self,
        target: &Target,
        request: &mut Request<Outgoing>,
    ) -> Result<Option<Answer>, Failure> {
        let push = match read(request).await {
            Ok(push) => push,
            Err(why) => {
                let reason = format!("the push cannot be checked: {why}");
                return Err(self.refuse_request(target, "a push".to_owned(), reason).await);
            }
        };
        let merges = |option: &&String| {
            MERGING_OPTIONS.contains(&option.split('=').next().unwrap_or_default().trim())
                // A quick action in a merge request's description.
                || option.starts_with("merge_request.description") && option.contains("/merge")
        };
        let verdict = |command: &commands::Command| {
            self.rules().admit_ref(&command.name, command.is_deletion)?;
            match push.options.iter().find(merges) {
                Some(_) => Err("a push option asks the server to merge it into another branch".to_owned()),
                None => Ok(()),
            }
        };
        let reasons: Vec<_> = push.commands.iter().map(|command| verdict(command).err()).collect();
        let mut refused = push.commands.iter().zip(&reasons);
        let Some((command, Some(reason))) = refused.find(|(_, reason)| reason.is_some()) else {
            return Ok(None);
        };
        let action = if command.is_deletion { "the deletion of" } else { "a push to" };
        let failure = self.refuse_request(target, format!("{action} {}", command.name), reason.clone()).await;
        let reasons =
            reasons.iter().map(|own| own.as_deref().unwrap_or("another ref of this push was denied"));
        let report = report::rejection(&push, reasons).ok_or(failure)?;
        // git reads no answer until it has sent its pack.
        request.body_mut().discard().await;
        let mut answer = Response::new(Either::Right(Full::from(report)));
        answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(report::CONTENT_TYPE));
        Ok(Some(answer))
    }
}

/// The server is sent the body as it came. Compressed, it starts with a byte that starts no pkt-line, so
/// a server that ignores the encoding finds no command in it.
async fn read(request: &mut Request<Outgoing>) -> Result<Push, &'static str> {
    let encodings: Vec<_> = request.headers().get_all(CONTENT_ENCODING).iter().collect();
    let is_gzip = match encodings[..] {
        [] => false,
        [name] if name == "identity" => false,
        [name] if name == "gzip" || name == "x-gzip" => true,
        _ => return Err("its Content-Encoding is not gzip"),
    };
    let (body, mut wanted, mut _permit) = (request.body_mut(), FIRST_READ, None);
    loop {
        let (bytes, is_whole) = body.read_ahead(wanted).await.or(Err("its body broke off"))?;
        let parsed = if is_gzip { parse_gzip(bytes, is_whole) } else { commands::parse(bytes, is_whole) };
        match parsed {
            Ok(push) => return Ok(push),
            Err(Unparsed::Malformed(why)) => return Err(why),
            Err(Unparsed::Incomplete) if is_whole => return Err("it ends within its commands"),
            Err(Unparsed::Incomplete) if bytes.len() >= MAX_COMMAND_BYTES => return Err(TOO_LONG),
            Err(Unparsed::Incomplete) => {}
        }
        if wanted == FIRST_READ {
            _permit = LONG_LISTS.acquire().await.ok();
        }
        wanted = (bytes.len() * 2).min(MAX_COMMAND_BYTES);
    }
}

const TOO_LONG: &str = "its commands take more than 1 MiB";

fn parse_gzip(bytes: &[u8], is_whole: bool) -> Result<Push, Unparsed> {
    let mut plain = Vec::new();
    // Some servers read on past the first member, and none reads more than all of them.
    let ended =
        flate2::bufread::MultiGzDecoder::new(bytes).take(MAX_COMMAND_BYTES as u64).read_to_end(&mut plain);
    let is_cut = plain.len() == MAX_COMMAND_BYTES;
    match commands::parse(&plain, is_whole && ended.is_ok() && !is_cut) {
        Err(Unparsed::Incomplete) if is_cut => Err(Unparsed::Malformed(TOO_LONG)),
        Err(Unparsed::Incomplete) if is_whole && ended.is_err() => {
            Err(Unparsed::Malformed("it is not valid gzip"))
        }
        parsed => parsed,
    }
}
