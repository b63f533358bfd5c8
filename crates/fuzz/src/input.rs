//! An input, read as a series of choices, and the trace of what came of them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};

pub(crate) static TRACING: AtomicBool = AtomicBool::new(false);

/// Makes the targets print each step, to explain a finding.
pub fn set_tracing(on: bool) {
    TRACING.store(on, Ordering::Relaxed);
}

macro_rules! trace {
    ($($message:tt)*) => {
        if $crate::input::TRACING.load(std::sync::atomic::Ordering::Relaxed) {
            eprintln!($($message)*);
        }
    };
}
pub(crate) use trace;

/// Once it has run out, every choice is the first and the tamest.
pub(crate) struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub(crate) fn below(&mut self, bound: u32) -> u32 {
        self.0.int_in_range(0..=bound - 1).unwrap_or(0)
    }

    /// A place among `len` things, of which there must be some.
    pub(crate) fn index(&mut self, len: usize) -> usize {
        self.0.choose_index(len).expect("something to choose")
    }

    pub(crate) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())].clone()
    }

    /// One of some things, if there are any.
    pub(crate) fn among<'t, T>(&mut self, things: &'t [T]) -> Option<&'t T> {
        self.0.choose(things).ok()
    }

    pub(crate) fn percent(&mut self, chance: u32) -> bool {
        u32::from(self.any::<u8>()) * 100 / 256 >= 100 - chance
    }

    pub(crate) fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.index(most + 1).min(self.0.len());
        self.0.bytes(len).unwrap_or_default()
    }

    /// What to add to a right number, wrapping. It is usually nothing, or little.
    pub(crate) fn error(&mut self) -> u32 {
        let small = |input: &mut Self| i32::from(input.any::<i8>()).cast_unsigned();
        match self.below(32) {
            0..24 => 0,
            24 | 25 => 1,
            26 => u32::MAX,
            27 => small(self),
            28 | 29 => i32::from(self.any::<i16>()).cast_unsigned(),
            30 => small(self).wrapping_add(1 << 31),
            _ => self.any(),
        }
    }

    /// From less than a round trip to more than the longest timeout.
    pub(crate) fn time(&mut self) -> Duration {
        let micros = [1, 20, 20, 100, 100, 1000, 1000, 5000, 40_000, 250_000, 1_100_000];
        let unit = if self.percent(4) { 20_000_000 } else { self.pick(&micros) };
        Duration::from_micros(unit) * (4 + self.below(24)) / 4
    }
}
