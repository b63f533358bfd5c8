//! Models of a client that asks through its mailbox, and sleeps on a wait queue until the answer.

use loom::sync::Arc;
use loom::thread::{spawn, yield_now};

use crate::Mailbox;
use crate::control::{Reply, Request};
use crate::sync::Ordering;

fn await_some<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => yield_now(),
        }
    }
}

#[test]
fn a_request_and_its_answer_arrive_whole() {
    loom::model(|| {
        let mailbox = Arc::new(Mailbox::default());
        let service = mailbox.clone();
        let serving = spawn(move || {
            assert_eq!(await_some(|| service.take_request()), Ok(Request::Connections(u32::MAX)));
            service.answer(&Reply::Namespace(u64::MAX));
        });
        mailbox.ask(&Request::Connections(u32::MAX));
        assert_eq!(await_some(|| mailbox.take_answer()), Ok(Reply::Namespace(u64::MAX)));
        serving.join().unwrap();
    });
}

#[test]
fn a_client_that_is_about_to_sleep_sees_the_answer_or_is_woken() {
    loom::model(|| {
        let mailbox = Arc::new(Mailbox::default());
        let service = mailbox.clone();
        let serving = spawn(move || service.answer(&Reply::Done));
        let (word, expected) = mailbox.wait_queue.announce();
        let is_answered = mailbox.take_answer().is_some();
        serving.join().unwrap();
        // Whoever changes the word goes on to wake its sleepers, and nobody falls asleep on a changed one.
        assert!(is_answered || word.load(Ordering::Relaxed) != expected);
    });
}
