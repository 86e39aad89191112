//! Relaying between two TCP connections, without a buffer for each.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use tokio::io::Interest;
use tokio::net::TcpStream;

const CHUNK: usize = 256 * 1024;

thread_local! {
    /// All connections share it, which is safe because it holds no data across an `await`.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]);
    static UNSENT: Cell<usize> = const { Cell::new(0) };
}

/// Counts a connection on which the command may have sent something that has yet to go out.
pub struct Unsent(());

impl Unsent {
    pub fn new() -> Self {
        UNSENT.set(UNSENT.get() + 1);
        Self(())
    }

    pub fn is_any() -> bool {
        UNSENT.get() > 0
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        UNSENT.set(UNSENT.get() - 1);
    }
}

struct Joined {
    inside: TcpStream,
    outside: TcpStream,
    is_broken: Cell<bool>,
    /// False if the relay was cut short.
    has_ended: Cell<bool>,
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.is_broken.get() || !self.has_ended.get() {
            [&self.inside, &self.outside].into_iter().for_each(reset_on_close);
        }
    }
}

/// Returns when both directions have ended.
pub async fn join(inside: TcpStream, outside: TcpStream, unsent: Unsent) {
    let joined =
        Rc::new(Joined { inside, outside, is_broken: Cell::new(false), has_ended: Cell::new(false) });
    let other = joined.clone();
    // In a set, so that it ends if we are dropped.
    let mut back = tokio::task::JoinSet::new();
    back.spawn_local(async move { other.relay_one_way(&other.outside, &other.inside).await });
    // Until all has gone out, a close sends a reset, so the server cannot take part of the data for all of it.
    reset_on_close(&joined.outside);
    joined.relay_one_way(&joined.inside, &joined.outside).await;
    let _ = set_socket_linger(&joined.outside, None);
    drop(unsent);
    back.join_next().await;
    joined.has_ended.set(true);
}

pub fn reset_on_close(stream: &TcpStream) {
    let _ = set_socket_linger(stream, Some(Duration::ZERO));
}

impl Joined {
    async fn relay_one_way(&self, from: &TcpStream, to: &TcpStream) {
        if copy(from, to).await.is_err() {
            self.is_broken.set(true);
        }
        // If one end is gone, the other direction delivers what has come, and then ends too.
        let _ = shutdown(to, if self.is_broken.get() { Shutdown::Read } else { Shutdown::Write });
    }
}

/// Peeks at the input, writes what `to` accepts, and then consumes just that much. The rest stays in
/// the kernel's receive buffer, so TCP slows the sender down.
async fn copy(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    loop {
        from.readable().await?;
        to.writable().await?;
        let moved = BUFFER.with_borrow_mut(|buffer| -> io::Result<usize> {
            let (seen, _) =
                from.try_io(Interest::READABLE, || Ok(recv(from, &mut buffer[..], RecvFlags::PEEK)?))?;
            let sent = if seen == 0 { return Ok(0) } else { to.try_write(&buffer[..seen])? };
            recv(from, &mut buffer[..sent], RecvFlags::TRUNC)?;
            Ok(sent)
        });
        match moved {
            Ok(0) => return Ok(()),
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
            // `readable` and `writable` never yield while the socket is ready, so a busy connection would
            // starve the others.
            _ => tokio::task::coop::consume_budget().await,
        }
    }
}
