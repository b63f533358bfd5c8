//! Private hosts, the cables between them and the processes on them.

pub(crate) mod bare;
mod cgroup;
mod host;
mod network;
mod process;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub(crate) use bare::Bare;
pub(crate) use cgroup::Cgroup;
pub(crate) use host::{Host, NOBODY, Stack};
pub(crate) use network::{Network, PEER_IP, TASIO_IP};
pub(crate) use process::{Launch, Outcome, Process};
pub(crate) use tasio_rig::skip;

/// Long enough that reaching it means a hang, not a slow machine. An emulated one sets `TASIO_PATIENCE`, in seconds.
pub(crate) static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(std::env::var("TASIO_PATIENCE").map_or(30, |text| text.parse().unwrap()))
});

/// Debian's own, not whichever comes first on the path. It leaves no bytecode among the sources.
pub(crate) const PYTHON: &str = "/usr/bin/python3 -BSu";

pub(crate) const LIBRARIES: [&str; 2] = ["libtasio_zio.so", "libtasio_sock.so"];

/// The command under test.
pub(crate) fn tasio() -> PathBuf {
    let path = std::env::var_os("TASIO_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_tasio").into());
    let path = Path::new(&path).canonicalize().expect("there is no tasio command to test");
    for library in LIBRARIES.map(|name| path.with_file_name(name)) {
        assert!(library.exists(), "{} is missing: run `cargo build --workspace` first", library.display());
    }
    path
}

/// A file under `tests/`.
pub(crate) fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < *PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Bytes that never repeat in step with a buffer.
pub(crate) fn noise(length: usize) -> Vec<u8> {
    let mut state = length as u64;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        state.to_be_bytes()[0]
    };
    (0..length).map(|_| next()).collect()
}
