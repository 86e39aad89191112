//! New values for a repository's refs and indexes, and the edits of files that store them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::index::{self, Staged};
use super::refs::{self, Refs};
use super::scratch::Scratch;
use crate::paths::RealPath;
use crate::text::show;
use crate::work::edits::Edits;
use crate::work::tree::{Time, Tree};
use crate::work::version::{Version, changed_meanwhile};

/// `undo` goes by this and not by the files, which `git gc` and even `git status` rewrite.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Update {
    pub git_dir: OsString,
    /// The value before and after. A ref that is listed with one value twice must not have moved.
    pub refs: BTreeMap<OsString, (Option<String>, Option<String>)>,
    /// By the name of the checkout's `HEAD`.
    pub indexes: BTreeMap<OsString, Staged>,
}

/// The host's refs. The transaction fails if those that it did not write have moved meanwhile.
pub fn host_refs(git_dir: &RealPath, edits: &mut Edits) -> io::Result<Refs> {
    [refs::PACKED, "HEAD"].iter().try_for_each(|name| edits.watch(&git_dir.join(name)))?;
    Refs::read(&Tree::open(git_dir)?, Path::new(""))
}

/// Makes the index of the host's checkout that of `git`.
pub fn load_host_index(git: &Scratch, head: &OsStr, edits: &mut Edits) -> io::Result<()> {
    let (own, host) = (refs::checkout_of(head).unwrap_or(Path::new("")), Tree::open(&git.host)?);
    edits.watch(&git.host.join(own).join(index::FILE))?;
    git.load_shared_indexes(&host, own)?;
    git.load_index(&host, &own.join(index::FILE)).map(drop)
}

impl Update {
    pub fn new(git_dir: &RealPath) -> Self {
        Self { git_dir: git_dir.clone().into(), ..Self::default() }
    }

    /// Fails unless the repository has, with the objects of `git`, all that the new values lead to.
    pub fn check_objects(&self, git: &Scratch, host: &Refs, more: &[&str]) -> io::Result<()> {
        let moved = self.refs.iter().filter(|(_, (old, new))| old != new);
        let tips: Vec<_> = moved
            .filter_map(|(name, (_, new))| Some((name, new.as_deref().filter(|it| refs::is_id(it))?)))
            .collect();
        let entries = self.indexes.values().flat_map(|staged| staged.values().flat_map(|(_, new)| new));
        let blobs = entries.filter(|entry| entry.mode != index::GITLINK).map(|entry| entry.id.as_str());
        let all: Vec<_> = tips.iter().map(|(_, id)| *id).chain(blobs).chain(more.iter().copied()).collect();
        git.check_connected(&all, host.ids())?;
        let is_branch =
            |name: &OsStr| Path::new(name).starts_with("refs/heads") || refs::checkout_of(name).is_some();
        let branches: Vec<_> = tips.iter().filter(|(name, _)| is_branch(name)).map(|(_, id)| *id).collect();
        match branches.is_empty() || git.types(branches.into_iter())?.iter().all(|(_, kind)| kind == "commit")
        {
            true => Ok(()),
            false => Err(io::Error::other("a branch of the run's is no commit")),
        }
    }

    /// Adds the edits. `host` is from [`host_refs`], and `why` is for the reflogs.
    pub fn write(&self, git: &Scratch, host: &Refs, why: &str, edits: &mut Edits) -> io::Result<()> {
        let git_dir = RealPath::new(&self.git_dir);
        let mode = edits.on_host(&git_dir.join("HEAD"))?.map_or(0o100600, |head| head.node.mode);
        let mut writer = Writer { git_dir, mode, edits };
        let mut after = host.clone();
        for (name, (_, new)) in self.refs.iter().filter(|(_, (old, new))| old != new) {
            writer.loose_ref(name, host.loose.get(name), new.as_deref())?;
            after.set(name, new.as_deref());
        }
        if host.names().any(|name| after.get(name).is_none()) {
            writer.unpack(|name| after.get(name).is_none())?;
        }
        let seconds = Time::now(ClockId::Realtime).seconds;
        let signed = format!("sandbox-run <sandbox-run@localhost> {seconds} +0000\tsandbox-run: {why}");
        let others =
            self.refs.keys().filter(|name| refs::checkout_of(name).is_none() && *name != refs::STASH);
        for name in others.chain(after.heads()) {
            match (host.resolve(name), after.resolve(name)) {
                (old, Some(new)) if old != Some(new) => {
                    writer.log(name, &refs::log_line(old, new, signed.as_bytes()))?
                }
                (Some(_), None) => writer.remove_log(name)?,
                _ => {}
            }
        }
        self.indexes.iter().filter(|(_, staged)| !staged.is_empty()).try_for_each(|(head, staged)| {
            load_host_index(git, head, writer.edits)?;
            git.stage(staged)?;
            // Git makes none if it takes no entry, and cannot read an empty file.
            let merged = git.tree.read(index::FILE.as_ref(), u32::MAX.into())?;
            merged.map_or(Ok(()), |bytes| writer.index(head, bytes))
        })
    }

