//! A run of bytes, described by where each piece of it really is.

use std::ptr;
use std::sync::Arc;

use super::original::Original;
use crate::range::{Range, intersection};
use crate::sys::copy_bytes;

/// Where a piece's bytes are.
#[derive(Clone)]
pub(crate) enum Backing {
    Original(Arc<Original>),
    /// In the program's memory, where they may change. Never part of a span.
    Program,
    /// Nowhere: the memory was freed. It reads as zeros.
    Vacant,
}

#[derive(Clone)]
pub(crate) struct Piece {
    pub(crate) backing: Backing,
    /// Meaningless for a vacant piece.
    pub(crate) address: usize,
    pub(crate) len: usize,
}

/// Equal pieces are the very same bytes of one original.
impl PartialEq for Piece {
    fn eq(&self, other: &Self) -> bool {
        self.original().and(other.original()).is_some()
            && (self.address, self.len) == (other.address, other.len)
    }
}

impl Piece {
    pub(crate) fn in_program(range: Range) -> Self {
        Self { backing: Backing::Program, address: range.start, len: range.len() }
    }

    pub(crate) fn in_original(original: Arc<Original>, address: usize, len: usize) -> Self {
        Self { backing: Backing::Original(original), address, len }
    }

    /// Room in a new original, as [`Original::with_room`] gives it.
    pub(crate) fn with_room(len: usize, like: usize) -> Option<Self> {
        Original::with_room(len, like).map(|(original, address)| Self::in_original(original, address, len))
    }

    pub(crate) fn original(&self) -> Option<&Original> {
        if let Backing::Original(original) = &self.backing { Some(original) } else { None }
    }

    pub(crate) fn is_in_program(&self) -> bool {
        matches!(self.backing, Backing::Program)
    }

    /// Another piece from the same backing.
    pub(crate) fn with_addresses(&self, addresses: Range) -> Self {
        Self { backing: self.backing.clone(), address: addresses.start, len: addresses.len() }
    }

    /// Room for `len` bytes of input right behind this piece, if its original offers that.
    pub(crate) fn claim_what_follows(&self, len: usize) -> Option<Self> {
        let address = self.address + self.len;
        self.original()?.claim_rest(address, len).then(|| self.with_addresses(address..address + len))
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        let adjacent = self.address + self.len == next.address;
        match (&self.backing, &next.backing) {
            (Backing::Original(own), Backing::Original(other)) => adjacent && Arc::ptr_eq(own, other),
            (Backing::Program, Backing::Program) => adjacent,
            (Backing::Vacant, Backing::Vacant) => true,
            _ => false,
        }
    }
}

/// A run of bytes, as a list of pieces. Cloning and slicing it copy no bytes.
#[derive(Clone, Default)]
pub struct Content {
    pieces: Vec<Piece>,
    len: usize,
}

impl Content {
    /// `len` bytes that hold nothing, and read as zeros.
    pub fn vacant(len: usize) -> Self {
        Piece { backing: Backing::Vacant, address: 0, len }.into()
    }

