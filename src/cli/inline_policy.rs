//! `--policy`: a profile's keys as JSON, for programs that start sandboxes.

use std::io::Read;

use crate::error::{Result, error};
use crate::policy::profile::{Layer, Origin, Profile};
use crate::supervisor::descriptors;
use crate::text::show;

const MAX_BYTES: usize = 1 << 20;

/// A descriptor is read with the arguments, because the runner that `start` forks does not keep it.
pub fn text(argument: &str) -> Result<String, String> {
    let stream = if argument == "-" { "/dev/fd/0" } else { argument };
    if !stream.starts_with("/dev/fd/") {
        return Ok(argument.to_owned());
    }
    String::from_utf8(read_descriptor(stream)?).map_err(|_| "it is not UTF-8".into())
}

/// All that `/dev/fd/N` has.
pub fn read_descriptor(name: &str) -> Result<Vec<u8>, String> {
    let stream = descriptors::named(name.as_ref()).ok_or("it must be /dev/fd/N, for an open descriptor")?;
    let mut bytes = Vec::new();
    match stream.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes) {
        Ok(..=MAX_BYTES) => Ok(bytes),
        Ok(_) => Err("it is larger than 1 MiB".into()),
        Err(cause) => Err(crate::error::reason(cause)),
    }
}

pub fn layer(text: &str) -> Result<Layer> {
    let text = text.trim_start_matches('\u{feff}').trim_start();
    // serde would also take a list, as the values of the keys in their order.
    if !text.starts_with('{') {
        return Err(error!("--policy: it must be a JSON object").remedy("a profile's file goes with -p"));
    }
    let profile: Profile = serde_json::from_str(text).map_err(|cause| {
        error!("--policy: {}", show(&cause.to_string().replacen("unknown field", "unknown key", 1)))
    })?;
    if !profile.extends.is_empty() || !profile.commands.is_empty() {
        return Err(error!("--policy: `extends` and `commands` are for a profile's file")
            .remedy("name profiles with -p"));
    }
    Ok(Layer { profile, origin: Origin::Flags })
}
