//! The start of a push's body, as gitprotocol-pack(5) has it. Only what git itself would send is taken,
//! so that no server can find a command in it that we did not.

#[derive(Debug, Default, PartialEq)]
pub struct Push {
    pub commands: Vec<Command>,
    pub capabilities: Vec<String>,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub name: String,
    pub is_deletion: bool,
}

#[derive(Debug, PartialEq)]
pub enum Unparsed {
    /// More of the body is needed.
    Incomplete,
    Malformed(&'static str),
}

use Unparsed::{Incomplete, Malformed};

pub const MAX_PACKET: usize = 65520;
const SIGNATURE_START: &str = "-----BEGIN ";

impl Push {
    pub fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|own| own == capability)
    }
}

/// `is_whole` says that the body ends with `bytes`. A push without commands is git's probe before a large one.
pub fn parse(bytes: &[u8], is_whole: bool) -> Result<Push, Unparsed> {
    let (mut lines, mut push) = (Lines(bytes), Push::default());
    let mut line = lines.next()?;
    while line.and_then(|line| line.strip_prefix("shallow ")).is_some_and(|id| is_id(chomp(id))) {
        line = lines.next()?;
    }
    if let Some(first) = line.map(chomp) {
        let (first, capabilities) = first.split_once('\0').unwrap_or((first, ""));
        push.capabilities = capabilities.split_ascii_whitespace().map(str::to_owned).collect();
        if first == "push-cert" {
            read_certificate(&mut lines, &mut push)?;
        } else {
            push.commands.push(command(first)?);
            while let Some(line) = lines.next()? {
                push.commands.push(command(chomp(line))?);
            }
        }
    }
    while let Some(option) = if push.has("push-options") { lines.next()? } else { None } {
        push.options.push(chomp(option).to_owned());
    }
    match lines.0 {
        [] if is_whole => Ok(push),
        [b'P', b'A', b'C', b'K', ..] if !push.commands.is_empty() => Ok(push),
        rest if !is_whole && b"PAC".starts_with(rest) => Err(Incomplete),
        _ => Err(Malformed("something other than a pack follows its commands")),
    }
}

/// A signed push has its commands between a header and a signature. The server joins the packets before
/// it splits the text into lines, so each packet must be one whole line.
fn read_certificate(lines: &mut Lines<'_>, push: &mut Push) -> Result<(), Unparsed> {
    const BAD: Unparsed = Malformed("its certificate is malformed");
    let mut next = || {
        let line = lines.next()?.and_then(|line| line.strip_suffix('\n'));
        line.filter(|line| !line.contains(['\n', '\0'])).ok_or(BAD)
    };
    loop {
        match next()? {
            "" => break,
            line => match line.split_once(' ').ok_or(BAD)? {
                ("push-option", option) => push.options.push(option.to_owned()),
                ("certificate" | "pusher" | "pushee" | "nonce", _) => {}
                _ => return Err(BAD),
            },
        }
    }
    loop {
        match next()? {
            line if line.starts_with(SIGNATURE_START) => break,
            line => push.commands.push(command(line)?),
        }
    }
    loop {
        match next()? {
            "push-cert-end" => break,
            // To git the commands reach up to the last line that starts a signature.
            line if line.starts_with(SIGNATURE_START) || line.contains("refs/") && line.contains(' ') => {
                return Err(BAD);
            }
            // Its commands start at the first empty line after another, which without a header is in here.
            line if line.split_once(' ').is_some_and(|(id, _)| is_id(&id.to_ascii_lowercase())) => {
                return Err(BAD);
            }
            _ => {}
        }
    }
    if lines.next()?.is_some() || push.commands.is_empty() { Err(BAD) } else { Ok(()) }
}

fn command(line: &str) -> Result<Command, Unparsed> {
    match line.split(' ').collect::<Vec<_>>()[..] {
        [old, new, name]
            if is_id(old)
                && is_id(new)
                && old.len() == new.len()
                && !name.is_empty()
                && !name.contains(char::is_control) =>
        {
            Ok(Command { name: name.to_owned(), is_deletion: new.bytes().all(|digit| digit == b'0') })
        }
        _ => Err(Malformed("one of its lines is not OLD NEW REF")),
    }
}

/// SHA-1 or SHA-256.
fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn chomp(line: &str) -> &str {
    line.strip_suffix('\n').unwrap_or(line)
}

/// The pkt-lines that are still unread.
struct Lines<'a>(&'a [u8]);

impl<'a> Lines<'a> {
    /// None for a flush packet.
    fn next(&mut self) -> Result<Option<&'a str>, Unparsed> {
        let (digits, rest) = self.0.split_first_chunk::<4>().ok_or(Incomplete)?;
        let add = |sum, digit: &u8| Some(sum * 16 + char::from(*digit).to_digit(16)? as usize);
        let length = match digits.iter().try_fold(0, add) {
            Some(0) => 0,
            Some(length @ 5..=MAX_PACKET) => length - 4,
            _ => return Err(Malformed("it is not made of pkt-lines")),
        };
        let line;
        (line, self.0) = rest.split_at_checked(length).ok_or(Incomplete)?;
        let line = str::from_utf8(line).or(Err(Malformed("one of its lines is not UTF-8")))?;
        Ok((length > 0).then_some(line))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// An empty line stands for a flush packet.
    fn packets(lines: &[String]) -> Vec<u8> {
        let length = |line: &String| if line.is_empty() { 0 } else { line.len() + 4 };
        lines.iter().flat_map(|line| format!("{:04x}{line}", length(line)).into_bytes()).collect()
    }

