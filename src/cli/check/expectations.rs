//! What `check` is asked to expect, in flags and in files.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Cannot, Result, error};
use crate::policy::places::Places;
use crate::policy::profile::{self, Text};
use crate::text::show;

pub struct Expectation {
    pub kind: Kind,
    pub subject: OsString,
}

macro_rules! kinds {
    ($($kind:ident $field:ident $flag:literal $value:literal $help:literal;)*) => {
        #[derive(Clone, Copy, PartialEq)]
        pub enum Kind {
            $($kind,)*
        }

        impl Kind {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $flag,)*
                }
            }
        }

        #[derive(clap::Args)]
        #[command(next_help_heading = "Say what you expect (without any of these, a built-in set is tested)")]
        pub struct Expectations {
            $(
                #[arg(long = $flag, value_name = $value, help = $help)]
                $field: Vec<OsString>,
            )*
            /// Read expectations from a TOML file, with lines like cannot_read = ["~/.ssh"]
            #[arg(long, value_name = "FILE")]
            expect: Vec<PathBuf>,
        }

        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct File {
            $($field: Vec<Text>,)*
        }

        impl Expectations {
            fn of_flags(&self) -> impl Iterator<Item = (Kind, &OsString)> {
                [$((Kind::$kind, &self.$field)),*].into_iter().flat_map(|(kind, list)| list.iter().map(move |subject| (kind, subject)))
            }
        }

        impl File {
            fn entries(&self) -> impl Iterator<Item = (Kind, &OsString)> {
                [$((Kind::$kind, &self.$field)),*].into_iter().flat_map(|(kind, list)| list.iter().map(move |subject| (kind, &subject.0)))
            }
        }
    };
}

kinds! {
    CanRead can_read "can-read" "PATH" "The command can read this file or directory";
    CannotRead cannot_read "cannot-read" "PATH" "It cannot read this path or anything below it";
    CanWrite can_write "can-write" "PATH" "It can write or create this path";
    CannotWrite cannot_write "cannot-write" "PATH" "It cannot write this path or anything below it";
    HasEnv has_env "has-env" "NAME" "It has this environment variable";
    LacksEnv lacks_env "lacks-env" "NAME" "It lacks this variable, although you have it";
    CanConnect can_connect "can-connect" "HOST:PORT|SOCKET" "It can connect to this, directly or through the proxy";
    CannotConnect cannot_connect "cannot-connect" "HOST:PORT|SOCKET" "It cannot connect to this, although you can";
}

impl Kind {
    pub fn is_denial(self) -> bool {
        matches!(self, Self::CannotRead | Self::CannotWrite | Self::LacksEnv | Self::CannotConnect)
    }
}

impl Expectations {
    pub fn read(&self, places: &Places) -> Result<Vec<Expectation>> {
        let mut all = Vec::new();
        for path in &self.expect {
            all.extend(of_file(path, places)?);
        }
        let expand = |subject: &OsString| places.argument(subject.as_ref()).into();
        all.extend(self.of_flags().map(|(kind, subject)| Expectation { kind, subject: expand(subject) }));
        Ok(all)
    }
}

fn of_file(path: &Path, places: &Places) -> Result<Vec<Expectation>> {
    let text = crate::file::read_text(path, 1 << 20).cannot(format_args!("read {}", show(path)))?;
    let file: File = profile::parse(&text, &show(path).to_string())?;
    let expand = |(kind, subject): (Kind, &OsString)| {
        let expanded =
            crate::policy::expand::expand(subject, &places.home.real, &|name| places.variable(name));
        Ok(Expectation {
            kind,
            subject: expanded
                .map_err(|why| error!("{}: cannot expand \"{}\": {why}", show(path), show(subject)))?
                .text,
        })
    };
    let all: Vec<_> = file.entries().map(expand).collect::<Result<_>>()?;
    if all.is_empty() { Err(error!("{} holds no expectation", show(path))) } else { Ok(all) }
}
