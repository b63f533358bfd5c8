//! The ids by which the service's network namespace knows others.

use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::Parseable;
use netlink_packet_route::RouteNetlinkMessage as Request;
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};

use super::Netlink;

const UNASSIGNED: i32 = -1;

fn decode_id(payload: &[u8]) -> Option<i32> {
    NsidMessage::parse(payload).ok()?.attributes.into_iter().find_map(|attribute| match attribute {
        NsidAttribute::Id(id @ 0..) => Some(id),
        _ => None,
    })
}

impl Netlink {
    /// A namespace's id, which it is given if it has none. The kernel frees the id with the namespace.
    pub(crate) fn namespace_id(&mut self, namespace: BorrowedFd<'_>) -> Option<i32> {
        let mut message = NsidMessage::default();
        message.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd().cast_unsigned()));
        let question = Request::GetNsId(message.clone());
        self.requests.ask(question.clone(), 0, decode_id).ok()?.pop().or_else(|| {
            message.attributes.push(NsidAttribute::Id(UNASSIGNED));
            let _ = self.requests.ask(Request::NewNsId(message), 0, decode_id);
            self.requests.ask(question, 0, decode_id).ok()?.pop()
        })
    }

    /// Whether an interface here has its other end in the namespace with this id. Only root can have made it so.
    pub(crate) fn is_wired_to(&mut self, id: i32) -> bool {
        let leads_there = |payload: &[u8]| {
            LinkMessage::parse(payload)
                .ok()?
                .attributes
                .contains(&LinkAttribute::LinkNetNsId(id))
                .then_some(())
        };
        self.requests
            .dump(Request::GetLink(LinkMessage::default()), leads_there)
            .is_ok_and(|links| !links.is_empty())
    }
}
