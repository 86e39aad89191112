//! The flags that grant paths, in the order in which they were given: at one path the later wins.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint};

use super::options::FILES;
use crate::policy::profile::{Layer, Origin, Profile, Text};

type List = fn(&mut Profile) -> &mut Vec<Text>;

const FLAGS: [(&str, &str, List); 4] = [
    ("grant", "Let the command read and write this path", |profile| &mut profile.paths.write),
    ("grant-ro", "Let the command read this path", |profile| &mut profile.paths.read),
    ("home-rw", "Like --grant, for a path relative to your home", |profile| &mut profile.home.write),
    ("home-ro", "Like --grant-ro, for a path relative to your home", |profile| &mut profile.home.read),
];

/// Each path, with its flag's place in [`FLAGS`].
#[derive(Default, PartialEq)]
pub struct Grants(Vec<(usize, OsString)>);

impl Grants {
    /// A layer for each run of one flag.
    pub fn layers(&self) -> impl Iterator<Item = Layer> {
        self.0.chunk_by(|a, b| a.0 == b.0).map(|run| {
            let mut profile = Profile::default();
            *FLAGS[run[0].0].2(&mut profile) = run.iter().map(|(_, path)| Text(path.clone())).collect();
            Layer { profile, origin: Origin::Flags }
        })
    }
}

impl clap::Args for Grants {
    fn augment_args(command: Command) -> Command {
        let arg = |(name, help, _): (&'static str, &'static str, List)| {
            let arg = Arg::new(name).long(name).help(help).value_name("PATH").value_hint(ValueHint::AnyPath);
            arg.help_heading(FILES).action(ArgAction::Append).value_parser(clap::value_parser!(OsString))
        };
        command.args(FLAGS.map(arg))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Grants {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for (flag, (name, ..)) in FLAGS.iter().enumerate() {
            let paths =
                matches.get_many::<OsString>(name).into_iter().flatten().map(|path| (flag, path.clone()));
            given.extend(matches.indices_of(name).into_iter().flatten().zip(paths));
        }
        given.sort();
        Ok(Self(given.into_iter().map(|(_, grant)| grant).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|grants| *self = grants)
    }
}
