//! The objects that the dynamic loader has loaded, and their symbols.
//!
//! `dlsym` takes locks, allocates, and replaces the error that `dlerror` is keeping for the program.
//! This module only reads the loader's tables, so it is safe inside an allocator, a constructor or a
//! signal handler, whatever has or has not been initialised.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr;

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_VERSYM: u64 = 0x6fff_fff0;
const STT_FUNC: u8 = 2;
const STT_GNU_IFUNC: u8 = 10;
/// Marks a version of a symbol that only programs linked against it can reach.
const VERSYM_HIDDEN: u16 = 0x8000;

/// The public part of `struct link_map`, from `<link.h>`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: *const [u64; 2],
    next: *const LinkMap,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Rendezvous {
    version: c_int,
    first: *const LinkMap,
}

unsafe extern "C" {
    static _r_debug: Rendezvous;
    static _DYNAMIC: [u64; 2];
}

/// The program, or one of its libraries.
#[derive(Clone, Copy)]
pub(crate) struct Object(&'static LinkMap);

/// Every object, in the order in which the loader searches them.
pub(crate) fn objects() -> impl Iterator<Item = Object> {
    // SAFETY: the loader links the list before it runs any code. The libraries stop reading it before the
    // program's first `dlopen`, and what was loaded with the program is never unloaded.
    unsafe { std::iter::successors(_r_debug.first.as_ref(), |map| map.next.as_ref()).map(Object) }
}

/// The object that this code is linked into, and those after it.
pub(crate) fn own_and_later() -> impl Iterator<Item = Object> {
    objects().skip_while(|object| object.0.dynamic != &raw const _DYNAMIC)
}

/// The first definition of a symbol, as `dlsym(RTLD_DEFAULT, name)` gives it.
pub fn first_definition(name: &CStr) -> Option<*mut c_void> {
    objects().find_map(|object| object.symbols()?.address_of(name))
}

/// The definition after this library's, as `dlsym(RTLD_NEXT, name)` gives it.
pub fn next_definition(name: &CStr) -> Option<*mut c_void> {
    own_and_later().skip(1).find_map(|object| object.symbols()?.address_of(name))
}

/// Whether one library has the next definitions of all these symbols.
pub fn are_defined_together(names: &[&CStr]) -> bool {
    let mut tables = own_and_later().skip(1).filter_map(Object::symbols);
    let first = tables.find(|table| names.iter().any(|name| table.defines(name)));
    first.is_some_and(|table| names.iter().all(|name| table.defines(name)))
}

impl Object {
    /// What has been added to the addresses in its file.
    pub(crate) fn bias(self) -> usize {
        self.0.bias
    }

    pub(crate) fn path(self) -> &'static [u8] {
        // SAFETY: the name is a C string, which is empty for the program.
        unsafe { c_string(self.0.name) }
    }

    /// The program headers.
    ///
    /// # Safety
    /// The object's file is mapped from its first byte at its bias, as an ordinary library's is.
    pub(crate) unsafe fn segments(self) -> &'static [Elf64_Phdr] {
        // SAFETY: the caller vouches for the header, which says where the rest are.
        unsafe {
            let header = ptr::with_exposed_provenance::<Elf64_Ehdr>(self.bias());
            let first = header.byte_add(usize::try_from((*header).e_phoff).unwrap_or_default());
            std::slice::from_raw_parts(first.cast(), (*header).e_phnum.into())
        }
    }

    pub(crate) fn symbols(self) -> Option<SymbolTable> {
        let mut table = SymbolTable { bias: self.bias(), ..SymbolTable::default() };
        let mut entry = self.0.dynamic;
        // SAFETY: a dynamic section is an array of pairs that ends with a tag of zero.
        while let Some(&[tag @ (1..), value]) = unsafe { entry.as_ref() } {
            // The loader has added the bias already, unless the section is read-only.
            let value = usize::try_from(value).ok()?;
            let address = if value < self.bias() { value.wrapping_add(self.bias()) } else { value };
            match tag {
                DT_SYMTAB => table.symbols = ptr::with_exposed_provenance_mut(address),
                DT_STRTAB => table.names = ptr::with_exposed_provenance(address),
                DT_VERSYM => table.versions = ptr::with_exposed_provenance(address),
                DT_GNU_HASH => table.gnu_hash = ptr::with_exposed_provenance(address),
                DT_HASH => table.sysv_hash = ptr::with_exposed_provenance(address),
                _ => {}
            }
            entry = entry.wrapping_add(1);
        }
        let is_indexed = !table.gnu_hash.is_null() || !table.sysv_hash.is_null();
        (is_indexed && !table.symbols.is_null() && !table.names.is_null()).then_some(table)
    }
}

