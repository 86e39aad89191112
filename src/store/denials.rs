//! A live run's latest denials, which its supervisor keeps in the run's directory for `top`.
//!
//! The first line of the file is a JSON list. It is overwritten in place: a command can cause thousands of
//! denials a second, and on ext4 each replacement by rename would start a write to the disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use rustix::fs::{CWD, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::{Run, Store, open_directory};
use crate::paths::RealPath;
use crate::protocol::call::is_run_name;
use crate::protocol::log::{Denial, Denied};
use crate::text::show;

pub const FILE: &str = "denials";
/// How many targets are kept.
const LATEST: usize = 5;
const MAX_CHARS: usize = 400;
const MAX_BYTES: u64 = 32 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Recent {
    pub kind: Denied,
    pub target: String,
    pub reason: String,
    /// How often, since the target came on the list.
    pub count: u64,
    /// Of the last one, in RFC 3339.
    pub time: String,
}

/// The supervisor's side. A run that is denied nothing has no file.
pub struct RecentDenials {
    path: RealPath,
    file: Option<File>,
    /// The latest first.
    list: Vec<Recent>,
}

impl RecentDenials {
    pub fn new(run: &Run) -> Self {
        Self { path: run.path.join(FILE), file: None, list: Vec::new() }
    }

    pub fn add(&mut self, denial: &Denial) -> io::Result<()> {
        let (kind, target, reason) = (denial.kind, clip(&denial.target), clip(&denial.reason));
        let earlier = self.list.iter().position(|recent| recent.kind == kind && recent.target == target);
        let count = earlier.map_or(0, |index| self.list.remove(index).count) + 1;
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        self.list.insert(0, Recent { kind, target, reason, count, time });
        self.list.truncate(LATEST);

        let file = match &self.file {
            Some(file) => file,
            None => {
                // A sub-agent's parent can write here, and could have left a link or a pipe.
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                self.file.insert(rustix::fs::open(&*self.path, flags, Mode::RUSR)?.into())
            }
        };
        file.write_all_at((serde_json::to_string(&self.list)? + "\n").as_bytes(), 0)
    }
}

impl Store {
    /// The latest first. A sub-agent's parent can have written anything there, so no link is followed, and
    /// what is not such a list counts as none.
    pub fn recent_denials(&self, route: &[String]) -> Vec<Recent> {
        let read = || {
            let way = route.iter().flat_map(|name| ["sub", "runs", name]).skip(1);
            let top =
                open_directory(CWD, &*self.path).ok().filter(|_| route.iter().all(|it| is_run_name(it)));
            let directory = { way }.try_fold(top?, open_directory).ok()?;
            Some(crate::file::read_regular(directory, FILE.as_ref(), MAX_BYTES).ok()?.0)
        };
        let parse = |bytes: Vec<u8>| {
            serde_json::from_slice::<Vec<_>>(bytes.split(|&byte| byte == b'\n').next()?).ok()
        };
        // A read can overlap a write.
        let mut list: Vec<Recent> = std::iter::from_fn(read).take(2).find_map(parse).unwrap_or_default();
        list.truncate(LATEST);
        for text in list.iter_mut().flat_map(|it| [&mut it.target, &mut it.reason, &mut it.time]) {
            *text = show(text).to_string();
        }
        list
    }
}

fn clip(text: &str) -> String {
    text.chars().take(MAX_CHARS).chain(text.chars().nth(MAX_CHARS).map(|_| '…')).collect()
}
