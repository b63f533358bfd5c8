//! Random sequences of socket calls give the same results under tasio as on the kernel.

use std::collections::HashMap;

use crate::rig::{Host, Launch, Stack};

/// The seeds are always the same, unless `TASIO_FIRST_SEED` moves them.
pub(crate) fn first_seed() -> u32 {
    std::env::var("TASIO_FIRST_SEED").map_or(1, |seed| seed.parse().expect("TASIO_FIRST_SEED is a number"))
}

fn by_seed(transcript: &str) -> Vec<String> {
    let lines: Vec<_> = transcript.lines().collect();
    lines.split_inclusive(|line| line.contains(".end ")).map(|lines| lines.join("\n")).collect()
}

/// The first line that tasio gets wrong, with those that led to it.
///
/// Edges follow ` ~`. tasio may report more of them than Linux, and may leave out one with no news:
/// no event that the item's last edge lacked, and no chance of new data.
fn difference(linux: &str, tasio: &str) -> Option<String> {
    let (mut seen, mut ours) = (HashMap::new(), tasio.lines());
    for (number, line) in linux.lines().enumerate() {
        let found = ours.next().unwrap_or_default();
        let (mut expected, mut given) = (line.split(" ~"), found.split(" ~"));
        let is_news = |edge: &&str| {
            let (item, mask) = edge.split_once(':').unwrap();
            let mask = i32::from_str_radix(mask, 16).unwrap();
            let last = seen.insert(item.to_string(), mask).unwrap_or(0);
            mask & !last != 0 || mask & (libc::EPOLLIN | libc::EPOLLHUP) == libc::EPOLLIN
        };
        if expected.next() != given.next()
            || expected.filter(is_news).any(|edge| !given.clone().any(|own| own == edge))
        {
            let before = linux.lines().take(number).collect::<Vec<_>>().join("\n");
            return Some(format!(
                "{before}\nthe first difference, at SEED.STEP:\nLinux: {line}\ntasio: {found}"
            ));
        }
    }
    None
}

struct Trial {
    host: Host,
    program: String,
}

impl Trial {
    fn on(stack: Stack) -> Option<Self> {
        let host = Host::on(stack)?;
        Some(Self { program: host.compile("programs/random_calls.c"), host })
    }

    fn linux(&self, first: u32, seeds: u32) -> Vec<String> {
        let transcripts = by_seed(&self.host.plain(&format!("{} {first} {seeds}", self.program)).succeed());
        assert!(transcripts.iter().all(|transcript| transcript.ends_with(".end status 0")));
        transcripts
    }

    /// Checks some seeds with the first of the pauses, and any that differ again with the next.
    fn check(&self, first: u32, seeds: u32, pauses: &[u32]) {
        let ours =
            by_seed(&self.host.program(&format!("{} {first} {seeds} {}", self.program, pauses[0])).succeed());
        assert_eq!(ours.len(), seeds as usize);
        for ((seed, linux), ours) in (first..).zip(self.linux(first, seeds)).zip(ours) {
            // On a busy machine the kernel's timers may fire, so it gets a second turn.
            match difference(&linux, &ours).and_then(|_| difference(&self.linux(seed, 1)[0], &ours)) {
                Some(_) if pauses.len() > 1 => self.check(seed, 1, &pauses[1..]),
                Some(difference) => panic!("{difference}\n(repeat it with TASIO_FIRST_SEED={seed})"),
                None => {}
            }
        }
    }
}

#[test]
fn spliced_connections_match_linux_call_for_call() {
    let Some(trial) = Trial::on(Stack::Spliced) else { return };
    for first in (first_seed()..).step_by(50).take(10) {
        trial.check(first, 50, &[0, 10_000]);
    }
    assert!(trial.host.counter("/connections/spliced") > 4000);
}

#[test]
fn ten_thousand_forced_switches_lose_no_byte_and_never_stall() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let program = host.compile("programs/switches.c");
    for seed in (first_seed()..).take_while(|_| host.counter("/connections/spliced") < 10_000) {
        host.program(&format!("{program} {seed} 1000")).succeed();
    }
}

#[test]
fn unspliced_connections_match_linux_once_they_settle() {
    let Some(trial) = Trial::on(Stack::Unspliced) else { return };
    // Nearly all of the time goes in pauses, so many run at once.
    std::thread::scope(|scope| {
        for first in (first_seed()..).step_by(8).take(8) {
            let trial = &trial;
            scope.spawn(move || trial.check(first, 8, &[2_000, 10_000, 50_000, 200_000]));
        }
    });
    assert!(trial.host.counter("/connections/connected") > 500);
}

#[test]
fn only_spare_edges_are_forgiven() {
    assert!(difference("1.0 wait ~7:1", "1.0 wait ~6:4 ~7:1").is_none());
    assert!(difference("1.0 wait ~7:4\n1.1 wait ~7:4", "1.0 wait ~7:4\n1.1 wait").is_none());
    assert!(difference("1.0 wait ~7:1\n1.1 wait ~7:1", "1.0 wait ~7:1\n1.1 wait").is_some());
    assert!(difference("1.0 wait ~7:4", "1.0 wait").is_some());
    assert!(difference("1.0 wait", "1.0 wait 7:1").is_some());
    assert!(difference("1.0 read = 0\n1.1 read = 0", "1.0 read = 0").is_some());
}
