//! Which other origins' pages may read the responses (the Fetch standard's CORS protocol).

use std::str::FromStr;

use super::Request;
use super::response::Head;

/// A host's name has at most 253 bytes. The limit keeps a response's head within its room.
const MAX_ORIGIN: usize = 300;

/// Beyond those that any page may read. DASH players set their clocks by `Date`.
const EXPOSED: &str = "Accept-Ranges, Content-Length, Content-Range, Date, ETag";

/// The longest that any browser keeps the answer to a preflight, in seconds.
const PREFLIGHT_AGE: u32 = 86_400;

/// A value of `--cors`, written as a browser sends it, or `*`.
#[derive(Clone, Debug)]
pub struct Origin(String);

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        // A page from a file, as on many televisions, has the origin `null`.
        if text == "*" || text == "null" {
            return Ok(Self(text));
        }
        let refusal = |cause| format!("{cause} (give *, or a page's origin like https://example.org:8443)");
        if text.len() > MAX_ORIGIN {
            return Err(refusal("it is too long"));
        } else if text.contains('*') {
            return Err(refusal("* cannot stand for a part of an origin"));
        } else if !text.is_ascii() {
            return Err(refusal("a browser sends a name that is not ASCII in its xn-- form"));
        }
        let url = text.parse::<http::Uri>().map_err(|_| refusal("it is not a URL"))?;
        let (scheme, host) = url.scheme_str().zip(url.host()).ok_or_else(|| refusal("it has no scheme"))?;
        let full =
            format!("{scheme}://{host}{}", url.port().map_or(String::new(), |port| format!(":{port}")));
        if text.trim_end_matches('/') != full {
            return Err(refusal("it has more than a scheme, a host and a port"));
        }
        let is_usual_port = matches!((scheme, url.port_u16()), ("http", Some(80)) | ("https", Some(443)));
        Ok(Self(if is_usual_port { format!("{scheme}://{host}") } else { full }))
    }
}

/// What the responses to one request say of its origin.
#[derive(Clone, Copy)]
pub(super) struct Permission<'a> {
    /// It is the operator's text, and never the client's.
    allowed: Option<&'a str>,
    /// Whether another origin would get another answer, which caches must know.
    varies: bool,
}

impl<'a> Permission<'a> {
    /// `*` is sent even to a request that names no origin, since a cache may give its response to one that does.
    pub(super) fn of(request: &Request<'_>, origins: &'a [Origin]) -> Self {
        let listed = |wanted| origins.iter().map(|origin| &*origin.0).find(|&origin| origin == wanted);
        match listed("*") {
            None if !origins.is_empty() => {
                Self { allowed: request.field("origin").and_then(listed), varies: true }
            }
            allowed => Self { allowed, varies: false },
        }
    }

    pub(super) fn add_to(self, head: Head) -> Head {
        head.field_if("Vary", self.varies.then_some("Origin"))
            .field_if("Access-Control-Allow-Origin", self.allowed)
            .field_if("Access-Control-Expose-Headers", self.allowed.and(Some(EXPOSED)))
    }

    /// No field of a request changes anything on the server, so all that a preflight names are allowed.
    pub(super) fn add_to_preflight(self, head: Head, request: &Request<'_>) -> Head {
        if self.allowed.is_none() {
            return head;
        }
        let asked = request.list("access-control-request-headers");
        let names = Vec::from_iter(asked.filter(|name| name.parse::<http::HeaderName>().is_ok())).join(",");
        head.field("Access-Control-Allow-Methods", "GET, HEAD")
            .field_if("Access-Control-Allow-Headers", Some(names).filter(|names| !names.is_empty()))
            .field("Access-Control-Max-Age", PREFLIGHT_AGE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_written_as_a_browser_would_send_it() {
        for (typed, sent) in [
            (" HTTPS://Example.org/ ", "https://example.org"),
            ("https://example.org:443", "https://example.org"),
            ("http://example.org:443", "http://example.org:443"),
            ("http://[::1]:8080", "http://[::1]:8080"),
            ("capacitor://localhost", "capacitor://localhost"),
        ] {
            assert_eq!(typed.parse::<Origin>().unwrap().0, sent);
        }
    }

    #[test]
    fn what_no_browser_sends_is_refused_with_the_cause() {
        for (typed, cause) in [
            ("example.org", "no scheme"),
            ("https://example.org/player.html", "more than a scheme"),
            ("https://me@example.org", "more than a scheme"),
            ("https://example.org:99999", ""),
            ("https://*.example.org", "part of an origin"),
            ("https://b\u{fc}cher.example", "xn--"),
            ("https://a\r\nSet-Cookie: b", "not a URL"),
            ("", "not a URL"),
        ] {
            let message = typed.parse::<Origin>().unwrap_err();
            assert!(message.contains(cause), "{typed}: {message}");
        }
    }
}
