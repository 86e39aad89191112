//! Fuzz targets for what a command says to the proxy before any host is dialled.

mod dns;
mod socks;

use std::task::{Context, Poll, Waker};

/// For a future that has all its input in memory.
fn finish<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("it waits for something other than its client"),
    }
}

/// Asserts that a name has one spelling, and that no resolver takes it for an address.
fn assert_is_plain(name: &str) {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
    assert!(name.len() <= 253 && name.bytes().all(is_plain), "{name:?}");
    assert!(name.split('.').all(|label| (1..=63).contains(&label.len())), "{name:?}");
    let is_number = |label: &str| match label.strip_prefix("0x") {
        Some(digits) => digits.chars().all(|digit| digit.is_ascii_hexdigit()),
        None => label.chars().all(|digit| digit.is_ascii_digit()),
    };
    assert!(!name.split('.').all(is_number), "inet_aton would take {name}");
}
