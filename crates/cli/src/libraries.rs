//! Where the two preloaded libraries are: beside the command, or unpacked from it.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use tasio_control::discovery;
use tasio_service::{Error, make_own_directory};

pub(crate) const ZIO: &str = "libtasio_zio.so";
pub(crate) const SOCKETS: &str = "libtasio_sock.so";

#[cfg(feature = "bundled")]
const BUNDLE: &[(&str, &[u8])] = &[
    (ZIO, include_bytes!(concat!(env!("OUT_DIR"), "/libtasio_zio.so"))),
    (SOCKETS, include_bytes!(concat!(env!("OUT_DIR"), "/libtasio_sock.so"))),
];
#[cfg(not(feature = "bundled"))]
const BUNDLE: &[(&str, &[u8])] = &[];

/// What divides the entries of `LD_PRELOAD`.
fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

/// An `LD_PRELOAD` of our libraries, then those that were preloaded already, less any of ours.
pub(crate) fn ahead_of(ours: &[PathBuf], existing: &OsStr) -> OsString {
    let others = existing.as_bytes().split(is_separator).map(|entry| Path::new(OsStr::from_bytes(entry)));
    let others = others.filter(|path| path.file_name().is_some_and(|name| name != ZIO && name != SOCKETS));
    let all = ours.iter().map(PathBuf::as_path).chain(others);
    Vec::from_iter(all.map(Path::as_os_str)).join(OsStr::new(":"))
}

fn can_be_preloaded(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(is_separator)
}

/// The path to preload a library from.
pub(crate) fn find(name: &str) -> Result<PathBuf, Error> {
    if let Some((_, contents)) = BUNDLE.iter().find(|(bundled, _)| *bundled == name) {
        return unpack(name, contents);
    }
    let missing = |cause: String| {
        let remedy =
            "install with `--features bundled`, or build the whole workspace with `cargo build --release`";
        Error::new(format!("find {name}"), cause, remedy)
    };
    let command = crate::executable::path().map_err(|error| missing(error.to_string()))?;
    let home = command.parent().unwrap_or(Path::new("/"));
    let found =
        [".", "../lib/tasio"].into_iter().find_map(|dir| home.join(dir).join(name).canonicalize().ok());
    let path = found.ok_or_else(|| missing(format!("it is not in {} or ../lib/tasio", home.display())))?;
    if !can_be_preloaded(&path) {
        let cause = "LD_PRELOAD cannot hold a path with a space or a colon";
        let remedy = "move tasio to a path without them";
        return Err(Error::new(format!("preload {}", path.display()), cause, remedy));
    }
    Ok(path)
}

/// The directories to unpack into, in order. Root's is one that a program can still read after it has changed user.
fn caches() -> impl Iterator<Item = PathBuf> {
    let named = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let own = named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")));
    let usual = if geteuid().is_root() { Some("/var/cache".into()) } else { own };
    usual.map(|cache| cache.join("tasio")).into_iter().chain([discovery::user_directory()])
}

fn unpack(name: &str, contents: &[u8]) -> Result<PathBuf, Error> {
    let mut causes = Vec::new();
    for cache in caches() {
        match unpack_in(&cache, name, contents) {
            Ok(path) => return Ok(path),
            Err(error) => causes.push(format!("{}: {error}", cache.display())),
        }
    }
    let remedy = "let this user write one of them, where programs may be run, or install the Debian package";
    Err(Error::new(format!("unpack {name}"), causes.join("; "), remedy))
}

/// Each release has a directory of its own, since a running program's children load what it did.
fn unpack_in(cache: &Path, name: &str, contents: &[u8]) -> io::Result<PathBuf> {
    let mut release = DefaultHasher::new();
    BUNDLE.hash(&mut release);
    let directory = cache.join(format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), release.finish()));
    if !can_be_preloaded(&directory) {
        return Err(io::Error::other("LD_PRELOAD cannot hold a space or a colon"));
    }
    cache.parent().map_or(Ok(()), fs::create_dir_all)?;
    make_own_directory(cache).and_then(|()| make_own_directory(&directory))?;
    if statvfs(&directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let path = directory.join(name);
    if !fs::read(&path).is_ok_and(|found| found == contents) {
        // A file that is mapped must be replaced, not rewritten.
        crate::replace_file(&path, contents)?;
    }
    Ok(path)
}
