//! The build script of both preloaded libraries, which has them linked with `startup.ld`.

use std::env;
use std::path::Path;

fn main() {
    let library = env::var_os("CARGO_MANIFEST_DIR").expect("Cargo sets it");
    let script = Path::new(&library).with_file_name("interpose").join("startup.ld");
    println!("cargo::rerun-if-changed={}", script.display());
    // GNU ld and lld read such scripts. A linker that the builder has chosen, such as mold, may not.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    if !flags.contains("-fuse-ld") && !flags.contains("--ld-path") {
        println!("cargo::rustc-cdylib-link-arg=-T{}", script.display());
    }
}
