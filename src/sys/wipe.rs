//! Clearing the process's own arguments and environment.

use std::ffi::c_char;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    pub(super) static mut environ: *mut *mut c_char;
}

/// Null, or the array that the C library passed to `main`. Only `entry!` sets it.
pub static ARGV: AtomicPtr<*mut c_char> = AtomicPtr::new(std::ptr::null_mut());

/// # Safety
/// `array` is null or a null-terminated array that does not change while the iterator lives.
pub(super) unsafe fn entries(array: *mut *mut c_char) -> impl Iterator<Item = *mut c_char> {
    // SAFETY: each index is read only after all before it were found not to be the terminator.
    (0..)
        .map_while(move |index| (!array.is_null()).then(|| unsafe { *array.add(index) }))
        .take_while(|entry| !entry.is_null())
}

/// Overwrites every variable, and every argument but the program's name, with zeros.
pub fn arguments_and_environment() {
    // SAFETY: both arrays are the C library's, and do not change meanwhile. Their strings are writable up
    // to the NUL, and no reference to one outlives the call that took it.
    unsafe {
        for entry in entries(environ).chain(entries(ARGV.load(Ordering::Relaxed)).skip(1)) {
            (0..libc::strlen(entry)).for_each(|at| entry.add(at).write_volatile(0));
        }
    }
}
