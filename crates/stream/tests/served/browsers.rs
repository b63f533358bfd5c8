//! What browsers and caches are told: who may read a response, and for how long it may be kept.

use std::fs::File;
use std::time::UNIX_EPOCH;

use tasio_stream::CacheRule;

use crate::site::{HUGE, Site, request};

const ALLOW_ORIGIN: &str = "Access-Control-Allow-Origin";

fn allowing(origins: &[&str]) -> Site {
    let site =
        Site::with(false, |config| config.cors.extend(origins.iter().map(|text| text.parse().unwrap())));
    site.add("a.ts", 100);
    site
}

#[test]
fn a_listed_origin_may_read_every_kind_of_response_and_no_other_may() {
    let site = allowing(&["https://a.example", "https://b.example/"]);
    let mut client = site.client();
    for (target, fields, status) in [
        ("/a.ts", "", 200),
        ("/a.ts", "Range: bytes=1-2", 206),
        ("/a.ts", "If-None-Match: *", 304),
        ("/a.ts", "Range: bytes=500-", 416),
        ("/none", "", 404),
    ] {
        let reply = client.get(target, &format!("Origin: https://b.example\n{fields}"));
        assert_eq!((reply.status, reply.field(ALLOW_ORIGIN)), (status, "https://b.example"));
        assert!(reply.field("Access-Control-Expose-Headers").contains("Content-Range"));
        assert_eq!(reply.field("Vary"), "Origin");
    }
    for fields in
        ["", "Origin: null", "Origin: *", "Origin: https://a.example.org", "Origin: http://a.example"]
    {
        let reply = client.get("/a.ts", fields);
        assert_eq!((reply.find(ALLOW_ORIGIN), reply.field("Vary")), (None, "Origin"), "{fields}");
    }
}

#[test]
fn a_star_is_sent_to_all_so_that_caches_need_one_copy() {
    let reply = allowing(&["https://a.example", "*"]).client().get("/a.ts", "");
    assert_eq!((reply.field(ALLOW_ORIGIN), reply.find("Vary")), ("*", None));
}

#[test]
fn a_preflight_is_granted_only_to_a_listed_origin() {
    let ask = |site: &Site, origin| {
        let mut client = site.client();
        let fields =
            "Access-Control-Request-Method: GET\nAccess-Control-Request-Headers: range, no name,x-token";
        client.send(&request("OPTIONS", "/a.ts", &format!("Origin: {origin}\n{fields}")));
        let reply = client.reply();
        assert_eq!(client.get("/a.ts", "").status, 200);
        reply
    };
    let site = allowing(&["https://a.example"]);
    let granted = ask(&site, "https://a.example");
    assert_eq!((granted.status, granted.field(ALLOW_ORIGIN)), (204, "https://a.example"));
    assert_eq!(granted.field("Access-Control-Allow-Headers"), "range,x-token");
    assert_eq!(ask(&site, "https://b.example").find(ALLOW_ORIGIN), None);
    let without = ask(&allowing(&[]), "https://a.example");
    assert_eq!((without.status, without.find(ALLOW_ORIGIN), without.find("Vary")), (405, None, None));
}

#[test]
fn playlists_are_kept_briefly_and_media_for_long_once_finished() {
    let site = Site::plain();
    let mut client = site.client();
    for (name, fresh, old) in [
        ("a.m3u8", "max-age=1", "max-age=1"),
        ("a.MPD", "max-age=1", "max-age=1"),
        ("a.ts", "max-age=86400", "max-age=86400"),
        ("a.m4s", "max-age=86400", "max-age=86400"),
        ("recording.ts", "no-cache", "max-age=86400"),
        ("a.mp4", "no-cache", "max-age=86400"),
        ("a.html", "no-cache", "no-cache"),
    ] {
        let target = format!("/{name}");
        assert_eq!(client.get(&target, "").field("Cache-Control"), "no-store");
        site.add(name, if name == "recording.ts" { HUGE } else { 1 });
        assert_eq!(client.get(&target, "").field("Cache-Control"), fresh, "{name}");
        File::open(site.path(name)).unwrap().set_modified(UNIX_EPOCH).unwrap();
        assert_eq!(client.get(&target, "If-None-Match: *").field("Cache-Control"), old, "{name}");
    }
}

#[test]
fn a_rule_for_an_extension_comes_before_one_for_all() {
    let rules = [".M3U8, *.mpd: no-store", "private, max-age=5", "key:"];
    let site =
        Site::with(false, |config| config.cache_control = rules.map(|rule| rule.parse().unwrap()).into());
    for (name, value) in [
        ("a.m3u8", Some("no-store")),
        ("a.mpd", Some("no-store")),
        ("a.ts", Some("private, max-age=5")),
        ("a.key", None),
    ] {
        site.add(name, 1);
        assert_eq!(site.client().get(&format!("/{name}"), "").find("Cache-Control"), value);
    }
    for typed in ["no-cache\r\nSet-Cookie=b", "Cache-Control: no-cache", "m3u8=no-cache", &"a".repeat(501)] {
        assert!(typed.parse::<CacheRule>().is_err(), "{typed}");
    }
}
