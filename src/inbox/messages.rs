//! What the inbox and its callers say to each other. Init carries it, and reads none of it.

use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Cannot, Result};
use crate::paths::RealPath;
use crate::policy::Access;
use crate::policy::host::Rule;
use crate::protocol::call::{Call, Route};
use crate::protocol::channel::{Channel, encode};
use crate::protocol::dial::Connection;

/// None of these names who speaks. Init adds that.
#[derive(Serialize, Deserialize)]
pub enum Query {
    /// From inside. The response is [`Response::Outcome`], and if that is `Waiting` and the caller
    /// `waits`, another follows.
    Ask {
        want: Want,
        why: Option<String>,
        waits: bool,
    },
    /// From a supervisor: its proxy lacks this rule.
    Refused(Rule),
    /// The response is [`Response::List`].
    List,
    /// A [`Response::Filed`] for each request that waits, and for each later one.
    Follow,
    /// These two get a [`Response::Outcome`].
    Approve {
        id: String,
        approval: Approval,
    },
    Refuse {
        id: String,
        why: Option<String>,
    },
    /// The route leads from the caller to a sandbox. The response is [`Response::Changed`].
    ChangeHost {
        route: Route,
        rule: Rule,
        allows: bool,
    },
}

/// It comes as a `Result`.
#[derive(Serialize, Deserialize)]
pub enum Response {
    Outcome(Answered),
    /// With a blob of the requests that the caller may answer.
    List,
    Filed(Request),
    Changed,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Want {
    Path(RealPath, Access),
    Host(Rule),
}

impl fmt::Display for Want {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path, Access::Read) => write!(f, "read {path}"),
            Self::Path(path, Access::Write) => write!(f, "write {path}"),
            Self::Host(rule) => write!(f, "reach {rule}"),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Approval {
    pub read_only: bool,
    /// The request's path, as whoever approves has written it out.
    pub named: Option<RealPath>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Path,
    Host,
}

/// A request as one caller sees it. All its text is safe to print.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    /// The asker's name, as `ps` shows it to that caller.
    pub run: String,
    /// What that caller's approval would grant. The next three say the same.
    pub want: Want,
    pub kind: Kind,
    pub target: String,
    pub access: Option<Access>,
    pub why: Option<String>,
    /// The path as it was asked for, if a link has led from there to `target`.
    pub asked: Option<String>,
    pub count: u64,
    pub filed: SystemTime,
    pub age_seconds: u64,
    /// Only the proxy has filed it.
    pub automatic: bool,
    pub caution: Option<String>,
    pub must_be_named: bool,
}

impl Request {
    /// A new one, which has no id yet.
    pub fn new(run: String, want: Want) -> Self {
        let (kind, target, access) = match &want {
            Want::Path(path, access) => (Kind::Path, path.to_string(), Some(*access)),
            Want::Host(rule) => (Kind::Host, rule.to_string(), None),
        };
        let (id, why, asked, age_seconds, automatic, caution, must_be_named) = Default::default();
        let (count, filed) = (1, SystemTime::now());
        Self {
            id,
            run,
            want,
            kind,
            target,
            access,
            why,
            asked,
            count,
            filed,
            age_seconds,
            automatic,
            caution,
            must_be_named,
        }
    }

    /// The fields are a public interface. Add to them; never rename one.
    pub fn json(&self) -> Value {
        json!({
            "id": Some(&self.id).filter(|id| !id.is_empty()),
            "run": self.run,
            "kind": self.kind,
            "target": self.target,
            "access": self.access,
            "why": self.why,
            "asked": self.asked,
            "count": self.count,
            "age_seconds": self.age_seconds,
            "automatic": self.automatic,
            "caution": self.caution,
            "must_be_named": self.must_be_named,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Granted,
    Refused,
    Waiting,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Answered {
    /// Once it is granted, with the access that was given.
    pub request: Request,
    pub state: State,
    pub reason: Option<String>,
    /// `host`, or the name of a sandbox above the asker.
    pub by: Option<String>,
}

impl Answered {
    pub fn json(&self) -> Value {
        let mut fields = self.request.json();
        (fields["state"], fields["reason"], fields["by"]) =
            (json!(self.state), json!(self.reason), json!(self.by));
        fields
    }
}

/// Sends a query by way of the init at `socket`. The responses come on the connection that this returns.
pub fn call(socket: &Path, query: &Query) -> Result<Channel> {
    let query = encode(query).cannot("write the request")?;
    Connection::open(socket, &Call::Inbox(query), &[]).map(|connection| connection.0)
}