    prop_compose! {
        /// The lines of a push as git sends it, and its commands.
        fn push()(
            commands in vec(("refs/[a-c/é]{1,9}", any::<bool>()), 1..4),
            width in prop::sample::select(vec![40, 64]),
            (shallow, options) in (0..3usize, vec("[a-z =]{1,9}", 0..3)),
            (is_signed, end) in (any::<bool>(), "\n?"),
        ) -> (Vec<String>, Vec<Command>) {
            let id = |digit: &str| digit.repeat(width);
            let text = |(name, is_deletion): &(String, bool)| {
                format!("{} {} {name}", id("a"), id(if *is_deletion { "0" } else { "b" }))
            };
            let capabilities = if options.is_empty() { "report-status" } else { "report-status push-options" };
            let mut lines = vec![format!("shallow {}{end}", id("c")); shallow];
            if is_signed {
                lines.push(format!("push-cert\0 {capabilities}"));
                let head = ["certificate version 0.1", "pusher a 1 +0000", "nonce 1", ""].map(str::to_owned);
                let tail = ["-----BEGIN PGP SIGNATURE-----", "", "refs/QQ==", "-----END PGP SIGNATURE-----"];
                let body = head.into_iter().chain(commands.iter().map(text)).chain(tail.map(str::to_owned));
                lines.extend(body.chain(["push-cert-end".to_owned()]).map(|line| line + "\n"));
            } else {
                lines.push(format!("{}\0 {capabilities}{end}", text(&commands[0])));
                lines.extend(commands[1..].iter().map(|command| text(command) + &end));
            }
            lines.push(String::new());
            lines.extend(options.iter().cloned().chain(options.first().map(|_| String::new())));
            (lines, commands.into_iter().map(|(name, is_deletion)| Command { name, is_deletion }).collect())
        }
    }

    #[test]
    fn a_probe_is_a_flush_and_nothing_more() {
        assert_eq!(parse(b"0000", true), Ok(Push::default()));
        assert_eq!(parse(b"0000", false), Err(Incomplete));
        for body in ["0000PACK", "00000000", "0001", "0004", "+005a", "ffff"] {
            assert!(matches!(parse(body.as_bytes(), true), Err(Malformed(_))), "{body}");
        }
    }

    #[test]
    fn a_signature_cannot_hold_a_command() {
        let command = |digit: &str, name| format!("{} {} {name}\n", digit.repeat(40), "2".repeat(40));
        let push = |signature: &str| {
            let lines = ["push-cert\0", "\n", &command("1", "refs/a"), "-----BEGIN X\n", "\n", signature];
            let lines: Vec<_> = lines.into_iter().chain(["push-cert-end\n", ""]).map(str::to_owned).collect();
            parse(&packets(&lines), true)
        };
        assert_eq!(push("QQ==\n").unwrap().commands.len(), 1);
        for digit in ["1", "A"] {
            assert!(matches!(push(&command(digit, "HEAD")), Err(Malformed(_))));
        }
    }

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn what_git_sends_is_read_and_each_start_of_it_asks_for_more((lines, commands) in push(), cut: prop::sample::Index) {
            let body = [packets(&lines), b"PACK".to_vec()].concat();
            prop_assert_eq!(&parse(&body, false).unwrap().commands, &commands);
            prop_assert_eq!(parse(&packets(&lines), true).unwrap().commands, commands);
            prop_assert_eq!(parse(&body[..cut.index(body.len())], false), Err(Incomplete));
        }

        #[test]
        fn a_command_put_in_anywhere_is_seen_or_refused(
            (mut lines, _) in push(),
            place: prop::sample::Index,
            (form, end) in (0..5, "\n?"),
        ) {
            let hidden = format!("{} {} refs/hidden{end}", "1".repeat(40), "2".repeat(40));
            // What follows a NUL is a list of capabilities, to a server too.
            let at = place.index(lines.len() + 1);
            match form {
                0 if at < lines.len() && !lines[at].contains('\0') => lines[at] += &format!("\n{hidden}"),
                1 => drop(lines.splice(at..at, [String::new(), hidden])),
                2 => drop(lines.splice(at..at, [hidden, "-----BEGIN PGP SIGNATURE-----\n".to_owned()])),
                3 => drop(lines.splice(at..at, [hidden[..9].to_owned(), hidden[9..].to_owned()])),
                _ => lines.insert(at, hidden),
            }
            if let Ok(push) = parse(&packets(&lines), true) {
                let mut seen = push.commands.iter().map(|command| &command.name).chain(&push.options);
                prop_assert!(seen.any(|text| text.contains("refs/hidden")), "{lines:?}");
            }
        }

        #[test]
        fn more_bytes_never_change_a_verdict((lines, _) in push(), changes in vec(any::<(prop::sample::Index, u8)>(), 0..3), cut: prop::sample::Index) {
            let mut body = [packets(&lines), b"PACK....".to_vec()].concat();
            for (place, byte) in changes {
                *place.get_mut(&mut body) = byte;
            }
            let early = parse(&body[..cut.index(body.len())], false);
            prop_assert!(early == Err(Incomplete) || early == parse(&body, true));
        }
    }
}
