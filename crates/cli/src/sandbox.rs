//! What the seccomp filters that `tasio run` has inherited let it use.

use std::sync::OnceLock;

use tasio_interpose::seccomp::calls::{COMMON, Call};
use tasio_interpose::seccomp::{Forbidden, filter_count, try_calls};

/// How many filters there are.
pub(crate) fn filters() -> u32 {
    static COUNT: OnceLock<u32> = OnceLock::new();
    *COUNT.get_or_init(filter_count)
}

/// Checks that a part of tasio which makes these calls would not be killed.
pub(crate) fn permits(calls: &[&'static [Call]]) -> Result<(), Forbidden> {
    if filters() == 0 {
        return Ok(());
    }
    try_calls(&[&[COMMON], calls].concat())
}
