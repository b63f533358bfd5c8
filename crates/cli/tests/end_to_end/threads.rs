//! A program's threads that use different connections, and what they must not share.

use crate::rig::{Host, Launch};

#[test]
#[cfg(target_arch = "x86_64")]
fn no_cache_line_is_written_by_two_threads_in_read_write_and_epoll_wait() {
    if crate::cores::cpus_of(None).len() < 2 {
        return crate::rig::skip("it needs two CPUs");
    }
    for flags in ["", "--no-splice", "off"] {
        let Some(mut host) = Host::new() else { return };
        // A service that sleeps must be woken by whichever thread comes first.
        host.serve(&format!("--wait poll {}", flags.replace("off", "")));
        if flags == "off" {
            // The library then follows connections that the kernel carries.
            host.tcp_policy = None;
            host.tasio("off").succeed();
        }
        let program = host.compile("programs/shared_lines.c");
        // The longer messages of a carried connection take their chunks from its arena's pool.
        let longest = if flags == "--no-splice" { "small" } else { "large" };
        for (size, wait) in [("small", "poll"), (longest, "sleep")] {
            let output = host.program(&format!("{program} {size}")).env("TASIO_WAIT", wait).succeed();
            let (counts, shared) = output.split_once('\n').unwrap();
            assert!(counts.split(' ').all(|count| count != "0"), "no store was seen: {output}");
            assert_eq!(shared, "", "{flags:?}, {size}");
        }
    }
}
