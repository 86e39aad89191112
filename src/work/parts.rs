//! A kept run and the runs of its sub-agents, each with its layers.
//!
//! A sandbox could write all that is under `sub`. So a sub-agent's record is believed only where it names a
//! place that the top run could write in itself.

use std::path::{Path, PathBuf};

use super::layer::{Kind, Site};
use super::record::{self, Record};
use super::remove::DOOMED;
use super::tree::{Time, Tree};
use super::{format1, git, history, ledger};
use crate::paths::RealPath;
use crate::policy::places::Places;
use crate::text::show;

const MAX_LEVELS: usize = 32;

/// Ours, and no work.
const BOOKKEEPING: [&str; 11] = [
    crate::store::denials::FILE,
    record::FILE,
    "record.new",
    ledger::DIRECTORY,
    format1::FILE,
    format1::NEW_FILE,
    "socket",
    "carried",
    "copies",
    "in-use",
    "work",
];

pub struct Part {
    /// `NAME`, or `PARENT/NAME`.
    pub id: String,
    /// In the top run's directory.
    pub place: PathBuf,
    pub record: Option<Record>,
    /// Overlays first.
    pub sites: Vec<Site>,
    /// What belongs nowhere, or cannot be read. Only `discard` removes it.
    pub strays: Vec<PathBuf>,
}

impl Part {
    pub fn is_empty(&self) -> bool {
        self.sites.is_empty() && self.strays.is_empty()
    }
}

/// Parents come first.
pub fn find(places: &Places, run: &Tree, name: &str, record: Option<&Record>) -> Vec<Part> {
    let mut search = Search {
        run,
        home: record.map_or_else(|| places.home.real.clone(), |record| record.home.path()),
        tmp: places.tracer.trace(&RealPath::new("/"), "/tmp").real,
        top: record,
        parts: Vec::new(),
    };
    search.visit(name.to_owned(), PathBuf::new(), record.cloned(), 0);
    search.parts
}

/// The working directory's comes first.
pub fn overlays(record: &Record) -> Vec<Site> {
    let project = (Kind::Project, record.working_dir.path());
    let repository = record.repository.as_ref().map(|path| (Kind::Repository, path.path()));
    let sites = [project].into_iter().chain(repository);
    sites.map(|(kind, target)| site(kind, &target, record.launched(), None)).collect()
}

fn site(kind: Kind, target: &RealPath, launched: Time, working_dir: Option<RealPath>) -> Site {
    Site { kind, target: target.clone(), recorded_target: target.clone(), launched, working_dir }
}

struct Search<'a> {
    run: &'a Tree,
    home: RealPath,
    tmp: RealPath,
    top: Option<&'a Record>,
    parts: Vec<Part>,
}

impl Search<'_> {
    fn visit(&mut self, id: String, place: PathBuf, record: Option<Record>, level: usize) {
        let mut part = Part { id, place, record, sites: Vec::new(), strays: Vec::new() };
        let mut overlays = part.record.as_ref().map(overlays).unwrap_or_default();
        overlays
            .retain(|site| self.run.has_directory(&part.place.join(site.kind.directory())).unwrap_or(false));
        if level > 0 && !overlays.iter().all(|site| self.is_within_top(site)) {
            overlays.clear();
        }
        let has_overlay = |kind| overlays.iter().any(|site| site.kind == kind);
        let is_empty = |place: &Path| self.run.names_if_any(place).is_ok_and(|names| names.is_empty());
        let (working_dir, launched) =
            (self.top.map(|it| it.working_dir.path()), self.top.map(Record::launched));
        let rescued = |kind, target| site(kind, target, launched.unwrap_or_default(), working_dir.clone());
        let (mut children, root) = (Vec::new(), RealPath::new("/"));
        for place in self.list(&part.place, &mut part.strays) {
            match place.file_name().and_then(|name| name.to_str()).unwrap_or_default() {
                name if BOOKKEEPING.contains(&name) => {}
                _ if self.run.names(&place).is_ok_and(|names| names.is_empty()) => {}
                "home" => part.sites.push(rescued(Kind::Home, &self.home)),
                "tmp" => part.sites.push(rescued(Kind::Tmp, &self.tmp)),
                "held" => part.sites.push(rescued(Kind::Held, &root)),
                "upper" if has_overlay(Kind::Project) => {}
                "repository" if has_overlay(Kind::Repository) || is_empty(&place.join("upper")) => {}
                "sub" if level < MAX_LEVELS => children = self.children(&place, &mut part.strays),
                _ => part.strays.push(place),
            }
        }
        if !overlays.iter().all(|site| is_empty(&part.place.join(site.kind.directory()))) {
            part.sites.splice(..0, overlays);
        }
        let parent = part.id.clone();
        self.parts.push(part);
        for place in children {
            let id = format!("{parent}/{}", show(place.file_name().unwrap_or_default()));
            let record = Record::read(self.run, &place).ok().flatten().map(Record::abridged);
            self.visit(id, place, record, level + 1);
        }
    }

    fn is_within_top(&self, site: &Site) -> bool {
        let Some(top) = self.top.filter(|top| top.is_writable) else { return false };
        let in_git =
            site.target.strip_prefix(top.working_dir.path()).ok().map(|it| git::git_directory(it).is_some());
        match site.kind {
            Kind::Repository => {
                in_git == Some(true) || top.repository.as_ref().is_some_and(|it| it.path() == site.target)
            }
            _ => in_git == Some(false),
        }
    }

    fn children(&self, store: &Path, strays: &mut Vec<PathBuf>) -> Vec<PathBuf> {
        let mut children = Vec::new();
        for group in self.list(store, strays).into_iter().filter(|group| !group.ends_with(history::DIRECTORY))
        {
            if !["kept", "runs", "sessions"].iter().any(|name| group.ends_with(name)) {
                strays.push(group);
                continue;
            }
            for child in self.list(&group, strays) {
                if self.run.directory(&child).is_err() {
                    strays.push(child);
                } else if !child
                    .file_name()
                    .unwrap_or_default()
                    .as_encoded_bytes()
                    .starts_with(DOOMED.as_bytes())
                {
                    children.push(child);
                }
            }
        }
        children
    }

    fn list(&self, place: &Path, strays: &mut Vec<PathBuf>) -> Vec<PathBuf> {
        let names = self.run.names(place).inspect_err(|_| strays.push(place.to_owned()));
        names.unwrap_or_default().iter().map(|name| place.join(name)).collect()
    }
}
