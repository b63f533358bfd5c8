//! The service's log. No client or peer can fill it, and a reader that has stalled holds up no traffic.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{Format, Writer};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Each call site logs at most this many messages in each period.
const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);

/// Lines are lost while this many wait to be written.
const MAX_WAITING: usize = 1024;
const MAX_FLUSH: Duration = Duration::from_secs(1);

enum LogMessage {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

/// Dropping it waits a little for the last lines to be written.
pub(crate) struct LogGuard(SyncSender<LogMessage>);

pub(crate) fn start(level: Level) -> io::Result<LogGuard> {
    let (queue, items) = mpsc::sync_channel(MAX_WAITING);
    std::thread::Builder::new().name("tasio-log".into()).spawn(move || {
        for item in items {
            match item {
                LogMessage::Line(line) => _ = io::stderr().write_all(&line),
                LogMessage::Flush(done) => _ = done.send(()),
            }
        }
    })?;
    let log = LogGuard(queue.clone());
    tracing_subscriber::fmt()
        .with_max_level(level)
        .event_format(RateLimited { inner: fmt::format().with_target(false), periods: Mutex::default() })
        .with_writer(move || Lines(queue.clone()))
        .init();
    Ok(log)
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        let (done, written) = mpsc::channel();
        if self.0.try_send(LogMessage::Flush(done)).is_ok() {
            let _ = written.recv_timeout(MAX_FLUSH);
        }
    }
}

struct Lines(SyncSender<LogMessage>);

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(LogMessage::Line(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct RateLimited {
    inner: Format,
    /// When each message's period began, and how often it has come since.
    periods: Mutex<HashMap<Identifier, (Instant, u32)>>,
}

impl RateLimited {
    /// Returns `None` if the message must be suppressed, and otherwise how many from its call site were suppressed
    /// before it.
    fn admit(&self, message: Identifier) -> Option<u32> {
        let mut periods = self.periods.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        let (began, count) = periods.entry(message).or_insert((now, 0));
        if now - *began >= PERIOD {
            *began = now;
            return Some(std::mem::replace(count, 1).saturating_sub(BURST));
        }
        *count = count.saturating_add(1);
        (*count <= BURST).then_some(0)
    }
}

impl<S, N> FormatEvent<S, N> for RateLimited
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let Some(left_out) = self.admit(event.metadata().callsite()) else { return Ok(()) };
        self.inner.format_event(context, out.by_ref(), event)?;
        if left_out != 0 {
            writeln!(out, "    ({left_out} more like this were left out before it)")?;
        }
        Ok(())
    }
}
