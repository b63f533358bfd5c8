//! Adds up the reports of a program's processes, and words the summary.
//!
//! The helper of `tasio run --summary` does that where it can be started, and otherwise the program's own libraries
//! do, perhaps in a signal handler. So nothing here allocates or locks.

#![forbid(unsafe_code)]

mod report;
mod setting;
mod totals;

pub use report::Report;
pub use setting::{Collector, SummaryRequest, Topics, VARIABLE};
pub use totals::{ByteSize, Remarks, Totals, explain};
