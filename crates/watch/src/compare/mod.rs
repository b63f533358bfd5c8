//! `tasio compare`: switches tasio off and on under live traffic, and measures each program both ways.
//!
//! The service holds the switch only for as long as this process stays connected, so no way of ending leaves it changed.

mod verdict;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tasio_queues::control::{Refusal, Reply, Request};
use tasio_service::Error;

use self::verdict::{Comparison, Slice};
use crate::Observer;
use crate::names::ascii_json;
use crate::snapshot::{ProcessEntry, Snapshot};

/// With six slices each way, chance alone keeps the two ranges apart once in about 460 runs.
const SLICES: u32 = 12;

const ACTION: &str = "compare";

/// A program is all the processes of one name and user.
type Program = (String, u32);

/// The counts and the CPU times at one moment.
struct Sample {
    snapshot: Snapshot,
    taken: Instant,
    cpu: HashMap<u32, Duration>,
}

impl Sample {
    fn take(service: &Observer) -> Result<Self, Error> {
        let snapshot = service.processes()?;
        let pids = snapshot.processes.iter().filter_map(|process| process.owner.pid);
        let cpu = pids.chain(snapshot.pid()).filter_map(|pid| Some((pid, cpu_time(pid)?))).collect();
        Ok(Self { snapshot, taken: Instant::now(), cpu })
    }

    fn cpu_since(&self, before: &Self, pid: Option<u32>) -> Option<Duration> {
        Some(self.cpu.get(&pid?)?.saturating_sub(*before.cpu.get(&pid?)?))
    }

    /// What each program has done since `before`, in those of its processes that were there throughout.
    fn since(&self, before: &Self) -> BTreeMap<Program, Slice> {
        let earlier = HashMap::<_, _>::from_iter(before.snapshot.processes.iter().map(|it| (it.client, it)));
        let mut programs = BTreeMap::<_, Slice>::new();
        for ProcessEntry { client, owner, moved, accelerated, changes } in &self.snapshot.processes {
            let Some((earlier, cpu)) = earlier.get(client).zip(self.cpu_since(before, owner.pid)) else {
                continue;
            };
            let slice = programs.entry((owner.process.clone().unwrap_or_default(), owner.user)).or_default();
            slice.length = self.taken - before.taken;
            slice.moved.add(moved.since(earlier.moved));
            slice.cpu += cpu;
            slice.accelerated += accelerated;
            slice.has_takeovers |= changes.takeovers != earlier.changes.takeovers;
        }
        // The service's time is divided by the programs' messages, if all of them can be seen.
        let service = self.cpu_since(before, self.snapshot.pid()).filter(|_| self.snapshot.has_every_user);
        let all = programs.values().map(|slice| slice.moved.messages() as f64).sum::<f64>().max(1.0);
        for slice in programs.values_mut() {
            slice.cpu += service.unwrap_or_default().mul_f64(slice.moved.messages() as f64 / all);
        }
        programs
    }
}

fn cpu_time(pid: u32) -> Option<Duration> {
    clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).and_then(|clock| clock.now()).ok().map(Into::into)
}

fn hold_switch(service: &Observer, is_on: bool) -> Result<(), Error> {
    match service.order(Request::TrySwitch(is_on)) {
        Ok(Reply::Done) => Ok(()),
        Ok(Reply::Refused(Refusal::Backlog)) => {
            Err(Error::new(ACTION, "another `tasio compare` is running", "wait for it to end"))
        }
        _ => Err(interrupted()),
    }
}

fn interrupted() -> Error {
    let cause = "the service has stopped or is of another release, or someone has run `tasio on` or `off`";
    Error::new(ACTION, cause, "check it with `tasio doctor`, and run this again")
}

/// Measures for about this long, and prints the result.
pub fn run(service: &Observer, length: Duration, json: bool) -> Result<(), Error> {
    let snapshot = service.processes()?;
    if !service.can_name(&snapshot) {
        return Err(Error::new(ACTION, "the service is in another pid namespace", "run this on its host"));
    } else if snapshot.processes.is_empty() {
        let remedy = "start one with `tasio run` or `tasio enable`; only root sees every user's";
        return Err(Error::new(ACTION, "you have no program under tasio", remedy));
    }
    let mut slices = BTreeMap::<Program, [Vec<Slice>; 2]>::new();
    for index in 0..SLICES {
        let is_on = index % 2 == 1;
        hold_switch(service, is_on)?;
        if is_on && *service.processes().map_err(|_| interrupted())?.total("switched_off") == true {
            return Err(Error::new(
                ACTION,
                "tasio has been switched off for every user",
                "ask root to run `tasio on`",
            ));
        }
        show_progress(&format!(
            "slice {} of {SLICES}: tasio is {}",
            index + 1,
            if is_on { "on" } else { "off" }
        ));
        // Connections change their paths in the first half, which is not measured.
        let after_half = || {
            std::thread::sleep(length / SLICES / 2);
            Sample::take(service).map_err(|_| interrupted())
        };
        let before = after_half()?;
        for (program, slice) in after_half()?.since(&before) {
            slices.entry(program).or_default()[usize::from(is_on)].push(slice);
        }
    }
    show_progress("");
    let programs = Vec::from_iter(
        slices.into_iter().filter_map(|((name, user), slices)| Comparison::new(name, user, &slices)),
    );
    let text = if json {
        let report = serde_json::json!({"seconds": length.as_secs(), "slices": SLICES, "programs": programs});
        ascii_json(&report.to_string())
    } else if programs.is_empty() {
        "No program under tasio moved any bytes over TCP, so there was nothing to compare.".into()
    } else {
        Vec::from_iter(programs.iter().map(ToString::to_string)).join("\n\n")
    };
    writeln!(io::stdout(), "{text}")
        .map_err(|error| Error::new("print the result", error.kind(), "check where the output goes"))
}

/// A terminal has one line for it, which the empty text clears.
fn show_progress(text: &str) {
    let mut out = io::stderr();
    let _ = match text {
        _ if out.is_terminal() => write!(out, "\r\x1b[K{text}"),
        "" => Ok(()),
        _ => writeln!(out, "tasio: {text}"),
    };
}
