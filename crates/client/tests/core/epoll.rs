//! The order and the edges of a set's events.

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::Arc;

use libc::{EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT};
use rustix::event::epoll;
use rustix::net::SendFlags;
use tasio_client::epoll::{Interest, Member, Role};
use tasio_client::{Listener, ReadFlags, Splice, Unsent};

use crate::ends::End;
use crate::support::Host;

struct Socket(Arc<Splice>);

impl Member for Socket {
    fn role(&self) -> Role<'_> {
        Role::Splice(&self.0)
    }

    fn start_accepting(&self, _: RawFd) -> Option<Arc<Listener>> {
        None
    }
}

fn send(splice: &Splice, bytes: &[u8]) -> usize {
    splice.try_send(&mut Unsent::new(bytes, &[]), 0, SendFlags::empty()).unwrap()
}

fn receive(splice: &Splice, room: usize) -> usize {
    splice.try_receive(&mut vec![0_u8; room][..], 0, ReadFlags::empty()).unwrap()
}

/// A set of three spliced connections, whose keys and data are 0, 1 and 2.
struct Set {
    interest: Interest<Socket>,
    kernel: OwnedFd,
    members: Vec<Arc<Socket>>,
    peers: Vec<Arc<Splice>>,
}

impl Set {
    fn new(host: &Host, events: i32) -> Self {
        let (members, peers) = (0..3)
            .map(|_| End::spliced_pair(&host.client))
            .map(|(near, far)| (Arc::new(Socket(far.splice().clone())), near.splice().clone()))
            .unzip();
        let kernel = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let mut set = Self { interest: Interest::default(), kernel, members, peers };
        for (key, fd) in (0..3).enumerate() {
            assert_eq!(set.interest.insert(fd, &set.members[key]), key);
            set.register(key, events);
        }
        set
    }

    fn register(&mut self, key: usize, events: i32) {
        self.interest.register(key, self.kernel.as_fd(), events.cast_unsigned(), key as u64);
    }

    fn deliver_to(&self, keys: &[usize]) {
        keys.iter().for_each(|&key| assert_eq!(send(&self.peers[key], b"x"), 1));
    }

    fn events(&mut self) -> Vec<u64> {
        let mut reported = Vec::new();
        self.interest.take_marks();
        self.interest.harvest(|item, _| {
            reported.push(item.data);
            true
        });
        reported
    }
}

#[test]
fn events_come_in_order_of_arrival_for_as_long_as_they_last() {
    let host = Host::splicing();
    let mut set = Set::new(&host, EPOLLIN);
    set.deliver_to(&[2, 0, 2, 1]);
    assert_eq!(set.events(), [2, 0, 1]);
    receive(&set.members[0].0, 9);
    assert_eq!(set.events(), [2, 1]);
}

#[test]
fn an_item_that_is_ready_as_it_is_changed_comes_after_earlier_events() {
    let host = Host::splicing();
    let mut set = Set::new(&host, EPOLLIN);
    set.deliver_to(&[2]);
    set.register(0, EPOLLOUT);
    set.deliver_to(&[1]);
    assert_eq!(set.events(), [2, 0, 1]);
}

#[test]
fn bytes_that_were_read_before_an_item_came_back_give_it_no_place() {
    let host = Host::splicing();
    let mut set = Set::new(&host, EPOLLIN);
    set.deliver_to(&[0]);
    set.interest.deregister(0);
    receive(&set.members[0].0, 9);
    set.register(0, EPOLLIN);
    set.deliver_to(&[1, 0]);
    assert_eq!(set.events(), [1, 0]);
}

#[test]
fn room_to_write_gives_a_reader_no_place() {
    let host = Host::splicing();
    let mut set = Set::new(&host, EPOLLIN);
    let filled = send(&set.members[2].0, &vec![0; 8 << 20]);
    assert_eq!(receive(&set.peers[2], filled), filled);
    set.deliver_to(&[0, 2]);
    assert_eq!(set.events(), [0, 2]);
}

#[test]
fn an_edge_is_reported_once_for_each_arrival() {
    let host = Host::splicing();
    let mut set = Set::new(&host, EPOLLIN | EPOLLET);
    for _ in 0..2 {
        set.deliver_to(&[1]);
        assert_eq!(set.events(), [1]);
        assert!(set.events().is_empty());
    }
}

#[test]
fn a_one_shot_item_is_silent_until_it_is_registered_again() {
    let host = Host::splicing();
    let mut set = Set::new(&host, EPOLLIN | EPOLLONESHOT);
    set.deliver_to(&[1]);
    assert_eq!(set.events(), [1]);
    set.deliver_to(&[1]);
    assert!(set.events().is_empty());
    set.register(1, EPOLLIN | EPOLLONESHOT);
    assert_eq!(set.events(), [1]);
}
