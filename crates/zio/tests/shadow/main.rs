//! Random operations on large buffers, checked against a shadow that zIO never sees.
//!
//! Each test runs itself again with the library preloaded. `PROPTEST_RNG_SEED` picks other sequences.

#[path = "../preload/mod.rs"]
mod preload;
mod sockets;

use std::ffi::c_void;
use std::fs::File;
use std::hint::black_box;
use std::io::{IoSlice, Read, Seek, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::Command;

use preload::{needs_jemalloc, needs_userfaultfd};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{MemfdFlags, memfd_create};
use sockets::{Path, Sockets};

/// It is set in a test's second process.
const MARK: &str = "TASIO_SHADOW_TEST";

const BUFFERS: usize = 4;
const LARGEST: usize = 600_000;

/// A buffer from the program's allocator, and what it should hold.
struct Buffer {
    real: Vec<u8>,
    shadow: Vec<u8>,
}

/// Copies in steps that are too small to be elided.
fn plain_copy(to: &mut [u8], from: &[u8]) {
    to.chunks_mut(4096).zip(from.chunks(4096)).for_each(|(to, from)| black_box(to).copy_from_slice(from));
}

/// A place in a buffer, cut to fit when it is used.
#[derive(Clone, Copy, Debug)]
struct Place {
    buffer: usize,
    offset: usize,
}

#[derive(Clone, Debug)]
enum Step {
    /// Reads into a place, in one part or two, from a file that may be shorter.
    Input {
        to: Place,
        len: usize,
        split: usize,
        salt: u8,
    },
    /// Copies what was written last.
    CopyOn {
        to: Place,
    },
    Copy {
        from: Place,
        to: Place,
        len: usize,
    },
    /// Writes what was written last, gathered or by a call that zIO does not see.
    Output {
        unseen: bool,
    },
    Peek(Place),
    Poke(Place, u8),
    Resize {
        buffer: usize,
        size: usize,
    },
    Replace {
        buffer: usize,
        size: usize,
    },
    Discard(Place),
    Fork,
    /// The rest do nothing without sockets. The first sends what was written last, so many times.
    Send(usize),
    /// Sends it to a place in another buffer.
    Pass {
        to: Place,
    },
    GiveBack {
        from_far_end: bool,
    },
    Reconnect,
    KillService,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    // Few offsets, so that the same places recur as they do in a server.
    let offset = prop_oneof![4 => prop::sample::select(&[0, 1, 4000, 9000][..]), 1 => 0..LARGEST];
    let place = (0..BUFFERS, offset).prop_map(|(buffer, offset)| Place { buffer, offset }).boxed();
    let (place, len) = (|| place.clone(), || prop_oneof![3 => Just(200_000), 1 => 0..LARGEST]);
    let step = prop_oneof![
        6 => (place(), len(), 0..LARGEST, any::<u8>()).prop_map(|(to, len, split, salt)| Step::Input { to, len, split, salt }),
        14 => place().prop_map(|to| Step::CopyOn { to }),
        3 => (place(), place(), len()).prop_map(|(from, to, len)| Step::Copy { from, to, len }),
        5 => prop::bool::weighted(0.2).prop_map(|unseen| Step::Output { unseen }),
        2 => place().prop_map(Step::Peek),
        3 => (place(), any::<u8>()).prop_map(|(place, byte)| Step::Poke(place, byte)),
        1 => (0..BUFFERS, 1..LARGEST).prop_map(|(buffer, size)| Step::Resize { buffer, size }),
        1 => (0..BUFFERS, 1..LARGEST).prop_map(|(buffer, size)| Step::Replace { buffer, size }),
        1 => (place(), 0..8).prop_map(|(place, rarely)| if rarely == 0 { Step::Fork } else { Step::Discard(place) }),
        8 => (1..5usize).prop_map(Step::Send),
        3 => place().prop_map(|to| Step::Pass { to }),
        2 => any::<bool>().prop_map(|from_far_end| Step::GiveBack { from_far_end }),
        1 => (0..6).prop_map(|rarely| if rarely == 0 { Step::KillService } else { Step::Reconnect }),
    ];
    prop::collection::vec(step, 1..120)
}

struct Memory<'a> {
    sockets: Option<&'a mut Sockets>,
    buffers: [Buffer; BUFFERS],
    last: (Place, usize),
    file: File,
}

