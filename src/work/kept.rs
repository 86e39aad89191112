//! The store's `kept` directory, and one run in it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use indicatif::ProgressBar;
use rustix::fs::{FlockOperation, RenameFlags, flock};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::bases::Sources;
use super::format1::OldLedger;
use super::history::History;
use super::layer::{Kind, Layer, Site, Work};
use super::ledger::{self, Ledger};
use super::parts::{self, Part};
use super::record::{self, Record};
use super::scope::Scope;
use super::tree::Tree;
use super::{arming, overlay, recovery, remove, rescued};
use crate::error::{Cannot, Error, Result, error};
use crate::paths::RealPath;
use crate::policy::Sink;
use crate::policy::places::Places;
use crate::store::Store;
use crate::text::{quote, show};

pub const DIRECTORY: &str = "kept";

pub struct Shelf {
    places: Places,
    store: Store,
    pub path: RealPath,
    /// The whole store.
    pub(super) tree: Tree,
}

impl Shelf {
    /// This is for a process that launches nothing: it may enter a user namespace.
    pub fn open() -> Result<Self> {
        let places = Places::find();
        let store = Store::open(&places, crate::work::CALLBACKS)?;
        store.sweep_and_report();
        let tree = Tree::open(&store.path).cannot(format_args!("open {}", store.path))?;
        if !places.inside && places.landlock_run.is_none() {
            pass_own_modes();
        }
        // Each of a run's sub-agents takes a few descriptors.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        tree.below(DIRECTORY.as_ref()).iter().for_each(remove::resume);
        Ok(Self { path: store.path.join(DIRECTORY), places, store, tree })
    }

    pub(super) fn store(&self) -> &RealPath {
        &self.store.path
    }

    pub(super) fn history(&self) -> Result<History> {
        History::lock(&self.tree).cannot(format_args!("lock {}/{}", self.store(), super::history::DIRECTORY))
    }

    /// For a subcommand that only looks, and so leaves the recovery to another.
    pub fn warn_if_interrupted(&self) {
        if let Some(summary) = History::interrupted(&self.tree) {
            let (verb, run) = (summary.verb(), show(&summary.run));
            tracing::warn!("an {verb} of {run} was interrupted, and may be half done: run that {verb} again");
        }
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let names = self.tree.names_if_any(DIRECTORY.as_ref()).cannot(format_args!("list {}", self.path))?;
        let names = names.into_iter().filter_map(|name| name.into_string().ok());
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    }

