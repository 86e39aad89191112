//! `git_config`: the user's git settings and the files that they name, without credentials.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::Resolver;
use super::admit::GrantRequest;
use crate::paths::RealPath;
use crate::policy::git::{Choices, includes, parse_config, read, with_home};
use crate::policy::trace::Trace;
use crate::policy::{Access, Grant, Role, Source};

/// Includes may form a cycle.
const MAX_FILES: usize = 64;

/// Settings that name a file which git reads or runs.
const FILE_SETTINGS: [&str; 5] = [
    "core.excludesFile",
    "core.attributesFile",
    "core.hooksPath",
    "commit.template",
    "gpg.ssh.allowedSignersFile",
];

/// A configuration file that is shown with its credentials left out.
pub struct Cleaned {
    trace: Trace,
    text: Vec<u8>,
}

impl Resolver<'_> {
    /// The files that can be granted as they are, and those that cannot.
    pub(super) fn git_config(&mut self, others: &[GrantRequest]) -> (Vec<GrantRequest>, Vec<Cleaned>) {
        let (mut requests, mut cleaned) = (Vec::new(), Vec::new());
        let Some(source) =
            self.last("", |profile| profile.git_config).filter(|on| on.value).map(|on| on.source)
        else {
            return (requests, cleaned);
        };
        let (home, tracer) = (self.policy.authority.home.clone(), &self.places.tracer);
        let mut request = |trace: Trace| {
            let grant = Grant { access: Access::Read, role: Role::Home, source: source.clone() };
            let path = trace.real.to_path_buf();
            requests.push(GrantRequest {
                written: path.clone().into(),
                path,
                trace,
                grant,
                from_variable: false,
            });
        };
        ["ignore", "attributes"]
            .into_iter()
            .for_each(|name| request(self.moved(&format!(".config/git/{name}"))));
        let config_home = self.places.moved("XDG_CONFIG_HOME", ".config");
        let config_home = config_home.unwrap_or_else(|| Path::join(&home, ".config"));
        // Each with the directory that its relative includes start at: that of its name, not its link's.
        let mut pending = vec![
            (self.moved(".gitconfig"), home.to_path_buf()),
            (self.moved(".config/git/config"), config_home.join("git")),
        ];
        // What an agent can write must not name further files.
        let writable = others
            .iter()
            .filter(|request| request.grant.access == Access::Write)
            .map(|request| &request.trace.real);
        let working_dir = self.policy.authority.working_dir.value.clone();
        let tops = writable.chain([&working_dir]).filter(|top| !home.starts_with(top));
        let is_agent_writable = |path: &RealPath| tops.clone().any(|top| path.starts_with(top));
        let mut seen = Vec::new();
        while let Some((trace, directory)) = pending.pop().filter(|_| seen.len() < MAX_FILES) {
            if seen.contains(&trace.real) {
                continue;
            }
            let is_trusted = !is_agent_writable(&trace.real)
                && !trace.links.iter().any(|(link, _)| is_agent_writable(link));
            if !is_trusted || !matches!(trace.found, Ok(FileType::RegularFile)) {
                request(trace);
                continue;
            }
            seen.push(trace.real.clone());
            let Some((config, text)) =
                read(tracer, &trace.real).and_then(|text| Some((parse_config(&text)?, text)))
            else {
                let reason = "git could not read it either, and it may hold a credential";
                tracing::warn!("{} is left out: {reason}", trace.real);
                self.policy.skip(&trace.real, reason, &source);
                continue;
            };
            let locate = |value: &[u8], start: &Path| {
                let path = Path::new(OsStr::from_bytes(value));
                path.strip_prefix("~").map_or_else(|_| start.join(path), |rest| Path::join(&home, rest))
            };
            let follow = |path: &PathBuf| {
                Some(tracer.trace(&home, path))
                    .filter(|trace| self.places.sensitivity(&trace.real, &self.key_stores).is_none())
            };
            self.policy.authority.variables.git_choices.add(Choices::of(&config));
            let store = config.string("lfs.storage").map(|it| with_home(&it)).filter(|it| it.is_absolute());
            self.global_lfs_store =
                store.map(|it| tracer.trace(&home, it).real).or(self.global_lfs_store.take());
            for path in includes(&config).map(|value| locate(&value, &directory)) {
                pending.extend(follow(&path).map(|trace| (trace, path.with_file_name(""))));
            }
            let named = FILE_SETTINGS
                .iter()
                .filter_map(|key| config.string(*key))
                .filter(|value| value.starts_with(b"~/") || value.starts_with(b"/"));
            named.filter_map(|value| follow(&locate(&value, &home))).for_each(&mut request);
            // To sign through an ssh agent, git needs the public half of the key.
            if let Some(key) = config
                .string("user.signingKey")
                .filter(|_| self.policy.authority.variables.inherits("SSH_AUTH_SOCK".as_ref()).is_some())
            {
                let public = locate(&[key.strip_suffix(b".pub").unwrap_or(&key), b".pub"].concat(), &home);
                Some(tracer.trace(&home, public))
                    .filter(|trace| trace.found.is_ok() && trace.real.extension() == Some("pub".as_ref()))
                    .map(&mut request);
            }
            if text.split(|&byte| byte == b'\n').any(looks_secret) {
                cleaned.push(Cleaned { text: without_credentials(&config), trace });
            } else {
                request(trace);
            }
        }
        (requests, cleaned)
    }

    /// A file of git's, which a variable may have moved. Inside it is under its usual name.
    fn moved(&self, usual: &str) -> Trace {
        let (home, tracer) = (&self.policy.authority.home, &self.places.tracer);
        let variable = |name| self.places.variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let moved = match usual.strip_prefix(".config/") {
            Some(rest) => variable("XDG_CONFIG_HOME").map(|config| config.join(rest)),
            None => variable("GIT_CONFIG_GLOBAL"),
        };
        let usual_trace = tracer.trace(home, usual);
        match moved.map(|path| tracer.trace(home, path)).filter(|trace| {
            trace.real != usual_trace.real && matches!(trace.found, Ok(FileType::RegularFile))
        }) {
            Some(mut trace) => {
                trace.links.push((home.join(usual), trace.real.clone().into()));
                trace
            }
            None => usual_trace,
        }
    }

    /// Puts each in the place of the host's file, unless that has been granted after all.
    pub(super) fn substitute(&mut self, cleaned: Vec<Cleaned>) {
        for Cleaned { trace, text } in cleaned {
            self.policy.authority.links.extend(trace.links);
            if self.policy.verdict(&trace.real).access().is_none() {
                self.policy
                    .authority
                    .substitutes
                    .insert(trace.real, (text, Source::rule("git's settings without credentials")));
            }
        }
    }
}

