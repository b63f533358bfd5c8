//! `tasio stream`, with real clients on every path, and on hosts that refuse what it would like to use.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

use crate::rig::{Host, Launch, NOBODY, Network, PYTHON, Process, Stack, TASIO_IP, eventually, noise};

const LOOPBACK: &str = "127.0.0.1";
const LEN: usize = 3_000_001;

/// Gives a host a root with one file, and a certificate.
pub(crate) fn stock(host: &Host) -> Vec<u8> {
    let film = noise(LEN);
    fs::create_dir(host.path("root")).unwrap();
    host.write("root/film.ts", &film);
    tasio_rig::certify(&host.path(""), &[LOOPBACK, TASIO_IP, Network::OWNED[0]]).unwrap();
    film
}

/// The arguments of a server of this URL's scheme and address.
pub(crate) fn arguments(url: &str) -> String {
    let (scheme, address) = url.split_once("://").unwrap();
    format!(
        "stream root --listen {address} {}",
        if scheme == "https" { "--cert cert.pem --key key.pem" } else { "" }
    )
}

pub(crate) fn start(host: &Host, command: &mut Command) -> Process {
    let server = command.start();
    eventually("the server is ready", || {
        assert!(!server.has_exited(), "the server did not start");
        server.stderr().contains("serving root")
    });
    // An answer shows that the service has caught up with its clients.
    host.has_service();
    server
}

/// The whole file and some odd ranges, all at once.
pub(crate) fn assert_serves(server: &Host, client: &Host, url: &str, film: &[u8]) {
    let ranges = [0..LEN, 1..2, 4095..300_001, 1_234_567..2_345_678, LEN - 17..LEN];
    let fetches = ranges.map(|range| {
        let mut curl = client.program(&format!("curl -sSf {url}/film.ts -o {} --cacert", range.start));
        let flag = (range.len() != LEN).then(|| format!("-r{}-{}", range.start, range.end - 1));
        (curl.arg(server.path("cert.pem")).args(flag).start(), range)
    });
    for (curl, range) in fetches {
        curl.succeed();
        assert!(
            fs::read(client.path(&range.start.to_string())).unwrap() == film[range.clone()],
            "{url}: {range:?}"
        );
    }
}

fn assert_serves_both_ways(server: &Host, client: &Host, ip: &str) {
    let film = stock(server);
    for url in [format!("http://{ip}:80"), format!("https://{ip}:443")] {
        let _server = start(server, &mut server.tasio(&arguments(&url)));
        assert_serves(server, client, &url, &film);
    }
}

#[test]
fn curl_gets_the_right_bytes_as_a_linux_peer_that_loses_packets() {
    for network in Network::of_both_kinds("") {
        network.lose(1);
        assert_serves_both_ways(&network.host, &network.peer, TASIO_IP);
        assert!(network.host.counter("/tcp/retransmissions") > 0);
        assert_eq!(network.host.kernel_connections() != 0, network.host.shares_addresses);
    }
}

#[test]
fn on_the_kernel_s_address_no_run_of_small_files_gets_a_viewer_taken_over() {
    let Some(mut network) = Network::facing_linux("") else { return };
    network.host.tcp_policy = None;
    let (Network { host, peer }, url) = (network, &format!("http://{TASIO_IP}:80"));
    stock(&host);
    host.write("root/live.m3u8", "#");
    let _server = start(&host, &mut host.tasio(&arguments(url)));
    assert_eq!(peer.plain(&format!("curl -sSf {url}/live.m3u8?[1-2000]")).succeed().len(), 2000);
    assert_eq!((host.kernel_connections(), host.counter("/connections/taken_over")), (1, 0));
}

#[test]
fn an_address_that_only_the_service_has_can_be_served_at() {
    let Some(network) = Network::facing_linux(Network::OWNING) else { return };
    assert_serves_both_ways(&network.host, &network.peer, Network::OWNED[0]);
}

