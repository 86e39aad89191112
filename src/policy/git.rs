//! What a git checkout is made of, as far as the guards need to know.

use std::ffi::OsStr;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::git_guards::copy_behind;
use super::git_index;
use super::trace::{Trace, Tracer};
use crate::error::{Cannot, Result, error};
use crate::paths::{PathMap, RealPath};

/// More than any real checkout has. An agent can write in `.git`, so the walk needs an end.
const MAX_DIRECTORIES: usize = 16384;
/// The parts of a git directory that are large, and hold no other.
pub const BULK: [&str; 5] = ["objects", "refs", "logs", "lfs", "rr-cache"];
const MAX_INCLUDES: usize = 64;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_INDEX_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Checkout {
    /// The repository's git directory, then those of its submodules and linked worktrees.
    pub git_dirs: Vec<RealPath>,
    /// The `.git` files and links that lead git to those directories.
    pub pointers: Vec<RealPath>,
    /// The git directory of each submodule and linked worktree, with the `.git` that leads to it.
    pub worktrees: Vec<(RealPath, RealPath)>,
    /// What the repository's configuration takes hooks or further settings from.
    pub also_trusted: Vec<RealPath>,
    /// The directories among those that `core.hooksPath` names.
    pub hooks_paths: Vec<RealPath>,
    pub choices: Choices,
}

impl Checkout {
    fn at(tracer: &Tracer, top: &RealPath) -> Result<Self> {
        let mut checkout = Self::default();
        let own = checkout.follow(tracer, top);
        let repository = if own.join("..").ends_with("worktrees") && own != top.join(".git") {
            own.join("../..")
        } else {
            own
        };
        checkout.note_trusted(tracer, top, &repository);
        // A submodule's name may hold slashes, so its git directory lies at any depth. It may even
        // lie below what looks like another's, because an agent can make any directory look like one.
        let mut pending = vec![repository.join("modules"), repository.join("worktrees")];
        checkout.git_dirs.push(repository);
        let mut budget = MAX_DIRECTORIES;
        while let Some(group) = pending.pop() {
            let children = tracer.children(&group).cannot(format_args!("list {group}"))?;
            for (name, _) in children.iter().filter(|(_, file_type)| file_type.is_dir()) {
                budget = budget.checked_sub(1).ok_or_else(|| {
                    error!("{top} has more than {MAX_DIRECTORIES} directories of submodules and worktrees")
                })?;
                let child = group.join(name);
                if ["config", "commondir"]
                    .iter()
                    .any(|file| tracer.file_type(&child.join(file)).is_ok_and(FileType::is_file))
                {
                    checkout.add_git_dir(tracer, &child);
                } else if checkout.git_dirs.contains(&group) && BULK.iter().any(|bulk| name == bulk) {
                    continue;
                }
                pending.push(child);
            }
        }
        Ok(checkout)
    }

    pub fn all(tracer: &Tracer, tops: &[RealPath]) -> Result<PathMap<Self>> {
        tops.iter().map(|top| Ok((top.clone(), Self::at(tracer, top)?))).collect()
    }

    /// Notes the files outside `git_dir` that its hooks and its configuration lead to.
    fn note_trusted(&mut self, tracer: &Tracer, top: &RealPath, git_dir: &RealPath) {
        let hooks = git_dir.join("hooks");
        for (name, _) in
            tracer.children(&hooks).unwrap_or_default().iter().filter(|(_, file_type)| file_type.is_symlink())
        {
            self.also_trusted.extend(tracer.trace(&hooks, name).into_route());
        }
        self.note_named(tracer, &[top], vec![git_dir.join("config"), git_dir.join("config.worktree")]);
    }

