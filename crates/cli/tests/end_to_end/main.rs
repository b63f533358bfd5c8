//! The `tasio` command, its service and its libraries, driven from outside as a user would.
//!
//! Most tests make network namespaces, and so need root. They run the `tasio` that Cargo has built,
//! or the one that `TASIO_UNDER_TEST` names, with the libraries that lie beside it.

mod advice;
mod behaviour;
mod capture;
mod command;
mod containers;
mod cores;
mod databases;
mod differential;
mod elision;
mod isolation;
mod loading;
mod measuring;
mod operating;
mod persistence;
mod policy;
mod queues;
mod references;
mod rig;
mod seccomp;
mod servers;
mod starting;
mod stream_operating;
mod streaming;
mod survival;
mod takeover;
mod threads;
mod units;
mod waiting;
mod watching;
mod wire;
