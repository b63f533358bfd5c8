//! What a service is doing, as text, a live view, metrics and captures.
//!
//! All of it asks through the control socket, as any client could, so the service decides what each user sees.

pub mod capture;
pub mod metrics;
mod names;
mod snapshot;
pub mod stat;
pub mod top;

pub use names::printable;
pub use snapshot::Observer;
