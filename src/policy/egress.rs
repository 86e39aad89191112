//! The ways through a private network: hosts, ports and credentials.

use std::ffi::OsString;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Sourced;
use super::filter::Filter;
use super::host::{Host, Rule, Target, special_kind};
use super::limits::Timeout;
use super::resolver::STAND_INS;
use crate::paths::RealPath;
use crate::text::{quote, show};

/// Where the command finds the proxy. The port is above those that the kernel hands out.
pub const PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 61080);

/// What stands for a secret inside.
pub const PLACEHOLDER: &str = "sandbox-run-placeholder";

/// The variables by which programs are told of a file of certificates to trust.
pub const CERTIFICATE_VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Egress {
    pub allow: Vec<Sourced<Rule>>,
    pub deny: Vec<Sourced<Rule>>,
    pub publish: Vec<Sourced<Published>>,
    pub host_ports: Vec<Sourced<u16>>,
    pub credentials: Vec<Sourced<Credential>>,
    /// The machines whose logins the substitute for `.netrc` shows. `*` is its default entry.
    pub netrc_hosts: Vec<Sourced<String>>,
    /// The request and push rules of the ceiling and of each sandbox, from the outermost to this one.
    pub filters: Vec<Filter>,
}

/// Why a connection was not made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub target: Target,
    pub reason: String,
    /// The rule that would allow it, if one would.
    pub need: Option<Rule>,
}

impl Refusal {
    /// Only a lookup calls for a rule without a port.
    fn is_lookup(&self) -> bool {
        self.need.as_ref().is_some_and(|rule| rule.port().is_none())
    }

    /// What was asked for.
    pub fn subject(&self) -> String {
        if self.is_lookup() { self.target.host.to_string() } else { self.target.to_string() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attempt = if self.is_lookup() { "a lookup of" } else { "a connection to" };
        write!(f, "{attempt} {} was denied: {}", self.subject(), show(&self.reason))?;
        self.need.iter().try_for_each(|rule| {
            let flag = format!("--allow-host {}", quote(&rule.to_string()));
            write!(f, "; from inside, ask with `sandbox-run ask {flag} --wait 5m`; allow it with: {flag}")
        })
    }
}

impl Egress {
    pub fn has_ports(&self) -> bool {
        !self.publish.is_empty() || !self.host_ports.is_empty()
    }

    pub fn credential(&self, target: &Target) -> Option<&Credential> {
        self.credentials.iter().map(|held| &held.value).find(|held| held.target == *target)
    }

    /// Checks a host against the rules, before its name is resolved.
    pub fn admit(&self, target: &Target) -> Result<(), Refusal> {
        let asked = Rule::from(target);
        let is_named =
            |rule: &Rule| matches!(target.host, Host::Address(address) if rule.names(address, target.port));
        let find = |rules: &[Sourced<Rule>]| {
            rules.iter().position(|rule| rule.value.covers(&asked) || is_named(&rule.value))
        };
        if let Some(index) = find(&self.deny) {
            return Err(denied_by(&self.deny[index], target));
        }
        if matches!(target.host, Host::Address(IpAddr::V4(address)) if STAND_INS.contains(&address)) {
            let reason = "it stands for no name that was looked up in this sandbox".to_owned();
            return Err(Refusal { target: target.clone(), reason, need: None });
        }
        if find(&self.allow).is_none() {
            let reason = "it is not on the list of allowed hosts".to_owned();
            return Err(Refusal { target: target.clone(), reason, need: Some(asked) });
        }
        match target.host {
            Host::Address(address) => self.admit_address(target, address),
            Host::Name(_) if target.host.is_loopback() => {
                self.admit_address(target, Ipv4Addr::LOCALHOST.into()).or_else(|refusal| {
                    self.admit_address(target, std::net::Ipv6Addr::LOCALHOST.into()).or(Err(refusal))
                })
            }
            Host::Name(_) => Ok(()),
        }
    }

    /// As [`Self::admit`], for a name whose port is not known yet. Any allowed port will do.
    pub fn admit_name(&self, host: &Host) -> Result<(), Refusal> {
        let at = |port| Target { host: host.clone(), port };
        // A port that no rule names stands for all such ports.
        let named = || self.allow.iter().chain(&self.deny).filter_map(|rule| rule.value.port());
        let other = (1..=u16::MAX).find(|port| named().all(|named| named != *port));
        if named().chain(other).any(|port| self.admit(&at(port)).is_ok()) {
            return Ok(());
        }
        self.admit(&at(443))
            .map_err(|refusal| Refusal { need: refusal.need.map(|_| Rule::from(host)), ..refusal })
    }

