//! What a user is told when a device fails.

use std::fmt::Display;

/// One line with what failed, why, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause} ({remedy})")]
pub struct Error {
    action: String,
    cause: String,
    remedy: String,
}

impl Error {
    /// The error that reads `cannot ACTION: CAUSE (REMEDY)`.
    pub fn new(action: impl Display, cause: impl Display, remedy: impl Display) -> Self {
        Self { action: action.to_string(), cause: cause.to_string(), remedy: remedy.to_string() }
    }

    /// What failed, and why.
    pub fn fault(&self) -> String {
        format!("cannot {}: {}", self.action, self.cause)
    }

    /// What to do about it.
    pub fn remedy(&self) -> &str {
        &self.remedy
    }
}

/// The system's error beneath one of aya's, whose own text can run to a whole verifier log.
pub(crate) fn root_cause(error: impl std::error::Error + 'static) -> std::io::Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |&error| error.source());
    let code = causes.find_map(|error| error.downcast_ref::<std::io::Error>()?.raw_os_error());
    let first_line = || std::io::Error::other(error.to_string().lines().next().unwrap_or_default());
    code.map_or_else(first_line, std::io::Error::from_raw_os_error)
}
