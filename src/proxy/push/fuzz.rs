//! The fuzz target for what request and push rules look at: a push's commands, a path and a form.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use sha1::Digest;

use super::commands::{Command, Push, Unparsed, parse};
use super::{parse_gzip, report};
use crate::fuzz::{self, Parser};
use crate::policy::Sourced;
use crate::policy::filter::{Filter, Request, RequestRule};
use crate::proxy::overrides::Form;

const SIGNATURES: [&str; 4] = ["PGP SIGNATURE", "PGP MESSAGE", "SIGNED MESSAGE", "SSH SIGNATURE"];

/// An empty line stands for a flush packet. `@` stands for the ids of an update.
fn packets(lines: &[&str]) -> Vec<u8> {
    let ids = format!("{} {}", "1".repeat(40), "2".repeat(40));
    let packet = |line: String| format!("{:04x}{line}", if line.is_empty() { 0 } else { line.len() + 4 });
    lines.iter().flat_map(|line| packet(line.replace('@', &ids)).into_bytes()).collect()
}

/// None for a flush packet, and for what is no packet.
fn next_packet<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::from_str_radix(str::from_utf8(rest.split_off(..4)?).ok()?, 16).ok()?;
    rest.split_off(..length.checked_sub(4)?)
}

fn until_nul(text: &[u8]) -> &[u8] {
    text.split(|&byte| byte == 0).next().unwrap()
}

/// `OLD NEW REF`
fn command_in(line: &[u8]) -> Option<Command> {
    let mut fields = line.splitn(3, |&byte| byte == b' ');
    let mut id =
        || fields.next().filter(|id| matches!(id.len(), 40 | 64) && id.iter().all(u8::is_ascii_hexdigit));
    let is_deletion = id().and(id())?.iter().all(|&digit| digit == b'0');
    Some(Command { name: String::from_utf8_lossy(fields.next()?).into(), is_deletion })
}

/// The commands that a server finds which reads as git's does, but passes over what git would die of.
/// Leaves `rest` after their flush packet.
fn as_a_server_reads(rest: &mut &[u8]) -> Vec<Command> {
    let (mut commands, mut certificate, mut is_in_certificate) = (Vec::new(), String::new(), false);
    while let Some(packet) = next_packet(rest) {
        match until_nul(packet.strip_suffix(b"\n").unwrap_or(packet)) {
            _ if is_in_certificate && packet == b"push-cert-end\n" => is_in_certificate = false,
            _ if is_in_certificate => certificate += &String::from_utf8_lossy(until_nul(packet)),
            b"push-cert" => is_in_certificate = true,
            line => commands.extend(command_in(line)),
        }
    }
    let signature =
        SIGNATURES.iter().filter_map(|kind| certificate.rfind(&format!("\n-----BEGIN {kind}-----")));
    let signed = certificate[..signature.max().unwrap_or(certificate.len())].split_once("\n\n");
    commands.extend(signed.unwrap_or_default().1.split('\n').filter_map(|line| command_in(line.as_bytes())));
    commands
}

/// A repository whose hook notes the commands of each push, and refuses them.
fn server() -> tempfile::TempDir {
    let server = tempfile::tempdir().unwrap();
    fuzz::git(server.path(), &["init", "--bare", "--template="], b"").unwrap();
    let hook = server.path().join("hooks/pre-receive");
    fs::create_dir(hook.parent().unwrap()).unwrap();
    // Written by a child: a file that another test's fork holds open for writing cannot be run.
    let write = "printf '#!/bin/sh\\ncat >seen\\nexit 1\\n' >\"$0\"";
    assert!(std::process::Command::new("sh").args(["-c", write]).arg(&hook).status().unwrap().success());
    fs::set_permissions(hook, PermissionsExt::from_mode(0o755)).unwrap();
    server
}

/// The commands that the real `git receive-pack` finds in `head`, which an empty pack is to follow.
fn as_git_reads(server: &Path, head: &[u8]) -> Vec<Command> {
    const EMPTY_PACK: &[u8] = b"PACK\0\0\0\x02\0\0\0\0";
    fs::write(server.join("seen"), "").unwrap();
    let settings = ["-c", "receive.advertisePushOptions", "-c", "gpg.program=false"];
    let no_signers = ["-c", "gpg.x509.program=false", "-c", "gpg.ssh.program=false"];
    let arguments = [&settings[..], &no_signers, &["receive-pack", "--stateless-rpc", "."]].concat();
    fuzz::git(server, &arguments, &[head, EMPTY_PACK, &sha1::Sha1::digest(EMPTY_PACK)].concat());
    fs::read(server.join("seen")).unwrap().split(|&byte| byte == b'\n').filter_map(command_in).collect()
}

fn assert_rejects_each_ref(push: &Push) {
    let Some(mut report) = report::rejection(push, std::iter::repeat("no")) else { return };
    let unpack = |mut rest: &[u8]| {
        let packets: Vec<_> = std::iter::from_fn(|| next_packet(&mut rest)).map(<[u8]>::to_vec).collect();
        assert!(rest.is_empty());
        packets
    };
    if push.has("side-band") || push.has("side-band-64k") {
        report = unpack(&report).iter().flat_map(|packet| packet[1..].to_vec()).collect();
    }
    let lines = unpack(&report);
    assert!(lines.len() == push.commands.len() + 1 && lines[1..].iter().all(|line| line.starts_with(b"ng ")));
}

