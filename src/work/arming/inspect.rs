//! Taking out of the repositories that a run could write what makes git run a command.
//!
//! The file system does not say who wrote a file. So a file is taken only if it changed while the run was live,
//! or is in a repository that the run made or put in an index, and is then kept in the store.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::FileType;

use super::files::{Content, Files, Host, may_be_hook};
use super::held::Held;
use super::index::Index;
use super::links;
use super::note::Note;
use super::placeholders::COMMONDIR;
use super::search::{Found, Search, changed};
use crate::error::reason;
use crate::paths::{PathMap, RealPath};
use crate::policy::trace::{Trace, Tracer};
use crate::policy::{git, git_data, git_index};
use crate::work::git::config::{self, Edits, Settings};
use crate::work::git::harmless::{Judge, redirected_pushes};

/// A larger index is not read at the launch.
const SMALL_INDEX: u64 = 256 << 10;

/// What git does with a file of a git directory.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Settings,
    Hook,
    /// It takes its settings and hooks from where this leads.
    CommonDir,
    /// `git rebase --continue` runs its `exec` lines.
    Todo,
    /// Options of a cherry-pick, among them the merge strategy, which is a program's name.
    Options,
    /// A rebase's merge strategy.
    Strategy,
    /// A later run is granted the objects that this names.
    Alternates,
    /// A remote in the old format, or a link in the place of a directory.
    Other,
}

/// Whose a git directory is.
#[derive(Clone, Copy)]
enum Origin<'a> {
    /// It had these files at the launch.
    Known(&'a Files),
    /// The run made it, or put it in an index.
    Run,
    /// It is older than the run, and nothing says what it held.
    Unknown,
}

/// The files of `git_dir` that can name a command, and that the run could write.
fn sensitive(host: &Host, note: &Note, git_dir: &RealPath) -> io::Result<Vec<(RealPath, Use)>> {
    let list = |directory: &RealPath| host.insist(directory, || host.list(directory));
    let mut found = Vec::new();
    for (name, kind) in host.insist(git_dir, || host.list_once(git_dir))? {
        let (name, path) = (name.to_ascii_lowercase(), git_dir.join(name));
        let inner: fn(&OsStr) -> Option<Use> = match name.as_bytes() {
            b"config" | b"config.worktree" => {
                found.push((path, Use::Settings));
                continue;
            }
            b"commondir" => {
                found.push((path, Use::CommonDir));
                continue;
            }
            b"objects" => {
                if git_dir.join(git_data::ALTERNATES).symlink_metadata().is_err() {
                    continue;
                }
                // Through a link, a launch does not follow it.
                let trace = Tracer::default().trace(git_dir, git_data::ALTERNATES);
                found.extend(
                    (trace.found.is_ok() && trace.links.is_empty()).then_some((trace.real, Use::Alternates)),
                );
                continue;
            }
            b"hooks" => |name| may_be_hook(name).then_some(Use::Hook),
            b"rebase-merge" | b"sequencer" => |name| match name.as_bytes() {
                b"git-rebase-todo" | b"todo" => Some(Use::Todo),
                b"strategy" => Some(Use::Strategy),
                b"opts" => Some(Use::Options),
                _ => None,
            },
            b"remotes" | b"branches" => |name| may_be_hook(name).then_some(Use::Other),
            b"modules" | b"worktrees" if kind.is_symlink() => |_| None,
            _ => continue,
        };
        if kind.is_symlink() {
            found.push((path, Use::Other));
        } else if kind.is_dir() && note.is_checked(&path) {
            let files = list(&path)?.into_iter().filter(|(_, kind)| !kind.is_dir());
            found.extend(files.filter_map(|(name, _)| Some((path.join(&name), inner(&name)?))));
        }
    }
    found.retain(|(path, _)| note.is_checked(path));
    Ok(found)
}

