//! POSIX sockets on tasio's TCP, for a program that knows nothing of it.
//!
//! At the program's number for an accelerated connection is an unconnected TCP socket that *stands for* it.
//! Numbers, limits and close-on-exec are therefore the kernel's, and I/O that slips past the library
//! fails instead of giving wrong bytes.
//!
//! The socket logic is `tasio_client`'s. This crate gives it C's forms, descriptors and signals. Each module imports
//! only from those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `exports` | the exported C functions |
//! | `fork`, `fd_passing`, `following`, `io_uring` | sockets and settings that move between processes, or into a ring |
//! | `accept`, `connect`, `listening` | opening connections |
//! | `select`, `poll`, `epoll_control` | readiness |
//! | `stdio`, `files`, `options`, `io`, `dispatch` | moving bytes, and socket options |
//! | `unseen_close`, `takeover`, `transition`, `epoll` | splicing a kernel connection and giving it back, in the table and in epoll sets |
//! | `usage`, `slots`, `table`, `object`, `set_waiters` | what each descriptor stands for, and which are in use |
//! | `client`, `stats`, `parking`, `headroom`, `submission_queue`, `hidden_rings` | the process's client, its counts and its descriptors |
//! | `signals`, `entry`, `wait`, `deferred`, `cancel` | entering the library, and being interrupted as a system call is |
//! | `address`, `buffers`, `kernel`, `outcome`, `thread` | C's arguments, bare system calls, and each thread's state |

mod accept;
mod address;
mod buffers;
mod cancel;
mod client;
mod connect;
mod deferred;
mod dispatch;
mod entry;
mod epoll;
mod epoll_control;
mod exports;
mod fd_passing;
mod files;
mod following;
mod fork;
mod headroom;
mod hidden_rings;
mod io;
mod io_uring;
mod kernel;
mod listening;
mod object;
mod options;
mod outcome;
mod parking;
mod poll;
mod select;
mod set_waiters;
mod signals;
mod slots;
mod stats;
mod stdio;
mod submission_queue;
mod table;
mod takeover;
mod thread;
mod transition;
mod unseen_close;
mod usage;
mod wait;

use std::fmt::Write;

use tasio_interpose::{loader, report};

use crate::client::CLIENT;

tasio_interpose::library!(start, Tcp);
tasio_interpose::bind_late!(next => pthread_getcpuclockid, stat64, statx);
// glibc gave `memcpy` a new version in 2.14, and `memmove` is the same code.
tasio_interpose::alias!(memcpy => libc::memmove);

fn start() {
    report::register(report::Section::Tcp, write_report);
    let _ = CLIENT.counts.on_change.set(report::refresh);
    fork::start();
    let _ = wait::BEFORE_SLEEP.set(unseen_close::take_turn);
    tasio_interpose::at_exit(|| _ = entry::inside(takeover::leave_all));
    entry::inside(|| {
        // SAFETY: it is the address of the symbol that the function asks for.
        unsafe { tasio_client::use_zio(loader::first_definition) };
        stdio::start();
        following::start();
        let inherited = kernel::open_sockets();
        CLIENT.configure();
        fd_passing::adopt_inherited(inherited);
    });
}

/// Writes the `tcp` section of the report.
fn write_report(fields: &mut report::Fields) {
    // A peer may have taken its end over since the last call on this one.
    if fields.is_final() {
        entry::inside(|| takeover::for_each_splice(|splice| splice.count(&CLIENT)));
    }
    let fallbacks = CLIENT.counts.fallbacks();
    fields.number("accelerated", CLIENT.counts.accelerated());
    fields.number("kernel", fallbacks.clone().map(|(_, count)| count).sum());
    fields.object("fallbacks", |fields| {
        for (reason, count) in fallbacks {
            fields.number(reason, count);
        }
    });
    if let Some(option) = CLIENT.counts.refused_option() {
        let mut name = arrayvec::ArrayString::<32>::new();
        let _ = write!(name, "{option}");
        fields.text("refused_option", &name);
    }
}
