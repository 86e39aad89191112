//! Reading and flagging the entries of a checkout's index. Git runs only with a repository of ours.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::files::Host;
use crate::paths::RealPath;
use crate::policy::git;
use crate::policy::git_index::{self, Entry};
use crate::policy::trace::Tracer;
use crate::work::git::{Scratch, is_sha256};

const MAX_BYTES: u64 = 1 << 30;

pub struct Index<'a> {
    pub host: &'a Host,
    pub store: &'a RealPath,
    pub git_dir: &'a RealPath,
    pub work_tree: &'a RealPath,
}

impl Index<'_> {
    pub fn for_each(&self, mut visit: impl FnMut(Entry<'_>)) -> io::Result<()> {
        let Some((bytes, is_sha256)) = self.read()? else { return Ok(()) };
        if git_index::for_each_in(&bytes, is_sha256, &mut visit) { Ok(()) } else { self.ask_git(visit) }
    }

    /// Whether an entry [is stray](Entry::is_stray).
    pub fn has_stray(&self) -> io::Result<bool> {
        let Some((bytes, is_sha256)) = self.read()? else { return Ok(false) };
        let mut found = false;
        git_index::has_stray(&bytes, is_sha256)
            .map_or_else(|| self.ask_git(|entry| found |= entry.is_stray()).map(|()| found), Ok)
    }

    /// The file, if there is one, and whether its repository uses SHA-256.
    fn read(&self) -> io::Result<Option<(Vec<u8>, bool)>> {
        let path = self.git_dir.join("index");
        let Some(bytes) = self.host.tree.read(path.relative(), MAX_BYTES)? else { return Ok(None) };
        let tracer = Tracer::default();
        let file = git::common_dir_of(&tracer, self.git_dir).join("config");
        let config = git::read(&tracer, &tracer.trace(&file, &*file).real);
        if config.is_none() && file.exists() {
            return Err(io::Error::other(format!("cannot read {file}")));
        }
        Ok(Some((bytes, is_sha256(&config.unwrap_or_default()))))
    }

    fn ask_git(&self, mut visit: impl FnMut(Entry<'_>)) -> io::Result<()> {
        let (scratch, mut command) = self.git(&["ls-files", "-t", "--stage", "-z"])?;
        // Each is `TAG MODE ID STAGE<tab>PATH`.
        for line in scratch.finish(&mut command, b"")?.split(|&byte| byte == 0) {
            let Some(tab) = line.iter().position(|&byte| byte == b'\t') else { continue };
            let mode =
                line.get(2..8).and_then(|mode| u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok());
            let path = Path::new(OsStr::from_bytes(&line[tab + 1..]));
            visit(Entry {
                stamp: [0; 3],
                path,
                mode: mode.unwrap_or_default(),
                skips_worktree: line[0] == b'S',
                is_unmerged: !line[..tab].ends_with(b"0"),
            });
        }
        Ok(())
    }

    /// Sets or clears git's skip-worktree flag. Each path must have an entry.
    pub fn flag(&self, paths: &[PathBuf], on: bool) -> io::Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let input: Vec<u8> =
            paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
        let flag = if on { "--skip-worktree" } else { "--no-skip-worktree" };
        // Git makes a new file, and our umask could close that to the others who share the repository.
        let mode = self.host.tree.node(self.git_dir.join("index").relative())?.map_or(0, |it| it.mode);
        let shared = format!("core.sharedRepository=0{:o}", mode & 0o666 | 0o600);
        let (scratch, mut command) = self.git(&["-c", &shared, "update-index", flag, "-z", "--stdin"])?;
        // Git does not wait for the lock of another git.
        for _ in 0..20 {
            if scratch.finish(&mut command, &input).is_ok() {
                return Ok(());
            }
            std::thread::sleep(std::time::Duration::from_millis(25));
        }
        scratch.finish(&mut command, &input).map(drop)
    }

    fn git(&self, arguments: &[&str]) -> io::Result<(Scratch, Command)> {
        let scratch = Scratch::new(self.store, &git::common_dir_of(&Tracer::default(), self.git_dir))?;
        scratch.load_shared_indexes(&self.host.tree, self.git_dir.relative())?;
        let mut command = scratch.command(arguments);
        command.env("GIT_INDEX_FILE", &*self.git_dir.join("index"));
        command.env("GIT_WORK_TREE", &**self.work_tree).current_dir(self.work_tree);
        Ok((scratch, command))
    }
}
