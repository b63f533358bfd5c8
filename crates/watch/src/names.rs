//! Process names and counts, as text. A name is escaped, since any user can choose one.

use std::fmt::Write;

/// The name of a process, unless it has gone or is hidden from this user.
pub(crate) fn name_of(pid: u32) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes)).into())
}

/// Whether `/proc` is mounted, and numbers processes as the caller's pid namespace does.
pub(crate) fn is_proc_for_own_namespace() -> bool {
    std::fs::read_link("/proc/self")
        .is_ok_and(|own| own.as_os_str() == std::process::id().to_string().as_str())
}

/// The text, with every character escaped that could move the cursor or reorder a line.
pub fn printable(text: &str) -> String {
    let spell = |character: char| match character {
        '"' | '\'' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().map(spell).collect()
}

/// A count in at most four characters.
pub(crate) fn short(count: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let unit = units.into_iter().find(|(size, _)| count >= size * 0.9995);
    match unit.map(|(size, name)| (count / size, name)) {
        Some((count @ ..9.95, name)) => format!("{count:.1}{name}"),
        Some((count, name)) => format!("{count:.0}{name}"),
        None => format!("{count:.0}"),
    }
}

/// The same JSON in ASCII alone, which is safe to show on a terminal. Other characters are only in strings.
pub(crate) fn ascii_json(json: &str) -> String {
    json.encode_utf16().fold(String::with_capacity(json.len()), |mut ascii, unit| {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => _ = write!(ascii, "\\u{unit:04x}"),
        }
        ascii
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "\x1b[2J\n\u{9b}\u{202e}\x7f\"é😀";

    #[test]
    fn controls_are_spelled_out_and_letters_are_kept() {
        assert_eq!(printable(HOSTILE), r#"\u{1b}[2J\n\u{9b}\u{202e}\u{7f}"é😀"#);
    }

    #[test]
    fn json_in_ascii_means_the_same() {
        let json = ascii_json(&serde_json::to_string(HOSTILE).unwrap());
        assert!(json.bytes().all(|byte| byte.is_ascii_graphic()), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }
}
