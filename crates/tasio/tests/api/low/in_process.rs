//! The in-process mode.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use tasio::low::{EventKind, Poller};

use super::HUGE;
use super::peers::*;
use crate::support::{Service, isolated, socket};

/// The configuration of one end of the test's link.
fn host(number: u8) -> String {
    format!("device = 'link:{}'\nip = ['10.77.0.{number}/24']", socket().with_file_name("cable").display())
}

fn in_process() -> std::io::Result<Poller> {
    Poller::in_process(&host(1))
}

#[test]
fn two_pollers_talk_tcp_with_no_daemon_and_ordinary_clients_are_served_too() {
    isolated(|| {
        let port = spawn(in_process, "10.77.0.1:0", |poller| serve(poller, echo)).port();
        let (address, mut poller) =
            (SocketAddr::from(([10, 77, 0, 1], port)), Poller::in_process(&host(2)).unwrap());
        assert_echoes(&mut poller, address, &[0, 1, 70_000, HUGE]);
        // More than an arena holds, and more closes than a queue of commands does.
        assert_echoes(&mut poller, address, &[100; 1500]);
        let closed = poller.connect(SocketAddr::new(address.ip(), port ^ 1), 0).unwrap();
        assert_eq!(await_end(&mut poller, closed).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let local = spawn(|| Poller::in_process(""), "127.0.0.1:0", |poller| serve(poller, echo));
        assert_echoes_to_std(SocketAddr::from((Ipv4Addr::LOCALHOST, local.port())));
    });
}

#[test]
fn what_was_written_before_the_drop_reaches_a_daemon() {
    isolated(|| {
        let service = Service::start(&host(2));
        let address = spawn(in_process, "10.77.0.1:0", |mut poller| {
            let id = await_event(&mut poller, |event| {
                matches!(event.kind, EventKind::Closed(_)).then_some(event.id)
            });
            assert_eq!(poller.stream(id).unwrap().1.try_write(&pattern(5000, 0)), 5000);
        });
        let reply = exchange(&mut Poller::new().unwrap(), address, &[Vec::new()]).remove(0);
        assert!(reply.unwrap() == pattern(5000, 0));
        assert_eq!(service.connections(), 1);
    });
}

#[test]
fn a_poller_can_connect_to_itself() {
    isolated(|| {
        for config in ["", "no-splice = true"] {
            let mut poller = Poller::in_process(config).unwrap();
            let (client, server) = pair(&mut poller);
            poller.stream(client).unwrap().1.write(b"hello");
            poller.close(client);
            await_end(&mut poller, server).unwrap();
            assert_eq!(poller.stream(server).unwrap().0.front(), b"hello");
        }
    });
}

#[test]
fn a_bad_configuration_is_an_error_that_says_why() {
    isolated(|| {
        let error = Poller::in_process("devise = 1").unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("devise"), "{error}");
        let error = Poller::in_process("ip = ['10.77.0.1/24']").unwrap_err();
        assert!(error.to_string().contains("no device"), "{error}");
        let error = Poller::in_process("cores = '0'").unwrap_err();
        assert!(error.to_string().contains("`cores`"), "{error}");
    });
}

#[test]
fn an_in_process_service_needs_no_proc() {
    crate::support::isolated(|| {
        let (root, proc, tmpfs, none) =
            (c"/".as_ptr(), c"/proc".as_ptr(), c"tmpfs".as_ptr(), std::ptr::null());
        // SAFETY: the names are C strings. Nothing is mounted unless this thread has a namespace that shares no mount.
        let is_hidden = unsafe {
            libc::unshare(libc::CLONE_NEWNS) == 0
                && libc::mount(none, root, none, libc::MS_REC | libc::MS_PRIVATE, none.cast()) == 0
                && libc::mount(tmpfs, proc, tmpfs, 0, none.cast()) == 0
        };
        if !is_hidden {
            return tasio_rig::skip("this test needs root");
        }
        let mut poller = Poller::in_process("").unwrap();
        let (client, server) = pair(&mut poller);
        poller.stream(client).unwrap().1.write(b"hello");
        await_event(&mut poller, |event| matches!(event.kind, tasio::low::EventKind::Received).then_some(()));
        assert_eq!(poller.stream(server).unwrap().0.front(), b"hello");
    });
}
