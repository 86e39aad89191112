//! `record.json`: what a run was, and where its work belongs.

mod clock;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::rc::Rc;

use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::layer::Kind;
use super::tree::{Time, Tree};
use super::{launch, ledger};
use crate::error::{Cannot, Result, error, reason};
use crate::paths::RealPath;
use crate::policy::guards::Guard;
use crate::policy::mask::Mask;
use crate::policy::{Access, Policy, Sink, Source};
use crate::text::show;

pub const FILE: &str = "record.json";

/// The version of everything in a run's directory.
const FORMAT: u32 = 2;
const MAX_BYTES: u64 = 32 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub profiles: Vec<String>,
    pub command: Vec<Bytes>,
    /// The first start, if the run was resumed.
    pub started: Time,
    /// The last one. Format 1 has none.
    #[serde(default)]
    launched: Option<Time>,
    pub home: Bytes,
    pub working_dir: Bytes,
    /// Whether the command could write there.
    #[serde(default)]
    pub is_writable: bool,
    /// The repository outside the working directory that has an overlay too.
    #[serde(default)]
    pub repository: Option<Bytes>,
    pub copy_on_write: bool,
    pub hidden: Marks,
    pub protected: Marks,
    pub alerts: Vec<Bytes>,
    /// The same as they were written, for files that did not exist: where each starts, and the rest.
    #[serde(default)]
    pub alert_patterns: Vec<(Option<Bytes>, Bytes)>,
    /// Where its events went. None is the journal.
    #[serde(default)]
    logs: Vec<Option<Bytes>>,
    /// The store reads these when it clears the run away.
    #[serde(default)]
    scratch: Vec<String>,
}

impl Record {
    pub fn new(policy: &Policy, command: &[OsString]) -> Self {
        let (authority, started) = (&policy.authority, Time::now(ClockId::Realtime));
        let patterns = authority.guard_entries.iter().filter(|entry| entry.guard == Guard::Alert);
        Self {
            format: FORMAT,
            profiles: policy.options.profiles.clone(),
            command: command.iter().map(Bytes::new).collect(),
            started,
            launched: Some(started),
            home: Bytes::new(&*authority.home),
            working_dir: Bytes::new(&*authority.working_dir.value),
            is_writable: policy.verdict(&authority.working_dir.value).access() == Some(Access::Write),
            repository: policy.overlaid_repository().map(|path| Bytes::new(&**path)),
            copy_on_write: policy.has_own_overlay(),
            logs: authority
                .logs
                .iter()
                .map(|log| if let Sink::File(path) = &log.value { Some(Bytes::new(&**path)) } else { None })
                .collect(),
            scratch: policy.options.scratch.clone(),
            hidden: Marks::new(&authority.hidden),
            protected: Marks::new(&authority.protected),
            alerts: authority.alerts.keys().map(|path| Bytes::new(&**path)).collect(),
            alert_patterns: patterns
                .map(|it| (it.anchor.as_deref().map(Bytes::new), Bytes::new(&it.pattern)))
                .collect(),
        }
    }

    pub(super) fn logs(&self) -> Vec<Sink> {
        self.logs
            .iter()
            .map(|log| log.as_ref().map_or(Sink::Journal, |path| Sink::File(path.path())))
            .collect()
    }

    /// A file of the host's that is older than this is what the run saw.
    pub fn launched(&self) -> Time {
        self.launched.unwrap_or(self.started)
    }

