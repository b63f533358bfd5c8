//! Real services for the tests.
//!
//! A process has one session, at the socket that its environment names. So each test runs its body
//! in a copy of this program, and each service is one more copy, which can be killed.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::Signal;
use tasio_client::POLICY_VARIABLE;
use tasio_control::discovery::{self, SOCKET_VARIABLE};
use tasio_control::{self as control, ReplyTimeout};
use tasio_queues::ABI_VERSION;
use tasio_queues::control::{Reply, Request};
use tasio_rig::Process;

/// Which of a test's cases a copy runs.
const CASE: &str = "TASIO_TEST_CASE";

/// The configuration of a copy that is a service.
const CONFIG: &str = "TASIO_TEST_CONFIG";

/// Anything that takes longer has hung.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// How a connection between two of a test's sockets is carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// There is no service.
    Kernel,
    /// It is taken over as it opens.
    Spliced,
    /// It is given back and taken over again all the time.
    Switching,
    FastPath,
}

/// Runs `body` in a process of its own, which has no service until it starts one.
pub(crate) fn isolated(body: impl Fn()) {
    for_each_isolated(&[()], |()| body());
}

/// Runs `body` once for each route, and checks that a service, if there is one, carried something.
pub(crate) fn on_every_route(body: impl Fn(Route)) {
    on_routes(&[Route::Kernel, Route::Spliced, Route::Switching, Route::FastPath], body);
}

pub(crate) fn on_routes(routes: &[Route], body: impl Fn(Route)) {
    for_each_isolated(routes, |route| {
        let service = Service::for_route(route);
        if let (Some(service), Route::Switching) = (&service, route) {
            return service.while_switching(|| body(route));
        }
        body(route);
        service.inspect(|service| assert_ne!(service.connections(), 0, "the service carried nothing"));
    });
}

/// Runs `body` for each case, in a process of its own. A test calls this once, from its own thread.
pub(crate) fn for_each_isolated<T: Copy + std::fmt::Debug>(cases: &[T], body: impl Fn(T)) {
    isolate(cases, |command| _ = command.env(POLICY_VARIABLE, "always"), body);
}

/// The same, where a connection is taken over only once it has been busy.
pub(crate) fn under_default_policy<T: Copy + std::fmt::Debug>(cases: &[T], body: impl Fn(T)) {
    isolate(cases, |command| _ = command.env_remove(POLICY_VARIABLE), body);
}

/// Runs `body` with zIO preloaded and a service that splices nothing. In the test's first process it
/// gives the lines of the report, unless zIO cannot work here.
pub(crate) fn under_zio(body: impl Fn()) -> Option<Vec<serde_json::Value>> {
    let (report, library) = (tempfile::NamedTempFile::new().unwrap(), env::current_exe().unwrap());
    let preload = |command: &mut Command| {
        command.env("LD_PRELOAD", library.parent().unwrap().with_file_name("libtasio_zio.so"));
        command.env("TASIO_ZIO_POLICY", "always").env("TASIO_REPORT", report.path());
    };
    isolate(&[Route::FastPath], preload, |route| {
        let _service = Service::for_route(route);
        body();
    });
    env::var_os(CASE).is_none().then_some(())?;
    let lines = std::fs::read_to_string(report).unwrap();
    let lines =
        Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()));
    let off = lines.iter().find_map(|line| line["zio"]["off"].as_str());
    off.inspect(|reason| tasio_rig::skip(reason)).is_none().then(|| lines.clone())
}

/// Runs `body` for each route in a process that valgrind runs. Its service is not under valgrind.
pub(crate) fn under_valgrind(routes: &[Route], body: impl Fn()) {
    let wrap = |command: &mut Command| {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["-q", "--tool=none"]).arg(command.get_program()).args(command.get_args());
        valgrind.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        valgrind.env(POLICY_VARIABLE, "always");
        *command = valgrind;
    };
    isolate(routes, wrap, |route| {
        let service = Service::for_route(route);
        body();
        assert_ne!(service.unwrap().connections(), 0, "the service carried nothing");
    });
}

fn isolate<T: Copy + std::fmt::Debug>(cases: &[T], prepare: impl Fn(&mut Command), body: impl Fn(T)) {
    if let Ok(config) = env::var(CONFIG) {
        return serve(&config);
    }
    if let Ok(index) = env::var(CASE) {
        return body(cases[index.parse::<usize>().unwrap()]);
    }
    for (index, case) in cases.iter().enumerate() {
        let directory = tempfile::tempdir().unwrap();
        let mut command = this_test();
        command.env(CASE, index.to_string()).env(SOCKET_VARIABLE, directory.path().join("tasio.sock"));
        prepare(&mut command);
        let (mut copy, began) = (Process::start(&mut command).unwrap(), Instant::now());
        while !copy.has_exited() && began.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(2));
        }
        let passed = copy.end().unwrap().success() && copy.stdout().contains(" 1 passed");
        assert!(passed, "{case:?}, after {:?}:\n{}{}", began.elapsed(), copy.stdout(), copy.stderr());
        copy.stderr().lines().filter_map(|line| line.strip_prefix("skipped: ")).for_each(tasio_rig::skip);
    }
}

