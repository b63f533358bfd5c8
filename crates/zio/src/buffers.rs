//! The buffers of an I/O call, and whether others may stand in for them.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use libc::iovec;
use rustix::fs::{FileType, OFlags};

use crate::engine;
use crate::in_flight::Call;
pub(crate) use crate::in_flight::Vectors;
use crate::range::{Range, range_at};
use crate::spans::{Content, hints};

/// `IOV_MAX`.
pub(crate) const MAX_BUFFERS: usize = 1024;

/// Buffers that reach past this are the kernel's to refuse. Below it, lengths add up without overflow.
const HIGHEST_ADDRESS: usize = 1 << 48;

pub(crate) fn range_of(buffer: &iovec) -> Range {
    range_at(buffer.iov_base.expose_provenance(), buffer.iov_len)
}

pub(crate) fn vector(address: usize, len: usize) -> iovec {
    iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len }
}

pub(crate) fn vectors_of(content: &Content) -> impl Iterator<Item = iovec> {
    content.pieces().iter().map(|piece| vector(piece.address, piece.len))
}

pub(crate) fn may_be_elided(buffers: &[iovec]) -> bool {
    buffers.iter().any(|buffer| hints::may_be_elided(&range_of(buffer)))
}

pub(crate) fn are_plausible(buffers: &[iovec]) -> bool {
    buffers.iter().all(|buffer| range_of(buffer).end <= HIGHEST_ADDRESS)
}

/// A call on a private copy of `buffers`, if some are elided and `fd` lets others stand in for them. If it does
/// not, they are filled, which is quicker than letting the kernel fault on them. A socket needs no `fd`.
pub(crate) fn to_replace(fd: Option<c_int>, buffers: &[iovec]) -> Option<Box<Call>> {
    if !may_be_elided(buffers) {
        return None;
    }
    if are_plausible(buffers)
        && fd.is_none_or(is_plain)
        && let Some(call) = Call::begin(buffers)
    {
        return Some(call);
    }
    settle(buffers);
    None
}

pub(crate) fn give_up(buffers: &[iovec]) {
    buffers.iter().for_each(|buffer| engine::give_up(&range_of(buffer)));
}

pub(crate) fn settle(buffers: &[iovec]) {
    buffers.iter().for_each(|buffer| engine::settle(&range_of(buffer)));
}

/// Whether `fd` cares only for the bytes, and not for their address or how they are split. Direct
/// I/O has rules of alignment, and devices and the kernel's own files take each buffer as a command.
fn is_plain(fd: c_int) -> bool {
    /// proc, sysfs, debugfs, tracefs, securityfs, selinuxfs, smackfs, apparmorfs, configfs, both
    /// cgroup file systems, efivarfs and functionfs.
    const CONTROL_FILE_SYSTEMS: [u32; 13] = [
        0x9fa0,
        0x6265_6572,
        0x6462_6720,
        0x7472_6163,
        0x7363_6673,
        0xf97c_ff8c,
        0x4341_5d53,
        0x5a3c_69f0,
        0x6265_6570,
        0x0027_e0eb,
        0x6367_7270,
        0xde5e_81e4,
        0x0a64_7361,
    ];
    if fd < 0 {
        return false;
    }
    // SAFETY: the descriptor is only asked about, and a closed one gives an error.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    match rustix::fs::fstat(fd).map(|status| FileType::from_raw_mode(status.st_mode)) {
        Ok(FileType::Socket | FileType::Fifo) => true,
        Ok(FileType::RegularFile) => {
            let is_control = |kind| CONTROL_FILE_SYSTEMS.iter().any(|&control| i64::from(control) == kind);
            rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::DIRECT))
                && rustix::fs::fstatfs(fd).is_ok_and(|system| !is_control(system.f_type))
        }
        _ => false,
    }
}