impl<'a> Memory<'a> {
    fn new(sockets: Option<&'a mut Sockets>) -> Self {
        let buffers = [(); BUFFERS].map(|()| Buffer { real: vec![0; LARGEST], shadow: vec![0; LARGEST] });
        let file = memfd_create("shadow", MemfdFlags::CLOEXEC).unwrap().into();
        Self { sockets, buffers, last: (Place { buffer: 0, offset: 0 }, 0), file }
    }

    fn fit(&self, place: Place, len: usize) -> Range<usize> {
        let size = self.buffers[place.buffer].real.len();
        let start = place.offset % size;
        start..size.min(start + len)
    }

    fn take(&mut self, step: &Step) {
        match *step {
            Step::Input { to, len, split, salt } => self.input(to, len, split, salt),
            Step::CopyOn { to } => self.copy(self.last.0, to, self.last.1),
            Step::Copy { from, to, len } => self.copy(from, to, len),
            Step::Output { unseen } => self.output(unseen),
            Step::Peek(place) => {
                let (at, buffer) = (self.fit(place, 1).start, &self.buffers[place.buffer]);
                assert_eq!(buffer.real[at], buffer.shadow[at]);
            }
            Step::Poke(place, byte) => {
                let (at, buffer) = (self.fit(place, 1).start, &mut self.buffers[place.buffer]);
                (buffer.real[at], buffer.shadow[at]) = (byte, byte);
            }
            Step::Resize { buffer, size } => {
                let Buffer { real, shadow } = &mut self.buffers[buffer];
                real.resize(size, 0);
                real.shrink_to_fit();
                shadow.resize(size, 0);
            }
            Step::Replace { buffer, size } => {
                let Buffer { real, shadow } = &mut self.buffers[buffer];
                *real = Vec::new();
                *real = vec![0; size];
                shadow.clear();
                shadow.resize(size, 0);
            }
            Step::Discard(place) => self.discard(place),
            Step::Fork => self.fork(),
            Step::Send(times) => {
                let (range, buffer) = (self.fit(self.last.0, self.last.1), &self.buffers[self.last.0.buffer]);
                for sockets in self.sockets.iter_mut() {
                    for _ in 0..sockets.sends_to_warm_up() {
                        sockets.send(0, &buffer.real[range.clone()], &buffer.shadow[range.clone()]);
                        sockets.check_all_sent();
                    }
                    (0..times).for_each(|turn| {
                        sockets.send(turn / 3, &buffer.real[range.clone()], &buffer.shadow[range.clone()])
                    });
                }
            }
            Step::Pass { to } => self.pass(to),
            Step::GiveBack { from_far_end } => {
                self.sockets.iter().for_each(|sockets| sockets.give_back(from_far_end))
            }
            Step::Reconnect => self.sockets.iter_mut().for_each(|sockets| sockets.reconnect()),
            Step::KillService => self.sockets.iter_mut().for_each(|sockets| sockets.kill_service()),
        }
    }

    fn input(&mut self, to: Place, len: usize, split: usize, salt: u8) {
        let (range, room) = (self.fit(to, len), self.fit(to, len + split % 2 * 50_000));
        let Buffer { real, shadow } = &mut self.buffers[to.buffer];
        let bytes = (0..).map(|at: u32| at.wrapping_mul(2_654_435_761).to_be_bytes()[0] ^ salt);
        shadow[range.clone()].iter_mut().zip(bytes).for_each(|(old, new)| *old = new);
        self.last = (to, range.len());
        if let Some(sockets) = self.sockets.as_mut().filter(|_| !salt.is_multiple_of(4)) {
            return sockets.receive(usize::from(salt % 4 == 3), &shadow[range], &mut real[room], split);
        }
        self.file.set_len(0).unwrap();
        self.file.write_all_at(&shadow[range.clone()], 0).unwrap();
        self.file.rewind().unwrap();
        let (first, second) = real[room.clone()].split_at_mut(split.min(room.len()));
        assert_eq!(self.file.read(first).unwrap() + self.file.read(second).unwrap(), range.len());
    }

