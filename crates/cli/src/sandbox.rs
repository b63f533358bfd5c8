//! What the seccomp filters that `tasio run` has inherited let it use.

use std::sync::LazyLock;

use tasio_interpose::seccomp::calls::{COMMON, Call};
use tasio_interpose::seccomp::{Forbidden, filter_count, try_calls};

/// How many filters there are.
pub(crate) static FILTERS: LazyLock<u32> = LazyLock::new(filter_count);

/// Checks that a part of tasio which makes these calls would not be killed.
pub(crate) fn permits(calls: &[&'static [Call]]) -> Result<(), Forbidden> {
    if *FILTERS == 0 {
        return Ok(());
    }
    try_calls(&[&[COMMON], calls].concat())
}
