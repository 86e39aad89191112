//! Remembering where runs could write, so that a link which one leaves there earns a later run no grant.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::OFlags;

use super::make_private;
use crate::error::reason;
use crate::policy::places::{Places, is_ours_to_make};
use crate::policy::{Access, Policy, Role};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A grant that is missing may only be on a disk that is not mounted now.
const KEPT_FOR: Duration = DAY.saturating_mul(30);
/// Among the notes. Its date is that of the last pruning.
const PRUNED: &str = "pruned";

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
            .and_then(|()| crate::file::open_private(&note, OFlags::empty()))
            .and_then(|mut file| file.write_all(path.as_os_str().as_bytes()));
        if let Err(cause) = noted {
            return tracing::warn!("cannot note for later runs that {path} is writable: {}", reason(cause));
        }
        prune(&places.write_notes());
    }
}

/// Removes the old notes of grants that are gone. Only a launch that adds a note calls it.
fn prune(notes: &Path) {
    let is_older = |path: &Path, age| {
        path.metadata()
            .and_then(|found| found.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|it| it > age))
    };
    let stamp = notes.join(PRUNED);
    let is_due = is_older(&stamp, DAY);
    if is_due || !stamp.exists() {
        let _ = crate::file::open_private(&stamp, OFlags::TRUNC);
    }
    let entries = is_due.then(|| std::fs::read_dir(notes).ok()).flatten().into_iter().flatten();
    for note in entries.flatten().map(|entry| entry.path()).filter(|note| is_older(note, KEPT_FOR)) {
        // An empty note does not say whose it is.
        let grant = PathBuf::from(OsString::from_vec(std::fs::read(&note).unwrap_or_default()));
        if grant.is_absolute() && grant.try_exists().is_ok_and(|exists| !exists) {
            let _ = std::fs::remove_file(note);
        }
    }
}
