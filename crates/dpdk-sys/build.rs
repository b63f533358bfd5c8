//! Compiles the C half against the system's DPDK, if the feature asks for it.

fn main() {
    println!("cargo::rerun-if-changed=src");
    #[cfg(feature = "dpdk")]
    if let Err(message) = compile() {
        println!("cargo::error={message}");
    }
}

#[cfg(feature = "dpdk")]
fn compile() -> Result<(), String> {
    let dpdk =
        pkg_config::Config::new().atleast_version("22.11").cargo_metadata(false).probe("libdpdk").map_err(
            |_| "pkg-config finds no DPDK 22.11 or later (run `ci/setup libdpdk-dev`, or set PKG_CONFIG_PATH)",
        )?;
    let mut build = cc::Build::new();
    build.includes(&dpdk.include_paths).flag("-include").flag("rte_config.h");
    // DPDK's headers use SSE 4.2, and the crate leaves out the flag in which pkg-config says so.
    build.flag_if_supported("-msse4.2").opt_level(2);
    // The handles of interrupts are experimental until DPDK 23.11.
    build.define("ALLOW_EXPERIMENTAL_API", None);
    build.files(["src/eal.c", "src/port.c", "src/frames.c"]);
    build.try_compile("tasio_dpdk").map_err(|error| error.to_string())?;
    for path in &dpdk.link_paths {
        println!("cargo::rustc-link-search=native={}", path.display());
    }
    // The drivers are plug-ins, which DPDK loads as it starts.
    for library in ["ethdev", "mbuf", "mempool", "eal"] {
        println!("cargo::rustc-link-lib=rte_{library}");
    }
    // DPDK 23.11 moved the log out of the EAL.
    if dpdk.libs.iter().any(|library| library == "rte_log") {
        println!("cargo::rustc-link-lib=rte_log");
    }
    Ok(())
}
