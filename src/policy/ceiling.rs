//! The most that any run on this host may hold.

use std::io::ErrorKind;
use std::path::Path;

use super::addition::Addition;
use super::catalog::describe;
use super::host::Rule;
use super::narrow::Bound;
use super::places::Places;
use super::profile::{Layer, Origin};
use super::resolve::{Subject, resolve_ceiling};
use super::{Access, Grant, Network, Policy, Role, Source};
use crate::error::{Cannot, Error, Result, error};
use crate::paths::{RealPath, Tree};

pub const PATH: &str = "/etc/sandbox-run/ceiling.toml";

pub struct Ceiling {
    /// From the user database, so that setting `HOME` or `XDG_*` cannot move the ceiling.
    places: Places,
    layers: Vec<Layer>,
}

impl Ceiling {
    /// None if the file does not exist. Any other failure to read it is an error.
    pub fn load() -> Result<Option<Self>> {
        let is_absent =
            |path: &Path| path.symlink_metadata().is_err_and(|cause| cause.kind() == ErrorKind::NotFound);
        let directory = Path::new(PATH).parent().unwrap_or(Path::new("/"));
        // A dangling link is not absence: there was a ceiling, so reading it must fail.
        if is_absent(directory) || is_absent(Path::new(PATH)) && directory.is_dir() {
            return Ok(None);
        }
        Self::read().map(Some).map_err(with_ceiling_remedy)
    }

    fn read() -> Result<Self> {
        let places = Places::without_variables();
        require_root_owned(&places, PATH.as_ref())?;
        let catalog = places.catalog();
        let layers = catalog.layers(&[PATH.into()])?;
        for layer in &layers {
            if let Origin::File(path) = &layer.origin {
                require_root_owned(&places, path)?;
            }
            let profile = &layer.profile;
            let keys = [
                ("working_dir", profile.working_dir.is_some()),
                ("working_dir_access", profile.working_dir_access.is_some()),
                ("working_dir_roots", !profile.working_dir_roots.is_empty()),
                ("inherit_grants", profile.inherit_grants.is_some()),
                ("copy_on_write", profile.copy_on_write.is_some()),
            ];
            if let Some((key, _)) = keys.iter().find(|(_, is_set)| *is_set) {
                return Err(error!("{}: {key} has no meaning in a ceiling", describe(&layer.origin))
                    .remedy("list where work may be done in paths.write and paths.read"));
            }
        }
        // Whoever could add a profile there would choose what a name in `extends` means.
        for directory in catalog.directories.iter().filter(|directory| directory.exists()) {
            require_root_owned(&places, directory)?;
        }
        Ok(Self { places, layers })
    }

    fn policy(&self, subject: Subject<'_>) -> Result<Policy> {
        resolve_ceiling(self.layers.clone(), &self.places, subject).map_err(with_ceiling_remedy)
    }

    /// Refuses a program that would run outside the sandbox, unless root has put it there.
    pub fn check_middleware(&self, program: &Path) -> Result<()> {
        let path = std::path::absolute(program).cannot("resolve the middleware")?;
        require_root_owned(&self.places, &path)
            .map_err(|error| error.alternative("under a ceiling, a middleware must be root's"))
    }

    pub fn logs(&self) -> Result<Vec<super::Sourced<super::Sink>>> {
        Ok(self.policy(Subject { working_dir: &RealPath::new("/var/empty"), tops: &[] })?.authority.logs)
    }

    /// Narrows a run's policy to the ceiling.
    pub fn bound(&self, run: Policy) -> Result<Policy> {
        let is_work =
            |(_, grant): &(&RealPath, &Grant)| grant.role == Role::Work && grant.access == Access::Write;
        let tops: Vec<_> =
            run.authority.grants.iter().filter(is_work).map(|(path, _)| path.clone()).collect();
        let ceiling = self.policy(Subject { working_dir: &run.authority.working_dir.value, tops: &tops })?;
        run.within(Bound::Ceiling(&ceiling.authority))
    }

    /// Refuses a live grant that exceeds the ceiling, and adds the ceiling's guards to any other.
    pub fn admit(&self, addition: &mut Addition) -> Result<()> {
        let path = &addition.path;
        let ceiling = self.policy(Subject { working_dir: path, tops: &[] })?;
        let is_system =
            ceiling.authority.grants.covering(path).is_some_and(|(_, grant)| grant.role == Role::System);
        match ceiling.reach(path) {
            Some(held) if held >= addition.access && !is_system => {}
            Some(_) => return Err(error!("cannot grant {path}: the ceiling can only read it ({PATH})")),
            None => return Err(error!("cannot grant {path}: the ceiling does not hold it ({PATH})")),
        }
        let mut read_only = super::mask::Mask::default();
        for (below, grant) in ceiling.authority.grants.within(path).filter(|(below, _)| *below != path) {
            read_only.set(below.clone(), grant.access == Access::Read, Source::ceiling());
        }
        let guards = &mut addition.guards;
        guards.hidden = guards.hidden.union(&ceiling.authority.hidden.around(path));
        guards.protected =
            guards.protected.union(&ceiling.authority.protected.around(path)).union(&read_only);
        Ok(())
    }

    /// Refuses a live host that exceeds the ceiling.
    pub fn admit_host(&self, rule: &Rule) -> Result<()> {
        let ceiling = self.policy(Subject { working_dir: &RealPath::new("/var/empty"), tops: &[] })?;
        let (mode, egress) = (ceiling.authority.network.value, &ceiling.authority.egress);
        let is_listed = mode == Network::Proxy && egress.allow.iter().any(|held| held.value.permits(rule));
        if (is_listed || mode == Network::Host) && egress.denial_of(rule).is_none() {
            return Ok(());
        }
        Err(error!("cannot allow {rule}: the ceiling does not allow it ({PATH})"))
    }
}

fn with_ceiling_remedy(error: Error) -> Error {
    error.alternative(&format!("nothing can run until root has mended the ceiling, {PATH}"))
}

/// Requires that only root can change what `path` leads to.
fn require_root_owned(places: &Places, path: &Path) -> Result<()> {
    for step in places.tracer.trace(&RealPath::new("/"), path).into_route() {
        for place in step.ancestors().map(RealPath::new) {
            let stat = rustix::fs::lstat(&*place).cannot(format_args!("read {place}"))?;
            let is_link = stat.st_mode & libc::S_IFMT == libc::S_IFLNK;
            if stat.st_uid != 0 || !is_link && stat.st_mode & 0o022 != 0 {
                return Err(error!("{place} is writable by others than root")
                    .remedy(format!("chown root {place} && chmod go-w {place}")));
            }
        }
    }
    Ok(())
}
