//! The log, from an append to a plain file, by a digest or by recovery.

mod damage;
mod random;
mod releases;
mod writer;

use std::fs;

use tasio_persist::{Error, LOG_NAME, Lease, Log, Part, Refusal};

use crate::writer::{Folder, SMALL, Writer, noise};

#[test]
fn appends_reach_the_file_only_in_a_digest_and_a_clean_end_leaves_no_log() {
    let folder = Folder::with(&[("a", b"old")]);
    let mut writer = Writer::start(&folder, &["a"]);
    writer.append(0, &noise(100_000, 1), b"tail").unwrap();
    assert_eq!(folder.read("a"), b"old");
    writer.digester.release().unwrap();
    writer.digester.remove_log_if_empty().unwrap();
    assert_eq!(folder.read("a"), [b"old", &noise(100_000, 1)[..], b"tail"].concat());
    assert!(!folder.path(LOG_NAME).exists());
}

#[test]
fn leased_bytes_are_in_the_log_once() {
    let (folder, input) = (Folder::with(&[("a", b"")]), noise(100_000, 1));
    let mut writer = Writer::start(&folder, &["a"]);
    writer.append(0, &input, b"").unwrap();
    assert_eq!(folder.read(LOG_NAME).windows(64).filter(|&found| found == &input[..64]).count(), 1);
}

#[test]
fn a_full_log_refuses_appends_until_a_digest_and_never_grows() {
    let folder = Folder::with(&[("a", b"")]);
    let mut writer = Writer::start(&folder, &["a"]);
    let size = folder.read(LOG_NAME).len();
    for (leased, other) in [(70_000, 0), (0, 500), (0, 70_000)] {
        let append = |writer: &mut Writer| writer.append(0, &noise(leased, 1), &noise(other, 2));
        assert_eq!((0..100).find_map(|_| append(&mut writer).err()), Some(Refusal::Full));
        writer.digester.digest().unwrap();
        assert_eq!(folder.read("a"), writer.contents[0]);
        append(&mut writer).unwrap();
    }
    assert_eq!(folder.read(LOG_NAME).len(), size);
}

#[test]
fn chunks_are_free_again_only_after_both_their_lease_and_their_record() {
    let folder = Folder::with(&[("a", b"")]);
    let mut writer = Writer::start(&folder, &["a"]);
    let is_all_free = |writer: &Writer| Lease::take(writer.appender.log(), SMALL.chunks).is_some();
    writer.append(0, b"input", b"").unwrap();
    writer.digester.catch_up().unwrap();
    assert!(!is_all_free(&writer));
    let lease = Lease::take(writer.appender.log(), 1);
    writer.digester.digest().unwrap();
    assert!(!is_all_free(&writer));
    drop(lease);
    assert!(is_all_free(&writer));
}

#[test]
fn a_refused_append_leaves_nothing() {
    let folder = Folder::with(&[("a", b"")]);
    let mut writer = Writer::start(&folder, &["a"]);
    let (file, many) = (writer.numbers[0], Vec::from_iter((0..2000).map(|_| Part::Other(1))));
    assert_eq!(writer.appender.append(file, 0, &many, |_| true), Err(Refusal::TooManyParts));
    assert_eq!(writer.appender.append(file, 0, &[Part::Other(9)], |_| false), Err(Refusal::Unreadable));
    assert!(writer.appender.log().is_empty());
}

#[test]
fn a_live_log_is_neither_recovered_nor_replaced() {
    let folder = Folder::with(&[("a", b"")]);
    let mut writer = Writer::start(&folder, &["a"]);
    writer.append(0, b"input", b"").unwrap();
    assert!(matches!(folder.refusal(), Error::InUse(_)));
    assert!(matches!(Log::create(&folder.open(), SMALL, |_| 0), Err(Error::InUse(_))));
}

#[test]
fn an_append_from_outside_is_noticed_and_kept() {
    let folder = Folder::with(&[("a", b"")]);
    let mut writer = Writer::start(&folder, &["a"]);
    writer.append(0, b"ours", b"").unwrap();
    fs::write(folder.path("a"), b"theirs ").unwrap();
    writer.digester.digest().unwrap();
    assert!(writer.digester.has_seen_outside_change());
    assert_eq!(folder.read("a"), b"theirs ours");
}
