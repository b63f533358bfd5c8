//! A request's head, within limits.

use httparse::{EMPTY_HEADER, Header};

use super::Status;
use super::response::ReplyOptions;
use crate::access_log::Said;

const MAX_HEAD: usize = 16 << 10;
const MAX_FIELDS: usize = 100;

pub(crate) struct Request<'a> {
    line: &'a [u8],
    pub(super) method: &'a str,
    pub(super) target: &'a str,
    /// Whether it is HTTP/1.0.
    is_old: bool,
    fields: Vec<Header<'a>>,
}

impl<'a> Request<'a> {
    /// Returns the first request and its length, once all of it has come. After an error there is no telling
    /// where the next would start.
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Status> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let mut fields = [EMPTY_HEADER; MAX_FIELDS];
        let mut parsed = httparse::Request::new(&mut fields);
        let len = match parsed.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
            Ok(httparse::Status::Complete(len)) => len,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
            Ok(httparse::Status::Partial) if parsed.path.is_none() => return Err(Status::TARGET_TOO_LONG),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                return Err(Status::HEAD_TOO_LARGE);
            }
            Err(_) => return Err(Status::BAD_REQUEST),
        };
        let (method, target) = parsed.method.zip(parsed.path).ok_or(Status::BAD_REQUEST)?;
        let is_old = parsed.version == Some(0);
        let request = Self { line: first_line(bytes), method, target, is_old, fields: parsed.headers.into() };
        // RFC 9112, 3.2.
        let hosts = request.all("host").count();
        let is_valid = hosts == 1 || hosts == 0 && request.is_old;
        if is_valid { Ok(Some((request, len))) } else { Err(Status::BAD_REQUEST) }
    }

    pub(crate) fn said(&self) -> Said<'a> {
        let first = |name| self.raw_values(name).next().unwrap_or_default();
        Said { line: self.line, referer: first("referer"), agent: first("user-agent") }
    }

    fn raw_values(&self, name: &'static str) -> impl Iterator<Item = &'a [u8]> {
        self.fields.iter().filter(move |field| field.name.eq_ignore_ascii_case(name)).map(|field| field.value)
    }

    /// The values of the fields with this name. One that is not text is given as empty.
    fn all(&self, name: &'static str) -> impl Iterator<Item = &'a str> {
        self.raw_values(name).map(|value| str::from_utf8(value).unwrap_or("").trim())
    }

    /// A field that may come only once, unless it is missing or repeated.
    pub(super) fn field(&self, name: &'static str) -> Option<&'a str> {
        let mut values = self.all(name);
        values.next().filter(|_| values.next().is_none())
    }

    pub(super) fn has(&self, name: &'static str) -> bool {
        self.all(name).next().is_some()
    }

    /// The members of a field that is a list.
    pub(super) fn list(&self, name: &'static str) -> impl Iterator<Item = &'a str> {
        self.all(name).flat_map(|value| value.split(',')).map(str::trim)
    }

    pub(super) fn options(&self) -> ReplyOptions {
        let asks = |option: &str| self.list("connection").any(|member| member.eq_ignore_ascii_case(option));
        // A body is never read, so it must not be taken for the next request.
        let has_body = self.has("transfer-encoding") || self.all("content-length").any(|len| len != "0");
        let is_last = has_body || asks("close") || self.is_old && !asks("keep-alive");
        ReplyOptions { is_last, is_old: self.is_old, wants_content: self.method != "HEAD" }
    }
}

/// The request line, or what stands in its place. Empty lines may come before it (RFC 9112, 2.2).
pub(crate) fn first_line(bytes: &[u8]) -> &[u8] {
    let mut lines = bytes[..bytes.len().min(MAX_HEAD)].split(|byte| matches!(byte, b'\r' | b'\n'));
    lines.find(|line| !line.is_empty()).unwrap_or_default()
}
