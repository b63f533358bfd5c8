//! Conditional requests (RFC 9110, 13).

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use httpdate::HttpDate;

use super::{Request, Status};
use crate::files::Version;

pub(super) struct Validators {
    /// With its quotes. It leaves out the inode, so that mirrors agree.
    pub(super) tag: String,
    pub(super) modified: HttpDate,
}

impl Validators {
    pub(super) fn of(version: Version, now: SystemTime) -> Self {
        // RFC 9110, 8.8.2.1: never later than the response's own date.
        let age = Duration::from_nanos(version.modified.max(0).try_into().unwrap_or(u64::MAX));
        let modified = (UNIX_EPOCH + age).min(now).into();
        Self { tag: format!("\"{:x}-{:x}\"", version.modified, version.len), modified }
    }

    /// The steps of RFC 9110, 13.2.2. A tag, where there is one, overrules a date.
    pub(super) fn check(&self, request: &Request<'_>) -> Result<(), Status> {
        let date = |name| request.field(name).and_then(|text| text.parse::<HttpDate>().ok());
        let has_changed = if request.has("if-match") {
            !request.list("if-match").any(|tag| tag == "*" || tag == self.tag)
        } else {
            date("if-unmodified-since").is_some_and(|date| self.modified > date)
        };
        let is_known = if request.has("if-none-match") {
            request.list("if-none-match").any(|tag| tag == "*" || tag.trim_start_matches("W/") == self.tag)
        } else {
            date("if-modified-since").is_some_and(|date| self.modified <= date)
        };
        match (has_changed, is_known) {
            (true, _) => Err(Status::PRECONDITION_FAILED),
            (false, true) => Err(Status::NOT_MODIFIED),
            (false, false) => Ok(()),
        }
    }

    /// Whether a part would fit what the client has already.
    pub(super) fn allows_range(&self, request: &Request<'_>) -> bool {
        let is_ours = |value: &str| value == self.tag || value.parse().ok() == Some(self.modified);
        !request.has("if-range") || request.field("if-range").is_some_and(is_ours)
    }
}
