//! The files of git's that were held back from a run, for `apply` to take by name.
//!
//! In the run's directory, `held/new` has each as the run left it and `held/base` as the host has it instead.
//! Both mirror the whole file system.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::files::{Content, list, make_parents};
use crate::paths::{PathMap, RealPath};
use crate::text::{quote, show};
use crate::work::layer::{Change, Kind, Layer, Work, check_depth};
use crate::work::ledger::{Base, Ledger};
use crate::work::tree::Tree;
use crate::work::version::{Version, are_same};

const BASES: &str = "held/base";
/// How many keys or hooks one warning names.
const NAMED: usize = 8;

pub(super) struct Held<'a> {
    run: &'a Tree,
    /// For each path that `apply` takes, what is in it.
    names: PathMap<Vec<String>>,
    /// Those that were taken from the host's files, where the change may have been the host's own.
    taken: BTreeSet<RealPath>,
    warnings: Vec<String>,
}

impl<'a> Held<'a> {
    pub fn new(run: &'a Tree) -> Self {
        Self { run, names: PathMap::new(), taken: BTreeSet::new(), warnings: Vec::new() }
    }

    /// Stores the run's version of `path`, and the one that the host has instead.
    pub fn keep(&self, path: &RealPath, base: Option<&Content>, new: Option<&Content>) -> io::Result<()> {
        make_parents(self.run, &Kind::Held.directory().join("any"))?;
        self.keep_base(path, base).and_then(|()| self.store(Kind::Held.directory(), path, new))
    }

    /// For a path that is kept already, when the host's version has changed again.
    pub fn keep_base(&self, path: &RealPath, base: Option<&Content>) -> io::Result<()> {
        self.store(Path::new(BASES), path, base)
    }

    fn store(&self, side: &Path, path: &RealPath, content: Option<&Content>) -> io::Result<()> {
        let place = side.join(path.relative());
        self.run.unlink(&place)?;
        let Some(content) = content else { return Ok(()) };
        make_parents(self.run, &place).and_then(|()| content.create(self.run, &place))
    }

    /// Has the warnings say that `apply` takes `path`, which holds `what`.
    pub fn name(&mut self, path: &RealPath, what: impl IntoIterator<Item = String>) {
        self.names.entry(path.clone()).or_default().extend(what);
    }

    /// The same, for a file that the host could write as well.
    pub fn name_taken(&mut self, path: &RealPath, what: impl IntoIterator<Item = String>) {
        self.taken.insert(path.clone());
        self.name(path, what);
    }

    pub fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn into_warnings(self, run: &str) -> Vec<String> {
        let named = self.names.into_iter().map(|(path, what)| {
            let more = (what.len() > NAMED).then(|| format!("{} more", what.len() - NAMED));
            let what: Vec<_> = what.iter().take(NAMED).map(|it| show(it).to_string()).chain(more).collect();
            let (whose, when) = match self.taken.contains(&path) {
                true => ("a", "if it is yours, or you trust it"),
                false => ("the run's", "if you trust it"),
            };
            format!(
                "held back {whose} change to {path} ({})\n  {when}: sandbox-run apply {run} {}",
                what.join(", "),
                quote(&*path)
            )
        });
        named.chain(self.warnings).collect()
    }
}

/// The changes in a layer of held-back files.
pub fn read(layer: &Layer, ledger: &Ledger) -> io::Result<Work> {
    let bases = ledger.run.has_directory(BASES.as_ref())?.then(|| ledger.run.below(BASES.as_ref()));
    let bases = bases.transpose()?.map(Rc::new);
    let (mut paths, mut work) = (BTreeSet::new(), Work::default());
    bases.iter().chain([&layer.source]).try_for_each(|tree| find_files(tree, Path::new(""), &mut paths))?;
    for path in paths {
        let stored = bases.as_ref().map(|bases| Version::left_at(bases, &path)).transpose()?.flatten();
        let base = ledger.base(&layer.key(&path)).unwrap_or(Base::of(stored.filter(|it| !it.is_dir())));
        let new = Version::left_at(&layer.source, &path)?.filter(|it| !it.is_dir());
        if are_same(base.version(), new.as_ref())? {
            work.unchanged.push(path);
        } else {
            work.changes.push(Change::new(layer, &path, base, new));
        }
    }
    Ok(work)
}

fn find_files(tree: &Tree, directory: &Path, paths: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    check_depth(directory)?;
    for (name, kind) in list(tree, directory)? {
        match kind.is_dir() {
            true => find_files(tree, &directory.join(name), paths)?,
            false => drop(paths.insert(directory.join(name))),
        }
    }
    Ok(())
}
