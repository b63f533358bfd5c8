//! Large reads and writes that zIO, if it is loaded, makes without a copy.
//!
//! On a connection that the service carries, a read leaves the bytes in their chunk, which zIO pins, and a write adds an
//! extent that refers to such a chunk. On a splice, blobs take the place of chunks.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::{ptr, slice};

use tasio_elision::{HOOKS, Hooks, Memory, SendTarget, Sink, Source, Taken};
use tasio_queues::{ABI_VERSION, Blob, Bytes, End};

use crate::{Connection, Errno, Room};

/// Below this many bytes, a copy is quicker than a reference.
const MIN_REFERENCE: u32 = 8 << 10;

static ZIO: OnceLock<Option<&'static Hooks>> = OnceLock::new();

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

#[inline]
fn zio() -> Option<&'static Hooks> {
    *ZIO.get()?
}

/// zIO, if it may have a part in this connection.
pub(crate) fn zio_for(end: &End) -> Option<&'static Hooks> {
    zio().filter(|_| end.arena().largest_buffer().is_none())
}

/// Says that another process has, or is about to have, one of this one's sockets, and so its arena.
pub(crate) fn note_sharing() {
    if let Some(zio) = zio() {
        (zio.note_sharing)();
    }
}

fn memory_of<T>(buffer: *const [T]) -> Memory {
    Memory { address: buffer.expose_provenance(), len: buffer.len() }
}

/// Whether zIO wants a part in writing any of these buffers.
#[inline]
pub(crate) fn concerns_any<'a>(mut buffers: impl Iterator<Item = &'a [u8]>) -> bool {
    zio().is_some_and(|zio| buffers.any(|buffer| (zio.concerns)(memory_of(buffer))))
}

/// Takes some of a piece, given its [key](SendTarget::put).
type Put<'a> = &'a mut dyn FnMut(&[u8], u64) -> Taken;

/// Gives `put` what the program would read in `buffer`, piece by piece, and says how many bytes it took.
fn send(zio: Option<&Hooks>, sink: Sink, buffer: &[u8], mut put: Put<'_>) -> usize {
    /// # Safety
    /// `writer` is the target's, and the piece is readable.
    unsafe extern "C" fn put_piece(writer: *mut c_void, piece: Memory, key: u64) -> Taken {
        // SAFETY: the caller's promise.
        unsafe {
            let piece = slice::from_raw_parts(ptr::with_exposed_provenance(piece.address), piece.len);
            (*writer.cast::<Put<'_>>())(piece, key)
        }
    }
    let Some(zio) = zio.filter(|zio| !buffer.is_empty() && (zio.concerns)(memory_of(buffer))) else {
        return put(buffer, 0).len;
    };
    let target = SendTarget { sink, writer: (&raw mut put).cast(), put: put_piece };
    // SAFETY: the buffer is readable, and the writer and its sink outlast the call.
    unsafe { (zio.send)(&target, memory_of(buffer)) }
}

/// Like [`send`], for a splice.
pub(crate) fn send_spliced(buffer: &[u8], may_refer: bool, put: Put<'_>) -> usize {
    send(zio(), if may_refer { Sink::Blobs } else { Sink::Ring }, buffer, put)
}

/// Some bytes that a splice has received.
#[derive(Clone, Copy)]
pub(crate) enum Run<'a> {
    Ring(Bytes<'a>),
    /// The bytes are some of the blob's.
    Blob(&'a Blob, &'a [u8]),
}

/// Makes `room` read as the run after its first `skip` bytes, and says how much of the run it took. `waiting` bytes have
/// arrived.
pub(crate) fn deliver_spliced<R: Room + ?Sized>(
    run: Run<'_>,
    room: &mut R,
    skip: usize,
    waiting: usize,
) -> usize {
    let (source, start, len) = match run {
        Run::Ring(bytes) => (Source::Ring, bytes.as_ptr().cast_const(), bytes.len()),
        Run::Blob(blob, bytes) => (Source::Blob(blob), bytes.as_ptr(), bytes.len()),
    };
    let mut done = 0;
    // SAFETY: only bytes of the run are written there.
    for target in unsafe { room.parts_mut(skip) } {
        let part = ptr::slice_from_raw_parts(start.wrapping_add(done), target.len().min(len - done));
        let buffer = memory_of(ptr::from_mut(target));
        // SAFETY: the part is readable and the target writable, and the run keeps its source mapped.
        unsafe {
            match zio().filter(|zio| (zio.concerns)(buffer)) {
                Some(zio) => _ = (zio.receive)(source, memory_of(part), buffer, waiting.saturating_sub(done)),
                None => ptr::copy(part.cast::<u8>(), target.as_mut_ptr().cast(), part.len()),
            }
        }
        done += part.len();
        if done == len {
            break;
        }
    }
    done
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
        if unsafe {
            (zio.receive)(Source::Arena(self.end.arena().view()), run, buffer, self.readable() as usize)
        } {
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
        let sink = Sink::Arena(self.end.arena().view());
        self.write_by_pieces(more, MIN_REFERENCE, buffers, |writer, buffer| {
            send(self.zio, sink, buffer, &mut |piece, key| writer.put(piece, key.try_into().unwrap_or(0)))
        })
    }
}
