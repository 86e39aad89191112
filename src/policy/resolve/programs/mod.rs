//! `paths.programs`: directories of programs, such as those of `PATH`, and what those programs need.
//!
//! Nobody has named these paths, so each is judged before it is granted, and none fails a launch.

mod layout;
mod script;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::FileType;
use std::path::Path;

use rustix::fs::CWD;

use super::Resolver;
use super::projects::{Projects, has_version};
use crate::error::Result;
use crate::paths::{RealPath, Tree};
use crate::policy::trace::Trace;
use crate::policy::{Access, Grant, Role, Source, glob};
use crate::text::show;

/// Each is a mount, and makes every launch longer.
const MAX_GRANTS: usize = 200;
/// In one directory.
const MAX_SCRIPTS: usize = 500;

const IS_PROJECT: &str = "it is a project, or a part of one";

/// The programs of a distribution need nothing outside it, and are too many to look at. A snap needs its daemon.
const DISTRIBUTION: &[&str] =
    &["/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/games", "/nix/store", "/gnu/store", "/snap/bin"];

impl Resolver<'_> {
    pub(super) fn programs(&mut self) -> Result<()> {
        let mut lists = Vec::new();
        for layer in self.layers {
            for text in &layer.profile.paths.programs {
                let source = layer.source("");
                // It leads elsewhere for another caller, so policies are also compared by it as it is written.
                self.policy.options.unmet.add_entry(&text.0, Access::Read, &source);
                match self.misdirected(&text.0) {
                    Some(why) => self.policy.skip(show(&text.0), why, &source),
                    None => lists.extend(self.expand_path(text, &source)?.map(|list| (list.text, source))),
                }
            }
        }
        let projects = self.projects();
        let mut search =
            Search { resolver: self, projects, source: Source::parent(), seen: BTreeSet::new(), granted: 0 };
        for (list, source) in lists {
            search.source = source;
            std::env::split_paths(&list).for_each(|entry| search.entry(&entry));
        }
        Ok(())
    }
}

struct Search<'a, 'b> {
    resolver: &'a mut Resolver<'b>,
    projects: Projects<'b>,
    source: Source,
    seen: BTreeSet<RealPath>,
    granted: usize,
}

type Listing = Vec<(OsString, FileType)>;

impl Search<'_, '_> {
    fn entry(&mut self, entry: &Path) {
        // A relative entry is in the project. The ones that we add ourselves are in its caches.
        let is_added = self.resolver.policy.authority.variables.path.iter().any(|added| added == entry);
        if entry.is_relative()
            || is_added
            || is_distributions(&RealPath::new(entry))
            || self.is_windows(entry)
        {
            return;
        }
        let trace = self.resolver.places.tracer.trace(&RealPath::new("/"), entry);
        if trace.found.as_ref().is_ok_and(|found| found.is_dir()) && self.admit(entry, &trace) {
            if let Err(why) = self.directory(&trace.real) {
                return self.refuse(entry, &trace.real, why);
            }
            self.keep_links(trace);
        }
    }

    /// WSL adds Windows' own directories, which are slow to list, and whose programs cannot run inside.
    fn is_windows(&self, entry: &Path) -> bool {
        let drive = entry.strip_prefix("/mnt").ok().and_then(|rest| rest.iter().next());
        drive.is_some_and(|name| name.len() == 1)
            && self.resolver.places.variable("WSL_DISTRO_NAME").is_some()
    }

