//! Remembering that a run could write a directory of `PATH`, so that a link which it leaves there earns a
//! later run no grant.

use rustix::fs::OFlags;

use super::make_private;
use crate::error::reason;
use crate::paths::RealPath;
use crate::policy::places::{Places, is_ours_to_make};
use crate::policy::{Access, Policy, Verdict};

pub fn note_writable_programs(policy: &Policy, places: &Places) {
    let search_path = places.variable("PATH").unwrap_or_default();
    let entries = std::env::split_paths(&search_path).filter(|entry| entry.is_absolute());
    for place in entries.flat_map(|entry| places.tracer.trace(&RealPath::new("/"), entry).into_route()) {
        let Verdict::Granted(top, grant) = policy.verdict(&place) else { continue };
        // A checkout is known as a project without a note.
        let is_checkout = || *top != policy.authority.home && top.join(".git").exists();
        if grant.access != Access::Write || is_checkout() || places.write_note(top).exists() {
            continue;
        }
        if !is_ours_to_make(&places.write_notes()) {
            return;
        }
        let noted = make_private(&places.write_notes())
            .and_then(|()| crate::file::open_private(&places.write_note(top), OFlags::empty()));
        if let Err(cause) = noted {
            tracing::warn!("cannot note that {place}, which is on PATH, is writable: {}", reason(cause));
        }
    }
}
