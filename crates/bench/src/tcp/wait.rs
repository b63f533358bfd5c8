//! Waits that Ctrl-C turns into errors, so that hosts and processes are dropped on the way out.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::worker::now;

/// Long enough that reaching it means a hang, not a slow machine.
const HANG_TIMEOUT: Duration = Duration::from_secs(60);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub(crate) fn catch_interruptions() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub(crate) fn check() -> Result<()> {
    ensure!(!INTERRUPTED.load(Relaxed), "interrupted");
    Ok(())
}

/// Wakes seldom, since something is being measured meanwhile.
pub(crate) fn sleep_until(time: Duration) -> Result<()> {
    while let Some(left) = time.checked_sub(now()) {
        check()?;
        std::thread::sleep(left.min(Duration::from_millis(200)));
    }
    Ok(())
}

/// Polls, less and less often, until there is an answer. The timeout allows for `expected` on top of its usual length.
pub(crate) fn wait_for<T>(
    what: &str,
    expected: Duration,
    mut ask: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let began = now();
    loop {
        if let Some(answer) = ask()? {
            return Ok(answer);
        }
        let waited = now() - began;
        ensure!(waited < expected + HANG_TIMEOUT, "gave up waiting for {what}");
        sleep_until(now() + (waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(20)))?;
    }
}
