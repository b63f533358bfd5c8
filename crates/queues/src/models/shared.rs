//! Models of a stream that several processes hold. Each overtakes the other at once, as if that had stopped.

use std::collections::HashMap;
use std::sync::Mutex;

use loom::sync::Arc;
use loom::thread::spawn;

use super::check;
use crate::pool::{MEDIUM, Pool, Span};
use crate::{ClientId, ReadMode, Stream, WriteLimit};

/// Two of these fill a chunk. Each is modelled by one value, at its offset.
const UNIT: u32 = MEDIUM / 2;

#[derive(Default)]
struct Model {
    stream: Stream,
    pool: Pool,
    memory: Mutex<HashMap<u32, u8>>,
}

fn units(run: Span) -> impl Iterator<Item = u32> {
    (run.offset..run.offset + run.len).step_by(UNIT as usize)
}

impl Model {
    fn with(values: &[u8]) -> Arc<Self> {
        let model = Self::default();
        model.stream.write_lock().try_lock(ClientId::MIN).unwrap().bypass();
        assert!(model.write(values));
        Arc::new(model)
    }

    /// Makes one attempt, and says whether it added the values.
    fn write(&self, values: &[u8]) -> bool {
        let Some(mut claim) = self.stream.claim(&self.pool, self.stream.tail()) else { return false };
        let wanted = UNIT * u32::try_from(values.len()).unwrap();
        let mut values = values.iter().copied();
        let source = |run: Span| {
            self.memory.lock().unwrap().extend(units(run).zip(&mut values));
            Ok(run.len)
        };
        claim.fill(wanted, WriteLimit::Reserve, source).unwrap();
        let is_added = claim.len() == wanted && claim.commit().is_some();
        self.stream.flush();
        is_added
    }

    /// Makes one attempt at so many values.
    fn read(&self, max: u32) -> Vec<u8> {
        let mut last = self.stream.announcement();
        if last.is_open() {
            self.stream.overtake(last);
            last = self.stream.announcement();
        }
        if last.is_open() {
            return Vec::new();
        }
        let lease = self.stream.lease(&self.pool, last, max * UNIT, ReadMode::Take, |_| unreachable!());
        let Some(mut lease) = lease.unwrap() else { return Vec::new() };
        let offsets = lease.runs().iter().copied().flat_map(units);
        let values = offsets.map(|offset| self.memory.lock().unwrap()[&offset]).collect();
        assert_eq!(lease.settle(lease.len()), Ok(lease.len()));
        values
    }

    /// Goes back to the locks, and checks that no chunk has been lost.
    fn finish(&self) {
        self.stream.end_shared_writes();
        self.stream.end_shared_reads(&self.pool);
        self.stream.clear(&self.pool);
        assert_eq!(self.pool.bytes_taken(), 0);
    }
}

#[test]
fn a_revoked_write_adds_nothing_and_spoils_nothing() {
    check(|| {
        let model = Model::with(&[1]);
        let rival = model.clone();
        let racing = spawn(move || rival.write(&[2, 2]));
        // The read frees the chunk that the rival may be filling, and the second write would reuse it.
        let added_first = model.write(&[3]);
        let mut values = model.read(8);
        let added_second = model.write(&[4, 4]);
        let added_rivals = racing.join().unwrap();
        values.extend(model.read(8));

        let rivals = values.iter().position(|&value| value == 2);
        assert_eq!(rivals.is_some(), added_rivals);
        if let Some(start) = rivals {
            assert!(values.drain(start..start + 2).eq([2, 2]));
        }
        let own = [(1, true), (3, added_first), (4, added_second), (4, added_second)];
        assert_eq!(
            values,
            Vec::from_iter(own.into_iter().filter_map(|(value, added)| added.then_some(value)))
        );
        model.finish();
    });
}

#[test]
fn an_overtaken_read_keeps_its_bytes_and_nobody_else_has_them() {
    check(|| {
        let model = Model::with(&[1, 2, 3]);
        let rival = model.clone();
        let racing = spawn(move || rival.read(2));
        let mut own = model.read(1);
        assert!(model.write(&[4, 5]));
        own.extend(model.read(2));
        let rivals = racing.join().unwrap();
        own.extend(model.read(8));

        assert!(own.is_sorted() && rivals.windows(2).all(|pair| pair[1] == pair[0] + 1));
        own.extend(rivals);
        own.sort_unstable();
        assert_eq!(own, [1, 2, 3, 4, 5]);
        model.finish();
    });
}

#[test]
fn a_chunk_that_is_shed_during_a_write_is_given_back_once() {
    check(|| {
        let model = Model::with(&[1]);
        assert_eq!(model.read(8), [1]);
        let service = model.clone();
        let racing = spawn(move || service.stream.free_idle_chunk_shared(&service.pool));
        while !model.write(&[2, 3]) {}
        assert_eq!(model.read(1), [2]);
        while !model.write(&[4]) {}
        racing.join().unwrap();
        assert_eq!(model.read(8), [3, 4]);
        model.finish();
    });
}
