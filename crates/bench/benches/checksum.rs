//! The Internet checksum, alone and as part of reading and writing a segment.

use std::hint::black_box;
use std::net::SocketAddr;

use criterion::{BenchmarkId, Criterion, Throughput};
use tasio_wire::checksum::{checksum, portable_checksum};
use tasio_wire::{Flags, FourTuple, Headers, TcpOptions, Timestamps, parse};

/// A bare ACK, a small request, a small reply, and a full segment.
const PAYLOADS: [usize; 4] = [0, 36, 256, 1448];

/// The loop of RFC 1071, left to the compiler.
fn textbook_checksum(bytes: &[u8]) -> u16 {
    let (words, rest) = bytes.as_chunks::<2>();
    let last = rest.iter().map(|&byte| [byte, 0]);
    let sum: u32 = words.iter().copied().chain(last).map(|word| u32::from(u16::from_be_bytes(word))).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    !(((sum + (sum >> 16)) & 0xffff) as u16)
}

fn checksums(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("checksum");
    for len in [20, 68, 256, 1480] {
        let bytes: Vec<u8> = (0..=u8::MAX).cycle().take(len).collect();
        assert_eq!(checksum(&bytes), textbook_checksum(&bytes));
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::new("tasio", len), |b| b.iter(|| checksum(black_box(&bytes))));
        group.bench_function(BenchmarkId::new("portable", len), |b| {
            b.iter(|| portable_checksum(black_box(&bytes)))
        });
        group.bench_function(BenchmarkId::new("textbook", len), |b| {
            b.iter(|| textbook_checksum(black_box(&bytes)))
        });
    }
}

fn segments(criterion: &mut Criterion) {
    let headers = Headers {
        tuple: FourTuple::new(
            SocketAddr::from(([10, 0, 0, 1], 6379)),
            SocketAddr::from(([10, 0, 0, 2], 40000)),
        ),
        flags: Flags::ACK,
        options: TcpOptions { timestamps: Some(Timestamps { value: 1, echo: 2 }), ..TcpOptions::default() },
        ..Headers::default()
    };
    let mut group = criterion.benchmark_group("wire");
    for len in PAYLOADS {
        let mut frame = vec![7; headers.size() + len];
        headers.emit(&mut frame, len);
        assert!(parse(&frame).is_ok());
        group.bench_function(BenchmarkId::new("emit", len), |b| {
            b.iter(|| black_box(&headers).emit(black_box(&mut frame), black_box(len)));
        });
        group.bench_function(BenchmarkId::new("parse", len), |b| {
            b.iter(|| {
                black_box(&parse(black_box(&frame)));
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    checksums(&mut criterion);
    segments(&mut criterion);
    criterion.final_summary();
}
