//! The flags that make a policy.

use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;

use clap::ValueHint::{AnyPath, DirPath};

use crate::error::{Result, error};
use crate::policy::places::Places;
use crate::policy::profile::{Layer, Name, Origin, Profile, Text, Timeout};
use crate::policy::resolve::resolve;
use crate::policy::{Gap, Network, Policy};
use crate::text::show;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Policy", about = None, long_about = None)]
pub struct Options {
    /// A profile's name, or its file if this holds a `/`; repeatable [default: dev]
    #[arg(short, long, value_name = "NAME|FILE")]
    pub profile: Vec<OsString>,
    /// The working directory [default: the profile's, else this one]
    #[arg(long, value_name = "DIR", value_hint = DirPath)]
    pub cwd: Option<OsString>,
    /// Let the command read and write a host path
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    grant: Vec<OsString>,
    /// Let the command read a host path
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    grant_ro: Vec<OsString>,
    /// Let the command read a path relative to your home
    #[arg(long, value_name = "PATH")]
    home_ro: Vec<OsString>,
    /// Let the command read and write a path relative to your home
    #[arg(long, value_name = "PATH")]
    home_rw: Vec<OsString>,
    /// Make a path or glob unreadable, even inside a grant
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    hide: Vec<OsString>,
    /// Lift `hide` at and below a path
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    unhide: Vec<OsString>,
    /// Make a path or glob read-only, even inside a writable grant
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    protect: Vec<OsString>,
    /// Lift `protect` at and below a path
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    unprotect: Vec<OsString>,
    /// Pass variables on, or set one
    #[arg(short, long, value_name = "NAME|GLOB|NAME=VALUE")]
    env: Vec<OsString>,
    /// The network
    #[arg(
        long,
        value_name = "MODE",
        hide_possible_values = true,
        help = "The network: host, or none but a private loopback"
    )]
    net: Option<Network>,
    /// End the whole tree after this long, as in 90s or 10m
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| Timeout::try_from(text.to_owned()))]
    timeout: Option<Timeout>,
    /// Run although this cannot be enforced; `doctor` names the gaps
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    accept_gap: Vec<Gap>,
    /// Pass a descriptor besides 0, 1 and 2
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(0..))]
    pub keep_fd: Vec<RawFd>,
}

impl Options {
    pub fn policy(mut self, places: &Places) -> Result<Policy> {
        let mut names = std::mem::take(&mut self.profile);
        if names.is_empty() {
            names.push("dev".into());
        }
        let mut layers = places.catalog().layers(&names)?;
        layers.push(Layer { profile: self.into_profile()?, origin: Origin::Flags });
        resolve(names.iter().map(|name| show(name).to_string()).collect(), layers, places)
    }

    fn into_profile(self) -> Result<Profile> {
        let texts = |list: Vec<OsString>| list.into_iter().map(Text).collect();
        let mut profile =
            Profile { working_dir: self.cwd.map(Text), accept_gaps: self.accept_gap, ..Profile::default() };
        profile.paths.write = texts(self.grant);
        profile.paths.read = texts(self.grant_ro);
        profile.paths.hide = texts(self.hide);
        profile.paths.unhide = texts(self.unhide);
        profile.paths.protect = texts(self.protect);
        profile.paths.unprotect = texts(self.unprotect);
        profile.home.read = texts(self.home_ro);
        profile.home.write = texts(self.home_rw);
        profile.network.mode = self.net;
        profile.limits.timeout = self.timeout;
        for entry in &self.env {
            let mut parts = entry.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts
                .next()
                .and_then(OsStr::to_str)
                .ok_or_else(|| error!("--env: a variable's name must be UTF-8"))?;
            let name = Name::try_from(name.to_owned()).map_err(|why| error!("--env: {why}"))?;
            match parts.next() {
                Some(value) => drop(profile.env.set.insert(name, Text(value.to_owned()))),
                None => profile.env.inherit.push(name),
            }
        }
        Ok(profile)
    }
}
