//! A directory, and a program that appends to files in it.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use tasio_persist::{
    Appender, Capacity, Digester, Directory, Error, FileNumber, Lease, Log, Part, Recovered, Refusal, recover,
};
use tempfile::TempDir;

pub(crate) const SMALL: Capacity = Capacity { ring: 4096, chunks: 512 << 10 };

/// Bytes of which none is zero, and that never repeat in step with a page.
pub(crate) fn noise(len: usize, mut seed: u64) -> Vec<u8> {
    let mut next = || {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        seed.to_be_bytes()[0] | 1
    };
    (0..len).map(|_| next()).collect()
}

pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn with(files: &[(&str, &[u8])]) -> Self {
        let folder = Self(TempDir::new_in("/dev/shm").unwrap());
        for (name, bytes) in files {
            fs::create_dir_all(folder.path(name).parent().unwrap()).unwrap();
            folder.write(name, bytes);
        }
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn open(&self) -> Directory {
        Directory::open(self.0.path()).unwrap()
    }

    pub(crate) fn recover(&self) -> Result<Recovered, Error> {
        recover(&self.open())
    }

    /// Why recovery fails, which it must do with no change to any file.
    #[track_caller]
    pub(crate) fn refusal(&self) -> Error {
        let paths = || fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
        let everything = || Vec::from_iter(paths().map(|path| fs::read(path).ok()));
        let (before, error) = (everything(), self.recover().unwrap_err());
        assert!(everything() == before, "{error}, and yet something has changed");
        error
    }
}

/// Dropping it is like a kill.
pub(crate) struct Writer {
    pub(crate) appender: Appender,
    pub(crate) digester: Digester,
    pub(crate) numbers: Vec<FileNumber>,
    /// What each file should hold.
    pub(crate) contents: Vec<Vec<u8>>,
}

impl Writer {
    pub(crate) fn start(folder: &Folder, names: &[&str]) -> Self {
        let appender = Appender::new(Log::create(&folder.open(), SMALL, |_| 0).unwrap());
        let mut digester = Digester::new(Arc::clone(appender.log()), folder.open());
        let add = |name: &&str| {
            let identity = rustix::fs::stat(folder.path(name)).unwrap().into();
            digester.add(name.as_bytes(), identity).unwrap().unwrap().0
        };
        let numbers = names.iter().map(add).collect();
        Self { appender, digester, numbers, contents: names.iter().map(|name| folder.read(name)).collect() }
    }

    /// Appends some input, which lands in the log, and then some other bytes.
    pub(crate) fn append(&mut self, file: usize, input: &[u8], other: &[u8]) -> Result<(), Refusal> {
        let mut lease = Lease::take(self.appender.log(), input.len()).ok_or(Refusal::Full)?;
        lease.write(|room| room[..input.len()].copy_from_slice(input));
        let mut parts = vec![Part::Leased(&lease, 0..input.len()), Part::Other(other.len())];
        parts.retain(|part| part.len() != 0);
        self.appender.append(self.numbers[file], self.contents[file].len() as u64, &parts, |room| {
            room.copy_from_slice(other);
            true
        })?;
        self.contents[file].extend([input, other].concat());
        Ok(())
    }

    pub(crate) fn sync(&self) {
        self.appender.log().sync().unwrap();
    }
}
