//! `.netrc`, read as curl reads it. Every copy of its text is wiped when it is dropped.

use std::path::Path;

use zeroize::Zeroizing;

use crate::error::{Cannot, Result, error};
use crate::text::show;

const MAX_BYTES: u64 = 1 << 20;

pub type Word = Zeroizing<Vec<u8>>;

#[derive(Default)]
pub struct Entry {
    /// None in the default entry.
    pub machine: Option<String>,
    pub login: Option<Word>,
    pub password: Option<Word>,
}

pub struct Netrc(pub Vec<Entry>);

impl Netrc {
    pub fn read(path: &Path) -> Result<Self> {
        let text = crate::file::read(path, MAX_BYTES).cannot(format_args!("read {}", show(path)))?;
        Self::from_text(&Zeroizing::new(text), path)
    }

    /// `path` is for the error.
    pub fn from_text(text: &[u8], path: &Path) -> Result<Self> {
        Self::parse(text).map_err(|line| error!("{}:{line}: a quotation mark is not closed", show(path)))
    }

    /// An error is the number of a line.
    fn parse(text: &[u8]) -> Result<Self, usize> {
        let (mut entries, mut keyword, mut is_in_macro) = (Vec::<Entry>::new(), None::<Word>, false);
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        for (number, line) in (1usize..).zip(text.split(|&byte| byte == b'\n')) {
            let mut rest = line.trim_ascii();
            is_in_macro &= !rest.is_empty();
            // After a keyword on its line, `#` starts a value. Anywhere else it starts a comment.
            let mut is_first = true;
            while !is_in_macro && !rest.is_empty() && !(rest[0] == b'#' && (is_first || keyword.is_none())) {
                let word = take_word(&mut rest).ok_or(number)?;
                is_first = false;
                let lower = Zeroizing::new(word.to_ascii_lowercase());
                match (keyword.take().as_deref().map(Vec::as_slice), entries.last_mut()) {
                    (Some(b"machine"), _) => {
                        let machine = String::from_utf8_lossy(&lower).trim_end_matches('.').to_owned();
                        entries.push(Entry { machine: Some(machine), ..Entry::default() });
                    }
                    (Some(b"login"), Some(entry)) => entry.login = Some(word),
                    (Some(b"password"), Some(entry)) => entry.password = Some(word),
                    (Some(_), _) => {}
                    (None, _) => match lower.as_slice() {
                        b"machine" | b"login" | b"password" | b"account" => keyword = Some(lower),
                        b"default" => entries.push(Entry::default()),
                        b"macdef" => is_in_macro = true,
                        _ => {}
                    },
                }
            }
        }
        Ok(Self(entries))
    }

    /// The first entry that fits, which is the default one if that comes first.
    pub fn find(&self, host: &str, login: Option<&str>) -> Option<&Entry> {
        self.0.iter().find(|entry| {
            entry.machine.as_ref().is_none_or(|machine| machine == host)
                && login.zip(entry.login.as_ref()).is_none_or(|(wanted, own)| wanted.as_bytes() == **own)
        })
    }
}

fn take_word(rest: &mut &[u8]) -> Option<Word> {
    // With all the room that it can need, so that growing leaves no copy behind.
    let mut word = Zeroizing::new(Vec::with_capacity(rest.len().min(4096)));
    let mut bytes = rest.iter();
    if rest.starts_with(b"\"") {
        bytes.next();
        loop {
            word.push(match *bytes.next()? {
                b'"' => break,
                b'\\' => match *bytes.next()? {
                    b'n' => b'\n',
                    b'r' => b'\r',
                    b't' => b'\t',
                    other => other,
                },
                other => other,
            });
        }
    } else {
        word.extend(bytes.by_ref().take_while(|byte| !byte.is_ascii_whitespace()));
    }
    *rest = bytes.as_slice().trim_ascii_start();
    Some(word)
}

impl Entry {
    /// The password, or the login where that is a token.
    pub fn secret(&self) -> Option<&Word> {
        self.password
            .as_ref()
            .filter(|word| !word.is_empty() && ***word != *b"x-oauth-basic")
            .or(self.login.as_ref())
    }

    /// As a line of a file. A word is quoted only if it must be, because old readers know no quotes.
    pub fn line(&self) -> Vec<u8> {
        let mut line = Vec::new();
        let machine = self.machine.as_ref().map(String::as_bytes);
        line.extend(if machine.is_none() { &b"default "[..] } else { b"" });
        let [login, password] = [&self.login, &self.password].map(|word| word.as_deref().map(Vec::as_slice));
        for (keyword, word) in [("machine ", machine), ("login ", login), ("password ", password)] {
            let Some(word) = word else { continue };
            line.extend(keyword.bytes());
            if word.first().is_some_and(|first| *first != b'"') && !word.iter().any(u8::is_ascii_whitespace) {
                line.extend(word);
            } else {
                line.push(b'"');
                for byte in word {
                    match byte {
                        b'"' | b'\\' | b'\n' | b'\r' => line.extend(byte.escape_ascii()),
                        _ => line.push(*byte),
                    }
                }
                line.push(b'"');
            }
            line.push(b' ');
        }
        line.pop();
        line.push(b'\n');
        line
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn password(text: &str, host: &str) -> Option<String> {
        let netrc = Netrc::parse(text.as_bytes()).unwrap();
        Some(String::from_utf8(netrc.find(host, None)?.password.as_ref()?.to_vec()).unwrap())
    }

    #[test]
    fn comments_macros_and_quotes_hide_no_entry_and_make_none() {
        let text = "\u{feff}# machine a password no\r\nmacdef init\r\nmachine a password no\r\n\r\nMACHINE A\r\n login machine\r\n password #1 # note\r\nmachine b password \"x \\\"y\\\"\\n\"\r\ndefault password rest";
        assert_eq!(password(text, "a").unwrap(), "#1");
        assert_eq!(password(text, "b").unwrap(), "x \"y\"\n");
        assert_eq!(password(text, "c").unwrap(), "rest");
        assert_eq!(password("machine a login x\nmachine b password y", "a"), None);
        assert_eq!(Netrc::parse(b"\nmachine a password \"x").err(), Some(2));
    }

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn any_text_is_refused_or_written_back_with_the_same_meaning(
            text in r#"(machine|default|login|password|macdef|[ \n\r\t"\\#aé\x00]| ){0,40}"#,
        ) {
            let lines = |netrc: &Netrc| netrc.0.iter().flat_map(Entry::line).collect::<Vec<_>>();
            if let Ok(netrc) = Netrc::parse(text.as_bytes()) {
                let again = Netrc::parse(&lines(&netrc)).unwrap();
                prop_assert_eq!((again.0.len(), lines(&again)), (netrc.0.len(), lines(&netrc)));
            }
        }
    }
}
