//! Requests, files and settings that must not be served.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, symlink};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use tasio_stream::{Config, Limits};

use crate::site::{HUGE, Site, complaint_about, request};

const SOON: Duration = Duration::from_millis(200);

#[test]
fn no_request_reaches_outside_the_root() {
    let site = Site::plain();
    let (secret, inside) = (site.folder.path().join("secret"), site.add("inside", 10));
    fs::write(&secret, "secret").unwrap();
    fs::create_dir(site.path("folder")).unwrap();
    let [absolute, magic] = ["", "/proc/self/root"].map(|start| format!("{start}{}", secret.display()));
    let links = [("out", "../secret"), ("up", ".."), ("abs", &absolute), ("magic", &magic), ("loop", "loop")];
    links
        .iter()
        .chain(&[("folder/in", "../inside")])
        .for_each(|(name, to)| symlink(to, site.path(name)).unwrap());
    mknodat(CWD, site.path("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let mut client = site.client();
    for target in ["/../secret", "/%2e%2e/secret", "/..%2Fsecret", "/folder/../../secret", "/inside%00.ts"] {
        assert_eq!(client.get(target, "").status, 400, "{target}");
    }
    let (doubled, long) = (format!("/{absolute}"), format!("/{}", "n".repeat(5000)));
    let others = [
        "/out",
        "/up/secret",
        "/abs",
        "/magic",
        "/loop",
        "/pipe",
        "/folder",
        "/",
        "/inside/",
        "/%252e%252e/secret",
    ];
    for target in others.into_iter().chain([&*absolute, &doubled, &long]) {
        assert_eq!(client.get(target, "").status, 404, "{target}");
    }
    assert_eq!(client.get("/folder/in", "").body, inside);
}

#[test]
fn what_is_not_a_request_is_refused_and_ends_the_connection() {
    let smuggled = request("GET", "/file", "");
    for site in Site::both() {
        site.add("file", 10);
        for (text, status) in [
            (request("GET", "/file", &format!("Cookie: {}", "c".repeat(100_000))), 431),
            (request("GET", "/file", &"A: b\n".repeat(100)), 431),
            (request("GET", &"/n".repeat(9000), ""), 414),
            (request("GET", "/file", "Host: again"), 400),
            (request("GET", "/file", "Name : value"), 400),
            ("GET /file HTTP/1.1\r\n\r\n".into(), 400),
            ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), 400),
            (request("POST", "/file", &format!("Content-Length: {}", smuggled.len())) + &smuggled, 405),
            (request("GET", "/file", "Transfer-Encoding: chunked") + &smuggled, 200),
        ] {
            let mut client = site.client();
            client.send(&text);
            assert_eq!(client.reply().status, status, "{text:.60}");
            assert_eq!(client.rest().0, b"", "{text:.60}");
        }
        assert_eq!(site.client().get("/file", &format!("Cookie: {}", "c".repeat(16_000))).status, 200);
    }
}

#[test]
fn a_head_that_trickles_is_refused_though_it_never_pauses() {
    let site = Site::new(false, Limits { head: SOON, ..Limits::default() });
    let mut socket = site.socket();
    let mut client = crate::site::Client(std::io::BufReader::new(socket.try_clone().unwrap()));
    client.send("GET / HTTP/1.1\r\nName: ");
    let trickle =
        move || (0..6000).try_for_each(|_| socket.write_all(b"a").map(|()| std::thread::sleep(SOON / 20)));
    std::thread::spawn(trickle);
    assert_eq!(client.reply().status, 408);
}

#[test]
fn a_handshake_that_stalls_is_ended() {
    let site = Site::new(true, Limits { head: SOON, ..Limits::default() });
    let mut client = crate::site::Client(std::io::BufReader::new(site.socket()));
    client.send("\x16\x03\x01\x01\x00");
    client.assert_closed();
}

#[test]
fn clients_that_ask_nothing_or_read_nothing_are_let_go() {
    let site = Site::new(true, Limits { idle: 5 * SOON, ..Limits::default() });
    let (bytes, mut stalled, mut idle) = (site.add("file", HUGE), site.client(), site.client());
    stalled.send(&request("GET", "/file", ""));
    stalled.head();
    for _ in 0..2 {
        assert_eq!(idle.get("/none", "").status, 404);
        idle.assert_closed();
        idle = site.client();
    }
    let (got, end) = stalled.rest();
    assert!(got.len() < HUGE && bytes.starts_with(&got) && end == Err(ErrorKind::UnexpectedEof));
}

#[test]
fn a_file_that_is_cut_or_rewritten_ends_its_own_response_short() {
    let changes: [fn(&File); 3] = [
        |file| file.set_len(HUGE as u64 - 5000).unwrap(),
        |file| file.set_len(0).unwrap(),
        |file| file.set_modified(UNIX_EPOCH).unwrap(),
    ];
    for site in Site::both() {
        let other = site.add("other", HUGE);
        let mut bystander = site.client();
        for change in changes {
            let (bytes, mut client) = (site.add("file", HUGE), site.client());
            bystander.send(&request("GET", "/other", ""));
            client.send(&request("GET", "/file", ""));
            assert_eq!(client.head().status, 200);
            change(&File::options().write(true).open(site.path("file")).unwrap());
            let (got, end) = client.rest();
            assert!(got.len() < HUGE && bytes.starts_with(&got), "{} bytes", got.len());
            assert_eq!(end.err(), site.config.identity.as_ref().map(|_| ErrorKind::UnexpectedEof));
            assert!(bystander.reply().body == other);
        }
    }
}

#[test]
fn a_file_that_grows_or_is_replaced_is_sent_as_it_was() {
    let site = Site::plain();
    let (bytes, mut client) = (site.add("file", HUGE), site.client());
    client.send(&request("GET", "/file", "Connection: close"));
    client.head();
    File::options().write(true).open(site.path("file")).unwrap().write_all_at(b"more", HUGE as u64).unwrap();
    site.add("next", 10);
    fs::rename(site.path("next"), site.path("file")).unwrap();
    assert!(client.rest() == (bytes, Ok(())));
}

#[test]
fn a_setting_that_cannot_work_names_its_cause_and_remedy() {
    let site = Site::plain();
    site.add("file", 1);
    let elsewhere = Config { listen: "127.0.0.1:0".parse().unwrap(), ..site.config.clone() };
    for (config, words) in [
        (site.config.clone(), "stop the program that has the port"),
        (Config { root: site.path("file"), ..elsewhere.clone() }, "must be a directory"),
        (Config { access_log: Some(site.path("none/log")), ..elsewhere }, "cannot open the access log"),
    ] {
        let complaint = complaint_about(&config);
        assert!(complaint.contains(words), "{complaint}");
    }
}
