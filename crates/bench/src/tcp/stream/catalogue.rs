//! The chunks on the disk, and their place in the page cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Advice, fadvise, syncfs};
use tempfile::TempDir;

use crate::tcp::worker::Contents;
use crate::tcp::{folder_on_disk, wait};

pub(super) struct ChunkFiles {
    folder: TempDir,
    pub(super) chunks: usize,
}

impl ChunkFiles {
    pub(super) fn new(within: &Path, chunks: usize) -> Result<Self> {
        let catalogue = Self { folder: folder_on_disk(within, "catalogue")?, chunks };
        let contents = Contents::new();
        for chunk in 0..chunks {
            wait::check()?;
            fs::write(catalogue.path_of(chunk), contents.of(chunk)).context("cannot write the catalogue")?;
        }
        syncfs(File::open(catalogue.root())?)?;
        Ok(catalogue)
    }

    pub(super) fn root(&self) -> &Path {
        self.folder.path()
    }

    fn path_of(&self, chunk: usize) -> PathBuf {
        self.root().join(format!("{chunk}.m4s"))
    }

    /// Leaves only so many of the first chunks in the page cache.
    pub(super) fn cache_only(&self, cached: usize) -> Result<()> {
        (0..cached).try_for_each(|chunk| fs::read(self.path_of(chunk)).map(drop))?;
        (cached..self.chunks)
            .try_for_each(|chunk| Ok(fadvise(File::open(self.path_of(chunk))?, 0, None, Advice::DontNeed)?))
    }
}

/// The bytes of all the machine's files that are cached. Shared memory, which `Cached` includes, is left out.
pub(super) fn page_cache() -> Result<f64> {
    let size =
        |field| crate::tcp::memory::bytes_in(Path::new("/proc/meminfo"), field).map(|bytes| bytes as f64);
    Ok(size("Cached:")? + size("Buffers:")? - size("Shmem:")?)
}
