//! Telling the host's changes from our own.
//!
//! A time stamp cannot show that a file vanished, nor who wrote one. So the ledger notes what the
//! host had at each path when we first looked, and what `apply` is about to put there.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::tree::{Node, Time, Tree};

pub const FILE: &str = "ledger";
pub const NEW_FILE: &str = "ledger.new";

/// By the path on the host.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger(BTreeMap<OsString, Entry>);

#[derive(Default, Serialize, Deserialize)]
pub struct Entry {
    /// What the host had.
    pub first: Option<Node>,
    /// By then the host seemed to have removed it, or moved it or changed its mode.
    pub was_disturbed: bool,
    /// The run's copy, if it was no different then.
    pub idle_copy: Option<Node>,
    /// The states in which `apply` may have left it.
    ours: Vec<Option<Stamp>>,
}

/// What stays the same when a file is copied by us, or loses one of its names.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp(u32, u64, Time);

impl Stamp {
    fn of(node: &Node) -> Self {
        let kind = node.kind().as_raw_mode();
        if node.is_dir() {
            // A new directory stays open to us until it is filled.
            Self(kind | node.mode & 0o077, 0, Time::default())
        } else {
            Self(kind | node.permissions(), node.size, node.modified)
        }
    }
}

pub fn look_alike(one: &Node, other: &Node) -> bool {
    Stamp::of(one) == Stamp::of(other)
}

impl Entry {
    pub fn new(first: Option<Node>, was_disturbed: bool) -> Self {
        Self { first, was_disturbed, ..Self::default() }
    }

    pub fn is_ours(&self, state: Option<&Node>) -> bool {
        self.ours.contains(&state.map(Stamp::of))
    }

    pub fn expect(&mut self, state: Option<&Node>) {
        if !self.is_ours(state) {
            self.ours.push(state.map(Stamp::of));
        }
    }
}

impl Ledger {
    pub fn read(run: &Tree) -> io::Result<Self> {
        let mut bytes = Vec::new();
        match run.file(FILE.as_ref()) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            file => file?.read_to_end(&mut bytes)?,
        };
        postcard::from_bytes(&bytes).map_err(|_| io::Error::other("it is damaged"))
    }

    pub fn save(&self, run: &Tree) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(&run.root, NEW_FILE, flags, Mode::RUSR | Mode::WUSR)?);
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        file.write_all(&bytes)
            .and_then(|()| file.sync_data())
            .and_then(|()| Ok(rustix::fs::renameat(&run.root, NEW_FILE, &run.root, FILE)?))
            .inspect_err(|_| _ = rustix::fs::unlinkat(&run.root, NEW_FILE, AtFlags::empty()))
    }

    pub fn get(&self, target: &Path) -> Option<&Entry> {
        self.0.get(target.as_os_str())
    }

    pub fn entry(&mut self, target: &Path) -> &mut Entry {
        self.0.entry(target.into()).or_default()
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(Path::new)
    }

    /// Where `apply` has set out to write.
    pub fn written(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter(|(_, entry)| !entry.ours.is_empty()).map(|(path, _)| Path::new(path))
    }
}
