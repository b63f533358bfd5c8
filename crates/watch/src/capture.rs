//! `tasio capture`.

use std::error::Error as _;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::{PcapNgWriteError, PcapNgWriter};
use tasio_queues::ABI_VERSION;
use tasio_queues::capture::{Filter, FrameDirection, FrameHeader};
use tasio_queues::control::Request;
use tasio_service::Error;
use zerocopy::IntoBytes;

use crate::snapshot::Observer;

/// No frame is longer. It is tcpdump's figure, which every reader takes.
const SNAP_LEN: u32 = 262_144;

/// The direction bits of a packet's flags in pcapng.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

/// The totals of a finished capture.
#[derive(Clone, Copy, Debug, Default)]
pub struct CaptureTotals {
    /// Frames written.
    pub captured: u64,
    /// Frames for which the reader or the service was too far behind.
    pub missed: u64,
    /// Whether the capture ended without the service's final header, so that more frames may have been missed.
    pub is_cut_short: bool,
}

/// A capture that the service has started.
pub struct Capture {
    service: Observer,
    records: BufReader<UnixStream>,
    output: PcapNgWriter<BufWriter<File>>,
}

fn unwrap_io(error: PcapNgWriteError) -> io::Error {
    let kind = error.source().and_then(|source| source.downcast_ref::<io::Error>()).map(io::Error::kind);
    kind.map_or_else(|| io::Error::other(error), io::Error::from)
}

fn write_failure(error: io::Error) -> Error {
    Error::new("write the capture", error.kind(), "give --write a file that you can write, with room for it")
}

/// A new file is its owner's alone, since it holds what the connections said.
fn open_output(path: &Path) -> io::Result<PcapNgWriter<BufWriter<File>>> {
    let file = if path == Path::new("-") {
        io::stdout().as_fd().try_clone_to_owned()?.into()
    } else {
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?
    };
    let mut output = PcapNgWriter::new(BufWriter::with_capacity(1 << 16, file)).map_err(unwrap_io)?;
    for name in ["tasio-device", "tasio-loopback"] {
        let options = vec![
            InterfaceDescriptionOption::IfName(name.into()),
            InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
        ];
        let interface =
            InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: SNAP_LEN, options };
        output.write_pcapng_block(interface).map_err(unwrap_io)?;
    }
    output.get_mut().flush()?;
    Ok(output)
}

impl Capture {
    /// Starts a capture to a file, or with `-` to the standard output.
    pub fn start(filter: Filter, path: &Path) -> Result<Self, Error> {
        if path == Path::new("-") && io::stdout().is_terminal() {
            let remedy = "add --write FILE, or pipe it to `tshark -r -`";
            return Err(Error::new("write the capture", "the output is a terminal", remedy));
        }
        let service = Observer::find()?;
        let ask = || {
            tasio_control::send(service.socket.as_fd(), &Request::Hello(ABI_VERSION), &[])?;
            service.request(Request::Capture(filter))
        };
        let Some(records) = ask().map_err(|error| service.failure(error.kind()))? else {
            let cause = "too many are running, or this user is at a limit";
            return Err(Error::new("start a capture", cause, "end one, or allow the user 16 MiB more"));
        };
        let records = BufReader::with_capacity(1 << 18, records.into());
        Ok(Self { service, records, output: open_output(path).map_err(write_failure)? })
    }

    /// A copy of the control socket. Shutting it down ends the capture after the frames so far.
    pub fn stop_handle(&self) -> io::Result<OwnedFd> {
        self.service.socket.try_clone()
    }

    /// Writes frames until the capture or the service ends, the reader goes, or there have been `max`.
    pub fn run(mut self, max: Option<u64>) -> Result<CaptureTotals, Error> {
        let mut totals = CaptureTotals::default();
        let mut frame = Vec::new();
        let mut copy = || {
            while max.is_none_or(|max| totals.captured < max) {
                let Some(header) = self.next(&mut frame)? else {
                    totals.is_cut_short = true;
                    break;
                };
                let missed =
                    header.missed.saturating_sub(std::mem::replace(&mut totals.missed, header.missed));
                if frame.is_empty() {
                    break;
                }
                self.write(&header, &frame, missed)?;
                totals.captured += 1;
            }
            self.output.get_mut().flush()
        };
        match copy() {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(write_failure(error)),
            _ => Ok(totals),
        }
    }

    /// Reads the next frame, or returns `None` if the stream has ended. The output is flushed before any wait, for a
    /// live reader.
    fn next(&mut self, frame: &mut Vec<u8>) -> io::Result<Option<FrameHeader>> {
        let mut header = FrameHeader::default();
        if self.records.buffer().is_empty() {
            self.output.get_mut().flush()?;
        }
        let has_head = self.records.read_exact(header.as_mut_bytes()).is_ok() && header.len <= SNAP_LEN;
        frame.resize(if has_head { header.len as usize } else { 0 }, 0);
        Ok((has_head && self.records.read_exact(frame).is_ok()).then_some(header))
    }

    fn write(&mut self, header: &FrameHeader, frame: &[u8], missed: u64) -> io::Result<()> {
        let flags = if header.direction == FrameDirection::Out as u32 { OUTBOUND } else { INBOUND };
        let mut options = vec![EnhancedPacketOption::Flags(flags)];
        options.extend((missed != 0).then_some(EnhancedPacketOption::DropCount(missed)));
        let packet = EnhancedPacketBlock {
            interface_id: (header.direction == FrameDirection::Loopback as u32).into(),
            timestamp: Duration::from_nanos(header.time),
            original_len: header.len,
            data: frame.into(),
            options,
        };
        self.output.write_pcapng_block(packet).map(drop).map_err(unwrap_io)
    }
}
