//! Handing a test over to libFuzzer, which only `scripts/fuzz` links in.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};

type Callback = extern "C" fn(*const u8, usize) -> c_int;
type Driver = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char, Callback) -> c_int;
type Check = &'static dyn Fn(&[u8]);

thread_local! {
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
}

/// A panic cannot leave this, so it aborts, and libFuzzer saves the input.
extern "C" fn callback(bytes: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer passes an allocation of that length, also for none, and keeps it until we return.
    let input = unsafe { std::slice::from_raw_parts(bytes, length) };
    CHECK.get().expect("libFuzzer calls on the thread that started it")(input);
    0
}

/// Calls `check` with each input, and ends the process. `arguments` are libFuzzer's own.
pub fn run<'a>(arguments: impl Iterator<Item = &'a str>, check: Check) -> ! {
    // By name and not by a `cfg`, so that every build of the tests compiles and lints this file.
    // SAFETY: the name ends with a NUL.
    let driver = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"LLVMFuzzerRunDriver".as_ptr()) };
    assert!(!driver.is_null(), "this build has no libFuzzer: run scripts/fuzz");
    let words = ["fuzz"].into_iter().chain(arguments).map(|word| CString::new(word).unwrap().into_raw());
    let mut words: Vec<_> = words.chain([std::ptr::null_mut()]).collect();
    let (mut count, mut argv) = (words.len() as c_int - 1, words.as_mut_ptr());
    CHECK.set(Some(check));
    // SAFETY: this is its signature in FuzzerDriver.cpp, and `argv` holds `count` strings that are never freed.
    let status =
        unsafe { std::mem::transmute::<*mut libc::c_void, Driver>(driver)(&mut count, &mut argv, callback) };
    std::process::exit(status)
}
