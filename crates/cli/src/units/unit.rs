//! A service's unit, as systemd has loaded it.

use std::process::{Command, Stdio};

use tasio_service::Error;
use tasio_watch::printable;

const OTHER_KINDS: [&str; 10] =
    ["socket", "target", "timer", "path", "mount", "automount", "swap", "slice", "scope", "device"];

pub(super) fn systemctl(arguments: &[&str]) -> Result<String, Error> {
    let failure = |cause: &str| {
        Error::new("ask systemd", printable(cause), "without it, start the program with `tasio run`")
    };
    let output = Command::new("systemctl").args(arguments).stdin(Stdio::null()).output();
    let output = output.map_err(|error| failure(&format!("systemctl: {}", error.kind())))?;
    if !output.status.success() || output.stdout.is_empty() && arguments[0] == "show" {
        return Err(failure(
            String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("it gave no answer"),
        ));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub(super) struct Unit {
    /// Its own name, where it was given by an alias.
    pub(super) name: String,
    properties: String,
}

impl Unit {
    /// Takes a name as `systemctl` does, with or without `.service`. It may be a template's.
    pub(super) fn find(given: &str) -> Result<Self, Error> {
        let refusal = |cause| {
            Error::new(
                format!("use the unit {}", printable(given)),
                cause,
                "`systemctl list-units --type service` names them",
            )
        };
        let stem = given.strip_suffix(".service").unwrap_or(given);
        let is_allowed = |character: char| character.is_ascii_alphanumeric() || ":-_.\\@".contains(character);
        if stem.is_empty() || stem.len() > 240 || !stem.chars().all(is_allowed) {
            return Err(refusal("no unit can have that name"));
        } else if given.rsplit_once('.').is_some_and(|(_, kind)| OTHER_KINDS.contains(&kind)) {
            return Err(refusal("it is not a service"));
        }
        // Only an instance of a template has properties.
        let instance = if stem.ends_with('@') { "tasio" } else { "" };
        let properties = systemctl(&["show", "--", &format!("{stem}{instance}.service")])?;
        let unit = Self { name: String::new(), properties };
        let name =
            if instance.is_empty() { unit.get("Id").into() } else { unit.get("Id").replace("@tasio.", "@.") };
        Ok(Self { name, ..unit })
    }

    /// A property's value on each line that has it.
    pub(super) fn all(&self, property: &str) -> impl Iterator<Item = &str> {
        self.properties.lines().filter_map(move |line| line.strip_prefix(property)?.strip_prefix('='))
    }

    pub(super) fn get(&self, property: &str) -> &str {
        self.all(property).next().unwrap_or_default()
    }

    /// The items of a list, which `systemctl` quotes as a shell would.
    pub(super) fn list(&self, property: &str) -> Vec<String> {
        shlex::split(self.get(property)).unwrap_or_default()
    }

    pub(super) fn has(&self, property: &str) -> bool {
        !["", "no", "~"].contains(&self.get(property))
    }

    pub(super) fn refusal(&self, cause: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Error {
        Error::new(format!("use the unit {}", self.name), cause, remedy)
    }

    pub(super) fn check_loaded(&self) -> Result<(), Error> {
        match self.get("LoadState") {
            "loaded" => Ok(()),
            "not-found" => {
                Err(self.refusal("there is no such unit", "`systemctl list-unit-files` names them"))
            }
            state => Err(self.refusal(format!("it is {state}"), "`systemctl status` says more")),
        }
    }

    /// The services that start and stop with it, if it has no lasting process of its own.
    pub(super) fn parts(&self) -> Result<Vec<Self>, Error> {
        let is_part = |name: &&String| name.ends_with(".service") && self.get("Type") == "oneshot";
        self.list("ConsistsOf").iter().filter(is_part).map(|name| Self::find(name)).collect()
    }
}