    /// The run called `id`, with its sub-agents.
    pub fn read(&self, id: &str) -> Result<KeptRun<'_>> {
        self.find(id, false)
    }

    /// Those of the top run: a sub-agent's record is its parent's to write.
    pub fn logs_of(&self, id: &str) -> Vec<Sink> {
        let top = Path::new(DIRECTORY).join(id.split('/').next().unwrap_or_default());
        Record::read(&self.tree, &top).ok().flatten().map(|record| record.logs()).unwrap_or_default()
    }

    /// The files that the run `id` has changed in its overlays.
    pub fn held_back(&self, id: &str) -> Result<Vec<RealPath>> {
        let layers = self.read(id)?.load(false)?.into_iter().take(1).flat_map(|own| own.layers);
        let changes = layers.filter(|(layer, _)| layer.is_overlay()).flat_map(|(_, work)| work.changes);
        Ok(changes.filter(|change| !change.is_directory()).map(|change| change.target).collect())
    }

    /// As [`Self::read`], to be changed. Nobody can resume it meanwhile.
    pub(super) fn lock(&self, id: &str) -> Result<KeptRun<'_>> {
        self.find(id, true)
    }

    fn find(&self, id: &str, is_locked: bool) -> Result<KeptRun<'_>> {
        let name = id.split('/').next().unwrap_or_default();
        if name.is_empty() || name.starts_with('.') {
            return Err(self.unknown(id));
        }
        let tree = match self.tree.below(&Path::new(DIRECTORY).join(name)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Err(self.unknown(id)),
            other => other.cannot(format_args!("open {}", self.path.join(name)))?,
        };
        if is_locked {
            // The run that has just ended, or an `apply` that was just killed, lets go in a moment.
            let attempt = |_| {
                let taken = flock(&tree.root, FlockOperation::NonBlockingLockExclusive);
                taken.inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).is_ok()
            };
            if !(0..100).any(attempt) {
                return Err(
                    error!("{} is in use by another sandbox-run", show(name)).remedy("try again later")
                );
            }
            if !self.still_has(name, &tree) {
                return Err(self.unknown(id));
            }
        }
        let record = Record::read(&tree, Path::new(""))?;
        if record.is_none() && tree.node(record::FILE.as_ref()).is_ok_and(|node| node.is_some()) {
            tracing::warn!(
                "{} is damaged: the run's rescued files go to your present home, and its --cow changes have no place",
                self.path.join(name).join(record::FILE)
            );
        }
        let all = parts::find(&self.places, &tree, &show(name).to_string(), record.as_ref());
        let (parts, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|part| Path::new(&part.id).starts_with(id));
        if parts.is_empty() {
            return Err(self.unknown(id));
        }
        let (name, path) = (name.to_owned(), self.path.join(name));
        Ok(KeptRun {
            shelf: self,
            name,
            path,
            tree,
            guards: record.clone(),
            record,
            parts,
            others,
            is_locked,
        })
    }

    /// The last holder of a run's lock may have removed or resumed it.
    fn still_has(&self, name: &str, run: &Tree) -> bool {
        let inode = |tree: &Tree, path: &Path| tree.node(path).ok().flatten().map(|node| node.inode);
        inode(run, Path::new("")) == inode(&self.tree, &Path::new(DIRECTORY).join(name))
    }

    fn unknown(&self, id: &str) -> Error {
        let running = match self.store.names() {
            Ok(names) => names,
            Err(error) => return error,
        };
        match running.into_iter().find(|live| Path::new(id).starts_with(live)) {
            Some(live) => error!("{live} is still running")
                .remedy(format!("wait for its end, or: sandbox-run stop {live}")),
            None => error!("no kept run is called \"{}\"", show(id))
                .remedy("`sandbox-run runs` lists them")
                .of_kind(crate::error::Kind::NoWork),
        }
    }

    pub fn discard(&self, id: &str, progress: &ProgressBar) -> Result<()> {
        // This must work on a full disk, where the directory of records could not be made.
        let has_history = self.tree.has_directory(super::history::DIRECTORY.as_ref()).unwrap_or(true);
        let history = has_history.then(|| self.history()).transpose()?;
        history.iter().try_for_each(|history| recovery::recover(self, history).map(drop))?;
        let run = self.lock(id)?;
        let top = Path::new(DIRECTORY).join(&run.name);
        for place in run.places() {
            let discard = || {
                // `undo` of an `apply` that took a part of it puts that part back, and so needs it.
                let applies = ledger::applies(&run.tree).ok().filter(|_| place.as_os_str().is_empty());
                let is_last = |id: &String| applies.iter().flatten().last() == Some(id);
                let entries = history.as_ref().map(History::entries).transpose()?.unwrap_or_default();
                match entries.iter().find(|entry| entry.is_undoable() && is_last(&entry.id)) {
                    Some(entry) => {
                        self.tree.rename(&top, &entry.place().join(recovery::DISCARDED), RenameFlags::empty())
                    }
                    None => {
                        let place: PathBuf = Path::new(&run.name).iter().chain(&place).collect();
                        remove::remove(&self.tree.below(DIRECTORY.as_ref())?, &place, progress)
                    }
                }
            };
            discard().cannot(format_args!("remove {}", run.path.join(&place)))?;
        }
        history.iter().try_for_each(History::prune).cannot("remove old records of applies")
    }
}

/// A run may leave files that their owner can neither read nor replace without changing modes. In a user
/// namespace of our own, the modes of our own files do not bind us.
fn pass_own_modes() {
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
    if !user.is_root() && nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUSER).is_ok() {
        let map = |id: u32| format!("{id} {id} 1");
        let settings =
            [("setgroups", "deny".into()), ("uid_map", map(user.as_raw())), ("gid_map", map(group.as_raw()))];
        for (file, text) in settings {
            let _ = std::fs::write(format!("/proc/self/{file}"), text);
        }
    }
}

pub struct KeptRun<'a> {
    shelf: &'a Shelf,
    /// These four are the top run's, also where a sub-agent was asked for.
    name: String,
    pub path: RealPath,
    tree: Tree,
    record: Option<Record>,
    /// The same record, with the paths that `--into` gives.
    guards: Option<Record>,
    /// The run that was asked for, and those below it.
    pub parts: Vec<Part>,
    others: Vec<Part>,
    is_locked: bool,
}

/// The work of one [`Part`].
pub struct Loaded {
    pub id: String,
    pub place: PathBuf,
    pub ledger: Ledger,
    pub layers: Vec<(Layer, Work)>,
    pub(super) sources: Sources,
    /// It is a sub-agent whose overlay its parent did not apply, and that was not named.
    pub has_unasked_overlay: bool,
}

