//! One response, as a line in the combined format.

use std::io::Write;
use std::net::IpAddr;
use std::time::SystemTime;

use time::UtcDateTime;
use time::macros::format_description;

use crate::http::Status;

/// What a client has said of a request, as it said it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Said<'a> {
    pub(crate) line: &'a [u8],
    pub(crate) referer: &'a [u8],
    pub(crate) agent: &'a [u8],
}

pub(super) struct Entry {
    peer: IpAddr,
    status: Status,
    /// The request line, the referer and the agent.
    said: [Box<[u8]>; 3],
    /// The bytes of content that TCP has been given.
    pub(super) sent: u64,
}

impl Entry {
    pub(super) fn new(peer: IpAddr, said: Said<'_>, status: Status) -> Self {
        Self { peer, status, said: [said.line, said.referer, said.agent].map(Box::from), sent: 0 }
    }

    /// About how much memory it takes.
    pub(super) fn size(&self) -> usize {
        size_of::<Self>() + self.said.iter().map(|text| text.len()).sum::<usize>()
    }

    pub(super) fn write_line(&self, ended: SystemTime, line: &mut Vec<u8>) {
        let format = format_description!("[day]/[month repr:short]/[year]:[hour]:[minute]:[second] +0000");
        let [request, referer, agent] = &self.said;
        let _ = write!(line, "{} - - [", self.peer);
        let _ = UtcDateTime::from(ended).format_into(line, format);
        line.push(b']');
        write_quoted(request, line);
        let _ = write!(line, " {} {}", self.status.code(), self.sent);
        write_quoted(referer, line);
        write_quoted(agent, line);
        line.push(b'\n');
    }
}

/// Escapes as nginx does, so that no byte can end the field or the line, or steer a terminal.
fn write_quoted(text: &[u8], line: &mut Vec<u8>) {
    line.extend(b" \"");
    for &byte in if text.is_empty() { b"-" } else { text } {
        if matches!(byte, b'"' | b'\\' | ..b' ' | 0x7f..) {
            let _ = write!(line, "\\x{byte:02X}");
        } else {
            line.push(byte);
        }
    }
    line.push(b'"');
}
