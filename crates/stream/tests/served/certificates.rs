//! Certificates and keys as operators really have them.

use std::fs;
use std::process::Command;

use tasio_stream::{Identity, Limits, Privileges, Server};
use tempfile::TempDir;

use crate::site::{HUGE, Site, config_of, request};

const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

struct Folder(TempDir);

impl Folder {
    /// It has an authority, and a certificate that the authority has signed.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.certify("ca", P256, "");
        folder.certify("own", P256, "-CA ca.pem -CAkey ca.key");
        folder
    }

    fn openssl(&self, arguments: &str) {
        tasio_rig::run_tool(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&self.0))
            .unwrap();
    }

    fn certify(&self, name: &str, kind: &str, flags: &str) {
        self.openssl(&format!(
            "req -x509 -nodes -newkey {kind} -subj /CN={name} -out {name}.pem -keyout {name}.key {flags}"
        ));
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn check(&self, chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Result<(), String> {
        let identity = Identity { chain: self.0.path().join("chain"), key: self.0.path().join("key") };
        fs::write(&identity.chain, chain).and_then(|()| fs::write(&identity.key, key)).unwrap();
        Server::check(&config_of(self.0.path().into(), Some(identity)), Privileges::default())
            .map_err(|error| error.to_string())
    }

    fn check_pair(&self, name: &str) -> Result<(), String> {
        self.check(self.text(&format!("{name}.pem")), self.text(&format!("{name}.key")))
    }
}

#[track_caller]
fn assert_names(outcome: Result<(), String>, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|message| message.contains(cause)), "{cause}: {outcome:?}");
}

#[test]
fn files_load_however_an_editor_has_saved_them() {
    let folder = Folder::new();
    let [own, authority, key] = ["own.pem", "ca.pem", "own.key"].map(|name| folder.text(name));
    let savings: [fn(&str) -> Vec<u8>; 6] = [
        |text| format!("\u{feff}{text}").into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace("-\n-", "--").trim_end().into(),
        |text| text.replace('\n', " \n  ").into(),
        |text| format!("Bag Attributes\n  friendlyName: caf\u{e9}\n{text}\n\n").into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for (index, save) in savings.into_iter().enumerate() {
        assert_eq!(folder.check(save(&format!("{own}{authority}")), save(&key)), Ok(()), "{index}");
        // This shows that the second certificate is read too.
        assert_names(folder.check(save(&format!("{authority}{own}")), save(&key)), "reversed");
    }
    let all = format!("{key}{own}\u{feff}{authority}");
    assert_eq!(folder.check(&all, &all), Ok(()));
}

#[test]
fn a_file_that_cannot_work_gets_a_message_that_names_the_cause() {
    let folder = Folder::new();
    let [own, authority, key] = ["own.pem", "ca.pem", "own.key"].map(|name| folder.text(name));
    assert_names(folder.check(&key, &key), "must hold a certificate");
    assert_names(folder.check("", &key), "must hold a certificate");
    assert_names(folder.check(&own, &own), "must hold a private key");
    assert_names(folder.check(&own, folder.text("ca.key")), "must be a pair");
    assert_names(folder.check(format!("{own}{}", &authority[..200]), &key), "cut short");
    assert_names(folder.check(own.replacen("MI", "AA", 1), &key), "damaged");
    assert_names(folder.check(b"\x30\x82\x01", &key), "not PEM");
    assert_names(folder.check(own.repeat(5000), &key), "over 1 MiB");
    for form in ["", "-traditional"] {
        folder.openssl(&format!("pkey -in own.key -aes128 -passout pass:word -out locked.key {form}"));
        assert_names(folder.check(&own, folder.text("locked.key")), "passphrase");
    }
    folder.openssl("x509 -in own.pem -key own.key -days -1 -out expired.pem");
    assert_names(folder.check(folder.text("expired.pem"), &key), "expired on");
    assert_eq!(folder.check(own + &folder.text("expired.pem"), &key), Ok(()));
}

#[test]
fn each_kind_of_key_loads_or_is_named_as_unsupported() {
    let folder = Folder::new();
    for kind in ["rsa:2048", "ed25519", "ec -pkeyopt ec_paramgen_curve:P-384"] {
        folder.certify("good", kind, "");
        assert_eq!(folder.check_pair("good"), Ok(()), "{kind}");
    }
    for (kind, name) in [
        ("rsa:1024", "RSA of 1024 bits"),
        ("ed448", "ed448"),
        ("ec -pkeyopt ec_paramgen_curve:P-521", "secp521r1"),
    ] {
        folder.certify("odd", kind, "");
        assert_names(
            folder.check_pair("odd"),
            &format!("unsupported or damaged, and its certificate is for {name}"),
        );
    }
}

#[test]
fn a_reload_changes_the_certificate_for_new_connections_unless_it_is_bad() {
    let site = Site::new(true, Limits::default());
    let bytes = site.add("file", HUGE);
    let mut earlier = site.secure();
    earlier.send(&request("GET", "/file", "Connection: close"));
    earlier.head();

    // A client trusts only the certificate that is in the file as it connects.
    tasio_rig::certify(site.folder.path(), &["127.0.0.1"]).unwrap();
    site.server.remote().reload().unwrap();
    assert_eq!(site.secure().get("/none", "").status, 404);
    fs::write(site.folder.path().join("key.pem"), Folder::new().text("own.key")).unwrap();
    assert_names(site.server.remote().reload().map_err(|error| error.to_string()), "must be a pair");
    assert_eq!(site.secure().get("/none", "").status, 404);
    assert!(earlier.rest() == (bytes, Ok(())));
}
