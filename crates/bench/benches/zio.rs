//! zIO's index, the price of its exported functions on small copies, and elided copies against real ones.
//!
//! The library is linked in, so this program's `memcpy` is zIO's. Eliding needs userfaultfd.

use std::ffi::c_void;
use std::fs::File;
use std::hint::black_box;
use std::io::Read;

use criterion::{BenchmarkId, Criterion, Throughput};
use tasio_zio::{Content, Index};

type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

fn copiers() -> [(&'static str, Copy); 2] {
    // SAFETY: the next `memcpy` after this program's own is libc's.
    let libc =
        unsafe { std::mem::transmute::<*mut c_void, Copy>(libc::dlsym(libc::RTLD_NEXT, c"memcpy".as_ptr())) };
    black_box([("libc", libc), ("zio", libc::memcpy)])
}

fn copy(with: Copy, to: &mut [u8], from: &[u8]) {
    // SAFETY: the slices do not overlap, and the length is the shorter one's.
    unsafe { with(to.as_mut_ptr().cast(), from.as_ptr().cast(), to.len().min(from.len())) };
}

fn index(criterion: &mut Criterion) {
    const SPAN: usize = 64 << 10;
    let mut group = criterion.benchmark_group("zio-index");
    for spans in [16, 2048] {
        let place = |number: usize| 2 * number * SPAN..(2 * number + 1) * SPAN;
        let (mut index, window) = (Index::default(), tasio_zio::Window::from(Content::vacant(SPAN)));
        (0..spans).for_each(|number| index.insert(place(number), window.clone(), 0));
        let mut scattered = (0..).map(|turn: usize| place(turn * 7919 % spans));
        let mut next = || scattered.next().unwrap();
        group.bench_function(BenchmarkId::new("look-up", spans), |b| {
            b.iter(|| index.window_on(&next(), 1, 0).unwrap().unwrap())
        });
        group.bench_function(BenchmarkId::new("replace", spans), |b| {
            b.iter(|| index.repoint(&next(), &window, 1, 0).unwrap().unwrap())
        });
        group.bench_function(BenchmarkId::new("remove-and-insert", spans), |b| {
            b.iter(|| {
                index.remove(&next()).into_iter().for_each(|(place, window)| index.insert(place, window, 0))
            });
        });
    }
}

fn small_copies(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("zio-small-copy");
    for len in [16, 256, 4096] {
        let (mut to, from) = (vec![0; len], vec![1; len]);
        for (name, with) in copiers() {
            group.bench_function(BenchmarkId::new(name, len), |b| {
                b.iter(|| copy(with, black_box(&mut to), &from))
            });
        }
    }
}

fn large_copies(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("zio-large-copy");
    for len in [128 << 10, 512 << 10, 4 << 20] {
        group.throughput(Throughput::Bytes(len as u64));
        for (name, with) in copiers() {
            let mut memory = vec![0; 3 * (len + 4400)];
            let mut buffers = memory.chunks_mut(len + 4400).map(|buffer| &mut buffer[..len]);
            let [input, first, second] = [(); 3].map(|()| buffers.next().unwrap());
            File::open("/dev/urandom").unwrap().read_exact(input).unwrap();
            // Past zIO's first trial, so that what is measured is a hop in the middle of a chain.
            (0..20_000).for_each(|_| copy(with, first, input));
            group.bench_function(BenchmarkId::new(name, len), |b| b.iter(|| copy(with, second, first)));
            assert!(second == input);
        }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    index(&mut criterion);
    small_copies(&mut criterion);
    large_copies(&mut criterion);
    criterion.final_summary();
}