/// Whether a line of configuration, or a comment, may hold a credential.
fn looks_secret(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line).to_lowercase();
    let words = [
        "token",
        "password",
        "passwd",
        "smtppass",
        "secret",
        "extraheader",
        "authorization",
        "apikey",
        "api-key",
    ];
    let has_login = |(_, rest): (&str, &str)| {
        rest.split(['/', '"', ' ']).next().is_some_and(|authority| authority.contains('@'))
    };
    let mut addresses = ["http://", "https://", "socks5://", "socks5h://"]
        .into_iter()
        .filter_map(|scheme| line.split_once(scheme));
    let key = line.split('=').next().unwrap_or_default().trim();
    words.iter().any(|word| line.contains(word))
        || addresses.any(has_login)
        || key == "pass"
        || key == "proxy" && line.contains('@')
}

/// The settings written anew, without comments and without whatever may be a credential.
fn without_credentials(config: &gix_config::File) -> Vec<u8> {
    let mut text = Vec::new();
    for section in config.sections() {
        let (header, kind) = (section.header().to_bstring(), section.header().name().to_ascii_lowercase());
        // A name or a path may hold one of the words, and is no secret.
        let is_harmless = [&b"user"[..], b"include", b"includeif"].contains(&kind.as_slice());
        if !is_harmless && looks_secret(&header) {
            continue;
        }
        text.extend([&header[..], b"\n"].concat());
        let mut names: Vec<_> = section.value_names().collect();
        names.sort_by_key(|name| name.to_lowercase());
        names.dedup_by_key(|name| name.to_lowercase());
        for name in names {
            if section.value_implicit(&name) == Some(None) {
                text.extend(format!("\t{name}\n").bytes());
                continue;
            }
            for value in section.values(&name) {
                let judged = if is_harmless {
                    name.clone().into_bytes()
                } else {
                    [name.as_bytes(), b"=", &value].concat()
                };
                if !looks_secret(&judged) {
                    let escaped = value.iter().flat_map(|&byte| match byte {
                        b'"' | b'\\' => vec![b'\\', byte],
                        b'\n' => b"\\n".to_vec(),
                        _ => vec![byte],
                    });
                    text.extend(format!("\t{name} = \"").bytes().chain(escaped).chain(*b"\"\n"));
                }
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_the_rest_keeps_its_meaning() {
        let text = br#"
            [user] # token: in-a-comment
                name = Token "O'Neil" \"T\"
            [url "https://me:in-a-header@example.org/"]
                insteadOf = https://example.org/
            [url "ssh://git@example.org/"]
                insteadOf = ex:
            [http]
                extraHeader = Bearer in-a-value
                sslVerify
        "#;
        let cleaned = without_credentials(&parse_config(text).unwrap());
        assert!(!String::from_utf8_lossy(&cleaned).contains("in-a-"));
        let config = parse_config(&cleaned).unwrap();
        assert_eq!(config.string("user.name").unwrap(), r#"Token O'Neil "T""#);
        assert_eq!(config.string("url.ssh://git@example.org/.insteadOf").unwrap(), "ex:");
        assert_eq!(config.boolean("http.sslVerify").unwrap(), Some(true));
    }
}
