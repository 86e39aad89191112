//! Hosts, the rules that match them, and which addresses are the public internet's.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::show;

/// A name or an address in canonical form, so that comparing values is comparing hosts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    /// In lower case, without a trailing dot.
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost",
            Self::Address(address) => address.is_loopback(),
        }
    }

    /// Without the brackets of an IPv6 address.
    pub fn bare(&self) -> String {
        self.to_string().replace(['[', ']'], "")
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if let Ok(address) = bracketed.unwrap_or(&name).parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers take 2130706433 and 0x7f.1 for addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_number = last.bytes().all(|byte| byte.is_ascii_digit())
            || last.strip_prefix("0x").is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_hexdigit()));
        if !text.is_ascii() {
            Err("write an international name in its xn-- form")
        } else if text.contains('/') {
            Err("write a host alone, not a URL or a range")
        } else if name.len() > 253 || !name.split('.').all(is_label) || is_number {
            Err("it is neither a host's name nor an address")
        } else {
            Ok(Self::Name(name))
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// Splits `HOST[:PORT]`.
fn split_port(text: &str) -> Result<(&str, Option<u16>), &'static str> {
    match text.rsplit_once(':') {
        _ if text.contains('/') => Ok((text, None)),
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            let port = port.parse().ok().filter(|number| *number != 0 && !port.starts_with('+'));
            Ok((host, Some(port.ok_or("a port is a number from 1 to 65535")?)))
        }
        _ => Ok((text, None)),
    }
}

/// One host and port. Without a port it is 443.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String", inline)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, String> {
        let parsed = split_port(text)
            .and_then(|(host, port)| Ok(Self { host: host.parse()?, port: port.unwrap_or(default_port) }));
        parsed.map_err(|why| format!("\"{}\": {why}", show(text)))
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, 443)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Any,
    /// Every name below this one, which starts with its dot.
    Below(String),
    Exact(Host),
    /// More than one address. It is written with its first.
    Range(IpNet),
}

impl Pattern {
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Below(domain), Self::Below(name) | Self::Exact(Host::Name(name))) => {
                name.ends_with(domain)
            }
            (Self::Range(range), Self::Range(inner)) => range.contains(inner),
            (Self::Range(range), Self::Exact(Host::Address(address))) => range.contains(address),
            _ => self == other,
        }
    }

    /// `address/bits`
    fn range(address: &str, bits: &str) -> Result<Self, &'static str> {
        let bare = address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(address);
        let address: IpAddr = bare.parse().or(Err("write a host or a range of addresses, not a URL"))?;
        let range = bits
            .parse()
            .ok()
            .filter(|_| !bits.starts_with('+'))
            .and_then(|bits| IpNet::new(address, bits).ok());
        let range = range.ok_or("a range's length is a number up to 32, or 128 for IPv6")?;
        if range != range.trunc() {
            return Err("a range is written with its first address");
        }
        // An IPv4 address has one form, also where it is written as an IPv6 one.
        let range = match address.to_canonical() {
            mapped if mapped != address => IpNet::new_assert(mapped, range.prefix_len() - 96),
            _ => range,
        };
        let is_one = range.prefix_len() == range.max_prefix_len();
        Ok(if is_one { Self::Exact(Host::Address(range.addr())) } else { Self::Range(range) })
    }
}

/// A name, `*.name`, `*`, an address or a range such as `10.0.0.0/8`, and perhaps `:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String", inline)]
pub struct Rule {
    pattern: Pattern,
    port: Option<u16>,
}

