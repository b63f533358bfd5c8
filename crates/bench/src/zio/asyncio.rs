//! An echo server on Python's asyncio streams, which copy each message several times.

use anyhow::Result;

use super::server::{ServerHome, ServerProcess};
use super::{Trial, echo};

/// By default glibc may or may not give the heap back after each message, as its layout happens to
/// fall, and that alone changes the result by up to five times.
const STEADY_HEAP: &str =
    "GLIBC_TUNABLES=glibc.malloc.trim_threshold=268435456:glibc.malloc.mmap_threshold=33554432";

pub(super) fn echo(size: usize, zio: bool) -> Result<Trial> {
    let home = ServerHome::new()?;
    let port = home.port.to_string();
    let size_text = size.to_string();
    let arguments = [STEADY_HEAP, "python3", "-c", include_str!("asyncio_echo.py"), &port, &size_text];
    echo::trial(ServerProcess::start(&home, "env", &arguments, zio)?, 1, size)
}
