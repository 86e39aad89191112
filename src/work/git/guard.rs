//! Which files in a git directory can make the host's git run a command.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use super::config::Settings;
use super::harmless::{Judge, redirected_pushes};
use super::is_sha256;
use crate::paths::RealPath;
use crate::policy::git_index;
use crate::work::layer::{Change, Layer};
use crate::work::version::Version;

pub enum Risk {
    /// It is not of a kind that git runs or obeys.
    Ordinary,
    /// It is of such a kind, and was found to name no command.
    Checked,
    /// It comes home only if this path, or one below it, is named.
    Command(RealPath),
}

pub fn risk(layer: &Layer, change: &Change) -> Risk {
    let (Some(git_dir), Some(new)) = (layer.git_dir(&change.path), &change.new) else {
        return Risk::Ordinary;
    };
    let inner = change.path.strip_prefix(git_dir).unwrap_or(&change.path);
    let unless = |is_plain: bool| if is_plain { Risk::Checked } else { Risk::Command(change.target.clone()) };
    let bytes = || new.small_bytes().filter(|_| new.is_file());
    let name = inner.file_name().unwrap_or_default().to_ascii_lowercase();
    let is_hooks = |above: &&Path| above.file_name().is_some_and(|name| name.eq_ignore_ascii_case("hooks"));

    if inner.as_os_str().is_empty() && !new.is_dir() {
        return unless(bytes().is_some_and(|text| leads_to_own_git_dir(layer, change, &text)));
    } else if !new.is_dir() && !new.is_file() {
        return unless(false);
    } else if inner.starts_with("refs") || inner.starts_with("logs") {
        return Risk::Ordinary;
    } else if let Some(hooks) = inner.ancestors().find(is_hooks) {
        let is_inert = new.is_dir() || name.as_bytes().ends_with(b".sample");
        return if is_inert {
            Risk::Checked
        } else {
            Risk::Command(layer.site.target.join(git_dir).join(hooks))
        };
    }
    match name.as_bytes() {
        _ if new.is_dir() => Risk::Ordinary,
        b"config" | b"config.worktree" => {
            unless(is_plain_config(layer, &change.target, change.base.version(), new))
        }
        b"commondir" => {
            let is_worktrees = inner.ancestors().nth(2).is_some_and(|group| group.ends_with("worktrees"));
            unless(is_worktrees && bytes().is_some_and(|text| text.trim_ascii() == b"../.."))
        }
        b"git-rebase-todo" | b"todo" => unless(bytes().is_some_and(|text| {
            let mut commands = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start);
            !commands.any(|line| line.starts_with(b"x") || line.starts_with(b"exec"))
        })),
        b"opts" => unless(bytes().is_some_and(|text| {
            Settings::read(&text).is_ok_and(|options| options.last("options.strategy").is_none())
        })),
        b"alternates" | b"strategy" => unless(false),
        // An index has no name of its own in `apply`.
        b"index" if may_have_stray_entry(layer, change, new) => Risk::Command(change.target.join("..")),
        _ => Risk::Ordinary,
    }
}

/// In a repository that the host has, git merges the index, and takes no such entry. Any other is copied, so
/// it must be of a format that we read without git.
fn may_have_stray_entry(layer: &Layer, change: &Change, new: &Version) -> bool {
    let has_stray = |bytes: &[u8]| git_index::has_stray(bytes, has_long_ids(layer, change.path.parent()?)?);
    // A submodule's branch may have that name too.
    let is_plain = |bytes: &[u8]| !bytes.starts_with(b"DIRC") || has_stray(bytes) == Some(false);
    !new.bytes().ok().as_deref().is_some_and(is_plain)
}

/// Whether git will read the index of `git_dir` with SHA-256 ids once the run is applied. None if that is in doubt.
fn has_long_ids(layer: &Layer, git_dir: &Path) -> Option<bool> {
    let of_run = |path: &Path| Version::at(&layer.source, path).ok();
    let leads_to_common = |file: Version| {
        file.is_file() && file.small_bytes().is_some_and(|text| text.trim_ascii() == b"../..")
    };
    let group = git_dir.parent().filter(|group| group.ends_with("worktrees"));
    let is_linked = group.is_some() && of_run(&git_dir.join("commondir"))?.is_some_and(leads_to_common);
    let path = if is_linked { group?.parent()? } else { git_dir }.join("config");
    let says_so = |config: Option<&Version>| match config.filter(|config| config.is_file()) {
        Some(config) => config.small_bytes().map(|text| is_sha256(&text)),
        None => Some(false),
    };
    let hosts = layer.on_host(&path).ok()?;
    let (before, Some(runs)) = (says_so(hosts.as_ref())?, of_run(&path)?) else {
        return says_so(hosts.as_ref());
    };
    // The run's configuration is left out if it names a command, and then the host's decides.
    let is_applied = || is_plain_config(layer, &layer.site.target.join(&path), hosts.as_ref(), &runs);
    says_so(Some(&runs)).filter(|&after| after == before || hosts.is_none() && is_applied())
}

/// Where `path` leads from `directory`, if no link can make that differ from what it says.
fn plainly_joined(directory: &RealPath, path: &Path) -> Option<RealPath> {
    let mut rest = path.components().skip_while(|part| matches!(part, Component::ParentDir));
    rest.all(|part| part != Component::ParentDir).then(|| directory.join_or_replace(path))
}

/// The `.git` file of a submodule or worktree, whose git directory is checked in its turn.
fn leads_to_own_git_dir(layer: &Layer, change: &Change, text: &[u8]) -> bool {
    let path = text.strip_prefix(b"gitdir: ").map(|path| Path::new(OsStr::from_bytes(path.trim_ascii_end())));
    let target = path.and_then(|path| plainly_joined(&change.target.join(".."), path));
    let groups = [".git/modules", ".git/worktrees"].map(|group| layer.site.target.join(group));
    layer.is_overlay() && target.is_some_and(|target| groups.iter().any(|group| target.is_below(group)))
}

/// A warning for each branch that pushes elsewhere once `change` is applied.
pub fn push_warnings(layer: &Layer, change: &Change) -> Vec<String> {
    let is_config = layer.git_dir(&change.path).is_some() && change.path.ends_with("config");
    let read = |version: Option<&Version>| version.filter(|_| is_config).and_then(settings_in);
    let both = read(change.base.version()).zip(read(change.new.as_ref()));
    both.map(|(before, after)| redirected_pushes(&change.target, &before, &after)).unwrap_or_default()
}

fn settings_in(version: &Version) -> Option<Settings> {
    version.small_bytes().and_then(|text| Settings::read(&text).ok())
}

/// Whether `new`, which is to go to `target`, adds only plain settings to `base`.
fn is_plain_config(layer: &Layer, target: &RealPath, base: Option<&Version>, new: &Version) -> bool {
    let Some(after) = settings_in(new) else { return false };
    let before = base.and_then(settings_in).unwrap_or_default();
    let allows_work_tree = &|value: &str| {
        let top = plainly_joined(&target.join(".."), value.as_ref());
        let is_in_project =
            |top: RealPath| top.starts_with(&layer.site.target) && super::git_directory(&top).is_none();
        layer.is_overlay() && top.is_some_and(is_in_project)
    };
    let (is_new, is_per_worktree) = (base.is_none(), target.extension().is_some());
    let judge = Judge { before: &before, after: &after, is_new, is_per_worktree, allows_work_tree };
    judge.sort(before.edits_to(&after)).1.is_empty()
}
