//! How a call inside the library ends.

use tasio_client::Errno;

/// Why a call did not produce a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Error(Errno),
    /// libc must make the call.
    Pass,
    /// A signal waits to be handled. If its handler has `SA_RESTART`, the call then starts again.
    Restartable,
    Cancelled,
}

impl From<Errno> for Stop {
    fn from(error: Errno) -> Self {
        Self::Error(error)
    }
}

pub(crate) type Outcome<T> = Result<T, Stop>;
