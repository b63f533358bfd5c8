//! Summaries of repeated measurements.

use serde::Serialize;

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// The median of the rounds' ratios, and their range.
pub(crate) fn ratio_cell(ratios: impl IntoIterator<Item = f64>) -> String {
    let Spread { median, least, most } = Spread::of(ratios).expect("there is a round");
    format!("{median:.2} ({least:.2}–{most:.2})")
}

/// A figure over several rounds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Spread {
    pub(crate) median: f64,
    pub(crate) least: f64,
    pub(crate) most: f64,
}

impl Spread {
    pub(crate) fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Some(Self { least: *values.first()?, most: *values.last()?, median: median(values) })
    }
}
