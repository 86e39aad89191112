//! The run's own copies of git's configuration and hooks, in which git works as it does outside.
//!
//! When the run ends, the harmless settings go to the host's file, and every other change is held back.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, RenameFlags, renameat_with, unlinkat};

use super::files::{Content, Files, Host, list, make_parents, read_hooks};
use super::held::Held;
use super::inspect::allows_work_tree;
use super::note::Note;
use super::placeholders::Placeholders;
use crate::error::{Cannot, Result, reason};
use crate::paths::RealPath;
use crate::policy::Policy;
use crate::policy::git_guards::{Treatment, copy_behind, copy_name, global_config, is_copy_name, treatment};
use crate::policy::trace::Tracer;
use crate::text::{quote, show};
use crate::work::git::config::{self, Settings};
use crate::work::git::harmless::{Judge, redirected_pushes};
use crate::work::tree::Tree;

/// In a run's directory. Inside, it is the directory that the links lead to.
const DIRECTORY: &str = "sub";
const EXTENSION: &str = "extensions.worktreeconfig";

fn place_of(path: &RealPath) -> PathBuf {
    Path::new(DIRECTORY).join(copy_name(path))
}

/// A sub-agent's copy starts from its parent's.
fn read_original(host: &Host, path: &RealPath) -> io::Result<Content> {
    let found = match host.read(path)? {
        Some(link) if !link.is_file() => {
            copy_behind(path).map(|copy| host.read(&copy)).transpose()?.flatten()
        }
        found => found,
    };
    found.filter(Content::is_file).ok_or_else(|| io::Error::other("it is not a regular file"))
}

pub fn make(policy: &Policy, host: &Host, run: &Tree, note: &mut Note) -> Result<()> {
    let tracer = Tracer::default();
    if let Some(path) = global_config(policy, &tracer) {
        let content = match policy.authority.substitutes.get(&path) {
            Some((text, _)) => Ok(Content { mode: libc::S_IFREG | 0o644, bytes: text.clone() }),
            None => read_original(host, &path),
        };
        let copied = content.and_then(|content| content.create(run, &place_of(&path)));
        copied.cannot(format_args!("copy {path} for the run"))?;
    }
    for path in policy.authority.protected.marks().keys() {
        let files = match treatment(policy, &tracer, path) {
            Some(Treatment::CopiedFile) => copy_file(host, run, path),
            Some(Treatment::CopiedDirectory) => copy_directory(host, run, path),
            _ => continue,
        };
        let files = files.cannot(format_args!("copy {path} for the run"));
        let remedy = || format!("show it read-only instead, with: --protect {}", quote(&**path));
        let files = files.map_err(|error| error.remedy(remedy()))?;
        let is_unsplit = |config: &Content| {
            !String::from_utf8_lossy(&config.bytes).to_lowercase().contains("worktreeconfig")
        };
        note.unsplit.extend(files.get(path).is_some_and(is_unsplit).then(|| path.clone()));
        note.copies.insert(path.clone(), files);
    }
    Ok(())
}

/// For a live grant from a parent's view, whose links would lead nowhere without a copy.
pub fn add_linked(policy: &Policy, run: &Tree, note: &mut Note) -> io::Result<()> {
    for path in policy.authority.protected.marks().keys() {
        if !note.copies.contains_key(path)
            && policy.verdict(path).access().is_some()
            && copy_behind(path).is_some()
        {
            note.copies.insert(path.clone(), copy_file(&Host::new()?, run, path)?);
        }
    }
    Ok(())
}

fn copy_file(host: &Host, run: &Tree, path: &RealPath) -> io::Result<Files> {
    let original = read_original(host, path)?;
    original.create(run, &place_of(path))?;
    Ok(Files::from([(path.clone(), original)]))
}

fn copy_directory(host: &Host, run: &Tree, path: &RealPath) -> io::Result<Files> {
    let (hooks, place) = (read_hooks(&host.tree, path.relative(), path)?, place_of(path));
    run.make_directory(&place, 0o755)?;
    for (hook, content) in &hooks {
        let place = place.join(hook.strip_prefix(path).unwrap_or(hook.relative()));
        make_parents(run, &place).and_then(|()| content.create(run, &place))?;
    }
    Ok(hooks)
}

