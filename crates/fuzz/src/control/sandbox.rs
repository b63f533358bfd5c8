//! A service on a thread of this process, in a network namespace that holds nothing else.

use std::fs::File;
use std::os::fd::AsFd;
use std::panic::resume_unwind;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, mpsc};
use std::thread;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tasio_service::{Config, Remote, Service};

/// Made once, since that is slow. Without the privilege, the host's loopback serves.
static NAMESPACE: LazyLock<Option<File>> = LazyLock::new(|| {
    on_a_thread(|| {
        // SAFETY: the descriptor table stays shared, which is all that other threads rely on.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.ok()?;
        let raised = Command::new("ip").args(["link", "set", "lo", "up"]).status();
        assert!(raised.is_ok_and(|status| status.success()), "cannot raise the loopback (install iproute2)");
        Some(File::open("/proc/thread-self/ns/net").expect("/proc is mounted"))
    })
});

/// A thread's namespace is its own, and goes to the threads that it starts.
fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs `clients` beside a new service, with the path of its socket. The service must then stop cleanly.
pub(super) fn with_service(config: Config, clients: impl FnOnce(&Path) + Send) {
    let directory = tempfile::tempdir().expect("a temporary directory");
    let path = &directory.path().join("socket");
    on_a_thread(|| {
        if let Some(namespace) = &*NAMESPACE {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("its maker may enter a namespace");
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
