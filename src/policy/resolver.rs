//! How names resolve inside a sandbox in proxy mode: its addresses, and the files that lead to its resolver.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::os::unix::fs::MetadataExt;

use ipnet::Ipv4Net;

use super::host::Host;
use super::trace::Tracer;
use super::{Access, Policy};
use crate::paths::RealPath;
use crate::paths::inside::INSIDE;
use crate::protocol::plan::{Action, Redirection, Step};

/// Each allowed name resolves to one of these. The range is reserved, so no real host is in it.
pub const STAND_INS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 0, 0, 0), 8);
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(240, 0, 0, 53), 53);
/// The source of redirected connections. Without such addresses, `AI_ADDRCONFIG` would find no name.
pub const OWN_ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(240, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xfd73, 0x6272, 0x756e, 0, 0, 0, 0, 1)),
];

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Also returns the steps that cover the host's files. They are guards, so they are taken again when the
/// host replaces a file, as it does on joining another network.
pub fn plan(policy: &Policy, tracer: &Tracer) -> (Redirection, Vec<Step>) {
    let etc = tracer.trace(&RealPath::new("/"), "/etc").real;
    let is_shown = |path: &RealPath| {
        policy.verdict(path).access().is_some() && path.symlink_metadata().is_ok_and(|it| !it.is_dir())
    };
    // No search list, or each lookup of an allowed name would be a request for others.
    let resolv_conf = format!("nameserver {}\nsearch .\noptions ndots:0\n", RESOLVER.ip());
    let nsswitch = shown_text(policy, tracer, &etc.join("nsswitch.conf"));
    let fitted = nsswitch.as_deref().map(nsswitch_conf);
    let files =
        [("resolv.conf", Some(resolv_conf)), ("hosts", Some(hosts(policy))), ("nsswitch.conf", fitted)];
    let mut steps = Vec::new();
    for (name, text) in files {
        let (path, own) = (etc.join(name), RealPath::new(INSIDE).join(name));
        let Some(text) = text.filter(|_| is_shown(&path)) else { continue };
        let is_as_it_was = nsswitch.as_ref() == Some(&text);
        // Even then, because a sub-agent may need the file for its parent's guard.
        steps.push(Step { path: own.clone(), action: Action::File(text.into()), rule: None });
        steps.extend((!is_as_it_was).then_some(Step { path, action: Action::Redirect(own), rule: None }));
    }
    let routes = policy.authority.egress.allow.iter().flat_map(|rule| rule.value.routes());
    let redirection = Redirection {
        routes: routes.map(|range| (range.addr(), range.prefix_len())).collect(),
        resolves_on_loopback: !is_shown(&etc.join("resolv.conf")),
    };
    (redirection, steps)
}

/// Whether it is one of the files that [`plan`] covers, here or in a parent. A change of those is no news.
pub fn is_covered(policy: &Policy, path: &RealPath) -> bool {
    let is_ours =
        ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf"].iter().any(|file| path.as_os_str() == *file);
    let may_be_covered =
        policy.authority.network.value == super::Network::Proxy || policy.authority.depth > 0;
    is_ours && may_be_covered && policy.verdict(path).access() == Some(Access::Read)
}

/// The text of a file that the command could read anyway, even if we are root.
fn shown_text(policy: &Policy, tracer: &Tracer, path: &RealPath) -> Option<String> {
    let real = tracer.trace(&RealPath::new("/"), path).real;
    policy.verdict(&real).access()?;
    real.metadata().ok().filter(|it| it.is_file() && it.mode() & 0o004 != 0)?;
    Some(String::from_utf8_lossy(&crate::file::read(&real, MAX_FILE_BYTES).ok()?).into_owned())
}

/// None of the host's entries: their addresses mean nothing inside, and the proxy needs to get the name.
fn hosts(policy: &Policy) -> String {
    let mut text = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n".to_owned();
    // Java, sudo and others look the machine's own name up.
    if let Ok(own @ Host::Name(_)) = rustix::system::uname().nodename().to_string_lossy().parse()
        && !own.is_loopback()
        && policy.authority.egress.allow.iter().all(|rule| rule.value.host() != Some(&own))
    {
        text += &format!("127.0.0.1 {own}\n");
    }
    text
}

/// The file with another line for hosts, if it needs one. Modules such as `resolve` and `mdns` ask daemons
/// that are out of reach.
fn nsswitch_conf(text: &str) -> String {
    let is_for_hosts = |line: &&str| {
        line.split(':').next().is_some_and(|name| name.trim_matches([' ', '\t', '\u{feff}']) == "hosts")
    };
    let (hosts, others): (Vec<_>, Vec<_>) = text.lines().partition(is_for_hosts);
    let is_fit = matches!(hosts[..], [line] if line.split_whitespace().eq(["hosts:", "files", "dns"]));
    if is_fit {
        return text.to_owned();
    }
    others.into_iter().chain(["hosts: files dns", ""]).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_line_for_hosts_changes() {
        let (fit, fitted) = ("hosts:\tfiles  dns\npasswd: sss\n", "passwd: sss\nhosts: files dns\n");
        assert_eq!(nsswitch_conf(fit), fit);
        assert_eq!(nsswitch_conf(" hosts : resolve [!UNAVAIL=return] dns\r\npasswd: sss"), fitted);
        assert_eq!(nsswitch_conf("passwd: sss\n"), fitted);
    }
}
