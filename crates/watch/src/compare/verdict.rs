//! What a program's slices say, and whether that is more than noise.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;
use tasio_queues::stats::Moved;

use crate::names::{printable, short};

/// Fewer slices with traffic than this, either way, can differ by chance.
const MIN_SLICES: usize = 5;
/// A smaller ratio counts as none, however steady the slices are.
const MIN_RATIO: f64 = 1.03;
/// If the size of a message changes by more than this ratio, the figures for bytes are printed too.
const SIZE_RATIO: f64 = 1.2;

/// What one program did in the measured part of one slice.
#[derive(Clone, Copy, Default)]
pub(super) struct Slice {
    pub(super) length: Duration,
    pub(super) moved: Moved,
    pub(super) cpu: Duration,
    /// How many of its connections were accelerated at the end.
    pub(super) accelerated: usize,
    pub(super) has_takeovers: bool,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let Some(last) = values.len().checked_sub(1) else { return Self::default() };
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }
}

/// One figure, both ways.
#[derive(Clone, Copy, Serialize)]
struct Measure {
    off: Spread,
    on: Spread,
    /// With tasio on, to the same with it off.
    ratio: f64,
    is_within_noise: bool,
}

impl Measure {
    fn of(slices: &[Vec<Slice>; 2], figure: impl Fn(&Slice) -> f64) -> Self {
        let [off, on] = slices.each_ref().map(|slices| Spread::of(slices.iter().map(&figure)));
        let ratio = on.median / off.median;
        let is_apart = (on.min > off.max || on.max < off.min) && is_beyond(ratio, MIN_RATIO);
        Self { off, on, ratio, is_within_noise: !is_apart }
    }

    /// Whether tasio makes it larger, if it makes a difference.
    fn has_grown(self) -> Option<bool> {
        (!self.is_within_noise).then_some(self.ratio > 1.0)
    }
}

fn is_beyond(ratio: f64, limit: f64) -> bool {
    ratio.max(ratio.recip()) >= limit
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Faster,
    Slower,
    LessCpu,
    MoreCpu,
    NoDifference,
    TooLittleTraffic,
}

#[derive(Serialize)]
pub(super) struct Comparison {
    process: String,
    user: u32,
    verdict: Verdict,
    /// The most of its connections that were accelerated at once.
    accelerated: usize,
    messages_per_second: Measure,
    cpu_us_per_message: Measure,
    bytes_per_second: Measure,
    cpu_us_per_kib: Measure,
    #[serde(skip)]
    is_switchable: bool,
}

impl Comparison {
    /// The slices are those with tasio off, and those with it on. It is `None` for a program that moved nothing.
    pub(super) fn new(process: String, user: u32, slices: &[Vec<Slice>; 2]) -> Option<Self> {
        let busy = slices
            .each_ref()
            .map(|all| Vec::from_iter(all.iter().copied().filter(|it| it.moved.bytes() != 0)));
        let micros = |slice: &Slice| slice.cpu.as_secs_f64() * 1e6;
        let mut measures = [
            Measure::of(&busy, |it| it.moved.messages() as f64 / it.length.as_secs_f64()),
            Measure::of(&busy, |it| micros(it) / it.moved.messages() as f64),
            Measure::of(&busy, |it| it.moved.bytes() as f64 / it.length.as_secs_f64()),
            Measure::of(&busy, |it| micros(it) * 1024.0 / it.moved.bytes() as f64),
        ];
        let counts = |way: usize| slices[way].iter().map(|slice| slice.accelerated);
        let accelerated = counts(1).max().unwrap_or(0);
        // What changes with the switch in a program whose connections do not is the doing of its neighbours.
        let is_switchable =
            accelerated > counts(0).min().unwrap_or(0) || slices[1].iter().any(|it| it.has_takeovers);
        let has_enough = busy.iter().all(|slices| slices.len() >= MIN_SLICES);
        measures.iter_mut().for_each(|measure| measure.is_within_noise |= !has_enough);
        let [messages_per_second, cpu_us_per_message, bytes_per_second, cpu_us_per_kib] = measures;
        // The same work can take more calls one way than the other, and never more bytes.
        let verdict = match (bytes_per_second.has_grown(), cpu_us_per_kib.has_grown()) {
            _ if !has_enough => Verdict::TooLittleTraffic,
            _ if !is_switchable => Verdict::NoDifference,
            (Some(true), _) => Verdict::Faster,
            (Some(false), _) => Verdict::Slower,
            (None, Some(false)) => Verdict::LessCpu,
            (None, Some(true)) => Verdict::MoreCpu,
            (None, None) => Verdict::NoDifference,
        };
        busy.iter().any(|slices| !slices.is_empty()).then_some(Self {
            process,
            user,
            verdict,
            accelerated,
            messages_per_second,
            cpu_us_per_message,
            bytes_per_second,
            cpu_us_per_kib,
            is_switchable,
        })
    }
}

