//! A request and its answer in shared memory, for frequent requests that carry no descriptor. Through the control
//! socket, each exchange costs six system calls.

use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use crate::control::{MAX_LEN, Reply, Request};
use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, load_words, store_words};
use crate::{Corrupt, WaitQueue};

const WORDS: usize = MAX_LEN / 8;

const ASKED: u32 = 1;
const TAKEN: u32 = 2;
const ANSWERED: u32 = 3;

/// Room for one message. A client's threads take turns to use it.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(64))]
pub struct Mailbox {
    state: AtomicU32,
    /// Where the client sleeps until the answer.
    pub wait_queue: WaitQueue,
    message: [AtomicU64; WORDS],
}

impl Mailbox {
    fn put(&self, message: &impl Serialize, state: u32) {
        let mut words = [0; WORDS];
        postcard::to_slice(message, words.as_mut_bytes()).expect("every message fits");
        store_words(&self.message, words);
        self.state.store(state, Ordering::Release);
    }

    fn take<T: DeserializeOwned>(&self, state: u32) -> Option<Result<T, Corrupt>> {
        (self.state.load(Ordering::Acquire) == state).then(|| {
            let words = load_words(&self.message);
            self.state.store(TAKEN, Ordering::Relaxed);
            postcard::from_bytes(words.as_bytes()).map_err(|_| Corrupt("the mailbox"))
        })
    }

    /// Posts a request. The caller must then wake the service.
    pub fn ask(&self, request: &Request) {
        self.put(request, ASKED);
    }

    /// Whether a request waits.
    #[inline]
    pub fn has_request(&self) -> bool {
        self.state.load(Ordering::Relaxed) == ASKED
    }

    /// The request, if there is one.
    pub fn take_request(&self) -> Option<Result<Request, Corrupt>> {
        self.take(ASKED)
    }

    /// Posts the answer, and wakes the client if it sleeps.
    pub fn answer(&self, reply: &Reply) {
        self.put(reply, ANSWERED);
        fence(Ordering::SeqCst);
        self.wait_queue.wake();
    }

    /// The answer, if it has come.
    pub fn take_answer(&self) -> Option<Result<Reply, Corrupt>> {
        self.take(ANSWERED)
    }
}
