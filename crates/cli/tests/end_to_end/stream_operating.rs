//! `tasio stream` in service: signals, its user, its logs, slow file systems, and the players of other origins.

use std::fs;

use rustix::process::Signal;

use crate::rig::{Host, Launch, Network, PYTHON, Process, Stack, TASIO_IP, eventually, source};
use crate::streaming::{arguments, assert_serves, start, stock};

const HTTP: &str = "http://127.0.0.1:80";
const HTTPS: &str = "https://127.0.0.1:443";

fn serve(host: &Host, url: &str, flags: &str) -> Process {
    start(host, &mut host.tasio(&format!("{} {flags}", arguments(url))))
}

/// Sends SIGHUP, and waits until the server has logged these words once more.
#[track_caller]
fn reload(server: &Process, words: &str) {
    let before = server.stderr().matches(words).count();
    server.signal(Signal::HUP);
    eventually(&format!("it logs {words:?}"), || server.stderr().matches(words).count() > before);
}

fn text_of(host: &Host, name: &str) -> String {
    fs::read_to_string(host.path(name)).unwrap_or_default()
}

fn assert_no_response_is_cut(host: &Host, client: &Host, url: &str) {
    stock(host);
    let server = serve(host, url, "--access-log log");
    let mut viewers = client.program(PYTHON);
    let viewers = viewers.arg(source("programs/viewers.py")).arg(url).arg(host.path("root/film.ts")).start();
    let await_more = || {
        let before = viewers.stdout().lines().count();
        eventually("more have been served", || {
            viewers.has_exited() || viewers.stdout().lines().count() > before + 8
        });
    };
    for _ in 0..3 {
        await_more();
        tasio_rig::certify(&host.path(""), &[TASIO_IP]).unwrap();
        reload(&server, "reloaded");
    }
    await_more();
    assert!(!viewers.has_exited());
    server.signal(Signal::TERM);
    let stopped = server.finish();
    assert!(stopped.status.success() && !stopped.stderr.contains("cut_short"), "{}", stopped.stderr);
    let fetched = viewers.succeed().lines().count();
    assert_eq!(text_of(host, "log").lines().filter(|line| line.contains(" 200 3000001 ")).count(), fetched);
    assert_eq!(text_of(host, "log").lines().count(), fetched);
}

#[test]
fn under_load_reloads_and_a_stop_cut_no_response_short_within_a_host() {
    for (stack, url) in [(Stack::Kernel, HTTPS), (Stack::Spliced, HTTPS), (Stack::Unspliced, HTTP)] {
        let Some(host) = Host::on(stack) else { return };
        assert_no_response_is_cut(&host, &host, url);
    }
}

#[test]
fn under_load_reloads_and_a_stop_cut_no_response_short_on_a_device() {
    for Network { host, peer } in Network::of_both_kinds("") {
        assert_no_response_is_cut(&host, &peer, &format!("https://{TASIO_IP}:443"));
    }
}

#[test]
fn a_stop_ends_an_endless_download_at_its_deadline_or_at_a_second_signal() {
    let Some(host) = Host::new() else { return };
    stock(&host);
    fs::File::create(host.path("root/long")).unwrap().set_len(1 << 40).unwrap();
    for (drain, signals) in
        [("200ms", &[Signal::TERM][..]), ("1h", &[Signal::TERM; 2]), ("1h", &[Signal::INT])]
    {
        let server = serve(&host, HTTP, &format!("--drain {drain} --access-log -"));
        let _ = fs::remove_file(host.path("copy"));
        let curl = host.plain(&format!("curl -s --limit-rate 20M {HTTP}/long -o copy")).start();
        eventually("bytes flow", || host.path("copy").exists());
        for (earlier, &signal) in signals.iter().enumerate() {
            server.signal(signal);
            eventually("it is stopping", || server.stderr().matches("stopping").count() > earlier);
        }
        let stopped = server.finish();
        assert!(stopped.status.success() && stopped.stderr.contains("cut_short=1"), "{}", stopped.stderr);
        assert!(stopped.stdout.contains("\"GET /long HTTP/1.1\" 200 "), "{}", stopped.stdout);
        assert!(!curl.finish().status.success());
    }
}

