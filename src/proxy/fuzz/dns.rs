//! Queries to the sandbox's name server.

use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{Packet, PacketFlag};

use super::{assert_is_plain, finish};
use crate::fuzz::{self, Parser};
use crate::policy::Sourced;
use crate::policy::egress::Egress;
use crate::policy::host::{Host, Target};
use crate::proxy::Proxy;
use crate::proxy::dial::Upstream;
use crate::proxy::limits::ConnectionLimit;
use crate::proxy::rules::Rules;

const KNOWN: &str = "allowed.test";
const A: u8 = 1;
const PTR: u8 = 12;
const AAAA: u8 = 28;

/// It has no socket, so it reaches nothing.
fn proxy() -> Proxy {
    let rules =
        |rules: &[&str]| rules.iter().map(|rule| Sourced::by_default(rule.parse().unwrap())).collect();
    let (allow, deny) = (rules(&[KNOWN, "*.wild.test:443"]), rules(&["no.wild.test"]));
    Proxy {
        rules: Rules::new(Egress { allow, deny, ..Egress::default() }),
        upstream: Upstream::Parent,
        name: None,
        credentials: Vec::new(),
        renewals: Default::default(),
        unanswered: Default::default(),
        trust: Default::default(),
        published: Vec::new(),
        stand_ins: Default::default(),
        redirected_to: Vec::new(),
        connections: ConnectionLimit::new(1),
        supervisor: Default::default(),
    }
}

fn query(name: &str, kind: u8) -> Vec<u8> {
    let mut query = vec![0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    name.split('.').for_each(|label| query.extend([label.len() as u8].into_iter().chain(label.bytes())));
    query.extend([0, 0, kind, 0, 1]);
    query
}

/// With an additional record, whose name points to the question's.
fn query_with(kind: u8, data: &[u8]) -> Vec<u8> {
    let mut query = query(KNOWN, A);
    query[11] = 1;
    [&query[..], &[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 0, 0, data.len() as u8], data].concat()
}

/// The first question's name, read without the proxy's library. None if it is compressed.
fn name_in(query: &[u8]) -> Option<String> {
    let (mut rest, mut labels) = (&query[12..], Vec::new());
    while let length @ 1.. = *rest.split_off_first()? {
        labels.push(String::from_utf8_lossy(rest.split_off(..length.into()).filter(|_| length < 64)?));
    }
    let name = labels.join(".").to_ascii_lowercase();
    Some(name.strip_suffix('.').unwrap_or(&name).to_owned())
}

/// Gives the proxy the stand-in of one name, and of no other.
fn reset(proxy: &Proxy) -> Ipv4Addr {
    proxy.stand_ins.take();
    let reply = finish(proxy.reply_to(&query(KNOWN, A))).unwrap();
    (*reply.last_chunk::<4>().unwrap()).into()
}

fn check(proxy: &Proxy, query: &[u8]) -> bool {
    reset(proxy);
    let Some(bytes) = finish(proxy.reply_to(query)) else { return false };
    assert!(bytes.len() <= 512 && bytes[..2] == query[..2], "a client would drop the reply");
    assert_eq!(finish(proxy.reply_to(&bytes)), None, "two servers would answer each other for ever");
    let reply = Packet::parse(&bytes).unwrap();
    assert!(reply.has_flags(PacketFlag::RESPONSE) && reply.answers.len() <= 1);
    let Some(answer) = reply.answers.first() else { return false };
    let asked = name_in(query);
    let is_local = asked.as_ref().is_none_or(|name| name.rsplit('.').next() == Some("localhost"));
    match &answer.rdata {
        RData::A(record) if Ipv4Addr::from(record.address).is_loopback() => assert!(is_local),
        RData::A(record) => {
            let host = Host::Address(Ipv4Addr::from(record.address).into());
            let Host::Name(name) = proxy.stand_ins.borrow().named(Target { host, port: 443 }).host else {
                panic!("the address stands for no name");
            };
            assert_is_plain(&name);
            assert!(name == KNOWN || name.ends_with(".wild.test") && name != "no.wild.test", "{name}");
            assert!(asked.is_none_or(|asked| asked == name), "{name} was not asked for");
        }
        RData::AAAA(record) => assert!(record.address == 1 && is_local),
        RData::PTR(name) => assert_eq!(name.to_string(), KNOWN),
        other => panic!("{other:?}"),
    }
    true
}

#[test]
fn fuzz_dns() {
    let proxy = proxy();
    let [a, b, c, d] = reset(&proxy).octets();
    let seeds = [
        query("Allowed.TEST", A),
        query("so.wild.test", A),
        query("a.localhost", AAAA),
        query(&format!("{d}.{c}.{b}.{a}.in-addr.arpa"), PTR),
        // OPT with a cookie, TXT and HTTPS.
        query_with(41, b"\0\x0a\0\x0812345678"),
        query_with(16, b"\x03a=b"),
        query_with(65, b"\0\x01\0\0\x01\0\x03\x02h2"),
    ];
    fuzz::run([Parser::new(seeds, move |query| check(&proxy, query))]);
}