/// The test harness names each test's thread after it.
fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture", "--test-threads=2"]);
    command
}

fn serve(config: &str) {
    let service = tasio_service::Service::start(toml::from_str(config).unwrap(), &socket()).unwrap();
    let (_remote, orders) = tasio_service::Remote::pair().unwrap();
    service.run(orders, None).unwrap();
}

/// Where this process looks for its service. The directory is the test's own.
pub(crate) fn socket() -> PathBuf {
    discovery::named_socket().expect("the test is isolated")
}

/// Waits until something is so.
#[track_caller]
pub(crate) fn eventually(mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < PATIENCE / 2, "it never came to be");
        thread::sleep(Duration::from_millis(2));
    }
}

/// A service, which is killed when this is dropped. Start it from the test's own thread.
pub(crate) struct Service {
    process: Process,
    socket: PathBuf,
}

impl Service {
    /// Starts this process's service, with the text of a configuration file.
    pub(crate) fn start(config: &str) -> Self {
        Self::start_at(&socket(), config)
    }

    pub(crate) fn for_route(route: Route) -> Option<Self> {
        (route != Route::Kernel).then(|| Self::start(&format!("no-splice = {}", route == Route::FastPath)))
    }

    pub(crate) fn start_at(socket: &Path, config: &str) -> Self {
        let process = Process::start(this_test().env(CONFIG, config).env(SOCKET_VARIABLE, socket)).unwrap();
        let service = Self { process, socket: socket.into() };
        eventually(|| {
            assert!(!service.process.has_exited(), "{}", service.process.stderr());
            service.try_stat().is_some()
        });
        service
    }

    /// Makes it this process's service, if it was started elsewhere.
    pub(crate) fn take_the_socket(&mut self) {
        std::fs::rename(std::mem::replace(&mut self.socket, socket()), socket()).unwrap();
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.process.signal(signal).unwrap();
    }

    /// Does what `tasio on` or `tasio off` does.
    pub(crate) fn switch(&self, is_on: bool) {
        let socket = discovery::connect(&self.socket).unwrap();
        control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]).unwrap();
        control::send(socket.as_fd(), &Request::Switch(is_on), &[]).unwrap();
        let (reply, _) = control::await_reply(socket.as_fd(), ReplyTimeout::Long).unwrap();
        assert!(matches!(reply, Reply::Done));
    }

    /// Runs `body` while every splice is given back every few milliseconds.
    pub(crate) fn while_switching(&self, body: impl FnOnce()) {
        let (running, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(Duration::from_millis(3)) == Err(RecvTimeoutError::Timeout) {
                    self.switch(false);
                    self.switch(true);
                }
            });
            let _running = running;
            body();
        });
    }

    /// What `tasio stat --json` would print.
    pub(crate) fn stat(&self) -> serde_json::Value {
        self.try_stat().expect("the service answers")
    }

    /// How many connections it has carried. One between two of its clients may count twice.
    pub(crate) fn connections(&self) -> u64 {
        let stat = self.stat();
        ["accepted", "connected", "spliced"]
            .iter()
            .map(|kind| stat["connections"][kind].as_u64().unwrap())
            .sum()
    }

    fn try_stat(&self) -> Option<serde_json::Value> {
        let socket = discovery::connect(&self.socket).ok()?;
        control::send(socket.as_fd(), &Request::Stat, &[]).ok()?;
        let (_, [file, ..]) = control::await_reply(socket.as_fd(), ReplyTimeout::Long).ok()?;
        let (mut file, mut text) = (File::from(file?), String::new());
        file.rewind().and_then(|()| file.read_to_string(&mut text)).ok()?;
        serde_json::from_str(&text).ok()
    }
}

/// What a series of calls gave, for comparing one implementation with another.
#[derive(Default)]
pub(crate) struct Transcript(Vec<String>);

impl Transcript {
    #[track_caller]
    pub(crate) fn note(&mut self, result: std::io::Result<impl std::fmt::Debug>) {
        let line = std::panic::Location::caller().line();
        self.0.push(format!("line {line}: {:?}", result.map_err(|error| error.kind())));
    }

    #[track_caller]
    pub(crate) fn assert_is(&self, expected: &Self) {
        assert!(!expected.0.is_empty());
        for (got, expected) in self.0.iter().zip(&expected.0) {
            assert_eq!(got, expected);
        }
        assert_eq!(self.0.len(), expected.0.len());
    }
}

/// Bytes among which a lost, repeated or misplaced run shows.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0u32..).flat_map(|word| word.wrapping_mul(0x9e37_79b1).to_le_bytes()).take(len).collect()
}

/// More than a connection holds for a peer that does not read.
pub(crate) const TOO_MUCH: usize = 24 << 20;

/// Compiles only for a type with the marker traits that std's sockets have.
pub(crate) const fn goes_anywhere<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
