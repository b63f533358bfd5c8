//! Large reads and writes that zIO, if it is loaded, makes without a copy.
//!
//! A read leaves the bytes in their chunk, which zIO pins. A write adds an extent that refers to such a
//! chunk.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use tasio_elision::{HOOKS, Hooks, Memory, SendTarget, Taken};
use tasio_queues::{ABI_VERSION, Bytes, End};

use crate::writer::Writer;
use crate::{Connection, Errno};

/// Below this many bytes, a copy is quicker than a reference.
const MIN_REFERENCE: u32 = 8 << 10;

static ZIO: OnceLock<Option<&'static Hooks>> = OnceLock::new();

static HAS_SHARED: AtomicBool = AtomicBool::new(false);

/// Finds zIO, for the connections that are made from now on. It takes the dynamic loader's lock.
pub fn look_for_zio() {
    // SAFETY: the name is a C string, and `dlsym` gives its symbol's address.
    unsafe {
        use_zio(|name| {
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            libc::dlerror();
            Some(address)
        });
    }
}

/// The same, for a library that has its own way to find a symbol.
///
/// # Safety
/// `find` gives the address of the symbol that it is asked for, or null.
pub unsafe fn use_zio(find: impl FnOnce(&std::ffi::CStr) -> Option<*mut c_void>) {
    // SAFETY: what bears that name begins with a version in every release, is a `Hooks` in this one, and is
    // in a library that is never unloaded.
    ZIO.get_or_init(|| unsafe {
        let hooks = find(HOOKS)?;
        hooks.cast::<u32>().as_ref().filter(|&&version| version == ABI_VERSION).map(|_| &*hooks.cast())
    });
}

/// zIO, if it may have a part in this connection.
pub(crate) fn zio_for(end: &End) -> Option<&'static Hooks> {
    ZIO.get().copied().flatten().filter(|_| end.arena().largest_buffer().is_none())
}

/// Says that another process has, or is about to have, one of this one's sockets, and so its arena.
pub(crate) fn note_sharing() {
    HAS_SHARED.store(true, Relaxed);
    if let Some(Some(zio)) = ZIO.get() {
        (zio.end_privacy)();
    }
}

fn memory_of<T>(buffer: *const [T]) -> Memory {
    Memory { address: buffer.expose_provenance(), len: buffer.len() }
}

impl Connection {
    /// Whether zIO can have a part in its reads and writes.
    #[inline]
    pub fn can_elide(&self) -> bool {
        self.zio.is_some()
    }

    /// Whether zIO wants a part in writing this buffer, which is then for [`Self::send_elided`].
    #[inline]
    pub(crate) fn elides(&self, buffer: &[u8]) -> bool {
        self.zio.is_some_and(|zio| !buffer.is_empty() && (zio.concerns)(memory_of(buffer)))
    }

    /// For the sink of [`Self::receive`]: makes `target` begin with as much of `run` as fits, and says
    /// how much that is.
    #[inline]
    pub fn deliver_uninit(&self, run: Bytes<'_>, target: &mut [MaybeUninit<u8>]) -> usize {
        let Some(zio) = self.zio.filter(|zio| (zio.concerns)(memory_of(target))) else {
            return run.copy_to_uninit(target);
        };
        let len = run.len().min(target.len());
        let buffer = memory_of(ptr::from_mut(target));
        let run = Memory { address: run.as_ptr().expose_provenance(), len };
        // SAFETY: the run is readable and the buffer writable, and the connection keeps the arena mapped.
        if unsafe { (zio.receive)(self.end.arena().view(), run, buffer, self.readable() as usize) } {
            self.end.incoming().prefer_large_chunks();
        }
        len
    }

    /// The same, for a buffer that has been written before.
    #[inline]
    pub fn deliver(&self, run: Bytes<'_>, target: &mut [u8]) -> usize {
        // SAFETY: the layouts are equal, and only initialised bytes are written through the result.
        self.deliver_uninit(run, unsafe { &mut *(ptr::from_mut(target) as *mut [MaybeUninit<u8>]) })
    }

    /// Like [`Self::send`], for buffers of which some are [elided](Self::elides).
    pub(crate) fn send_elided<'a>(
        &self,
        buffers: impl Iterator<Item = &'a [u8]>,
        more: bool,
    ) -> Result<Taken, Errno> {
        self.write_by_pieces(more, MIN_REFERENCE, buffers, |writer, buffer| writer.offer(buffer))
    }
}

impl Writer<'_> {
    fn offer(&mut self, buffer: &[u8]) -> usize {
        /// # Safety
        /// `writer` is the target's, and the piece is readable.
        unsafe extern "C" fn put(writer: *mut c_void, piece: Memory, offset: u32) -> Taken {
            // SAFETY: the caller's promise.
            unsafe {
                let piece = slice::from_raw_parts(ptr::with_exposed_provenance(piece.address), piece.len);
                (*writer.cast::<Writer<'_>>()).put(piece, offset)
            }
        }
        let connection = self.connection;
        let Some(zio) = connection.zio.filter(|_| connection.elides(buffer)) else {
            return self.put(buffer, 0).len;
        };
        let arena = connection.end.arena().view();
        let is_private = !HAS_SHARED.load(Relaxed);
        let target = SendTarget { arena, is_private, writer: ptr::from_mut(self).cast(), put };
        // SAFETY: the buffer is readable, and the writer and its arena outlast the call.
        unsafe { (zio.send)(&target, memory_of(buffer)) }
    }
}
