//! Keeps spinning from using up a cgroup's CPU quota.
//!
//! The kernel stops a whole group for the rest of its period once the quota has gone, which costs far more than any spin
//! saves. So threads spin only while the group, with all its processes, uses well under its quota.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};

/// The share of a quota that spinning may bring a group up to. The rest is for a sudden rise in the load.
const USABLE_SHARE: f64 = 0.7;

/// How much of one period's quota a group that has been idle may spin away on top of that share.
const BURST_SHARE: f64 = 0.1;

/// How often a group's usage is read while its threads spin. That takes about 1% of this time.
const USAGE_GAP: Duration = Duration::from_millis(2);

/// How often the quotas are read again, since they change and processes are moved.
const QUOTA_GAP: Duration = Duration::from_secs(1);

static QUOTAS: Mutex<Option<Quotas>> = Mutex::new(None);
static IS_STOPPED: AtomicBool = AtomicBool::new(false);

/// Precedes a seccomp filter, which may kill for the calls that read a quota. No thread spins afterwards.
pub fn stop_reading_quotas() {
    IS_STOPPED.store(true, SeqCst);
    let began = Instant::now();
    // A thread that a `fork` left behind never lets go.
    while QUOTAS.try_lock().is_err() && began.elapsed() < QUOTA_GAP {
        rustix::thread::sched_yield();
    }
}

/// Whether threads may spin, and when to ask again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Verdict {
    pub(crate) may_spin: bool,
    pub(crate) until: Instant,
}

#[cold]
pub(crate) fn verdict(now: Instant) -> Verdict {
    // The holder may be the thread that this signal handler interrupted, or one that a `fork` left behind.
    let Ok(mut quotas) = QUOTAS.try_lock() else { return Verdict { may_spin: false, until: now } };
    if IS_STOPPED.load(SeqCst) {
        return Verdict { may_spin: false, until: now + QUOTA_GAP };
    }
    quotas.get_or_insert_with(|| Quotas::new(Path::new("/"), now)).verdict(now)
}

/// The quotas of this process's cgroup, and of those above it.
struct Quotas {
    root: &'static Path,
    groups: Vec<Group>,
    read_at: Instant,
    last: Verdict,
}

impl Quotas {
    fn new(root: &'static Path, now: Instant) -> Self {
        let groups = limited_groups(root).unwrap_or_default();
        Self { root, groups, read_at: now, last: Verdict { may_spin: false, until: now } }
    }

    fn verdict(&mut self, now: Instant) -> Verdict {
        if now < self.last.until {
            return self.last;
        }
        if now - self.read_at >= QUOTA_GAP {
            self.read_at = now;
            // A process that has changed its root keeps the quotas that it knew.
            let is_known =
                |new: &Vec<Group>| new.iter().map(|it| &it.quota).eq(self.groups.iter().map(|it| &it.quota));
            if let Some(changed) = limited_groups(self.root).filter(|new| !is_known(new)) {
                self.groups = changed;
            }
        }
        self.last = match self.groups.iter_mut().map(|group| group.time_to_recover(now)).max() {
            None => Verdict { may_spin: true, until: self.read_at + QUOTA_GAP },
            Some(rest) => Verdict { may_spin: rest.is_zero(), until: now + rest.max(USAGE_GAP) },
        };
        self.last
    }
}

/// A cgroup may use `time` of CPU in each `period`.
#[derive(PartialEq)]
struct Quota {
    directory: PathBuf,
    time: Duration,
    period: Duration,
}

impl Quota {
    fn read(directory: &Path) -> Option<Self> {
        let read = |name| read_small_file(&directory.join(name));
        let text =
            read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
        // A group with no quota has `max` or -1 for its time.
        let mut times = text.split_whitespace().map(|word| word.parse().ok().filter(|&micros| micros != 0));
        let mut next = || times.next()?.map(Duration::from_micros);
        Some(Self { time: next()?, period: next()?, directory: directory.to_owned() })
    }

    /// The CPU time that the group has used. Version 1 tells that only if `cpuacct` is mounted with `cpu`.
    fn usage(&self) -> Option<Duration> {
        let read = |name| read_small_file(&self.directory.join(name));
        let in_version_1 = || read("cpuacct.usage")?.trim().parse().ok().map(Duration::from_nanos);
        let in_version_2 = || {
            let stat = read("cpu.stat")?;
            stat.lines()
                .find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok())
                .map(Duration::from_micros)
        };
        in_version_1().or_else(in_version_2)
    }
}

/// A token bucket that fills at the usable share of a quota, and is emptied by all that the group does.
struct Group {
    quota: Quota,
    /// In seconds of CPU time. It is negative while the group is over its share.
    allowance: f64,
    /// When the group's usage was last read, and what it was.
    last: Option<(Instant, Duration)>,
}

