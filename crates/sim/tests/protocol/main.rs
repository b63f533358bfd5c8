//! The slow and fast paths together, on virtual time, with real shared memory and a fake machine.

mod buffers;
mod clients;
mod closing;
mod cores;
mod floods;
mod harness;
mod idle;
mod limits;
mod loss;
mod network;
mod opening;
mod prepared;
mod random;
mod rules;
mod takeover;
mod timeouts;
mod transfer;
