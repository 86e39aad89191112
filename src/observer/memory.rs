//! Reading a call's text out of the process that makes it.

use std::io::IoSliceMut;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::io::{Errno, Result};

/// The bytes at `address`, up to a NUL.
pub fn read_text(pid: u32, address: u64) -> Result<Vec<u8>> {
    const PAGE: usize = 4096;
    let (mut bytes, base) = ([0; libc::PATH_MAX as usize], address as usize);
    // In two parts, because the string may end just before a page that is not mapped.
    let first = PAGE - base % PAGE;
    let parts = [
        RemoteIoVec { base, len: first },
        RemoteIoVec { base: base.checked_add(first).ok_or(Errno::FAULT)?, len: bytes.len() - first },
    ];
    let length =
        process_vm_readv(Pid::from_raw(pid.cast_signed()), &mut [IoSliceMut::new(&mut bytes)], &parts)
            .map_err(|_| Errno::FAULT)?;
    let end = bytes[..length].iter().position(|&byte| byte == 0);
    end.map(|end| bytes[..end].to_vec()).ok_or(Errno::NAMETOOLONG)
}
