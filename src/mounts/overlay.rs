//! Holding writes back in an overlay.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::mount::UnmountFlags;
use rustix::process::{chdir, chroot, fchdir};

use super::calls::*;
use crate::paths::RealPath;
use crate::sys::descriptor::path_of;

/// Covers `path` with an overlay of itself.
///
/// An overlay shows what lies under the mounts in its lower directory. For a sub-agent those are its
/// parent's guards, so each is put back on top.
pub fn mount(root: &OwnedFd, path: &RealPath, upper: &RealPath, work: &RealPath) -> io::Result<()> {
    let (lower, upper, work) = (open(root, path)?, open(root, upper)?, open(root, work)?);
    let (mut below, unmounted) = (mounts_below(&lower, root)?, clone_mount(&lower)?);
    below.sort_by_key(|within| within.as_os_str().len());
    let (mut pins, mut covered) = (Vec::new(), Vec::new());
    for within in below.iter().filter(|within| within.parent().is_some()) {
        let found = match open(&lower, within) {
            _ if covered.iter().any(|above| within.starts_with(above)) => continue,
            // It lies under another mount, where nobody reaches it.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
            found => found?,
        };
        // A path that is mounted on itself only to pin it must lead into the overlay too.
        let is_pin = !is_read_only(&found)? && identity(&found)? == identity(&open(&unmounted, within)?)?;
        if is_pin { pins.push(within) } else { covered.push(within) }
    }
    let masks = (!covered.is_empty()).then(|| mount_masks(&lower, &covered)).transpose()?;
    // By descriptor, so that no character in a name can be taken for a separator.
    let [layers, upper, work] = [&lower, &upper, &work].map(path_of);
    let layers = masks.iter().fold(layers, |rest, top| format!("{0}/points:{0}/files:{rest}", path_of(top)));
    let options = [("lowerdir", &*layers), ("upperdir", &upper), ("workdir", &work), ("userxattr", "")];
    let overlay = new_file_system("overlay", &options, PLAIN)?;
    masks.iter().try_for_each(|masks| rustix::mount::unmount(path_of(masks), UnmountFlags::DETACH))?;
    attach(&overlay, &lower)?;
    let put_back = |from, within| attach(&clone_tree(&open(from, within)?)?, &open(&overlay, within)?);
    pins.iter().try_for_each(|within| put_back(&overlay, within))?;
    covered.iter().try_for_each(|within| put_back(&lower, within))
}

/// Mounts two layers that keep what is at the `covered` paths out of the overlay. `files` has an empty file at
/// each, where the kernel stops looking, and `points` has something of the right type to mount on.
///
/// A mount alone would not do. It stops a rename or a removal only in its own namespace, and a parent
/// can be handed a descriptor of the overlay. A rename would copy a hidden file to the upper directory.
fn mount_masks(lower: &OwnedFd, covered: &[&RealPath]) -> io::Result<OwnedFd> {
    let masks = new_tmpfs("700", None)?;
    for (&within, layer) in covered.iter().flat_map(|within| [(within, "points"), (within, "files")]) {
        for step in within.ancestors().map(RealPath::new) {
            let place = RealPath::new(path_of(&masks)).join(layer).join(&step);
            let mode = rustix::fs::fstat(open(lower, &step)?)?.st_mode;
            let is_file = mode & libc::S_IFMT != libc::S_IFDIR || layer == "files" && step == *within;
            std::fs::create_dir_all(place.join(if is_file { ".." } else { "." }))?;
            // A directory shows with the mode that it has in its topmost layer.
            if is_file { std::fs::write(place, "")? } else { rustix::fs::chmod(&*place, mode.into())? }
        }
    }
    attach(&masks, lower).map(|()| masks)
}

/// The mounts in `directory`, by their paths from there. By their whole paths, a command
/// could have some left out, by renaming a directory above its grant while we read.
pub fn mounts_below(directory: &OwnedFd, root: &OwnedFd) -> io::Result<Vec<RealPath>> {
    let here = std::fs::File::open(".")?;
    chdir("/proc/self").and_then(|()| chroot(path_of(directory)))?;
    let table = std::fs::read("mountinfo");
    fchdir(root).and_then(|()| chroot(".")).and_then(|()| fchdir(here))?;
    let point = |line: &[u8]| line.split(|&byte| byte == b' ').nth(4).map(unescape);
    Ok(table?.split(|&byte| byte == b'\n').filter_map(point).collect())
}

/// The kernel writes a space, a tab, a newline and a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> RealPath {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |value, digit| value << 3 | digit & 7));
        path.extend(rest);
    }
    RealPath::new(OsStr::from_bytes(&path))
}
