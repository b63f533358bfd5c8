//! When to spin for work and when to sleep.
//!
//! A thread spins only while that is cheaper than a wake-up, and nobody else needs the CPU. [`Spinner`] keeps account
//! of both, and [`WaitPolicy`] lets an operator overrule it.

#![forbid(unsafe_code)]

mod policy;
mod quota;
mod spinner;

pub use policy::WaitPolicy;
pub use quota::stop_reading_quotas;
pub use spinner::{Spin, Spinner};
