//! Writes into shared memory through its descriptor, as any client that was granted it can.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use tasio_queues::{AcceptQueue, Arena, Context, End, Ring, Side, SocketOption, SpliceEnd, Stream};

use crate::input::{Input, trace};

/// Where an arena's slots start, found by looking for a mark, since the layout is private.
static SLOTS_START: LazyLock<usize> = LazyLock::new(|| {
    const MARK: u64 = 0x5c81_bb1e;
    let (arena, memory) = Arena::create().expect("memory for an arena");
    let end = End::new(Arc::new(arena), 0, Side::First);
    end.endpoint().options.set(SocketOption::Cork, Some(MARK - 1));
    let words = read_words(&memory.into(), 0..1 << 18);
    let options =
        4 * words.iter().position(|&word| u64::from(word) == MARK).expect("the first slot is early");
    options - (address(&end.endpoint().options) - address(end.endpoint()))
});

fn address<T>(value: &T) -> usize {
    std::ptr::from_ref(value).addr()
}

/// The parts of an arena that bear on one slot: its two endpoints, its two streams, and the pool.
pub(crate) fn arena_parts(arena: &Arc<Arena>, slot: u8) -> Vec<Range<usize>> {
    let [first, end] = [0, slot].map(|slot| End::new(arena.clone(), slot, Side::First));
    let part = |at: usize, len| {
        let start = *SLOTS_START + at - address(first.endpoint());
        start..start + len
    };
    let endpoints = [end.endpoint(), end.peer()].map(|it| part(address(it), size_of_val(it)));
    let streams =
        [end.outgoing(), end.incoming()].map(|it| part(address::<Stream>(&it), size_of::<Stream>()));
    [&streams[..], &streams, &streams, &endpoints, &endpoints[..1], std::slice::from_ref(&(0..*SLOTS_START))]
        .concat()
}

/// An accept queue's counters, options and first watches, and its first seats.
pub(crate) fn accept_queue_parts() -> Vec<Range<usize>> {
    let options = std::mem::offset_of!(AcceptQueue, options);
    let seats = size_of::<AcceptQueue>() - 16 * AcceptQueue::CAPACITY as usize;
    vec![0..options, options..options + 256, seats - 64..seats + 128]
}

/// The fronts of a context's queue, its mailbox and its handoff, its first kick set's header, and the front of that set's first
/// lane.
pub(crate) fn context_parts() -> Vec<Range<usize>> {
    let (mailbox, lanes) = (std::mem::offset_of!(Context, mailbox), size_of::<Context>());
    let header = lanes - 64 * Context::MAX_SHARDS;
    vec![0..512, mailbox..mailbox + 320, header..header + 24, lanes..lanes + 256]
}

/// A ready set's flags, the two ends of its log, and the log's first entries.
pub(crate) fn ready_set_parts() -> Vec<Range<usize>> {
    vec![0..16, 64..72, 128..132, 192..448]
}

/// The words in use on each cache line of a splice's two rings, which follow its two ends.
pub(crate) fn splice_ring_lines() -> Vec<Range<usize>> {
    let lines = (2 * size_of::<SpliceEnd>()..).step_by(64).take(2 * size_of::<Ring>() / 64);
    lines.zip([8, 32, 20].into_iter().cycle()).map(|(start, len)| start..start + len).collect()
}

/// A splice's rings and its ends, but for each end's last field. That names a descriptor of any process.
pub(crate) fn splice_parts() -> Vec<Range<usize>> {
    let ends = [0, size_of::<SpliceEnd>()].map(|start| start..start + size_of::<SpliceEnd>() - 8);
    splice_ring_lines().into_iter().chain(ends).collect()
}

fn read_words(memory: &File, part: Range<usize>) -> Vec<u32> {
    let mut bytes = vec![0; part.len()];
    memory.read_exact_at(&mut bytes, part.start as u64).expect("the part is inside the memory");
    bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect()
}

/// Changes a word or two in one of these parts, mostly at or near one that is in use.
pub(crate) fn scribble(input: &mut Input<'_>, memory: &File, parts: &[Range<usize>]) {
    let part = input.pick(parts);
    let words = read_words(memory, part.clone());
    let used = Vec::from_iter((0..words.len()).filter(|&index| words[index] != 0));
    let index = match input.among(&used) {
        Some(&index) if !input.percent(35) => {
            index.saturating_add_signed(input.pick(&[0, 0, 0, 1, -1, 2, -2, -4]))
        }
        _ => input.index(words.len()),
    };
    for (index, &old) in words.iter().enumerate().skip(index).take(input.pick(&[1, 1, 2])) {
        let new = match input.below(8) {
            0 => input.pick(&[0, u32::MAX, u32::MAX - 1, 1 << 31, (1 << 24) - 1, 4 << 20, 2636 << 20]),
            1 => input.below(8),
            2 => old ^ 1 << input.below(32),
            3 => old.wrapping_add_signed(input.any::<i8>().into()),
            4 => old.wrapping_add_signed(input.any::<i16>().into()),
            5 => old.wrapping_add_signed(i32::from(input.any::<i8>() % 40) << 24),
            6 => input.among(&used).map_or(0, |&other| words[other]),
            _ => input.any(),
        };
        trace!("  at {} + {}: {old:#x} becomes {new:#x}", part.start, 4 * index);
        memory.write_all_at(&new.to_ne_bytes(), (part.start + 4 * index) as u64).expect("memory for a page");
    }
}
