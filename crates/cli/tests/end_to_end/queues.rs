//! Workers that each have their own queues: what passes through a second thread, and whom a stopped thread holds up.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use crate::cores::{cpus_of, shuffling_among};
use crate::rig::{Launch, Network, PEER_IP, PYTHON, Process, TASIO_IP, eventually, noise, source};

/// A service with four workers whose queues never rest, and connections to an echo server under it.
struct Scene {
    clients: Vec<TcpStream>,
    _server: Process,
    network: Network,
}

impl Scene {
    fn new(queues: u8, is_owned: bool) -> Option<Self> {
        let mut network = Network::veth_with_queues(queues)?;
        network.peer.namespace().turn_off_offloads().unwrap();
        // Linux would otherwise choose another queue whenever it takes a pause for a loss.
        network.peer.namespace().set("core/txrehash", "0").unwrap();
        if is_owned {
            network.host.shell("ip address flush dev eth0 scope global");
        }
        let address = if is_owned { format!("--ip {TASIO_IP}/24") } else { String::new() };
        network.host.serve(&format!("--device xdp:eth0 {address} {}", shuffling_among(4)));
        let server =
            network.host.program(PYTHON).arg(source("programs/crowd.py")).args(["serve", TASIO_IP]).start();
        server.await_line("listening");
        let mut scene = Self { clients: Vec::new(), _server: server, network };
        scene.clients =
            scene.on_peer(|| (0..48).map(|_| TcpStream::connect((TASIO_IP, 7003)).unwrap()).collect());
        eventually("the service carries every connection", || {
            scene.exchange();
            scene.network.host.counter("/flows") == 48
        });
        Some(scene)
    }

    fn on_peer<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = self.network.peer.namespace();
        tasio_rig::on_another_thread(|| namespace.enter().map(|()| work()).unwrap())
    }

    fn cores(&self, counter: &str) -> u64 {
        self.network.host.counter(&format!("/cores/{counter}"))
    }

    /// Sends a message on each connection, and returns those that have not had it back after a wait of `patience`.
    fn try_exchange(&mut self, patience: Duration) -> Vec<&mut TcpStream> {
        self.clients.iter_mut().for_each(|client| client.write_all(&noise(200)).unwrap());
        let deadline = std::time::Instant::now() + patience;
        let is_late = |client: &&mut TcpStream| {
            let left = deadline.saturating_duration_since(std::time::Instant::now());
            client.set_read_timeout(Some(left.max(Duration::from_millis(1)))).unwrap();
            client.peek(&mut [0]).map(|_| expect_echo(client)).is_err()
        };
        self.clients.iter_mut().filter(is_late).collect()
    }

    fn exchange(&mut self) {
        assert_eq!(self.try_exchange(Duration::from_secs(20)).len(), 0);
    }

    /// The service's thread with this name.
    fn thread(&self, name: &str) -> i32 {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.network.host.service.as_ref().unwrap().id()));
        let mut tasks = tasks.unwrap().map(|task| task.unwrap().path());
        let task =
            tasks.find(|task| fs::read_to_string(task.join("comm")).is_ok_and(|comm| comm.trim() == name));
        task.unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap()
    }
}

fn expect_echo(mut client: &TcpStream) {
    let mut echo = [0; 200];
    client.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    client.read_exact(&mut echo).unwrap();
    assert_eq!(echo[..], noise(200));
}

/// One thread of the service, which is stopped for as long as this lasts.
struct Stopped(i32);

impl Stopped {
    /// It is stopped in a system call, where it holds none of the allocator's locks.
    fn new(thread: i32) -> Self {
        loop {
            // SAFETY: these requests follow no pointer, and the thread is one of the test's own service.
            unsafe {
                assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0_usize, 0_usize), 0);
                assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0_usize, 0_usize), 0);
                assert_eq!(libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL), thread);
            }
            let stopped = Self(thread);
            if !fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap().starts_with("-1") {
                return stopped;
            }
            drop(stopped);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // SAFETY: the request follows no pointer.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0_usize, 0_usize) };
    }
}

#[test]
fn with_four_queues_and_four_workers_nothing_passes_through_a_second_thread() {
    let Some(mut scene) = Scene::new(4, true) else { return };
    assert_eq!([scene.cores("threads"), scene.cores("queues")], [4, 4]);
    let forwarded =
        |scene: &Scene| ["forwarded_frames", "forwarded_notifications"].map(|name| scene.cores(name));
    // A notice for a connection whose `accept` the service has yet to hear of does go through the first thread.
    scene.exchange();
    let before = forwarded(&scene);
    let moves = scene.cores("migrations");
    eventually("the queues have moved under traffic", || {
        (0..20).for_each(|_| scene.exchange());
        scene.cores("migrations") > moves + 500 && scene.cores("notifications") > 5000
    });
    assert_eq!((before[0], forwarded(&scene)), (0, before));
    let stat = scene.network.host.stat();
    assert_eq!([&stat["tcp"]["out_of_order"], &stat["frames"]["receive_dropped"]], [0; 2], "{stat}");
    let used = scene.network.host.shell("ethtool -S eth0 | grep -c 'rx_queue_._xdp_redirect: [1-9]'");
    assert_eq!(used.trim(), "4");
}

