//! The order and the edges of a set's events.

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::Arc;

use libc::{EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT};
use rustix::event::epoll;
use tasio_client::epoll::{Interest, Member, Role};
use tasio_client::{Connection, Listener};
use tasio_queues::SocketOption;

use crate::support::{Host, receive, send};

struct Socket(Connection);

impl Member for Socket {
    fn role(&self) -> Role<'_> {
        Role::Connection(&self.0)
    }

    fn start_accepting(&self, _: RawFd) -> Option<Arc<Listener>> {
        None
    }
}

/// A set of three connections, whose keys and data are 0, 1 and 2.
struct Set {
    interest: Interest<Socket>,
    kernel: OwnedFd,
    members: Vec<Arc<Socket>>,
    peers: Vec<Connection>,
}

impl Set {
    fn new(host: &Host, events: i32) -> Self {
        let (members, peers) =
            (0..3).map(|_| host.pair()).map(|(near, far)| (Arc::new(Socket(far)), near)).unzip();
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
        keys.iter().for_each(|&key| assert_eq!(send(&self.peers[key], b"x"), Ok(1)));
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
    let host = Host::new();
    let mut set = Set::new(&host, EPOLLIN);
    set.deliver_to(&[2, 0, 2, 1]);
    assert_eq!(set.events(), [2, 0, 1]);
    receive(&set.members[0].0, 9, false).unwrap();
    assert_eq!(set.events(), [2, 1]);
}

#[test]
fn an_item_that_is_ready_as_it_is_changed_comes_after_earlier_events() {
    let host = Host::new();
    let mut set = Set::new(&host, EPOLLIN);
    set.deliver_to(&[2]);
    set.register(0, EPOLLOUT);
    set.deliver_to(&[1]);
    assert_eq!(set.events(), [2, 0, 1]);
}

#[test]
fn bytes_that_were_read_before_an_item_came_back_give_it_no_place() {
    let host = Host::new();
    let mut set = Set::new(&host, EPOLLIN);
    set.deliver_to(&[0]);
    set.interest.deregister(0);
    receive(&set.members[0].0, 9, false).unwrap();
    set.register(0, EPOLLIN);
    set.deliver_to(&[1, 0]);
    assert_eq!(set.events(), [1, 0]);
}

#[test]
fn room_to_write_gives_a_reader_no_place() {
    let host = Host::new();
    let mut set = Set::new(&host, EPOLLIN);
    set.members[2].0.set_option(SocketOption::SendBuffer, Some(1 << 20));
    set.deliver_to(&[0, 2]);
    assert_eq!(set.events(), [0, 2]);
}

#[test]
fn an_edge_is_reported_once_for_each_arrival() {
    let host = Host::new();
    let mut set = Set::new(&host, EPOLLIN | EPOLLET);
    for _ in 0..2 {
        set.deliver_to(&[1]);
        assert_eq!(set.events(), [1]);
        assert!(set.events().is_empty());
    }
}

#[test]
fn a_one_shot_item_is_silent_until_it_is_registered_again() {
    let host = Host::new();
    let mut set = Set::new(&host, EPOLLIN | EPOLLONESHOT);
    set.deliver_to(&[1]);
    assert_eq!(set.events(), [1]);
    set.deliver_to(&[1]);
    assert!(set.events().is_empty());
    set.register(1, EPOLLIN | EPOLLONESHOT);
    assert_eq!(set.events(), [1]);
}
