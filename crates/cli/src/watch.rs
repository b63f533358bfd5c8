//! `tasio top` and `tasio capture`, and the signals that end them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::net::{Shutdown, shutdown};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tasio_queues::capture::Filter;
use tasio_service::Error;
use tasio_watch::capture::{Capture, CaptureTotals};

use crate::{arguments, ignore_broken_pipes, say};

fn failure(error: std::io::Error) -> Error {
    Error::new("catch signals", error, "check the limits on descriptors and processes")
}

/// A hang-up is left to end the process, since there is then no terminal to put back.
pub(crate) fn top() -> Result<(), Error> {
    let must_stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, must_stop.clone()).map_err(failure)?;
    }
    tasio_watch::top::show(&must_stop)
}

pub(crate) fn capture(arguments: &arguments::CaptureArgs) -> Result<(), Error> {
    ignore_broken_pipes();
    let filter = Filter { port: arguments.port, host: arguments.host };
    let capture = Capture::start(filter, &arguments.write)?;
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(failure)?;
    let stop_handle = capture.stop_handle().map_err(failure)?;
    // The first signal lets the file be finished. The second is for an output that has stalled.
    let follow = move || {
        let mut signals = signals.forever();
        signals.next()?;
        let _ = shutdown(&stop_handle, Shutdown::Both);
        signals.next().map(signal_hook::low_level::emulate_default_handler)
    };
    std::thread::Builder::new().spawn(follow).map_err(failure)?;
    say("capturing until interrupted; spliced connections have no frames");
    let CaptureTotals { captured, missed, is_cut_short } = capture.run(arguments.count)?;
    let more =
        if is_cut_short { ", and the end is lost: the service died, or the output was too slow" } else { "" };
    say(format!("{captured} frames captured, {missed} missed{more}"));
    Ok(())
}
