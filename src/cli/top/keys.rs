//! What the person has typed.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Up,
    Down,
    PageUp,
    PageDown,
    Home,
    End,
    NextRequest,
    PreviousRequest,
    Answer(Answer),
    Redraw,
    Suspend,
    Quit,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Approve,
    ApproveReadOnly,
    Refuse,
}

/// The keys in the bytes of one read. An answer counts only if it comes alone: a paste is none.
pub fn parse(bytes: &[u8]) -> Vec<Key> {
    let (mut keys, mut rest) = (Vec::new(), bytes);
    while !rest.is_empty() {
        let length = match rest {
            [0x1b, b'[' | b'O', tail @ ..] => {
                tail.iter().position(|byte| (0x40..=0x7e).contains(byte)).map_or(rest.len(), |last| last + 3)
            }
            [0x1b, _, ..] => 2,
            _ => 1,
        };
        let (key, tail) = rest.split_at(length);
        keys.push(match key {
            b"a" if bytes.len() == 1 => Key::Answer(Answer::Approve),
            b"r" if bytes.len() == 1 => Key::Answer(Answer::ApproveReadOnly),
            b"x" if bytes.len() == 1 => Key::Answer(Answer::Refuse),
            b"k" | [0x1b, _, b'A'] => Key::Up,
            b"j" | [0x1b, _, b'B'] => Key::Down,
            b"\t" | [0x1b, _, b'C'] => Key::NextRequest,
            [0x1b, _, b'D' | b'Z'] => Key::PreviousRequest,
            b"\x1b[5~" => Key::PageUp,
            b" " | b"\x1b[6~" => Key::PageDown,
            b"g" | [0x1b, _, b'H'] | b"\x1b[1~" | b"\x1b[7~" => Key::Home,
            b"G" | [0x1b, _, b'F'] | b"\x1b[4~" | b"\x1b[8~" => Key::End,
            b"\x0c" => Key::Redraw,
            b"\x1a" => Key::Suspend,
            b"q" | b"\x03" => Key::Quit,
            _ => Key::Other,
        });
        rest = tail;
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lone_letter_is_an_answer() {
        assert_eq!(parse(b"a"), [Key::Answer(Answer::Approve)]);
        for bytes in [&b"\x1b[a"[..], b"\x1ba", b"\x1b[1;2a", b"\x1b", b"\x1b["] {
            assert_eq!(parse(bytes), [Key::Other]);
        }
        assert_eq!(parse(b"\ta\x1bOB\x1b[6~"), [Key::NextRequest, Key::Other, Key::Down, Key::PageDown]);
    }
}