    /// Shows a directory of programs and all that they need.
    fn directory(&mut self, directory: &RealPath) -> std::result::Result<(), &'static str> {
        if is_distributions(directory) || !self.seen.insert(directory.clone()) {
            return Ok(());
        }
        let (listing, name) = (self.list(directory), directory.file_name().unwrap_or_default());
        if !self.is_shown(directory) {
            let is_top = self.projects.around(directory).is_some_and(|top| top == *directory);
            if is_top && !layout::is_for_programs(name) {
                return Err(IS_PROJECT);
            }
            if self.resolver.policy.authority.working_dir.value.starts_with(directory) {
                return Err("it holds projects");
            }
            if !listing
                .iter()
                .any(|(name, kind)| kind.is_symlink() || self.is_executable(&directory.join(name)))
            {
                return Err("it holds no program");
            }
            self.grant(directory);
            self.hide_secrets(directory, &listing);
        }
        let prefix = directory.join("..");
        // Whoever granted the directory around it knows what its scripts need.
        let is_whole = self.is_shown(&prefix);
        if !is_whole && layout::is_for_programs(name) {
            self.installation(&prefix);
        }
        let links = listing.iter().filter(|(_, kind)| kind.is_symlink());
        for link in links.map(|(name, _)| directory.join(name)) {
            // Most lead to a neighbour, which the text of the link is enough to tell.
            if link.read_link().is_ok_and(|target| !self.is_shown(&directory.join_or_replace(target))) {
                self.program(&link, false);
            }
        }
        let files = listing.iter().filter(|(_, kind)| kind.is_file() && !is_whole);
        files.take(MAX_SCRIPTS).for_each(|(name, _)| self.script(&directory.join(name)));
        Ok(())
    }

    /// Shows the program that a link or a script leads to. Code for an interpreter need not be executable.
    fn program(&mut self, named: &Path, is_code: bool) {
        let trace = self.resolver.places.tracer.trace(&RealPath::new("/"), named);
        let (program, directory) = (trace.real.clone(), trace.real.join(".."));
        if !trace.found.as_ref().is_ok_and(|found| found.is_file()) || !self.admit(named, &trace) {
            return;
        }
        let is_program = is_code && script::is_code(&program) || self.is_executable(&program);
        if !is_program || layout::looks_secret(program.file_name().unwrap_or_default(), true) {
            return self.refuse(named, &program, format_args!("it leads to {program}, which is no program"));
        }
        self.keep_links(trace);
        if self.is_shown(&program) {
            return;
        }
        // Of a project, nothing but the program itself is shown.
        if self.projects.around(&directory).is_none() {
            let name = directory.file_name().unwrap_or_default();
            if let Some(packages) = program.ancestors().filter(|above| above.ends_with("node_modules")).last()
            {
                self.part(&RealPath::new(packages));
            } else if !layout::is_for_programs(name) && !has_version(name) {
                self.installation(&directory);
            } else if self.resolver.exposure(&directory).is_none() {
                // If that is refused, the program is still shown alone.
                let _ = self.directory(&directory);
            }
        }
        if !self.is_shown(&program) {
            self.grant(&program);
            self.script(&program);
        }
    }

    fn script(&mut self, path: &RealPath) {
        let is_small =
            |stat: rustix::fs::Stat| stat.st_size as u64 <= script::MAX_BYTES && stat.st_mode & 0o111 != 0;
        if !self.resolver.places.tracer.lstat(path).is_ok_and(is_small) {
            return;
        }
        let Ok((text, _)) = crate::file::read_regular(CWD, path, script::MAX_BYTES) else { return };
        for program in script::runs(&text, &path.join(".."), &self.resolver.places.home.real) {
            let place = RealPath::new(&program);
            if self.is_shown(&place) || is_distributions(&place) {
                continue;
            }
            match self.projects.may_have_written(path) {
                true => {
                    self.refuse(&program, &place, format_args!("a sandbox can write {path}, which runs it"))
                }
                false => self.program(&program, script::is_code(&program)),
            }
        }
    }

    /// Shows the parts of the installation at `prefix`.
    fn installation(&mut self, prefix: &RealPath) {
        let places = self.resolver.places;
        if places.sensitivity(prefix, &self.resolver.key_stores).is_some() || places.holds_documents(prefix) {
            return;
        }
        let listing = self.list(prefix);
        let matching = |pattern: &'static str| {
            let (first, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
            let names = listing.iter().filter(move |(name, _)| glob::matches(first.as_ref(), name));
            let paths = names.map(move |(name, _)| prefix.join(name).join(rest));
            paths.filter(move |path| rest.is_empty() || path.exists())
        };
        let is_marked = |marks: &[&'static str]| marks.iter().any(|mark| matching(mark).next().is_some());
        let marked =
            layout::MARKED_PARTS.iter().filter(|(marks, _)| is_marked(marks)).flat_map(|(_, parts)| *parts);
        let is_one_tools = || places.is_hidden_in_home(prefix) && self.resolver.exposure(prefix).is_none();
        let hidden = if is_one_tools() { layout::HIDDEN_DIRECTORY_PARTS } else { &[] };
        let parts =
            layout::USUAL_PARTS.iter().chain(marked).chain(hidden).flat_map(|pattern| matching(pattern));
        let parts: Vec<_> =
            parts.filter(|part| !self.is_shown(part) && self.resolver.exposure(part).is_none()).collect();
        if !parts.is_empty() && self.projects.around(prefix).is_none() {
            parts.iter().for_each(|part| self.part(part));
        }
    }

    fn part(&mut self, part: &RealPath) {
        let trace = self.resolver.places.tracer.trace(&RealPath::new("/"), part);
        let is_plain = trace.found.as_ref().is_ok_and(|found| found.is_dir() || found.is_file());
        if !is_plain || !self.admit(part, &trace) {
            return;
        }
        let real = trace.real.clone();
        // A manifest tells nothing here: Go's own `src` has one.
        let is_project =
            || self.projects.is_checkout(&real) || self.projects.around(&real.join("..")).is_some();
        if !self.is_shown(&real) && is_project() {
            return self.refuse(part, &real, IS_PROJECT);
        }
        self.keep_links(trace);
        if part.ends_with("bin") {
            // One without programs is not missed.
            let _ = self.directory(&real);
        } else if !self.is_shown(&real) {
            self.grant(&real);
        }
    }

    /// Whether `trace` leads by trusted links to what is shown already, or is harmless to show.
    fn admit(&mut self, named: &Path, trace: &Trace) -> bool {
        let real = &trace.real;
        // A parent's own directories are on its PATH, and are not the host's.
        if self.resolver.parent.is_some_and(|parent| parent.verdict(real).access().is_none()) {
            return false;
        }
        let is_shown = self.is_shown(real);
        let exposure = || self.resolver.exposure(real).map(|what| format!("{real} is {what}"));
        match self.projects.planted_link(trace).or_else(|| if is_shown { None } else { exposure() }) {
            Some(_) if is_shown => false,
            Some(why) => {
                self.refuse(named, real, why);
                false
            }
            None => true,
        }
    }

    /// Hides what is at the top of a directory of programs and looks like a secret, or is a project.
    fn hide_secrets(&mut self, directory: &RealPath, listing: &Listing) {
        let tracer = &self.resolver.places.tracer;
        let is_private = |path: &RealPath| tracer.lstat(path).is_ok_and(|stat| stat.st_mode & 0o077 == 0);
        // Under a strict umask every file is private, and that tells nothing.
        let modes_tell = !is_private(directory);
        for (name, kind) in listing.iter().filter(|(_, kind)| !kind.is_symlink()) {
            let (path, name): (_, &OsStr) = (directory.join(name), name);
            let is_program = kind.is_file() && self.is_executable(&path);
            let is_secret = layout::looks_secret(name, is_program)
                || !is_program && modes_tell && is_private(&path)
                || kind.is_dir() && self.projects.around(&path).is_some_and(|top| top == path);
            if is_secret && self.resolver.policy.authority.grants.within(&path).next().is_none() {
                self.resolver.beside_programs.push(path);
            }
        }
    }

    fn list(&self, directory: &RealPath) -> Listing {
        let mut listing = self.resolver.places.tracer.children(directory).unwrap_or_default();
        listing.sort_by(|a, b| a.0.cmp(&b.0));
        listing
    }

    fn is_executable(&self, path: &RealPath) -> bool {
        let mode = self.resolver.places.tracer.lstat(path).map_or(0, |stat| stat.st_mode);
        mode & libc::S_IFMT == libc::S_IFREG && mode & 0o111 != 0
    }

    fn is_shown(&self, path: &RealPath) -> bool {
        self.resolver.policy.verdict(path).access().is_some()
    }

    fn grant(&mut self, path: &RealPath) {
        self.granted += 1;
        if self.granted > MAX_GRANTS {
            return self.refuse(path, path, format_args!("programs get at most {MAX_GRANTS} grants"));
        }
        let grant = Grant { access: Access::Read, role: Role::Home, source: self.source.clone() };
        self.resolver.policy.authority.grants.insert(path.clone(), grant);
    }

    fn keep_links(&mut self, trace: Trace) {
        let unseen: Vec<_> = trace.links.into_iter().filter(|(link, _)| !self.is_shown(link)).collect();
        self.resolver.policy.authority.links.extend(unseen);
    }

    fn refuse(&mut self, named: &Path, real: &RealPath, why: impl std::fmt::Display) {
        let flag = self.resolver.places.flag_for(real, Access::Read);
        let reason = format!("no grant for programs: {why}; if you mean it, add: {flag}");
        self.resolver.policy.skip(show(named), reason, &self.source);
    }
}

fn is_distributions(path: &RealPath) -> bool {
    DISTRIBUTION.iter().any(|tree| path.starts_with(tree))
}