    /// What the user's own configuration `files` are and lead to, for the checkouts at `tops`.
    pub fn of_global<'a>(
        tracer: &Tracer,
        files: impl Iterator<Item = RealPath>,
        tops: impl Iterator<Item = &'a RealPath>,
    ) -> Self {
        let (mut global, files) = (Self::default(), files.collect::<Vec<_>>());
        let root = RealPath::new("/");
        global.also_trusted.extend(files.iter().flat_map(|file| tracer.trace(&root, file).into_route()));
        global.note_named(tracer, &tops.collect::<Vec<_>>(), files);
        global
    }

    /// Notes the hooks and the further files that configuration `files` name.
    fn note_named(&mut self, tracer: &Tracer, tops: &[&RealPath], mut files: Vec<RealPath>) {
        let root = RealPath::new("/");
        for index in 0..MAX_INCLUDES {
            let Some(file) = files.get(index).cloned() else { break };
            let text = read(tracer, &tracer.trace(&root, &file).real);
            let Some(config) = text.and_then(|text| parse_config(&text)) else { continue };
            self.choices.add(Choices::of(&config));
            // `git init` and `git clone` copy hooks from the template.
            for key in ["core.hooksPath", "init.templateDir"] {
                let paths = config.strings(key).unwrap_or_default();
                for (path, top) in paths.iter().flat_map(|path| tops.iter().map(move |top| (path, top))) {
                    let trace = tracer.trace(top, with_home(path));
                    self.hooks_paths.extend((key == "core.hooksPath").then(|| trace.real.clone()));
                    self.also_trusted.extend(trace.into_route());
                }
            }
            for path in includes(&config).map(|path| with_home(&path)) {
                // A relative include starts beside the name that git opened, and not beside that link's target.
                let named = tracer.trace(&file.join(".."), path.parent().unwrap_or(&path)).real;
                files.push(named.join(path.file_name().unwrap_or_default()));
                self.also_trusted.extend(tracer.trace(&file.join(".."), path).into_route());
            }
        }
    }

    /// The git directory that `top/.git` leads to.
    fn follow(&mut self, tracer: &Tracer, top: &RealPath) -> RealPath {
        let dot_git = self.note_links(tracer.trace(top, ".git"));
        if !matches!(dot_git.found, Ok(FileType::RegularFile)) {
            return dot_git.real;
        }
        self.pointers.push(dot_git.real.clone());
        match read_pointer(tracer, &dot_git.real, "gitdir: ") {
            Some(target) => self.note_links(tracer.trace(top, target)).real,
            None => dot_git.real,
        }
    }

    fn add_git_dir(&mut self, tracer: &Tracer, git_dir: &RealPath) {
        self.git_dirs.push(git_dir.clone());
        if let Some(pointer) = back_pointer(tracer, git_dir) {
            let pointer = self.note_links(pointer);
            self.note_trusted(tracer, &pointer.real.join(".."), git_dir);
            if matches!(pointer.found, Ok(FileType::RegularFile)) {
                self.pointers.push(pointer.real.clone());
            }
            // In a sub-agent it may be the link to /dev/null that the parent was given in its place.
            let named = pointer
                .links
                .last()
                .map(|(link, _)| link)
                .filter(|link| link.ends_with(".git"))
                .unwrap_or(&pointer.real);
            self.worktrees.extend(pointer.found.is_ok().then(|| (git_dir.clone(), named.clone())));
        }
    }

    fn note_links(&mut self, trace: Trace) -> Trace {
        self.pointers.extend(trace.links.iter().map(|(link, _)| link.clone()));
        trace
    }
}

/// A path of git's configuration, in which `~/` and `~USER/` stand for the home directory.
pub fn with_home(value: &[u8]) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(value));
    let named = std::env::var_os("USER").map(|user| [OsStr::new("~"), &user].join(OsStr::new("")));
    let rest = path.strip_prefix("~").ok().or_else(|| path.strip_prefix(named?).ok());
    rest.and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or_else(|| path.to_owned())
}

/// The git directory that `work_tree/.git` is or leads to.
pub fn git_dir_of(tracer: &Tracer, work_tree: &RealPath) -> RealPath {
    Checkout::default().follow(tracer, work_tree)
}

/// The git directory that has the objects and the configuration of `git_dir`.
pub fn common_dir_of(tracer: &Tracer, git_dir: &RealPath) -> RealPath {
    let is_linked = git_dir.join("..").ends_with("worktrees") && !git_dir.ends_with(".git");
    if is_linked && tracer.file_type(&git_dir.join("commondir")).is_ok() {
        git_dir.join("../..")
    } else {
        git_dir.clone()
    }
}

/// The `.git` file in the directory where a submodule or worktree says that it is checked out.
fn back_pointer(tracer: &Tracer, git_dir: &RealPath) -> Option<Trace> {
    let submodule = || {
        let worktree = parse_config(&read(tracer, &git_dir.join("config"))?)?.string("core.worktree")?;
        Some(PathBuf::from(OsStr::from_bytes(&worktree)).join(".git"))
    };
    Some(tracer.trace(git_dir, read_pointer(tracer, &git_dir.join("gitdir"), "").or_else(submodule)?))
}

/// The repository outside `top` that its `.git` file leads to.
///
/// An agent can write that file, so it counts only if the other end, which the agent could not
/// have written, names `top` in return.
pub fn repository_of(tracer: &Tracer, top: &RealPath) -> Option<RealPath> {
    if tracer.file_type(&top.join(".git")).ok()?.is_dir() {
        return None;
    }
    linked_repository_of(tracer, top).or_else(|| separate_repository_of(tracer, top))
}

