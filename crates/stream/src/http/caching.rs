//! How long a cache may keep a file (RFC 9111).

use std::str::FromStr;
use std::time::Duration;

/// A live playlist changes with each segment. A second still lets a cache answer many viewers with one fetch.
const FOR_PLAYLISTS: &str = "max-age=1";
const FOR_FINISHED_MEDIA: &str = "max-age=86400";
/// A cache asks each time whether the file has changed.
const FOR_THE_REST: &str = "no-cache";
/// A live segment that is asked for too early is there a moment later.
pub(super) const FOR_ERRORS: &str = "no-store";

const PLAYLISTS: [&str; 3] = ["m3u8", "m3u", "mpd"];

/// A playlist names these only once they are finished. One that is longer than any segment is a recording.
const SEGMENTS: [&str; 8] = ["ts", "m4s", "cmfv", "cmfa", "cmft", "aac", "ac3", "ec3"];
const MAX_SEGMENT: u64 = 16 << 20;

/// Other media may be a recording that is still being made, until it has been left alone for this long.
const SETTLED: Duration = Duration::from_secs(60);

/// The limit keeps a response's head within its room.
const MAX_VALUE: usize = 500;

/// A value of `--cache-control`.
#[derive(Clone, Debug)]
pub struct CacheRule {
    /// With none, it is for all files.
    extensions: Vec<String>,
    /// If it is empty, the field is left out.
    value: String,
}

impl FromStr for CacheRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (list, value) =
            text.split_once(':').filter(|(list, _)| !list.contains('=')).unwrap_or(("", text));
        let extension = |word: &str| word.trim().trim_start_matches(['*', '.']).to_ascii_lowercase();
        let extensions = Vec::from_iter(list.split(',').map(extension).filter(|word| !word.is_empty()));
        let value = value.trim();
        let is_argument_start = |first: char| first.is_ascii_digit() || first == '"';
        if !extensions.iter().all(|word| word.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            Err("only extensions may come before the colon, as in 'm3u8,mpd: no-cache'".into())
        } else if value.split_once('=').is_some_and(|(_, rest)| !rest.starts_with(is_argument_start)) {
            Err("only a number or a quoted text may follow =, and extensions need a colon, as in 'm3u8: no-cache'".into())
        } else if value.len() > MAX_VALUE || !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            Err(format!("a field's value must be one line of ASCII, of up to {MAX_VALUE} bytes"))
        } else {
            Ok(Self { extensions, value: value.into() })
        }
    }
}

/// The value of `Cache-Control` for a file that last changed `age` ago. A rule that names its extension comes before
/// one for all files, and the last of either kind counts.
pub(super) fn control_for<'a>(
    rules: &'a [CacheRule],
    extension: &str,
    media_type: &str,
    len: u64,
    age: Duration,
) -> Option<&'a str> {
    let named = rules.iter().rfind(|rule| rule.extensions.iter().any(|known| known == extension));
    let is_segment = SEGMENTS.contains(&extension);
    let is_media = media_type.starts_with("video/") || media_type.starts_with("audio/");
    let value = match named.or_else(|| rules.iter().rfind(|rule| rule.extensions.is_empty())) {
        Some(rule) => &rule.value,
        None if PLAYLISTS.contains(&extension) => FOR_PLAYLISTS,
        None if is_segment && len <= MAX_SEGMENT => FOR_FINISHED_MEDIA,
        None if (is_segment || is_media) && age >= SETTLED => FOR_FINISHED_MEDIA,
        None => FOR_THE_REST,
    };
    Some(value).filter(|value| !value.is_empty())
}