impl Group {
    /// How long the group must go without spinning to be within its share again.
    fn time_to_recover(&mut self, now: Instant) -> Duration {
        let Some(usage) = self.quota.usage() else { return QUOTA_GAP };
        let Some((then, usage_then)) = self.last.replace((now, usage)) else { return USAGE_GAP };
        let time = self.quota.time.as_secs_f64();
        let rate = USABLE_SHARE * time / self.quota.period.as_secs_f64();
        let earned = rate * (now - then).as_secs_f64() - usage.saturating_sub(usage_then).as_secs_f64();
        self.allowance = (self.allowance + earned).clamp(-time, BURST_SHARE * time);
        Duration::from_secs_f64((-self.allowance / rate).max(0.0))
    }
}

/// The groups that have a quota, from the process's own upwards. A container may see its own group as the top.
fn limited_groups(root: &Path) -> Option<Vec<Group>> {
    let memberships = read_small_file(&root.join("proc/self/cgroup"))?;
    let in_hierarchy = |controller: &str| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some((controller.to_owned(), path))
        })
    };
    let (mount, path) = in_hierarchy("cpu").or_else(|| in_hierarchy(""))?;
    let top = root.join("sys/fs/cgroup").join(mount);
    let quotas = Path::new(path).ancestors().filter_map(|group| Quota::read(&top.join(group)));
    rustix::fs::stat(&top)
        .is_ok()
        .then(|| quotas.map(|quota| Group { quota, allowance: 0.0, last: None }).collect())
}

/// This goes past libc, whose calls are cancellation points.
fn read_small_file(path: &Path) -> Option<String> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut bytes = Vec::with_capacity(4096);
    rustix::io::pread(file, spare_capacity(&mut bytes), 0).ok()?;
    String::from_utf8(bytes).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(1);

    /// A file system with these files, and a virtual clock.
    struct Machine {
        _directory: tempfile::TempDir,
        quotas: Quotas,
        now: Instant,
        usage: Duration,
    }

    impl Machine {
        fn new(files: &[(&str, &str)]) -> Self {
            let directory = tempfile::tempdir().unwrap();
            let root = Box::leak(directory.path().into());
            for (name, text) in files {
                write(root, name, text);
            }
            let now = Instant::now();
            Self { _directory: directory, quotas: Quotas::new(root, now), now, usage: Duration::ZERO }
        }

        /// Runs a thread whose work takes `load` of a CPU, and which spins for the rest whenever it may. Gives the
        /// milliseconds of CPU time in each of 20 periods.
        fn run(&mut self, load: f64, counter: &str, format: fn(Duration) -> String) -> Vec<u128> {
            let mut period = || {
                let before = self.usage;
                for _ in 0..100 {
                    write(self.quotas.root, counter, &format(self.usage));
                    self.usage +=
                        if self.quotas.verdict(self.now).may_spin { STEP } else { STEP.mul_f64(load) };
                    self.now += STEP;
                }
                (self.usage - before).as_millis()
            };
            (0..20).map(|_| period()).collect()
        }

        fn run_in_version_2(&mut self, load: f64) -> Vec<u128> {
            let format = |usage: Duration| format!("usage_usec {}\nuser_usec 1\n", usage.as_micros());
            self.run(load, "sys/fs/cgroup/pod/cpu.stat", format)
        }
    }

    fn write(root: &Path, name: &str, text: &str) {
        let path = root.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    fn pod(quota: &str) -> Machine {
        Machine::new(&[
            ("proc/self/cgroup", "0::/pod/server\n"),
            ("sys/fs/cgroup/pod/cpu.max", quota),
            ("sys/fs/cgroup/pod/server/cpu.max", "max 100000\n"),
        ])
    }

    #[test]
    fn spinning_takes_part_of_what_the_work_leaves_of_a_parents_quota() {
        let periods = pod("50000 100000\n").run_in_version_2(0.1);
        assert!(periods.iter().all(|used| (30..45).contains(used)), "{periods:?}");
    }

    #[test]
    fn work_that_nearly_fills_the_quota_gets_no_spinning() {
        assert_eq!(pod("50000 100000\n").run_in_version_2(0.48), [48; 20]);
    }

    #[test]
    fn a_quota_that_is_out_of_reach_or_absent_costs_nothing() {
        for quota in ["400000 100000\n", "max 100000\n"] {
            assert_eq!(pod(quota).run_in_version_2(0.1)[1..], [100; 19]);
        }
    }

    #[test]
    fn a_quota_that_is_set_later_is_obeyed() {
        let mut machine = pod("max 100000\n");
        machine.run_in_version_2(0.1);
        write(machine.quotas.root, "sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
        let periods = machine.run_in_version_2(0.1);
        assert!(periods[10..].iter().all(|&used| used < 45), "{periods:?}");
    }

    #[test]
    fn version_1_spins_only_if_it_tells_the_usage() {
        // Such a container sees its own group at the top, under the host's name for it.
        let container = || {
            Machine::new(&[
                ("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/\n"),
                ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"),
                ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"),
            ])
        };
        let format = |usage: Duration| format!("{}\n", usage.as_nanos());
        let periods = container().run(0.1, "sys/fs/cgroup/cpu/cpuacct.usage", format);
        assert!(periods.iter().all(|used| (30..45).contains(used)), "{periods:?}");
        assert_eq!(container().run(0.1, "elsewhere", format), [10; 20]);
    }
}