#[test]
fn clients_on_the_same_host_are_served_whatever_carries_them() {
    for stack in [Stack::Kernel, Stack::Spliced, Stack::Unspliced] {
        let Some(host) = Host::on(stack) else { return };
        assert_serves_both_ways(&host, &host, LOOPBACK);
        assert_eq!(host.kernel_connections() != 0, stack != Stack::Unspliced);
    }
}

#[test]
fn a_download_is_spliced_with_the_preloaded_library_and_outlives_the_service() {
    let (Some(mut host), url) = (Host::on(Stack::Spliced), "https://127.0.0.1:443") else { return };
    let film = stock(&host);
    let _server = start(&host, &mut host.tasio(&arguments(url)));
    let fetch =
        |host: &Host, flags| host.program(&format!("curl -sSfk {flags} {url}/film.ts -o copy")).start();
    fetch(&host, "").succeed();
    assert!(fs::read(host.path("copy")).unwrap() == film);
    assert_eq!(host.counter("/connections/spliced"), 1);

    let slow = fetch(&host, "--limit-rate 2M");
    eventually("it is spliced too", || host.counter("/connections/spliced") > 1);
    host.service.take().unwrap().signal(Signal::KILL);
    slow.succeed();
    assert!(fs::read(host.path("copy")).unwrap() == film);
}

#[test]
fn a_user_whose_memory_is_limited_is_served() {
    let Some(mut host) = Host::new() else { return };
    host.write("tasio.toml", "no-splice = true\n[users.root]\nmemory = '16 MiB'");
    host.serve("--config tasio.toml");
    assert_serves_both_ways(&host, &host, LOOPBACK);
}

#[test]
fn the_server_outlives_its_service() {
    let (Some(mut host), url) = (Host::on(Stack::Unspliced), "https://127.0.0.1:443") else { return };
    let (film, _server) = (stock(&host), start(&host, &mut host.tasio(&arguments(url))));
    fs::File::create(host.path("root/long")).unwrap().set_len(1 << 40).unwrap();
    let cut_off = host.program(&format!("curl -sk --limit-rate 20M {url}/long -o /dev/null")).start();
    eventually("bytes flow", || host.counter("/tcp/bytes_sent") > 1 << 20);
    host.service.take().unwrap().signal(Signal::KILL);
    assert!(cut_off.finish().status.code().is_some_and(|code| code != 0));
    host.serve("--no-splice");
    eventually("the new service carries the files", || {
        assert_serves(&host, &host, url, &film);
        host.counter("/tcp/bytes_sent") > LEN as u64
    });
}

#[test]
fn ffmpeg_plays_an_hls_stream() {
    let (Some(Network { host, peer }), url) = (Network::owning(""), "https://10.9.0.1:443") else {
        return;
    };
    stock(&host);
    let encode = "-f lavfi -i testsrc=duration=4:size=160x120:rate=10 -c:v mpeg2video -g 10 -hls_time 1 -hls_list_size 0";
    host.plain(&format!("ffmpeg -v error {encode} root/show.m3u8")).succeed();
    let _server = start(&host, &mut host.tasio(&arguments(url)));
    let play = |host: &Host, place| {
        host.plain(&format!("ffmpeg -v error -xerror -i {place}/show.m3u8 -f framemd5 -")).succeed()
    };
    let frames = play(&peer, url);
    assert_eq!(frames, play(&host, "root"));
    assert_eq!(frames.lines().filter(|line| !line.starts_with('#')).count(), 40);
    assert_eq!(host.kernel_connections(), 0);
}

