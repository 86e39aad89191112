//! Credentials, keeping their sources out of view, and the `.netrc` that is shown in place of the host's.

use zeroize::Zeroizing;

use super::Resolver;
use crate::error::{Result, error};
use crate::paths::RealPath;
use crate::policy::credential_commands::{is_writable, named_files, program, route};
use crate::policy::egress::{Credential, CredentialTable, PLACEHOLDER, Secret};
use crate::policy::netrc::{Entry, Netrc};
use crate::policy::relayed::WHY_CUT;
use crate::policy::{Source, Sourced, Verdict};
use crate::text::show;

impl Resolver<'_> {
    pub(super) fn add_credential(&mut self, table: &CredentialTable, source: Source) -> Result<()> {
        let target = table.host.clone();
        let complain = |why: &str| error!("the credential for {target} ({source}): {why}");
        let mut expand = |text| self.expand_required(text, &source);
        let secret = match (table.netrc, &table.env, &table.file, &table.command) {
            (None | Some(true), None, None, None) => Secret::Netrc(self.policy.authority.home.join(".netrc")),
            (None | Some(false), Some(name), None, None) => Secret::Variable(name.0.clone()),
            (None | Some(false), None, Some(file), None) => {
                let file = expand(file)?;
                Secret::File(self.policy.follow_trusted_links(
                    &self.places.tracer,
                    &self.policy.authority.working_dir.value.join_or_replace(file),
                )?)
            }
            (None | Some(false), None, None, Some(argv)) if !argv.is_empty() => {
                Secret::Command(argv.iter().map(expand).collect::<Result<_>>()?)
            }
            _ => return Err(complain("it needs exactly one of netrc, env, file and command")),
        };
        if table.username.is_some() && table.header.is_some() {
            return Err(complain("it can have a username or a header, not both"));
        }
        if table.lifetime.is_some() && table.command.is_none() {
            return Err(complain("a lifetime needs a command, which is run again"));
        }
        let placeholders = table.env.iter().chain(&table.placeholder).map(|name| name.0.clone()).collect();
        let (username, header, plain_http) = (table.username.clone(), table.header.clone(), table.plain_http);
        let mut value = Credential {
            target: target.clone(),
            secret,
            username,
            header,
            placeholders,
            plain_http,
            lifetime: table.lifetime,
            is_parents: false,
        };
        match self.parent.map(|parent| parent.authority.egress.credential(&target)) {
            Some(None) if !is_secret_readable(&value) => {
                return self.policy.cut(
                    format_args!("the credential for {target}"),
                    "the parent does not hold it",
                    &source,
                );
            }
            // Naming the host alone asks for the parent's. Another secret may be a weaker one, on purpose.
            Some(Some(held)) if held.secret == value.secret || matches!(value.secret, Secret::Netrc(_)) => {
                value.is_parents = true
            }
            Some(Some(_)) if !is_secret_readable(&value) => {
                let why = format!("the parent's is not from {}, and it cannot read that", value.secret);
                return self.policy.cut(format_args!("the credential for {target}"), &why, &source);
            }
            _ => {}
        }
        // Narrowing sees only the name, and the proxy would follow a link there.
        if let Secret::Netrc(path) = &value.secret
            && self.parent.is_some()
            && !value.is_parents
            && !source.is_flag()
            && self
                .before_approval(&self.places.tracer.trace(&self.policy.authority.home, path).real)
                .is_some()
        {
            return self.policy.cut(format_args!("the credential for {target}"), WHY_CUT, &source);
        }
        let egress = &mut self.policy.authority.egress;
        egress.credentials.retain(|earlier| earlier.value.target != target);
        egress.credentials.push(Sourced { value, source: source.clone() });
        egress.allow.push(Sourced { value: (&target).into(), source });
        Ok(())
    }

    /// Takes each secret's source out of the sandbox, whatever grants it.
    pub(super) fn withhold_secrets(&mut self) -> Result<()> {
        let is_from_netrc = |credential: &Credential| matches!(credential.secret, Secret::Netrc(_));
        let mut credentials = self.policy.authority.egress.credentials.clone();
        // The sources of the parent's credentials are already hidden in the parent's view.
        credentials.retain(|credential| credential.source != Source::parent());
        for Sourced { value: credential, source } in &credentials {
            let placeholder = Sourced { value: PLACEHOLDER.into(), source: source.clone() };
            self.policy
                .authority
                .variables
                .set
                .extend(credential.placeholders.iter().map(|name| (name.clone(), placeholder.clone())));
            match &credential.secret {
                Secret::File(path) => drop(self.withhold(path, "it holds a credential")?),
                // It runs outside the sandbox, so the command must not change it.
                Secret::Command(argv) => {
                    let route = |file: &std::path::Path| route(&self.places.tracer, file);
                    let mut paths =
                        program(&self.policy, &argv[0]).map_or_else(Vec::new, |file| route(&file));
                    paths.retain(|path| is_writable(&self.policy, path));
                    for path in paths.into_iter().chain(named_files(argv).flat_map(route)) {
                        self.policy.authority.protected.set(
                            path,
                            true,
                            Source::rule("a credential's command"),
                        );
                    }
                }
                _ => {}
            }
        }
        let withheld: Vec<_> = credentials
            .iter()
            .map(|credential| &credential.value)
            .filter(|held| is_from_netrc(held))
            .collect();
        if withheld.is_empty() && self.policy.authority.egress.netrc_hosts.is_empty() {
            Ok(())
        } else {
            self.substitute_netrc(&withheld)
        }
    }

    fn substitute_netrc(&mut self, withheld: &[&Credential]) -> Result<()> {
        let place = self.policy.authority.home.join(".netrc");
        let trace = self.places.tracer.trace(&self.policy.authority.home, ".netrc");
        let listed = std::mem::take(&mut self.policy.authority.egress.netrc_hosts);
        let whole = match self.policy.verdict(&trace.real) {
            Verdict::Granted(_, grant) if listed.is_empty() => Some(grant.source.clone()),
            _ => None,
        };
        let before_approval = self.before_approval(&trace.real);
        self.withhold(&place, "a stand-in takes its place")?;
        self.policy.authority.links.remove(&place);
        let is_inherited =
            self.parent.is_some_and(|parent| parent.verdict(&parent.authority.home).access().is_some());
        if !self.policy.authority.is_in_private_home(&place) || is_inherited {
            let Some(first) = listed.first() else { return Ok(()) };
            return Err(error!(
                "home.netrc_hosts ({}) needs the private home, and the host's is granted",
                first.source
            ));
        }
        let is_needed = trace.found.is_ok() && (whole.is_some() || !listed.is_empty());
        let netrc = match before_approval {
            _ if !is_needed => Netrc(Vec::new()),
            Some(text) => Netrc::from_text(&text, &place)?,
            None => Netrc::read(&trace.real)?,
        };
        let mut text = Vec::new();
        let mut secrets = Vec::new();
        for credential in withheld {
            let host = credential.target.host.bare();
            secrets.extend(netrc.find(&host, credential.username.as_deref()).and_then(Entry::secret));
            // The login is replaced as well, because some services put the token there.
            let word = || Some(Zeroizing::new(PLACEHOLDER.into()));
            text.extend(Entry { machine: Some(host), login: word(), password: word() }.line());
        }
        for entry in &netrc.0 {
            let machine = entry.machine.as_deref().unwrap_or("*");
            let is_withheld = withheld.iter().any(|credential| credential.target.host.bare() == machine)
                || entry.login.iter().chain(&entry.password).any(|word| secrets.contains(&word));
            let asker = listed.iter().find(|listed| listed.value == machine).map(|listed| &listed.source);
            if let Some(source) = asker.or(whole.as_ref()).filter(|_| !is_withheld) {
                text.extend(entry.line());
                self.policy
                    .authority
                    .egress
                    .netrc_hosts
                    .push(Sourced { value: machine.to_owned(), source: source.clone() });
            }
        }
        for Sourced { value, source } in listed
            .iter()
            .filter(|listed| netrc.0.iter().all(|entry| entry.machine.as_ref() != Some(&listed.value)))
        {
            let (machine, reason) =
                (format!("the machine {}", show(value)), format!("{place} has no entry for it"));
            tracing::info!("{machine} is left out ({source}): {reason}");
            self.policy.skip(machine, reason, source);
            self.policy
                .options
                .unmet
                .netrc_hosts
                .push(Sourced { value: value.clone(), source: source.clone() });
        }
        let source = Source::rule("the host's .netrc, cut down");
        // Unhidden again, or the substitute could not be granted to a sub-agent.
        self.policy.authority.hidden.set(place.clone(), false, source.clone());
        self.policy.authority.substitutes.insert(place, (text, source));
        Ok(())
    }

    /// If the parent holds `file` only for another sub-agent, the text of the substitute that it had there, if any.
    fn before_approval(&self, file: &RealPath) -> Option<Zeroizing<Vec<u8>>> {
        let parent = self.parent.filter(|parent| parent.verdict(file).access().is_some())?;
        let bound = parent.bound_for(&self.policy.authority);
        let text = || bound.authority.substitutes.get(file).map(|(text, _)| text.clone()).unwrap_or_default();
        bound.verdict(file).access().is_none().then(|| Zeroizing::new(text()))
    }

    /// Keeps a file of the host's from the command. No layer can lift that.
    /// Returns where it really is.
    pub(super) fn withhold(&mut self, path: &RealPath, reason: &'static str) -> Result<RealPath> {
        let policy = &mut self.policy;
        let real = policy.follow_trusted_links(&self.places.tracer, path)?;
        policy.authority.grants.remove(&real);
        policy.authority.home_copies.retain(|_, copy| copy.seed != real);
        policy.authority.hidden.set(real.clone(), true, Source::rule(reason));
        Ok(real)
    }
}

/// Whether a parent has the secret itself, and so may lend the use of it.
fn is_secret_readable(credential: &Credential) -> bool {
    match &credential.secret {
        Secret::Netrc(path) => Netrc::read(path).is_ok_and(|netrc| {
            let entry = netrc.find(&credential.target.host.bare(), credential.username.as_deref());
            entry.and_then(Entry::secret).is_some_and(|password| **password != PLACEHOLDER.as_bytes())
        }),
        Secret::Variable(name) => std::env::var_os(name).is_some_and(|value| value != PLACEHOLDER),
        Secret::File(path) => std::fs::File::open(path).is_ok(),
        Secret::Command(_) => true,
    }
}
