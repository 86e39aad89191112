//! One request, in full. Each line has a label or a margin, so no text of the agent's starts a line.

use super::line::{Line, Style, clip, wrap};
use crate::client::requests::{Request, Want};
use crate::policy::name_of;
use crate::text::quote;

/// What a label and its bar take.
const MARGIN: usize = 10;
/// For each of the fields that can be cut.
const MAX_LINES: usize = 3;

pub struct Card {
    /// Who would get what. Nothing is approved unless all of this is on the screen.
    pub facts: Vec<Line>,
    pub remarks: Vec<Line>,
    /// Whether the facts have room between the margin and the edge.
    pub is_legible: bool,
}

impl Card {
    pub fn new(request: &Request, columns: usize) -> Self {
        // One column stays free: with wrapping off, terminals differ on what they do in the last.
        let width = columns.saturating_sub(MARGIN + 1);
        let field = |style, label: &str, pieces: Vec<String>| {
            let labels = std::iter::once(label).chain(std::iter::repeat(""));
            let line = |(piece, label)| Line::new(style, &format!("{label:>7} │ {piece}"));
            pieces.into_iter().zip(labels).map(line).collect::<Vec<_>>()
        };
        let remark = |label, text: String| {
            let mut pieces = wrap(&text, width);
            if pieces.len() > MAX_LINES {
                let rest = pieces.split_off(MAX_LINES - 1).concat();
                pieces.push(clip(&rest, width));
            }
            field(Style::Plain, label, pieces)
        };
        let (verb, target) = subject(request);
        let mut facts = field(Style::Plain, "from", wrap(&request.run, width));
        facts.extend(field(Style::Bold, &verb, wrap(&target, width)));
        if let Some(what) = &request.caution {
            facts.extend(field(Style::Bold, "caution", wrap(&format!("it is {what}"), width)));
        }
        let remarks = [
            request
                .asked
                .as_ref()
                .map(|asked| remark("link", format!("it was asked for as {}", quote(asked)))),
            request
                .automatic
                .then(|| remark("note", "the proxy has refused it, and nobody has asked".into())),
            request.why.as_ref().map(|why| remark("why", format!("\"{why}\""))),
        ];
        Self { facts, remarks: remarks.into_iter().flatten().flatten().collect(), is_legible: width >= 2 }
    }
}

/// `read`, `write` or `host`, and the target. A path is quoted if it has so much as a space.
pub fn subject(request: &Request) -> (String, String) {
    match &request.want {
        Want::Path(path, access) => (name_of(access), quote(&**path)),
        Want::Host(rule) => ("host".to_owned(), rule.to_string()),
    }
}
