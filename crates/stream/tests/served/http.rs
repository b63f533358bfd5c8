//! What players ask for.

use std::fs::File;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, UNIX_EPOCH};

use crate::site::{Client, Duplex, Site, eventually, request};

/// On either side of a page, a record and the longest read.
const EDGES: [usize; 12] =
    [0, 1, 4095, 4096, 4097, 16_383, 16_384, 16_385, 258_047, 258_048, 258_049, 1_000_003];

#[test]
fn files_of_every_awkward_size_come_whole_on_one_connection() {
    for site in Site::both() {
        let mut client = site.client();
        for len in EDGES {
            let (bytes, reply) = (site.add("file", len), client.get("/file", ""));
            assert!(reply.status == 200 && reply.body == bytes, "{len}");
        }
    }
}

#[test]
fn a_range_may_start_and_end_anywhere() {
    for site in Site::both() {
        let (bytes, mut client) = (site.add("file", 1_000_004), site.client());
        for (first, last) in
            EDGES.iter().flat_map(|&first| EDGES.map(|last| (first, last))).filter(|(a, b)| a <= b)
        {
            let reply = client.get("/file", &format!("Range: bytes={first}-{last}"));
            assert_eq!(
                (reply.status, reply.field("Content-Range")),
                (206, &*format!("bytes {first}-{last}/1000004"))
            );
            assert!(reply.body == bytes[first..=last], "{first}-{last}");
        }
        let reply = client.get("/file", "Range: bytes=1000004-");
        assert_eq!((reply.status, reply.field("Content-Range")), (416, "bytes */1000004"));
    }
}

#[test]
fn offsets_beyond_four_gibibytes_are_served() {
    let site = Site::plain();
    let file = File::create(site.path("long")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"the end", 5 << 30).unwrap();
    assert_eq!(site.client().get("/long", "Range: bytes=-9").body, b"\0\0the end");
}

#[test]
fn pipelined_requests_are_answered_in_order() {
    for site in Site::both() {
        let (long, short, mut client) = (site.add("long", 700_000), site.add("short", 10), site.client());
        let requests = [("GET", "/long"), ("HEAD", "/long"), ("HEAD", "/none"), ("GET", "/short")];
        client.send(&requests.map(|(method, target)| request(method, target, "")).concat().repeat(20));
        for _ in 0..20 {
            assert!(client.reply().body == long);
            assert_eq!(client.head().field("Content-Length"), "700000");
            assert_eq!(client.head().status, 404);
            assert_eq!(client.reply().body, short);
        }
    }
}

#[test]
fn a_request_may_come_a_byte_at_a_time() {
    for site in Site::both() {
        let (bytes, mut client) = (site.add("file", 10), site.client());
        request("GET", "/file", "").chars().for_each(|letter| client.send(&letter.to_string()));
        assert_eq!(client.reply().body, bytes);
    }
}

#[test]
fn a_client_that_has_finished_sending_gets_all_its_answers() {
    let site = Site::plain();
    let (bytes, mut client) = (site.add("file", 3 << 20), Client(std::io::BufReader::new(site.socket())));
    client.send(&request("GET", "/file", "").repeat(2));
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert!(client.reply().body == bytes && client.reply().body == bytes);
    client.assert_closed();
}

#[test]
fn a_connection_lasts_as_its_client_asks() {
    for site in Site::both() {
        let bytes = site.add("file", 100_000);
        for last in [request("GET", "/file", "Connection: TE, Close"), "GET /file HTTP/1.0\r\n\r\n".into()] {
            let mut client = site.client();
            client.send("GET /file HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n");
            assert_eq!(client.reply().field("Connection"), "keep-alive");
            client.send(&last);
            assert!(client.reply().body == bytes);
            client.assert_closed();
        }
    }
}

