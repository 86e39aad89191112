//! Our own messages. They go to standard error: standard output is the command's alone.

use std::fmt::Debug;
use std::io::Write;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Prints events up to this level, a line each.
struct Lines(Level);

pub fn install(verbose: bool, quiet: bool) {
    let level = match (verbose, quiet) {
        (true, _) => Level::DEBUG,
        (_, true) => Level::WARN,
        _ => Level::INFO,
    };
    let _ = tracing::subscriber::set_global_default(Lines(level));
}

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= self.0
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::from("sandbox-run: ");
        if *event.metadata().level() == Level::WARN {
            line.push_str("warning: ");
        }
        event.record(&mut |_: &tracing::field::Field, value: &dyn Debug| line += &format!("{value:?}"));
        line.push('\n');
        // One write, so that it is not torn by the command's own.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    // The program has no spans.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
