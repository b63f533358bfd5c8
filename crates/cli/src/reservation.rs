//! The sockets that a service started on demand must leave alone.
//!
//! Such a service has no rules and no device. At another service's socket it would take that one's programs, and keep
//! it from starting. The system's socket is always reserved. A service with a configuration file reserves its own with
//! a file beside it, which outlasts the service, and shows wherever the directory is mounted.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tasio_control::discovery::{self, SYSTEM_SOCKET};

/// The file that reserves a socket. It holds the cookie of the service's network namespace.
pub(crate) fn marker_of(socket: &Path) -> PathBuf {
    discovery::beside(socket, ".reserved")
}

/// Reserves the socket of the calling service.
pub(crate) fn reserve(socket: &Path) -> io::Result<()> {
    release(socket)?;
    let mut marker = File::create_new(marker_of(socket))?;
    marker.set_permissions(Permissions::from_mode(0o644))?;
    write!(marker, "{}", discovery::own_namespace())
}

/// Takes back what an earlier service at this socket reserved.
pub(crate) fn release(socket: &Path) -> io::Result<()> {
    match fs::remove_file(marker_of(socket)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Whether this path is another service's, by whatever name. A service never makes a link, so one is somebody's
/// pointer to a socket elsewhere.
pub(crate) fn is_reserved(socket: &Path) -> bool {
    is_system_socket(socket) || socket.is_symlink() || marker_of(socket).exists()
}

/// Whether the machine has a configured service for this network namespace, though it may be down.
pub(crate) fn is_system_service_expected() -> bool {
    fs::read_to_string(marker_of(SYSTEM_SOCKET.as_ref()))
        .is_ok_and(|namespace| namespace == discovery::own_namespace().to_string())
}

/// Compares directories by their inodes, since links, `..` and bind mounts give one many names.
pub(crate) fn is_system_socket(socket: &Path) -> bool {
    let system = Path::new(SYSTEM_SOCKET);
    let directory_of = |socket: &Path| {
        let directory = std::path::absolute(socket).ok()?.parent()?.metadata().ok()?;
        Some((directory.dev(), directory.ino()))
    };
    socket == system
        || socket.file_name() == system.file_name()
            && directory_of(socket).is_some_and(|directory| directory_of(system) == Some(directory))
}
