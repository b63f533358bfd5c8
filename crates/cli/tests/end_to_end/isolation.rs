//! One user of root's service does all that the protocol lets him, while another's bytes are checked.

use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::event::epoll;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    sockopt,
};
use tasio_control as control;
use tasio_queues::control::{Audience, Refusal, Reply, Request, SocketName};
use tasio_queues::{
    ABI_VERSION, ArenaId, Change, ContextMemory, Handle, Ring, Side, SpliceMemory, Stage, WaiterId,
};

use crate::rig::bare::{name_of, offer, proof_of};
use crate::rig::{Bare, Host, Launch, PYTHON, Process, eventually, noise, source};
use crate::takeover::Traffic;

const VICTIM: u32 = 60_001;
const INTRUDER: u32 = 60_002;
const NEWCOMER: u32 = 60_003;

/// Where the victim listens, and where the intruder does.
const VICTIMS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7000));
const INTRUDERS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7001));

/// More than all the handles, arenas and waiters that the victim has when it starts to stream.
const GUESSES: u32 = 24;

const NEW_WAITER: Request = Request::NewWaiter(Audience::Trusted);

fn tcp_socket() -> OwnedFd {
    net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap()
}

/// A listener that has been closed keeps its port while another test's child is between `fork` and `exec`.
fn bind(address: SocketAddr) -> TcpListener {
    let mut bound = None;
    eventually("the port is free", || {
        bound = TcpListener::bind(address).ok();
        bound.is_some()
    });
    bound.unwrap()
}

fn control_pair() -> (OwnedFd, OwnedFd) {
    net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
}

/// Root's service, with few enough descriptors for one user to try to take them all.
fn shared_host(flags: &str) -> Option<Host> {
    let mut host = Host::new()?;
    host.hand_to_nobody();
    host.adopt_service(host.plain(&format!("prlimit --nofile=400 ./tasio serve {flags}")).start());
    Some(host)
}

fn start_victim(host: &Host) -> Process {
    let victim = host.tenant(VICTIM, "victim");
    victim.await_line("streaming");
    victim
}

fn finish(host: &Host, victim: Process) {
    host.write("stop", "");
    victim.succeed();
    assert_eq!(host.kernel_connections(), 0, "the victim was pushed to the kernel");
}

/// Names what he does not hold, both with nothing and with a listener and a connection of his own.
fn guess(path: &Path) {
    let (bare, own, placeholder) = (Bare::attach(path), bind(INTRUDERS), tcp_socket());
    bare.listen(1, &own);
    // The victim's arenas are all older than his.
    let own_arena = bare.connect(2, INTRUDERS);
    assert!(own_arena.0 > 1 && bare.is_granted(Request::MapArena(Handle(2), own_arena), &[]));
    for handle in (0..GUESSES).chain([Handle::LIMIT, u32::MAX]).map(Handle) {
        for id in (1..GUESSES).filter_map(NonZeroU32::new) {
            let arena = ArenaId(id.get());
            assert!(arena.0 >= own_arena.0 || bare.is_refused(Request::MapArena(handle, arena), &[]));
            assert!(bare.is_refused(Request::MapWaiter(handle.0.into(), WaiterId(id)), &[]));
            assert!(bare.is_refused(Request::DropWaiter(WaiterId(id)), &[]));
        }
        // A cookie is only ever taken from a socket, so a new socket is the only guess that there is.
        assert!(bare.is_refused(Request::Adopt(handle), &[tcp_socket().as_fd()]));
        if ![1, 2].contains(&handle.0) {
            assert_eq!(
                bare.call(Request::Info(handle), &[]).unwrap().0,
                tasio_queues::control::Reply::Info(handle, None)
            );
            for request in [Request::Unlisten(handle), Request::Export(handle)] {
                assert!(bare.is_refused(request, &[placeholder.as_fd()]), "{request:?}");
            }
        }
    }
}

