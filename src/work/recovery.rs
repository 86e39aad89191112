//! Taking a transaction to its end, forwards or back, also if the process that began it was killed.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use rustix::fs::{FlockOperation, Mode, RenameFlags, flock};
use rustix::io::Errno;

use super::edits::Edits;
use super::history::{Entry, History, Journal, State, Summary};
use super::interruption::Interruption;
use super::kept::{self, Shelf};
use super::ledger::{applied_file, prepared_file};
use super::transaction::{self, At, Failure, Transaction};
use super::tree::{Tree, is_disk_full};
use crate::error::{Cannot, Error, Result, error, reason};
use crate::paths::RealPath;
use crate::text::show;

/// In a record: the run that was discarded after this `apply` took a part of it.
pub const DISCARDED: &str = "discarded";
/// A sandbox can hold the lock of a directory that it sees, so the wait has an end.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
/// How often a plan is made anew because the host changed a file meanwhile.
pub const TRIES: usize = 5;

/// Locks a tree against an `apply` from another store, until the result is dropped.
pub fn lock_tree(target: &RealPath) -> Result<OwnedFd> {
    let directory = Tree::open(target).cannot(format_args!("open {target}"))?.root;
    let (start, mut has_said) = (Instant::now(), false);
    loop {
        match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) if start.elapsed() > LOCK_PATIENCE => {
                return Err(error!("{target} is locked by another process")
                    .remedy("nothing was changed: try again later"));
            }
            Err(Errno::WOULDBLOCK) => std::thread::sleep(Duration::from_millis(10)),
            // NFS locks no directory. The store's lock and the check before each rename are left.
            Ok(()) | Err(Errno::BADF | Errno::NOLCK | Errno::NOTSUP) => return Ok(directory),
            Err(cause) => return Err(cause).cannot(format_args!("lock {target}")),
        }
        if start.elapsed().as_secs() >= 1 && !std::mem::replace(&mut has_said, true) {
            tracing::info!("waiting for the lock on {target}");
        }
    }
}

pub enum Attempt {
    Done(Summary),
    /// A file changed under it, and it was taken back.
    Raced(Error),
}

/// Runs one transaction. `prepare` gets its id, and writes what else has to be on disk beforehand.
pub fn transact(
    (shelf, history): (&Shelf, &History),
    (summary, mut journal): (Summary, Journal),
    edits: &mut Edits,
    progress: &ProgressBar,
    prepare: impl FnOnce(&str) -> Result<(), Failure>,
) -> Result<Attempt> {
    rustix::process::umask(Mode::empty());
    let explain = |Failure { path, cause }: Failure| {
        let room = if is_disk_full(&cause) { "make room" } else { "put that right" };
        error!("cannot write {path}: {}", reason(cause))
            .remedy(format!("nothing is lost, and no file was changed: {room}, and try again"))
    };
    edits.open_closed_directories().cannot("inspect the directories to write in")?;
    let mut entry = history.begin(summary).at(shelf.store()).map_err(explain)?;
    let record = shelf.store().join(entry.place());
    journal.locks = edits.locks.iter().cloned().map(Into::into).collect();
    let steps = prepare(&entry.id).and_then(|()| transaction::steps(edits, &mut entry, &record));
    let interruption = Interruption::defer().cannot("receive signals")?;
    let committed = steps.and_then(|steps| {
        journal.steps = steps;
        let mut transaction = Transaction::new(&edits.root, &mut entry, &journal, shelf.store());
        transaction.commit(history, edits, progress, &interruption)
    });
    match committed {
        Ok(()) => finish(shelf, history, &mut entry, &journal).map(|()| Attempt::Done(entry.summary)),
        Err(failure) => {
            let (is_race, error) = (failure.is_race(), explain(failure));
            take_back(shelf, history, &mut entry, &journal)
                .inspect_err(|_| tracing::error!("{}", error.clone().remedy("taking it back")))?;
            if interruption.check().is_err() {
                progress.finish_and_clear();
                tracing::error!("interrupted: nothing is lost, and no file was changed");
            }
            interruption.allow();
            if is_race { Ok(Attempt::Raced(error)) } else { Err(error) }
        }
    }
}

/// One that was interrupted.
pub struct Recovered {
    pub summary: Summary,
    /// Otherwise it was taken back.
    pub was_finished: bool,
}

/// Ends the transactions whose process was killed.
pub fn recover(shelf: &Shelf, history: &History) -> Result<Vec<Recovered>> {
    let entries = history.entries().cannot(format_args!("read the records in {}/applied", shelf.store()));
    let entries =
        entries.map_err(|error| error.remedy("move that record out of the store to go on without it"))?;
    let mut recovered = Vec::new();
    for mut entry in entries.into_iter().filter(|entry| !entry.has_ended()) {
        rustix::process::umask(Mode::empty());
        let journal = entry.journal().cannot(format_args!("read {}", shelf.store().join(entry.place())))?;
        let project = entry.summary.project.as_ref().map(RealPath::new).filter(|project| project.is_dir());
        let _lock = project.as_ref().map(lock_tree).transpose()?;
        let what = entry.summary.verb();
        let was_finished = entry.state == State::Committed;
        if was_finished {
            journal.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            finish(shelf, history, &mut entry, &journal)?;
        } else {
            take_back(shelf, history, &mut entry, &journal)?;
        }
        let outcome = if was_finished { "finished" } else { "taken back" };
        tracing::warn!("an {what} of {} was interrupted, and is now {outcome}", show(&entry.summary.run));
        recovered.push(Recovered { summary: entry.summary, was_finished });
    }
    Ok(recovered)
}

