//! A client, and services that come and go at its socket.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketType};
use tasio_client::{
    Call, Client, Connect, Connection, Errno, Linked, Listener, Listening, ReadMode, Route, Unconnected,
    Uninterrupted,
};
use tasio_service::{Remote, Service};

pub(crate) const NO_SPLICE: &str = "no-splice = true";

pub(crate) struct Host {
    pub(crate) client: Client,
    pub(crate) socket: PathBuf,
    service: Option<Running>,
    _directory: tempfile::TempDir,
}

/// A service, which stops when this is dropped.
pub(crate) struct Running(Option<(Remote, JoinHandle<()>)>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((remote, thread)) = self.0.take() {
            drop(remote);
            thread.join().unwrap();
        }
    }
}

/// A kernel listener, with what the client keeps beside it.
pub(crate) struct Server {
    pub(crate) kernel: TcpListener,
    pub(crate) listening: Listening,
}

impl Server {
    pub(crate) fn new() -> Self {
        Self {
            kernel: TcpListener::bind("127.0.0.1:0").unwrap(),
            listening: Listening::new(&Unconnected::default()),
        }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.kernel.local_addr().unwrap()
    }

    pub(crate) fn start_accepting(&self, host: &Host) -> Arc<Listener> {
        eventually(|| self.listening.start_accepting(&host.client, self.kernel.as_fd()))
    }
}

impl Host {
    pub(crate) fn without_service() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("tasio.sock");
        let client = Client::new(&Linked);
        client.set_eager(false);
        client.attach_at(vec![socket.clone()]);
        Self { client, socket, service: None, _directory: directory }
    }

    /// One whose service carries the connections within the host.
    pub(crate) fn new() -> Self {
        let mut host = Self::without_service();
        host.start_service(NO_SPLICE);
        host
    }

    /// One whose service leaves them to the kernel, and splices them.
    pub(crate) fn splicing() -> Self {
        let mut host = Self::without_service();
        host.start_service("");
        host
    }

    /// Starts a service with the text of a configuration file.
    pub(crate) fn start_service(&mut self, config: &str) {
        let config = toml::from_str(config).unwrap();
        let socket = self.socket.clone();
        let (remote, directives) = Remote::pair().unwrap();
        let (started, has_started) = mpsc::channel();
        let thread = thread::spawn(move || {
            let service = Service::start(config, &socket).unwrap();
            started.send(()).unwrap();
            service.run(directives, None).unwrap();
        });
        has_started.recv().unwrap();
        self.service = Some(Running(Some((remote, thread))));
    }

    pub(crate) fn take_service(&mut self) -> Option<Running> {
        self.service.take()
    }

    pub(crate) fn stop_service(&mut self) {
        self.service = None;
    }

    /// Makes one attempt at connecting.
    pub(crate) fn connect(&self, to: SocketAddr, settings: &Unconnected) -> Result<Route, Errno> {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        let call = Connect { socket: socket.as_fd(), settings, is_bound: false, to, may_pause: false };
        self.client.connect::<Uninterrupted>(&call)
    }

    /// The connecting and the accepting end of an accelerated connection.
    pub(crate) fn pair_at(&self, server: &Server) -> (Connection, Connection) {
        let listener = server.start_accepting(self);
        let Ok(Route::Accelerated(near)) = self.connect(server.address(), &Unconnected::default()) else {
            panic!("the connection was not accelerated");
        };
        let far = eventually(|| self.client.accept(&listener).unwrap());
        assert_eq!(eventually(|| near.handshake()), Ok(()));
        (near, far)
    }

    pub(crate) fn pair(&self) -> (Connection, Connection) {
        self.pair_at(&Server::new())
    }

    pub(crate) fn fallbacks(&self) -> Vec<(&'static str, u64)> {
        self.client.counts.fallbacks().collect()
    }
}

#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(began.elapsed() < Duration::from_secs(30), "it never came to be");
        thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn send(connection: &Connection, mut bytes: &[u8]) -> Result<usize, Errno> {
    Call::<Uninterrupted>::new(connection, false).send_from(bytes.len(), false, |run| {
        let count = run.fill_from(bytes);
        bytes = &bytes[count..];
        count
    })
}

pub(crate) fn receive(connection: &Connection, room: usize, wait_for_all: bool) -> Result<Vec<u8>, Errno> {
    let mut bytes = vec![0; room];
    let mut done = 0;
    let len =
        Call::<Uninterrupted>::new(connection, false).receive(room, wait_for_all, ReadMode::Take, |run| {
            done += run.copy_to(&mut bytes[done..]);
            run.len()
        })?;
    bytes.truncate(len);
    Ok(bytes)
}