#[test]
fn conditions_are_judged_by_tag_and_then_by_date() {
    let site = Site::plain();
    site.add("file", 100);
    let touch = |millis| {
        File::open(site.path("file")).unwrap().set_modified(UNIX_EPOCH + Duration::from_millis(millis))
    };
    touch(1_000_000_000_000).unwrap();
    let mut client = site.client();
    let first = client.get("/file", "");
    let (tag, date, earlier) =
        (first.field("ETag"), first.field("Last-Modified"), "Sat, 08 Sep 2001 00:00:00 GMT");
    assert_eq!(date, "Sun, 09 Sep 2001 01:46:40 GMT");
    for (fields, status) in [
        (format!("If-None-Match: \"other\", W/{tag}"), 304),
        ("If-None-Match: *".into(), 304),
        (format!("If-None-Match: \"other\"\nIf-Modified-Since: {date}"), 200),
        (format!("If-Modified-Since: {date}"), 304),
        (format!("If-Modified-Since: {earlier}"), 200),
        ("If-Modified-Since: lately".into(), 200),
        (format!("If-Match: {tag}\nIf-Unmodified-Since: {earlier}"), 200),
        (format!("If-Match: W/{tag}"), 412),
        (format!("If-Unmodified-Since: {earlier}"), 412),
        (format!("Range: bytes=1-\nIf-Range: {tag}"), 206),
        (format!("Range: bytes=1-\nIf-Range: {date}"), 206),
        (format!("Range: bytes=1-\nIf-Range: W/{tag}"), 200),
        (format!("Range: bytes=1-\nIf-Range: {earlier}"), 200),
    ] {
        assert_eq!(client.get("/file", &fields).status, status, "{fields}");
    }
    touch(1_000_000_000_001).unwrap();
    assert_eq!(client.get("/file", &format!("If-None-Match: {tag}")).status, 200);
}

#[test]
fn playlists_and_segments_have_their_media_types() {
    let (site, types) = (
        Site::plain(),
        [
            ("a.m3u8", "application/vnd.apple.mpegurl"),
            ("a.mpd", "application/dash+xml"),
            ("a.TS", "video/mp2t"),
            ("a.m4s", "video/iso.segment"),
            ("a.mp4", "video/mp4"),
            ("a.srt", "application/x-subrip"),
            ("a.m3u", "audio/x-mpegurl"),
            ("a.svg", "image/svg+xml"),
            ("a.mjs", "text/javascript"),
            ("a.wasm", "application/wasm"),
            ("ts", "application/octet-stream"),
        ],
    );
    for (name, expected) in types {
        site.add(name, 1);
        assert_eq!(site.client().get(&format!("/{name}?at=1.txt"), "").field("Content-Type"), expected);
    }
}

#[test]
fn a_port_alone_serves_both_families() {
    let site = Site::with(false, |config| config.listen = "0".parse().unwrap());
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for host in ["127.0.0.1"].into_iter().chain(has_ipv6.then_some("::1")) {
        let socket = TcpStream::connect((host, site.server.address().port())).unwrap();
        assert_eq!(Client(std::io::BufReader::new(socket)).get("/none", "").status, 404);
    }
}

/// Takes a lease on a file, as Samba does, and asks for it. Returns once the server is trying to open it.
fn ask_for_leased(site: &Site) -> (File, Client<Box<dyn Duplex>>) {
    let leased = File::options().write(true).open(site.path("file")).unwrap();
    // SAFETY: these calls take only numbers. With no owner, the lease's end raises no signal.
    let control = |command, value: libc::c_int| unsafe { libc::fcntl(leased.as_raw_fd(), command, value) };
    // Another test's child may hold the file for a moment, between its fork and its exec.
    eventually("the lease is granted", || control(libc::F_SETLEASE, libc::F_WRLCK) == 0);
    assert_eq!(control(libc::F_SETOWN, 0), 0);
    let mut client = site.client();
    client.send(&request("GET", "/file", ""));
    eventually("the lease is being broken", || control(libc::F_GETLEASE, 0) != libc::F_WRLCK);
    (leased, client)
}

#[test]
fn a_file_that_another_program_has_leased_is_sent_once_that_lets_go() {
    let site = Site::plain();
    let bytes = site.add("file", 10);
    let (leased, mut client) = ask_for_leased(&site);
    drop(leased);
    assert_eq!(client.reply().body, bytes);
}

#[test]
fn a_file_that_does_not_open_in_time_is_refused_and_ends_the_connection() {
    let site = Site::with(false, |config| {
        config.limits.idle = Duration::from_secs(2);
        config.cors = vec!["*".parse().unwrap()];
    });
    site.add("file", 10);
    let (_leased, mut client) = ask_for_leased(&site);
    let reply = client.reply();
    assert_eq!((reply.status, reply.field("Access-Control-Allow-Origin")), (503, "*"));
    client.assert_closed();
}
