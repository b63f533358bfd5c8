//! What a service is doing, as text, a live view, metrics, captures and a comparison with the kernel.
//!
//! All of it asks through the control socket, as any client could, so the service decides what each user sees.

pub mod capture;
pub mod compare;
pub mod metrics;
mod names;
mod snapshot;
pub mod stat;
pub mod top;
mod traffic;

pub use names::printable;
pub use snapshot::Observer;
