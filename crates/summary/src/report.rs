//! Reads the line of JSON that a process reports.

/// One process's report, or a part of it. A quote within a string is written `\u0022`, so a key can be found by
/// searching for it.
#[derive(Clone, Copy)]
pub struct Report<'a>(&'a str);

impl<'a> Report<'a> {
    /// Gives `None` for bytes that are no report.
    pub fn new(line: &'a [u8]) -> Option<Self> {
        str::from_utf8(line).ok().map(Self).filter(|report| report.pid().is_some())
    }

    /// The process's id, in its own pid namespace.
    pub fn pid(self) -> Option<u64> {
        self.number("pid")
    }

    /// Whether the process has yet to exit.
    pub fn is_interim(self) -> bool {
        self.number("running").is_some()
    }

    /// The socket library's section and zIO's, which come in that order.
    pub(crate) fn sections(self) -> (Self, Self) {
        let (tcp, zio) = self.0.split_once("\"zio\":").unwrap_or((self.0, ""));
        (Self(tcp), Self(zio))
    }

    pub(crate) fn number(self, key: &str) -> Option<u64> {
        self.after(key)?.split([',', '}']).next()?.parse().ok()
    }

    pub(crate) fn text(self, key: &str) -> Option<&'a str> {
        self.after(key)?.strip_prefix('"')?.split('"').next()
    }

    /// The rest of the line, from the start of a key's value.
    fn after(self, key: &str) -> Option<&'a str> {
        let mut quotes = self.0.match_indices('"');
        quotes.find_map(|(at, _)| self.0[at + 1..].strip_prefix(key)?.strip_prefix("\":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_library_has_its_own_reason_to_be_off() {
        let remarks = Report::new(br#"{"pid":7,"tcp":{"off":"why"},"zio":{}}"#).unwrap().remarks();
        assert_eq!((remarks.tcp_off, remarks.zio_off), (Some("why"), None));
    }

    #[test]
    fn a_key_is_matched_whole_and_not_within_a_string() {
        let line = br#"{"pid":7,"a":{"no_route":1,"off":"\u0022route\u0022:2","route":3}}"#;
        let report = Report::new(line).unwrap();
        assert_eq!([report.pid(), report.number("route"), report.number("a")], [Some(7), Some(3), None]);
        assert_eq!(report.text("off"), Some(r"\u0022route\u0022:2"));
        assert!(Report::new(b"{\"pid\":").is_none());
    }
}