impl Rule {
    /// Whether it matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.pattern.covers(&other.pattern) && self.port.is_none_or(|port| other.port == Some(port))
    }

    /// The rule that matches what both do, if anything is matched by both.
    pub fn meet(&self, other: &Self) -> Option<Self> {
        let (narrow, wide) = if other.pattern.covers(&self.pattern) { (self, other) } else { (other, self) };
        let met = Self { pattern: narrow.pattern.clone(), port: self.port.or(other.port) };
        (wide.covers(&met) && narrow.covers(&met)).then_some(met)
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// The one host that it names, unless it has a wildcard.
    pub fn host(&self) -> Option<&Host> {
        if let Pattern::Exact(host) = &self.pattern { Some(host) } else { None }
    }

    /// Whether it is about the addresses that names resolve to.
    pub fn is_about_addresses(&self) -> bool {
        matches!(self.pattern, Pattern::Range(_) | Pattern::Exact(Host::Address(_)))
            || self.host().is_some_and(Host::is_loopback)
    }

    /// The kind of special address that allowing it opens, if any. A range that also holds public addresses
    /// opens none, so `0.0.0.0/0` leads neither to the host's loopback nor to a cloud's metadata.
    pub fn special_kind(&self) -> Option<&'static str> {
        match &self.pattern {
            Pattern::Exact(Host::Address(address)) => special_kind(*address),
            Pattern::Exact(name) => name.is_loopback().then_some("loopback"),
            // The widest ranges begin and end with reserved addresses, and have the internet in between.
            Pattern::Range(range) => special_kind(range.network())
                .filter(|kind| range.prefix_len() >= 3 && special_kind(range.broadcast()) == Some(kind)),
            Pattern::Any | Pattern::Below(_) => None,
        }
    }

    /// Whether allowing it allows all that allowing `other` does.
    pub fn opens(&self, other: &Self) -> bool {
        self.covers(other) && other.special_kind().is_none_or(|kind| self.special_kind() == Some(kind))
    }

    /// Whether a run that it bounds may allow `other`. Under `*` a run may name any address.
    pub fn permits(&self, other: &Self) -> bool {
        if self.pattern == Pattern::Any { self.covers(other) } else { self.opens(other) }
    }

    /// The addresses that a command may dial under it. The loopback ones are the sandbox's own.
    pub fn routes(&self) -> Vec<IpNet> {
        match self.pattern {
            _ if self.special_kind() == Some("loopback") => Vec::new(),
            Pattern::Any => vec![Ipv4Net::default().into(), Ipv6Net::default().into()],
            Pattern::Range(range) => vec![range],
            Pattern::Exact(Host::Address(address)) => vec![address.into()],
            Pattern::Exact(Host::Name(_)) | Pattern::Below(_) => Vec::new(),
        }
    }

    /// Whether it names this very address, a range with it, or `localhost` for a loopback one.
    pub fn names(&self, address: IpAddr, port: u16) -> bool {
        let is_it = match &self.pattern {
            Pattern::Range(range) => range.contains(&address),
            Pattern::Exact(Host::Address(named)) => *named == address,
            Pattern::Exact(name) => name.is_loopback() && address.is_loopback(),
            Pattern::Any | Pattern::Below(_) => false,
        };
        is_it && self.port.is_none_or(|own| own == port)
    }
}

impl From<&Target> for Rule {
    fn from(target: &Target) -> Self {
        Self { pattern: Pattern::Exact(target.host.clone()), port: Some(target.port) }
    }
}

impl From<&Host> for Rule {
    fn from(host: &Host) -> Self {
        Self { pattern: Pattern::Exact(host.clone()), port: None }
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            if let Some((address, rest)) = text.split_once('/') {
                // The brackets of an IPv6 range may go around all of it.
                let (bits, port) = split_port(rest)?;
                let around = address.strip_prefix('[').zip(bits.strip_suffix(']'));
                let (address, bits) = around.unwrap_or((address, bits));
                return Ok(Self { pattern: Pattern::range(address, bits)?, port });
            }
            let (host, port) = split_port(text)?;
            let pattern = match host.strip_prefix("*.").map(Host::from_str) {
                _ if host == "*" => Pattern::Any,
                Some(Ok(Host::Name(domain))) => Pattern::Below(format!(".{domain}")),
                _ if host.contains('*') => return Err("a wildcard is `*`, or `*.` before a name"),
                _ => Pattern::Exact(host.parse()?),
            };
            Ok(Self { pattern, port })
        };
        parse().map_err(|why| format!("\"{}\": {why}", show(text)))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pattern {
            Pattern::Any => f.write_str("*"),
            Pattern::Below(domain) => write!(f, "*{domain}"),
            Pattern::Exact(host) => host.fmt(f),
            Pattern::Range(range) => write!(f, "{}/{}", Host::Address(range.addr()), range.prefix_len()),
        }?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

crate::text::as_text!(Target, Rule);

/// What kind of address this is, unless it is one of the public internet's.
pub fn special_kind(address: IpAddr) -> Option<&'static str> {
    match address.to_canonical() {
        IpAddr::V4(address) => special_v4(address),
        IpAddr::V6(address) => special_v6(address),
    }
}

fn special_v4(address: Ipv4Addr) -> Option<&'static str> {
    match address.octets() {
        [127, ..] => Some("loopback"),
        [169, 254, ..] => Some("link-local"),
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [198, 18..=19, ..] => {
            Some("private")
        }
        // The last is Azure's host service, which lies in public space.
        [0, ..] | [192, 0, 0, _] | [224..=255, ..] | [168, 63, 129, 16] => Some("reserved"),
        _ => None,
    }
}

