//! The names of the congestion controls, which a client's socket and the service's settings share.

use std::str::FromStr;

/// A congestion control. Its number is the value of [`SocketOption::Congestion`](crate::SocketOption).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Congestion {
    /// RFC 9438.
    #[default]
    Cubic,
    /// RFC 5681.
    NewReno,
    /// RFC 8257.
    Dctcp,
    /// DCTCP's law applied to a rate, as in the TAS paper.
    DctcpRate,
    /// TIMELY, which sets a rate from the gradient of the round-trip time.
    Timely,
}

impl Congestion {
    /// Every algorithm, in the order of their numbers.
    pub const ALL: [Self; 5] = [Self::Cubic, Self::NewReno, Self::Dctcp, Self::DctcpRate, Self::Timely];

    /// The algorithm with this number.
    pub fn from_number(number: u64) -> Option<Self> {
        Self::ALL.get(usize::try_from(number).ok()?).copied()
    }

    /// Its name, which is Linux's where Linux has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cubic => "cubic",
            Self::NewReno => "reno",
            Self::Dctcp => "dctcp",
            Self::DctcpRate => "dctcp-rate",
            Self::Timely => "timely",
        }
    }
}

impl FromStr for Congestion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let found = Self::ALL.into_iter().find(|known| known.name() == name.replace("newreno", "reno"));
        found.ok_or_else(|| format!("give one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}
