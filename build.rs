//! Turns the built-in profiles from TOML into JSON, which a launch reads faster.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=profiles");
    let mut paths = fs::read_dir("profiles")?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>, std::io::Error>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    paths.sort();
    let mut table = String::new();
    for path in paths {
        let (name, toml) = (path.file_stem().unwrap_or_default(), fs::read_to_string(&path)?);
        let value: serde_json::Value =
            toml::from_str(&toml).map_err(|cause| format!("{}: {cause}", path.display()))?;
        writeln!(table, "BuiltIn {{ name: {name:?}, toml: {toml:?}, json: {:?} }},", value.to_string())?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("profiles.rs"), format!("&[{table}]"))?)
}