    /// Adds the edits that take it back. Returns instead what has changed again since, if anything has.
    pub fn take_back(
        &self,
        store: &RealPath,
        why: &str,
        edits: &mut Edits,
    ) -> io::Result<Vec<(RealPath, String)>> {
        let git_dir = RealPath::new(&self.git_dir);
        let (git, host) = (Scratch::new(store, &git_dir)?, host_refs(&git_dir, edits)?);
        let (mut back, mut refused) = (Self::new(&git_dir), Vec::new());
        for (name, (old, new)) in &self.refs {
            let now = host.get(name).map(str::to_owned);
            let is_in_use = |head: &OsString| {
                // A worktree that the run made goes with its branch.
                let goes = edits.all().get(&git_dir.join(head)).is_some_and(|edit| edit.new.is_none());
                host.branch(head).is_some_and(|it| name == it) && !self.refs.contains_key(head) && !goes
            };
            if now != *new && now != *old || now.is_none() && old.is_some() && host.clashes_with(name) {
                refused.push((git_dir.join(name), "it has moved again since".to_owned()));
            } else if now != *old && host.heads().any(is_in_use) {
                refused.push((git_dir.join(name), "it has been checked out since".to_owned()));
            }
            back.refs.insert(name.clone(), (now, old.clone()));
        }
        for (head, staged) in self.indexes.iter().filter(|(_, staged)| !staged.is_empty()) {
            load_host_index(&git, head, edits)?;
            let (mut index, reversed) = (git.index()?, back.indexes.entry(head.clone()).or_default());
            for (path, (old, new)) in staged {
                let now = index.remove(path).unwrap_or_default();
                if now != *new && now != *old {
                    let place = git_dir.join(head).join("../index");
                    refused.push((place, format!("{} has been staged again since", show(path))));
                }
                reversed.insert(path.clone(), (now, old.clone()));
            }
        }
        if refused.is_empty() {
            back.check_objects(&git, &host, &[])?;
            back.write(&git, &host, why, edits)?;
        }
        Ok(refused)
    }
}

struct Writer<'a> {
    git_dir: RealPath,
    /// That of the repository's other files.
    mode: u32,
    edits: &'a mut Edits,
}

impl Writer<'_> {
    fn lock(&mut self, target: &RealPath) -> io::Result<()> {
        // Otherwise there is no file to guard, and making it fails if git has made it first.
        if self.edits.root.has_directory(target.join("..").relative())? {
            let mut lock = OsString::from(target.clone());
            lock.push(".lock");
            self.edits.locks.insert(RealPath::new(lock));
        }
        Ok(())
    }

    fn put(&mut self, target: &RealPath, old: Option<Version>, bytes: Vec<u8>) -> io::Result<()> {
        // Git leaves the empty directories of deleted refs behind.
        if old.as_ref().is_some_and(Version::is_dir) {
            self.edits.remove_tree(target, true)?;
        }
        if let Some(obstacle) = self.edits.make_parents(target, true)? {
            return Err(io::Error::other(format!("{obstacle} is in the way")));
        }
        self.edits.set(target, old, Some(Version::new(self.mode, bytes)), true);
        Ok(())
    }

    fn loose_ref(&mut self, name: &OsStr, expected: Option<&String>, new: Option<&str>) -> io::Result<()> {
        let target = self.git_dir.join(name);
        let old = self.edits.on_host(&target)?;
        let file = old.as_ref().filter(|old| old.is_file());
        if file.map(Version::bytes).transpose()?.map(|text| refs::value_in(&text)).as_ref() != expected {
            return Err(changed_meanwhile());
        }
        self.lock(&target)?;
        match new {
            Some(value) => self.put(&target, old, format!("{value}\n").into_bytes())?,
            None if file.is_some() => self.edits.set(&target, old, None, true),
            None => self.edits.watch(&target)?,
        }
        Ok(())
    }

    fn unpack(&mut self, is_removed: impl Fn(&OsStr) -> bool) -> io::Result<()> {
        let target = self.git_dir.join(refs::PACKED);
        self.lock(&target)?;
        let Some(old) = self.edits.on_host(&target)? else { return Ok(()) };
        let (before, after) =
            old.bytes().map(|text| (text.len(), refs::packed_without(&text, is_removed)))?;
        if after.len() == before { Ok(()) } else { self.put(&target, Some(old), after) }
    }

    fn log_of(&self, name: &OsStr) -> RealPath {
        match refs::checkout_of(name) {
            Some(own) => self.git_dir.join(own).join("logs/HEAD"),
            None => self.git_dir.join("logs").join(name),
        }
    }

    /// As git does by default, this starts a log only for a branch.
    fn log(&mut self, name: &OsStr, line: &[u8]) -> io::Result<()> {
        let target = self.log_of(name);
        let starts = Path::new(name).starts_with("refs/heads")
            && self.edits.root.has_directory(self.git_dir.join("logs").relative())?;
        match self.edits.on_host(&target)? {
            // `undo` is bringing the whole log back.
            _ if self.edits.all().contains_key(&target) => Ok(()),
            Some(old) if old.is_file() => {
                self.put(&target, Some(old.clone()), [&old.bytes()?, line].concat())
            }
            None if starts => self.put(&target, None, line.to_vec()),
            _ => Ok(()),
        }
    }

    fn remove_log(&mut self, name: &OsStr) -> io::Result<()> {
        let target = self.log_of(name);
        if let Some(old) =
            self.edits.on_host(&target)?.filter(|old| old.is_file() && refs::checkout_of(name).is_none())
        {
            self.edits.set(&target, Some(old), None, false);
        }
        Ok(())
    }

    fn index(&mut self, head: &OsStr, bytes: Vec<u8>) -> io::Result<()> {
        let target = self.git_dir.join(head).join("../index");
        let (old, mut new) = (self.edits.on_host(&target)?, Version::new(self.mode, bytes));
        // Git distrusts the entries that are as new as the index. A later time would make it trust them.
        new.node.modified = old.as_ref().map_or(new.node.modified, |old| old.node.modified);
        self.lock(&target)?;
        self.edits.set(&target, old, Some(new), true);
        Ok(())
    }
}
