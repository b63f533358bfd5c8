//! A process that locks its future memory. The setting is the whole process's, so this test has its own.
#![cfg(not(loom))]

use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, getrlimit};
use tasio_queues::Mapping;

#[test]
fn a_large_mapping_takes_only_the_pages_that_are_touched() {
    const LEN: usize = 2 << 20;
    if getrlimit(Resource::Memlock).current.is_some_and(|limit| limit < 4 * LEN as u64) {
        return tasio_rig::skip("the limit on locked memory is under 8 MiB");
    }
    mlockall(MlockAllFlags::FUTURE).unwrap();
    let (mapping, fd) = Mapping::create("test", LEN).unwrap();
    let resident = || rustix::fs::fstat(&fd).unwrap().st_blocks;
    assert_eq!(resident(), 0);
    mapping.bytes(0, 1).unwrap().fill_from(&[1]);
    assert_ne!(resident(), 0);
}
