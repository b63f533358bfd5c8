//! Leaving spans out of core dumps.
//!
//! The kernel can dump core without running a handler, and serves no userfault while it does. It would write zeros
//! for absent pages, so a span is marked `MADV_DONTDUMP` for as long as it lasts. Filling the span takes that mark
//! off, so pages that the program has marked itself must never become one.

use crate::range::{Range, range_at};
use crate::sys::pages;

/// Marks as many of the first of `pages` as it can, and returns how many bytes that is. It stops at any that are
/// marked already. `is_one_mapping` gives `None` if it cannot tell.
///
/// Only `smaps` shows the mark, and is far too slow. But marking a mapping's first page splits the mapping
/// unless all of it had the mark before.
pub(super) fn leave_out(pages: &Range, mut is_one_mapping: impl FnMut(&Range) -> Option<bool>) -> usize {
    let mut rest = pages.clone();
    while let Some(mapping) = first_mapping(&rest, &mut is_one_mapping) {
        let first_page = pages::around(mapping.start);
        if pages::set_dumped(&first_page, false).is_err() || is_one_mapping(&mapping) != Some(false) {
            break;
        }
        if pages::set_dumped(&mapping, false).is_err() {
            return first_page.end - pages.start;
        }
        rest.start = mapping.end;
    }
    rest.start - pages.start
}

/// The part of `pages` that is in the same mapping as the first, if that is enough pages to split.
fn first_mapping(pages: &Range, is_one_mapping: &mut impl FnMut(&Range) -> Option<bool>) -> Option<Range> {
    let mut longest = pages::size();
    let mut too_long = pages.len() + pages::size();
    let mut len = pages.len();
    while len > longest {
        if is_one_mapping(&range_at(pages.start, len))? {
            longest = len;
        } else {
            too_long = len;
        }
        len = pages::round_down(longest.midpoint(too_long));
    }
    (longest > pages::size()).then(|| range_at(pages.start, longest))
}
