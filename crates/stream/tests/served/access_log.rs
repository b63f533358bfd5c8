//! The line that each response leaves.

use std::fs;
use std::io::Write;
use std::path::Path;

use crate::site::{HUGE, Site, eventually, request};

fn logging_to(name: &str) -> Site {
    Site::with(false, |config| config.access_log = Some(config.root.join(name)))
}

/// Waits for so many lines, and returns what follows the time in each.
fn lines_of(log: &Path, count: usize) -> Vec<String> {
    let read = || fs::read_to_string(log).unwrap_or_default();
    eventually("the log has its lines", || read().matches('\n').count() >= count);
    let after_time = |line: &str| {
        let (time, rest) = line.strip_prefix("127.0.0.1 - - [").unwrap().split_once("] ").unwrap();
        let shape = time.replace(|c: char| c.is_ascii_digit(), "0").replace(char::is_alphabetic, "a");
        assert_eq!(shape, "00/aaa/0000:00:00:00 +0000");
        rest.to_owned()
    };
    read().lines().map(after_time).collect()
}

#[test]
fn each_response_is_logged_with_the_length_of_its_content() {
    let site = logging_to("log");
    site.add("file", 300_000);
    let mut client = site.client();
    client.get("/file?a=b", "Referer: https://a.example/\nUser-Agent: player/1 (tv)");
    client.get("/file", "Range: bytes=1-10");
    client.get("/none", "");
    client.send(&request("HEAD", "/file", ""));
    client.head();
    assert_eq!(
        lines_of(&site.path("log"), 4),
        [
            r#""GET /file?a=b HTTP/1.1" 200 300000 "https://a.example/" "player/1 (tv)""#,
            r#""GET /file HTTP/1.1" 206 10 "-" "-""#,
            r#""GET /none HTTP/1.1" 404 14 "-" "-""#,
            r#""HEAD /file HTTP/1.1" 200 0 "-" "-""#,
        ]
    );
}

#[test]
fn no_client_can_end_a_field_or_steer_a_terminal() {
    let site = logging_to("log");
    let mut socket = site.socket();
    socket
        .write_all(b"GET /\"%0a HTTP/1.1\r\nHost: a\r\nUser-Agent: \\\" \t\xff\r\n\r\n\x1b[2J\0\x7f\rb\n")
        .unwrap();
    assert_eq!(
        lines_of(&site.path("log"), 2),
        [r#""GET /\x22%0a HTTP/1.1" 404 14 "-" "\x5C\x22 \x09\xFF""#, r#""\x1B[2J\x00\x7F" 400 16 "-" "-""#]
    );
}

#[test]
fn a_download_that_is_abandoned_is_logged_with_what_was_sent() {
    let site = logging_to("log");
    site.add("file", HUGE);
    let mut client = site.client();
    client.send(&request("GET", "/file", ""));
    client.head();
    drop(client);
    let sent: usize = lines_of(&site.path("log"), 1)[0].split(' ').nth(4).unwrap().parse().unwrap();
    assert!((1..HUGE).contains(&sent), "{sent}");
}

#[test]
fn a_reload_starts_a_new_file_and_keeps_the_old_if_it_cannot() {
    let site = logging_to("log");
    let [log, old] = ["log", "log.1"].map(|name| site.path(name));
    site.client().get("/first", "");
    fs::rename(&log, &old).unwrap();
    fs::create_dir(&log).unwrap();
    site.server.remote().reload().unwrap();
    for count in 2..4 {
        site.client().get("/next", "");
        assert_eq!(lines_of(&old, count).len(), count);
    }
    fs::remove_dir(&log).unwrap();
    site.server.remote().reload().unwrap();
    eventually("there is a new log", || log.exists());
    site.client().get("/last", "");
    assert!(lines_of(&log, 1)[0].contains("/last"));
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_a_response_nor_the_stop() {
    let (_unread, pipe) = std::io::pipe().unwrap();
    let site = logging_to(&format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&pipe)));
    let mut client = site.client();
    for _ in 0..2000 {
        assert_eq!(client.get("/none", &format!("Referer: {}", "r".repeat(15_000))).status, 404);
    }
    site.server.remote().stop(std::time::Duration::ZERO);
    assert_eq!(site.server.wait().unwrap(), 0);
}
