//! Guarding the files of the built-in lists that `git status` would not show, also while they are absent.
//!
//! A mount needs something to cover. Removing what has appeared when the run ends would not do, because
//! nothing tells a file that the command made from one that the host made. So an absent path gets a
//! placeholder, which [`crate::store`] makes and removes.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::guards::{Guard, Guards, Match};
use super::ignored::{Ignored, Status};
use super::trace::{Trace, Tracer};
use super::{Access, Policy, Source, Verdict, glob};
use crate::paths::{PathMap, RealPath, Tree};

/// The name of the [`Shape::Targets`] directory.
pub const TARGETS: &str = ".sandbox-run-absent";

/// What stands in for an absent path, such that the host's tools do as they would without it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Directory,
    EmptyFile,
    EmptyObject,
    /// A link that leads nowhere, for a file whose mere presence may matter: an empty `.env` would be
    /// loaded in place of one further up. The host can write through it.
    Link,
    /// The directory that such links lead into. It is read-only inside, and git ignores it.
    Targets,
    /// A `.gitignore` that ignores only itself.
    IgnoreFile,
}

impl Shape {
    fn of(path: &Path, is_directory: bool) -> Self {
        match path.file_name().unwrap_or_default().as_bytes() {
            _ if is_directory => Self::Directory,
            // Tools rewrite these, and some refuse to do that through a link.
            b"settings.json" | b"settings.local.json" | b"daemon.json" => Self::EmptyObject,
            // aider fails at a link that leads nowhere, inside and on the host.
            b".aider.conf.yml" => Self::EmptyObject,
            b"config.toml" => Self::EmptyFile,
            _ => Self::Link,
        }
    }

    pub fn text(self) -> &'static [u8] {
        match self {
            Self::EmptyObject => b"{}\n",
            Self::Targets => b"*\n",
            Self::IgnoreFile => b".gitignore\n",
            Self::Directory | Self::EmptyFile | Self::Link => b"",
        }
    }
}

/// What the [`Shape::Link`] at `path` holds.
pub fn link_target(path: &Path) -> PathBuf {
    Path::new(TARGETS).join(path.file_name().unwrap_or_default())
}

/// Makes a trace that ends in another run's placeholder link what it would be without that. Returns
/// where the link leads, if `guard` must hold there too for what the host writes through it.
pub(super) fn see_through(trace: &mut Trace, guard: Guard) -> Option<RealPath> {
    let (link, _) = trace.links.pop_if(|(link, target)| *target == link_target(link))?;
    let is_needed = guard == Guard::Hide || trace.found.is_ok() && !guard.lifts();
    trace.found = Err(std::io::ErrorKind::NotFound.into());
    Some(std::mem::replace(&mut trace.real, link)).filter(|_| is_needed)
}

