//! Logs of every format must stay readable. Never change a sample: add one for each new version.

use std::path::Path;
use std::process::Command;

use crate::writer::{Folder, noise};

/// Its ring has wrapped, a digest was under way, and the last record is torn.
#[test]
fn a_log_of_version_1_is_recovered() {
    let folder = Folder::with(&[]);
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/1.tar.gz");
    let unpacked = Command::new("tar").arg("-xzf").arg(sample).arg("-C").arg(folder.path("")).status();
    assert!(unpacked.unwrap().success());
    assert!(folder.recover().unwrap().was_torn);
    assert_eq!(folder.read("a"), noise(8000, 1));
    assert_eq!(folder.read("folder/b"), noise(3000, 2));
}
