//! Our configuration and cache directories, where a sandbox could otherwise make them.

use super::make_private;
use crate::error::{Cannot, Result};
use crate::paths::RealPath;
use crate::policy::places::Places;

/// Makes those of our configuration and cache directories that are missing and `exposed`. A mount needs a
/// target, and a command that could make one of them would choose the next run's policy.
pub fn claim_own_directories(places: &Places, exposed: impl Fn(&RealPath) -> bool) -> Result<()> {
    use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    for directory in [places.config_directories(), places.cache_directories()].concat() {
        let trace = places.tracer.trace(&RealPath::new("/"), directory);
        if trace.found.is_err() && exposed(&trace.real) {
            // Every user reads the one in /etc.
            let made = if trace.real.starts_with("/etc") {
                std::fs::create_dir_all(&trace.real)
            } else {
                make_private(&trace.real)
            };
            match made {
                // Then the command cannot make it either.
                Err(cause) if matches!(cause.kind(), PermissionDenied | ReadOnlyFilesystem) => {}
                other => other.cannot(format_args!("create {}", trace.real))?,
            }
        }
    }
    Ok(())
}
