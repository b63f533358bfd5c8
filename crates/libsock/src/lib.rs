//! POSIX sockets on tasio's TCP, for a program that knows nothing of it.
//!
//! Every accelerated socket has a real descriptor, an unconnected TCP socket that *stands for* it.
//! Numbers, limits and close-on-exec are therefore the kernel's, and I/O that slips past the library
//! fails instead of giving wrong bytes.
//!
//! | Module | Job |
//! |---|---|
//! | `doors`, `door` | the exported C functions, and the way in and out that they share |
//! | `table`, `object` | what each descriptor stands for |
//! | `connect`, `listening`, `accept` | opening connections |
//! | `data`, `files`, `buffers`, `stdio` | moving bytes |
//! | `poll`, `select`, `epoll`, `wait` | readiness, spinning and sleeping |
//! | `options`, `address` | socket options and addresses in C's forms |
//! | `signals`, `cancel`, `thread` | being interrupted as a system call is |
//! | `service`, `fork`, `headroom`, `travel` | the session, and sockets that move between processes |
//! | `kernel`, `report` | bare system calls, and the counters |

mod accept;
mod address;
mod batch;
mod buffers;
mod cancel;
mod connect;
mod data;
mod door;
mod doors;
mod epoll;
mod files;
mod fork;
mod headroom;
mod kernel;
mod listening;
mod object;
mod options;
mod poll;
mod report;
mod select;
mod service;
mod signals;
mod stdio;
mod table;
mod thread;
mod travel;
mod wait;

use tasio_interpose::loader;

tasio_interpose::library!(start, Tcp);

/// Whether the library does more in this process than pass calls on.
#[inline(always)]
fn is_active() -> bool {
    tasio_interpose::is_active(tasio_interpose::report::Section::Tcp)
}

fn start() {
    report::start();
    fork::start();
    door::inside(|| {
        // SAFETY: it is the address of the symbol that the function asks for.
        unsafe { tasio_client::use_zio(loader::first_definition) };
        stdio::start();
        service::start();
        travel::adopt_inherited();
    });
}
