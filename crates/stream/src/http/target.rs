//! From a request's target to a path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use super::Status;

/// The path is relative, and has no `..`. It is checked after it is decoded, and never decoded again.
pub(super) fn path_of(target: &str) -> Result<PathBuf, Status> {
    let target = target.split(['?', '#']).next().unwrap_or(target);
    let encoded = match target.split_once("://") {
        _ if target.starts_with('/') => target,
        // RFC 9112, 3.2.2: the form that is sent to a proxy.
        Some((_, rest)) => rest.find('/').map_or("/", |start| &rest[start..]),
        None => return Err(Status::BAD_REQUEST),
    };
    let path = Vec::from_iter(percent_decode_str(encoded));
    if path.contains(&0) || path.split(|&byte| byte == b'/').any(|name| name == b"..") {
        return Err(Status::BAD_REQUEST);
    }
    let start = path.iter().position(|&byte| byte != b'/').ok_or(Status::NOT_FOUND)?;
    Ok(OsStr::from_bytes(&path[start..]).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_decoded_once_and_loses_its_query() {
        for (target, path) in [
            ("/a/b.ts?token=../x", "a/b.ts"),
            ("//etc/passwd", "etc/passwd"),
            ("/%2fetc", "etc"),
            ("/caf%C3%A9%20au+lait", "café au+lait"),
            ("/%252e%252e/x", "%2e%2e/x"),
            ("/..a/b..", "..a/b.."),
            ("/a://b", "a://b"),
            ("https://example.org:443/a?b/c", "a"),
        ] {
            assert_eq!(path_of(target).unwrap().as_os_str(), path);
        }
    }

    #[test]
    fn a_target_that_climbs_is_refused_however_it_is_spelt() {
        for target in
            ["/..", "/a/../../b", "/%2e%2E/b", "/.%2e%2fb", "/a%00b", "../b", "*", "http://host/../b"]
        {
            assert_eq!(path_of(target), Err(Status::BAD_REQUEST), "{target}");
        }
    }
}
