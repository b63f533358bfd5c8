//! A run of bytes, described by where each piece of it really is.

use std::ptr;
use std::sync::Arc;

use crate::original::Original;
use crate::{Range, doors, intersection};

/// Where a piece's bytes are.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Original(Arc<Original>),
    /// In the program's memory, where they may change. Never part of a span.
    Program,
    /// Nowhere: the memory was freed. It reads as zeros.
    Vacant,
}

#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) source: Source,
    /// Meaningless for a vacant piece.
    pub(crate) address: usize,
    pub(crate) len: usize,
}

/// Equal pieces are the very same bytes of one original.
impl PartialEq for Piece {
    fn eq(&self, other: &Self) -> bool {
        let held = |piece: &Self| matches!(piece.source, Source::Original(_));
        held(self) && held(other) && (self.address, self.len) == (other.address, other.len)
    }
}

impl Piece {
    pub(crate) fn in_program(range: Range) -> Self {
        Self { source: Source::Program, address: range.start, len: range.len() }
    }

    pub(crate) fn original(&self) -> Option<&Original> {
        if let Source::Original(original) = &self.source { Some(original) } else { None }
    }

    /// A copy of `range` in an original, unless memory has run out.
    ///
    /// # Safety
    /// The range is readable, and the lock is not held.
    unsafe fn snapshot(range: Range) -> Option<Self> {
        let (original, address) = Original::with_room(range.len(), range.start)?;
        // SAFETY: the original has room, and nobody else has seen it.
        unsafe { copy_bytes(address, range.start, range.len()) };
        Some(Self { source: Source::Original(original), address, len: range.len() })
    }

    /// Room for `len` bytes of input right behind this piece, if its original offers that.
    pub(crate) fn claim_what_follows(&self, len: usize) -> Option<Self> {
        let address = self.address + self.len;
        let claimed = matches!(&self.source, Source::Original(original) if original.claim_rest(address, len));
        claimed.then(|| Self { source: self.source.clone(), address, len })
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        let adjacent = self.address + self.len == next.address;
        match (&self.source, &next.source) {
            (Source::Original(own), Source::Original(other)) => adjacent && Arc::ptr_eq(own, other),
            (Source::Program, Source::Program) => adjacent,
            (Source::Vacant, Source::Vacant) => true,
            _ => false,
        }
    }
}

/// A run of bytes, as a list of pieces. Cloning and slicing it copy no bytes.
#[derive(Clone, Debug, Default)]
pub struct Content {
    pieces: Vec<Piece>,
    len: usize,
}

impl Content {
    /// `len` bytes that hold nothing, and read as zeros.
    pub fn vacant(len: usize) -> Self {
        Piece { source: Source::Vacant, address: 0, len }.into()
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
        self.pieces.iter().all(|piece| matches!(piece.source, Source::Program))
    }

    /// Whether at least `len` bytes in a row are in the program's memory.
    pub(crate) fn has_run_in_program(&self, len: usize) -> bool {
        self.pieces.iter().any(|piece| matches!(piece.source, Source::Program) && piece.len >= len)
    }

    pub(crate) fn is_none_in_program(&self) -> bool {
        !self.pieces.iter().any(|piece| matches!(piece.source, Source::Program))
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
        self.parts(offsets).map(|(piece, part)| Piece {
            source: piece.source.clone(),
            address: part.start,
            len: part.len(),
        })
    }

    /// Copies the bytes at `parts`, which are offsets in rising order, into originals if they are still
    /// in the program's memory. Returns how many were, or `None` if memory ran out.
    ///
    /// # Safety
    /// Those bytes are readable, and the lock is not held.
    pub(crate) unsafe fn snapshot(&mut self, parts: &[Range]) -> Option<usize> {
        let (mut frozen, mut copied) = (Self::with_capacity(self.pieces.len() + 2), 0);
        for piece in std::mem::take(&mut self.pieces) {
            if !matches!(piece.source, Source::Program) {
                frozen.push(piece);
                continue;
            }
            let place = frozen.len..frozen.len + piece.len;
            let address = |offset: usize| piece.address + (offset - place.start);
            for part in parts.iter().map(|part| intersection(part, &place)).filter(|part| !part.is_empty()) {
                frozen.push(Piece::in_program(address(frozen.len)..address(part.start)));
                // SAFETY: the caller's promise.
                frozen.push(unsafe { Piece::snapshot(address(part.start)..address(part.end)) }?);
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
            matches!(piece.source, Source::Original(_))
                && bytes(part.start, part.len()) == bytes(address - part.len(), part.len())
        })
    }

    /// Really copies the bytes at `offsets` to `destination`.
    ///
    /// # Safety
    /// The destination is writable and overlaps no piece, and all pieces are readable.
    pub(crate) unsafe fn copy_out(&self, offsets: Range, mut destination: usize) {
        for (piece, part) in self.parts(offsets) {
            // SAFETY: the caller's promise.
            unsafe {
                match piece.source {
                    Source::Vacant => {
                        ptr::with_exposed_provenance_mut::<u8>(destination).write_bytes(0, part.len())
                    }
                    _ => copy_bytes(destination, part.start, part.len()),
                }
            }
            destination += part.len();
        }
    }
}

/// # Safety
/// As `memmove`.
pub(crate) unsafe fn copy_bytes(to: usize, from: usize, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        doors::real_copy(ptr::with_exposed_provenance_mut(to), ptr::with_exposed_provenance(from), len)
    };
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