/// Shows sockets that do not prove him to have the victim's port.
fn claim_port(path: &Path) {
    let (bare, socket) = (Bare::attach(path), tcp_socket());
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    sockopt::set_socket_reuseport(&socket, true).unwrap();
    assert!(net::bind(&socket, &VICTIMS).and_then(|()| net::listen(&socket, 1)).is_err());
    for fds in [&[][..], &[socket.as_fd()], &[bare.0.as_fd()]] {
        assert!(bare.is_refused(Request::Listen(Handle(1)), fds));
    }
}

/// Fills every kind of memory that he shares with noise, and has the service look at it.
fn scribble(path: &Path, round: usize) {
    let (bare, own) = (Bare::attach(path), bind(INTRUDERS));
    let (_, [Some(context), Some(wake), ..]) = bare.call(Request::Open, &[]).unwrap() else {
        panic!("no context")
    };
    let (accept_queue, _) = bare.listen(1, &own);
    let arena = bare.memory(Request::MapArena(Handle(2), bare.connect(2, INTRUDERS)), &[]);
    let mut contents = vec![0; 2 << 20];
    arena.read_exact_at(&mut contents, 0).unwrap();
    assert!(contents[1 << 20..].iter().all(|&byte| byte == 0), "a new arena holds someone's bytes");

    let (waiter, kicks) = (bare.memory(NEW_WAITER, &[]), ContextMemory::open(context.as_fd()).unwrap());
    for memory in [arena, accept_queue, waiter, context.into()] {
        let length = memory.metadata().unwrap().len().min(1 << 20).try_into().unwrap();
        memory.write_all_at(&noise(length + round)[..length], 0).unwrap();
        for index in 0..GUESSES {
            kicks.kicks(0).unwrap().mark(index, index, Change::all());
        }
        rustix::io::write(&wake, &1u64.to_ne_bytes()).unwrap();
        bare.call(Request::Connect(Handle(3), INTRUDERS), &[]);
    }
    assert!(bare.call(Request::Sync, &[]).is_none(), "he was not evicted");
}

/// Asks without ever taking an answer, until he is cut off.
fn stop_reading(path: &Path) {
    let bare = Bare::attach(path);
    let ask = || control::send(bare.0.as_fd(), &Request::Stat, &[]);
    eventually("he is cut off", || {
        (0..100).any(|_| ask().is_err_and(|error| error != rustix::io::Errno::AGAIN))
    });
}

/// Takes waiters, forks and attachments until each is refused, and keeps them.
fn hog(path: &Path) -> Vec<Bare> {
    let first = Bare::attach(path);
    assert!((0..20).all(|_| first.is_granted(NEW_WAITER, &[])));
    let fork = |_| {
        let (own, services) = control_pair();
        first.is_granted(Request::Fork { wait: true }, &[services.as_fd()]).then_some(Bare(own))
    };
    let mut held: Vec<_> = (0..400).map_while(fork).collect();
    assert!((20..200).contains(&held.len()), "{} forks", held.len());
    assert_eq!(first.call(NEW_WAITER, &[]).unwrap().0, Reply::Refused(Refusal::Exhausted));
    assert!(!Bare::attach(path).is_granted(Request::Sync, &[]));
    held.push(first);
    held
}

#[test]
fn another_user_can_neither_read_nor_disturb_connections_on_the_fast_path() {
    let Some(host) = shared_host("--no-splice") else { return };
    let (victim, path) = (start_victim(&host), host.path("tasio.sock"));
    let _held = host.as_user(INTRUDER, || {
        guess(&path);
        claim_port(&path);
        for round in 0..8 {
            scribble(&path, round);
        }
        stop_reading(&path);
        hog(&path)
    });
    assert_eq!(host.tenant(NEWCOMER, "knock 7002").succeed(), "ok EINPROGRESS\n");
    assert_eq!(host.counter("/evictions"), 8);
    assert!(host.counter("/limits_reached/descriptors") >= 3);
    finish(&host, victim);
}

