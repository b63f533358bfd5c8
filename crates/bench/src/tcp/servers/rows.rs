//! The rows of the table, and the work that each stands for.

use clap::ValueEnum;

use super::postgres::REQUESTS_PER_CPU_SECOND;
use crate::tcp::results::{RATE, REQUEST_RATE, Shown};
use crate::tcp::testbed::Stack;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Row {
    /// Redis GET, 50 clients
    Redis,
    /// Redis GET, 1 client
    RedisSingle,
    /// Redis GET of 256 KiB, 8 clients
    RedisLarge,
    /// PostgreSQL SELECT, 16 clients
    Postgres,
    /// nginx, 64 connections
    Nginx,
    /// nginx, a connection for each request
    NginxClose,
    /// memcached, 64 connections
    Memcached,
    /// Redis GET, 1 client, beside a busy process for each CPU
    BusyRedis,
    /// PostgreSQL SELECT, 16 clients, beside a busy process for each CPU
    BusyPostgres,
    /// PostgreSQL SELECT, 4 clients, at 5,000 a second
    ModerateLoad,
    /// A shell that runs /bin/true in a loop
    ProcessStarts,
}

#[derive(Clone, Copy)]
pub(super) enum Work {
    /// Without a size in bytes, the key is not set.
    Redis {
        value_size: Option<usize>,
    },
    /// Without a rate, the clients go as fast as they can.
    Postgres {
        rate: Option<u32>,
    },
    Nginx {
        keep_alive: bool,
    },
    Memcached,
    ProcessStarts,
}

impl Work {
    pub(super) fn programs(self) -> &'static [&'static str] {
        match self {
            Self::Redis { .. } => &["redis-server", "redis-benchmark"],
            Self::Postgres { .. } => &["postgres", "initdb", "pgbench"],
            Self::Nginx { .. } => &["nginx", "wrk"],
            Self::Memcached => &["memcached", "memcaslap"],
            Self::ProcessStarts => &["bash"],
        }
    }
}

impl Row {
    pub(super) fn work(self) -> Work {
        match self {
            Self::Redis | Self::RedisSingle | Self::BusyRedis => Work::Redis { value_size: None },
            Self::RedisLarge => Work::Redis { value_size: Some(256 << 10) },
            Self::Postgres | Self::BusyPostgres => Work::Postgres { rate: None },
            Self::ModerateLoad => Work::Postgres { rate: Some(5000) },
            Self::Nginx => Work::Nginx { keep_alive: true },
            Self::NginxClose => Work::Nginx { keep_alive: false },
            Self::Memcached => Work::Memcached,
            Self::ProcessStarts => Work::ProcessStarts,
        }
    }

    pub(super) fn clients(self) -> u32 {
        match self {
            Self::RedisSingle | Self::BusyRedis | Self::ProcessStarts => 1,
            Self::ModerateLoad => 4,
            Self::RedisLarge => 8,
            Self::Postgres | Self::BusyPostgres => 16,
            Self::Redis => 50,
            Self::Nginx | Self::NginxClose | Self::Memcached => 64,
        }
    }

    /// wrk and memcaslap cannot use Unix sockets.
    pub(super) fn stacks(self) -> &'static [Stack] {
        match self.work() {
            Work::Redis { .. } | Work::Postgres { .. } => &Stack::ALL,
            _ => &[Stack::Kernel, Stack::Tasio],
        }
    }

    pub(super) fn shown(self) -> Shown {
        match self {
            Self::ModerateLoad => (REQUESTS_PER_CPU_SECOND, "requests/CPU-second"),
            Self::ProcessStarts => (REQUEST_RATE, "starts/s"),
            _ => RATE,
        }
    }

    pub(super) fn has_busy_neighbours(self) -> bool {
        matches!(self, Self::BusyRedis | Self::BusyPostgres)
    }

    /// The other rows are about the CPUs, and not about the path.
    pub(super) fn runs_in_containers(self) -> bool {
        !matches!(self, Self::BusyRedis | Self::BusyPostgres | Self::ModerateLoad | Self::ProcessStarts)
    }

    /// The other rows have no connection that lasts long enough to be taken over.
    pub(super) fn must_be_accelerated(self) -> bool {
        !matches!(self, Self::NginxClose | Self::ProcessStarts)
    }
}