impl Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (speed, cpu) = (self.bytes_per_second.ratio, self.cpu_us_per_kib.ratio);
        write!(out, "{} (user {}): ", printable(&self.process), self.user)?;
        match self.verdict {
            Verdict::TooLittleTraffic => {
                return write!(out, "it was idle too often to tell; try more --seconds");
            }
            Verdict::Faster => writeln!(out, "{speed:.2} times as fast with tasio"),
            Verdict::Slower => writeln!(out, "slower with tasio, at {speed:.2} of the kernel's speed"),
            Verdict::LessCpu | Verdict::MoreCpu => {
                writeln!(out, "as fast with tasio, in {cpu:.2} times the CPU time")
            }
            Verdict::NoDifference if self.is_switchable => writeln!(out, "no difference beyond the noise"),
            Verdict::NoDifference => {
                writeln!(
                    out,
                    "no difference of its own: the switch moved none of its connections, and `tasio doctor --pid` says why"
                )
            }
        }?;
        write!(out, "  {:17}{:24}{:24}on/off", "", "off (range)", "on (range)")?;
        let micros =
            |value: f64| format!("{value:.*}", if value < 9.995 { 2 } else { usize::from(value < 99.95) });
        let rows: [(_, _, &dyn Fn(f64) -> String); 4] = [
            ("messages/s", self.messages_per_second, &short),
            ("CPU us/message", self.cpu_us_per_message, &micros),
            ("bytes/s", self.bytes_per_second, &short),
            ("CPU us/KiB", self.cpu_us_per_kib, &micros),
        ];
        let count = if is_beyond(speed / self.messages_per_second.ratio, SIZE_RATIO) { 4 } else { 2 };
        rows.into_iter().take(count).try_for_each(|(name, measure, show)| {
            let [off, on] = [measure.off, measure.on]
                .map(|it| format!("{} ({}-{})", show(it.median), show(it.min), show(it.max)));
            let noise = if measure.is_within_noise { "  within the noise" } else { "" };
            write!(out, "\n  {name:17}{off:24}{on:24}{:.2}{noise}", measure.ratio)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each way has its messages in each slice, the milliseconds of CPU time in each, and its accelerated connections.
    fn verdict(ways: [(&[u64], u64, usize); 2]) -> Option<Verdict> {
        let slices = ways.map(|(counts, millis, accelerated)| {
            Vec::from_iter(counts.iter().map(|&count| Slice {
                length: Duration::from_secs(1),
                moved: Moved { messages_sent: count, bytes_sent: 10 * count, ..Moved::default() },
                cpu: Duration::from_millis(millis),
                accelerated,
                has_takeovers: false,
            }))
        });
        Comparison::new("a".into(), 0, &slices).map(|found| found.verdict)
    }

    #[test]
    fn a_difference_counts_only_if_every_slice_shows_it_and_the_switch_moved_a_connection() {
        let (low, high) = (&[100, 110, 90, 105, 95, 100][..], &[200, 210, 190, 205, 195, 200][..]);
        for (ways, expected) in [
            ([(low, 9, 0), (high, 9, 1)], Verdict::Faster),
            ([(high, 9, 0), (low, 9, 1)], Verdict::Slower),
            ([(low, 9, 0), (low, 3, 1)], Verdict::LessCpu),
            ([(low, 3, 0), (low, 9, 1)], Verdict::MoreCpu),
            ([(low, 9, 0), (&[200, 210, 105, 205, 195, 200], 9, 1)], Verdict::NoDifference),
            ([(&[100; 6], 9, 0), (&[101; 6], 9, 1)], Verdict::NoDifference),
            ([(low, 9, 0), (high, 9, 0)], Verdict::NoDifference),
            ([(low, 9, 4), (high, 9, 4)], Verdict::NoDifference),
            ([(low, 9, 0), (&[0, 0, 200, 200, 200, 200], 9, 1)], Verdict::TooLittleTraffic),
        ] {
            assert_eq!(verdict(ways), Some(expected), "{ways:?}");
        }
        assert_eq!(verdict([(&[0; 6], 9, 0), (&[], 9, 0)]), None);
    }
}
