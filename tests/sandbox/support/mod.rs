//! The harness. A test gets a [`Scratch`], builds commands from it, and judges their [`Outcome`].

mod documents;
mod internet;
mod lasting;
mod outcome;
mod remote;
mod running;
mod scratch;
mod screen;
mod shell;
mod skips;
mod suite;
mod terminal;

use std::time::{Duration, Instant};

use nix::unistd::{getegid, geteuid};
use serde_json::Value;

pub use documents::{Feed, fenced_block, with_bom_and_crlf};
pub use internet::{COMPANY_CA, Internet, each_caller_online};
pub use outcome::Outcome;
pub use running::{Run, is_alive};
pub use scratch::Scratch;
pub use screen::Screen;
pub use shell::Shell;
pub use skips::skip;
use skips::{is_ci, or_skip};
pub use terminal::{CTRL_C, CTRL_D, CTRL_Z, PROMPT, Terminal};

pub const EACCES: &str = "Permission denied";
pub const EBADF: &str = "Bad file descriptor";
pub const EBUSY: &str = "Device or resource busy";
pub const ENOENT: &str = "No such file or directory";
pub const EPERM: &str = "Operation not permitted";
pub const EROFS: &str = "Read-only file system";

/// Lacks only its code. A test that uses it calls `needs("perl")`.
pub const PERL: &str = "perl -MFcntl -MSocket -le";
pub const PYTHON: &str = "/usr/bin/python3";

/// Not `nobody`: unmapped ids show as that one, which would hide a wrong id map.
const ORDINARY_ID: u32 = 54321;

/// Long enough for an emulated CPU. Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(120);

/// Runs `test` as an ordinary user, then as root, each in a fresh scratch directory.
pub fn each_caller(test: impl Fn(&Scratch)) {
    if geteuid().is_root() {
        or_skip(|| {
            test(&Scratch::new(ORDINARY_ID, ORDINARY_ID));
            test(&Scratch::new(0, 0));
        });
    } else {
        assert!(!is_ci(), "the root half of every test needs root");
        or_skip(|| test(&Scratch::new(geteuid().as_raw(), getegid().as_raw())));
    }
}

/// Runs `test` as root only.
pub fn as_root(test: impl Fn(&Scratch)) {
    if geteuid().is_root() {
        or_skip(|| test(&Scratch::new(0, 0)));
    } else {
        skip("it needs root");
    }
}

/// Polls `condition` until it holds. Returns false if the deadline passes first.
#[must_use]
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > DEADLINE {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

/// The element of a JSON array whose `key` is `value`.
#[track_caller]
pub fn entry<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let mut entries = list.as_array().expect("an array").iter();
    match entries.find(|entry| entry[key] == value) {
        Some(entry) => entry,
        None => panic!("no entry with {key} = {value} in {list:#}"),
    }
}
