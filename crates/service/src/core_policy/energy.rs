//! Sets the CPUs' frequency through cpufreq, by closing its two limits on it. That works under any governor.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use tasio_slowpath::Allotment;

use super::Enforcer;
use crate::Error;

pub(super) const CPUS: &str = "/sys/devices/system/cpu";

/// How many speeds are used. Each takes the controller a few ticks to pass.
const STEPS: u32 = 6;

/// One CPU's directory, and its limits as they were found, in kHz.
struct Cpu {
    directory: PathBuf,
    least: u32,
    most: u32,
}

pub(super) struct Energy {
    cpus: Vec<Cpu>,
    speed: Option<u32>,
    has_warned: bool,
}

impl Cpu {
    fn open(directory: PathBuf) -> io::Result<Self> {
        let read = |name| fs::read_to_string(directory.join(name))?.trim().parse().map_err(io::Error::other);
        let cpu = Self { least: read("scaling_min_freq")?, most: read("scaling_max_freq")?, directory };
        cpu.limit(cpu.least, cpu.most)?;
        Ok(cpu)
    }

    /// Some kernels refuse limits that cross, so the lower one is put out of the way first.
    fn limit(&self, least: u32, most: u32) -> io::Result<()> {
        let write = |name, speed: u32| fs::write(self.directory.join(name), speed.to_string());
        write("scaling_min_freq", self.least)?;
        write("scaling_max_freq", most)?;
        write("scaling_min_freq", least)
    }
}

impl Energy {
    /// Gives the speeds too. They lie within the limits that are in force, and the kernel rounds them.
    pub(super) fn new(root: &Path, cpus: &[usize]) -> Result<(Self, Vec<u32>), Error> {
        let open = |cpu| {
            Cpu::open(root.join(format!("cpu{cpu}/cpufreq"))).map_err(|error| {
                let action = format!("set the frequency of CPU {cpu}");
                let remedy = "only the number of cores will follow the load";
                match error.kind() {
                    io::ErrorKind::NotFound => Error::new(action, "it has no cpufreq driver", remedy),
                    _ => Error::new(action, format!("cpufreq: {error}; writing there takes root"), remedy),
                }
            })
        };
        let cpus: Vec<_> = cpus.iter().map(open).collect::<Result<_, _>>()?;
        let least = cpus.iter().map(|cpu| cpu.least).min().unwrap_or(0);
        let most = cpus.iter().map(|cpu| cpu.most).fold(least, u32::max);
        let mut speeds: Vec<_> =
            (0..STEPS).rev().map(|step| most - (most - least) * step / (STEPS - 1)).collect();
        speeds.dedup();
        Ok((Self { cpus, speed: None, has_warned: false }, speeds))
    }

    fn limit_all(&mut self, limits: impl Fn(&Cpu) -> (u32, u32)) {
        for cpu in &self.cpus {
            let (least, most) = limits(cpu);
            if let Err(error) = cpu.limit(least, most)
                && !std::mem::replace(&mut self.has_warned, true)
            {
                tracing::warn!("cannot set the frequency in {}: {error}", cpu.directory.display());
            }
        }
    }
}

impl Enforcer for Energy {
    fn enforce(&mut self, allotment: Allotment) {
        if let Some(speed) = allotment.speed.filter(|&speed| self.speed.replace(speed) != Some(speed)) {
            self.limit_all(|cpu| [speed.min(cpu.most).max(cpu.least); 2].into());
        }
    }
}

impl Drop for Energy {
    fn drop(&mut self) {
        self.limit_all(|cpu| (cpu.least, cpu.most));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cpu_is_held_at_the_speed_within_its_own_limits_and_then_given_those_back() {
        let root = tempfile::tempdir().unwrap();
        let file =
            |cpu: usize, limit: &str| root.path().join(format!("cpu{cpu}/cpufreq/scaling_{limit}_freq"));
        let found = [["1000", "3000"], ["1000", "2000"], ["800", "4000"]];
        for (cpu, [least, most]) in found.into_iter().enumerate() {
            fs::create_dir_all(file(cpu, "").parent().unwrap()).unwrap();
            fs::write(file(cpu, "min"), least).and(fs::write(file(cpu, "max"), most)).unwrap();
        }
        let limits =
            || [0, 1, 2].map(|cpu| ["min", "max"].map(|limit| fs::read_to_string(file(cpu, limit)).unwrap()));

        let (mut energy, speeds) = Energy::new(root.path(), &[0, 1]).unwrap();
        assert_eq!(speeds, [1000, 1400, 1800, 2200, 2600, 3000]);
        energy.enforce(Allotment { cores: 2, speed: Some(2600) });
        assert_eq!(limits(), [["2600", "2600"], ["2000", "2000"], found[2]]);
        drop(energy);
        assert_eq!(limits(), found);
        assert!(Energy::new(root.path(), &[3]).is_err_and(|error| error.to_string().contains("no cpufreq")));
    }
}