    /// Writes it into a run's directory, before the command starts. A resumed run keeps its first
    /// start, and all that it ever guarded.
    pub fn write(mut self, run_dir: &Path) -> Result<()> {
        let (path, launched) = (run_dir.join(FILE), self.launched());
        let open = || Tree::open(run_dir).map(Rc::new).cannot(format_args!("open {}", show(run_dir)));
        let written = match File::create_new(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                let run = open()?;
                if let Some(earlier) = Self::read(&run, Path::new(""))? {
                    self.resume(earlier, run_dir, &run)?;
                }
                self.replace(&run)
            }
            created => created.and_then(|mut file| file.write_all(&serde_json::to_vec(&self)?)),
        };
        written.cannot(format_args!("write {}", show(&path)))?;
        // A session's directory has a record too, and no overlay.
        if !self.copy_on_write || !run_dir.join(Kind::Project.directory()).is_dir() {
            return Ok(());
        }
        let run = open()?;
        if let Some(repository) = self.repository.as_ref().map(Bytes::path) {
            launch::make_repository_overlay(&run, &repository)
                .cannot(format_args!("make an overlay for {repository}"))?;
        }
        // Without the note, a file or ref that the host changes meanwhile is a conflict.
        launch::note_launch(run_dir, &run, &self).unwrap_or_else(|cause| {
            tracing::warn!("cannot note what git has at the launch: {}", reason(cause))
        });
        let overlaid: Vec<_> = self.repository.iter().chain([&self.working_dir]).map(Bytes::path).collect();
        clock::pass(launched, &overlaid);
        Ok(())
    }

    fn replace(&self, run: &Tree) -> io::Result<()> {
        run.replace(FILE.as_ref(), &serde_json::to_vec(self)?)
    }

    fn resume(&mut self, earlier: Self, run_dir: &Path, run: &Rc<Tree>) -> Result<()> {
        let (directory, home) = (earlier.working_dir.path(), earlier.home.path());
        let has_overlay = launch::has_written(run).cannot(format_args!("read {}", show(run_dir)))?;
        let has_sub_agents = run.names_if_any("sub".as_ref()).is_ok_and(|names| !names.is_empty());
        if (has_overlay || has_sub_agents) && directory != self.working_dir.path() || home != self.home.path()
        {
            return Err(error!("the run with this name worked in {directory}, with the home {home}")
                .remedy("resume it there, or choose another --name"));
        }
        let has_commits = run.names_if_any(Kind::Repository.directory()).is_ok_and(|names| !names.is_empty());
        if let Some(repository) =
            earlier.repository.as_ref().filter(|it| has_commits && self.repository.as_ref() != Some(it))
        {
            return Err(error!(
                "the run with this name holds changes to the repository {}",
                repository.path()
            )
            .remedy("resume it with the same options, or choose another --name"));
        }
        // Its bases are those of the earlier launch, and this is the last moment that tells them by it.
        let noted = if has_overlay { launch::note_bases(run_dir, run, &earlier).map(drop) } else { Ok(()) };
        noted
            .and_then(|()| ledger::drop_prepared(run))
            .cannot(format_args!("note the bases in {}", show(run_dir)))?;
        self.started = earlier.started;
        self.hidden = Marks::new(&self.hidden.mask().union(&earlier.hidden.mask()));
        self.protected = Marks::new(&self.protected.mask().union(&earlier.protected.mask()));
        self.alerts = union(&self.alerts, &earlier.alerts);
        self.alert_patterns = union(&self.alert_patterns, &earlier.alert_patterns);
        Ok(())
    }

    pub(super) fn is_old(&self) -> bool {
        self.format < FORMAT
    }

    /// For a run whose bases are in the present ledger. An older binary would take that for stray work.
    pub(super) fn migrate(&self, run: &Tree) -> io::Result<()> {
        Self { format: FORMAT, ..self.clone() }.replace(run)
    }

    /// Makes its guards hold where `moved` says that their paths are now.
    pub(super) fn relocate(&mut self, moved: &impl Fn(RealPath) -> RealPath) {
        let anchors = self.alert_patterns.iter_mut().flat_map(|(anchor, _)| anchor);
        for path in self.alerts.iter_mut().chain(anchors).chain([&mut self.working_dir]) {
            *path = Bytes::new(&*moved(path.path()));
        }
        for marks in [&mut self.hidden, &mut self.protected] {
            let mut there: Vec<_> = marks.0.iter().map(|(path, on)| (moved(path.path()), *on)).collect();
            there.sort();
            let there = Marks(there.iter().map(|(path, on)| (Bytes::new(&**path), *on)).collect());
            *marks = Marks::new(&marks.mask().union(&there.mask()));
        }
    }

    /// Just enough to list a run by, for a record that a sandbox could have made huge.
    pub(super) fn abridged(self) -> Self {
        let cut = |text: &OsStr| Bytes::new(OsStr::from_bytes(&text.as_bytes()[..text.len().min(1024)]));
        let path = |path: &Bytes| {
            if path.as_ref().len() < libc::PATH_MAX as usize { path.clone() } else { Bytes::new("") }
        };
        Self {
            profiles: self.profiles.iter().take(16).map(|name| name.chars().take(256).collect()).collect(),
            command: self.command.iter().take(64).map(|word| cut(word.as_ref())).collect(),
            home: Bytes::new(""),
            working_dir: path(&self.working_dir),
            repository: self.repository.as_ref().map(path),
            hidden: Marks(Vec::new()),
            protected: Marks(Vec::new()),
            alerts: Vec::new(),
            alert_patterns: Vec::new(),
            logs: Vec::new(),
            scratch: Vec::new(),
            ..self
        }
    }

    /// The record of the run at `place` in `tree`. A run that was killed early may have none, or
    /// half of one.
    pub(super) fn read(tree: &Tree, place: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Head {
            format: u64,
        }
        let mut bytes = Vec::new();
        match tree.file(&place.join(FILE)).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(cause) => return Err(error!("cannot read the run's {FILE}: {}", reason(cause))),
            Ok(_) => {}
        }
        match serde_json::from_slice(&bytes) {
            Ok(Head { format }) if format > FORMAT.into() => {
                Err(error!("the run is stored in format {format}, and this sandbox-run knows only {FORMAT}")
                    .remedy("use the newer sandbox-run that made it"))
            }
            _ => Ok(serde_json::from_slice(&bytes).ok()),
        }
    }
}

fn union<T: Clone + Ord>(one: &[T], other: &[T]) -> Vec<T> {
    one.iter().chain(other).cloned().collect::<BTreeSet<_>>().into_iter().collect()
}

/// A path or an argument: a string if it is UTF-8, else an array of bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Bytes {
    Text(String),
    Raw(Vec<u8>),
}

impl Bytes {
    fn new(text: &(impl AsRef<OsStr> + ?Sized)) -> Self {
        text.as_ref().to_owned().into_string().map_or_else(|raw| Self::Raw(raw.into_vec()), Self::Text)
    }

    pub fn path(&self) -> RealPath {
        RealPath::new(self.as_ref())
    }
}

impl AsRef<OsStr> for Bytes {
    fn as_ref(&self) -> &OsStr {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Raw(bytes) => OsStr::from_bytes(bytes),
        }
    }
}

/// A [`Mask`], parents first. False lifts the restriction.
#[derive(Clone, Serialize, Deserialize)]
pub struct Marks(Vec<(Bytes, bool)>);

impl Marks {
    fn new(mask: &Mask) -> Self {
        Self(mask.marks().iter().map(|(path, mark)| (Bytes::new(&**path), mark.on)).collect())
    }

    pub fn mask(&self) -> Mask {
        let mut mask = Mask::default();
        self.0.iter().for_each(|(path, on)| mask.set(path.path(), *on, Source::rule("the run's record")));
        mask
    }
}
