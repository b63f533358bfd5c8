//! libFuzzer's way in: `fuzz --target=NAME [--trace] [LIBFUZZER'S FLAGS] [CORPUS | FILE...]`.
//!
//! libFuzzer leaves alone the flags that start with two dashes.

#![no_main]

use std::sync::LazyLock;

use tasio_fuzz::Target;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    tasio_fuzz::set_tracing(std::env::args().any(|flag| flag == "--trace"));
    let named = std::env::args().find_map(|flag| tasio_fuzz::target(flag.strip_prefix("--target=")?));
    named.unwrap_or_else(|| {
        eprintln!("fuzz: no such target (give --target=frames, segments, memory, control or splice)");
        std::process::exit(2)
    })
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |bytes: &[u8]| TARGET(bytes));