    fn copy(&mut self, from: Place, to: Place, len: usize) {
        let target = self.fit(to, self.fit(from, len).len());
        let source = self.fit(from, target.len());
        let mut bytes = vec![0; source.len()];
        plain_copy(&mut bytes, &self.buffers[from.buffer].shadow[source.clone()]);
        plain_copy(&mut self.buffers[to.buffer].shadow[target.clone()], &bytes);
        match self.buffers.get_disjoint_mut([from.buffer, to.buffer]) {
            Ok([from, to]) => to.real[target].copy_from_slice(&from.real[source]),
            Err(_) => self.buffers[to.buffer].real.copy_within(source, target.start),
        }
        self.last = (to, bytes.len());
    }

    fn pass(&mut self, to: Place) {
        let from = self.last.0;
        let target = self.fit(to, self.fit(from, self.last.1).len());
        let source = self.fit(from, target.len());
        let buffers = self.buffers.get_disjoint_mut([from.buffer, to.buffer]).ok();
        let Some((sockets, [sender, receiver])) = self.sockets.as_mut().zip(buffers) else { return };
        for _ in 0..=sockets.sends_to_warm_up() {
            sockets.pass(&sender.real[source.clone()], &mut receiver.real[target.clone()]);
        }
        plain_copy(&mut receiver.shadow[target], &sender.shadow[source.clone()]);
        self.last = (to, source.len());
    }

    fn output(&mut self, unseen: bool) {
        let (range, buffer) = (self.fit(self.last.0, self.last.1), &self.buffers[self.last.0.buffer]);
        let bytes = &buffer.real[range.clone()];
        self.file.rewind().unwrap();
        let written = if unseen {
            // SAFETY: the bytes are readable.
            let result =
                unsafe { libc::syscall(libc::SYS_write, self.file.as_raw_fd(), bytes.as_ptr(), bytes.len()) };
            result.try_into().unwrap()
        } else {
            let (first, second) = bytes.split_at(bytes.len() / 3);
            self.file.write_vectored(&[IoSlice::new(first), IoSlice::new(second)]).unwrap()
        };
        let mut back = vec![0; written];
        self.file.read_exact_at(&mut back, 0).unwrap();
        assert!(back == buffer.shadow[range], "wrong bytes were written");
    }

    fn discard(&mut self, place: Place) {
        let (range, page) = (self.fit(place, 100_000), rustix::param::page_size());
        let Buffer { real, shadow } = &mut self.buffers[place.buffer];
        let start = range.start + real[range.start..].as_ptr().align_offset(page);
        let len = range.end.saturating_sub(start) / page * page;
        if len > 0 {
            let pages = real[start..].as_mut_ptr().cast::<c_void>();
            // SAFETY: the pages lie within the buffer, and zeros are valid bytes.
            assert_eq!(unsafe { libc::madvise(pages, len, libc::MADV_DONTNEED) }, 0);
            shadow[start..start + len].fill(0);
        }
    }

    fn fork(&self) {
        // SAFETY: the child only compares and exits.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::_exit((!self.is_right()).into());
            }
            libc::waitpid(child, &raw mut status, 0);
            status
        };
        assert_eq!(status, 0, "the child saw wrong bytes");
    }

    fn is_right(&self) -> bool {
        self.buffers.iter().all(|buffer| buffer.real == buffer.shadow)
    }
}

