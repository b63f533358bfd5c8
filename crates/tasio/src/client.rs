//! The process's client, and what becomes of it at a `fork`.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};

use tasio_client::{Client, Fallback, Linked, OwnedFork, around_forks};

pub(crate) type Wait = tasio_client::Wait<tasio_client::Uninterrupted>;
pub(crate) type Call<'a> = tasio_client::Call<'a, tasio_client::Uninterrupted>;

static CLIENT: LazyLock<Arc<Client>> = LazyLock::new(|| Arc::new(Client::new(&Linked)));

thread_local! {
    static FORK: Cell<Option<OwnedFork>> = const { Cell::new(None) };
}

/// The client that every socket uses, but for those of an in-process service.
pub(crate) fn client() -> &'static Arc<Client> {
    static FOLLOWS_FORKS: LazyLock<bool> = LazyLock::new(|| around_forks(before_fork, in_parent, in_child));
    tasio_client::look_for_zio();
    let client = &*CLIENT;
    if !*FOLLOWS_FORKS {
        client.disable(Fallback::NoService);
    }
    client
}

extern "C" fn before_fork() {
    let _ = FORK.try_with(|fork| fork.set(Some(OwnedFork::begin(&CLIENT))));
}

extern "C" fn in_parent() {
    let _ = FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(fork)) = FORK.try_with(Cell::take) {
        // SAFETY: a child starts with one thread, and no call on a connection runs the program's code.
        unsafe { fork.finish_in_child() };
    }
}
