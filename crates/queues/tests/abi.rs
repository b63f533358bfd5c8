//! Ties what processes share to `ABI_VERSION`.
//!
//! Sizes would not show two private fields changing places, so this reads the declarations themselves.
//! It relies on rustfmt's indentation to find where each ends.

use std::path::{Path, PathBuf};

use tasio_queues::ABI_VERSION;

/// The version, and the fingerprint of its declarations.
const PINNED: (u32, u64) = (19, 0xf96b_24dc_d77e_4444);

/// How the declarations that make up the ABI begin: shared types, messages, and numbers that are stored.
const BEGINNINGS: [&str; 9] = [
    "#[repr(C",
    "bitflags::bitflags!",
    "enum SocketOption",
    "enum Congestion",
    "fn encode(",
    "fn decode(",
    "const fn join(",
    "const fn split(",
    "type ClientId",
];

/// The files whose constants size shared memory, or are stored in it.
const LAID_OUT: [&str; 22] = [
    "arena",
    "blob",
    "cause",
    "command",
    "context",
    "control",
    "accept_queue",
    "kicks",
    "lock",
    "mailbox",
    "marks",
    "options",
    "pool",
    "ready",
    "references",
    "ring",
    "shared_reads",
    "shared_writes",
    "splice",
    "stats",
    "stream",
    "watch",
];

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

/// The declarations in a source file that are part of the ABI, without comments, spaces or visibility.
fn declarations(source: &str, with_constants: bool) -> String {
    let (mut found, mut depth) = (String::new(), None);
    let lines = source.lines().take_while(|&line| line != "#[cfg(test)]");
    for line in lines.map(|line| line.split("//").next().unwrap_or(line).trim_end()) {
        let bare = line.trim_start().trim_start_matches("pub(crate) ").trim_start_matches("pub ");
        let is_constant = bare.starts_with("const ") && !bare.starts_with("const fn");
        let begins = BEGINNINGS.iter().any(|start| bare.starts_with(start))
            || bare.starts_with("#[derive(") && bare.contains("Serialize")
            || is_constant && with_constants;
        depth = depth.or(begins.then(|| indentation(line)));
        if depth.is_some() && !bare.starts_with("#[derive(") {
            found.extend(bare.split_whitespace());
        }
        depth = depth.filter(|&depth| indentation(line) != depth || !bare.ends_with(['}', ';']));
    }
    found
}

fn sources(path: &Path) -> Vec<PathBuf> {
    path.read_dir().map_or(vec![path.into()], |entries| {
        let paths = entries.map(|entry| entry.unwrap().path());
        paths.filter(|path| !path.ends_with("models")).flat_map(|path| sources(&path)).collect()
    })
}

/// FNV-1a, which unlike the standard library's hash is the same in every release.
fn fingerprint(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[test]
fn shared_layouts_and_messages_change_only_with_the_version() {
    let mut parts = Vec::from_iter(
        ["src", "../elision/src"].iter().flat_map(|folder| sources(Path::new(folder))).map(|path| {
            let with_constants = LAID_OUT.iter().any(|name| path.file_stem().unwrap() == *name);
            declarations(&std::fs::read_to_string(path).unwrap(), with_constants)
        }),
    );
    parts.sort();
    let found = fingerprint(&parts.concat());
    assert!(
        (ABI_VERSION, found) == PINNED,
        "the ABI's declarations are not those pinned. Unless only names have changed, ABI_VERSION must be \
         above {}. Then pin it with {found:#x}.",
        PINNED.0
    );
}

#[test]
fn a_change_of_layout_is_seen_and_a_change_of_comment_or_code_is_not() {
    let (accept_queue, control) = (include_str!("../src/accept_queue.rs"), include_str!("../src/control.rs"));
    let (splice, ring) = (include_str!("../src/splice.rs"), include_str!("../src/splice/ring.rs"));
    for (source, old, new, is_seen) in [
        (
            accept_queue,
            "    claim: AtomicU64,\n    place: AtomicU64,",
            "    place: AtomicU64,\n    claim: AtomicU64,",
            true,
        ),
        (accept_queue, "CAPACITY: u32 = ", "CAPACITY: u32 = 2 * ", true),
        (control, "    Stat,\n", "    Stat,\n    Another,\n", true),
        (control, "pub mss: u32", "pub mss: u16", true),
        (control, "    pub side: Side,\n", "", true),
        (splice, "READY = 1 << 1", "READY = 1 << 3", true),
        (splice, "LARGE_START: usize = ", "LARGE_START: usize = 2 * ", true),
        (ring, "SEALED: u64 = 1 << 62", "SEALED: u64 = 1 << 60", true),
        (ring, "salvaged: AtomicU32", "salvaged: AtomicU64", true),
        (accept_queue, "/// ", "/// Reworded. ", false),
        (accept_queue, "Ordering::Relaxed", "Ordering::SeqCst", false),
    ] {
        assert!(source.contains(old), "{old:?} has gone: pick another example");
        let changed = source.replace(old, new);
        assert_eq!(declarations(source, true) != declarations(&changed, true), is_seen, "{new}");
    }
}
