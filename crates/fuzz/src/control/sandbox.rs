//! A service on a thread of this process, in a network namespace that holds nothing else.

use std::path::Path;
use std::sync::{LazyLock, mpsc};
use std::thread;

use tasio_rig::{Namespace, on_another_thread};
use tasio_service::{Config, Remote, Service};

/// Made once, since that is slow. Without the privilege, the host's loopback serves.
static NAMESPACE: LazyLock<Option<Namespace>> = LazyLock::new(|| Namespace::new().expect("a namespace"));

/// Runs `clients` beside a new service, with the path of its socket. The service must then stop cleanly.
pub(crate) fn with_service(config: Config, clients: impl FnOnce(&Path) + Send) {
    let directory = tempfile::tempdir().expect("a temporary directory");
    let path = &directory.path().join("socket");
    // A thread's namespace goes to the threads that it starts.
    on_another_thread(|| {
        if let Some(namespace) = &*NAMESPACE {
            namespace.enter().expect("its maker may enter a namespace");
        }
        thread::scope(|scope| {
            // A panic in `clients` drops the remote too, which stops the service.
            let ((_remote, orders), (ready, started)) =
                (Remote::pair().expect("a descriptor"), mpsc::channel());
            scope.spawn(move || {
                let service = Service::start(config, path).expect("the service starts");
                ready.send(()).expect("the clients wait");
                service.run(orders, None).expect("the service runs");
            });
            started.recv().expect("the service starts");
            clients(path);
        });
    });
}