fn check_push(server: &Path, filter: &Filter, body: &[u8]) -> bool {
    let parsed = parse(body, true);
    let early = parse(&body[..body.len() / 2], false);
    assert!(early == Err(Unparsed::Incomplete) || early == parsed, "more bytes have changed the verdict");
    let Ok(push) = &parsed else { return false };
    assert_rejects_each_ref(push);

    let mut rest = body;
    let mut found = as_a_server_reads(&mut rest);
    while push.has("push-options") && next_packet(&mut rest).is_some() {}
    let mut is_read_by_git = false;
    if fuzz::is_sampled(body, 512) {
        let by_git = as_git_reads(server, &body[..body.len() - rest.len()]);
        is_read_by_git = by_git == push.commands;
        found.extend(by_git);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(body).unwrap();
        assert_eq!(parse_gzip(&gzip.finish().unwrap(), true), parsed);
    }
    for command in &found {
        assert!(push.commands.contains(command), "a server finds {command:?}, and we do not");
        if filter.admit_ref(&command.name, command.is_deletion).is_ok() {
            assert!(command.name.starts_with("refs/heads/agent/") && !command.is_deletion, "{command:?}");
            fuzz::assert_stays_below(command.name.as_ref());
        }
    }
    is_read_by_git
}

/// Undoes percent-encoding once, as a lax server does.
fn unescape(text: &[u8]) -> Vec<u8> {
    let mut parts = text.split(|&byte| byte == b'%');
    let mut plain = parts.next().unwrap().to_vec();
    for part in parts {
        let digits = part.get(..2).filter(|digits| digits.iter().all(u8::is_ascii_hexdigit));
        match digits.map(|digits| u8::from_str_radix(str::from_utf8(digits).unwrap(), 16).unwrap()) {
            Some(byte) => plain.extend([byte].iter().chain(&part[2..])),
            None => plain.extend(b"%".iter().chain(part)),
        }
    }
    plain
}

/// However often a server decodes an allowed path, it is one name in the rule's directory.
fn check_path(rule: &RequestRule, path: &str) -> bool {
    let is_allowed = rule.matches(&Request { method: "GET", path, has_query: false, content_type: "" });
    let decoded = std::iter::successors(Some(unescape(path.as_bytes())), |path| Some(unescape(path)));
    for path in decoded.take(3).filter(|_| is_allowed) {
        let name = path.strip_prefix(b"/docs/").unwrap();
        let stem = name.split(|byte| b";?#\0".contains(byte)).next().unwrap().trim_ascii();
        assert!(stem != b".." && !name.contains(&b'/') && !name.contains(&b'\\'), "{}", path.escape_ascii());
    }
    is_allowed
}

/// A field that a server takes for `_method` is found.
fn check_form(body: &[u8]) -> bool {
    let fields = body.split(|&byte| byte == b'&');
    let mut names = fields.filter_map(|field| Some(&field[..field.iter().position(|&byte| byte == b'=')?]));
    let in_encoded = Form::Encoded(Some(Vec::new())).has_override(body);
    assert!(in_encoded || !names.any(|name| unescape(name).trim_ascii_start() == b"_method"));
    let part = b"\r\n--b\r\nContent-Disposition: form-data; name=\"_method\"\r\n\r\n";
    assert!(Form::Multipart(0).has_override(&[body, b"\r\n\r\n", part].concat()), "an earlier part hides it");
    in_encoded || Form::Multipart(0).has_override(body)
}

#[test]
fn fuzz_push() {
    let shallow = format!("shallow {}\n", "3".repeat(40));
    let deletion = format!("{} {} refs/heads/agent/b", "1".repeat(40), "0".repeat(40));
    let pushes = [
        packets(&["@ refs/heads/agent/a\0 report-status side-band-64k\n", "@ refs/heads/main\n", ""]),
        packets(&[&shallow, "@ refs/heads/agent/a/b.c\0 push-options", &deletion, "", "ci.skip\n", ""]),
        packets(&[
            "push-cert\0 report-status",
            "certificate version 0.1\n",
            "pusher a 1 +0000\n",
            "\n",
            "@ refs/heads/agent/a\n",
            "@ HEAD\n",
            "-----BEGIN PGP SIGNATURE-----\n",
            "\n",
            "QQ==\n",
            "-----END PGP SIGNATURE-----\n",
            "push-cert-end\n",
            "",
        ]),
    ];
    let malformed = [
        packets(&["@ refs/heads/agent/a", "@ refs/heads/main\0/agent/b", ""]),
        packets(&["@ refs/heads/agent/a", "", "@ refs/heads/main", ""]),
        packets(&[
            "push-cert",
            "\n",
            "@ refs/a\n",
            "-----BEGIN X\n",
            "\n",
            "@ HEAD\n",
            "push-cert-end\n",
            "",
        ]),
    ];
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&pushes[0]).unwrap();
    let push = vec![Sourced::by_default("refs/heads/agent/*".parse().unwrap())];
    let (server, filter) = (server(), Filter { push, ..Filter::default() });
    let rule = "GET a.test/docs/*".parse().unwrap();
    let forms =
        ["a=1&%5Fmethod=PUT", "--b\r\nContent-Disposition: form-data;\r\n name=\"_method\"\r\n\r\nPUT"];
    fuzz::run([
        Parser::new(pushes.map(|head| [&head[..], b"PACK"].concat()), move |body| {
            check_push(server.path(), &filter, body)
        })
        .refusing(malformed),
        Parser::new([gzip.finish().unwrap()], |body| {
            let is_taken = parse_gzip(body, true).is_ok();
            assert!(
                !is_taken || as_a_server_reads(&mut &*body).is_empty(),
                "it has commands as plain text too"
            );
            is_taken
        }),
        Parser::of_text(["/docs/a.b", "/%64ocs/%c3%a9%20..a"], move |path| check_path(&rule, path))
            .refusing(["/docs/..", "/docs/%252e%252e", "/docs/..;a", "/docs/a%2fb", "/docs/a%5cb"]),
        Parser::new(forms, check_form),
    ]);
}