#[test]
fn serving_a_file_puts_none_of_it_in_the_page_cache() {
    let (Some(host), url) = (Host::on(Stack::Unspliced), "http://127.0.0.1:80") else { return };
    // The usual temporary directory may be in memory.
    let (film, disk) = (stock(&host), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    host.shell(&format!(
        "dd if=root/film.ts of={0}/film.ts bs=1M; rm -r root; ln -s {0} root",
        disk.path().display()
    ));
    host.shell("sync root/film.ts; dd if=root/film.ts iflag=nocache count=0");
    let _server = start(&host, &mut host.tasio(&arguments(url)));
    assert_serves(&host, &host, url, &film);
    assert_eq!(host.plain("fincore -nbo RES root/film.ts").succeed().trim(), "0");
}

#[test]
fn clients_that_stop_reading_hold_little_memory() {
    const CLIENTS: usize = 500;
    const STALL: &str = "
import signal, socket, ssl, sys
from concurrent.futures import ThreadPoolExecutor
context = ssl.create_default_context(cafile=sys.argv[1])
def ask(_):
    client = socket.create_connection(('10.9.0.1', 8000))
    if sys.argv[2] == 'https':
        client = context.wrap_socket(client, server_hostname='10.9.0.1')
    client.sendall(b'GET /film.ts HTTP/1.0\\r\\n\\r\\n')
    return client
# One at a time, each handshake would wait for a busy machine's scheduler several times over.
clients = list(ThreadPoolExecutor(16).map(ask, range(int(sys.argv[3]))))
assert all(client.recv(1) for client in clients)
print('stalled')
signal.pause()
";
    for scheme in ["http", "https"] {
        let Some(Network { host, peer }) = Network::owning("") else { return };
        stock(&host);
        let server = start(&host, &mut host.tasio(&arguments(&format!("{scheme}://{TASIO_IP}:8000"))));
        let resident = || {
            let status = fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
            let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
            kibibytes.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
        };
        let before = resident();
        let mut stall = peer.plain(&format!("{PYTHON} -c"));
        let clients =
            stall.arg(STALL).arg(host.path("cert.pem")).args([scheme, &CLIENTS.to_string()]).start();
        clients.await_line("stalled");
        let mut sent = 0;
        eventually("every window is shut", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            std::mem::replace(&mut sent, host.counter("/tcp/bytes_sent")) == sent
        });
        eventually("each takes under 48 KiB", || resident() < before + CLIENTS * (48 << 10));
    }
}

/// Serves twice, and gives the one warning.
fn warning_of(host: &Host, command: impl FnOnce(&str) -> Command) -> String {
    let (film, url) = (stock(host), "https://127.0.0.1:8443");
    let server = start(host, &mut command(&arguments(url)));
    for _ in 0..2 {
        assert_serves(host, host, url, &film);
    }
    eventually("it warns", || server.stderr().contains("WARN"));
    assert_eq!(server.stderr().matches("WARN").count(), 1, "{}", server.stderr());
    server.stderr()
}

#[test]
fn a_file_system_without_direct_reads_is_read_normally() {
    let Some(host) = Host::on(Stack::Unspliced) else { return };
    let warning = warning_of(&host, |arguments| {
        let script = format!(
            "mv root disk; mkdir root; mount -t ramfs none root; cp disk/* root; exec \"$0\" {arguments}"
        );
        let mut command = host.plain("unshare --mount sh -ec");
        command.arg(script).arg(crate::rig::tasio());
        command
    });
    assert!(warning.contains("O_DIRECT is refused"), "{warning}");
}

#[test]
fn a_user_who_may_lock_little_memory_reads_into_unregistered_buffers() {
    let Some(host) = Host::on(Stack::Unspliced) else { return };
    let warning = warning_of(&host, |arguments| {
        host.hand_to_nobody();
        host.shell("chmod a+r key.pem");
        host.plain(&format!("taskset 1 prlimit --memlock=200000 {NOBODY} ./tasio {arguments}"))
    });
    assert!(warning.contains("ulimit -l"), "{warning}");
}

#[test]
fn a_sandbox_without_io_uring_is_served_from() {
    let Some(host) = Host::on(Stack::Unspliced) else { return };
    let warning = warning_of(&host, |arguments| {
        let mut command = host.tasio(arguments);
        // SAFETY: the function makes one system call and nothing else.
        unsafe { command.pre_exec(forbid_io_uring) };
        command
    });
    assert!(warning.contains("io_uring is refused"), "{warning}");
}

fn forbid_io_uring() -> std::io::Result<()> {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_io_uring_setup.try_into().unwrap(), 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned(), 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    // SAFETY: the filter and its steps outlive the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