/// Protects the built-in `alert` paths that git ignores. Returns the protected paths that may get a
/// placeholder, because `git status` would not show that either.
pub(super) fn protect_unseen(
    matches: &mut [Match<'_>],
    git: &mut Ignored<'_>,
    tracer: &Tracer,
) -> PathMap<Shape> {
    let mut shapes = PathMap::new();
    let lifts = matches.iter().filter(|matched| matched.entry.guard == Guard::Unprotect);
    let lifts: Vec<_> = lifts.flat_map(|matched| &matched.traces).map(|trace| trace.real.clone()).collect();
    for Match { entry, anchor, traces, also } in matches {
        let (pattern, is_in_checkout) = (entry.pattern.as_bytes(), entry.anchor.is_none());
        let applies = entry.guard == Guard::Protect || entry.guard == Guard::Alert && is_in_checkout;
        if !applies || !entry.source.is_built_in_profile() || pattern.starts_with(b".git/") {
            continue;
        }
        let would_be_ignored = entry.guard == Guard::Protect
            && is_in_checkout
            && traces.iter().any(|trace| git.would_ignore(anchor, &trace.real));
        let mut status = |path: &RealPath, is_directory| match is_in_checkout && path.is_below(anchor) {
            true => git.status(anchor, path, is_directory),
            false => git.status(&path.join(".."), path, is_directory),
        };
        // A Python environment is often called that, and no agent loads a directory.
        traces.retain(|trace| pattern != b".env" || !matches!(trace.found, Ok(FileType::Directory)));
        for trace in traces {
            let is_directory = trace.found.as_ref().map_or(pattern.ends_with(b"/"), |found| found.is_dir());
            let own = status(&trace.real, is_directory);
            if entry.guard == Guard::Alert {
                let links = trace.links.iter().map(|(link, _)| link);
                let links =
                    links.filter(|link| own == Status::Ignored || status(link, false) == Status::Ignored);
                let unseen = links.chain((own == Status::Ignored).then_some(&trace.real));
                also.extend(unseen.map(|path| (Guard::Protect, path.clone())));
            }
            // One empty directory serves all that are listed in it. Claude Code needs to write in its own.
            let parent = trace.real.join("..");
            if own == Status::Ignored
                && is_in_checkout
                && trace.is_missing()
                && parent.is_below(anchor)
                && !tracer.is_known_directory(&parent)
                && !parent.ends_with(".claude")
                && !lifts.iter().any(|lift| lift.starts_with(&parent))
                && status(&parent, true) == Status::Ignored
            {
                also.push((Guard::Protect, parent.clone()));
                shapes.insert(parent, Shape::Directory);
                continue;
            }
            let may_stand_in = match own {
                Status::Ignored => true,
                _ if entry.guard == Guard::Alert => false,
                // Git lists no empty directory.
                Status::Shown => is_directory,
                Status::NoRepository if !is_in_checkout || tracer.is_known_directory(&parent) => true,
                // It may be about to become a repository, by `git init` or by a clone into it.
                Status::NoRepository => {
                    would_be_ignored
                        && std::fs::read_dir(tracer.locate(anchor))
                            .is_ok_and(|mut names| names.next().is_some())
                }
            };
            // One that exists may be another run's placeholder, which must then last as long as ours.
            let shape = Shape::of(&trace.real, is_directory);
            if may_stand_in
                && !glob::is_pattern(&entry.pattern)
                && (trace.is_missing() || trace.found.is_ok() && shape != Shape::Link)
            {
                shapes.insert(trace.real.clone(), shape);
            }
        }
    }
    shapes
}

/// Drops the paths that a later layer has unprotected, and protects the directories that links lead into.
pub(super) fn settle(mut shapes: PathMap<Shape>, guards: &mut Guards) -> PathMap<Shape> {
    let Guards { hidden, protected, .. } = guards;
    shapes.retain(|path, _| protected.holds(path).is_some());
    let links: Vec<_> =
        shapes.iter().filter(|(_, shape)| **shape == Shape::Link).map(|it| it.0.clone()).collect();
    for link in links {
        let targets = link.join("..").join(TARGETS);
        // This run makes no link for a path that it hides, but a later one may.
        if let Some(source) = hidden.marks().get(&link).filter(|it| it.on).map(|it| it.source.clone()) {
            hidden.set(link.join("..").join(link_target(&link)), true, source);
        }
        if let Some(source) = protected.holds(&link).map(|(_, source)| source.clone()) {
            protected.set(targets.clone(), true, source);
            shapes.insert(targets, Shape::Targets);
        }
    }
    shapes
}

/// The placeholders that a run of `policy` needs, with the directories on the way, in the order to make them.
pub fn needed(policy: &Policy) -> Vec<(RealPath, Shape)> {
    let mut needed = PathMap::new();
    for (path, shape) in &policy.options.placeholders {
        // A directory above it may be protected as a whole.
        let Verdict::Protected(at, _) = policy.verdict(path) else { continue };
        let (path, shape) = (at, if at == path { shape } else { &Shape::Directory });
        // What goes to an overlay is held back, and `apply` leaves a protected path out.
        let could_be_made =
            policy.verdict(&path.join("..")).access() == Some(Access::Write) && !policy.holds_back(path);
        if let Some((grant, _)) = policy.authority.grants.covering(path).filter(|_| could_be_made) {
            let above =
                path.ancestors().skip(1).take_while(|above| *above != &**grant && above.starts_with(grant));
            needed.extend(above.map(|above| (RealPath::new(above), Shape::Directory)));
            needed.insert(path.clone(), *shape);
            // opencode writes this file if it is missing, and does not start if that fails.
            if path.ends_with(".opencode") {
                needed.insert(path.join(".gitignore"), Shape::EmptyFile);
            }
        }
    }
    needed.extend(opencodes_directories(policy).map(|path| (path.join(".gitignore"), Shape::IgnoreFile)));
    let mut needed: Vec<_> = needed.into_iter().collect();
    needed.sort_by_key(|(_, shape)| *shape == Shape::Link);
    needed
}

/// opencode writes a `.gitignore` in its directories of settings too, which are read-only.
fn opencodes_directories(policy: &Policy) -> impl Iterator<Item = &RealPath> {
    let source = Source::Profile("opencode".into());
    let grants = policy.authority.grants.iter();
    let shown = grants.filter(move |(_, grant)| grant.access == Access::Read && grant.source == source);
    let has_settings =
        |path: &RealPath| ["opencode.json", "opencode.jsonc"].iter().any(|it| path.join(it).exists());
    shown.map(|(path, _)| path).filter(move |path| path.ends_with("opencode") || has_settings(path))
}