/// The names of all the host's sockets, which the kernel tells any user.
fn all_sockets(host: &Host) -> Vec<SocketName> {
    let parse = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let cookie = words.iter().find_map(|word| word.strip_prefix("sk:")).unwrap();
        let cookie = u64::from_str_radix(cookie, 16).unwrap();
        SocketName { cookie, local: words[3].parse().unwrap(), remote: words[4].parse().ok() }
    };
    host.plain("ss -Htnae").succeed().lines().map(parse).collect()
}

/// Offers and declares the others' sockets by their true names, with all that he could pass for a proof.
fn forge_offers(path: &Path, others: &[SocketName]) {
    let (bare, own) = (Bare::attach(path), TcpStream::connect(VICTIMS).unwrap());
    let (proof, empty) = (proof_of(&own), epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
    for &name in others {
        for fds in [&[][..], &[proof.as_fd()], &[empty.as_fd()], &[bare.0.as_fd()]] {
            let mixed = SocketName { cookie: name_of(&own).cookie, ..name };
            for request in [offer(name), offer(mixed), Request::Declare(name)] {
                assert!(bare.is_refused(request, fds), "{request:?}");
            }
        }
        bare.tell(Request::Withdraw(name.cookie));
        for id in (1..GUESSES).filter_map(NonZeroU32::new) {
            assert!(bare.is_refused(Request::MapWaiter(name.cookie, WaiterId(id)), &[]));
        }
    }
}

/// Connects to the victim, and offers his end.
fn offer_own(bare: &Bare) -> (TcpStream, Side, File, SpliceMemory) {
    let own = TcpStream::connect(VICTIMS).unwrap();
    let (side, file, memory) = bare.offer(&own);
    (own, side, file, memory)
}

/// Splices a connection of his own with the victim, and fills all that he then shares with it with noise.
fn scribble_as_a_peer(path: &Path, round: usize) {
    let bare = Bare::attach(path);
    let (mut own, side, file, memory) = offer_own(&bare);
    let name = name_of(&own);
    let mut contents = vec![0; 1 << 20];
    file.read_exact_at(&mut contents, 0).unwrap();
    assert!(contents[1024..].iter().all(|&byte| byte == 0), "a new splice holds someone's bytes");
    assert!(file.set_len(0).is_err());
    memory.end(side).reach(Stage::JOINED | Stage::READY);
    let mut granted = Vec::new();
    eventually("the victim has a waiter for him", || {
        own.write_all(b"x").unwrap();
        let ask = |id| bare.call(Request::MapWaiter(name.cookie, WaiterId(id)), &[]).unwrap().1;
        let answers = (1..GUESSES).filter_map(NonZeroU32::new).map(ask);
        granted = answers.filter_map(|[set, ringer, ..]| set.map(File::from).zip(ringer)).collect();
        !granted.is_empty()
    });
    assert_eq!(granted.len(), 1, "he was given a waiter that is for another user");
    let (set, ringer) = &granted[0];
    for turn in 0..50 {
        for memory in [&file, set] {
            memory.write_all_at(&noise(4096 + 50 * round + turn)[..4096], 0).unwrap();
        }
        control::doorbell::ring(ringer.as_fd());
        // The victim may have reset the connection by now.
        let _ = own.write(b"x");
        std::thread::yield_now();
    }
}

#[test]
fn another_user_can_neither_read_nor_disturb_spliced_connections() {
    let Some(host) = shared_host("") else { return };
    let server = host.tenant(VICTIM, "echo_without_blocking");
    server.await_line("listening");
    host.plain("install -t .").arg(source("programs/chatter.py")).succeed();
    let client = host.tasio_as(NEWCOMER, &format!("run -- {PYTHON} chatter.py 7000")).start();
    let (traffic, path) = (Traffic { server, client }, host.path("tasio.sock"));
    traffic.await_rounds("spliced");
    let others = all_sockets(&host);
    assert_eq!(others.len(), 7);
    let _held = host.as_user(INTRUDER, || {
        forge_offers(&path, &others);
        for round in 0..8 {
            scribble_as_a_peer(&path, round);
        }
        stop_reading(&path);
        hog(&path)
    });
    traffic.await_rounds("spliced");
    let stat = host.stat();
    let rows = stat["open_connections"].as_array().unwrap();
    assert_eq!(rows.iter().filter(|row| row["user"] == NEWCOMER).count(), 3, "{stat}");
    traffic.finish();
}

#[test]
fn a_stranger_who_keeps_a_splice_s_memory_keeps_none_of_the_pages_that_the_program_has_touched() {
    let Some(host) = shared_host("") else { return };
    let server = host.tenant(VICTIM, "echo_without_blocking");
    server.await_line("listening");
    host.as_user(INTRUDER, || {
        let bare = Bare::attach(&host.path("tasio.sock"));
        let (mut own, side, file, memory) = offer_own(&bare);
        memory.end(side).reach(Stage::JOINED | Stage::READY);
        eventually("the victim has taken over", || memory.end(side.other()).has(Stage::READY));
        let (ring, bytes_held) = (memory.ring(side), || file.metadata().unwrap().blocks() * 512);
        let lock = ring.try_lock().unwrap();
        assert!(lock.open(1, 0, Ring::CAPACITY));
        lock.commit(ring.tail(), lock.reserve(ring.tail(), 1 << 20)).unwrap();
        own.write_all(b"x").unwrap();
        eventually("the victim has read what he never wrote", || ring.consumed() > 100_000);
        drop(own);
        eventually("the pages are free", || bytes_held() <= 64 << 10);
    });
}

#[test]
fn a_stranger_who_keeps_the_program_waiting_is_spliced_no_more_and_others_still_are() {
    let Some(host) = shared_host("") else { return };
    let server = host.tenant(VICTIM, "echo_without_blocking");
    server.await_line("listening");
    host.as_user(INTRUDER, || {
        let bare = Bare::attach(&host.path("tasio.sock"));
        eventually("the victim refuses a splice", || {
            let (mut own, side, _, memory) = offer_own(&bare);
            let _lock = memory.ring(side.other()).try_lock();
            memory.end(side).reach(Stage::JOINED);
            for _ in 0..10 {
                own.write_all(b"x").unwrap();
                own.read_exact(&mut [0]).unwrap();
            }
            memory.is_sealed() && !memory.end(side.other()).has(Stage::READY)
        });
    });
    host.plain("install -t .").arg(source("programs/chatter.py")).succeed();
    let client = host.tasio_as(NEWCOMER, &format!("run -- {PYTHON} chatter.py 7000")).start();
    Traffic { server, client }.await_rounds("spliced");
}

#[test]
fn a_declaration_kept_after_its_socket_has_closed_puts_no_rule_on_the_ports_next_user() {
    let Some(mut host) = Host::new() else { return };
    host.hand_to_nobody();
    host.write("tasio.toml", format!("[[rule]]\naction = 'deny'\ndirection = 'in'\nuser = {INTRUDER}"));
    host.serve("--config tasio.toml");
    let (_squatter, socket) = host.as_user(INTRUDER, || {
        let (bare, socket) = (Bare::attach(&host.path("tasio.sock")), bind(VICTIMS));
        let name =
            SocketName { cookie: sockopt::socket_cookie(&socket).unwrap(), local: VICTIMS, remote: None };
        assert!(bare.is_granted(Request::Declare(name), &[proof_of(&socket).as_fd()]));
        (bare, socket)
    });
    assert!(host.holder(None, "visit 127.0.0.1 7000 1").finish().stderr.contains("PermissionError"));
    net::shutdown(socket, net::Shutdown::Read).unwrap();
    assert_eq!(host.tenant(VICTIM, "knock 7000").succeed(), "ok EINPROGRESS\n");
}

#[test]
fn a_listener_kept_after_its_socket_has_closed_gets_nothing_of_the_ports_next_user() {
    let Some(host) = shared_host("--no-splice") else { return };
    let path = host.path("tasio.sock");
    let (_squatter, accept_queue) = host.as_user(INTRUDER, || {
        let bare = Bare::attach(&path);
        let (_, accept_queue) = bare.listen(1, &bind(VICTIMS));
        (bare, accept_queue)
    });
    finish(&host, start_victim(&host));
    assert_eq!(accept_queue.peek(), None);
}

#[test]
fn a_listener_kept_after_its_socket_has_ended_loses_the_port_to_a_server_on_the_kernel() {
    for is_closed in [true, false] {
        let Some(host) = shared_host("--no-splice") else { return };
        let path = host.path("tasio.sock");
        let _squatter = host.as_user(INTRUDER, || {
            let (bare, socket) = (Bare::attach(&path), bind(VICTIMS));
            bare.listen(1, &socket);
            bare.connect(2, VICTIMS);
            net::shutdown(&socket, net::Shutdown::Read).unwrap();
            (bare, (!is_closed).then_some(socket))
        });
        host.as_user(VICTIM, || {
            let (_server, caller, mut handle) = (bind(VICTIMS), Bare::attach(&path), 1);
            eventually("callers are sent to the kernel", || {
                let (reply, _) = caller.call(Request::Connect(Handle(handle), VICTIMS), &[]).unwrap();
                handle += u32::from(matches!(reply, Reply::Placed(_)));
                reply == Reply::Refused(Refusal::NoListener)
            });
        });
    }
}

#[test]
fn no_client_can_be_made_that_would_never_hang_up() {
    let Some(host) = shared_host("") else { return };
    let (bare, (one, other), fork) =
        (Bare::attach(&host.path("tasio.sock")), control_pair(), Request::Fork { wait: true });
    assert!(bare.is_granted(fork, &[one.as_fd()]));
    for socket in [&one, &other, &bare.0] {
        assert!(bare.is_refused(fork, &[socket.as_fd()]));
    }
    drop((bare, one, other));
    eventually("no client is left", || host.counter("/clients") == 0);
}

#[test]
fn descriptors_that_the_service_did_not_ask_for_are_all_closed() {
    const SO_PASSPIDFD: i32 = 76;
    let Some(host) = shared_host("") else { return };
    let (parent, (own, services)) = (Bare::attach(&host.path("tasio.sock")), control_pair());
    assert!(parent.is_granted(Request::Fork { wait: true }, &[services.as_fd()]));
    // SAFETY: the value is an `int`, with its length. A kernel that lacks the option says so.
    unsafe { libc::setsockopt(services.as_raw_fd(), libc::SOL_SOCKET, SO_PASSPIDFD, [1].as_ptr().cast(), 4) };
    let (child, service) = (Bare(own), host.service.as_ref().unwrap().id());
    let open = || std::fs::read_dir(format!("/proc/{service}/fd")).unwrap().count();
    let before = open();
    assert!((0..30).all(|_| child.is_granted(Request::Sync, &[parent.0.as_fd(); 3])));
    eventually("they are closed", || open() <= before);
}

#[test]
fn a_burst_of_descriptors_from_one_process_cuts_off_no_other_of_its_user() {
    let Some(mut host) = Host::new() else { return };
    host.serve("");
    let (path, (pipe, _)) = (host.path("tasio.sock"), std::io::pipe().unwrap());
    let (honest, noisy) = (Bare::attach(&path), Bare::attach(&path));
    let (fds, mut space) =
        ([pipe.as_fd(); 250], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(250))]);
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    assert!(ancillary.push(SendAncillaryMessage::ScmRights(&fds)));
    let hello = [0, ABI_VERSION.try_into().unwrap()];
    for _ in 0..10 {
        for _ in 0..40 {
            net::sendmsg(&noisy.0, &[IoSlice::new(&hello)], &mut ancillary, SendFlags::NOSIGNAL).unwrap();
        }
        assert!(honest.is_granted(Request::Sync, &[]) && noisy.is_granted(Request::Sync, &[]));
    }
}
