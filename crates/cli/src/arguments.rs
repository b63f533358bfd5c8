//! The command line.

use std::ffi::{OsString, c_int};
use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Args, Parser, ValueEnum, ValueHint};
use clap_complete::Shell;
use tasio_service::{Config, DrainTime, WaitName};
use tasio_stream::{CacheRule, Listen, Origin};

/// Makes unmodified I/O-heavy programs faster.
#[derive(Parser)]
#[command(
    name = "tasio",
    version,
    after_help = "TASIO_SOCKET names the service's socket, for every command and library."
)]
pub(crate) enum Command {
    /// Runs a program under tasio, starting a service if none answers
    Run(RunArgs),
    /// Puts a systemd service under tasio, from its next start
    ///
    /// It writes a drop-in, which leaves the unit's commands and its sandbox as they are.
    Enable(EnableArgs),
    /// Removes what `tasio enable` wrote
    Disable(DisableArgs),
    /// Measures your programs with tasio off and on, under their live traffic
    ///
    /// It alternates the two in twelve slices. Programs notice nothing but the speed, and the switch is as before once
    /// this has ended, in whatever way.
    Compare {
        /// How long to measure
        #[arg(long, value_name = "N", default_value_t = 24, value_parser = clap::value_parser!(u64).range(1..=86_400))]
        seconds: u64,
        /// Prints one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Restores the appends that a crash left in a directory's log
    ///
    /// `tasio run --persist` does this first. It may be interrupted and run again.
    Recover {
        /// The directory that --persist named
        #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
        directory: PathBuf,
    },
    /// Runs the service, in the foreground
    ///
    /// SIGTERM leaves new connections to the kernel, and gives those that the service carries the time of
    /// --drain to finish. SIGINT, or a second SIGTERM, resets those at once. Spliced connections outlive the service.
    /// SIGHUP reloads the rules and limits of --config.
    Serve(Box<ServeArgs>),
    /// Serves a directory's files over HTTP or HTTPS, straight from the disk
    ///
    /// It has a thread for each CPU that it may use. With no service, the kernel carries its connections.
    ///
    /// SIGHUP reloads the certificate and reopens the access log. SIGTERM stops listening, and gives the responses in
    /// progress the time of --drain to finish. SIGINT, or a second SIGTERM, ends those at once.
    Stream(Box<StreamArgs>),
    /// Shows the service's counters and your connections; fails unless one is ready
    Stat {
        /// Prints one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Shows the same, live
    ///
    /// The arrows, PgUp, PgDn, Home and End scroll, s changes the order, and q quits.
    Top,
    /// Writes the frames of your connections as pcapng, until interrupted
    ///
    /// Root gets every frame. Spliced connections have none: to see them, serve with --no-splice.
    Capture(CaptureArgs),
    /// Gives the connections within the host back to the kernel, and takes over no more
    ///
    /// Programs notice nothing. Root, or the user who runs the service, switches everyone's, and another user
    /// their own. It lasts until `tasio on`, or until the service stops.
    Off,
    /// Takes over connections again, after `tasio off`
    ///
    /// It fails for a user if root has switched everyone's off.
    On,
    /// Says what this host allows, whether a program can gain, or whether a process does
    ///
    /// It fails if it finds a problem. Without --attach it changes nothing.
    Doctor {
        /// Also attaches for a moment to the xdp device of this file, for which some drivers drop the link
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "/etc/tasio/tasio.toml", conflicts_with = "program")]
        attach: Option<PathBuf>,
        /// Looks at a running process and each of its connections, in place of the host
        #[arg(long, value_parser = clap::value_parser!(i32).range(1..), conflicts_with_all = ["attach", "program"])]
        pid: Option<i32>,
        /// The program to look at, in place of the host
        #[arg(value_hint = ValueHint::CommandName)]
        program: Option<OsString>,
    },
    /// Prints a shell's completions
    Completions {
        /// The shell
        shell: Shell,
    },
    /// Writes the man pages, for a package
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    /// The helper of `tasio run --summary`
    #[command(hide = true)]
    Summarize(SummarizeArgs),
}

