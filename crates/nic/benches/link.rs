//! Bursts echoed across the link by a second thread. Both threads spin, so this needs two idle CPUs.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use criterion::{BenchmarkId, Criterion, Throughput};
use tasio_nic::{BURST, Link, Queue};

/// Copies each frame out, as the fast path does. Gives their number and the last one's length.
fn receive(link: &mut dyn Queue, into: &mut [u8]) -> (usize, usize) {
    let mut len = 0;
    let count = link.receive(&mut |frames| {
        for frame in frames {
            len = frame.len();
            black_box(&mut into[..len]).copy_from_slice(frame);
        }
    });
    (count, len)
}

fn send(link: &mut dyn Queue, frame: &[u8], count: usize) {
    for _ in 0..count {
        link.next_frame().expect("one burst fits the ring")[..frame.len()].copy_from_slice(frame);
        link.commit(frame.len());
    }
    link.flush();
}

fn echo(link: &mut dyn Queue, is_done: &AtomicBool) {
    let mut frame = [0; 1514];
    while !is_done.load(Ordering::Relaxed) {
        let (count, len) = receive(link, &mut frame);
        send(link, &frame[..len], count);
    }
}

fn round_trips(criterion: &mut Criterion, link: &mut dyn Queue) {
    let mut group = criterion.benchmark_group("link");
    for (count, len) in [(1, 102), (BURST, 102), (BURST, 1514)] {
        let mut frame = vec![7; len];
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(BenchmarkId::new("round_trip", format!("{count}x{len}")), |b| {
            b.iter(|| {
                send(link, &frame, count);
                let mut back = 0;
                while back < count {
                    back += receive(link, &mut frame).0;
                }
            });
        });
    }
}

fn main() {
    let directory = tempfile::tempdir().unwrap();
    let (mut far, mut near) = (Link::open(directory.path()).unwrap(), Link::open(directory.path()).unwrap());
    far.handle_readable();
    let is_done = AtomicBool::new(false);
    let mut criterion = Criterion::default().configure_from_args();
    thread::scope(|scope| {
        scope.spawn(|| echo(&mut far, &is_done));
        round_trips(&mut criterion, &mut near);
        is_done.store(true, Ordering::Relaxed);
    });
    criterion.final_summary();
}
