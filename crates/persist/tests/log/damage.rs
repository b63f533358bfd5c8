//! Recovery from a log or a file that is not as it should be.

use std::fs;
use std::os::unix::fs::symlink;

use tasio_persist::{Error, LOG_NAME};

use crate::writer::{Folder, Writer};

const WHOLE: &[u8] = b"old,first input,one,second input,two,third input,three";
const WITHOUT_LAST: &[u8] = b"old,first input,one,second input,two";

/// What a program leaves that has synced three appends to `a`, and none to `b`.
fn crashed() -> Folder {
    let folder = Folder::with(&[("a", b"old"), ("b", b"idle")]);
    let mut writer = Writer::start(&folder, &["b", "a"]);
    for (input, other) in [(",first input", ",one"), (",second input", ",two"), (",third input", ",three")] {
        writer.append(1, input.as_bytes(), other.as_bytes()).unwrap();
        writer.sync();
    }
    folder
}

fn spoil(folder: &Folder, text: &[u8]) {
    let mut log = folder.read(LOG_NAME);
    let place = log.windows(text.len()).position(|found| found == text).unwrap();
    log[place] ^= 1;
    folder.write(LOG_NAME, &log);
}

#[test]
fn a_torn_last_record_ends_the_log() {
    for text in ["third input", "three"] {
        let folder = crashed();
        spoil(&folder, text.as_bytes());
        assert!(folder.recover().unwrap().was_torn);
        assert_eq!(folder.read("a"), WITHOUT_LAST);
    }
}

#[test]
fn a_corrupt_earlier_record_is_an_error() {
    for text in ["first input", "one", "second input", "two"] {
        let folder = crashed();
        spoil(&folder, text.as_bytes());
        assert!(matches!(folder.refusal(), Error::Corrupt(..)), "{text}");
    }
}

#[test]
fn no_flipped_bit_gives_a_wrong_byte_or_silently_loses_an_earlier_record() {
    let (folder, mut outcomes) = (crashed(), [0; 3]);
    let log = folder.read(LOG_NAME);
    let is_near_data = |&place: &usize| log[place / 8 * 8..][..8] != [0; 8];
    for place in (0..log.len()).filter(is_near_data) {
        let mut spoilt = log.clone();
        spoilt[place] ^= 1 << (place % 8);
        folder.write(LOG_NAME, &spoilt);
        folder.write("a", b"old");
        let allowed: &[&[u8]] = if folder.recover().is_ok() { &[WHOLE, WITHOUT_LAST] } else { &[b"old"] };
        let found = folder.read("a");
        assert!(allowed.contains(&&found[..]), "byte {place}");
        outcomes[usize::from(found == WHOLE) + usize::from(found != b"old")] += 1;
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}

#[test]
fn an_unknown_version_is_named() {
    let folder = crashed();
    let mut log = folder.read(LOG_NAME);
    log[8] = 2;
    folder.write(LOG_NAME, &log);
    assert!(matches!(folder.refusal(), Error::Version(_, 2)));
}

#[test]
fn a_log_that_has_been_cut_short_is_an_error() {
    let folder = crashed();
    let log = folder.read(LOG_NAME);
    for len in [0, 5, 32, 5000, 12_400, log.len() - 1] {
        folder.write(LOG_NAME, &log[..len]);
        assert!(matches!(folder.refusal(), Error::Corrupt(..)), "{len}");
    }
}

#[test]
fn recovery_may_be_interrupted_at_any_byte() {
    let folder = crashed();
    let log = folder.read(LOG_NAME);
    for done in b"old".len()..=WHOLE.len() {
        // After a power cut, a file may have its new length without its new bytes.
        for zeros in [0, WHOLE.len() - done] {
            folder.write(LOG_NAME, &log);
            folder.write("a", &[&WHOLE[..done], &vec![0; zeros]].concat());
            assert_eq!(folder.recover().unwrap().files[0].bytes, WHOLE.len() as u64 - 3);
            assert_eq!(folder.recover().unwrap().files, []);
            assert_eq!(folder.read("a"), WHOLE);
        }
    }
}

#[test]
fn a_file_that_has_changed_since_the_crash_is_left_alone() {
    let folder = crashed();
    for contents in ["ol", "new", "old,something else"] {
        folder.write("a", contents.as_bytes());
        assert!(matches!(folder.refusal(), Error::Changed(_)), "{contents}");
    }
    fs::remove_file(folder.path("a")).unwrap();
    assert!(matches!(folder.refusal(), Error::Changed(_)));
}

#[test]
fn a_file_that_lacks_nothing_may_be_gone() {
    let folder = crashed();
    fs::remove_file(folder.path("b")).unwrap();
    folder.recover().unwrap();
    assert_eq!(folder.read("a"), WHOLE);
}

#[test]
fn a_link_does_not_lead_recovery_out_of_the_directory() {
    let (folder, elsewhere) = (crashed(), Folder::with(&[("a", b"old")]));
    fs::remove_file(folder.path("a")).unwrap();
    symlink(elsewhere.path("a"), folder.path("a")).unwrap();
    assert!(matches!(folder.refusal(), Error::Changed(_)));
}