/// The bytes of a C string. It does without `strlen`, which a sanitizer that has yet to start may own.
///
/// # Safety
/// `start` is a C string that is never freed.
unsafe fn c_string(start: *const c_char) -> &'static [u8] {
    // SAFETY: the caller vouches for it. Volatile reads keep the loop from being compiled to `strlen`.
    unsafe {
        let len = (0..).take_while(|&index| start.add(index).read_volatile() != 0).count();
        std::slice::from_raw_parts(start.cast(), len)
    }
}

/// An object's dynamic symbols.
#[derive(Default)]
pub(crate) struct SymbolTable {
    bias: usize,
    symbols: *mut Elf64_Sym,
    names: *const c_char,
    versions: *const u16,
    gnu_hash: *const u32,
    sysv_hash: *const u32,
}

impl SymbolTable {
    /// The indices of the symbols in one bucket of the GNU hash table.
    fn chain(&self, bucket: usize) -> Range<usize> {
        // SAFETY: the table has four words of header, a Bloom filter of 64-bit words, the buckets, and a
        // word for each hashed symbol, whose low bit ends a chain.
        unsafe {
            let word = |index: usize| self.gnu_hash.add(index).read() as usize;
            let buckets = 4 + 2 * word(2);
            let first = word(buckets + bucket);
            if first == 0 {
                return 0..0;
            }
            let is_last = |index: &usize| word(buckets + word(0) + index - word(1)) & 1 != 0;
            first..(first..).find(is_last).map_or(first, |last| last + 1)
        }
    }

    fn bucket_count(&self) -> usize {
        // SAFETY: the count is the table's first word.
        unsafe { self.gnu_hash.as_ref() }.map_or(0, |&count| count as usize)
    }

    /// The indices that an object without a GNU hash table has. They are few enough to search.
    fn unhashed(&self) -> Range<usize> {
        // SAFETY: one of the two tables exists, and the second word of System V's counts the symbols.
        0..if self.gnu_hash.is_null() { unsafe { self.sysv_hash.add(1).read() as usize } } else { 0 }
    }

    fn definitions_among(&self, indices: impl Iterator<Item = usize>) -> impl Iterator<Item = Symbol<'_>> {
        indices.map(|index| Symbol { table: self, index }).filter(|symbol| symbol.entry().st_shndx != 0)
    }

    /// Every symbol that the object defines.
    pub(crate) fn definitions(&self) -> impl Iterator<Item = Symbol<'_>> {
        let hashed = (0..self.bucket_count()).flat_map(|bucket| self.chain(bucket));
        self.definitions_among(hashed.chain(self.unhashed()))
    }

    /// The definitions of one name, in all its versions.
    pub(crate) fn versions_of(&self, name: &CStr) -> impl Iterator<Item = Symbol<'_>> {
        let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, step) as usize;
        let bucket = hash.checked_rem(self.bucket_count());
        let candidates = bucket.map_or_else(|| self.unhashed(), |bucket| self.chain(bucket));
        self.definitions_among(candidates).filter(|symbol| symbol.is_named(name))
    }

    pub(crate) fn defines(&self, name: &CStr) -> bool {
        self.versions_of(name).next().is_some()
    }

    fn address_of(&self, name: &CStr) -> Option<*mut c_void> {
        let symbol = self.versions_of(name).find(Symbol::is_default_version)?;
        let address = ptr::with_exposed_provenance_mut::<c_void>(symbol.address());
        if symbol.kind() != STT_GNU_IFUNC {
            return Some(address);
        }
        type Resolver = unsafe extern "C" fn(libc::c_ulong) -> *mut c_void;
        // SAFETY: such a symbol is a function that picks an implementation. AArch64's are given the hardware's
        // capabilities, and those of x86-64 ignore the argument.
        unsafe {
            let capabilities =
                if cfg!(target_arch = "aarch64") { libc::getauxval(libc::AT_HWCAP) } else { 0 };
            Some(std::mem::transmute::<*mut c_void, Resolver>(address)(capabilities))
        }
    }
}