/// After `git init --separate-git-dir`, or with a link for `.git`, no file names the checkout. But the index
/// has the inode and the time of change of its files, and no command can give those to a file of its own.
fn separate_repository_of(tracer: &Tracer, top: &RealPath) -> Option<RealPath> {
    let git_dir = git_dir_of(tracer, top);
    // A run in a subdirectory could rename its files to where the enclosing checkout's index expects them.
    let encloses = |above: &Path| git_dir_of(tracer, &RealPath::new(above)) == git_dir;
    let is_apart =
        !git_dir.starts_with(top) && !top.starts_with(&git_dir) && !top.ancestors().skip(1).any(encloses);
    (is_apart && ["HEAD", "objects"].iter().all(|part| tracer.file_type(&git_dir.join(part)).is_ok()))
        .then_some(())?;
    let index = git_dir.join("index");
    let (index, _) =
        crate::file::read_regular(rustix::fs::CWD, &tracer.locate(&index), MAX_INDEX_BYTES).ok()?;
    let is_same = |entry: &git_index::Entry<'_>| {
        let trace = tracer.trace(top, entry.path);
        let is_plain = trace.links.is_empty() && trace.real.starts_with(top);
        let stamp =
            |stat: rustix::fs::Stat| [stat.st_ctime as u32, stat.st_ctime_nsec as u32, stat.st_ino as u32];
        is_plain && tracer.lstat(&trace.real).is_ok_and(|stat| stamp(stat) == entry.stamp)
    };
    let mut is_its_checkout = false;
    git_index::for_each(&index, |entry| is_its_checkout = is_its_checkout || is_same(&entry));
    is_its_checkout.then_some(git_dir)
}

/// That of a linked worktree or a submodule.
pub fn linked_repository_of(tracer: &Tracer, top: &RealPath) -> Option<RealPath> {
    let pointer = top.join(".git");
    let git_dir = tracer.trace(top, read_pointer(tracer, &pointer, "gitdir: ")?).real;
    let back =
        back_pointer(tracer, &git_dir).filter(|back| back.real == pointer && !git_dir.starts_with(top))?;
    let is_worktree = git_dir.join("..").ends_with("worktrees");
    let repository = if is_worktree { git_dir.join("../..") } else { git_dir };
    // A run can make its project look like the repository of a subdirectory, to get the project
    // granted to a later run there. Only a bare repository really has its worktrees inside it.
    if top.starts_with(&repository) && (!is_worktree || tracer.file_type(&repository.join(".git")).is_ok()) {
        return None;
    }
    let is_agent_link = back.links.iter().any(|(link, _)| link.starts_with(top));
    let is_repository =
        ["HEAD", "objects"].iter().all(|part| tracer.file_type(&repository.join(part)).is_ok());
    (is_repository && !is_agent_link).then_some(repository)
}

/// Reads a small regular file. An agent may have put a FIFO there, which must not block us.
pub fn read(tracer: &Tracer, path: &RealPath) -> Option<Vec<u8>> {
    let read = |path: &Path| crate::file::read_regular(rustix::fs::CWD, path, MAX_FILE_BYTES);
    let found = match read(&tracer.locate(path)) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => None,
        found => found.ok().or_else(|| read(&copy_behind(&tracer.locate(path))?).ok()),
    };
    found.map(|(bytes, _)| bytes)
}

/// The path in one of git's one-line files.
fn read_pointer(tracer: &Tracer, path: &RealPath, prefix: &str) -> Option<PathBuf> {
    let text = read(tracer, path)?;
    Some(OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end()).into())
}

pub fn parse_config(bytes: &[u8]) -> Option<gix_config::File> {
    gix_config::File::from_bytes_no_includes(bytes, gix_config::file::Metadata::api(), Default::default())
        .ok()
}

/// The files that `config` includes, whatever their conditions.
pub fn includes(config: &gix_config::File) -> impl Iterator<Item = Vec<u8>> {
    let is_include =
        |name: &[u8]| name.eq_ignore_ascii_case(b"include") || name.eq_ignore_ascii_case(b"includeIf");
    config
        .sections()
        .filter(move |section| is_include(section.header().name()))
        .flat_map(|section| section.values("path"))
        .map(Into::into)
}

/// What the user has set, so that our defaults give way to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Choices {
    pub name: bool,
    pub email: bool,
}

impl Choices {
    pub fn of(config: &gix_config::File) -> Self {
        Self { name: config.string("user.name").is_some(), email: config.string("user.email").is_some() }
    }

    pub fn add(&mut self, other: Self) {
        *self = Self { name: self.name || other.name, email: self.email || other.email };
    }
}
