//! A poller with a service of its own, which runs on the poller's thread.

use std::cell::RefCell;
use std::io;
use std::os::fd::AsFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_client::{Adapter, Client, Fallback};
use tasio_service::{Config, Embedded};

use super::Poller;
use super::reactor::{InlineService, Reactor};

thread_local! {
    static SERVICES: RefCell<Vec<Weak<RefCell<Embedded>>>> = const { RefCell::new(Vec::new()) };
}

/// Runs this thread's services while a session waits for an answer, as nobody else would.
struct OnThisThread;

impl Adapter for OnThisThread {
    /// The kernel cannot stand in for this service, so it is tried under any limit.
    fn check_process(&self) -> Result<(), Fallback> {
        Ok(())
    }

    fn run_service(&self) -> bool {
        let answer_all = |services: &RefCell<Vec<Weak<RefCell<Embedded>>>>| {
            let mut services = services.borrow_mut();
            services
                .retain(|service| service.upgrade().map(|service| service.borrow_mut().answer()).is_some());
            !services.is_empty()
        };
        SERVICES.try_with(answer_all).unwrap_or(false)
    }
}

impl InlineService for Rc<RefCell<Embedded>> {
    fn run_once(&self, now: Instant) -> bool {
        self.borrow_mut().turn(now)
    }

    fn sleep(&self, at_most: Duration) {
        self.borrow_mut().sleep(at_most);
    }
}

impl Poller {
    /// Makes one that needs no daemon. Each [`poll`](Self::poll) sends the last batch's replies,
    /// takes a bounded batch of frames from the device through TCP, and returns their events.
    /// Needs the feature `in-process`.
    ///
    /// `config` is the text of a configuration file of `tasio serve`, without `cores`, `scaling`,
    /// `metrics`, `log` and `drain`. The device is this poller's alone, and needs the privileges that
    /// it would there.
    ///
    /// TCP's timers and acknowledgements run only inside `poll`, so the thread must not stay away
    /// for long. Dropping the poller gives its connections up to a second to finish, and resets
    /// the rest.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let cable = directory.path().join("cable");
    /// let config = format!("device = 'link:{}'\nip = ['10.0.0.1/24']", cable.display());
    /// let mut poller = tasio::low::Poller::in_process(&config)?;
    /// poller.listen("10.0.0.1:0", 0)?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn in_process(config: &str) -> io::Result<Self> {
        let config: Config =
            toml::from_str(config).map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        let reactor = Reactor::new()?;
        tasio_client::look_for_zio();
        let client = Arc::new(Client::new(&OnThisThread));
        let attach = |socket: &std::path::Path| client.attach_at(vec![socket.into()]);
        let (service, ()) = Embedded::start(config, reactor.as_fd(), attach).map_err(io::Error::other)?;
        let service = Rc::new(RefCell::new(service));
        SERVICES.with_borrow_mut(|services| services.push(Rc::downgrade(&service)));
        let reason = "cannot attach to the in-process service (check the limits on descriptors and memory)";
        // A service with no device opens no connection, and gives no session here even though it has opened one.
        if client.session().is_none() && !client.has_opened() {
            return Err(io::Error::other(reason));
        }
        Ok(Self::with(reactor, client, Some(Box::new(service))))
    }
}
