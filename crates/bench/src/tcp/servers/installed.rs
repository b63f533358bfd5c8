//! Where the programs are, for users other than root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

const LIBRARIES: [&str; 2] = ["libtasio_sock.so", "libtasio_zio.so"];

/// Looks first in the newest of Debian's releases of PostgreSQL, whose server is not on `PATH`.
pub(super) fn find(program: &str) -> Result<PathBuf> {
    let releases = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest = releases.map(|release| release.path().join("bin")).max();
    let search_path = tasio_rig::search_path();
    let folders = newest.into_iter().chain(std::env::split_paths(&search_path));
    let found = folders.map(|folder| folder.join(program)).find(|path| path.is_file());
    found.with_context(|| format!("{program} is not installed (run ci/setup, or name other rows)"))
}

/// A build may be in a home directory that other users cannot enter, so `tasio` is changed to a copy that they can run.
/// A command without its libraries beside it is taken to be installed for everyone.
pub(super) fn share_tasio(tasio: &mut PathBuf) -> Result<Option<TempDir>> {
    if !LIBRARIES.iter().all(|name| tasio.with_file_name(name).exists()) {
        return Ok(None);
    }
    let folder = TempDir::with_prefix("tasio-bench-")?;
    let open_to_all = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o755));
    open_to_all(folder.path())?;
    let libraries = LIBRARIES.map(|name| (tasio.with_file_name(name), name));
    for (original, name) in libraries.into_iter().chain([(tasio.clone(), "tasio")]) {
        let copy = folder.path().join(name);
        fs::copy(&original, &copy).with_context(|| format!("cannot copy {}", original.display()))?;
        open_to_all(&copy)?;
    }
    *tasio = folder.path().join("tasio");
    Ok(Some(folder))
}
