//! Claude Code's settings.

mod files;
mod own_files;
pub(super) mod own_sandbox;
mod path_rule;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub use self::files::user_directory;
use self::files::{Settings, read};
use self::path_rule::Anchors;
use super::Layers;
use super::document::Key;
use crate::error::Result;
use crate::paths::RealPath;
use crate::policy::host::Rule;
use crate::policy::places::Places;
use crate::policy::profile::{Layer, Profile, Text};
use crate::text::show;

/// What `explain` names as the source of [`Launch::added`].
const ADDED: &str = "Claude Code's added directories";

/// The keys of the `sandbox` block that restrict, besides those that we translate.
const RESTRICTIONS: [&str; 9] = [
    "ask",
    "allowManagedDomainsOnly",
    "allowManagedReadPathsOnly",
    "httpProxyPort",
    "socksProxyPort",
    "limits",
    "seccomp",
    "preset",
    "awsPairs",
];

/// The run that the settings are read for.
pub struct Launch<'a> {
    pub project: &'a RealPath,
    /// The directories that a running Claude Code has been given.
    pub added: &'a [PathBuf],
    /// The layers of its profiles.
    pub profiles: &'a [Layer],
    pub program: Option<&'a OsStr>,
}

pub fn layers(named: &[PathBuf], places: &Places, launch: &Launch<'_>) -> Result<Vec<Layer>> {
    let mut layers = Layers::default();
    let added = launch.added.iter().map(|directory| Text(directory.into()));
    layers.push(ADDED.as_ref(), false).paths.write.extend(added);
    let all = if named.is_empty() { Vec::new() } else { read(named, places, launch.project)? };
    let reader = |settings| Reader::new(settings, places, launch);
    let mut working = [&[launch.project.to_path_buf()], launch.added].concat();
    for settings in all.iter().filter(|settings| settings.is_trusted) {
        for Text(directory) in reader(settings).additional_directories()? {
            working.extend((!working.iter().any(|known| *known == directory)).then(|| directory.into()));
        }
    }
    for settings in &all {
        let reader = reader(settings);
        let file = reader.top.file();
        let mut grants = Profile::default();
        let names = reader.grants(&mut grants)?;
        let mut in_use = grants.paths.write.clone();
        in_use.extend(working.iter().map(|directory| Text(directory.into())));
        if settings.is_trusted {
            *layers.push(file, true) = grants;
        } else if grants.extra.prefers_proxy {
            layers.push(file, false).extra.hosts_if_open = Some(grants.network.allow);
        }
        if !settings.is_trusted && !names.is_empty() {
            let reason = format!(
                "an agent can write this file; trust it with --claude-settings={}",
                crate::text::quote(file)
            );
            tracing::info!(
                "only the restrictions in {} are taken, not {}: {reason}",
                show(file),
                names.join(", ")
            );
            let profile = layers.push(file, false);
            names.iter().for_each(|name| profile.leave_out(name, &reason));
        }
        // In separate layers, so that `allowRead` is an exception to `denyRead` and to nothing else.
        reader.sandbox_block(layers.push(file, false), in_use)?;
        reader.deny_rules(layers.push(file, false), &working)?;
    }
    Ok(layers.0)
}

/// The patterns of the `Bash(...)` rules in the usual files' `permissions.deny` or `permissions.ask`.
pub fn bash_rules(list: &str, places: &Places, project: &RealPath) -> Result<Vec<String>> {
    let mut patterns = Vec::new();
    for settings in read(&[PathBuf::new()], places, project)? {
        for rule in settings.document.top().items(&format!("permissions.{list}"))? {
            if let ("Bash", Some(pattern)) = split_rule(rule.text()?) {
                patterns.push(pattern.to_owned());
            }
        }
    }
    Ok(patterns)
}

