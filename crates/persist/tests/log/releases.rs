//! Logs of every format must stay readable. Never change a sample: add one for each new version.

use std::path::Path;
use std::process::Command;

use crate::writer::{Folder, noise};

/// Its ring has wrapped, a digest was under way, and the last record is torn.
#[test]
fn a_log_of_version_1_is_recovered() {
    let (folder, sample) =
        (Folder::with(&[]), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/1.tar.gz"));
    assert!(
        Command::new("tar")
            .arg("-xzf")
            .arg(sample)
            .arg("-C")
            .arg(folder.path(""))
            .status()
            .unwrap()
            .success()
    );
    assert!(folder.recover().unwrap().was_torn);
    assert_eq!(folder.read("a"), noise(8000, 1));
    assert_eq!(folder.read("folder/b"), noise(3000, 2));
}

#[test]
fn make() {
    use crate::writer::Writer;
    let folder = Folder::with(&[("a", b""), ("folder/b", b"")]);
    let (a, b) = (noise(8100, 1), noise(3000, 2));
    let mut w = Writer::start(&folder, &["a", "folder/b"]);
    for i in 0..4 {
        w.append(0, b"", &a[i * 800..][..800]).unwrap();
    }
    w.append(0, &a[3200..5000], b"").unwrap();
    w.digester.digest().unwrap();
    w.append(0, &a[5000..5500], &a[5500..6300]).unwrap();
    w.append(1, &b[..500], &b[500..2500]).unwrap();
    w.digester.catch_up().unwrap();
    w.append(0, &a[6300..7900], &a[7900..8000]).unwrap();
    w.append(1, b"", &b[2500..]).unwrap();
    w.sync();
    w.append(0, b"", b"this is torn").unwrap();
    drop(w);
    let mut log = folder.read(".tasio-log");
    let at = log.windows(7).position(|f| f == b"is torn").unwrap();
    log[at..at + 7].fill(0);
    folder.write(".tasio-log", &log);
    assert!(
        Command::new("tar")
            .args(["--owner=0", "--group=0", "--numeric-owner", "-czf", "/tmp/1.tar.gz", "-C"])
            .arg(folder.path(""))
            .args([".tasio-log", "a", "folder"])
            .status()
            .unwrap()
            .success()
    );
}
