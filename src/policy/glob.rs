//! Expanding `*`, `?`, `[...]` and `**` against the file system.
//!
//! All patterns share one walk. Each directory is visited with the set of places that the patterns have
//! reached in it, so the work is bounded by the files times the patterns' parts, however those repeat.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use rustix::fs::FileType;

use super::trace::{Links, Trace, Tracer, is_locked_by_caller};
use crate::error::{Cannot, Result, error};
use crate::paths::{PathMap, RealPath};
use crate::text::show;

pub fn is_pattern(text: &OsStr) -> bool {
    text.as_bytes().iter().any(|byte| b"*?[".contains(byte))
}

/// A name always matches itself, so `app/[id]` needs no escaping. `*` matches a leading dot too.
pub fn matches(pattern: &OsStr, name: &OsStr) -> bool {
    match pattern.as_bytes() {
        // Each of the caller's variables is compared with dozens of these.
        [b'*', end @ ..] if end.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_') => {
            name.as_bytes().ends_with(end)
        }
        bytes => pattern == name || is_pattern(pattern) && wildmatch(bytes, name.as_bytes()),
    }
}

/// As git matches, but `*` matches a slash too.
pub fn wildmatch(pattern: &[u8], text: &[u8]) -> bool {
    gix_glob::wildmatch(pattern.into(), text.into(), gix_glob::wildmatch::Mode::empty())
}

pub type DirectoryFilter<'a> = &'a dyn Fn(&RealPath) -> bool;

/// Where `pattern` leads from `start`. A plain path is returned whether or not it exists.
pub fn expand(
    tracer: &Tracer,
    start: &RealPath,
    pattern: &Path,
    descends: DirectoryFilter<'_>,
) -> Result<Vec<Trace>> {
    Ok(expand_all(tracer, &[(start, pattern)], descends)?.swap_remove(0))
}

/// As [`expand`], for each of `patterns`.
pub fn expand_all(
    tracer: &Tracer,
    patterns: &[(&RealPath, &Path)],
    descends: DirectoryFilter<'_>,
) -> Result<Vec<Vec<Trace>>> {
    let mut walk = Walk {
        tracer,
        descends,
        parts: Vec::new(),
        pending: PathMap::new(),
        followed: HashSet::new(),
        found: patterns.iter().map(|_| Vec::new()).collect(),
    };
    for (index, (start, pattern)) in patterns.iter().enumerate() {
        if is_pattern(pattern.as_os_str()) {
            walk.add(index, start, pattern)?;
        } else {
            walk.found[index].push(tracer.trace(start, pattern));
        }
    }
    // A directory sorts before those below it, so every pattern has arrived when its turn comes.
    while let Some((directory, positions)) = walk.pending.pop_first() {
        walk.visit(&directory, positions)?;
    }
    for ((_, pattern), found) in patterns.iter().zip(&walk.found) {
        // `[user-id]` may be a file's real name, so a backward range is an error only if nothing matched.
        if found.is_empty() && tracer.is_whole() && has_backward_range(pattern.as_os_str()) {
            return Err(error!(
                "the glob {} has a range that runs backwards, so it matches nothing",
                show(pattern)
            ));
        }
    }
    Ok(walk.found)
}

#[derive(Clone, Copy)]
enum Part<'a> {
    AnyDepth,
    /// With the [`byte_set`] that a name needs if it is to match.
    Name(&'a OsStr, u128),
    /// The pattern of this index has matched.
    End(usize),
}

/// How far a pattern has come.
#[derive(Clone)]
struct Position {
    /// Its next part, in [`Walk::parts`].
    part: usize,
    links: Rc<Links>,
}

struct Walk<'a> {
    tracer: &'a Tracer,
    descends: DirectoryFilter<'a>,
    /// Those of all patterns, one after the other.
    parts: Vec<Part<'a>>,
    pending: PathMap<Vec<Position>>,
    /// Each link, with the part that came after it. Links can lead back to what was visited.
    followed: HashSet<(std::ffi::OsString, usize)>,
    found: Vec<Vec<Trace>>,
}

impl<'a> Walk<'a> {
    fn add(&mut self, index: usize, start: &RealPath, pattern: &'a Path) -> Result<()> {
        let mut names: Vec<&OsStr> = pattern.iter().collect();
        // `dir/**` becomes `dir`, which covers the same files with one mount.
        while names.pop_if(|last| *last == "**").is_some() {}
        names.dedup_by(|a, b| *a == "**" && *b == "**");
        let first = Position { part: self.parts.len(), links: Rc::default() };
        let part =
            |name: &'a OsStr| if name == "**" { Part::AnyDepth } else { Part::Name(name, required_by(name)) };
        self.parts.extend(names.into_iter().map(part).chain([Part::End(index)]));
        self.arrive(self.tracer.trace(start, ""), first)
    }