/// One definition.
pub(crate) struct Symbol<'a> {
    table: &'a SymbolTable,
    index: usize,
}

impl Symbol<'_> {
    fn entry(&self) -> &Elf64_Sym {
        // SAFETY: the index came from the object's hash table.
        unsafe { &*self.table.symbols.add(self.index) }
    }

    fn kind(&self) -> u8 {
        self.entry().st_info & 0xf
    }

    fn name_start(&self) -> *const c_char {
        self.table.names.wrapping_add(self.entry().st_name as usize)
    }

    fn is_named(&self, name: &CStr) -> bool {
        let start = self.name_start().cast::<u8>();
        let mut wanted = name.to_bytes_with_nul().iter().enumerate();
        // SAFETY: the comparison stops at the first difference, which is at the string's NUL at the latest.
        wanted.all(|(index, &byte)| unsafe { start.add(index).read_volatile() } == byte)
    }

    fn is_default_version(&self) -> bool {
        let versions = self.table.versions;
        // SAFETY: an object that has versions has one for each symbol.
        versions.is_null() || unsafe { versions.add(self.index).read() } & VERSYM_HIDDEN == 0
    }

    pub(crate) fn name(&self) -> &CStr {
        // SAFETY: the name is a C string in the object's table of strings.
        unsafe { CStr::from_ptr(self.name_start()) }
    }

    /// Whether it is a function's own code, and not a resolver's.
    pub(crate) fn is_function(&self) -> bool {
        self.kind() == STT_FUNC
    }

    pub(crate) fn address(&self) -> usize {
        self.table.bias.wrapping_add(usize::try_from(self.entry().st_value).unwrap_or_default())
    }

    /// The word that holds its address, less the object's bias.
    pub(crate) fn value(&self) -> *mut u64 {
        // SAFETY: as in `entry`.
        unsafe { &raw mut (*self.table.symbols.add(self.index)).st_value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_symbol_of_libc_is_found_where_dlsym_finds_it() {
        const STT_TLS: u8 = 6;
        const SHN_ABS: u16 = 0xfff1;
        let mut tables = objects().filter_map(Object::symbols);
        let libc = tables.find(|table| table.defines(c"gnu_get_libc_version")).unwrap();
        let has_address =
            |symbol: &Symbol<'_>| symbol.kind() != STT_TLS && symbol.entry().st_shndx != SHN_ABS;
        let symbols = Vec::from_iter(libc.definitions().filter(has_address));
        assert!(symbols.len() > 2000);
        // SAFETY: the name is a C string.
        let handle = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_NOW) };
        for name in symbols.iter().filter(|symbol| symbol.is_default_version()).map(Symbol::name) {
            // SAFETY: the handle is open, and the name is a C string.
            let expected = unsafe { libc::dlsym(handle, name.as_ptr()) };
            assert_eq!(libc.address_of(name), Some(expected), "{name:?}");
        }
    }

    #[test]
    fn a_name_that_nothing_defines_is_not_found() {
        assert_eq!(next_definition(c"rea"), None);
        assert_eq!(first_definition(c"read_"), None);
        assert!(are_defined_together(&[c"malloc", c"free"]));
        assert!(!are_defined_together(&[c"malloc", c"_Unwind_Resume"]));
    }
}
