//! Waits for the kernel to release what a killed service held.

use std::time::{Duration, Instant};
use std::{io, thread};

/// Descriptors close as a process dies, and a kernel thread frees its AF_XDP queues and locked memory
/// some tens of milliseconds later.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// Repeats `attempt` for up to [`RELEASE_WAIT`], for as long as it fails with an error that `is_transient`.
pub(crate) fn retry_while<T>(
    is_transient: impl Fn(&io::Error) -> bool,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + RELEASE_WAIT;
    loop {
        match attempt() {
            Err(error) if is_transient(&error) && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5))
            }
            result => return result,
        }
    }
}
