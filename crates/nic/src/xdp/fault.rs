//! Why the device cannot be opened, and what would let it.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use crate::Error;

/// What the device needs, besides locked memory.
pub(super) const NEEDED: CapabilitySet =
    CapabilitySet::NET_ADMIN.union(CapabilitySet::NET_RAW).union(CapabilitySet::BPF);

pub(super) fn held() -> CapabilitySet {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    if held.contains(CapabilitySet::SYS_ADMIN) {
        held | CapabilitySet::BPF | CapabilitySet::PERFMON
    } else {
        held
    }
}

#[derive(Debug)]
pub(super) struct Fault {
    cause: String,
    remedy: String,
}

impl Fault {
    pub(super) fn new(cause: impl Display, remedy: impl Display) -> Self {
        Self { cause: cause.to_string(), remedy: remedy.to_string() }
    }

    pub(super) fn into_error(self, action: impl Display) -> Error {
        Error::new(action, self.cause, self.remedy)
    }

    /// The verifier's refusal. Its log ends with the objection, and then a line of counts.
    pub(super) fn from_verifier(error: io::Error, log: &str) -> Self {
        let is_count = |line: &str| {
            ["processed ", "verification time", "stack depth"].iter().any(|start| line.starts_with(start))
        };
        let Some(objection) = log.lines().rfind(|line| !line.is_empty() && !is_count(line)) else {
            return error.into();
        };
        let remedy = if objection.contains("unknown func") || objection.contains("invalid func") {
            "this kernel is too old: use Linux 5.18 or later"
        } else if held().contains(CapabilitySet::PERFMON) {
            "report that, with the output of `uname -r`"
        } else {
            "the verifier is less strict with CAP_PERFMON: add `CapabilityBoundingSet=CAP_PERFMON` with `systemctl edit tasio`"
        };
        Self::new(format!("the kernel's verifier refuses the XDP program: {objection}"), remedy)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        let lacking = Vec::from_iter((NEEDED - held()).iter_names().map(|(name, _)| format!("CAP_{name}")));
        match Errno::from_io_error(&error) {
            Some(Errno::PERM | Errno::ACCESS) if !lacking.is_empty() => Self::new(
                format!("this process lacks {}", lacking.join(", ")),
                "run it as root, or grant CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF",
            ),
            Some(Errno::PERM | Errno::ACCESS) => Self::new(
                "a sandbox forbids BPF or AF_XDP",
                "allow both in the seccomp filter or security module, and run outside any user namespace",
            ),
            Some(Errno::AFNOSUPPORT | Errno::NOSYS) => Self::new(
                "AF_XDP or BPF is missing or forbidden",
                "use a kernel with CONFIG_XDP_SOCKETS, and allow both in any sandbox",
            ),
            Some(Errno::BUSY | Errno::EXIST) => Self::new(
                "another XDP program or socket is attached",
                "stop its owner, perhaps another tasio service; `ip -d link` names the program",
            ),
            Some(Errno::NOBUFS) => Self::new(
                "its buffers exceed the limit on locked memory",
                "raise `ulimit -l`, or grant CAP_IPC_LOCK",
            ),
            Some(Errno::NOMEM | Errno::MFILE | Errno::NFILE) => {
                Self::new(error, "check the limits on descriptors and memory")
            }
            _ => Self::new(error, "`dmesg` may say more"),
        }
    }
}

/// The system's error beneath one of aya's, whose own text can run to a whole verifier log.
pub(super) fn root_cause(error: impl StdError + 'static) -> io::Error {
    let mut causes = std::iter::successors(Some(&error as &dyn StdError), |&error| error.source());
    let code = causes.find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error());
    let first_line = || io::Error::other(error.to_string().lines().next().unwrap_or_default());
    code.map_or_else(first_line, io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_program_is_told_from_an_old_kernel() {
        let refusal = |objection| {
            let log = format!(
                "7: (85) call 189\n{objection}\nverification time 9 usec\nstack depth 8\nprocessed 8 insns\n"
            );
            Fault::from_verifier(Errno::ACCESS.into(), &log)
        };
        let strict = refusal("attempt to corrupt spilled pointer on stack");
        assert!(strict.cause.ends_with("pointer on stack") && !strict.remedy.contains("5.18"), "{strict:?}");
        assert!(refusal("invalid func unknown#189").remedy.contains("5.18"));
    }
}