#[test]
fn a_server_that_has_given_up_root_still_reloads_files_that_only_root_may_open() {
    let Some(Network { host, peer }) = Network::owning("") else { return };
    let url = &format!("https://{TASIO_IP}:443");
    let film = stock(&host);
    host.shell("mkdir -m 700 private; ln -s ../key.pem private/key; chmod 600 key.pem");
    let line =
        "stream root --listen 443 --cert cert.pem --key private/key --access-log private/log --user nobody";
    let server = start(&host, &mut host.tasio(line));
    assert_serves(&host, &peer, url, &film);
    assert_eq!(host.kernel_connections(), 0);
    let ids =
        format!("cat /proc/{}/task/*/status | grep -E '^(Uid|Gid|Groups|CapPrm):' | sort -u", server.id());
    let ids = Vec::from_iter(host.shell(&ids).split_whitespace().map(String::from)).join(" ");
    let nobody = ["65534"; 4].join(" ");
    assert_eq!(ids, format!("CapPrm: 0000000000000000 Gid: {nobody} Groups: 65534 Uid: {nobody}"));

    tasio_rig::certify(&host.path(""), &[TASIO_IP]).unwrap();
    host.shell("mv private/log private/log.1");
    reload(&server, "reloaded");
    assert_serves(&host, &peer, url, &film);
    eventually("the new log has lines", || text_of(&host, "private/log").contains("film.ts"));

    host.shell("echo secret >private/other; ln -sf other private/log; chown -h 4711 private/log");
    reload(&server, "follows no link");
    let opener = host.shell(&format!("cat /proc/{0}/task/{0}/children", server.id()));
    server.signal(Signal::TERM);
    server.succeed();
    assert_eq!(text_of(&host, "private/other"), "secret\n");
    eventually("the opener has ended", || fs::read_link(format!("/proc/{}/exe", opener.trim())).is_err());
}

