//! Our own messages. They go to standard error: standard output is the command's alone.

use std::cell::Cell;
use std::fmt;
use std::io::Write;
use std::time::Instant;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::error::Error;
use crate::logger::lines::inert;
use crate::supervisor::{capacity, stderr};

thread_local! {
    pub static JSON_ERRORS: Cell<bool> = const { Cell::new(false) };
}

/// Says why we end with the status of our own failure.
pub fn fatal(error: &Error) {
    let error = capacity::name_limit(error.clone());
    if JSON_ERRORS.get() { write_json(&error.to_json()) } else { tracing::error!("{error}") }
}

pub fn write_json(error: &serde_json::Value) {
    let line = inert(&format!("{}\n", serde_json::json!({ "error": error })));
    let _ = stderr::Writer.write_all(line.as_bytes());
}

pub fn install(verbose: bool, quiet: bool) {
    let level = match (verbose, quiet) {
        (true, _) => Level::DEBUG,
        (_, true) => Level::WARN,
        _ => Level::INFO,
    };
    let writer = (|| stderr::Writer).and((|| stderr::Warnings).with_max_level(Level::WARN));
    let subscriber = tracing_subscriber::fmt().with_max_level(level).with_writer(writer);
    let _ = tracing::subscriber::set_global_default(subscriber.event_format(Lines(Instant::now())).finish());
}

/// A line for each event. A step that `-v` shows has its time since this instant.
struct Lines(Instant);

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        line.write_str("sandbox-run: ")?;
        match *event.metadata().level() {
            Level::WARN => line.write_str("warning: ")?,
            Level::DEBUG => write!(line, "[{:7.2} ms] ", self.0.elapsed().as_secs_f64() * 1000.0)?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
