//! One request as the inbox keeps it, and how it looks from each place in the tree.

use std::time::SystemTime;

use super::messages::{Answered, Request, State, Want};
use crate::paths::RealPath;
use crate::policy::host::Rule;
use crate::policy::places::Places;
use crate::protocol::call::Route;
use crate::text::{random_name, show};

const MAX_WORDS_CHARS: usize = 500;

/// Who calls: a sandbox, by a route that starts with the top-level run's name. The host's is empty.
pub type Caller = Route;

pub struct Entry {
    pub id: String,
    /// Its key among the inbox's askers.
    pub asker: u64,
    pub route: Route,
    /// As it was asked for. A parent's approval gives this, from its own view and through no link.
    pub asked: Meaning,
    /// Where that led on the host at the time, which is what the host's approval gives.
    pub real: Meaning,
    pub why: Option<String>,
    pub count: u64,
    pub automatic: bool,
    filed: SystemTime,
    pub answer: Option<Answer>,
}

pub struct Meaning {
    pub want: Want,
    pub caution: Option<String>,
}

pub struct Answer {
    /// None if it was refused.
    pub granted: Option<Want>,
    pub reason: Option<String>,
    pub by: Caller,
    /// The asker has been told.
    pub is_delivered: bool,
}

impl Meaning {
    fn of(want: Want, places: &Places) -> Self {
        let caution = match &want {
            Want::Path(path, _) => places.caution(path).map(str::to_owned),
            Want::Host(rule) => caution_about(rule),
        };
        Self { want, caution }
    }

    pub fn must_be_named(&self) -> bool {
        self.caution.is_some() && matches!(self.want, Want::Path(..))
    }
}

fn caution_about(rule: &Rule) -> Option<String> {
    match (rule.special_kind(), rule.host()) {
        (Some(kind), Some(_)) => Some(format!("a {kind} address")),
        (Some(kind), None) => Some(format!("a range of {kind} addresses")),
        (None, host) => host.is_none().then(|| "more than one host".to_owned()),
    }
}

/// Somebody's own words, on one line and cut short. Runs of spaces go too, for with them a line that wraps
/// could look like another row of the list.
pub fn tidy(words: Option<String>) -> Option<String> {
    let words: String =
        words?.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_WORDS_CHARS).collect();
    (!words.is_empty()).then(|| show(&words).to_string())
}

impl Entry {
    pub fn new(asker: u64, route: Route, want: Want) -> Self {
        // Anew each time, because it remembers which paths are directories.
        let places = Places::find();
        let real = match &want {
            Want::Path(path, access) => {
                Want::Path(places.tracer.trace(&RealPath::new("/"), path).real, *access)
            }
            host => host.clone(),
        };
        let (asked, real) = (Meaning::of(want, &places), Meaning::of(real, &places));
        let (id, filed) = (random_name(), SystemTime::now());
        Self { id, asker, route, asked, real, why: None, count: 0, automatic: true, filed, answer: None }
    }

    /// Only those above the asker may see and answer it, so nobody answers a request of their own.
    pub fn is_for(&self, caller: &Caller) -> bool {
        self.route.len() > caller.len() && self.route.starts_with(caller)
    }

    /// No sandbox is told where a link of the host's leads.
    pub fn meaning_for(&self, caller: &Caller) -> &Meaning {
        if caller.is_empty() { &self.real } else { &self.asked }
    }

    /// As `caller` sees it, who is the asker or above it.
    pub fn request(&self, caller: &Caller) -> Request {
        let granted = self.answer.as_ref().and_then(|answer| answer.granted.as_ref());
        let meaning = self.meaning_for(caller);
        let run = if self.is_for(caller) { &self.route[caller.len()..] } else { &self.route };
        let shown = Request::new(run.join("/"), granted.unwrap_or(&meaning.want).clone());
        let asked = match (&self.asked.want, &shown.want) {
            (Want::Path(asked, _), Want::Path(real, _)) if asked != real => Some(asked.to_string()),
            _ => None,
        };
        Request {
            id: self.id.clone(),
            why: self.why.clone(),
            asked,
            count: self.count,
            filed: self.filed,
            age_seconds: self.filed.elapsed().unwrap_or_default().as_secs(),
            automatic: self.automatic,
            caution: meaning.caution.clone(),
            must_be_named: meaning.must_be_named(),
            ..shown
        }
    }

    pub fn outcome(&self, caller: &Caller) -> Answered {
        let (state, reason, by) = match &self.answer {
            None => (State::Waiting, None, None),
            Some(Answer { granted, reason, by, .. }) => (
                if granted.is_some() { State::Granted } else { State::Refused },
                reason.clone(),
                Some(if by.is_empty() { "host".to_owned() } else { by.join("/") }),
            ),
        };
        Answered { request: self.request(caller), state, reason, by }
    }
}
