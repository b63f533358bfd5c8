//! Writing a response's head.

use std::fmt::Display;
use std::io::Write;
use std::ops::Range;
use std::time::SystemTime;

use httpdate::HttpDate;

use super::caching;
use crate::files::OpenFile;

/// A code and its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(&'static str);

impl Status {
    pub(super) const OK: Self = Self("200 OK");
    pub(super) const NO_CONTENT: Self = Self("204 No Content");
    pub(super) const PARTIAL: Self = Self("206 Partial Content");
    pub(super) const NOT_MODIFIED: Self = Self("304 Not Modified");
    pub(super) const BAD_REQUEST: Self = Self("400 Bad Request");
    pub(super) const FORBIDDEN: Self = Self("403 Forbidden");
    pub(super) const NOT_FOUND: Self = Self("404 Not Found");
    pub(super) const METHOD_NOT_ALLOWED: Self = Self("405 Method Not Allowed");
    pub(crate) const TIMEOUT: Self = Self("408 Request Timeout");
    pub(super) const PRECONDITION_FAILED: Self = Self("412 Precondition Failed");
    pub(super) const TARGET_TOO_LONG: Self = Self("414 URI Too Long");
    pub(super) const UNSATISFIABLE: Self = Self("416 Range Not Satisfiable");
    pub(super) const HEAD_TOO_LARGE: Self = Self("431 Request Header Fields Too Large");
    pub(super) const INTERNAL_ERROR: Self = Self("500 Internal Server Error");
    pub(super) const UNAVAILABLE: Self = Self("503 Service Unavailable");

    pub(crate) fn code(self) -> &'static str {
        &self.0[..3]
    }
}

/// What a request asks of any response, whatever its status.
#[derive(Clone, Copy)]
pub(super) struct ReplyOptions {
    pub(super) is_last: bool,
    pub(super) is_old: bool,
    pub(super) wants_content: bool,
}

pub(crate) struct Response {
    pub(crate) status: Status,
    /// The head, and for an error a line that repeats it. Before a file no byte of it is the client's, so it is short.
    pub(crate) text: Vec<u8>,
    /// The length of that line.
    pub(crate) explanation_len: usize,
    /// The bytes of a file that follow, of which there is at least one.
    pub(crate) content: Option<(OpenFile, Range<u64>)>,
    pub(crate) is_last: bool,
}

impl Response {
    /// The answer to what was not a request.
    pub(crate) fn refusal(status: Status) -> Self {
        let options = ReplyOptions { is_last: true, is_old: false, wants_content: true };
        Head::new(status, options, SystemTime::now()).explained()
    }
}

pub(super) struct Head {
    text: Vec<u8>,
    status: Status,
    options: ReplyOptions,
}

impl Head {
    pub(super) fn new(status: Status, options: ReplyOptions, now: SystemTime) -> Self {
        let mut text = Vec::with_capacity(512);
        let _ = write!(text, "HTTP/1.1 {}\r\n", status.0);
        let head = Self { text, status, options }.field("Date", HttpDate::from(now));
        match options {
            ReplyOptions { is_last: true, .. } => head.field("Connection", "close"),
            ReplyOptions { is_old: true, .. } => head.field("Connection", "keep-alive"),
            _ => head,
        }
    }

    pub(super) fn field(mut self, name: &str, value: impl Display) -> Self {
        let _ = write!(self.text, "{name}: {value}\r\n");
        self
    }

    pub(super) fn field_if(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.field(name, value),
            None => self,
        }
    }

    pub(super) fn alone(self) -> Response {
        let Self { mut text, status, options } = self;
        text.extend(b"\r\n");
        Response { status, text, explanation_len: 0, content: None, is_last: options.is_last }
    }

    /// With the status for its content.
    pub(super) fn explained(self) -> Response {
        let line = format!("{}\n", self.status.0);
        let is_wanted = self.options.wants_content;
        let head = self.field("Cache-Control", caching::FOR_ERRORS).field("Content-Type", "text/plain");
        let mut response = head.field("Content-Length", line.len()).alone();
        if is_wanted {
            response.text.extend(line.as_bytes());
            response.explanation_len = line.len();
        }
        response
    }

    /// With a part of a file for its content.
    pub(super) fn before(self, file: OpenFile, range: Range<u64>) -> Response {
        let follows = self.options.wants_content && !range.is_empty();
        let response = self.field("Content-Length", range.end - range.start).alone();
        Response { content: follows.then_some((file, range)), ..response }
    }
}