    fn visit(&mut self, directory: &RealPath, mut positions: Vec<Position>) -> Result<()> {
        // `**` may stand for no directory at all.
        let is_any_depth = |parts: &[Part<'_>], at: &Position| matches!(parts[at.part], Part::AnyDepth);
        let skipping = positions.iter().filter(|at| is_any_depth(&self.parts, at)).map(Position::next);
        positions.extend(skipping.collect::<Vec<_>>());
        positions.sort_by_key(|at| at.part);
        positions.dedup_by(Position::absorb);

        let deeper: Vec<_> = positions.iter().filter(|at| is_any_depth(&self.parts, at)).cloned().collect();
        let mut wanted = Vec::new();
        for at in &positions {
            let Part::Name(name, required) = self.parts[at.part] else { continue };
            let is_after_any_depth = at.part > 0 && matches!(self.parts[at.part - 1], Part::AnyDepth);
            if is_pattern(name) || is_after_any_depth {
                wanted.push((required, name, at));
            } else {
                self.arrive(self.tracer.trace(directory, name), at.next())?;
            }
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let children = self.tracer.children(directory).cannot(format_args!("list {directory} for a glob"))?;
        for (name, file_type) in children {
            let present = byte_set(name.as_bytes());
            for (required, pattern, at) in &wanted {
                if required & !present == 0 && matches(pattern, &name) {
                    self.arrive(self.tracer.trace(directory, &name), at.next())?;
                }
            }
            // `**` follows no links, so it cannot loop.
            if file_type.is_dir() && !deeper.is_empty() {
                let child = directory.join(&name);
                if (self.descends)(&child) {
                    self.pending.entry(child).or_default().extend_from_slice(&deeper);
                }
            }
        }
        Ok(())
    }

    /// Notes that a pattern has reached `here`, and goes on with `at`.
    fn arrive(&mut self, mut here: Trace, mut at: Position) -> Result<()> {
        if here.found.is_err() && is_locked_by_caller(&self.tracer.locate(&here.real)) {
            return here.found.map(drop).cannot(format_args!("look at {} for a glob", here.real));
        }
        if let Some((link, _)) = here.links.first() {
            if !self.followed.insert((link.clone().into(), at.part)) {
                return Ok(());
            }
            at.add_links(&here.links);
        }
        match (self.parts[at.part], &here.found) {
            (Part::End(index), Ok(_)) => {
                here.links = Rc::unwrap_or_clone(at.links);
                self.found[index].push(here);
            }
            (_, Ok(FileType::Directory)) => self.pending.entry(here.real).or_default().push(at),
            _ => {}
        }
        Ok(())
    }
}

impl Position {
    fn next(&self) -> Self {
        Self { part: self.part + 1, links: self.links.clone() }
    }

    fn add_links(&mut self, links: &Links) {
        for link in links {
            if !self.links.contains(link) {
                Rc::make_mut(&mut self.links).push(link.clone());
            }
        }
    }

    /// Merges `other` into `kept` if only their links differ. Returns whether it did.
    fn absorb(other: &mut Self, kept: &mut Self) -> bool {
        if other.part == kept.part {
            kept.add_links(&other.links);
        }
        other.part == kept.part
    }
}

/// A bit for each byte. Comparing these rules most names out before the matcher is called.
fn byte_set(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |set, byte| set | 1 << (byte % 128))
}

/// The bytes that `pattern` names outside any class or escape.
fn required_by(pattern: &OsStr) -> u128 {
    let mut pieces = pattern.as_bytes().split(|byte| b"[]\\".contains(byte));
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back().unwrap_or_default());
    (byte_set(first) | byte_set(last)) & !byte_set(b"*?")
}

fn has_backward_range(pattern: &OsStr) -> bool {
    let brackets = pattern.as_bytes().split(|&byte| byte == b'[').skip(1);
    let mut classes = brackets.filter_map(|rest| Some(&rest[..rest.iter().position(|&byte| byte == b']')?]));
    classes.any(|class| class.windows(3).any(|range| range[1] == b'-' && range[0] > range[2]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_dot_files_any_depth_and_themselves() {
        let scratch = tempfile::tempdir().unwrap();
        for file in [".env", "a/.env", "a/b/.env", "a/b/key.pem", "[id]/key.pem"] {
            let path = scratch.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        std::os::unix::fs::symlink("..", scratch.path().join("a/loop")).unwrap();
        let opened = std::fs::File::open(scratch.path()).unwrap();
        let tracer = Tracer::of_tree(RealPath::new("/"), &opened);
        let run = |pattern: &str| {
            let found = expand(&tracer, &RealPath::new("/"), Path::new(pattern), &|_| true).unwrap();
            let mut names: Vec<_> = found.iter().map(|trace| trace.real.to_string()).collect();
            names.sort();
            names
        };
        assert_eq!(run("**/.env"), ["/.env", "/a/.env", "/a/b/.env"]);
        assert_eq!(run("*env"), ["/.env"]);
        assert_eq!(run("[id]/*.pem"), ["/[id]/key.pem"]);
        assert_eq!(run("a/**"), ["/a"]);
        assert_eq!(run("*/missing"), [""; 0]);
        assert!(run(&format!("{}key.pem", "**/*/".repeat(40))).contains(&"/a/b/key.pem".to_owned()));
    }

    proptest::proptest! {
        #[test]
        fn the_byte_sets_rule_out_no_match(pattern in r"[ab*?\[\]!\\-]{1,6}", name in r"[ab\[\]!\\-]{1,4}") {
            let is_ruled_out = required_by(pattern.as_ref()) & !byte_set(name.as_bytes()) != 0;
            assert!(!(is_ruled_out && matches(pattern.as_ref(), name.as_ref())));
        }
    }
}
