//! The `tasio` command.
//!
//! Its entry point is C's. Rust's own ignores `SIGPIPE` and reopens closed standard streams, and
//! the program that `tasio run` becomes must inherit both as they were.
#![no_main]

mod allocator;
mod arguments;
mod autostart;
mod prospects;
mod run;
mod serve;
mod stat;

use std::ffi::c_int;
use std::io::Write;

use arguments::Command;

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let outcome = match arguments::parse() {
        Err(status) => return status,
        Ok(Command::Run(arguments)) => Err(run::run(&arguments)),
        Ok(Command::Serve(arguments)) => serve::serve(arguments).map_err(|error| (error, 1)),
        Ok(Command::Stat { json }) => stat::show(json).map_err(|error| (error, 1)),
    };
    let _ = std::io::stdout().flush();
    outcome.map_or_else(
        |(error, status)| {
            say(error);
            status
        },
        |()| 0,
    )
}

/// Tells the user something, in one line.
fn say(message: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "tasio: {message}");
}
