//! The `[scaling]` table: when cores are taken and given back, and who then gets them.

use std::num::NonZeroU8;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rustix::process::Pid;
use serde::Deserialize;
use tasio_slowpath::Scaling;

use super::file::{choose, joined, one};

/// Where a cgroup that is given by name is.
const CGROUPS: &str = "/sys/fs/cgroup";

/// The keys of `[scaling]`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct ScalingKeys {
    #[serde(alias = "add_below", deserialize_with = "joined")]
    add_below: Option<Idle>,
    #[serde(alias = "remove_above", deserialize_with = "joined")]
    remove_above: Option<Idle>,
    #[serde(deserialize_with = "joined")]
    delay: Option<Delay>,
    #[serde(deserialize_with = "one")]
    pub(crate) policy: Option<PolicyName>,
    #[serde(deserialize_with = "joined")]
    pub(crate) background: Option<Background>,
}

/// A number of idle cores.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Idle(f64);

impl FromStr for Idle {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cores = text.trim().parse().ok().filter(|cores| (0.0..=128.0).contains(cores));
        Ok(Self(cores.ok_or("give a number of idle cores, like 0.2 or 1.25")?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Delay(Duration);

impl FromStr for Delay {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = humantime::parse_duration(text.trim()).ok().filter(|time| !time.is_zero());
        Ok(Self(time.ok_or("give a time with its unit, like 300us or 1ms")?))
    }
}

/// What is done with what the service does not need.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PolicyName {
    Energy,
    Consolidation,
}

impl FromStr for PolicyName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose(text, [("energy", Self::Energy), ("consolidation", Self::Consolidation)])
    }
}

/// The job that gets the CPUs that the service does not need.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Background {
    /// With its descendants.
    Process(Pid),
    /// Likewise. This is its directory.
    Cgroup(PathBuf),
}

impl FromStr for Background {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, advice) = (text.trim(), "give a process id, or a cgroup like batch.slice");
        match text.parse::<i64>() {
            Ok(number) => {
                let pid = i32::try_from(number).ok().filter(|&pid| pid > 0).and_then(Pid::from_raw);
                Ok(Self::Process(pid.ok_or(advice)?))
            }
            // The kernel writes a cgroup's name with a leading slash, as in /proc/PID/cgroup.
            Err(_) if text.starts_with(CGROUPS) => Ok(Self::Cgroup(text.into())),
            Err(_) if text.trim_matches('/').is_empty() => Err(advice.into()),
            Err(_) => Ok(Self::Cgroup(PathBuf::from(CGROUPS).join(text.trim_start_matches('/')))),
        }
    }
}

impl ScalingKeys {
    pub(crate) fn thresholds(&self, cores: NonZeroU8, queues: u8) -> Scaling {
        let mut scaling = Scaling::new(cores, queues);
        scaling.add_below = self.add_below.map_or(scaling.add_below, |idle| idle.0);
        scaling.remove_above = self.remove_above.map_or(scaling.remove_above, |idle| idle.0);
        scaling.delay = self.delay.map_or(scaling.delay, |delay| delay.0);
        scaling
    }

    /// The cause and the remedy, if the keys do not go together.
    pub(super) fn find_clash(&self, has_cores: bool) -> Option<(&'static str, &'static str)> {
        let Scaling { add_below, remove_above, .. } = self.thresholds(NonZeroU8::MIN, 0);
        Some(match (self.policy == Some(PolicyName::Consolidation), &self.background) {
            (true, None) => {
                ("consolidation needs a job to give CPUs to", "add `background`, a process id or a cgroup")
            }
            (false, Some(_)) => ("only consolidation has a background job", "set policy = \"consolidation\""),
            _ if remove_above <= add_below + 1.0 => (
                "a core that was removed would be added again at once",
                "make remove-above more than add-below plus 1",
            ),
            _ if !has_cores && *self != Self::default() => {
                ("the service has no CPUs of its own", "add --cores")
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::read;

    fn keys(text: &str) -> Result<ScalingKeys, String> {
        read(&format!("cores = '0-1'\n[scaling]\n{text}")).map(|config| config.scaling)
    }

    #[test]
    fn thresholds_are_numbers_and_a_cgroup_is_named_in_any_of_the_usual_ways() {
        let scaling =
            keys("add-below = 0.5\nremove_above = 2\ndelay = '1ms'").unwrap().thresholds(NonZeroU8::MIN, 0);
        let Scaling { add_below, remove_above, delay, .. } = scaling;
        assert_eq!((add_below, remove_above, delay), (0.5, 2.0, Duration::from_millis(1)));
        for name in ["batch/a", "/batch/a", "/sys/fs/cgroup/batch/a"] {
            assert_eq!(name.parse(), Ok(Background::Cgroup("/sys/fs/cgroup/batch/a".into())));
        }
    }

    #[test]
    fn settings_that_make_no_sense_say_what_would() {
        for (text, clue) in [
            ("add-below = 0.3", "more than add-below plus 1"),
            ("add-below = nan", "like 0.2"),
            ("delay = 300", "300us"),
            ("policy = 'green'", "energy, consolidation"),
            ("policy = 'consolidation'", "add `background`"),
            ("policy = 'consolidation'\nbackground = -1", "a process id"),
            ("background = 12", "policy = \"consolidation\""),
        ] {
            assert!(keys(text).unwrap_err().contains(clue), "{text}");
        }
        assert!(read("scaling.policy = 'energy'").unwrap_err().contains("--cores"));
    }
}
