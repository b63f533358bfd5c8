//! Media types, by extension.

use std::path::Path;

/// Those that `mime_guess` lacks, or knows by a name that players do not expect.
const FOR_PLAYERS: [(&str, &[&str]); 11] = [
    ("application/vnd.apple.mpegurl", &["m3u8"]),
    ("video/mp2t", &["ts", "m2ts"]),
    ("video/iso.segment", &["m4s"]),
    ("video/mp4", &["m4v", "cmfv"]),
    ("audio/mp4", &["m4a", "cmfa"]),
    ("application/mp4", &["cmft"]),
    ("video/matroska", &["mkv"]),
    ("audio/eac3", &["ec3"]),
    ("text/vtt", &["webvtt"]),
    ("application/ttml+xml", &["ttml"]),
    ("text/javascript", &["mjs"]),
];

/// In lower case, and empty if there is none.
pub(super) fn extension_of(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

pub(super) fn type_of(extension: &str) -> &'static str {
    let own =
        FOR_PLAYERS.iter().find(|(_, extensions)| extensions.contains(&extension)).map(|(name, _)| *name);
    own.or_else(|| mime_guess::from_ext(extension).first_raw()).unwrap_or("application/octet-stream")
}
