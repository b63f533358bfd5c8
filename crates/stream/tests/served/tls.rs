//! The records after the handshake, against rustls's own.

use std::io::{BufReader, Read, Write};

use rustls::crypto::ring::cipher_suite::*;
use tasio_stream::Limits;

use crate::site::{Client, Site, request};

static SUITES: [rustls::SupportedCipherSuite; 6] = [
    TLS13_AES_128_GCM_SHA256,
    TLS13_AES_256_GCM_SHA384,
    TLS13_CHACHA20_POLY1305_SHA256,
    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
    TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
    TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
];

/// How many records each key sealed. It takes the stream apart as the client reads it, and a `KeyUpdate` is the
/// only record of its length.
fn records_by_key(mut wire: &[u8]) -> Vec<usize> {
    let mut counts = vec![0];
    while let Some((&[.., high, low], rest)) = wire.split_first_chunk::<5>() {
        let len = usize::from(u16::from_be_bytes([high, low]));
        *counts.last_mut().unwrap() += 1;
        counts.extend((len == 5 + 17).then_some(0));
        wire = &rest[len..];
    }
    counts
}

/// Fetches `/file` on a connection that then ends, and gives the body with what was on the wire.
fn fetch_and_tap(site: &Site, before: impl FnOnce(&mut rustls::ClientConnection)) -> (Vec<u8>, Vec<u8>) {
    let mut client = site.secure();
    assert_eq!(client.get("/none", "").status, 404);
    before(&mut client.0.get_mut().conn);
    client.send(&request("GET", "/file", "Connection: close"));
    let (mut connection, mut socket) = client.0.into_inner().into_parts();
    let (mut wire, mut plain) = (Vec::new(), Vec::new());
    socket.read_to_end(&mut wire).unwrap();
    let mut unread = &wire[..];
    while !unread.is_empty() {
        connection.read_tls(&mut unread).unwrap();
        connection.process_new_packets().unwrap();
        let _ = connection.reader().read_to_end(&mut plain);
    }
    let start = plain.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
    (plain.split_off(start), wire)
}

#[test]
fn every_suite_carries_files_of_awkward_sizes_and_ends_cleanly() {
    let mut site = Site::new(true, Limits::default());
    for suite in SUITES {
        site.suites = vec![suite];
        let mut client = site.secure();
        for len in [0, 1, 16_000, 16_384, 32_769, 1_000_003] {
            assert!(site.add("file", len) == client.get("/file", "").body, "{suite:?}, {len}");
        }
        assert_eq!(client.get("/none", "Connection: close").status, 404);
        client.assert_closed();
    }
}

#[test]
fn the_quickest_suite_is_chosen_unless_the_client_puts_chacha20_first() {
    let mut site = Site::new(true, Limits::default());
    for suites in SUITES.chunks(3) {
        let &[aes_128, aes_256, chacha] = suites else { unreachable!() };
        for (offered, chosen) in [([aes_256, chacha, aes_128], aes_128), ([chacha, aes_128, aes_256], chacha)]
        {
            site.suites = offered.into();
            let mut client = site.secure();
            assert_eq!(client.get("/none", "").status, 404);
            assert_eq!(client.0.get_ref().conn.negotiated_cipher_suite(), Some(chosen));
        }
    }
}

#[test]
fn a_key_that_cannot_be_changed_ends_its_connection_after_a_whole_response() {
    let mut site = Site::new(true, Limits { records_per_key: 40, ..Limits::default() });
    site.suites = vec![TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256];
    let bytes = site.add("file", 1 << 20);
    let mut client = site.secure();
    for connection in [None, Some("close")] {
        let reply = client.get("/file", "");
        assert!(reply.body == bytes && reply.find("Connection") == connection);
    }
    client.assert_closed();
}

#[test]
fn no_key_seals_more_than_its_limit() {
    let site = Site::new(true, Limits { records_per_key: 40, ..Limits::default() });
    let (bytes, (body, wire)) = (site.add("file", 4 << 20), fetch_and_tap(&site, |_| ()));
    let counts = records_by_key(&wire);
    assert!(body == bytes);
    assert!(counts.len() > 6 && counts.iter().all(|&count| count <= 40), "{counts:?}");
}

#[test]
fn a_client_that_changes_its_key_is_understood_and_answered_in_kind() {
    let site = Site::new(true, Limits::default());
    let bytes = site.add("file", 100_000);
    let (body, wire) = fetch_and_tap(&site, |connection| connection.refresh_traffic_keys().unwrap());
    assert!(body == bytes);
    assert_eq!(records_by_key(&wire)[0], 1);
}

#[test]
fn a_record_that_was_tampered_with_earns_an_alert() {
    let mut site = Site::new(true, Limits::default());
    for suite in SUITES {
        site.suites = vec![suite];
        let (mut client, mut record) = (site.secure(), Vec::new());
        assert_eq!(client.get("/none", "").status, 404);
        let stream = client.0.get_mut();
        stream.conn.writer().write_all(request("GET", "/none", "").as_bytes()).unwrap();
        stream.conn.write_tls(&mut record).unwrap();
        record[9] ^= 1;
        stream.sock.write_all(&record).unwrap();
        assert!(stream.read(&mut [0]).unwrap_err().to_string().contains("BadRecordMac"));
    }
}

#[test]
fn what_is_not_a_handshake_gets_no_file() {
    let site = Site::new(true, Limits::default());
    site.add("file", 10);
    for (text, is_alerted) in
        [(&*request("GET", "/file", ""), false), ("\x16\x03\x01\x00\x04\x01\0\0\0", true)]
    {
        let mut client = Client(BufReader::new(site.socket()));
        client.send(text);
        assert_eq!(client.rest().0.first(), is_alerted.then_some(&21));
    }
}