/// Notes what the repositories hold that can be found at little cost: those that the policy guards, those in
/// a small index, and those in a grant that is no checkout.
pub fn note_bases(host: &Host, note: &mut Note) {
    let (tracer, mut git_dirs, mut gitlinks) = (Tracer::default(), note.git_dirs.clone(), PathMap::new());
    let mut search = Search::new(host, note);
    for top in &note.tops {
        if tracer.file_type(&top.join(".git")).is_err() {
            search.walk(top);
            continue;
        }
        let mut found = BTreeSet::new();
        let index = git::git_dir_of(&tracer, top).join("index");
        let index = Content::read_at_most(&host.tree, index.relative(), SMALL_INDEX);
        let note_link =
            |entry: git_index::Entry| found.extend(entry.is_gitlink().then(|| top.join(entry.path)));
        if index.is_ok_and(|index| {
            index.is_none_or(|it| it.is_file() && git_index::for_each(&it.bytes, note_link))
        }) {
            git_dirs.extend(found.iter().map(|gitlink| git::git_dir_of(&tracer, gitlink)));
            gitlinks.insert(top.clone(), found);
        }
    }
    git_dirs.extend(search.found.git_dirs);
    note.gitlinks = gitlinks;
    for git_dir in git_dirs {
        if note.is_checked(&git_dir)
            && tracer.file_type(&git_dir.join("HEAD")).is_ok()
            && let Ok(files) = sensitive(host, note, &git_dir)
        {
            // A link's own time does not say whose it is, because `chown -R` changes that too.
            let links = links::find(host, note, &git_dir, |_| true).unwrap_or_default();
            let paths = files.into_iter().map(|(path, _)| path).chain(links);
            let read = paths.filter_map(|path| Some((host.read(&path).ok()??, path)));
            note.bases.insert(git_dir, read.map(|(content, path)| (path, content)).collect());
        }
    }
}

pub fn check(host: &Host, store: &RealPath, note: &Note, held: &mut Held) {
    // The settings say how git reads an index. So without the run's, one may name other repositories.
    let is_settings = |path: &&RealPath| {
        let name = path.file_name().unwrap_or_default();
        name.eq_ignore_ascii_case("config") || name.eq_ignore_ascii_case("commondir")
    };
    let (mut changed, mut settings) = (BTreeSet::new(), 0);
    loop {
        check_once(host, store, note, held, &mut changed);
        let before = std::mem::replace(&mut settings, changed.iter().filter(is_settings).count());
        if settings == before {
            return;
        }
    }
}

fn check_once(host: &Host, store: &RealPath, note: &Note, held: &mut Held, changed: &mut BTreeSet<RealPath>) {
    let mut search = Search::new(host, note);
    note.tops.iter().chain(&note.git_dirs).for_each(|top| search.walk(top));
    search.complete(store);
    let Found { mut git_dirs, entrances, mut failures } = search.found;
    let (tracer, work_trees) = Default::default();
    let mut check = Check { host, store, note, held, tracer, work_trees, changed };
    git_dirs.extend(note.git_dirs.iter().cloned());
    for entrance in entrances {
        match check.entrance(&entrance) {
            Ok(git_dir) => git_dirs.extend(git_dir),
            Err(cause) => failures.push((entrance, cause)),
        }
    }
    let mut done = BTreeSet::new();
    while let Some(git_dir) = git_dirs.pop_first() {
        if note.is_checked(&git_dir) && done.insert(git_dir.clone()) {
            let checked = check.git_dir(&git_dir, &mut git_dirs);
            failures.extend(checked.err().map(|cause| (git_dir, cause)));
        }
    }
    for (path, cause) in failures {
        held.warn(format!("cannot check {path} for commands that git would run: {}", reason(cause)));
    }
}

/// Whether a checkout of `git_dir` at `value` would write only where the run could, and in no git directory.
pub fn allows_work_tree(note: &Note, git_dir: &RealPath, value: &str) -> bool {
    let trace = Tracer::default().trace(git_dir, value);
    let is_own = || git::git_dir_of(&Tracer::default(), &trace.real) == *git_dir;
    trace.links.is_empty() && note.is_in_tops(&trace.real) && is_own()
}

struct Check<'a, 'b> {
    host: &'a Host,
    store: &'a RealPath,
    note: &'a Note,
    held: &'a mut Held<'b>,
    tracer: Tracer,
    /// For each git directory, the directories whose `.git` leads to it.
    work_trees: PathMap<Vec<RealPath>>,
    /// The files that we have replaced, removed or set aside, in this pass or an earlier one.
    changed: &'a mut BTreeSet<RealPath>,
}

