//! What `tasio run --summary` tells the libraries.

use std::ffi::CStr;
use std::fmt;

/// The environment variable that holds a [`SummaryRequest`].
pub const VARIABLE: &CStr = c"TASIO_SUMMARY";

/// Which libraries the summary speaks of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topics {
    /// The socket library.
    pub tcp: bool,
    /// zIO.
    pub zio: bool,
}

/// Whose summary is wanted, and who makes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SummaryRequest<'a> {
    /// The pid of the program, whose exit is the time for the summary.
    pub program: i32,
    /// Who adds up the reports.
    pub collector: Collector<'a>,
}

/// Who adds up the reports, and prints the summary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collector<'a> {
    /// A helper process.
    Helper {
        /// The abstract name of its datagram socket.
        socket: &'a str,
    },
    /// The program itself.
    Program {
        /// What to print.
        topics: Topics,
        /// The device and inode of the standard error that `tasio run` had. No other file may get the summary.
        stderr: [u64; 2],
        /// The file in which the program's processes share their totals. The program makes it.
        path: &'a str,
    },
}

impl<'a> SummaryRequest<'a> {
    /// Reads what [`Display`](fmt::Display) wrote.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (program, rest) = text.split_once(':')?;
        let mut fields = rest.splitn(5, ':');
        let first = fields.next()?;
        let collector = match fields.next() {
            None => Collector::Helper { socket: first },
            Some(second) => Collector::Program {
                topics: Topics { tcp: first.parse().ok()?, zio: second.parse().ok()? },
                stderr: [fields.next()?.parse().ok()?, fields.next()?.parse().ok()?],
                path: fields.next()?,
            },
        };
        Some(Self { program: program.parse().ok()?, collector })
    }
}

impl fmt::Display for SummaryRequest<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:", self.program)?;
        match self.collector {
            Collector::Helper { socket } => out.write_str(socket),
            Collector::Program { topics: Topics { tcp, zio }, stderr: [device, inode], path } => {
                write!(out, "{tcp}:{zio}:{device}:{inode}:{path}")
            }
        }
    }
}
