//! Holding each request against the request and push rules, and closing the ways around them.

use std::fmt;
use std::net::SocketAddr;

use hyper::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRAILER, TRANSFER_ENCODING, UPGRADE,
};
use hyper::{Method, Request, StatusCode};
use serde::{Deserialize, Serialize};

use super::body::Outgoing;
use super::overrides::Form;
use super::restrictions::{MAX_AVOIDED, Restrictions};
use super::serve::Answer;
use super::{Failure, Proxy, Report, dial, overrides, push};
use crate::policy::egress::Refusal;
use crate::policy::filter::{self, WEBSOCKET};
use crate::policy::host::{Host, Rule, Target};
use crate::text::show;

const MAX_TEXT_BYTES: usize = 1024;
const SSH_PORT: u16 = 22;

/// A request to an allowed host that was not passed on.
#[derive(Serialize, Deserialize)]
pub struct RequestRefusal {
    pub target: Target,
    /// What was asked for, in the command's own words and without a query. Cut to 1,024 bytes.
    pub request: String,
    pub reason: String,
}

impl fmt::Display for RequestRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {} was denied: {}", show(&self.request), self.target, show(&self.reason))
    }
}

impl Proxy {
    /// None: the request may go on. Otherwise the answer for the client. The headers that are not passed
    /// on must be gone already, or the server would read another request than we did.
    pub(super) async fn inspect(
        &self,
        target: &Target,
        request: &mut Request<Outgoing>,
    ) -> Result<Option<Answer>, Failure> {
        let (is_inspected, limits_pushes) = (self.rules().inspects(target), self.rules().limits_pushes());
        if is_inspected || limits_pushes {
            keep_to_http1(request);
        }
        if is_inspected && let Err(reason) = self.judge(target, request).await {
            let asked = format!("{} {}", method(request), request.uri().path());
            return Err(self.refuse_request(target, asked, reason).await);
        }
        if limits_pushes && push::may_be_push(request) {
            return Box::pin(self.check_push(target, request)).await;
        }
        Ok(None)
    }

