//! A value that is too large for a message, as a sealed file in memory to send with one.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, SealFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{decode, encode};

/// More than the largest command line that the kernel takes, with a large policy.
const MAX_BYTES: i64 = 16 << 20;
const FIXED: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::WRITE);

pub fn empty() -> io::Result<OwnedFd> {
    Ok(rustix::fs::memfd_create("blob", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
}

pub fn fill(blob: &OwnedFd, bytes: &[u8]) -> io::Result<()> {
    if rustix::io::write(blob, bytes)? < bytes.len() {
        return Err(io::ErrorKind::StorageFull.into());
    }
    Ok(rustix::fs::fcntl_add_seals(blob, FIXED | SealFlags::SEAL)?)
}

pub fn pack(value: &impl Serialize) -> io::Result<OwnedFd> {
    let blob = empty()?;
    pack_into(&blob, value).map(|()| blob)
}

pub fn pack_into(empty: &OwnedFd, value: &impl Serialize) -> io::Result<()> {
    fill(empty, &encode(value)?).and_then(|()| check(empty)).map(drop)
}

/// Returns the length. Only a file in memory has seals, and only such a one cannot make its reader
/// wait. With them, every reader sees the same.
pub fn check(blob: &OwnedFd) -> io::Result<usize> {
    let seals = rustix::fs::fcntl_get_seals(blob)?;
    match rustix::fs::fstat(blob)?.st_size {
        length if length > MAX_BYTES => Err(io::Error::other("it is larger than 16 MiB")),
        length if seals.contains(FIXED) => Ok(length as usize),
        _ => Err(io::Error::other("it is malformed")),
    }
}

pub fn unpack<T: DeserializeOwned>(blob: &OwnedFd) -> io::Result<T> {
    let mut bytes = vec![0; check(blob)?];
    rustix::io::pread(blob, &mut bytes, 0)?;
    decode(&bytes)
}
