//! Random work, and then a power cut that keeps any of the sectors which had not been synced.

use proptest::collection::vec;
use proptest::prelude::*;
use tasio_persist::{LOG_NAME, Refusal};

use crate::writer::{Folder, Writer, noise};

const NAMES: [&str; 2] = ["a", "folder/b"];
const SECTOR: usize = 512;

#[derive(Clone, Debug)]
enum Step {
    Append { file: usize, input: usize, other: usize },
    Sync,
    CatchUp,
    Digest,
}

fn step() -> impl Strategy<Value = Step> {
    let len = || prop_oneof![2 => Just(0), 4 => 1..900usize, 1 => 1..70_000usize];
    let append = (0..NAMES.len(), len(), len()).prop_filter("empty", |(_, input, other)| input + other != 0);
    prop_oneof![
        12 => append.prop_map(|(file, input, other)| Step::Append { file, input, other }),
        3 => Just(Step::Sync),
        1 => Just(Step::CatchUp),
        1 => Just(Step::Digest),
    ]
}

fn cut_power_after(steps: &[Step], seed: u64) {
    let folder = Folder::with(&[(NAMES[0], b"old"), (NAMES[1], b"")]);
    let mut writer = Writer::start(&folder, &NAMES);
    let lengths = |writer: &Writer| Vec::from_iter(writer.contents.iter().map(Vec::len));
    let (mut on_disk, mut acknowledged, mut digested) =
        (folder.read(LOG_NAME), lengths(&writer), lengths(&writer));
    for (number, step) in (0..).zip(steps) {
        let mut step = step;
        if let &Step::Append { file, input, other } = step {
            match writer.append(file, &noise(input, number), &noise(other, !number)) {
                Err(Refusal::Full) => step = &Step::Digest,
                outcome => outcome.unwrap(),
            }
        }
        match step {
            Step::Append { .. } => continue,
            Step::Sync => writer.sync(),
            Step::CatchUp => writer.digester.catch_up().unwrap(),
            Step::Digest => digested = writer.digester.digest().map(|()| lengths(&writer)).unwrap(),
        }
        (on_disk, acknowledged) = (folder.read(LOG_NAME), lengths(&writer));
    }
    let (in_memory, contents) = (folder.read(LOG_NAME), std::mem::take(&mut writer.contents));
    drop(writer);

    let mut dice = noise(10_000, seed).into_iter().cycle();
    let mut survives = || dice.next() > Some(40);
    for (old, new) in on_disk.chunks_mut(SECTOR).zip(in_memory.chunks(SECTOR)).filter(|_| survives()) {
        old.copy_from_slice(new);
    }
    folder.write(LOG_NAME, &on_disk);
    for (name, durable) in NAMES.iter().zip(digested) {
        let mut file = folder.read(name);
        file[durable..].chunks_mut(SECTOR).filter(|_| !survives()).for_each(|lost| lost.fill(0));
        folder.write(name, &file[..if survives() { file.len() } else { durable }]);
    }

    folder.recover().unwrap();
    for ((name, whole), least) in NAMES.iter().zip(contents).zip(acknowledged) {
        let file = folder.read(name);
        assert!(file.len() >= least && whole.starts_with(&file), "{name} has {} of {least}", file.len());
    }
}

proptest! {
    #[test]
    fn a_power_cut_leaves_a_true_prefix_with_every_synced_byte(steps in vec(step(), 0..80), seed: u64) {
        cut_power_after(&steps, seed);
    }
}
