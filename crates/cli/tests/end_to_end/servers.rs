//! Real servers and their own clients give the right bytes, and every connection is accelerated.

use std::fs::{self, File};

use rustix::process::Signal;

use crate::rig::{Host, Launch, Network, PEER_IP, Process, Stack, TASIO_IP, eventually, noise};

const LOOPBACK: &str = "127.0.0.1";

/// A server, and the host from which it is used.
struct Served<'a> {
    process: Process,
    server: &'a Host,
    client: &'a Host,
    left_to_kernel: [i128; 2],
}

fn left_to_kernel(host: &Host) -> i128 {
    host.service.as_ref().map_or(0, |_| host.left_to_kernel())
}

impl<'a> Served<'a> {
    /// Starts a server, and waits until the client's command `probe` gets an answer through tasio.
    fn start(server: &'a Host, client: &'a Host, line: &str, probe: &str) -> Self {
        let process = server.program(line).start();
        let count = || [server, client].map(left_to_kernel);
        eventually("the server answers through tasio", || {
            assert!(!process.has_exited(), "the server did not start");
            let before = count();
            client.program(probe).start().finish().status.success()
                && (count() <= before || server.shares_addresses || client.shares_addresses)
        });
        Self { process, server, client, left_to_kernel: count() }
    }

    /// A connection that is closed `unused`, before the server has accepted it, cannot be spliced.
    fn assert_accelerated(&self, unused: i128) {
        for (host, before) in [self.server, self.client].into_iter().zip(self.left_to_kernel) {
            let more = left_to_kernel(host) - before;
            if host.shares_addresses {
                // A short connection may end before it is taken over, so it is the bytes that tell.
                let (ours, kernel_s) = (host.counter("/tcp/bytes_sent"), host.kernel_bytes());
                assert!(ours > 2 * kernel_s, "the kernel sent {kernel_s} bytes: {}", host.stat());
                continue;
            }
            let splices = host.service.is_some() && host.counter("/connections/spliced") != 0;
            assert!(
                more <= if splices { 2 * unused } else { 0 },
                "the kernel carried {more} ends: {}",
                host.stat()
            );
        }
    }
}

pub(crate) fn exercise_redis(server: &Host, client: &Host, address: &str) {
    let cli = |words: &str| format!("redis-cli -h {address} {words}");
    let redis = Served::start(server, client, "redis-server --protected-mode no", &cli("ping"));
    let ask = |words: &str| client.program(&cli(words)).succeed();
    for length in [1, 1448, 70_000, 8 << 20] {
        let value: String = noise(length).into_iter().map(|byte| char::from(b'0' + byte % 64)).collect();
        client.write("value", &value);
        client.program(&cli("-x set key")).stdin(File::open(client.path("value")).unwrap()).succeed();
        // The child that saves shares every socket, while the parent goes on using them.
        ask("bgsave schedule");
        assert!(ask("get key") == value + "\n", "a value of {length} bytes came back changed");
    }
    for load in ["-c 50", "-c 4 -P 16", "-c 8 --threads 2"] {
        client.program(&format!("redis-benchmark -h {address} -q -n 3200 {load} lpush list x")).succeed();
    }
    client.program(&format!("redis-benchmark -h {address} -q -n 200 -c 4 -k 0 lpush list x")).succeed();
    // The benchmark may send a few more than it counts.
    assert!((9800..10_000).contains(&ask("llen list").trim().parse::<u32>().unwrap()));
    eventually("the save ends", || ask("info persistence").contains("rdb_bgsave_in_progress:0"));
    server.plain("redis-check-rdb dump.rdb").succeed();
    ask("shutdown nosave");
    // Without keep-alive, each of the benchmark's four clients may have connected again as it ends.
    redis.assert_accelerated(4);
    redis.process.succeed();
}

#[test]
fn redis_runs_spliced() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    exercise_redis(&host, &host, LOOPBACK);
    assert_eq!(host.counter("/tcp/segments_sent"), 0);
    assert!(host.kernel_bytes() < 4 << 20, "the kernel carried {} bytes", host.kernel_bytes());
}

#[test]
fn redis_runs_through_the_fast_path_on_one_host() {
    let Some(host) = Host::on(Stack::Unspliced) else { return };
    exercise_redis(&host, &host, LOOPBACK);
    assert!(host.counter("/tcp/bytes_sent") > 16 << 20);
}

#[test]
fn redis_runs_between_two_services() {
    let Some(Network { host, peer }) = Network::linked() else { return };
    exercise_redis(&host, &peer, TASIO_IP);
    assert!(host.counter("/tcp/bytes_sent") > 8 << 20);
}