impl<'a> Check<'a, '_> {
    fn has_changed(&self, path: &RealPath) -> bool {
        self.tracer.lstat(path).is_ok_and(|stat| self.note.is_since_launch(changed(&stat)))
    }

    /// Follows one of git's files that hold a path, as git does.
    fn follow(&self, from: &RealPath, text: &[u8]) -> Trace {
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        let end = text.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1);
        self.tracer.trace(from, OsStr::from_bytes(&text[..end]))
    }

    /// The git directory that a `.git` or a link leads to. One that leads where we do not check is held back.
    fn entrance(&mut self, path: &RealPath) -> io::Result<Option<RealPath>> {
        let directory = path.join("..");
        let mut trace = self.tracer.trace(&directory, path.file_name().unwrap_or_default());
        let mut route: Vec<_> = trace.links.iter().map(|(link, _)| link.clone()).collect();
        if matches!(trace.found, Ok(FileType::RegularFile)) {
            let text = self.host.read(&trace.real)?.map(|content| content.bytes).unwrap_or_default();
            let Some(target) = text.strip_prefix(b"gitdir: ") else { return Ok(None) };
            route.push(trace.real);
            trace = self.follow(&directory, target);
            route.extend(trace.links.iter().map(|(link, _)| link.clone()));
        }
        // A link such as /proc/self/cwd leads elsewhere for git than for us.
        let is_fixed = |step: &RealPath| !step.starts_with("/proc") && !step.starts_with("/dev/fd");
        let is_checked = self.note.is_in_tops(&trace.real) && route.iter().all(is_fixed);
        let is_runs = route.iter().any(|step| self.note.is_checked(step) && self.has_changed(step));
        if !is_checked && is_runs && git::linked_repository_of(&self.tracer, &directory).is_none() {
            let content = self.host.read(path)?;
            self.take(path, content.as_ref(), None, vec![format!("it leads git to {}", trace.real)])?;
            return Ok(None);
        }
        self.work_trees.entry(trace.real.clone()).or_default().push(directory);
        Ok(matches!(trace.found, Ok(FileType::Directory)).then_some(trace.real))
    }

    /// Adds to `pending` the directory that it takes its settings from.
    fn git_dir(&mut self, git_dir: &RealPath, pending: &mut BTreeSet<RealPath>) -> io::Result<()> {
        let files = sensitive(self.host, self.note, git_dir)?;
        let is_born = |path: RealPath| match self.host.tree.born(path.relative()) {
            Ok(Some(time)) => self.note.is_since_launch(time),
            // Git adds to the `refs` directory itself only when it makes a repository or a kind of ref.
            Ok(None) => path.ends_with("refs") && self.has_changed(&path),
            Err(_) => false,
        };
        let origin = match self.note.bases.get(git_dir) {
            Some(files) => Origin::Known(files),
            None if is_born(git_dir.clone()) || is_born(git_dir.join("refs")) => Origin::Run,
            None if self.is_gitlink(git_dir, true) => Origin::Run,
            None => Origin::Unknown,
        };
        for (path, used) in &files {
            // What cannot be read or stored must not stay in force.
            if let Err(cause) = self.file(git_dir, origin, path, *used, pending) {
                if !self.has_changed(path) && !matches!(origin, Origin::Run) {
                    continue;
                }
                let (why, aside) = (reason(cause), self.host.set_aside(path)?);
                self.changed.insert(path.clone());
                self.held
                    .warn(format!("{path} is now {aside}, because it could not be checked or stored: {why}"));
            }
        }
        let links = self.links(git_dir, origin, &files);
        self.index(git_dir, origin).and(links)
    }

    /// Holds back the run's links that git would write through, but for those that are `done`.
    fn links(&mut self, git_dir: &RealPath, origin: Origin, done: &[(RealPath, Use)]) -> io::Result<()> {
        let mut links = links::find(self.host, self.note, git_dir, |info| self.has_changed(info))?;
        links.retain(|link| done.iter().all(|(path, _)| path != link));
        for path in links {
            let Some(link) = self.host.insist(&path.join(".."), || self.host.read(&path))? else { continue };
            // `core.preferSymlinkRefs` makes such a one, and git reads it as a ref.
            let is_ref = link.bytes.starts_with(b"refs/") && !link.bytes.windows(2).any(|two| two == b"..");
            let base = if let Origin::Known(files) = origin { files.get(&path) } else { None };
            if link.is_file() || base == Some(&link) || is_ref && path == git_dir.join("HEAD") {
                continue;
            }
            let is_runs = self.has_changed(&path) || matches!(origin, Origin::Run);
            // A directory with an older link in it may have been renamed into place.
            let is_suspect = || {
                let mut above =
                    path.ancestors().skip(1).map(RealPath::new).take_while(|it| it.is_below(git_dir));
                above.any(|it| self.has_changed(&it))
                    || matches!(origin, Origin::Unknown) && self.has_changed(git_dir)
            };
            if is_runs && !self.is_fixture(git_dir, &path) {
                if let Err(cause) = self.take(&path, Some(&link), base, vec!["a link".to_owned()]) {
                    let (why, aside) = (reason(cause), self.host.set_aside(&path)?);
                    self.held.warn(format!("{path} is now {aside}, because it could not be stored: {why}"));
                }
            } else if is_runs || is_suspect() {
                self.held.warn(format!(
                    "git may write through the link {path}, which may be the run's; check it before you trust it"
                ));
            }
        }
        Ok(())
    }

    /// Sets aside an index with an entry that leads into a git directory, or out of the work tree.
    fn index(&mut self, git_dir: &RealPath, origin: Origin) -> io::Result<()> {
        let path = git_dir.join("index");
        let is_new_part = |(name, _): &(OsString, _)| {
            name.as_bytes().starts_with(b"sharedindex.") && self.has_changed(&git_dir.join(name))
        };
        // Only a guarded directory is pinned. Any other may have been put together of older files.
        let may_be_runs = matches!(origin, Origin::Run)
            || self.has_changed(&path)
            || self.host.list_once(git_dir)?.iter().any(is_new_part)
            || !self.note.git_dirs.contains(git_dir) && self.has_changed(git_dir);
        let index = Index { host: self.host, store: self.store, git_dir, work_tree: &git_dir.join("..") };
        if !may_be_runs || !self.note.is_checked(&path) || !index.has_stray()? {
            return Ok(());
        }
        let what = "names a path in a git directory or outside the work tree, which git would write or enter";
        let warning = match self.is_fixture(git_dir, &path) {
            true => format!("{path} {what}; check it before you trust it"),
            false => format!(
                "{path} is now {}, because it {what}\n  make a new one with: git reset",
                self.host.set_aside(&path)?
            ),
        };
        self.held.warn(warning);
        Ok(())
    }

    /// Whether `git status` in a checkout around `git_dir` enters it. `is_new`: and did not at the launch.
    fn is_gitlink(&self, git_dir: &RealPath, is_new: bool) -> bool {
        let is_listed = |inner: &RealPath| {
            let has_git = |above: &RealPath| self.tracer.file_type(&above.join(".git")).is_ok();
            let mut around = inner.ancestors().skip(1).map(RealPath::new).filter(has_git);
            around.any(|work_tree| {
                let git_dir = &git::git_dir_of(&self.tracer, &work_tree);
                let was_not =
                    self.note.gitlinks.get(&work_tree).is_some_and(|before| !before.contains(inner));
                let is_runs = || self.note.is_checked(git_dir) && self.has_changed(&git_dir.join("index"));
                if is_new && !(was_not && is_runs()) {
                    return false;
                }
                let (within, mut found) = (inner.strip_prefix(&work_tree).unwrap_or(Path::new("")), false);
                let index = Index { host: self.host, store: self.store, git_dir, work_tree: &work_tree };
                index.for_each(|entry| found |= entry.is_gitlink() && entry.path == within).is_err() || found
            })
        };
        self.work_trees.get(git_dir).is_some_and(|work_trees| work_trees.iter().any(is_listed))
    }

    fn file(
        &mut self,
        git_dir: &RealPath,
        origin: Origin<'a>,
        path: &RealPath,
        used: Use,
        pending: &mut BTreeSet<RealPath>,
    ) -> io::Result<()> {
        let is_changed = self.has_changed(path);
        // A repository can be put together by renames alone, of files that an earlier run wrote.
        let is_suspect = || self.has_changed(git_dir) || self.has_changed(&path.join(".."));
        if matches!(origin, Origin::Unknown) && !is_changed && used != Use::CommonDir && !is_suspect() {
            return Ok(());
        }
        let Some(now) = self.host.read(path)? else { return Ok(()) };
        let base = if let Origin::Known(files) = origin { files.get(path) } else { None };
        if used == Use::CommonDir && now.is_file() {
            let common = self.follow(git_dir, &now.bytes);
            let is_usual = git_dir.join("..").ends_with("worktrees") && common.real == git_dir.join("../..");
            pending.insert(common.real);
            if now.bytes == COMMONDIR || is_usual && common.links.is_empty() {
                return Ok(());
            }
        }
        if base == Some(&now) {
            return Ok(());
        }
        let disarmed = self.disarm(git_dir, origin, path, used, base, &now)?;
        if let Some(base) = base.filter(|_| used == Use::Settings) {
            let left = disarmed.as_ref().and_then(|(rest, _)| rest.as_ref()).unwrap_or(&now);
            if let (Ok(before), Ok(after)) = (Settings::read(&base.bytes), Settings::read(&left.bytes)) {
                redirected_pushes(path, &before, &after).into_iter().for_each(|it| self.held.warn(it));
            }
        }
        let Some((rest, what)) = disarmed else { return Ok(()) };
        let may_be_hosts = match origin {
            // These would choose a later run's grants.
            _ if used == Use::Alternates || what.iter().any(|key| key == "lfs.storage") && is_changed => {
                false
            }
            Origin::Unknown => !is_changed || used == Use::Settings && !self.is_gitlink(git_dir, false),
            Origin::Known(_) => path.ends_with("config.worktree") && self.has_host_split_settings(git_dir),
            Origin::Run => false,
        };
        if may_be_hosts || self.is_fixture(git_dir, path) {
            let what = crate::text::show(&what.join(", ")).to_string();
            self.held.warn(format!(
                "{path} can make git run a command ({what}), and may be the run's; check it before you trust it"
            ));
            return Ok(());
        }
        self.take(path, Some(&now), rest.as_ref(), what)
    }

    /// Whether the host has turned on `config.worktree` during the run, as `git sparse-checkout` does.
    fn has_host_split_settings(&self, git_dir: &RealPath) -> bool {
        let path = git::common_dir_of(&self.tracer, git_dir).join("config");
        let is_on = |content: &Content| {
            Settings::read(&content.bytes).is_ok_and(|settings| settings.is_on("extensions.worktreeconfig"))
        };
        self.note.unsplit.contains(&path)
            && self.host.read(&path).is_ok_and(|now| now.as_ref().is_some_and(is_on))
    }

    /// `git worktree add` copies the `config.worktree` of the worktree that it runs in. These are the host's.
    fn copied_to_new_worktrees(&self, git_dir: &RealPath) -> Vec<Edits> {
        let common = |git_dir: &RealPath| git::common_dir_of(&self.tracer, git_dir);
        let files = self.note.copies.values().flatten().filter(|(path, _)| {
            path.ends_with("config.worktree") && common(&path.join("..")) == common(git_dir)
        });
        files.filter_map(|(_, file)| Some(Settings::read(&file.bytes).ok()?.by_key())).collect()
    }

    /// Whether `path` is a tracked file, in a git directory that came with a checkout and that no `.git` leads
    /// to. Some projects test with such, and taking from one would leave a change in `git status`.
    fn is_fixture(&self, git_dir: &RealPath, path: &RealPath) -> bool {
        let is_new = self.host.tree.born(git_dir.relative()).ok().flatten();
        let has_git = |above: &RealPath| self.tracer.file_type(&above.join(".git")).is_ok();
        let Some(work_tree) = &git_dir.ancestors().map(RealPath::new).find(has_git) else { return false };
        if !is_new.is_some_and(|time| self.note.is_since_launch(time))
            || work_tree == git_dir
            || self.work_trees.contains_key(git_dir)
            || git_dir.iter().any(|name| name == ".git")
        {
            return false;
        }
        let (outer, mut found) = (&git::git_dir_of(&self.tracer, work_tree), false);
        let index = Index { host: self.host, store: self.store, git_dir: outer, work_tree };
        let within = path.strip_prefix(work_tree).unwrap_or(path);
        index.for_each(|entry| found |= entry.path == within).is_ok() && found
    }

    /// What may stay of a file that was `base`, and what does not. None if all of it may.
    fn disarm(
        &self,
        git_dir: &RealPath,
        origin: Origin,
        path: &RealPath,
        used: Use,
        base: Option<&Content>,
        now: &Content,
    ) -> io::Result<Option<(Option<Content>, Vec<String>)>> {
        let whole = |what: &str| Ok(Some((base.cloned(), vec![what.to_owned()])));
        let first = base.filter(|base| base.is_file()).map_or(&[][..], |base| &base.bytes);
        let is_built_in = |name: &[u8]| {
            ["octopus", "ort", "ours", "recursive", "resolve", "subtree"]
                .iter()
                .any(|it| it.as_bytes() == name)
        };
        match used {
            _ if !now.is_file() => whole("a link"),
            Use::Hook => whole("a hook"),
            Use::CommonDir => whole("it leads git to other settings and hooks"),
            Use::Alternates => {
                let is_known = |named: &Path| git_data::alternates(first).any(|known| known == named);
                let is_held = |named: &Path| {
                    self.note.is_in_tops(&self.tracer.trace(&git_dir.join("objects"), named).real)
                };
                let is_new_outside = git_data::alternates(&now.bytes).any(|it| !is_known(it) && !is_held(it));
                if is_new_outside && !matches!(origin, Origin::Unknown) {
                    return whole("objects from outside the grants");
                }
                // Without the rest, git could not read the repository.
                let why = || vec!["later runs are not granted the objects that it names".to_owned()];
                Ok(git_data::marked(&now.bytes).map(|marked| (Some(now.with(marked)), why())))
            }
            Use::Other => whole("a remote"),
            Use::Strategy if is_built_in(now.bytes.trim_ascii_end()) => Ok(None),
            Use::Strategy => whole("a merge strategy"),
            Use::Todo => {
                let lines = |text| <[u8]>::split_inclusive(text, |&byte| byte == b'\n');
                let known: BTreeSet<_> = lines(first).map(<[u8]>::trim_ascii).collect();
                let is_new_command = |line: &&[u8]| {
                    let line = line.trim_ascii();
                    (line.starts_with(b"x") || line.starts_with(b"exec")) && !known.contains(line)
                };
                let (taken, rest): (Vec<_>, Vec<_>) = lines(&now.bytes).partition(is_new_command);
                Ok((!taken.is_empty())
                    .then(|| (Some(now.with(rest.concat())), vec!["`exec` lines".to_owned()])))
            }
            Use::Settings | Use::Options => {
                let Ok(after) = Settings::read(&now.bytes) else { return whole("git cannot read it") };
                let before = Settings::read(first).unwrap_or_default();
                let mut edits = before.edits_to(&after);
                if used == Use::Options {
                    edits.retain(|key, names| {
                        key == "options.strategy" && !names.iter().all(|name| is_built_in(name.as_bytes()))
                    });
                }
                let allows_work_tree = &|value: &str| allows_work_tree(self.note, git_dir, value);
                let is_new = base.is_none() || !matches!(origin, Origin::Known(_));
                let is_per_worktree = path.extension().is_some();
                if is_per_worktree && base.is_none() {
                    let copied = self.copied_to_new_worktrees(git_dir);
                    edits.retain(|key, values| !copied.iter().any(|it| it.get(key) == Some(values)));
                }
                let (_, mut undone) =
                    Judge { before: &before, after: &after, is_new, is_per_worktree, allows_work_tree }
                        .sort(edits);
                let old = before.by_key();
                undone
                    .iter_mut()
                    .for_each(|(key, values)| *values = old.get(key).cloned().unwrap_or_default());
                if undone.is_empty() {
                    return Ok(None);
                }
                let rest = config::edit(&now.bytes, &undone, &before).ok().map(|rest| now.with(rest));
                Ok(Some((rest.or(base.cloned()), undone.into_keys().collect())))
            }
        }
    }

    /// Stores the run's version of `path`, and leaves `rest` there.
    fn take(
        &mut self,
        path: &RealPath,
        now: Option<&Content>,
        rest: Option<&Content>,
        what: Vec<String>,
    ) -> io::Result<()> {
        match self.changed.contains(path) {
            // What an earlier pass has left is not the run's version.
            true => self.held.keep_base(path, rest)?,
            false => self.held.keep(path, rest, now)?,
        }
        self.host.replace(path, rest)?;
        self.changed.insert(path.clone());
        match path.join("..") {
            hooks if hooks.ends_with("hooks") => {
                self.held.name_taken(&hooks, path.file_name().map(|name| name.to_string_lossy().into_owned()))
            }
            _ => self.held.name_taken(path, what),
        }
        Ok(())
    }
}