fn interrupted(action: &'static str) -> impl Fn(Failure) -> Error {
    move |Failure { path, cause }| {
        error!("cannot {action} {path}: {}", reason(cause))
            .remedy("nothing is lost: put that right, and the next `apply` or `undo` goes on from here")
    }
}

fn take_back(shelf: &Shelf, history: &History, entry: &mut Entry, journal: &Journal) -> Result<()> {
    let mut attempt = || {
        Transaction::new(&Tree::whole().at("/")?, entry, journal, shelf.store()).roll_back()?;
        for part in &entry.summary.parts {
            let file = top_of(&entry.summary).join(part).join(prepared_file(&entry.id));
            shelf.tree.unlink(&file).at(shelf.store().join(&file))?;
        }
        history.remove(&entry.id).at(shelf.store().join(entry.place()))
    };
    attempt().map_err(interrupted("take back the change of"))
}

fn finish(shelf: &Shelf, history: &History, entry: &mut Entry, journal: &Journal) -> Result<()> {
    let mut attempt = || {
        // The old files may go only once it is on disk that they are not needed.
        rustix::fs::fsync(&entry.tree.root).at(shelf.store())?;
        Transaction::new(&Tree::whole().at("/")?, entry, journal, shelf.store()).clear_up()?;
        match &entry.summary.undoes {
            Some(undone) => hold_again(shelf, history, undone),
            None => take_from_run(shelf, entry),
        }
        .and_then(|()| entry.advance(State::Done))
        .at(shelf.store())
    };
    attempt().map_err(interrupted("clear up in"))?;
    history
        .prune()
        .unwrap_or_else(|cause| tracing::warn!("cannot remove old records of applies: {}", reason(cause)));
    Ok(())
}

/// The top run's directory, in the store.
fn top_of(summary: &Summary) -> PathBuf {
    Path::new(kept::DIRECTORY).join(summary.run.split('/').next().unwrap_or_default())
}

fn joined(top: &Path, place: impl AsRef<Path>) -> PathBuf {
    top.iter().chain(place.as_ref()).collect()
}

/// Each directory that a record may hold, with its place in that of the top run.
fn held(entry: &Entry) -> Vec<(PathBuf, OsString)> {
    let finished = entry
        .summary
        .finished
        .iter()
        .enumerate()
        .map(|(index, place)| (format!("run-{index}"), place.clone()));
    let all = [(DISCARDED.to_owned(), OsString::new())].into_iter().chain(finished);
    all.map(|(name, place)| (entry.place().join(name), place)).collect()
}

/// The prepared file shows that the run is still the one that was applied: resuming a run removes it.
fn take_from_run(shelf: &Shelf, entry: &Entry) -> io::Result<()> {
    let (store, top) = (&shelf.tree, top_of(&entry.summary));
    for part in &entry.summary.parts {
        let prepared = top.join(part).join(prepared_file(&entry.id));
        if store.node(&prepared)?.is_none() {
            continue;
        }
        match held(entry).into_iter().skip(1).find(|(_, place)| Path::new(part).starts_with(place)) {
            Some((inside, place)) => store.rename(&joined(&top, place), &inside, RenameFlags::empty())?,
            None => store.rename(
                &prepared,
                &top.join(part).join(applied_file(&entry.id)),
                RenameFlags::empty(),
            )?,
        }
    }
    Ok(())
}

/// The files, in kept and live runs, that say what the `apply` of `entry` took from them.
fn notes_of(shelf: &Shelf, entry: &Entry) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for group in [kept::DIRECTORY, "runs"].map(Path::new) {
        for name in shelf.tree.names_if_any(group)? {
            for part in &entry.summary.parts {
                let file = group.join(&name).join(part).join(applied_file(&entry.id));
                found.extend(shelf.tree.node(&file).ok().flatten().map(|_| file));
            }
        }
    }
    Ok(found)
}

/// Whether the work that `entry` applied is still in the store.
pub fn has_work(shelf: &Shelf, entry: &Entry) -> io::Result<bool> {
    let is_held = held(entry).iter().any(|(inside, _)| shelf.tree.has_directory(inside).unwrap_or(false));
    Ok(is_held || !notes_of(shelf, entry)?.is_empty())
}

/// Puts the work of the record `id` back in `kept`, as not applied.
fn hold_again(shelf: &Shelf, history: &History, id: &str) -> io::Result<()> {
    let Some(mut entry) = history.entries()?.into_iter().find(|it| it.id == id && it.is_undoable()) else {
        return Ok(());
    };
    let store = &shelf.tree;
    for (inside, place) in held(&entry) {
        if !store.has_directory(&inside)? {
            continue;
        }
        let mut target = joined(&top_of(&entry.summary), &place);
        let is_live = place.is_empty()
            && store.has_directory(&Path::new("runs").join(target.file_name().unwrap_or_default()))?;
        if is_live || store.node(&target)?.is_some() {
            target.as_mut_os_string().push(format!("-{}", crate::store::random_name()));
            tracing::warn!(
                "its name has been taken, so the work is held as {}",
                show(target.file_name().unwrap_or_default())
            );
        }
        let parents: Vec<_> = target.ancestors().skip(1).filter(|it| !it.as_os_str().is_empty()).collect();
        parents.iter().rev().try_for_each(|parent| store.make_directory(parent, 0o700))?;
        for part in entry.summary.parts.iter().filter_map(|part| Path::new(part).strip_prefix(&place).ok()) {
            store.unlink(&inside.join(part).join(prepared_file(id)))?;
        }
        store.rename(&inside, &target, RenameFlags::NOREPLACE)?;
    }
    for file in notes_of(shelf, &entry)? {
        store.unlink(&file)?;
    }
    entry.advance(State::Undone)
}