#[test]
fn a_connection_that_is_taken_over_goes_to_the_queue_of_its_frames() {
    let Some(mut scene) = Scene::new(4, false) else { return };
    (0..50).for_each(|_| scene.exchange());
    eventually("the workers have reported", || scene.cores("notifications") != 0);
    assert_eq!(scene.cores("forwarded_frames"), 0);
}

#[test]
fn flows_follow_their_frames_to_another_queue() {
    let Some(mut scene) = Scene::new(4, true) else { return };
    scene.network.peer.shell("ethtool -L eth0 tx 1");
    eventually("no more frames are forwarded", || {
        let before = scene.cores("forwarded_frames");
        scene.exchange();
        before != 0 && scene.cores("forwarded_frames") == before
    });
    assert!((1..48).contains(&scene.cores("requeued_flows")), "{}", scene.network.host.stat());
}

#[test]
fn frames_steered_in_software_are_counted_as_forwarded() {
    let Some(mut scene) = Scene::new(1, true) else { return };
    eventually("frames are relayed", || {
        scene.exchange();
        scene.cores("forwarded_frames") > 100
    });
}

#[test]
fn connections_carry_on_while_the_control_thread_is_stopped() {
    for queues in [4, 1] {
        let Some(mut scene) = Scene::new(queues, true) else { return };
        scene.exchange();
        let _stopped = Stopped::new(scene.network.host.service.as_ref().unwrap().id().cast_signed());
        for _ in 0..20 {
            scene.exchange();
            // The server's kicks are then no longer polled, and it must ring.
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn a_stopped_worker_holds_up_only_its_own_flows() {
    for queues in [4, 1] {
        let Some(mut scene) = Scene::new(queues, true) else { return };
        eventually("it is stopped while it has some of the flows, and the others carry on", || {
            (0..10).for_each(|_| scene.exchange());
            let stopped = Stopped::new(scene.thread("tasio-2"));
            let is_open = scene.on_peer(|| {
                let address = format!("{TASIO_IP}:7003").parse().unwrap();
                (0..8).any(|_| TcpStream::connect_timeout(&address, Duration::from_millis(200)).is_ok())
            });
            let late = scene.try_exchange(Duration::from_millis(500));
            let count = late.len();
            drop(stopped);
            late.into_iter().for_each(|client| expect_echo(client));
            is_open && (1..48).contains(&count)
        });
    }
}

#[test]
fn connect_accept_and_close_overtake_another_threads_request() {
    let Some(mut scene) = Scene::new(4, true) else { return };
    let _listener = scene.on_peer(|| TcpListener::bind((PEER_IP, 7004)).unwrap());
    let mut program = scene.network.host.program(PYTHON);
    let program = program.arg(source("programs/overtaking.py")).args([TASIO_IP, PEER_IP]).start();
    program.await_line("connected");
    let mut round = 0;
    eventually("the stopped worker has one of the program's flows", || {
        round += 1;
        (0..10).for_each(|_| scene.exchange());
        let stopped = Stopped::new(scene.thread("tasio-2"));
        program.signal(rustix::process::Signal::USR1);
        program.await_line(&format!("overtaken {round}"));
        drop(stopped);
        program.await_line(&format!("answered {round}"));
        !program.stdout().contains(&format!("round {round} had 0 waiting"))
    });
    assert_eq!(program.stderr(), "");
}

#[test]
fn a_fork_may_find_an_offer_unanswered_and_a_child_may_end_before_its_kick_is_taken() {
    let Some(mut scene) = Scene::new(4, true) else { return };
    let listener = scene.on_peer(|| TcpListener::bind((PEER_IP, 7004)).unwrap());
    scene.network.host.tcp_policy = None;
    let program = scene.network.host.program(PYTHON).arg(source("programs/forking.py")).arg(PEER_IP).start();
    program.await_line("forked");
    let readers: Vec<_> = listener.incoming().take(16).map(Result::unwrap).collect();
    for round in 1..=8 {
        scene.exchange();
        let stopped = Stopped::new(scene.thread("tasio-2"));
        program.signal(rustix::process::Signal::USR1);
        program.await_line(&format!("sent {round}"));
        // The first thread has time to see that the child has gone.
        std::thread::sleep(Duration::from_millis(100));
        drop(stopped);
        for mut reader in &readers {
            reader.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            reader.read_exact(&mut [0]).unwrap();
        }
    }
}

#[test]
fn the_control_thread_keeps_off_the_cpu_of_the_active_worker() {
    let [first, second, ..] = cpus_of(None)[..] else { return crate::rig::skip("it needs two CPUs") };
    let Some(network) = crate::cores::linked(&format!("--cores {first},{second}")) else { return };
    assert_eq!(cpus_of(network.host.service.as_ref().map(Process::id)), [second]);
}
