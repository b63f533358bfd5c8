//! Names that begin with a dot, such as `.env` and `.git`, are not served.

use std::fs;
use std::os::unix::fs::symlink;

use crate::site::{Site, request};

fn site_with(files: &[&str]) -> Site {
    let site = Site::plain();
    for file in files {
        fs::create_dir_all(site.path(file).parent().unwrap()).unwrap();
        fs::write(site.path(file), file).unwrap();
    }
    site
}

#[test]
fn a_dot_name_is_not_found_in_any_segment_spelling_or_method() {
    let site = site_with(&[
        ".env",
        ".git/config",
        "films/.draft/a.ts",
        "films/.key",
        "..data",
        ".well-known/.secret",
        ".well-known.bak/a",
    ]);
    let mut client = site.client();
    for target in [
        "/.env",
        "/%2eenv",
        "//./%2Eenv?x",
        "http://test/.env",
        "/.git/config",
        "/.git%2fconfig",
        "/films/.draft/a.ts",
        "/films%2F%2ekey",
        "/..data",
        "/.well-known/.secret",
        "/.well-known.bak/a",
    ] {
        for method in ["GET", "HEAD", "POST", "OPTIONS"] {
            client.send(&request(method, target, ""));
            let reply = if method == "HEAD" { client.head() } else { client.reply() };
            assert_eq!(reply.status, 404, "{method} {target}");
        }
    }
}

#[test]
fn well_known_and_names_with_a_dot_elsewhere_are_served() {
    let files = [".well-known/acme-challenge/token", "site/.well-known/security.txt", "a.b/c..d."];
    let site = site_with(&files);
    let mut client = site.client();
    for file in files {
        assert_eq!(client.get(&format!("/{file}"), "").body, file.as_bytes());
    }
    assert_eq!(client.get("/./%2Ewell-known/acme-challenge/token", "").status, 200);
}

#[test]
fn a_link_is_followed_unless_it_has_or_leads_to_a_dot_name() {
    let site = site_with(&[".env", ".git/config", ".well-known/token", "films/new/a.ts"]);
    for (link, target) in [
        ("settings", ".env"),
        ("twice", "settings"),
        ("repository", ".git"),
        ("films/up", "../.git/config"),
        (".well-known/out", "../.env"),
        (".alias", "films/new/a.ts"),
        ("latest", "films/new/"),
        ("films/new/same.ts", "../../latest/./a.ts"),
        ("token", ".well-known/token"),
    ] {
        symlink(target, site.path(link)).unwrap();
    }
    let mut client = site.client();
    for target in
        ["/settings", "/twice", "/repository/config", "/films/up", "/.well-known/out", "/.alias", "/token/"]
    {
        assert_eq!(client.get(target, "").status, 404, "{target}");
    }
    assert_eq!(client.get("/latest/same.ts", "").body, b"films/new/a.ts");
    assert_eq!(client.get("/token", "").body, b".well-known/token");
}
