//! The shared-memory structures, with both sides on one thread: their own cost, without the cache
//! misses of crossing between CPUs.

use std::hint::black_box;
use std::sync::Arc;

use criterion::{BenchmarkId, Criterion, Throughput};
use tasio_queues::{
    Arena, Command, Consumer, Context, End, Handle, MAX_BACKLOG, Producer, ReadySet, Shared, Side,
};

/// One write and one read, each with the checks that a client makes.
fn streams(criterion: &mut Criterion) {
    let end = End::new(Arc::new(Arena::create().unwrap().0), 0, Side::First);
    let pipe = end.outgoing();
    pipe.set_limit(MAX_BACKLOG);
    let mut group = criterion.benchmark_group("stream");
    for len in [16, 256, 4096, 65_536_u32] {
        let (message, mut copy) = (vec![7; len as usize], vec![0; len as usize]);
        group.throughput(Throughput::Bytes(len.into()));
        group.bench_function(BenchmarkId::new("write_and_read", len), |b| {
            b.iter(|| {
                let mut cursor = pipe.staged();
                assert_eq!(pipe.reserve(cursor, pipe.allowance(cursor, len)), Ok(len));
                pipe.write(&mut cursor, black_box(&message)).unwrap();
                pipe.publish(cursor);

                let mut cursor = pipe.released();
                pipe.read(&mut cursor.clone(), black_box(&mut copy)).unwrap();
                pipe.release(&mut cursor, len).unwrap();
                pipe.should_wake_writer(cursor)
            });
        });
    }
}

fn commands(criterion: &mut Criterion) {
    let (context, _fd) = Shared::<Context>::create("bench").unwrap();
    let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
    criterion.bench_function("commands/push_and_pop", |b| {
        b.iter(|| {
            assert!(producer.push(&context.commands, black_box(&Command::Release(Handle(1)))));
            consumer.pop(&context.commands).unwrap()
        });
    });
}

fn ready_sets(criterion: &mut Criterion) {
    let (set, _fd) = Shared::<ReadySet>::create("bench").unwrap();
    let mut group = criterion.benchmark_group("ready_set");
    for (ready, tokens) in [(1, 64), (64, 128), (1, 200_000), (64, 200_000)] {
        group.throughput(Throughput::Elements(ready.into()));
        group.bench_function(BenchmarkId::new("mark_and_drain", format!("{ready}_of_{tokens}")), |b| {
            b.iter(|| {
                (0..ready).for_each(|index| set.mark(index * (tokens / ready)));
                let mut drained = 0;
                set.drain(tokens, |_| drained += 1);
                assert_eq!(drained, ready);
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    streams(&mut criterion);
    commands(&mut criterion);
    ready_sets(&mut criterion);
    criterion.final_summary();
}