pub fn remove_all(run: &Tree) {
    let Ok(directory) = run.directory(DIRECTORY.as_ref()) else { return };
    let entries = list(run, DIRECTORY.as_ref()).unwrap_or_default();
    for (name, kind) in entries.iter().filter(|(name, _)| is_copy_name(name)) {
        // Freeing a directory takes 1 ms on a disk that discards at once. The store removes the dot entries of
        // the private home, and leaves that wait to the kernel.
        let scratch = || [OsStr::new("."), name].join(OsStr::new(""));
        let move_to_home = |home| renameat_with(&directory, name, home, scratch(), RenameFlags::NOREPLACE);
        let is_gone = match kind.is_dir() {
            true => run.directory("home".as_ref()).is_ok_and(|home| move_to_home(home).is_ok()),
            false => unlinkat(&directory, name, AtFlags::empty()).is_ok(),
        };
        if !is_gone {
            let _ = crate::store::remove(&directory, name, 0);
        }
    }
}

/// Merges the host's changes to a file into the copy, while the run is live.
pub fn refresh(path: &RealPath, run: &Tree, note: &mut Note) -> io::Result<()> {
    let Some(base) = note.copies.get_mut(path).and_then(|files| files.get_mut(path)) else { return Ok(()) };
    let (now, place) = (read_original(&Host::new()?, path)?, place_of(path));
    let lock = Lock::take(run, &place, 20)?;
    let copy = Content::read(run, &place)?.filter(Content::is_file).ok_or(ErrorKind::NotFound)?;
    let merged = match copy.bytes == base.bytes {
        true => Some(now.bytes.clone()),
        false => config::merge(&base.bytes, &now.bytes, &copy.bytes)?,
    };
    let draft = place.with_extension("new");
    run.write(&draft, &merged.ok_or_else(|| io::Error::other("both have changed one setting"))?)?;
    run.rename(&draft, &place, RenameFlags::empty())?;
    drop(lock);
    *base = now;
    note.write(run)
}

pub fn bring_back(host: &Host, run: &Tree, note: &Note, placeholders: &Placeholders, held: &mut Held) {
    if note.is_sub_agent {
        return hold_all(run, note, held);
    }
    each_change(run, note, held, &|path, base, new, held| {
        let is_alone = || placeholders.is_alone(&path.join(".."));
        pass_harmless(host, note, path, [base, new], &is_alone, held).or_else(|cause| {
            held.warn(format!("cannot bring the run's settings into {path}: {}", reason(cause)));
            hold_settings(path, base, new, held)
        })
    });
}

/// What a sub-agent sets holds for it alone.
pub fn hold_all(run: &Tree, note: &Note, held: &mut Held) {
    each_change(run, note, held, &hold_settings);
}

type OnSettings<'a> = &'a dyn Fn(&RealPath, &Content, &Content, &mut Held) -> io::Result<()>;

/// Holds back the changes to hooks, passes those to settings on, and removes the copies.
fn each_change(run: &Tree, note: &Note, held: &mut Held, on_settings: OnSettings) {
    let mut is_saved = true;
    for (path, before) in &note.copies {
        let saved = match before.get(path) {
            Some(base) => Content::read(run, &place_of(path)).and_then(|new| match new {
                Some(new) if new.is_file() && new.bytes != base.bytes => {
                    on_settings(path, base, &base.with(new.bytes), held)
                }
                _ => Ok(()),
            }),
            None => hold_hooks(run, path, before, held),
        };
        if let Err(cause) = saved {
            let (place, why) = (place_of(path), reason(cause));
            held.warn(format!("the run's copy of {path} stays at {} in its directory: {why}", show(&place)));
            is_saved = false;
        }
    }
    if is_saved {
        remove_all(run);
    }
}

fn hold_hooks(run: &Tree, directory: &RealPath, before: &Files, held: &mut Held) -> io::Result<()> {
    let after = read_hooks(run, &place_of(directory), directory)?;
    let removed = before.keys().filter(|path| !after.contains_key(*path));
    for path in after.keys().chain(removed).filter(|path| before.get(*path) != after.get(*path)) {
        held.keep(path, before.get(path), after.get(path))?;
        held.name(directory, [path.strip_prefix(directory).unwrap_or(path).to_string_lossy().into_owned()]);
    }
    Ok(())
}

fn hold_settings(path: &RealPath, base: &Content, new: &Content, held: &mut Held) -> io::Result<()> {
    let edits = Settings::read(&base.bytes).and_then(|base| Ok(base.edits_to(&Settings::read(&new.bytes)?)));
    let keys = edits.map_or_else(|_| vec!["git cannot read it".into()], |edits| edits.into_keys().collect());
    if !keys.is_empty() {
        held.keep(path, Some(base), Some(new))?;
        held.name(path, keys);
    }
    Ok(())
}

