//! The field `Range` (RFC 9110, 14).

use std::ops::Range;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Selection {
    Whole,
    Part(Range<u64>),
    /// All that was asked for lies past the end.
    Nothing,
}

/// Which of a file's `len` bytes to send. A server may ignore the field, and this one does if it is malformed or
/// asks for parts that do not join up.
pub(super) fn select(field: &str, len: u64) -> Selection {
    let members = field.split_once('=').filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"));
    let members = members.map_or("", |(_, members)| members).split(',').map(str::trim);
    let ranges = members.filter(|member| !member.is_empty()).map(|member| parse(member, len));
    let Some(mut ranges) = ranges.collect::<Option<Vec<_>>>().filter(|ranges| !ranges.is_empty()) else {
        return Selection::Whole;
    };
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    let Some(first) = ranges.first() else {
        // Players ask for all of a file as `0-`, and an empty one has no other way to be given.
        return if len == 0 { Selection::Whole } else { Selection::Nothing };
    };
    let end =
        ranges.iter().try_fold(first.end, |end, range| (range.start <= end).then(|| end.max(range.end)));
    end.map_or(Selection::Whole, |end| Selection::Part(first.start..end))
}

fn parse(member: &str, len: u64) -> Option<Range<u64>> {
    match member.split_once('-')? {
        ("", count) => Some(len.saturating_sub(number(count)?)..len),
        (first, "") => Some(number(first)?..len),
        (first, last) => {
            let first = number(first)?;
            let last = number(last)?;
            (first <= last).then(|| first..last.saturating_add(1).min(len))
        }
    }
}

/// One that is too large to hold is past the end of any file.
fn number(digits: &str) -> Option<u64> {
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| digits.parse().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::Selection::{Nothing, Part, Whole};
    use super::*;

    #[test]
    fn ranges_are_cut_to_the_file_and_odd_ones_are_ignored() {
        for (field, expected) in [
            ("bytes=0-0", Part(0..1)),
            ("BYTES=10-", Part(10..100)),
            ("bytes=-1", Part(99..100)),
            ("bytes=-500", Part(0..100)),
            ("bytes=99-99999999999999999999999", Part(99..100)),
            ("bytes=20-29, 10-19,,15-16", Part(10..30)),
            ("bytes=500-,3-4", Part(3..5)),
            ("bytes=100-", Nothing),
            ("bytes=-0", Nothing),
            ("bytes=99999999999999999999999-", Nothing),
            ("bytes=0-1,5-6", Whole),
            ("bytes=5-4", Whole),
            ("bytes=+1-2", Whole),
            ("bytes=-", Whole),
            ("bytes=", Whole),
            ("seconds=1-2", Whole),
        ] {
            assert_eq!(select(field, 100), expected, "{field}");
        }
        assert_eq!(select("bytes=0-", 0), Whole);
    }
}
