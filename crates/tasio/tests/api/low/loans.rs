//! A slice that the API lends keeps its bytes, whatever other processes do to the memory that they share.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rustix::process::{Pid, WaitOptions, waitpid};
use tasio::low::{Buffer, EventKind, Id, Poller};

use super::peers::*;
use crate::support::{Route, Service, for_each_isolated, isolated, on_routes};

const MESSAGE: &[u8] = b"a loan that must not change";

/// What a spliced peer or the service can do to an arena.
#[derive(Clone, Copy, Debug)]
enum Harm {
    Overwrite,
    Discard,
}

/// The address ranges of this process's arenas, and of the memory of its splices.
fn arenas() -> Vec<std::ops::Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps
        .lines()
        .filter(|line| line.contains("memfd:tasio-arena") || line.contains("memfd:tasio-splice"))
        .map(|line| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            usize::from_str_radix(start, 16).unwrap()..usize::from_str_radix(end, 16).unwrap()
        });
    ranges.collect()
}

/// Runs `work` in a forked child, which shares all that the parent shares.
fn in_child(work: impl FnOnce()) {
    // SAFETY: the only other thread is the harness's, which waits for this one and holds no lock.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let outcome = catch_unwind(AssertUnwindSafe(work));
        // SAFETY: it only ends the child.
        unsafe { libc::_exit(outcome.is_err().into()) }
    };
    assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
}

impl Harm {
    /// Has another process do this to every page of every arena that is in use.
    fn inflict(self) {
        let page = rustix::param::page_size();
        assert!(!arenas().is_empty());
        in_child(|| {
            let memory = File::options().write(true).open("/proc/self/mem").unwrap();
            for arena in arenas() {
                let start = std::ptr::with_exposed_provenance_mut(arena.start);
                let mut in_use = vec![0u8; arena.len() / page];
                // SAFETY: the range is mapped, `in_use` has a byte for each page, and the child uses no connection.
                let result = unsafe {
                    match self {
                        Self::Overwrite => libc::mincore(start, arena.len(), in_use.as_mut_ptr()),
                        Self::Discard => libc::madvise(start, arena.len(), libc::MADV_REMOVE),
                    }
                };
                assert_eq!(result, 0);
                for (address, _) in arena.step_by(page).zip(in_use).filter(|(_, state)| state & 1 != 0) {
                    memory.write_all_at(&vec![0xa5; page], address as u64).unwrap();
                }
            }
        });
    }
}

/// Runs `body` for each harm, on the server's end of a connection at which `MESSAGE` has arrived.
fn under_each_harm(body: impl Fn(&mut Poller, Id, Harm)) {
    let routes = [Route::Spliced, Route::FastPath];
    let cases = routes.map(|route| [(route, Harm::Overwrite), (route, Harm::Discard)]);
    for_each_isolated(cases.as_flattened(), |(route, harm)| {
        let _service = Service::for_route(route);
        let mut poller = Poller::new().unwrap();
        let (client, server) = pair(&mut poller);
        poller.stream(client).unwrap().1.write_all(MESSAGE).unwrap();
        await_event(&mut poller, |event| matches!(event.kind, EventKind::Received).then_some(()));
        body(&mut poller, server, harm);
    });
}

#[test]
fn the_front_of_an_input_keeps_its_bytes() {
    under_each_harm(|poller, id, harm| {
        let (mut input, _) = poller.stream(id).unwrap();
        let loan = input.front();
        harm.inflict();
        assert_eq!(loan, MESSAGE);
    });
}

#[test]
fn a_peek_keeps_its_bytes_and_a_longer_one_begins_with_them() {
    under_each_harm(|poller, id, harm| {
        let (mut input, _) = poller.stream(id).unwrap();
        let loan = input.peek(6);
        harm.inflict();
        assert_eq!(loan, &MESSAGE[..6]);
        assert!(input.peek(MESSAGE.len()).starts_with(&MESSAGE[..6]));
    });
}

#[test]
fn the_room_for_a_reply_keeps_its_bytes() {
    under_each_harm(|poller, id, harm| {
        let mut seen = Vec::new();
        // The reply is abandoned, since the harm has reached the stream's lock too.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            poller.stream(id).unwrap().1.write_with(MESSAGE.len(), |room| {
                room.copy_from_slice(MESSAGE);
                harm.inflict();
                seen = room.to_vec();
                resume_unwind(Box::new(()));
            })
        }));
        assert_eq!(seen, MESSAGE);
    });
}

#[test]
fn a_buffer_keeps_its_bytes() {
    under_each_harm(|poller, id, harm| {
        let mut buffer = poller.stream(id).unwrap().1.buffer(Buffer::LARGEST).unwrap();
        let loan = &mut buffer[..];
        loan.fill(7);
        harm.inflict();
        assert!(loan == [7; Buffer::LARGEST]);
    });
}

#[test]
fn a_buffer_outlasts_its_connection_and_its_service() {
    isolated(|| {
        let service = Service::for_route(Route::FastPath);
        let mut poller = Poller::new().unwrap();
        let (_, server) = pair(&mut poller);
        let mut buffer = poller.stream(server).unwrap().1.buffer(Buffer::LARGEST).unwrap();
        buffer.fill(7);
        drop(service);
        await_end(&mut poller, server).unwrap_err();
        drop(poller);
        assert!(buffer[..] == [7; Buffer::LARGEST]);
    });
}

#[test]
fn a_forked_child_changes_no_buffer_of_its_parent_s() {
    on_routes(&[Route::FastPath], |_| {
        let mut poller = Poller::new().unwrap();
        let (client, server) = pair(&mut poller);
        let (_, mut output) = poller.stream(server).unwrap();
        let mut buffer = output.buffer(8192).unwrap();
        let mut raw = output.raw_buffer(8192).unwrap();
        assert!(arenas().iter().any(|arena| arena.contains(&raw.as_mut_ptr().addr())));
        buffer.fill(1);
        raw.write_at(0, &[2; 8192]);
        in_child(|| {
            buffer.fill(3);
            raw.write_at(0, &[3; 8192]);
            let fresh = output.raw_buffer(8192).unwrap().as_mut_ptr().addr();
            assert!(!arenas().iter().any(|arena| arena.contains(&fresh)));
        });
        output.send(buffer, 0..8192);
        output.send_raw(raw, 0..8192);
        while poller.stream(client).unwrap().0.len() < 2 * 8192 {
            batch(&mut poller);
        }
        assert!(take_all(&mut poller.stream(client).unwrap().0) == [[1; 8192], [2; 8192]].concat());
    });
}