fn pass_harmless(
    host: &Host,
    note: &Note,
    path: &RealPath,
    [base, new]: [&Content; 2],
    is_alone: &dyn Fn() -> bool,
    held: &mut Held,
) -> io::Result<()> {
    let (first, after) = (Settings::read(&base.bytes)?, Settings::read(&new.bytes)?);
    let git_dir = path.join("..");
    let _lock = host.insist(&git_dir, || Lock::take(&host.tree, path.relative(), 500))?;
    let now = read_original(host, path)?;
    let before = Settings::read(&now.bytes)?;
    let (hosts, mut edits) = (first.edits_to(&before), first.edits_to(&after));
    edits.retain(|key, values| hosts.get(key) != Some(values));

    let allows_work_tree = &|value: &str| allows_work_tree(note, &git_dir, value);
    let is_per_worktree = path.ends_with("config.worktree");
    let (mut harmless, mut rest) =
        Judge { before: &before, after: &after, is_new: false, is_per_worktree, allows_work_tree }
            .sort(edits);
    // Where both sides changed a key, the host's value stays.
    rest.extend(harmless.extract_if(.., |key, _| hosts.contains_key(key)));
    // The extension puts files in force that another live run could still write.
    if harmless.contains_key(EXTENSION)
        && !(is_alone() && has_harmless_worktree_settings(host, note, &git_dir)?)
    {
        rest.extend(harmless.remove_entry(EXTENSION));
    }

    // The run's own text is what git would have left outside. The order counts, because the last value wins.
    let others = |settings: &Settings| -> Vec<_> {
        settings.0.iter().filter(|(key, _)| !harmless.contains_key(key)).cloned().collect()
    };
    let is_regular = |text: &Content| Settings::if_regular(&text.bytes).is_some();
    let passed = match !harmless.is_empty()
        && others(&before) == others(&after)
        && is_regular(new)
        && is_regular(&now)
    {
        true => now.with(new.bytes.clone()),
        false => now.with(config::edit(&now.bytes, &harmless, &after)?),
    };
    if !rest.is_empty() {
        let whole = now.with(config::edit(&passed.bytes, &rest, &after)?);
        held.keep(path, Some(&passed), Some(&whole))?;
        held.name(path, rest.into_keys());
    }
    if passed != now {
        write_in_place(host, path, &passed.bytes, now.bytes.len())?;
        let warnings = redirected_pushes(path, &before, &Settings::read(&passed.bytes)?);
        warnings.into_iter().for_each(|warning| held.warn(warning));
    }
    Ok(())
}

fn has_harmless_worktree_settings(host: &Host, note: &Note, git_dir: &RealPath) -> io::Result<bool> {
    let worktrees = git_dir.join("worktrees");
    let linked = list(&host.tree, worktrees.relative())?.into_iter().map(|(name, _)| worktrees.join(name));
    for directory in linked.chain([git_dir.clone()]) {
        let Some(file) = host.read(&directory.join("config.worktree"))? else { continue };
        let (before, after) = (Settings::default(), Settings::read(&file.bytes)?);
        let allows_work_tree = &|value: &str| allows_work_tree(note, &directory, value);
        let judge =
            Judge { before: &before, after: &after, is_new: true, is_per_worktree: true, allows_work_tree };
        if !file.is_file() || !judge.sort(after.by_key()).1.is_empty() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A rename would take the guards of other live runs off the file.
fn write_in_place(host: &Host, path: &RealPath, text: &[u8], old_length: usize) -> io::Result<()> {
    let file = host.tree.open_to_write(path.relative())?;
    // A reader takes no lock, and between the two calls must not find the old text's end.
    let mut padded = text.to_vec();
    padded.resize(text.len().max(old_length), b'\n');
    // On a full disk it is the growing that fails, so that comes while the old text is whole.
    file.write_all_at(&vec![b'\n'; padded.len() - old_length], old_length as u64)?;
    file.write_all_at(&padded, 0)?;
    file.set_len(text.len() as u64)
}

/// Git's lock on a file.
struct Lock<'a>(&'a Tree, PathBuf);

impl<'a> Lock<'a> {
    fn take(tree: &'a Tree, path: &Path, milliseconds: u32) -> io::Result<Self> {
        let lock = PathBuf::from([path.as_os_str(), ".lock".as_ref()].join(OsStr::new("")));
        for _ in 0..milliseconds {
            match tree.create(&lock, 0o600) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                made => return made.map(|_| Self(tree, lock)),
            }
        }
        Err(io::Error::other("git's lock on it is taken"))
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlink(&self.1);
    }
}