#[derive(Args)]
pub(crate) struct EnableArgs {
    /// The service, such as redis-server, postgresql or app@.service
    pub(crate) unit: String,
    /// Also skips large copies, and grants the unit userfaultfd for that
    #[arg(long)]
    pub(crate) zio: bool,
    /// Prints the drop-in, and changes nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
pub(crate) struct DisableArgs {
    /// The service, as it was given to `tasio enable`
    pub(crate) unit: String,
    /// Prints what would be removed, and changes nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
pub(crate) struct StreamArgs {
    /// The directory
    #[arg(value_hint = ValueHint::DirPath)]
    pub(crate) root: PathBuf,
    /// Where to listen; a port alone is on every address
    #[arg(long, value_name = "[ADDR:]PORT")]
    pub(crate) listen: Listen,
    /// The certificate and then its chain, to serve HTTPS
    #[arg(long, value_name = "PEM", requires = "key")]
    pub(crate) cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "PEM", requires = "cert")]
    pub(crate) key: Option<PathBuf>,
    /// Lets pages from this origin read the files, or from any with '*'; can be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    pub(crate) cors: Vec<Origin>,
    /// Replaces the default Cache-Control, for all files or as in 'm3u8,mpd: no-cache'; can be repeated
    #[arg(long, value_name = "[EXTENSIONS:]VALUE")]
    pub(crate) cache_control: Vec<CacheRule>,
    /// Logs each response here in the combined format, or to the standard output with -
    #[arg(long, value_name = "FILE")]
    pub(crate) access_log: Option<PathBuf>,
    /// Gives up root for this user, by name or number, before it serves
    #[arg(long, value_hint = ValueHint::Username)]
    pub(crate) user: Option<String>,
    /// How long responses have to finish after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s")]
    pub(crate) drain: DrainTime,
    /// Checks the certificate and its key, and serves nothing
    #[arg(long)]
    pub(crate) check: bool,
}

#[derive(Args)]
pub(crate) struct CaptureArgs {
    /// The file, or - for the standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    pub(crate) write: PathBuf,
    /// Only TCP to or from this port
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) port: Option<u16>,
    /// Only packets to or from this address
    #[arg(long, value_name = "IP")]
    pub(crate) host: Option<IpAddr>,
    /// Stops after this many frames
    #[arg(short, long, value_name = "FRAMES")]
    pub(crate) count: Option<u64>,
}

#[derive(Args)]
pub(crate) struct SummarizeArgs {
    pub(crate) pid: i32,
    #[arg(long)]
    pub(crate) no_tcp: bool,
    #[arg(long)]
    pub(crate) no_zio: bool,
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// Leaves TCP to the kernel
    #[arg(long)]
    pub(crate) no_tcp: bool,
    /// Leaves copies alone
    #[arg(long)]
    pub(crate) no_zio: bool,
    /// When to take over a connection within the host [default: auto]
    #[arg(long, value_name = "POLICY")]
    pub(crate) tcp_policy: Option<TcpPolicy>,
    /// auto spins while that pays, poll never sleeps, and sleep never spins [default: auto]
    #[arg(long, value_name = "POLICY")]
    pub(crate) wait: Option<WaitName>,
    /// When to skip a copy [default: auto]
    #[arg(long, value_name = "POLICY")]
    pub(crate) zio_policy: Option<ZioPolicy>,
    /// Receives large input into a log in this directory, so that appending it to a file there copies nothing
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, conflicts_with = "no_zio")]
    pub(crate) persist: Option<PathBuf>,
    /// Each process appends one JSON line to this file as it exits
    #[arg(long, value_name = "FILE")]
    pub(crate) report: Option<PathBuf>,
    /// As the program ends, says what was accelerated, what was not and why, and what zIO saved
    #[arg(long)]
    pub(crate) summary: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(crate) program: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum TcpPolicy {
    /// Once it has been used enough to gain
    Auto,
    /// As it opens, waiting for the service if need be, for tests
    Always,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ZioPolicy {
    /// Where it pays
    Auto,
    /// Every eligible copy of 16 KiB or more, for tests
    Always,
}

#[derive(Args)]
pub(crate) struct ServeArgs {
    /// A TOML file whose keys are these flags; a flag overrides its key
    ///
    /// It may also hold [[rule]] tables, with action, direction, peer, port and user; the tables
    /// [limits] and [users.NAME], with bandwidth, connections and memory; and [scaling], with add-below,
    /// remove-above, delay, policy and background.
    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) flags: Config,
    /// Prints the settings that would be in effect, warns of any that cannot work, and exits
    #[arg(long)]
    pub(crate) check: bool,
    /// How `tasio run` starts a service: it exits once it is unused.
    #[arg(long, hide = true)]
    pub(crate) on_demand: bool,
}

/// The command, or the status to exit with once help or a mistake has been shown.
pub(crate) fn parse() -> Result<Command, c_int> {
    Command::try_parse().map_err(|error| {
        if error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            let text = error.to_string();
            let is_cause = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
            let lines = text.lines().map(str::trim).take_while(is_cause);
            let lines = lines.filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"));
            let cause = Vec::from_iter(lines).join(" ").replace(" tip:", ";");
            crate::say(format!("{} (see `tasio help`)", cause.trim_start_matches("error: ")));
        } else {
            let _ = error.print();
            let _ = std::io::stdout().flush();
        }
        error.exit_code()
    })
}