    /// Checks an address that an admitted `target` resolved to.
    pub fn admit_address(&self, target: &Target, address: IpAddr) -> Result<(), Refusal> {
        let address = address.to_canonical();
        let names_it = |rule: &&Sourced<Rule>| rule.value.names(address, target.port);
        if let Some(rule) = self.deny.iter().find(names_it) {
            return Err(denied_by(rule, target));
        }
        let opens_it = |rule, kind| names_it(&rule) && rule.value.special_kind() == Some(kind);
        match special_kind(address) {
            Some(kind) if !self.allow.iter().any(|rule| opens_it(rule, kind)) => Err(Refusal {
                target: target.clone(),
                reason: format!("{address} is a {kind} address, and no rule names it"),
                need: Some((&Target { host: Host::Address(address), port: target.port }).into()),
            }),
            _ => Ok(()),
        }
    }
}

fn denied_by(rule: &Sourced<Rule>, target: &Target) -> Refusal {
    Refusal {
        target: target.clone(),
        reason: format!("{} is on the deny list ({})", rule.value, rule.source),
        need: None,
    }
}

/// A port inside, and the loopback port outside that leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub outside: u16,
    pub inside: u16,
}

impl FromStr for Published {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (outside, inside) = text.split_once(':').unwrap_or((text, text));
        match [outside, inside].map(NonZeroU16::from_str) {
            [Ok(outside), Ok(inside)] => Ok(Self { outside: outside.get(), inside: inside.get() }),
            _ => Err(format!("\"{}\" is not PORT or HOSTPORT:PORT", show(text))),
        }
    }
}

impl fmt::Display for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.outside, self.inside)
    }
}

/// Where a secret is, and how it is sent. It never holds the secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub target: Target,
    pub secret: Secret,
    pub username: Option<String>,
    pub header: Option<String>,
    /// The variables that hold the placeholder inside.
    pub placeholders: Vec<String>,
    pub plain_http: bool,
    /// How long what its command prints stays valid.
    pub lifetime: Option<Timeout>,
    /// The parent's proxy adds the secret. This run's proxy only forwards the requests to it.
    pub is_parents: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Secret {
    Netrc(RealPath),
    Variable(String),
    File(RealPath),
    Command(Vec<OsString>),
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Netrc(path) | Self::File(path) => path.fmt(f),
            Self::Variable(name) => write!(f, "the variable {}", show(name)),
            Self::Command(argv) => write!(f, "the command {}", argv.first().map(quote).unwrap_or_default()),
        }
    }
}

/// One of `[[credentials]]`: a secret that the proxy adds to requests for one host and port.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CredentialTable {
    /// `HOST[:PORT]`. The port is 443 unless it is given.
    pub host: Target,
    /// Takes the login and password from `~/.netrc`. This is the default source.
    pub netrc: Option<bool>,
    /// Takes the secret from this variable, which holds a placeholder inside.
    pub env: Option<super::profile::Name>,
    /// Takes the first line of this file, which is hidden inside.
    pub file: Option<super::profile::Text>,
    /// Takes the first line that this command prints. It runs outside the sandbox.
    pub command: Option<Vec<super::profile::Text>>,
    /// How long the command's token lasts, as in "55m". After that, or a 401, the command runs again.
    pub lifetime: Option<Timeout>,
    /// Sends the secret as this user's password, and not as a Bearer token.
    pub username: Option<String>,
    /// Sends the bare secret in this header.
    pub header: Option<String>,
    /// A variable to set to the placeholder inside.
    pub placeholder: Option<super::profile::Name>,
    /// Lets the secret travel without TLS to a host that is not this one.
    #[serde(default)]
    pub plain_http: bool,
}

impl From<Target> for CredentialTable {
    fn from(host: Target) -> Self {
        Self {
            host,
            netrc: None,
            env: None,
            file: None,
            command: None,
            lifetime: None,
            username: None,
            header: None,
            placeholder: None,
            plain_http: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn egress(allow: &[&str], deny: &[&str]) -> Egress {
        let rules =
            |texts: &[&str]| texts.iter().map(|text| Sourced::by_default(text.parse().unwrap())).collect();
        Egress { allow: rules(allow), deny: rules(deny), ..Egress::default() }
    }

    #[test]
    fn a_special_address_takes_a_rule_that_names_it() {
        let target = "wiki.example:443".parse().unwrap();
        let passes = |allow: &[&str], address: &str| {
            egress(allow, &[]).admit_address(&target, address.parse().unwrap()).is_ok()
        };
        assert!(
            passes(&["*"], "192.0.2.1")
                && passes(&["10.0.0.5"], "::ffff:10.0.0.5")
                && passes(&["localhost"], "::1")
        );
        for address in ["10.0.0.5", "127.0.0.1", "169.254.169.254", "0.0.0.0"] {
            assert!(!passes(&["*", "wiki.example", "10.0.0.5:22", "localhost:80"], address), "{address}");
        }
        assert!(!passes(&["localhost"], "10.0.0.5"));
    }

    #[test]
    fn deny_beats_allow_and_an_empty_list_allows_nothing() {
        let admits = |egress: Egress, target: &str| egress.admit(&target.parse().unwrap()).is_ok();
        assert!(admits(egress(&["*.example"], &["b.example"]), "a.example"));
        assert!(!admits(egress(&["*.example"], &["b.example"]), "B.example."));
        assert!(!admits(egress(&[], &[]), "a.example"));
        assert!(!admits(egress(&["*"], &[]), "localhost") && !admits(egress(&["*"], &[]), "10.0.0.5"));
        let target = "a.example".parse().unwrap();
        assert!(egress(&["*"], &["192.0.2.1"]).admit_address(&target, "192.0.2.1".parse().unwrap()).is_err());
    }
}
