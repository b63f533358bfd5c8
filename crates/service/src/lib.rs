//! The service: the I/O around the data plane and the slow path.
//!
//! Every thread runs the loop in `worker`, which polls while there is work and sleeps in `epoll_wait` when there is
//! none. `first_thread` does the control work: the clients, the slow path and netlink. With one core it carries the flows
//! too. With several, worker `threads` do, and a `core_policy` may put the spare cores to use.

mod blobs;
mod capture;
mod channel;
mod client;
mod config;
mod containers;
mod control_listener;
mod core_policy;
mod cpus;
mod deferred_close;
mod event_source;
mod exported_sockets;
mod first_thread;
mod kernel_socket;
mod machine;
mod memory;
mod netlink;
mod resend;
mod routed;
mod splices;
mod takeover;
mod threads;
mod users;
mod waiters;
mod worker;

pub use config::{Config, DeviceName, DrainTime, MetricsAddress, WaitName};
pub use control_listener::make_own_directory;
pub use first_thread::{Directive, Directives, Embedded, Remote, Service, raise_descriptor_limit};
pub use takeover::{Guardian, rehearse as rehearse_takeover};
pub use tasio_nic::{Error, Xdp};
