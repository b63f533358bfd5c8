//! A model of a listener whose holders race to accept.

use loom::sync::Arc;
use loom::thread::spawn;

use crate::{AcceptQueue, ArenaId, ClientId, Offer, Place};

fn offer(ticket: u32) -> Offer {
    Offer { ticket, place: Place { arena: ArenaId(ticket + 1), slot: 0 } }
}

/// Makes one attempt, and gives the ticket that it won.
fn accept(queue: &AcceptQueue, client: ClientId) -> Option<u32> {
    let won = queue.peek().filter(|found| queue.claim(found.ticket, client))?;
    assert_eq!(won, offer(won.ticket));
    assert_eq!(queue.claimant(won.ticket), Some(client));
    Some(won.ticket)
}

#[test]
fn each_connection_is_accepted_once_even_as_its_entry_is_reused() {
    loom::model(|| {
        let queue = Arc::new(AcceptQueue::default());
        queue.offer(offer(0));
        let rival = queue.clone();
        let racing = spawn(move || accept(&rival, ClientId::MAX));
        queue.offer(offer(1));
        let mut tickets = Vec::from_iter(accept(&queue, ClientId::MIN));
        // The service reuses an entry only once it has heard who claimed it.
        let offers = if tickets == [0] { 3 } else { 2 };
        if offers == 3 {
            queue.offer(offer(2));
        }
        tickets.extend(racing.join().unwrap());
        tickets.extend(std::iter::from_fn(|| accept(&queue, ClientId::MIN)));
        tickets.sort_unstable();
        assert_eq!(tickets, Vec::from_iter(0..offers));
    });
}
