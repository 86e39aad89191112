//! Finding the links that git would write through.
//!
//! Git writes its reflogs, `COMMIT_EDITMSG` and the like in place, and a command chooses much of their text.
//! Through a link, the host's next `git commit` would put that text in `~/.bashrc`.

use std::io;

use super::files::Host;
use super::note::Note;
use crate::paths::RealPath;

/// The directories of a git directory that hold such files, at any depth.
const WRITTEN_IN_PLACE: [&str; 5] = ["logs", "rebase-apply", "rebase-merge", "rr-cache", "sequencer"];

/// Those that lie where the run could write. It looks in the directory `info` only if `enters_info`.
pub fn find(
    host: &Host,
    note: &Note,
    git_dir: &RealPath,
    enters_info: impl Fn(&RealPath) -> bool,
) -> io::Result<Vec<RealPath>> {
    let (mut links, mut pending) = (Vec::new(), Vec::new());
    for (name, kind) in host.list_once(git_dir)? {
        let is = |known: &str| name.eq_ignore_ascii_case(known);
        // A `.git` is judged by where it leads.
        if kind.is_symlink() && name != ".git" {
            links.push(git_dir.join(name));
        } else if kind.is_dir()
            && (WRITTEN_IN_PLACE.into_iter().any(is) || is("info") && enters_info(&git_dir.join(&name)))
        {
            pending.push(git_dir.join(name));
        }
    }
    while let Some(directory) = pending.pop() {
        for (name, kind) in host.insist(&directory, || host.list(&directory))? {
            if kind.is_symlink() {
                links.push(directory.join(name));
            } else if kind.is_dir() {
                pending.push(directory.join(name));
            }
        }
    }
    // Emacs locks a file that it edits with a link of such a name. Git writes to none.
    let is_lock =
        |link: &RealPath| link.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".#"));
    links.retain(|link| note.is_checked(link) && !is_lock(link));
    Ok(links)
}