    pub(crate) fn with_capacity(pieces: usize) -> Self {
        Self { pieces: Vec::with_capacity(pieces), len: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub(crate) fn is_all_in_program(&self) -> bool {
        self.pieces.iter().all(Piece::is_in_program)
    }

    /// Whether at least `len` bytes in a row are in the program's memory.
    pub(crate) fn has_run_in_program(&self, len: usize) -> bool {
        self.pieces.iter().any(|piece| piece.is_in_program() && piece.len >= len)
    }

    #[inline]
    pub(crate) fn push(&mut self, piece: Piece) {
        self.len += piece.len;
        match self.pieces.last_mut() {
            _ if piece.len == 0 => {}
            Some(last) if last.is_continued_by(&piece) => last.len += piece.len,
            _ => self.pieces.push(piece),
        }
    }

    /// The pieces that `offsets` covers, each with the addresses of the part that it covers.
    fn parts(&self, offsets: Range) -> impl Iterator<Item = (&Piece, Range)> {
        let placed = self.pieces.iter().scan(0, |next, piece| {
            let start = std::mem::replace(next, *next + piece.len);
            Some((piece, start))
        });
        placed.take_while(move |&(_, start)| start < offsets.end).filter_map(move |(piece, start)| {
            let part = intersection(&(start..start + piece.len), &offsets);
            let address = piece.address + (part.start - start);
            (!part.is_empty()).then(|| (piece, address..address + part.len()))
        })
    }

    pub(crate) fn slice(&self, offsets: Range) -> impl Iterator<Item = Piece> {
        self.parts(offsets).map(|(piece, part)| piece.with_addresses(part))
    }

    /// Copies the bytes at `parts`, which are offsets in rising order, into originals if they are still
    /// in the program's memory. Returns how many were, or `None` if memory ran out.
    ///
    /// # Safety
    /// Those bytes are readable, and the lock is not held.
    pub(crate) unsafe fn snapshot(&mut self, parts: &[Range]) -> Option<usize> {
        let mut frozen = Self::with_capacity(self.pieces.len() + 2);
        let mut copied = 0;
        for piece in std::mem::take(&mut self.pieces) {
            if !piece.is_in_program() {
                frozen.push(piece);
                continue;
            }
            let place = frozen.len..frozen.len + piece.len;
            let address = |offset: usize| piece.address + (offset - place.start);
            for part in parts.iter().map(|part| intersection(part, &place)).filter(|part| !part.is_empty()) {
                frozen.push(Piece::in_program(address(frozen.len)..address(part.start)));
                let copy = Piece::with_room(part.len(), address(part.start))?;
                // SAFETY: the caller's promise. The original has room, and nobody else has seen it.
                unsafe { copy_bytes(copy.address, address(part.start), part.len()) };
                frozen.push(copy);
                copied += part.len();
            }
            frozen.push(Piece::in_program(address(frozen.len)..address(place.end)));
        }
        *self = frozen;
        Some(copied)
    }

    /// Whether the bytes at `offsets` are all in originals, and the same as those at `address`.
    ///
    /// # Safety
    /// As many bytes are readable at `address`.
    pub(crate) unsafe fn matches(&self, offsets: Range, mut address: usize) -> bool {
        // SAFETY: the caller's promise, and an original's bytes are readable.
        let bytes = |start, len| unsafe {
            std::slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(start), len)
        };
        self.parts(offsets).all(|(piece, part)| {
            address += part.len();
            piece.original().is_some()
                && bytes(part.start, part.len()) == bytes(address - part.len(), part.len())
        })
    }

    /// Really copies the bytes at `offsets` to `destination`.
    ///
    /// # Safety
    /// The destination is writable and overlaps no piece, and all pieces are readable.
    pub(crate) unsafe fn copy_out(&self, offsets: Range, mut destination: usize) {
        for (piece, part) in self.parts(offsets) {
            let target = ptr::with_exposed_provenance_mut::<u8>(destination);
            // SAFETY: the caller's promise.
            unsafe {
                match piece.backing {
                    Backing::Vacant => target.write_bytes(0, part.len()),
                    _ => copy_bytes(destination, part.start, part.len()),
                }
            }
            destination += part.len();
        }
    }
}

impl Extend<Piece> for Content {
    fn extend<I: IntoIterator<Item = Piece>>(&mut self, pieces: I) {
        pieces.into_iter().for_each(|piece| self.push(piece));
    }
}

impl FromIterator<Piece> for Content {
    fn from_iter<I: IntoIterator<Item = Piece>>(pieces: I) -> Self {
        let mut content = Self::default();
        content.extend(pieces);
        content
    }
}

impl From<Piece> for Content {
    fn from(piece: Piece) -> Self {
        [piece].into_iter().collect()
    }
}
