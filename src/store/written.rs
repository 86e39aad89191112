//! Remembering where runs could write, so that a link which one leaves there earns a later run no grant.

use rustix::fs::OFlags;

use super::make_private;
use crate::error::reason;
use crate::policy::places::{Places, is_ours_to_make};
use crate::policy::{Access, Policy, Role};

/// Checkouts are noted too: a run can change what makes one look like a project.
pub fn note_writable_grants(policy: &Policy, places: &Places) {
    for (path, grant) in &policy.authority.grants {
        if grant.access != Access::Write || !matches!(grant.role, Role::Work | Role::Home) {
            continue;
        }
        let note = places.write_note(path);
        if note.exists() || !is_ours_to_make(&note) {
            continue;
        }
        let noted = make_private(&places.write_notes())
            .and_then(|()| crate::file::open_private(&note, OFlags::empty()));
        if let Err(cause) = noted {
            return tracing::warn!("cannot note for later runs that {path} is writable: {}", reason(cause));
        }
    }
}
