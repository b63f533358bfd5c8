//! The operator's choice of how a process waits.

use std::sync::OnceLock;

static CHOSEN: OnceLock<WaitPolicy> = OnceLock::new();

/// How all the threads of a process wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitPolicy {
    /// They spin while that pays, and otherwise sleep.
    #[default]
    Auto,
    /// They never sleep.
    Poll,
    /// They never spin.
    Sleep,
}

impl WaitPolicy {
    /// The variable that names a program's policy.
    pub const VARIABLE: &str = "TASIO_WAIT";

    /// Every policy.
    pub const ALL: [Self; 3] = [Self::Auto, Self::Poll, Self::Sleep];

    /// Its name in flags and variables.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Poll => "poll",
            Self::Sleep => "sleep",
        }
    }

    /// This process's policy. Unless one has been [chosen](Self::choose), the first call reads [`Self::VARIABLE`].
    #[inline]
    pub fn current() -> Self {
        *CHOSEN.get_or_init(|| {
            let name = std::env::var(Self::VARIABLE).unwrap_or_default();
            Self::ALL.into_iter().find(|it| name.trim().eq_ignore_ascii_case(it.name())).unwrap_or_default()
        })
    }

    /// Makes this the process's policy. It must come before any wait.
    pub fn choose(self) {
        let _ = CHOSEN.set(self);
    }
}
