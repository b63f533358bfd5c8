//! A program whose spliced peer writes anything into all that the two share, and which has an honest connection too.
//!
//! Given the privilege, the peer's socket is another user's. Otherwise the program trusts the peer, which then keeps to
//! the connection's own memory.

mod stranger;
mod victim;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tasio_client::{Client, Linked};
use tasio_service::Config;

use self::stranger::Stranger;
use self::victim::Victim;
use crate::control::{descriptors, sandbox};
use crate::input::Input;

/// Long enough that reaching it means a hang, not a slow machine.
const PATIENCE: Duration = Duration::from_secs(50);

/// Nothing that the peer does may make the program panic, hang or spin, nor disturb its other connection.
pub(crate) fn splice(bytes: &[u8]) {
    let (_running, watched) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if watched.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            eprintln!("ERROR: a call on a splice has not returned");
            std::process::abort();
        }
    });
    let mut input = Input::new(bytes);
    sandbox::with_service(Config::default(), |path| {
        let client = Client::new(&Linked);
        client.set_eager(true);
        client.attach_at(vec![path.into()]);
        let [near, far] = descriptors::connection().expect("a loopback");
        let mut stranger = Stranger::new(path, far);
        let mut victim = Victim::new(&client, near, &mut input);
        stranger.meet(&mut input);
        while !input.is_empty() {
            match input.below(16) {
                0..8 => stranger.step(&mut input),
                8..15 => victim.step(&mut input, &stranger),
                _ => victim.converse(&mut input),
            }
        }
        victim.converse(&mut input);
        victim.assert_can_sleep();
        victim.close();
    });
}
