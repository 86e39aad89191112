//! One row of the screen. No other way leads there, so all text is escaped and cut to its row.

use std::time::Duration;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::text::is_active;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Plain,
    Bold,
    Selected,
}

#[derive(Clone)]
pub struct Line {
    text: String,
    style: Style,
}

impl Line {
    pub fn new(style: Style, text: &str) -> Self {
        Self { text: visible(text), style }
    }

    pub fn plain(text: &str) -> Self {
        Self::new(Style::Plain, text)
    }

    /// The top of a part of the screen.
    pub fn rule(title: &str, columns: usize) -> Self {
        let title = format!("─ {} ", clip(&visible(title), columns.saturating_sub(4)));
        Self::new(Style::Bold, &format!("{title}{}", "─".repeat(columns.saturating_sub(title.width()))))
    }

    pub fn render(&self, columns: usize) -> String {
        let text = clip(&self.text, columns);
        match self.style {
            Style::Plain => text,
            Style::Bold => format!("\x1b[1m{text}\x1b[m"),
            Style::Selected => format!("\x1b[7m{}\x1b[m", pad(&text, columns)),
        }
    }
}

/// Escapes what a terminal would act on, and what it would show as nothing or as a space.
fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) || c.width() == Some(0) || c.is_whitespace() && c != ' ' {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// At most `columns` wide, and ending in `…` if that is not all.
pub fn clip(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let mut used = 0;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used < columns
    };
    text.chars().take_while(fits).chain((columns > 0).then_some('…')).collect()
}

pub fn pad(text: &str, columns: usize) -> String {
    let text = clip(text, columns);
    format!("{text}{}", " ".repeat(columns.saturating_sub(text.width())))
}

/// All of `text`, in pieces that fit `columns` on any terminal. Terminals disagree on which characters are
/// wide, so any but ASCII counts as wide.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    let (mut pieces, mut piece, mut used) = (Vec::new(), String::new(), 0);
    for c in visible(text).chars() {
        let width = if c.is_ascii() { 1 } else { c.width().unwrap_or(0).max(2) };
        if used + width > columns && used > 0 {
            pieces.push(std::mem::take(&mut piece));
            used = 0;
        }
        piece.push(c);
        used += width;
    }
    pieces.push(piece);
    pieces
}

/// In its largest unit.
pub fn age(seconds: u64) -> String {
    let all = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    all.split(' ').next().unwrap_or_default().to_owned()
}

pub fn count(number: usize, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_cannot_be_seen_is_escaped() {
        assert_eq!(Line::plain("a\x1b[2J\r\u{200b}\u{a0}ö").render(80), r"a\u{1b}[2J\r\u{200b}\u{a0}ö");
    }

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn a_line_stays_in_its_row(text in any::<Vec<char>>(), columns in 0..40usize) {
            let row = Line::plain(&String::from_iter(text)).render(columns);
            prop_assert!(row.width() <= columns && !row.contains(is_active));
        }

        #[test]
        fn wrapping_loses_nothing(text in any::<Vec<char>>(), columns in 3..40usize) {
            let text = String::from_iter(text);
            let rows = wrap(&text, columns).into_iter().map(|piece| Line::plain(&piece).render(columns));
            prop_assert_eq!(rows.collect::<String>(), visible(&text));
        }
    }
}
