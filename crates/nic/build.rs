//! Compiles the BPF programs.

use std::env;
use std::process::{Command, ExitCode};

const PROGRAMS: [(&str, &str); 3] = [
    ("src/inject/redirect.c", "redirect.o"),
    ("src/xdp/steer.c", "steer.o"),
    ("src/sequence/read.c", "read.o"),
];

fn main() -> ExitCode {
    println!("cargo::rerun-if-env-changed=CLANG");
    match PROGRAMS.into_iter().try_for_each(compile) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("cannot compile a BPF program: {message}");
            ExitCode::FAILURE
        }
    }
}

fn compile((source, object): (&str, &str)) -> Result<(), String> {
    println!("cargo::rerun-if-changed={source}");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let out_dir = env::var("OUT_DIR").map_err(|_| "OUT_DIR is not set (build with cargo)")?;
    let big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|endian| endian == "big");
    let status = Command::new(&clang)
        .args(["-target", if big_endian { "bpfeb" } else { "bpfel" }, "-O2", "-Wall", "-Wextra"])
        // Later sets of instructions spill 4 bytes at a time, which an old verifier refuses (see steer.c).
        .arg("-mcpu=v1")
        // Debian keeps <asm/types.h> where clang looks only when it compiles for the host.
        .args(["-idirafter", &format!("/usr/include/{}-linux-gnu", env::consts::ARCH)])
        .args(["-c", source, "-o", &format!("{out_dir}/{object}")])
        .status()
        .map_err(|error| {
            format!("{clang}: {error} (install clang, as ci/setup does, or name it in CLANG)")
        })?;
    if status.success() {
        Ok(())
    } else {
        Err(format!("{clang} failed (it needs the headers of Linux 5.18 or later: Debian's linux-libc-dev)"))
    }
}