fn special_v6(address: Ipv6Addr) -> Option<&'static str> {
    let embedded = |high: u16, low: u16| special_v4((u32::from(high) << 16 | u32::from(low)).into());
    match address.segments() {
        _ if address.is_loopback() => Some("loopback"),
        // NAT64 and 6to4 lead to an IPv4 address.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
        [0xfe80..=0xfebf, ..] => Some("link-local"),
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Some("private"),
        // Teredo tunnels to an IPv4 address, which may be a private one.
        [0x2001, 0, ..] => Some("reserved"),
        [0x2000..=0x3fff, ..] => None,
        _ => Some("reserved"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matches(rule: &str, target: &str) -> bool {
        rule.parse::<Rule>().unwrap().covers(&(&target.parse::<Target>().unwrap()).into())
    }

    #[test]
    fn names_match_by_label_whatever_their_case_or_last_dot() {
        assert!(matches("Example.ORG.", "example.org.:80") && matches("*.example.org", "a.b.EXAMPLE.org"));
        assert!(matches("[::ffff:192.0.2.1]:22", "192.0.2.1:22") && matches("::1", "[0::1]:80"));
        for target in ["example.org", "badexample.org", "a.example.org.test"] {
            assert!(!matches("*.example.org", target), "{target}");
        }
        assert!(!matches("example.org", "a.example.org") && !matches("example.org:80", "example.org:443"));
    }

    #[test]
    fn a_range_matches_its_addresses_and_has_one_form() {
        assert!(matches("10.0.0.0/8", "10.255.0.1") && matches("fd00::/8:22", "[fd12::1]:22"));
        for (rule, target) in
            [("10.0.0.0/8", "11.0.0.0"), ("10.0.0.0/8:22", "10.0.0.1"), ("::/0", "192.0.2.1")]
        {
            assert!(!matches(rule, target), "{rule}");
        }
        for (text, form) in [
            ("[FD00::/8]:22", "[fd00::]/8:22"),
            ("[fd00::]/8", "[fd00::]/8"),
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
            ("192.0.2.1/32:80", "192.0.2.1:80"),
        ] {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), form);
        }
        for text in
            ["10.0.0.1/8", "10.0.0.0/33", "10.0.0.0/", "10/8", "10.0.0.0/+8", "a/8", "::/0:0", "::/8/8"]
        {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_range_opens_special_addresses_only_if_it_holds_no_public_one() {
        let kind = |rule: &str| rule.parse::<Rule>().unwrap().special_kind();
        assert_eq!(["10.0.0.0/8", "172.16.0.0/12", "fc00::/7"].map(kind), [Some("private"); 3]);
        for rule in ["0.0.0.0/0", "192.0.0.0/2", "192.0.0.0/3", "10.0.0.0/7", "168.63.0.0/16", "::/0", "::/2"]
        {
            assert_eq!(kind(rule), None, "{rule}");
        }
    }

    #[test]
    fn what_a_resolver_might_read_otherwise_is_no_host() {
        for text in [
            "",
            "2130706433",
            "0x7f.1",
            "127.1",
            "1.0x1",
            "a..b",
            "a b",
            "a\0.b",
            "a@b",
            "a:0",
            "a:+1",
            "fe80::1%1",
        ] {
            assert!(text.parse::<Rule>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn only_the_public_internet_is_not_special() {
        let kinds = [
            (Some("loopback"), "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1"),
            (Some("link-local"), "169.254.169.254 fe80::1 febf::1 2002:a9fe:a9fe::"),
            (Some("private"), "10.0.0.1 172.16.0.1 172.31.255.1 192.168.0.1 100.100.100.200 fd00:ec2::254"),
            (
                Some("reserved"),
                "0.0.0.0 0.1.2.3 224.0.0.1 255.255.255.255 168.63.129.16 :: ::7f00:1 ff02::1 64:ff9b:1::1",
            ),
            (None, "192.0.2.1 172.32.0.1 100.128.0.1 2001:db8::1 64:ff9b::c000:201"),
        ];
        for (kind, addresses) in kinds {
            for address in addresses.split(' ') {
                assert_eq!(special_kind(address.parse().unwrap()), kind, "{address}");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn a_rule_is_refused_or_reads_back_as_itself(text in r"[]\[a-cX0-2*.:/% é-]{0,12}|\PC{0,300}") {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse(), Ok(rule));
            }
        }

        #[test]
        fn the_meet_matches_exactly_what_both_do(
            rules in prop::array::uniform2(r"(\*|(\*\.)?([ab]\.){0,2}a|1\.0\.0\.([04]/3[0-2]|0/29))(:[12])?"),
            target in r"(([ab]\.){0,3}a|1\.0\.0\.[0-8]):[12]",
        ) {
            let [a, b] = rules.each_ref().map(|rule| rule.parse::<Rule>().unwrap());
            let by_meet = a.meet(&b).is_some_and(|met| matches(&met.to_string(), &target));
            prop_assert_eq!(by_meet, rules.iter().all(|rule| matches(rule, &target)));
        }
    }
}
