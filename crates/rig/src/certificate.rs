//! A certificate for a test's server.

use std::io;
use std::path::Path;
use std::process::Command;

/// Writes `cert.pem` and `key.pem` into `folder`, for these addresses. A client can trust the certificate itself.
pub fn certify(folder: &Path, addresses: &[&str]) -> io::Result<()> {
    let names = Vec::from_iter(addresses.iter().map(|address| format!("IP:{address}"))).join(",");
    let flags = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=tasio -out cert.pem \
         -keyout key.pem -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
    );
    let complaint = match Command::new("openssl").args(flags.split(' ')).current_dir(folder).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
        Err(error) => format!("{error} (see ci/setup)"),
    };
    Err(io::Error::other(format!("openssl made no certificate: {complaint}")))
}
