//! The command line.

use std::ffi::{OsString, c_int};
use std::io::Write;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Args, Parser, ValueEnum};
use tasio_queues::Congestion;
use tasio_service::{Cidr, ControlInterval, Cores, DeviceName, Gateway};

/// Makes unmodified I/O-heavy programs faster.
#[derive(Parser)]
#[command(
    name = "tasio",
    version,
    after_help = "TASIO_SOCKET names the service's socket, for every command and library."
)]
pub(crate) enum Command {
    /// Runs a program under tasio, starting a service if none answers
    Run(Run),
    /// Runs the service, in the foreground
    Serve(Serve),
    /// Shows the service's counters; fails unless one is ready
    Stat {
        /// Prints one JSON object
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(crate) struct Run {
    /// Leaves TCP to the kernel
    #[arg(long)]
    pub(crate) no_tcp: bool,
    /// Leaves copies alone
    #[arg(long)]
    pub(crate) no_zio: bool,
    /// When to skip a copy [default: auto]
    #[arg(long, value_name = "POLICY")]
    pub(crate) zio_policy: Option<ZioPolicy>,
    /// Each process appends one JSON line to this file as it exits
    #[arg(long, value_name = "FILE")]
    pub(crate) report: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) program: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ZioPolicy {
    /// Where it pays
    Auto,
    /// Every eligible copy of 16 KiB or more, for tests
    Always,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// A TOML file whose keys are these flags; a flag overrides its key
    ///
    /// It may also hold [[rule]] tables, with action, direction, peer, port and user; the tables
    /// [limits] and [users.NAME], with bandwidth, connections and memory; and [scaling], with add-below,
    /// remove-above, delay, policy and background.
    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// xdp:IFACE, dpdk:DEVICE, or link:PATH to another service; without one, only this host's programs are joined
    #[arg(long)]
    pub(crate) device: Option<DeviceName>,
    /// An address that the service owns; without any, xdp shares the host's
    #[arg(long, value_name = "CIDR")]
    pub(crate) ip: Vec<Cidr>,
    /// The router for addresses given with --ip; one for each family
    #[arg(long, value_name = "IP")]
    pub(crate) gateway: Vec<Gateway>,
    /// cubic, reno, dctcp, dctcp-rate or timely, for sockets that choose none [default: cubic]
    #[arg(long, value_name = "NAME")]
    pub(crate) congestion: Option<Congestion>,
    /// How often dctcp-rate and timely set a rate, such as 200us [default: two round trips]
    #[arg(long, value_name = "TIME")]
    pub(crate) control_interval: Option<ControlInterval>,
    /// The CPUs that the service may use, such as 0,2-3. With a device, it takes as many as the load needs
    #[arg(long, value_name = "LIST")]
    pub(crate) cores: Option<Cores>,
    /// Sends same-host connections through the fast path too
    #[arg(long)]
    pub(crate) no_splice: bool,
    /// For tests: runs this many fast-path threads, and moves flow groups among them without pause.
    #[arg(long, hide = true, value_name = "THREADS", requires = "cores")]
    pub(crate) shuffle_groups: Option<std::num::NonZeroU8>,
    /// How `tasio run` starts a service: it exits once it is unused.
    #[arg(long, hide = true)]
    pub(crate) on_demand: bool,
}

/// The command, or the status to exit with once help or a mistake has been shown.
pub(crate) fn parse() -> Result<Command, c_int> {
    Command::try_parse().map_err(|error| {
        if error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            let text = error.to_string();
            let lines = text
                .lines()
                .map(str::trim)
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            let cause = lines
                .filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"))
                .collect::<Vec<_>>()
                .join(" ");
            crate::say(format!(
                "{} (see `tasio help`)",
                cause.trim_start_matches("error: ").replace(" tip:", ";")
            ));
        } else {
            let _ = error.print();
            let _ = std::io::stdout().flush();
        }
        error.exit_code()
    })
}
