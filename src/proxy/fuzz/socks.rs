//! A SOCKS request, and the other ways in which a command names a host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{assert_is_plain, finish};
use crate::fuzz::{self, Parser};
use crate::policy::host::{Host, Rule, Target};
use crate::proxy::socks::read_request;

fn assert_is_canonical(target: &Target) {
    match &target.host {
        Host::Name(name) => assert_is_plain(name),
        Host::Address(address) => assert_eq!(*address, address.to_canonical()),
    }
    assert_ne!(target.port, 0);
    // A sub-agent's proxy passes it to its parent's as text.
    assert_eq!(target.to_string().parse().as_ref(), Ok(target));
}

/// The host, the port and the tunnel's first bytes, by RFC 1928.
fn by_the_standard(input: &[u8]) -> Option<(String, u16, &[u8])> {
    let (methods, request) = input.get(2..)?.split_at_checked(input[1].into())?;
    let [_, 1, _, kind, rest @ ..] = request else { return None };
    let (host, rest) = match kind {
        1 => rest.split_first_chunk::<4>().map(|(bytes, rest)| (Ipv4Addr::from(*bytes).to_string(), rest))?,
        4 => {
            rest.split_first_chunk::<16>().map(|(bytes, rest)| (Ipv6Addr::from(*bytes).to_string(), rest))?
        }
        3 => {
            let (name, rest) = rest.get(1..)?.split_at_checked(rest[0].into())?;
            (String::from_utf8(name.to_vec()).ok()?, rest)
        }
        _ => return None,
    };
    let (port, rest) = rest.split_first_chunk()?;
    methods.contains(&0).then_some((host, u16::from_be_bytes(*port), rest))
}

fn check_request(input: &[u8]) -> bool {
    let mut client = tokio::io::join(input, Vec::new());
    let read = finish(read_request(&mut client));
    let (unread, said) = client.into_inner();
    match read {
        Ok(Some(target)) => {
            assert_is_canonical(&target);
            let (host, port, tunnel) = by_the_standard(input).expect("it is no CONNECT request");
            assert_eq!((target.port, unread, &said[..]), (port, tunnel, &[5, 0][..]));
            let host = host.strip_suffix('.').unwrap_or(&host).to_ascii_lowercase();
            match target.host {
                Host::Name(name) => assert_eq!(name, host),
                Host::Address(address) => {
                    assert_eq!(
                        address,
                        host.trim_matches(['[', ']']).parse::<IpAddr>().unwrap().to_canonical()
                    )
                }
            }
            return true;
        }
        Ok(None) => assert!(matches!(said[..], [5, 0xff] | [5, 0, 5, 1..=8, _, _, _, _, _, _, _, _])),
        Err(_) => assert!(unread.is_empty() && said.len() <= 2),
    }
    false
}

/// As in HTTP's CONNECT.
fn check_target(text: &str) -> bool {
    text.parse().inspect(assert_is_canonical).is_ok()
}

/// As in `ask --allow-host`, and in the headers of a sub-agent's proxy.
fn check_rule(text: &str) -> bool {
    let Ok(rule) = text.parse::<Rule>() else { return false };
    let shown = rule.to_string();
    assert!(shown.bytes().all(|byte| byte.is_ascii_graphic() && byte != b';'), "it would split a header");
    assert_eq!(shown.parse().as_ref(), Ok(&rule), "the user would approve another rule");
    assert_eq!(rule.meet(&rule).as_ref(), Some(&rule));
    true
}

#[test]
fn fuzz_socks() {
    let requests: [&[u8]; 4] = [
        b"\x05\x01\0\x05\x01\0\x01\xc0\0\x02\x01\x01\xbbGET",
        b"\x05\x02\x02\0\x05\x01\0\x03\x09A.0x1.te.\0\x50",
        b"\x05\x01\0\x05\x01\0\x03\x05[::1]\0\x50",
        b"\x05\x01\0\x05\x01\0\x04\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\0\x16",
    ];
    fuzz::run([
        Parser::new(requests, check_request),
        Parser::of_text(["a.test:80", "[::ffff:192.0.2.1]:1", "192.0.2.1", "0x7f.a"], check_target),
        Parser::of_text(["*.a.test:80", "*", "[::ffff:192.0.2.0/120]:1", "192.0.2.0/24"], check_rule),
    ]);
}
