//! With the feature `bundled`, builds the two libraries for the command to carry.
//!
//! Stable Cargo cannot depend on a cdylib, so this runs Cargo again, on the workspace around this crate.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"))
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_BUNDLED").is_none() {
        return;
    }
    let (workspace, out) =
        (Path::new(&variable("CARGO_MANIFEST_DIR")).join("../.."), PathBuf::from(variable("OUT_DIR")));
    for input in ["Cargo.toml", "Cargo.lock", "crates"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    let (target, build) = (variable("TARGET"), out.join("libraries"));
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--release",
            "--locked",
            "-p",
            "tasio-libsock",
            "-p",
            "tasio-zio",
            "--target",
            &target,
        ])
        .arg("--target-dir")
        .arg(&build)
        .current_dir(&workspace)
        // Sharing the outer build's directory would mean waiting for its lock.
        .env("CARGO_BUILD_BUILD_DIR", &build)
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("Cargo can be run");
    assert!(status.success(), "the libraries did not build: `bundled` needs the whole of tasio's workspace");
    for library in ["libtasio_zio.so", "libtasio_sock.so"] {
        fs::copy(build.join(&target).join("release").join(library), out.join(library)).expect("it was built");
    }
}
