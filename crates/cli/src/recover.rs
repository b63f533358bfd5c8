//! `tasio recover`, which `tasio run --persist` also begins with.

use std::path::Path;

use tasio_persist::{Directory, Error, Restored, recover};
use tasio_watch::printable;

use crate::say;

/// Claims the directory, restores what its log holds, and says what that was.
pub(crate) fn claim(path: &Path) -> Result<Directory, Error> {
    let directory = Directory::open(path)?;
    directory.claim()?;
    let recovered = recover(&directory)?;
    for Restored { path, bytes } in recovered.files {
        say(format!("restored the last {bytes} bytes of {}", printable(&path.to_string_lossy())));
    }
    if recovered.was_torn {
        say("left out the log's last append, which was torn");
    }
    Ok(directory)
}
