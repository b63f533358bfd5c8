//! The blobs that the process has mapped. Connections that use the same bytes share one, which lasts as long as they do.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use tasio_queues::control::Request;
use tasio_queues::system::coarse_now;
use tasio_queues::{Blob, BlobFile, BlobId};

use crate::Session;
use crate::splice::Record;

/// The most blobs that a process has made, and the most that it has accepted. Each takes two mappings.
const MAX_BLOBS: usize = 512;
/// The most bytes in them, each way.
const MAX_MADE: usize = 128 << 20;
const MAX_ACCEPTED: usize = 256 << 20;
/// After a failure, no blob is made for this many milliseconds.
const PAUSE: u64 = 5000;

/// These are only ever tried, since a forked child may find them locked for good.
static MADE: Mutex<List<Origin>> = Mutex::new(List(Vec::new()));
static ACCEPTED: Mutex<List<[u64; 2]>> = Mutex::new(List(Vec::new()));
static PAUSED_UNTIL: AtomicU64 = AtomicU64::new(0);

/// Bytes that never change, as zIO names them.
#[derive(Clone, Default)]
pub(super) struct Origin {
    pub(super) original: u64,
    pub(super) addresses: Range<usize>,
}

pub(super) struct Mapped {
    pub(super) blob: Blob,
    /// Present if this process has made it.
    publication: Option<Publication>,
}

struct Publication {
    record: Record,
    is_confirmed: Arc<AtomicBool>,
}

/// Blobs, each with its key and its size.
struct List<K>(Vec<(K, usize, Weak<Mapped>)>);

impl<K> List<K> {
    fn find(&self, is_wanted: impl Fn(&K) -> bool) -> impl Iterator<Item = (&K, Arc<Mapped>)> {
        self.0
            .iter()
            .filter(move |(key, ..)| is_wanted(key))
            .filter_map(|(key, _, blob)| Some((key, blob.upgrade()?)))
    }

    fn has_room(&mut self, len: usize, most: usize) -> bool {
        self.0.retain(|(.., blob)| blob.strong_count() != 0);
        self.0.len() < MAX_BLOBS && self.0.iter().map(|(_, len, _)| len).sum::<usize>() + len <= most
    }

    fn add(&mut self, key: K, mapped: Mapped) -> Arc<Mapped> {
        let mapped = Arc::new(mapped);
        self.0.push((key, mapped.blob.bytes().len(), Arc::downgrade(&mapped)));
        mapped
    }
}

fn pause() {
    PAUSED_UNTIL.store(coarse_now() + PAUSE, Relaxed);
}

impl Mapped {
    /// A blob that was made of most of these bytes and of no others, and the addresses that it has.
    pub(super) fn find(session: &Arc<Session>, within: &Origin) -> Option<(Range<usize>, Arc<Self>)> {
        let is_wanted = |Origin { original, addresses }: &Origin| {
            *original == within.original
                && within.addresses.start <= addresses.start
                && addresses.end <= within.addresses.end
                && addresses.len() >= within.addresses.len().min(Blob::MAX_LEN) / 2
        };
        let is_known = |mapped: &Self| {
            mapped.publication.as_ref().is_some_and(|it| Arc::ptr_eq(&it.record.session, session))
        };
        let made = MADE.try_lock().ok()?;
        let (origin, mapped) = made.find(is_wanted).find(|(_, mapped)| is_known(mapped))?;
        Some((origin.addresses.clone(), mapped))
    }

    /// Makes a blob of these bytes, and sends it to the service.
    pub(super) fn publish(session: &Arc<Session>, origin: Origin, bytes: &[u8]) -> Option<Arc<Self>> {
        let mut made = (coarse_now() >= PAUSED_UNTIL.load(Relaxed)).then(|| MADE.try_lock().ok())??;
        let has_room = made.has_room(bytes.len(), MAX_MADE) && session.attachment.adapter.has_room();
        let mapped = has_room.then(|| Self::create(session, bytes)).flatten();
        if mapped.is_none() {
            pause();
        }
        Some(made.add(origin, mapped?))
    }

    fn create(session: &Arc<Session>, bytes: &[u8]) -> Option<Self> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::NONBLOCK).ok().filter(|&len| len == size_of::<u64>())?;
        // The service keeps its records by socket cookies too, and those count up from one.
        let id = u64::from_ne_bytes(random) | 1 << 63;
        let file = BlobFile::create(bytes)?;
        let blob = BlobFile::check(file.as_fd())?.map(false)?;
        let is_confirmed = Arc::new(AtomicBool::new(false));
        let outcome = is_confirmed.clone();
        let sequel = move |_: &_, answer: Result<_, _>| {
            if answer.is_ok() { outcome.store(true, Relaxed) } else { pause() }
        };
        session.ask(&Request::Publish(BlobId(id)), &[file.as_fd()], sequel).ok()?;
        let record = Record { session: session.clone(), cookie: id };
        Some(Self { blob, publication: Some(Publication { record, is_confirmed }) })
    }

    /// The name by which a peer can ask for it, once the service has it.
    pub(super) fn id(&self) -> Option<BlobId> {
        let Publication { record, is_confirmed } = self.publication.as_ref()?;
        if !is_confirmed.load(Relaxed) {
            record.session.collect_answers(Duration::ZERO);
        }
        is_confirmed.load(Relaxed).then_some(BlobId(record.cookie))
    }

    /// Maps a peer's blob. Its inode says whether it is mapped already, since any peer could claim another's name.
    pub(super) fn accept(fd: &OwnedFd) -> Option<Arc<Self>> {
        let file = BlobFile::check(fd.as_fd())?;
        let mut accepted = ACCEPTED.try_lock().ok()?;
        if let Some((_, mapped)) = accepted.find(|&identity| identity == file.identity).next() {
            return Some(mapped);
        }
        let blob = accepted.has_room(file.size(), MAX_ACCEPTED).then(|| file.map(true))??;
        Some(accepted.add(file.identity, Self { blob, publication: None }))
    }
}