fn explore(thread: u64, sockets: Option<Sockets>) {
    let sockets = std::cell::RefCell::new(sockets);
    let config = Config { cases: 24, failure_persistence: None, ..Config::default() };
    let seed = if let RngSeed::Fixed(seed) = config.rng_seed { seed } else { 1 };
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed << 8 | thread), ..config });
    let check = |steps: Vec<Step>| {
        let mut sockets = sockets.borrow_mut();
        sockets.iter_mut().for_each(Sockets::revive);
        let mut memory = Memory::new(sockets.as_mut());
        steps.iter().for_each(|step| memory.take(step));
        memory.sockets.iter_mut().for_each(|sockets| sockets.check_all_sent());
        prop_assert!(memory.is_right());
        Ok(())
    };
    runner.run(&steps(), check).unwrap();
}

fn again() -> Command {
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", "--quiet", std::thread::current().name().unwrap()]).env(MARK, "1");
    again
}

/// In the test's first process, starts the second; in the second, explores.
fn under_zio(policy: &str, threads: u64, other_preloads: &str) {
    if std::env::var_os(MARK).is_some() {
        std::thread::scope(|scope| {
            (0..threads).for_each(|thread| drop(scope.spawn(move || explore(thread, None))))
        });
    } else if needs_userfaultfd() {
        let report = preload::run(&mut again(), policy, other_preloads);
        let least = if policy == "always" { 20 << 20 } else { 1 << 20 };
        assert!(report["elided_bytes"].as_u64().unwrap() > least, "{report}");
    }
}

#[test]
fn no_byte_changes_when_every_copy_is_elided() {
    under_zio("always", 1, "");
}

#[test]
fn no_byte_changes_among_threads() {
    under_zio("always", 4, "");
}

#[test]
fn no_byte_changes_as_the_policy_comes_and_goes() {
    under_zio("auto", 2, "");
}

#[test]
fn no_byte_changes_on_jemalloc() {
    if needs_jemalloc() {
        under_zio("always", 2, "libjemalloc.so.2");
    }
}

/// The first thread's service is everyone's, so with several nobody kills it.
fn over_sockets(path: Path, policy: &str, threads: u64) {
    if std::env::var_os(MARK).is_some() {
        let (service, mortal) =
            if threads == 1 { (None, true) } else { (Some(sockets::start_service(path)), false) };
        std::thread::scope(|scope| {
            (0..threads).for_each(|thread| {
                drop(scope.spawn(move || explore(thread, Some(Sockets::new(path, mortal)))))
            })
        });
        drop(service);
    } else if needs_userfaultfd() {
        let directory = tempfile::tempdir().unwrap();
        let library = sockets::built("libtasio_sock.so");
        let report = preload::run(
            again().env("TASIO_TCP_POLICY", "always").env("TASIO_SOCKET", directory.path().join("socket")),
            policy,
            library.to_str().unwrap(),
        );
        let counters: &[_] =
            if policy == "always" { &["borrowed_bytes", "referenced_bytes"] } else { &["elided_bytes"] };
        for counter in counters {
            assert!(
                report[counter].as_u64().unwrap() >= if policy == "always" { 5 << 20 } else { 1 },
                "{report}"
            );
        }
    }
}

#[test]
fn no_byte_changes_over_accelerated_sockets_or_when_their_service_is_killed() {
    over_sockets(Path::FastPath, "always", 1);
}

#[test]
fn no_byte_changes_over_accelerated_sockets_among_threads() {
    over_sockets(Path::FastPath, "always", 3);
}

#[test]
fn no_byte_changes_over_accelerated_sockets_as_the_policy_comes_and_goes() {
    over_sockets(Path::FastPath, "auto", 1);
}

#[test]
fn no_byte_changes_over_splices_that_are_given_back_or_whose_service_is_killed() {
    over_sockets(Path::Splice, "always", 1);
}

#[test]
fn no_byte_changes_over_splices_among_threads() {
    over_sockets(Path::Splice, "always", 3);
}

#[test]
fn no_byte_changes_over_splices_as_the_policy_comes_and_goes() {
    over_sockets(Path::Splice, "auto", 1);
}