#[test]
fn redis_serves_linux_clients() {
    for Network { host, peer } in Network::of_both_kinds("") {
        exercise_redis(&host, &peer, TASIO_IP);
        assert!(host.counter("/tcp/bytes_sent") > 8 << 20);
    }
}

#[test]
fn redis_clients_reach_a_linux_server() {
    for Network { host, peer } in Network::of_both_kinds("") {
        exercise_redis(&peer, &host, PEER_IP);
        assert!(host.counter("/tcp/bytes_sent") > 8 << 20);
    }
}

/// Workers that run as another user than their master, and a proxy in front of the files.
fn nginx_configuration(version: &str) -> String {
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;"));
    format!(
        "daemon off; worker_processes 2; pid nginx.pid; events {{}}
         http {{
             access_log off; sendfile on; tcp_nopush on; {}
             server {{
                 listen 80; root .;
                 location /version {{ return 200 {version}; }}
                 location /proxy/ {{ proxy_pass http://{LOOPBACK}/; }}
             }}
         }}",
        folders.join(" ")
    )
}

fn exercise_nginx(server: &Host, client: &Host, address: &str) {
    let (file, curl) = (noise(6 << 20), |path: &str| format!("curl -fsS http://{address}/{path}"));
    server.write("file", &file);
    server.write("nginx.conf", nginx_configuration("old"));
    let line = format!("nginx -e stderr -c nginx.conf -p {}", server.path("").display());
    let nginx = Served::start(server, client, &line, &curl("version"));
    let download = |path: &str, to: &str| client.program(&format!("{} -o {to}", curl(path))).start();
    let check = |name: &str| assert!(fs::read(client.path(name)).unwrap() == file, "{name} came changed");
    for path in ["file", "proxy/file"] {
        download(path, "copy").succeed();
        check("copy");
    }
    let slow = download("file --limit-rate 8M", "slow");
    eventually("the slow download begins", || client.path("slow").exists());
    server.write("nginx.conf", nginx_configuration("new"));
    nginx.process.signal(Signal::HUP);
    eventually("new workers answer", || client.program(&curl("version")).succeed() == "new");
    slow.succeed();
    check("slow");
    let answers = client.program(&curl("version?[1-200] -H Connection:close --parallel")).succeed();
    assert_eq!(answers.len(), 200 * "new".len());
    nginx.assert_accelerated(0);
    nginx.process.signal(Signal::QUIT);
    let outcome = nginx.process.finish();
    assert_eq!((outcome.status.code(), outcome.stderr.as_str()), (Some(0), ""));
}

#[test]
fn nginx_sends_files_proxies_and_reloads_on_one_host() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    exercise_nginx(&host, &host, LOOPBACK);
}

#[test]
fn nginx_sends_files_proxies_and_reloads_for_linux_clients() {
    for Network { host, peer } in Network::of_both_kinds("") {
        exercise_nginx(&host, &peer, TASIO_IP);
    }
}

fn exercise_memcached(server: &Host, client: &Host, address: &str) {
    client.write("probe", "quit\r\n");
    let probe = format!("socat -t 30 OPEN:probe!!STDOUT TCP:{address}:11211,shut-none");
    let memcached = Served::start(server, client, "memcached -u nobody -t 4", &probe);
    let sessions = [10, 3000, 100_000, 900_000].map(|length| {
        let value = [noise(length), b"\r\n".into()].concat();
        let set = format!("set {length} 0 0 {length}\r\n");
        client.write(
            &format!("{length}.in"),
            [set.as_bytes(), &value, format!("get {length}\r\nquit\r\n").as_bytes()].concat(),
        );
        let line = format!("socat -t 30 OPEN:{length}.in!!CREATE:{length}.out TCP:{address}:11211,shut-none");
        let header = format!("STORED\r\nVALUE {length} 0 {length}\r\n");
        (length, client.program(&line).start(), [header.as_bytes(), &value, b"END\r\n"].concat())
    });
    for (length, session, expected) in sessions {
        session.succeed();
        assert!(
            fs::read(client.path(&format!("{length}.out"))).unwrap() == expected,
            "{length} bytes came changed"
        );
    }
    memcached.assert_accelerated(0);
}

#[test]
fn memcached_s_threads_serve_one_host() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    exercise_memcached(&host, &host, LOOPBACK);
}

#[test]
fn memcached_s_threads_serve_another_service() {
    let Some(Network { host, peer }) = Network::linked() else { return };
    exercise_memcached(&host, &peer, TASIO_IP);
}
