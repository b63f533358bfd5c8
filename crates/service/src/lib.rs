//! The service: the I/O around the fast and slow paths.
//!
//! One thread runs `event_loop`. It polls the device and the clients' queues while there is work,
//! and sleeps in `epoll_wait` when there is none. With several cores it has `threads` to help it, and a
//! `steward` may put the spare ones to use.

mod capture;
mod clients;
mod config;
mod cpus;
mod disposal;
mod doorway;
mod embedded;
mod event_loop;
mod exports;
mod kernel_socket;
mod machine;
mod memory;
pub mod netlink;
mod requests;
mod stat;
mod steward;
mod threads;
mod users;
mod waiters;

pub use config::{
    Cidr, Config, CongestionName, ControlInterval, Cores, DeviceName, DrainTime, Gateway, LimitKeys,
    LogLevel, MetricsAddress, RuleKeys, ScalingKeys,
};
pub use doorway::make_own_directory;
pub use embedded::Embedded;
pub use event_loop::{Order, Orders, Remote, Service};
pub use tasio_nic::Error;
