//! The service's log. No client or peer can fill it, and a reader that has stalled holds up no traffic.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Each message of the source is logged so often in each period.
const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);

/// Lines are lost while this many wait to be written.
const MAX_WAITING: usize = 1024;
const MAX_FLUSH: Duration = Duration::from_secs(1);

enum Item {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

/// Dropping it waits a little for the last lines to be written.
pub(crate) struct Log(SyncSender<Item>);

pub(crate) fn start(level: Level) -> io::Result<Log> {
    let (queue, items) = mpsc::sync_channel(MAX_WAITING);
    std::thread::Builder::new().name("tasio-log".into()).spawn(move || {
        for item in items {
            match item {
                Item::Line(line) => _ = io::stderr().write_all(&line),
                Item::Flush(done) => _ = done.send(()),
            }
        }
    })?;
    let log = Log(queue.clone());
    tracing_subscriber::fmt()
        .with_max_level(level)
        .event_format(Limited { inner: fmt::format().with_target(false), periods: Mutex::default() })
        .with_writer(move || Lines(queue.clone()))
        .init();
    Ok(log)
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, written) = mpsc::channel();
        if self.0.try_send(Item::Flush(done)).is_ok() {
            let _ = written.recv_timeout(MAX_FLUSH);
        }
    }
}

struct Lines(SyncSender<Item>);

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Item::Line(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Limited<F> {
    inner: F,
    /// When each message's period began, and how often it has come since.
    periods: Mutex<HashMap<Identifier, (Instant, u32)>>,
}

impl<F> Limited<F> {
    /// Gives nothing if the message is to be left out, and otherwise how many were before it.
    fn admit(&self, message: Identifier) -> Option<u32> {
        let (mut periods, now) =
            (self.periods.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let (began, count) = periods.entry(message).or_insert((now, 0));
        if now - *began >= PERIOD {
            *began = now;
            return Some(std::mem::replace(count, 1).saturating_sub(BURST));
        }
        *count = count.saturating_add(1);
        (*count <= BURST).then_some(0)
    }
}

impl<S, N, F> FormatEvent<S, N> for Limited<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let Some(left_out) = self.admit(event.metadata().callsite()) else { return Ok(()) };
        self.inner.format_event(context, out.by_ref(), event)?;
        if left_out == 0 {
            Ok(())
        } else {
            writeln!(out, "    ({left_out} more like this were left out before it)")
        }
    }
}
