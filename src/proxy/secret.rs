//! Reading a credential's secret, and making its header. No message here quotes one.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};

use super::renewal::Token;
use crate::error::{Cannot, Result, error};
use crate::file;
use crate::policy::Sourced;
use crate::policy::credential_commands::CredentialCommands;
use crate::policy::egress::{Credential, Secret};
use crate::policy::host::Target;
use crate::policy::netrc::Netrc;
use crate::text::show;

const MAX_BYTES: u64 = 1 << 20;

/// A credential that is ready to be added.
pub struct LoadedCredential {
    pub target: Target,
    pub name: HeaderName,
    pub token: Token,
    pub plain_http: bool,
    /// It is from a command, which can give another.
    pub is_renewable: bool,
    pub lifetime: Option<Duration>,
}

impl LoadedCredential {
    pub fn read(
        Sourced { value: credential, source }: &Sourced<Credential>,
        commands: &CredentialCommands,
    ) -> Result<Self> {
        let target = credential.target.clone();
        let (name, value) = header(credential, commands, whole_output)
            .map_err(|why| error!("the credential for {target} ({source}): {why}"))?;
        Ok(Self {
            target,
            name,
            token: Token::new(value),
            plain_http: credential.plain_http,
            is_renewable: matches!(credential.secret, Secret::Command(_)),
            lifetime: credential.lifetime.map(|lifetime| lifetime.0),
        })
    }
}

/// A command is one of `commands`, and `read` gets its output.
pub(super) fn header(
    credential: &Credential,
    commands: &CredentialCommands,
    read: impl FnOnce(&mut Child) -> io::Result<Vec<u8>>,
) -> Result<(HeaderName, HeaderValue)> {
    let from = &credential.secret;
    let mut user = credential.username.clone().map(String::into_bytes);
    let secret = match from {
        Secret::Netrc(path) => {
            let (netrc, host) = (Netrc::read(path)?, credential.target.host.bare());
            let entry = netrc.find(&host, credential.username.as_deref());
            let entry = entry.ok_or_else(|| {
                error!("{path} has no entry for {host}")
                    .remedy(format!("add: machine {host} login USER password SECRET"))
            })?;
            user = user.or(Some(entry.login.as_deref().cloned().unwrap_or_default()));
            entry.password.as_deref().cloned().unwrap_or_default()
        }
        Secret::Variable(name) => {
            first_line(std::env::var_os(name).ok_or_else(|| error!("{from} is not set"))?.as_encoded_bytes())
        }
        Secret::File(path) => first_line(&file::read(path, MAX_BYTES).cannot(format_args!("read {path}"))?),
        Secret::Command(argv) => {
            let output = output_of(argv, commands, read).cannot(format_args!("run {from}"));
            first_line(&output.map_err(|why| match commands.lack() {
                Some(lack) => error!("{why}; {lack}"),
                None => why,
            })?)
        }
    };
    // In .netrc a token may stand as the login, with no password.
    let has_token = matches!(from, Secret::Netrc(_)) && user.as_ref().is_some_and(|user| !user.is_empty());
    if secret.is_empty() && !has_token {
        return Err(error!("{from} gives an empty secret"));
    }
    let (name, value) = match (&credential.header, user) {
        (Some(name), _) => {
            (name.parse().map_err(|_| error!("\"{}\" is not a header's name", show(name)))?, secret)
        }
        (None, Some(user)) => (
            AUTHORIZATION,
            format!("Basic {}", BASE64_STANDARD.encode([user, secret].join(&b':'))).into_bytes(),
        ),
        (None, None) => (AUTHORIZATION, [b"Bearer ", &secret[..]].concat()),
    };
    let mut value = HeaderValue::try_from(value)
        .map_err(|_| error!("{from} gives a secret with a control character in it"))?;
    value.set_sensitive(true);
    Ok((name, value))
}

fn first_line(text: &[u8]) -> Vec<u8> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    text.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default().to_vec()
}

/// At launch the command may ask for a passphrase at the terminal, so there is no timeout.
fn whole_output(child: &mut Child) -> io::Result<Vec<u8>> {
    file::read_from(child.stdout.take().expect("it is piped"), 0, MAX_BYTES)
}

fn output_of(
    argv: &[OsString],
    commands: &CredentialCommands,
    read: impl FnOnce(&mut Child) -> io::Result<Vec<u8>>,
) -> io::Result<Vec<u8>> {
    let mut command = Command::new(commands.program(&argv[0]).ok_or(io::ErrorKind::NotFound)?);
    for (name, rest) in &commands.cut_variables {
        match rest.is_empty() {
            true => command.env_remove(name),
            false => command.env(name, rest),
        };
    }
    let mut child = command
        .arg0(&argv[0])
        .args(&argv[1..])
        .env("PATH", commands.search_path())
        // The sandbox may have written anything into the working directory.
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let output = read(&mut child);
    match child.wait()? {
        status if status.success() || output.is_err() => output,
        status => Err(io::Error::other(format!("it ended with {status}"))),
    }
}
