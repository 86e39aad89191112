//! Telling the user about files that make the host run code, where no mount could guard them.

use crate::error::{Cannot, Result, reason};
use crate::paths::{PathMap, RealPath};
use crate::policy::{Access, Policy, Verdict};
use crate::store::checked_logins::CheckedLogins;
use crate::store::watched::{self, Watched};
use crate::store::{Locations, Run, is_placeholder};

#[derive(Default)]
pub struct Alerts {
    watched: Watched,
    run_dir: Option<RealPath>,
    login_directories: Locations,
}

impl Alerts {
    /// `absent`: the guarded paths that have nothing to cover.
    pub fn new(policy: &Policy, absent: impl Iterator<Item = RealPath>, run: &Run) -> Result<Self> {
        let (alerts, working_dir) = (&policy.authority.alerts, &policy.authority.working_dir.value);
        let is_writable = |path: &RealPath| policy.verdict(path).access() == Some(Access::Write);
        let mut watched = Watched::default();
        let writable = alerts.keys().filter(|path| is_writable(path)).cloned();
        let (missing, others): (Vec<_>, Vec<_>) =
            writable.partition(|path| policy.options.absent_alerts.contains(path));
        watched.add(others);
        watched.add_missing(missing);
        watched.absent.extend(absent);
        watched.logins.extend(CheckedLogins::of(policy));
        let (is_recorded, none) = (is_writable(working_dir) && !policy.has_own_overlay(), PathMap::new());
        if !watched.follows_from_record(if is_recorded { alerts } else { &none }) {
            watched.save(&run.path).cannot(format_args!("write in {}", run.path))?;
        }
        let login_directories = Locations::of(policy, watched.logins.iter().map(CheckedLogins::directory));
        Ok(Self { watched, run_dir: Some(run.path.clone()), login_directories })
    }

    /// Adds what a live grant has brought.
    pub fn add(&mut self, absent: &[RealPath], alerts: &[RealPath]) {
        self.watched.absent.extend(absent.iter().cloned());
        self.watched.add(alerts.iter().cloned());
        if let Some(Err(cause)) = self.run_dir.as_ref().map(|run_dir| self.watched.save(run_dir)) {
            tracing::warn!("if this run is killed, some changes will not be reported: {}", reason(cause));
        }
    }

    /// Returns the warning. `repeat`: a full-screen program may wipe it, so it is given again at the end.
    pub fn appeared(&mut self, policy: &Policy, path: RealPath, repeat: bool) -> Option<String> {
        // Another run's. If it becomes a file, that is reported at the end.
        if is_placeholder(&path) {
            return None;
        }
        // An agent's own sandbox makes empty files to mount on, and removes them. One that stays is reported at the end.
        let is_empty =
            || path.symlink_metadata().ok().is_none_or(|found| found.is_file() && found.len() == 0);
        if policy.authority.allow_inner_sandbox.value
            && policy.verdict(&path).access().is_some()
            && is_empty()
        {
            return None;
        }
        let warning = match policy.verdict(&path) {
            Verdict::Hidden(..) => format!(
                "{path} appeared during the run, and is hidden now; until then the command could read and write it"
            ),
            _ => watched::appeared(&path),
        };
        if repeat {
            self.watched.absent.insert(path);
        } else {
            self.watched.absent.remove(&path);
        }
        Some(warning)
    }

    /// The warnings that are due when the run has ended.
    pub fn report(&mut self) -> Vec<String> {
        for covered in self.login_directories.covered() {
            self.watched.logins.retain(|logins| logins.directory() != *covered);
        }
        std::mem::take(&mut self.watched).finish("during the run")
    }
}