    async fn judge(&self, target: &Target, request: &mut Request<Outgoing>) -> Result<(), String> {
        let (headers, uri) = (request.headers(), request.uri());
        if let Some(name) = overrides::in_head(request) {
            return Err(format!("with {name} the server could take it for another request"));
        }
        let codings: Vec<_> = headers.get_all(TRANSFER_ENCODING).iter().collect();
        let is_chunked =
            matches!(codings[..], [coding] if coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
        if !codings.is_empty() && (!is_chunked || headers.contains_key(CONTENT_LENGTH)) {
            return Err("servers would disagree on where its body ends".to_owned());
        }
        let content_type = match headers.get_all(CONTENT_TYPE).iter().collect::<Vec<_>>()[..] {
            [only] => only.to_str().unwrap_or_default(),
            _ => "",
        };
        let (path, has_query) = (uri.path(), uri.query().is_some());
        let admit = |method| {
            self.rules().admit_request(target, &filter::Request { method, path, has_query, content_type })
        };
        admit(method(request))?;
        let gains_nothing =
            || ["GET", "PUT", "PATCH", "DELETE"].into_iter().all(|other| admit(other).is_ok());
        if request.method() != Method::POST || gains_nothing() {
            return Ok(());
        }
        let Some(form) = Form::of(headers)? else { return Ok(()) };
        if headers.contains_key(CONTENT_ENCODING) {
            return Err("a compressed form could hide the field _method".to_owned());
        }
        request.body_mut().watch(form).await.map_err(|cause| cause.to_string())
    }

    pub(super) async fn refuse_request(&self, target: &Target, request: String, reason: String) -> Failure {
        let cut = |text: String| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
        let refusal = RequestRefusal { target: target.clone(), request: cut(request), reason: cut(reason) };
        let failure = Failure::new(StatusCode::FORBIDDEN, &refusal);
        self.report(&Report::RequestRefused(refusal)).await;
        failure
    }

    /// Whether a tunnel to `target` must end here. ssh is refused at once, while it can still be told why.
    pub(super) async fn must_inspect(&self, target: &Target) -> Result<bool, Failure> {
        let is_inspected = self.rules().inspects(target);
        if is_inspected && target.port == SSH_PORT {
            return Err(self.refuse_other_protocol(target).await);
        }
        Ok(is_inspected)
    }

    pub(super) async fn refuse_other_protocol(&self, target: &Target) -> Failure {
        let reason = "this host has request or push rules, so it takes only HTTP and HTTPS".to_owned();
        self.refuse(Refusal { target: target.clone(), reason, need: None }).await
    }

    /// The hosts that a connection to `target` must not lead to, by our rules and by the client's word.
    /// A client can send any list, and a lookup carries a name out. So each proxy on the way keeps only
    /// the names that its own rules allow.
    pub(super) async fn hosts_to_avoid(
        &self,
        target: &Target,
        restrictions: &Restrictions,
    ) -> Result<Vec<Rule>, Failure> {
        let sift = || {
            let rules = self.rules();
            let own = rules.hosts_to_avoid(target);
            let mut hosts = Vec::new();
            for (index, host) in restrictions.hosts_to_avoid().enumerate() {
                // To cut the list short would leave a host unchecked.
                if index == MAX_AVOIDED {
                    return Err(format!(
                        "a sub-agent has request or push rules for more than {MAX_AVOIDED} hosts"
                    ));
                }
                if own.contains(&host) || hosts.contains(&host) {
                    continue;
                }
                match host.host().filter(|name| is_name(name)) {
                    Some(_) if is_name(&target.host) => {}
                    Some(name) if rules.admit_name(name).is_err() => {
                        // The sub-agent may have held it until it was denied, and must not gain by that.
                        if rules.deny.iter().any(|rule| rule.value.meet(&host).is_some()) {
                            return Err(format!(
                                "it may lead to {host}, which has request or push rules, and is denied and so not looked up"
                            ));
                        }
                    }
                    _ => hosts.push(host),
                }
            }
            Ok([own, hosts].concat())
        };
        match sift() {
            Ok(hosts) => Ok(hosts),
            Err(reason) => Err(self.refuse(Refusal { target: target.clone(), reason, need: None }).await),
        }
    }

    /// Refuses to reach a host that has rules by its address, or by a name if the rules have the address.
    /// Two names are not compared: unrelated sites share addresses.
    pub(super) async fn refuse_alias(
        &self,
        target: &Target,
        addresses: &[SocketAddr],
        restrictions: &Restrictions,
    ) -> Result<(), Failure> {
        let is_allowed = |host: &Host| self.rules().admit_name(host).is_ok();
        for avoided in &self.hosts_to_avoid(target, restrictions).await? {
            let is_reached = match avoided.host() {
                Some(host) if is_name(host) && !is_name(&target.host) && is_allowed(host) => {
                    let found = dial::resolve(&Target { host: host.clone(), port: target.port }).await;
                    found.is_ok_and(|found| found.iter().any(|address| addresses.contains(address)))
                }
                _ => addresses.iter().any(|address| avoided.names(address.ip().to_canonical(), target.port)),
            };
            if is_reached {
                let reason = format!("it leads to {avoided}, which has request or push rules; ask for that");
                return Err(self.refuse(Refusal { target: target.clone(), reason, need: None }).await);
            }
        }
        Ok(())
    }
}

fn is_name(host: &Host) -> bool {
    matches!(host, Host::Name(_)) && !host.is_loopback()
}

/// An offer to switch to another protocol, such as HTTP/2, would end in a tunnel. Without it the client
/// goes on as before. A WebSocket is for the rules to decide. Trailers would come after the check.
fn keep_to_http1(request: &mut Request<Outgoing>) {
    let is_websocket = request.method() == Method::GET
        && request.headers().get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let headers = request.headers_mut();
    if !is_websocket {
        headers.remove(UPGRADE);
        headers.remove(CONNECTION);
    }
    headers.remove(TRAILER);
}

fn method(request: &Request<Outgoing>) -> &str {
    if request.headers().contains_key(UPGRADE) { WEBSOCKET } else { request.method().as_str() }
}
