//! `--report`: a run's summary. The fields are a public interface. Add to them; never rename one.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Instant;

use rustix::fs::OFlags;
use serde::Serialize;

use crate::error::{Cannot, Result};
use crate::file::{open_directory_unfollowed, open_private};
use crate::logger::lines::{Exit, inert};
use crate::paths::RealPath;
use crate::protocol::log::Denial;
use crate::protocol::messages::Usage;
use crate::store::Kept;
use crate::sys::descriptor::path_of;
use crate::work::Shelf;

/// What a run and an `exec` have in common.
#[derive(Serialize)]
pub struct Summary<'a> {
    #[serde(flatten)]
    exit: &'a Exit,
    name: &'a str,
    command: Vec<String>,
    seconds: f64,
    cpu_seconds: f64,
    peak_memory_bytes: u64,
}

#[derive(Serialize)]
pub struct RunSummary<'a> {
    #[serde(flatten)]
    pub summary: Summary<'a>,
    pub policy: serde_json::Value,
    pub denials: &'a [Denial],
    pub kept: Option<String>,
    pub kept_files: Vec<String>,
}

impl<'a> Summary<'a> {
    pub fn new(exit: &'a Exit, name: &'a str, command: Vec<String>, began: Instant, usage: Usage) -> Self {
        let (seconds, cpu_seconds) = (began.elapsed().as_secs_f64(), usage.cpu_time.as_secs_f64());
        Self { exit, name, command, seconds, cpu_seconds, peak_memory_bytes: usage.peak_memory_bytes }
    }
}

/// Opened before the command starts, so that it cannot put a link there.
pub struct Report(File);

impl Report {
    /// For a path that the policy has resolved.
    pub fn open(path: &RealPath) -> Result<Self> {
        let is_socket = |file: &File| file.metadata().is_ok_and(|file| file.file_type().is_socket());
        if let Some(socket) = super::descriptors::named(path).filter(is_socket) {
            return Ok(Self(socket));
        }
        open_private(path, OFlags::TRUNC).map(Self).cannot(format_args!("write the report {path}"))
    }

    /// For a path in which a running sandbox may have put a link since it was resolved.
    pub fn open_unfollowed(path: &RealPath) -> Result<Self> {
        let file = open_directory_unfollowed(&path.join("..")).and_then(|directory| {
            let within = Path::new(&path_of(&directory)).join(path.file_name().unwrap_or_default());
            open_private(&within, OFlags::NOFOLLOW | OFlags::TRUNC)
        });
        file.map(Self).cannot(format_args!("write the report {path}"))
    }

    pub fn write(mut self, summary: &impl Serialize) {
        let text = inert(&format!("{:#}\n", serde_json::json!(summary)));
        self.0
            .write_all(text.as_bytes())
            .cannot("write the report")
            .unwrap_or_else(|error| tracing::error!("{error}"));
    }
}

/// The first thousand of the files that a run has left.
pub fn files_in(kept: &Kept, has_overlay: bool) -> Vec<String> {
    let held_back = has_overlay.then(|| Shelf::open()?.held_back(&kept.name())).transpose();
    let held_back =
        held_back.inspect_err(|error| tracing::warn!("the report lacks the changed files: {error}"));
    held_back.iter().flatten().flatten().map(ToString::to_string).chain(kept.files()).take(1000).collect()
}
