//! The paths in git's index, read without starting git. The format is that of gitformat-index(5).

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const EXTENDED: u16 = 0x4000;
const STAGE: u16 = 0x3000;
const SKIP_WORKTREE: u16 = 0x4000;
const NAME_LENGTH: u16 = 0xfff;
/// The ten numbers that `stat` gave.
const STAT_BYTES: usize = 40;

pub struct Entry<'a> {
    pub path: &'a Path,
    pub mode: u32,
    /// The file's time of last change in seconds and nanoseconds, and its inode, when git last looked.
    pub stamp: [u32; 3],
    pub skips_worktree: bool,
    /// It is one side of a conflict.
    pub is_unmerged: bool,
}

impl Entry<'_> {
    pub fn is_gitlink(&self) -> bool {
        self.mode & 0o170000 == 0o160000
    }

    /// Whether it leads out of the work tree or into a git directory. Git makes no such entry, but does not
    /// check those that it reads: `git checkout` writes the file, and `git status` enters the repository.
    pub fn is_stray(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        let is_stray = |name: &[u8]| name == b".." || name.eq_ignore_ascii_case(b".git");
        path.starts_with(b"/") || path.split(|&byte| byte == b'/').any(is_stray)
    }
}

/// Calls `visit` for each entry. False, and no call: git may read this file otherwise, so git must be asked.
///
/// The file does not say how long an object id is, and a command can write one that looks harmless with the
/// other length.
pub fn for_each_in(bytes: &[u8], is_sha256: bool, mut visit: impl FnMut(Entry<'_>)) -> bool {
    parse(bytes, is_sha256, &mut |_| ()).and_then(|()| parse(bytes, is_sha256, &mut visit)).is_some()
}

/// As [`for_each_in`], for a file that git wrote: only one length makes that come out even.
pub fn for_each(bytes: &[u8], mut visit: impl FnMut(Entry<'_>)) -> bool {
    [false, true].into_iter().any(|is_sha256| for_each_in(bytes, is_sha256, &mut visit))
}

/// Whether an entry [is stray](Entry::is_stray). None: git must be asked.
pub fn has_stray(bytes: &[u8], is_sha256: bool) -> Option<bool> {
    let mut found = false;
    parse(bytes, is_sha256, &mut |entry| found |= entry.is_stray()).map(|()| found)
}

fn parse(bytes: &[u8], is_sha256: bool, visit: &mut dyn FnMut(Entry<'_>)) -> Option<()> {
    let id_length = if is_sha256 { 32 } else { 20 };
    let mut rest = bytes.get(..bytes.len().checked_sub(id_length)?)?.strip_prefix(b"DIRC")?;
    let (version, count) = (u32::from_be_bytes(take(&mut rest)?), u32::from_be_bytes(take(&mut rest)?));
    if !(2..=4).contains(&version) {
        return None;
    }
    let mut name = Vec::new();
    for _ in 0..count {
        let before = rest.len();
        let (numbers, _) = rest.split_off(..STAT_BYTES + id_length)?.as_chunks();
        let [seconds, nanoseconds, inode, mode] = [0, 1, 5, 6].map(|at| u32::from_be_bytes(numbers[at]));
        let flags = u16::from_be_bytes(take(&mut rest)?);
        let extended = if flags & EXTENDED != 0 { u16::from_be_bytes(take(&mut rest)?) } else { 0 };
        let kept = if version == 4 { name.len().checked_sub(take_varint(&mut rest)?)? } else { 0 };
        name.truncate(kept);
        name.extend_from_slice(std::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_bytes());
        rest.split_off(..name.len() - kept + 1)?;
        if version != 4 {
            let length = before - rest.len();
            rest.split_off(..length.next_multiple_of(8) - length)?;
        }
        if name.is_empty() || usize::from(flags & NAME_LENGTH) != name.len().min(NAME_LENGTH.into()) {
            return None;
        }
        let path = Path::new(OsStr::from_bytes(&name));
        visit(Entry {
            path,
            mode,
            stamp: [seconds, nanoseconds, inode],
            skips_worktree: extended & SKIP_WORKTREE != 0,
            is_unmerged: flags & STAGE != 0,
        });
    }
    while !rest.is_empty() {
        // These have git take entries from another file, from other offsets, or from trees.
        if [*b"link", *b"IEOT", *b"EOIE", *b"sdir"].contains(&take(&mut rest)?) {
            return None;
        }
        let length = u32::from_be_bytes(take(&mut rest)?);
        rest.split_off(..length as usize)?;
    }
    Some(())
}

fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn take_varint(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let [byte] = take(rest)?;
        value = value.checked_add(usize::from(byte & 0x7f))?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}
