//! Which names are hidden, and which name a symbolic link stands for.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

/// Linux follows no more links than this in one path.
pub(crate) const MAX_LINKS: usize = 40;

/// Whether any name in the path begins with a dot, as `.git` and `.env` do. RFC 8615's `.well-known` is public.
pub(crate) fn is_hidden(path: &Path) -> bool {
    path.iter().any(|name| name.as_bytes().starts_with(b".") && name != "." && name != ".well-known")
}

/// The path below `root` that `path` leads to, with no link or `..` in it. The error is `NOENT` if it leads outside.
///
/// The tree may change meanwhile, so the result must be opened in a way that follows no link.
pub(crate) fn resolve_links(root: BorrowedFd<'_>, path: &Path) -> Result<PathBuf, Errno> {
    let names_backwards = |path: &[u8]| Vec::from_iter(path.rsplit(|&byte| byte == b'/').map(Vec::from));
    let mut pending = names_backwards(path.as_os_str().as_bytes());
    let mut resolved = PathBuf::new();
    let mut links = 0;
    while let Some(name) = pending.pop() {
        match &name[..] {
            // Only a directory can be named with a trailing slash.
            b"" | b"." if pending.is_empty() => return Err(Errno::NOENT),
            b"" | b"." => {}
            b".." if resolved.pop() => {}
            b".." => return Err(Errno::NOENT),
            name => {
                resolved.push(OsStr::from_bytes(name));
                let target = match rustix::fs::readlinkat(root, &resolved, Vec::new()) {
                    Err(Errno::INVAL) => continue,
                    // Any other error would tell what lies in a hidden directory.
                    Err(_) if is_hidden(&resolved) => return Err(Errno::NOENT),
                    outcome => outcome?.into_bytes(),
                };
                links += 1;
                if links > MAX_LINKS || target.starts_with(b"/") {
                    return Err(Errno::NOENT);
                }
                resolved.pop();
                pending.extend(names_backwards(&target));
            }
        }
    }
    Ok(resolved)
}