impl KeptRun<'_> {
    /// For a project that was moved or copied to `directory`.
    pub fn relocate(&mut self, directory: &Path) -> Result<()> {
        let into = RealPath::new(directory.canonicalize().cannot(format_args!("find {}", show(directory)))?);
        Tree::open(&into).cannot(format_args!("open {into}"))?;
        let has_overlay = self.parts.iter().flat_map(|part| &part.sites).any(|site| site.kind.is_overlay());
        let Some(record) = self.guards.as_mut().filter(|_| has_overlay) else {
            return Err(error!(
                "--into is for the changes of a --cow run, and {} has none",
                self.parts[0].id
            ));
        };
        let repository = crate::policy::git::repository_of(&self.shelf.places.tracer, &into);
        let repository = record.repository.as_ref().map(|old| old.path()).zip(repository);
        let moves: Vec<_> = [(record.working_dir.path(), into)].into_iter().chain(repository).collect();
        let moved = |path: RealPath| {
            moves.iter().find_map(|(from, to)| Some(to.join(path.strip_prefix(from).ok()?))).unwrap_or(path)
        };
        record.relocate(&moved);
        for site in self.parts.iter_mut().chain(&mut self.others).flat_map(|part| &mut part.sites) {
            if site.kind.is_overlay() {
                site.target = moved(site.target.clone());
            }
        }
        Ok(())
    }

    /// Reads the work of each part. `all`: also the overlays of sub-agents that were not named.
    pub fn load(&self, all: bool) -> Result<Vec<Loaded>> {
        // The bases of a run in an older format are noted at the first chance, while the host has them.
        let is_old = self.record.as_ref().is_some_and(Record::is_old);
        let migrates = is_old
            && (self.is_locked || flock(&self.tree.root, FlockOperation::NonBlockingLockExclusive).is_ok())
            && self.shelf.still_has(&self.name, &self.tree);
        let is_asked = |part: &Part| all || part.id == self.parts[0].id;
        let loaded: Result<Vec<_>> = self
            .parts
            .iter()
            .map(|part| self.load_part(part, is_asked(part), self.is_locked || migrates))
            .collect();
        if let Some(record) = self.record.as_ref().filter(|_| migrates && loaded.is_ok()) {
            record
                .migrate(&self.tree)
                .unwrap_or_else(|cause| tracing::debug!("cannot migrate {}: {cause}", self.path));
        }
        if !self.is_locked {
            let _ = flock(&self.tree.root, FlockOperation::Unlock);
        }
        loaded
    }

    fn load_part(&self, part: &Part, with_overlays: bool, is_writable: bool) -> Result<Loaded> {
        let (path, is_inside) = (self.path.join(&part.place), self.shelf.places.inside);
        let open = || -> io::Result<_> {
            let above = self
                .others
                .iter()
                .chain(&self.parts)
                .filter(|it| it.id != part.id && part.place.starts_with(&it.place));
            let overlays = above.flat_map(|it| {
                it.sites.iter().filter(|site| site.kind.is_overlay()).map(move |site| (it, site))
            });
            let enclosing =
                overlays.map(|(it, site)| Layer::open(&self.tree.below(&it.place)?, site, is_inside));
            let (store, old_ledger) = (self.shelf.store().clone(), OldLedger::read(&self.tree)?);
            let sources = Sources { store, old_ledger, enclosing: enclosing.collect::<io::Result<_>>()? };
            Ok((Ledger::open(&Rc::new(self.tree.below(&part.place)?), is_writable)?, sources))
        };
        let (mut ledger, sources) = open().cannot(format_args!("read the ledger in {path}"))?;
        let mut layers = Vec::new();
        for site in part.sites.iter().filter(|site| with_overlays || !site.kind.is_overlay()) {
            let action =
                format_args!("compare the run's {} with {}", show(site.kind.directory()), site.target);
            let layer = Layer::open(&ledger.run, site, is_inside).cannot(action)?;
            let work = match site.kind.is_overlay() {
                true => overlay::read(&layer, &mut ledger, &sources),
                false if site.kind == Kind::Held => arming::held::read(&layer, &ledger),
                false => rescued::read(&layer, &ledger, &sources),
            };
            let work = work
                .cannot(action)
                .map_err(|error| if layer.has_host() { error } else { self.moved(site) })?;
            layers.push((layer, work));
        }
        // The bases are in memory, and can be looked for again.
        ledger.save().unwrap_or_else(|cause| tracing::debug!("cannot save the ledger in {path}: {cause}"));
        let has_unasked_overlay = layers.len() < part.sites.len();
        Ok(Loaded {
            id: part.id.clone(),
            place: part.place.clone(),
            ledger,
            layers,
            sources,
            has_unasked_overlay,
        })
    }

    /// The error for a layer whose target is gone.
    pub fn moved(&self, site: &Site) -> Error {
        let error = error!("{} is no longer a directory, and the run's work belongs there", site.target);
        match site.kind {
            Kind::Project | Kind::Repository => error.remedy(format!(
                "if the project was moved: sandbox-run apply {} --into DIR",
                quote(&self.parts[0].id)
            )),
            _ => error,
        }
    }

    pub fn scope(&self, loaded: &[Loaded], paths: &[PathBuf]) -> Result<Scope> {
        Scope::new(&self.shelf.places, self.guards.as_ref(), loaded, paths)
    }

    pub fn strays(&self) -> impl Iterator<Item = RealPath> {
        self.parts.iter().flat_map(|part| &part.strays).map(|stray| self.path.join(stray))
    }

    pub(super) fn project(&self) -> Option<RealPath> {
        self.guards.as_ref().map(|record| record.working_dir.path())
    }

    /// The directories that go when it is applied or discarded, in that of the top run. That may have been
    /// kept for this sub-agent alone.
    pub(super) fn places(&self) -> Vec<PathBuf> {
        if self.others.iter().all(Part::is_empty) {
            return vec![PathBuf::new()];
        }
        // A name can be both in a parent's `kept` and in its `runs`.
        self.parts.iter().filter(|part| part.id == self.parts[0].id).map(|part| part.place.clone()).collect()
    }
}
