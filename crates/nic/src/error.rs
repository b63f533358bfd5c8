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
