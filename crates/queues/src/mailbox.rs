//! A request and its answer in shared memory, for those that carry no descriptor and come often.
//! Through the control socket, the two cost six system calls.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use crate::control::{MAX_LEN, Reply, Request};
use crate::{Corrupt, WaitQueue};

const WORDS: usize = MAX_LEN / 8;

const ASKED: u32 = 1;
const TAKEN: u32 = 2;
const ANSWERED: u32 = 3;

/// Room for one message. A client's threads take turns to use it.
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
        self.message.iter().zip(words).for_each(|(cell, word)| cell.store(word, Ordering::Relaxed));
        self.state.store(state, Ordering::Release);
    }

    fn take<T: DeserializeOwned>(&self, state: u32) -> Option<Result<T, Corrupt>> {
        (self.state.load(Ordering::Acquire) == state).then(|| {
            let words = self.message.each_ref().map(|cell| cell.load(Ordering::Relaxed));
            self.state.store(TAKEN, Ordering::Relaxed);
            postcard::from_bytes(words.as_bytes()).map_err(|_| Corrupt("the mailbox"))
        })
    }

    /// Leaves a request. Ringing the service comes next.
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

    /// Leaves the answer, and wakes the client if it sleeps.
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
