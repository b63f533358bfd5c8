//! A background job that shares the CPUs with a service, before, under and after a load.

use std::hint::black_box;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tasio_rig::Process;

use super::real::ServiceUnderTest;
use crate::cpus::CPUS;
use crate::statistics::median;

/// How often the job says how much it has done.
const REPORT: Duration = Duration::from_millis(50);

/// The job: a thread of arithmetic for each CPU. It prints its rounds a second.
pub(crate) fn work_for_ever() -> Result<()> {
    static ROUNDS: AtomicU64 = AtomicU64::new(0);
    for _ in CPUS.iter() {
        std::thread::spawn(|| {
            loop {
                (0..20_000u64).fold(1u64, |mixed, step| black_box(mixed.wrapping_mul(6_364_136_223) ^ step));
                ROUNDS.fetch_add(1, Relaxed);
            }
        });
    }
    loop {
        let began = Instant::now();
        std::thread::sleep(REPORT);
        println!("{}", ROUNDS.swap(0, Relaxed) as f64 / began.elapsed().as_secs_f64());
    }
}

fn allowed_cpus(job: &Process) -> Result<String> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", job.id()))?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    Ok(list.context("the job has no CPUs")?.trim().into())
}

/// Prints a row for each round. Each of its three phases takes `phase`.
pub(super) fn run(rate: f64, phase: Duration) -> Result<()> {
    let job = Process::start(Command::new(std::env::current_exe()?).arg("background-job"))?;
    let keys =
        format!("cores = {}\nscaling = {{ policy = 'consolidation', background = {} }}", CPUS[0], job.id());
    let mut rig = ServiceUnderTest::new(&keys)?;
    let rates = || job.stdout().lines().filter_map(|line| line.parse().ok()).collect::<Vec<f64>>();
    println!(
        "| Round | Its CPUs under load | Its throughput then | Its CPUs after | Back at 90% after, ms |\n|---|---|---|---|---|"
    );
    std::thread::sleep(phase / 2);
    for round in 1..=3 {
        let began = rates().len();
        std::thread::sleep(phase);
        let loaded = rates().len();
        rig.send_at(rate, phase)?;
        let ended = rates().len();
        let confined = allowed_cpus(&job)?;
        std::thread::sleep(phase);
        let rates = rates();
        ensure!(began < loaded && loaded < ended, "the job has not reported (give more --seconds)");
        let [alone, shared] = [began..loaded, loaded..ended].map(|span| median(rates[span].to_vec()));
        // The report that was under way as the load ended counts in full.
        let recovery =
            rates[ended..].windows(2).position(|pair| pair.iter().all(|&rate| rate >= 0.9 * alone));
        let recovery = recovery
            .map_or("never".into(), |reports| (REPORT.as_millis() * (reports as u128 + 1)).to_string());
        let percent = 100.0 * shared / alone;
        println!("| {round} | {confined} | {percent:.0}% | {} | {recovery} |", allowed_cpus(&job)?);
    }
    Ok(())
}
