//! The modes of XDP, and attaching a program in one of them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use aya::programs::links::FdLink;
use aya::programs::{Xdp, XdpMode};
use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_UPDATE_IF_NOEXIST};
use netlink_packet_route::RouteNetlinkMessage as Request;
use netlink_packet_route::link::{LinkAttribute, LinkMessage, LinkXdp};
use rustix::io::Errno;

use super::fault::{Fault, root_cause};
use crate::netlink::Requests;
use crate::restart::retry_while;

/// How frames get from the interface to the service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// The hardware reads and writes the service's buffers, for the host's frames too.
    ZeroCopy,
    /// The driver runs the XDP program, and the kernel copies each frame.
    Driver,
    /// The kernel builds its usual packet first, and then copies it.
    Generic,
}

/// The mode in use, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// The mode.
    pub mode: Mode,
    /// The reason for it, as a clause.
    pub reason: String,
    /// What the operator can do, if a better mode was refused.
    pub remedy: Option<&'static str>,
}

/// Attaches the program in the `chosen` mode, or else in the driver's if that can be had.
pub(super) fn attach(
    program: &mut Xdp,
    interface: u32,
    chosen: Option<Mode>,
) -> Result<(FdLink, Attachment), Fault> {
    let first = if chosen == Some(Mode::Generic) { XdpMode::Skb } else { XdpMode::Driver };
    let error = match link(program, interface, first) {
        Ok(link) => {
            let reason = if chosen.is_some() { "`xdp-mode` asks for it" } else { "the driver offers it" };
            let mode = chosen.unwrap_or(Mode::Driver);
            return Ok((link, Attachment { mode, reason: reason.into(), remedy: None }));
        }
        Err(error) if is_taken(&error) || chosen == Some(Mode::Generic) => return Err(error.into()),
        Err(error) => error,
    };
    let words = drivers_words(program, interface).unwrap_or_else(|| error.to_string());
    let reason = format!("the driver refuses XDP: {words}");
    if chosen.is_some() {
        return Err(Fault::new(
            reason,
            "mend that, or leave `xdp-mode` out to fall back on the generic mode",
        ));
    }
    let remedy = "mend that and restart the service, or accept it with `xdp-mode = \"generic\"`";
    Ok((
        link(program, interface, XdpMode::Skb)?,
        Attachment { mode: Mode::Generic, reason, remedy: Some(remedy) },
    ))
}

/// Whether attaching failed because the interface has a program, in the same mode or the other.
fn is_taken(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::BUSY | Errno::EXIST))
}

fn link(program: &mut Xdp, interface: u32, mode: XdpMode) -> io::Result<FdLink> {
    retry_while(is_taken, || {
        let id = program.attach_to_if_index(interface, mode).map_err(root_cause)?;
        // aya can fall back on an attachment that would outlive the process. This refuses and undoes it.
        FdLink::try_from(program.take_link(id).map_err(root_cause)?).map_err(root_cause)
    })
}

/// Repeats a refused attachment through netlink, which alone passes on the driver's reason.
fn drivers_words(program: &Xdp, interface: u32) -> Option<String> {
    let mut requests = Requests::open(None).ok()?;
    requests.ask_for_complaints();
    let mut set = |program: RawFd, flags| {
        let mut message = LinkMessage::default();
        message.header.index = interface;
        let values = vec![LinkXdp::Fd(program), LinkXdp::Flags(XDP_FLAGS_DRV_MODE | flags)];
        message.attributes.push(LinkAttribute::Xdp(values));
        requests.ask(Request::SetLink(message), 0, |_| None::<()>)
    };
    if set(program.fd().ok()?.as_fd().as_raw_fd(), XDP_FLAGS_UPDATE_IF_NOEXIST).is_ok() {
        let _ = set(-1, 0);
    }
    requests.take_complaint()
}