/// Whether the usual files have a hook for `event` that names this program.
pub fn has_our_hook(event: &str, places: &Places, project: &RealPath) -> Result<bool> {
    for settings in read(&[PathBuf::new()], places, project)? {
        for group in settings.document.top().items(&format!("hooks.{event}"))? {
            for hook in group.items("hooks")? {
                let command = hook.get("command")?.map(|command| command.text()).transpose()?;
                if group.get("matcher")?.is_none() && command.is_some_and(runs_our_hook) {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}

/// Whether a hook's command is `hook claude`, or one of the scripts around it that `setup` and the manual
/// name.
pub fn runs_our_hook(command: &str) -> bool {
    let is_script =
        |word: &str| ["/hooks/sandbox", "/hooks/sandbox-run-hook"].iter().any(|end| word.ends_with(end));
    command.contains("sandbox-run hook claude") || command.split([' ', '"', '\'']).any(is_script)
}

/// `Tool` or `Tool(argument)`.
fn split_rule(rule: &str) -> (&str, Option<&str>) {
    match rule.trim().strip_suffix(')').and_then(|rest| rest.split_once('(')) {
        Some((tool, argument)) => (tool, Some(argument.trim())),
        None => (rule.trim(), None),
    }
}

struct Reader<'a> {
    top: Key<'a>,
    settings: &'a Settings,
    places: &'a Places,
    launch: &'a Launch<'a>,
}

impl<'a> Reader<'a> {
    fn new(settings: &'a Settings, places: &'a Places, launch: &'a Launch<'a>) -> Self {
        Self { top: settings.document.top(), settings, places, launch }
    }

    /// Outside a rule, `/x` and `//x` are absolute, `~/x` is in the home, and `x` starts at `relative`.
    fn locate(&self, text: &str, relative: &Path) -> Text {
        let (start, rest) = match text {
            _ if text.starts_with('/') => (Path::new("/"), text),
            _ if text == "~" || text.starts_with("~/") => (&*self.places.home.real, &text[1..]),
            _ => (relative, text),
        };
        Text(start.join(rest.trim_start_matches('/')).components().collect::<PathBuf>().into())
    }

    fn paths(&self, key: &str, relative: &Path) -> Result<Vec<Text>> {
        let texts: Vec<_> = self.top.items(key)?.iter().map(Key::text).collect::<Result<_>>()?;
        Ok(texts
            .into_iter()
            .filter(|text| !text.is_empty())
            .map(|text| self.locate(text, relative))
            .collect())
    }

    fn block_paths(&self, key: &str) -> Result<Vec<Text>> {
        self.paths(&format!("sandbox.filesystem.{key}"), &self.settings.root)
    }

    fn additional_directories(&self) -> Result<Vec<Text>> {
        self.paths("permissions.additionalDirectories", self.launch.project)
    }

    /// If `profile` hides the whole home, makes exceptions for `in_use` and for the agent's own files.
    fn spare_the_agent(&self, profile: &mut Profile, in_use: Vec<Text>) {
        let home = &self.places.home.real;
        let covers_home = |Text(glob): &Text| {
            home.starts_with(glob.to_string_lossy().trim_end_matches("/**").trim_end_matches("/*"))
        };
        if profile.paths.hide.iter().any(covers_home) {
            profile.paths.unhide.extend(in_use.into_iter().filter(|path| !covers_home(path)));
            profile.paths.unhide.extend(own_files::of(
                self.launch.profiles,
                self.launch.program,
                self.places,
            ));
        }
    }

    /// Adds the settings that give access. Returns the keys that had any.
    fn grants(&self, profile: &mut Profile) -> Result<Vec<&'static str>> {
        // A grant takes no glob, and that of `dir` covers `dir/**`.
        let directories = |paths: Vec<Text>| {
            paths.into_iter().map(|path| {
                Text(path.0.to_string_lossy().trim_end_matches("/**").trim_end_matches("/*").into())
            })
        };
        profile.paths.write = self.additional_directories()?;
        for path in directories(self.block_paths("allowWrite")?) {
            match path.0.to_str() {
                Some(own @ ("/tmp" | "/var/tmp")) => {
                    profile.leave_out(format_args!("allowWrite {own}"), "the sandbox has its own")
                }
                _ => profile.paths.write.push(path),
            }
        }
        profile.extra.at_least_read.extend(directories(self.block_paths("allowRead")?));
        profile.extra.prefers_proxy = self.top.get("sandbox.network.allowedDomains")?.is_some();
        let mut domains: Vec<_> =
            self.top.items("sandbox.network.allowedDomains")?.iter().map(Key::text).collect::<Result<_>>()?;
        for rule in self.top.items("permissions.allow")? {
            domains.extend(rule.text().ok().and_then(web_domain));
        }
        let has_hosts = !domains.is_empty();
        for domain in domains {
            match domain.parse::<Rule>() {
                Ok(rule) => profile.network.allow.push(rule),
                Err(why) => profile.leave_out(format_args!("the allowed domain {domain}"), why),
            }
        }
        for (name, value) in self.top.entries("env")? {
            profile.env.set.insert(value.variable(name)?, Text(value.scalar()?.into()));
        }
        let mut names = Vec::new();
        for name in [
            "permissions.additionalDirectories",
            "sandbox.filesystem.allowWrite",
            "sandbox.filesystem.allowRead",
            "env",
        ] {
            names.extend(self.top.get(name)?.is_some_and(|key| key.is_on()).then_some(name));
        }
        names.extend((has_hosts && !profile.extra.prefers_proxy).then_some("the allowed domains"));
        Ok(names)
    }

    fn sandbox_block(&self, profile: &mut Profile, in_use: Vec<Text>) -> Result<()> {
        profile.paths.hide = self.block_paths("denyRead")?;
        profile.paths.unhide = self.block_paths("allowRead")?;
        self.spare_the_agent(profile, in_use);
        profile.paths.protect = self.block_paths("denyWrite")?;
        for domain in self.top.items("sandbox.network.deniedDomains")? {
            deny_domain(profile, domain.text()?);
        }
        for variable in self.top.items("sandbox.credentials.envVars")? {
            let name = variable.get("name")?.ok_or_else(|| variable.complain("it has no name"))?;
            profile.extra.withheld_variables.push(name.text()?.to_owned());
        }
        let carried = [
            "allowWrite",
            "allowRead",
            "denyWrite",
            "denyRead",
            "allowedDomains",
            "deniedDomains",
            "files",
            "envVars",
        ];
        for group in ["sandbox", "sandbox.filesystem", "sandbox.network", "sandbox.credentials"] {
            for (name, key) in self.top.entries(group)? {
                match name {
                    "filesystem" | "network" | "credentials" => {}
                    _ if carried.contains(&name) || name.starts_with('_') => {}
                    "enabled" if key.is_on() => profile.leave_out(
                        &key.name,
                        "it turns on Claude Code's own sandbox, and limits nothing itself",
                    ),
                    _ if RESTRICTIONS.contains(&name) && key.is_on() => {
                        profile.cannot_enforce(&key.name, "it has no counterpart here")
                    }
                    _ => profile.leave_out(&key.name, "it has no counterpart here"),
                }
            }
        }
        Ok(())
    }

    fn deny_rules(&self, profile: &mut Profile, working: &[PathBuf]) -> Result<()> {
        let anchors = Anchors { home: &self.places.home.real, root: &self.settings.root, working };
        let globs = |pattern| path_rule::globs(pattern, &anchors).into_iter().map(|glob| Text(glob.into()));
        for file in self.top.items("sandbox.credentials.files")? {
            let path = file.get("path")?.ok_or_else(|| file.complain("it has no path"))?;
            profile.paths.hide.push(self.locate(path.text()?, &self.settings.root));
        }
        let mut others = Vec::new();
        for rule in self.top.items("permissions.deny")? {
            let rule = rule.text()?;
            match split_rule(rule) {
                ("Read" | "Edit" | "Write", Some(pattern)) if pattern.starts_with('!') => {
                    profile.leave_out(rule, "an exception to a deny rule is not made")
                }
                ("Read", Some(pattern)) if !pattern.is_empty() => profile.paths.hide.extend(globs(pattern)),
                ("Edit" | "Write", Some(pattern)) if !pattern.is_empty() => {
                    profile.paths.protect.extend(globs(pattern))
                }
                _ if let Some(domain) = web_domain(rule) => deny_domain(profile, domain),
                _ => others.push(rule),
            }
        }
        self.spare_the_agent(profile, Vec::new());
        if !others.is_empty() {
            profile.cannot_enforce(
                format_args!("permissions.deny {}", others.join(", ")),
                "only Claude Code itself keeps to it",
            );
        }
        if let Some(key) = self.top.get("permissions.blockReadsOutsideWorkingDirectories")?.filter(Key::is_on)
        {
            profile.cannot_enforce(key.name, "system directories and the profile's grants stay readable");
        }
        Ok(())
    }
}

fn web_domain(rule: &str) -> Option<&str> {
    if let ("WebFetch", Some(argument)) = split_rule(rule) {
        argument.strip_prefix("domain:").map(str::trim)
    } else {
        None
    }
}

fn deny_domain(profile: &mut Profile, domain: &str) {
    match domain.parse() {
        Ok(rule) => profile.network.deny.push(rule),
        Err(why) => profile.cannot_enforce(format_args!("the denied domain {domain}"), why),
    }
}
