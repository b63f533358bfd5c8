//! What a stop lets finish.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::time::Duration;

use crate::site::{HUGE, PATIENCE, Site, eventually, request};

fn stop_listening(site: &Site, within: Duration) {
    site.server.remote().stop(within);
    eventually("it refuses new connections", || {
        TcpStream::connect(site.server.address())
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
}

#[test]
fn responses_in_progress_finish_and_idle_connections_end() {
    for site in Site::both() {
        let bytes = site.add("file", HUGE);
        let [mut idle, mut slow] = [(); 2].map(|()| site.client());
        idle.get("/none", "");
        slow.send(&request("GET", "/file", ""));
        assert_eq!(slow.head().status, 200);
        stop_listening(&site, 10 * PATIENCE);
        idle.assert_closed();
        assert!(slow.rest() == (bytes, Ok(())));
        assert_eq!(site.server.wait().unwrap(), 0);
    }
}

#[test]
fn a_request_that_has_begun_is_answered_and_told_that_it_is_the_last() {
    let site = Site::plain();
    let bytes = site.add("file", 100_000);
    let mut client = site.client();
    client.send("GET /file HTTP/1.1\r\n");
    stop_listening(&site, PATIENCE);
    client.send("Host: a\r\n\r\n");
    let reply = client.reply();
    assert!(reply.body == bytes && reply.field("Connection") == "close");
    client.assert_closed();
}

#[test]
fn a_client_that_reads_nothing_delays_the_stop_only_until_its_deadline() {
    let [_, site] = Site::both();
    site.add("file", HUGE);
    let mut client = site.client();
    client.send(&request("GET", "/file", ""));
    client.head();
    site.server.remote().stop(10 * PATIENCE);
    site.server.remote().stop(Duration::from_millis(100));
    assert_eq!(site.server.wait().unwrap(), 1);
    assert!(client.rest().1.is_err());
}