#[test]
fn a_user_who_is_unknown_or_cannot_enter_the_root_is_named_at_the_start() {
    let Some(host) = Host::new() else { return };
    host.shell("mkdir -m 700 root");
    for (user, cause) in [("no-such-user", "there is no user"), ("4711", "that this user can enter")] {
        let outcome = host.tasio(&format!("stream root --listen 80 --user {user}")).start().finish();
        assert!(!outcome.status.success() && outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
}

#[test]
fn a_full_disk_under_the_log_stops_no_response_and_tears_no_line() {
    let Some(host) = Host::new() else { return };
    let film = stock(&host);
    let script = format!(
        "mkdir logs; mount -t tmpfs -o size=64k none logs; fallocate -l 60k logs/filler; exec \"$0\" {} --access-log logs/log",
        arguments(HTTP)
    );
    let server = start(&host, host.plain("unshare --mount sh -ec").arg(script).arg(crate::rig::tasio()));
    let logs = format!("/proc/{}/cwd/logs", server.id());
    host.plain(&format!("curl -sSfI {HTTP}/film.ts?[100-199]")).succeed();
    eventually("it warns", || server.stderr().contains("No space left"));
    assert_serves(&host, &host, HTTP, &film);
    fs::remove_file(format!("{logs}/filler")).unwrap();
    host.plain(&format!("curl -s {HTTP}/last")).succeed();
    let log = || fs::read_to_string(format!("{logs}/log")).unwrap();
    eventually("it logs again", || log().contains("/last"));
    assert!(
        log().lines().all(|line| line.starts_with("127.0.0.1 ") && line.matches('"').count() == 6),
        "{}",
        log()
    );
}

#[test]
fn failed_handshakes_are_logged_with_their_cause_but_cannot_fill_the_log() {
    let Some(host) = Host::new() else { return };
    stock(&host);
    let server = serve(&host, HTTPS, "");
    assert!(!host.plain(&format!("curl -s {HTTPS}/")).start().finish().status.success());
    eventually("it logs the client's alert", || {
        server.stderr().contains("with 127.0.0.1 failed: received fatal alert")
    });
    host.plain("curl -s http://127.0.0.1:443/[1-500]").start().finish();
    server.signal(Signal::TERM);
    let log = server.finish().stderr;
    assert!((1..50).contains(&log.matches("may be plain HTTP").count()), "{log}");
}

#[test]
fn openssl_gets_the_right_bytes_with_tls_1_2_and_with_chacha20() {
    let Some(host) = Host::new() else { return };
    let film = stock(&host);
    host.shell("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tasio -out cert.pem -keyout key.pem");
    let _server = serve(&host, HTTPS, "");
    for flags in [
        "--tls-max 1.2 --ciphers ECDHE-RSA-AES128-GCM-SHA256",
        "--tls-max 1.2 --ciphers ECDHE-RSA-AES256-GCM-SHA384",
        "--tls-max 1.2 --ciphers ECDHE-RSA-CHACHA20-POLY1305",
        "--tlsv1.3 --tls13-ciphers TLS_CHACHA20_POLY1305_SHA256",
    ] {
        // The second fetch resumes the session of the first.
        host.plain(&format!("curl -sSfk {flags} -H Connection:close {HTTPS}/film.ts?[1-2] -o copy#1"))
            .succeed();
        assert!(["copy1", "copy2"].iter().all(|name| fs::read(host.path(name)).unwrap() == film), "{flags}");
    }
}

#[test]
fn a_file_system_that_has_stalled_holds_up_only_the_requests_for_its_files() {
    let Some(host) = Host::new() else { return };
    let film = stock(&host);
    host.shell("mkdir far root/far; cp root/film.ts far; echo text >far/short");
    // Names stay cached, so that only opening and reading wait for the daemon.
    let mut daemon =
        host.plain("unshare --mount bindfs -f -o entry_timeout=600,attr_timeout=600 far root/far");
    let daemon = daemon.start();
    let mounted = format!("/proc/{}/root{}", daemon.id(), host.path("root/far/film.ts").display());
    eventually("it is mounted", || fs::exists(&mounted).unwrap());
    let mut server = host.plain(&format!("taskset 1 nsenter --mount --target {} env --chdir", daemon.id()));
    server.arg(host.path("")).arg(crate::rig::tasio()).args(arguments(HTTP).split_whitespace());
    let server = start(&host, &mut server);
    assert_serves(&host, &host, &format!("{HTTP}/far"), &film);

    daemon.signal(Signal::STOP);
    // Together these ask for more than there are threads to wait with.
    let ask = format!("curl -sSfZ --parallel-immediate --parallel-max 300 {HTTP}/far/short?[1-300]");
    let stalled = [(); 2].map(|()| host.plain(&ask).start());
    let asked = "ss -Htni state established sport = :80 | grep -c bytes_received || true";
    eventually("all have asked", || host.shell(asked).trim() == "600");
    let opening =
        format!("cat /proc/{}/task/*/syscall | grep -c '^{} ' || true", server.id(), libc::SYS_openat2);
    eventually("every thread for remote files waits", || host.shell(&opening).trim() == "128");
    // The kernel has no name cached for this one, so it too is opened in the background.
    assert_eq!(host.plain(&format!("curl -s {HTTP}/never-seen")).succeed(), "404 Not Found\n");
    assert_serves(&host, &host, HTTP, &film);
    assert!(!stalled.iter().any(Process::has_exited));
    daemon.signal(Signal::CONT);
    for curl in stalled {
        assert_eq!(curl.succeed(), "text\n".repeat(300));
    }
}

#[test]
fn hls_js_in_chromium_plays_a_stream_of_another_origin_only_if_that_allows_it() {
    let Some(host) = Host::new() else { return };
    stock(&host);
    let encode = "-f lavfi -i testsrc=duration=2:size=160x120:rate=10 -c:v libx264 -pix_fmt yuv420p -g 10";
    // With one file, the player asks for its segments as ranges.
    host.plain(&format!("ffmpeg -v error {encode} -hls_time 1 -hls_flags single_file root/show.m3u8"))
        .succeed();
    let library = source("../../../target/hls.js/hls.min.js");
    host.plain("install -t root").arg(source("programs/player.html")).arg(library).succeed();
    for (flags, outcome) in [("--cors http://127.0.0.1:80", "frames=20"), ("", "manifestLoadError")] {
        let page = serve(&host, HTTP, "--access-log -");
        let _origin = serve(&host, HTTPS, flags);
        let _ = fs::remove_dir_all(host.path("profile"));
        let browser = "chromium --headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run \
            --ignore-certificate-errors --remote-debugging-port=0 --user-data-dir=profile";
        let mut browser = host.plain(&format!("{browser} {HTTP}/player.html?{HTTPS}/show.m3u8"));
        let _browser = browser.env("HOME", host.path("")).env("TMPDIR", host.path("")).start();
        eventually("the page reports", || page.stdout().contains("/outcome"));
        assert!(page.stdout().contains(&format!("/outcome?{outcome} ")), "{}", page.stdout());
    }
}
