//! The media types of what players fetch. A general table would call `.ts` a kind of text or a translation.

use std::path::Path;

const TYPES: [(&str, &[&str]); 26] = [
    ("application/vnd.apple.mpegurl", &["m3u8"]),
    ("application/dash+xml", &["mpd"]),
    ("video/mp2t", &["ts", "m2ts"]),
    ("video/iso.segment", &["m4s"]),
    ("video/mp4", &["mp4", "m4v", "cmfv"]),
    ("audio/mp4", &["m4a", "cmfa"]),
    ("application/mp4", &["cmft"]),
    ("video/webm", &["webm"]),
    ("audio/webm", &["weba"]),
    ("video/matroska", &["mkv"]),
    ("video/quicktime", &["mov"]),
    ("audio/aac", &["aac"]),
    ("audio/ac3", &["ac3"]),
    ("audio/mpeg", &["mp3"]),
    ("audio/ogg", &["ogg", "opus"]),
    ("audio/flac", &["flac"]),
    ("text/vtt", &["vtt", "webvtt"]),
    ("application/ttml+xml", &["ttml"]),
    ("image/jpeg", &["jpg", "jpeg"]),
    ("image/png", &["png"]),
    ("image/webp", &["webp"]),
    ("text/html", &["html"]),
    ("text/css", &["css"]),
    ("text/javascript", &["js"]),
    ("application/json", &["json"]),
    ("text/plain", &["txt"]),
];

pub(super) fn type_of(path: &Path) -> &'static str {
    let ending = path.extension().unwrap_or_default();
    let known =
        TYPES.iter().find(|(_, endings)| endings.iter().any(|known| ending.eq_ignore_ascii_case(known)));
    known.map_or("application/octet-stream", |(name, _)| name)
}
