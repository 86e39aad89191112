//! `sandbox-run profile`.

use std::ffi::OsString;

use super::{print, print_json, table};
use crate::error::Result;
use crate::policy::catalog;
use crate::policy::places::Places;
use crate::policy::profile::{Origin, Profile};
use crate::text::show;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the profiles that you can give to -p
    List,
    /// Print a profile's TOML
    Show {
        /// The profile's name, or its file
        #[arg(value_name = "NAME|FILE")]
        name: OsString,
    },
    /// Print a JSON Schema of the profile format, for editors
    Schema,
}

pub fn run(command: Command) -> Result<u8> {
    let catalog = Places::find().catalog();
    match command {
        Command::List => {
            let row = |name: String| {
                let origin = catalog.find(name.as_ref(), None)?;
                let description = match catalog::load(&origin) {
                    Ok(profile) => profile.description.unwrap_or_default(),
                    Err(error) => format!("broken: {}", error.to_string().lines().next().unwrap_or_default()),
                };
                let place = if let Origin::File(path) = &origin {
                    show(path).to_string()
                } else {
                    "built in".to_owned()
                };
                Ok([show(&name).to_string(), place, show(&description).to_string()])
            };
            print(table("", &catalog.names().into_iter().map(row).collect::<Result<Vec<_>>>()?))
        }
        Command::Show { name } => {
            let origin = catalog.find(&name, None)?;
            let text = catalog::text(&origin)?;
            // TOML allows no control characters, so what parses is safe to print.
            crate::policy::profile::parse::<Profile>(&text, &catalog::describe(&origin))?;
            print(text)
        }
        Command::Schema => print_json(&schemars::schema_for!(Profile)),
    }
}
