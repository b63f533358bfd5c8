//! The blocks that are registered with a ring, which spares each read the pinning of its pages.

use std::collections::HashMap;
use std::sync::Once;
use std::{io, ptr};

use io_uring::Submitter;
use tasio::low::Block;

use crate::buffer::PieceBuffer;

/// Enough for 256 MiB.
const ENTRIES: u16 = 1024;

pub(super) struct Registry {
    /// By address. A block has no index if it could not be registered.
    blocks: HashMap<usize, (Block, Option<u16>)>,
    free: Vec<u16>,
}

impl Registry {
    pub(super) fn new(ring: &Submitter<'_>) -> Self {
        let table = ring.register_buffers_sparse(ENTRIES.into()).inspect_err(warn_once);
        Self { blocks: HashMap::new(), free: table.map_or(Vec::new(), |()| (0..ENTRIES).rev().collect()) }
    }

    /// Registers a buffer's block if it is new, and returns its index unless that cannot be done.
    pub(super) fn index_of(&mut self, ring: &Submitter<'_>, buffer: &PieceBuffer) -> Option<u16> {
        let block = buffer.block();
        let memory = block.memory()?;
        if let Some((known, index)) = self.blocks.get(&memory.addr().get())
            && known.memory().is_some()
        {
            return *index;
        }
        // An entry may have the pages of an earlier block at these addresses, and a read into them would be lost.
        self.unregister_freed(ring);
        let whole = libc::iovec { iov_base: memory.as_ptr().cast(), iov_len: memory.len() };
        let is_registered =
            self.free.last().is_some_and(|&index| set(ring, index, whole).inspect_err(warn_once).is_ok());
        let index = if is_registered { self.free.pop() } else { None };
        self.blocks.insert(memory.addr().get(), (block, index));
        index
    }

    /// Unregisters the blocks that have been given up, which frees their pages.
    pub(super) fn unregister_freed(&mut self, ring: &Submitter<'_>) {
        for (_, (_, index)) in self.blocks.extract_if(|_, (block, _)| block.memory().is_none()) {
            if let Some(index) = index {
                let _ = set(ring, index, libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 });
                self.free.push(index);
            }
        }
    }
}

fn set(ring: &Submitter<'_>, index: u16, memory: libc::iovec) -> io::Result<()> {
    // SAFETY: the kernel keeps the pages that it is given, and writes to them only for a read that names this
    // index. `index_of` gives that out only for a buffer of the same block.
    unsafe { ring.register_buffers_update(index.into(), &[memory], None) }
}

fn warn_once(error: &io::Error) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "some buffers cannot be registered ({error}), so reads into them cost more \
             (it needs Linux 5.19, and a higher `ulimit -l`)"
        );
    });
}
