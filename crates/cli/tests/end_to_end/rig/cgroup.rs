//! Control groups that end with their test.

use std::fs;
use std::path::{Path, PathBuf};

use super::{eventually, skip};

pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    /// Gives `None`, for the test to be skipped, if none can be made.
    pub(crate) fn new() -> Option<Self> {
        Self::first_that(|_| true)
    }

    /// A group that may use this share of one CPU.
    pub(crate) fn with_quota(percent: u32) -> Option<Self> {
        let set = |file: PathBuf| file.exists() && fs::write(file, (1000 * percent).to_string()).is_ok();
        Self::first_that(|group| set(group.0.join("cpu.max")) || set(group.0.join("cpu.cfs_quota_us")))
    }

    fn first_that(suits: impl Fn(&Self) -> bool) -> Option<Self> {
        let tops = ["", "unified", "pids", "cpu"].map(|name| Path::new("/sys/fs/cgroup").join(name));
        let make =
            |top| Some(Self(tempfile::Builder::new().prefix("tasio-test-").tempdir_in(top).ok()?.keep()));
        let group = tops.iter().filter(|top| top.join("cgroup.procs").exists()).filter_map(make).find(suits);
        if group.is_none() {
            skip("it needs to make a cgroup");
        }
        group
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        eventually("the cgroup is empty", || fs::remove_dir(&self.0).is_ok());
    }
}
